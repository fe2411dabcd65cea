"""What the core asks of its driver, and what the driver answers."""

from msgspec import Struct

from prefixgate.replicas.ray.wire import AgentAddress

NO_ANSWER_YET = "The node {} has not answered yet."  # This problem may pass by itself.


class Reserve(Struct, frozen=True):
    """Have Ray find this many more GPUs on one node. With 0, it only chooses a node."""

    gpus: int
    hosts: list[str]  # It must be one of these.
    spread: bool


class Sync(Struct, frozen=True):
    """Bring Ray in step with the core, and describe the cluster."""

    keep: list[str] | None = None  # Hold exactly these GPUs. None leaves everything as it is.
    reserve: Reserve | None = None


class NodeView(Struct, frozen=True):
    host: str
    free: int = 0  # Nobody in the cluster holds this many of its GPUs.
    problem: str | None = None  # It says why the node cannot be used.
    gpus: int = 0  # It has this many in all.


class Reserved(Struct, frozen=True):
    agent: AgentAddress
    gpus: list[str]


class ClusterView(Struct, frozen=True):
    nodes: list[NodeView] = []  # These are alive.
    stopped: list[str] = []  # These hosts were taken out of the cluster on purpose.
    held: dict[str, AgentAddress] = {}  # Actors hold these GPUs, for these agents.
    reserved: Reserved | None = None
    error: str | None = None  # If this is set, the driver has ended.


def gpu_name(device: str, host: str) -> str:
    return f"{device}@{host}"

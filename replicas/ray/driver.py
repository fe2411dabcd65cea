"""The process through which the core uses Ray. It answers each `Sync` with a `ClusterView`.

Ray's client is large, its calls block, and it ends its process when the head is lost, so it is kept
out of the core. Each GPU is held by one detached actor, which a later driver finds by its name.
"""

import os
import secrets
import sys
import threading
import time
from contextlib import suppress
from typing import IO, Any, NamedTuple

import ray
from msgspec import convert, msgpack
from ray._private.state import available_resources_per_node
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from prefixgate.config.server import is_loopback
from prefixgate.replicas.launch.gpus import host_of
from prefixgate.replicas.ray import wire
from prefixgate.replicas.ray.orders import (
    NO_ANSWER_YET,
    ClusterView,
    NodeView,
    Reserve,
    Reserved,
    Sync,
    gpu_name,
)

_ANSWER_S = 20
_LOOK_S = 5  # A new node gets this long at once to say what it runs, and is asked again later.
_RETRY_S = 30
_ON_PURPOSE = (1, 3, 4)  # These are Ray's reasons for a node's end by `ray stop` or by a drain.
_HEAD = "node:__internal_head__"
_NEEDS_TOKEN = (
    "Without token authentication, Ray lets anyone on the network run code on its nodes. Set "
    "RAY_AUTH_MODE=token for `ray start` on every node and for the gateway, with one token for all."
)

# Ray sends these three to the nodes as code, so they run even where prefixgate is missing.


def _inspect() -> tuple[str | None, bool]:
    from ray._private.authentication.authentication_utils import is_token_auth_enabled

    token = is_token_auth_enabled()
    try:
        from prefixgate.replicas.ray.wire import VERSION
    except ImportError:
        return None, token
    return VERSION, token


def _locate() -> str:
    return str(ray.get_runtime_context().get_node_id())


class GpuHolder:
    def attach(self, gateway: str) -> tuple[list[str], dict[str, object]]:
        from prefixgate.replicas.ray.actor import attach

        node_id = ray.get_runtime_context().get_node_id()
        node = next(each for each in ray.nodes() if each["NodeID"] == node_id)
        if not hasattr(self, "address"):
            gpus = node["Resources"].get("GPU", 0)
            self.address = attach(gateway, node["NodeManagerAddress"], gpus)
        return [str(each) for each in ray.get_gpu_ids()], self.address


class _Held(NamedTuple):
    actor: Any
    agent: wire.AgentAddress
    gpus: list[str]  # It has one, or none for a replica on the CPU.


class Driver:
    def __init__(self, gateway: str) -> None:
        self._gateway = gateway
        self._holder: Any = ray.remote(GpuHolder)
        self._nodes: dict[str, dict[str, Any]] = {}  # The live ones, by host.
        self._inspections: dict[str, Any] = {}  # By node id.
        self._actors: dict[str, _Held] = {}  # By name.
        self._tried_at: dict[str, float] = {}  # When `_hold_again` last tried each node, by its id.

    def sync(self, order: Sync) -> ClusterView:
        everyone = ray.nodes()
        self._nodes = {each["NodeManagerAddress"]: each for each in everyone if each["Alive"]}
        problems = self._problems()
        self._find_actors()
        reserved = None
        if order.keep is not None:
            self._release_all_but({*order.keep})
            self._hold_again({*order.keep}, [host for host in self._nodes if not problems[host]])
        if order.reserve:
            reserved = self._reserve(order.reserve)
        left_on_purpose = {
            each["NodeManagerAddress"]: each
            for each in everyone
            if each.get("DeathReason") in _ON_PURPOSE and _HEAD not in each["Resources"]
        }
        free = self._free()
        return ClusterView(
            nodes=[
                NodeView(
                    host=host,
                    free=free[host],
                    problem=problems[host],
                    gpus=int(node["Resources"].get("GPU", 0)),
                )
                for host, node in sorted(self._nodes.items())
            ],
            stopped=[host for host in left_on_purpose if host not in self._nodes],
            held=self._held(),
            reserved=reserved,
        )

    def _held(self) -> dict[str, wire.AgentAddress]:
        return {gpu: each.agent for each in self._actors.values() for gpu in each.gpus}

    def _free(self) -> dict[str, int]:
        """Ray's figure lags, so it may not show yet what has just been taken."""
        available, free = available_resources_per_node(), {}
        for host, node in self._nodes.items():
            ours = sum(agent.host == host for agent in self._held().values())
            left = available.get(node["NodeID"], {}).get("GPU", 0)
            free[host] = int(min(left, node["Resources"].get("GPU", 0) - ours))
        return free

    def _problems(self) -> dict[str, str | None]:
        """Ask each new node what it runs. Raises PermissionError if any is open to the network."""
        ids = {node["NodeID"]: host for host, node in self._nodes.items()}
        new = {
            id_: ray.remote(_inspect).options(num_cpus=0, scheduling_strategy=_on(id_)).remote()
            for id_ in ids.keys() - self._inspections.keys()
        }
        if new:
            ray.wait(list(new.values()), num_returns=len(new), timeout=_LOOK_S)
        self._inspections = {id_: it for id_, it in (self._inspections | new).items() if id_ in ids}
        return {host: self._problem_of(id_, host) for id_, host in ids.items()}

    def _problem_of(self, id_: str, host: str) -> str | None:
        try:
            version, token = ray.get(self._inspections[id_], timeout=0)
        except TimeoutError:
            return NO_ANSWER_YET.format(host)
        except RayError as error:
            del self._inspections[id_]
            return f"The node {host} cannot run tasks: {_last_line(error)}"
        if not (token or is_loopback(host)):
            raise PermissionError(f"The node {host} runs without a token. {_NEEDS_TOKEN}")
        if ":" in host:
            return (
                f"The node {host} has an IPv6 address. Give it an IPv4 address with "
                "--node-ip-address."
            )
        if version == wire.VERSION:
            return None
        has = f"has prefixgate {version}" if version else "lacks prefixgate, or has an older one"
        return (
            f"The node {host} {has}, and the gateway has {wire.VERSION}. Install the same version "
            "in the Python that runs `ray start` there, and start Ray on it again."
        )

    def _find_actors(self) -> None:
        """Forget those that have died, and take on those of an earlier driver."""
        names = set(ray.util.list_named_actors())
        self._actors = {name: held for name, held in self._actors.items() if name in names}
        found = {}
        for name in names - self._actors.keys():
            with suppress(ValueError):
                found[name] = ray.get_actor(name)
        self._attach(found)

    def _release_all_but(self, keep: set[str]) -> None:
        for name in [name for name, held in self._actors.items() if keep.isdisjoint(held.gpus)]:
            ray.kill(self._actors.pop(name).actor)

    def _hold_again(self, keep: set[str], hosts: list[str]) -> None:
        """Hold the GPUs of engines whose actors have ended.

        Ray cannot be asked for a certain GPU, so this takes all that the node has free, and gives
        back the others.
        """
        lacking = {host_of(gpu) for gpu in keep - self._held().keys()}
        free, now = self._free(), time.monotonic()
        actors: dict[str, Any] = {}
        for host in lacking.intersection(hosts):
            id_ = self._nodes[host]["NodeID"]
            if free[host] and now - self._tried_at.get(id_, -_RETRY_S) >= _RETRY_S:
                self._tried_at[id_] = now
                actors |= self._start(free[host], num_gpus=1, scheduling_strategy=_on(id_))
        self._attach(actors)
        self._release_all_but(keep)
        if keep <= self._held().keys():
            self._tried_at.clear()

    def _reserve(self, order: Reserve) -> Reserved | None:
        ids = [self._nodes[host]["NodeID"] for host in order.hosts if host in self._nodes]
        if not ids:
            return None
        where: dict[str, Any] = {
            "label_selector": {"ray.io/node-id": f"in({','.join(ids)})"},
            "scheduling_strategy": "SPREAD" if order.spread else "DEFAULT",
        }
        if order.gpus != 1:  # A task finds the node, on which each GPU then gets its own actor.
            needs = {"num_gpus": order.gpus, "num_cpus": 0 if order.gpus else 1}
            task = ray.remote(_locate).options(**needs, **where).remote()
            try:
                where = {"scheduling_strategy": _on(ray.get(task, timeout=_ANSWER_S))}
            except RayError:
                ray.cancel(task)
                return None
        actors = self._start(max(order.gpus, 1), num_gpus=min(order.gpus, 1), **where)
        self._attach(actors)
        if not actors.keys() <= self._actors.keys():
            return None  # The next `keep` gives back any that came.
        held = [self._actors[name] for name in actors]
        return Reserved(held[0].agent, [gpu for each in held for gpu in each.gpus])

    def _start(self, count: int, **options: Any) -> dict[str, Any]:
        names = [f"gpu-{secrets.token_hex(6)}" for _ in range(count)]
        return {
            name: self._holder.options(
                name=name, lifetime="detached", num_cpus=0, **options
            ).remote()
            for name in names
        }

    def _attach(self, actors: dict[str, Any]) -> None:
        """Ask each which GPU it has. One that cannot say so in time is ended."""
        asked = {name: actor.attach.remote(self._gateway) for name, actor in actors.items()}
        deadline = time.monotonic() + _ANSWER_S
        for name, answer in asked.items():
            try:
                devices, address = ray.get(answer, timeout=max(0, deadline - time.monotonic()))
            except RayError as error:
                print(f"An actor did not start: {error}", file=sys.stderr)
                ray.kill(actors[name])
                continue
            agent = convert(address, wire.AgentAddress)
            gpus = [gpu_name(device, agent.host) for device in devices]
            self._actors[name] = _Held(actors[name], agent, gpus)


def _on(node_id: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node_id, soft=False)


def _last_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[-1]


def _serve(address: str, gateway: str, orders: IO[bytes], answers: IO[bytes]) -> None:
    try:
        ray.init(address, namespace=gateway, log_to_driver=False, configure_logging=False)
        driver = Driver(gateway)
        while True:
            view = driver.sync(msgpack.decode(wire.read_frame(orders), type=Sync))
            answers.write(wire.framed(view))
    except Exception as error:  # noqa: BLE001  Ray has no common base for its errors.
        cause = " ".join(str(error).split())
        if "RAY_AUTH_MODE=disabled" in cause:  # That advice of Ray's would only be refused next.
            cause = f"The gateway's token is missing or wrong, or the head has none. {_NEEDS_TOKEN}"
        elif "any running Ray instance" in cause:  # Ray's advice names a flag that we do not have.
            cause = "Ray does not run on this machine. Start it, or join a head, with `ray start`."
        with suppress(OSError):
            answers.write(wire.framed(ClusterView(error=cause)))


def _end_with_parent(parent: int) -> None:
    """A call of Ray may block for minutes, during which the end of the input goes unnoticed."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(0)


def _main(address: str, gateway: str) -> None:
    threading.Thread(target=_end_with_parent, args=[os.getppid()], daemon=True).start()
    with os.fdopen(os.dup(sys.stdout.fileno()), "wb", buffering=0) as answers:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Ray prints there.
        _serve(address, gateway, sys.stdin.buffer, answers)
    os._exit(0)


if __name__ == "__main__":
    _main(*sys.argv[1:])

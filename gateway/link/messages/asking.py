"""Questions. Each has one `Answer`, of the type that its docstring gives."""

from typing import Any, Literal

from msgspec import Struct

from prefixgate.config.settings import Settings
from prefixgate.gateway.link.messages.base import Refusal, Tagged
from prefixgate.gateway.link.messages.joining import Hello
from prefixgate.routing.messages import Job


class Prepare(Tagged):
    """To a relay: do all that can fail with these settings. None."""

    settings: Settings


class Inspect(Tagged):
    """To a relay: one of its records, with its prompt as text. JSON, or None."""

    record: str


class Flush(Tagged):
    """To a relay: write its usage now. Its file's identity, or None."""


class Rows(Tagged):
    """To a relay: the usage that it could not write, and with `stored` its file's. A list."""

    first_hour: int
    last_hour: int
    stored: bool


class Owner(Tagged):
    """To a relay: the tenant of a stored response, by its usage file. Text, or None."""

    response: str


class Sound(Tagged):
    """To a relay. None, which shows that it has heard all that was sent before."""


ToRelay = Sound | Prepare | Inspect | Flush | Rows | Owner


class Failure(Tagged):
    """An attempt failed on its replica. `Verdict`."""

    replica: str
    generation: int
    digest: int
    request_id: str
    lost: bool  # The replica was given up, so no probe is needed.
    answered: bool  # With an error of its own.
    deliveries: int
    untried: list[str]
    incidents: list[int]  # From the request's earlier verdicts.


class Verdict(Struct, array_like=True):
    retry: bool
    avoid: list[str] = []
    incidents: list[int] = []


class Locate(Tagged):
    """A stored response's `Holder`."""

    response: str
    thorough: bool  # Its tenant matters, so the usage files are asked if need be.


class Usage(Tagged):
    """The whole fleet's. JSON."""

    first_hour: int
    last_hour: int
    by: list[str]


class Preview(Tagged):
    """Where a job would go now. `Grant`."""

    model: str
    job: Job


class Standing(Struct, array_like=True):
    """Of one gateway's settings file."""

    gateway: str = ""
    path: str | None = None
    problem: str | None = None
    applied: int = 0
    refused: int = 0


Page = Literal["status", "replicas", "requests", "request", "gateways", "metrics", "engine_metrics"]


class Show(Tagged):
    """What the admin port or a scrape shows. Bytes."""

    page: Page
    id: str = ""
    standing: Standing | None = None  # The asker's own gateway adds it on the way.
    filters: dict[str, str] | None = None  # Of `requests`.


class Operate(Tagged):
    """Drain or restart. None, once it has begun or, with `wait`, ended."""

    operation: Literal["drain", "restart"]
    replica: str | None
    force: bool
    wait: bool


Operation = Literal[
    "pause",
    "resume",
    "sleep",
    "wake",
    "reset-cache",
    "weights/reload",
    "weights/init",
    "weights/start",
    "weights/update",
    "weights/finish",
    "weights/shutdown",
]


class Steer(Tagged):
    """An operation on a whole model. Its result for each replica, once it has ended."""

    operation: Operation
    body: bytes  # JSON.


class Reload(Tagged):
    """Answered by the asker's own gateway. The file's path."""


class Propose(Tagged):
    """From another gateway, whose file has changed. None."""

    settings: Settings


class Join(Tagged):
    """From another gateway: is there a core here that it may follow? `Role`."""

    hello: Hello


Role = Literal["core", "follower", "yourself"]


class Export(Tagged):
    """From another gateway: the index, in case it becomes the core. Bytes by model."""


class Order(Tagged):
    """From a gateway's first process to another of its own. What the method of that name gives."""

    name: str


Question = (
    (ToRelay | Order)
    | (Failure | Locate | Usage | Preview | Show | Operate | Steer | Reload)
    | (Propose | Join | Export)
)


class Ask(Tagged):
    id: int
    question: Question


class Answer(Tagged):
    id: int
    value: Any
    refusal: Refusal | None = None

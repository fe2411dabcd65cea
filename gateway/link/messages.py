"""All that a relay and the core say to each other.

No prompt text or list of ids is among it, unless an operator asks to see a request, and times are
durations, since the two may not share a clock. An `id` is the relay's own number for a ticket.
"""

import os
import socket
from importlib.metadata import version
from typing import Any, Literal, Self

from msgspec import Struct

from prefixgate.config.settings import Settings
from prefixgate.gateway.errors import ApiError
from prefixgate.replicas.replica import Abandon as Cause
from prefixgate.replicas.replica import Replica, State
from prefixgate.routing.messages import Job, Outcome

VERSION = f"{version('prefixgate')}/1"  # The last part goes up with any change to these messages.
TICK_S = 0.25


class Tagged(Struct, tag=True, array_like=True):
    pass


class Refusal(Struct, array_like=True):
    """An `ApiError` on its way."""

    status: int
    message: str
    cause: str
    retry_after_s: float | None

    @classmethod
    def of(cls, error: ApiError) -> Self:
        return cls(error.status, error.message, error.cause, error.retry_after_s)

    def error(self) -> ApiError:
        wait_s = self.retry_after_s
        return ApiError(self.status, self.message, retry_after_s=wait_s, cause=self.cause)


class Row(Struct, frozen=True, array_like=True):
    """What a relay needs to know of a `Replica`."""

    id: str
    model: str
    url: str
    api_key: str | None
    state: State
    routable: bool
    generation: int
    served: list[dict[str, Any]]
    cache_tokens: int | None
    problem: str | None

    @classmethod
    def of(cls, replica: Replica) -> Self:
        return cls(*(getattr(replica, name) for name in cls.__struct_fields__))

    def __repr__(self) -> str:
        return f"Row({self.id!r})"  # Without its key.


# Joining. Every version must be able to read `Hello` and `Rejected`.


class Hello(Tagged):
    version: str
    hashing: str  # With its units.
    gateway: str  # The same for all processes of one `prefixgate serve`.
    host: str
    pid: int


class Rejected(Tagged):
    cause: str


class Welcome(Tagged):
    """The relay has the core's settings. It now tells of the tickets that it has open."""

    replicas: list[Row]


# From a relay.


class Admit(Tagged):
    """A request of a key that has limits. It counts against them until `Done`."""

    id: int
    account: str
    running: bool = False  # It was let in earlier, so it cannot be refused.


class Charge(Struct, array_like=True):
    """Against a key's tokens a minute: an estimate at first, and in the end what that missed."""

    account: str
    tokens: int
    refusable: bool = False  # The later prompts of one request are not refused.


class Submit(Tagged):
    """One attempt wants a replica."""

    id: int
    model: str
    job: Job
    digest: int  # Of the body.
    charge: Charge | None = None
    running_at: str | None = None  # The replica's URL, if it was placed before this core knew,
    label: str = ""  # and the label that it was sent with.


class FirstToken(Tagged):
    id: int


class Done(Tagged):
    """Ends a ticket, whether it was granted or still waits."""

    id: int
    outcome: Outcome | None = None


class Tick(Tagged):
    """Every `TICK_S`. It is also the heartbeat."""

    output: list[tuple[int, int]]  # The tickets whose streams have grown, and their tokens so far.
    lag_s: float | None  # How late the event loop ran the timer, if that sent it.
    tasks: int
    log_written: int
    log_dropped: int
    log_oldest: str | None


class Unreachable(Tagged):
    replica: str
    generation: int


class Holder(Struct, array_like=True):
    """Of a stored response, as far as they are known."""

    replica: str = ""
    tenant: str | None = None


class Stored(Tagged):
    response: str
    holder: Holder


class Report(Tagged):
    """A request has ended."""

    model: str  # These two are empty if it had none.
    replica: str
    route: str
    status: int
    retries: int
    failovers: int
    queue_s: float
    first_token_s: float | None
    total_s: float
    prompt_tokens: int
    cached_tokens: int | None
    output_tokens: int
    expected_cached_tokens: int
    expected_tiers: dict[str, int] | None
    key: str  # Its name, if it had one and counts as usage.
    requests: int  # For that: 0 for the later prompts of one request.
    charge: Charge | None


class Unauthorized(Tagged):
    """A request had no key, or a wrong one."""


class Summary(Tagged):
    """The fields of a token-log record that lists show. There is one for each prompt."""

    id: str
    time: str
    request_id: str
    route: str
    model: str | None
    replica: str | None
    status: int
    warnings: list[str]
    prompt_index: int
    prompt_tokens: int | None
    cached_tokens: int | None
    expected_cached_tokens: int | None
    output_tokens: int | None
    queue_ms: float | None
    first_token_ms: float | None
    total_ms: float | None
    attempts: int
    finish_reason: str | None
    expected_tiers: dict[str, int] | None = None
    key: str | None = None


# From the core.


class Admitted(Tagged):
    id: int
    headers: list[tuple[str, str]] = []  # What is left of the key's limits.
    refusal: Refusal | None = None  # If that is too little.


class Grant(Tagged):
    id: int
    replica: str
    expected_cached_tokens: int = 0
    match: float = 0.0
    decision: dict[str, Any] = {}
    label: str = ""
    expected_tiers: dict[str, int] | None = None


class Refuse(Tagged):
    id: int
    refusal: Refusal


class Tock(Tagged):
    """Answers a `Tick`."""


class Changed(Tagged):
    replica: Row


class Removed(Tagged):
    model: str
    replica: str


class Abandon(Tagged):
    """The requests on this replica must move elsewhere."""

    model: str
    url: str
    cause: Cause


class Commit(Tagged):
    """Ends a `Prepare`: the settings are applied, or else dropped."""

    apply: bool


# Questions. Each has one `Answer`, of the type that its docstring gives.


class Prepare(Tagged):
    """To a relay: do all that can fail with these settings. None."""

    settings: Settings


class Inspect(Tagged):
    """To a relay: the decision, details and prompt of one of its records. JSON, or None."""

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


ToRelay = Prepare | Inspect | Flush | Rows | Owner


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


class Operate(Tagged):
    """Drain or restart. None, once it has begun or, with `wait`, ended."""

    operation: Literal["drain", "restart"]
    replica: str | None
    force: bool
    wait: bool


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
    | (Failure | Locate | Usage | Preview | Show | Operate | Reload)
    | (Propose | Join | Export)
)


class Ask(Tagged):
    id: int
    question: Question


class Answer(Tagged):
    id: int
    value: Any
    refusal: Refusal | None = None


Message = (
    (Hello | Rejected | Welcome | Ask | Answer)
    | (Admit | Submit | FirstToken | Done | Tick | Unreachable | Stored)
    | (Report | Summary | Unauthorized)
    | (Admitted | Grant | Refuse | Tock | Changed | Removed | Abandon | Commit)
)


def hello_from(gateway: str, settings: Settings) -> Hello:
    return Hello(VERSION, _hashing_of(settings), gateway, socket.gethostname(), os.getpid())


def _hashing_of(settings: Settings) -> str:
    routing = settings.routing
    return (
        f"hashing: {routing.hashing}, chunk_bytes: {routing.chunk_bytes}, "
        f"block_tokens: {routing.block_tokens}"
    )


def mismatch(hello: Hello, settings: Settings) -> str | None:
    """Why a core with these settings cannot serve the sender."""
    if hello.version != VERSION:
        return f"the core runs version {VERSION}, and this gateway {hello.version}"
    if hello.hashing != (ours := _hashing_of(settings)):
        return f"the core has `{ours}`, and this gateway `{hello.hashing}`"
    return None

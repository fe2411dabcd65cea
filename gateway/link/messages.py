"""All the messages between a relay and the core, and between gateways.

They hold no prompt text and no list of ids, unless an operator asks to see a request. Times are
durations, since the two ends may not share a clock. Every version must be able to read `Hello` and
`Rejected`.
"""

import os
import socket
from importlib.metadata import version
from typing import Any, Literal, Self

from msgspec import Struct, field

from prefixgate.config.settings import Settings
from prefixgate.gateway.errors import ApiError
from prefixgate.replicas.control.desired import Orders
from prefixgate.replicas.replica import AbandonCause, Replica, State, engine_id
from prefixgate.replicas.state_store import StateRow
from prefixgate.routing.messages import Job, Outcome

VERSION = f"{version('prefixgate')}/3"  # The last part goes up with any change to the messages.
HEARTBEAT_S = 0.25


# What the messages are made of.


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


# The core's news of replicas and settings, and a relay's of a replica.


class ReplicaView(Struct, frozen=True, array_like=True):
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
    prefills: bool = False
    ranks: int = 1
    weights: str | None = None
    emptied_at: float | None = None

    @classmethod
    def of(cls, replica: Replica) -> Self:
        return cls(*(getattr(replica, name) for name in cls.__struct_fields__))

    @property
    def engines(self) -> dict[str, int | None]:
        """The rank of each, by its id."""
        ranks = range(self.ranks) if self.ranks > 1 else [None]
        return {engine_id(self.id, rank): rank for rank in ranks}

    def __repr__(self) -> str:
        return f"Row({self.id!r})"  # Without its key.


class ReplicaChanged(Tagged):
    replica: ReplicaView


class ReplicaRemoved(Tagged):
    model: str
    replica: str


class Abandon(Tagged):
    """The requests on this replica must move elsewhere."""

    model: str
    url: str
    cause: AbandonCause


class Hold(Tagged):
    """Whether a model is paused or idle, and what it was last ordered to do."""

    model: str
    held: bool = False  # Its requests wait with no time limit, and it counts as ready.
    orders: Orders = Orders()


class StateRows(Tagged):
    """Rows of the state store. They pass between gateways on their relays' links, in order with
    all else there, so a `Barrier` also shows that every gateway has stored them."""

    rows: list[StateRow]


class Commit(Tagged):
    """Ends a `Prepare`: the settings are applied, or else dropped."""

    apply: bool


class Unreachable(Tagged):
    replica: str
    generation: int


News = ReplicaChanged | ReplicaRemoved | Abandon | Hold | StateRows | Commit | Unreachable


# How a link begins and stays open. Every version must be able to read `Hello` and `Rejected`.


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

    replicas: list[ReplicaView]


class Heartbeat(Tagged):
    """Every `HEARTBEAT_S`. It is also the heartbeat."""

    output: list[tuple[int, int]]  # The tickets whose streams have grown, and their tokens so far.
    lag_s: float | None  # How late the event loop ran the timer, if that sent it.
    tasks: int
    log_written: int
    log_dropped: int
    log_oldest: str | None


class HeartbeatAck(Tagged):
    """Answers a `Heartbeat`."""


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


Joining = Hello | Rejected | Welcome | Heartbeat | HeartbeatAck


# A request's way through the core. An `id` is the relay's own number for a ticket.


class Admit(Tagged):
    """A request of a key that has limits. It counts against them until `Done`."""

    id: int
    account: str
    running: bool = False  # It was let in earlier, so it cannot be refused.


class Admitted(Tagged):
    id: int
    headers: list[tuple[str, str]] = field(
        default_factory=list
    )  # What is left of the key's limits.
    refusal: Refusal | None = None  # If that is too little.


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
    label: str = ""  # and the label that it was sent with,
    rank: int | None = None  # to this rank.


class Grant(Tagged):
    id: int
    replica: str
    expected_cached_tokens: int = 0
    match: float = 0.0
    decision: dict[str, Any] = field(default_factory=dict)
    label: str = ""
    expected_tiers: dict[str, int] | None = None
    rank: int | None = None  # If the replica has several.
    split: bool = False  # One of the job's `prefillers` should compute its prompt.


class Refuse(Tagged):
    id: int
    refusal: Refusal


class FirstToken(Tagged):
    id: int


class Done(Tagged):
    """Ends a ticket, whether it was granted or still waits."""

    id: int
    outcome: Outcome | None = None


OfTicket = Admit | Admitted | Submit | Grant | Refuse | FirstToken | Done


# What a relay tells the core of requests that have ended.


class ResponseOwner(Struct, array_like=True):
    """Of a stored response, as far as they are known."""

    replica: str = ""
    tenant: str | None = None


class ResponseStored(Tagged):
    response: str
    holder: ResponseOwner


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


class RecordSummary(Tagged):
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
    error: str | None = None  # Short, and without the request that it may quote.
    reply_id: str | None = None
    custom_id: str | None = None
    rank: int | None = None
    prefill_replica: str | None = None


Ended = ResponseStored | Report | Unauthorized | RecordSummary


# Questions. Each has one `Answer`, of the type that its docstring gives.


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


class FindTenant(Tagged):
    """To a relay: the tenant of a stored response, by its usage file. Text, or None."""

    response: str


class Barrier(Tagged):
    """To a relay. None, which shows that it has heard all that was sent before."""


ToRelay = Barrier | Prepare | Inspect | Flush | Rows | FindTenant


class AttemptFailed(Tagged):
    """An attempt failed on its replica. `RetryVerdict`."""

    replica: str
    generation: int
    digest: int
    request_id: str
    lost: bool  # The replica was given up, so no probe is needed.
    answered: bool  # With an error of its own.
    deliveries: int
    untried: list[str]
    incidents: list[int]  # From the request's earlier verdicts.


class RetryVerdict(Struct, array_like=True):
    retry: bool
    avoid: list[str] = []
    incidents: list[int] = []


class Locate(Tagged):
    """A stored response's `Holder`."""

    response: str
    thorough: bool  # Its tenant matters, so the usage files are asked if need be.


class QueryUsage(Tagged):
    """The whole fleet's. JSON."""

    first_hour: int
    last_hour: int
    by: list[str]


class Preview(Tagged):
    """Where a job would go now. `Grant`."""

    model: str
    job: Job


class ReloadStatus(Struct, array_like=True):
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
    reload_status: ReloadStatus | None = None  # The asker's own gateway adds it on the way.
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
    "weights/abort",
    "weights/reset",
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


class ExportState(Tagged):
    """From another gateway that is about to become the core. A list of `StateRow`."""


class ProcessCommand(Tagged):
    """From a gateway's first process to another of its own. What the method of that name gives."""

    name: str


Question = (
    (ToRelay | ProcessCommand)
    | (AttemptFailed | Locate | QueryUsage | Preview | Show | Operate | Steer | Reload)
    | (Propose | Join | Export | ExportState)
)


class Ask(Tagged):
    id: int
    question: Question


class Answer(Tagged):
    id: int
    value: Any
    refusal: Refusal | None = None


Message = Joining | News | OfTicket | Ended | Ask | Answer

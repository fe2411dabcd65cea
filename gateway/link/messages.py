"""All the messages between a relay and the core, and between gateways.

They hold no prompt text and no list of ids, unless an operator asks to see a request. Times are
durations, since the two ends may not share a clock. A direct link hands over the very object, so
messages are frozen, and whoever wants to change a part of one copies it first.
"""

import os
import socket
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, Literal, Self

from msgspec import Struct, field

from prefixgate.config.settings import Settings
from prefixgate.gateway.errors import ApiError
from prefixgate.replicas.control.desired import Orders
from prefixgate.replicas.replica import AbandonCause, Replica, State, engine_id
from prefixgate.replicas.state_store import StateRow
from prefixgate.routing.messages import Job, Outcome

VERSION = f"{version('prefixgate')}/13"  # The last part goes up with any change to the messages.


class Part(Struct, frozen=True, array_like=True):
    """The base of whatever a message holds."""


class Tagged(Struct, frozen=True, tag=True, array_like=True):
    """The base of the messages, each of which carries its class's name."""


class Refusal(Part, frozen=True):
    """An `ApiError` on its way to the other end."""

    status: int
    message: str
    cause: str
    retry_after_s: float | None

    @classmethod
    def of(cls, error: ApiError) -> Self:
        return cls(
            status=error.status,
            message=error.message,
            cause=error.cause,
            retry_after_s=error.retry_after_s,
        )

    def error(self) -> ApiError:
        wait_s = self.retry_after_s
        return ApiError(self.status, self.message, retry_after_s=wait_s, cause=self.cause)


# News of replicas, settings and stored state.


class ReplicaView(Part, frozen=True):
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
    excused: bool = False
    launched: bool = False
    host_tokens: int | None = None
    disk_tokens: int | None = None

    @classmethod
    def of(cls, replica: Replica) -> Self:
        fields = {name: getattr(replica, name) for name in cls.__struct_fields__}
        fields["served"] = list(replica.served)
        return cls(**fields)

    @property
    def engines(self) -> dict[str, int | None]:
        """The rank of each of its engines, by the engine's id."""
        ranks = range(self.ranks) if self.ranks > 1 else [None]
        return {engine_id(self.id, rank): rank for rank in ranks}

    def __repr__(self) -> str:
        return f"ReplicaView({self.id!r})"  # Its key must not reach a log.


class ReplicaChanged(Tagged, frozen=True):
    replica: ReplicaView


class ReplicaRemoved(Tagged, frozen=True):
    model: str
    replica: str


class Abandon(Tagged, frozen=True):
    """The requests on this replica must move elsewhere."""

    model: str
    url: str
    cause: AbandonCause


class Hold(Tagged, frozen=True):
    """Whether a model is paused or idle, and what it was last ordered to do."""

    model: str
    held: bool = False  # Its requests wait with no time limit, and it counts as ready.
    orders: Orders = Orders()


class StateRows(Tagged, frozen=True):
    """Rows of the state store. They pass between gateways on their relays' links, in order with
    all else there, so a `Barrier` also shows that every gateway has stored them."""

    rows: list[StateRow]


class Commit(Tagged, frozen=True):
    """Ends a `Prepare`: the settings are applied, or else dropped."""

    apply: bool


class Unreachable(Tagged, frozen=True):
    """A relay could not connect to this replica."""

    replica: str
    generation: int


News = ReplicaChanged | ReplicaRemoved | Abandon | Hold | StateRows | Commit | Unreachable


# How a link begins. Every version must be able to read `Hello`, `Rejected` and `Join`.


class Hello(Tagged, frozen=True):
    version: str
    hashing: str  # It includes the size of a chunk and of a block.
    gateway: str  # The same for all processes of one `prefixgate serve`.
    host: str
    pid: int


class Rejected(Tagged, frozen=True):
    cause: str


class Welcome(Tagged, frozen=True):
    """The relay has the core's settings. It now tells of the tickets that it has open."""

    replicas: list[ReplicaView]


class RelayStats(Tagged, frozen=True):
    """A relay sends this several times a second."""

    output: list[tuple[int, int]]  # The tickets whose streams have grown, and their tokens so far.
    lag_s: float | None  # How late the event loop ran the timer, if that sent it.
    tasks: int
    log_written: int
    log_dropped: int
    log_oldest: str | None
    usage_file: str | None  # The identity of its usage file, once it has written to one.


def hello_from(gateway: str, settings: Settings) -> Hello:
    return Hello(
        version=VERSION,
        hashing=_hashing_of(settings),
        gateway=gateway,
        host=socket.gethostname(),
        pid=os.getpid(),
    )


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


Joining = Hello | Rejected | Welcome | RelayStats


# A request's way through the core. An `id` is the relay's own number for a ticket.


class Debt(Part, frozen=True):
    """What a key has spent of its limits, and has not yet got back."""

    requests: float
    tokens: float


class Debts(Tagged, frozen=True):
    """The core's figures for some accounts, and the number of relays that share their limits."""

    by_account: dict[str, Debt]
    relays: int


class SpentAlone(Tagged, frozen=True):
    """What a relay let keys spend while it had no core."""

    by_account: dict[str, Debt]


class Admit(Tagged, frozen=True):
    """A request of a key that has limits. It counts against them until `Done`."""

    id: int
    account: str
    running: bool = False  # It was let in earlier, so it cannot be refused.


class Admitted(Tagged, frozen=True):
    id: int
    debt: Debt | None = None
    refusal: Refusal | None = None  # It is set if the key is over a limit.


class Charge(Part, frozen=True):
    """Tokens that a key pays: an estimate at first, and in the end what that missed."""

    account: str
    tokens: int
    refusable: bool = False  # The later prompts of one request are not refused.


class SampledTurn(Part, frozen=True, gc=False):
    """The ids of a request that has ended, as far as a check of its next turn needs them."""

    history: int  # The next turn finds it by this digest.
    request_id: str
    # The JSON of the prompt's ids is cut in two: a head, known by its blocks' digests, and a tail.
    head_bytes: int
    head_digests: tuple[int, ...]
    tail: bytes
    outputs: tuple[bytes, ...]  # Each choice's ids, in the form of `ReplyState.output`.
    replaces_shorter: bool  # All turns of its session have this `history`.


class Fallback(Part, frozen=True):
    """Where a request may go if its own model has no replica, or keeps it waiting."""

    model: str
    after_s: float
    unreachable: bool = False  # The relay could reach no replica of its own model.


class Submit(Tagged, frozen=True):
    """One attempt wants a replica."""

    id: int
    model: str
    job: Job
    digest: int  # A hash of the request's body.
    charge: Charge | None = None
    running_at: str | None = None  # The replica's URL, if it was placed before this core knew,
    label: str = ""  # and the label that it was sent with,
    rank: int | None = None  # to this rank.
    follows: int = 0  # The `history` of the turn before it, if it has one.
    fallback: Fallback | None = None


class Grant(Tagged, frozen=True):
    id: int
    replica: str
    expected_cached_tokens: int = 0
    match: float = 0.0
    decision: dict[str, Any] = field(default_factory=dict)
    label: str = ""
    expected_tiers: dict[str, int] | None = None
    rank: int | None = None  # If the replica has several.
    split: bool = False  # One of the job's `prefillers` should compute its prompt.
    session: str | None = None
    earlier_turns: Sequence[SampledTurn] = ()  # Those that the request may be going on from.
    gpu_only: bool = False  # The engine has lower tiers, which this request must stay out of.

    @property
    def engine(self) -> str:
        return engine_id(self.replica, self.rank)


class Queued(Tagged, frozen=True):
    """A ticket with a `charge` has to wait. It has paid, so no later core may charge it again."""

    id: int


class Refuse(Tagged, frozen=True):
    id: int
    refusal: Refusal


class Preempt(Tagged, frozen=True):
    """These background tickets should give way. One that cannot may go on."""

    ids: list[int]


class FirstToken(Tagged, frozen=True):
    id: int


class Done(Tagged, frozen=True):
    """Ends a ticket, whether it was granted or still waits. It is often part of `RequestEnded`."""

    id: int
    outcome: Outcome | None = None


OfQuota = Debts | SpentAlone | Admit | Admitted
OfTicket = Submit | Grant | Queued | Refuse | Preempt | FirstToken | Done


# What a relay tells the core of requests that have ended.


class ResponseOwner(Part, frozen=True):
    """The replica and the tenant of a stored response, as far as they are known."""

    replica: str = ""
    tenant: str | None = None


class ResponseStored(Tagged, frozen=True):
    response: str
    holder: ResponseOwner


class Report(Part, frozen=True):
    """The figures of a request that has ended, for the metrics."""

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
    key: str  # Its name, if it had one and counts as usage.
    requests: int  # For that: 0 for the later prompts of one request.
    in_time: bool | None = None  # It is None if the model's targets say nothing about it.
    background: bool = False


class Unauthorized(Tagged, frozen=True):
    """A request had no key, or a wrong one."""


class RecordSummary(Tagged, frozen=True):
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
    session: str | None = None
    in_time: bool | None = None
    background: bool = False
    sent_ms: float | None = None
    # A record has this last field in its details. Where one replica is to blame, the sentence
    # begins with its name, as `UpstreamError.at` writes it.
    failed_attempts: Sequence[str] = ()


class RequestEnded(Tagged, frozen=True):
    """The one message that usually ends a request.

    Two of its parts go alone where one would otherwise wait for another. `Done` goes ahead if the
    attempt failed or the client is slow to take its reply, because an unused lease keeps other
    requests in the queue. The summaries follow if a replica must first be asked for the prompt's
    ids, because the lease and the key's charge must not wait for that.
    """

    report: Report
    charge: Charge | None = None  # What the key's advance payment missed.
    done: Done | None = None
    summaries: Sequence[RecordSummary] = ()
    sampled: SampledTurn | None = None


Ended = RequestEnded | RecordSummary | ResponseStored | Unauthorized


# Questions that the core asks a relay. Each gets one `Answer`.


class Prepare(Tagged, frozen=True):
    """Do all that can fail with these settings. A `Commit` follows."""

    settings: Settings


class Inspect(Tagged, frozen=True):
    """Give one of your records as JSON, with its prompt as text, or None."""

    record: str


class FlushUsage(Tagged, frozen=True):
    """Write your usage now, and give the identity of its file, or None."""


class ReadUsage(Tagged, frozen=True):
    """List the usage that you could not write and, with `stored`, that in your file."""

    first_hour: int
    last_hour: int
    by: tuple[str, ...]
    stored: bool


class FindTenant(Tagged, frozen=True):
    """Give the tenant that your usage file has for this stored response, or None."""

    response: str


class Barrier(Tagged, frozen=True):
    """The empty answer shows that the relay has handled all that was sent before."""


class AbortRequests(Tagged, frozen=True):
    """Abort the open requests that fit all the fields that are set, and give their number.

    A relay asks the core, which asks every relay.
    """

    model: str | None = None
    key: str | None = None  # A key's name, which is empty for requests that had none.
    ids: list[str] | None = None
    at_engines: bool = True  # An engine may be told the ids, so that it returns a partial reply.


class CountOthers(Tagged, frozen=True):
    """Give the number of open requests that have one of these ids, under another key's name."""

    key: str
    ids: list[str]


ToRelay = (
    Barrier | Prepare | Inspect | FlushUsage | ReadUsage | FindTenant | AbortRequests | CountOthers
)


# Questions that a relay asks the core.


class AttemptFailed(Tagged, frozen=True):
    """An attempt failed on its replica. The answer is a `RetryVerdict`."""

    replica: str
    generation: int
    digest: int
    request_id: str
    lost: bool  # The replica was given up, so no probe is needed.
    answered: bool  # The replica sent an error of its own.
    deliveries: int
    untried: list[str]
    incidents: list[int]  # From the request's earlier verdicts.
    cause: str  # A sentence, without the request that the replica may have quoted.


class RetryVerdict(Part, frozen=True):
    retry: bool
    avoid: list[str] = []
    incidents: list[int] = []


class Locate(Tagged, frozen=True):
    """Give the `ResponseOwner` of a stored response."""

    response: str
    thorough: bool  # Its tenant matters, so the usage files are asked if need be.


class Preview(Tagged, frozen=True):
    """Give the `Grant` that this job would get now."""

    model: str
    job: Job


class IdentifySession(Tagged, frozen=True):
    """Give the id of this job's session among the model's, or None if it has none."""

    model: str
    job: Job


class ReloadStatus(Part, frozen=True):
    """The state of one gateway's settings file."""

    gateway: str = ""
    path: str | None = None
    problem: str | None = None
    applied: int = 0
    refused: int = 0


class AdminCall(Tagged, frozen=True):
    """An operator's call, or a scrape. The answer is an `AdminReply`."""

    method: Literal["GET", "POST"]
    path: str  # Such as `/admin/status`. An id that the URL's path held is in `query`.
    query: dict[str, str] = field(default_factory=dict)
    body: bytes = b"{}"
    # The asker's own gateway adds these two on the way.
    reload_status: ReloadStatus = ReloadStatus()
    process_metrics: bytes = b""


# These two calls are the main port's. No route of the admin port leads to them.
PUBLIC_METRICS, REPLICA_METRICS = "public metrics", "replica metrics"


class AdminReply(Part, frozen=True):
    body: bytes
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)


class CountRequests(Tagged, frozen=True):
    """Give the number of these models' requests that are queued or running."""

    models: list[str]


class FinishSession(Tagged, frozen=True):
    """The client of this session will send no more turns."""

    account: str
    session: str


ToCore = (
    AttemptFailed
    | Locate
    | Preview
    | AdminCall
    | AbortRequests
    | CountRequests
    | FinishSession
    | IdentifySession
)


# Questions that one gateway of a cluster asks another.


class Join(Tagged, frozen=True):
    """Is there a core here that the asker may follow? The answer is a `Role`."""

    hello: Hello
    address: str = ""
    file_digest: str = ""  # It stands for the settings in the asker's file.


Role = Literal["core", "follower", "yourself"]


# How a gateway's file compares with what that gateway last ran.
FileState = Literal["edited", "unchanged", "first_seen"]


class Propose(Tagged, frozen=True):
    """Apply the settings in the asker's file everywhere, unless the cluster has newer ones."""

    settings: Settings
    file_state: FileState


class ExportIndex(Tagged, frozen=True):
    """Give the index of each model as bytes, in case the asker becomes the core."""


class ExportState(Tagged, frozen=True):
    """Give a `GatewayState` to a gateway that is about to become the core."""


class GatewayState(Part, frozen=True):
    rows: list[StateRow]
    settings: Settings  # Those that are in force there.


ToGateway = Join | Propose | ExportIndex | ExportState


class ProcessCommand(Tagged, frozen=True):
    """A gateway's first process tells another of its own to call the method of this name."""

    name: str


Question = ToRelay | ToCore | ToGateway | ProcessCommand


class Ask(Tagged, frozen=True):
    id: int
    question: Question


class Answer(Tagged, frozen=True):
    id: int
    value: Any
    refusal: Refusal | None = None


Message = Joining | News | OfQuota | OfTicket | Ended | Ask | Answer

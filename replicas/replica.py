"""What the rest of the program sees of a replica, and what the fleet tells it."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple, Protocol

from prefixgate.replicas.tasks import ExpectedError
from prefixgate.routing.messages import BatchMark, CacheEvent, EngineLoad

JUST_STARTING = "It is starting."  # The `problem` of a replica whose start nothing holds up.


class State(StrEnum):
    STARTING = "starting"
    READY = "ready"
    DRAINING = "draining"
    STOPPED = "stopped"
    FAILED = "failed"
    PAUSED = "paused"  # Also while it lacks its model's weights.
    ASLEEP = "asleep"

    @property
    def resting(self) -> bool:
        return self in (State.PAUSED, State.ASLEEP)

    @property
    def up(self) -> bool:
        return self is State.READY or self.resting


class AbandonCause(StrEnum):
    """Why a replica's requests must move. Only a crash can be the doing of one of them."""

    CRASH = "crash"  # Its process or its engine ended, unasked.
    HUNG = "hung"  # The gateway has given up on it.
    DRAIN = "drain"  # The gateway is stopping it, and waits no longer.


class Pool(NamedTuple):
    """Replicas that stand in for each other. A model has one pool, or with `prefill` two."""

    model: str
    prefills: bool = False

    def __str__(self) -> str:
        return f"{self.model}'s prefill pool" if self.prefills else self.model


@dataclass(slots=True, frozen=True)
class ReplicaFailure:
    at: float  # Unix time.
    cause: str  # A sentence.
    output: str = ""  # The engine's last lines, and a hint, if it was launched here.


@dataclass(slots=True)
class EventCounts:
    """Counts of a replica's KV events, over all its restarts. Changes are not announced."""

    batches: int = 0
    gaps: int = 0  # Times that batches went missing, whether or not a replay brought them back.
    skipped: int = 0  # Events, or whole batches, that were malformed or of an unknown type.


class DraftCounts:
    """Follows how many tokens a sequence gains in a step. Changes are not announced."""

    _HALF_LIFE_TOKENS = 20_000

    def __init__(self) -> None:
        self._read = 0.0, 0.0
        self._tokens = self._steps = 0.0

    @property
    def tokens_per_step(self) -> float | None:
        """It is None unless the engine speculates, and has generated something."""
        return self._tokens / self._steps if self._steps > 0 else None

    def update(self, generated: float, accepted: float | None) -> None:
        """Take the engine's counters. Each step gives one token that was not a draft."""
        if accepted is None or generated < self._read[0]:  # It may have restarted without drafts.
            self._read, self._tokens, self._steps = (0, 0), 0, 0
        if accepted is not None:
            tokens, drafts = generated - self._read[0], accepted - self._read[1]
            kept = 0.5 ** (tokens / self._HALF_LIFE_TOKENS)
            self._tokens = self._tokens * kept + tokens
            self._steps = self._steps * kept + tokens - drafts
            self._read = generated, accepted


class EventRewind:
    """Asks an engine's follower to tell its events again, for an index that was restored."""

    def __init__(self) -> None:
        self.asked = asyncio.Event()
        self._mark: BatchMark | None = None

    def to(self, mark: BatchMark) -> None:
        self._mark = mark
        self.asked.set()

    def take(self) -> BatchMark | None:
        mark, self._mark = self._mark, None
        self.asked.clear()
        return mark


class Engine:
    """One cache and one queue: a data-parallel rank, or all of a replica that has just one."""

    __slots__ = ("events", "id", "load", "number", "rank", "replica", "rewind")

    def __init__(self, replica: "Replica", rank: int | None = None, number: int = 0) -> None:
        self.replica = replica
        self.rank = rank  # The value of `X-data-parallel-rank`, or None if it is the only one.
        self.number = number  # Its label in metrics and events, where all ports' ranks count.
        self.id = engine_id(replica.id, rank)
        self.events = False  # Its KV events are being followed.
        self.rewind = EventRewind()
        self.load: EngineLoad | None = None  # Its latest gauges. Changes are not announced.


def engine_id(replica: str, rank: int | None) -> str:
    return replica if rank is None else f"{replica}:{rank}"


@dataclass(slots=True, eq=False)
class Replica:
    """What is known of one replica. Only its `ReplicaWriter` assigns to it, and the rest read.

    The exceptions are counters, which are marked as not announced. Its monitor adds to those.
    """

    id: str  # Safe in a header, a URL path and a file name.
    model: str
    url: str  # No trailing slash and no /v1. A launched replica's may change when it restarts.
    api_key: str | None = field(default=None, repr=False)
    launched: bool = False
    openai: bool = False  # It may have nothing but OpenAI's routes, so no other is called.
    state: State = State.STARTING
    routable: bool = False  # Ready, or ejected but the last of its model, which is still tried.
    generation: int = 0  # Goes up whenever its cache must be taken for empty.
    pid: int | None = None
    restarts: int = 0
    problem: str | None = None  # Why it is not ready, in a sentence.
    last_failure: ReplicaFailure | None = None  # Stays after it has recovered.
    earlier_failures: tuple[ReplicaFailure, ...] = ()  # The few before that, newest first.
    key_refused: bool = False  # Waiting will not help: its key must be put right.
    block_size: int | None = None
    cache_tokens: int | None = None  # This and `host_tokens` are sizes for each engine.
    host_tokens: int | None = None  # These three are as in `ReplicaInfo`.
    disk: str | None = None
    disk_tokens: int | None = None
    # Cached tokens by the engine's own count, over all its restarts. Changes are not announced.
    tier_hits: Counter[str] = field(default_factory=Counter)
    events: bool = False  # The KV events of all its engines are being followed.
    event_counts: EventCounts = field(default_factory=EventCounts)
    drafts: DraftCounts = field(default_factory=DraftCounts)
    gpus: tuple[str, ...] = ()  # As CUDA_VISIBLE_DEVICES names them.
    served: list[dict[str, Any]] = field(default_factory=list)  # The entries of its /v1/models.
    prefills: bool = False  # It is of its model's `prefill` pool.
    weights: str | None = None  # Their version, if its model has `control`.
    excused: bool = False  # A control call of the gateway may be keeping its engine from working.
    emptied_at: float | None = None  # Unix time at which its generation began, if that was seen.
    engines: tuple[Engine, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.engines = (Engine(self),)

    @property
    def pool(self) -> Pool:
        return Pool(self.model, self.prefills)

    @property
    def ranks(self) -> int:
        return len(self.engines)


class Observer(Protocol):
    """The fleet calls these on the event loop. They must be quick and must not raise."""

    def replica_changed(self, replica: Replica) -> None:
        """Any field has changed. Also called once for each replica when it joins."""

    def replica_removed(self, replica: Replica) -> None: ...

    def engine_load(self, engine: Engine, load: EngineLoad) -> None: ...

    def cache_events(self, engine: Engine, events: list[CacheEvent]) -> None: ...

    def in_flight(self, replica: Replica) -> int:
        """How many of the gateway's requests it has now."""

    def progress(self, replica: Replica) -> int:
        """A count that grows with its output. A hung engine still sends headers and errors."""

    def abandon(self, replica: Replica, cause: AbandonCause) -> None:
        """The requests that it holds must move elsewhere."""


# Why the fleet refuses or fails an operation.


class FleetError(ExpectedError):
    """The message is for the operator."""


class UnknownReplica(FleetError):
    pass


class LastReplica(FleetError):
    """The operation would leave a model without a ready replica."""


class RestartFailed(FleetError):
    pass


class Conflict(FleetError):
    """The model is in no state for this operation."""

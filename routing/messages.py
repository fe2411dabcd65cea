"""What the scheduler is told and what it answers: plain data, so it could live in any process."""

from array import array
from dataclasses import dataclass
from enum import Enum
from typing import Any

from msgspec import Raw, Struct, msgpack

from prefixgate.routing.prompt.hashing import Prefix


class Job(Struct, eq=False):
    """One attempt at one request."""

    prefix: Prefix  # Without keys if the prompt could not be read: the job is then placed by load.
    streamed: bool = False
    max_output: int | None = None
    sequences: int = 1  # Prompts times choices.
    priority: int = 0  # Lower goes first, as in vLLM.
    hint: int | None = None  # Hash of the client's session id or cache key.
    avoid: frozenset[str] = frozenset()  # Replicas that failed it: used only if no other is ready.
    only: frozenset[str] | None = None  # The replicas that can serve it, if not all can.
    body_bytes: int = 0  # Memory that the request holds while it waits.
    other_size: int = 0  # Of all its prompts after the first, in the prefix's unit.
    labelled: bool = True  # The engine will copy the lease's label into its KV events.
    resumed: bool = False  # Its stream has begun, so it goes first and is never refused.
    account: str = ""  # Whose fair share it counts against,
    weight: float = 1.0  # and the size of that share, above 0.
    prefillers: frozenset[str] = frozenset()  # The prefill replicas that may compute its prompt.
    first_leg: bool = False  # It is that computation, so it goes to one of them.
    rank: int | None = None  # Of the one replica in `only`, if a batch has planned that too.
    adapter: str | None = None  # One that its replica may have to load first.


class Lease(Struct, eq=False):
    """A job's share of a replica's load, until `Scheduler.done` releases it."""

    job: Job
    replica: str
    expected_cached_tokens: int
    match: float  # Share of the prompt expected in the replica's cache, 0 to 1.
    decision: dict[str, Any]  # The policy and each candidate's score, ready for JSON.
    label: str = ""  # For the request's `X-Session-ID`; empty if the index needs none.
    expected_tiers: dict[str, int] | None = None  # `expected_cached_tokens` by gpu, host and disk.
    split: bool = False  # The replica is to pull the prompt's blocks from a prefill replica.


@dataclass(slots=True, frozen=True)
class Expired:
    """The job has left the queue with no replica: as a rule, at the queue's time limit."""

    job: Job
    stranded: bool = False  # Sooner, because all the replicas that its `only` names are gone.
    retry_after_s: float | None = None  # Or because a full queue gave its place to another account.


class QueueFull(Exception):
    def __init__(self, retry_after_s: float) -> None:
        super().__init__(retry_after_s)
        self.retry_after_s = retry_after_s


class Outcome(Struct, frozen=True):
    """What a reply showed. Whatever the engine did not report is None."""

    completed: bool = False  # The reply ended well, so its times are worth learning from.
    prefilled: bool = False  # The engine produced output, so it has cached the prompt.
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    engine_queue_s: float | None = None  # These three are the engine's own per-request timings.
    engine_first_token_s: float | None = None
    engine_per_token_s: float | None = None
    pull_s: float | None = None  # From the start of a second leg to its first token.


@dataclass(slots=True, frozen=True)
class ReplicaInfo:
    id: str
    ready: bool  # It may be given new jobs.
    generation: int = 0  # Changes whenever its cache must be taken for empty.
    block_size: int | None = None  # The engine's own, in tokens; None until known.
    cache_tokens: int | None = None
    events: bool = False  # Its KV events are being followed.
    url: str = ""  # With `life`, names it to another core, as ids may not.
    host_tokens: int | None = None  # Its tier in host memory: 0 if it has none, None if unknown.
    disk: str | None = None  # Names the store that it shares with others, where that is known.
    disk_tokens: int | None = None  # What that store may hold.
    life: str = ""  # Differs after a restart, where that is known: a process id, say.
    slots: int | None = None  # The sequences that it runs at once, if that need not be learned.
    adapter_slots: int | None = None  # The adapters that it keeps in memory.


@dataclass(slots=True, frozen=True)
class EngineLoad:
    """A replica's own gauges, which also count work that did not come through this gateway."""

    running: int
    waiting: int
    kv_usage: float  # Share of the cache held by live requests, 0 to 1.


class Medium(Enum):
    GPU = "gpu"
    HOST = "host"
    DISK = "disk"  # Taken to be shared by all of a model's replicas,
    OWN_DISK = "own disk"  # unless the engine says that it is not.


class BlocksStored(Struct, frozen=True):
    """Consecutive blocks in the GPU's cache. Hashes are the last 64 bits of the engine's."""

    hashes: list[int]
    parent: int | None  # None at the start of a prompt.
    token_ids: Raw  # Still in msgpack, since few are ever read.
    block_size: int
    root: int  # `root_key` of the model or adapter and the salt; counts only without a parent.
    label: str = ""  # The request's `X-Session-ID`.

    def ids(self) -> list[int] | None:
        """None unless they are those of just these blocks."""
        try:
            ids: list[int] = msgpack.decode(self.token_ids)
            array("I").fromlist(ids)
        except (ValueError, TypeError, OverflowError, RecursionError):
            return None
        return ids if len(ids) == len(self.hashes) * self.block_size else None


class BlocksCopied(Struct, frozen=True):
    """Blocks that a tier below the GPU has stored, in any order."""

    hashes: list[int]
    medium: Medium


class BlocksRemoved(Struct, frozen=True):
    hashes: list[int]
    medium: Medium = Medium.GPU


@dataclass(slots=True, frozen=True)
class CacheCleared:
    """The engine's caches are empty, or events were lost and nothing known can be trusted."""

    only_gpu: bool = False  # The engine's own reset, which may or may not spare its host tier.


class BatchMark(Struct, frozen=True):
    """The events up to here were those of the engine's batch with this number and digest."""

    sequence: int
    digest: int


class DiskDropped(Struct, frozen=True):
    """Blocks that the gateway has deleted from a shared folder, which no engine announces."""

    disk: str
    hashes: list[int] | None  # The last 64 bits of the engine's; None for all that it held.


CacheEvent = BlocksStored | BlocksCopied | BlocksRemoved | CacheCleared | DiskDropped | BatchMark

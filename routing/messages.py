"""The plain data that the scheduler is given and returns, which can cross between processes.

Wherever a field says `replica`, it holds the id of an engine. For a replica with several
data-parallel ranks, that is the id of one rank.
"""

from array import array
from dataclasses import dataclass
from enum import Enum
from math import inf
from typing import Any

from msgspec import Raw, Struct, msgpack

from prefixgate.routing.prompt.hashing import Prefix


class Lineage(Struct, frozen=True, array_like=True):
    """Digests of a chat's text, which link its turns even where they are shorter than a key."""

    prompt: int
    before_reply: int  # This covers what precedes its last reply, and is 0 if it has no reply.


class Job(Struct, eq=False):
    """One attempt to serve one request."""

    prefix: Prefix  # If it has no keys, as the prompt could not be read, load alone decides.
    streamed: bool = False
    max_output: int | None = None
    sequences: int = 1  # This is the number of prompts times the number of choices.
    priority: int = 0  # Lower goes first, as in vLLM.
    session: str | None = None  # If the client names none, the scheduler fills this in.
    lineage: Lineage | None = None
    conversational: bool = True  # It may be a turn of a session, unlike an embedding or a batch.
    last_engine: str | None = None  # The scheduler notes here where its session was last served.
    # These engines failed it, so they are used only if no other is ready.
    avoid: frozenset[str] = frozenset()
    only: frozenset[str] | None = None  # If this is set, no other engine can serve it.
    in_time_s: float = inf  # Its first token is late if it comes more than this after its arrival.
    body_bytes: int = 0  # The request holds this much memory while it waits.
    other_size: int = 0  # This is the size of all prompts after the first, in the prefix's unit.
    labelled: bool = True  # The engine will copy the lease's label into its KV events.
    resumed: bool = False  # Its stream has begun, so it goes first and is never refused.
    account: str = ""  # It counts against this key's fair share.
    weight: float = 1.0  # This is the size of that share, and is above 0.
    prefillers: frozenset[str] = frozenset()  # These prefill engines may compute its prompt.
    first_leg: bool = False  # It only computes a prompt, so it goes to a prefill engine.
    rank: int | None = None  # A batch may pin it to this rank of the one replica in `only`.
    adapter: str | None = None  # Its engine may have to load this adapter first.
    background: bool = False  # It gets only what online jobs leave. The rest apply to such jobs.
    planned: str | None = None  # Its batch has meant it for this engine.
    deadline_s: float | None = None  # Its result is due so soon. Default: the queue's time limit.
    gpu_only: bool = False  # The engine will be told to keep its prompt out of the lower tiers.


class Lease(Struct, eq=False):
    """A job's place on an engine. It counts as load there until `Scheduler.done` releases it."""

    job: Job
    replica: str
    expected_cached_tokens: int
    match: float  # This share of the prompt, from 0 to 1, is expected to be cached.
    decision: dict[str, Any]  # It names the policy and each candidate's score, as JSON can.
    label: str = ""  # It is sent as `X-Session-ID`, and is empty if the index needs none.
    # This divides `expected_cached_tokens` into gpu, host and disk.
    expected_tiers: dict[str, int] | None = None
    split: bool = False  # The engine is to pull the prompt's blocks from a prefill engine.


@dataclass(slots=True, frozen=True)
class Expired:
    """The job has left the queue without an engine, usually at the queue's time limit."""

    job: Job
    stranded: bool = False  # It left early, because every engine that its `only` names is gone.
    # This is set if a full queue gave its place to another account.
    retry_after_s: float | None = None
    without_place: bool = False  # Its session was still waiting for a place.


class QueueFull(Exception):
    """The queue has no room for the job."""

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
    # This long passed from the start of a second leg to its first token.
    pull_s: float | None = None


@dataclass(slots=True, frozen=True)
class ReplicaInfo:
    """What the scheduler needs to know about one engine."""

    id: str
    ready: bool  # It may be given new jobs.
    generation: int = 0  # It changes whenever the engine's cache must be taken for empty.
    block_size: int | None = None  # This is in tokens, and None until it is known.
    cache_tokens: int | None = None
    events: bool = False  # Its KV events are being followed.
    # Together with `life` it identifies the engine to another core, whose ids may differ.
    url: str = ""
    # This is the size of its tier in host memory: 0 if it has none, None if unknown.
    host_tokens: int | None = None
    disk: str | None = None  # This names the store that it shares with others, if that is known.
    disk_tokens: int | None = None  # That store holds at most this many.
    life: str = ""  # It differs after a restart, as a process id does, if that is known.
    slots: int | None = None  # It runs this many sequences at once. If None, that is learned.
    adapter_slots: int | None = None  # It keeps this many adapters in memory.


@dataclass(slots=True, frozen=True)
class EngineLoad:
    """An engine's own gauges, which also count work that did not come through this gateway."""

    running: int
    waiting: int
    kv_usage: float  # Running requests hold this share of the cache, from 0 to 1.


class Medium(Enum):
    """The cache tier that an event is about."""

    GPU = "gpu"
    HOST = "host"
    DISK = "disk"  # All of a model's engines are taken to share it.
    OWN_DISK = "own disk"  # The engine has said that its disk is not shared.


class BlocksStored(Struct, frozen=True):
    """The GPU has stored consecutive blocks. Each hash is the last 64 bits of the engine's."""

    hashes: list[int]
    parent: int | None  # It is None at the start of a prompt.
    token_ids: Raw  # They stay in msgpack, since few are ever read.
    block_size: int
    # This is the `root_key` of the model or adapter and the salt. It counts only if there is no
    # parent.
    root: int
    label: str = ""  # This is the request's `X-Session-ID`.

    def ids(self) -> list[int] | None:
        """Decode the token ids, or return None unless they fill exactly these blocks."""
        try:
            ids: list[int] = msgpack.decode(self.token_ids)
            array("I").fromlist(ids)
        except (ValueError, TypeError, OverflowError, RecursionError):
            return None
        return ids if len(ids) == len(self.hashes) * self.block_size else None


class BlocksCopied(Struct, frozen=True):
    """A tier below the GPU has stored these blocks, which come in any order."""

    hashes: list[int]
    medium: Medium


class BlocksRemoved(Struct, frozen=True):
    """A tier has evicted these blocks."""

    hashes: list[int]
    medium: Medium = Medium.GPU


@dataclass(slots=True, frozen=True)
class CacheCleared:
    """The engine's caches are empty, or events were lost and nothing known can be trusted."""

    only_gpu: bool = False  # The engine reset its cache, which may or may not spare its host tier.


class BatchMark(Struct, frozen=True):
    """The events up to here were those of the engine's batch with this number and digest."""

    sequence: int
    digest: int


class DiskDropped(Struct, frozen=True):
    """The gateway has deleted blocks from a shared folder, which no engine announces."""

    disk: str
    hashes: list[int] | None  # None means that all of the folder's blocks are gone.


CacheEvent = BlocksStored | BlocksCopied | BlocksRemoved | CacheCleared | DiskDropped | BatchMark

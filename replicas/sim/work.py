"""What goes into the simulated engine, and what comes out."""

from bisect import bisect_right
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from prefixgate.replicas.sim.tiers import Moved

Tag = TypeVar("Tag")


@dataclass(slots=True, eq=False)
class SimRequest(Generic[Tag]):
    """One sequence, known by its lengths and its blocks' keys alone."""

    # A chained, non-negative key for each whole block of the prompt, then of the output. The engine
    # only reads the list. A block past its end is cached under a negative key that matches nothing.
    keys: list[int]
    prompt_tokens: int
    output_tokens: int
    tag: Tag  # The caller's own.
    hit_limit: int | None = None  # The most tokens that may come from the cache.
    known_hit: int = field(default=0, kw_only=True)  # So many are cached, whatever its keys say.
    pull_token_s: float | None = None  # What it lacks comes from another engine, at this speed.
    max_offload_tokens: int | None = None  # The lower tiers get no more of its prompt.

    # The engine writes the rest. Times are the caller's, and None until they have happened.
    cached_tokens: int = field(
        default=0, init=False
    )  # When it was first scheduled, from every tier,
    host_tokens: int = field(default=0, init=False)  # of which these two were loaded.
    disk_tokens: int = field(default=0, init=False)
    pulled_tokens: int = field(default=0, init=False)  # Beyond `cached_tokens`.
    loaded_at: float = field(default=0.0, init=False)
    generated: int = field(default=0, init=False)
    steps: int = field(default=0, init=False)  # That took this many, which drafts make fewer.
    computed: int = field(default=0, init=False)  # Tokens whose KV it holds.
    preemptions: int = field(default=0, init=False)
    arrived_at: float = field(default=0.0, init=False)
    scheduled_at: float | None = field(default=None, init=False)
    first_token_at: float | None = field(default=None, init=False)
    finished_at: float | None = field(default=None, init=False)
    stored: list[int] = field(default_factory=list, init=False)  # Its whole blocks in the cache.
    held: int = field(default=0, init=False)  # How many blocks it has, a partial one included.
    made_up_keys: list[int] = field(default_factory=list, init=False)  # Those that follow `keys`.


@dataclass(slots=True)
class StoredKeys(Generic[Tag]):
    """New blocks, from number `first` of `request` on. A key may be stored more than once."""

    keys: list[int]
    parent: int | None
    request: SimRequest[Tag]
    first: int


class RemovedKeys(NamedTuple):
    """One copy of each of these keys was evicted."""

    keys: list[int]


@dataclass(slots=True)
class StepResult(Generic[Tag]):
    """What one step did, or one run of steps that only decoded."""

    ended_at: float
    tokens: int  # Each of `emitted` gained this many, unless it began or ended.
    emitted: list[SimRequest[Tag]]
    started: list[SimRequest[Tag]]  # Those of them whose first token this is.
    finished: list[SimRequest[Tag]]
    events: list[StoredKeys[Tag] | RemovedKeys | Moved]


@dataclass(slots=True)
class DecodeRun:
    """Steps in a row over one batch, each longer than the last by the same amount."""

    start: float
    steps: int
    first_s: float
    growth_s: float = 0.0

    def end_of(self, step: int) -> float:
        """When that step ends, counting from 1."""
        return self.start + step * (self.first_s + self.growth_s * (step - 1) / 2)

    def done_by(self, now: float) -> int:
        if self.end_of(self.steps) <= now:
            return self.steps
        return bisect_right(range(1, self.steps), now, key=self.end_of)

    def cut(self, now: float) -> None:
        """Stop after the step that is under way at `now`."""
        self.steps = min(self.steps, self.done_by(now) + 1)

"""What a trial found, whether it counts, and the capacity that it shows."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import msgspec

from benchmarks.bench.plan import LIMITS, Trial
from prefixgate.loadtest.client.summary import Summary

_SHARE = 0.05

ENOUGH = 0.9  # Capacity is the highest load at which this share is served in time.
_MAX_SENDER_LATENESS_S = 0.02 * LIMITS.first_token_s
_MAX_ENGINE_LATE_SHARE = 0.1
_MAX_BLIND_SHARE = 0.01


class _Record(msgspec.Struct):
    prompt_tokens: int | None = None
    expected_cached_tokens: int | None = None
    cached_tokens: int | None = None


@dataclass(frozen=True, slots=True)
class Accuracy:
    """How closely the gateway foresaw the engines' cache hits, by its token log."""

    requests: int
    within_block: int
    within_share: int  # 5% of the prompt.


def read_accuracy(log: Path, records: int, block_size: int) -> Accuracy | None:
    """Over the first `records`. None if there is no log, or no served request in it."""
    if not log.exists():
        return None
    with log.open("rb") as file:
        read = [msgspec.json.decode(line, type=_Record) for line in islice(file, records)]
    errors = [
        (abs((each.expected_cached_tokens or 0) - each.cached_tokens), each.prompt_tokens)
        for each in read
        if each.cached_tokens is not None and each.prompt_tokens
    ]
    within_block = sum(error <= block_size for error, _ in errors)
    within_share = sum(error <= _SHARE * prompt for error, prompt in errors)
    return Accuracy(len(errors), within_block, within_share) if errors else None


@dataclass(frozen=True, slots=True)
class Sweep:
    trial: Trial
    stages: list[Summary]  # By rising load.
    # These three cover all requests up to the last stage that was served in time.
    hit_rate: float | None
    predicted_hit_rate: float | None
    accuracy: Accuracy | None
    engine_late_share: float  # Of the time, with a step overdue: the worst engine and stage.
    blind_share: float

    @property
    def sender_lateness_s(self) -> float:
        return max(stage.p99_lateness_s or 0.0 for stage in self.stages)

    @property
    def flaw(self) -> str | None:
        """Why it does not count, if it does not."""
        if self.sender_lateness_s > _MAX_SENDER_LATENESS_S:
            return f"short of CPU: requests were sent {self.sender_lateness_s:.2f} s late"
        if self.engine_late_share > _MAX_ENGINE_LATE_SHARE:
            return f"short of CPU: an engine was late {self.engine_late_share:.0%} of the time"
        if self.blind_share > _MAX_BLIND_SHARE:
            return f"{self.blind_share:.0%} of requests were routed without their tokens"
        return None

    @property
    def capacity(self) -> float:
        """Between the last stage that is served in time and the next; no load is always served."""
        curve = [(0.0, 1.0), *((stage.load, stage.in_time) for stage in self.stages)]
        last = max(n for n, (_, share) in enumerate(curve) if share >= ENOUGH)
        if last + 1 == len(curve):
            return curve[last][0]
        (low, above), (high, below) = curve[last : last + 2]
        return low + (high - low) * (above - ENOUGH) / (above - below)

    @property
    def bracketed(self) -> bool:
        """Whether the sweep had loads on both sides of the capacity."""
        shares = [stage.in_time for stage in self.stages]
        return shares[-1] < ENOUGH <= max(shares)

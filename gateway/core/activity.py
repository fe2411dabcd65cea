"""Traffic over the last minutes, in slices of a few seconds."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from random import random
from typing import Any

from prefixgate.gateway.link.messages import Summary
from prefixgate.gateway.tokenlog.outcomes import Ending, ending_of

WINDOW_S = 60
SLICE_S = 2
_HISTORY_S = 120
_MAX_SAMPLES = 64  # Of a replica's times in one slice.


@dataclass(slots=True)
class _Tally:
    requests: int = 0
    errors: int = 0
    refused: int = 0
    retries: int = 0
    failed_attempts: int = 0
    prompt_tokens: int = 0  # Only of prompts whose hit the engine reported.
    cached_tokens: int = 0
    timed: int = 0
    first_token_ms: list[float] = field(default_factory=list)  # An even sample of the `timed`.


class Activity:
    def __init__(self, now: float) -> None:
        self.totals = dict.fromkeys(Ending, 0)  # Of requests, since the start.
        self._started = now
        self._slices: deque[tuple[int, dict[tuple[str | None, str | None], _Tally]]] = deque(
            [(int(now // SLICE_S), {})], maxlen=_HISTORY_S // SLICE_S + 1
        )

    def add(self, record: Summary, model: str | None, now: float) -> None:
        """`model` is a served one's name: the record's may be whatever a client sent."""
        tally = self._tally(model, record.replica, now)
        if record.prompt_tokens and record.cached_tokens is not None:
            tally.prompt_tokens += record.prompt_tokens
            tally.cached_tokens += record.cached_tokens
        if record.prompt_index:
            return
        tally.requests += 1
        self.totals[ending := ending_of(record)] += 1
        if ending is not Ending.SERVED:
            tally.errors += ending is Ending.FAILED
            tally.refused += ending is Ending.REFUSED
            tally.retries += max(record.attempts - 1, 0)
        if record.first_token_ms is not None:
            tally.timed += 1
            if tally.timed <= _MAX_SAMPLES:
                tally.first_token_ms.append(record.first_token_ms)
            elif (place := int(random() * tally.timed)) < _MAX_SAMPLES:
                tally.first_token_ms[place] = record.first_token_ms

    def attempt_failed(self, model: str | None, replica: str, now: float) -> None:
        self._tally(model, replica, now).failed_attempts += 1

    def _tally(self, model: str | None, replica: str | None, now: float) -> _Tally:
        if (number := int(now // SLICE_S)) != self._slices[-1][0]:
            self._slices.append((number, {}))
        tallies, key = self._slices[-1][1], (model, replica)
        return tallies.get(key) or tallies.setdefault(key, _Tally())

    def summary(
        self, now: float, model: str | None = None, replica: str | None = None
    ) -> dict[str, Any]:
        """Of the last `WINDOW_S`, for everything or for one model or replica."""
        first = int((now - WINDOW_S) // SLICE_S) + 1
        tallies = (
            tally
            for number, tallies in self._slices
            if number >= first
            for key, tally in tallies.items()
            if model in (None, key[0]) and replica in (None, key[1])
        )
        return _summed(tallies, max(now - max(first * SLICE_S, self._started), 1))

    def history(self, now: float) -> list[dict[str, Any]]:
        """A summary of each whole slice, oldest first."""
        slices, current = dict(self._slices), int(now // SLICE_S)
        numbers = range(current - _HISTORY_S // SLICE_S, current)
        return [_summed(slices.get(number, {}).values(), SLICE_S) for number in numbers]


def _summed(parts: Iterable[_Tally], seconds: float) -> dict[str, Any]:
    tallies = list(parts)
    requests, prompt = sum(t.requests for t in tallies), sum(t.prompt_tokens for t in tallies)
    # A sample stands for as many requests as were left out in its favour.
    times = sorted(
        (ms, t.timed / len(t.first_token_ms)) for t in tallies for ms in t.first_token_ms
    )
    timed = sum(t.timed for t in tallies)
    return {
        "requests": requests,
        "errors": sum(t.errors for t in tallies),
        "refused": sum(t.refused for t in tallies),
        "retries": sum(t.retries for t in tallies),
        "failed_attempts": sum(t.failed_attempts for t in tallies),
        "requests_per_s": requests / seconds,
        "hit_rate": sum(t.cached_tokens for t in tallies) / prompt if prompt else None,
        "first_token_p50_ms": _at_rank(times, 0.5 * timed),
        "first_token_p95_ms": _at_rank(times, 0.95 * timed),
    }


def _at_rank(times: list[tuple[float, float]], rank: float) -> float | None:
    for time, weight in times:
        rank -= weight
        if rank <= 0:
            return time
    return None

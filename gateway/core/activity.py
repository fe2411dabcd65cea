"""The traffic of the last minutes, by model, by replica and by key.

Counting runs for every request, so it only adds and appends. All else is worked out when asked for.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from operator import attrgetter
from random import random
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from prefixgate.gateway.link.messages import RecordSummary
from prefixgate.gateway.records.record import Ending

WINDOW_S = 60
SLICE_S = 2
_HISTORY_S = 120
_MAX_SAMPLES = 64  # The times of this many of a replica's requests are kept in one slice.
_TOO_MANY = 429
_SERVED, _REFUSED = Ending.SERVED, Ending.REFUSED  # An enum's members are slow to look up.

# A request's milliseconds from its arrival until it was sent, had its first token and ended, and
# then the tokens of its output.
_Times = tuple[float | None, float | None, float | None, int | None]
_TIMES_OF = attrgetter("sent_ms", "first_token_ms", "total_ms", "output_tokens")
_Place = tuple[str | None, str | None]  # A model and a replica.


class _Tally(Struct, gc=False):
    requests: int = 0
    errors: int = 0
    refused: int = 0
    retried: int = 0  # These requests were served, but not at their first attempt.
    retries: int = 0  # These are attempts, of requests with any ending.
    failed_attempts: int = 0
    last_error: str | None = None  # It is that of the latest failed attempt.
    prompt_tokens: int = 0  # Only of prompts whose hit the engine reported.
    cached_tokens: int = 0
    judged: int = 0  # The targets applied to this many requests,
    in_time: int = 0  # and this many met them.
    timed: int = 0
    times: list[_Times] = []  # An even sample of the `timed`.


class _KeyTally(Struct, gc=False):
    requests: int = 0
    errors: int = 0
    refused: int = 0
    throttled: int = 0  # These are the refusals with 429.
    tokens: int = 0
    waits: int = 0  # This many online requests were queued or sent,
    waited_ms: float = 0  # and they waited this long in all.


class _Slice(Struct):
    number: int
    places: dict[_Place, _Tally]
    keys: dict[str, _KeyTally]
    unauthorized: int = 0


class Activity:
    """Traffic over the last minutes, in slices of a few seconds."""

    def __init__(self, now: float) -> None:
        # These count requests since the start, by their ending.
        self.totals: dict[str, int] = dict.fromkeys([*map(str, Ending), "unauthorized"], 0)
        self._started = now
        self._slices = deque[_Slice](maxlen=_HISTORY_S // SLICE_S + 1)
        self._begin_slice(now)

    def add(  # noqa: C901  It runs for every request, and calls would make that cost more.
        self, record: RecordSummary, ending: Ending, model: str | None, now: float
    ) -> None:
        """`model` is a served one's name: the record's may be whatever a client sent."""
        if now >= self._slice_ends:
            self._begin_slice(now)
        current, replica = self._slice, record.replica
        tally = current.places[model, replica]
        key = current.keys[record.key] if record.key else None
        if (prompt := record.prompt_tokens) and record.cached_tokens is not None:
            tally.prompt_tokens += prompt
            tally.cached_tokens += record.cached_tokens
        if key and replica and ending is not _REFUSED:
            key.tokens += (prompt or 0) + (record.output_tokens or 0)
        if record.prompt_index:
            return
        tally.requests += 1
        self.totals[ending] += 1
        if key:
            key.requests += 1
            if (replica or record.queue_ms) and not record.background:
                key.waits += 1
                key.waited_ms += record.queue_ms or 0
        if record.in_time is not None:
            tally.judged += 1
            tally.in_time += record.in_time
        if ending is not _SERVED:
            _count_trouble(record, ending, tally, key)
            if record.first_token_ms is None and ending is not Ending.RETRIED:
                return  # A quick error must not make its replica look fast.
        if not record.background:
            timed = tally.timed = tally.timed + 1
            if timed <= _MAX_SAMPLES:
                tally.times.append(_TIMES_OF(record))
            elif (place := random() * timed) < _MAX_SAMPLES:
                tally.times[int(place)] = _TIMES_OF(record)

    def attempt_failed(self, model: str | None, replica: str, cause: str, now: float) -> None:
        if now >= self._slice_ends:
            self._begin_slice(now)
        tally = self._slice.places[model, replica]
        tally.failed_attempts += 1
        tally.last_error = cause

    def add_unauthorized(self, now: float) -> None:
        if now >= self._slice_ends:
            self._begin_slice(now)
        self._slice.unauthorized += 1
        self.totals["unauthorized"] += 1

    def window(self, now: float) -> "Window":
        """The last `WINDOW_S`. Later requests do not change it, so a thread may read it."""
        first = int((now - WINDOW_S) // SLICE_S) + 1
        slices = [each for each in self._slices if each.number >= first]
        if slices and slices[-1] is self._slice:
            slices[-1] = _copy_of(self._slice)
        return Window(slices, seconds=max(now - max(first * SLICE_S, self._started), 1))

    def history(self, now: float) -> Iterator[dict[str, Any]]:
        """A summary of each whole slice, oldest first. The result may be read in a thread."""
        slices, current = {it.number: it.places for it in self._slices}, int(now // SLICE_S)
        numbers = range(current - _HISTORY_S // SLICE_S, current)
        return (_summed(slices.get(number, {}).values(), SLICE_S) for number in numbers)

    def _begin_slice(self, now: float) -> None:
        self._slice = _Slice(
            number=int(now // SLICE_S), places=defaultdict(_Tally), keys=defaultdict(_KeyTally)
        )
        self._slice_ends: float = (self._slice.number + 1) * SLICE_S
        self._slices.append(self._slice)


class Window:
    """Some slices of the traffic. Adding them up takes long for a large fleet, so use a thread."""

    def __init__(self, slices: list[_Slice], seconds: float) -> None:
        self._slices, self._seconds = slices, seconds

    @property
    def unauthorized(self) -> int:
        return sum(each.unauthorized for each in self._slices)

    def summary(self, model: str | None = None, replica: str | None = None) -> dict[str, Any]:
        """The traffic of one model, or of one replica, or else all of it."""
        tallies = self._groups.get((model, replica), [])
        summary = _summed(tallies, self._seconds)
        if replica is None:
            return summary
        errors = [each.last_error for each in tallies if each.last_error]
        return summary | {
            "last_error": errors[-1] if errors else None,
            **_quantiles("engine_first_token", tallies, _engine_first_token_ms),
            **_quantiles("engine_per_token", tallies, _engine_per_token_ms),
            **_quantiles("engine_reply", tallies, _engine_reply_ms),
            **_quantiles("engine_reply_per_token", tallies, _engine_reply_per_token_ms),
        }

    def of_keys(self, also: Iterable[str] = ()) -> dict[str, dict[str, Any]]:
        """The traffic of each key that had any, and of those in `also`."""
        by_key = defaultdict[str, list[_KeyTally]](list, {name: [] for name in also})
        for each in self._slices:
            for name, tally in each.keys.items():
                by_key[name].append(tally)
        tokens = sum(tally.tokens for tallies in by_key.values() for tally in tallies)
        return {name: _key_summed(tallies, tokens) for name, tallies in by_key.items()}

    @cached_property
    def _groups(self) -> dict[_Place, list[_Tally]]:
        groups = defaultdict(list)
        for each in self._slices:
            for (model, replica), tally in each.places.items():
                for group in {(None, None), (model, None), (None, replica)}:
                    groups[group].append(tally)
        return groups


def _copy_of(original: _Slice) -> _Slice:
    return replace(
        original,
        places={place: replace(it, times=it.times[:]) for place, it in original.places.items()},
        keys={name: replace(it) for name, it in original.keys.items()},
    )


def _count_trouble(
    record: RecordSummary, ending: Ending, tally: _Tally, key: _KeyTally | None
) -> None:
    failed, refused = ending is Ending.FAILED, ending is Ending.REFUSED
    tally.errors += failed
    tally.refused += refused
    tally.retried += ending is Ending.RETRIED
    tally.retries += max(record.attempts - 1, 0)
    if key:
        key.errors += failed
        key.refused += refused
        key.throttled += record.status == _TOO_MANY


def _summed(parts: Iterable[_Tally], seconds: float) -> dict[str, Any]:
    tallies = list(parts)
    requests, prompt = sum(t.requests for t in tallies), sum(t.prompt_tokens for t in tallies)
    judged = sum(t.judged for t in tallies)
    return {
        "requests": requests,
        "errors": sum(t.errors for t in tallies),
        "refused": sum(t.refused for t in tallies),
        "retried": sum(t.retried for t in tallies),
        "retries": sum(t.retries for t in tallies),
        "failed_attempts": sum(t.failed_attempts for t in tallies),
        "requests_per_s": requests / seconds,
        "hit_rate": sum(t.cached_tokens for t in tallies) / prompt if prompt else None,
        "judged": judged,
        "in_time": sum(t.in_time for t in tallies) / judged if judged else None,
        **_quantiles("first_token", tallies, _first_token_ms),
    }


def _key_summed(tallies: list[_KeyTally], all_tokens: int) -> dict[str, Any]:
    tokens, waits = sum(t.tokens for t in tallies), sum(t.waits for t in tallies)
    return {
        "requests": sum(t.requests for t in tallies),
        "errors": sum(t.errors for t in tallies),
        "refused": sum(t.refused for t in tallies),
        "throttled": sum(t.throttled for t in tallies),
        "tokens": tokens,
        "share": tokens / all_tokens if all_tokens else None,
        "mean_wait_ms": sum(t.waited_ms for t in tallies) / waits if waits else None,
    }


def _quantiles(
    name: str, tallies: list[_Tally], measure: Callable[[_Times], float | None]
) -> dict[str, float | None]:
    # A sample stands for as many requests as were left out in its favour.
    times = sorted(
        (ms, t.timed / len(t.times))
        for t in tallies
        for ms in map(measure, t.times)
        if ms is not None
    )
    total = sum(weight for _, weight in times)
    return {f"{name}_p{part}_ms": _at_rank(times, part / 100 * total) for part in (50, 95)}


def _at_rank(times: list[tuple[float, float]], rank: float) -> float | None:
    for time, weight in times:
        rank -= weight
        if rank <= 0:
            return time
    return None


def _first_token_ms(times: _Times) -> float | None:
    return times[1]


# An engine's own times leave out the wait in the gateway. A stream that was resumed had its first
# token before it was sent to this engine, and shows nothing of them.


def _engine_first_token_ms(times: _Times) -> float | None:
    sent, first, _, _ = times
    return first - sent if sent is not None and first is not None and first >= sent else None


def _engine_per_token_ms(times: _Times) -> float | None:
    sent, first, total, tokens = times
    if sent is None or first is None or first < sent or not total or not tokens or tokens < 2:
        return None
    return max(total - first, 0) / (tokens - 1)


def _engine_reply_ms(times: _Times) -> float | None:
    sent, first, total, _ = times
    if sent is None or total is None or (first is not None and first < sent):
        return None
    return total - sent


def _engine_reply_per_token_ms(times: _Times) -> float | None:
    reply_ms = _engine_reply_ms(times)
    return reply_ms and reply_ms / max(times[3] or 1, 1)

"""Fits an engine's step times to a log, by replaying its requests on the modelled engine.

Each request is sent when it really was, and gets the hit that it really had. SciPy then looks for
the step times with which first tokens and ends come when they really did.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, astuple, dataclass, replace
from functools import lru_cache
from math import exp, inf, log
from operator import add, attrgetter, sub
from statistics import fmean, median
from typing import Any, NamedTuple

from prefixgate.loadtest.simulator.engines import FleetSpec
from prefixgate.loadtest.simulator.recorded import BLOCK, Logged, Timing, busiest
from prefixgate.replicas.progress_bars import Bar
from prefixgate.replicas.sim.engine import EngineConfig, SimEngine
from prefixgate.replicas.sim.work import SimRequest
from prefixgate.routing.profile import LinearStepTime

FEWEST_REQUESTS = 8

_MOST_REQUESTS = 400
_NOISE_S = 0.02  # A difference of this size says more about the network than about the engine.
_JITTER_STEPS = 25  # A difference of this many of the engine's steps may be chance.
_PRIOR = 0.02  # This weighs the usual proportions, which decide what the log does not show.
_OUTLIER = 0.2  # A time that is off by more than this share counts for less.
_CUT_OFF = 0.1  # This is the weight of a delay that requests after the log may have caused.
_EVALUATIONS = 14  # The solver tries at most this many points.
_INTERVAL = 0.05  # Slopes are measured over this change in a part's share of the time.
_LEAST_SHARE = 0.002  # A part that the log hardly shows starts with this share.
_MOST_CHANGE = 100  # No part's time may fall below its first guess divided by this.
_ENDLESS_CACHE, _COARSE_BLOCK = 1 << 40, 4096
_USUAL = (*astuple(LinearStepTime()), 1.0)  # The last one multiplies the time of a tier's load.
_DECODING, _PREFILLING = (0, 1, 2), (3, 4, 5)  # These are places in `_USUAL`.
_STARTS, _RESTARTS, _MUCH = 2, 3, 0.8
_REMEMBERED = 32  # The results of this many replays are kept.
_WHOLE = slice(None)

_Pairs = list[tuple[float, float]]


@dataclass(frozen=True, slots=True)
class Fit:
    fleet: FleetSpec  # This is the given fleet with the fitted speeds.
    requests: int
    # Half of the replayed times are within these shares of the logged ones.
    first_token_error: float | None
    reply_error: float

    def as_data(self) -> dict[str, Any]:
        errors = {"first_token_error": self.first_token_error, "reply_error": self.reply_error}
        return {"requests": self.requests, **errors, "profile": asdict(self.fleet.profile)}

    def in_words(self) -> str:
        first = self.first_token_error
        return (
            f"The engines' speeds were fitted to {self.requests:,} logged requests. Replayed, half "
            f"of those ended within {self.reply_error:.0%} of their logged time"
            + ("." if first is None else f", and half had their first token within {first:.0%}.")
        )


class _Solution(NamedTuple):
    cost: float
    scales: list[float]
    overhead_s: float  # Each reply spends this long outside the engine.


def fit(
    requests: Sequence[Logged], fleet: FleetSpec, part: slice = _WHOLE, *, complete: bool = False
) -> Fit | None:
    """Return None if too few requests have times. `fleet` gives the engines' limits and sizes.

    All requests are replayed, but only the times of `part` of them count. `complete` says that
    the engines served nothing else, so that even the last replies show their true speed.
    """
    timed = [request for request in requests if request.timing]
    if len(timed) < FEWEST_REQUESTS:
        return None
    timed_part, warm_up = busiest(timed, _MOST_REQUESTS)
    counted = range(warm_up, len(timed_part))[part]
    replay = _Replay(timed_part, counted, fleet, complete and len(timed_part) == len(requests))

    _, scales, overhead_s = _best_solution(replay)
    firsts, ends = (_errors(pairs, _NOISE_S) for pairs in replay.pairs(scales, overhead_s))
    return Fit(
        fleet=_with_scales(fleet, scales),
        requests=len(replay.counted),
        first_token_error=exp(median(map(abs, firsts))) - 1 if firsts else None,
        reply_error=exp(median(map(abs, ends))) - 1,
    )


def _best_solution(replay: "_Replay") -> _Solution:
    """Solve from two starts, and then from the best result for as long as that gains much.

    Where prefills stall most steps, the first guess takes the stalls for slow decoding, and the
    solver stays near it. The second start has the usual proportions.
    """
    with Bar("Fitting the engines' speeds to the log", _STARTS + _RESTARTS) as bar:

        def solve(start: list[float]) -> _Solution:
            solution = _solve(replay, start)
            bar.done += 1
            return solution

        guess = _first_guess(replay)
        best = min(solve(guess), solve([guess[_PREFILLING[0]]] * len(guess)))
        for _ in range(_RESTARTS):
            before, best = best, min(best, solve(best.scales))
            if best.cost > _MUCH * before.cost:
                break
    return best


def _solve(replay: "_Replay", start: list[float]) -> _Solution:
    """Return the best scales near `start`.

    A request's times jump whenever a step ends just before it comes and not just after. So that
    those jumps do not hide the slopes, each unknown is the share of the time that its part takes,
    and slopes are measured over a wide interval.
    """
    from scipy.optimize import approx_fprime, least_squares  # It is optional, and slow to load.

    shares = _shares(replay, start)

    def values(unknowns: Sequence[float]) -> tuple[list[float], float]:
        *others, overhead = map(float, unknowns)
        changes = (log(now / before) for now, before in zip(others, shares, strict=True))
        return list(map(add, start, changes)), overhead * _NOISE_S

    def residuals(unknowns: Sequence[float]) -> list[float]:
        scales, overhead_s = values(unknowns)
        firsts, ends = replay.pairs(scales, overhead_s)
        drift = [_PRIOR * (scale - fmean(scales)) for scale in scales]
        return [
            *_weighed(firsts, replay.jitter_s),
            *_weighed(ends, replay.jitter_s),
            *drift,
            _PRIOR * unknowns[-1],
        ]

    found = least_squares(
        residuals,
        [*shares, 0.1],
        jac=lambda unknowns: approx_fprime(unknowns, residuals, _INTERVAL),
        bounds=([share / _MOST_CHANGE for share in shares] + [0], inf),
        loss="soft_l1",
        f_scale=_OUTLIER,
        max_nfev=_EVALUATIONS,
        ftol=1e-3,
    )
    return _Solution(found.cost, *values(found.x))


def _shares(replay: "_Replay", scales: list[float]) -> list[float]:
    """For each part, measure how much longer first tokens or ends take when it takes double."""

    def mean_errors(scales: list[float]) -> list[float]:
        return [fmean(_weighed(pairs, replay.jitter_s) or [0]) for pairs in replay.pairs(scales, 0)]

    before, shares = mean_errors(scales), []
    for place, scale in enumerate(scales):
        after = mean_errors([*scales[:place], scale + log(2), *scales[place + 1 :]])
        shares.append(max(_LEAST_SHARE, *map(sub, after, before)))
    return shares


def _with_scales(fleet: FleetSpec, scales: Sequence[float]) -> FleetSpec:
    """Each scale is the logarithm of a time over its usual value."""
    *times, load = (usual * exp(scale) for usual, scale in zip(_USUAL, scales, strict=True))
    return replace(fleet, step_time=LinearStepTime(*times), speed=1.0, load_speed=1 / load)


def _first_guess(replay: "_Replay") -> list[float]:
    """Scale the times of prefill together, and those of decoding, until they fit roughly."""
    scales = [0.0] * len(_USUAL)
    for _ in range(5):
        firsts, ends = (_errors(pairs, _NOISE_S) for pairs in replay.pairs(scales, 0))
        later = median(ends)
        first = median(firsts) if firsts else later
        for places, error in ((_DECODING, later), (_PREFILLING, (first + later) / 2)):
            for place in places:
                scales[place] = max(-19, scales[place] - 0.7 * error)
    return scales


class _Replay:
    def __init__(
        self, requests: Sequence[Logged], counted: range, fleet: FleetSpec, complete: bool
    ) -> None:
        self.counted = counted
        self._requests, self._fleet = requests, fleet
        self._timings = [request.timing for request in requests if request.timing]
        self._hits_known = all(timing.cached_tokens is not None for timing in self._timings)
        self._by_engine = defaultdict[str, list[int]](list)
        for number, timing in enumerate(self._timings):
            self._by_engine[timing.engine].append(number)
        # How long a request waits for the step in progress is chance. So errors are
        # measured with this floor under both times.
        self.jitter_s = _NOISE_S + _JITTER_STEPS * median(
            (timing.ended_at - timing.sent_at) / max(1, request.output_tokens)
            for request, timing in zip(requests, self._timings, strict=True)
        )
        self._horizon = inf if complete else _complete_until(self._timings)
        # The solver often comes back to a recent point, or changes only the overhead.
        self._served = lru_cache(_REMEMBERED)(self._served_in_order)

    def pairs(self, scales: Sequence[float], overhead_s: float) -> tuple[_Pairs, _Pairs]:
        """Return the replayed and the logged seconds to each first token, and to each end."""
        firsts, ends = [], []
        for served in self._served(tuple(scales)):
            timing = self._timings[served.tag]
            if timing.first_token_at is not None:
                replayed = (served.first_token_at or 0) + overhead_s
                firsts.append(self._pair(timing.sent_at, replayed, timing.first_token_at))
            replayed = (served.finished_at or 0) + overhead_s
            ends.append(self._pair(timing.sent_at, replayed, timing.ended_at))
        return firsts, ends

    def _served_in_order(self, scales: tuple[float, ...]) -> list[SimRequest[int]]:
        served = self._serve(_with_scales(self._fleet, scales))
        return sorted((it for it in served if it.tag in self.counted), key=attrgetter("tag"))

    def _pair(self, since: float, replayed: float, logged: float) -> tuple[float, float]:
        """A delay after the horizon may be the work of requests that the log lacks."""
        excused = max(0, logged - max(replayed, self._horizon))
        return replayed + (1 - _CUT_OFF) * excused - since, logged - since

    def _serve(self, fleet: FleetSpec) -> Iterator[SimRequest[int]]:
        profile = fleet.profile
        config = EngineConfig.of(profile, block_size=BLOCK, max_run_steps=256)
        if self._hits_known:  # The gateway sent each request only when there was room for it.
            config = replace(config, cache_tokens=_ENDLESS_CACHE, block_size=_COARSE_BLOCK)

        def begins(timing: Timing) -> float:
            load_s = timing.host_tokens * profile.host_token_s
            return timing.sent_at + load_s + timing.disk_tokens * profile.disk_token_s

        for numbers in self._by_engine.values():
            engine = SimEngine[int](config)
            for at, number in sorted((begins(self._timings[it]), it) for it in numbers):
                for step in engine.advance(at):
                    yield from step.finished
                engine.add(self._as_request(number), at)
            for step in engine.advance(inf):
                yield from step.finished

    def _as_request(self, number: int) -> SimRequest[int]:
        logged = self._requests[number]
        keys = [] if self._hits_known else logged.keys.tolist()
        request = SimRequest(keys, logged.prompt_tokens, max(1, logged.output_tokens), number)
        request.known_hit = self._timings[number].cached_tokens or 0
        return request


def _complete_until(timings: Sequence[Timing]) -> float:
    """Return the time until which no request that is missing from these can have run.

    One that came later began after all of these. One that was still running when the log was read
    began at most a longest reply before the last end.
    """
    began = [each.first_token_at or each.sent_at for each in timings]
    longest_s = max(each.ended_at - at for each, at in zip(timings, began, strict=True))
    return min(max(began), max(each.ended_at for each in timings) - longest_s)


def _errors(pairs: _Pairs, floor_s: float) -> list[float]:
    """Return the logarithm of each replayed time over the logged one, with a floor under both."""
    return [log((max(0, ours) + floor_s) / (max(0, logged) + floor_s)) for ours, logged in pairs]


def _weighed(pairs: _Pairs, floor_s: float) -> list[float]:
    """Capacity depends on the sum of the times, so those far below the mean count for little."""
    return _errors(pairs, floor_s + fmean([logged for _, logged in pairs] or [0]))

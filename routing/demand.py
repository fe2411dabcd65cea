"""Measures the load on a pool, and works out how many replicas would meet its targets.

An engine's time goes to prefill, to reading the context of running sequences, and to the fixed
cost of its steps. The first two are set by the load. If they take the share `busy` of an engine's
time, a step takes `step_s / (1 - busy)`. Each limit then gives a number of replicas: the time for
a token, the memory and the slots that running requests hold for that long, and the wait for a
prefill. The sessions' working set and a lasting queue give two more, and the largest one counts.
"""

import dataclasses
from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Collection, Iterable
from itertools import pairwise
from math import ceil, exp, inf, sqrt
from operator import attrgetter
from statistics import median
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import astuple, replace

from prefixgate.config.models import Targets
from prefixgate.routing import tuning
from prefixgate.routing.index.tiers import Match
from prefixgate.routing.load import EngineState, RunningJob
from prefixgate.routing.profile import EngineProfile, LinearStepTime
from prefixgate.routing.sessions import Session
from prefixgate.routing.speed import FleetSpeed, prefill_work

# The load is averaged over about this many requests, but over no less and no more than these times.
_WINDOW_REQUESTS, _LEAST_WINDOW_S, _MOST_WINDOW_S = 500, 5.0, 240.0
# The load has jumped if one of these last spans has this many times more or fewer arrivals than
# the time before would give, and the larger count is at least this.
_JUMP_SPANS_S, _JUMP, _JUMP_REQUESTS = (10.0, 30.0, 90.0), 3, 24
_KEPT_S = 1200.0  # A trend is read from at most this much of the past.
_MOST_GROWTH = 1.5  # A trend adds no more than this to the load.
_QUEUE_S = 3.0  # The queue's present length is its mean over this time.
_NO_LIMIT = 2**48
_OVERDUE = 2.0  # A session that is silent for this many of its usual turns has probably ended.

# These margins leave room for chance, so that about 95% of requests are in time. They were chosen
# in the simulator, over all its workloads.
_TOKEN_MARGIN = 0.7  # The mean time for a token may be this share of the target.
_ROOM_MARGIN = 0.6  # Running requests may hold this share of the memory and the slots, on average.
_CACHE_MARGIN = 0.95  # The working set may fill this share of the caches.
_LATE_SHARE = 0.08  # This share of first tokens may wait too long for other prefills.
_LEAST_PREFILL = 0.35  # Short prefills pass long ones, so prefill may always take this share.
_MOST_BUSY = 0.9  # Prefill and the reading of contexts may take this share of an engine's time.
_LONG_WAIT = 0.5  # A queue counts once its mean wait is this share of the first token's target.
_BUSY_IF_UNREACHABLE = 0.5  # More replicas would not meet the target, so they are kept this busy.


class Totals(Struct):
    """Running sums. The later ones are over the requests that have ended."""

    arrived: float = 0
    waited_s: float = 0  # This is the integral of the number of waiting requests over time,
    ran_s: float = 0  # this that of the number of running ones,
    worked_s: float = 0  # and this that of the number of engines that have any.
    ended: float = 0
    work: float = 0  # It is in the unit of `prefill_work`.
    work_squared: float = 0
    cold_work: float = 0  # The prefills would have taken this if their sessions had been evicted.
    host_tokens: float = 0
    disk_tokens: float = 0
    output: float = 0
    context: float = 0  # Each token of output adds the size of its context.


class Load(Struct, frozen=True, kw_only=True):
    """The recent load on a pool."""

    seconds: float
    totals: Totals
    growth: float = 1.0  # If its trend lasts, it is this many times as high when a start is over.
    waiting: float = 0
    running: float = 0
    sessions: int = 0
    working_set: float = 0  # This is in tokens.


class Wanted(Struct, frozen=True):
    """How many replicas would meet the targets, and why."""

    need: float  # It is not rounded, so that the needs of models can be compared.
    why: str

    @property
    def replicas(self) -> int:
        return ceil(self.need)


NO_LOAD = Wanted(0.0, "It has had no online requests lately.")
NOT_MEASURED = "Requests have just come, and their load has not been measured yet."


class _Sample(NamedTuple):
    time: float
    totals: Totals


_TIME = attrgetter("time")


class LoadMeter:
    """The scheduler adds to `totals` for each request, and someone calls `read` now and then."""

    def __init__(self) -> None:
        self.totals = Totals()
        self._samples: deque[_Sample] = deque()

    @property
    def has_unread(self) -> bool:
        """Whether a request has arrived since the last `read`."""
        return self.totals.arrived > (self._samples[-1].totals.arrived if self._samples else 0)

    def record(
        self, task: RunningJob, match: Match, session: Session | None, work: float, output: int
    ) -> None:
        """Add a job that has ended, with the prefill work and the output that it really had."""
        totals, tokens, sequences = self.totals, task.tokens - task.output, task.job.sequences
        if task.pulled:
            work = 0
        totals.ended += 1
        totals.work += work
        totals.work_squared += work * work
        continued = session is not None and session.turns > 1
        totals.cold_work += prefill_work(tokens, 0) if continued else work
        totals.host_tokens += match.host
        totals.disk_tokens += match.disk
        totals.output += output
        totals.context += output * (tokens + output / (2 * sequences or 1))

    def read(
        self,
        queued: int,
        engines: Collection[EngineState],
        sessions: Iterable[Session],
        start_s: float,
        now: float,
    ) -> Load:
        """Take a sample, and return the recent load. A replica's start takes `start_s`."""
        samples, totals = self._samples, self.totals
        if samples:
            passed_s = now - samples[-1].time
            inside = sum(min(each.waiting, each.in_flight) for each in engines)
            totals.waited_s += passed_s * (queued + inside)
            totals.ran_s += passed_s * (sum(each.in_flight for each in engines) - inside)
            totals.worked_s += passed_s * sum(each.in_flight > 0 for each in engines)
        samples.append(_Sample(now, replace(totals)))
        while samples[0].time < now - _KEPT_S:
            samples.popleft()
        first = self._window_start(now)
        lately = self._at(now - _QUEUE_S)
        lately_s = now - lately.time or inf
        living = [each.tokens - each.shared_tokens for each in sessions if _goes_on(each, now)]
        seconds = max(now - first.time, _LEAST_WINDOW_S)
        return Load(
            seconds=seconds,
            totals=Totals(*map(_increase, astuple(totals), astuple(first.totals))),
            growth=self._growth(seconds, start_s, now),
            waiting=(totals.waited_s - lately.totals.waited_s) / lately_s,
            running=(totals.ran_s - lately.totals.ran_s) / lately_s,
            sessions=len(living),
            working_set=sum(tokens for tokens in living if tokens > 0),
        )

    def _window_start(self, now: float) -> _Sample:
        """Go back until there are enough requests, but not to before the first or a jump."""
        totals, start = self.totals, self._samples[-1]
        if totals == self._at(now - _MOST_WINDOW_S).totals:
            return start
        for sample in reversed(self._samples):
            if now - sample.time > _MOST_WINDOW_S:
                break
            if sample.totals != start.totals:
                start = sample
            enough = totals.arrived - sample.totals.arrived >= _WINDOW_REQUESTS
            if enough and now - sample.time >= _LEAST_WINDOW_S:
                break
        for span_s in _JUMP_SPANS_S:
            since = self._at(now - span_s)
            if since.time > start.time:
                before = (since.totals.arrived - start.totals.arrived) / (since.time - start.time)
                counts = totals.arrived - since.totals.arrived, before * (now - since.time)
                if max(counts) >= max(_JUMP_REQUESTS, _JUMP * min(counts)):
                    return since
        return start

    def _at(self, time: float) -> _Sample:
        return self._samples[max(0, bisect_right(self._samples, time, key=_TIME) - 1)]

    def _growth(self, window_s: float, start_s: float, now: float) -> float:
        """Extend a rise in arrivals that has shown twice in a row, and beyond chance."""
        span_s = min(max(window_s, start_s), _KEPT_S / 4)
        marks = [self._at(now - span_s * back) for back in (3, 2, 1, 0)]
        if marks[0].time > now - 3 * span_s:
            return 1.0
        old, middle, new = (
            (b.totals.arrived - a.totals.arrived) * span_s / (b.time - a.time or inf)
            for a, b in pairwise(marks)
        )
        rise = min(new - middle, middle - old)
        if rise <= sqrt(new + middle):
            return 1.0
        return min(_MOST_GROWTH, 1 + rise / new * (start_s + window_s / 2) / span_s)


def _increase(later: float, earlier: float) -> float:
    return max(0.0, later - earlier)


def _goes_on(session: Session, now: float) -> bool:
    """Whether a further turn is to be expected, going by the session's own pace."""
    if session.turns < 2:
        return False
    turn_s = (session.last_at - session.first_at) / (session.turns - 1)
    return session.running > 0 or now - session.last_at <= _OVERDUE * turn_s


def cache_values(
    engines: Iterable[EngineState], sessions: Iterable[Session], now: float
) -> Counter[str]:
    """Return, for each engine, the prefill work that losing it would cause."""
    values = Counter({each.id: each.kv_tokens for each in engines})
    for each in sessions:
        if each.engine and _goes_on(each, now):
            values[each.engine] += int(
                prefill_work(each.tokens, min(each.shared_tokens, each.tokens))
            )
    return values


def learned_profile(speed: FleetSpeed, engines: Collection[EngineState]) -> EngineProfile:
    """Describe the typical one of these engines. A size that none has shown sets no limit."""
    prefill_s, step_s, context_s, host_s, disk_s = speed.costs

    def typical(sizes: Iterable[float | None], default: int) -> int:
        known = [size for size in sizes if size and size < inf]
        return int(median(known)) if known else default

    return EngineProfile(
        step_time=LinearStepTime(
            per_step=step_s,
            per_context_token=context_s,
            per_sequence=0,
            per_prefill_token=prefill_s,
            per_prefill_position=prefill_s / tuning.DOUBLING_POSITION,
        ),
        host_token_s=host_s,
        disk_token_s=disk_s,
        max_sequences=typical((each.slots.limit for each in engines), _NO_LIMIT),
        cache_tokens=typical((each.info.cache_tokens for each in engines), _NO_LIMIT),
        host_tokens=typical((each.info.host_tokens for each in engines), 0),
        disk_tokens=typical((each.info.disk_tokens for each in engines), 0),
    )


def engines_wanted(load: Load, profile: EngineProfile, targets: Targets, ready: int) -> Wanted:
    """Return the engines that this load needs. `ready` of them are serving it now."""
    totals = load.totals
    if not (totals.arrived or totals.ended or load.running or load.waiting):
        return NO_LOAD
    needs = [Wanted(0.01, "It has had requests lately.")]
    if totals.ended:
        profile = _no_slower_than_seen(profile, totals)
        # With an engine for each request, further ones would have nothing to do.
        # It is rounded, or an error in the last digit would give one busy client two engines.
        most = max(1.0, round(load.growth * (totals.ran_s + totals.waited_s) / load.seconds, 6))
        needs += [
            Wanted(min(it.need, most), it.why) for it in _for_requests(load, profile, targets)
        ]
        needs.append(_for_working_set(load, profile, targets))
    needs.append(_for_queue(load, targets, ready))
    wanted = max(needs, key=lambda each: each.need)
    why = wanted.why
    if load.growth > 1:
        why += f" The load is rising, so {load.growth - 1:.0%} is added for the time of a start."
    return Wanted(wanted.need, why)


def _no_slower_than_seen(profile: EngineProfile, totals: Totals) -> EngineProfile:
    """Requests with no output, such as embeddings, teach no speed, so it may still be a guess."""
    prefill_s = totals.work * profile.step_time.per_prefill_token
    if totals.output or prefill_s <= totals.worked_s:
        return profile
    speed = prefill_s / max(totals.worked_s, 1e-3)
    return dataclasses.replace(profile, step_time=profile.step_time.faster(prefill=speed))


def _for_requests(load: Load, profile: EngineProfile, targets: Targets) -> list[Wanted]:
    """Arrivals set the rate, since in overload fewer requests end than come."""
    totals, time = load.totals, profile.step_time
    rate = load.growth * max(totals.arrived, totals.ended) / load.seconds
    per_s = rate / totals.ended
    prefill = per_s * totals.work * time.per_prefill_token
    steps = per_s * totals.output / profile.tokens_per_step
    reads = per_s * totals.context / profile.tokens_per_step
    busy = prefill + reads * time.per_context_token + steps * time.per_sequence
    traffic = f"{rate / load.growth:.3g} requests a second"

    alone_s = time.per_step + time.per_context_token * totals.context / max(totals.output, 1)
    allowed_s = targets.per_token_s * profile.tokens_per_step
    most_busy = min(_MOST_BUSY, 1 - time.per_step / (allowed_s * _TOKEN_MARGIN))
    why = f"{traffic} need this many replicas to keep each token within {targets.per_token_s:g} s."
    if alone_s > allowed_s and steps:
        most_busy = _BUSY_IF_UNREACHABLE
        why = (
            f"{traffic} keep this many replicas half busy. No number would meet the target of "
            f"{targets.per_token_s:g} s for a token, which takes {alone_s:.2g} s on an idle engine."
        )
    memory = reads * time.per_step / (profile.cache_tokens * _ROOM_MARGIN)
    slots = steps * time.per_step / (profile.max_sequences * _ROOM_MARGIN)
    fetch = totals.host_tokens * profile.host_token_s + totals.disk_tokens * profile.disk_token_s
    return [
        Wanted(busy / max(most_busy, 1 - _MOST_BUSY), why),
        Wanted(busy + memory, f"{traffic} need the cache memory of this many replicas."),
        Wanted(busy + slots, f"{traffic} need the sequence slots of this many replicas."),
        Wanted(
            per_s * fetch / _ROOM_MARGIN,
            f"{traffic} need this many replicas to load from the tiers.",
        ),
        Wanted(
            prefill / _prefill_share(totals, time.per_prefill_token, targets.first_token_s),
            f"{traffic} need this many to give first tokens within {targets.first_token_s:g} s.",
        ),
    ]


def _prefill_share(totals: Totals, token_s: float, first_token_s: float) -> float:
    """Return the share of an engine's time that prefill may take before too many wait too long.

    In a queue with one server that is busy for the share `s`, a job finds it busy with the
    probability `s`, and then waits for about `residual_s / (1 - s)`.
    """
    spare_s = first_token_s - totals.work / totals.ended * token_s
    if spare_s <= 0 or not totals.work:
        return _BUSY_IF_UNREACHABLE
    # The squares of a few small prefills can be lost in the rounding of a sum that has grown large.
    residual_s = (totals.work_squared or totals.work) / totals.work * token_s / 2
    low, high = _LEAST_PREFILL, _MOST_BUSY
    for _ in range(10):
        share = (low + high) / 2
        late = share * exp(-spare_s * (1 - share) / residual_s)
        low, high = (low, share) if late > _LATE_SHARE else (share, high)
    return low


def _for_working_set(load: Load, profile: EngineProfile, targets: Targets) -> Wanted:
    """Sessions must stay cached, unless computing them again is quick and takes fewer engines."""
    tokens, totals = load.working_set * load.growth, load.totals
    if tokens <= profile.disk_tokens * _CACHE_MARGIN:
        return NO_LOAD
    held = max(profile.cache_tokens, profile.host_tokens)  # A host tier copies the GPU's cache.
    need = tokens / (held * _CACHE_MARGIN)
    cold = totals.cold_work / totals.ended
    if cold * profile.step_time.per_prefill_token < _LONG_WAIT * targets.first_token_s:
        squared = max(totals.work_squared, 2 * cold * totals.cold_work)
        evicted = replace(load, totals=replace(totals, work=totals.cold_work, work_squared=squared))
        need = min(need, max(each.need for each in _for_requests(evicted, profile, targets)))
    why = (
        f"{load.sessions:,} sessions have a working set of {load.working_set:,.0f} tokens, "
        f"and an engine caches {held:,}."
    )
    return Wanted(need, why)


def _for_queue(load: Load, targets: Targets, ready: int) -> Wanted:
    """A long wait shows a lack of engines whatever the profile says, as before the first reply."""
    totals = load.totals
    wait_s = totals.waited_s / max(totals.arrived, load.waiting, 1)
    if wait_s < _LONG_WAIT * targets.first_token_s or load.waiting < 1:
        return NO_LOAD
    more = min(1.0, load.waiting / max(load.running, 1))
    return Wanted(ready * (1 + more), f"{load.waiting:.0f} requests wait, for {wait_s:.1f} s each.")

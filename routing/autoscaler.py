"""Decides how many replicas each model should run, and which gives up GPUs when they are short.

A model grows as soon as its load wants more. It shrinks one replica at a time, once the load has
wanted fewer for longer than starting one again would take.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from math import ceil, inf

USUAL_START_S = 180.0  # A start is taken to last this long until one has been timed.
_KEEP_STARTS = 2  # A replica is kept for the time of this many starts after it was last wanted.
_LEAST_KEEP_S = 20.0
_SHRINK_STEPS = 4  # Further replicas follow at this fraction of that time.
# A model takes a replica's GPUs from another only if its pressure is this many times what the
# other's would become. Their loads must then change a lot before the GPUs can go back.
_PRESSURE_MARGIN = 1.15


class Autoscaler:
    """One model's range and recent needs. Its owner keeps `count` and `start_s` up to date."""

    def __init__(self, least: int, most: int, now: float) -> None:
        self.least, self.most = least, most
        self.shrink_after_s: float | None = None  # If this is None, it follows from `start_s`.
        self.start_s = USUAL_START_S
        self.count = 0  # This many replicas are serving or starting.
        self.need = 0.0  # The load wants this many, before rounding.
        # These are the recent needs that no later one has reached, each after its time, so the
        # first is the highest. The load before `now` is unknown, and counts as infinite.
        self._peaks: deque[tuple[float, float]] = deque([(now, inf)])
        self._grew_at = self._shrank_at = -inf

    @property
    def keep_s(self) -> float:
        """A replica is kept for this long after the load last wanted it."""
        if self.shrink_after_s is not None:
            return self.shrink_after_s
        return max(_LEAST_KEEP_S, _KEEP_STARTS * self.start_s)

    def observe(self, need: float, now: float) -> None:
        """Take note of the replicas that the load wants now."""
        self.need, peaks = need, self._peaks
        while peaks and peaks[-1][1] <= need:
            peaks.pop()
        peaks.append((now, need))
        while peaks[0][0] < now - self.keep_s:
            peaks.popleft()

    @property
    def lacking(self) -> int:
        """This many more replicas should be started."""
        return max(0, min(max(ceil(self.need), self.least), self.most) - self.count)

    def should_shrink(self, now: float) -> bool:
        """Whether a replica should go now. The last one goes only when its model is idle."""
        if self.count > self.most:
            return True
        settled = now - self._shrank_at >= self.keep_s / _SHRINK_STEPS
        return settled and self.count > max(self.least, 1) and self._peaks[0][1] <= self.count - 1

    def grew(self, now: float) -> None:
        self.count += 1
        self._grew_at = now

    def shrank(self, now: float) -> None:
        self.count -= 1
        self._shrank_at = now

    def pressure(self, count: int) -> float:
        """Return the load on each of so many replicas, where 1 just meets the targets."""
        return inf if count < max(self.least, 1) else self.need / count

    def may_give(self, now: float) -> bool:
        """A replica that has cost a start must first serve for a while."""
        return now - self._grew_at >= self.start_s + self.keep_s / 2


def by_need(models: Iterable[Autoscaler]) -> list[Autoscaler]:
    """Return the models that lack replicas. The one that lacks them most comes first."""
    return sorted((it for it in models if it.lacking), key=lambda it: -it.pressure(it.count))


def donors(pressure: float, others: Iterable[Autoscaler], now: float) -> Iterator[Autoscaler]:
    """Yield a model for each replica that should make way for one under this pressure.

    The replica that will be missed least comes first, and no model goes below its minimum. The
    pressure is infinite for a replica that its own model's minimum or first request calls for.
    """
    left = {each: each.count for each in others if pressure == inf or each.may_give(now)}
    while left:
        donor = min(left, key=lambda each: each.pressure(left[each] - 1))
        left[donor] -= 1
        if not donor.pressure(left[donor]) * _PRESSURE_MARGIN < pressure:
            return
        yield donor

"""The jobs that wait in the gateway, in the order in which they are offered replicas."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Collection
from math import inf
from operator import attrgetter

from msgspec import Struct

from prefixgate.routing import tuning
from prefixgate.routing.load import ReplicaLoad
from prefixgate.routing.messages import Job

WINDOW = 256  # Only the best-ranked jobs are looked at, so a deep queue costs no more.

_ORDER = attrgetter("order")


class Waiter(Struct, eq=False):
    job: Job
    arrival: float
    order: tuple[float, int] = (0, 0)  # Lowest first; the count makes it unique.
    # From when it was last scored:
    target: ReplicaLoad | None = None
    work: float = 0
    seconds: float = 0  # Of prefill.
    tokens: int = 0
    scored_at: float = 0
    exposed: bool = False  # The prefill under way there may evict its prefix.


def rank(waiter: Waiter, timeout_s: float, backlog: float, works: Collection[float]) -> float:
    """Short prefills and urgent jobs go first, but for no more than half the time limit.

    `backlog` is the jobs that wait for each replica, and `works` are the latest prefills.
    """
    if waiter.job.resumed:
        return -inf
    sixth, priority = timeout_s / 6, waiter.job.priority
    urgency = priority / (abs(priority) + 1)  # Between -1 and 1.
    yields_s = tuning.OVERTAKE * waiter.seconds
    if (excess := backlog / tuning.LONG_LINE - 1) > 0 and works:
        # A backlog falls on the few longest prefills, by less than a step of priority is worth.
        place = sum(map(float(waiter.work).__gt__, works)) / len(works)
        yields_s = max(yields_s, place**tuning.LONGEST_FEW * min(1, excess) * sixth / 3)
    return waiter.arrival + min(yields_s, sixth) + urgency * sixth


class WaitingLine:
    def __init__(self) -> None:
        self.body_bytes = 0
        self.work: dict[ReplicaLoad, float] = {}  # The prefill that waits for each replica.
        self._aimed: dict[ReplicaLoad, int] = {}  # And how many jobs that is.
        self._ranked: list[Waiter] = []
        self._parked: set[Waiter] = set()  # No ready replica can serve these.
        self._by_job: OrderedDict[Job, Waiter] = OrderedDict()
        self._count = 0

    def __len__(self) -> int:
        return len(self._by_job)

    @property
    def oldest(self) -> Waiter | None:
        return next(iter(self._by_job.values()), None)

    def front(self) -> list[Waiter]:
        return self._ranked[:WINDOW]

    def jobs(self) -> list[Job]:
        return list(self._by_job)

    def add(self, waiter: Waiter, rank: float) -> None:
        self._count += 1
        waiter.order = rank, self._count
        self._by_job[waiter.job] = waiter
        self.body_bytes += waiter.job.body_bytes
        if waiter.target is None:
            self._parked.add(waiter)
        else:
            insort(self._ranked, waiter, key=_ORDER)
            self._count_work(waiter, 1)

    def aim(self, waiter: Waiter, target: ReplicaLoad | None, work: float) -> None:
        """A job has been scored, whether or not it is in the line."""
        waits = waiter.job in self._by_job
        self._count_work(waiter, -waits)
        waiter.target, waiter.work = target, work
        self._count_work(waiter, waits)

    def discard(self, job: Job) -> bool:
        """Whether it was there."""
        if (waiter := self._by_job.pop(job, None)) is not None:
            self._take(waiter)
            self._count_work(waiter, -1)
            self.body_bytes -= job.body_bytes
        return waiter is not None

    def park(self, waiter: Waiter) -> None:
        self._take(waiter)
        self.aim(waiter, None, 0)
        self._parked.add(waiter)

    def reconsider(self) -> None:
        """The fleet has changed, so every job must be scored again."""
        self._ranked = sorted(self._by_job.values(), key=_ORDER)
        self._parked.clear()
        self.work.clear()
        self._aimed.clear()
        for waiter in self._ranked:
            waiter.target = None

    def has_better(self, rank: float, target: ReplicaLoad) -> bool:
        """Whether a job of better rank waits for `target`, or has yet to be scored."""
        for waiter in self._ranked[:WINDOW]:
            if waiter.order[0] > rank:
                break
            if waiter.target is target or waiter.target is None:
                return True
        return False

    def _count_work(self, waiter: Waiter, sign: int) -> None:
        if sign and (target := waiter.target) is not None:
            self._aimed[target] = self._aimed.get(target, 0) + sign
            self.work[target] = self.work.get(target, 0) + sign * waiter.work
            if not self._aimed[target]:
                del self._aimed[target], self.work[target]

    def _take(self, waiter: Waiter) -> None:
        if waiter in self._parked:
            self._parked.remove(waiter)
        else:
            del self._ranked[bisect_left(self._ranked, waiter.order, key=_ORDER)]

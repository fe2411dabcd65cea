"""The jobs that wait in the gateway, in the order in which they are offered replicas."""

from bisect import bisect_left, insort
from collections import OrderedDict
from operator import attrgetter

from msgspec import Struct

from prefixgate.routing.load import ReplicaLoad
from prefixgate.routing.messages import Job

WINDOW = 256  # Only the best-ranked jobs are looked at, so a deep queue costs no more.

_ORDER = attrgetter("order")


class Waiter(Struct, eq=False):
    job: Job
    keys: bytes
    arrival: float
    order: tuple[float, int] = (0, 0)  # Lowest first; the count makes it unique.
    # From when it was last scored:
    target: ReplicaLoad | None = None
    work: float = 0
    seconds: float = 0  # Of prefill.
    tokens: int = 0
    scored_at: float = 0
    exposed: bool = False  # The prefill under way there may evict its prefix.


class WaitingLine:
    def __init__(self) -> None:
        self.body_bytes = 0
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

    def add(self, waiter: Waiter, rank: float) -> None:
        self._count += 1
        waiter.order = rank, self._count
        self._by_job[waiter.job] = waiter
        self.body_bytes += waiter.job.body_bytes
        if waiter.target is None:
            self._parked.add(waiter)
        else:
            insort(self._ranked, waiter, key=_ORDER)

    def discard(self, job: Job) -> None:
        if (waiter := self._by_job.pop(job, None)) is not None:
            self._take(waiter)
            self.body_bytes -= job.body_bytes

    def park(self, waiter: Waiter) -> None:
        self._take(waiter)
        self._parked.add(waiter)

    def reconsider(self) -> None:
        """The fleet has changed, so every job must be scored again."""
        self._ranked = sorted(self._by_job.values(), key=_ORDER)
        self._parked.clear()
        for waiter in self._ranked:
            waiter.target = None

    def work_by_replica(self) -> dict[ReplicaLoad, float]:
        work: dict[ReplicaLoad, float] = {}
        for waiter in self._ranked[:WINDOW]:
            if waiter.target is not None:
                work[waiter.target] = work.get(waiter.target, 0) + waiter.work
        return work

    def has_better(self, rank: float, target: ReplicaLoad) -> bool:
        """Whether a job of better rank waits for `target`, or has yet to be scored."""
        for waiter in self._ranked[:WINDOW]:
            if waiter.order[0] > rank:
                break
            if waiter.target is target or waiter.target is None:
                return True
        return False

    def _take(self, waiter: Waiter) -> None:
        if waiter in self._parked:
            self._parked.remove(waiter)
        else:
            del self._ranked[bisect_left(self._ranked, waiter.order, key=_ORDER)]

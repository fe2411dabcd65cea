"""The jobs that wait in the gateway, in the order in which they are offered replicas."""

from bisect import bisect_left, insort
from collections import OrderedDict
from dataclasses import dataclass
from operator import attrgetter

from prefixgate.routing.load import ReplicaLoad
from prefixgate.routing.messages import Job

_ORDER = attrgetter("order")


@dataclass(slots=True, eq=False)
class Waiter:
    job: Job
    keys: bytes
    arrival: float
    order: tuple[float, int] = (0, 0)  # Lowest first; the count makes it unique.
    # From when it was last scored:
    target: ReplicaLoad | None = None
    seconds: float = 0
    tokens: int = 0
    scored_at: float = 0


class WaitingLine:
    def __init__(self) -> None:
        self.ranked: list[Waiter] = []
        self.body_bytes = 0
        self._by_job: OrderedDict[Job, Waiter] = OrderedDict()
        self._count = 0

    def __len__(self) -> int:
        return len(self.ranked)

    @property
    def oldest(self) -> Waiter | None:
        return next(iter(self._by_job.values()), None)

    def add(self, waiter: Waiter, rank: float) -> None:
        self._count += 1
        waiter.order = rank, self._count
        insort(self.ranked, waiter, key=_ORDER)
        self._by_job[waiter.job] = waiter
        self.body_bytes += waiter.job.body_bytes

    def discard(self, job: Job) -> None:
        if (waiter := self._by_job.pop(job, None)) is not None:
            del self.ranked[bisect_left(self.ranked, waiter.order, key=_ORDER)]
            self.body_bytes -= job.body_bytes

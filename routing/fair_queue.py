"""The jobs that wait in the gateway, each for its best replica, and the order among them."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Collection, Iterable
from heapq import nsmallest
from itertools import chain, islice
from math import inf
from operator import attrgetter

from msgspec import Struct

from prefixgate.routing import tuning
from prefixgate.routing.load import ReplicaLoad
from prefixgate.routing.messages import Job

_FEW = 4  # Of the jobs that wait for one replica, those that are tried when it has room.
_ORDER = attrgetter("order")


# Fair shares: each account has a clock, which runs with the engine time that it is given.
#
# The account whose clock is furthest behind goes first. This is start-time fair queueing.


class Share:
    def __init__(self) -> None:
        self.weight = 1.0
        self.clock = 0.0  # In seconds of the whole fleet, over its weight.
        self.credit_s = 0.0  # Charged too much. It is set against later jobs: no clock goes back.
        self.output = 0.0  # Mean tokens of its replies.


class FairQueue:
    def __init__(self) -> None:
        self._accounts: dict[str, Share] = {}
        self._clock = 0.0  # The furthest that one had come when it was served.

    def account(self, job: Job) -> Share:
        if (account := self._accounts.get(job.account)) is None:
            account = self._accounts[job.account] = Share()
        account.weight = job.weight
        return account

    def wake(self, account: Share) -> None:
        """It has nothing waiting, and saves nothing up for the time in which it asked for less."""
        account.clock = max(account.clock, self._clock)

    def serve(self, account: Share, seconds: float) -> None:
        self._clock = max(self._clock, account.clock)
        account.clock = max(account.clock, self._clock - tuning.MOST_OWED_S)
        covered_s = min(account.credit_s, 0.99 * seconds)  # Never all, or it would keep its turn.
        account.credit_s -= covered_s
        account.clock += (seconds - covered_s) / account.weight

    def finalize(self, account: Share, more_s: float, output: float) -> None:
        """A reply has shown how much more it took than was charged."""
        account.output += tuning.OUTPUT_RATE * (output - account.output)
        account.credit_s -= more_s
        if account.credit_s < 0:
            account.clock -= account.credit_s / account.weight
            account.credit_s = 0


class Waiter(Struct, eq=False):
    job: Job
    account: Share
    arrival: float
    order: tuple[float, int] = (inf, 0)  # Within its account, lowest first. The count is unique.
    urgency_s: float = 0  # What its priority is worth against other accounts.
    # From when it was last scored:
    target: ReplicaLoad | None = None
    work: float = 0
    tokens: int = 0
    seconds: float = 0  # Of prefill,
    decode_s: float = 0  # and that its context will add to the engine's steps.
    split: bool = False  # Its prefill is for another replica.
    scored_at: float = 0


class _Lane:
    """One account's jobs."""

    def __init__(self) -> None:
        self.ranked: list[Waiter] = []  # Those that have a target.
        self.by_job: dict[Job, Waiter] = {}  # All, oldest first.
        self.body_bytes = 0


class WaitingJobs:
    def __init__(self) -> None:
        self.body_bytes = 0
        self.aimed: dict[ReplicaLoad, dict[Share, list[Waiter]]] = {}
        self.unscored: dict[Waiter, None] = {}  # Their targets have gone.
        self._parked: dict[Waiter, None] = {}  # No ready replica can serve these.
        self._lanes: dict[Share, _Lane] = {}
        self._by_job: OrderedDict[Job, Waiter] = OrderedDict()
        self._count = 0

    def __len__(self) -> int:
        return len(self._by_job)

    def __contains__(self, account: Share) -> bool:
        return account in self._lanes

    @property
    def oldest(self) -> Waiter | None:
        return next(iter(self._by_job.values()), None)

    @property
    def contested(self) -> bool:
        return len(self._lanes) > 1

    def jobs(self) -> list[Job]:
        return list(self._by_job)

    def skip_time(self, since: float, now: float) -> None:
        """As if the clock had stood still. Their order stays."""
        for waiter in self._by_job.values():
            waiter.arrival += now - max(since, waiter.arrival)

    def rank(
        self, waiter: Waiter, timeout_s: float, replicas: int, works: Collection[float]
    ) -> None:
        """Short and urgent jobs go first, but for no more than half the time limit.

        `works` are the latest prefills.
        """
        sixth, priority = timeout_s / 6, waiter.job.priority
        waiter.urgency_s = -inf if waiter.job.resumed else priority / (abs(priority) + 1) * sixth
        yields_s = tuning.OVERTAKE * (waiter.seconds + waiter.decode_s)
        if (excess := len(self) / max(1, replicas) / tuning.LONG_LINE - 1) > 0 and works:
            # A backlog falls on the few longest prefills, by less than a step of priority is worth.
            place = sum(map(float(waiter.work).__gt__, works)) / len(works)
            yields_s = max(yields_s, place**tuning.LONGEST_FEW * min(1, excess) * sixth / 3)
        self._count += 1
        waiter.order = waiter.arrival + min(yields_s, sixth) + waiter.urgency_s, self._count

    def add(self, waiter: Waiter) -> None:
        if (lane := self._lanes.get(waiter.account)) is None:
            lane = self._lanes[waiter.account] = _Lane()
        self._by_job[waiter.job] = lane.by_job[waiter.job] = waiter
        lane.body_bytes += waiter.job.body_bytes
        self.body_bytes += waiter.job.body_bytes
        self.file(waiter)

    def discard(self, job: Job, *, filed: bool = True) -> Waiter | None:
        if (waiter := self._by_job.pop(job, None)) is None:
            return None
        if filed:
            self.unfile(waiter)
        lane = self._lanes[waiter.account]
        del lane.by_job[job]
        lane.body_bytes -= job.body_bytes
        self.body_bytes -= job.body_bytes
        if not lane.by_job:
            del self._lanes[waiter.account]
        return waiter

    def file(self, waiter: Waiter) -> None:
        """Under its target, which must not change until `unfile`."""
        if (target := waiter.target) is None:
            self._parked[waiter] = None
            return
        insort(self._lanes[waiter.account].ranked, waiter, key=_ORDER)
        insort(self.aimed.setdefault(target, {}).setdefault(waiter.account, []), waiter, key=_ORDER)
        target.queued += 1
        target.queued_work += waiter.work
        target.queued_tokens += waiter.tokens

    def unfile(self, waiter: Waiter) -> None:
        if (target := waiter.target) is None:
            self._parked.pop(waiter, None)
            self.unscored.pop(waiter, None)
            return
        lines = self.aimed[target]
        for line in (self._lanes[waiter.account].ranked, lines[waiter.account]):
            del line[bisect_left(line, waiter.order, key=_ORDER)]
        target.queued -= 1
        target.queued_work -= waiter.work
        target.queued_tokens -= waiter.tokens
        if not lines[waiter.account]:
            del lines[waiter.account]
        if not lines:
            del self.aimed[target]
            target.queued_work = 0

    def reconsider(self, ready: Collection[ReplicaLoad]) -> None:
        """The fleet has changed."""
        for target in self.aimed.keys() - set(ready):
            for waiter in list(chain.from_iterable(self.aimed[target].values())):
                self.unfile(waiter)
                waiter.target, self._parked[waiter] = None, None
        if self._parked:
            self.unscored = dict.fromkeys(sorted([*self.unscored, *self._parked], key=_ORDER))
            self._parked.clear()

    def front(self, count: int) -> list[Waiter]:
        """The best few of the accounts whose turn is nearest."""
        lines = [lane.ranked for lane in self._lanes.values() if lane.ranked]
        if len(lines) > _FEW:
            lines = nsmallest(_FEW, lines, key=lambda line: _turn(line[0]))
        return [waiter for line in lines for waiter in line[:count]]

    def first(self) -> Waiter | None:
        heads = [lane.ranked[0] for lane in self._lanes.values() if lane.ranked]
        return min(heads, key=_turn, default=None)

    def heads(self, replica: ReplicaLoad) -> list[Waiter]:
        lines = self.aimed.get(replica)
        return min(lines.values(), key=lambda line: _turn(line[0]))[:_FEW] if lines else []

    def in_order(self, waiters: Iterable[Waiter]) -> list[Waiter]:
        ordered = sorted(waiters, key=_ORDER)
        if self.contested:
            turns = {waiter.account: _turn(waiter) for waiter in reversed(ordered)}
            ordered.sort(key=lambda waiter: turns[waiter.account])
        return ordered

    def before(self, waiter: Waiter, replica: ReplicaLoad) -> list[Waiter]:
        """Jobs that wait there and go first: those of its own account, and one of each other."""
        found: list[Waiter] = []
        for account, line in self.aimed.get(replica, {}).items():
            if account is waiter.account:
                found += islice(line, min(32, bisect_left(line, waiter.order, key=_ORDER)))
            elif _turn(line[0]) < _turn(waiter):
                found.append(line[0])
        return found

    def heavier_than(self, waiter: Waiter, *, by_bytes: bool) -> Job | None:
        """The newest job of the account that holds most of the line, unless that is its own."""

        def share(account: Share, more: Job | None = None) -> float:
            lane = self._lanes.get(account) or _Lane()
            if by_bytes:
                return (lane.body_bytes + (more.body_bytes if more else 0)) / account.weight
            return (len(lane.by_job) + (more is not None)) / account.weight

        heaviest = max(self._lanes, key=share, default=waiter.account)
        if share(heaviest) <= share(waiter.account, waiter.job):
            return None
        return next(
            (job for job in reversed(self._lanes[heaviest].by_job) if not job.resumed), None
        )


def _turn(waiter: Waiter) -> tuple[float, tuple[float, int]]:
    """Of its account, if it is the first there."""
    return waiter.account.clock + waiter.urgency_s, waiter.order

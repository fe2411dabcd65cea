"""The jobs that wait in the gateway, and the order in which they leave.

Between accounts the order is start-time fair queueing. Each account has a virtual clock that runs
with the engine time that it is given, and the one whose clock is furthest behind goes first. Within
an account, short and urgent jobs go first.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator
from heapq import nsmallest
from itertools import chain
from math import inf
from operator import attrgetter

from msgspec import Struct

from prefixgate.routing import tuning
from prefixgate.routing.load import EngineState
from prefixgate.routing.messages import Job
from prefixgate.routing.sessions import Session

_HEADS = 4  # When an engine has room, this many of the jobs that wait for it are tried.
_COUNTED = 32  # At most this many of its account's jobs count as going before a job.
_ORDER = attrgetter("order")


class Share:
    """One account's use of the fleet."""

    def __init__(self) -> None:
        self.weight = 1.0
        self.clock = 0.0  # It counts seconds of the whole fleet, divided by the weight.
        # An overcharge is set against later jobs, so that no clock ever goes back.
        self.credit_s = 0.0
        self.output = 0.0  # Its replies have this many tokens on average.


class FairQueue:
    """Keeps the accounts' virtual clocks."""

    def __init__(self) -> None:
        self._accounts: dict[str, Share] = {}
        self._clock = 0.0  # This is the furthest that an account had come when it was served.

    def account(self, job: Job) -> Share:
        if (account := self._accounts.get(job.account)) is None:
            account = self._accounts[job.account] = Share()
        account.weight = job.weight
        return account

    def wake(self, account: Share) -> None:
        """Bring an idle account's clock up to date, so that it saves up no unused time."""
        account.clock = max(account.clock, self._clock)

    def serve(self, account: Share, seconds: float) -> None:
        """Charge an account for a job that is being sent."""
        self._clock = max(self._clock, account.clock)
        account.clock = max(account.clock, self._clock - tuning.MOST_OWED_S)
        # Credit never covers the whole charge, or the account would keep its turn.
        covered_s = min(account.credit_s, 0.99 * seconds)
        account.credit_s -= covered_s
        account.clock += (seconds - covered_s) / account.weight

    def finalize(self, account: Share, more_s: float, output: float) -> None:
        """Charge the `more_s` that a reply took beyond its first charge, which may be negative."""
        account.output += tuning.OUTPUT_RATE * (output - account.output)
        account.credit_s -= more_s
        if account.credit_s < 0:
            account.clock -= account.credit_s / account.weight
            account.credit_s = 0


class Waiter(Struct, eq=False):
    """A job on its way through the queue."""

    job: Job
    account: Share
    arrival: float
    session: Session | None = None
    place_wait_s: float = 0  # Before `arrival`, its session waited this long for a place.
    # Within an account the lowest goes first. The second number makes it unique.
    order: tuple[float, int] = (inf, 0)
    urgency_s: float = 0  # Its priority is worth this much against other accounts.
    yielded: bool = False  # It has been put back, as it could no longer be in time.
    # The remaining fields date from when it was last scored.
    target: EngineState | None = None
    work: float = 0
    tokens: int = 0
    seconds: float = 0  # Its prefill will take this long.
    load_s: float = 0  # Before that, loading from the tiers will take this long,
    disk_s: float = 0  # and this much of that is the disk's.
    decode_s: float = 0  # Its context will add this much to the engine's steps.
    split: bool = False  # A prefill engine will compute its prompt.
    scored_at: float = 0


class _AccountQueue:
    """The waiting jobs of one account."""

    def __init__(self) -> None:
        self.ranked: list[Waiter] = []  # These are the ones with a target, in order.
        self.by_job: dict[Job, Waiter] = {}  # These are all of them, oldest first.
        self.body_bytes = 0


class WaitingJobs:
    """All waiting jobs, filed by age, by account and by the engine that each waits for."""

    def __init__(self) -> None:
        self.body_bytes = 0
        self.by_target: dict[EngineState, dict[Share, list[Waiter]]] = {}
        self.unscored: dict[Waiter, None] = {}  # These must be scored again, as the fleet changed.
        self._parked: dict[Waiter, None] = {}  # No ready engine can serve these.
        self._queues: dict[Share, _AccountQueue] = {}
        self._by_job: OrderedDict[Job, Waiter] = OrderedDict()
        self._count = 0

    def __len__(self) -> int:
        return len(self._by_job)

    def __iter__(self) -> Iterator[Waiter]:
        return iter(self._by_job.values())

    def __contains__(self, account: Share) -> bool:
        return account in self._queues

    @property
    def oldest(self) -> Waiter | None:
        return next(iter(self._by_job.values())) if self._by_job else None

    @property
    def has_several_accounts(self) -> bool:
        """Whether more than one account has jobs waiting."""
        return len(self._queues) > 1

    def jobs(self) -> list[Job]:
        return list(self._by_job)

    def skip_time(self, since: float, now: float) -> None:
        """Take the time from `since` to `now` off every job's wait, and keep their order."""
        for waiter in self._by_job.values():
            waiter.arrival += now - max(since, waiter.arrival)

    def rank(
        self, waiter: Waiter, timeout_s: float, engines: int, works: Collection[float]
    ) -> None:
        """Give a job its place within its account.

        Short and urgent jobs go first, but none overtakes for more than half the time limit.
        `works` holds the sizes of the latest prefills.
        """
        sixth, priority = timeout_s / 6, waiter.job.priority
        waiter.urgency_s = -inf if waiter.job.resumed else priority / (abs(priority) + 1) * sixth
        yields_s = tuning.OVERTAKE * (waiter.seconds + waiter.decode_s)
        if (excess := len(self) / max(1, engines) / tuning.LONG_QUEUE - 1) > 0 and works:
            # A backlog falls on the few longest prefills, by less than a step of priority is worth.
            place = sum(map(float(waiter.work).__gt__, works)) / len(works)
            yields_s = max(yields_s, place**tuning.LONGEST_FEW * min(1, excess) * sixth / 3)
        self._count += 1
        waiter.order = waiter.arrival + min(yields_s, sixth) + waiter.urgency_s, self._count

    def put_back(self, waiter: Waiter, timeout_s: float) -> None:
        """Let the jobs that come soon after this one pass it. That happens to a job only once."""
        self.unfile(waiter)
        waiter.order = waiter.order[0] + min(tuning.LATE_YIELDS_S, timeout_s / 30), waiter.order[1]
        waiter.yielded = True
        self.file(waiter)

    def add(self, waiter: Waiter) -> None:
        if (queue := self._queues.get(waiter.account)) is None:
            queue = self._queues[waiter.account] = _AccountQueue()
        self._by_job[waiter.job] = queue.by_job[waiter.job] = waiter
        queue.body_bytes += waiter.job.body_bytes
        self.body_bytes += waiter.job.body_bytes
        self.file(waiter)

    def discard(self, job: Job, *, filed: bool = True) -> Waiter | None:
        if (waiter := self._by_job.pop(job, None)) is None:
            return None
        if filed:
            self.unfile(waiter)
        queue = self._queues[waiter.account]
        del queue.by_job[job]
        queue.body_bytes -= job.body_bytes
        self.body_bytes -= job.body_bytes
        if not queue.by_job:
            del self._queues[waiter.account]
        return waiter

    def file(self, waiter: Waiter) -> None:
        """File a job under its target, which must not change until `unfile`."""
        if (target := waiter.target) is None:
            self._parked[waiter] = None
            return
        insort(self._queues[waiter.account].ranked, waiter, key=_ORDER)
        insort(
            self.by_target.setdefault(target, {}).setdefault(waiter.account, []), waiter, key=_ORDER
        )
        target.queued += 1
        target.queued_work += waiter.work
        target.queued_tokens += waiter.tokens

    def unfile(self, waiter: Waiter) -> None:
        if (target := waiter.target) is None:
            self._parked.pop(waiter, None)
            self.unscored.pop(waiter, None)
            return
        lists = self.by_target[target]
        for waiters in (self._queues[waiter.account].ranked, lists[waiter.account]):
            del waiters[bisect_left(waiters, waiter.order, key=_ORDER)]
        target.queued -= 1
        target.queued_work -= waiter.work
        target.queued_tokens -= waiter.tokens
        if not lists[waiter.account]:
            del lists[waiter.account]
        if not lists:
            del self.by_target[target]
            target.queued_work = 0

    def reconsider(self, ready: Collection[EngineState]) -> None:
        """After a change to the fleet, mark the jobs without a ready target for scoring."""
        for target in self.by_target.keys() - set(ready):
            for waiter in list(chain.from_iterable(self.by_target[target].values())):
                self.unfile(waiter)
                waiter.target, self._parked[waiter] = None, None
        if self._parked:
            self.unscored = dict.fromkeys(sorted([*self.unscored, *self._parked], key=_ORDER))
            self._parked.clear()

    def front(self, count: int) -> list[Waiter]:
        """Return the first `count` jobs of each of the few accounts whose turn is nearest."""
        lists = [queue.ranked for queue in self._queues.values() if queue.ranked]
        if len(lists) > _HEADS:
            lists = nsmallest(_HEADS, lists, key=lambda waiters: _turn(waiters[0]))
        return [waiter for waiters in lists for waiter in waiters[:count]]

    def first(self) -> Waiter | None:
        """Return the job whose turn it is, whichever engine it waits for."""
        heads = [queue.ranked[0] for queue in self._queues.values() if queue.ranked]
        return min(heads, key=_turn, default=None)

    def heads(self, engine: EngineState) -> list[Waiter]:
        """Return the first few jobs of the account whose turn it is on this engine."""
        lists = self.by_target.get(engine)
        return min(lists.values(), key=lambda waiters: _turn(waiters[0]))[:_HEADS] if lists else []

    def in_order(self, waiters: Iterable[Waiter]) -> list[Waiter]:
        ordered = sorted(waiters, key=_ORDER)
        if self.has_several_accounts:
            turns = {waiter.account: _turn(waiter) for waiter in reversed(ordered)}
            ordered.sort(key=lambda waiter: turns[waiter.account])
        return ordered

    def before(self, waiter: Waiter, engine: EngineState) -> list[Waiter]:
        """Return the jobs that go first on this engine: its account's, and one of each other."""
        found: list[Waiter] = []
        for account, waiters in self.by_target.get(engine, {}).items():
            if account is waiter.account:
                front = waiters[:_COUNTED]
                found += front[: bisect_left(front, waiter.order, key=_ORDER)]
            elif _turn(waiters[0]) < _turn(waiter):
                found.append(waiters[0])
        return found

    def job_to_displace(self, waiter: Waiter, *, by_bytes: bool) -> Job | None:
        """Return the newest job of the account that fills most of the queue, if that is another."""

        def share(account: Share, more: Job | None = None) -> float:
            queue = self._queues.get(account) or _AccountQueue()
            if by_bytes:
                return (queue.body_bytes + (more.body_bytes if more else 0)) / account.weight
            return (len(queue.by_job) + (more is not None)) / account.weight

        heaviest = max(self._queues, key=share, default=waiter.account)
        if share(heaviest) <= share(waiter.account, waiter.job):
            return None
        return next(
            (job for job in reversed(self._queues[heaviest].by_job) if not job.resumed), None
        )


def _turn(waiter: Waiter) -> tuple[float, tuple[float, int]]:
    """Return the sort key of an account whose first job is `waiter`."""
    return waiter.account.clock + waiter.urgency_s, waiter.order

"""Binds each job to a replica, as late as it pays. One per model; no I/O and no clock."""

from dataclasses import dataclass
from math import inf
from operator import attrgetter

from prefixgate.config.routing import RoutingSettings
from prefixgate.routing import gates, tuning
from prefixgate.routing.chooser import Ahead, Choice, Chooser
from prefixgate.routing.index import snapshot
from prefixgate.routing.index.prefix_index import PrefixIndex
from prefixgate.routing.index.tiers import Entry
from prefixgate.routing.load import ReplicaLoad, Task
from prefixgate.routing.messages import (
    BatchMark,
    CacheEvent,
    EngineLoad,
    Expired,
    Job,
    Lease,
    Outcome,
    QueueFull,
    ReplicaInfo,
)
from prefixgate.routing.waiting import WINDOW, Waiter, WaitingLine, rank

_RESCORES = 8  # Most jobs that one call of `due` scores again just in case.


@dataclass(slots=True)
class _Held:
    replica: ReplicaLoad
    task: Task
    entry: Entry


class Scheduler:
    def __init__(self, settings: RoutingSettings) -> None:
        self._settings = settings
        self._index = PrefixIndex(settings)
        self._chooser = Chooser(settings, self._index)
        self._replicas: dict[str, ReplicaLoad] = {}
        self._leases: dict[Lease, _Held] = {}
        self._line = WaitingLine()
        self._stranded: list[Job] = []
        self._look_at = inf  # No waiting job can leave before then, unless a message says so.
        self._now = 0.0
        self.shares_replicas = False  # Their gauges have shown lasting load that we did not send.

    def configure(self, settings: RoutingSettings) -> None:
        """Raises SettingsError, changing nothing, if the policy cannot be loaded."""
        self._chooser.configure(settings)
        self._settings = settings
        self._index.resize(settings.max_index_blocks)
        self._look_at = self._now

    @property
    def waiting(self) -> int:
        return len(self._line)

    @property
    def next_due(self) -> float | None:
        oldest = self._line.oldest
        if oldest is None:
            return None
        return min(self._look_at, oldest.arrival + self._settings.queue_timeout_s)

    def in_flight(self, replica: str) -> int:
        load = self._replicas.get(replica)
        return load.in_flight if load else 0

    def indexed_blocks(self) -> int:
        return self._index.blocks

    def submit(self, job: Job, now: float) -> Lease | None:
        """None if the job waits: `due` will return it. Raises QueueFull."""
        self._now = now
        waiter, line, settings = Waiter(job, now), self._line, self._settings
        choice = self._score(waiter, now, {} if job.resumed else line.work)
        if choice and self._admits_at(waiter, choice.replica) <= now:
            contested = line and settings.queue != "off"
            if not (contested and line.has_better(self._rank(waiter), choice.replica)):
                return self._dispatch(job, choice, now)
        too_large = line.body_bytes + job.body_bytes > settings.max_queue_mb * 2**20
        if (len(line) >= settings.max_queue or too_large) and not job.resumed:
            raise QueueFull(self._retry_after(now))
        line.add(waiter, self._rank(waiter))
        self._look_at = now
        if choice is None:
            self._check_stranded(job)
        return None

    def adopt(self, job: Job, replica: str, now: float, label: str = "") -> Lease:
        """A lease for a job that is running already, with the label that it was sent with."""
        load = self._replicas.get(replica)
        choice = load and self._chooser.choose(job, {}, now, load)
        if not choice:
            return Lease(job, replica, 0, 0.0, {})
        choice.work = 0  # Its prefill is most likely over,
        lease = self._dispatch(job, choice, now, label)
        held = self._leases[lease]
        held.task.timed = held.entry.sure = False  # and we know neither when it began nor on what.
        return lease

    def withdraw(self, job: Job) -> None:
        self._line.discard(job)

    def preview(self, job: Job, now: float) -> Lease | None:
        choice = self._chooser.choose(job, self._line.work, now)
        return choice.lease(job) if choice else None

    def due(self, now: float) -> list[Lease | Expired]:
        self._now = now
        out: list[Lease | Expired] = []
        while self._stranded:
            if self._line.discard(job := self._stranded.pop()):
                out.append(Expired(job, stranded=True))
        if now >= self._look_at:
            out += self._release(now)
        limit = self._settings.queue_timeout_s
        while (oldest := self._line.oldest) and now >= oldest.arrival + limit:
            self._line.discard(oldest.job)
            out.append(Expired(oldest.job))
        return out

    def first_token(self, lease: Lease, now: float) -> None:
        held = self._leases.get(lease)
        if held is not None and held.task.first_token_at is None:
            held.replica.first_token(held.task, now)
            held.entry.visit.prefilled = True
            self._freed(held.replica, now)

    def progress(self, lease: Lease, output_tokens: int, now: float) -> None:
        if (held := self._leases.get(lease)) is not None:
            held.replica.grow(held.task, output_tokens, now)

    def done(self, lease: Lease, outcome: Outcome, now: float) -> None:
        if (held := self._leases.pop(lease, None)) is not None:
            held.replica.finish(held.task, outcome, now)
            self._index.ended(held.entry, outcome, now > held.task.prefilled_by, now)
            self._chooser.learn(lease.job, outcome)
            self._freed(held.replica, now)

    def replica_changed(self, info: ReplicaInfo, now: float) -> None:
        if info.id not in self._replicas:
            self._replicas[info.id] = ReplicaLoad(info, self._chooser.fleet)
        self._replicas[info.id].info = info
        self._index.set_replica(info)
        self._fleet_changed(now)

    def replica_removed(self, replica: str, now: float) -> None:
        if self._replicas.pop(replica, None) is not None:
            self._index.remove_replica(replica)
            self._fleet_changed(now)
            for job in self._line.jobs():
                self._check_stranded(job)

    def engine_load(self, replica: str, load: EngineLoad, now: float) -> None:
        if (known := self._replicas.get(replica)) is not None:
            known.report(load, now)
            self.shares_replicas |= now - known.outside_since >= tuning.LASTING_S
            self._freed(known, now)

    def cache_events(self, replica: str, events: list[CacheEvent], now: float) -> None:
        self._index.apply(replica, events, now)

    def export(self, now: float) -> bytes:
        """The index, for `restore`."""
        return snapshot.export(self._index, self._hashing, now)

    def restore(self, data: bytes, now: float) -> dict[str, BatchMark]:
        """Takes over what `data` says of today's replicas; nothing, if it is of another version.

        Returns for each replica the batch after which its events must be told again.
        """
        index = PrefixIndex(self._settings)
        for load in self._replicas.values():
            index.set_replica(load.info)
        if not snapshot.restore(index, data, self._hashing, now):
            return {}
        self._index = self._chooser.index = index
        for lease, held in self._leases.items():
            if self._replicas.get(lease.replica) is held.replica:
                held.entry = index.carry_over(lease.job, held.entry, now)
        caches = index.shelves.caches
        return {name: cache.mark for name, cache in caches.items() if cache.mark is not None}

    @property
    def _hashing(self) -> str:
        settings = self._settings
        return f"{settings.hashing} {settings.chunk_bytes} {settings.block_tokens}"

    def _fleet_changed(self, now: float) -> None:
        by_turn = sorted(self._replicas.values(), key=attrgetter("last_sent"))
        self._chooser.ready = {load.id: load for load in by_turn if load.info.ready}
        self._line.reconsider()
        self._look_at = now

    def _check_stranded(self, job: Job) -> None:
        if job.only is not None and job.only.isdisjoint(self._replicas):
            self._stranded.append(job)

    def _freed(self, replica: ReplicaLoad, now: float) -> None:
        if self._look_at > now:
            self._look_at = min(self._look_at, max(now, replica.free_at - self._allowed_s()))

    def _allowed_s(self) -> float:
        """The most prefill that a replica may have pending while any job can be sent there."""
        if self._settings.queue == "off":
            return inf
        return gates.pending_allowed_s(self._chooser.fleet.step_s, self._settings.queue_threshold_s)

    def _admits_at(self, waiter: Waiter, replica: ReplicaLoad) -> float:
        if self._settings.queue == "off":
            return -inf
        crowded = len(self._line) >= len(self._chooser.ready)
        return gates.opens_at(waiter, replica, self._settings.queue_threshold_s, crowded)

    def _rank(self, waiter: Waiter) -> float:
        backlog = len(self._line) / max(1, len(self._chooser.ready))
        return rank(waiter, self._settings.queue_timeout_s, backlog, self._chooser.fleet.works)

    def _score(self, waiter: Waiter, now: float, ahead: Ahead) -> Choice | None:
        choice = self._chooser.choose(waiter.job, ahead, now)
        if choice is not None:
            replica = choice.replica
            self._line.aim(waiter, replica, choice.work)
            waiter.tokens = choice.tokens + choice.other_tokens
            waiter.exposed = replica.is_prefilling and self._index.is_next_out(
                choice.match, replica.id, replica.prefilling_work
            )
            waiter.seconds, waiter.scored_at = choice.work * replica.speed.prefill_s, now
        return choice

    def _release(self, now: float) -> list[Lease]:
        """Offers the open replicas to the waiting jobs, best rank first."""
        ready, front = self._chooser.ready.values(), self._line.front()
        allowed_s = self._allowed_s()
        offered = {replica for replica in ready if replica.free_at - allowed_s <= now}
        ahead: Ahead = {}  # Work of the jobs passed over.
        stale_s = max(tuning.RESCORE_S, tuning.RESCORE_STEPS * self._chooser.fleet.step_s)
        leases, wakes, rescores = [], [now + stale_s], _RESCORES
        for waiter in front:
            if not offered:
                break
            target = waiter.target
            if (
                target is None
                or (rescores > 0 and now >= waiter.scored_at + stale_s)
                or (target in offered and self._admits_at(waiter, target) <= now)
            ):
                if (choice := self._score(waiter, now, ahead)) is None:
                    self._line.park(waiter)
                    continue
                target = choice.replica
                if target in offered and self._admits_at(waiter, target) <= now:
                    self._line.discard(waiter.job)
                    leases.append(self._dispatch(waiter.job, choice, now))
                    if target.free_at - allowed_s > now:
                        offered.remove(target)
                    continue
                rescores -= 1
            ahead[target] = ahead.get(target, 0) + waiter.work
            if target in offered:  # It is kept for this job, or smaller ones might starve it.
                offered.remove(target)
                wakes.append(self._admits_at(waiter, target))
        wakes += [at for replica in ready if (at := replica.free_at - allowed_s) > now]
        more_in_view = offered and len(front) == WINDOW and self._line.front() != front
        self._look_at = now if more_in_view else min(wakes) if ready and front else inf
        return leases

    def _dispatch(self, job: Job, choice: Choice, now: float, label: str | None = None) -> Lease:
        replica, match = choice.replica, choice.match
        entry = self._index.sent(job, replica.id, match, choice.tokens, choice.path, now, label)
        lease = choice.lease(job, entry.label)
        self._chooser.commit(job, choice)
        tokens = choice.tokens + choice.other_tokens
        task = Task(job.sequences, tokens, choice.work, now, match.host, match.disk)
        replica.start(task, now)
        self._leases[lease] = _Held(replica, task, entry)
        return lease

    def _retry_after(self, now: float) -> float:
        """About when the line will have moved: the time that its oldest job has waited."""
        oldest = self._line.oldest
        return max(1.0, now - oldest.arrival) if oldest else 1.0

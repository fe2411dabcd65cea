"""Binds each job to a replica, as late as it pays. One per model; no I/O and no clock."""

from dataclasses import dataclass
from math import inf

from msgspec.structs import replace

from prefixgate.config.routing import RoutingSettings
from prefixgate.routing.chooser import Choice, Chooser
from prefixgate.routing.index.prefix_index import Entry, PrefixIndex
from prefixgate.routing.index.tree import pack
from prefixgate.routing.load import ReplicaLoad, Task
from prefixgate.routing.messages import (
    BlocksStored,
    CacheEvent,
    EngineLoad,
    Expired,
    Job,
    Lease,
    Outcome,
    QueueFull,
    ReplicaInfo,
)
from prefixgate.routing.waiting import WINDOW, Waiter, WaitingLine

_OVERTAKE = 20  # A job yields to later ones for this many times its own prefill.
_LONG_LINE = 2  # Jobs waiting for each replica. At twice this, the longest yield in full.
_LONGEST_FEW = 8  # A power of a prefill's place among the recent ones, from 0 to 1.
# A job whose replica stays busy looks for another after the longer of these.
_RESCORE_S, _RESCORE_STEPS = 0.25, 16
_RESCORES = 8  # Most jobs that one call of `due` scores again just in case.
_BATCH_STEPS = 12  # Prefill may always add up to the time of this many bare steps.
_SETTLING_STEPS = 8  # A prefill that shows no first token is taken to be over this much late.
_IN_USE_S = 30.0  # Since the last request.
_LONG_WORK = 2048  # A prefill of fewer tokens stalls nobody for long.


@dataclass(slots=True)
class _Held:
    replica: ReplicaLoad
    task: Task
    entry: Entry
    unseen: bool


class Scheduler:
    def __init__(self, settings: RoutingSettings) -> None:
        self._settings = settings
        self._index = PrefixIndex(
            settings.block_tokens, settings.chunk_bytes, settings.max_index_blocks
        )
        self._chooser = Chooser(settings, self._index)
        self._others = self._chooser.others
        self._replicas: dict[str, ReplicaLoad] = {}
        self._leases: dict[Lease, _Held] = {}
        self._line = WaitingLine()
        self._look_at = inf  # No waiting job can leave before then, unless a message says so.
        self._now = 0.0
        self._submitted_at = -inf

    def configure(self, settings: RoutingSettings) -> None:
        """Raises SettingsError, changing nothing, if the policy cannot be loaded."""
        self._chooser.configure(settings)
        self._settings = settings
        self._index.resize(settings.max_index_blocks, self._now)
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

    def wants_fresh_load(self, now: float) -> bool:
        """Whether it is placing requests on replicas that others use too."""
        return now < self._submitted_at + _IN_USE_S and self._others.present(now)

    def submit(self, job: Job, now: float) -> Lease | None:
        """None if the job waits: `due` will return it. Raises QueueFull."""
        self._now = self._submitted_at = now
        waiter = Waiter(job, pack(job.prefix.keys), now)
        line, settings = self._line, self._settings
        choice = self._score(waiter, now, line.work_by_replica())
        if choice and self._admits_at(waiter, choice.replica) <= now:
            contested = line and settings.queue != "off"
            if not (contested and line.has_better(self._rank(waiter), choice.replica)):
                return self._dispatch(waiter, choice, now)
        too_large = line.body_bytes + job.body_bytes > settings.max_queue_mb * 2**20
        if len(line) >= settings.max_queue or too_large:
            raise QueueFull(self._retry_after(now))
        line.add(waiter, self._rank(waiter))
        self._look_at = now
        return None

    def adopt(self, job: Job, replica: str, now: float) -> Lease:
        """For a job that is already running there."""
        waiter = Waiter(replace(job, only=frozenset({replica})), pack(job.prefix.keys), now)
        choice = self._score(waiter, now, {})
        return self._dispatch(waiter, choice, now) if choice else Lease(job, replica, 0, 0.0, {})

    def withdraw(self, job: Job) -> None:
        self._line.discard(job)

    def preview(self, job: Job, now: float) -> Lease | None:
        choice = self._chooser.choose(job, pack(job.prefix.keys), self._line.work_by_replica(), now)
        return choice.lease(job) if choice else None

    def due(self, now: float) -> list[Lease | Expired]:
        self._now = now
        out: list[Lease | Expired] = []
        if now >= self._look_at:
            out += self._release(now)
        limit = self._settings.queue_timeout_s
        while (oldest := self._line.oldest) and now >= oldest.arrival + limit:
            self._line.discard(oldest.job)
            out.append(Expired(oldest.job))
        return out

    def first_token(self, lease: Lease, now: float, prompt_ids: bytes | None = None) -> None:
        held = self._leases.get(lease)
        if held is not None and held.task.first_token_at is None:
            held.replica.first_token(held.task, now)
            self._index.prefilled(held.entry, prompt_ids, now)
            self._freed(held.replica, now)

    def progress(self, lease: Lease, output_tokens: int, now: float) -> None:
        if (held := self._leases.get(lease)) is not None:
            held.replica.grow(held.task, output_tokens, now)

    def done(self, lease: Lease, outcome: Outcome, now: float) -> None:
        if (held := self._leases.pop(lease, None)) is not None:
            held.replica.finish(held.task, outcome, now)
            self._index.ended(held.entry, outcome, now)
            self._chooser.learn(lease.job, outcome)
            if held.unseen and lease.job.sequences == 1:
                estimate = held.task.tokens - held.task.output
                self._others.learn(held.entry.match.claimed, estimate, outcome, now)
            self._freed(held.replica, now)

    def replica_changed(self, info: ReplicaInfo, now: float) -> None:
        if info.id not in self._replicas:
            self._replicas[info.id] = ReplicaLoad(info, self._chooser.fleet)
        self._replicas[info.id].info = info
        self._index.set_replica(info, now)
        self._fleet_changed(now)

    def replica_removed(self, replica: str, now: float) -> None:
        if self._replicas.pop(replica, None) is not None:
            self._index.remove_replica(replica)
            self._fleet_changed(now)

    def engine_load(self, replica: str, load: EngineLoad, now: float) -> None:
        if (known := self._replicas.get(replica)) is not None:
            known.report(load, now, self._others.present(now))
            if known.has_outside_load:
                self._others.notice(now)
            self._freed(known, now)

    def cache_events(self, replica: str, events: list[CacheEvent], now: float) -> None:
        if (known := self._replicas.get(replica)) is not None:
            self._index.apply(replica, events, now)
            if known.is_left_alone(now) and BlocksStored in map(type, events):
                self._others.notice(now)
            if self._others.present(now):
                known.stored([e for e in events if isinstance(e, BlocksStored)], now)
                if not self.wants_fresh_load(now):  # No gauge would soon say that it is over.
                    known.outside.busy_until = now
                self._freed(known, now)

    def _fleet_changed(self, now: float) -> None:
        self._chooser.ready = [load for load in self._replicas.values() if load.info.ready]
        self._line.reconsider()
        self._look_at = now

    def _freed(self, replica: ReplicaLoad, now: float) -> None:
        self._look_at = min(self._look_at, max(now, self._opens_at(replica)))

    def _opens_at(self, replica: ReplicaLoad, seconds: float = 0.0) -> float:
        """To a prefill of `seconds`. Short ones go together, to share the fixed cost of a step."""
        if self._settings.queue == "off":
            return -inf
        room = _BATCH_STEPS * self._chooser.fleet.rates[2] - seconds
        ours = replica.free_at - max(self._settings.queue_threshold_s, room)
        return max(ours, replica.outside.busy_until)

    def _admits_at(self, waiter: Waiter, replica: ReplicaLoad) -> float:
        opens_at = self._opens_at(replica, waiter.seconds)
        if self._settings.queue == "off":
            return opens_at
        if replica.is_full(waiter.tokens):
            return inf
        if waiter.exposed and replica.is_prefilling:
            return max(opens_at, replica.free_at + _SETTLING_STEPS * replica.speed.step_s(0))
        if waiter.work >= _LONG_WORK and len(self._line) < len(self._chooser.ready):
            return max(opens_at, replica.rested_at(waiter.seconds, waiter.arrival))
        return opens_at

    def _rank(self, waiter: Waiter) -> float:
        """Short prefills and urgent jobs go first, but for no more than half the time limit."""
        sixth, priority = self._settings.queue_timeout_s / 6, waiter.job.priority
        urgency = priority / (abs(priority) + 1)  # Between -1 and 1.
        # Never as much as a step of priority is worth.
        yields_s = max(_OVERTAKE * waiter.seconds, self._backlog_share(waiter) * sixth / 3)
        return waiter.arrival + min(yields_s, sixth) + urgency * sixth

    def _backlog_share(self, waiter: Waiter) -> float:
        """From 0 to 1. A backlog falls on the few longest prefills, and not on everyone."""
        excess = len(self._line) / max(1, len(self._chooser.ready)) / _LONG_LINE - 1
        if excess <= 0 or not (works := self._chooser.fleet.works):
            return 0.0
        place = sum([work < waiter.work for work in works]) / len(works)
        return place**_LONGEST_FEW * min(1, excess)

    def _score(self, waiter: Waiter, now: float, ahead: dict[ReplicaLoad, float]) -> Choice | None:
        choice = self._chooser.choose(waiter.job, waiter.keys, ahead, now)
        if choice is not None:
            waiter.target, waiter.work, waiter.tokens = choice.replica, choice.work, choice.tokens
            waiter.exposed = choice.replica.is_prefilling and self._index.is_next_out(
                choice.match, choice.replica.id, choice.replica.prefilling_work
            )
            waiter.seconds, waiter.scored_at = choice.work * choice.replica.speed.prefill_s, now
        return choice

    def _release(self, now: float) -> list[Lease]:
        """Offers the open replicas to the waiting jobs, best rank first."""
        ready, front = self._chooser.ready, self._line.front()
        offered = {replica for replica in ready if self._opens_at(replica) <= now}
        ahead: dict[ReplicaLoad, float] = {}  # Work of the jobs passed over, by their replica.
        stale_s = max(_RESCORE_S, _RESCORE_STEPS * self._chooser.fleet.rates[2])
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
                    leases.append(self._dispatch(waiter, choice, now))
                    if self._opens_at(target) > now:
                        offered.remove(target)
                    continue
                rescores -= 1
            ahead[target] = ahead.get(target, 0) + waiter.work
            if target in offered:  # It is kept for this job, or smaller ones might starve it.
                offered.remove(target)
                wakes.append(self._admits_at(waiter, target))
        wakes += [at for replica in ready if (at := self._opens_at(replica)) > now]
        more_in_view = offered and len(front) == WINDOW and self._line.front() != front
        self._look_at = now if more_in_view else min(wakes) if ready and front else inf
        return leases

    def _dispatch(self, waiter: Waiter, choice: Choice, now: float) -> Lease:
        job, replica = waiter.job, choice.replica
        lease = choice.lease(job)
        self._chooser.commit(job, choice)
        task = Task(job.sequences, choice.tokens, choice.work, now)
        replica.start(task, now)
        entry = self._index.sent(
            job.prefix, waiter.keys, replica.id, choice.match, choice.tokens, now, choice.path
        )
        entry.run.value.home_key = choice.home_key
        self._leases[lease] = _Held(replica, task, entry, choice.unseen)
        return lease

    def _retry_after(self, now: float) -> float:
        """About when the line will have moved: the time that its oldest job has waited."""
        oldest = self._line.oldest
        return max(1.0, now - oldest.arrival) if oldest else 1.0

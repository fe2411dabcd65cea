"""The scheduler of one model, which binds each job to an engine as late as it can.

`submit` asks the picker for the best engine, and the queue holds the job until that engine can take
it. The job then gets a lease, from `submit` or later from `due`. The caller reports `first_token`,
`progress` and `done`, from which the index and the speeds learn. Every call is told the time, so
the gateway and the simulator run the same code.
"""

from collections import Counter
from math import inf
from operator import attrgetter

from msgspec import Struct

from prefixgate.config.models import Targets
from prefixgate.config.routing import RoutingSettings
from prefixgate.routing import tuning
from prefixgate.routing.admission import Admission
from prefixgate.routing.background import BackgroundQueue
from prefixgate.routing.demand import (
    LoadMeter,
    Wanted,
    cache_values,
    engines_wanted,
    learned_profile,
)
from prefixgate.routing.disaggregation import Disaggregator
from prefixgate.routing.fair_queue import FairQueue, Share, Waiter
from prefixgate.routing.index import snapshot
from prefixgate.routing.index.prefix_index import PrefixIndex
from prefixgate.routing.index.tiers import IndexEntry
from prefixgate.routing.load import EngineState, ResidentAdapters, RunningJob, Slots
from prefixgate.routing.messages import (
    BatchMark,
    CacheEvent,
    EngineLoad,
    Expired,
    Job,
    Lease,
    Outcome,
    ReplicaInfo,
)
from prefixgate.routing.picker import Pick, Picker
from prefixgate.routing.queue import Queue
from prefixgate.routing.sessions import Session, SessionTracker
from prefixgate.routing.speed import Speed, prefill_work


class _OpenLease(Struct):
    """What an open lease holds of an engine, of the index and of its account's share."""

    engine: EngineState
    task: RunningJob
    entry: IndexEntry
    account: Share
    session: Session | None
    charged_s: float = 0


class Scheduler:
    def __init__(self, settings: RoutingSettings) -> None:
        self._settings = settings
        self._index = PrefixIndex(settings)
        self._picker = Picker(settings, self._index)
        self._engines: dict[str, EngineState] = {}
        self._leases: dict[Lease, _OpenLease] = {}
        self._fair_queue = FairQueue()
        self._meter = LoadMeter()
        self.sessions = SessionTracker(settings.session_quiet_s)
        self._queue = Queue(settings, self._picker, self._dispatch)
        self._admission = Admission(settings, self.sessions, self._picker, self._enqueue)
        self.background = BackgroundQueue(settings, self.sessions, self._picker, self._dispatch)
        self._rooms = self._queue, self._admission, self.background
        self._disaggregator: Disaggregator | None = None
        self._now = 0.0
        # This turns true once the engines' gauges have shown lasting load that we did not send.
        self.shares_replicas = False

    def configure(self, settings: RoutingSettings) -> None:
        """Apply settings. If the policy cannot load, raise SettingsError and change nothing."""
        self.take_settings(Scheduler(settings))

    def take_settings(self, fresh: "Scheduler") -> None:
        """Adopt the settings and the policy of an unused scheduler. This cannot fail."""
        self._picker.take_policy(fresh._picker)
        settings = self._settings = fresh._settings
        self._queue.settings = self._admission.settings = self.background.settings = settings
        self.sessions.quiet_s = settings.session_quiet_s
        self._index.resize(settings.max_index_blocks)
        self._queue.fleet_changed(self._now)

    def split_with(self, prefill: "Scheduler", *, always: bool) -> None:
        """Make each lease say whether an engine of `prefill` should compute its prompt first."""
        self._disaggregator = self._disaggregator or Disaggregator(prefill._picker, always=always)
        self._disaggregator.always, self._picker.weigh_split = always, self._disaggregator.weigh

    @property
    def waiting(self) -> int:
        """The online jobs that wait."""
        return len(self._queue.waiting) + len(self._admission.waiting)

    @property
    def waiting_for_place(self) -> int:
        """Those of them whose sessions have no place yet."""
        return len(self._admission.waiting)

    @property
    def next_due(self) -> float | None:
        """The time at which `due` must be called next, or None if no job waits."""
        earliest = None
        for room in self._rooms:
            if (due := room.next_due) is not None and (earliest is None or due < earliest):
                earliest = due
        return earliest

    def longest_wait_s(self, now: float) -> float:
        """Return how long the oldest online job has waited, or 0 if none waits."""
        oldest = filter(None, (self._queue.waiting.oldest, self._admission.waiting.oldest))
        return max((now - waiter.arrival for waiter in oldest), default=0)

    def in_flight(self, engine: str) -> int:
        load = self._engines.get(engine)
        return load.in_flight + len(load.background) if load else 0

    def speeds(self) -> dict[str, Speed]:
        return {name: engine.speed for name, engine in self._picker.ready.items()}

    def indexed_blocks(self) -> int:
        return self._index.blocks

    @property
    def has_unmeasured_load(self) -> bool:
        """Whether a request has arrived since the last call of `wanted`."""
        return self._meter.has_unread

    def wanted(self, targets: Targets, start_s: float, now: float) -> Wanted:
        """Sample the load, and return the engines that it needs. Call this every few seconds."""
        engines, ready = self._engines.values(), self._picker.ready.values()
        queued = self.waiting if ready else 0  # A wait for a start or a pause shows no overload.
        load = self._meter.read(queued, engines, self.sessions.active(now), start_s, now)
        profile = learned_profile(self._picker.fleet, ready or engines)
        return engines_wanted(load, profile, targets, len(ready))

    def cache_values(self, now: float) -> Counter[str]:
        """Return, for each engine, the prefill work that losing it would cause."""
        return cache_values(self._engines.values(), self.sessions.active(now), now)

    def submit(self, job: Job, now: float) -> Lease | None:
        """Return the job's lease, or None if it waits until `due` returns it. Raises QueueFull."""
        self._now = now
        if job.background:
            self.background.submit(job, now)
            self._check_stranded(job, now)
            return None
        self._meter.totals.arrived += 1
        waiter = self._waiter(job, now)
        if self.background.waiting:
            job.avoid |= self.background.engines_to_leave(job, now)
        return None if self._admission.holds(waiter, now) else self._enqueue(waiter, now)

    def adopt(self, job: Job, engine: str, now: float, label: str = "") -> Lease:
        """Return a lease for a job that is running already, and was sent with `label`."""
        load = self._engines.get(engine)
        choice = load and self._picker.choose(job, now, given=load)
        if not choice:
            return Lease(job=job, replica=engine, expected_cached_tokens=0, match=0.0, decision={})
        choice.work = 0  # Its prefill is most likely over.
        lease = self._dispatch(self._waiter(job, now), choice, now, label)
        held = self._leases[lease]
        if held.session:
            held.session.placed = True
        # We know neither when it began nor what was cached then, so its reply teaches nothing.
        held.task.timed = held.entry.sure = False
        return lease

    def hold(self, held: bool, now: float) -> None:
        """Stop or restart the clock that counts waiting jobs' time against their limit."""
        for room in self._rooms:
            room.hold(held, now)

    def withdraw(self, job: Job) -> None:
        for room in self._rooms:
            room.withdraw(job, self._now)

    def preview(self, job: Job, now: float) -> Lease | None:
        """Return the lease that the job would get now, without changing anything."""
        if job.session and (session := self.sessions.find(job.account, job.session)):
            job.last_engine = session.engine
        choice = self._picker.choose(job, now)
        return choice.lease(job) if choice else None

    def due(self, now: float) -> list[Lease | Expired]:
        """Return the waiting jobs that have got an engine, and those that have been given up."""
        self._now = now
        return self._admission.due(now) + self._queue.due(now) + self.background.due(now)

    def first_token(self, lease: Lease, now: float) -> None:
        held = self._leases.get(lease)
        if held is not None and held.task.first_token_at is None:
            held.engine.first_token(held.task, now)
            held.entry.prompt.prefilled = True
            self._recheck(held.engine, now)

    def progress(self, lease: Lease, output_tokens: int, now: float) -> None:
        if (held := self._leases.get(lease)) is not None:
            held.engine.grow(held.task, output_tokens, now)

    def done(self, lease: Lease, outcome: Outcome, now: float) -> None:
        """Release the lease, and learn from what its reply showed."""
        if (held := self._leases.pop(lease, None)) is not None:
            if lease.job.background:
                self.background.ended(held.task, held.engine, outcome, now)
            else:
                self._finalize(held, outcome)
                self._picker.learn(lease.job, outcome)
            if session := held.session:
                session.running -= 1
                if outcome.prompt_tokens:
                    session.tokens = outcome.prompt_tokens + (outcome.output_tokens or 0)
                self.sessions.touch(session, now)
            held.engine.finish(held.task, outcome, now)
            self._index.ended(held.entry, outcome, now > held.task.prefilled_by, now)
            if outcome.pull_s is not None and self._disaggregator:
                self._disaggregator.learn(held.task.pulled, outcome.pull_s, now)
            self._recheck(held.engine, now)

    def replica_changed(self, info: ReplicaInfo, now: float) -> None:
        """Add an engine, or take note of what has changed about it."""
        if info.id not in self._engines:
            self._engines[info.id] = EngineState(info, self._picker.fleet)
        load = self._engines[info.id]
        if (info.generation, info.slots) != (load.info.generation, load.info.slots):
            load.slots, load.adapters = Slots(info.slots), ResidentAdapters(info.adapter_slots)
        load.info = info
        self._index.set_engine(info)
        self._fleet_changed(now)

    def replica_removed(self, engine: str, now: float) -> None:
        if (gone := self._engines.pop(engine, None)) is not None:
            self.background.forget(gone)
            self._index.remove_engine(engine)
            self._fleet_changed(now)
            for job in self._queue.waiting.jobs() + self.background.waiting.jobs():
                self._check_stranded(job, now)

    def engine_load(self, engine: str, load: EngineLoad, now: float) -> None:
        if (known := self._engines.get(engine)) is not None:
            known.report(load, now)
            self.shares_replicas |= now - known.outside_since >= tuning.LASTING_S
            self._recheck(known, now)
            if known.in_flight:  # Online replies may have grown into the headroom.
                self.background.give_way(known, now)

    def cache_events(self, engine: str, events: list[CacheEvent], now: float) -> None:
        self._index.apply(engine, events, now)

    def export(self, now: float) -> bytes:
        """Return a snapshot of the index, which `restore` reads."""
        return snapshot.export(self._index, self.sessions, self._hashing, now)

    def restore(self, data: bytes, now: float) -> dict[str, BatchMark]:
        """Take over what a snapshot says about today's engines, unless it does not fit.

        The result has, for each engine, the batch after which its events must be replayed.
        """
        index = PrefixIndex(self._settings)
        for load in self._engines.values():
            index.set_engine(load.info)
        if not snapshot.restore(index, self.sessions, data, self._hashing, now):
            return {}
        self._index = self._picker.index = index
        for lease, held in self._leases.items():
            if self._engines.get(lease.replica) is held.engine:
                held.entry = index.carry_over(lease.job, held.entry, now)
        caches = index.registry.caches
        return {name: cache.mark for name, cache in caches.items() if cache.mark is not None}

    @property
    def _hashing(self) -> str:
        settings = self._settings
        return f"{settings.hashing} {settings.chunk_bytes} {settings.block_tokens}"

    def _waiter(self, job: Job, now: float) -> Waiter:
        if job.background:
            return self.background.waiter(job, now)
        if session := self.sessions.identify(job, now):
            job.last_engine = session.engine
        return Waiter(job, self._fair_queue.account(job), now, session)

    def _enqueue(self, waiter: Waiter, now: float) -> Lease | None:
        if waiter.account not in self._queue.waiting:
            self._fair_queue.wake(waiter.account)
        lease = self._queue.submit(waiter, now)
        if waiter.target is None:
            self._check_stranded(waiter.job, now)
        elif lease is None:
            self.background.give_way(waiter.target, now)
        return lease

    def _recheck(self, engine: EngineState, now: float) -> None:
        self._queue.recheck(engine, now)
        self.background.recheck(engine, now)

    def _fleet_changed(self, now: float) -> None:
        by_turn = sorted(self._engines.values(), key=attrgetter("last_sent"))
        self._picker.ready = {load.id: load for load in by_turn if load.info.ready}
        self._queue.fleet_changed(now)
        for engine in self._picker.ready.values() if self.background.waiting else ():
            self.background.recheck(engine, now)

    def _check_stranded(self, job: Job, now: float) -> None:
        """Give up on a job at once if every engine that could serve it is gone."""
        if job.only is not None and job.only.isdisjoint(self._engines):
            room = self.background if job.background else self._queue
            room.turn_away(Expired(job, stranded=True), now)

    def _dispatch(
        self, waiter: Waiter, choice: Pick, now: float, label: str | None = None
    ) -> Lease:
        """Enter the job in the index, in its engine's load and in its account's share."""
        job, engine, match = waiter.job, choice.engine, choice.match
        entry = self._index.sent(job, engine.id, match, choice.tokens, choice.path, now, label)
        lease = choice.lease(job, entry.label)
        if waiter.place_wait_s:
            lease.decision["place_wait_s"] = round(waiter.place_wait_s, 3)
        if not job.background:
            self._picker.commit(job, choice)
        tokens = choice.tokens + choice.other_tokens
        task = RunningJob(
            job=job,
            tokens=tokens,
            work=choice.work,
            sent_at=now,
            host=match.host,
            disk=match.disk,
            pulled=choice.pulled,
        )
        engine.start(task, tokens - match.gpu, now)
        if session := waiter.session:
            if session.engine is None:
                session.shared_tokens = match.tokens
            session.engine, session.tokens = engine.id, tokens
            session.running += 1
        held = self._leases[lease] = _OpenLease(
            engine=engine, task=task, entry=entry, account=waiter.account, session=session
        )
        if job.background:
            self.background.started(lease, task, choice)
            return lease
        self.background.online_sent(engine, task, session, tokens - match.gpu)
        held.charged_s = self._fleet_s(held, choice.work, waiter.account.output)
        self._fair_queue.serve(waiter.account, held.charged_s)
        return lease

    def _finalize(self, held: _OpenLease, outcome: Outcome) -> None:
        """Correct what the account was charged, now that the reply has shown what it took."""
        work, output = held.task.work, outcome.output_tokens or held.task.output
        if outcome.prompt_tokens and outcome.cached_tokens is not None:
            work = prefill_work(outcome.prompt_tokens, outcome.cached_tokens)
        self._meter.record(held.task, held.entry.match, held.session, work, output)
        self._fair_queue.finalize(
            held.account, self._fleet_s(held, work, output) - held.charged_s, output
        )

    def _fleet_s(self, held: _OpenLease, work: float, output: float) -> float:
        """Price a request's prefill and its part in the steps, in seconds of the whole fleet."""
        prefill_s, step_s, context_s, _, _ = self._picker.fleet.costs
        engine, context = held.engine, held.task.tokens / max(1, held.task.job.sequences)
        # A step's fixed time is shared out by whatever keeps its batch from growing.
        if engine.kv_tokens > tuning.ROOMY * (engine.info.cache_tokens or inf):
            per_token_s = (context_s + step_s / engine.kv_tokens) * context
        else:
            per_token_s = context_s * context + step_s / max(1, engine.running)
        return (work * prefill_s + output * per_token_s) / max(1, len(self._picker.ready))

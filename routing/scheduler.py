"""Binds each job to a replica, as late as it pays. One per model; no I/O and no clock."""

from dataclasses import dataclass
from math import inf
from operator import attrgetter

from prefixgate.config.routing import RoutingSettings
from prefixgate.routing import tuning
from prefixgate.routing.disaggregation import Disaggregator
from prefixgate.routing.fair_queue import FairQueue, Share, Waiter
from prefixgate.routing.index import snapshot
from prefixgate.routing.index.prefix_index import PrefixIndex
from prefixgate.routing.index.tiers import IndexEntry
from prefixgate.routing.load import ReplicaLoad, ResidentAdapters, RunningJob, Slots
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
from prefixgate.routing.speed import prefill_work


@dataclass(slots=True)
class _Held:
    replica: ReplicaLoad
    task: RunningJob
    entry: IndexEntry
    account: Share
    charged_s: float = 0


class Scheduler:
    def __init__(self, settings: RoutingSettings) -> None:
        self._settings = settings
        self._index = PrefixIndex(settings)
        self._picker = Picker(settings, self._index)
        self._replicas: dict[str, ReplicaLoad] = {}
        self._leases: dict[Lease, _Held] = {}
        self._fair_queue = FairQueue()
        self._queue = Queue(settings, self._picker, self._dispatch)
        self._splitter: Disaggregator | None = None
        self._now = 0.0
        self.shares_replicas = False  # Their gauges have shown lasting load that we did not send.

    def configure(self, settings: RoutingSettings) -> None:
        """Raises SettingsError, changing nothing, if the policy cannot be loaded."""
        self.take_settings(Scheduler(settings))

    def take_settings(self, fresh: "Scheduler") -> None:
        """Adopt the settings and the policy of an unused scheduler. This cannot fail."""
        self._picker.take_policy(fresh._picker)
        settings = self._settings = self._queue.settings = fresh._settings
        self._index.resize(settings.max_index_blocks)
        self._queue.fleet_changed(self._now)

    def split_with(self, prefill: "Scheduler", *, always: bool) -> None:
        """From now on a lease says whether one of that scheduler's replicas should go first."""
        self._splitter = self._splitter or Disaggregator(prefill._picker, always=always)
        self._splitter.always, self._picker.weigh_split = always, self._splitter.weigh

    @property
    def waiting(self) -> int:
        return len(self._queue.line)

    @property
    def next_due(self) -> float | None:
        return self._queue.next_due

    def in_flight(self, replica: str) -> int:
        load = self._replicas.get(replica)
        return load.in_flight if load else 0

    def indexed_blocks(self) -> int:
        return self._index.blocks

    def submit(self, job: Job, now: float) -> Lease | None:
        """None if the job waits: `due` will return it. Raises QueueFull."""
        self._now = now
        waiter = Waiter(job, self._fair_queue.account(job), now)
        if waiter.account not in self._queue.line:
            self._fair_queue.wake(waiter.account)
        lease = self._queue.submit(waiter, now)
        if waiter.target is None:
            self._check_stranded(job, now)
        return lease

    def adopt(self, job: Job, replica: str, now: float, label: str = "") -> Lease:
        """A lease for a job that is running already, with the label that it was sent with."""
        load = self._replicas.get(replica)
        choice = load and self._picker.choose(job, now, given=load)
        if not choice:
            return Lease(job, replica, 0, 0.0, {})
        choice.work = 0  # Its prefill is most likely over,
        lease = self._dispatch(Waiter(job, self._fair_queue.account(job), now), choice, now, label)
        held = self._leases[lease]
        held.task.timed = held.entry.sure = False  # and we know neither when it began nor on what.
        return lease

    def hold(self, held: bool, now: float) -> None:
        """While it is held, the time that jobs wait does not count against their limit."""
        self._queue.hold(held, now)

    def withdraw(self, job: Job) -> None:
        self._queue.withdraw(job, self._now)

    def preview(self, job: Job, now: float) -> Lease | None:
        choice = self._picker.choose(job, now)
        return choice.lease(job) if choice else None

    def due(self, now: float) -> list[Lease | Expired]:
        self._now = now
        return self._queue.due(now)

    def first_token(self, lease: Lease, now: float) -> None:
        held = self._leases.get(lease)
        if held is not None and held.task.first_token_at is None:
            held.replica.first_token(held.task, now)
            held.entry.cached_prompt.prefilled = True
            self._queue.recheck(held.replica, now)

    def progress(self, lease: Lease, output_tokens: int, now: float) -> None:
        if (held := self._leases.get(lease)) is not None:
            held.replica.grow(held.task, output_tokens, now)

    def done(self, lease: Lease, outcome: Outcome, now: float) -> None:
        if (held := self._leases.pop(lease, None)) is not None:
            self._finalize(held, outcome)
            held.replica.finish(held.task, outcome, now)
            self._index.ended(held.entry, outcome, now > held.task.prefilled_by, now)
            self._picker.learn(lease.job, outcome)
            if outcome.pull_s is not None and self._splitter:
                self._splitter.learn(held.task.pulled, outcome.pull_s, now)
            self._queue.recheck(held.replica, now)

    def replica_changed(self, info: ReplicaInfo, now: float) -> None:
        if info.id not in self._replicas:
            self._replicas[info.id] = ReplicaLoad(info, self._picker.fleet)
        load = self._replicas[info.id]
        if (info.generation, info.slots) != (load.info.generation, load.info.slots):
            load.slots, load.adapters = Slots(info.slots), ResidentAdapters(info.adapter_slots)
        load.info = info
        self._index.set_replica(info)
        self._fleet_changed(now)

    def replica_removed(self, replica: str, now: float) -> None:
        if self._replicas.pop(replica, None) is not None:
            self._index.remove_replica(replica)
            self._fleet_changed(now)
            for job in self._queue.line.jobs():
                self._check_stranded(job, now)

    def engine_load(self, replica: str, load: EngineLoad, now: float) -> None:
        if (known := self._replicas.get(replica)) is not None:
            known.report(load, now)
            self.shares_replicas |= now - known.outside_since >= tuning.LASTING_S
            self._queue.recheck(known, now)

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
        self._index = self._picker.index = index
        for lease, held in self._leases.items():
            if self._replicas.get(lease.replica) is held.replica:
                held.entry = index.carry_over(lease.job, held.entry, now)
        caches = index.registry.caches
        return {name: cache.mark for name, cache in caches.items() if cache.mark is not None}

    @property
    def _hashing(self) -> str:
        settings = self._settings
        return f"{settings.hashing} {settings.chunk_bytes} {settings.block_tokens}"

    def _fleet_changed(self, now: float) -> None:
        by_turn = sorted(self._replicas.values(), key=attrgetter("last_sent"))
        self._picker.ready = {load.id: load for load in by_turn if load.info.ready}
        self._queue.fleet_changed(now)

    def _check_stranded(self, job: Job, now: float) -> None:
        if job.only is not None and job.only.isdisjoint(self._replicas):
            self._queue.turn_away(Expired(job, stranded=True), now)

    def _dispatch(
        self, waiter: Waiter, choice: Pick, now: float, label: str | None = None
    ) -> Lease:
        job, replica, match = waiter.job, choice.replica, choice.match
        entry = self._index.sent(job, replica.id, match, choice.tokens, choice.path, now, label)
        lease = choice.lease(job, entry.label)
        self._picker.commit(job, choice)
        tokens = choice.tokens + choice.other_tokens
        task = RunningJob(job, tokens, choice.work, now, match.host, match.disk, choice.pulled)
        replica.start(task, tokens - match.gpu, now)
        held = self._leases[lease] = _Held(replica, task, entry, waiter.account)
        held.charged_s = self._fleet_s(held, choice.work, waiter.account.output)
        self._fair_queue.serve(waiter.account, held.charged_s)
        return lease

    def _finalize(self, held: _Held, outcome: Outcome) -> None:
        """Corrects what its account was charged, now that the reply has shown what it took."""
        work, output = held.task.work, outcome.output_tokens or held.task.output
        if outcome.prompt_tokens and outcome.cached_tokens is not None:
            work = prefill_work(outcome.prompt_tokens, outcome.cached_tokens)
        self._fair_queue.finalize(
            held.account, self._fleet_s(held, work, output) - held.charged_s, output
        )

    def _fleet_s(self, held: _Held, work: float, output: float) -> float:
        """A request's prefill and its part in the steps, as seconds of the whole fleet."""
        prefill_s, step_s, context_s, _, _ = self._picker.fleet.costs
        replica, context = held.replica, held.task.tokens / max(1, held.task.job.sequences)
        # A step's fixed time is shared out by whatever keeps its batch from growing.
        if replica.kv_tokens > tuning.ROOMY * (replica.info.cache_tokens or inf):
            per_token_s = (context_s + step_s / replica.kv_tokens) * context
        else:
            per_token_s = context_s * context + step_s / max(1, replica.running)
        return (work * prefill_s + output * per_token_s) / max(1, len(self._picker.ready))

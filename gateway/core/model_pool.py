"""One model's schedulers, and the tickets that wait for them or hold their leases."""

from collections import Counter, defaultdict
from collections.abc import Callable
from time import monotonic

from prefixgate.config.engine_args import flag_values
from prefixgate.config.models import ModelSettings
from prefixgate.config.routing import RoutingSettings
from prefixgate.gateway.core.failures import OutlierDetector
from prefixgate.gateway.core.peer import RelayPeer, Ticket
from prefixgate.gateway.core.sampled_turns import SampledTurns
from prefixgate.gateway.errors import ApiError, model_removed, stranded, waited_too_long
from prefixgate.gateway.link.messages import Grant, Hold, Preempt, Refusal, Refuse
from prefixgate.replicas.replica import Engine, Replica, State, engine_id
from prefixgate.routing.demand import NO_LOAD, NOT_MEASURED, Wanted
from prefixgate.routing.messages import Job, Lease, Outcome, QueueFull, ReplicaInfo
from prefixgate.routing.scheduler import Scheduler

_NOTHING = Outcome()


class Engines:
    """One model's engines. Schedulers know only engines, and everyone else knows only replicas."""

    def __init__(self) -> None:
        self.by_id: dict[str, Engine] = {}
        self.ranks: dict[str, list[str]] = {}  # The engines' ids, by each replica that has several.

    def update(self, replica: Replica, engines: tuple[Engine, ...]) -> list[str]:
        """Returns the ids of those that the replica no longer has."""
        now = {engine.id: engine for engine in engines}
        before = self.ranks.pop(replica.id, None) or self.by_id.keys() & {replica.id}
        gone = [name for name in before if name not in now]
        for name in gone:
            del self.by_id[name]
        self.by_id |= now
        if len(now) > 1:
            self.ranks[replica.id] = list(now)
        return gone

    def name_ranks(self, job: Job) -> None:
        """What the job says of a replica holds for each of its ranks."""
        job.avoid, job.prefillers = self._with_ranks(job.avoid), self._with_ranks(job.prefillers)
        if job.only and job.rank is not None:
            job.only |= {engine_id(name, job.rank) for name in job.only}
        elif job.only:
            job.only = self._with_ranks(job.only)

    def _with_ranks(self, replicas: frozenset[str]) -> frozenset[str]:
        return replicas.union(*(self.ranks.get(name, ()) for name in replicas))


def info_of(engine: Engine, args: tuple[str, ...]) -> ReplicaInfo:
    replica = engine.replica
    return ReplicaInfo(
        id=engine.id,
        ready=replica.routable,
        generation=replica.generation,
        block_size=replica.block_size,
        cache_tokens=replica.cache_tokens,
        events=engine.events,
        url=replica.url,
        host_tokens=replica.host_tokens,
        disk=replica.disk,
        disk_tokens=replica.disk_tokens,
        life=f"{replica.pid or ''}{engine.id.removeprefix(replica.id)}",
        slots=_stated(args, "--max-num-seqs"),
        adapter_slots=_stated(args, "--max-cpu-loras") or _stated(args, "--max-loras"),
    )


def _stated(args: tuple[str, ...], flag: str) -> int | None:
    given = (flag_values(args, flag) or [""])[0]
    return int(given) if given.isdecimal() and len(given) < 10 else None


class ModelPool:
    def __init__(
        self, model: ModelSettings, routing: RoutingSettings, wake_at: Callable[[float], None]
    ) -> None:
        """`wake_at` asks for a call of `start_due` at that time. Raises SettingsError."""
        self.name, self.model, self.routing = model.name, model, routing
        self.scheduler = Scheduler(routing)
        self.prefill: Scheduler | None = None  # It is set when the first prefill replica comes.
        self._unused_prefill = Scheduler(routing) if model.prefill else None
        self.schedulers = [self.scheduler]
        self.retired = False  # It has left the settings, and its replicas are draining.
        self.replicas: dict[str, Replica] = {}  # Decoders and prefill replicas alike.
        self.engines = Engines()
        self.waiting: dict[Job, Ticket] = {}
        self.granted = 0  # It counts the online tickets that have got a replica.
        self._background: dict[Lease, Ticket] = {}
        self.scheduler.background.targets = model.targets
        self.running: defaultdict[str, set[Ticket]] = defaultdict(set)  # By replica.
        self.outliers = OutlierDetector()
        self.sampled_turns = SampledTurns()
        self.hold = Hold(model.name)
        self.wanted = self.prefill_wanted = NO_LOAD  # These are in replicas.
        self._args = _engine_args(model)
        self._locked_out = False
        self._wake_at = wake_at

    @property
    def ready(self) -> bool:
        return self.hold.held or any(each.state is State.READY for each in self._decoders())

    @property
    def replicas_wanted(self) -> int:
        least = 1 if self.demand(monotonic()) or not self.model.idles else 0
        return max(self.wanted.replicas, least)

    @property
    def why_wanted(self) -> str:
        is_outdated = self.wanted == NO_LOAD and self.scheduler.has_unmeasured_load
        return NOT_MEASURED if is_outdated else self.wanted.why

    def demand(self, now: float) -> int:
        """Count the tickets that would wake it. Background work does so only near its deadline."""
        background = self.scheduler.background
        online = len(self.waiting) - len(background.waiting)
        return online or int(background.is_overdue(now))

    def measure(self, start_s: float, now: float) -> None:
        """Work out how many replicas its load wants. A start of one takes `start_s`."""
        self.wanted = self._measure(self.scheduler, start_s, now)
        if self.prefill:
            self.prefill_wanted = self._measure(self.prefill, start_s, now)

    def _measure(self, scheduler: Scheduler, start_s: float, now: float) -> Wanted:
        wanted, prefills = (
            scheduler.wanted(self.model.targets, start_s, now),
            scheduler is self.prefill,
        )
        ranks = (each.ranks for each in self.replicas.values() if each.prefills == prefills)
        return Wanted(wanted.need / max(ranks, default=1), wanted.why)

    def cache_values(self) -> Counter[str]:
        return self.scheduler.cache_values(monotonic())

    def set_hold(self, hold: Hold, now: float) -> None:
        self.hold = hold
        for scheduler in self.schedulers:
            scheduler.hold(hold.held, now)
        if hold.held and not (hold.orders.rest or hold.orders.update):  # It is giving up its GPUs.
            self.scheduler.background.stop_all()
        self.start_due(now)

    def scheduler_of(self, replica: Replica) -> Scheduler:
        if replica.prefills and self.prefill is None:
            self.prefill = self._unused_prefill or Scheduler(self.routing)
            self.schedulers.append(self.prefill)
            self._pair_up()
        return self._scheduler(replica.prefills)

    def take_settings(self, fresh: "ModelPool", now: float) -> None:
        """Adopt an unused pool's settings and policies. The index and every request stay."""
        self.model, self.routing, self.retired = fresh.model, fresh.routing, False
        self._args = fresh._args  # They apply to each replica when it next changes.
        self.scheduler.take_settings(fresh.scheduler)
        self.scheduler.background.targets = fresh.model.targets
        self._unused_prefill = fresh._unused_prefill or self._unused_prefill
        if self.prefill and fresh._unused_prefill:
            self.prefill.take_settings(fresh._unused_prefill)
        self._pair_up()
        self.start_due(now)

    def retire(self) -> None:
        self.retired = True
        self._refuse_waiting(model_removed(self.name))

    def submit(self, ticket: Ticket, now: float) -> None:
        """Raises ApiError."""
        if self.retired:
            raise model_removed(self.name)
        if self._locked_out:
            raise _key_refused(self.name)
        job = ticket.job
        if job.first_leg and (self.prefill is None or self.hold.held):  # It holds a decoder.
            raise stranded()
        if outliers := self.outliers.to_avoid(now):
            job.avoid |= outliers
        if self.engines.ranks:
            self.engines.name_ranks(job)
        try:
            lease = self._scheduler(job.first_leg).submit(job, now)
        except QueueFull as full:
            raise _queue_full(full.retry_after_s) from None
        if lease:
            self._grant(ticket, lease, now)
        else:
            self.waiting[job] = ticket
            self.start_due(now)

    def adopt(self, ticket: Ticket, now: float) -> None:
        """Takes on an attempt that is already running."""
        submit = ticket.submit
        for replica in self.replicas.values():
            if replica.url == submit.running_at:
                scheduler = self.scheduler_of(replica)
                # Placed without a core, it named no rank, and vLLM chose the least busy.
                ranks = [e for e in replica.engines if e.rank == submit.rank] or replica.engines
                engine = min((each.id for each in ranks), key=scheduler.in_flight)
                self._hold(ticket, scheduler.adopt(ticket.job, engine, now, submit.label))
                return

    def preview(self, job: Job, now: float) -> Grant | None:
        self.engines.name_ranks(job)
        lease = self.scheduler.preview(job, now)
        return self._grant_of(0, lease) if lease else None

    def finish(self, ticket: Ticket, outcome: Outcome | None, now: float) -> None:
        job = ticket.job
        if lease := ticket.lease:
            self.running[ticket.replica].discard(ticket)
            self._background.pop(lease, None)
            if outcome and (outcome.completed or (outcome.prefilled and job.resumed)):
                self.outliers.served(ticket.replica, ticket.submit.digest, now)
            self._scheduler(job.first_leg).done(lease, outcome or _NOTHING, now)
        elif self.waiting.pop(job, None):
            self._scheduler(job.first_leg).withdraw(job)
        self.start_due(now)

    def start_due(self, now: float) -> None:
        """Call after anything that may let a waiting job go."""
        if self.waiting:
            for scheduler in self.schedulers:
                self._start_due(scheduler, now)
        if self._background:
            self._preempt()

    def _preempt(self) -> None:
        by_peer = defaultdict[RelayPeer, list[int]](list)
        for lease in self.scheduler.background.take_preempted():
            if ticket := self._background.get(lease):
                by_peer[ticket.peer].append(ticket.submit.id)
        for peer, ids in by_peer.items():
            peer.link.send(Preempt(ids))

    def _start_due(self, scheduler: Scheduler, now: float) -> None:
        for result in scheduler.due(now):
            ticket = self.waiting.pop(result.job)
            if isinstance(result, Lease):
                self._grant(ticket, result, now)
            elif result.retry_after_s is not None:
                refuse(ticket, _queue_full(result.retry_after_s))
            elif result.without_place:
                refuse(ticket, _no_place())
            else:
                refuse(ticket, stranded() if result.stranded else waited_too_long())
        if (due := scheduler.next_due) is not None:
            self._wake_at(due)

    def replica_changed(self, replica: Replica, now: float) -> None:
        self.replicas[replica.id] = replica
        if replica.state is not State.READY:  # The fleet has seen to it.
            self.outliers.forget(replica.id)
        scheduler = self.scheduler_of(replica)
        for gone in self.engines.update(replica, replica.engines):
            scheduler.replica_removed(gone, now)
        for engine in replica.engines:
            scheduler.replica_changed(info_of(engine, self._args[replica.prefills]), now)
        self._locked_out = {each.key_refused for each in self._decoders()} == {True}
        if self._locked_out:
            self._refuse_waiting(_key_refused(self.name))
        self.start_due(now)

    def replica_removed(self, replica: Replica, now: float) -> None:
        if self.replicas.pop(replica.id, None):
            self.running.pop(replica.id, None)
            self.outliers.forget(replica.id)
            for gone in self.engines.update(replica, ()):
                self.scheduler_of(replica).replica_removed(gone, now)
            self.start_due(now)

    def _scheduler(self, prefills: bool) -> Scheduler:
        return self.prefill if prefills and self.prefill else self.scheduler

    def _pair_up(self) -> None:
        if self.prefill and self.model.prefill:
            self.scheduler.split_with(self.prefill, always=self.model.prefill.split == "always")

    def _decoders(self) -> list[Replica]:
        return [replica for replica in self.replicas.values() if not replica.prefills]

    def _hold(self, ticket: Ticket, lease: Lease) -> None:
        ticket.lease, ticket.replica = lease, self.engines.by_id[lease.replica].replica.id
        self.running[ticket.replica].add(ticket)
        if lease.job.background:
            self._background[lease] = ticket

    def _grant(self, ticket: Ticket, lease: Lease, now: float) -> None:
        self._hold(ticket, lease)
        self.outliers.granted(ticket.replica, now)
        if not lease.job.background:
            self.granted += 1
            if self._background:  # They go first, so that the engine finds their room free.
                self._preempt()
        ticket.peer.link.send(self._grant_of(ticket.submit.id, lease, ticket.submit.follows))

    def _grant_of(self, id_: int, lease: Lease, follows: int = 0) -> Grant:
        engine = self.engines.by_id[lease.replica]
        return Grant(
            id=id_,
            replica=engine.replica.id,
            expected_cached_tokens=lease.expected_cached_tokens,
            match=lease.match,
            decision=lease.decision,
            label=lease.label,
            expected_tiers=lease.expected_tiers,
            rank=engine.rank,
            split=lease.split,
            session=lease.job.session,
            earlier_turns=self.sampled_turns.before(follows) if follows else (),
            gpu_only=lease.job.gpu_only and bool(engine.replica.host_tokens or engine.replica.disk),
        )

    def _refuse_waiting(self, error: ApiError) -> None:
        waiting, self.waiting = self.waiting, {}
        for job, ticket in waiting.items():
            self._scheduler(job.first_leg).withdraw(job)
            refuse(ticket, error)


def refuse(ticket: Ticket, error: ApiError) -> None:
    ticket.peer.link.send(Refuse(ticket.submit.id, Refusal.of(error)))


def _no_place() -> ApiError:
    message = (
        "The model is serving as many sessions as it can, and no place came free within the "
        "queue's time limit. Send the request again, and the session keeps its turn."
    )
    return ApiError(503, message, retry_after_s=5, cause="queue_timeout")


def _queue_full(retry_after_s: float) -> ApiError:
    message = "The gateway's queue is full. Try again after the time in Retry-After."
    return ApiError(429, message, retry_after_s=retry_after_s, cause="queue_full")


def _engine_args(model: ModelSettings) -> list[tuple[str, ...]]:
    """The arguments of its decoders, and those of its prefill pool."""
    return [pool.engine_args if pool else () for pool in (model, model.prefill_pool)]


def _key_refused(model: str) -> ApiError:
    message = (
        f"The replicas of {model} refuse the gateway's authentication. The operator must correct "
        "the model's `api_key`."
    )
    return ApiError(502, message, cause="no_replica")

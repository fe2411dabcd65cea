"""One pool's replicas, and the steps that bring them in line with its plan."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, count
from time import time

import msgspec
from xxhash import xxh3_64_hexdigest

from prefixgate.replicas.control.desired import Rollback, launched_identity, store_fact
from prefixgate.replicas.discovery.sources import Sources
from prefixgate.replicas.launch.adoption import Survivor
from prefixgate.replicas.launch.command import Launch
from prefixgate.replicas.launch.gpus import Need
from prefixgate.replicas.launch.supervisor import LaunchedSupervisor
from prefixgate.replicas.lifecycle import FleetContext, ReplicaWriter
from prefixgate.replicas.plan import Plan
from prefixgate.replicas.replica import JUST_STARTING, Pool, Replica, State
from prefixgate.replicas.supervisor import Desired, ListedSupervisor, ReplicaSupervisor, Weights

_log = logging.getLogger(__name__)


class Rollout:
    def __init__(
        self,
        pool: Pool,
        context: FleetContext,
        fleet: dict[str, ReplicaSupervisor],
        rollback: Rollback | None,
    ) -> None:
        """`fleet` has the supervisors of all pools, by id. `rollback` is an earlier core's."""
        self.pool = pool
        self.supervisors: list[ReplicaSupervisor] = []
        self.sources = Sources(context, self._follow_sources)
        self._context, self._fleet = context, fleet
        self._desired = context.desired(pool.model)
        self._api_key: str | None = None  # For the replicas that someone else runs.
        self._target: Launch | None = None  # What the settings say to launch.
        self._rollback = rollback  # The target has failed to start, so it is rolled no further.
        self._ever_ready = False
        self._last_ready: ReplicaWriter | None = None
        self._served_names: dict[str, str | None] = {}  # What each replica calls the model.
        self._right_name = ""
        # Ids are used again, which bounds the metrics' labels. The generation tells holders apart.
        self._last_generation: dict[str, int] = {}

    # Which replicas there are.

    def adopt(self, survivor: Survivor) -> None:
        """Call before `follow`, which counts it in, and rolls it if its settings are old."""
        writer = self._new_writer(survivor.state.id, launched=True)
        supervisor = LaunchedSupervisor(writer, self._context, survivor.state.launch)
        supervisor.adopt(survivor)
        self._join(supervisor)

    def follow(self, plan: Plan | None) -> None:
        """Add replicas, and mark those that must go. With no plan, the whole pool goes."""
        self._target = plan.launch if plan else None
        if self._rollback and self._rollback.launch != _digest(self._target):
            self._set_rollback(None)
        # A pool that follows its load keeps the size that it has, as far as its range allows.
        wanted = max(plan.count, min(self.launched_count, plan.most)) if plan else 0
        self._scale(wanted, idles=bool(plan and plan.model.idles))
        self._api_key = plan.model.api_key if plan else None
        self.sources.follow(plan.model if plan else None)
        self._follow_sources()

    def _scale(self, wanted: int, *, idles: bool) -> None:
        """New replicas of a model that `idles` start only once they have been given GPUs."""
        launched = sorted(
            self._launched(),
            key=lambda each: (
                each.desired is Desired.STOP,
                self._will_roll(each),
                each.replica.state is not State.READY,
            ),
        )
        for supervisor in launched[wanted:]:
            supervisor.retire()
        # A drained replica has no process to adopt, and comes back under the id that it had.
        prefix = launched_identity(self.pool.model, "")
        drained = (each.removeprefix(prefix) for each in self._context.replica_orders.drained)
        ours = sorted(name for name in drained if name.rpartition("-")[0] == id_stem(*self.pool))
        free_ids = self._free_ids(ours)
        for _ in range(wanted - len(launched)):
            self._add(next(free_ids), stopped=idles or self._desired.orders.rest == "asleep")

    @property
    def need(self) -> Need:
        """The GPUs that a further replica would need."""
        return self._context.need_of(self._target) if self._target else Need()

    def add(self) -> ReplicaSupervisor:
        """Add a replica that stays stopped until it is woken."""
        return self._add(next(self._free_ids()), stopped=True)

    def _add(self, name: str, *, stopped: bool) -> ReplicaSupervisor:
        assert self._target is not None
        writer = self._new_writer(name, launched=True)
        supervisor = LaunchedSupervisor(writer, self._context, self._target)
        self._join(supervisor, scaled_to_zero=stopped)
        return supervisor

    def _follow_sources(self) -> None:
        """Follow the replicas that someone else runs, whichever source names them."""
        found, free_ids = self.sources.found, self._free_ids()
        listed = {
            (each.replica.url, each.pod): each
            for each in self._staying()
            if isinstance(each, ListedSupervisor)
        }
        for url, pod in found.items():
            if (url, pod) not in listed:
                writer = self._new_writer(next(free_ids), url=url)
                self._join(ListedSupervisor(writer, self._context, pod))
                if pod:
                    _log.info("Replica %s is the pod %s.", writer.replica.id, pod.name)
        for key, supervisor in listed.items():
            if key in found.items():
                supervisor.writer.update(api_key=self._api_key)
            else:
                supervisor.retire()
        self._exclude_other_models()
        self._context.changes.notify()

    def _free_ids(self, preferred: Iterable[str] = ()) -> Iterator[str]:
        numbered = (f"{id_stem(*self.pool)}-{number}" for number in count())
        return (name for name in chain(preferred, numbered) if name not in self._fleet)

    def _new_writer(self, name: str, *, url: str = "", launched: bool = False) -> ReplicaWriter:
        replica = Replica(
            id=name,
            model=self.pool.model,
            url=url,
            api_key=None if launched else self._api_key,
            launched=launched,
            openai=self._desired.model.engine == "openai",
            prefills=self.pool.prefills,
            problem=JUST_STARTING,
            generation=self._last_generation.pop(name, -1) + 1,
            emptied_at=time() if launched else None,
        )
        return ReplicaWriter(replica)

    def _join(self, supervisor: ReplicaSupervisor, *, scaled_to_zero: bool = False) -> None:
        supervisor.start(scaled_to_zero=scaled_to_zero)
        self.supervisors.append(supervisor)
        self._fleet[supervisor.replica.id] = supervisor
        supervisor.writer.publish_to(self._changed)

    def _staying(self) -> list[ReplicaSupervisor]:
        return [each for each in self.supervisors if not each.retiring]

    def _launched(self) -> list[LaunchedSupervisor]:
        return [each for each in self._staying() if isinstance(each, LaunchedSupervisor)]

    @property
    def launched_count(self) -> int:
        return len(self._launched())

    def ready(self) -> list[ReplicaSupervisor]:
        return [each for each in self.supervisors if each.replica.state is State.READY]

    # Which replicas may be sent requests.

    def _changed(self, writer: ReplicaWriter) -> None:
        """Decide who is routable before anyone hears of the change."""
        replica, before = writer.replica, self._last_ready
        self._ever_ready |= replica.state.up
        if self._served_names.get(replica.id) != (name := _served_name(replica)):
            self._served_names[replica.id] = name
            if writer.barred or name != self.pool.model or self._right_name != name:
                self._exclude_other_models()
        self._last_ready = self._find_last_ready(writer)
        if before and before is not writer and before.set_routable(before is self._last_ready):
            self._context.observer.replica_changed(before.replica)
        writer.set_routable(writer is self._last_ready)
        self._context.observer.replica_changed(replica)
        self._context.changes.notify()

    def _find_last_ready(self, changed: ReplicaWriter) -> ReplicaWriter | None:
        """The one that is still tried if it fails too, since a request may well succeed there."""
        # Decoders can serve without prefill replicas. And once a model has had orders, a replica
        # that has failed may be back with other weights.
        if self.pool.prefills or self._desired.orders.serial:
            return None
        last = self._last_ready
        if last is changed and changed.replica.state is not State.READY:
            return next((each.writer for each in self.ready()), last)
        if changed.replica.state is State.READY and not (
            last and last.replica.state is State.READY
        ):
            return changed
        return last

    def _exclude_other_models(self) -> None:
        """Keep out the listed replicas that serve another model than the rest.

        The model's own name is the right one. If no replica lists it, the name that most list is.
        """
        names = {each: self._served_names.get(each.replica.id) for each in self._staying()}
        counts = Counter(filter(None, names.values()))
        commonest = max(counts, key=counts.__getitem__, default="")
        right = self._right_name = self.pool.model if self.pool.model in counts else commonest
        for each, name in names.items():
            each.writer.barred = name not in (None, right) and not each.replica.launched
        for each, name in names.items():
            state = each.replica.state
            if each.writer.barred and (state.up or state is State.STARTING):
                each.writer.take_out(
                    f"It serves {name!r}, while the model's others serve {right!r}."
                )

    # Rolling changes.

    def restart(self, supervisor: ReplicaSupervisor) -> None:
        if isinstance(supervisor, LaunchedSupervisor) and self._target:
            supervisor.use(self._target)
        supervisor.restart()

    def step(self) -> None:
        """Take whichever steps are safe now. This is called after every change of a replica."""
        for supervisor in [each for each in self.supervisors if each.retiring]:
            self._retire(supervisor)
        if self._target:
            self._leave_stopped_nodes()
            self._fall_back(self._target)
            self._roll(self._target)

    def _leave_stopped_nodes(self) -> None:
        for supervisor in self._launched() if self._context.cluster else ():
            if supervisor.on_stopped_node and not supervisor.leaving:
                _log.info(
                    "Replica %s leaves its node, because that node is no longer in the Ray "
                    "cluster.",
                    supervisor.replica.id,
                )
                if supervisor.idle:
                    supervisor.scale_to_zero()
                else:
                    self.restart(supervisor)

    def _retire(self, supervisor: ReplicaSupervisor) -> None:
        replica = supervisor.replica
        if replica.state is State.STOPPED:
            self.supervisors.remove(supervisor)
            del self._fleet[replica.id]
            self._served_names.pop(replica.id, None)
            self._last_generation[replica.id] = replica.generation
            supervisor.leave()
            self._context.observer.replica_removed(replica)
            self._context.changes.notify()
        elif not (self._is_covering(supervisor) and self._expects_another()):
            supervisor.remove()

    def _is_covering(self, supervisor: ReplicaSupervisor) -> bool:
        """Whether it is the only ready replica that is not about to go down."""
        staying_up = [each for each in self.ready() if each.wanted and not self._will_roll(each)]
        return staying_up == [supervisor]

    def _expects_another(self) -> bool:
        return self.sources.pending or any(map(_will_serve, self._staying()))

    def _will_roll(self, supervisor: ReplicaSupervisor) -> bool:
        stale = isinstance(supervisor, LaunchedSupervisor) and supervisor.launch != self._target
        kept = supervisor.retiring or self._rollback or self._restart_would_lose_weights(supervisor)
        return stale and not kept

    def _restart_would_lose_weights(self, supervisor: ReplicaSupervisor) -> bool:
        """Whether a restart may lose weights that only a trainer could send again."""
        up = supervisor.replica.state.up or supervisor.replica.state is State.STARTING
        has_them = supervisor.weights is not Weights.BEHIND and supervisor.has_engine
        return up and has_them and not self._desired.restorable

    def _roll(self, target: Launch) -> None:
        """Restart one replica that has old settings, once those with the new ones have settled."""
        launched = [each for each in self._launched() if each.wanted]
        stale = [each for each in launched if self._will_roll(each)]
        if not stale or self._desired.orders.rest or self._desired.updating:
            return
        supervisor = min(stale, key=lambda each: each.replica.state is State.READY)
        fresh = [each for each in launched if each.launch == target]
        unsettled = any(_is_worth_waiting_for(each) or self._has_failed(each) for each in fresh)
        if unsettled and supervisor.proven:  # One that never served loses nothing by going now.
            return
        message = "Restarting replica %s with the new settings of %s."
        _log.info(message, supervisor.replica.id, self.pool.model)
        self.restart(supervisor)

    def _has_failed(self, supervisor: ReplicaSupervisor) -> bool:
        """If it cannot read the model's weights again, neither could the next one."""
        return supervisor.replica.state is State.FAILED or self.lacks_stored_weights(supervisor)

    def lacks_stored_weights(self, supervisor: ReplicaSupervisor) -> bool:
        """It lacks its model's weights, although it could get them without a trainer."""
        return supervisor.weights is Weights.BEHIND and self._desired.restorable

    def holders_of_sent_weights(self) -> set[ReplicaSupervisor]:
        """The launched replicas that have weights which only a trainer could send again."""
        return set(filter(self._restart_would_lose_weights, self.supervisors))

    def _fall_back(self, target: Launch) -> None:
        """Put a replica that cannot start with the new settings back on those that worked."""
        launched = self._launched()
        for supervisor in launched:
            if not (supervisor.wanted and supervisor.failed == supervisor.launch == target):
                continue
            proven = supervisor.proven or next((it.proven for it in launched if it.proven), None)
            if proven and proven != target:
                replica = supervisor.replica
                _log.warning(
                    "Replica %s did not start with the new settings of %s. It goes back to the "
                    "old ones, and no other replica is changed.",
                    replica.id,
                    self.pool.model,
                )
                self._set_rollback(Rollback(_digest(target), f"{replica.id}: {replica.problem}"))
                supervisor.use(proven)
                supervisor.restart()

    def _set_rollback(self, rollback: Rollback | None) -> None:
        store_fact(self._context.store, "rollback", str(self.pool), rollback)
        self._rollback = rollback

    # What the operator is told.

    @property
    def problem(self) -> str | None:
        """Why the replicas do not run as the settings say."""
        stale = [each for each in self._launched() if each.launch != self._target]
        if stale and self._rollback:
            return (
                f"{self.pool} did not start with its new settings, and runs with the old ones. "
                f"{self._rollback.reason}"
            )
        if any(map(self._restart_would_lose_weights, stale)):
            return (
                f"{self.pool} runs with its old settings, since a restart would lose the weights "
                "that a trainer sent. Run `prefixgate restart --force`, and then send them again."
            )
        return None

    def hopeless(self) -> str | None:
        """The explanation, if nothing has ever served and every launch has failed twice."""
        launched = [] if self.pool.prefills else self._launched()
        if self._ever_ready or not launched or any(each.failures < 2 for each in launched):
            return None
        return f"No replica of {self.pool.model} could start. {launched[0].explanation}"


def id_stem(model: str, prefills: bool = False) -> str:
    """What the ids of a pool's replicas start with."""
    short = model.rstrip("/").rpartition("/")[2].lower()
    stem = re.sub(r"[^a-z0-9._]+", "-", short).strip("-.")[:48] or "replica"
    return f"{stem}-prefill" if prefills else stem


def _digest(launch: Launch | None) -> str:
    return xxh3_64_hexdigest(msgspec.json.encode(launch, order="sorted"))


def _is_worth_waiting_for(supervisor: ReplicaSupervisor) -> bool:
    """Whether it is worth waiting for. A new replica without GPUs may be waiting for ours."""
    new = isinstance(supervisor, LaunchedSupervisor) and not supervisor.proven
    return supervisor.converging and (supervisor.has_gpus or not new)


def _will_serve(supervisor: ReplicaSupervisor) -> bool:
    """One that has served comes back, if need be with its old settings. One that has no GPUs may
    be waiting for those of the very replica that covers for it."""
    if not isinstance(supervisor, LaunchedSupervisor):
        return supervisor.starting
    comes_back = supervisor.wanted and supervisor.proven is not None
    return supervisor.has_gpus and (supervisor.starting or comes_back)


def _served_name(replica: Replica) -> str | None:
    """What the replica calls the model, or None if it has not said."""
    names = [str(entry["id"]) for entry in replica.served if not entry.get("parent")]
    return replica.model if replica.model in names else next(iter(names), None)

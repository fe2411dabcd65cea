"""One pool's replicas, and the steps that bring them in line with its plan."""

import logging
import re
from collections import Counter
from itertools import count
from time import time

from prefixgate.replicas.discovery.sources import Sources
from prefixgate.replicas.launch.adoption import Survivor
from prefixgate.replicas.launch.command import Launch
from prefixgate.replicas.launch.supervisor import LaunchedSupervisor
from prefixgate.replicas.lifecycle import FleetContext, ReplicaWriter
from prefixgate.replicas.plan import Plan
from prefixgate.replicas.replica import Pool, Replica, State
from prefixgate.replicas.supervisor import SCALED_TO_ZERO, ListedSupervisor, ReplicaSupervisor

_log = logging.getLogger(__name__)


class Rollout:
    def __init__(self, pool: Pool, context: FleetContext, replicas: dict[str, Replica]) -> None:
        self.pool, self.name = pool, pool.model
        self.supervisors: list[ReplicaSupervisor] = []
        self.ever_ready = False
        self.sources = Sources(context, self._list)
        self._context = context
        self._api_key: str | None = None  # Of the replicas that someone else runs.
        self._replicas = replicas  # The whole fleet's, by id.
        self._target: Launch | None = None
        self._rejected = ""  # Why the target failed to start, if so: it is not rolled any further.
        self._last_ready: Replica | None = None
        # Ids are used again, which bounds the metrics' labels; the generation tells holders apart.
        self._last_generation: dict[str, int] = {}

    def adopt(self, survivor: Survivor) -> None:
        """Call before `follow`, which counts it in, and rolls it if its settings are old."""
        replica = Replica(survivor.state.id, self.name, "", None, True, problem="It is starting.")
        replica.prefills = self.pool.prefills
        self._join(
            LaunchedSupervisor(ReplicaWriter(replica, self._changed), self._context, survivor)
        )

    def follow(self, plan: Plan | None) -> None:
        """Add replicas and mark those that must go. `step` does the rest. None: the model goes."""
        target = plan.launch if plan else None
        if target != self._target:
            self._target, self._rejected = target, ""
        self._scale(plan.count if plan else 0, scaled_to_zero=bool(plan and plan.model.idles))
        self._api_key = plan.model.api_key if plan else None
        self.sources.follow(plan.model if plan else None)
        self._list()

    def _scale(self, wanted: int, *, scaled_to_zero: bool) -> None:
        """`scaled_to_zero`: new ones start only once they have been given GPUs."""
        launched = sorted(
            self.launched(), key=lambda o: (self._will_roll(o), o.replica.state is not State.READY)
        )
        for supervisor in launched[wanted:]:
            supervisor.retiring = True
        for _ in range(wanted - len(launched)):
            assert self._target is not None
            writer = self._new_writer(url="", launched=True)
            if scaled_to_zero or self._context.desired(self.name).orders.rest == "asleep":
                writer.replica.state, writer.replica.problem = State.STOPPED, SCALED_TO_ZERO
            self._join(LaunchedSupervisor(writer, self._context, self._target))

    def _list(self) -> None:
        """Follow the replicas that someone else runs, whichever source names them."""
        found = self.sources.found
        listed = {
            (o.replica.url, o.pod): o for o in self._staying() if isinstance(o, ListedSupervisor)
        }
        for url, pod in found.items():
            if (url, pod) not in listed:
                writer = self._new_writer(url, api_key=self._api_key)
                self._join(ListedSupervisor(writer, self._context, pod))
                if pod:
                    _log.info("Replica %s is the pod %s.", writer.replica.id, pod.name)
        for key, supervisor in listed.items():
            if key in found.items():
                supervisor.writer.update(api_key=self._api_key)
            else:
                supervisor.retiring = True
        self._context.changes.notify()

    def _new_writer(
        self, url: str, *, launched: bool = False, api_key: str | None = None
    ) -> ReplicaWriter:
        stem = id_stem(*self.pool)
        name = next(name for n in count() if (name := f"{stem}-{n}") not in self._replicas)
        replica = Replica(name, self.name, url, api_key, launched, problem="It is starting.")
        replica.prefills = self.pool.prefills
        replica.generation = self._last_generation.pop(name, -1) + 1
        replica.emptied_at = time() if launched else None
        return ReplicaWriter(replica, self._changed)

    def _join(self, supervisor: ReplicaSupervisor) -> None:
        self.supervisors.append(supervisor)
        self._replicas[supervisor.replica.id] = supervisor.replica
        self._changed(supervisor.replica)

    def _changed(self, replica: Replica) -> None:
        """Settle who is routable before anyone hears of the change."""
        self._bar_strangers()
        self.ever_ready |= replica.state.up
        if ready := self.ready():
            # Without prefill replicas the decoders serve alone, so none is tried as the last.
            self._last_ready = None if self.pool.prefills else ready[0].replica
        # It may be back with other weights.
        if self._context.desired(self.name).orders.serial:
            self._last_ready = None
        changed = [replica]
        for each, barred in (
            (supervisor.replica, supervisor.writer.barred) for supervisor in self.supervisors
        ):
            last = each is self._last_ready and not each.launched and each.state is State.FAILED
            routable = each.state is State.READY or (last and not barred)
            if each.routable != routable and each is not replica:
                changed.append(each)
            each.routable = routable
        for each in changed:
            self._context.observer.replica_changed(each)
        self._context.changes.notify()

    def _bar_strangers(self) -> None:
        """The model's own name decides. If no replica lists it, the name that most list does."""
        names = {supervisor: _name_at(supervisor.replica) for supervisor in self._staying()}
        counts = Counter(filter(None, names.values()))
        right = (
            self.name if self.name in counts else max(counts, key=counts.__getitem__, default="")
        )
        for supervisor, name in names.items():
            supervisor.writer.barred = name not in (None, right) and not supervisor.replica.launched
        for supervisor, name in names.items():
            if supervisor.writer.barred and (
                supervisor.replica.state.up or supervisor.replica.state is State.STARTING
            ):
                supervisor.writer.take_out(
                    f"serves {name!r}, while the model's others serve {right!r}"
                )

    def _staying(self) -> list[ReplicaSupervisor]:
        return [supervisor for supervisor in self.supervisors if not supervisor.retiring]

    def launched(self) -> list[LaunchedSupervisor]:
        return [
            supervisor
            for supervisor in self._staying()
            if isinstance(supervisor, LaunchedSupervisor)
        ]

    def ready(self) -> list[ReplicaSupervisor]:
        return [
            supervisor for supervisor in self.supervisors if supervisor.replica.state is State.READY
        ]

    def restart(self, supervisor: ReplicaSupervisor) -> None:
        if isinstance(supervisor, LaunchedSupervisor) and self._target:
            supervisor.launch = self._target
        supervisor.restart()

    def hopeless(self) -> str | None:
        """The explanation, if nothing has ever served and every launch has failed twice."""
        launched = [] if self.pool.prefills else self.launched()
        if (
            self.ever_ready
            or not launched
            or any(supervisor.failures < 2 for supervisor in launched)
        ):
            return None
        return f"No replica of {self.name} could start. {launched[0].explanation}"

    def step(self) -> None:
        """Take whichever steps are safe now. Called after every change, so none has to wait."""
        for supervisor in [supervisor for supervisor in self.supervisors if supervisor.retiring]:
            self._retire(supervisor)
        if self._target:
            self._fall_back(self._target)
            self._roll(self._target)

    def _retire(self, supervisor: ReplicaSupervisor) -> None:
        if supervisor.replica.state is State.STOPPED:
            self.supervisors.remove(supervisor)
            del self._replicas[supervisor.replica.id]
            self._last_generation[supervisor.replica.id] = supervisor.replica.generation
            supervisor.leave()
            self._context.observer.replica_removed(supervisor.replica)
            self._context.changes.notify()
        elif not self._is_covering(supervisor) or not self._expects_another():
            supervisor.drain()

    def _will_roll(self, supervisor: ReplicaSupervisor) -> bool:
        stale = isinstance(supervisor, LaunchedSupervisor) and supervisor.launch != self._target
        return stale and not (supervisor.retiring or self._rejected)

    def _is_covering(self, supervisor: ReplicaSupervisor) -> bool:
        """It is the only ready replica that is not about to go down."""
        return [o for o in self.ready() if o.wanted and not self._will_roll(o)] == [supervisor]

    def _expects_another(self) -> bool:
        return self.sources.pending or any(map(_will_serve, self._staying()))

    @property
    def problem(self) -> str | None:
        """Why the replicas do not run as the settings say."""
        if self._rejected and any(
            supervisor.launch != self._target for supervisor in self.launched()
        ):
            return (
                f"{self.pool} did not start with its new settings, and runs with the old ones. "
                f"{self._rejected}"
            )
        return None

    def _fall_back(self, target: Launch) -> None:
        """Put a replica that cannot start with new settings back on those that worked."""
        launched = self.launched()
        for supervisor in launched:
            proven = supervisor.proven or next((o.proven for o in launched if o.proven), None)
            if (
                supervisor.wanted
                and supervisor.failed == supervisor.launch == target
                and proven not in (None, target)
            ):
                _log.warning(
                    "Replica %s did not start with the new settings of %s. It goes back to the "
                    "old ones, and no other replica is changed.",
                    supervisor.replica.id,
                    self.name,
                )
                assert proven is not None
                self._rejected, supervisor.launch = (
                    f"{supervisor.replica.id}: {supervisor.replica.problem}",
                    proven,
                )
                supervisor.restart()

    def _roll(self, target: Launch) -> None:
        launched = [supervisor for supervisor in self.launched() if supervisor.wanted]
        stale = [supervisor for supervisor in launched if supervisor.launch != target]
        if self._rejected or not stale or self._context.desired(self.name).orders.rest:
            return
        supervisor = min(stale, key=lambda supervisor: supervisor.replica.state is State.READY)
        fresh = [supervisor for supervisor in launched if supervisor.launch == target]
        unsettled = any(_is_coming(each) or each.replica.state is State.FAILED for each in fresh)
        # One that never served has nothing to lose by going now.
        if unsettled and supervisor.proven:
            return
        _log.info(
            "Restarting replica %s with the new settings of %s.", supervisor.replica.id, self.name
        )
        self.restart(supervisor)


def id_stem(model: str, prefills: bool = False) -> str:
    short = model.rstrip("/").rpartition("/")[2].lower()
    stem = re.sub(r"[^a-z0-9._]+", "-", short).strip("-.")[:48] or "replica"
    return f"{stem}-prefill" if prefills else stem


def _is_coming(supervisor: ReplicaSupervisor) -> bool:
    """Worth waiting for. A new replica without GPUs is not: it may be waiting for ours."""
    blocked = (
        isinstance(supervisor, LaunchedSupervisor)
        and not supervisor.has_gpus
        and not supervisor.proven
    )
    return supervisor.coming and not blocked


def _will_serve(supervisor: ReplicaSupervisor) -> bool:
    """One that has served comes back, if need be with its old settings. One that has no GPUs may
    be waiting for those of the very replica that covers for it."""
    if not isinstance(supervisor, LaunchedSupervisor):
        return supervisor.on_its_way
    return supervisor.has_gpus and (
        supervisor.on_its_way or (supervisor.wanted and supervisor.proven is not None)
    )


def _name_at(replica: Replica) -> str | None:
    """What it calls the model. None if it has not said."""
    names = [str(entry["id"]) for entry in replica.served if not entry.get("parent")]
    return replica.model if replica.model in names else next(iter(names), None)

"""All replicas of all models: the one object that the gateway talks to."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

from prefixgate.config.errors import SettingsError
from prefixgate.config.settings import Settings
from prefixgate.replicas.control.controller import ModelController
from prefixgate.replicas.control.desired import (
    DesiredState,
    NoRequests,
    Orders,
    ReplicaOrders,
    RequestSource,
    Rollback,
)
from prefixgate.replicas.control.loop import ControlLoop
from prefixgate.replicas.control.scaling import Demand, start_s_of
from prefixgate.replicas.control.weights import WeightUpdater
from prefixgate.replicas.health.probe import ProbeClient
from prefixgate.replicas.launch.adoption import dismiss, find_survivors
from prefixgate.replicas.launch.gpus import Need, host_of
from prefixgate.replicas.launch.launcher import LocalLauncher
from prefixgate.replicas.launch.machine import Machine
from prefixgate.replicas.lifecycle import FleetContext
from prefixgate.replicas.plan import (
    Plan,
    Planner,
    disk_caps,
    memory_demand,
    share_gpus,
    unused_settings,
    why_not_writable,
)
from prefixgate.replicas.ray.cluster import RayCluster
from prefixgate.replicas.ray.orders import NodeView
from prefixgate.replicas.replica import (
    FleetError,
    LastReplica,
    Observer,
    Pool,
    Replica,
    RestartFailed,
    State,
    UnknownReplica,
)
from prefixgate.replicas.rollout import Rollout
from prefixgate.replicas.state_store import StateError, StateStore
from prefixgate.replicas.supervisor import Desired, ReplicaSupervisor
from prefixgate.replicas.tasks import Changes, Tasks, in_thread, spawn, until_tick
from prefixgate.replicas.tiers.disks import Disks

_log = logging.getLogger(__name__)
_ADOPTION_S = 2
_STORE_CHECK_S = 2
_FORCE_ADVICE = "To do it anyway, add --force, or ?force=true on the admin port."
_TAKEN_OVER = (
    "Another gateway has taken over. Send the call again, and the new gateway will answer it."
)


@dataclass(slots=True, frozen=True)
class Prepared:
    """Settings that have been checked against this machine."""

    settings: Settings
    plans: dict[Pool, Plan]


class _Replicas(Mapping[str, Replica]):
    """A view of the supervisors' replicas, by id."""

    def __init__(self, supervisors: Mapping[str, ReplicaSupervisor]) -> None:
        self._supervisors = supervisors

    def __getitem__(self, name: str) -> Replica:
        return self._supervisors[name].replica

    def __iter__(self) -> Iterator[str]:
        return iter(self._supervisors)

    def __len__(self) -> int:
        return len(self._supervisors)


class Fleet:
    def __init__(
        self,
        settings: Settings,
        observer: Observer,
        runtime_dir: Path | None = None,
        requests: RequestSource | None = None,
        store: StateStore | None = None,
    ) -> None:
        """A later fleet with the same `runtime_dir` and `store` carries on from this one."""
        self._supervisors: dict[str, ReplicaSupervisor] = {}  # By the id of each one's replica.
        self.replicas: Mapping[str, Replica] = _Replicas(self._supervisors)
        self._changes, self._store = Changes(), store or StateStore()
        machine, cluster = Machine(runtime_dir), None
        if settings.ray:
            cluster = RayCluster(settings.ray, machine.name, machine.gpus, self._ray_log)
        launcher = LocalLauncher(machine)
        self._context = FleetContext(
            settings=settings,
            observer=observer,
            requests=requests or NoRequests(),
            client=ProbeClient(),
            machine=machine,
            launcher=launcher,
            cluster=cluster,
            disks=Disks(observer, launcher),
            changes=self._changes,
            store=self._store,
            replica_orders=ReplicaOrders(self._store),
        )
        self._control_loop = ControlLoop(self._context, self._members, self)
        self._stored_orders: dict[str, Orders] = {}  # By model, until that model is served.
        self._stored_rollbacks: dict[str, Rollback] = {}  # By pool, likewise.
        self._planner = Planner()
        self._plans: dict[Pool, Plan] = {}
        self._rollouts: dict[Pool, Rollout] = {}
        self._first_rollouts: list[Rollout] = []
        self._restarting = asyncio.Lock()
        self._stepper, self._dismissals = Tasks(), Tasks()
        self._ending = asyncio.Event()
        self._stopping: asyncio.Task[None] | None = None
        self._detached = False

    async def start(self, prepared: Prepared | None = None, *, successor: bool = False) -> None:
        """Adopt the engines that are running in the runtime folder, and launch the rest.

        It waits only for adopted replicas, and only for a moment. A `successor` follows another
        core. If it raises SettingsError, nothing has been started.
        """
        prepared = prepared or await self.prepare(self._context.settings)
        if self._stopping:
            return
        try:
            survivors, strays = find_survivors(self._context, prepared.plans)
        except OSError as error:
            raise SettingsError(f"The replicas' folder cannot be used: {error}.") from None
        inherited = successor or bool(survivors)
        self._read_orders(prepared.settings, inherited=inherited)
        for process in strays:
            self._dismissals.start(dismiss(process, self._context, self._ending))
        for survivor in survivors:
            self._rollout(survivor.state.launch.pool).adopt(survivor)
        adopted = [self.replicas[each.state.id] for each in survivors if each.state.ready]
        with suppress(TimeoutError):  # Which are ready decides which may be rolled.
            async with asyncio.timeout(_ADOPTION_S):
                await self._changes.until(
                    lambda: all(each.state is not State.STARTING for each in adopted)
                )
        self.commit(prepared, inherited=inherited)
        self._first_rollouts = [
            rollout
            for rollout in self._rollouts.values()
            if any(each.wanted for each in rollout.supervisors)
        ]

    def _read_orders(self, settings: Settings, *, inherited: bool) -> None:
        """Orders for launched replicas end with them, so a model launched afresh has none."""
        store, living = self._store, {model.name for model in settings.models if inherited}
        orders, rollbacks = store.read("orders", Orders), store.read("rollback", Rollback)
        ended = [name for name, each in orders.items() if each.launched and name not in living]
        store.write("orders", dict.fromkeys(ended))
        store.write("rollback", {} if inherited else dict.fromkeys(rollbacks))
        self._stored_orders = store.read("orders", Orders)
        self._stored_rollbacks = rollbacks if inherited else {}
        self._context.replica_orders.read()
        self._context.replica_orders.forget_launched(except_of=living)
        self._configure_models(settings)

    def reload_orders(self) -> None:
        """Follow the state store, to which another gateway has added. Raises StateError."""
        self._stored_orders = self._store.read("orders", Orders)
        self._context.replica_orders.read()
        self._configure_models(self._context.settings)
        for supervisor in list(self._supervisors.values()):
            supervisor.follow_stored_drain()
        for updater in self._control_loop.updaters.values():
            updater.recover()
        self._changes.notify()

    def _configure_models(self, settings: Settings) -> None:
        states = self._context.desired_states
        for model in settings.models:
            if model.name not in states:
                states[model.name] = DesiredState(model, self._store, self._changes)
            states[model.name].model = model
            states[model.name].recall(self._stored_orders.pop(model.name, Orders()))

    async def prepare(self, settings: Settings) -> Prepared:
        """All that can fail, with a SettingsError. It changes nothing."""
        plans = {plan.pool: plan for plan in await self._planner.plan(settings)}
        for note in filter(None, map(unused_settings, settings.models)):
            _log.warning("%s", note)
        if cluster := self._context.cluster:
            # Engines that are running must be adopted even while the head is down.
            await cluster.look(must_answer=not self._context.machine.earlier_runs())
        log_dir = settings.health.log_dir
        if reason := await in_thread(why_not_writable, Path(log_dir)):
            problem = f"health.log_dir: {log_dir} cannot be written ({reason})."
            if log_dir != self._context.settings.health.log_dir:
                raise SettingsError(problem)
            if any(plan.count for plan in plans.values()):
                _log.warning("%s The output of replicas is being lost.", problem)
        return Prepared(settings, plans)

    def commit(self, prepared: Prepared, *, inherited: bool = False) -> None:
        """Cannot fail. The replicas follow in the background."""
        if self._stopping:
            return
        self._context.settings = prepared.settings
        self._configure_models(prepared.settings)
        self._plans, cluster = prepared.plans, self._context.cluster
        if cluster:
            self._share_cluster(cluster)
        self._context.machine.memory.demand = memory_demand(prepared.plans.values())
        self._context.disks.follow(disk_caps(prepared.plans.values()), here=not cluster)
        for pool, rollout in self._rollouts.items():
            if pool not in prepared.plans:
                rollout.follow(None)
        for pool, plan in prepared.plans.items():
            self._rollout(pool).follow(plan)
        for supervisor in self._supervisors.values():
            supervisor.settings_changed()
        self._control_loop.follow(prepared.settings, inherited=inherited)
        if not self._stepper:
            self._stepper.keep_running(lambda: self._changes.until(self._step))
            self._stepper.keep_running(self._keep_store)
            if cluster:
                cluster.start()
                self._stepper.keep_running(lambda: self._follow_cluster(cluster))
        self._changes.notify()

    def _ray_log(self) -> Path:
        return Path(self._context.settings.health.log_dir, "ray.log")

    def _share_cluster(self, cluster: RayCluster) -> None:
        plans = list(self._plans.values())
        for plan in plans:
            plan.among = cluster.gpus
        share_gpus(plans)
        for plan in plans:
            if plan.model.replicas is None and not cluster.settled and plan.pool in self._rollouts:
                plan.count = max(plan.count, self._rollouts[plan.pool].launched_count)
        cluster.spread = all(plan.need.amount <= 1 for plan in plans)

    async def _follow_cluster(self, cluster: RayCluster) -> None:
        """The models that take all the GPUs there are grow and shrink as nodes come and go."""
        shared = None
        while True:
            if shared != (shared := (cluster.settled, Counter(map(host_of, cluster.gpus)))):
                self._share_cluster(cluster)
                for pool, plan in self._plans.items():
                    if plan.launch and plan.model.replicas is None and not self._ending.is_set():
                        self._rollout(pool).follow(plan)
            self._changes.notify()
            await cluster.changes.next()

    async def _keep_store(self) -> None:
        """The orders must be on disk when the core is lost, even if their folder was deleted."""
        while True:
            await asyncio.sleep(until_tick(_STORE_CHECK_S))
            with suppress(StateError):  # The next order is then refused, with the reason.
                self._store.restore_file()

    def _rollout(self, pool: Pool) -> Rollout:
        if pool not in self._rollouts:
            rollback = self._stored_rollbacks.pop(str(pool), None)
            self._rollouts[pool] = Rollout(pool, self._context, self._supervisors, rollback)
        return self._rollouts[pool]

    def _step(self) -> None:
        for rollout in list(self._rollouts.values()):
            rollout.step()
            if not (rollout.supervisors or rollout.sources.running):
                del self._rollouts[rollout.pool]
        self._control_loop.step()

    async def stop(self, *, now: bool = False) -> None:
        """End every process, without waiting for requests. `now` also hurries an earlier call."""
        self._control_loop.stop()
        if not self._detached:
            self._ending.set()
            for supervisor in self._supervisors.values():
                supervisor.shut_down(now=now)
        await self._close_once()
        await self._context.disks.finished()
        if self._context.cluster:
            await self._context.cluster.close(release=not self._detached)
        self._context.machine.close()

    async def detach(self) -> None:
        """Stop supervising, and leave the engines to a successor. They are kept alive for it until
        `stop`, which now ends none of them, or until this process ends."""
        self._detached = self._detached or not self._stopping
        self._control_loop.stop()
        await self._close_once()

    async def _close_once(self) -> None:
        for rollout in self._rollouts.values():
            rollout.sources.follow(None)
        self._stopping = self._stopping or spawn(self._close(), "stop of the fleet")
        await asyncio.shield(self._stopping)

    async def _close(self) -> None:
        await self._control_loop.finished()
        await self._stepper.close()
        if self._detached:
            if self._context.cluster:  # From now on, only the successor may give GPUs back.
                await self._context.cluster.close(release=False)
            await asyncio.gather(
                self._dismissals.close(), *(o.detach() for o in self._supervisors.values())
            )
            self._changes.notify()
        for rollout in self._rollouts.values():
            await rollout.sources.finished()
        for supervisor in list(self._supervisors.values()):
            await supervisor.finished()
        await asyncio.gather(*self._dismissals, return_exceptions=True)
        self._context.disks.close()
        await self._context.client.aclose()

    async def failure(self) -> str:
        """Completes if a model given at the start cannot be served. Later ones never count."""

        def explanation() -> str:
            return "\n".join(filter(None, (rollout.hopeless() for rollout in self._first_rollouts)))

        await self._changes.until(explanation)
        return explanation()

    @property
    def problem(self) -> str | None:
        """Why the replicas do not run as the settings say."""
        return " ".join(filter(None, (each.problem for each in self._rollouts.values()))) or None

    @property
    def cluster_problems(self) -> list[str] | None:
        """What the operator should know of the Ray cluster, or None if there is none."""
        return self._context.cluster.problems if self._context.cluster else None

    @property
    def cluster_nodes(self) -> list[NodeView] | None:
        return self._context.cluster.nodes if self._context.cluster else None

    def model_problem(self, model: str) -> str | None:
        """Why a model cannot serve until the operator steps in."""
        controller = self._control_loop.controllers.get(model)
        return controller.problem if controller else None

    def refused(self, replica: Replica) -> None:
        """A request could not connect: the replica is out until it passes a check."""
        if supervisor := self._supervisors.get(replica.id):
            supervisor.refused()

    def suspect(self, replica: Replica) -> None:
        """A request broke or got a 5xx: check now. Only the check decides."""
        if supervisor := self._supervisors.get(replica.id):
            supervisor.suspect()

    async def drain(self, id: str, *, force: bool = False) -> None:  # noqa: A002
        """Take a replica out of service until `restart`. Its errors come before any await."""
        supervisor = self._find(id)
        self._spare_sent_weights([supervisor], force=force)
        self._spare_the_last(supervisor, force=force)
        supervisor.drain()
        await self._until(lambda: supervisor.wanted or supervisor.replica.state is State.STOPPED)

    async def restart(
        self, ids: Iterable[str] | None = None, *, model: str | None = None, force: bool = False
    ) -> None:
        """Restart these replicas in turn, or else the launched or drained ones of `model` or all.

        UnknownReplica comes before any await, and so does LastReplica if it can be foreseen.
        """
        if ids is None:
            among = self._supervisors.values() if model is None else self._members(model)
            supervisors = [each for each in among if each.replica.launched or not each.wanted]
        else:
            supervisors = [self._find(name) for name in dict.fromkeys(ids)]
        self._spare_sent_weights(supervisors, force=force)
        # Those that are down go first: once back, they cover for the others.
        supervisors.sort(key=lambda supervisor: supervisor.replica.state is State.READY)
        for supervisor in supervisors:
            if sum(other.replica.pool == supervisor.replica.pool for other in supervisors) == 1:
                self._spare_the_last(supervisor, force=force)
        restarts = [supervisor.replica.restarts for supervisor in supervisors]
        async with self._restarting:
            for supervisor, before in zip(supervisors, restarts, strict=True):
                # One that has restarted since it was asked to, whatever the reason, is done.
                if (
                    supervisor.replica.restarts == before
                    or supervisor.replica.state is not State.READY
                ):
                    await self._restart(supervisor, force=force)

    async def _restart(self, supervisor: ReplicaSupervisor, *, force: bool) -> None:
        if self._stopping:
            raise RestartFailed("The gateway is stopping.")
        if supervisor.retiring:
            return
        self._spare_the_last(supervisor, force=force)
        failures, rollout = supervisor.failures, self._rollouts[supervisor.replica.pool]
        rollout.restart(supervisor)
        await self._until(
            lambda: (
                (supervisor.replica.state.up and not supervisor.converging)
                or supervisor.failures > failures
                or not supervisor.wanted
            )
        )
        if supervisor.failures > failures:
            raise RestartFailed(f"The restart went no further. {supervisor.explanation}")
        replica, is_awake = supervisor.replica, supervisor.desired in (Desired.RUN, Desired.PAUSE)
        if replica.launched and is_awake and rollout.lacks_stored_weights(supervisor):
            raise RestartFailed(
                f"The restart went no further, since {replica.id} could not read its model's "
                f"weights again. {replica.problem}"
            )

    def restart_now(self, supervisor: ReplicaSupervisor) -> None:
        self._rollouts[supervisor.replica.pool].restart(supervisor)

    def need_of(self, model: str) -> Need:
        return self._rollouts[Pool(model)].need

    def add_replica(self, model: str) -> ReplicaSupervisor:
        return self._rollouts[Pool(model)].add()

    def start_s(self, model: str) -> float:
        """How long a start of one of the model's replicas takes."""
        return start_s_of(self._members(model))

    def follow_demand(self, demands: Mapping[str, Demand]) -> None:
        """Have the models with a range of replicas follow their loads."""
        scaling = self._control_loop.scaling
        if scaling.has_work():
            scaling.observe(demands, monotonic())
            self._control_loop.step()

    def scaling_limit(self, model: str) -> str | None:
        """What keeps a model with a range from the replicas that its load wants."""
        return self._control_loop.scaling.limit_of(model)

    def controller(self, model: str) -> ModelController:
        """Takes the orders to pause, sleep and resume a model. Raises FleetError."""
        self._check_attached()
        return self._control_loop.controllers[model]

    def updater(self, model: str) -> WeightUpdater:
        """Takes the orders that give a model new weights. Raises FleetError."""
        self._check_attached()
        return self._control_loop.updaters[model]

    def _check_attached(self) -> None:
        if self._detached:
            raise FleetError(_TAKEN_OVER)

    async def _until(self, condition: Callable[[], bool]) -> None:
        await self._changes.until(lambda: condition() or self._detached)
        if not condition():
            raise FleetError(_TAKEN_OVER)

    def _members(self, model: str) -> list[ReplicaSupervisor]:
        pools = (self._rollouts.get(Pool(model, prefills)) for prefills in (False, True))
        return [supervisor for pool in pools if pool for supervisor in pool.supervisors]

    def _find(self, name: str) -> ReplicaSupervisor:
        self._check_attached()
        if name not in self._supervisors:
            raise UnknownReplica(f"There is no replica {name!r}, only {', '.join(self.replicas)}.")
        return self._supervisors[name]

    def _spare_sent_weights(self, going: list[ReplicaSupervisor], *, force: bool) -> None:
        for pool in {each.replica.pool for each in going}:
            holders = self._rollouts[pool].holders_of_sent_weights()
            if holders and holders.issubset(going) and not (force or pool.prefills):
                raise LastReplica(
                    f"That would leave no replica of {pool.model} with the weights that a trainer "
                    f"sent, so the trainer would have to send them again. {_FORCE_ADVICE}"
                )

    def _spare_the_last(self, supervisor: ReplicaSupervisor, *, force: bool) -> None:
        replica = supervisor.replica
        if not (force or replica.prefills) and self._rollouts[replica.pool].ready() == [supervisor]:
            raise LastReplica(
                f"{replica.id} is the last ready replica of {replica.model}, so requests would "
                f"wait until another is ready. {_FORCE_ADVICE}"
            )

"""All replicas of all models: the one object that the gateway talks to."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from prefixgate.config.errors import SettingsError
from prefixgate.config.settings import Settings
from prefixgate.replicas.control.controller import ModelController
from prefixgate.replicas.control.desired import NoRequests, Orders, RequestSource
from prefixgate.replicas.control.loop import ControlLoop
from prefixgate.replicas.health.probe import ProbeClient
from prefixgate.replicas.launch.adoption import dismiss, find_survivors
from prefixgate.replicas.launch.machine import Machine
from prefixgate.replicas.lifecycle import FleetContext
from prefixgate.replicas.plan import Plan, Planner, disk_caps, memory_demand, why_not_writable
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
from prefixgate.replicas.state_store import StateStore
from prefixgate.replicas.supervisor import ReplicaSupervisor
from prefixgate.replicas.tasks import Changes, cancel, in_thread, spawn
from prefixgate.replicas.tiers.disks import Disks

_log = logging.getLogger(__name__)
_ADOPTION_S = 2
_TAKEN_OVER = "Another gateway has taken over. Ask that one."


@dataclass(slots=True, frozen=True)
class Prepared:
    """Settings that have been checked against this machine."""

    settings: Settings
    plans: dict[Pool, Plan]


class Fleet:
    def __init__(
        self,
        settings: Settings,
        observer: Observer,
        runtime_dir: Path | None = None,
        requests: RequestSource | None = None,
        store: StateStore | None = None,
    ) -> None:
        """A later fleet with the same `runtime_dir` finds this one's replicas. By default, none
        does."""
        self._replicas: dict[str, Replica] = {}
        self.replicas: Mapping[str, Replica] = self._replicas
        self._changes = Changes()
        machine, disks = Machine(runtime_dir), Disks(observer)
        self._context = FleetContext(
            settings, observer, ProbeClient(), machine, disks, self._changes, store or StateStore()
        )
        self.control_loop = ControlLoop(
            self._context, requests or NoRequests(), self._supervisors, self._restart_now
        )
        self._planner = Planner()
        self._rollouts: dict[Pool, Rollout] = {}
        self._first_rollouts: list[Rollout] = []
        self._applying = asyncio.Lock()
        self._restarting = asyncio.Lock()
        self._stepper: asyncio.Task[None] | None = None
        self._dismissals: list[asyncio.Task[None]] = []
        self._ending = asyncio.Event()
        self._stopping: asyncio.Task[None] | None = None
        self._detached = False

    async def start(self, prepared: Prepared | None = None, *, successor: bool = False) -> None:
        """Adopt what runs in the runtime folder, and launch the rest. On a SettingsError, nothing
        has started. Of all the replicas, it waits only for adopted ones, and only a moment."""
        async with self._applying:
            prepared = prepared or await self.prepare(self._context.settings)
            if self._stopping:
                return
            adopted = self._adopt(prepared)
            with suppress(TimeoutError):  # Which are ready decides which may be rolled.
                async with asyncio.timeout(_ADOPTION_S):
                    await self._changes.until(
                        lambda: all(each.state is not State.STARTING for each in adopted)
                    )
            self.commit(prepared, inherited=successor or bool(adopted))
            if successor or prepared.settings.cluster:
                self.reload_orders()
            self._first_rollouts = [
                each for each in self._rollouts.values() if any(o.wanted for o in each.supervisors)
            ]

    def reload_orders(self) -> None:
        """Follow the orders in the state store, which another gateway has changed."""
        for model, orders in self._context.store.read("orders", Orders).items():
            self.control_loop.recall(model, orders)

    def _adopt(self, prepared: Prepared) -> list[Replica]:
        """Returns those that were ready."""
        for model in prepared.settings.models:  # So that none is let in before it has been asked.
            self._context.desired(model.name).controlled = model.controlled
        try:
            survivors, strays = find_survivors(self._context, prepared.plans)
        except OSError as error:
            raise SettingsError(f"The replicas' folder cannot be used: {error}.") from None
        for process in strays:
            work = dismiss(process, self._context, self._ending)
            self._dismissals.append(spawn(work, "stop of a stray engine"))
        for survivor in survivors:
            self._rollout(survivor.state.launch.pool).adopt(survivor)
        return [self._replicas[each.state.id] for each in survivors if each.state.ready]

    async def prepare(self, settings: Settings) -> Prepared:
        """All that can fail, with a SettingsError. It changes nothing."""
        plans = {plan.pool: plan for plan in await self._planner.plan(settings)}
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
        self._context.machine.memory.demand = memory_demand(prepared.plans.values())
        self._context.disks.follow(disk_caps(prepared.plans.values()))
        for pool, rollout in self._rollouts.items():
            if pool not in prepared.plans:
                rollout.follow(None)
        for pool, plan in prepared.plans.items():
            self._rollout(pool).follow(plan)
        for supervisor in self._supervisors():
            supervisor.settings_changed()
        self.control_loop.follow(prepared.settings, inherited=inherited)
        self._stepper = self._stepper or spawn(self._changes.until(self._step), "fleet")
        self._changes.notify()

    def _rollout(self, pool: Pool) -> Rollout:
        if pool not in self._rollouts:
            self._rollouts[pool] = Rollout(pool, self._context, self._replicas)
        return self._rollouts[pool]

    def _step(self) -> None:
        for rollout in list(self._rollouts.values()):
            rollout.step()
            if not (rollout.supervisors or rollout.sources.running):
                del self._rollouts[rollout.pool]
        self.control_loop.step()

    async def stop(self, *, now: bool = False) -> None:
        """End every process, without waiting for requests. `now` also hurries an earlier call."""
        self.control_loop.close()
        if not self._detached:
            self._ending.set()
            for supervisor in self._supervisors():
                supervisor.shut_down(now=now)
        await self._close_once()
        await self._context.disks.finished()
        self._context.machine.close()

    async def detach(self) -> None:
        """Stop supervising, and leave the engines to a successor. They are kept alive for it until
        `stop`, which now ends none of them, or until this process ends."""
        self._detached = self._detached or not self._stopping
        self.control_loop.close()
        await self._close_once()

    async def _close_once(self) -> None:
        for rollout in self._rollouts.values():
            rollout.sources.follow(None)
        self._stopping = self._stopping or spawn(self._close(), "stop of the fleet")
        await asyncio.shield(self._stopping)

    async def _close(self) -> None:
        await self.control_loop.finished()
        if self._stepper:
            await cancel(self._stepper)
        if self._detached:
            await asyncio.gather(
                cancel(*self._dismissals), *(o.detach() for o in self._supervisors())
            )
            self._changes.notify()
        for rollout in self._rollouts.values():
            await rollout.sources.finished()
        for supervisor in self._supervisors():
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
        """Why settings that were accepted are not what is running."""
        return (
            " ".join(filter(None, (rollout.problem for rollout in self._rollouts.values()))) or None
        )

    def refused(self, replica: Replica) -> None:
        """A request could not connect: the replica is out until it passes a check."""
        for supervisor in self._supervisors():
            if supervisor.replica is replica:
                supervisor.refused()

    def suspect(self, replica: Replica) -> None:
        """A request broke or got a 5xx: check now. Only the check decides."""
        for supervisor in self._supervisors():
            if supervisor.replica is replica:
                supervisor.suspect()

    async def drain(self, id: str, *, force: bool = False) -> None:  # noqa: A002
        """Take a replica out of service until `restart`. Its errors come before any await."""
        supervisor = self._find(id)
        self._spare_the_last(supervisor, force=force)
        supervisor.drain()
        await self._until(lambda: supervisor.wanted or supervisor.replica.state is State.STOPPED)

    async def restart(self, ids: Iterable[str] | None = None, *, force: bool = False) -> None:
        """Restart these replicas, or all launched or drained ones, one at a time.

        UnknownReplica comes before any await, and so does LastReplica if it can be foreseen.
        """
        if ids is None:
            supervisors = [o for o in self._supervisors() if o.replica.launched or not o.wanted]
        else:
            supervisors = [self._find(name) for name in dict.fromkeys(ids)]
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
        failures = supervisor.failures
        self._restart_now(supervisor)
        await self._until(
            lambda: (
                (supervisor.replica.state.up and not supervisor.restoring)
                or supervisor.failures > failures
                or not supervisor.wanted
            )
        )
        if supervisor.failures > failures:
            raise RestartFailed(f"The restart went no further. {supervisor.explanation}")

    def _restart_now(self, supervisor: ReplicaSupervisor) -> None:
        self._rollouts[supervisor.replica.pool].restart(supervisor)

    def controller(self, model: str) -> ModelController:
        """For the operations in `control`. Raises FleetError."""
        if self._detached:
            raise FleetError(_TAKEN_OVER)
        return self.control_loop.controllers[model]

    async def _until(self, condition: Callable[[], bool]) -> None:
        await self._changes.until(lambda: condition() or self._detached)
        if not condition():
            raise FleetError(_TAKEN_OVER)

    def _supervisors(self) -> list[ReplicaSupervisor]:
        return [
            supervisor for rollout in self._rollouts.values() for supervisor in rollout.supervisors
        ]

    def _find(self, name: str) -> ReplicaSupervisor:
        if self._detached:
            raise FleetError(_TAKEN_OVER)
        for supervisor in self._supervisors():
            if supervisor.replica.id == name:
                return supervisor
        raise UnknownReplica(f"There is no replica {name!r}, only {', '.join(self._replicas)}.")

    def _spare_the_last(self, supervisor: ReplicaSupervisor, *, force: bool) -> None:
        replica = supervisor.replica
        if not (force or replica.prefills) and self._rollouts[replica.pool].ready() == [supervisor]:
            raise LastReplica(
                f"{replica.id} is the last ready replica of {replica.model}. "
                "Use force to take it anyway: requests will wait until one is ready."
            )

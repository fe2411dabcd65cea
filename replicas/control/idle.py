"""Models that give up their GPUs while unused, and take turns at them.

Whichever has waited longest claims first. The least recently used model in its way yields: at once
if it is out of use, and otherwise when it has had a turn that was worth the cost of waking it.
"""

import logging
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass
from math import inf
from operator import attrgetter
from typing import Any

from prefixgate.replicas.control.controller import ModelController
from prefixgate.replicas.control.engine import EngineControl
from prefixgate.replicas.launch.gpus import GpuLedger, Need
from prefixgate.replicas.replica import State
from prefixgate.replicas.supervisor import ReplicaSupervisor

_log = logging.getLogger(__name__)

_TURN = 4  # Times what waking took, so that taking turns costs about a fifth of the time.
_LEAST_WAKE_S = 0.25
_FIRST_TO_WAKE = attrgetter("replica.prefills", "scaled_to_zero")

Start = Callable[[Coroutine[Any, Any, None]], None]


@dataclass(slots=True, eq=False)
class _IdleModel:
    controller: ModelController
    used_at: float
    progress: int = 0
    busy: bool = False
    wanted_at: float = inf  # Since when it has waited for GPUs.
    waking_since: float = 0
    awake_at: float = 0  # inf while it is waking.
    wake_s: float = _LEAST_WAKE_S
    new: bool = True  # It starts awake if it fits.

    @property
    def pinned(self) -> bool:
        """An operation is using it, or a stop would lose weights that only a trainer has."""
        controller, desired = self.controller, self.controller.desired
        precious = controller.model.idle.action == "stop" and not desired.restorable
        in_use = (
            desired.orders.rest or desired.steps or desired.turn.locked() or controller.wake_holds
        )
        return bool(in_use or precious)

    def may_yield(self, now: float) -> bool:
        unused = not self.busy and now - self.used_at >= self.wake_s
        return self.awake_at <= now and (unused or now - self.awake_at >= _TURN * self.wake_s)


class IdleScheduler:
    def __init__(
        self, ledger: GpuLedger, start: Start, restart: Callable[[ReplicaSupervisor], None]
    ) -> None:
        self._ledger, self._start, self._restart = ledger, start, restart
        self._idle_models: dict[ModelController, _IdleModel] = {}
        self._moving: set[ReplicaSupervisor] = set()  # On their way down, or out of a sleep.

    def step(
        self, controllers: Iterable[ModelController], now: float, *, inherited: bool = False
    ) -> None:
        """`inherited`: another core ran these models, so one that it stopped stays stopped."""
        controllers = list(controllers)
        idle_models = self._idle_models = {
            controller: self._idle_models.get(controller)
            or _IdleModel(
                controller, now, new=not (inherited and controller.model.idle.action == "stop")
            )
            for controller in controllers
            if controller.model.idles
        }
        for idle_model in idle_models.values():
            self._observe(idle_model, now)
        claimed: set[str] = set()
        for controller in controllers:
            for supervisor in controller.supervisors:
                if (
                    supervisor.wanted
                    and not supervisor.has_gpus
                    and not supervisor.engine_control.idle
                ):
                    self._make_room(supervisor, supervisor.need, claimed, now)
                elif (
                    controller not in idle_models
                    and supervisor.engine_control.idle
                    and not controller.desired.orders.rest
                ):
                    self._claim(supervisor, claimed, now)
        waiting = [idle_model for idle_model in idle_models.values() if idle_model.wanted_at <= now]
        for idle_model in sorted(waiting, key=lambda idle_model: idle_model.wanted_at):
            first = min(self._idle(idle_model), key=_FIRST_TO_WAKE, default=None)
            if first and self._claim(first, claimed, now):
                idle_model.wanted_at, idle_model.waking_since, idle_model.awake_at = inf, now, inf
                idle_model.controller.waking = True
        for idle_model in idle_models.values():
            self._fill(idle_model, claimed, now)

    def _observe(self, idle_model: _IdleModel, now: float) -> None:
        controller, observer = idle_model.controller, idle_model.controller.context.observer
        supervisors = controller.supervisors
        asked = controller.wake_holds > 0 or (
            not controller.desired.orders.rest
            and controller.requests.waiting(controller.model.name) > 0
        )
        progress = sum(observer.progress(supervisor.replica) for supervisor in supervisors)
        idle_model.busy = asked or any(
            observer.in_flight(supervisor.replica) for supervisor in supervisors
        )
        if (
            idle_model.busy
            or progress != idle_model.progress
            or idle_model.awake_at > now
            or idle_model.pinned
        ):
            idle_model.used_at, idle_model.progress = now, progress
        if idle_model.awake_at > now and not any(map(self._is_coming, supervisors)):
            # No guide to a wake.
            first_start = idle_model.new and controller.model.idle.action == "sleep"
            idle_model.wake_s = max(
                0 if first_start else now - idle_model.waking_since, _LEAST_WAKE_S
            )
            idle_model.awake_at, idle_model.new, controller.waking = now, False, False
        for supervisor in supervisors:
            found_asleep = (
                supervisor.engine_control.asleep
                and supervisor.wanted
                and not supervisor.engine_control.idle
            )
            if found_asleep and not idle_model.pinned:
                self._go_idle(idle_model, supervisor)
        idle_model.wanted_at = (
            min(idle_model.wanted_at, now) if asked and controller.all_idle else inf
        )
        if now - idle_model.used_at >= (controller.model.idle.after_s or inf):
            for supervisor in self._awake(idle_model):
                if supervisor.replica.state is not State.STARTING:
                    self._go_idle(idle_model, supervisor)

    def _is_coming(self, supervisor: ReplicaSupervisor) -> bool:
        return supervisor in self._moving or supervisor.coming

    def _awake(self, idle_model: _IdleModel) -> list[ReplicaSupervisor]:
        return [
            supervisor
            for supervisor in idle_model.controller.supervisors
            if supervisor.wanted and not supervisor.engine_control.idle
        ]

    def _idle(self, idle_model: _IdleModel) -> list[ReplicaSupervisor]:
        return [
            supervisor
            for supervisor in idle_model.controller.supervisors
            if supervisor.engine_control.idle and not supervisor.retiring
        ]

    def _fill(self, idle_model: _IdleModel, claimed: set[str], now: float) -> None:
        """A model that is in use gets its other replicas wherever GPUs are free."""
        first = idle_model.new and idle_model.awake_at == 0 and not self._awake(idle_model)
        in_use = self._awake(idle_model) and (idle_model.busy or idle_model.awake_at > now)
        if (first or in_use) and idle_model.controller.desired.orders.rest != "asleep":
            for supervisor in self._idle(idle_model):
                if (
                    (supervisor.scaled_to_zero or not first)
                    and self._begin_waking(supervisor, claimed)
                    and first
                ):
                    idle_model.waking_since, idle_model.awake_at = now, inf
        idle_model.awake_at = idle_model.awake_at or now

    def _claim(self, supervisor: ReplicaSupervisor, claimed: set[str], now: float) -> bool:
        """True once it is waking."""
        if self._begin_waking(supervisor, claimed):
            return True
        if supervisor in self._moving or supervisor.leaving:
            return False
        hopeless = not self._make_room(supervisor, _need_of(supervisor), claimed, now)
        if hopeless and not supervisor.scaled_to_zero and self._taken_for_good(supervisor):
            supervisor.scale_to_zero()  # Stopped, it can start on other GPUs.
        return False

    def _taken_for_good(self, supervisor: ReplicaSupervisor) -> bool:
        idle = [each for controller in self._idle_models for each in controller.supervisors]
        return self._ledger.fit(_need_of(supervisor), without=idle) is None

    def _make_room(
        self, supervisor: ReplicaSupervisor, need: Need, claimed: set[str], now: float
    ) -> bool:
        """Later claims must leave the GPUs that this one waits for. False if none can come."""
        need = need.besides(claimed)
        rivals = sorted(
            (
                (idle_model, each)
                for idle_model in self._idle_models.values()
                for each in idle_model.controller.supervisors
                if self._ledger.held(each)
                and each.replica.model != supervisor.replica.model
                and (each.engine_control.idle or not idle_model.pinned)
            ),
            key=lambda it: (not it[1].engine_control.idle, not it[0].may_yield(now), it[0].used_at),
        )
        for count in range(len(rivals) + 1):
            gpus = self._ledger.fit(need, without=[each for _, each in rivals[:count]])
            if gpus is not None:
                claimed.update(gpus)
                for idle_model, each in rivals[:count]:
                    if idle_model.may_yield(now) and not set(gpus).isdisjoint(
                        self._ledger.held(each)
                    ):
                        self._go_idle(idle_model, each)
                return True
        return False

    def _begin_waking(self, supervisor: ReplicaSupervisor, claimed: set[str]) -> bool:
        if supervisor in self._moving or supervisor.leaving:
            return False
        if self._ledger.take(supervisor, _need_of(supervisor).besides(claimed)) is None:
            return False
        _log.info("Waking replica %s.", supervisor.replica.id)
        if supervisor.scaled_to_zero:
            supervisor.engine_control.idle = False
            self._restart(supervisor)
        else:
            self._move(supervisor, self._wake(supervisor))
        return True

    async def _wake(self, supervisor: ReplicaSupervisor) -> None:
        async with supervisor.engine_control.desired.turn:
            supervisor.engine_control.idle = False
            fault = await supervisor.engine_control.attempt(_run_unless_held)
        if fault and supervisor.wanted:
            self._restart(supervisor)

    def _go_idle(self, idle_model: _IdleModel, supervisor: ReplicaSupervisor) -> None:
        if (
            supervisor.wanted
            and not supervisor.engine_control.idle
            and supervisor not in self._moving
        ):
            _log.info("Replica %s is idle, and gives up its GPUs.", supervisor.replica.id)
            supervisor.engine_control.idle = True
            idle_model.controller.announce()
            supervisor.engine_control.refresh_state()
            self._move(supervisor, self._go_down(idle_model.controller, supervisor))

    async def _go_down(self, controller: ModelController, supervisor: ReplicaSupervisor) -> None:
        engine_control, replica = supervisor.engine_control, supervisor.replica
        await controller.until(
            lambda: engine_control.asleep or not controller.context.observer.in_flight(replica)
        )
        if controller.model.idle.action == "sleep" and replica.state.up:
            async with controller.desired.turn:
                await engine_control.attempt(lambda each: each.sleep(1, "keep"))
            if engine_control.asleep:
                self._ledger.release(supervisor)
                return
        if replica.launched and supervisor.wanted:
            supervisor.scale_to_zero()

    def _move(self, supervisor: ReplicaSupervisor, work: Coroutine[Any, Any, None]) -> None:
        async def moving() -> None:
            try:
                await work
            finally:
                self._moving.discard(supervisor)

        self._moving.add(supervisor)
        self._start(moving())


async def _run_unless_held(engine_control: EngineControl) -> None:
    await engine_control.run()
    if engine_control.desired.orders.rest:
        await engine_control.pause("keep")


def _need_of(supervisor: ReplicaSupervisor) -> Need:
    """A sleeping engine can wake only on the GPUs that it started on."""
    return (
        supervisor.need
        if supervisor.scaled_to_zero
        else Need(supervisor.need.amount, supervisor.replica.gpus)
    )

"""Operations on all replicas of one model: pause, sleep, resume and the emptying of caches."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Literal

from prefixgate.config.models import ModelSettings
from prefixgate.replicas.control.desired import Orders, RequestSource
from prefixgate.replicas.control.engine import EngineControl
from prefixgate.replicas.lifecycle import FleetContext
from prefixgate.replicas.replica import AbandonCause, Conflict, State
from prefixgate.replicas.supervisor import ReplicaSupervisor

_POLL_S = 0.02

Faults = dict[str, str]  # By replica. Each completes "It ...".

Mode = Literal["keep", "wait", "abort"]


class ModelController:
    """All replicas of one model, prefill ones included, and how an operation reaches each."""

    def __init__(
        self,
        model: ModelSettings,
        context: FleetContext,
        requests: RequestSource,
        everyone: Callable[[], list[ReplicaSupervisor]],
    ) -> None:
        self.model, self.context, self.requests = model, context, requests
        self.desired = context.desired(model.name)
        self.wake_holds = 0  # Operations that want it awake, as a request would.
        self.waking = False  # It was idle, and its first replica is on its way.
        self._everyone = everyone
        self._announced = False, Orders()

    def configure(self, model: ModelSettings) -> None:
        self.model, self.desired.controlled = model, model.controlled
        self.waking &= model.idles

    @property
    def supervisors(self) -> list[ReplicaSupervisor]:
        return [
            supervisor
            for supervisor in self._everyone()
            if supervisor.replica.model == self.model.name
        ]

    @property
    def reachable(self) -> list[ReplicaSupervisor]:
        """Those with an engine that has started, unless it has made way for another model's."""
        return [
            supervisor
            for supervisor in self.supervisors
            if supervisor.replica.state not in (State.STOPPED, State.STARTING)
            and not (
                supervisor.engine_control.idle
                and (supervisor.engine_control.asleep or supervisor.scaled_to_zero)
            )
        ]

    @property
    def all_idle(self) -> bool:
        """No replica will serve until one is woken."""
        engine_controls = [
            o.engine_control
            for o in self.supervisors
            if (o.wanted or o.scaled_to_zero) and _serves(o)
        ]
        return bool(engine_controls) and all(
            engine_control.idle for engine_control in engine_controls
        )

    def announce(self) -> None:
        """Brings the replicas' states and the request source in line with the orders."""
        orders, supervisors = self.desired.orders, self.supervisors
        changed = orders != self._announced[1]
        resting = bool(orders.rest) or self.waking or self.all_idle or _resting_by_hand(supervisors)
        if (resting, orders) != self._announced:
            self._announced = resting, orders
            self.requests.hold(self.model.name, resting, orders)
        for supervisor in supervisors if changed else ():
            supervisor.orders_changed()

    def order(self, **changes: object) -> None:
        self.desired.order(**changes)
        self.announce()
        self.context.changes.notify()

    async def each(
        self,
        supervisors: Iterable[ReplicaSupervisor],
        work: Callable[[EngineControl], Awaitable[object]],
    ) -> Faults:
        """All at once, as a transfer of weights needs. One's fault does not stop the others."""
        engine_controls = [supervisor.engine_control for supervisor in supervisors]
        faults = await asyncio.gather(
            *(engine_control.attempt(work) for engine_control in engine_controls)
        )
        return {
            s.replica.id: fault for s, fault in zip(engine_controls, faults, strict=True) if fault
        }

    async def until(self, condition: Callable[[], object]) -> None:
        """For what nobody announces, such as the end of a request."""
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)

    @asynccontextmanager
    async def awake(self) -> AsyncIterator[None]:
        """Wakes an idle model, waits for the replicas that have to start, and keeps it so."""
        self.wake_holds += 1
        try:
            if self._has_yet_to_wake():
                await self.until(lambda: not self._has_yet_to_wake())
                await self.until(
                    lambda: not any(supervisor.coming for supervisor in self.supervisors)
                )
            yield
        finally:
            self.wake_holds -= 1

    def _has_yet_to_wake(self) -> bool:
        if self.model.idles:
            return self.all_idle or self.waking
        return not self.desired.orders.rest and any(o.engine_control.idle for o in self.supervisors)

    async def move_requests_off(self, supervisors: Iterable[ReplicaSupervisor]) -> None:
        """They would go on with the wrong weights."""
        observer = self.context.observer
        if busy := [
            supervisor.replica
            for supervisor in supervisors
            if observer.in_flight(supervisor.replica)
        ]:
            for replica in busy:
                observer.abandon(replica, AbandonCause.DRAIN)
            await self.requests.barrier()

    def starting(self) -> Faults:
        names = (o.replica.id for o in self.supervisors if o.replica.state is State.STARTING)
        return dict.fromkeys(names, "is still starting")


def _resting_by_hand(supervisors: list[ReplicaSupervisor]) -> bool:
    """Someone has paused or put to sleep all that could serve."""
    able = [
        o for o in supervisors if o.replica.state.up and _serves(o) and not o.engine_control.behind
    ]
    return bool(able) and all(supervisor.engine_control.paused for supervisor in able)


def _serves(supervisor: ReplicaSupervisor) -> bool:
    return not supervisor.replica.prefills


# Pause, sleep, resume and the emptying of caches, for a whole model. Each can be repeated.


async def pause(controller: ModelController, mode: Mode) -> Faults:
    rest = "asleep" if controller.desired.orders.rest == "asleep" else "paused"
    await _close(controller, rest, mode)
    async with controller.desired.turn:
        _check_still(controller, rest)
        return await controller.each(
            controller.reachable, lambda engine_control: _halt(engine_control, mode)
        )


async def sleep(controller: ModelController, mode: Mode, level: int) -> Faults:
    async def work(engine_control: EngineControl) -> None:
        await _halt(engine_control, mode)
        await engine_control.sleep(level, "keep")

    await _close(controller, "asleep", mode)
    async with controller.desired.turn:
        _check_still(controller, "asleep")
        return controller.starting() | await controller.each(controller.reachable, work)


async def resume(controller: ModelController) -> Faults:
    """From a pause or a sleep alike."""
    async with controller.desired.turn:
        return await let_run(controller)


async def wake(controller: ModelController) -> Faults:
    """Also ends an idle spell, and waits for the replicas that have to start."""
    faults = await resume(controller)
    async with controller.awake():
        await controller.until(
            lambda: not any(supervisor.coming for supervisor in controller.supervisors)
        )
    return {
        o.replica.id: why for o in controller.supervisors if o.wanted and (why := _kept_out(o))
    } | faults


def _kept_out(supervisor: ReplicaSupervisor) -> str | None:
    """Waiting for a trainer's weights is no failure."""
    if supervisor.replica.state is State.FAILED:
        return f"has failed. {supervisor.replica.problem}".rstrip(".")
    return supervisor.engine_control.fault if supervisor.engine_control.can_catch_up else None


async def reset_cache(controller: ModelController) -> Faults:
    """Under a pause, or running requests would write their old blocks to the disk again."""
    async with controller.desired.turn:
        supervisors = [
            supervisor
            for supervisor in controller.reachable
            if not supervisor.engine_control.asleep
        ]
        running = [o for o in supervisors if not o.engine_control.paused or o.engine_control.fault]
        faults = await controller.each(
            supervisors, lambda engine_control: engine_control.pause("keep", clear=True)
        )
        try:
            await controller.context.disks.empty(controller.desired.folders)
        finally:
            paused = [
                o for o in running if o.engine_control.paused and not controller.desired.orders.rest
            ]
            faults |= await controller.each(paused, EngineControl.run)
        return faults


async def let_run(controller: ModelController) -> Faults:
    """For the holder of the turn."""
    await controller.move_requests_off(
        supervisor for supervisor in controller.supervisors if supervisor.engine_control.behind
    )
    faults = await controller.each(controller.reachable, EngineControl.run)
    controller.order(rest=None, aborting=False)
    return faults


async def _halt(engine_control: EngineControl, mode: Mode) -> None:
    # vLLM's `wait` would let the requests that an earlier pause has frozen run again.
    await engine_control.pause("keep" if engine_control.paused and mode == "wait" else mode)


async def stop_sending(controller: ModelController, rest: str, mode: Mode) -> None:
    controller.order(rest=rest, aborting=mode == "abort")
    await controller.requests.barrier()


async def let_finish(controller: ModelController) -> None:
    """Here and not in the engine, which would refuse a request that is just on its way."""
    observer, orders = controller.context.observer, controller.desired.orders

    def busy(supervisor: ReplicaSupervisor) -> bool:
        return not supervisor.engine_control.paused and observer.in_flight(supervisor.replica) > 0

    await controller.until(
        lambda: controller.desired.orders != orders or not any(map(busy, controller.supervisors))
    )


async def _close(controller: ModelController, rest: str, mode: Mode) -> None:
    async with controller.desired.turn:
        await stop_sending(controller, rest, mode)
    if mode == "wait":  # Without the turn, so that another call can cut it short.
        await let_finish(controller)


def _check_still(controller: ModelController, rest: str) -> None:
    if controller.desired.orders.rest != rest:
        raise Conflict(f"A later operation on {controller.model.name} has overruled this one.")

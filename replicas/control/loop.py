"""The fleet's side of control: each model's controller, and the work that nobody has to ask for."""

import asyncio
from collections.abc import Callable, Coroutine
from time import monotonic
from typing import Any

from prefixgate.config.settings import Settings
from prefixgate.replicas.control.controller import ModelController, resume
from prefixgate.replicas.control.desired import INITIAL, Orders, RequestSource
from prefixgate.replicas.control.idle import IdleScheduler
from prefixgate.replicas.control.weights import catch_up
from prefixgate.replicas.lifecycle import FleetContext, back_off_s
from prefixgate.replicas.supervisor import ReplicaSupervisor
from prefixgate.replicas.tasks import Tasks
from prefixgate.replicas.tiers.folder import new_mark

_IDLE_POLL_S = 0.05  # Polled, so that a request costs nothing more.


class ControlLoop:
    def __init__(
        self,
        context: FleetContext,
        requests: RequestSource,
        everyone: Callable[[], list[ReplicaSupervisor]],
        restart: Callable[[ReplicaSupervisor], None],
    ) -> None:
        self.controllers: dict[str, ModelController] = {}
        self._context, self._requests = context, requests
        self._everyone, self._restart = everyone, restart
        self._idling = IdleScheduler(context.machine.gpus, self._start, restart)
        self._polling = self._closed = False
        self._catching_up: set[ReplicaSupervisor] = set()
        self._tasks = Tasks()

    def follow(self, settings: Settings, *, inherited: bool) -> None:
        """Call once the replicas of these settings exist."""
        old, self.controllers = self.controllers, {}
        for model in settings.models:
            if controller := old.pop(model.name, None):
                sources: set[str | None] = {controller.model.weights}
            else:
                controller = ModelController(model, self._context, self._requests, self._everyone)
                # Of those that were adopted.
                sources = {supervisor.source for supervisor in controller.supervisors}
            self.controllers[model.name] = controller
            controller.configure(model)
            updated = controller.desired.orders.weights != INITIAL
            if not model.controlled and (updated or controller.desired.orders.rest):
                self._start(self._set_free(controller))
            elif updated and sources - {model.weights, None}:
                self._start_afresh(controller)
        for name, controller in old.items():  # So that a later model of its name inherits nothing.
            controller.desired.order(rest=None, aborting=False, weights=INITIAL, path=None)
            self._requests.hold(name, False, self._context.desired_states.pop(name).orders)
        self._idling.step(self.controllers.values(), monotonic(), inherited=inherited)
        self.step()

    def recall(self, model: str, orders: Orders) -> None:
        if (controller := self.controllers.get(model)) and controller.desired.controlled:
            controller.desired.recall(orders)
            self._context.changes.notify()
            controller.announce()

    def step(self) -> None:
        """Called after every change of a replica."""
        for controller in self.controllers.values():
            controller.announce()
            for supervisor in controller.supervisors if controller.desired.controlled else ():
                if supervisor not in self._catching_up and supervisor.engine_control.can_catch_up:
                    self._catching_up.add(supervisor)
                    self._start(self._catch_up(controller, supervisor))
        if not self._polling and self._anyone_idles():
            self._polling = True
            self._start(self._poll())

    def close(self) -> None:
        self._closed = True
        self._tasks.cancel()

    async def finished(self) -> None:
        await self._tasks.close()

    def _anyone_idles(self) -> bool:
        idles = any(controller.model.idles for controller in self.controllers.values())
        return idles or any(supervisor.engine_control.idle for supervisor in self._everyone())

    async def _poll(self) -> None:
        try:
            while self._anyone_idles():
                await asyncio.sleep(_IDLE_POLL_S)
                self._idling.step(self.controllers.values(), monotonic())
                for controller in self.controllers.values():
                    controller.announce()
        finally:
            self._polling = False

    async def _catch_up(self, controller: ModelController, supervisor: ReplicaSupervisor) -> None:
        failures = 0
        try:
            while True:
                async with controller.desired.turn:
                    if not (
                        supervisor.engine_control.can_catch_up
                        and await catch_up(controller, supervisor)
                    ):
                        return
                failures += 1
                await asyncio.sleep(4 * back_off_s(failures, had_started=False))
        finally:
            self._catching_up.discard(supervisor)
            self._context.changes.notify()

    async def _set_free(self, controller: ModelController) -> None:
        """Nobody could end its rest any more."""
        if controller.desired.orders.rest:
            await resume(controller)
        controller.order(weights=INITIAL, path=None)

    def _start_afresh(self, controller: ModelController) -> None:
        """Its `source` has changed, which is later news than any update."""
        if launched := [
            supervisor for supervisor in controller.supervisors if supervisor.replica.launched
        ]:
            controller.desired.folders, controller.desired.mark = set(), new_mark()
            for supervisor in launched:
                if supervisor.wanted:
                    self._restart(supervisor)
            controller.order(weights=INITIAL, path=None)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        if self._closed:
            work.close()
            return
        self._tasks.start(work)

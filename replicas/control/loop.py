"""Keeps a controller for each model of the settings, and does the work that nobody asks for."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from time import monotonic

from prefixgate.config.settings import Settings
from prefixgate.replicas.control.controller import ModelController
from prefixgate.replicas.control.desired import INITIAL, Orders
from prefixgate.replicas.control.scaling import Pools, Scaling
from prefixgate.replicas.control.weights import WeightUpdater
from prefixgate.replicas.launch.supervisor import LaunchedSupervisor
from prefixgate.replicas.lifecycle import FleetContext
from prefixgate.replicas.supervisor import ReplicaSupervisor
from prefixgate.replicas.tasks import Tasks

_IDLE_POLL_S = 0.05  # Idle models are polled, so that a request costs nothing more.


class ControlLoop:
    def __init__(
        self,
        context: FleetContext,
        members: Callable[[str], list[ReplicaSupervisor]],
        pools: Pools,
    ) -> None:
        """`members` gives a model's supervisors."""
        self.controllers: dict[str, ModelController] = {}
        self.updaters: dict[str, WeightUpdater] = {}
        self._context, self._members, self._restart = context, members, pools.restart_now
        self.scaling = Scaling(context.machine.gpus, pools)
        self._polling: asyncio.Task[None] | None = None
        self._closed = False
        self._tasks = Tasks()

    def follow(self, settings: Settings, *, inherited: bool) -> None:
        """Call once the replicas of these settings exist.

        `inherited` means that another core ran these models before this one.
        """
        gone, self.controllers = self.controllers, {}
        for model in settings.models:
            name = model.name
            if (controller := gone.pop(name, None)) is None:
                controller = ModelController(name, self._context, partial(self._members, name))
                self.updaters[name] = WeightUpdater(controller)
            self.controllers[name] = controller
            controller.waking &= model.idles
            self._drop_outdated_orders(controller)
            self.updaters[name].recover()
        for name in gone:
            self._tasks.start(self.updaters.pop(name).close())
            self._context.desired(name).delete()
            self._context.requests.hold(name, False, Orders())
        self.scaling.follow(self.controllers.values(), monotonic(), inherited=inherited)
        self.step()

    def step(self) -> None:
        """Called after every change of a replica."""
        for controller in self.controllers.values():
            controller.announce()
        if not self._closed and self.scaling.has_work():
            self.scaling.step(monotonic())
            if (self._polling is None or self._polling.done()) and self.scaling.needs_polling():
                self._polling = self._tasks.keep_running(self._poll)

    def stop(self) -> None:
        """Start nothing more. `finished` must follow."""
        self._closed = True
        self._tasks.cancel()

    async def finished(self) -> None:
        await self._tasks.close()
        for updater in self.updaters.values():
            await updater.close()

    async def _poll(self) -> None:
        while self.scaling.needs_polling():
            await asyncio.sleep(_IDLE_POLL_S)
            self.scaling.step(monotonic(), only_if_used=True)

    def _drop_outdated_orders(self, controller: ModelController) -> None:
        """The settings are later news than any order that they contradict."""
        model, orders = controller.model, controller.desired.orders
        updated = orders.weights != INITIAL
        first_weights = {"weights": INITIAL, "path": None, "files": "", "update": None}
        if not model.controlled and (updated or orders.rest):  # Nobody could end its rest.
            for supervisor in controller.supervisors if orders.rest else ():
                supervisor.engine.record_halt("order")
            controller.order(must_store=False, rest=None, aborting=False, **first_weights)
        elif updated and orders.source not in (None, model.weights):
            launched = [it for it in controller.supervisors if isinstance(it, LaunchedSupervisor)]
            controller.desired.use_new_folders()
            for supervisor in launched:
                if supervisor.wanted:
                    self._restart(supervisor)
            # With no id, the replicas that someone else runs say which weights the model has.
            weights_id = time.time_ns() if launched else 0
            controller.order(must_store=False, weights_id=weights_id, **first_weights)

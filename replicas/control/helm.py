"""The fleet's side of control: each model's crew, and the work that nobody has to ask for."""

import asyncio
from collections.abc import Callable, Coroutine
from time import monotonic
from typing import Any

from prefixgate.config.settings import Settings
from prefixgate.replicas.control.course import INITIAL, Audience, Orders
from prefixgate.replicas.control.crew import Crew
from prefixgate.replicas.control.idling import Idling
from prefixgate.replicas.control.resting import resume
from prefixgate.replicas.control.updates import catch_up
from prefixgate.replicas.lifecycle import back_off_s
from prefixgate.replicas.owner import Owner
from prefixgate.replicas.tasks import cancel, spawn
from prefixgate.replicas.tiers.folder import new_mark
from prefixgate.replicas.writer import Context

_IDLE_POLL_S = 0.05  # Polled, so that a request costs nothing more.


class Helm:
    def __init__(
        self,
        context: Context,
        audience: Audience,
        everyone: Callable[[], list[Owner]],
        restart: Callable[[Owner], None],
    ) -> None:
        self.crews: dict[str, Crew] = {}
        self._context, self._audience = context, audience
        self._everyone, self._restart = everyone, restart
        self._idling = Idling(context.machine.gpus, self._start, restart)
        self._polling = self._closed = False
        self._catching_up: set[Owner] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    def follow(self, settings: Settings, *, inherited: bool) -> None:
        """Call once the replicas of these settings exist."""
        old, self.crews = self.crews, {}
        for model in settings.models:
            if crew := old.pop(model.name, None):
                sources: set[str | None] = {crew.model.weights}
            else:
                crew = Crew(model, self._context, self._audience, self._everyone)
                sources = {owner.source for owner in crew.owners}  # Of those that were adopted.
            self.crews[model.name] = crew
            crew.configure(model)
            updated = crew.course.orders.weights != INITIAL
            if not model.controlled and (updated or crew.course.orders.rest):
                self._start(self._set_free(crew))
            elif updated and sources - {model.weights, None}:
                self._start_afresh(crew)
        for name, crew in old.items():  # So that a later model of its name inherits nothing.
            crew.course.order(rest=None, aborting=False, weights=INITIAL, path=None)
            self._audience.hold(name, False, self._context.courses.pop(name).orders)
        self._idling.step(self.crews.values(), monotonic(), inherited=inherited)
        self.step()

    def recall(self, model: str, orders: Orders) -> None:
        if (crew := self.crews.get(model)) and crew.course.controlled:
            crew.course.recall(orders)
            self._context.changes.notify()
            crew.announce()

    def step(self) -> None:
        """Called after every change of a replica."""
        for crew in self.crews.values():
            crew.announce()
            for owner in crew.owners if crew.course.controlled else ():
                if owner not in self._catching_up and owner.steward.can_catch_up:
                    self._catching_up.add(owner)
                    self._start(self._catch_up(crew, owner))
        if not self._polling and self._anyone_idles():
            self._polling = True
            self._start(self._poll())

    def close(self) -> None:
        self._closed = True
        for task in self._tasks:
            task.cancel()

    async def finished(self) -> None:
        await cancel(*self._tasks)

    def _anyone_idles(self) -> bool:
        idles = any(crew.model.idles for crew in self.crews.values())
        return idles or any(owner.steward.dozing for owner in self._everyone())

    async def _poll(self) -> None:
        try:
            while self._anyone_idles():
                await asyncio.sleep(_IDLE_POLL_S)
                self._idling.step(self.crews.values(), monotonic())
                for crew in self.crews.values():
                    crew.announce()
        finally:
            self._polling = False

    async def _catch_up(self, crew: Crew, owner: Owner) -> None:
        failures = 0
        try:
            while True:
                async with crew.course.turn:
                    if not (owner.steward.can_catch_up and await catch_up(crew, owner)):
                        return
                failures += 1
                await asyncio.sleep(4 * back_off_s(failures, had_started=False))
        finally:
            self._catching_up.discard(owner)
            self._context.changes.notify()

    async def _set_free(self, crew: Crew) -> None:
        """Nobody could end its rest any more."""
        if crew.course.orders.rest:
            await resume(crew)
        crew.order(weights=INITIAL, path=None)

    def _start_afresh(self, crew: Crew) -> None:
        """Its `source` has changed, which is later news than any update."""
        if launched := [owner for owner in crew.owners if owner.replica.launched]:
            crew.course.folders, crew.course.mark = set(), new_mark()
            for owner in launched:
                if owner.wanted:
                    self._restart(owner)
            crew.order(weights=INITIAL, path=None)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        if self._closed:
            work.close()
            return
        task = spawn(work, "control of the fleet")
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

"""Runs a gateway's core and relays, in this process or in their own, and replaces one that dies."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import count

from prefixgate.config.errors import SettingsError
from prefixgate.gateway.api.listening import Tally
from prefixgate.gateway.processes.parts import Boot, CorePart, Pulse, RelayPart
from prefixgate.gateway.processes.sizing import relays_for
from prefixgate.gateway.processes.workers import Child, Died, Here, Role, Verb, Worker
from prefixgate.gateway.tasks import Tasks
from prefixgate.replicas.tasks import first

_log = logging.getLogger(__name__)

_BEAT_S, _FIRST_BEATS_S = 0.25, 0.03
_AGAIN_S = 1.0  # After a replacement that could not start.
# A part that misses this many beats is killed. A relay holds requests, so it is given longer.
_FROZEN_BEATS: dict[Role, int] = {"core": 16, "relay": 120}


class Supervisor:
    def __init__(self, boot: Boot, on_part: Callable[[CorePart | RelayPart], None]) -> None:
        """`on_part` is shown each part that runs in this process."""
        self.boot = boot  # With the settings in force.
        self.core: Worker | None = None
        self.relays: list[Worker] = []
        self.ready = asyncio.Event()  # Every model has had a ready replica.
        self.changing = asyncio.Lock()  # Held while the core is being replaced.
        self._on_part = on_part
        self._failure: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._wanted = relays_for(boot.settings)
        self._leaving: set[Worker] = set()
        self._watchers: dict[Worker, asyncio.Task[None]] = {}
        self._ending = False
        self._tasks = Tasks()

    async def prepare(self) -> None:
        """All that leaves a running gateway alone. Raises SettingsError, as the next two do."""
        await _all([*(self._prepare("relay") for _ in range(self._wanted)), self._prepare("core")])

    async def start_core(self) -> None:
        assert self.core is not None
        self.boot = replace(self.boot, successor=True)
        await self.core.do("start")
        self._connect_directly()
        self._keep("core", self.core)

    async def open(self) -> None:
        """The relays take connections from here on."""
        await _all(relay.do("open") for relay in self.relays)

    async def failure(self) -> str:
        """Completes if a model given at the start cannot be served."""
        return await asyncio.shield(self._failure)

    async def step_down(self) -> None:
        """Ends the core, and leaves its replicas running."""
        if core := self.core:
            self._forget(core)
            await self._finish(core, "step_down")

    async def tell(self, verb: Verb) -> None:
        """Gives all parts an order that each has: to drain, or to hurry."""
        self._ending = True
        workers = filter(None, [self.core, *self.relays, *self._leaving])
        await asyncio.gather(*(each.do(verb) for each in workers), return_exceptions=True)

    async def reload(self) -> None:
        with suppress(Died):  # Its successor reads the file.
            if self.core:
                await self.core.do("reload")

    async def open_calls(self) -> int:
        asked = [asyncio.wait_for(relay.pulse(), _AGAIN_S) for relay in self.relays]
        pulses = await asyncio.gather(*asked, return_exceptions=True)
        return sum(pulse.open_calls for pulse in pulses if isinstance(pulse, Pulse))

    async def retire(self) -> None:
        """Returns once the relays' connections have ended. A successor takes the new ones."""
        self._ending = True
        await asyncio.gather(*(each.do("retire") for each in self.relays), return_exceptions=True)

    async def stop(self, *, keep_replicas: bool) -> None:
        self._ending = True
        self._tasks.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        relays = [*self.relays, *self._leaving]
        await asyncio.gather(*(self._finish(relay, "stop") for relay in relays))
        if self.core:
            await self._finish(self.core, "step_down" if keep_replicas else "stop")

    async def _prepare(self, role: Role) -> Worker:
        taken = {worker.slot for worker in (*self.relays, *self._leaving)}
        boot = replace(self.boot, slot=next(slot for slot in count() if slot not in taken))
        worker = Here(role, boot) if self._wanted == 1 else Child(role, boot)
        if role == "core":
            self.core = worker
        else:
            self.relays.append(worker)
        if isinstance(worker, Here):
            self._on_part(worker.part)
        await worker.do("prepare")
        if role == "relay":
            self._keep(role, worker)
        return worker

    def _keep(self, role: Role, worker: Worker) -> None:
        self._watchers[worker] = self._tasks.start(self._watch(role, worker))

    def _connect_directly(self) -> None:
        core = self.core.part if isinstance(self.core, Here) else None
        for relay in self.relays:
            if isinstance(relay, Here) and isinstance(relay.part, RelayPart):
                relay.part.seat = core.seat if isinstance(core, CorePart) else None
                relay.part.relay.line.connect()

    def _forget(self, worker: Worker) -> None:
        watcher = self._watchers.pop(worker, None)
        if watcher and watcher is not asyncio.current_task():
            watcher.cancel()
        if worker is self.core:
            self.core = None
            self._connect_directly()
        elif worker in self.relays:
            self.relays.remove(worker)

    async def _finish(self, worker: Worker, verb: Verb) -> None:
        async def until_frozen() -> None:
            while await _pulse(worker):  # noqa: ASYNC110
                await asyncio.sleep(_BEAT_S)

        try:
            with suppress(Died):
                work = worker.do(verb)
                await (first(work, until_frozen()) if isinstance(worker, Child) else work)
        finally:
            await worker.end()

    async def _watch(self, role: Role, worker: Worker) -> None:
        with suppress(Died):
            while pulse := await _pulse(worker):
                self._note(pulse)
                await asyncio.sleep(_BEAT_S if self.ready.is_set() else _FIRST_BEATS_S)
        assert isinstance(worker, Child)
        _log.error("The %s's process, %d, has ended or frozen. It is replaced.", role, worker.pid)
        self._forget(worker)
        await worker.end(grace_s=0)
        if role == "relay":
            Tally(self.boot.tally, worker.slot).set(None)
        await self.replace(role)

    def _note(self, pulse: Pulse) -> None:
        if pulse.settings:
            self.boot = replace(self.boot, settings=pulse.settings)
        if pulse.failure and not self._failure.done():
            self._failure.set_result(pulse.failure)
        if pulse.ready:
            self.ready.set()
            wanted = relays_for(self.boot.settings, pulse.replicas)
            if wanted > self._wanted and not (self._ending or self.changing.locked()):
                more, self._wanted = wanted - self._wanted, wanted
                _log.info("The fleet has %d replicas, so %d relays serve.", pulse.replicas, wanted)
                self._tasks.start(self._grow(more))

    async def replace(self, role: Role) -> None:
        """Until it works. A stopping gateway still needs a core, which ends the replicas."""
        while role == "core" or not self._ending:
            before = {self.core, *self.relays}
            try:
                if role == "relay":
                    await (await self._prepare(role)).do("open")
                    return
                async with self.changing:
                    if self.core is None:
                        await self._prepare(role)
                        await self.start_core()
                return
            except (SettingsError, OSError) as error:
                _log.error("A new %s could not start: %s", role, error)
            for failed in filter(None, {self.core, *self.relays} - before):
                if failed not in self._watchers:
                    self._forget(failed)
                    await self._finish(failed, "step_down" if role == "core" else "stop")
            await asyncio.sleep(_AGAIN_S)

    async def _grow(self, more: int) -> None:
        """A gateway in one process moves out of it, as it would for a successor."""
        here = [relay for relay in self.relays if isinstance(relay, Here)]
        for _ in range(more + len(here)):
            await self.replace("relay")
        for relay in here:
            async with self.changing:
                await self.step_down()
            await self.replace("core")
            self._leaving.add(relay)
            self._forget(relay)
            await relay.do("retire")
            self._leaving.remove(relay)
            await asyncio.shield(relay.do("stop"))


async def _pulse(worker: Worker) -> Pulse | None:
    """None if it is frozen. Counted in beats, so that a stall of our own is not blamed on it."""
    if isinstance(worker, Here):
        return await worker.pulse()
    asked = asyncio.ensure_future(worker.pulse())
    try:
        for _ in range(_FROZEN_BEATS[worker.role]):
            if (await asyncio.wait([asked], timeout=_BEAT_S))[0]:
                return asked.result()
    finally:
        asked.cancel()
    return None


async def _all(works: Iterable[Awaitable[object]]) -> None:
    """Lets each end before the first error is raised."""
    for result in await asyncio.gather(*works, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result

"""Runs a gateway's core and relays, in this process or in their own, and replaces one that dies."""

import asyncio
import logging
import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from math import ceil
from pathlib import Path
from time import monotonic
from typing import Any, Literal

from prefixgate.config.errors import SettingsError
from prefixgate.config.server import MAX_WORKERS
from prefixgate.config.settings import Settings
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.link.messages import ProcessCommand
from prefixgate.gateway.link.rpc import NoAnswer, Rpc
from prefixgate.gateway.link.transport import SocketLink
from prefixgate.gateway.relay.http.listener import ConnectionCounts
from prefixgate.gateway.runtime.roles import BootConfig, CoreRole, RelayRole, RoleStatus
from prefixgate.replicas.tasks import Tasks, first

Role = Literal["core", "relay"]
Verb = Literal[
    "prepare", "start", "open", "reload", "drain", "hurry", "retire", "step_down", "stop"
]

ROLES: dict[Role, type[CoreRole] | type[RelayRole]] = {"core": CoreRole, "relay": RelayRole}
_PROGRAM = ("-P", "-m", "prefixgate.gateway.runtime.child")
_EXIT_S = 5

_REPLICAS_A_RELAY = 6  # Busy ones, with room to spare: see docs/results.md.
_CPU_LIMIT = Path("/sys/fs/cgroup/cpu.max")

_log = logging.getLogger(__name__)

_BEAT_S, _FIRST_BEATS_S = 0.25, 0.03
_AGAIN_S = 1.0  # After a replacement that could not start.
# A part that misses this many beats is killed. A relay holds requests, so it is given longer.
_FROZEN_BEATS: dict[Role, int] = {"core": 16, "relay": 120}


# A part of the gateway as its first process sees it: in that process, or in one of its own.


class ProcessDied(SettingsError):
    """A process ended before it had done what it was asked."""


class InProcess:
    def __init__(self, role: Role, boot: BootConfig) -> None:
        """Raises SettingsError."""
        self.slot, self.pid = boot.slot, os.getpid()
        self.part = ROLES[role](boot)

    async def do(self, verb: Verb) -> None:
        await getattr(self.part, verb)()

    async def status(self) -> RoleStatus:
        return await self.part.status()

    async def end(self) -> None:
        """It has no process of its own."""


class ChildProcess:
    """It exits when its link to us closes, so it cannot outlive the gateway."""

    def __init__(self, role: Role, boot: BootConfig) -> None:
        self.slot, self.role = boot.slot, role
        ours, theirs = socket.socketpair()
        descriptors = {key: each.fileno() for key, each in boot.sockets.items()}
        with theirs, os.fdopen(os.memfd_create("boot"), "w+b") as file:
            pickle.dump((sys.path, theirs.fileno(), descriptors), file)
            pickle.dump((role, replace(boot, sockets={}, apart=True)), file)
            file.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, *_PROGRAM, role],
                stdin=file,
                pass_fds=[theirs.fileno(), boot.connection_counts, *descriptors.values()],
                process_group=0,  # Ctrl-C is for the first process, which knows the order.
            )
        self.pid = self._process.pid
        connect = asyncio.get_running_loop().create_unix_connection
        self._link = SocketLink().dial(partial(connect, sock=ours))
        self._rpc = Rpc.on(self._link)

    async def do(self, verb: Verb) -> None:
        await self._ask(verb, None)

    async def status(self) -> RoleStatus:
        status: RoleStatus = await self._ask("status", RoleStatus)
        return status

    async def end(self, grace_s: float = _EXIT_S) -> None:
        self._link.close()
        deadline = monotonic() + grace_s
        while self._process.poll() is None:
            if monotonic() >= deadline:
                with suppress(ProcessLookupError):
                    self._process.kill()
            await asyncio.sleep(0.01)

    async def _ask(self, name: str, kind: Any) -> Any:
        try:
            return await self._rpc.ask(ProcessCommand(name), kind)
        except NoAnswer:
            raise ProcessDied(f"the {self.role}'s process, {self.pid}, has ended.") from None
        except ApiError as error:
            raise SettingsError(error.message) from None


Worker = InProcess | ChildProcess


# How many relays `server.workers: auto` stands for.


def relays_for(settings: Settings, replicas: int | None = None) -> int:
    """Without `replicas`, for as many as the settings name. One CPU is left to the core."""
    if isinstance(settings.server.workers, int):
        return settings.server.workers
    if replicas is None:
        replicas = sum(len(m.urls) + (m.replicas or 0) * m.ranks for m in settings.models)
    wanted = min(ceil(replicas / _REPLICAS_A_RELAY), MAX_WORKERS)
    return max(1, min(wanted, _cpus() - 1)) if wanted > 1 else 1


def _cpus() -> int:
    cpus = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # No limit reads "max".
        quota, period = map(int, _CPU_LIMIT.read_text().split())
        cpus = min(cpus, ceil(quota / period))
    return cpus


class ProcessSupervisor:
    def __init__(self, boot: BootConfig, on_part: Callable[[CoreRole | RelayRole], None]) -> None:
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

    async def broadcast(self, verb: Verb) -> None:
        """Gives all parts an order that each has: to drain, or to hurry."""
        self._ending = True
        workers = filter(None, [self.core, *self.relays, *self._leaving])
        await asyncio.gather(*(each.do(verb) for each in workers), return_exceptions=True)

    async def reload(self) -> None:
        with suppress(ProcessDied):  # Its successor reads the file.
            if self.core:
                await self.core.do("reload")

    async def open_calls(self) -> int:
        asked = [asyncio.wait_for(relay.status(), _AGAIN_S) for relay in self.relays]
        pulses = await asyncio.gather(*asked, return_exceptions=True)
        return sum(status.open_calls for status in pulses if isinstance(status, RoleStatus))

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
        worker = InProcess(role, boot) if self._wanted == 1 else ChildProcess(role, boot)
        if role == "core":
            self.core = worker
        else:
            self.relays.append(worker)
        if isinstance(worker, InProcess):
            self._on_part(worker.part)
        await worker.do("prepare")
        if role == "relay":
            self._keep(role, worker)
        return worker

    def _keep(self, role: Role, worker: Worker) -> None:
        self._watchers[worker] = self._tasks.start(self._watch(role, worker))

    def _connect_directly(self) -> None:
        core = self.core.part if isinstance(self.core, InProcess) else None
        for relay in self.relays:
            if isinstance(relay, InProcess) and isinstance(relay.part, RelayRole):
                relay.part.locator = core.locator if isinstance(core, CoreRole) else None
                relay.part.relay.core.connect()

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
            while await _status(worker):  # noqa: ASYNC110
                await asyncio.sleep(_BEAT_S)

        try:
            with suppress(ProcessDied):
                work = worker.do(verb)
                await (first(work, until_frozen()) if isinstance(worker, ChildProcess) else work)
        finally:
            await worker.end()

    async def _watch(self, role: Role, worker: Worker) -> None:
        with suppress(ProcessDied):
            while status := await _status(worker):
                self._record(status)
                await asyncio.sleep(_BEAT_S if self.ready.is_set() else _FIRST_BEATS_S)
        assert isinstance(worker, ChildProcess)
        _log.error("The %s's process, %d, has ended or frozen. It is replaced.", role, worker.pid)
        self._forget(worker)
        await worker.end(grace_s=0)
        if role == "relay":
            ConnectionCounts(self.boot.connection_counts, worker.slot).set(None)
        await self.replace(role)

    def _record(self, status: RoleStatus) -> None:
        if status.settings:
            self.boot = replace(self.boot, settings=status.settings)
        if status.failure and not self._failure.done():
            self._failure.set_result(status.failure)
        if status.ready:
            self.ready.set()
            wanted = relays_for(self.boot.settings, status.replicas)
            if wanted > self._wanted and not (self._ending or self.changing.locked()):
                more, self._wanted = wanted - self._wanted, wanted
                _log.info("The fleet has %d replicas, so %d relays serve.", status.replicas, wanted)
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
        here = [relay for relay in self.relays if isinstance(relay, InProcess)]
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


async def _status(worker: Worker) -> RoleStatus | None:
    """None if it is frozen. Counted in beats, so that a stall of our own is not blamed on it."""
    if isinstance(worker, InProcess):
        return await worker.status()
    asked = asyncio.ensure_future(worker.status())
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

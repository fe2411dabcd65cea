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
from time import monotonic
from typing import Any, Literal

from prefixgate.config.errors import SettingsError
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.link.messages import ProcessCommand
from prefixgate.gateway.link.rpc import NoAnswer, Rpc
from prefixgate.gateway.link.transport import SocketLink
from prefixgate.gateway.relay.http.listener import ConnectionCounts
from prefixgate.gateway.runtime.layout import Layout, relays_for
from prefixgate.gateway.runtime.roles import BootConfig, CoreRole, RelayRole, RoleStatus
from prefixgate.replicas.tasks import Tasks, until_tick

Role = Literal["core", "relay"]
Verb = Literal[
    "prepare", "start", "open", "reload", "drain", "hurry", "retire", "step_down", "stop"
]

ROLES: dict[Role, type[CoreRole] | type[RelayRole]] = {"core": CoreRole, "relay": RelayRole}
_PROGRAM = ("-P", "-m", "prefixgate.gateway.runtime.child")
_EXIT_S = 5

_log = logging.getLogger(__name__)

_POLL_S, _FIRST_POLLS_S = 0.25, 0.03
_AGAIN_S = 1.0  # The pause after a replacement that could not start.
# A part that misses this many heartbeats is killed. A relay holds requests, so it is given longer.
_FROZEN_BEATS: dict[Role, int] = {"core": 16, "relay": 120}


class ProcessDied(SettingsError):
    """A process ended before it had done what it was asked."""


class InProcess:
    """The core or a relay, running in the gateway's first process."""

    def __init__(self, role: Role, boot: BootConfig) -> None:
        """Raises SettingsError."""
        self.slot, self.pid = boot.slot, os.getpid()
        self.part = ROLES[role](boot)

    async def do(self, verb: Verb) -> None:
        await getattr(self.part, verb)()

    async def status(self) -> RoleStatus:
        return await self.part.status()

    def expect_heartbeat(self) -> None:
        """It cannot freeze unless we do."""

    async def end(self) -> None:
        """It has no process of its own."""


class ChildProcess:
    """The core or a relay, in a process that exits when its link to us closes."""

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
        self._rpc = Rpc.on(self._link, {})

    async def do(self, verb: Verb) -> None:
        await self._ask(verb, None)

    async def status(self) -> RoleStatus:
        status: RoleStatus = await self._ask("status", RoleStatus)
        return status

    def expect_heartbeat(self) -> None:
        """From now on, a frozen process counts as ended. It is silent while it loads."""
        self._link.close_if_silent(_FROZEN_BEATS[self.role])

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


class ProcessSupervisor:
    def __init__(
        self, boot: BootConfig, layout: Layout, on_part: Callable[[CoreRole | RelayRole], None]
    ) -> None:
        """`on_part` is shown each part that runs in this process."""
        self.boot = boot  # It is kept up to date with the settings file.
        self.core: Worker | None = None
        self.relays: list[Worker] = []
        self.ready = asyncio.Event()  # Every model has had a ready replica.
        self.changing = asyncio.Lock()  # Held while the core is being replaced.
        self._on_part = on_part
        self._failure: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._wanted, self._apart = layout.relays, layout.apart
        self._watchers: dict[Worker, asyncio.Task[None]] = {}
        self._ending = False
        self._tasks = Tasks()

    async def prepare(self) -> None:
        """Do all that disturbs no running gateway. This and the next two raise SettingsError."""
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
        workers = filter(None, [self.core, *self.relays])
        await asyncio.gather(*(each.do(verb) for each in workers), return_exceptions=True)

    async def reload(self) -> None:
        with suppress(ProcessDied):  # Its successor reads the file.
            if self.core:
                await self.core.do("reload")

    async def open_calls(self) -> int:
        async def ask(relay: Worker) -> RoleStatus:
            async with asyncio.timeout(_AGAIN_S):
                return await relay.status()

        statuses = await asyncio.gather(*map(ask, self.relays), return_exceptions=True)
        return sum(status.open_calls for status in statuses if isinstance(status, RoleStatus))

    async def retire(self) -> None:
        """Returns once the relays' connections have ended. A successor takes the new ones."""
        self._ending = True
        await asyncio.gather(*(each.do("retire") for each in self.relays), return_exceptions=True)

    async def stop(self, *, keep_replicas: bool) -> None:
        self._ending = True
        self._tasks.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(self._finish(relay, "stop") for relay in self.relays))
        if self.core:
            await self._finish(self.core, "step_down" if keep_replicas else "stop")

    async def _prepare(self, role: Role) -> Worker:
        taken = {worker.slot for worker in self.relays}
        boot = replace(self.boot, slot=next(slot for slot in count() if slot not in taken))
        worker = ChildProcess(role, boot) if self._apart else InProcess(role, boot)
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
        worker.expect_heartbeat()
        try:
            with suppress(ProcessDied):
                await worker.do(verb)
        finally:
            await worker.end()

    async def _watch(self, role: Role, worker: Worker) -> None:
        worker.expect_heartbeat()
        with suppress(SettingsError):  # A process that cannot give its status is replaced too.
            while True:
                self._record(await worker.status())
                await asyncio.sleep(until_tick(_POLL_S) if self.ready.is_set() else _FIRST_POLLS_S)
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
            self._follow_fleet_size(status.engines)

    def _follow_fleet_size(self, engines: int) -> None:
        wanted = relays_for(self.boot.settings, engines)
        if wanted <= self._wanted or self._ending or self.changing.locked():
            return
        more, self._wanted = wanted - self._wanted, wanted
        if self._apart:
            _log.info("The fleet has %d engines, so %d relays serve.", engines, wanted)
            self._tasks.start(self._add_relays(more))
        else:
            _log.warning(
                "The fleet has grown to %d engines, which is a lot for one process. `prefixgate "
                "serve --take-over` would give it %d relays.",
                engines,
                wanted,
            )

    async def replace(self, role: Role) -> None:
        """Keep trying to start one. A stopping gateway still needs a core, to end the replicas."""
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

    async def _add_relays(self, count: int) -> None:
        for _ in range(count):
            await self.replace("relay")


async def _all(works: Iterable[Awaitable[object]]) -> None:
    """Lets each end before the first error is raised."""
    for result in await asyncio.gather(*works, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result

"""The two parts of a gateway, each with its sockets. They run alike in one process or in many."""

import asyncio
import gc
import socket
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import monotonic

from aiohttp import web
from msgspec import Struct

from prefixgate.config.settings import Settings
from prefixgate.gateway.batch.api import BatchApi
from prefixgate.gateway.batch.runner import BatchRunner
from prefixgate.gateway.link.transport import Link, SocketLink
from prefixgate.gateway.logs import configure_logs
from prefixgate.gateway.relay.http.admin import AdminApi
from prefixgate.gateway.relay.http.api import ApiHandler
from prefixgate.gateway.relay.http.listener import ConnectionCounts, Listener, Port, http_log
from prefixgate.gateway.relay.relay import Relay
from prefixgate.gateway.runtime.core_locator import CoreLocator
from prefixgate.gateway.runtime.reload import SettingsFile
from prefixgate.gateway.runtime.sockets import Sockets, tls_of
from prefixgate.replicas.state_store import StateStore
from prefixgate.replicas.tasks import Tasks

_LAST_WRITES_S = 5
_QUIET_S = 1.0  # A client that reuses its connection has done so by then, and been told to close.
_POLL_S = 0.05

_YOUNG_OBJECTS = 10_000  # Requests make no cycles, so frequent collections would find nothing.


@dataclass(slots=True, frozen=True)
class BootConfig:
    """All that a part needs to start."""

    settings: Settings
    source: SettingsFile | None
    runtime_dir: Path
    sockets: Sockets
    connection_counts: int  # The descriptor of the relays' shared counts.
    slot: int = 0  # A relay's place in those counts.
    successor: bool = False  # Another core has run these replicas.
    apart: bool = False  # The part has a process of its own.

    @property
    def gateway(self) -> str:
        """The gateway's name in a cluster, which a take-over keeps."""
        return f"{socket.gethostname()} {self.runtime_dir.name}"

    @property
    def address(self) -> str:
        """Its name in the state store, which is its file's path if the system picks the port."""
        server = self.settings.server
        if server.port:
            return f"{server.host}:{server.port}"
        return str(self.source.path.absolute()) if self.source else ""

    @property
    def core_path(self) -> Path:
        return self.runtime_dir / "core.sock"


class RoleStatus(Struct):
    """How a part is doing."""

    # A relay gives these three.
    ready: bool = False
    engines: int = 0
    open_calls: int = 0
    # The core gives these two.
    failure: str | None = None  # It says why the replicas cannot be started.
    settings: Settings | None = None  # The gateway's file, if it was accepted since the last time.


class CoreRole:
    def __init__(self, boot: BootConfig) -> None:
        """Raises SettingsError."""
        store = StateStore(boot.settings.server.state_path, boot.address)
        self.locator = CoreLocator(
            boot.settings, boot.source, boot.gateway, store, boot.runtime_dir
        )
        self._boot = boot
        self._server: asyncio.Server | None = None
        self._told = boot.settings
        self._failure: asyncio.Task[str] | None = None
        self._tasks = Tasks()

    async def prepare(self) -> None:
        """This and `start` raise SettingsError. `stop` or `step_down` must follow either way."""
        await self.locator.prepare()

    async def start(self) -> None:
        await self.locator.start(self._boot.sockets.get("cluster"), successor=self._boot.successor)
        self.locator.keep_index(replaceable=self._boot.apart)
        loop, path = asyncio.get_running_loop(), str(self._boot.core_path)
        self._server = await loop.create_unix_server(self._accept, path)
        if self.locator.running and not self._boot.successor:
            self._failure = self._tasks.start(self.locator.running.fleet.failure())

    async def status(self) -> RoleStatus:
        failure = self._failure.result() if self._failure and self._failure.done() else None
        told, self._told = self._told, self.locator.file_settings
        return RoleStatus(failure=failure, settings=None if told is self._told else self._told)

    async def reload(self) -> None:
        self.locator.reloader.start_reload()

    async def drain(self) -> None:
        self.locator.closing = True

    async def hurry(self) -> None:
        self.locator.hurry()

    async def step_down(self) -> None:
        """Leaves the replicas and the index to the next core."""
        await self._end(keep_replicas=True)

    async def stop(self) -> None:
        await self._end(keep_replicas=False)

    def _accept(self) -> SocketLink:
        self.locator.accept(link := SocketLink())
        return link

    async def _end(self, *, keep_replicas: bool) -> None:
        self._tasks.cancel()
        self._failure = None
        if server := self._server:
            self._server = None
            server.close()
            self._boot.core_path.unlink(missing_ok=True)
        await self.locator.stop(keep_replicas=keep_replicas)


class RelayRole:
    def __init__(self, boot: BootConfig) -> None:
        """Raises SettingsError."""
        self.locator: CoreLocator | None = None  # It is set while the core is in this process.
        self._boot = boot
        tls, connection_counts = (
            tls_of(boot.settings.server),
            ConnectionCounts(boot.connection_counts, boot.slot),
        )
        self.relay = relay = Relay(boot.settings, boot.gateway, self._dial, has_admin_port=True)
        self.batches = BatchRunner(relay)
        batch_api = BatchApi(self.batches, lambda: connection_counts.relays)
        self._api = ApiHandler(relay, lambda: connection_counts.relays, batch_api.answer)
        self._main = Port(
            self._api.handle, self._idle_s, boot.sockets["port"], tls, connection_counts
        )
        self._admin = web.AppRunner(
            AdminApi(relay, self._api).application(),
            handler_cancellation=True,
            access_log=None,
            auto_decompress=False,  # A request that generates is read as on the main port.
            logger=http_log,
            shutdown_timeout=0.1,
        )
        self._listeners = [self._main.listener]

    async def prepare(self) -> None:
        """Raises SettingsError. `stop` must follow either way."""
        await self.relay.start()
        await self._admin.setup()
        assert self._admin.server is not None
        self._listeners.append(Listener(self._boot.sockets["admin_port"], self._admin.server))

    async def open(self) -> None:
        """Once it knows the replicas, it takes its share of the connections."""
        await self.relay.core.joined.wait()
        for listener in self._listeners:
            listener.open()
        self.batches.start()

    async def status(self) -> RoleStatus:
        models, calls = self.relay.models, self.relay.handler.open_calls
        engines = sum(endpoint.replica.ranks for endpoint in models.endpoints())
        return RoleStatus(ready=models.ready, engines=engines, open_calls=calls)

    async def drain(self) -> None:
        await self.batches.stop()
        await self.relay.drain()

    async def hurry(self) -> None:
        self.relay.hurry()
        self._api.busy_at = 0

    async def retire(self) -> None:
        """Leaves new connections to other relays, and serves its own to their end."""
        api, began = self._api, monotonic()
        api.retiring, api.busy_at = True, began
        for listener in self._listeners:
            listener.close()
        await self.batches.stop()
        while self._main.listener.connections or api.open_requests:
            quiet = not api.open_requests and monotonic() > api.busy_at + _QUIET_S
            if quiet or monotonic() > began + self.relay.settings.health.drain_timeout_s:
                return
            await asyncio.sleep(_POLL_S)

    async def stop(self) -> None:
        """The ports close last, so that calls that are cut off still get their answers."""
        try:
            await self.batches.stop()
            await self.relay.stop()
        finally:
            for listener in self._listeners:
                listener.close()
            await self._main.close(_LAST_WRITES_S)
            await self._admin.cleanup()

    def _idle_s(self) -> float:
        return self.relay.settings.server.read_timeout_s

    def _dial(self) -> Link:
        if self.locator:
            return self.locator.dial()
        connect = asyncio.get_running_loop().create_unix_connection
        return SocketLink().dial(partial(connect, path=str(self._boot.core_path)))


def tune_gc() -> None:
    gc.freeze()  # What has been loaded so far stays, so the collector need not look at it.
    gc.set_threshold(_YOUNG_OBJECTS)


def follow_logging(part: CoreRole | RelayRole) -> None:
    owner = part.locator if isinstance(part, CoreRole) else part.relay
    owner.on_settings.append(lambda settings: configure_logs(settings.logging))

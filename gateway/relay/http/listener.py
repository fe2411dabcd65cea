"""Takes connections from a listening socket that other processes may share."""

import asyncio
import logging
import mmap
import os
import socket
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic

from aiohttp import web
from aiohttp.http import HttpProcessingError

from prefixgate.config.server import MAX_WORKERS
from prefixgate.gateway.errors import shortage_advice
from prefixgate.replicas.health.probe import SHORTAGES
from prefixgate.replicas.tasks import Tasks

_log = logging.getLogger(__name__)

_YIELD_S = 0.003  # For a relay with fewer connections to take the new one.
_SHORTAGE_S = 0.1
_WARN_EVERY_S = 60
_AT_ONCE = 128

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


class ConnectionCounts:
    """How many connections each relay has, in memory that they all map."""

    def __init__(self, descriptor: int, slot: int) -> None:
        self._slot = slot
        self._counts = memoryview(mmap.mmap(descriptor, 0)).cast("I")  # One more; 0 if it is away.

    @staticmethod
    def create() -> int:
        descriptor = os.memfd_create("connections")
        os.ftruncate(descriptor, 4 * (MAX_WORKERS + 1))
        return descriptor

    @property
    def relays(self) -> int:
        return sum(map(bool, self._counts)) or 1

    def set(self, connections: int | None) -> None:
        self._counts[self._slot] = 0 if connections is None else connections + 1

    def has_fewest(self) -> bool:
        return self._counts[self._slot] <= min(filter(None, self._counts), default=0)


class Listener:
    """Left to the kernel, most connections would go to whichever process wakes first."""

    def __init__(
        self,
        listening: socket.socket,
        protocol: Callable[[], asyncio.Protocol],
        tls: ssl.SSLContext | None = None,
        counts: ConnectionCounts | None = None,
    ) -> None:
        self.connections = 0
        self._socket, self._protocol, self._tls, self._counts = listening, protocol, tls, counts
        self._loop = asyncio.get_running_loop()
        self._open = False
        self._warned_at = -float(_WARN_EVERY_S)
        self._handshakes = Tasks()

    def open(self) -> None:
        self._open = True
        self._socket.setblocking(False)
        self.count(0)
        self._listen()

    def close(self) -> None:
        """The socket stays open, and keeps its queue for the others."""
        if self._open:
            self._open = False
            self._loop.remove_reader(self._socket.fileno())
            if self._counts:
                self._counts.set(None)

    def count(self, change: int) -> None:
        """The protocol calls this with 1 once it has its connection, and -1 when that is lost."""
        self.connections += change
        if self._counts and self._open:
            self._counts.set(self.connections)

    def _listen(self) -> None:
        if self._open:
            self._loop.add_reader(self._socket.fileno(), self._on_waiting)

    def _on_waiting(self) -> None:
        if self._counts is None or self._counts.has_fewest():
            self._accept(1)
        else:
            self._pause(_YIELD_S)

    def _pause(self, seconds: float) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._loop.call_later(seconds, self._resume)

    def _resume(self) -> None:
        """If the others have left them waiting, it takes no more than a short burst."""
        self._listen()
        self._accept(_AT_ONCE // (self._counts.relays**2 if self._counts else 1) or 1)

    def _accept(self, most: int) -> None:
        for _ in range(most if self._open else 0):
            try:
                connection, _address = self._socket.accept()
            except OSError as error:
                if error.errno in SHORTAGES:
                    self._wait_out(error)
                return
            self.count(1)
            self._handshakes.start(self._serve(connection))

    def _wait_out(self, error: OSError) -> None:
        self._pause(_SHORTAGE_S)
        if monotonic() >= self._warned_at + _WARN_EVERY_S:
            self._warned_at = monotonic()
            _log.warning(
                "The gateway cannot accept connections just now, so clients are kept waiting: %s.",
                shortage_advice(error),
            )

    async def _serve(self, connection: socket.socket) -> None:
        try:
            with suppress(OSError):  # The client left, or does not speak TLS.
                await self._loop.connect_accepted_socket(self._protocol, connection, ssl=self._tls)
        finally:
            self.count(-1)


class Port(web.Server):
    """One port of a relay, served by aiohttp."""

    def __init__(
        self,
        handler: Handler,
        idle_s: Callable[[], float],
        listening: socket.socket,
        tls: ssl.SSLContext | None = None,
        counts: ConnectionCounts | None = None,
    ) -> None:
        super().__init__(handler, handler_cancellation=True)
        self.listener = Listener(listening, self, tls, counts)
        self._idle_s = idle_s

    def __call__(self) -> web.RequestHandler:
        """Makes a connection's handler, with the time limit that is in force at that moment."""
        return web.RequestHandler(
            self,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            logger=http_log,
            auto_decompress=False,
            # aiohttp counts this from the connection's start too, so it bounds slow headers.
            keepalive_timeout=self._idle_s(),
        )

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        self.listener.count(1)

    def connection_lost(
        self, handler: web.RequestHandler, exc: BaseException | None = None
    ) -> None:
        super().connection_lost(handler, exc)
        self.listener.count(-1)

    async def close(self, last_writes_s: float) -> None:
        self.listener.close()
        self.pre_shutdown()
        await self.shutdown(last_writes_s)


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs a malformed request with its bytes, which may hold a key."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


http_log = logging.getLogger("prefixgate.http")
http_log.addFilter(_is_our_fault)

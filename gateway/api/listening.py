"""Takes connections from a listening socket that other processes may share."""

import asyncio
import logging
import mmap
import os
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from prefixgate.config.server import MAX_WORKERS
from prefixgate.gateway.errors import shortage_advice
from prefixgate.gateway.tasks import Tasks
from prefixgate.replicas.health.probe import SHORTAGES

_log = logging.getLogger(__name__)

_YIELD_S = 0.003  # For a relay with fewer connections to take the new one.
_SHORTAGE_S = 0.1
_WARN_EVERY_S = 60
_AT_ONCE = 128


class Tally:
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
        tally: Tally | None = None,
    ) -> None:
        self.connections = 0
        self._socket, self._protocol, self._tls, self._tally = listening, protocol, tls, tally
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
            if self._tally:
                self._tally.set(None)

    def count(self, change: int) -> None:
        """The protocol calls this with 1 once it has its connection, and -1 when that is lost."""
        self.connections += change
        if self._tally and self._open:
            self._tally.set(self.connections)

    def _listen(self) -> None:
        if self._open:
            self._loop.add_reader(self._socket.fileno(), self._on_waiting)

    def _on_waiting(self) -> None:
        if self._tally is None or self._tally.has_fewest():
            self._accept(1)
        else:
            self._pause(_YIELD_S)

    def _pause(self, seconds: float) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._loop.call_later(seconds, self._resume)

    def _resume(self) -> None:
        """If the others have left them waiting, it takes no more than a short burst."""
        self._listen()
        self._accept(_AT_ONCE // (self._tally.relays**2 if self._tally else 1) or 1)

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
            _log.warning("Clients are kept waiting: %s.", shortage_advice(error))

    async def _serve(self, connection: socket.socket) -> None:
        try:
            with suppress(OSError):  # The client left, or does not speak TLS.
                await self._loop.connect_accepted_socket(self._protocol, connection, ssl=self._tls)
        finally:
            self.count(-1)

"""A client's connection, for as long as its requests are plain."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable, Container
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import cast

from prefixgate.gateway.api.plain.head import MAX_HEAD_BYTES, Head, may_begin_a_head, read_head

_log = logging.getLogger("prefixgate.http")

_BLANK_LINE = b"\r\n\r\n"
# Of requests that are sent before their turn. Beyond it, a client's leaving goes unseen.
_MAX_AHEAD_BYTES = 1 << 19
_LINGER_S = 10  # Closing on a client that is still sending would reset it, and lose its reply.


@dataclass(slots=True)
class Port:
    """What the connections to one port share."""

    paths: Container[str]
    # Answers the connection's present request, and says whether another may follow.
    answer: "Callable[[Head, PlainConnection], Awaitable[bool]]"
    tasks: "dict[PlainConnection, asyncio.Task[None]]" = field(default_factory=dict)

    async def close(self, timeout_s: float) -> None:
        """Waits for the replies under way, then cuts them off."""
        tasks = list(self.tasks.values())
        for connection in self.tasks:
            connection.stop()
        if tasks:
            await asyncio.wait(tasks, timeout=timeout_s)
        for task in tasks:
            task.cancel()


class PlainConnection(asyncio.Protocol):
    """One task answers its requests in turn, and is cancelled if the client leaves."""

    transport: asyncio.Transport
    _timer: asyncio.TimerHandle

    def __init__(
        self, port: Port, successor: Callable[[], asyncio.Protocol], idle_s: float
    ) -> None:
        """`idle_s` bounds the wait for a request and for all its headers."""
        self.length = 0  # Of the present request's body.
        self.missing = 0  # The bytes of it that have yet to come.
        self.writing_paused = False
        self._port, self._successor, self._idle_s = port, successor, idle_s
        self._loop = asyncio.get_running_loop()
        self._head: Head | None = None
        self._pieces: list[bytes | memoryview] = []  # Of the body, not yet taken.
        self._ahead = b""  # What has come of the next request.
        self._idle_since: float | None = monotonic()
        self._waiter: asyncio.Future[None] | None = None
        self._reading_paused = self._stopping = False

    def take_pieces(self) -> list[bytes | memoryview]:
        """What has come of the body since the last call."""
        pieces, self._pieces = self._pieces, []
        return pieces

    def news(self) -> asyncio.Future[None]:
        """Done when bytes have come, or there is room to write again."""
        self._waiter = self._loop.create_future()
        return self._waiter

    async def drain(self, timeout_s: float) -> None:
        """Raises ConnectionError if the client has left or has stopped reading."""
        if self.transport.is_closing():
            raise ConnectionResetError("the client has left")
        try:
            async with asyncio.timeout(timeout_s):
                while self.writing_paused:
                    await self.news()
        except TimeoutError:
            self.transport.abort()
            raise ConnectionResetError("the client stopped reading") from None

    def stop(self) -> None:
        """Closes it after the present request."""
        self._stopping = True
        if self._idle_since is not None:
            self._cancel()
        self._wake()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast("asyncio.Transport", transport)
        if (sock := transport.get_extra_info("socket")) is not None:
            with suppress(OSError):  # The client may have left already.
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
        self._timer = self._loop.call_later(self._idle_s, self._close_if_idle)
        task = self._port.tasks[self] = self._loop.create_task(self._serve())
        task.add_done_callback(self._ended)

    def data_received(self, data: bytes) -> None:
        if self.missing:
            self._note_body(data, 0)
        else:
            self._ahead += data
            if self._idle_since is not None:
                self._begin()
            if len(self._ahead) > _MAX_AHEAD_BYTES and not self._reading_paused:
                self._reading_paused = True
                self.transport.pause_reading()
        self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel()

    def pause_writing(self) -> None:
        self.writing_paused = True

    def resume_writing(self) -> None:
        self.writing_paused = False
        self._wake()

    async def _serve(self) -> None:
        while not self._stopping:
            while self._idle_since is not None:
                if self._ahead and not may_begin_a_head(self._ahead):
                    return self._hand_over()
                await self.news()
            assert self._head is not None
            if not await self._port.answer(self._head, self):
                return await self._linger()
            self._pieces, self._idle_since = [], monotonic()
            if self._ahead:
                self._begin()
                if len(self._ahead) <= _MAX_AHEAD_BYTES:
                    self._resume_reading()
                await asyncio.sleep(0)  # Other connections get a turn between pipelined requests.
        return None

    def _begin(self) -> None:
        """Takes up the next request, if all of its head has come and is plain."""
        data, head = self._ahead, self._head
        if (end := data.find(_BLANK_LINE, 0, MAX_HEAD_BYTES)) < 0:
            return
        text = data[:end]
        if head is None or (length := head.length_in(text)) is None:
            head = self._head = read_head(text, self._port.paths)
            if head is None or (length := head.length_in(text)) is None:
                return
        self.length = self.missing = length
        self._idle_since = None
        self._note_body(data, end + len(_BLANK_LINE))

    def _note_body(self, data: bytes, start: int) -> None:
        end = start + self.missing
        self._pieces.append(memoryview(data)[start:end])
        self._ahead = data[end:]
        self.missing = max(end - len(data), 0)

    async def _linger(self) -> None:
        if self.missing:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LINGER_S):
                    while self.missing and not self._stopping:
                        self._pieces.clear()
                        await self.news()

    def _hand_over(self) -> None:
        if self.transport.is_closing():
            return
        del self._port.tasks[self]
        self._resume_reading()
        successor = self._successor()
        self.transport.set_protocol(successor)
        successor.connection_made(self.transport)
        successor.data_received(self._ahead)

    def _resume_reading(self) -> None:
        if self._reading_paused:
            self._reading_paused = False
            self.transport.resume_reading()

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._timer.cancel()
        self._pieces, self._ahead = [], b""
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, ConnectionError):
            _log.error("A request met a fault after its reply had begun.", exc_info=error)
        if self._port.tasks.pop(self, None):
            self.transport.close()

    def _close_if_idle(self) -> None:
        """One timer outlasts many requests: moving it for each would cost more."""
        idle_s = 0 if self._idle_since is None else monotonic() - self._idle_since
        if idle_s >= self._idle_s:
            self._cancel()
        else:
            self._timer = self._loop.call_later(self._idle_s - idle_s, self._close_if_idle)

    def _cancel(self) -> None:
        if task := self._port.tasks.get(self):
            task.cancel()

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

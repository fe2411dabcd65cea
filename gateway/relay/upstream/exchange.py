"""One request to one replica, and its reply: collected whole, or streamed through an editor."""

import asyncio
from contextlib import suppress
from enum import Enum, auto
from typing import Protocol

from msgspec import Struct

from prefixgate.gateway.body import Pieces
from prefixgate.gateway.relay.upstream.chunks import read_as
from prefixgate.gateway.relay.upstream.connection import Connection, ConnectionPool
from prefixgate.gateway.relay.upstream.editor import Editor
from prefixgate.gateway.relay.upstream.errors import Broken, Headers, Refused, Reply, UpstreamError
from prefixgate.replicas.control.desired import INITIAL

_MAX_HELD_BYTES = 512 << 20  # Of a whole reply, or of a stream since its last event.
_WEIGHTS_CHECK_S = 5


class Flow(Enum):
    """What a sink can ask of its writer."""

    FULL = auto()  # Await `drain` before writing more.
    ENOUGH = auto()  # The reply is whole; what the engine still has to say is not wanted.


class Sink(Protocol):
    """Where a reply goes: a client's socket, a batch's file, or a layer that reframes it.

    It takes one whole reply with `send`, or a stream with `open`, `write` and `close`.
    """

    @property
    def committed(self) -> bool:
        """An event has reached the client. Until then the reply may be started afresh."""

    async def send(self, reply: Reply) -> None: ...

    async def open(self, headers: Headers) -> None: ...

    def write(self, data: bytes) -> Flow | None:
        """Called from the upstream socket's callback, so it must not block."""

    async def drain(self) -> None:
        """Raises ConnectionError if the client has left or has stopped reading."""

    async def close(self) -> None: ...


class Exchange:
    """Collects a whole reply. Cancelling `run` closes the connection."""

    _loop: asyncio.AbstractEventLoop  # It is the connection's, which spares a system call.

    def __init__(self, connections: ConnectionPool) -> None:
        self._connections = connections
        self._connection: Connection | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._ended = False
        self._error: Exception | None = None
        self._status = 0
        self._headers: Headers = []
        self._held: list[bytes] = []
        self._held_bytes = 0

    async def run(self, *request: bytes | memoryview) -> Reply:
        connection = self._connections.reuse() or await self._connect()
        try:
            await self._send(connection, request)
        except Broken as stale:
            if stale.lost or not connection.was_stale:
                raise
            self._ended, self._error = False, None
            try:
                connection = await self._connect()
            except Refused:  # It did not time out, then. It died, perhaps of this request.
                raise Broken(*stale.args) from None
            await self._send(connection, request)
        return Reply(self._status, self._headers, b"".join(self._held))

    def abandon(self, error: UpstreamError | None) -> None:
        if self._connection is not None:
            self._connection.abort()
        if not self._ended:
            self.on_end(error)

    def on_head(self, status: int, headers: Headers) -> None:
        self._status, self._headers = status, headers

    def on_data(self, data: bytes) -> None:
        self._held.append(data)
        self._count(data)

    def on_fault(self, error: Exception) -> None:
        if self._connection is not None:
            self._connection.abort()
        self._finish(error)

    def on_end(self, error: UpstreamError | None) -> None:
        self._finish(error)

    async def _connect(self) -> Connection:
        connection = await self._connections.connect()
        if not self._connections.checks_weights:
            return connection
        await _WeightsCheck(self._connections).run_on(connection)
        return self._connections.reuse() or await self._connections.connect()

    def _finish(self, error: Exception | None) -> None:
        self._connection = None
        self._ended, self._error = True, error
        self._wake()

    async def _send(self, connection: Connection, request: Pieces) -> None:
        self._connection, self._loop = connection, connection.loop
        try:
            if not self._ended:
                connection.send(request, self)
            await self._follow()
        finally:
            if self._connection is not None:
                self._connection.abort()
                self._connection = None
        if self._error is not None:
            raise self._error

    async def _follow(self) -> None:
        if not self._ended:
            await self._sleep()

    def _count(self, data: bytes) -> None:
        self._held_bytes += len(data)
        if self._held_bytes > _MAX_HELD_BYTES:
            self.abandon(Broken(f"The engine sent over {_MAX_HELD_BYTES >> 20} MiB in one piece."))

    def _sleep(self) -> asyncio.Future[None]:
        self._waiter = self._loop.create_future()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)


class _WeightInfo(Struct):
    weight_version: object = None


class _WeightsCheck(Exchange):
    """Finds out whether an engine has restarted, and so is back at the weights it began with.

    The core would only notice at its next health check. No connection outlives a restart, so it is
    enough to ask on each new one. Any other answer may come from an update that is under way.
    """

    _restarted = False

    async def run_on(self, connection: Connection) -> None:
        """Raises Refused if it has restarted. Otherwise the connection is left in its pool."""
        head = self._connections.head("GET", "/weight_info", 0)
        with suppress(TimeoutError, Broken):  # An engine that has just started answers at once.
            async with asyncio.timeout(_WEIGHTS_CHECK_S):
                await self._send(connection, (head,))
        if self._restarted:
            raise Refused("The engine has restarted, and no longer has its model's weights.")

    def on_end(self, error: UpstreamError | None) -> None:
        info = read_as(_WeightInfo, b"".join(self._held))
        self._restarted = info is not None and info.weight_version == INITIAL
        if self._restarted and self._connection is not None:
            self._connection.abort()  # This cannot wait, or another request might take it.
        super().on_end(error)


class StreamObserver(Protocol):
    def first_event(self) -> None: ...

    def reply_headers(self) -> Headers: ...


class StreamingExchange(Exchange):
    """Streams the reply if it is a stream. Its task wakes only at the start, at the end, and
    while the client is slow; the chunks in between go from socket to socket in `on_data`."""

    def __init__(
        self, connections: ConnectionPool, editor: Editor, sink: Sink, observer: StreamObserver
    ) -> None:
        super().__init__(connections)
        self.streamed = False
        self.enough = False  # The sink ended the stream early.
        self._editor = editor
        self._sink = sink
        self._observer = observer
        self._open = False
        self._paused = False
        self._begun = False

    @property
    def expects_events(self) -> bool:
        """The stream has begun and is being read, so a long silence is the replica's fault."""
        return self._begun and not self._paused

    def on_head(self, status: int, headers: Headers) -> None:
        self._status, self._headers = status, headers
        self.streamed = is_stream(status, headers)

    def on_data(self, data: bytes) -> None:
        editor = self._editor
        if self._open and (edited := editor.quickly(data)):
            self._held_bytes = 0
            if flow := self._sink.write(edited):
                self._obey(flow)
            if not self._begun:
                self._see_if_begun()
            return
        if not self.streamed:
            super().on_data(data)
            return
        if edited := editor.feed(data):
            self._held_bytes = 0
            self._emit(edited)
        else:
            self._count(data)
        if not self._begun:
            self._see_if_begun()
        if editor.failure is not None:
            self.abandon(editor.failure)

    def on_end(self, error: UpstreamError | None) -> None:
        editor = self._editor
        if self.streamed and not self.enough:
            self._connection = None  # It may be back in its pool, where a fault must leave it.
            ending = b"" if error else editor.flush()
            if editor.complete:
                ending, error = ending + editor.close(), None
            elif error is None:
                error = editor.failure or Broken(
                    "The engine ended its stream with no finish reason."
                )
            self._ended = True
            if ending:
                self._emit(ending)
        super().on_end(error)

    async def _follow(self) -> None:
        while True:
            if self.streamed and self._held and self._error is None:
                await self._sink.open(self._headers + self._observer.reply_headers())
                self._open = True
                held, self._held = self._held, []
                self._emit(b"".join(held))
            elif self._ended:
                return
            elif self._paused:
                await self._sink.drain()
                self._paused = False
                if self._connection is not None:
                    self._connection.transport.resume_reading()
            else:
                await self._sleep()

    def _emit(self, data: bytes) -> None:
        if not self._open:
            self._held.append(data)
            self._wake()
        elif flow := self._sink.write(data):
            self._obey(flow)

    def _obey(self, flow: Flow) -> None:
        if flow is Flow.ENOUGH:
            self.enough = True
            self.abandon(None)
        elif self._connection is not None:
            self._paused = True
            self._connection.transport.pause_reading()
            self._wake()

    def _see_if_begun(self) -> None:
        if self._editor.reply_state.events:
            self._begun = True
            self._observer.first_event()


def is_stream(status: int, headers: Headers) -> bool:
    return status == 200 and dict(headers).get("content-type", "").startswith("text/event-stream")


async def fetch(
    connections: ConnectionPool,
    path: str,
    body: bytes | None,
    timeout_s: float,
    headers: bytes = b"",
) -> Reply:
    """A call of the gateway's own: a POST, or without a body a GET. May raise TimeoutError."""
    head = connections.head("GET" if body is None else "POST", path, len(body or b""), headers)
    async with asyncio.timeout(timeout_s):
        return await Exchange(connections).run(head, body or b"")

"""A client's connection as a `Sink`.

aiohttp writes the headers and the end of a stream. The chunks between go straight to the
transport, because its own `write` must be awaited, and we write from a socket's callback.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from http import HTTPStatus
from time import monotonic
from typing import Any

from aiohttp import HttpVersion11, web

from prefixgate.config.server import ServerSettings
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.relay.attempt import headers_of
from prefixgate.gateway.relay.editors.blocks import MessagesEditor
from prefixgate.gateway.relay.editors.responses import ResponsesEditor
from prefixgate.gateway.relay.progress import Progress
from prefixgate.gateway.relay.upstream.chunks import read_as
from prefixgate.gateway.relay.upstream.editor import Editor
from prefixgate.gateway.relay.upstream.errors import Headers, Reply
from prefixgate.gateway.relay.upstream.exchange import Flow
from prefixgate.gateway.relay.upstream.sse import DONE, EVENTS_TYPE, WEIGHTS, mark_of
from prefixgate.gateway.routes import MESSAGES, RESPONSES
from prefixgate.replicas.tasks import Tasks

_ERRORS = frozenset(status for status in HTTPStatus if status >= 400)

_UNPAUSED_BYTES = 1 << 16  # A transport takes this much without making its writer wait.
_UNBUFFERED = ("x-accel-buffering", "no")  # Else nginx collects a stream's events.

_LOOKS = 8  # How often the streams are looked at in each `keepalive_s`.


def as_event(reply: Reply, path: str) -> bytes:
    """Turn an error reply into an event, for a client that has already had a stream's headers."""
    status = reply.status if reply.status in _ERRORS else 502
    match read_as(dict[str, Any], reply.body):
        case {"error": {"message": str(message), "param": str(param)}}:
            error = ApiError(status, message, param=param)
        case {"error": {"message": str(message)}}:
            error = ApiError(status, message)
        case _:
            error = ApiError(status, f"The replica answered {reply.status}, with no stream.")
    if path == MESSAGES.path:
        return MessagesEditor().fail(error)
    if path == RESPONSES.path:
        return ResponsesEditor().fail(error)
    return Editor().fail(error) + DONE


class HttpSink:
    def __init__(
        self,
        request: web.BaseRequest,
        headers: Headers,
        write_timeout_s: float,
        is_last: Callable[[], bool],
    ) -> None:
        """`is_last` tells whether the reply should say that the connection closes after it."""
        self._is_last = is_last
        self.committed = False
        self.response: web.StreamResponse | None = None
        self._request = request
        self.headers = headers  # These go on any reply.
        self._write_timeout_s = write_timeout_s
        self._protocol = request.protocol
        self._chunked = request.version >= HttpVersion11
        self._streams = False  # The headers of a stream have gone out.
        self._wrote = False
        self._wrote_at = monotonic()

    @property
    def status(self) -> int | None:
        return None if self.response is None else self.response.status

    async def send(self, reply: Reply) -> None:
        if self._streams:
            self.write(as_event(reply, self._request.path))
            return
        headers = reply.headers + self.headers
        self.response = web.Response(status=reply.status, body=reply.body, headers=headers)
        if self._is_last():
            self.response.force_close()
        if len(reply.body) > _UNPAUSED_BYTES:  # aiohttp would wait for the client for ever.
            await self.response.prepare(self._request)
            await self._in_time(self.response.write_eof())

    async def open(self, headers: Headers) -> None:
        self.committed = True
        if self._streams:  # A keep-alive has sent headers already.
            self.write(b"".join(mark_of(each) for each in headers if each[0] == WEIGHTS))
        await self._start_stream(headers)

    def silent_s(self) -> float:
        """Return the time since the last write. Writes are only timed when this is called."""
        if self._wrote:
            self._wrote, self._wrote_at = False, monotonic()
        return monotonic() - self._wrote_at

    async def keep_alive(self, headers: Headers) -> None:
        """Unlike an event, this leaves the request free to be started afresh."""
        if self._streams or self.response is None:
            await self._start_stream([EVENTS_TYPE, *headers])
            self.write(b": keep-alive\n\n")
            self._wrote, self._wrote_at = False, monotonic()

    def write(self, data: bytes) -> Flow | None:
        self._wrote = True
        transport = self._protocol.transport
        if transport is None or transport.is_closing():
            return Flow.FULL
        if data:
            transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._chunked else data)
        # Asking the transport first is quicker, and its buffer is nearly always empty.
        is_full = transport.get_write_buffer_size() and self._protocol.writing_paused
        return Flow.FULL if is_full else None

    async def drain(self) -> None:
        transport = self._protocol.transport
        if transport is None or transport.is_closing():
            raise ConnectionResetError("the client has left")
        await self._in_time(self._request.writer.drain())

    async def close(self) -> None:
        """aiohttp ends the stream when the handler returns."""

    async def _start_stream(self, headers: Headers) -> None:
        if not self._streams:
            self._streams = True
            ours = [] if _UNBUFFERED in headers else [_UNBUFFERED]
            self.response = web.StreamResponse(headers=headers + self.headers + ours)
            if self._is_last():
                self.response.force_close()
            await self.response.prepare(self._request)

    async def _in_time(self, writing: Awaitable[None]) -> None:
        try:
            async with asyncio.timeout(self._write_timeout_s):
                await writing
        except TimeoutError:
            if transport := self._protocol.transport:
                transport.abort()
            raise ConnectionResetError("the client stopped reading") from None


class KeepAlive:
    """Keeps silent streams open through proxies, with comments that clients ignore.

    One task looks at all streams in turn, so a chunk pays for no timer.
    """

    def __init__(self, settings: Callable[[], ServerSettings]) -> None:
        self._settings = settings
        self._streams: dict[HttpSink, Sequence[Progress]] = {}
        self._tasks = Tasks()
        self._looking = False

    @contextmanager
    def watching(self, sink: HttpSink, parts: Sequence[Progress]) -> Iterator[None]:
        self._streams[sink] = parts
        if not self._looking:
            self._looking = True
            self._tasks.start(self._look())
        try:
            yield
        finally:
            del self._streams[sink]

    async def _look(self) -> None:
        while self._streams:
            settings = self._settings()
            await asyncio.sleep(min(settings.keepalive_s / _LOOKS or 1, 1))
            for sink, parts in list(self._streams.items()) if settings.keepalive_s else ():
                if sink in self._streams and sink.silent_s() >= settings.keepalive_s:
                    placed = (headers_of(it.grant, it.model or "") for it in parts if it.grant)
                    if (headers := next(placed, [])) or settings.keepalive_in_queue:
                        with suppress(ConnectionError):
                            await sink.keep_alive(headers)
        self._looking = False

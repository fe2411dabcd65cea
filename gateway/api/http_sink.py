"""A client's connection as a `Sink`.

aiohttp writes the headers and the end of a stream. The chunks between go straight to the
transport, because its own `write` must be awaited, and we write from a socket's callback.
"""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic

from aiohttp import HttpVersion11, web

from prefixgate.gateway.relay.editors.errors import as_event
from prefixgate.gateway.relay.failures import Headers, Reply
from prefixgate.gateway.relay.sink import Flow
from prefixgate.gateway.relay.sse import WEIGHTS, mark_of

_UNPAUSED_BYTES = 1 << 16  # A transport takes this much without making its writer wait.
_EVENTS = ("content-type", "text/event-stream; charset=utf-8")
_UNBUFFERED = ("x-accel-buffering", "no")  # Else nginx collects a stream's events.


class HttpSink:
    def __init__(
        self,
        request: web.BaseRequest,
        headers: Headers,
        write_timeout_s: float,
        is_last: Callable[[], bool],
    ) -> None:
        """`is_last`: whether the reply should say that the connection closes after it."""
        self._is_last = is_last
        self.committed = False
        self.response: web.StreamResponse | None = None
        self._request = request
        self.headers = headers  # Of any reply.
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
        """As exact as the times at which it is asked."""
        if self._wrote:
            self._wrote, self._wrote_at = False, monotonic()
        return monotonic() - self._wrote_at

    async def keep_alive(self, headers: Headers) -> None:
        """Unlike an event, this leaves the request free to be started afresh."""
        if self._streams or self.response is None:
            await self._start_stream([_EVENTS, *headers])
            self.write(b": keep-alive\n\n")
            self._wrote, self._wrote_at = False, monotonic()

    def write(self, data: bytes) -> Flow | None:
        self._wrote = True
        transport = self._protocol.transport
        if transport is None or transport.is_closing():
            return Flow.FULL
        if data:
            transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._chunked else data)
        return Flow.FULL if self._protocol.writing_paused else None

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

"""A plain connection as a `Sink`. It writes the same headers as aiohttp does."""

from email.utils import formatdate
from functools import lru_cache
from http.client import responses
from time import time

from aiohttp.http import SERVER_SOFTWARE

from prefixgate.gateway.api.plain.connection import PlainConnection
from prefixgate.gateway.relay.failures import Headers, Reply
from prefixgate.gateway.relay.sink import Flow

_UNPAUSED_BYTES = 1 << 16  # A transport takes this much without making its writer wait.
_BODILESS = (204, 304)


class PlainSink:
    __slots__ = ("_begun", "_connection", "_headers", "_reply", "_timeout_s", "committed", "status")

    def __init__(
        self, connection: PlainConnection, headers: Headers, write_timeout_s: float
    ) -> None:
        self.committed = False
        self.status: int | None = None
        self._connection = connection
        self._headers = headers
        self._timeout_s = write_timeout_s
        self._reply: Reply | None = None  # It waits for `finish`, which knows if it is the last.
        self._begun = False

    async def send(self, reply: Reply) -> None:
        if self._begun:
            raise ConnectionResetError("another reply has begun")
        self.status = reply.status
        if len(reply.body) <= _UNPAUSED_BYTES:
            self._reply = reply
        else:
            self._write_whole(reply, "")
            await self.drain()

    async def open(self, headers: Headers) -> None:
        self.status, self.committed = 200, True
        self._begin(200, headers, "Transfer-Encoding: chunked\r\n", b"")

    def write(self, data: bytes) -> Flow | None:
        connection = self._connection
        transport = connection.transport
        if transport.is_closing():
            return Flow.FULL
        if data:
            transport.write(b"%x\r\n%b\r\n" % (len(data), data))
        return Flow.FULL if connection.writing_paused else None

    async def drain(self) -> None:
        await self._connection.drain(self._timeout_s)

    async def close(self) -> None:
        """The stream ends with `finish`."""

    def finish(self, *, say_last: bool) -> None:
        """`say_last`: tell the client that the connection will close, if there is still time."""
        if self._reply is not None:
            self._write_whole(self._reply, "Connection: close\r\n" if say_last else "")
        elif self.committed and not self._connection.transport.is_closing():
            self._connection.transport.write(b"0\r\n\r\n")

    def _write_whole(self, reply: Reply, more: str) -> None:
        status, headers, body = reply
        if status in _BODILESS:
            self._begin(status, headers, more, b"")
        else:
            self._begin(status, headers, f"Content-Length: {len(body)}\r\n{more}", body)

    def _begin(self, status: int, headers: Headers, more: str, body: bytes) -> None:
        self._begun, self._reply = True, None
        transport = self._connection.transport
        if transport.is_closing():
            raise ConnectionResetError("the client has left")
        lines = "\r\n".join(map(": ".join, headers + self._headers))
        transport.write(f"{_opening(status, int(time()))}{lines}\r\n{more}\r\n".encode() + body)


@lru_cache(maxsize=16)
def _opening(status: int, second: int) -> str:
    return (
        f"HTTP/1.1 {status} {responses.get(status, '')}\r\n"
        f"Date: {formatdate(second, usegmt=True)}\r\nServer: {SERVER_SOFTWARE}\r\n"
    )

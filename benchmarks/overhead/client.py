"""A client that is light enough to share a core with the engines. It checks every reply."""

import asyncio
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, cast

from httptools import HttpResponseParser
from yarl import URL

from benchmarks.bench.processes import HOST, BenchError
from prefixgate.loadtest.client.reply import CHAT

_HEAD = (
    f"POST {CHAT} HTTP/1.1\r\nHost: {HOST}\r\nAccept: application/json\r\nUser-Agent: bench\r\n"
    "Content-Type: application/json\r\nContent-Length: %d\r\n\r\n"
).encode()
_USAGE = re.compile(rb'"prompt_tokens":(\d+).*?"cached_tokens":(\d+)')


@dataclass(slots=True)
class Tally:
    seconds: list[float] = field(default_factory=list)  # Of each request.
    prompt_tokens: int = 0
    cached_tokens: int = 0


class _Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self._reply: asyncio.Future[int] | None = None
        self._on_data: Callable[[bytes], object] = len
        self._parser = HttpResponseParser(cast("Any", self))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast("asyncio.Transport", transport)

    def post(self, body: bytes, on_data: Callable[[bytes], object]) -> asyncio.Future[int]:
        """The reply's status, once it has ended; 0 if the connection has."""
        self._reply, self._on_data = asyncio.get_running_loop().create_future(), on_data
        self.transport.writelines((_HEAD % len(body), body))
        return self._reply

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, data: bytes) -> None:
        self._on_data(data)

    def on_message_complete(self) -> None:
        self._end(self._parser.get_status_code())

    def connection_lost(self, exc: Exception | None) -> None:
        self._end(0)

    def _end(self, status: int) -> None:
        if self._reply is not None and not self._reply.done():
            self._reply.set_result(status)


class Client:
    def __init__(self, name: str, url: str) -> None:
        self._name, self._port = name, URL(url).port or 0
        self._idle: list[_Connection] = []

    async def post(self, body: bytes, watch: Callable[[bytes], None] | None = None) -> bytes:
        """The whole reply. `watch` sees each piece of it as it comes."""
        pieces: list[bytes] = []

        def note(data: bytes) -> None:
            pieces.append(data)
            if watch:
                watch(data)

        connection = await self._connection()
        try:
            status = await connection.post(body, note)
        except asyncio.CancelledError:
            connection.transport.abort()
            raise
        self._idle.append(connection)
        reply = b"".join(pieces)
        if status != 200 or b'"finish_reason":"length"' not in reply:
            said = reply[-300:].decode(errors="replace")
            raise BenchError(f"{self._name} failed a request with status {status}: {said}")
        return reply

    async def send(self, bodies: Iterator[bytes], at_once: int, tally: Tally) -> None:
        async def work() -> None:
            for body in bodies:
                began = monotonic()
                reply = await self.post(body)
                tally.seconds.append(monotonic() - began)
                if usage := _USAGE.search(reply):
                    tally.prompt_tokens += int(usage[1])
                    tally.cached_tokens += int(usage[2])

        await asyncio.gather(*(work() for _ in range(at_once)))

    def close(self) -> None:
        while self._idle:
            self._idle.pop().transport.close()

    async def _connection(self) -> _Connection:
        while self._idle:
            if not (connection := self._idle.pop()).transport.is_closing():
                return connection
        loop = asyncio.get_running_loop()
        return (await loop.create_connection(_Connection, HOST, self._port))[1]

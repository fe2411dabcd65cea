"""A GET over plain HTTP on a kept connection, for the checks of a large fleet.

httpx takes several times as long. This has no verdicts: on any trouble, the caller asks httpx.
"""

import asyncio
import re
from typing import Any, cast

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

_IDLE_S = 4  # Below the 5 s after which vLLM closes an idle connection.
_PLAIN_URL = re.compile(r"http://(([\w.-]+):(\d{1,5}))((?:/[\w-]+)*)", re.ASCII)

Answer = tuple[int, bytes]  # The status and the body.


class _Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, max_bytes: int) -> None:
        self.timer: asyncio.TimerHandle | None = None
        self._max_bytes = self._room = max_bytes
        self._answer: asyncio.Future[Answer | None] | None = None
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self._parser: HttpResponseParser | None = HttpResponseParser(cast("Any", self))

    def ask(self, request: bytes) -> asyncio.Future[Answer | None]:
        self._answer, self._room = asyncio.get_running_loop().create_future(), self._max_bytes
        self.transport.write(request)
        return self._answer

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast("asyncio.Transport", transport)

    def data_received(self, data: bytes) -> None:
        self._room -= len(data)
        if self._parser is None or self._answer is None or self._answer.done() or self._room < 0:
            return self.transport.abort()
        try:
            return self._parser.feed_data(data)
        except (HttpParserError, HttpParserUpgrade):
            return self.transport.abort()

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"content-encoding":
            raise HttpParserError("an encoded reply")

    def on_message_complete(self) -> None:
        assert self._parser is not None
        status, body = self._parser.get_status_code(), b"".join(self._pieces)
        self._pieces.clear()
        if status >= 200:
            self._end((status, body))
            if not self._parser.should_keep_alive():
                self.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._parser = None  # It refers back to us, which would leave work for the collector.
        self._end(None)

    def _end(self, answer: Answer | None) -> None:
        if self._answer is not None and not self._answer.done():
            self._answer.set_result(answer)


class QuickGet:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._idle: dict[str, _Connection] = {}

    async def get(self, url: str, path: str, key: str | None) -> Answer | None:
        """None if the address is not a plain one, or no whole reply came."""
        plain = _PLAIN_URL.fullmatch(url)
        if plain is None or (key and not (key.isascii() and key.isprintable())):
            return None
        address, host, port, base = plain.groups()
        connection = self._take(url) or await self._connect(host, int(port))
        if connection is None:
            return None
        headers = f"Host: {address}\r\nAccept: */*\r\nUser-Agent: prefixgate\r\n"
        if key:
            headers += f"Authorization: Bearer {key}\r\n"
        request = f"GET {base}{path} HTTP/1.1\r\n{headers}\r\n"
        answer = None
        try:
            answer = await connection.ask(request.encode())
        finally:
            if answer is None or url in self._idle:
                connection.transport.abort()
            else:
                self._idle[url] = connection
                connection.timer = asyncio.get_running_loop().call_later(_IDLE_S, self._drop, url)
        return answer

    def close(self) -> None:
        for url in list(self._idle):
            self._drop(url)

    async def _connect(self, host: str, port: int) -> _Connection | None:
        loop = asyncio.get_running_loop()
        try:
            return (await loop.create_connection(self._new_connection, host, port))[1]
        except (OSError, OverflowError, UnicodeError):
            return None

    def _new_connection(self) -> _Connection:
        return _Connection(self._max_bytes)

    def _take(self, url: str) -> _Connection | None:
        connection = self._idle.pop(url, None)
        if connection and connection.timer:
            connection.timer.cancel()
        return None if connection is None or connection.transport.is_closing() else connection

    def _drop(self, url: str) -> None:
        if connection := self._take(url):
            connection.transport.abort()

"""Keep-alive HTTP/1.1 connections to replicas, which hand each piece of a reply to a callback.

A general client wakes a task for every chunk, which costs more than all else that the gateway
does with it. Here the socket's own callback carries the chunk to the client.
"""

import asyncio
from collections import deque
from time import monotonic
from typing import Any, Protocol, cast

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser
from yarl import URL

from prefixgate.config.models import names_version
from prefixgate.gateway.body import Pieces
from prefixgate.gateway.errors import shortage_advice
from prefixgate.gateway.relay.upstream.errors import JSON_TYPE, Broken, Headers, Refused, Shortage
from prefixgate.replicas.health.probe import SHORTAGES, client_tls

IDLE_S = 4  # Below the 5 s after which vLLM closes an idle connection.
_CONNECT_S = 10
_FRAMING = (b"content-length", b"transfer-encoding")
_NOT_RELAYED = frozenset(
    (*_FRAMING, b"connection", b"keep-alive", b"trailer", b"upgrade", b"date", b"server"),
) | {
    b"x-request-id",
    b"request-id",
    b"x-prefixgate-replica",
    b"x-prefixgate-match",
    b"x-prefixgate-session",
    b"x-prefixgate-model",
}
# A hosted API's other headers concern the operator's account, or that API's own site.
_ABOUT_THE_REPLY = frozenset(
    ("content-type", "content-encoding", "retry-after", "retry-after-ms", "x-should-retry")
)


class Receiver(Protocol):
    def on_head(self, status: int, headers: Headers) -> None:
        """`headers` are those that may be relayed, their names in lower case."""

    def on_data(self, data: bytes) -> None: ...

    def on_end(self, error: Broken | None) -> None:
        """This is called once, unless the receiver has called `Connection.abort`."""

    def on_fault(self, error: Exception) -> None:
        """`on_data` or `on_end` has raised, which is the gateway's fault and not the replica's."""


class Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, connections: "ConnectionPool") -> None:
        self.loop = asyncio.get_running_loop()
        self.idle_since = 0.0  # Zero until it has carried a reply.
        self._connections = connections
        self._receiver: Receiver | None = None
        self._headers: Headers = []
        self._pieces: list[bytes] = []
        self._answered = self._framed = self._ends_at_close = False
        self._complete = self._reusable = False
        self.on_body = self._pieces.append
        self._parser: HttpResponseParser | None = HttpResponseParser(cast("Any", self))

    @property
    def was_stale(self) -> bool:
        """It was kept alive, and closed before any reply: most likely it had just timed out."""
        return self._parser is None and bool(self.idle_since) and not self._answered

    def send(self, request: Pieces, receiver: Receiver) -> None:
        self._receiver = receiver
        self._answered = self._framed = self._complete = False
        if self.transport.is_closing():
            self._end(Broken("The engine closed the connection at once."))
        else:
            self.transport.writelines(request)

    def abort(self) -> None:
        """Closing the connection is what makes the engine drop the request."""
        self._receiver = None
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast("asyncio.Transport", transport)

    def data_received(self, data: bytes) -> None:
        if self._receiver is None or self._parser is None:
            self.transport.abort()
            return
        self._answered, error = True, None
        try:
            self._parser.feed_data(data)
        except (HttpParserError, HttpParserUpgrade) as cause:
            error = Broken(f"The engine sent a reply that is not HTTP ({cause}).")
        if pieces := self._pieces:
            body = b"".join(pieces)
            pieces.clear()
            receiver = self._receiver
            try:
                receiver.on_data(body)
            except Exception as fault:  # noqa: BLE001  The request's task raises it again.
                receiver.on_fault(fault)
        if self._complete or error:
            self._reusable &= error is None
            self._end(None if self._complete else error)

    def connection_lost(self, exc: Exception | None) -> None:
        self._parser = None  # It refers back to us, which would leave work for the collector.
        self._reusable = False
        if self._ends_at_close and exc is None:
            self._end(None)
        elif self.was_stale:
            self._end(Broken("The engine closed the connection without a reply."))
        else:
            self._end(Broken("The engine closed the connection before the end of its reply."))

    def on_message_begin(self) -> None:
        if self._complete:
            raise HttpParserError("a second reply to one request")

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name not in _NOT_RELAYED:
            self._headers.append((name.decode("latin-1"), value.decode("latin-1")))
        elif name in _FRAMING:
            self._framed = True

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        headers, self._headers = self._headers, []
        if self._connections.openai:
            headers = [header for header in headers if header[0] in _ABOUT_THE_REPLY]
        status = self._parser.get_status_code()
        if status >= 200 and self._receiver is not None:
            self._ends_at_close = not self._framed
            self._reusable = self._parser.should_keep_alive()
            self._receiver.on_head(status, headers)

    def on_message_complete(self) -> None:
        assert self._parser is not None
        self._complete = self._parser.get_status_code() >= 200

    def _end(self, error: Broken | None) -> None:
        receiver, self._receiver = self._receiver, None
        if receiver is None:
            return
        if error is None and self._reusable and not self.transport.get_write_buffer_size():
            self._connections.keep(self)
        else:
            self.transport.abort()
        try:
            receiver.on_end(error)
        except Exception as fault:  # noqa: BLE001  The request's task raises it again.
            receiver.on_fault(fault)


class ConnectionPool:
    """One replica's address and its idle connections. There is no cap on open ones."""

    def __init__(self, url: str, api_key: str | None, *, openai: bool = False) -> None:
        self.openai = openai
        # The engine has been given weights that it would lose if it restarted without our notice.
        self.checks_weights = False
        self._url = URL(url)
        self._base = self._url.raw_path.rstrip("/")
        self._own_version = openai and names_version(url)
        self._headers = f"Host: {self._url.host_port_subcomponent}\r\n"
        if api_key:
            self._headers += f"Authorization: Bearer {api_key}\r\n"
        self._idle: deque[Connection] = deque()
        self._closed = False

    def head(
        self, method: str, path: str, length: int, headers: bytes = b"", kind: str = JSON_TYPE[1]
    ) -> bytes:
        if self._own_version and path.startswith("/v1/"):
            path = path.removeprefix("/v1")
        start = (
            f"{method} {self._base}{path} HTTP/1.1\r\n{self._headers}"
            f"Content-Type: {kind}\r\nContent-Length: {length}\r\n"
        )
        return b"%b%b\r\n" % (start.encode(), headers)

    def reuse(self) -> Connection | None:
        while self._idle:
            connection = self._idle.pop()
            if not connection.transport.is_closing():
                if monotonic() - connection.idle_since < IDLE_S:
                    return connection
                connection.transport.close()
        return None

    async def connect(self) -> Connection:
        tls = client_tls() if self._url.scheme == "https" else None
        try:
            async with asyncio.timeout(_CONNECT_S):
                _, connection = await asyncio.get_running_loop().create_connection(
                    lambda: Connection(self), self._url.raw_host or "", self._url.port or 0, ssl=tls
                )
        except OSError as error:
            if error.errno in SHORTAGES:
                raise Shortage(f"The engine was not called: {shortage_advice(error)}.") from error
            raise Refused(f"The engine could not be reached ({error or 'timed out'}).") from error
        return connection

    def keep(self, connection: Connection) -> None:
        if self._closed:
            connection.transport.close()
            return
        connection.idle_since = monotonic()
        connection.transport.resume_reading()
        self._idle.append(connection)

    def close_idle(self, older_than_s: float = IDLE_S) -> None:
        while self._idle and monotonic() - self._idle[0].idle_since >= older_than_s:
            self._idle.popleft().transport.close()

    def close(self) -> None:
        """Replies under way still finish."""
        self._closed = True
        self.close_idle(0)

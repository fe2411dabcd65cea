"""A small HTTP/1.1 server on httptools.

A web framework would double the start-up time, wake a task for every chunk, and hide the socket
that faults must reset.
"""

import asyncio
import socket
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from http.client import responses
from typing import cast

import httptools

JSON = "application/json"
_MAX_REQUEST_BYTES = 2**28


@dataclass(slots=True, eq=False)
class HttpExchange:
    """A request and the means to answer it. Once it is over, writing to it does nothing."""

    connection: "ServerConnection"
    method: str = ""
    target: str = ""
    headers: dict[str, str] = field(default_factory=dict)  # Names are in lower case.
    body: bytes = b""
    over: bool = False
    client_left: bool = False
    on_leave: Callable[[], None] | None = None
    _unsent: list[bytes] = field(default_factory=list)

    def respond(self, status: int, body: bytes = b"", kind: str = JSON, extra: str = "") -> None:
        """`extra` is further header lines."""
        typed = f"content-type: {kind}\r\n" if body else ""
        self._unsent += _head(status, f"{extra}content-length: {len(body)}\r\n{typed}"), body
        self._end()

    def start_stream(self) -> None:
        lines = "content-type: text/event-stream; charset=utf-8\r\ntransfer-encoding: chunked\r\n"
        self._unsent.append(_head(200, lines))
        self.flush()

    def send_event(self, event: bytes) -> None:
        """It leaves with the next `flush`."""
        if event:
            self._unsent.append(b"%x\r\n%b\r\n" % (len(event), event))

    def end_stream(self) -> None:
        self._unsent.append(b"0\r\n\r\n")
        self._end()

    def flush(self) -> None:
        if self._unsent and not self.over:
            self.connection.write(b"".join(self._unsent))
        self._unsent.clear()

    def drop(self, *, reset: bool) -> None:
        self.flush()
        self.over = True
        self.connection.close(reset=reset)

    def _end(self) -> None:
        self.flush()
        if not self.over:
            self.over, self.on_leave = True, None
            self.connection.rest()


class ServerConnection(asyncio.Protocol):
    """It is among `peers`, and can be closed, a turn of the loop before it has its transport."""

    def __init__(
        self,
        handle: Callable[[HttpExchange], None],
        keep_alive_s: float,
        peers: set["ServerConnection"],
    ) -> None:
        self._handle = handle
        self._keep_alive_s = keep_alive_s
        self._peers = peers
        self._parser = httptools.HttpRequestParser(self)
        self._incoming = HttpExchange(self)
        self._body: list[bytes] = []
        self._received = 0  # Bytes of the incoming request.
        self._current: HttpExchange | None = None
        self._keep_alive = True
        self._idle: asyncio.TimerHandle | None = None
        self._transport: asyncio.Transport | None = None
        self._closed = False
        peers.add(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self._closed:
            transport.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._peers.discard(self)
        self._stop_idling()
        if (exchange := self._current) and not exchange.over:
            exchange.over = exchange.client_left = True
            if exchange.on_leave:
                exchange.on_leave()

    def data_received(self, data: bytes) -> None:
        self._stop_idling()
        self._received += len(data)
        if self._received > _MAX_REQUEST_BYTES:
            self._refuse(413, b"The simulated engine takes requests of up to 256 MiB.")
            return
        busy = self._current
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._refuse(400, b"Invalid HTTP request received.")
            return
        if self._current is not None and self._current is not busy:
            self._handle(self._current)

    def on_url(self, url: bytes) -> None:
        self._incoming.target += url.decode("latin-1")

    def on_header(self, name: bytes, value: bytes) -> None:
        self._incoming.headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        if self._incoming.headers.get("expect") == "100-continue":
            self.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, data: bytes) -> None:
        self._body.append(data)

    def on_message_complete(self) -> None:
        exchange, self._incoming = self._incoming, HttpExchange(self)
        exchange.method, exchange.body = self._parser.get_method().decode(), b"".join(self._body)
        self._body, self._received = [], 0
        if self._current is None:
            self._current, self._keep_alive = exchange, self._parser.should_keep_alive()
        else:  # Pipelined: closing after the first reply tells the client to send it again.
            self._keep_alive = False

    def write(self, data: bytes) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(data)

    def rest(self) -> None:
        """Wait for the next request."""
        self._current = None
        if self._keep_alive:
            self._idle = asyncio.get_running_loop().call_later(self._keep_alive_s, self.close)
        else:
            self.close()

    def close(self, *, reset: bool = False) -> None:
        self._closed = True
        if self._transport is None or self._transport.is_closing():
            return
        if reset:
            no_linger = struct.pack("ii", 1, 0)
            raw = self._transport.get_extra_info("socket")
            raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
        self._transport.close()

    def _refuse(self, status: int, reason: bytes) -> None:
        self.write(_head(status, f"content-length: {len(reason)}\r\n") + reason)
        self.close()

    def _stop_idling(self) -> None:
        if self._idle:
            self._idle.cancel()
            self._idle = None


def _head(status: int, lines: str) -> bytes:
    reason = responses.get(status, "")
    return f"HTTP/1.1 {status} {reason}\r\nserver: prefixgate-simulated\r\n{lines}\r\n".encode()

"""One end of a link, on its two transports: a direct call, or msgpack frames on a socket."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any, cast

import msgspec

from prefixgate.gateway.link.messages import Message

_log = logging.getLogger(__name__)

_HEAD = 4  # Bytes of a frame's length.


def _ignore(*_: object) -> None:
    pass


class Link(ABC):
    """Messages arrive in order. Those sent on a closed link are dropped."""

    def __init__(self) -> None:
        self.closed = False
        self.problem: Exception | None = None  # What closed it, if that is known.
        self.on_message: Callable[[Any], None] = _ignore
        self.on_close: Callable[[], None] = _ignore  # Called once, whichever end closed it.

    @abstractmethod
    def send(self, message: Any) -> None: ...

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            on_close, self.on_close, self.on_message = self.on_close, _ignore, _ignore
            self._disconnect()
            on_close()

    @abstractmethod
    def _disconnect(self) -> None: ...


class DirectLink(Link):
    """Within one process. `send` returns once the other end has handled the message."""

    def __init__(self, other: "DirectLink | None" = None) -> None:
        super().__init__()
        self.other: DirectLink = other or DirectLink(self)

    def send(self, message: Any) -> None:
        self.other.on_message(message)

    def _disconnect(self) -> None:
        self.other.close()


_ENCODER = msgspec.msgpack.Encoder()
_DECODE = msgspec.msgpack.Decoder(Message).decode


class SocketLink(Link, asyncio.Protocol):
    """On a socket, with one write for each turn of the loop. It may be sent to at once."""

    def __init__(self, decode: Callable[[Any], Any] = _DECODE) -> None:
        super().__init__()
        self._decode = decode
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport | None = None
        self._dialing: asyncio.Task[None] | None = None
        self._out: list[bytes] = []
        self._in = bytearray()

    def dial(
        self, connect: Callable[[Callable[[], "SocketLink"]], Awaitable[object]]
    ) -> "SocketLink":
        """`connect` is one of the loop's ways to make a connection, less its first argument."""

        async def run() -> None:
            try:
                await connect(lambda: self)
            except OSError as error:
                self.problem = error
                self.close()

        self._dialing = self._loop.create_task(run())
        return self

    def send(self, message: Any) -> None:
        if not self.closed:
            frame = _ENCODER.encode(message)
            if not self._out:
                self._loop.call_soon(self._flush)
            self._out += (len(frame).to_bytes(_HEAD), frame)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, self._dialing = cast("asyncio.Transport", transport), None
        if self.closed:
            transport.close()
        self._flush()

    def data_received(self, data: bytes) -> None:
        held = self._in
        held += data
        start = 0
        while (end := start + _HEAD + int.from_bytes(held[start : start + _HEAD])) <= len(held):
            self._take(held[start + _HEAD : end])
            start = end
        del held[:start]

    def connection_lost(self, exc: Exception | None) -> None:
        self.problem = self.problem or exc
        self._transport = None
        self.close()

    def _take(self, frame: bytearray) -> None:
        if self.closed:
            return
        try:
            self.on_message(self._decode(frame))
        except Exception as error:  # noqa: BLE001  The two ends must start afresh.
            _log.exception("A message between the gateway's processes could not be handled.")
            self.problem = error
            self.close()

    def _flush(self) -> None:
        if self._out and self._transport and not self._transport.is_closing():
            self._transport.write(b"".join(self._out))
            self._out.clear()

    def _disconnect(self) -> None:
        self._flush()
        if self._dialing:
            self._dialing.cancel()
        if transport := self._transport:
            # A peer that has stopped reading must not keep the socket open.
            (transport.abort if transport.get_write_buffer_size() else transport.close)()

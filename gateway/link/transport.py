"""One end of a link, on its two transports: a direct call, or msgpack frames on a socket."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from math import inf
from typing import Any, cast

import msgspec

from prefixgate.gateway.link.messages import Message
from prefixgate.replicas.tasks import until_tick

_log = logging.getLogger(__name__)

BEAT_S = 0.25

_HEAD = 4  # Bytes of a frame's length.
_BEAT = bytes(_HEAD)  # An empty frame.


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

    @abstractmethod
    def close_if_silent(self, beats: int) -> None:
        """From now on, close with a TimeoutError if the other end misses this many heartbeats."""

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            on_close, self.on_close, self.on_message = self.on_close, _ignore, _ignore
            self._disconnect()
            on_close()

    @abstractmethod
    def _disconnect(self) -> None: ...

    def _fail(self, error: Exception) -> None:
        """After a message that was half handled, the two ends must start afresh."""
        _log.error("A message within the gateway could not be handled.", exc_info=error)
        self.problem = error
        self.close()


class DirectLink(Link):
    """A link within one process. `send` returns once the other end has handled the message."""

    def __init__(self, other: "DirectLink | None" = None) -> None:
        super().__init__()
        self.other: DirectLink = other or DirectLink(self)

    def send(self, message: Any) -> None:
        try:
            self.other.on_message(message)
        except Exception as error:  # noqa: BLE001  As on a socket, it is not the sender's fault.
            self._fail(error)

    def close_if_silent(self, beats: int) -> None:
        """The two ends share a loop, so neither can freeze alone."""

    def _disconnect(self) -> None:
        self.other.close()


_ENCODER = msgspec.msgpack.Encoder()
_DECODE = msgspec.msgpack.Decoder(Message).decode


class SocketLink(Link, asyncio.Protocol):
    """A link on a socket, with one write for each turn of the loop. It may be sent to at once.

    The end that dialled sends a heartbeat, and the other echoes it. This is the only way in which
    one part of a gateway notices that another is frozen or cut off. Silence is counted in beats
    and not by the clock, so that a stall of our own is not blamed on the other end.
    """

    def __init__(self, decode: Callable[[Any], Any] = _DECODE) -> None:
        super().__init__()
        self._decode = decode
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport | None = None
        self._dialing: asyncio.Task[None] | None = None
        self._out: list[bytes] = []
        self._in = bytearray()
        self._dialled = False
        self._silent_beats, self._patience = 0, inf
        self._timer = self._loop.call_later(until_tick(BEAT_S), self._beat)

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

        self._dialing, self._dialled = self._loop.create_task(run()), True
        return self

    def send(self, message: Any) -> None:
        if not self.closed:
            frame = _ENCODER.encode(message)
            self._write(len(frame).to_bytes(_HEAD), frame)

    def close_if_silent(self, beats: int) -> None:
        self._silent_beats, self._patience = 0, beats

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, self._dialing = cast("asyncio.Transport", transport), None
        if self.closed:
            transport.close()
        self._flush()

    def data_received(self, data: bytes) -> None:
        self._silent_beats = 0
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
        if not frame:
            if not self._dialled:
                self._write(_BEAT)
            return
        try:
            self.on_message(self._decode(frame))
        except Exception as error:  # noqa: BLE001  Whatever it was, the link cannot go on.
            self._fail(error)

    def _beat(self) -> None:
        self._silent_beats += 1
        if self._silent_beats > self._patience:
            self.problem = TimeoutError("The other end has stopped answering.")
            self.close()
            return
        if self._dialled:
            self._write(_BEAT)
        self._timer = self._loop.call_later(until_tick(BEAT_S), self._beat)

    def _write(self, *pieces: bytes) -> None:
        if not self._out:
            self._loop.call_soon(self._flush)
        self._out += pieces

    def _flush(self) -> None:
        if self._out and self._transport and not self._transport.is_closing():
            self._transport.write(b"".join(self._out))
            self._out.clear()

    def _disconnect(self) -> None:
        self._timer.cancel()
        self._flush()
        if self._dialing:
            self._dialing.cancel()
        if transport := self._transport:
            # A peer that has stopped reading must not keep the socket open.
            (transport.abort if transport.get_write_buffer_size() else transport.close)()

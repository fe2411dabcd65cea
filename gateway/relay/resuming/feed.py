"""A stream that a task reads, since what becomes of its events may need further calls."""

from collections.abc import Awaitable, Callable

from prefixgate.gateway.relay.exchange import Exchange, is_stream
from prefixgate.gateway.relay.failures import Headers
from prefixgate.gateway.relay.sse import Framer, data_of
from prefixgate.gateway.relay.upstream import Origin

_UNREAD_BYTES = 1 << 20


class Feed(Exchange):
    def __init__(self, origin: Origin, take: Callable[[list[bytes]], Awaitable[None]]) -> None:
        """`take` gets the payloads of all the events that came while it was last at work."""
        super().__init__(origin)
        self.streamed = False
        self._take = take
        self._framer = Framer()

    def on_head(self, status: int, headers: Headers) -> None:
        super().on_head(status, headers)
        self.streamed = is_stream(status, headers)

    def on_data(self, data: bytes) -> None:
        super().on_data(data)
        if self.streamed:
            self._wake()
            if self._held_bytes > _UNREAD_BYTES and self._connection is not None:
                self._connection.transport.pause_reading()

    async def _follow(self) -> None:
        while (self.streamed and self._held) or not self._ended:
            if not (self.streamed and self._held):
                await self._sleep()
                continue
            events = self._framer.feed(b"".join(self._held))
            self._held, self._held_bytes = [], len(self._framer.pending)
            if self._connection is not None:
                self._connection.transport.resume_reading()
            if payloads := [payload for payload in map(data_of, events) if payload]:
                await self._take(payloads)

"""Where a reply goes: a client's socket, the batch writer, or a layer that reframes it."""

from enum import Enum, auto
from typing import Protocol

from prefixgate.gateway.relay.failures import Headers, Reply


class Flow(Enum):
    FULL = auto()  # Await `drain` before writing more.
    ENOUGH = auto()  # The reply is whole; what the engine still has to say is not wanted.


class Sink(Protocol):
    """Takes one whole reply, or a stream: `open`, `write` with whole events, `close`."""

    @property
    def committed(self) -> bool:
        """An event has reached the client. Until then the reply may be started afresh."""

    async def send(self, reply: Reply) -> None: ...

    async def open(self, headers: Headers) -> None: ...

    def write(self, data: bytes) -> Flow | None:
        """Called from the upstream socket's callback, so it must not block."""

    async def drain(self) -> None:
        """Raises ConnectionError if the client has left or has stopped reading."""

    async def close(self) -> None: ...

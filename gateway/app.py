"""A core and one relay in this process, joined by the direct link. It listens on no port."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from prefixgate.config.settings import Settings
from prefixgate.gateway.core.seat import Seat
from prefixgate.gateway.pipeline.relay import Relay
from prefixgate.replicas.fleet import Fleet


@dataclass(slots=True, frozen=True)
class Gateway:
    seat: Seat
    relay: Relay

    @property
    def fleet(self) -> Fleet:
        assert self.seat.running is not None
        return self.seat.running.fleet

    def hurry(self) -> None:
        """Cuts a stop short: open requests get an error, and replicas no grace."""
        self.relay.hurry()
        self.seat.hurry()


@asynccontextmanager
async def in_one_process(settings: Settings) -> AsyncIterator[Gateway]:
    """Starts the replicas, and leaves none behind. Raises SettingsError."""
    seat = Seat(settings, None, "")
    async with AsyncExitStack() as stack:
        stack.push_async_callback(seat.stop)
        relay = Relay(settings, "", seat.dial)
        stack.push_async_callback(relay.stop)
        await relay.start()
        await seat.start()
        relay.line.connect()
        await relay.line.joined.wait()
        yield Gateway(seat, relay)

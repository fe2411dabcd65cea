"""A core and one relay in this process, joined by the direct link. It listens on no port."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from prefixgate.config.settings import Settings
from prefixgate.gateway.relay.relay import Relay
from prefixgate.gateway.runtime.core_locator import CoreLocator
from prefixgate.replicas.fleet import Fleet
from prefixgate.replicas.state_store import StateStore


@dataclass(slots=True, frozen=True)
class Gateway:
    locator: CoreLocator
    relay: Relay

    @property
    def fleet(self) -> Fleet:
        assert self.locator.running is not None
        return self.locator.running.fleet

    def hurry(self) -> None:
        """Cuts a stop short: open requests get an error, and replicas no grace."""
        self.relay.hurry()
        self.locator.hurry()


@asynccontextmanager
async def in_one_process(settings: Settings) -> AsyncIterator[Gateway]:
    """Starts the replicas, and leaves none behind. Raises SettingsError."""
    locator = CoreLocator(settings, None, "", StateStore())
    async with AsyncExitStack() as stack:
        stack.push_async_callback(locator.stop)
        relay = Relay(settings, "", locator.dial)
        stack.push_async_callback(relay.stop)
        await relay.start()
        await locator.start()
        relay.core.connect()
        await relay.core.joined.wait()
        yield Gateway(locator, relay)

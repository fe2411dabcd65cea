"""A gateway with its ports open, from its start or take-over to its end."""

import asyncio
import logging
import os
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from prefixgate.config.errors import SettingsError
from prefixgate.config.settings import Settings
from prefixgate.gateway.api.listening import Tally
from prefixgate.gateway.core.reloading import Source
from prefixgate.gateway.processes.parts import Boot, CorePart, RelayPart
from prefixgate.gateway.processes.sockets import close_all, listen, url_of
from prefixgate.gateway.processes.succession import Door, Predecessor, is_lived_in
from prefixgate.gateway.processes.supervisor import Supervisor
from prefixgate.replicas.process.home import hold, home_for

_log = logging.getLogger(__name__)

_ADOPTION_S = 5  # For the replicas that were ready to be seen so again.


@dataclass(slots=True, frozen=True)
class Service:
    supervisor: Supervisor
    door: Door
    url: str
    admin_url: str


@asynccontextmanager
async def serving(
    settings: Settings,
    source: Source | None = None,
    *,
    take_over: bool = False,
    on_part: Callable[[CorePart | RelayPart], None] = lambda part: None,
) -> AsyncIterator[Service]:
    """The ports are taken first, so that a busy one is a SettingsError before anything starts."""
    home, old = _home(settings, source), None
    async with AsyncExitStack() as stack:
        if take_over and is_lived_in(home):
            old = stack.enter_context(closing(Predecessor(home)))
        elif take_over:
            _log.info("No gateway runs at this address, so there is none to take over from.")
        elif not settings.server.port and is_lived_in(home):
            home = _home(settings, None)
        sockets = listen(settings, old.sockets if old else {})
        stack.callback(close_all, sockets.values())
        try:
            stack.enter_context(hold(home))
        except OSError as error:
            raise SettingsError(f"cannot use the gateway's private folder: {error}.") from None
        stack.callback(os.close, tally := Tally.create())
        supervisor = Supervisor(Boot(settings, source, home, sockets, tally, 0, bool(old)), on_part)
        door = None
        try:
            await _start(supervisor, old)
            door = Door(supervisor)
            main = url_of(sockets["port"], "https" if settings.server.tls_cert else "http")
            yield Service(supervisor, door, main, url_of(sockets["admin_port"], "http"))
        finally:
            if door:
                door.close()
            await supervisor.stop(keep_replicas=bool(old) and door is None)


async def _start(supervisor: Supervisor, old: Predecessor | None) -> None:
    await supervisor.prepare()
    if old:
        await old.step_down()
    await supervisor.start_core()
    if old:
        with suppress(TimeoutError):
            await asyncio.wait_for(supervisor.ready.wait(), _ADOPTION_S)
    await supervisor.open()
    if old:
        await old.leave()
        _log.info("The old gateway has handed over, and is finishing its requests.")


def _home(settings: Settings, source: Source | None) -> Path:
    """Named after the address or, where the system picks the port, after the settings file."""
    server = settings.server
    if server.port:
        name = f"{server.host} {server.port} {Path('/proc/self/ns/net').stat().st_ino}"
    else:
        name = str(source.path.absolute()) if source else secrets.token_hex()
    return home_for(xxh3_64_hexdigest(os.fsencode(name))[:12])

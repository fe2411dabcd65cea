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
from prefixgate.gateway.relay.http.listener import ConnectionCounts
from prefixgate.gateway.runtime.layout import choose_layout
from prefixgate.gateway.runtime.reload import SettingsFile
from prefixgate.gateway.runtime.roles import BootConfig, CoreRole, RelayRole
from prefixgate.gateway.runtime.sockets import close_all, listen, url_of
from prefixgate.gateway.runtime.supervisor import ProcessSupervisor
from prefixgate.gateway.runtime.take_over import (
    HandoverClient,
    HandoverServer,
    StateLink,
    has_gateway,
)
from prefixgate.replicas.launch.runtime_dir import hold, runtime_dir_for

_log = logging.getLogger(__name__)

_ADOPTION_S = 5  # A successor waits this long to see that the replicas are still ready.


@dataclass(slots=True, frozen=True)
class Service:
    supervisor: ProcessSupervisor
    handover: HandoverServer
    url: str
    admin_url: str


@asynccontextmanager
async def serving(
    settings: Settings,
    source: SettingsFile | None = None,
    *,
    take_over: bool = False,
    on_part: Callable[[CoreRole | RelayRole], None] = lambda part: None,
) -> AsyncIterator[Service]:
    """The ports are taken first, so that a busy one is a SettingsError before anything starts."""
    runtime_dir, old = _runtime_dir(settings, source), None
    async with AsyncExitStack() as stack:
        if take_over and has_gateway(runtime_dir):
            old = stack.enter_context(closing(HandoverClient(runtime_dir)))
        elif take_over:
            _log.info("No gateway runs at this address, so there is none to take over from.")
        elif not settings.server.port and has_gateway(runtime_dir):
            runtime_dir = _runtime_dir(settings, None)
        sockets = listen(settings, old.sockets if old else {})
        stack.callback(close_all, sockets.values())
        try:
            stack.enter_context(hold(runtime_dir))
        except OSError as error:
            raise SettingsError(f"cannot use the gateway's private folder: {error}.") from None
        stack.callback(os.close, connection_counts := ConnectionCounts.create())
        boot = BootConfig(
            settings=settings,
            source=source,
            runtime_dir=runtime_dir,
            sockets=sockets,
            connection_counts=connection_counts,
            successor=bool(old),
        )
        supervisor = ProcessSupervisor(boot, await choose_layout(settings), on_part)
        state_link = StateLink(runtime_dir, settings.server.state_path, boot.address)
        handover = None
        try:
            await _start(supervisor, old, state_link)
            state_link.point_here()
            handover = HandoverServer(supervisor)
            main = url_of(sockets["port"], "https" if settings.server.tls_cert else "http")
            yield Service(supervisor, handover, main, url_of(sockets["admin_port"], "http"))
        finally:
            if handover:
                handover.close()
                if not handover.replaced:
                    state_link.remove()
            await supervisor.stop(keep_replicas=bool(old) and handover is None)


async def _start(
    supervisor: ProcessSupervisor, old: HandoverClient | None, state_link: StateLink
) -> None:
    if old:
        state_link.inherit_admin_key()
    await supervisor.prepare()
    if old:
        await state_link.inherit_weights(old.admin_url, supervisor.boot.settings)
        await old.step_down()
        state_link.inherit_rows()
    await supervisor.start_core()
    if old:
        with suppress(TimeoutError):
            async with asyncio.timeout(_ADOPTION_S):
                await supervisor.ready.wait()
    await supervisor.open()
    if old:
        await old.leave()
        _log.info("The old gateway has handed over, and is finishing its requests.")


def _runtime_dir(settings: Settings, source: SettingsFile | None) -> Path:
    """It is named after the address or, if the system picks the port, after the settings file."""
    server = settings.server
    if server.port:
        name = f"{server.host} {server.port} {Path('/proc/self/ns/net').stat().st_ino}"
    else:
        name = str(source.path.absolute()) if source else secrets.token_hex()
    return runtime_dir_for(xxh3_64_hexdigest(os.fsencode(name))[:12])

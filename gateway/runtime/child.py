"""The program of a core or relay that has a process of its own. Only the gateway starts it."""

import asyncio
import os
import pickle
import signal
import socket
import sys
from dataclasses import replace
from typing import Any

import uvloop

from prefixgate.config.errors import SettingsError
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.link.messages import ProcessCommand
from prefixgate.gateway.link.rpc import Rpc
from prefixgate.gateway.link.transport import SocketLink
from prefixgate.gateway.logs import configure_logs
from prefixgate.gateway.runtime.roles import (
    BootConfig,
    CoreRole,
    RelayRole,
    follow_logging,
    tune_gc,
)
from prefixgate.gateway.runtime.supervisor import ROLES, Role


async def _obey(role: Role, boot: BootConfig, parent: socket.socket) -> None:
    part: CoreRole | RelayRole | None = None

    async def answer(order: ProcessCommand) -> Any:
        nonlocal part
        try:
            if part is None:
                part = ROLES[role](boot)
                follow_logging(part)
            result = await getattr(part, order.name)()
        except SettingsError as error:
            raise ApiError(400, str(error)) from None
        if order.name == "prepare":
            tune_gc()
        return result

    loop, link, told_to_end = asyncio.get_running_loop(), SocketLink(), asyncio.Event()
    Rpc.on(link, {ProcessCommand: answer})
    # Without its first process there is no gateway, and the ports must be free at once.
    link.on_close = lambda: os._exit(0)
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, told_to_end.set)
    signal.signal(signal.SIGHUP, lambda *_: None)
    await loop.create_unix_connection(lambda: link, sock=parent)
    await told_to_end.wait()
    # Someone wants this one process gone. It leaves in good order, and is replaced.
    if isinstance(part, CoreRole):
        await part.step_down()
    elif isinstance(part, RelayRole):
        await part.retire()
        await part.stop()


def main() -> None:
    sys.path[:], parent, descriptors = pickle.load(sys.stdin.buffer)
    role, boot = pickle.load(sys.stdin.buffer)
    sockets = {key: socket.socket(fileno=number) for key, number in descriptors.items()}
    for number in (parent, boot.connection_counts, *descriptors.values()):
        os.set_inheritable(number, False)
    configure_logs(boot.settings.logging)
    uvloop.run(_obey(role, replace(boot, sockets=sockets), socket.socket(fileno=parent)))


if __name__ == "__main__":
    main()

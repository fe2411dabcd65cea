"""A part of the gateway as its first process sees it: in that process, or in one of its own."""

import asyncio
import os
import pickle
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any, Literal

from prefixgate.config.errors import SettingsError
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.link.messages import Order
from prefixgate.gateway.link.questions import NoAnswer, Questions
from prefixgate.gateway.link.transports import Framed
from prefixgate.gateway.processes.parts import Boot, CorePart, Pulse, RelayPart

Role = Literal["core", "relay"]
Verb = Literal[
    "prepare", "start", "open", "reload", "drain", "hurry", "retire", "step_down", "stop"
]

PARTS: dict[Role, type[CorePart] | type[RelayPart]] = {"core": CorePart, "relay": RelayPart}
_PROGRAM = ("-P", "-m", "prefixgate.gateway.processes.child")
_EXIT_S = 5


class Died(SettingsError):
    """A process ended before it had done what it was asked."""


class Here:
    def __init__(self, role: Role, boot: Boot) -> None:
        """Raises SettingsError."""
        self.slot, self.pid = boot.slot, os.getpid()
        self.part = PARTS[role](boot)

    async def do(self, verb: Verb) -> None:
        await getattr(self.part, verb)()

    async def pulse(self) -> Pulse:
        return await self.part.pulse()

    async def end(self) -> None:
        """It has no process of its own."""


class Child:
    """It exits when its link to us closes, so it cannot outlive the gateway."""

    def __init__(self, role: Role, boot: Boot) -> None:
        self.slot, self.role = boot.slot, role
        ours, theirs = socket.socketpair()
        descriptors = {key: each.fileno() for key, each in boot.sockets.items()}
        with theirs, os.fdopen(os.memfd_create("boot"), "w+b") as file:
            pickle.dump((sys.path, theirs.fileno(), descriptors), file)
            pickle.dump((role, replace(boot, sockets={}, apart=True)), file)
            file.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, *_PROGRAM, role],
                stdin=file,
                pass_fds=[theirs.fileno(), boot.tally, *descriptors.values()],
                process_group=0,  # Ctrl-C is for the first process, which knows the order.
            )
        self.pid = self._process.pid
        connect = asyncio.get_running_loop().create_unix_connection
        self._link = Framed().dial(partial(connect, sock=ours))
        self._questions = Questions.on(self._link)

    async def do(self, verb: Verb) -> None:
        await self._ask(verb, None)

    async def pulse(self) -> Pulse:
        pulse: Pulse = await self._ask("pulse", Pulse)
        return pulse

    async def end(self, grace_s: float = _EXIT_S) -> None:
        self._link.close()
        deadline = monotonic() + grace_s
        while self._process.poll() is None:
            if monotonic() >= deadline:
                with suppress(ProcessLookupError):
                    self._process.kill()
            await asyncio.sleep(0.01)

    async def _ask(self, name: str, kind: Any) -> Any:
        try:
            return await self._questions.ask(Order(name), kind)
        except NoAnswer:
            raise Died(f"the {self.role}'s process, {self.pid}, has ended.") from None
        except ApiError as error:
            raise SettingsError(error.message) from None


Worker = Here | Child

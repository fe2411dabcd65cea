"""One run of an engine, from its launch until the last of its processes is gone."""

import asyncio
import logging
import secrets
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from prefixgate.replicas.process import tree
from prefixgate.replicas.process.machine import Machine
from prefixgate.replicas.process.output import Output

_log = logging.getLogger(__name__)
_SLOW_DEATH_S = 30


class EngineProcess:
    def __init__(
        self, argv: Sequence[str], env: Mapping[str, str], output: Output, machine: Machine
    ) -> None:
        self.output = output
        self._machine = machine
        self._mark = f"{machine.mark}-{secrets.token_hex(8)}"
        self._exited = asyncio.Event()
        machine.ensure_watchdog()
        # Not asyncio's subprocess: a cancellation could lose that one while it is being made, and
        # it reports an exit only once orphans, too, have closed the pipe.
        self._leader = subprocess.Popen(
            argv,
            env={**env, tree.MARK: self._mark},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self.pid = self._leader.pid
        machine.guard(self.pid)
        self._copier = threading.Thread(target=output.copy, args=[self._leader.stdout], daemon=True)
        self._copier.start()
        threading.Thread(target=self._reap, args=[asyncio.get_running_loop()], daemon=True).start()

    def _reap(self, loop: asyncio.AbstractEventLoop) -> None:
        self._leader.wait()
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(self._exited.set)

    async def exit(self) -> str:
        """Waits for the leader's end, and describes it."""
        await self._exited.wait()
        code = self._leader.returncode
        if code >= 0:
            return f"exited with code {code}"
        return f"was ended by signal {-code} ({signal.strsignal(-code)})"

    async def listens_on(self, port: int) -> bool:
        """Whether the port is this engine's. If a wrapper started it, `pid` becomes its own."""
        if not tree.can_inspect():
            return True
        pid = await asyncio.to_thread(self._listener, port)
        self.pid = pid or self.pid
        return pid is not None

    async def terminate(self, grace_s: float) -> None:
        """Ask it to stop, and give it some time. Only `kill` makes sure."""
        if self._exited.is_set():
            return
        tree.send(self.pid, signal.SIGTERM)
        with suppress(TimeoutError):
            async with asyncio.timeout(grace_s):
                await self._exited.wait()

    async def kill(self) -> None:
        """Returns only when nothing is left that could hold a GPU."""
        complain_at = time.monotonic() + _SLOW_DEATH_S
        while alive := await asyncio.to_thread(self._kill_members):
            if time.monotonic() > complain_at:
                _log.warning("Still waiting for the killed processes %s to end.", alive)
                complain_at += _SLOW_DEATH_S
            await asyncio.sleep(0.05)
        await self._exited.wait()
        self._machine.forget(self._leader.pid)
        await asyncio.to_thread(self._copier.join, 1)

    def _listener(self, port: int) -> int | None:
        try:
            return tree.listener(tree.members([self._leader.pid], self._mark), port)
        except OSError:  # Out of file descriptors; the caller asks again.
            return None

    def _kill_members(self) -> list[int]:
        try:
            return tree.kill([self._leader.pid], self._mark)
        except OSError:  # Likewise.
            return [self._leader.pid]

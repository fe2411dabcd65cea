"""One run of an engine as the gateway sees it, until the last of its processes is gone."""

import asyncio
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from prefixgate.replicas.launch import process_tree
from prefixgate.replicas.launch.runtime_dir import RunDir
from prefixgate.replicas.tasks import Changes, in_thread

_log = logging.getLogger(__name__)
_SLOW_DEATH_S = 30
_SHIM_EXIT_S = 3  # How long the shim may take to write the last of the output.
_SHIM = (sys.executable, "-P", "-m", "prefixgate.replicas.launch.shim")


def launch_engine(
    run: RunDir, argv: Sequence[str], env: Mapping[str, str], log: Path
) -> "EngineProcess":
    """Start an engine under a shim of its own, which lets it outlive this gateway."""
    return start_shim(run, argv, env, log, EngineProcess)


def start_shim(
    run: RunDir,
    argv: Sequence[str],
    env: Mapping[str, str],
    log: Path,
    watcher: Callable[[RunDir], "EngineProcess"],
) -> "EngineProcess":
    order = {"argv": argv, "env": env, "log": str(log.absolute()), "key": env["VLLM_API_KEY"]}
    os.mkfifo(run.notify_fifo, 0o600)
    with (
        run.notify_fifo.open("r+b", buffering=0) as notify_fifo,
        tempfile.TemporaryFile(dir=run.folder) as text,
    ):
        text.write(json.dumps(order).encode())
        text.seek(0)
        process = watcher(run)
        try:  # Not asyncio's subprocess: that one is killed when its loop closes.
            shim = subprocess.Popen(
                [*_SHIM, run.folder],
                stdin=text,
                stdout=notify_fifo,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # It must survive a signal to the gateway's whole group.
            )
        except OSError:
            process.let_go()
            raise
    threading.Thread(target=shim.wait, daemon=True).start()
    return process


class EngineProcess:
    """Watches and ends a running engine, whether this gateway or an earlier one launched it."""

    def __init__(self, run: RunDir) -> None:
        self.run = run
        self.pid: int | None = None
        self.ending: str | None = None  # How it ended, as the shim wrote it in the status file.
        self._leader: int | None = None
        self._changes = Changes()
        self._notify_fifo: int | None = None  # Open for as long as the shim lives.
        with suppress(FileNotFoundError):
            self._notify_fifo = os.open(run.notify_fifo, os.O_RDONLY | os.O_NONBLOCK)
            asyncio.get_running_loop().add_reader(self._notify_fifo, self._read_notifications)
        self._read_notifications()

    def _read_notifications(self) -> None:
        with suppress(BlockingIOError):
            while self._notify_fifo is not None and os.read(self._notify_fifo, 64):
                pass
            self.let_go()
        try:
            status = json.loads(self.run.status.read_bytes())
        except (FileNotFoundError, ValueError):
            status = {}
        except OSError:  # Out of file descriptors.
            asyncio.get_running_loop().call_later(0.1, self._read_notifications)
            return
        self.ending = self.ending or status.get("ending")
        if self._notify_fifo is not None:  # Without a shim, the pid may be from before a reboot.
            self._leader = self._leader or status.get("pid")
            self.pid = self.pid or self._leader
        if self._notify_fifo is None:
            self.ending = self.ending or "lost its shim process"
        self._changes.notify()

    def let_go(self) -> None:
        """Stop watching, and leave it as it is."""
        if self._notify_fifo is not None:
            asyncio.get_running_loop().remove_reader(self._notify_fifo)
            os.close(self._notify_fifo)
            self._notify_fifo = None

    @property
    def engine_pid(self) -> int | None:
        """The engine's pid on the machine where it runs."""
        return self.pid

    async def started(self) -> None:
        await self._changes.until(lambda: self.pid or self.ending)

    async def exit(self) -> str:
        """Wait for the engine's first process to end, and return how it ended."""
        await self._changes.until(lambda: self.ending)
        return str(self.ending)

    async def listens_on(self, port: int) -> bool:
        """Whether the port is this engine's. If a wrapper started it, `pid` becomes its own."""
        if not process_tree.can_inspect():
            return True
        pid = await in_thread(self._listener, port)
        self.pid = pid or self.pid
        return pid is not None

    def ask_to_stop(self) -> None:
        if self.pid and not self.ending:
            process_tree.send(self.pid, signal.SIGTERM)

    async def terminate(self, grace_s: float) -> None:
        """Ask it to stop, and give it some time. Only `kill` makes sure."""
        with suppress(TimeoutError):
            async with asyncio.timeout(grace_s):
                await self.started()
                self.ask_to_stop()
                await self.exit()

    async def kill(self) -> None:
        """Kill all its processes, and wait until none is left that could hold a GPU or memory."""
        await self.started()
        complain_at = time.monotonic() + _SLOW_DEATH_S
        killing = process_tree.Killing(self._leaders, self.run.mark)
        while alive := await in_thread(self._kill_members, killing):
            if time.monotonic() > complain_at:
                _log.warning("Still waiting for the killed processes %s to end.", alive)
                complain_at += _SLOW_DEATH_S
            await asyncio.sleep(0.05)
        with suppress(TimeoutError):
            async with asyncio.timeout(_SHIM_EXIT_S):
                await self._changes.until(lambda: self._notify_fifo is None)
        self.let_go()
        await in_thread(self.run.free_memory)

    @property
    def _leaders(self) -> list[int]:
        return [self._leader] if self._leader else []

    def _listener(self, port: int) -> int | None:
        try:
            return process_tree.listener(process_tree.members(self._leaders, self.run.mark), port)
        except OSError:  # Out of file descriptors; the caller asks again.
            return None

    def _kill_members(self, killing: process_tree.Killing) -> list[int]:
        try:
            return killing.step()
        except OSError:  # Out of file descriptors; the caller tries again.
            return self._leaders

"""What the launched replicas share: ports, GPUs, a private folder and the watchdog."""

import asyncio
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from prefixgate.replicas.process import tree
from prefixgate.replicas.process.gpus import GpuLedger

# Below the range that systems hand out themselves, where vLLM finds its internal ports and
# outgoing connections could take ours while the engine loads.
_PORTS = range(20_000, 32_000)
_MAX_FOLDER_BYTES = 50  # The whole path of a Unix socket must fit in about 100.


class Machine:
    def __init__(self) -> None:
        self.gpus = GpuLedger()
        self.mark = secrets.token_hex(8)
        self._ports: set[int] = set()
        self._leaders: set[int] = set()
        self._folder: Path | None = None
        self._watchdog: subprocess.Popen[bytes] | None = None

    def take_port(self, previous: int | None = None) -> int:
        """A free loopback port: the caller's previous one, if that is still free."""
        self._ports.discard(previous)
        port = previous or secrets.choice(_PORTS)
        for _ in _PORTS:
            if port not in self._ports and _is_free(port):
                self._ports.add(port)
                return port
            port = secrets.choice(_PORTS)
        raise OSError(f"no port from {_PORTS.start} to {_PORTS.stop - 1} is free")

    def release_port(self, port: int) -> None:
        self._ports.discard(port)

    def private_folder(self) -> Path:
        """For the sockets of KV events, which carry prompts: only our user can enter it."""
        if self._folder is None or not self._folder.exists():
            short = len(tempfile.gettempdirb()) <= _MAX_FOLDER_BYTES
            self._folder = Path(
                tempfile.mkdtemp(prefix="prefixgate-", dir=None if short else "/tmp")
            )
        return self._folder

    def ensure_watchdog(self) -> None:
        """Call before each launch, so that no engine is ever without one."""
        if self._watchdog is not None and self._watchdog.poll() is None:
            return
        folder = str(self.private_folder())
        self._watchdog = subprocess.Popen(
            [sys.executable, "-I", "-S", tree.__file__, self.mark, folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,  # It must survive a signal to the gateway's whole group.
        )

    def guard(self, leader: int) -> None:
        self._leaders.add(leader)
        self._tell_watchdog()

    def forget(self, leader: int) -> None:
        self._leaders.discard(leader)
        self._tell_watchdog()

    def _tell_watchdog(self) -> None:
        if self._watchdog and self._watchdog.stdin:
            with suppress(BrokenPipeError):  # The next launch replaces it.
                self._watchdog.stdin.write(" ".join(map(str, self._leaders)).encode() + b"\n")

    async def close(self) -> None:
        """Call once every engine is gone."""
        watchdog, self._watchdog = self._watchdog, None
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        if watchdog:
            watchdog.kill()
            await asyncio.to_thread(watchdog.communicate)


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True

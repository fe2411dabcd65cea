"""Finding and killing all the processes of an engine. Shims import this."""

import os
import signal
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

MARK = "PREFIXGATE_LAUNCH"  # In an engine's environment; finds children that leave its session.
_PROC = Path("/proc")
_TRACKER_S = 3


def can_inspect() -> bool:
    return (_PROC / "self/stat").exists()


def members(leaders: Collection[int], mark: str) -> list[int]:
    """The live processes in these leaders' sessions, or with this MARK."""
    if not can_inspect():
        return [leader for leader in leaders if _group_exists(leader)]
    needle = f"{MARK}={mark}".encode()
    found = []
    for folder in _PROC.glob("[0-9]*"):
        with suppress(FileNotFoundError, ProcessLookupError, PermissionError, IndexError):
            stat = (folder / "stat").read_bytes().rpartition(b")")[2].split()
            state, session, threads = stat[0], int(stat[3]), int(stat[17])
            if state in b"ZX" and threads <= 1:  # A zombie holds memory until its last thread ends.
                continue
            if session in leaders or needle in (folder / "environ").read_bytes():
                found.append(int(folder.name))
    return found


class Killing:
    """Python's resource tracker goes last: once the rest are dead, it clears their /dev/shm."""

    def __init__(self, leaders: Collection[int], mark: str) -> None:
        self._leaders, self._mark = leaders, mark
        self._others_at = time.monotonic()  # When any but a tracker was last alive.

    def step(self) -> list[int]:
        """Send SIGKILL, and return the members that have not ended yet."""
        alive = members(self._leaders, self._mark)
        if doomed := [pid for pid in alive if not _is_tracker(pid)]:
            self._others_at = time.monotonic()
        for pid in alive if time.monotonic() - self._others_at > _TRACKER_S else doomed:
            send(pid if can_inspect() else -pid, signal.SIGKILL)
        return alive


def _is_tracker(pid: int) -> bool:
    try:
        return b"from multiprocessing.resource_tracker" in (_PROC / f"{pid}/cmdline").read_bytes()
    except OSError:
        return False


def send(pid: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def listener(pids: Collection[int], port: int) -> int | None:
    """Which of these processes listens on the TCP port; the oldest, if several share it."""
    sockets = {f"socket:[{inode}]" for inode in _listening_inodes(port)}
    for pid in sorted(pids):
        for descriptor in _PROC.glob(f"{pid}/fd/*"):
            with suppress(OSError):
                if str(descriptor.readlink()) in sockets:
                    return pid
    return None


def _listening_inodes(port: int) -> Iterator[str]:
    for table in ("net/tcp", "net/tcp6"):
        with suppress(OSError):
            for row in map(str.split, (_PROC / table).read_text().splitlines()[1:]):
                if row[1].endswith(f":{port:04X}") and row[3] == "0A":
                    yield row[9]


def _group_exists(leader: int) -> bool:
    try:
        os.killpg(leader, 0)
    except (ProcessLookupError, PermissionError):
        return False
    return True

"""Keeps a disk tier from serving blocks that a power cut has damaged. Everything here blocks.

vLLM neither syncs its block files nor checks their content. After an unclean stop of the machine,
a file can therefore have the right size and the wrong bytes, which would give wrong output.

So the disk is synced now and then, and an empty file, the mark, records it. The mark's name holds
the machine's boot id, and its time is when that sync began. Once the machine has booted again,
every block that changed after the mark is deleted before any engine starts.
"""

import ctypes
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from prefixgate.replicas.tiers.folder import SYNC_MARK, block_files

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def drop_unsynced_blocks(disk: Path) -> None:
    """Delete the blocks that an earlier boot may have left damaged. Raises OSError."""
    if _marks(disk) != {_own_mark(disk)}:
        sync_blocks(disk)


def sync_blocks(disk: Path) -> None:
    """Make the blocks that are in the folder now outlast a reboot. Raises OSError."""
    with _locked(disk) as descriptor:
        own, marks = _own_mark(disk), _marks(disk)
        had_blocks = any(block_files(disk))
        if not marks:  # Nothing tells how the earlier boots ended.
            booted_ns = time.time_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME)
            _delete_blocks(disk, changed_ns=range(booted_ns))
        elif earlier := marks - {own}:
            synced_ns = min(mark.stat().st_mtime_ns for mark in earlier)
            _delete_blocks(disk, changed_ns=range(synced_ns, 2**63))
        draft = disk / f"{SYNC_MARK}next.tmp"
        draft.touch(mode=0o600)  # Its time comes from the same clock as the blocks' times.
        if had_blocks or any(block_files(disk)):
            _sync_file_system(descriptor)
        draft.replace(own)
        for mark in marks - {own}:
            mark.unlink(missing_ok=True)


def _delete_blocks(disk: Path, changed_ns: range) -> None:
    """Go by the change time, since the janitor sets a file's other times to that of its use."""
    for file in block_files(disk):
        with suppress(FileNotFoundError):
            if file.stat(follow_symlinks=False).st_ctime_ns in changed_ns:
                Path(file).unlink()


def _own_mark(disk: Path) -> Path:
    return disk / f"{SYNC_MARK}{_BOOT_ID.read_text().strip()}"


def _marks(disk: Path) -> set[Path]:
    return {mark for mark in disk.glob(f"{SYNC_MARK}*") if mark.suffix != ".tmp"}


@contextmanager
def _locked(disk: Path) -> Iterator[int]:
    """Hold the folder against the other replicas, janitors and gateways that share it."""
    descriptor = os.open(disk, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        os.close(descriptor)


def _sync_file_system(descriptor: int) -> None:
    """Python offers only `os.sync`, which would wait for every other disk too."""
    if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))

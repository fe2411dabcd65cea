"""The files of a disk tier: finding, dating and deleting them. Everything here blocks.

The folder that the settings name holds one subfolder for each set of weights, in which vLLM writes
`MODEL_rRANK/hhh/hh_gGROUP/HASH.bin`. Nothing of another name or place is ever touched.
"""

import os
import re
import secrets
import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_PREFIX = "prefixgate-"
_OURS = re.compile(_PREFIX + "[0-9a-f]{16}")
SYNC_MARK = _PREFIX + "synced-"  # A boot id follows. See `durability`.
_LEVELS = [re.compile(each) for each in (r".*_r\d+", "[0-9a-f]{3}", r"[0-9a-f]{2}_g\d+")]
_BLOCK = re.compile(r"[0-9a-f]*([0-9a-f]{16})\.bin(_\d+\.tmp)?")
_ABANDONED_S = 600  # For a temporary file, which lasts one write.
_SPARE = 0.1  # Of the whole disk, but at most half of what we could have.


class BlockFile(NamedTuple):
    used_ns: int
    hash: int  # The last 64 bits, as in events.
    size: int
    path: str
    weights: str  # The subfolder's name.


def make_private(disk: Path, name: str) -> Path:
    """Make the subfolder for a set of weights. It is private, since its files reveal prompts."""
    disk.mkdir(mode=0o700, parents=True, exist_ok=True)
    if all(_OURS.fullmatch(e.name) or e.name.startswith(SYNC_MARK) for e in disk.iterdir()):
        with suppress(PermissionError):  # A volume that belongs to someone else.
            disk.chmod(0o700)
    folder = disk / f"{_PREFIX}{name}"
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.is_symlink() or (disk.stat().st_mode & 0o002 and folder.stat().st_uid != os.getuid()):
        raise PermissionError(f"{folder} was made by another user")
    folder.chmod(0o700)
    return folder


def new_mark() -> str:
    return secrets.token_hex(4)


def own_name(name: str, mark: str, earlier: Collection[Path]) -> str:
    """Name a subfolder that no other gateway will use, for weights that can be updated.

    A running engine cannot change folders when its weights change. `earlier` are the subfolders
    that this model has had, including those from before a take-over.
    """
    stem = name[: -len(mark)]
    names = [folder.name.removeprefix(_PREFIX) for folder in list(earlier)]
    return next((each for each in names if each.startswith(stem)), stem + mark)


def empty(weights: Path) -> None:
    """Delete a subfolder's blocks, including those being written. Raises OSError."""
    for entry in _entries(str(weights.parent), re.compile(re.escape(weights.name))):
        for file in _files(entry, _LEVELS):
            Path(file).unlink(missing_ok=True)


def room(disk: Path, ours: int) -> int:
    """Return the most that the folder can hold while it leaves the disk room to spare."""
    total, _, free = shutil.disk_usage(disk)
    return ours + free - int(min(total * _SPARE, (ours + free) / 2))


def find_blocks(disk: Path) -> Iterator[BlockFile]:
    """Yield every finished block, and delete what engines were writing when they were killed."""
    for weights in _entries(str(disk), _OURS):
        with suppress(OSError):
            if weights.stat(follow_symlinks=False).st_mode & 0o777 != 0o700 and _is_folder(weights):
                Path(weights).chmod(0o700)  # It was deleted, and an engine has made it again.
        for entry in _files(weights, _LEVELS):
            with suppress(OSError):
                facts, name = entry.stat(follow_symlinks=False), _BLOCK.fullmatch(entry.name)
                assert name is not None
                if not name[2]:
                    used_ns = max(facts.st_atime_ns, facts.st_mtime_ns)
                    yield BlockFile(
                        used_ns, int(name[1], 16), facts.st_size, entry.path, weights.name
                    )
                elif time.time() - facts.st_mtime > _ABANDONED_S:
                    Path(entry).unlink()


def block_files(disk: Path) -> Iterator[os.DirEntry[str]]:
    """Yield the block files of all weights, including those that are being written."""
    for weights in _entries(str(disk), _OURS):
        yield from _files(weights, _LEVELS)


def remove_empty_folders(weights: Path) -> None:
    """Tidy the subfolder of weights that no replica has, so that no engine is writing there."""
    for folder, _, _ in os.walk(weights, topdown=False):
        if any(level.fullmatch(Path(folder).name) for level in _LEVELS):
            with suppress(OSError):
                Path(folder).rmdir()


def _files(folder: os.DirEntry[str], levels: list[re.Pattern[str]]) -> Iterator[os.DirEntry[str]]:
    if not _is_folder(folder):
        return
    if not levels:
        yield from (e for e in _entries(folder.path, _BLOCK) if e.is_file(follow_symlinks=False))
        return
    for inner in _entries(folder.path, levels[0]):
        yield from _files(inner, levels[1:])


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return entry.is_dir(follow_symlinks=False)


def _entries(folder: str, names: re.Pattern[str]) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return [entry for entry in entries if names.fullmatch(entry.name)]
    except OSError:
        return []

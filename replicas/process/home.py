"""A gateway's home: the private folder in which its replicas can be found by a successor.

Keepers import this, so it needs only the standard library.
"""

import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_MAX_PARENT_BYTES = 30  # The whole path of a Unix socket must fit in about 100.


def home_for(name: str) -> Path:
    """The same for every process of this user. `name` is short, and safe in a file's name."""
    parent = os.environ.get("TMPDIR", "")
    if not (0 < len(os.fsencode(parent)) <= _MAX_PARENT_BYTES and os.access(parent, os.W_OK)):
        parent = "/tmp"
    return Path(parent, f"prefixgate-{os.getuid()}-{name}").absolute()


@contextmanager
def hold(home: Path) -> Iterator[None]:
    """Keeps the replicas in `home` alive. Makes the folder, and removes it if it is left empty."""
    while (descriptor := _lock(home)) is None:
        pass
    try:
        yield
    finally:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            home.rmdir()
        os.close(descriptor)


def _lock(home: Path) -> int | None:
    """None if its last holder removed it just then."""
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        descriptor = os.open(home, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except FileNotFoundError:
        return None
    found = os.fstat(descriptor)
    if found.st_uid != os.geteuid() or found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        os.close(descriptor)
        raise PermissionError(f"{home} is open to another user: remove it, or set TMPDIR")
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    with suppress(FileNotFoundError):
        if os.path.samestat(found, home.stat()):
            return descriptor
    os.close(descriptor)
    return None

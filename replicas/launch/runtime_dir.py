"""A gateway's private runtime folder, with one folder in it for each run of an engine.

A later gateway finds the running engines there. Shims import this module, so it uses only the
standard library.
"""

import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_MAX_PARENT_BYTES = 30  # The whole path of a Unix socket must fit in about 100.

LOOPBACK = "127.0.0.1"
SHARED_MEMORY = Path("/dev/shm")
_PREFIX = "run-"


def runtime_dir_for(name: str) -> Path:
    """Return the folder for a short, file-safe `name`. All of this user's processes agree on it."""
    parent = os.environ.get("TMPDIR", "")
    if not (0 < len(os.fsencode(parent)) <= _MAX_PARENT_BYTES and os.access(parent, os.W_OK)):
        parent = "/tmp"
    return Path(parent, f"prefixgate-{os.getuid()}-{name}").absolute()


@contextmanager
def hold(runtime_dir: Path) -> Iterator[None]:
    """Make and lock the folder, which tells the shims in it that a gateway is still there.

    The last holder removes the folder if it is empty.
    """
    while (descriptor := _lock(runtime_dir)) is None:
        pass
    try:
        yield
    finally:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            runtime_dir.rmdir()
        os.close(descriptor)


def _lock(runtime_dir: Path) -> int | None:
    """Return a descriptor that holds a shared lock, or None if the folder was just removed."""
    runtime_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        descriptor = os.open(runtime_dir, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except FileNotFoundError:
        return None
    found = os.fstat(descriptor)
    if found.st_uid != os.geteuid() or found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        os.close(descriptor)
        raise PermissionError(f"{runtime_dir} is open to another user: remove it, or set TMPDIR")
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    with suppress(FileNotFoundError):
        if os.path.samestat(found, runtime_dir.stat()):
            return descriptor
    os.close(descriptor)
    return None


class RunDir:
    """The folder of one run of an engine, through which its shim and any gateway talk."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.mark = folder.name.removeprefix(_PREFIX)  # In its environment and its engine id.
        self.state = folder / "state.json"  # From the gateway, for its successor.
        self._orphan_s = folder / "orphan_s"  # From the gateway, for the shim.
        self.status = folder / "status.json"  # From the shim: `pid`, and at last `ending`.
        # The shim writes a byte to this pipe for each new status. It closes when the shim ends.
        self.notify_fifo = folder / "bell"
        self.tail = folder / "output"
        # These two are for an engine on a Ray node: to its tunnel, and from its tunnel.
        self.tunnel_order, self.tunnel_news = folder / "tunnel_order", folder / "tunnel_news"

    @classmethod
    def make(cls, runtime_dir: Path) -> "RunDir":
        run = cls(runtime_dir / f"{_PREFIX}{os.urandom(6).hex()}")
        run.folder.mkdir(mode=0o700)
        return run

    @classmethod
    def all_in(cls, runtime_dir: Path) -> list["RunDir"]:
        return [cls(folder) for folder in sorted(runtime_dir.glob(_PREFIX + "[0-9a-f]" * 12))]

    def write(self, file: Path, content: bytes) -> None:
        """Replace a file in one step, so that a reader never finds half of it."""
        draft = file.with_suffix(".new")
        draft.touch(mode=0o600)
        draft.write_bytes(content)
        draft.replace(file)

    def orphan_s(self) -> float:
        try:
            return float(self._orphan_s.read_bytes())
        except (OSError, ValueError):
            return 0

    def set_orphan_s(self, seconds: float) -> None:
        self.write(self._orphan_s, str(seconds).encode())

    def free_memory(self) -> None:
        """Delete the host tier's files, which vLLM names after the engine id and leaves behind."""
        for file in SHARED_MEMORY.glob(f"vllm_*{self.mark}*"):
            with suppress(OSError):
                file.unlink()

    def remove(self) -> None:
        with suppress(OSError):
            for file in self.folder.iterdir():
                file.unlink(missing_ok=True)
            self.folder.rmdir()

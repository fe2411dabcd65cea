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

SHARED_MEMORY = Path("/dev/shm")
_PREFIX = "run-"


# A gateway's runtime folder: the private folder in which its replicas can be found by a successor.
#
# Shims import this, so it needs only the standard library.


def runtime_dir_for(name: str) -> Path:
    """The same for every process of this user. `name` is short, and safe in a file's name."""
    parent = os.environ.get("TMPDIR", "")
    if not (0 < len(os.fsencode(parent)) <= _MAX_PARENT_BYTES and os.access(parent, os.W_OK)):
        parent = "/tmp"
    return Path(parent, f"prefixgate-{os.getuid()}-{name}").absolute()


@contextmanager
def hold(runtime_dir: Path) -> Iterator[None]:
    """Keeps the replicas in `runtime_dir` alive. Makes the folder, and removes it if it is left
    empty."""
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
    """None if its last holder removed it just then."""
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


# The folder of one run of an engine, through which its shim and any gateway talk.
#
# Shims import this, so it needs only the standard library.


class RunDir:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.mark = folder.name.removeprefix(_PREFIX)  # In its environment and its engine id.
        self.state = folder / "state.json"  # From the gateway, for its successor.
        self._orphan_s = folder / "orphan_s"  # From the gateway, for the shim.
        self.status = folder / "status.json"  # From the shim: `pid`, and at last `ending`.
        # A pipe: a byte for each status, and closed with the shim.
        self.notify_fifo = folder / "bell"
        self.tail = folder / "output"

    @classmethod
    def make(cls, runtime_dir: Path) -> "RunDir":
        run = cls(runtime_dir / f"{_PREFIX}{os.urandom(6).hex()}")
        run.folder.mkdir(mode=0o700)
        return run

    @classmethod
    def all_in(cls, runtime_dir: Path) -> list["RunDir"]:
        return [cls(folder) for folder in sorted(runtime_dir.glob(_PREFIX + "[0-9a-f]" * 12))]

    def write(self, file: Path, content: bytes) -> None:
        """A reader finds the old content or the new."""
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
        """vLLM leaves its host tier behind, in files that are named after the engine id."""
        for file in SHARED_MEMORY.glob(f"vllm_*{self.mark}*"):
            with suppress(OSError):
                file.unlink()

    def remove(self) -> None:
        with suppress(OSError):
            for file in self.folder.iterdir():
                file.unlink(missing_ok=True)
            self.folder.rmdir()

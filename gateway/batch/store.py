"""The files and batches of the Batch API, as plain files. Every method blocks.

    OWNER/files/ID, OWNER/files/ID.json    a file's content, and its description
    OWNER/batches/ID.json                  a batch that has ended
    open/OWNER-ID/                         a batch that has not, with all that it needs

Each change is one rename or one new file, so a crash leaves a state that makes sense, and several
relays, or several machines with one mount, need no other way to agree. Whoever holds the lock of an
open batch's folder is the only one that writes its description and its results.
"""

import fcntl
import hashlib
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import suppress
from io import FileIO
from pathlib import Path
from time import time, time_ns
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct, field

from prefixgate.config.settings import Settings

_T = TypeVar("_T")

FILE_ID = re.compile(r"file-[0-9a-f]{32}")
BATCH_ID = re.compile(r"batch_[0-9a-f]{32}")

_ABANDONED_S = 3600  # An upload that has not grown for this long lost its gateway.
_PARTIAL = ".part"

Status = Literal[
    "validating",
    "failed",
    "in_progress",
    "finalizing",
    "completed",
    "expired",
    "cancelling",
    "cancelled",
]
Obstacle = Literal["disk_full", "storage_limit", "key_invalid"]

# Why a batch sends no more lines for now. Its results so far are safe.
OBSTACLES: dict[Obstacle, str] = {
    "disk_full": "The gateway cannot write to its disk. The batch goes on once it has room.",
    "storage_limit": (
        "This key stores more than `batches.max_stored_mb`. Delete some files, and the batch goes "
        "on."
    ),
    "key_invalid": (
        "The batch's key has expired or been removed. The batch goes on once a valid key has the "
        "same name and tenant."
    ),
}


# These structs are stored formats. Their fields have the names of OpenAI's objects.


class StoredFile(Struct, frozen=True, kw_only=True):
    id: str
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: str


class Problem(Struct, frozen=True, kw_only=True):
    code: str
    message: str
    line: int | None = None
    param: str | None = None


class RequestCounts(Struct, kw_only=True):
    total: int = 0
    completed: int = 0
    failed: int = 0


class TokenCounts(Struct, kw_only=True):
    input: int = 0
    cached: int = 0
    output: int = 0
    reasoning: int = 0


class Creator(Struct, frozen=True, kw_only=True):
    """What the key that created a batch was allowed, which its lines must never exceed."""

    account: str | None = None  # None where the gateway asks for no key.
    tenant: str | None = None
    models: tuple[str, ...] | None = None
    exposed: bool = False  # Its gateway listens beyond loopback.


class StoredBatch(Struct, kw_only=True):
    id: str
    endpoint: str
    input_file_id: str
    completion_window: str
    created_at: int
    expires_at: int
    creator: Creator
    keep_s: float  # Its results are kept for this long.
    status: Status = "validating"
    ending: Status | None = None  # While it is finalizing, this is the status that follows.
    result_ids: dict[str, str] = {}  # The ids that its files will have, chosen with `ending`.
    metadata: dict[str, str] | None = None
    model: str | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    reached: dict[Status, int] = {}  # When it reached each status after the first.
    errors: list[Problem] = []
    request_counts: RequestCounts = field(default_factory=RequestCounts)
    tokens: TokenCounts = field(default_factory=TokenCounts)

    def reach(self, status: Status, at: float) -> None:
        self.status = status
        self.reached.setdefault(status, int(at))


def new_id(prefix: str) -> str:
    """Ids sort by the time of their making, so a page can follow one that has been deleted."""
    return f"{prefix}{time_ns():016x}{secrets.token_hex(8)}"


def root_of(settings: Settings) -> Path:
    shared = settings.batches.shared_dir
    if shared is None:
        return settings.server.state_path / "batches"
    return Path(os.path.expanduser(shared))  # noqa: PTH111  `~nobody` must not raise.


class OpenBatch:
    """The folder of a batch that has not ended."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.description = folder / "batch.json"
        self.input, self.backlog = folder / "input", folder / "backlog.db"
        self.partial_backlog = self.backlog.with_suffix(_PARTIAL)  # A survey is still writing it.
        self.output, self.errors = folder / "output", folder / "errors"

    @property
    def owner(self) -> "OwnerStore":
        return OwnerStore(self.folder.parent.parent, self.folder.name.partition("-")[0])

    def lock(self) -> FileIO | None:
        """Return the locked file, or None if another holds it. It is freed if its holder dies."""
        try:
            file = FileIO(self.folder / "lock", "a")
        except FileNotFoundError:
            return None
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            file.close()
            if isinstance(error, BlockingIOError):
                return None
            raise
        return file

    def read(self) -> StoredBatch | None:
        return _read(self.description, StoredBatch)

    def save(self, batch: StoredBatch) -> None:
        _write(self.description, batch)

    # A cancellation and an obstacle are empty files, which even a full disk has room for.

    def cancel(self) -> None:
        with suppress(FileExistsError, FileNotFoundError):
            (self.folder / "cancel").touch(exist_ok=False)

    def cancelled_at(self) -> float | None:
        try:
            return (self.folder / "cancel").stat().st_mtime
        except FileNotFoundError:
            return None

    def obstacles(self) -> list[str]:
        return sorted(path.suffix[1:] for path in _entries(self.folder) if path.stem == "obstacle")

    def set_obstacles(self, obstacles: set[Obstacle]) -> None:
        before = set(self.obstacles())
        for name in before - obstacles:
            (self.folder / f"obstacle.{name}").unlink()
        for name in obstacles - before:
            (self.folder / f"obstacle.{name}").touch()

    def end(self, batch: StoredBatch, status: Status) -> None:
        """Publish the results, and then the description. It may be repeated after a crash."""
        owner, now = self.owner, int(time())
        if batch.ending is None or batch.status == "finalizing":
            # The backlog is about to go, so a relay that takes over must only publish.
            batch.ending = status
            names = self.output.name, self.errors.name
            batch.result_ids = batch.result_ids or {name: new_id("file-") for name in names}
            batch.reach("finalizing", now)
            self.save(batch)
        for path in (self.input, self.backlog, self.partial_backlog):
            path.unlink(missing_ok=True)
        for path in (self.output, self.errors):
            if path.exists() and (size := path.stat().st_size):
                file = StoredFile(
                    id=batch.result_ids[path.name],
                    bytes=size,
                    created_at=now,
                    expires_at=now + max(1, int(batch.keep_s)),
                    filename=f"{batch.id}_{path.name}.jsonl",
                    purpose="batch_output",
                )
                owner.add_file(file, path)
                if path == self.output:
                    batch.output_file_id = file.id
                else:
                    batch.error_file_id = file.id
        batch.reach(status, now)
        self.save(batch)
        self.description.replace(_made(owner.folder / "batches") / f"{batch.id}.json")
        _sync(owner.folder / "batches")
        self.remove()

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


class OwnerStore:
    """All that one key's name has stored. Nothing here leads to another owner's files."""

    def __init__(self, root: Path, name: str) -> None:
        self.folder = root / name
        self._root, self._name, self._files = root, name, root / name / "files"

    @classmethod
    def of(cls, root: Path, account: str | None) -> "OwnerStore":
        digest = hashlib.sha256((account or "").encode(errors="surrogatepass")).hexdigest()
        return cls(root, digest[:32])

    def begin_upload(self) -> FileIO:
        """Open a new file, which `add_file` may publish and the caller must then delete."""
        path = _made(self._files) / (new_id("file-") + _PARTIAL)
        return FileIO(str(path), "x", opener=_private)

    def add_file(self, file: StoredFile, content: Path) -> None:
        with suppress(FileExistsError):
            (_made(self._files) / file.id).hardlink_to(content)
        _write(self._files / f"{file.id}.json", file)

    def file(self, id_: str) -> StoredFile | None:
        file = _read(self._files / f"{id_}.json", StoredFile) if FILE_ID.fullmatch(id_) else None
        return file if file and time() < file.expires_at else None

    def files(self) -> list[StoredFile]:
        ids = (path.stem for path in _entries(self._files) if path.suffix == ".json")
        return list(filter(None, map(self.file, ids)))

    def content(self, file: StoredFile) -> Path:
        return self._files / file.id

    def delete_file(self, id_: str) -> None:
        """A batch that has yet to read the file keeps its own link to the content."""
        (self._files / f"{id_}.json").unlink(missing_ok=True)
        (self._files / id_).unlink(missing_ok=True)

    def add_batch(self, batch: StoredBatch, file: StoredFile) -> OpenBatch:
        """Raises FileNotFoundError if the file has just been deleted."""
        new = OpenBatch(_made(self._files / (batch.id + _PARTIAL)))
        opened = self.open_batch(batch.id)
        try:
            new.input.hardlink_to(self.content(file))
            new.save(batch)
            _made(opened.folder.parent)
            new.folder.rename(opened.folder)
        finally:
            new.remove()
        _sync(opened.folder.parent)
        return opened

    def open_batch(self, id_: str) -> OpenBatch:
        return OpenBatch(self._root / "open" / f"{self._name}-{id_}")

    def open_batches(self) -> list[OpenBatch]:
        return [it for it in open_batches(self._root) if it.folder.name.startswith(self._name)]

    def ended_batch(self, id_: str) -> StoredBatch | None:
        return _read(self.folder / "batches" / f"{id_}.json", StoredBatch)

    def batch_ids(self) -> list[str]:
        """The oldest comes first. The open ones are listed first, so that none slips between."""
        ids = {each.folder.name.partition("-")[2] for each in self.open_batches()}
        return sorted(ids.union(path.stem for path in _entries(self.folder / "batches")))

    def usage(self) -> tuple[int, int]:
        """Return the bytes that it keeps, and how many files and batches hold them."""
        folders = [self._files, self.folder / "batches"]
        folders += [each.folder for each in self.open_batches()]
        sizes, count = {}, 0
        for path in (path for folder in folders for path in _entries(folder)):
            with suppress(FileNotFoundError):
                status = path.stat()
                sizes[status.st_ino] = status.st_size
                count += path.suffix == ".json"
        return sum(sizes.values()), count

    def sweep(self, keep_s: float) -> None:
        """Delete what has expired, and what a crash has left half made."""
        now = time()
        for path in _entries(self._files):
            with suppress(FileNotFoundError):
                if path.suffix == ".json":
                    if self.file(path.stem) is None:
                        self.delete_file(path.stem)
                elif now - path.stat().st_ctime > _ABANDONED_S:
                    if path.is_dir():
                        shutil.rmtree(path)
                    elif not path.with_name(f"{path.name}.json").exists():
                        path.unlink()
        for path in _entries(self.folder / "batches"):
            with suppress(FileNotFoundError):
                if now - path.stat().st_mtime > keep_s:
                    path.unlink()


def open_batches(root: Path) -> list[OpenBatch]:
    return list(map(OpenBatch, _entries(root / "open")))


def sweep(root: Path, keep_s: float) -> None:
    for folder in _entries(root):
        if re.fullmatch(r"[0-9a-f]{32}", folder.name):
            OwnerStore(root, folder.name).sweep(keep_s)


def _entries(folder: Path) -> Iterator[Path]:
    with suppress(FileNotFoundError):
        yield from folder.iterdir()


def _made(folder: Path) -> Path:
    """Make a folder, and those above it, so that only their user can enter them."""
    if not folder.is_dir():
        _made(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)
    return folder


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _read(path: Path, kind: type[_T]) -> _T | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except FileNotFoundError:
        return None


def _write(path: Path, value: Struct) -> None:
    partial = path.with_suffix(".new")
    try:
        with open(partial, "wb", opener=_private) as file:
            file.write(msgspec.json.encode(value))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    _sync(path.parent)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

"""The results file. It is also a run's only state: a rerun sends whatever it does not answer."""

import fcntl
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from io import FileIO
from json import loads
from pathlib import Path
from typing import Any

import msgspec

from prefixgate.gateway.batch.lines import BadBatchFiles, BatchStopped
from prefixgate.gateway.body import dumps

# Stored format: an id is this, then the digest of the request that the result answers.
_ID = "batch_req_"
_START = b'{"id":"%b' % _ID.encode()


class BatchResponse(msgspec.Struct):
    status_code: int
    request_id: str
    body: Any


class BatchFailure(msgspec.Struct):
    code: str
    message: str


class CannotOpen(BadBatchFiles):
    """The results file is locked, or cannot be written."""


class Results:
    """Holds the file's lock from its making until `close`."""

    def __init__(self, path: Path) -> None:
        self._name = path
        try:
            self._file = _open_locked(path)
        except BlockingIOError:
            raise CannotOpen(
                f"Another run is writing {path}. Wait, or name another file."
            ) from None
        except OSError as error:
            raise CannotOpen(f"Cannot write {path}: {error.strerror}.") from None
        self._path = path.resolve()

    def close(self) -> None:
        self._file.close()

    def resume(
        self,
        settle: Callable[[str, str], str | None],
        *,
        keep_failures: bool = False,
        on_result: Callable[[dict[str, Any]], None] = lambda result: None,
    ) -> None:
        """Offer each result that is to be kept to `settle`, and then drop all else in the file."""
        kept = 0
        whole = True  # The lines to keep are the file's first, and end in a newline.
        for offset, number, line, result in self._kept(keep_failures):
            if problem := settle(result["custom_id"], result["id"].removeprefix(_ID)):
                raise self._foreign(number, problem)
            on_result(result)
            whole &= offset == kept and line.endswith(b"\n")
            kept += len(line)
        try:
            if whole:
                self._file.truncate(kept)
            else:
                self._rewrite(keep_failures)
        except OSError as error:
            raise self._unwritable(error) from None

    def add(
        self,
        digest: str,
        custom_id: str,
        response: BatchResponse | None,
        failure: BatchFailure | None,
    ) -> None:
        """The line is with the kernel when this returns, so it outlives the process."""
        result = {
            "id": _ID + digest,
            "custom_id": custom_id,
            "response": response and msgspec.structs.asdict(response),
            "error": failure and msgspec.structs.asdict(failure),
        }
        end = self._file.seek(0, os.SEEK_END)
        try:
            write_all(self._file, dumps(result) + b"\n")
        except OSError as error:
            with suppress(OSError):
                self._file.truncate(end)
            raise self._unwritable(error) from None

    def sync(self) -> None:
        try:
            os.fsync(self._file.fileno())
        except OSError as error:
            raise self._unwritable(error) from None

    def _kept(self, failures: bool) -> Iterator[tuple[int, int, bytes, dict[str, Any]]]:
        """Yield each result to keep, with its offset, its line number and its bytes."""
        offset = 0
        with self._path.open("rb") as file:
            for number, line in enumerate(file, 1):
                result = _parse(line)
                if result is not None and (failures or result["error"] is None):
                    yield offset, number, line, result
                elif result is None and line.strip() and not _is_torn(line, number):
                    raise self._foreign(number, "it is not a result")
                offset += len(line)

    def _rewrite(self, keep_failures: bool) -> None:
        """The old file stays whole until the new one, already locked, takes its name."""
        spare = self._path.with_name(f".{self._path.name}.rewrite")
        spare.unlink(missing_ok=True)
        file = FileIO(spare, "a")
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
            shutil.copymode(self._path, spare)
            for _, _, line, _ in self._kept(keep_failures):
                write_all(file, line.removesuffix(b"\n") + b"\n")
            os.fsync(file.fileno())
            spare.replace(self._path)
            file, self._file = self._file, file
        finally:
            file.close()
            spare.unlink(missing_ok=True)

    def _foreign(self, number: int, problem: str) -> BadBatchFiles:
        return BadBatchFiles(
            f"{self._name} does not hold this input's results. At its line {number}, {problem}. "
            "Name another output file, or remove that line or the file."
        )

    def _unwritable(self, error: OSError) -> BatchStopped:
        return BatchStopped(f"Cannot write {self._name}: {error.strerror}.")


def _open_locked(path: Path) -> FileIO:
    with suppress(FileNotFoundError):
        if not stat.S_ISREG(path.stat().st_mode):
            raise BadBatchFiles(f"{path} is not a regular file, so a run could not resume from it.")
    while True:
        file = FileIO(path, "a+")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Between the open and the lock, another run may have rewritten the file.
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                return file
        except OSError:
            file.close()
            raise
        file.close()


def write_all(file: FileIO, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        result = loads(line)
    except (ValueError, RecursionError):
        return None
    match result:
        case {"id": str(), "custom_id": str(), "response": _, "error": _}:
            return dict(result)
    return None


def _is_torn(line: bytes, number: int) -> bool:
    """A file of one line may be anything, so that line must at least begin as ours do."""
    return not line.endswith(b"\n") and (number > 1 or _START.startswith(line[: len(_START)]))

"""The token log's writer. The event loop only encodes; threads write and compress."""

import fcntl
import logging
import os
import random
import stat
import threading
from collections import deque
from contextlib import suppress
from pathlib import Path

from msgspec import EncodeError
from msgspec.structs import replace

from prefixgate.config.errors import SettingsError
from prefixgate.config.settings import TokenLogSettings
from prefixgate.gateway.records.reader import Segment, list_segments, prune, read_records
from prefixgate.gateway.records.record import (
    NULL,
    Record,
    encode_line,
    without_input,
    without_output,
)

_MAX_SEGMENT_BYTES = 64 << 20
_MAX_LINES_A_WRITE = 1024  # IOV_MAX on Linux and macOS.
_STANDARD_STREAMS = {"/dev/stdout": 1, "/dev/stderr": 2}

_log = logging.getLogger(__name__)

_MAX_QUEUE_BYTES = 64 << 20
_GATHER_S = 0.05  # Records gather for this long, so that a busy gateway wakes the thread rarely.
_CLOSE_S = 30  # A hung disk, or a pipe that nobody reads, must not keep the process alive.


# Appending lines to the log's current file, which other processes may share, move or delete.


class LogFile:
    """Used by one thread at a time. Writers take turns by a lock on the current file."""

    def __init__(self, path: Path, max_total_bytes: int) -> None:
        self.path = path
        self._segment_bytes = min(_MAX_SEGMENT_BYTES, max_total_bytes // 8)
        # The rest is for the current file, and for a segment's second copy while it is compressed.
        self._rotated_bytes = max_total_bytes - 2 * self._segment_bytes
        self._fd: int | None = None
        self._torn = False  # A device or pipe was left in the middle of a line.
        self.rotates_at: Path | None = None  # `path` without links; None for a device or pipe.
        self.openings = 0  # Rises whenever the current file may have become another.
        self._open()

    def append(self, lines: deque[bytes]) -> None:
        """Takes each line out of `lines` once it is written: an OSError leaves the others in."""
        try:
            while lines:
                fd = self._open() if self._fd is None else self._fd
                if self.rotates_at is None:
                    self._append_to_stream(fd, lines)
                else:
                    self._append_to_file(fd, lines, self.rotates_at)
        except OSError:
            self.close()  # The next try starts afresh, with whatever is at the path by then.
            raise

    def tidy(self) -> None:
        """Compress what is rotated and keep to the cap. May run in another thread than `append`."""
        if (log := self.rotates_at) is None:
            return
        # A segment that another process adds meanwhile is not yet compressed, so it must not count.
        segments = list_segments(log)
        try:
            for segment in segments:
                segment.compress()
        finally:
            prune(segments, self._rotated_bytes)

    def close(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            with suppress(OSError):  # A network disk may report a failed write only now.
                os.close(fd)

    def _open(self) -> int:
        if str(self.path) in _STANDARD_STREAMS:  # Might be a socket, or a file that is not ours.
            self._fd = os.dup(_STANDARD_STREAMS[str(self.path)])
        elif self.path.exists() and not self.path.is_file():
            self._fd = os.open(self.path, os.O_WRONLY | os.O_NONBLOCK)  # A pipe may lack a reader.
            os.set_blocking(self._fd, True)
            self.rotates_at = None
        else:
            real = Path(os.path.realpath(self.path))
            real.parent.mkdir(parents=True, exist_ok=True)
            self._fd = os.open(real, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
            self.rotates_at = real
            with suppress(OSError):  # Another user's file, or a disk without modes.
                os.fchmod(self._fd, stat.S_IRUSR | stat.S_IWUSR)
        self.openings += 1
        return self._fd

    def _append_to_stream(self, fd: int, lines: deque[bytes]) -> None:
        rest = memoryview(b"\n" + lines[0] if self._torn else lines[0])
        while rest:
            rest = rest[os.write(fd, rest) :]
            self._torn = bool(rest)
        lines.popleft()

    def _append_to_file(self, fd: int, lines: deque[bytes], log: Path) -> None:
        fcntl.flock(fd, fcntl.LOCK_EX)  # Closing releases it too.
        status = os.fstat(fd)
        size = status.st_size
        if not _is_at(status, log):
            self.close()
        elif size and size + len(lines[0]) > self._segment_bytes:
            self._rotate(log)
        else:
            if size and os.pread(fd, 1, size - 1) != b"\n":  # A writer died in mid-line.
                size += os.write(fd, b"\n")
            _write_whole_lines(fd, lines, size, self._segment_bytes)
            fcntl.flock(fd, fcntl.LOCK_UN)

    def _rotate(self, log: Path) -> None:
        older = list_segments(log)
        newest = Segment(log, older[-1].number + 1 if older else 1)
        log.rename(newest.plain)
        self.close()
        room = self._rotated_bytes - min(newest.size(), self._segment_bytes)
        if sum(segment.size() for segment in older) > room:
            # If `tidy` is behind, wait for it rather than delete records that would have fitted.
            with suppress(OSError):  # `tidy` meets the same error, and reports it.
                for segment in older:
                    segment.compress()
            prune(older, room)


def _is_at(status: os.stat_result, path: Path) -> bool:
    try:
        return os.path.samestat(status, path.stat())
    except FileNotFoundError:
        return False


def _write_whole_lines(fd: int, lines: deque[bytes], size: int, limit: int) -> None:
    """Write the first line, and as many more as keep the file within `limit` bytes."""
    batch: list[bytes] = []
    for line in lines:
        limit -= len(line)
        if batch and (limit < size or len(batch) == _MAX_LINES_A_WRITE):
            break
        batch.append(line)
    written = os.writev(fd, batch)
    for line in batch:
        if written < len(line):
            _finish_line(fd, line[written:], size)
            lines.popleft()
            return
        written -= len(line)
        size += len(lines.popleft())


def _finish_line(fd: int, rest: bytes, line_start: int) -> None:
    """After a short write. If the disk is full, no part of the line stays."""
    try:
        while rest:
            rest = rest[os.write(fd, rest) :]
    except OSError:
        os.ftruncate(fd, line_start)
        raise


class TokenLog:
    """`write`, `configure` and `close` belong to one thread at a time.

    Each counter has a single thread that changes it, so the way of a record takes no lock.
    """

    def __init__(self, settings: TokenLogSettings) -> None:
        """Raises SettingsError if the path cannot be opened."""
        self.written = 0
        self.oldest_time: str | None = None  # The `time` of the first record still on disk.
        self._settings = settings
        self._file = _open(settings)
        # Lines, and between them the files that a change of settings switches to.
        self._queue: deque[bytes | LogFile | None] = deque()
        self._bytes_in = self._bytes_out = 0
        self._refused = self._lost = 0
        self._warned: set[str] = set()
        self._pending, self._untidy = threading.Event(), threading.Event()
        self._closing, self._drained = threading.Event(), threading.Event()
        self._tidied: tuple[LogFile, int] | None = None
        self._untidy.set()  # After a crash, a rotation may be half done.
        self._threads = [
            threading.Thread(target=self._keep_writing, name="token-log", daemon=True),
            threading.Thread(target=self._keep_tidying, name="token-log-tidy", daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    @property
    def dropped(self) -> int:
        """Records lost to a full queue or a failing disk."""
        return self._refused + self._lost

    def write(self, record: Record) -> None:
        """Never blocks or raises. `record` is neither changed nor kept."""
        if not self._settings.enabled:
            return
        try:
            line = encode_line(_trimmed(record, self._settings))
        except (EncodeError, TypeError, ValueError, OverflowError, RecursionError) as error:
            self._refuse(f"a record cannot be encoded ({type(error).__name__})")
            return
        if self._closing.is_set():
            self._refuse("it is closed")
        elif self._bytes_in - self._bytes_out + len(line) > _MAX_QUEUE_BYTES:
            self._refuse("the disk is too slow. A lower `token_log.sample` writes less")
        else:
            self._bytes_in += len(line)
            self._queue.append(line)
            if not self._pending.is_set():
                self._pending.set()

    def configure(self, settings: TokenLogSettings) -> None:
        """Applies to later records. Raises SettingsError, and changes nothing, for a bad path."""
        if _destination(settings) != _destination(self._settings):
            self._queue.append(_open(settings))
            self._pending.set()
        self._settings = settings

    def close(self) -> None:
        """Blocks until what is queued is written."""
        self._closing.set()
        self._pending.set()
        for thread in self._threads:
            thread.join(_CLOSE_S)
            if thread.is_alive():
                _log.warning("The token log's disk does not answer; its last records may be lost.")
                return

    def _refuse(self, cause: str) -> None:
        self._refused += 1
        self._warn_once(f"The token log is dropping records: {cause}.")

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            _log.warning("%s", message)

    def _keep_writing(self) -> None:
        closing = False
        while not closing:
            self._pending.wait()
            self._closing.wait(_GATHER_S)
            self._pending.clear()
            closing = self._closing.is_set()
            self._drain()
        self._switch(self._file)
        self._drained.set()
        self._untidy.set()

    def _drain(self) -> None:
        lines: deque[bytes] = deque()
        for _ in range(len(self._queue)):
            item = self._queue.popleft()
            if isinstance(item, bytes):
                lines.append(item)
            else:
                self._append(lines)
                self._switch(item)
        self._append(lines)

    def _switch(self, file: LogFile | None) -> None:
        if self._file:
            self._file.close()
        self._file = file
        self._untidy.set()

    def _append(self, lines: deque[bytes]) -> None:
        file, count, size = self._file, len(lines), sum(map(len, lines))
        if not (file and lines):
            return
        try:
            file.append(lines)
        except OSError as error:
            self._warn_once(
                f"The token log is dropping records: cannot write {file.path}: {error.strerror}. "
                "Requests are not affected, and writing resumes when it can."
            )
        self._lost += len(lines)
        self.written += count - len(lines)
        self._bytes_out += size
        if len(lines) < count and self._tidied != (file, file.openings):
            self._tidied = (file, file.openings)
            self._untidy.set()
        lines.clear()

    def _keep_tidying(self) -> None:
        last_round = False
        while not last_round:
            self._untidy.wait()
            self._untidy.clear()
            last_round = self._drained.is_set()
            file = self._file
            try:
                if file:
                    file.tidy()
            except OSError as error:
                self._warn_once(f"Cannot compress the token log's old files: {error.strerror}.")
            self.oldest_time = _first_time(file.rotates_at) if file and file.rotates_at else None


def check_path(settings: TokenLogSettings) -> None:
    """Raises the SettingsError that `TokenLog.configure` would."""
    if file := _open(settings):
        file.close()


def _destination(settings: TokenLogSettings) -> tuple[str, float] | None:
    return (settings.path, settings.max_total_mb) if settings.enabled else None


def _open(settings: TokenLogSettings) -> LogFile | None:
    if not settings.enabled:
        return None
    try:
        return LogFile(
            Path(settings.path).expanduser().absolute(), int(settings.max_total_mb * 2**20)
        )
    except (OSError, RuntimeError) as error:  # The second is for `~nobody`.
        cause = error.strerror if isinstance(error, OSError) else error
        raise SettingsError(
            f"token_log.path: cannot write {settings.path}: {cause}. "
            "Choose another path, or set `token_log: off`."
        ) from None


def _trimmed(record: Record, settings: TokenLogSettings) -> Record:
    """`record` without the ids that the settings leave out."""
    if settings.sample < 1 and random.random() >= settings.sample:
        return replace(
            without_output(record),
            prompt_token_ids=NULL,
            ids_from=None,
            error=without_input(record.error),
            warnings=[*record.warnings, "sampled_out"],
        )
    if not (settings.output_ids or record.turn):  # An episode is made of an exact turn's output.
        return without_output(record)
    return record


def _first_time(log: Path) -> str | None:
    try:
        return next((record.time for record in read_records(log)), None)
    except OSError:
        return None

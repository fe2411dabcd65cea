"""Appending lines to the log's current file, which other processes may share, move or delete."""

import fcntl
import os
import stat
from collections import deque
from contextlib import suppress
from pathlib import Path

from prefixgate.gateway.tokenlog.segments import Segment, list_segments, prune

_MAX_SEGMENT_BYTES = 64 << 20
_MAX_LINES_A_WRITE = 1024  # IOV_MAX on Linux and macOS.
_STANDARD_STREAMS = {"/dev/stdout": 1, "/dev/stderr": 2}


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
        try:
            for segment in list_segments(log):
                segment.compress()
        finally:
            prune(list_segments(log), self._rotated_bytes)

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

"""The token log's writer. The event loop only encodes; threads write and compress."""

import logging
import random
import threading
from collections import deque
from pathlib import Path

from msgspec import EncodeError
from msgspec.structs import replace

from prefixgate.config.errors import SettingsError
from prefixgate.config.tokens import TokenLogSettings
from prefixgate.gateway.tokenlog.files import LogFile
from prefixgate.gateway.tokenlog.lines import encode_line
from prefixgate.gateway.tokenlog.reader import read_records
from prefixgate.gateway.tokenlog.record import NULL, Record, without_input

_log = logging.getLogger(__name__)

_MAX_QUEUE_BYTES = 64 << 20
_GATHER_S = 0.05  # Records gather for this long, so that a busy gateway wakes the thread rarely.
_CLOSE_S = 30  # A hung disk, or a pipe that nobody reads, must not keep the process alive.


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
            self._refuse("the disk is too slow; consider token_log.sample")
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
            record,
            prompt_token_ids=NULL,
            output_token_ids=NULL,
            ids_from=None,
            error=without_input(record.error),
            warnings=[*record.warnings, "sampled_out"],
        )
    if not settings.output_ids and record.output_token_ids is not NULL:
        return replace(record, output_token_ids=NULL)
    return record


def _first_time(log: Path) -> str | None:
    try:
        return next((record.time for record in read_records(log)), None)
    except OSError:
        return None

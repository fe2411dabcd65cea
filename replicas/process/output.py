"""An engine's output: kept in a rotated file, and quoted with a hint when the engine fails."""

import logging
import os
import re
from collections import deque
from io import TextIOWrapper
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import IO

_log = logging.getLogger(__name__)

_FILE_BYTES = 10 * 2**20
_OLD_FILES = 2
_LINE_BYTES = 16_384
_KEPT_LINES = 400  # vLLM prints two long tracebacks after the line that names the cause.
_QUOTED_LINES = 12
_QUOTED_CHARS = 300
_UNPRINTABLE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0a-\x1f\x7f-\x9f]")
_OUR_PROBES = re.compile(r'"GET /(health|metrics|v1/models|kv_event_sources) HTTP/1.1" (200|404)')
_HINTS = {
    r"unrecognized arguments|error: argument|ambiguous option": (
        "The engine rejected a flag. Check `args` against `vllm serve --help=all`."
    ),
    r"GatedRepoError|access a gated repo|access to model .* is restricted": (
        "The model is gated. Accept its licence on the hub, and set HF_TOKEN."
    ),
    r"Repository ?Not ?Found|not a valid model identifier|Invalid repository ID|"
    r"LocalEntryNotFound|Repo id must": (
        "The model was not found. Check `source`; a private one needs HF_TOKEN."
    ),
    r"out ?of ?memory|No available memory|less than desired|larger than the available KV": (
        "The engine ran out of memory. Lower --max-model-len or --gpu-memory-utilization in "
        "`args`, raise `gpus_per_replica`, or see what else is using the memory."
    ),
    r"address already in use": "A port that the engine needs is taken.",
}


class _LogFile(RotatingFileHandler):
    _warned = False

    def _open(self) -> TextIOWrapper:
        Path(self.baseFilename).parent.mkdir(parents=True, exist_ok=True)
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
        # Private, because engines can be told to log prompts.
        return os.fdopen(os.open(self.baseFilename, flags, 0o600), "a", encoding="utf-8")

    def handleError(self, record: logging.LogRecord) -> None:
        if not self._warned:
            self._warned = True
            _log.warning("%s cannot be written, so that output is being lost.", self.baseFilename)


class Output:
    """Of one launch."""

    def __init__(self, path: Path, secret: str) -> None:
        self.path = path
        self._secret = secret
        self._lines: deque[str] = deque(maxlen=_KEPT_LINES)

    def copy(self, pipe: IO[bytes]) -> None:
        """Blocks until the pipe ends. Keeps reading on a full disk, or the engine would block."""
        file = _LogFile(self.path, maxBytes=_FILE_BYTES, backupCount=_OLD_FILES, delay=True)
        with pipe:
            while raw := pipe.readline(_LINE_BYTES):
                line = raw.decode(errors="replace").rstrip().replace(self._secret, "[key]")
                file.emit(logging.makeLogRecord({"msg": line}))
                # A progress bar redraws itself after a carriage return.
                shown = _UNPRINTABLE.sub("", line.rpartition("\r")[2])
                if shown and not _OUR_PROBES.search(shown):
                    self._lines.append(shown[:_QUOTED_CHARS])
        try:
            file.close()
        except OSError:
            file.handleError(logging.makeLogRecord({}))

    def last_line(self) -> str:
        return self._lines[-1] if self._lines else "no output yet"

    def explain(self) -> str:
        """The last lines, and a hint if the output shows a common cause."""
        lines = list(self._lines.copy())
        if not lines:
            return "It printed nothing."
        quoted, hint = lines[-_QUOTED_LINES:], []
        for pattern, advice in _HINTS.items():
            if cause := next((line for line in lines if re.search(pattern, line, re.I)), None):
                quoted = quoted if cause in quoted else [cause, "...", *quoted]
                hint = [f"Hint: {advice}"]
                break
        heading = f"Its last lines (all are in {self.path}):"
        return "\n".join([heading, *(f"    {line}" for line in quoted), *hint])

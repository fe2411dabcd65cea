"""An engine's output: kept in a rotated file, and quoted with a hint when the engine fails."""

import os
import re
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import IO

_FILE_BYTES = 10 * 2**20
_TAIL_BYTES = 2**16
_OLD_FILES = 2
_LINE_BYTES = 16_384
_KEPT_LINES = 400  # vLLM prints two long tracebacks after the line that names the cause.
_QUOTED_LINES = 12
_QUOTED_CHARS = 300
_UNPRINTABLE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0a-\x1f\x7f-\x9f]")
_OUR_PROBES = re.compile(
    r'"GET /(health|metrics|v1/models|kv_event_sources|is_paused|is_sleeping|weight_info) '
    r'HTTP/1.1" (200|404)'
)
_HINTS = {
    r"unrecognized arguments|error: argument|ambiguous option": (
        "The engine rejected a flag. Check `args` against `vllm serve --help=all`."
    ),
    r"No module named 'prefixgate_": (
        "The engine cannot import the gateway's plug-ins. If it runs in a container, pass "
        f"PYTHONPATH on, and mount {Path(__file__).with_name('plugins')} at the same path."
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
    r"address already in use": (
        "A port that the engine needs is taken. If `args` or `env` name a port, choose another."
    ),
}


def copy_output(pipe: IO[bytes], key: str, log: Path, tail: Path) -> None:
    """Copy lines until the pipe ends. A full disk does not stop this, or the engine would block."""
    with suppress(OSError):
        log.parent.mkdir(parents=True, exist_ok=True)
    while raw := pipe.readline(_LINE_BYTES):
        line = raw.decode(errors="replace").rstrip().replace(key, "[key]")
        _append(log, line, _FILE_BYTES)
        # A progress bar redraws itself after a carriage return.
        shown = _UNPRINTABLE.sub("", line.rpartition("\r")[2])
        if shown and not _OUR_PROBES.search(shown):
            _append(tail, shown[:_QUOTED_CHARS], _TAIL_BYTES)


def _append(path: Path, line: str, max_bytes: int) -> None:
    data = line.encode() + b"\n"
    with suppress(OSError):
        if path.is_file() and path.stat().st_size + len(data) > max_bytes:
            for older, newer in pairwise(_oldest_first(path)):
                with suppress(FileNotFoundError):
                    newer.replace(older)
        # Private, because engines can be told to log prompts.
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "ab") as file:
            file.write(data)


def _oldest_first(path: Path) -> list[Path]:
    return [*(Path(f"{path}.{age}") for age in range(_OLD_FILES, 0, -1)), path]


class Output:
    """The last lines that one run of an engine has printed so far."""

    def __init__(self, tail: Path) -> None:
        self._lines: list[str] = []
        for file in _oldest_first(tail):
            with suppress(OSError):
                self._lines += file.read_text(encoding="utf-8", errors="replace").splitlines()

    def last_line(self) -> str:
        return self._lines[-1] if self._lines else "no output yet"

    def explain(self, log: Path) -> str:
        """Quote the last lines, with a hint if the output shows a common cause."""
        lines = self._lines[-_KEPT_LINES:]
        if not lines:
            return "It printed nothing."
        quoted, hint = lines[-_QUOTED_LINES:], []
        for pattern, advice in _HINTS.items():
            if cause := next((line for line in lines if re.search(pattern, line, re.I)), None):
                quoted = quoted if cause in quoted else [cause, "...", *quoted]
                hint = [f"Hint: {advice}"]
                break
        heading = f"Its last lines (all are in {log}):"
        return "\n".join([heading, *(f"    {line}" for line in quoted), *hint])

"""The process's log, on standard error: lines for a person, or JSON for a program."""

import json
import logging
import os
import re
from datetime import UTC, datetime

import click

from prefixgate.config.settings import LoggingSettings

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_COLOURS = {"DEBUG": "blue", "WARNING": "yellow"}


class _Readable(logging.Formatter):
    """Engines quote clients, so no message may move the cursor or pass for another line."""

    def __init__(self, *, coloured: bool) -> None:
        super().__init__()
        self._coloured = coloured

    def format(self, record: logging.LogRecord) -> str:
        text = _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", super().format(record))
        level = "" if record.levelno == logging.INFO else f"{record.levelname}: "
        if level and self._coloured:
            level = click.style(level, fg=_COLOURS.get(record.levelname, "red"), bold=True)
        return f"{self.formatTime(record, '%H:%M:%S')} {level}" + text.replace("\n", "\n    ")


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {
            "time": time.removesuffix("+00:00") + "Z",
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def configure_logs(settings: LoggingSettings) -> None:
    """May be called again. Libraries never log below a warning: their chatter could hold keys."""
    handler = logging.StreamHandler()
    coloured = handler.stream.isatty() and not os.environ.get("NO_COLOR")
    handler.setFormatter(_Json() if settings.format == "json" else _Readable(coloured=coloured))
    level = logging.getLevelNamesMapping()[settings.level.upper()]
    logging.basicConfig(level=max(level, logging.WARNING), handlers=[handler], force=True)
    logging.getLogger("prefixgate").setLevel(level)
    logging.captureWarnings(True)

"""The times that `--since` and `--until` take."""

import re
from contextlib import suppress
from datetime import UTC, datetime

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_LAST = datetime(9999, 1, 1, tzinfo=UTC).timestamp()
_PART = re.compile(r"(\d{1,9}(?:\.\d{1,9})?) ?([smhdw]) ?", re.ASCII)


def seconds_in(span: str) -> float:
    """Raises ValueError."""
    text = span.strip().lower()
    if not text or _PART.sub("", text):
        raise ValueError(f"{span[:40]!r} is not a span such as 90m, 1h or 7d.")
    return sum(float(n) * _UNITS[unit] for n, unit in _PART.findall(text))


def iso_time(unix: float, precision: str = "milliseconds") -> str:
    moment = datetime.fromtimestamp(min(max(unix, 0), _LAST), UTC)
    return moment.isoformat(timespec=precision).replace("+00:00", "Z")


def unix_time(iso: str) -> float | None:
    """None if it is no ISO time. One with no zone is in UTC."""
    with suppress(ValueError, OverflowError):
        given = datetime.fromisoformat(iso)
        return given.replace(tzinfo=given.tzinfo or UTC).timestamp()
    return None


def moment(text: str, now: float) -> float:
    """Unix time, from a span back from now or an ISO time. Raises ValueError."""
    text = text.strip()
    with suppress(ValueError):
        return now - seconds_in(text)
    if (given := unix_time(text.upper())) is not None:
        return given
    raise ValueError(
        f"{text[:40]!r} is neither a span such as 90m, 1h or 7d, nor a time such as 2026-03-01 or "
        "2026-03-01T09:00+01:00. A time with no zone is UTC."
    )


def period(since: str | None, until: str | None, now: float) -> tuple[float | None, float | None]:
    """Raises ValueError."""
    start, end = (None if text is None else moment(text, now) for text in (since, until))
    if start is not None and end is not None and start >= end:
        raise ValueError(f"the period is empty: `since` {since} is not before `until` {until}.")
    return start, end


def span_in_words(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"

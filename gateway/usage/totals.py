"""Usage added up over a period, as the command and the admin port show it."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from math import ceil
from operator import add
from typing import Any, NamedTuple

HOUR_S = 3600
GROUPS = ("hour", "day", "key", "model")
USUAL = ("key", "model")
_FOR_EVER = 1 << 40


class Slot(NamedTuple):
    hour: int  # Its start, in Unix time.
    key: str  # Its name; empty if no key was asked for.
    model: str


class Counts(NamedTuple):
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0  # These are part of the prompt tokens.
    output_tokens: int = 0

    def plus(self, other: "Counts") -> "Counts":
        return Counts(*map(add, self, other))


def hours_of(since: float | None, until: float | None) -> tuple[int, int]:
    """The first and the last hour that the period touches."""
    first = -_FOR_EVER if since is None else int(since // HOUR_S * HOUR_S)
    return first, _FOR_EVER if until is None else (ceil(until / HOUR_S) - 1) * HOUR_S


def groups_in(texts: Iterable[str]) -> list[str]:
    """Raises ValueError."""
    asked = [name.strip().lower() for text in texts for name in text.split(",")]
    for name in asked:
        if name not in GROUPS:
            raise ValueError(f"usage cannot be grouped by {name!r}. Use {', '.join(GROUPS)}.")
    return [name for name in GROUPS if name in (asked or USUAL)]


def added_up(rows: Iterable[tuple[Slot, Counts]], by: Sequence[str]) -> list[dict[str, Any]]:
    totals: dict[tuple[str, ...], Counts] = {}
    for slot, counts in rows:
        group = tuple(_name(slot, each) for each in by)
        totals[group] = totals.get(group, Counts()).plus(counts)
    return [
        {each: name or None for each, name in zip(by, group, strict=True)} | counts._asdict()
        for group, counts in sorted(totals.items())
    ]


def _name(slot: Slot, group: str) -> str:
    if group in USUAL:
        return slot.key if group == "key" else slot.model
    start = datetime.fromtimestamp(slot.hour, UTC)
    return start.strftime("%Y-%m-%d" if group == "day" else "%Y-%m-%dT%H:00Z")

"""The recent requests that the status page lists and searches."""

import heapq
from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from prefixgate.gateway.core.peer import Peer
from prefixgate.gateway.errors import ApiError, quoted
from prefixgate.gateway.link.messages import Summary
from prefixgate.gateway.tokenlog.outcomes import Ending, ending_of

_KEPT = 1000  # Of each ending, so that no flood of one kind pushes out another.
_EXACT = ("model", "replica", "key")
_GROUPS = {
    **{ending.value: {ending} for ending in Ending},
    "errors": {Ending.REFUSED, Ending.FAILED},
    "4xx": {Ending.REFUSED},
    "5xx": {Ending.FAILED},
}


class Entry(NamedTuple):
    serial: int
    summary: Summary
    peer: Peer  # Its relay, which has the rest of its record.


class Requests:
    def __init__(self) -> None:
        self._shelves = defaultdict[Ending, deque[Entry]](lambda: deque(maxlen=_KEPT))
        self._serials = count()

    def add(self, summary: Summary, peer: Peer) -> None:
        self._shelves[ending_of(summary)].append(Entry(next(self._serials), summary, peer))

    def find(self, name: str) -> Entry | None:
        """By its id, or else the newest that a client knows by that name, and may have chosen."""
        by_id = (it for it in self._newest_first() if it.summary.id == name)
        by_client = (it for it in self._newest_first() if name in _clients_ids(it.summary))
        return next(by_id, None) or next(by_client, None)

    def search(self, filters: dict[str, str]) -> Iterator[Summary]:
        """Newest first. Raises ApiError."""
        status, text = filters.get("status", ""), filters.get("q", "").strip().casefold()
        if status and not (status in _GROUPS or (status.isascii() and status.isdigit())):
            known = ", ".join(_GROUPS)
            raise ApiError(400, f"`status` is a code or one of {known}, not {quoted(status)}.")
        exact = [(name, value) for name in _EXACT if (value := filters.get(name))]
        for _, summary, _ in self._newest_first(_GROUPS.get(status)):
            if (
                (not status.isdigit() or status == str(summary.status))
                and all(getattr(summary, name) == value for name, value in exact)
                and (not text or _mentions(summary, text))
            ):
                yield summary

    def _newest_first(self, endings: set[Ending] | None = None) -> Iterator[Entry]:
        shelves = (reversed(self._shelves[ending]) for ending in endings or Ending)
        return heapq.merge(*shelves, reverse=True)


def _clients_ids(summary: Summary) -> tuple[str | None, ...]:
    return summary.request_id, summary.reply_id, summary.custom_id


def _mentions(it: Summary, text: str) -> bool:
    """Three digits are a status: as part of a random id they would match by chance."""
    if len(text) == 3 and text.isdigit():
        return text in (str(it.status), *_clients_ids(it), it.key)
    said = (it.id, *_clients_ids(it), it.model, it.replica, it.key, it.route, it.error)
    return text in "\n".join([*filter(None, said), *it.warnings]).casefold()

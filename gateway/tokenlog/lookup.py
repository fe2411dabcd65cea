"""Finding records by the names that people have for them, and by what they are about."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from prefixgate.gateway.moments import unix_time
from prefixgate.gateway.tokenlog.record import Record
from prefixgate.gateway.tokenlog.times import ended_at


@dataclass(slots=True)
class Matches:
    count: int = 0
    newest: deque[Record] = field(default_factory=lambda: deque(maxlen=5))  # Newest last.


def find_records(records: Iterable[Record], names: Sequence[str]) -> dict[str, Matches]:
    """For each name, the record with that id, or else those that a client knows by it.

    A client chooses its own ids, so one must never hide the record whose id it copies.
    """
    by_id = {name: Matches() for name in names}
    by_client = {name: Matches() for name in names}
    for record in records:
        known = {record.request_id, record.reply_id or _engines_id(record), record.custom_id}
        for matches in (by_id.get(record.id), *(by_client.get(name or "") for name in known)):
            if matches:
                matches.count += 1
                matches.newest.append(record)
    return {name: by_id[name] if by_id[name].count else by_client[name] for name in names}


def _engines_id(record: Record) -> str:
    """What vLLM called a reply, for the records of releases that did not note it."""
    return f"{'cmpl' if record.route == '/v1/completions' else 'chatcmpl'}-{record.request_id}"


@dataclass(slots=True, frozen=True)
class Selection:
    since: float | None = None  # Unix time. `until` is not included.
    until: float | None = None
    model: str | None = None  # Or an adapter.
    key: str | None = None
    by_end: bool = False  # The period holds a request's end, and not its arrival.

    def __contains__(self, record: Record) -> bool:
        if self.model not in (None, record.model) and self.model != record.adapter:
            return False
        if self.key not in (None, record.key):
            return False
        if self.since is None and self.until is None:
            return True
        if (time := ended_at(record) if self.by_end else unix_time(record.time)) is None:
            return False
        is_early = self.since is not None and time < self.since
        return not is_early and (self.until is None or time < self.until)

"""Finding records by the names that people have for them."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from prefixgate.gateway.tokenlog.record import Record


@dataclass(slots=True)
class Matches:
    count: int = 0
    newest: deque[Record] = field(default_factory=lambda: deque(maxlen=5))  # Newest last.


def find_records(records: Iterable[Record], names: Sequence[str]) -> dict[str, Matches]:
    """For each name, the record with that id, or else those with that request id.

    A client chooses its request ids, so one must never hide the record whose id it copies.
    """
    by_id = {name: Matches() for name in names}
    by_request = {name: Matches() for name in names}
    for record in records:
        for matches in (by_id.get(record.id), by_request.get(record.request_id)):
            if matches:
                matches.count += 1
                matches.newest.append(record)
    return {name: by_id[name] if by_id[name].count else by_request[name] for name in names}

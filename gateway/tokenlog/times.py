"""When things happened to a record's request, in Unix time. An unreadable arrival counts as 0."""

from prefixgate.gateway.moments import unix_time
from prefixgate.gateway.tokenlog.record import Record


def sent_at(record: Record) -> float:
    """To the one that computed its prompt. Early releases noted only the time in the queue."""
    return _after(record, _sent_ms(record))


def prefilled_by(record: Record) -> float:
    """A resumed stream's first token came from another replica, so only its end tells."""
    sent_ms, first_ms = _sent_ms(record), record.first_token_ms or 0
    return _after(record, first_ms if first_ms > sent_ms else max(sent_ms, record.total_ms or 0))


def ended_at(record: Record) -> float:
    return _after(record, record.total_ms or 0)


def _sent_ms(record: Record) -> float:
    return record.sent_ms or record.queue_ms or 0


def _after(record: Record, ms: float) -> float:
    return (unix_time(record.time) or 0) + ms / 1000

"""`prefixgate failures`: the requests that failed, and the attempts that were made good."""

import re
from collections import Counter, deque
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf
from pathlib import Path
from typing import Any

import click

from prefixgate.gateway.cli.log_options import (
    log_options,
    one_line,
    print_json,
    records_of,
    selecting,
)
from prefixgate.gateway.records.reader import BadLines, Selection
from prefixgate.gateway.records.record import (
    CLIENT_LEFT,
    Record,
    ended_at,
    failure_of,
    sent_at,
    without_input,
)
from prefixgate.gateway.timespec import iso_time
from prefixgate.replicas.wording import some

_MAX_CAUSES = 1000  # Clients can make up any number of messages.
_SHOWN_CAUSES, _SHOWN_CHARS = 10, 300
_NUMBER = re.compile(r"(?<![\w-])-?\d[\d.,]*")
_COLUMNS = ("id", "request_id", "status", "model", "replica", "key", "route")


@dataclass(slots=True)
class _Cause:
    count: int = 0
    time: float = -inf
    newest: dict[str, Any] = field(default_factory=dict)
    replicas: Counter[str] = field(default_factory=Counter)
    keys: Counter[str] = field(default_factory=Counter)


class _Causes:
    """Messages that differ only in their numbers have one cause."""

    def __init__(self) -> None:
        self.total = 0
        self._causes: dict[str, _Cause] = {}

    def add(self, record: Record, message: str, time: float, label: str = "") -> None:
        self.total += 1
        name = label + _NUMBER.sub("", without_input(message) or "")[:_SHOWN_CHARS]
        if name not in self._causes and len(self._causes) >= _MAX_CAUSES:
            del self._causes[min(self._causes, key=lambda it: self._causes[it].count)]
        cause = self._causes.setdefault(name, _Cause())
        cause.count += 1
        if time >= cause.time:
            cause.time, cause.newest = time, _row(record, message, time)
        cause.replicas.update(filter(None, [label and record.replica]))
        cause.keys.update(filter(None, [record.key]))

    def ranked(self) -> list[dict[str, Any]]:
        causes = sorted(self._causes.values(), key=lambda cause: -cause.count)
        return [
            {"count": it.count, "replicas": it.replicas, "keys": it.keys, "newest": it.newest}
            for it in causes
        ]


@click.command("failures")
@selecting
@click.option(
    "--limit",
    type=click.IntRange(0, 100_000),
    default=10,
    show_default=True,
    help="The number of the newest failures to list.",
)
@partial(log_options, texts=False)
def command(chosen: Selection, limit: int, log: Path, as_json: bool) -> None:
    """List the failed requests in a token log, by cause and by time."""
    failed, attempts, newest = _Causes(), _Causes(), deque[dict[str, Any]](maxlen=limit)
    chosen = replace(chosen, by_end=True)
    requests = left = 0
    for record in records_of(log, BadLines()):
        if record.prompt_index or record not in chosen:
            continue
        requests += 1
        if record.status == CLIENT_LEFT:
            left += 1
        elif message := failure_of(record):
            failed.add(record, message, ended_at(record), f"{record.status} ")
            newest.appendleft(_row(record, message, ended_at(record)))
        for events in map(record.details.get, ("retried", "resumed", "prefill_failed")):
            for event in events if isinstance(events, list) else ():
                attempts.add(record, str(event), sent_at(record))
    if as_json:
        counts = {"requests": requests, "failed": failed.total, "clients_left": left}
        lists = {"causes": failed.ranked(), "retried": attempts.ranked(), "newest": list(newest)}
        print_json(counts | lists)
        return
    share = f"{failed.total:,} of {some(requests, 'request')}"
    click.echo(f"{share} failed. Clients that left early: {left:,}.")
    _print_causes("By cause", failed.ranked(), "{status}: {error}", "last")
    title = "Attempts that failed, and were made again"
    _print_causes(title, attempts.ranked(), "{error}", "last sent again")
    if newest:
        click.echo("\nThe newest (`prefixgate explain ID` tells more):")
    for row in newest:
        cells = (row[name] or "-" for name in ("time", "id", "status", "replica", "key", "error"))
        click.echo(one_line("  ".join(map(str, cells))[:_SHOWN_CHARS]))


def _row(record: Record, message: str, time: float) -> dict[str, Any]:
    columns = {name: getattr(record, name) for name in _COLUMNS}
    return {"time": iso_time(time), **columns, "error": message}


def _print_causes(title: str, causes: list[dict[str, Any]], form: str, when: str) -> None:
    if causes:
        click.echo(f"\n{title}:")
    for cause in causes[:_SHOWN_CAUSES]:
        newest = cause["newest"]
        click.echo(f"{cause['count']:>7,}  {one_line(form.format(**newest)[:_SHOWN_CHARS])}")
        facts = [f"{when} at {newest['time']}, id {newest['id']}"]
        for kind in ("replicas", "keys"):
            if cause[kind]:
                facts.append(f"{kind}: {', '.join(name for name, _ in cause[kind].most_common(5))}")
        click.echo(f"{'':>7}  {one_line('; '.join(facts))}")
    if len(causes) > _SHOWN_CAUSES:
        click.echo(f"{len(causes) - _SHOWN_CAUSES:,} rarer causes are in the output of --json.")

"""The usage file. Its format is a promise: a later version must migrate it. All of this blocks."""

import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from prefixgate.gateway.usage.totals import Counts, Slot

VERSION = 1
_APPLICATION = 0x50464755  # "PFGU"
_BUSY_S = 5  # Other relays write to it too.
_OWNERS_S = 30 * 86400

_TABLES = (
    "CREATE TABLE about (id TEXT NOT NULL)",
    """CREATE TABLE usage (
        hour INTEGER NOT NULL, key TEXT NOT NULL, model TEXT NOT NULL,
        requests INTEGER NOT NULL, prompt_tokens INTEGER NOT NULL,
        cached_tokens INTEGER NOT NULL, output_tokens INTEGER NOT NULL,
        PRIMARY KEY (hour, key, model)) WITHOUT ROWID""",
    "CREATE TABLE owners (response TEXT PRIMARY KEY, tenant TEXT NOT NULL, time INTEGER NOT NULL)",
    "CREATE INDEX owners_by_time ON owners (time)",
)
_ADD = """INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET
    requests = requests + excluded.requests,
    prompt_tokens = prompt_tokens + excluded.prompt_tokens,
    cached_tokens = cached_tokens + excluded.cached_tokens,
    output_tokens = output_tokens + excluded.output_tokens"""


class Unusable(Exception):
    """The message names the file and the cause."""


def add(path: Path, usage: Mapping[Slot, Counts], owners: Mapping[str, str], now: float) -> None:
    """All or nothing. Makes the file if there is none."""
    with _opened(path, create=True) as database:
        database.executemany(_ADD, [(*slot, *counts) for slot, counts in usage.items()])
        if owners:
            rows = [(*owner, int(now)) for owner in owners.items()]
            database.executemany("INSERT OR IGNORE INTO owners VALUES (?, ?, ?)", rows)
            database.execute("DELETE FROM owners WHERE time < ?", [now - _OWNERS_S])


def identity(path: Path) -> str:
    """The same for a file's copies, and by whichever path it is reached."""
    with _opened(path) as database:
        return str(database.execute("SELECT id FROM about").fetchone()[0])


def read(path: Path, first_hour: int, last_hour: int) -> Iterable[tuple[Slot, Counts]]:
    with _opened(path) as database:
        query = "SELECT * FROM usage WHERE hour BETWEEN ? AND ?"
        rows = database.execute(query, (first_hour, last_hour)).fetchall()
    return ((Slot(*row[:3]), Counts(*row[3:])) for row in rows)


def owner_of(path: Path, response: str) -> str | None:
    with _opened(path) as database:
        query = "SELECT tenant FROM owners WHERE response = ?"
        return next((str(tenant) for (tenant,) in database.execute(query, [response])), None)


@contextmanager
def _opened(path: Path, *, create: bool = False) -> Iterator[sqlite3.Connection]:
    """One transaction on a connection of its own, so that a file that was moved is made again."""
    try:
        if not (create or path.is_file()):
            raise Unusable(f"there is no usage file at {path}")
        if not path.exists():  # Closing a descriptor would drop this process's locks on it.
            path.parent.mkdir(parents=True, exist_ok=True)
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
        with closing(sqlite3.connect(path, _BUSY_S, isolation_level=None)) as database:
            database.execute("BEGIN IMMEDIATE" if create else "BEGIN")
            _check_format(database, path, create=create)
            yield database
            database.execute("COMMIT")
    except (OSError, sqlite3.Error) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise Unusable(f"cannot use {path}: {cause}") from None


def _check_format(database: sqlite3.Connection, path: Path, *, create: bool) -> None:
    query = "SELECT * FROM pragma_application_id, pragma_user_version"
    application, version = database.execute(query).fetchone()
    if application == _APPLICATION:
        if version > VERSION:
            raise Unusable(f"{path} was written by a later prefixgate (format {version})")
    elif create and not database.execute("SELECT 1 FROM sqlite_master").fetchone():
        for statement in _TABLES:
            database.execute(statement)
        database.execute("INSERT INTO about VALUES (?)", [os.urandom(8).hex()])
        database.execute(f"PRAGMA application_id = {_APPLICATION}")
        database.execute(f"PRAGMA user_version = {VERSION}")
    else:
        raise Unusable(f"{path} is not a usage file")

"""What each key has used, by model and hour, in a SQLite file whose format stays readable.

Each relay writes its own counts from a thread, twice a second. No count crosses a link, so the loss
of a core loses none.
"""

import asyncio
import json
import logging
import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from math import ceil
from operator import add
from pathlib import Path
from time import time
from typing import Any, NamedTuple, TypeVar

from prefixgate.config.errors import SettingsError
from prefixgate.config.settings import DEFAULT_PATH, UsageSettings
from prefixgate.replicas.tasks import until_tick

HOUR_S = 3600
_DAY_S = 24 * HOUR_S
GROUPS = ("hour", "day", "key", "model")
USUAL = ("key", "model")
MAX_ROWS = 200_000  # The admin port gives no more than these, since they cross the core.
_FOR_EVER = 1 << 40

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
_ADD = """INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (hour, key, model) DO UPDATE SET
    requests = requests + excluded.requests,
    prompt_tokens = prompt_tokens + excluded.prompt_tokens,
    cached_tokens = cached_tokens + excluded.cached_tokens,
    output_tokens = output_tokens + excluded.output_tokens"""

_T = TypeVar("_T")
_log = logging.getLogger(__name__)

_EVERY_S = 0.5
_MAX_OWNERS = 100_000  # This many may wait in memory for a full disk.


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
    """The groups that these comma-separated lists name. Raises ValueError."""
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


# The usage file is a stored format, which later versions must open. These functions all block.


class UsageFileError(Exception):
    """The message names the file and the cause."""


def add_usage(
    path: Path, usage: Mapping[Slot, Counts], owners: Mapping[str, str], now: float
) -> str:
    """Add all of it or none, making the file if there is none. Returns the file's identity."""
    with _opened(path, create=True) as database:
        database.executemany(_ADD, [(*slot, *counts) for slot, counts in usage.items()])
        if owners:
            rows = [(*owner, int(now)) for owner in owners.items()]
            database.executemany("INSERT OR IGNORE INTO owners VALUES (?, ?, ?)", rows)
            database.execute("DELETE FROM owners WHERE time < ?", [now - _OWNERS_S])
        return _identity(database)


def file_identity(path: Path) -> str:
    """An id that a file's copies share, and that does not depend on the path to it."""
    with _opened(path) as database:
        return _identity(database)


def _identity(database: sqlite3.Connection) -> str:
    return str(database.execute("SELECT id FROM about").fetchone()[0])


def read_usage(
    path: Path, first_hour: int, last_hour: int, by: Sequence[str] = GROUPS, limit: int = -1
) -> list[tuple[Slot, Counts]]:
    """The sums of up to `limit` groups. A slot's fields that are not in `by` are left empty."""
    hour = "hour" if "hour" in by else f"hour - hour % {_DAY_S}" if "day" in by else "0"
    key, model = (name if name in by else "''" for name in USUAL)
    sums = ", ".join(f"sum({name})" for name in Counts._fields)
    query = f"""SELECT {hour} + 0, {key}, {model}, {sums} FROM usage
        WHERE hour BETWEEN ? AND ? GROUP BY 1, 2, 3 LIMIT ?"""
    with _opened(path) as database:
        rows = database.execute(query, (first_hour, last_hour, limit))
        return [(Slot(*row[:3]), Counts(*row[3:])) for row in rows]


def stored_owner(path: Path, response: str) -> str | None:
    with _opened(path) as database:
        query = "SELECT tenant FROM owners WHERE response = ?"
        return next((str(tenant) for (tenant,) in database.execute(query, [response])), None)


@contextmanager
def _opened(path: Path, *, create: bool = False) -> Iterator[sqlite3.Connection]:
    """One transaction on a connection of its own, so that a file that was moved is made again."""
    try:
        if not (create or path.is_file()):
            raise UsageFileError(f"there is no usage file at {path}")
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
        raise UsageFileError(f"cannot use {path}: {cause}") from None


def _check_format(database: sqlite3.Connection, path: Path, *, create: bool) -> None:
    query = "SELECT * FROM pragma_application_id, pragma_user_version"
    application, version = database.execute(query).fetchone()
    if application == _APPLICATION:
        if version > VERSION:
            raise UsageFileError(f"{path} was written by a later prefixgate (format {version})")
    elif create and not database.execute("SELECT 1 FROM sqlite_master").fetchone():
        for statement in _TABLES:
            database.execute(statement)
        database.execute("INSERT INTO about VALUES (?)", [os.urandom(8).hex()])
        database.execute(f"PRAGMA application_id = {_APPLICATION}")
        database.execute(f"PRAGMA user_version = {VERSION}")
    else:
        raise UsageFileError(f"{path} is not a usage file")


class UsageLedger:
    """A relay's counts on their way to the file."""

    def __init__(self, settings: Callable[[], UsageSettings]) -> None:
        self.last_file: str | None = None  # The identity of the file that it last wrote to.
        self._settings = settings
        self._usage: dict[Slot, Counts] = {}
        self._owners: dict[str, str] = {}
        self._problem: str | None = None
        self._turn = asyncio.Lock()
        self._thread = ThreadPoolExecutor(1, "usage")  # Long prompts may fill the shared ones.

    async def check(self, settings: UsageSettings) -> None:
        """Raises SettingsError for a path that the operator chose and that cannot be written."""
        if settings.enabled and settings.path != DEFAULT_PATH:
            try:
                await self._run(add_usage, path_of(settings), {}, {}, 0)
            except UsageFileError as error:
                raise SettingsError(f"usage.path: {error}. Or set `usage: off`.") from None

    def count(self, key: str, model: str, counts: Counts) -> None:
        if self._settings().enabled:
            self._add(Slot(int(time() // HOUR_S * HOUR_S), key, model), counts)

    def record_owner(self, response: str, tenant: str) -> None:
        if self._settings().enabled and len(self._owners) < _MAX_OWNERS:
            self._owners.setdefault(response, tenant)

    async def keep_writing(self) -> None:
        while True:
            await asyncio.sleep(until_tick(_EVERY_S))
            if self._usage or self._owners:
                await asyncio.shield(self.flush())

    async def flush(self) -> None:
        """What cannot be written now is kept for the next time."""
        async with self._turn:
            if not (self._usage or self._owners):
                return
            usage, self._usage, owners = self._usage, {}, dict(self._owners)
            try:
                path = path_of(self._settings())
                self.last_file = await self._run(add_usage, path, usage, owners, time())
            except UsageFileError as error:
                for slot, counts in usage.items():
                    self._add(slot, counts)
                if str(error) != self._problem:
                    _log.warning("Usage is kept in memory until it can be written: %s.", error)
                self._problem = str(error)
            else:
                self._problem = None
                self._owners = {id_: it for id_, it in self._owners.items() if id_ not in owners}

    async def identity(self) -> str | None:
        """Write what can be written, and return the file's identity. Raises UsageFileError."""
        await self.flush()
        path = path_of(self._settings())
        return (
            await self._run(file_identity, path) if await self._run(os.path.isfile, path) else None
        )

    async def rows(
        self, first: int, last: int, by: Sequence[str], *, stored: bool
    ) -> list[tuple[Slot, Counts]]:
        """The counts of these hours that could not be written and, with `stored`, the file's."""
        async with self._turn:
            rows = [row for row in self._usage.items() if first <= row[0].hour <= last]
            if stored:
                path = path_of(self._settings())
                rows += await self._run(read_usage, path, first, last, by, MAX_ROWS + 1)
            return rows

    async def owner_of(self, response: str) -> str | None:
        if response in self._owners or not self._settings().enabled:
            return self._owners.get(response)
        with suppress(UsageFileError):
            return await self._run(stored_owner, path_of(self._settings()), response)
        return None

    async def close(self) -> None:
        await self.flush()
        for row in added_up(self._usage.items(), ("hour", *USUAL)):
            _log.error(
                "This usage could not be written to the usage file, and is recorded only here: %s",
                json.dumps(row),
            )
        self._thread.shutdown(wait=False)

    def _add(self, slot: Slot, counts: Counts) -> None:
        self._usage[slot] = known.plus(counts) if (known := self._usage.get(slot)) else counts

    def _run(self, work: Callable[..., _T], *arguments: Any) -> "asyncio.Future[_T]":
        return asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)


def path_of(settings: UsageSettings) -> Path:
    with suppress(RuntimeError):  # `~nobody`
        return Path(settings.path).expanduser()
    return Path(settings.path)

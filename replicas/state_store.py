"""The state store: what an operator ordered and what each key owes, in one SQLite file.

It outlasts a lost core, a take-over and a restart. The file is a stored format, so a later version
must open or migrate it. Every row has a serial number, and of two rows with one key the higher
serial wins. That lets the gateways of a cluster exchange rows in any order and still agree.
"""

import logging
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from prefixgate.config.errors import SettingsError

VERSION = 1
FILE_NAME = "state.db"

_log = logging.getLogger(__name__)
_T = TypeVar("_T")
_APPLICATION = 0x50464753  # "PFGS"
_BUSY_S = 2  # During a take-over two gateways have the file open.
_TABLE = """CREATE TABLE state (
    gateway TEXT NOT NULL, kind TEXT NOT NULL, key TEXT NOT NULL,
    serial INTEGER NOT NULL, value TEXT NOT NULL,
    PRIMARY KEY (gateway, kind, key)) WITHOUT ROWID"""
_PUT = """INSERT INTO state VALUES (?, ?, ?, ?, ?) ON CONFLICT (gateway, kind, key)
    DO UPDATE SET serial = excluded.serial, value = excluded.value WHERE excluded.serial > serial"""
_DELETED = "null"  # A deleted row stays, so that an older copy of it cannot come back.

Kind = Literal["orders", "drain", "halt", "loaded", "rollback", "quota", "settings", "usage"]


class StateError(SettingsError):
    """The store cannot be read or written. The message names the file and the cause."""


class StateRow(msgspec.Struct, frozen=True, array_like=True):
    kind: str
    key: str
    serial: int
    value: str  # JSON.


class StateStore:
    """One gateway's rows. It is used from the event loop alone, and each call is one transaction.

    Several gateways may share a folder, so rows are kept apart by `gateway`, which is its address.
    Without a folder the store is in memory, for commands that run a fleet of their own.
    """

    def __init__(self, folder: Path | None = None, gateway: str = "") -> None:
        """Raises StateError."""
        self.on_write: Callable[[list[StateRow]], None] = lambda rows: None
        self._gateway = gateway
        self._path = folder / FILE_NAME if folder else None
        with self._explained():
            self._database, self._file = self._open()

    def read(self, kind: Kind, value_type: type[_T]) -> dict[str, _T]:
        """All the values of one kind, by key. Raises StateError."""
        query = "SELECT key, value FROM state WHERE gateway = ? AND kind = ? AND value != ?"
        with self._explained():
            rows = self._database.execute(query, (self._gateway, kind, _DELETED))
            return {key: msgspec.json.decode(value, type=value_type) for key, value in rows}

    def write(self, kind: Kind, values: Mapping[str, object], *, durable: bool = True) -> None:
        """Store these values, all or none. A value of None deletes its key. Raises StateError.

        A write that is not `durable` does not wait for the disk, so a power cut may undo it.
        """
        with self._explained():
            query = "SELECT max(serial) FROM state WHERE gateway = ?"
            (latest,) = self._database.execute(query, [self._gateway]).fetchone()
        serial = max(time.time_ns(), (latest or 0) + 1)  # The clock may have been set back.
        rows = [
            StateRow(kind, key, serial, msgspec.json.encode(value).decode())
            for key, value in values.items()
        ]
        if self.merge(rows, durable=durable):
            self.on_write(rows)

    def export(self) -> list[StateRow]:
        """Every row, for another gateway of the cluster. Raises StateError."""
        query = "SELECT kind, key, serial, value FROM state WHERE gateway = ?"
        with self._explained():
            return [StateRow(*row) for row in self._database.execute(query, [self._gateway])]

    def merge(self, rows: Iterable[StateRow], *, durable: bool = False) -> list[StateRow]:
        """Take those rows that are newer than ours, and return them. Raises StateError."""
        self.restore_file()
        with self._explained():
            self._database.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            with self._database:
                return [row for row in rows if self._put(row)]

    def restore_file(self) -> None:
        """If the file has been deleted or replaced, put our rows at its path. Raises StateError."""
        with self._explained():
            if self._path and (_identity(self._path) != self._file):
                rows, old = self.export(), self._database
                self._database, self._file = self._open()
                old.close()
                _log.warning(
                    "The state store %s had been deleted, so the gateway has written it again.",
                    self._path,
                )
                self.merge(rows, durable=True)

    def close(self) -> None:
        self._database.close()

    def _put(self, row: StateRow) -> bool:
        values = self._gateway, row.kind, row.key, row.serial, row.value
        return self._database.execute(_PUT, values).rowcount > 0

    def _open(self) -> tuple[sqlite3.Connection, tuple[int, int] | None]:
        path = self._path
        if path:
            make_private_folder(path.parent)
        # SQLite would make the file readable by all. Closing a descriptor of an existing file
        # would drop the locks that this process has on it.
        if path and not path.exists():
            for suffix in ("-wal", "-shm"):  # Those of a deleted file do not belong to the new one.
                Path(f"{path}{suffix}").unlink(missing_ok=True)
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
        database = sqlite3.connect(path or ":memory:", _BUSY_S)
        try:
            self._check_format(database)
        except BaseException:
            database.close()
            raise
        return database, _identity(path) if path else None

    def _check_format(self, database: sqlite3.Connection) -> None:
        with database:
            database.execute("BEGIN IMMEDIATE")
            query = "SELECT * FROM pragma_application_id, pragma_user_version"
            application, version = database.execute(query).fetchone()
            if application == _APPLICATION and version > VERSION:
                raise ValueError(f"it was written by a later prefixgate (format {version})")
            if application != _APPLICATION:
                if database.execute("SELECT 1 FROM sqlite_master").fetchone():
                    raise ValueError("it is not a state store")
                database.execute(_TABLE)
                database.execute(f"PRAGMA application_id = {_APPLICATION}")
                database.execute(f"PRAGMA user_version = {VERSION}")
        database.execute("PRAGMA journal_mode = WAL")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, sqlite3.Error) as error:
            cause = getattr(error, "strerror", None) or error
            message = f"server.state_dir: {self._path} cannot be used: {cause}."
            if type(error) is sqlite3.DatabaseError:  # Its subclasses are for faults that may pass.
                message += (
                    " Move it away to start afresh, with no pauses, drains, loaded weights or "
                    "spent quotas."
                )
            raise StateError(message) from None


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        facts = path.stat()
    except FileNotFoundError:
        return None
    return facts.st_dev, facts.st_ino


def make_private_folder(folder: Path) -> None:
    """Make the folder if it is missing, and close it to other users. Raises OSError."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.stat().st_mode & 0o077:
        folder.chmod(0o700)

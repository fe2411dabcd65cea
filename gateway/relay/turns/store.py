"""The turns that were served, in one SQLite file that all of a gateway's relays share.

The ids of a conversation form a tree of segments. A turn adds one segment for what is new in its
prompt, and one for each reply, so a conversation takes room in proportion to its length. Trees are
dropped whole, the least recently used first.
"""

import asyncio
import os
import sqlite3
import time
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from prefixgate.replicas.state_store import make_private_folder

FILE_NAME = "turns.db"
MAX_BYTES = 1 << 30
MAX_IDLE_S = 24 * 3600

_T = TypeVar("_T")
_VERSION = 1  # This is the version of the file's format.
_BUSY_S = 5  # A relay waits this long for another that is writing.
_TREES_AT_ONCE = 64  # So many are dropped for each turn at most, which bounds its time.
_MAX_MATCHES = 1024
# A row of `requests` has a tree of its own, with no segments, so that it expires like the others.
_TABLES = (
    "trees (id INTEGER PRIMARY KEY AUTOINCREMENT, used_at REAL NOT NULL)",
    "segments (id INTEGER PRIMARY KEY AUTOINCREMENT, tree INTEGER NOT NULL, parent INTEGER,"
    " ids BLOB NOT NULL)",
    "replies (segment INTEGER PRIMARY KEY, tree INTEGER NOT NULL, key BLOB NOT NULL,"
    " session TEXT, continued INTEGER NOT NULL, facts BLOB NOT NULL)",
    "requests (tree INTEGER PRIMARY KEY, history BLOB NOT NULL, session TEXT NOT NULL)",
)
_INDEXES = (
    "trees_by_use ON trees (used_at)",
    "segments_by_tree ON segments (tree)",
    "replies_by_tree ON replies (tree)",
    "replies_by_key ON replies (key, session)",
    "requests_by_history ON requests (history, session)",
)
_ANCESTRY = """WITH RECURSIVE chain AS (
    SELECT id, parent, ids FROM segments WHERE id = ?
    UNION ALL SELECT s.id, s.parent, s.ids FROM segments s JOIN chain ON s.id = chain.parent)
    SELECT ids FROM chain ORDER BY id"""


class StoreError(Exception):
    """The store cannot be read or written. The message names the file and the cause."""


class ServedReply(Struct, frozen=True, kw_only=True):
    """What is kept of a reply beside its ids. This is a stored format."""

    turn: str  # The turn's id in the token log.
    sequence: str  # The id of the conversation's first turn.
    choice: int
    digest: bytes  # It covers all the ids up to the reply's end.
    ends_turn: bool  # Its last id is one with which the model itself ends a turn.
    call_ids: list[str]
    reasoning: list[bytes]  # A digest for each reply of the conversation, this one included.


class Match(Struct, frozen=True, kw_only=True):
    segment: int
    tree: int
    session: str | None  # The id that its client sent.
    reply: ServedReply


class NewReply(Struct, frozen=True, kw_only=True):
    key: bytes
    ids: Sequence[int]
    reply: ServedReply


class TurnStore:
    """All of its work is done in one thread of its own. Its methods raise StoreError."""

    def __init__(self, folder: Callable[[], Path], max_bytes: int = MAX_BYTES) -> None:
        self._folder, self._max_bytes = folder, max_bytes
        self._thread = ThreadPoolExecutor(1, "turn-store")
        self._database: sqlite3.Connection | None = None
        self._inode: int | None = None

    async def note_request(self, history: bytes, session: str) -> None:
        """Remember that a session has asked for a reply to this history, whatever comes of it."""

        def work(database: sqlite3.Connection) -> None:
            row = _new_tree(database), history, session
            database.execute("INSERT INTO requests VALUES (?, ?, ?)", row)
            _drop_old_trees(database, self._max_bytes)

        await self._run(work)

    async def matches(self, key: bytes, session: str | None, history: bytes = b"") -> list[Match]:
        """Return the replies with this key: those of the session, if it has any, or else all.

        A session that has itself asked for a reply to `history` gets only its own. If it has cut or
        edited that one, another rollout's reply may well read the same.

        Those that have been continued least often come first, and among them the newest.
        """
        return await self._run(lambda database: _matches(database, key, session, history))

    async def continue_from(self, match: Match) -> list[int]:
        """Return the ids up to the end of a reply, or none if it has been dropped meanwhile."""
        return await self._run(lambda database: _continue_from(database, match))

    async def save(
        self, parent: Match | None, ids: Sequence[int], session: str | None, replies: list[NewReply]
    ) -> None:
        """Store a turn. `ids` are those of its prompt that follow the `parent` reply."""

        def work(database: sqlite3.Connection) -> None:
            _save(database, parent, ids, session, replies)
            _drop_old_trees(database, self._max_bytes)

        await self._run(work)

    async def tidy(self) -> None:
        """Drop what has expired, even if no turns come."""
        if await asyncio.to_thread((self._folder() / FILE_NAME).exists):
            while await self._run(lambda database: _drop_old_trees(database, self._max_bytes)):
                pass

    def close(self) -> None:
        if self._database:
            self._thread.submit(self._disconnect)
        self._thread.shutdown(wait=False)

    async def _run(self, work: Callable[[sqlite3.Connection], _T]) -> _T:
        path = self._folder() / FILE_NAME
        return await asyncio.wrap_future(self._thread.submit(self._transact, path, work))

    def _transact(self, path: Path, work: Callable[[sqlite3.Connection], _T]) -> _T:
        try:
            with self._connect(path) as database:
                return work(database)
        except (OSError, ValueError, OverflowError, sqlite3.Error) as error:
            self._disconnect()
            cause = getattr(error, "strerror", None) or error
            raise StoreError(f"{path} cannot be used: {cause}") from None

    def _connect(self, path: Path) -> sqlite3.Connection:
        """Keep the connection for as long as the file at the path is the same one."""
        with suppress(FileNotFoundError):
            if self._database and path.stat().st_ino == self._inode:
                return self._database
        self._disconnect()
        make_private_folder(path.parent)
        with suppress(FileExistsError):  # SQLite would make the file readable by all.
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        database = self._database = sqlite3.connect(path, _BUSY_S, isolation_level="IMMEDIATE")
        self._inode = path.stat().st_ino
        _set_up(database)
        return database

    def _disconnect(self) -> None:
        database, self._database = self._database, None
        if database:
            database.close()


def packed(ids: Sequence[int]) -> bytes:
    return array("I", ids).tobytes()


def _set_up(database: sqlite3.Connection) -> None:
    with database:
        database.execute("BEGIN IMMEDIATE")
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version > _VERSION:
            raise ValueError(f"it was written by a later prefixgate (format {version})")
        for statement in (*(f"TABLE {t}" for t in _TABLES), *(f"INDEX {i}" for i in _INDEXES)):
            database.execute("CREATE " + statement.replace(" ", " IF NOT EXISTS ", 1))
        database.execute(f"PRAGMA user_version = {_VERSION}")
    # Another relay that opens a new file at this moment makes the change of mode itself.
    with suppress(sqlite3.OperationalError):
        database.execute("PRAGMA journal_mode = WAL")
    database.execute("PRAGMA synchronous = NORMAL")
    database.execute("PRAGMA secure_delete = ON")


def _matches(
    database: sqlite3.Connection, key: bytes, session: str | None, history: bytes
) -> list[Match]:
    query = "SELECT segment, tree, session, facts FROM replies WHERE key = ?"
    order = f" ORDER BY continued, segment DESC LIMIT {_MAX_MATCHES}"
    rows = database.execute(f"{query} AND session = ?{order}", (key, session)).fetchall()
    asked = "SELECT 1 FROM requests WHERE history = ? AND session = ? LIMIT 1"
    if not (rows or database.execute(asked, (history, session)).fetchall()):
        rows = database.execute(query + order, [key]).fetchall()
    return [
        Match(
            segment=segment,
            tree=tree,
            session=owner,
            reply=msgspec.msgpack.decode(facts, type=ServedReply),
        )
        for segment, tree, owner, facts in rows
    ]


def _new_tree(database: sqlite3.Connection) -> int | None:
    return database.execute("INSERT INTO trees (used_at) VALUES (?)", [time.time()]).lastrowid


def _continue_from(database: sqlite3.Connection, match: Match) -> list[int]:
    database.execute("UPDATE trees SET used_at = ? WHERE id = ?", (time.time(), match.tree))
    count = "UPDATE replies SET continued = continued + 1 WHERE segment = ?"
    database.execute(count, [match.segment])
    segments = database.execute(_ANCESTRY, [match.segment])
    return array("I", b"".join(ids for (ids,) in segments)).tolist()


def _save(
    database: sqlite3.Connection,
    parent: Match | None,
    ids: Sequence[int],
    session: str | None,
    replies: list[NewReply],
) -> None:
    now = time.time()
    if parent is None:
        tree = _new_tree(database)
    elif database.execute("UPDATE trees SET used_at = ? WHERE id = ?", (now, parent.tree)).rowcount:
        tree = parent.tree
    else:  # The start of the conversation has been dropped while this turn ran.
        return
    insert = "INSERT INTO segments (tree, parent, ids) VALUES (?, ?, ?)"
    prompt = database.execute(insert, (tree, parent and parent.segment, packed(ids))).lastrowid
    for new in replies:
        segment = database.execute(insert, (tree, prompt, packed(new.ids))).lastrowid
        row = segment, tree, new.key, session, msgspec.msgpack.encode(new.reply)
        database.execute("INSERT INTO replies VALUES (?, ?, ?, ?, 0, ?)", row)


def _drop_old_trees(database: sqlite3.Connection, max_bytes: int) -> bool:
    """Drop trees that have expired or do not fit, and return whether more may be left to drop."""
    size = (
        "SELECT (page_count - freelist_count) * page_size"
        " FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
    )
    for _ in range(_TREES_AT_ONCE):
        query = "SELECT id, used_at FROM trees ORDER BY used_at LIMIT 1"
        oldest = database.execute(query).fetchone()
        if oldest is None:
            return False
        tree, used_at = oldest
        if used_at > time.time() - MAX_IDLE_S and database.execute(size).fetchone()[0] <= max_bytes:
            return False
        database.execute("DELETE FROM trees WHERE id = ?", [tree])
        for table in ("segments", "replies", "requests"):
            database.execute(f"DELETE FROM {table} WHERE tree = ?", [tree])
    return True

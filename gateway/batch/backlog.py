"""The lines of a batch, kept in a database so that memory holds none of their bodies."""

import json
import sqlite3
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from prefixgate.gateway.batch.lines import BadLine, BatchRequest
from prefixgate.gateway.errors import quoted
from prefixgate.gateway.routes import ROUTES, Route
from prefixgate.routing.prompt.hashing import root_key, string_prefix
from prefixgate.routing.prompt.reading import UNREADABLE

_CHUNK_BYTES = 128
_KEY_BYTES = 8

# Strings from the file are stored as JSON, because SQLite refuses half a surrogate pair.
_SCHEMA = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE lines (
        line INTEGER PRIMARY KEY, custom_id TEXT UNIQUE, problem TEXT, digest TEXT, url TEXT
    );
    CREATE TABLE bodies (line INTEGER PRIMARY KEY, body BLOB);
    CREATE TABLE pending (
        line INTEGER PRIMARY KEY, model TEXT, body_bytes INTEGER, size INTEGER, keys BLOB
    );
"""
_COPY_PENDING = """
    PRAGMA temp_store = MEMORY;
    CREATE TEMP TABLE pending AS SELECT * FROM main.pending;
    CREATE UNIQUE INDEX temp.by_line ON pending (line);
"""


class StoredLine(NamedTuple):
    line: int
    custom_id: str
    digest: str
    route: Route
    body: bytes


class BacklogEntry(NamedTuple):
    line: int
    shared_bytes: int  # With the prompt before it in the order.
    prompt_bytes: int
    body_bytes: int


_WIDTH = len(BacklogEntry._fields)


class PrefixOrder:
    """Requests sorted so that those with a common prefix are neighbours, in 32 bytes each."""

    def __init__(self) -> None:
        self._numbers = array("Q")

    def __len__(self) -> int:
        return len(self._numbers) // _WIDTH

    def __getitem__(self, at: int) -> BacklogEntry:
        return BacklogEntry(*self._numbers[at * _WIDTH : (at + 1) * _WIDTH])

    def add(self, entry: BacklogEntry) -> None:
        self._numbers.extend(entry)

    def to_bytes(self) -> bytes:
        return self._numbers.tobytes()

    def extend(self, data: bytes) -> None:
        """Add the entries that another order's `to_bytes` gave."""
        self._numbers.frombytes(data)


class Backlog:
    """Holds a batch's lines. Its methods raise `sqlite3.Error` if its disk is full."""

    def __init__(self, path: Path | None = None, *, saved: bool = False) -> None:
        """With no `path`, the file has no name, so not even SIGKILL leaves it behind."""
        self.total = self.pending = 0
        if path and saved:
            self._db = sqlite3.connect(f"{path.absolute().as_uri()}?immutable=1", uri=True)
        else:
            self._db = sqlite3.connect(path or "")
            self._db.executescript(_SCHEMA)

    @classmethod
    def saved(cls, path: Path) -> Self:
        """Open one that `save` has finished. Its file, a stored format, never changes again."""
        return cls(path, saved=True)

    def save(self) -> None:
        self._db.commit()

    def begin_run(self) -> None:
        """Copy a saved backlog's list of pending lines into memory, where `settle` shortens it."""
        self._db.executescript(_COPY_PENDING)
        (self.total,) = self._db.execute("SELECT count(*) FROM pending").fetchone()
        self.pending = self.total

    def close(self) -> None:
        self._db.close()

    def load(self, lines: Iterable[BatchRequest | BadLine]) -> None:
        for line in lines:
            self.total += 1
            if line.custom_id is not None and (first := self._line_of(line.custom_id)):
                message = f"The custom_id {quoted(line.custom_id)} repeats that of line {first}."
                self._add_bad(BadLine(line.line, None, message))
            elif isinstance(line, BadLine):
                self._add_bad(line)
            else:
                self._add(line)

    def settle(self, custom_id: str, digest: str) -> str | None:
        """Takes an earlier run's result as a line's. Says what is wrong if it answers none."""
        query = "SELECT line, digest FROM lines WHERE custom_id = ?"
        found = self._db.execute(query, [json.dumps(custom_id)]).fetchone()
        if found is None:
            return f"the input has no custom_id {quoted(custom_id)}"
        if found[1] != digest:
            return f"it answers another request than {quoted(custom_id)} of the input"
        if not self._db.execute("DELETE FROM pending WHERE line = ?", found[:1]).rowcount:
            return f"it is a second result for {quoted(custom_id)}"
        self.pending -= 1
        return None

    def bad_lines(self) -> Iterator[BadLine]:
        query = "SELECT line, custom_id, problem FROM lines WHERE problem NOT NULL ORDER BY line"
        for line, custom_id, problem in self._db.execute(query):
            yield BadLine(line, custom_id and json.loads(custom_id), json.loads(problem))

    def models(self) -> set[str | None]:
        """The names that the pending requests give."""
        return {
            json.loads(name) for (name,) in self._db.execute("SELECT DISTINCT model FROM pending")
        }

    def by_prefix(self) -> Iterator[tuple[str | None, BacklogEntry]]:
        """The pending requests, each with its `model`."""
        before = b""
        query = "SELECT model, line, size, body_bytes, keys FROM pending ORDER BY model, keys, line"
        for model, line, size, body_bytes, keys in self._db.execute(query):
            shared = _common(before, keys) // _KEY_BYTES * _CHUNK_BYTES
            yield json.loads(model), BacklogEntry(line, shared, size, body_bytes)
            before = keys

    def fetch(self, line: int) -> StoredLine:
        query = "SELECT custom_id, digest, url, body FROM lines NATURAL JOIN bodies WHERE line = ?"
        custom_id, digest, url, body = self._db.execute(query, [line]).fetchone()
        return StoredLine(line, json.loads(custom_id), digest, ROUTES[url], body)

    def _line_of(self, custom_id: str) -> int | None:
        query = "SELECT line FROM lines WHERE custom_id = ?"
        found = self._db.execute(query, [json.dumps(custom_id)]).fetchone()
        return found[0] if found else None

    def _add_bad(self, bad: BadLine) -> None:
        row = bad.line, bad.custom_id and json.dumps(bad.custom_id), json.dumps(bad.message)
        self._db.execute("INSERT INTO lines VALUES (?, ?, ?, NULL, NULL)", row)

    def _add(self, request: BatchRequest) -> None:
        line, execute = request.line, self._db.execute
        name = request.body.fields.get("model")
        model = name if isinstance(name, str) else None
        row = line, json.dumps(request.custom_id), request.digest, request.route.path
        execute("INSERT INTO lines VALUES (?, ?, NULL, ?, ?)", row)
        execute("INSERT INTO bodies VALUES (?, ?)", (line, request.body.raw))
        place = line, json.dumps(model), len(request.body.raw), *_measure(request, model)
        execute("INSERT INTO pending VALUES (?, ?, ?, ?, ?)", place)
        self.pending += 1


def _measure(request: BatchRequest, model: str | None) -> tuple[int, bytes]:
    """The prompt's size and keys. Text orders as well as ids do, so nothing is tokenised twice."""
    fields = request.body.fields
    prompt = UNREADABLE
    with suppress(RecursionError):
        prompt = request.route.read(fields)[0]
    text = prompt.text
    if prompt.ids is not None:
        with suppress(OverflowError):
            text = array("I", prompt.ids).tobytes()
    salt = fields.get("cache_salt")
    root = root_key(model or "", salt if isinstance(salt, str) else None)
    keys = string_prefix(text, _CHUNK_BYTES, root, prompt.options).keys
    return len(text), array("Q", keys).tobytes()


def _common(first: bytes, second: bytes) -> int:
    """How many leading bytes are the same."""
    length = min(len(first), len(second))
    differing = int.from_bytes(first[:length]) ^ int.from_bytes(second[:length])
    return length - (differing.bit_length() + 7) // 8

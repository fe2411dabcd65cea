"""Prefix keys: chained xxh3-64 hashes, each of which covers all that precedes it."""

from array import array
from collections.abc import Iterator, Sequence
from enum import Enum
from functools import cached_property
from io import BytesIO
from itertools import repeat
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Struct
from xxhash import xxh3_64_intdigest

V = TypeVar("V")

_ENTRY_BYTES = 300  # For a key, its place in a dict, and the headers of a few small objects.

_PAGE_CHUNKS = 32
_PAGES_BYTES = 16 << 20  # For the keys of about 200 MB of text.


class Memo(Generic[V]):
    """Remembers results by a 64-bit key, within a limit on memory. Threads may share one.

    It forgets what has not been used, half of its room at a time.
    """

    def __init__(self, max_bytes: int) -> None:
        self._half = max_bytes // 2
        self._young: dict[int, tuple[V, int]] = {}
        self._old: dict[int, tuple[V, int]] = {}
        self._young_bytes = 0

    def get(self, key: int) -> V | None:
        if entry := self._young.get(key):
            return entry[0]
        if entry := self._old.pop(key, None):
            self.put(key, *entry)
            return entry[0]
        return None

    def put(self, key: int, value: V, size: int) -> None:
        if size > self._half:
            return
        if self._young_bytes + size > self._half:
            self._old, self._young, self._young_bytes = self._young, {}, 0
        self._young[key] = value, size
        self._young_bytes += size + _ENTRY_BYTES


class Unit(Enum):
    BYTES = "bytes"
    TOKENS = "tokens"


class Prefix(Struct, frozen=True):
    """All that the scheduler knows of a prompt."""

    keys: bytes  # Packed: one for each whole chunk or block, or one for a text shorter than that.
    size: int  # Of the whole prompt, in `unit`.
    unit: Unit
    exact: bool  # The keys are those of the very ids that the engine will see.
    rest: int = 0  # A digest of a text's end, after its last key.


def pack(keys: list[int]) -> bytes:
    return array("Q", keys).tobytes()


def root_key(model: str, salt: str | None = None) -> int:
    """The key before the first. `model` is the adapter's name where there is one."""
    key = xxh3_64_intdigest(model.encode(errors="surrogatepass"))
    return key if salt is None else xxh3_64_intdigest(salt.encode(errors="surrogatepass"), key)


def chain(data: bytes, width: int, parent: int) -> list[int]:
    """Return a key for each whole `width` bytes of `data`, chained from `parent`."""
    pieces = map(BytesIO(data).read, repeat(width, len(data) // width))
    keys = [parent]
    # The list feeds its own growth, each key seeding the next, so the whole loop runs in C.
    keys.extend(map(xxh3_64_intdigest, pieces, keys))
    del keys[0]
    return keys


def block_keys(ids: Sequence[int], block_tokens: int, parent: int) -> list[int]:
    """Return a key for each whole block of `ids`. Raises OverflowError for an id over 32 bits."""
    packed = array("I")
    packed.fromlist(ids if type(ids) is list else list(ids))  # Quicker than the constructor.
    return chain(packed.tobytes(), block_tokens * packed.itemsize, parent)


def token_prefix(ids: Sequence[int], block_tokens: int, root: int, *, exact: bool = True) -> Prefix:
    return Prefix(pack(block_keys(ids, block_tokens, root)), len(ids), Unit.TOKENS, exact)


def string_prefix(text: bytes, chunk_bytes: int, root: int, options: bytes = b"") -> Prefix:
    """`options` are whatever changes the rendering without being part of the text."""
    seed = _string_seed(options, root)
    keys = chain(text, min(chunk_bytes, len(text) or 1), seed)
    return _of_text(text, pack(keys), chunk_bytes)


class Pages:
    """The keys of long texts, a page at a time: one hash of a known page stands for many."""

    def __init__(self, chunk_bytes: int, max_bytes: int = _PAGES_BYTES) -> None:
        self._chunk_bytes = chunk_bytes
        self._memo = Memo[bytes](max_bytes)

    def string_prefix(self, text: bytes, root: int, options: bytes = b"") -> Prefix:
        """Return the same keys as the module's `string_prefix`, reusing earlier work."""
        width = self._chunk_bytes
        size = width * _PAGE_CHUNKS
        if len(text) < size:
            return string_prefix(text, width, root, options)
        parent = _string_seed(options, root)
        keys, view = array("Q"), memoryview(text)
        for end in range(size, len(text) + 1, size):
            page = view[end - size : end]
            name = xxh3_64_intdigest(page, parent)
            if (known := self._memo.get(name)) is None:
                known = pack(chain(bytes(page), width, parent))
                self._memo.put(name, known, len(known))
            keys.frombytes(known)
            parent = keys[-1]
        keys.fromlist(chain(text[len(keys) * width :], width, parent))
        return _of_text(text, keys.tobytes(), width)


def _of_text(text: bytes, keys: bytes, width: int) -> Prefix:
    rest = xxh3_64_intdigest(text[len(text) // width * width :])
    return Prefix(keys, len(text), Unit.BYTES, False, rest)


def _string_seed(options: bytes, root: int) -> int:
    return xxh3_64_intdigest(b"string:" + options, root)


class LazyIds(Sequence[int]):
    """A prompt's ids, which become integers only if someone asks for one."""

    def __init__(self, pieces: list[bytes], count: int) -> None:
        """`pieces` are text with a comma before each id."""
        self._pieces, self._count = pieces, count

    def json(self) -> bytes:
        first, *others = [*filter(None, self._pieces)] or [b""]
        return b"".join([b"[", first[1:], *others, b"]"])

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return self._ids[index]

    def __iter__(self) -> Iterator[int]:
        return iter(self._ids)

    def __eq__(self, other: object) -> bool:
        return self._ids == other

    @cached_property
    def _ids(self) -> list[int]:
        return msgspec.json.decode(self.json(), type=list[int])

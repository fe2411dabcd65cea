"""Token keys from the ids in a reply, which tie a prompt hashed as text to the KV events."""

from operator import eq

import msgspec
from xxhash import xxh3_64_intdigest

from prefixgate.routing.hashing import block_keys, chain
from prefixgate.routing.index.tree import KEY, pack

# The next turn may render the end of this one differently, so parsing resumes this far before it.
_UNSTABLE_TOKENS = 32
_PAGE_BYTES = 8192

_decode = msgspec.json.Decoder(list[int]).decode


class ReplyIds(msgspec.Struct, gc=False):
    packed: bytes  # One key for each whole block.
    tokens: int
    # Where a longer array that starts the same way can be picked up:
    resume_blocks: int
    resume_offset: int  # In the JSON text, just after a bracket or comma.
    resume_digest: int  # Of the text up to there.
    pages: bytes  # Chained keys of the text, which show how far any other array agrees with it.

    @property
    def keys(self) -> memoryview:
        return memoryview(self.packed).cast("Q")


def read_ids(raw: bytes, unit: int, root: int, earlier: ReplyIds | None) -> ReplyIds | None:
    """Parses only what `raw`, a JSON array, adds to `earlier`. None if it is no array of ids."""
    text = memoryview(raw)
    known, offset, parent = b"", 1, root
    pages = pack(chain(raw, _PAGE_BYTES, root))
    if earlier and (shared := _shared(raw, pages, earlier, unit, root)):
        blocks, offset = shared
        known, parent = earlier.packed[: blocks * KEY], earlier.keys[blocks - 1]
    try:
        ids = _decode(raw[:1] + text[offset:])
        packed = known + pack(block_keys(ids, unit, parent))
    except (msgspec.DecodeError, OverflowError):
        return None
    stable = max(0, len(ids) - _UNSTABLE_TOKENS) // unit
    if stable:
        offset = _back(raw, len(raw), len(ids) - stable * unit)
    blocks = len(known) // KEY
    digest = xxh3_64_intdigest(text[:offset], root)
    return ReplyIds(packed, blocks * unit + len(ids), blocks + stable, offset, digest, pages)


def _shared(
    raw: bytes, pages: bytes, earlier: ReplyIds, unit: int, root: int
) -> tuple[int, int] | None:
    """How many blocks `raw` is known to share with `earlier`, and where in it they end."""
    offset = earlier.resume_offset
    if xxh3_64_intdigest(memoryview(raw)[:offset], root) == earlier.resume_digest:
        return (earlier.resume_blocks, offset) if earlier.resume_blocks else None
    same = sum(map(eq, memoryview(pages).cast("Q"), memoryview(earlier.pages).cast("Q")))
    blocks, beyond = divmod(raw.count(b",", 0, same * _PAGE_BYTES), unit)
    return (blocks, _back(raw, same * _PAGE_BYTES, beyond + 1)) if blocks else None


def _back(raw: bytes, offset: int, commas: int) -> int:
    """The place just after the comma that is this many before `offset`."""
    for _ in range(commas):
        offset = raw.rfind(b",", 0, offset)
    return offset + 1

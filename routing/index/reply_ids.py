"""Token keys from the ids in a reply, which tie a prompt hashed as text to the KV events."""

import msgspec
from xxhash import xxh3_64_intdigest

from prefixgate.routing.hashing import block_keys
from prefixgate.routing.index.tree import KEY, pack

# The next turn may render the end of this one differently, so parsing resumes this far before it.
_UNSTABLE_TOKENS = 32

_decode = msgspec.json.Decoder(list[int]).decode


class ReplyIds(msgspec.Struct, gc=False):
    packed: bytes  # One key for each whole block.
    tokens: int
    # Where a longer array that starts the same way can be picked up:
    resume_blocks: int
    resume_offset: int  # In the JSON text, just after a bracket or comma.
    resume_digest: int  # Of the text up to there.

    @property
    def keys(self) -> memoryview:
        return memoryview(self.packed).cast("Q")


def read_ids(raw: bytes, unit: int, root: int, earlier: ReplyIds | None) -> ReplyIds | None:
    """Parses only what `raw`, a JSON array, adds to `earlier`. None if it is no array of ids."""
    text = memoryview(raw)
    known, offset, parent = b"", 1, root
    if earlier and earlier.resume_blocks and _continues(text, earlier, root):
        known, offset = earlier.packed[: earlier.resume_blocks * KEY], earlier.resume_offset
        parent = earlier.keys[earlier.resume_blocks - 1]
    try:
        ids = _decode(raw[:1] + text[offset:])
        packed = known + pack(block_keys(ids, unit, parent))
    except (msgspec.DecodeError, OverflowError):
        return None
    stable = max(0, len(ids) - _UNSTABLE_TOKENS) // unit
    if stable:
        offset = len(raw)
        for _ in range(len(ids) - stable * unit):
            offset = raw.rfind(b",", 0, offset)
        offset += 1
    blocks = len(known) // KEY
    digest = xxh3_64_intdigest(text[:offset], root)
    return ReplyIds(packed, blocks * unit + len(ids), blocks + stable, offset, digest)


def _continues(text: memoryview, earlier: ReplyIds, root: int) -> bool:
    return xxh3_64_intdigest(text[: earlier.resume_offset], root) == earlier.resume_digest

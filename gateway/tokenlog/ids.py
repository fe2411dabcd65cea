"""A record's ids as a packed array, which is small and quick to compare."""

from array import array
from typing import TypeAlias

import msgspec

Ids: TypeAlias = "array[int]"

_SLICE_BYTES = 1 << 18
_decode = msgspec.json.Decoder(list[int], strict=False).decode


def unpack_ids(raw: msgspec.Raw) -> "Ids | None":
    """None for null, and for whatever else is not a list of token ids."""
    text = bytes(raw)
    if not text.startswith(b"["):
        return None
    ids = array("I")
    start = 1
    try:
        while start:  # A slice at a time: as a list, ids take ten times the memory.
            comma = text.find(b",", start + _SLICE_BYTES)
            ids.fromlist(_decode(b"[%b]" % text[start:comma]))
            start = comma + 1
    except (msgspec.DecodeError, OverflowError):
        return None
    return ids


def common_length(first: Ids, second: Ids, first_at: int = 0, second_at: int = 0) -> int:
    """For how many ids the two agree, from the given places on."""
    limit = min(len(first) - first_at, len(second) - second_at)
    length, step = 0, limit
    while step:
        a, b = first_at + length, second_at + length
        if first[a : a + step] == second[b : b + step]:
            length += step
            step = min(step, limit - length)
        else:
            step //= 2
    return length


def first_difference(first: Ids, second: Ids) -> int | None:
    """None if they are equal. If one only goes on where the other ends, that is the place."""
    return None if first == second else common_length(first, second)

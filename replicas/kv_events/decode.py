"""From vLLM's msgpack batches to the scheduler's cache events. No I/O, and it never raises."""

from array import array
from itertools import chain, groupby
from operator import attrgetter
from typing import Any

from msgspec import Raw, Struct, msgpack

from prefixgate.routing.messages import (
    BlocksCopied,
    BlocksRemoved,
    BlocksStored,
    CacheCleared,
    CacheEvent,
    Medium,
)
from prefixgate.routing.prompt.hashing import root_key

# Older versions send an event as an array: its type, then as many of these as they know.
_ARRAY_FIELDS = {
    "BlockStored": (
        *("block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id", "medium"),
        *("lora_name", "extra_keys", "group_idx", "kv_cache_spec_kind"),
    ),
    "BlockRemoved": ("block_hashes", "medium", "group_idx"),
}
# Cache groups that keep only part of a prefix, so that their blocks say little about a hit.
_PARTIAL_KINDS = ("sliding", "mamba", "local", "cross", "encoder", "unknown")
_MEDIA = {"GPU": Medium.GPU, "CPU": Medium.HOST, "STORAGE": Medium.DISK}
_NIL = Raw(b"\xc0")
_UNREADABLE = (ValueError, TypeError, OverflowError, RecursionError)


class _Event(Struct, gc=False, tag=True, tag_field="type"):
    block_hashes: list[int | bytes] = []
    medium: str | None = None
    group_idx: int | None = None
    locality: str | None = None


class AllBlocksCleared(_Event):
    pass


class BlockRemoved(_Event):
    pass


class BlockStored(_Event):
    parent_block_hash: int | bytes | None = None
    token_ids: Raw = _NIL
    block_size: int = 0
    lora_id: int | None = None
    lora_name: str | None = None
    extra_keys: Raw = _NIL
    kv_cache_spec_kind: str | None = None
    session_id: str | None = None


_Any = BlockRemoved | BlockStored | AllBlocksCleared


class _Batch(Struct, array_like=True):
    time: Raw
    events: list[_Any]


class _OddBatch(Struct, array_like=True):
    time: Raw
    events: list[Any]


_read_batch, _read_event = msgpack.Decoder(_Batch).decode, msgpack.Decoder(_Any).decode
_kind_of = attrgetter("__class__", "medium", "group_idx", "locality")
_hashes_of = attrgetter("block_hashes")


class Decoder:
    """Decodes the events of one engine process, and remembers which cache group it follows."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._group: int | None = None
        self._saw_partial_group = False

    @property
    def useful(self) -> bool:
        """Whether the events tell anything. They do not without a full-attention group."""
        return self._group is not None or not self._saw_partial_group

    def decode(self, payload: bytes) -> tuple[list[CacheEvent], int]:
        """A batch's events, and how many could not be understood.

        vLLM tells of most blocks in an event each. Runs of those become one.
        """
        batch, skipped = _read(payload)
        events: list[CacheEvent] = []
        for (kind, name, group, locality), run in groupby(batch, _kind_of):
            medium = _MEDIA.get((name or "GPU").upper())
            if medium is Medium.DISK and locality == "LOCAL":
                medium = Medium.OWN_DISK
            if kind is AllBlocksCleared:
                events.append(CacheCleared(only_gpu=True))
            elif medium is None or (group is not None and self._group not in (None, group)):
                continue
            elif kind is BlockRemoved or medium is not Medium.GPU:
                hashes = _numbers([*chain.from_iterable(map(_hashes_of, run))])
                told = BlocksRemoved if kind is BlockRemoved else BlocksCopied
                events.append(told(hashes, medium))
            else:
                for stored in run:
                    assert isinstance(stored, BlockStored)
                    skipped += not self._add_stored(stored, events)
        return events, skipped

    def _add_stored(self, event: BlockStored, events: list[CacheEvent]) -> bool:
        """Returns whether it was understood."""
        kind = event.kv_cache_spec_kind or ""
        if kind != "full_attention" and any(word in kind for word in _PARTIAL_KINDS):
            self._saw_partial_group = True
            return True
        # An old version's adapter is known only by a number.
        if event.block_size < 1 or (event.lora_id and not event.lora_name):
            return False
        if event.group_idx is not None:
            self._group = event.group_idx
        parent = event.parent_block_hash
        stored = BlocksStored(
            _numbers(event.block_hashes),
            None if parent is None else _number(parent),
            event.token_ids,
            event.block_size,
            self._root(event) if parent is None else 0,
            event.session_id or "",
        )
        events.append(stored)
        return True

    def _root(self, event: BlockStored) -> int:
        salt = None
        try:
            extra_keys = msgpack.decode(event.extra_keys)
        except _UNREADABLE:
            extra_keys = None
        match extra_keys:
            case [list(keys), *_]:
                # Unlabelled: the adapter's name if any, [hash, offset] for each medium, the salt.
                rest = keys[1:] if event.lora_name else keys
                salt = next((key for key in rest if isinstance(key, str)), None)
        return root_key(event.lora_name or self._model, salt)


def _read(payload: bytes) -> tuple[list[_Any], int]:
    """An event of an old form is put in today's, and an odd one does not spoil its batch."""
    try:
        return _read_batch(payload).events, 0
    except _UNREADABLE:
        pass
    try:
        odd = msgpack.decode(payload, type=_OddBatch).events
    except _UNREADABLE:
        return [], 1
    events = []
    for event in odd:
        match event:
            case [str(kind), *values]:
                event = {
                    "type": kind,
                    **dict(zip(_ARRAY_FIELDS.get(kind, ()), values, strict=False)),
                }
        try:
            events.append(_read_event(msgpack.encode(event)))
        except _UNREADABLE:
            continue
    return events, len(odd) - len(events)


def _numbers(hashes: list[Any]) -> list[int]:
    try:
        array("Q").fromlist(hashes)
    except (TypeError, OverflowError):
        return list(map(_number, hashes))
    return hashes


def _number(value: int | bytes) -> int:
    """The low 64 bits, unsigned: what vLLM itself sends when asked for integers."""
    return int.from_bytes(value[-8:], "big") if isinstance(value, bytes) else value % 2**64

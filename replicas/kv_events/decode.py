"""From vLLM's msgpack batches to the scheduler's cache events. No I/O, and it never raises."""

from array import array
from itertools import groupby
from operator import attrgetter
from typing import Any

import msgspec
from msgspec.structs import asdict

from prefixgate.routing.hashing import root_key
from prefixgate.routing.messages import (
    BlocksRemoved,
    BlocksStored,
    CacheCleared,
    CacheEvent,
    EngineHash,
)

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
_NO_HASHES = {"block_hashes": None}


class _Malformed(Exception):
    pass


class _Event(msgspec.Struct, gc=False):
    """As today's vLLM writes one. Far quicker to read than a dict, and there are many."""

    type: str
    block_hashes: list[int | bytes]
    medium: str | None = None
    group_idx: int | None = None
    parent_block_hash: Any = None
    token_ids: Any = None
    block_size: Any = None
    lora_id: Any = None
    lora_name: Any = None
    extra_keys: Any = None
    kv_cache_spec_kind: Any = None


class _Batch(msgspec.Struct, array_like=True):
    time: Any
    events: list[_Event]


_read_batch = msgspec.msgpack.Decoder(_Batch).decode
_kind_of = attrgetter("type", "medium", "group_idx")


class Decoder:
    """For one engine process: it remembers which cache group it follows."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._group: int | None = None
        self._saw_partial_group = False

    @property
    def useful(self) -> bool:
        """False for a model that turns out to have no full-attention group."""
        return self._group is not None or not self._saw_partial_group

    def decode(self, payload: bytes) -> tuple[list[CacheEvent], int]:
        """A batch's events for the main cache, and how many could not be understood."""
        try:
            batch = _read(payload)
        except (ValueError, TypeError, OverflowError, RecursionError):
            return [], 1
        if not (isinstance(batch, list) and len(batch) >= 2 and isinstance(batch[1], list)):
            return [], 1
        return self._events(batch[1])

    def _events(self, batch: list[Any]) -> tuple[list[CacheEvent], int]:
        """vLLM tells of each evicted block in an event of its own. Runs of those become one."""
        events: list[CacheEvent] = []
        removed: list[EngineHash] = []
        skipped, run_fields = 0, None
        for raw in batch:
            try:
                fields = raw if type(raw) is dict else _as_map(raw)
                if run_fields and fields | _NO_HASHES == run_fields:
                    removed += _hashes(fields)
                    continue
                run_fields = None
                if event := self._event(fields):
                    events.append(event)
                if isinstance(event, BlocksRemoved):
                    removed, run_fields = event.hashes, fields | _NO_HASHES
            except _Malformed:
                skipped += 1
        return events, skipped

    def _event(self, event: dict[Any, Any]) -> CacheEvent | None:
        kind = event.get("type")
        if kind == "AllBlocksCleared":
            return CacheCleared()
        if kind not in ("BlockStored", "BlockRemoved"):
            raise _Malformed
        if (_text(event, "medium") or "GPU").upper() != "GPU":
            return None
        group = event["group_idx"] if isinstance(event.get("group_idx"), int) else None
        if group is not None and self._group not in (None, group):
            return None
        if kind == "BlockRemoved":
            return BlocksRemoved(_hashes(event))
        if any(word in _text(event, "kv_cache_spec_kind") for word in _PARTIAL_KINDS):
            self._saw_partial_group = True
            return None
        stored = self._stored(event)
        self._group = self._group if group is None else group
        return stored

    def _stored(self, event: dict[Any, Any]) -> BlocksStored:
        hashes, ids, size = _hashes(event), event.get("token_ids"), event.get("block_size")
        if not (isinstance(ids, list) and isinstance(size, int) and size > 0):
            raise _Malformed
        if len(ids) != len(hashes) * size:
            raise _Malformed
        try:
            array("I").fromlist(ids)
        except (TypeError, OverflowError):
            raise _Malformed from None
        parent = event.get("parent_block_hash")
        root = self._root(event, salted=parent is None)
        return BlocksStored(hashes, None if parent is None else _hash(parent), ids, size, root)

    def _root(self, event: dict[Any, Any], *, salted: bool) -> int:
        adapter = _text(event, "lora_name")
        if event.get("lora_id") and not adapter:
            raise _Malformed  # An old version's adapter, of which we know only a number.
        salt = None
        match event.get("extra_keys"):
            case [list(keys), *_] if salted:
                # Unlabelled: the adapter's name if any, [hash, offset] for each medium, the salt.
                rest = keys[1:] if adapter else keys
                salt = next((key for key in rest if isinstance(key, str)), None)
        return root_key(adapter or self._model, salt)


def _read(payload: bytes) -> Any:
    try:
        batch = _read_batch(payload)
    except msgspec.ValidationError:
        return msgspec.msgpack.decode(payload)
    events: list[dict[str, Any]] = []
    for (kind, medium, group), run in groupby(batch.events, _kind_of):
        if kind == "BlockRemoved":
            hashes = [each for event in run for each in event.block_hashes]
            events.append(asdict(_Event(kind, hashes, medium, group)))
        else:
            events += map(asdict, run)
    return [batch.time, events]


def _as_map(event: object) -> dict[Any, Any]:
    match event:
        case [str(kind), *values]:
            return {"type": kind, **dict(zip(_ARRAY_FIELDS.get(kind, ()), values, strict=False))}
    raise _Malformed


def _text(event: dict[Any, Any], name: str) -> str:
    value = event.get(name)
    return value if isinstance(value, str) else ""


def _hashes(event: dict[Any, Any]) -> list[EngineHash]:
    hashes = event.get("block_hashes")
    if not isinstance(hashes, list):
        raise _Malformed
    try:
        array("Q").fromlist(hashes)
    except (TypeError, OverflowError):
        return [_hash(each) for each in hashes]
    return hashes


def _hash(value: object) -> int:
    """The low 64 bits, unsigned: what vLLM itself sends when asked for integers."""
    if isinstance(value, bytes):
        return int.from_bytes(value[-8:], "big")
    if isinstance(value, int):
        return value % 2**64
    raise _Malformed

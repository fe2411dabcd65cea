"""A prefix cache of whole messages, which tells of its blocks as vLLM does."""

import time
from collections import OrderedDict
from itertools import accumulate, count
from typing import Any

import msgspec
import zmq

from prefixgate.loadtest.overhead.engine.tokens import Piece

BLOCK_TOKENS = 16
_SCATTER = 0x9E3779B97F4A7C15  # Makes a block's serial number look like a 64-bit hash.


class Cache:
    def __init__(self, tokens: int, endpoint: str | None) -> None:
        self.capacity = tokens // BLOCK_TOKENS
        self.endpoint = endpoint
        # For each prefix of pieces, the serial numbers of the blocks that end in its last one.
        self._held: OrderedDict[int, range] = OrderedDict()
        self._blocks = self._serial = 0
        self._batches = count()
        if endpoint:
            self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PUB)
            self._socket.set_hwm(100_000)
            self._socket.bind(endpoint)

    def use(self, pieces: list[Piece]) -> int:
        """Stores a prompt, and returns how many of its tokens were there."""
        held = self._held
        keys = list(accumulate((piece.digest for piece in pieces), lambda *pair: hash(pair)))
        first_new, cached, tokens, parent = self._serial, 0, 0, None
        for key, piece in zip(keys, pieces, strict=True):
            before, tokens = tokens, tokens + len(piece.ids)
            if (blocks := held.get(key)) is None:
                end = self._serial + tokens // BLOCK_TOKENS - before // BLOCK_TOKENS
                held[key], self._serial = range(self._serial, end), end
            elif blocks:
                cached, parent = cached + len(blocks), blocks[-1]
        for key in reversed(keys):  # So that a prefix outlives what follows it.
            held.move_to_end(key)
        stored = range(first_new, self._serial)
        self._blocks += len(stored)
        removed = self._evict(keep=len(keys))
        if self.endpoint and stored:
            ids = _last_ids(pieces, tokens - cached * BLOCK_TOKENS)
            self._publish([*map(_removed, removed), _stored(stored, parent, ids)])
        return min(cached, (tokens - 1) // BLOCK_TOKENS) * BLOCK_TOKENS

    def _evict(self, keep: int) -> list[int]:
        removed: list[int] = []
        while self._blocks > self.capacity and len(self._held) > keep:
            blocks = self._held.popitem(last=False)[1]
            self._blocks -= len(blocks)
            removed += reversed(blocks)
        return removed

    def _publish(self, events: list[dict[str, Any]]) -> None:
        batch = msgspec.msgpack.encode([time.time(), events, 0])
        self._socket.send_multipart([b"", next(self._batches).to_bytes(8), batch])


def _last_ids(pieces: list[Piece], wanted: int) -> list[int]:
    start, found = len(pieces), 0
    while found < wanted:
        start -= 1
        found += len(pieces[start].ids)
    ids: list[int] = []
    for piece in pieces[start:]:
        ids += piece.ids
    return ids[found - wanted :]


def _hash(serial: int) -> int:
    return serial * _SCATTER % 2**64


def _stored(blocks: range, parent: int | None, ids: list[int]) -> dict[str, Any]:
    return {
        "type": "BlockStored",
        "block_hashes": list(map(_hash, blocks)),
        "parent_block_hash": None if parent is None else _hash(parent),
        "token_ids": ids[: len(blocks) * BLOCK_TOKENS],
        "block_size": BLOCK_TOKENS,
        "lora_id": None,
        "medium": "GPU",
        "lora_name": None,
        "extra_keys": [None] * len(blocks),
        "group_idx": 0,
        "kv_cache_spec_kind": "full_attention",
    }


def _removed(block: int) -> dict[str, Any]:
    return {"type": "BlockRemoved", "block_hashes": [_hash(block)], "medium": "GPU", "group_idx": 0}

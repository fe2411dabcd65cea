"""A prefix cache of whole messages, which tells of its blocks as vLLM does."""

import time
from collections import OrderedDict
from itertools import accumulate, count, pairwise
from math import inf
from typing import Any

import msgspec
import zmq

from benchmarks.overhead.engine.tokens import Piece

BLOCK_TOKENS = 16
_SCATTER = 0x9E3779B97F4A7C15  # Makes a block's number look like a 64-bit hash.

_Span = tuple[int, int]  # A prefix of pieces, and how many blocks end in its last one.


class Tier:
    def __init__(self, tokens: float = inf) -> None:
        self._capacity, self._blocks = tokens / BLOCK_TOKENS, 0
        self._held: OrderedDict[_Span, None] = OrderedDict()

    def keep(self, spans: list[_Span]) -> tuple[list[_Span], list[int]]:
        """Returns the spans that are new to it, and the hashes of the blocks that they evict."""
        held = self._held
        new = [span for span in spans if span not in held]
        held.update(dict.fromkeys(new))
        for span in reversed(spans):  # So that a prefix outlives what follows it.
            held.move_to_end(span)
        self._blocks += sum([blocks for _, blocks in new])
        removed: list[int] = []
        while self._blocks > self._capacity and len(held) > len(spans):
            span = held.popitem(last=False)[0]
            self._blocks -= span[1]
            removed += reversed(_hashes([span]))
        return new, removed


class Cache:
    """Its lower tiers only cause events: hits are the GPU's."""

    def __init__(
        self, tokens: int, endpoint: str | None, below: dict[str, Tier] | None = None
    ) -> None:
        self.capacity = tokens // BLOCK_TOKENS
        self.endpoint = endpoint
        self._gpu, self._below = Tier(tokens), below or {}
        self._batches = count()
        if endpoint:
            self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PUB)
            self._socket.set_hwm(100_000)
            self._socket.bind(endpoint)

    def use(self, pieces: list[Piece], label: str | None = None) -> int:
        """Stores a prompt, and returns how many of its tokens were there."""
        keys = accumulate((piece.digest for piece in pieces), lambda *pair: hash(pair))
        ends = [0, *accumulate(len(piece.ids) for piece in pieces)]
        sizes = (b // BLOCK_TOKENS - a // BLOCK_TOKENS for a, b in pairwise(ends))
        spans = [span for span in zip(keys, sizes, strict=True) if span[1]]
        new, removed = self._gpu.keep(spans)
        old = spans[: len(spans) - len(new)]
        cached = sum([blocks for _, blocks in old])
        if self.endpoint and new:
            ids = _last_ids(pieces, ends[-1] - cached * BLOCK_TOKENS)
            stored = _stored(_hashes(new), _hashes(old[-1:])[-1] if old else None, ids)
            events = [_removed([each], "GPU") for each in removed]
            self._publish([*events, stored | {"session_id": label} if label else stored])
            for medium, tier in self._below.items():
                self._copy(spans, medium, tier)
        return min(cached, (ends[-1] - 1) // BLOCK_TOKENS) * BLOCK_TOKENS

    def _copy(self, spans: list[_Span], medium: str, tier: Tier) -> None:
        new, removed = tier.keep(spans)
        bare = _stored([], None, []) | {"medium": medium, "block_size": 0}
        events = [bare | {"block_hashes": [each]} for each in sorted(_hashes(new))]
        self._publish([_removed(removed, medium), *events] if removed else events)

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


def _hashes(spans: list[_Span]) -> list[int]:
    return [(key + n * _SCATTER) % 2**64 for key, blocks in spans for n in range(blocks)]


def _stored(hashes: list[int], parent: int | None, ids: list[int]) -> dict[str, Any]:
    return {
        "type": "BlockStored",
        "block_hashes": hashes,
        "parent_block_hash": parent,
        "token_ids": ids[: len(hashes) * BLOCK_TOKENS],
        "block_size": BLOCK_TOKENS,
        "lora_id": None,
        "medium": "GPU",
        "lora_name": None,
        "extra_keys": [None] * len(hashes),
        "group_idx": 0,
        "kv_cache_spec_kind": "full_attention",
    }


def _removed(hashes: list[int], medium: str) -> dict[str, Any]:
    return {"type": "BlockRemoved", "block_hashes": hashes, "medium": medium, "group_idx": 0}

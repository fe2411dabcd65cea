"""Applies KV events, and ties the engines' blocks to the prompts that they belong to.

An event's label names the lease, so no token need be read. Without one, its ids are hashed where
prompts are; otherwise the prompt stays on the estimate.
"""

from collections.abc import Sequence
from math import inf
from sys import byteorder

from prefixgate.routing import tuning
from prefixgate.routing.index.extents import Extent
from prefixgate.routing.index.prompts import CachedPrompt
from prefixgate.routing.index.tiers import DISK, GPU, HOST, EngineCache, IndexEntry, TierRegistry
from prefixgate.routing.index.tree import KEY
from prefixgate.routing.messages import (
    BatchMark,
    BlocksCopied,
    BlocksRemoved,
    BlocksStored,
    CacheCleared,
    CacheEvent,
    DiskDropped,
    Medium,
)
from prefixgate.routing.prompt.hashing import block_keys, pack

_FIRST_STORES = 64  # A tier that nobody told us of will have shown itself by then.
_LEVELS = {Medium.GPU: GPU, Medium.HOST: HOST, Medium.DISK: DISK, Medium.OWN_DISK: DISK}


class EventApplier:
    def __init__(self, registry: TierRegistry, block_tokens: int, hashes_ids: bool) -> None:
        self.labels: dict[str, IndexEntry] = {}
        self._registry = registry
        self._unit = block_tokens
        self._hashes_ids = hashes_ids

    def apply(self, cache: EngineCache, events: Sequence[CacheEvent], now: float) -> None:
        registry = self._registry
        for event in events:
            if isinstance(event, BlocksStored):
                self._stored(cache, event, now)
            elif isinstance(event, BatchMark):
                cache.mark = event
            elif isinstance(event, BlocksRemoved):
                if (tier := cache.tiers.get(_LEVELS[event.medium])) is not None:
                    registry.extents.remove(tier.holder, event.hashes)
                    runs = tier.lru.runs
                    while runs and tier.has_lost(oldest := next(iter(runs)), cache.block, now):
                        registry.tree.cut(oldest, 0)
            elif isinstance(event, BlocksCopied):
                self._copied(cache, event, now)
            elif isinstance(event, CacheCleared):
                self._cleared(cache, event.only_gpu, now)
        registry.fit()

    def dropped(self, event: DiskDropped) -> None:
        if (tier := self._registry.tiers.get(f"disk {event.disk}")) is None:
            return
        if event.hashes is None:
            self._registry.empty(tier)
        else:
            self._registry.extents.remove(tier.holder, event.hashes)

    def _stored(self, cache: EngineCache, event: BlocksStored, now: float) -> None:
        # A hybrid model also announces a prompt's last, partial block, with a smaller size.
        if not event.hashes or event.block_size < cache.heard_block:
            return
        extents, gpu = self._registry.extents, cache.gpu
        if event.block_size > cache.heard_block:
            extents.clear(gpu.holder)
            gpu.followed_since = now if gpu.followed else inf
            cache.block = cache.heard_block = event.block_size
        entry = self.labels.get(event.label)
        if entry is not None and entry.cache is not cache:
            entry = None
        near = entry.near if entry else None
        extent, end, new = extents.store(gpu.holder, event.hashes, event.parent, near)
        cache.stores += 1
        if len(cache.tiers) > 1 or cache.stores <= _FIRST_STORES:
            below = [tier.holder for tier in cache.tiers.values() if tier is not gpu]
            extents.await_copies(event.hashes, extent, below)
        if new and self._hashes_ids and extent.anchored and cache.block % self._unit == 0:
            self._add_keys(extent, event, end, new, entry)
        if entry is not None:
            cached_prompt = entry.cached_prompt
            if cached_prompt.first < 0:
                cached_prompt.first, cached_prompt.blocks = end - len(event.hashes), 0
            if end > cached_prompt.blocks:
                cached_prompt.extent, cached_prompt.blocks = extent, end
            gpu.followed_since = min(gpu.followed_since, entry.sent_at)
        elif extent.keys and (len(event.hashes) > 1 or not new or end - new == extent.start):
            self._add_stranger(cache, extent, end, now)

    def _add_keys(
        self, extent: Extent, event: BlocksStored, end: int, new: int, entry: IndexEntry | None
    ) -> None:
        """For the last `new` blocks of the event."""
        width, start = event.block_size // self._unit * KEY, end - new
        if len(extent.keys) != (start - extent.start) * width or (entry and not entry.prefix.exact):
            return
        if entry is not None:  # The prompt's are known, and only the reply's need hashing.
            start = max(start, min(end, len(entry.prefix.keys) // width))
            extent.keys += entry.prefix.keys[(end - new) * width : start * width]
        if start == end or (ids := event.ids()) is None:
            return
        above = extent.keys or (_keys_of(extent.parent, start, width) if extent.parent else b"")
        if above or not start:
            parent = int.from_bytes(above[-KEY:], byteorder) if start else event.root
            ids = ids[(start - end) * event.block_size :]
            extent.keys += pack(block_keys(ids, self._unit, parent))

    def _add_stranger(self, cache: EngineCache, extent: Extent, end: int, now: float) -> None:
        """A prompt that is known from its events alone."""
        parts, at, width = [], end, cache.block // self._unit * KEY
        above: Extent | None = extent
        while above is not None:
            parts.append(_keys_of(above, at, width))
            at, above = above.start, above.parent
        if len(keys := b"".join(reversed(parts))) < end * width or not width:
            return
        tokens = end * cache.block
        cached_prompt = CachedPrompt(cache.info.id, len(keys) // KEY, tokens, self._unit, 0, tokens)
        (
            cached_prompt.ended_at,
            cached_prompt.prefilled,
            cached_prompt.extent,
            cached_prompt.blocks,
        ) = now, True, extent, end
        cache.gpu.followed_since = min(cache.gpu.followed_since, now)
        for tier in cache.tiers.values():
            self._registry.add(tier, keys, cached_prompt, now)
        self._registry.fit_cache(cache, now)

    def _copied(self, cache: EngineCache, event: BlocksCopied, now: float) -> None:
        level = _LEVELS[event.medium]
        tier = self._registry.lower(cache, level, own=event.medium is Medium.OWN_DISK)
        if self._registry.extents.copy(tier.holder, set(event.hashes)) and not tier.followed:
            recent = cache.recent[-1].cached_prompt.ended_at if cache.recent else now
            tier.followed_since = max(recent, now - tuning.EVENTS_LATE_S)
            cache.attach(level, tier, proven=True)

    def _cleared(self, cache: EngineCache, only_gpu: bool, now: float) -> None:
        """It comes with the engine's next step, so it spares prompts that have had no event."""
        registry = self._registry
        for tier in registry.private(cache):
            if tier is cache.gpu or not only_gpu:
                registry.empty(tier)
            else:
                tier.doubted_until = now
        late = [e for e in cache.recent if now < e.cached_prompt.ended_at + tuning.EVENTS_LATE_S]
        for entry in [*late, *registry.open.values()]:
            if entry.cache is cache and entry.cached_prompt.first < 0:
                entry.cached_prompt.extent, entry.cached_prompt.blocks = None, 0
                entry.run = registry.add(cache.gpu, entry.prefix.keys, entry.cached_prompt, now)


def _keys_of(extent: Extent, end: int, width: int) -> bytes:
    """Its keys up to the block `end`, at `width` bytes a block; none unless all are known."""
    size = (end - extent.start) * width
    return extent.keys[:size] if len(extent.keys) >= size else b""

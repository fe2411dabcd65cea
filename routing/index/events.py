"""Applies KV events, and ties the engines' blocks to the prompts that they belong to.

An event's label names its lease, so no token has to be read. In token mode, the ids of an event
with no label are hashed as a prompt's are. Any other prompt stays on the estimate.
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

_FIRST_STORES = 64  # A tier that nobody told us of will have shown itself within this many stores.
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
                    registry.extents.remove(tier.stored, event.hashes)
                    runs = tier.lru.runs
                    while runs and tier.has_lost(oldest := next(iter(runs)), cache.block, now):
                        registry.tree.cut(oldest, 0)
            elif isinstance(event, BlocksCopied):
                self._copied(cache, event, now)
            elif isinstance(event, CacheCleared):
                self._cleared(cache, event.only_gpu, now)
        registry.fit()

    def dropped(self, event: DiskDropped) -> None:
        """Forget blocks that the gateway has deleted from a shared folder."""
        if (tier := self._registry.tiers.get(f"disk {event.disk}")) is None:
            return
        if event.hashes is None:
            self._registry.empty(tier)
        else:
            self._registry.extents.remove(tier.stored, event.hashes)

    def _stored(self, cache: EngineCache, event: BlocksStored, now: float) -> None:
        # A hybrid model also announces a prompt's last, partial block, with a smaller size.
        if not event.hashes or event.block_size < cache.event_block:
            return
        extents, gpu = self._registry.extents, cache.gpu
        if event.block_size > cache.event_block:
            extents.clear(gpu.stored)
            gpu.events_since = now if gpu.has_events else inf
            cache.block = cache.event_block = event.block_size
        entry = self.labels.get(event.label)
        if entry is not None and entry.cache is not cache:
            entry = None
        near = entry.near if entry else None
        extent, end, new = extents.store(gpu.stored, event.hashes, event.parent, near)
        cache.stores += 1
        if len(cache.tiers) > 1 or cache.stores <= _FIRST_STORES:
            below = [tier.stored for tier in cache.tiers.values() if tier is not gpu]
            extents.await_copies(event.hashes, extent, below)
        if new and self._hashes_ids and extent.anchored and cache.block % self._unit == 0:
            self._add_keys(extent, event, end, new, entry)
        if entry is not None:
            prompt = entry.prompt
            if prompt.first < 0:
                prompt.first, prompt.blocks = end - len(event.hashes), 0
            if end > prompt.blocks:
                prompt.extent, prompt.blocks = extent, end
            gpu.events_since = min(gpu.events_since, entry.sent_at)
        elif extent.keys and (len(event.hashes) > 1 or not new or end - new == extent.start):
            self._add_unlabelled(cache, extent, end, now)

    def _add_keys(
        self, extent: Extent, event: BlocksStored, end: int, new: int, entry: IndexEntry | None
    ) -> None:
        """Give the extent our own keys for the last `new` blocks of the event."""
        width, start = event.block_size // self._unit * KEY, end - new
        if len(extent.keys) != (start - extent.start) * width or (entry and not entry.prefix.exact):
            return
        if entry is not None:  # The prompt's keys are known, so only the reply needs hashing.
            start = max(start, min(end, len(entry.prefix.keys) // width))
            extent.keys += entry.prefix.keys[(end - new) * width : start * width]
        if start == end or (ids := event.ids()) is None:
            return
        above = extent.keys or (_keys_of(extent.parent, start, width) if extent.parent else b"")
        if above or not start:
            parent = int.from_bytes(above[-KEY:], byteorder) if start else event.root
            ids = ids[(start - end) * event.block_size :]
            extent.keys += pack(block_keys(ids, self._unit, parent))

    def _add_unlabelled(self, cache: EngineCache, extent: Extent, end: int, now: float) -> None:
        """Index a prompt that is known only from its events, such as another client's."""
        parts, at, width = [], end, cache.block // self._unit * KEY
        above: Extent | None = extent
        while above is not None:
            parts.append(_keys_of(above, at, width))
            at, above = above.start, above.parent
        if len(keys := b"".join(reversed(parts))) < end * width or not width:
            return
        tokens = end * cache.block
        prompt = CachedPrompt(
            engine=cache.info.id,
            depth=len(keys) // KEY,
            size=tokens,
            width=self._unit,
            rest=0,
            tokens=tokens,
            ended_at=now,
            prefilled=True,
            extent=extent,
            blocks=end,
        )
        cache.gpu.events_since = min(cache.gpu.events_since, now)
        for tier in cache.tiers.values():
            self._registry.add(tier, keys, prompt, now)
        self._registry.fit_cache(cache, now)

    def _copied(self, cache: EngineCache, event: BlocksCopied, now: float) -> None:
        level = _LEVELS[event.medium]
        tier = self._registry.lower(cache, level, own=event.medium is Medium.OWN_DISK)
        if self._registry.extents.copy(tier.stored, set(event.hashes)) and not tier.has_events:
            recent = cache.recent[-1].prompt.ended_at if cache.recent else now
            tier.events_since = max(recent, now - tuning.EVENTS_LATE_S)
            cache.attach(level, tier, proven=True)

    def _cleared(self, cache: EngineCache, only_gpu: bool, now: float) -> None:
        """Empty the engine's own tiers after a reset.

        The event comes with the engine's next step, so the prompts that have had no event yet were
        computed after the reset. They stay.
        """
        registry = self._registry
        for tier in registry.private(cache):
            if tier is cache.gpu or not only_gpu:
                registry.empty(tier)
            else:
                tier.doubted_until = now
        late = [e for e in cache.recent if now < e.prompt.ended_at + tuning.EVENTS_LATE_S]
        for entry in [*late, *registry.open.values()]:
            if entry.cache is cache and entry.prompt.first < 0:
                entry.prompt.extent, entry.prompt.blocks = None, 0
                entry.run = registry.add(cache.gpu, entry.prefix.keys, entry.prompt, now)


def _keys_of(extent: Extent, end: int, width: int) -> bytes:
    """Return the extent's keys up to the block `end`, or none unless all are known.

    `width` is the bytes of keys for one block.
    """
    size = (end - extent.start) * width
    return extent.keys[:size] if len(extent.keys) >= size else b""

"""The index as bytes, for a core that takes over from another. Times are stored as ages."""

from math import inf

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from prefixgate.routing.index.extents import Extent
from prefixgate.routing.index.prefix_index import PrefixIndex
from prefixgate.routing.index.prompts import CachedPrompt
from prefixgate.routing.index.tiers import (
    UNNAMED,
    EngineCache,
    IndexEntry,
    Match,
    Tier,
    TierRegistry,
)
from prefixgate.routing.index.tree import KeyRun
from prefixgate.routing.messages import BatchMark
from prefixgate.routing.prompt.hashing import Prefix

_VERSION = 1

# Numbers of extents, visits and runs are their places in the lists; -1 is none.
_Extent = tuple[bytes, int, int, bool, bytes]
_Visit = tuple[str, int, int, int, int, int, int, float, bool, int, int, int, int]
_Run = tuple[str, bytes, int, float, float, int, float]


class _Tier(Struct, array_like=True):
    name: str
    capacity: int | None
    guess: float
    followed_for: float
    held: list[tuple[int, int]]  # Extents, and how much of each.
    copies: dict[int, int]


class _Replica(Struct, array_like=True):
    id: str
    url: str
    life: str
    block: int
    tiers: dict[int, str]
    trusts: dict[int, float]
    mark: BatchMark | None


class _Snapshot(Struct, rename={"cached_prompts": "visits"}):  # The name in stored snapshots.
    version: int
    hashing: str
    replicas: list[_Replica]
    tiers: list[_Tier]
    extents: list[_Extent]
    cached_prompts: list[_Visit]
    runs: list[_Run]
    nodes: list[tuple[bytes, list[int]]]
    labels: list[tuple[str, Prefix, int]]


def export(index: PrefixIndex, hashing: str, now: float) -> bytes:
    registry, entries = index.registry, index.listener.labels.values()
    extents: dict[Extent | None, int] = {None: -1}
    runs = {run: n for n, run in enumerate(registry.tree.runs)}
    seen = dict.fromkeys(
        [*(run.value for run in runs), *(entry.cached_prompt for entry in entries)]
    )
    cached_prompts = {cached_prompt: n for n, cached_prompt in enumerate(seen)}

    def number(extent: Extent | None) -> int:
        """Parents come first."""
        new, above = [], extent
        while above is not None and above not in extents:
            new.append(above)
            above = above.parent
        for each in reversed(new):
            extents[each] = len(extents) - 1
        return extents[extent]

    def of_tier(tier: Tier) -> _Tier:
        held = [(number(extent), extent.held[tier.name]) for extent in tier.holder.tails.values()]
        age = now - tier.followed_since
        return _Tier(tier.name, tier.capacity, tier.guess, age, held, tier.holder.copies)

    def of_cached_prompt(cached_prompt: CachedPrompt) -> _Visit:
        fields = list(astuple(cached_prompt))
        fields[7], fields[9] = max(0.0, now - cached_prompt.ended_at), number(cached_prompt.extent)
        return tuple(fields)

    tiers, cached_prompt_rows = (
        list(map(of_tier, registry.tiers.values())),
        list(map(of_cached_prompt, cached_prompts)),
    )
    snapshot = _Snapshot(
        _VERSION,
        hashing,
        list(map(_of_cache, registry.caches.values())),
        tiers,
        [(e.hashes, extents[e.parent], e.start, e.anchored, e.keys) for e in extents if e],
        cached_prompt_rows,
        [
            (
                r.replica,
                r.keys,
                r.start,
                r.tokens_per_key,
                now - r.time,
                cached_prompts[r.value],
                r.tail_tokens,
            )
            for r in runs
        ],
        [(n.keys, [runs[r] for r in n.holders.values()]) for n in registry.tree.nodes.values()],
        [(entry.label, entry.prefix, cached_prompts[entry.cached_prompt]) for entry in entries],
    )
    return msgspec.msgpack.encode(snapshot)


def _of_cache(cache: EngineCache) -> _Replica:
    info = cache.info
    tiers = {level: tier.name for level, tier in cache.tiers.items()}
    trusts = {level: trust.share for level, trust in cache.trusts.items()}
    return _Replica(info.id, info.url, info.life, cache.heard_block, tiers, trusts, cache.mark)


def restore(index: PrefixIndex, data: bytes, hashing: str, now: float) -> bool:
    """Fills an index that has its replicas and nothing else. If it fails, use another."""
    try:
        snapshot = msgspec.msgpack.decode(data, type=_Snapshot)
        if (snapshot.version, snapshot.hashing) != (_VERSION, hashing):
            return False
        _fill(index, snapshot, now)
    except (ValueError, LookupError, TypeError):
        return False
    return True


def _fill(index: PrefixIndex, snapshot: _Snapshot, now: float) -> None:
    registry = index.registry
    caches, tiers = _pair_up(registry, snapshot.replicas)
    extents: list[Extent] = []
    for hashes, parent, start, anchored, keys in snapshot.extents:
        extents.append(
            Extent(hashes, extents[parent] if parent >= 0 else None, start, anchored, {}, keys)
        )
    for saved in snapshot.tiers:
        if (tier := tiers.get(saved.name)) is not None:
            tier.guess, tier.followed_since = saved.guess, now - saved.followed_for
            tier.holder.copies = saved.copies
            for number, blocks in saved.held:
                registry.extents.set_held(tier.holder, extents[number], blocks)
    cached_prompts = []
    for row in snapshot.cached_prompts:
        replica = caches[row[0]].info.id if row[0] in caches else ""
        extent = extents[row[9]] if row[9] >= 0 else None
        cached_prompts.append(
            CachedPrompt(replica, *row[1:7], now - row[7], True, extent, *row[10:])
        )
    runs = [
        KeyRun(
            tiers[name].name, keys, start, per_key, now - age, cached_prompts[cached_prompt], tail
        )
        if name in tiers
        else None
        for name, keys, start, per_key, age, cached_prompt, tail in snapshot.runs
    ]
    nodes = [(keys, filter(None, map(runs.__getitem__, held))) for keys, held in snapshot.nodes]
    registry.tree.load(filter(None, runs), nodes)
    for label, prefix, number in snapshot.labels:
        if (cache := registry.caches.get(cached_prompts[number].replica)) is not None:
            entry = IndexEntry(
                prefix, cached_prompts[number], Match(), cache, label, -inf, False, None
            )
            index.listener.labels[label] = entry
            cache.recent.append(entry)
    registry.fit()


def _pair_up(
    registry: TierRegistry, saved: list[_Replica]
) -> tuple[dict[str, EngineCache], dict[str, Tier]]:
    """Today's replicas and tiers, by their names of that time."""
    by_life = {(cache.info.url, cache.info.life): cache for cache in registry.caches.values()}
    tiers = {name: tier for name, tier in registry.tiers.items() if name.startswith(UNNAMED)}
    caches = {}
    for replica in saved:
        if (cache := by_life.pop((replica.url, replica.life), None)) is None:
            continue
        caches[replica.id], cache.mark, cache.heard_block = cache, replica.mark, replica.block
        cache.block = replica.block or cache.block
        for level, name in replica.tiers.items():
            shared = name.startswith(UNNAMED)
            tier = registry.lower(cache, level, own=not shared) if level else cache.gpu
            if not shared or tier.name == name:
                tiers[name] = tier
        for level in replica.trusts.keys() & cache.trusts.keys():
            cache.trusts[level].share = replica.trusts[level]
    return caches, tiers

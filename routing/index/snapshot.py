"""Stores the index and the sessions as bytes, for a core that takes over from another.

Times are stored as ages, since the two cores' clocks differ. Earlier releases wrote this format, so
the names and the order of its fields must stay.
"""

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
from prefixgate.routing.sessions import Session, SessionTracker

_VERSION = 1

# Extents, prompts and runs refer to each other by their places in the lists, and -1 means none.
_Extent = tuple[bytes, int, int, bool, bytes]
_Prompt = tuple[str, int, int, int, int, int, int, float, bool, int, int, int, int]
_Run = tuple[str, bytes, int, float, float, int, float]


class _Tier(Struct, array_like=True):
    name: str
    capacity: int | None
    guess: float  # Like `capacity`, it is not read back, since today's engines decide it.
    events_age: float
    # Each pair is an extent and the number of its blocks that are held.
    held: list[tuple[int, int]]
    copies: dict[int, int]


class _Engine(Struct, array_like=True):
    id: str
    url: str
    life: str
    block: int
    tiers: dict[int, str]
    trusts: dict[int, float]
    mark: BatchMark | None


class _Snapshot(Struct, rename={"engines": "replicas", "prompts": "visits"}):
    version: int
    hashing: str
    engines: list[_Engine]
    tiers: list[_Tier]
    extents: list[_Extent]
    prompts: list[_Prompt]
    runs: list[_Run]
    nodes: list[tuple[bytes, list[int]]]
    labels: list[tuple[str, Prefix, int]]
    sessions: list[Session] = []


def export(index: PrefixIndex, sessions: SessionTracker, hashing: str, now: float) -> bytes:
    registry, entries = index.registry, index.events.labels.values()
    extents: dict[Extent | None, int] = {None: -1}
    runs = {run: n for n, run in enumerate(registry.tree.runs)}
    seen = dict.fromkeys([*(run.value for run in runs), *(entry.prompt for entry in entries)])
    prompts = {prompt: n for n, prompt in enumerate(seen)}

    def number(extent: Extent | None) -> int:
        """Return the extent's place in the list, in which parents come first."""
        new, above = [], extent
        while above is not None and above not in extents:
            new.append(above)
            above = above.parent
        for each in reversed(new):
            extents[each] = len(extents) - 1
        return extents[extent]

    def of_tier(tier: Tier) -> _Tier:
        held = [(number(extent), extent.held[tier.name]) for extent in tier.stored.tails.values()]
        age = now - tier.events_since
        return _Tier(
            name=tier.name,
            capacity=tier.capacity,
            guess=tier.guess,
            events_age=age,
            held=held,
            copies=tier.stored.copies,
        )

    def of_prompt(prompt: CachedPrompt) -> _Prompt:
        fields = list(astuple(prompt))
        # `ended_at` becomes an age, and `extent` a number.
        fields[7], fields[9] = max(0.0, now - prompt.ended_at), number(prompt.extent)
        return tuple(fields)

    # These two number the extents, so they come before the list of extents is made.
    tiers = list(map(of_tier, registry.tiers.values()))
    prompt_rows = list(map(of_prompt, prompts))
    snapshot = _Snapshot(
        version=_VERSION,
        hashing=hashing,
        engines=list(map(_of_cache, registry.caches.values())),
        tiers=tiers,
        extents=[(e.hashes, extents[e.parent], e.start, e.anchored, e.keys) for e in extents if e],
        prompts=prompt_rows,
        runs=[
            (
                r.tier,
                r.keys,
                r.start,
                r.tokens_per_key,
                now - r.time,
                prompts[r.value],
                r.tail_tokens,
            )
            for r in runs
        ],
        nodes=[
            (n.keys, [runs[r] for r in n.holders.values()]) for n in registry.tree.nodes.values()
        ],
        labels=[(entry.label, entry.prefix, prompts[entry.prompt]) for entry in entries],
        sessions=sessions.export(now),
    )
    return msgspec.msgpack.encode(snapshot)


def _of_cache(cache: EngineCache) -> _Engine:
    info = cache.info
    tiers = {level: tier.name for level, tier in cache.tiers.items()}
    trusts = {level: trust.share for level, trust in cache.trusts.items()}
    return _Engine(
        id=info.id,
        url=info.url,
        life=info.life,
        block=cache.event_block,
        tiers=tiers,
        trusts=trusts,
        mark=cache.mark,
    )


def restore(
    index: PrefixIndex, sessions: SessionTracker, data: bytes, hashing: str, now: float
) -> bool:
    """Fill an index that has its engines and nothing else. After a failure, discard it."""
    try:
        snapshot = msgspec.msgpack.decode(data, type=_Snapshot)
        if (snapshot.version, snapshot.hashing) != (_VERSION, hashing):
            return False
        _fill(index, snapshot, now)
    except (ValueError, LookupError, TypeError):
        return False
    sessions.restore(snapshot.sessions, now)
    return True


def _fill(index: PrefixIndex, snapshot: _Snapshot, now: float) -> None:
    registry = index.registry
    caches, tiers = _pair_up(registry, snapshot.engines)
    extents: list[Extent] = []
    for hashes, parent, start, anchored, keys in snapshot.extents:
        extents.append(
            Extent(hashes, extents[parent] if parent >= 0 else None, start, anchored, {}, keys)
        )
    for saved in snapshot.tiers:
        if (tier := tiers.get(saved.name)) is not None:
            tier.events_since = now - saved.events_age
            tier.stored.copies = saved.copies
            for number, blocks in saved.held:
                registry.extents.set_held(tier.stored, extents[number], blocks)
    prompts = []
    for row in snapshot.prompts:
        engine = caches[row[0]].info.id if row[0] in caches else ""
        extent = extents[row[9]] if row[9] >= 0 else None
        prompts.append(CachedPrompt(engine, *row[1:7], now - row[7], True, extent, *row[10:]))
    runs = [
        KeyRun(tiers[name].name, keys, start, per_key, now - age, prompts[prompt], tail)
        if name in tiers
        else None
        for name, keys, start, per_key, age, prompt, tail in snapshot.runs
    ]
    nodes = [(keys, filter(None, map(runs.__getitem__, held))) for keys, held in snapshot.nodes]
    registry.tree.load(filter(None, runs), nodes)
    for label, prefix, number in snapshot.labels:
        if (cache := registry.caches.get(prompts[number].engine)) is not None:
            entry = IndexEntry(
                prefix=prefix,
                prompt=prompts[number],
                match=Match(),
                cache=cache,
                label=label,
                sent_at=-inf,
                sure=False,
                near=None,
            )
            index.events.labels[label] = entry
            cache.recent.append(entry)
    registry.fit()


def _pair_up(
    registry: TierRegistry, saved: list[_Engine]
) -> tuple[dict[str, EngineCache], dict[str, Tier]]:
    """Map the names in the snapshot to today's engines and tiers."""
    by_life = {(cache.info.url, cache.info.life): cache for cache in registry.caches.values()}
    tiers = {name: tier for name, tier in registry.tiers.items() if name.startswith(UNNAMED)}
    caches = {}
    for engine in saved:
        if (cache := by_life.pop((engine.url, engine.life), None)) is None:
            continue
        caches[engine.id], cache.mark, cache.event_block = cache, engine.mark, engine.block
        cache.block = engine.block or cache.block
        for level, name in engine.tiers.items():
            shared = name.startswith(UNNAMED)
            tier = registry.lower(cache, level, own=not shared) if level else cache.gpu
            if not shared or tier.name == name:
                tiers[name] = tier
        for level in engine.trusts.keys() & cache.trusts.keys():
            cache.trusts[level].share = engine.trusts[level]
    return caches, tiers

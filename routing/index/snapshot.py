"""The index as bytes, for a core that takes over from another. Times are stored as ages."""

from math import inf

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from prefixgate.routing.hashing import Prefix
from prefixgate.routing.index.extents import Extent
from prefixgate.routing.index.prefix_index import PrefixIndex
from prefixgate.routing.index.shelves import UNNAMED, Shelves
from prefixgate.routing.index.tiers import Cache, Entry, Match, Tier
from prefixgate.routing.index.tree import Run
from prefixgate.routing.index.visits import Visit
from prefixgate.routing.messages import BatchMark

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


class _Snapshot(Struct):
    version: int
    hashing: str
    replicas: list[_Replica]
    tiers: list[_Tier]
    extents: list[_Extent]
    visits: list[_Visit]
    runs: list[_Run]
    nodes: list[tuple[bytes, list[int]]]
    labels: list[tuple[str, Prefix, int]]


def export(index: PrefixIndex, hashing: str, now: float) -> bytes:
    shelves, entries = index.shelves, index.listener.labels.values()
    extents: dict[Extent | None, int] = {None: -1}
    runs = {run: n for n, run in enumerate(shelves.tree.runs)}
    seen = dict.fromkeys([*(run.value for run in runs), *(entry.visit for entry in entries)])
    visits = {visit: n for n, visit in enumerate(seen)}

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

    def of_visit(visit: Visit) -> _Visit:
        fields = list(astuple(visit))
        fields[7], fields[9] = max(0.0, now - visit.ended_at), number(visit.extent)
        return tuple(fields)

    tiers, visit_rows = list(map(of_tier, shelves.tiers.values())), list(map(of_visit, visits))
    snapshot = _Snapshot(
        _VERSION,
        hashing,
        list(map(_of_cache, shelves.caches.values())),
        tiers,
        [(e.hashes, extents[e.parent], e.start, e.anchored, e.keys) for e in extents if e],
        visit_rows,
        [
            (
                r.replica,
                r.keys,
                r.start,
                r.tokens_per_key,
                now - r.time,
                visits[r.value],
                r.tail_tokens,
            )
            for r in runs
        ],
        [(n.keys, [runs[r] for r in n.holders.values()]) for n in shelves.tree.nodes.values()],
        [(entry.label, entry.prefix, visits[entry.visit]) for entry in entries],
    )
    return msgspec.msgpack.encode(snapshot)


def _of_cache(cache: Cache) -> _Replica:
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
    shelves = index.shelves
    caches, tiers = _pair_up(shelves, snapshot.replicas)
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
                shelves.extents.set_held(tier.holder, extents[number], blocks)
    visits = []
    for row in snapshot.visits:
        replica = caches[row[0]].info.id if row[0] in caches else ""
        extent = extents[row[9]] if row[9] >= 0 else None
        visits.append(Visit(replica, *row[1:7], now - row[7], True, extent, *row[10:]))
    runs = [
        Run(tiers[name].name, keys, start, per_key, now - age, visits[visit], tail)
        if name in tiers
        else None
        for name, keys, start, per_key, age, visit, tail in snapshot.runs
    ]
    nodes = [(keys, filter(None, map(runs.__getitem__, held))) for keys, held in snapshot.nodes]
    shelves.tree.load(filter(None, runs), nodes)
    for label, prefix, number in snapshot.labels:
        if (cache := shelves.caches.get(visits[number].replica)) is not None:
            entry = Entry(prefix, visits[number], Match(), cache, label, -inf, False, None)
            index.listener.labels[label] = entry
            cache.recent.append(entry)
    shelves.fit()


def _pair_up(shelves: Shelves, saved: list[_Replica]) -> tuple[dict[str, Cache], dict[str, Tier]]:
    """Today's replicas and tiers, by their names of that time."""
    by_life = {(cache.info.url, cache.info.life): cache for cache in shelves.caches.values()}
    tiers = {name: tier for name, tier in shelves.tiers.items() if name.startswith(UNNAMED)}
    caches = {}
    for replica in saved:
        if (cache := by_life.pop((replica.url, replica.life), None)) is None:
            continue
        caches[replica.id], cache.mark, cache.heard_block = cache, replica.mark, replica.block
        cache.block = replica.block or cache.block
        for level, name in replica.tiers.items():
            shared = name.startswith(UNNAMED)
            tier = shelves.lower(cache, level, own=not shared) if level else cache.gpu
            if not shared or tier.name == name:
                tiers[name] = tier
        for level in replica.trusts.keys() & cache.trusts.keys():
            cache.trusts[level].share = replica.trusts[level]
    return caches, tiers

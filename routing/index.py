"""How many leading tokens of a prompt does each replica hold?

The tree knows what was sent where. A replica's KV events, where there are any, overrule it for
each prompt that they have confirmed; its replies correct it otherwise.
"""

from collections.abc import Sequence
from math import inf, nextafter

from msgspec import Struct

from prefixgate.routing.hashing import Prefix, Unit
from prefixgate.routing.messages import (
    BlocksRemoved,
    BlocksStored,
    CacheEvent,
    Outcome,
    ReplicaInfo,
)
from prefixgate.routing.mirror import Mirror
from prefixgate.routing.reply_ids import ReplyIds, read_ids
from prefixgate.routing.tree import Path, PrefixTree, Run, Shelf, held

_GRACE_S = 5.0  # How long after a prefill its events may still come.
_SLACK = 1.5  # With events the tree only has to outlast the engine's cache.
_MISSES_OF_A_RESET = 3
_MAX_AWAITED = 4096


class Visit(Struct, gc=False, eq=False):
    """One prompt on one replica."""

    depth: int  # In keys.
    size: int  # In the prefix's unit.
    tokens: int  # An estimate, until the reply gives the count.
    output: int = 0
    ids: ReplyIds | None = None
    ids_depth: int = 0  # The keys for which `ids` holds: fewer than `depth` if it is inherited.
    prefilled_at: float = inf
    ended: bool = False
    confirmed_in: int = -1  # The epoch of the mirror that has seen all its blocks.


class Match(Struct, gc=False):
    tokens: int = 0  # Expected in cache.
    claimed: int = 0  # The same, before the discount for past misses.
    depth: int = 0  # In the tree.
    run: Run[Visit] | None = None
    output: int = 0  # Tokens of an earlier reply that this prompt may repeat.


class Entry(Struct, gc=False):
    """What a lease has written into the index."""

    prefix: Prefix
    keys: bytes
    match: Match
    run: Run[Visit]
    generation: int
    source_time: float | None  # When the matched run was last used, if it was surely cached.


class _Cache:
    def __init__(self, info: ReplicaInfo, unit: int) -> None:
        self.info = info
        self.mirror = Mirror(unit)
        self.epoch = 0
        self.generation = 0
        self.awaited: dict[int, list[Visit]] = {}  # Unconfirmed visits by their last token key.
        self.blind_at = -inf  # When an event last could not be followed.
        self.trust = 1.0  # The share of the tokens claimed that replies report as cached.
        self.misses = 0
        self.missed_at = 0.0

    @property
    def block_size(self) -> int:
        return self.mirror.block_size or self.info.block_size or 1


class PrefixIndex:
    def __init__(self, block_tokens: int, chunk_bytes: int, max_blocks: int) -> None:
        self._unit = block_tokens
        self._chunk_bytes = chunk_bytes
        self._max_blocks = max_blocks
        self._tree: PrefixTree[Visit] = PrefixTree()
        self._caches: dict[str, _Cache] = {}
        self._mirrored = 0
        self._generations = 0
        self._bytes_seen, self._tokens_seen = 400.0, 100.0  # Decayed sums, for their ratio.
        self._output_reuse = 0.0  # Share of a reply that the next turn finds in the cache.
        self.walk = self._tree.walk

    @property
    def blocks(self) -> int:
        return self._tree.blocks + self._mirrored

    def resize(self, max_blocks: int) -> None:
        self._max_blocks = max_blocks
        self._fit()

    def set_replica(self, info: ReplicaInfo) -> None:
        cache = self._caches.get(info.id)
        if cache is None:
            self._tree.shelves[info.id] = Shelf()
            cache = self._caches[info.id] = _Cache(info, self._unit)
            self._clear(cache)
        elif info.generation != cache.info.generation:
            self._clear(cache)
        elif cache.info.events and not info.events:
            self._drop_mirror(cache)
        cache.info = info

    def remove_replica(self, replica: str) -> None:
        self._clear(self._caches.pop(replica))
        del self._tree.shelves[replica]

    def prompt_tokens(self, prefix: Prefix, path: Path[Visit]) -> int:
        """Exact for ids. Text is counted from the nearest earlier prompt, and a learned ratio."""
        if prefix.unit is Unit.TOKENS:
            return prefix.size
        ratio = self._tokens_seen / self._bytes_seen
        if not path:
            return int(prefix.size * ratio) + 1
        node, depth = path[-1]
        visit = next(reversed(node.holders.values())).value
        size = min(prefix.size, visit.size) if depth == visit.depth else depth * self._chunk_bytes
        return int(visit.tokens * size / visit.size + (prefix.size - size) * ratio) + 1

    def match(
        self, prefix: Prefix, path: Path[Visit], replica: str, size: int, now: float
    ) -> Match:
        """`size` is the prompt's, in tokens."""
        cache = self._caches[replica]
        run, depth = held(path, replica)
        tokens = output = 0
        if run is not None:
            tokens, output = self._estimate(prefix, run.value, depth)
        if cache.info.events:
            estimate, tokens = tokens, self._by_events(cache, prefix, path, run, tokens, now)
            if prefix.exact or tokens + max(cache.block_size, self._unit) <= estimate:
                output = 0
        elif run is None:
            return _NO_MATCH
        # The engine always computes the last token, and shares whole blocks only.
        block = cache.block_size
        claimed = min(tokens + int(output * self._output_reuse), max(0, size - 1)) // block * block
        tokens = claimed if cache.trust > 0.85 else int(claimed * cache.trust) // block * block
        return Match(tokens, claimed, depth, run, output)

    def eviction_age(self, replica: str, tokens: int, now: float) -> float:
        """Seconds since the last use of what storing `tokens` more would evict; inf if nothing."""
        cache, shelf = self._caches[replica], self._tree.shelves[replica]
        capacity = cache.info.cache_tokens
        if not capacity or not shelf.runs or shelf.tokens + tokens < capacity:
            return inf
        return now - next(iter(shelf.runs)).time

    def sent(
        self, prefix: Prefix, keys: bytes, replica: str, match: Match, tokens: int, now: float
    ) -> Entry:
        """Written at dispatch, so that a burst with one new prefix is seen at once."""
        cache = self._caches[replica]
        visit = Visit(len(prefix.keys), prefix.size, tokens)
        source_time = None
        if match.run is not None:
            earlier = match.run.value
            source_time = match.run.time if earlier.prefilled_at <= now else None
            visit.ids, visit.ids_depth = earlier.ids, min(match.depth, earlier.ids_depth)
        run = self._add(cache, prefix, keys, visit, now)
        return Entry(prefix, keys, match, run, cache.generation, source_time)

    def prefilled(self, entry: Entry, prompt_ids: bytes | None, now: float) -> None:
        """May be told twice: at the first token, and at the end."""
        visit, prefix = entry.run.value, entry.prefix
        cache = self._cache_of(entry)
        first = visit.prefilled_at == inf
        visit.prefilled_at = min(visit.prefilled_at, now)
        if cache is None or not cache.info.events or not visit.depth:
            return
        if prefix.exact:
            if first:
                self._await(cache, visit, prefix.keys)
        elif prompt_ids and visit.ids_depth <= visit.depth:
            ids = read_ids(prompt_ids, self._unit, prefix.root, visit.ids)
            if ids is not None:
                # One more than `depth` says that the ids are this very prompt's.
                visit.ids, visit.ids_depth, visit.tokens = ids, visit.depth + 1, ids.tokens
                self._await(cache, visit, ids.keys)

    def ended(self, entry: Entry, outcome: Outcome, now: float) -> None:
        run, visit = entry.run, entry.run.value
        visit.ended = True
        if outcome.prefilled or outcome.completed:
            self.prefilled(entry, outcome.prompt_ids, now)
        cache = self._cache_of(entry)
        if cache is None:
            return
        if visit.prefilled_at == inf:
            visit.prefilled_at = now
            self._tree.cut(run, entry.match.depth)
            return
        self._learn_size(entry.prefix, visit, outcome)
        if now - run.time > 1 and run.keys:  # The engine ages blocks from their release.
            self._add(cache, entry.prefix, entry.keys, visit, now)
        elif visit.depth:
            self._tree.weigh(run, *self._weights(entry.prefix, visit))
            self._fit_replica(cache)
        if outcome.cached_tokens is not None:
            self._learn_hits(cache, entry, outcome.cached_tokens, now)

    def apply(self, replica: str, events: Sequence[CacheEvent], now: float) -> None:
        cache = self._caches[replica]
        for event in events:
            before = len(cache.mirror)
            if isinstance(event, BlocksStored):
                self._store(cache, event, now)
            elif isinstance(event, BlocksRemoved):
                cache.mirror.remove(event.hashes)
            else:
                self._clear(cache)
                continue
            self._mirrored += len(cache.mirror) - before
        if self._mirrored > self._max_blocks // 2:  # Too much to follow: back to the estimate.
            self._drop_mirror(cache)
            cache.blind_at = now
        self._fit()

    def _estimate(self, prefix: Prefix, visit: Visit, depth: int) -> tuple[int, int]:
        """Tokens in `depth` keys, and those of the reply if the prompt continues `visit`."""
        continues = depth == visit.depth and prefix.size >= visit.size
        output = visit.output if continues and prefix.size > visit.size else 0
        if prefix.unit is Unit.TOKENS:
            return (visit.size, output) if output else (depth * self._unit, 0)
        if continues:
            return visit.tokens, output
        return visit.tokens * depth * self._chunk_bytes // visit.size, 0

    def _by_events(
        self,
        cache: _Cache,
        prefix: Prefix,
        path: Path[Visit],
        run: Run[Visit] | None,
        estimate: int,
        now: float,
    ) -> int:
        mirror = cache.mirror
        seen = mirror.tokens_held(prefix.keys, prefix.size) if prefix.exact else 0
        if run is None:
            return seen
        visit = run.value
        if visit.confirmed_in != cache.epoch and (
            now < visit.prefilled_at + _GRACE_S or cache.blind_at >= visit.prefilled_at - _GRACE_S
        ):
            return max(seen, estimate)
        if prefix.exact:
            return seen
        if visit.ids is None or visit.ids_depth < run.end:  # Its reply carried no ids.
            return min(estimate, len(mirror) * mirror.block_size)
        return mirror.tokens_held(visit.ids.keys, estimate)

    def _cache_of(self, entry: Entry) -> _Cache | None:
        cache = self._caches.get(entry.run.replica)
        return cache if cache and cache.generation == entry.generation else None

    def _add(
        self, cache: _Cache, prefix: Prefix, keys: bytes, visit: Visit, now: float
    ) -> Run[Visit]:
        per_key, tail, nbytes = self._weights(prefix, visit)
        run = Run(cache.info.id, keys, 0, per_key, now, visit, tail, nbytes)
        if keys:
            self._tree.add(run)
            self._fit_replica(cache)
        return run

    def _weights(self, prefix: Prefix, visit: Visit) -> tuple[float, float, int]:
        width = self._unit if prefix.unit is Unit.TOKENS else self._chunk_bytes
        per_key = width * max(1, visit.tokens) / max(1, visit.size)
        tail = max(0, visit.tokens - per_key * visit.depth) + visit.output
        return per_key, tail, len(visit.ids.packed) if visit.ids else 0

    def _fit_replica(self, cache: _Cache) -> None:
        if capacity := cache.info.cache_tokens:
            follows = cache.info.events and cache.blind_at == -inf
            self._tree.fit_replica(cache.info.id, capacity * _SLACK if follows else capacity)
        self._fit()

    def _fit(self) -> None:
        while self._mirrored > self._max_blocks // 2:
            self._drop_mirror(max(self._caches.values(), key=lambda cache: len(cache.mirror)))
        self._tree.fit(self._max_blocks - self._mirrored)

    def _await(self, cache: _Cache, visit: Visit, keys: Sequence[int]) -> None:
        key = cache.mirror.last_key(keys)
        if key is None or key in cache.mirror:
            visit.confirmed_in = cache.epoch
            return
        cache.awaited[key] = [visit, *cache.awaited.get(key, ())[:7]]
        if len(cache.awaited) > _MAX_AWAITED:
            del cache.awaited[next(iter(cache.awaited))]

    def _store(self, cache: _Cache, event: BlocksStored, now: float) -> None:
        keys = cache.mirror.store(event)
        if keys is None:
            cache.blind_at = now
        elif cache.awaited:
            for key in cache.awaited.keys() & keys:
                for visit in cache.awaited.pop(key):
                    visit.confirmed_in = cache.epoch

    def _learn_size(self, prefix: Prefix, visit: Visit, outcome: Outcome) -> None:
        visit.output = outcome.output_tokens or 0
        if outcome.prompt_tokens and prefix.unit is Unit.BYTES and prefix.keys:
            visit.tokens = outcome.prompt_tokens
            self._bytes_seen = self._bytes_seen * 0.98 + prefix.size
            self._tokens_seen = self._tokens_seen * 0.98 + outcome.prompt_tokens

    def _learn_hits(self, cache: _Cache, entry: Entry, cached: int, now: float) -> None:
        match, block = entry.match, cache.block_size
        claimed = match.claimed
        if match.output >= block and match.run is not None:
            beyond = cached - match.run.value.tokens
            if beyond > -2 * max(block, self._unit):
                reuse = 1.0 if beyond > (match.output - block) / 2 else 0.0
                self._output_reuse += 0.25 * (reuse - self._output_reuse)
            claimed = min(claimed, match.run.value.tokens // block * block)
        # With its block size unknown, an engine may have rounded a short match down to nothing.
        if claimed < (2 * block if block > 1 else 256):
            return
        if entry.source_time is None and match.run is not None:
            return
        weight = 0.5 if cache.misses >= _MISSES_OF_A_RESET - 1 else 0.1
        cache.trust += weight * (min(1, cached / claimed) - cache.trust)
        cache.misses = 0 if cached else cache.misses + 1
        if cache.misses == 1:
            cache.missed_at = entry.run.time
        if cache.misses == _MISSES_OF_A_RESET:
            self._tree.forget(cache.info.id, nextafter(cache.missed_at, -inf))
            self._drop_mirror(cache)
            cache.blind_at = now
        follows = cache.info.events and cache.blind_at == -inf
        if cached < claimed / 2 and entry.source_time is not None and not follows:
            self._tree.forget(cache.info.id, entry.source_time)  # What is older went before it.

    def _clear(self, cache: _Cache) -> None:
        self._tree.forget(cache.info.id, inf)
        self._drop_mirror(cache)
        self._generations += 1
        cache.generation = self._generations
        cache.blind_at, cache.trust, cache.misses = -inf, 1.0, 0

    def _drop_mirror(self, cache: _Cache) -> None:
        self._mirrored -= len(cache.mirror)
        cache.mirror = Mirror(self._unit)
        cache.awaited.clear()
        cache.epoch += 1


_NO_MATCH = Match()

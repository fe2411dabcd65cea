"""The tree knows what was sent where. KV events overrule it, and replies correct it."""

from collections.abc import Sequence
from itertools import islice
from math import inf, nextafter

from msgspec import Struct

from prefixgate.routing.hashing import Prefix, Unit
from prefixgate.routing.index.cache import Cache, Visit
from prefixgate.routing.index.partings import Partings
from prefixgate.routing.index.reply_ids import read_ids
from prefixgate.routing.index.tree import Path, PrefixTree, Run, Shelf, held
from prefixgate.routing.messages import (
    BlocksRemoved,
    BlocksStored,
    CacheEvent,
    Outcome,
    ReplicaInfo,
)

_SLACK = 1.25  # With events the tree only has to outlast the engine's cache.
_RENEWALS = 8  # Open prompts may fill a swamped replica; each call looks at no more than this.
_NEXT_OUT = 8  # Runs.
_ANNOUNCED = 0.97  # Of a full cache: no event shows the last, partial blocks.
_ROUGH = 5  # The tokens in a part of a text can be overestimated almost this many times.
_TRUSTED = 0.8  # Matches are discounted once replies confirm less than this share of them.


class Match(Struct, gc=False):
    tokens: int = 0  # Expected in cache.
    claimed: int = 0  # The same, before the discount for past misses.
    depth: int = 0  # In the tree.
    run: Run[Visit] | None = None
    output: int = 0  # Tokens of an earlier reply that this prompt may repeat.


class Entry(Struct):
    """What a lease has written into the index."""

    prefix: Prefix
    keys: bytes
    match: Match
    cache: Cache
    run: Run[Visit]
    sent_at: float
    sure: bool  # What it matched had been prefilled by then.


class PrefixIndex:
    def __init__(self, block_tokens: int, chunk_bytes: int, max_blocks: int) -> None:
        self._unit = block_tokens
        self._chunk_bytes = chunk_bytes
        self._max_blocks = max_blocks
        self._tree: PrefixTree[Visit] = PrefixTree()
        self._caches: dict[str, Cache] = {}
        self._open: dict[Visit, Entry] = {}
        self._partings = Partings()
        self._mirrored = 0
        self._bytes_seen, self._tokens_seen = 400.0, 100.0  # Decayed sums, for their ratio.
        self._output_reuse = 0.0  # Share of a reply that the next turn finds in the cache.
        self.walk = self._tree.walk

    @property
    def blocks(self) -> int:
        return self._tree.blocks + self._mirrored

    def resize(self, max_blocks: int, now: float) -> None:
        self._max_blocks = max_blocks
        self._fit(now)

    def set_replica(self, info: ReplicaInfo, now: float) -> None:
        cache = self._caches.get(info.id)
        if cache is None or info.generation != cache.info.generation:
            self._start_afresh(info)
            return
        if info.events != cache.info.events and self._tree.shelves[info.id].runs:
            self._drop_mirror(cache, now)
        cache.info = info

    def remove_replica(self, replica: str) -> None:
        self._mirrored -= len(self._caches.pop(replica).mirror)
        self._tree.forget(replica, inf)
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
        if run is None and not (prefix.exact and cache.info.events):
            return _NO_MATCH
        tokens, output = self._estimate(prefix, run.value, depth) if run else (0, 0)
        block = cache.block_size
        if cache.info.events:
            estimate, tokens = tokens, cache.tokens_held(prefix, run, tokens, now)
            if prefix.exact or tokens + max(block, self._unit) <= estimate:
                output = 0
            elif output:
                tokens = estimate
        # The engine always computes the last token, and shares whole blocks only.
        claimed = min(tokens + int(output * self._output_reuse), max(0, size - 1)) // block * block
        tokens = claimed if cache.trust > _TRUSTED else int(claimed * cache.trust) // block * block
        return Match(tokens, claimed, depth, run, output)

    def opening(self, prefix: Prefix, replica: str) -> int:
        """The tokens to expect in cache for a text of which no chunk matches."""
        if prefix.unit is Unit.TOKENS or not self._tree.shelves[replica].runs:
            return 0
        return self._partings.opening(prefix.seed)

    def is_next_out(self, match: Match, replica: str, tokens: float) -> bool:
        """Whether storing `tokens` more may evict the match, on a replica whose events will say."""
        shelf, cache = self._tree.shelves[replica], self._caches[replica]
        if not cache.followed or shelf.tokens + tokens < (cache.info.cache_tokens or inf):
            return False
        for position, run in enumerate(islice(shelf.runs, _NEXT_OUT)):
            if run is match.run:
                return True
            # Events may have taken all but a block of the oldest.
            tokens -= (run.end - run.start) * run.tokens_per_key if position else 0
            if tokens <= 0:
                break
        return False

    def announced(self, prefix: Prefix, path: Path[Visit]) -> dict[str, int]:
        """The replicas whose events show more of the prompt than was sent anywhere, in keys."""
        keys, unit, sent = prefix.keys, self._unit, path[-1][1] if path else 0
        found = {}
        for replica, cache in self._caches.items() if prefix.exact else ():
            if (depth := cache.mirror.tokens_held(keys, prefix.size, sent * unit) // unit) > sent:
                found[replica] = depth
        return found

    def eviction_age(self, replica: str, tokens: int, now: float, shared: bool = False) -> float:
        """Seconds since the last use of what storing `tokens` more would evict; inf if nothing.

        On a `shared` replica, our prompts are a sample of all that it holds.
        """
        cache, shelf = self._caches[replica], self._tree.shelves[replica]
        capacity, held = cache.info.cache_tokens, shelf.tokens
        if shared and 0 < held < (all_held := len(cache.mirror) * cache.block_size / _ANNOUNCED):
            tokens, held = int(tokens * held / all_held), all_held + tokens
        if not capacity or not shelf.runs or held + tokens < capacity:
            return inf
        for run in islice(shelf.runs, 3):
            tokens -= int((run.end - run.start) * run.tokens_per_key)
            if tokens <= 0:
                break
        return now - run.time

    def sent(
        self,
        prefix: Prefix,
        keys: bytes,
        replica: str,
        match: Match,
        tokens: int,
        now: float,
        path: Path[Visit] | None = None,
    ) -> Entry:
        """Written at dispatch, so that a burst with one new prefix is seen at once."""
        visit = Visit(len(prefix.keys), prefix.size, tokens, prefix.exact, rest=prefix.rest)
        if match.run is not None:
            visit.ids = match.run.value.ids
        sure = match.run is None or match.run.value.prefilled_at <= now
        run = self._add(replica, prefix, keys, visit, now, path)
        entry = self._open[visit] = Entry(
            prefix, keys, match, self._caches[replica], run, now, sure
        )
        self._fit_replica(entry.cache, now)
        return entry

    def prefilled(self, entry: Entry, prompt_ids: bytes | None, now: float) -> None:
        """May be told twice: at the first token, and at the end."""
        visit, prefix, cache = entry.run.value, entry.prefix, entry.cache
        first = visit.prefilled_at == inf
        visit.prefilled_at = min(visit.prefilled_at, now)
        if not cache.info.events or not visit.depth:
            return
        if prefix.exact:
            if first:
                cache.expect(visit, prefix.keys)
        elif prompt_ids and not visit.own_ids:
            ids = read_ids(prompt_ids, self._unit, prefix.root, visit.ids)
            if ids is not None:
                visit.ids, visit.own_ids, visit.tokens = ids, True, ids.tokens
                cache.expect(visit, ids.keys)

    def ended(self, entry: Entry, outcome: Outcome, now: float) -> None:
        run, visit = entry.run, entry.run.value
        del self._open[visit]
        visit.ended = True
        if self._caches.get(run.replica) is not entry.cache:
            return
        if outcome.prefilled or outcome.completed:
            self.prefilled(entry, outcome.prompt_ids, now)
        elif visit.prefilled_at == inf:
            visit.prefilled_at = now
            if run.time == entry.sent_at:  # Else it was renewed, and older runs may continue it.
                self._tree.cut(run, entry.match.depth)
            return
        self._learn_size(entry.prefix, visit, outcome)
        if now - run.time > 1:  # The engine ages blocks from their release.
            self._add(run.replica, entry.prefix, entry.keys, visit, now)
        else:
            self._tree.weigh(run, *self._weights(entry.prefix, visit))
        if outcome.cached_tokens is not None:
            self._learn_hits(entry, outcome.cached_tokens, now)
            if entry.prefix.unit is Unit.BYTES and visit.depth and entry.sure:
                self._learn_parting(entry, outcome.cached_tokens)
        self._fit_replica(entry.cache, now)

    def apply(self, replica: str, events: Sequence[CacheEvent], now: float) -> None:
        for event in events:
            cache = self._caches[replica]
            before = len(cache.mirror)
            if isinstance(event, BlocksStored):
                cache.store(event, now)
            elif isinstance(event, BlocksRemoved):
                cache.mirror.remove(event.hashes)
            else:
                self._start_afresh(cache.info)
            self._mirrored += len(cache.mirror) - before
        runs = self._tree.shelves[replica].runs
        while runs and self._caches[replica].has_evicted(oldest := next(iter(runs))):
            self._tree.cut(oldest, 0)
        self._fit(now)

    def _start_afresh(self, info: ReplicaInfo) -> None:
        if info.id in self._caches:
            self.remove_replica(info.id)
        self._caches[info.id], self._tree.shelves[info.id] = Cache(info, self._unit), Shelf()

    def _estimate(self, prefix: Prefix, visit: Visit, depth: int) -> tuple[int, int]:
        """Tokens in `depth` keys, and those of the reply if the prompt continues `visit`."""
        continues = depth == visit.depth and prefix.size >= visit.size
        output = visit.output if continues and prefix.size > visit.size else 0
        if prefix.unit is Unit.TOKENS:
            return depth * self._unit, output
        shared = self._partings.shared_after(prefix.keys[depth - 1])
        if continues and depth == len(prefix.keys) and prefix.rest and visit.rest:
            continues = prefix.rest.startswith(visit.rest)  # Both end in this chunk.
        elif shared is not None and prefix.size < visit.size + self._chunk_bytes:
            continues = False
        if continues:
            return visit.tokens, output
        if shared is not None:
            return min(shared, visit.tokens), 0
        whole = depth * self._chunk_bytes
        # They part somewhere in the next chunk.
        half = min(self._chunk_bytes, prefix.size - whole, visit.size - whole) // 2
        return visit.tokens * (whole + half) // visit.size, 0

    def _add(
        self,
        replica: str,
        prefix: Prefix,
        keys: bytes,
        visit: Visit,
        now: float,
        path: Path[Visit] | None = None,
    ) -> Run[Visit]:
        per_key, tail, nbytes = self._weights(prefix, visit)
        run = Run(replica, keys, 0, per_key, now, visit, tail, nbytes)
        if keys:
            self._tree.add(run, path)
        return run

    def _weights(self, prefix: Prefix, visit: Visit) -> tuple[float, float, int]:
        width = self._unit if prefix.unit is Unit.TOKENS else self._chunk_bytes
        per_key = width * (visit.tokens or 1) / (visit.size or 1)
        tail = max(0, visit.tokens - per_key * visit.depth) + visit.output
        return per_key, tail, len(visit.ids.packed) if visit.ids else 0

    def _fit_replica(self, cache: Cache, now: float) -> None:
        shelf = self._tree.shelves[cache.info.id]
        room = (cache.info.cache_tokens or inf) * (_SLACK if cache.followed else 1)
        renewals = _RENEWALS
        while shelf.tokens > room and shelf.runs:
            run = next(iter(shelf.runs))
            entry = self._open.get(run.value)
            if entry is None:
                self._tree.shorten(run, shelf.tokens - room)
            elif run.time < now and renewals:  # Blocks in use are not evicted.
                renewals -= 1
                entry.run = self._add(run.replica, entry.prefix, entry.keys, run.value, now)
            else:
                break
        self._fit(now)

    def _fit(self, now: float) -> None:
        while self._mirrored > self._max_blocks // 2:
            self._drop_mirror(max(self._caches.values(), key=lambda cache: len(cache.mirror)), now)
        self._tree.fit(self._max_blocks - self._mirrored)

    def _drop_mirror(self, cache: Cache, now: float) -> None:
        self._mirrored -= len(cache.mirror)
        cache.drop_mirror(now)

    def _learn_size(self, prefix: Prefix, visit: Visit, outcome: Outcome) -> None:
        visit.output = outcome.output_tokens or 0
        if outcome.prompt_tokens and prefix.unit is Unit.BYTES and prefix.keys:
            visit.tokens = outcome.prompt_tokens
            self._bytes_seen = self._bytes_seen * 0.98 + prefix.size
            self._tokens_seen = self._tokens_seen * 0.98 + outcome.prompt_tokens

    def _learn_parting(self, entry: Entry, cached: int) -> None:
        prefix, match = entry.prefix, entry.match
        visit = entry.run.value if match.run is None else match.run.value
        chunk = visit.tokens * self._chunk_bytes // visit.size
        if match.run is None:
            self._partings.note_unmatched(prefix.seed, cached, self._chunk_bytes)
        elif cached + entry.cache.block_size <= visit.tokens:  # Else it went on from its end.
            whole = visit.tokens * match.depth * self._chunk_bytes // visit.size
            self._partings.note(prefix.keys[match.depth - 1], cached, whole, chunk)

    def _learn_hits(self, entry: Entry, cached: int, now: float) -> None:
        match, cache = entry.match, entry.cache
        claimed, block = match.claimed, cache.block_size
        if match.output and match.run is not None:
            prompt = match.run.value.tokens
            claimed = min(claimed, prompt // block * block)
            if match.output >= block and cached > prompt - 2 * max(block, self._unit):
                reused = cached - prompt > (match.output - block) / 2
                self._output_reuse += 0.25 * (reused - self._output_reuse)
        # With its block size unknown, an engine may have rounded a short match down to nothing.
        if not entry.sure or claimed < (2 * block if block > 1 else 256):
            return
        if (reset_by := cache.note_hit(claimed, cached, entry.sent_at)) is not None:
            self._tree.forget(cache.info.id, nextafter(reset_by, -inf))
            self._drop_mirror(cache, now)
        if match.run is not None and not cache.followed:
            counted = entry.prefix.unit is Unit.TOKENS or match.depth == match.run.value.depth
            if cached < claimed / (2 if counted else _ROUGH):
                self._tree.forget(cache.info.id, match.run.time)  # What is older went before it.


_NO_MATCH = Match()

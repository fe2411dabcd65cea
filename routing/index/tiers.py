"""The cache tiers that an engine can draw on, and what each holds of a prompt.

A match is made for every engine and request, so that code compares where `min` would cost more.
"""

from collections import deque
from itertools import islice
from math import inf

from msgspec import Struct

from prefixgate.routing import tuning
from prefixgate.routing.index.extents import Extent, Extents, TierBlocks, reach
from prefixgate.routing.index.prompts import CachedPrompt, shared_tokens
from prefixgate.routing.index.tree import KEY, KeyRun, LruRuns, Path, PrefixTree, common_keys
from prefixgate.routing.messages import BatchMark, ReplicaInfo
from prefixgate.routing.prompt.hashing import Prefix

GPU, HOST, DISK = range(3)

# Running prompts may fill a swamped engine, so one call renews no more than this many.
_RENEWALS = 8
# A shared disk's tier has this before its name. If nobody has named the store, this is the whole
# name.
UNNAMED = "disk "


class Tier:
    """One cache. `lru` has the prompts that went there, and `stored` what events confirm."""

    def __init__(self, name: str, capacity: int | None, guess: float = inf) -> None:
        self.name = name
        self.capacity = capacity  # It is in tokens, and None if it is unknown.
        self.guess = guess  # This stands in for an unknown capacity.
        self.lru: LruRuns[CachedPrompt] = LruRuns()
        self.stored = TierBlocks(name)
        self.events_since = inf  # Events cover every prompt that ended after this.
        self.doubted_until = -inf  # It may have been emptied then.

    @property
    def has_events(self) -> bool:
        return self.events_since < inf

    def room(self, block: int) -> float:
        """Return the tokens of prompts to remember for this tier.

        Where events say what has been evicted, the prompts only have to outlast the cache.
        """
        if not self.has_events:
            return self.capacity or self.guess
        if self.capacity:
            return self.capacity * tuning.LRU_SLACK
        return self.stored.blocks * block * tuning.LRU_SLACK + tuning.UNANNOUNCED_TOKENS

    def confirmed(self, prompt: CachedPrompt, tokens: int, block: int, now: float) -> int:
        """Return what events leave of the prompt's first `tokens`: all, if they say nothing."""
        extent = prompt.extent
        if extent is None or not self.events_since <= prompt.ended_at < inf:
            return tokens
        unseen = 0 if extent.anchored else prompt.unseen(block)
        untold = prompt.blocks + unseen < prompt.tokens // block
        if untold and now < prompt.ended_at + tuning.EVENTS_LATE_S:
            return tokens
        if (blocks := tokens // block - unseen) > prompt.blocks:
            blocks = prompt.blocks
        if not (held := reach(extent, blocks if blocks > 1 else 1, self.name)):
            return 0
        return left if (left := (held + unseen) * block) < tokens else tokens

    def has_lost(self, run: KeyRun[CachedPrompt], block: int, now: float) -> bool:
        """Say whether events have removed all of the run."""
        start = int(run.start * run.tokens_per_key) // block * block
        return self.confirmed(run.value, start + block, block, now) <= start


class Trust:
    """The share of one engine's matches in one tier that replies have lately confirmed.

    Placement counts on only that share of a match. This keeps requests away from a disk that is not
    really shared, from a tier that was only assumed, and from an engine so short of memory that it
    evicts a prefix before the request gets to it. Without it, 6 decoders and 2 prefill engines
    serve 5% fewer agents.
    """

    def __init__(self, proven: bool = True) -> None:
        self.share = float(proven)
        self.misses = 0  # This many replies in a row found nothing at all.
        self.missed_at = 0.0  # The first of those was sent then.
        self._replies = inf if proven else 0

    def record(self, claimed: int, found: int, sent_at: float) -> None:
        self._replies += 1
        rate = max(tuning.TRUST_RATE, 1 / self._replies)
        if self.misses >= tuning.MISSES_OF_A_RESET - 1:
            rate = max(
                rate, 0.5
            )  # A disk that is not shared must stop counting within a few tries.
        self.share += rate * (min(1, found / claimed) - self.share)
        self.misses = 0 if found else self.misses + 1
        if self.misses == 1:
            self.missed_at = sent_at


class Claim(Struct, gc=False):
    """The part of a match that one tier is expected to supply."""

    level: int
    tier: Tier
    trust: Trust
    run: KeyRun[CachedPrompt]
    depth: int  # The prompt and the run have this many keys in common.
    start: int  # Nearer tiers leave off at this token.
    end: int  # This tier leaves off at this one.
    # The prompt continues the run's prompt, as a conversation's next turn does.
    continues: bool


class Match(Struct, gc=False):
    """The tokens of a prompt that placement counts on in each of an engine's tiers. See `Trust`."""

    gpu: int = 0
    host: int = 0
    disk: int = 0
    tokens: int = 0  # This is the sum of the three.
    claims: tuple[Claim, ...] = ()
    # Events report these further tokens in the named tiers, but placement does not count on them.
    at_risk: tuple[tuple[str, int], ...] = ()
    forecast: int = 0  # This many are believed to be cached: `tokens` and those at risk.


class IndexEntry(Struct, eq=False):
    """What a lease has written into the index."""

    prefix: Prefix
    prompt: CachedPrompt
    match: Match
    cache: "EngineCache"
    label: str
    sent_at: float
    sure: bool  # What it matched had been prefilled when it was sent.
    near: Extent | None  # The nearest earlier prompt's blocks are here.
    run: KeyRun[CachedPrompt] | None = None  # This is its run in the GPU's tier.
    gpu_only: bool = False  # The engine keeps it out of the lower tiers.


class EngineCache:
    """The tiers of one engine. A restart gives the engine a new one of these."""

    def __init__(self, info: ReplicaInfo) -> None:
        self.info = info
        self.block = info.block_size or 1
        self.event_block = 0  # This is the block size that its events have shown.
        self.stores = 0  # This many of its events have announced new blocks.
        self.gpu = Tier(info.id, info.cache_tokens)
        self.tiers = {GPU: self.gpu}  # The nearest comes first.
        self.last = self.gpu  # This is the furthest tier that is known to exist.
        # There is one for each level, and at DISK + 1 one for what other engines put on the disk.
        self.trusts = {GPU: Trust()}
        self.recent: deque[IndexEntry] = deque()  # These have ended, but events may still come.
        self.mark: BatchMark | None = None

    def attach(self, level: int, tier: Tier, proven: bool) -> None:
        self.tiers = dict(sorted({**self.tiers, level: tier}.items()))
        if proven and tier is self.tiers[max(self.tiers)]:
            self.last = tier
        for each in range(level, level + 1 + (level == DISK)):
            self.trusts[each] = Trust(proven)

    def eviction_age(self, tokens: int, now: float) -> float:
        """Return the seconds since the last use of what `tokens` more would evict, or inf."""
        tier = self.last
        lru = tier.lru
        if not tier.capacity or not lru.runs or lru.tokens + tokens < tier.capacity:
            return inf
        for run in islice(lru.runs, 3):
            tokens -= int(len(run.keys) // KEY * run.tokens_per_key)
            if tokens <= 0:
                break
        return now - run.time

    def match(
        self, prefix: Prefix, path: Path[CachedPrompt], tokens: int, reuse: float, now: float
    ) -> Match:
        """Find how much of a prompt each tier holds, counting a block in the nearest.

        `tokens` is the prompt's size, and `reuse` is the share of a reply that next turns hit.
        """
        block, start, risked, parts = self.block, 0, 0, [0, 0, 0]
        claims: tuple[Claim, ...] = ()
        at_risk: tuple[tuple[str, int], ...] = ()
        most = (tokens - 1) // block * block  # The engine always computes the last token.
        for level, tier in self.tiers.items():
            name = tier.name
            for node, depth in reversed(path):  # noqa: B007
                if name in node.holders:
                    break
            else:
                continue
            run = node.holders[name]
            prompt = run.value
            end, continues = shared_tokens(prefix, prompt, depth)
            if prefix.exact and prompt.extent and prompt.extent.keys and tier.has_events:
                end = _by_keys(prefix, prompt, end, tier, block, now)
            else:
                if continues and level == GPU:  # Lower tiers take prompts only.
                    end += int(prompt.output * reuse)
                end = tier.confirmed(prompt, end, block, now)
            end = most if end > most else end // block * block
            if end <= start:
                continue
            foreign = level == DISK and prompt.engine != self.info.id
            trust = self.trusts[level + foreign]
            part = end - start
            if trust.share <= tuning.TRUSTED:
                part = int(part * trust.share) // block * block
            # Events say what is cached, but not that this engine can read another's disk.
            if part < end - start and tier.has_events and not foreign:
                at_risk += ((_FIELDS[level], end - start - part),)
                risked += end - start - part
            claims += (Claim(level, tier, trust, run, depth, start, end, continues),)
            parts[level] = part
            if (start := end) == most:
                break
        gpu, host, disk = parts
        counted = gpu + host + disk
        return (
            Match(gpu, host, disk, counted, claims, at_risk, counted + risked)
            if claims
            else NO_MATCH
        )


def _by_keys(
    prefix: Prefix, prompt: CachedPrompt, shared: int, tier: Tier, block: int, now: float
) -> int:
    """Extend a match along the blocks that events announced, which include replies."""
    held = tier.confirmed(prompt, shared, block, now)
    extent, blocks = prompt.extent, shared // block
    if held < shared or blocks > prompt.blocks:
        return held
    per_block = block // prompt.width
    while extent is not None and per_block:
        if extent.start <= blocks:
            same = common_keys(extent.keys, 0, prefix.keys, extent.start * per_block) // per_block
            if (end := extent.start + min(same, extent.held.get(tier.name, 0))) > blocks:
                return end * block
            if extent.start < blocks:
                break
        extent = extent.parent
    return held


_FIELDS = ("gpu", "host", "disk")
NO_MATCH = Match()


class TierRegistry:
    """Holds the tiers and the prompts that went to each, within the limits on their size."""

    def __init__(self, max_blocks: int) -> None:
        self.max_blocks = max_blocks
        self.tree: PrefixTree[CachedPrompt] = PrefixTree()
        self.extents = Extents()
        self.caches: dict[str, EngineCache] = {}
        self.tiers: dict[str, Tier] = {}
        self.open: dict[CachedPrompt, IndexEntry] = {}

    def set_engine(self, info: ReplicaInfo) -> None:
        cache = self.caches.get(info.id)
        if cache is None or info.generation != cache.info.generation:
            if cache is not None:
                self._drop_private(cache)
            cache = self.caches[info.id] = EngineCache(info)
            self.register(cache.gpu)
        elif cache.info.events and not info.events:
            cache.mark = None
            for tier in self.private(cache):
                self.extents.clear(tier.stored)
                tier.events_since = inf
        cache.info, cache.gpu.capacity = info, info.cache_tokens
        cache.block = cache.event_block or info.block_size or 1
        if info.host_tokens:
            self.lower(cache, HOST).capacity = info.host_tokens
        if info.disk is not None:
            self.lower(cache, DISK).capacity = info.disk_tokens
        elif UNNAMED in self.tiers and DISK not in cache.tiers:
            cache.attach(DISK, self.tiers[UNNAMED], self.tiers[UNNAMED].has_events)

    def remove_engine(self, engine: str) -> None:
        """Forget an engine. A shared store stays, since the engine's replacement will use it."""
        self._drop_private(self.caches.pop(engine))
        for tier in [] if self.caches else list(self.tiers.values()):
            if tier.name == UNNAMED:
                self._drop(tier)

    def lower(
        self, cache: EngineCache, level: int, *, proven: bool = True, own: bool = False
    ) -> Tier:
        """Return one of the engine's tiers below the GPU, and create it if it is new."""
        info = cache.info
        if level == DISK and info.disk is not None:
            name = f"disk {info.disk}"
        elif level in cache.tiers and not own:
            return cache.tiers[level]
        else:
            name = f"{info.id} {level}" if level == HOST or own else UNNAMED
        if (tier := self.tiers.get(name)) is None:
            tier = self.register(Tier(name, None, self._guess_size(cache, level)))
            for entry in cache.recent:
                self.add(tier, entry.prefix.keys, entry.prompt, entry.prompt.ended_at)
        for each in self.caches.values() if name == UNNAMED else [cache]:
            if (each is cache or DISK not in each.tiers) and each.tiers.get(level) is not tier:
                each.attach(level, tier, proven)
        return tier

    def _guess_size(self, cache: EngineCache, level: int) -> float:
        """Guess the size of a tier. If that is too large, misses remove what it has lost."""
        times = tuning.HOST_GUESS if level == HOST else tuning.DISK_GUESS * len(self.caches)
        return times * (cache.info.cache_tokens or tuning.UNANNOUNCED_TOKENS)

    def register(self, tier: Tier) -> Tier:
        self.tiers[tier.name], self.tree.lrus[tier.name] = tier, tier.lru
        return tier

    def private(self, cache: EngineCache) -> list[Tier]:
        """Return the engine's tiers that no other engine shares."""
        return [tier for tier in cache.tiers.values() if not tier.name.startswith(UNNAMED)]

    def add(
        self,
        tier: Tier,
        keys: bytes,
        prompt: CachedPrompt,
        now: float,
        path: Path[CachedPrompt] | None = None,
    ) -> KeyRun[CachedPrompt]:
        """Enter a prompt in a tier as its most recently used."""
        per_key, tail = prompt.weights
        if tier.name == prompt.engine:  # Only the GPU keeps the output.
            tail += prompt.output
        run = KeyRun(tier.name, keys, 0, per_key, now, prompt, tail)
        if keys:
            self.tree.add(run, path)
        return run

    def empty(self, tier: Tier) -> None:
        self.tree.forget(tier.name, inf)
        self.extents.clear(tier.stored)

    def fit_cache(self, cache: EngineCache, now: float) -> None:
        """Evict the oldest prompts from each of the engine's tiers that is over its size."""
        for level, tier in cache.tiers.items():
            lru, room, renewals = tier.lru, tier.room(cache.block), _RENEWALS
            while lru.tokens > room and lru.runs:
                run = next(iter(lru.runs))
                entry = self.open.get(run.value) if level == GPU else None
                if entry is None:
                    self.tree.shorten(run, lru.tokens - room)
                elif run.time < now and renewals:  # Blocks in use are not evicted.
                    renewals -= 1
                    entry.run = self.add(tier, entry.prefix.keys, run.value, now)
                else:
                    break
            while tier.stored.blocks * cache.block > room and tier.stored.tails:
                self.extents.drop_oldest(tier.stored)  # Its removal was never announced.
        self.fit()

    def fit(self) -> None:
        """Evict the oldest entries until the whole index is within `max_blocks`."""
        while self.extents.blocks > self.max_blocks // 2:
            largest = max(self.tiers.values(), key=lambda tier: tier.stored.blocks)
            self.extents.drop_oldest(largest.stored)
        self.tree.fit(self.max_blocks - self.extents.blocks)

    def _drop_private(self, cache: EngineCache) -> None:
        for tier in self.private(cache):
            self._drop(tier)

    def _drop(self, tier: Tier) -> None:
        self.empty(tier)
        del self.tiers[tier.name], self.tree.lrus[tier.name]

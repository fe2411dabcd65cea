"""The caches that a replica can draw on, and what each holds of a prompt."""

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

_RENEWALS = 8  # Open prompts may fill a swamped replica; each call looks at no more than this.
UNNAMED = "disk "  # A store that replicas seem to share, though nobody has named it.


class Tier:
    """One cache. Its shelf has the prompts that went there, and its holder what events confirm."""

    def __init__(self, name: str, capacity: int | None, guess: float = inf) -> None:
        self.name = name
        self.capacity = capacity  # In tokens, if it is known.
        self.guess = guess  # Otherwise what replies have shown of it.
        self.lru: LruRuns[CachedPrompt] = LruRuns()
        self.holder = TierBlocks(name)
        self.followed_since = inf  # Events tell of every prompt that ended after this.
        self.doubted_until = -inf  # It may have been emptied then.

    @property
    def followed(self) -> bool:
        return self.followed_since < inf

    def room(self, block: int) -> float:
        """For its shelf. Where events say what has gone, that only has to outlast the cache."""
        if not self.followed:
            return self.capacity or self.guess
        if self.capacity:
            return self.capacity * tuning.SHELF_SLACK
        return self.holder.blocks * block * tuning.SHELF_SLACK + tuning.UNANNOUNCED_TOKENS

    def confirmed(self, cached_prompt: CachedPrompt, tokens: int, block: int, now: float) -> int:
        """What events leave of the visit's first `tokens`: all, if they have nothing to say."""
        extent = cached_prompt.extent
        if extent is None or not self.followed_since <= cached_prompt.ended_at < inf:
            return tokens
        unseen = 0 if extent.anchored else cached_prompt.unseen(block)
        untold = cached_prompt.blocks + unseen < cached_prompt.tokens // block
        if untold and now < cached_prompt.ended_at + tuning.EVENTS_LATE_S:
            return tokens
        held = reach(extent, max(1, min(cached_prompt.blocks, tokens // block - unseen)), self.name)
        return min(tokens, (held + unseen) * block) if held else 0

    def has_lost(self, run: KeyRun[CachedPrompt], block: int, now: float) -> bool:
        """Whether events have removed all of the run."""
        start = int(run.start * run.tokens_per_key) // block * block
        return self.confirmed(run.value, start + block, block, now) <= start


class Trust:
    """The share of the tokens claimed for a tier that replies report as cached."""

    def __init__(self, proven: bool = True) -> None:
        self.share = float(proven)
        self.misses = 0  # Complete ones, in a row,
        self.missed_at = 0.0  # and when the first was sent.
        self._replies = inf if proven else 0

    def record(self, claimed: int, found: int, sent_at: float) -> None:
        self._replies += 1
        rate = max(tuning.TRUST_RATE, 1 / self._replies)
        if self.misses >= tuning.MISSES_OF_A_RESET - 1:
            rate = max(rate, 0.5)
        self.share += rate * (min(1, found / claimed) - self.share)
        self.misses = 0 if found else self.misses + 1
        if self.misses == 1:
            self.missed_at = sent_at


class Claim(Struct, gc=False):
    """A tier's part of a match."""

    level: int
    tier: Tier
    trust: Trust
    run: KeyRun[CachedPrompt]
    depth: int  # In keys.
    start: int  # In tokens: where nearer tiers leave off,
    end: int  # and where this one does.
    continues: bool


class Match(Struct, gc=False):
    """The tokens to expect from each tier, after the discount for past misses."""

    gpu: int = 0
    host: int = 0
    disk: int = 0
    tokens: int = 0  # From all three.
    claims: tuple[Claim, ...] = ()


class IndexEntry(Struct, eq=False):
    """What a lease has written into the index."""

    prefix: Prefix
    cached_prompt: CachedPrompt
    match: Match
    cache: "EngineCache"
    label: str
    sent_at: float
    sure: bool  # What it matched had been prefilled by then.
    near: Extent | None  # Where the nearest earlier prompt's blocks are.
    run: KeyRun[CachedPrompt] | None = None  # On the GPU's shelf.


class EngineCache:
    """One life of one replica."""

    def __init__(self, info: ReplicaInfo) -> None:
        self.info = info
        self.block = info.block_size or 1
        self.heard_block = 0  # The engine's block size, by its events.
        self.stores = 0  # How many of those have told of new blocks.
        self.gpu = Tier(info.id, info.cache_tokens)
        self.tiers = {GPU: self.gpu}  # Nearest first.
        self.last = self.gpu  # The furthest that is surely there.
        self.trusts = {GPU: Trust()}  # At DISK + 1, in what other replicas put on the disk.
        self.recent: deque[IndexEntry] = deque()  # Ended, but their events may still come.
        self.mark: BatchMark | None = None

    def attach(self, level: int, tier: Tier, proven: bool) -> None:
        self.tiers = dict(sorted({**self.tiers, level: tier}.items()))
        if proven and tier is self.tiers[max(self.tiers)]:
            self.last = tier
        for each in range(level, level + 1 + (level == DISK)):
            self.trusts[each] = Trust(proven)

    def eviction_age(self, tokens: int, now: float) -> float:
        """Seconds since the last use of what storing `tokens` more would lose; inf if nothing."""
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
        """`tokens` is the prompt's size, and `reuse` the share of a reply that next turns hit."""
        block, found, start = self.block, None, 0
        most = (tokens - 1) // block * block  # The engine always computes the last token.
        for level, tier in self.tiers.items():
            name = tier.name
            for node, depth in reversed(path):  # noqa: B007
                if name in node.holders:
                    break
            else:
                continue
            run = node.holders[name]
            cached_prompt = run.value
            end, continues = shared_tokens(prefix, cached_prompt, depth)
            if (
                prefix.exact
                and cached_prompt.extent
                and cached_prompt.extent.keys
                and tier.followed
            ):
                end = _by_keys(prefix, cached_prompt, end, tier, block, now)
            else:
                if continues and level == GPU:  # Lower tiers take prompts only.
                    end += int(cached_prompt.output * reuse)
                end = tier.confirmed(cached_prompt, end, block, now)
            if (end := min(most, end // block * block)) <= start:
                continue
            foreign = level == DISK and cached_prompt.replica != self.info.id
            trust = self.trusts[level + foreign]
            part = end - start
            # Events are believed, but they cannot say that this engine can read another's disk.
            if trust.share <= tuning.TRUSTED and (foreign or not tier.followed):
                part = int(part * trust.share) // block * block
            found = found or Match()
            found.claims += (Claim(level, tier, trust, run, depth, start, end, continues),)
            found.tokens += part
            setattr(found, _FIELDS[level], part)
            if (start := end) == most:
                break
        return found or NO_MATCH


def _by_keys(
    prefix: Prefix, cached_prompt: CachedPrompt, shared: int, tier: Tier, block: int, now: float
) -> int:
    """Ids may go on as the engine's own blocks did, beyond any prompt that was sent."""
    held = tier.confirmed(cached_prompt, shared, block, now)
    extent, blocks = cached_prompt.extent, shared // block
    if held < shared or blocks > cached_prompt.blocks:
        return held
    per_block = block // cached_prompt.width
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
    """Which tiers there are and which prompts went to each, within the limits on their size."""

    def __init__(self, max_blocks: int) -> None:
        self.max_blocks = max_blocks
        self.tree: PrefixTree[CachedPrompt] = PrefixTree()
        self.extents = Extents()
        self.caches: dict[str, EngineCache] = {}
        self.tiers: dict[str, Tier] = {}
        self.open: dict[CachedPrompt, IndexEntry] = {}

    def set_replica(self, info: ReplicaInfo) -> None:
        cache = self.caches.get(info.id)
        if cache is None or info.generation != cache.info.generation:
            if cache is not None:
                self._drop_private(cache)
            cache = self.caches[info.id] = EngineCache(info)
            self.register(cache.gpu)
        elif cache.info.events and not info.events:
            cache.mark = None
            for tier in self.private(cache):
                self.extents.clear(tier.holder)
                tier.followed_since = inf
        cache.info, cache.gpu.capacity = info, info.cache_tokens
        cache.block = cache.heard_block or info.block_size or 1
        if info.host_tokens:
            self.lower(cache, HOST).capacity = info.host_tokens
        if info.disk is not None:
            self.lower(cache, DISK).capacity = info.disk_tokens
        elif UNNAMED in self.tiers and DISK not in cache.tiers:
            cache.attach(DISK, self.tiers[UNNAMED], self.tiers[UNNAMED].followed)

    def remove_replica(self, replica: str) -> None:
        """A shared store stays while any replica does: one that is replaced comes back to it."""
        self._drop_private(self.caches.pop(replica))
        for tier in [] if self.caches else list(self.tiers.values()):
            if tier.name == UNNAMED:
                self._drop(tier)

    def lower(
        self, cache: EngineCache, level: int, *, proven: bool = True, own: bool = False
    ) -> Tier:
        """The replica's tier below the GPU, which is made if it is news."""
        info = cache.info
        if level == DISK and info.disk is not None:
            name = f"disk {info.disk}"
        elif level in cache.tiers and not own:
            return cache.tiers[level]
        else:
            name = f"{info.id} {level}" if level == HOST or own else UNNAMED
        if (tier := self.tiers.get(name)) is None:
            tier = self.register(Tier(name, None, self.first_guess(cache, level)))
            for entry in cache.recent:
                self.add(tier, entry.prefix.keys, entry.cached_prompt, entry.cached_prompt.ended_at)
        for each in self.caches.values() if name == UNNAMED else [cache]:
            if (each is cache or DISK not in each.tiers) and each.tiers.get(level) is not tier:
                each.attach(level, tier, proven)
        return tier

    def first_guess(self, cache: EngineCache, level: int) -> float:
        """At the size of a tier. Too large a guess is soon cut down by misses."""
        times = tuning.HOST_GUESS if level == HOST else tuning.DISK_GUESS * len(self.caches)
        return times * (cache.info.cache_tokens or tuning.UNANNOUNCED_TOKENS)

    def register(self, tier: Tier) -> Tier:
        self.tiers[tier.name], self.tree.registry[tier.name] = tier, tier.lru
        return tier

    def private(self, cache: EngineCache) -> list[Tier]:
        return [tier for tier in cache.tiers.values() if not tier.name.startswith(UNNAMED)]

    def add(
        self,
        tier: Tier,
        keys: bytes,
        cached_prompt: CachedPrompt,
        now: float,
        path: Path[CachedPrompt] | None = None,
    ) -> KeyRun[CachedPrompt]:
        per_key, tail = cached_prompt.weights
        if tier.name == cached_prompt.replica:  # Only the GPU keeps the output.
            tail += cached_prompt.output
        run = KeyRun(tier.name, keys, 0, per_key, now, cached_prompt, tail)
        if keys:
            self.tree.add(run, path)
        return run

    def empty(self, tier: Tier) -> None:
        self.tree.forget(tier.name, inf)
        self.extents.clear(tier.holder)

    def fit_cache(self, cache: EngineCache, now: float) -> None:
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
            while tier.holder.blocks * cache.block > room and tier.holder.tails:
                self.extents.drop_oldest(tier.holder)  # Its removal was never announced.
        self.fit()

    def fit(self) -> None:
        while self.extents.blocks > self.max_blocks // 2:
            holders = [tier.holder for tier in self.tiers.values()]
            self.extents.drop_oldest(max(holders, key=lambda holder: holder.blocks))
        self.tree.fit(self.max_blocks - self.extents.blocks)

    def _drop_private(self, cache: EngineCache) -> None:
        for tier in self.private(cache):
            self._drop(tier)

    def _drop(self, tier: Tier) -> None:
        self.empty(tier)
        del self.tiers[tier.name], self.tree.registry[tier.name]

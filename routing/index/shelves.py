"""Which tiers there are and which prompts went to each, within the limits on their size."""

from math import inf

from prefixgate.routing import tuning
from prefixgate.routing.index.extents import Extents
from prefixgate.routing.index.tiers import DISK, GPU, HOST, Cache, Entry, Tier
from prefixgate.routing.index.tree import Path, PrefixTree, Run
from prefixgate.routing.index.visits import Visit
from prefixgate.routing.messages import ReplicaInfo

_RENEWALS = 8  # Open prompts may fill a swamped replica; each call looks at no more than this.
UNNAMED = "disk "  # A store that replicas seem to share, though nobody has named it.


class Shelves:
    def __init__(self, max_blocks: int) -> None:
        self.max_blocks = max_blocks
        self.tree: PrefixTree[Visit] = PrefixTree()
        self.extents = Extents()
        self.caches: dict[str, Cache] = {}
        self.tiers: dict[str, Tier] = {}
        self.open: dict[Visit, Entry] = {}

    def set_replica(self, info: ReplicaInfo) -> None:
        cache = self.caches.get(info.id)
        if cache is None or info.generation != cache.info.generation:
            if cache is not None:
                self._drop_private(cache)
            cache = self.caches[info.id] = Cache(info)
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

    def lower(self, cache: Cache, level: int, *, proven: bool = True, own: bool = False) -> Tier:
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
                self.add(tier, entry.prefix.keys, entry.visit, entry.visit.ended_at)
        for each in self.caches.values() if name == UNNAMED else [cache]:
            if (each is cache or DISK not in each.tiers) and each.tiers.get(level) is not tier:
                each.attach(level, tier, proven)
        return tier

    def first_guess(self, cache: Cache, level: int) -> float:
        """At the size of a tier. Too large a guess is soon cut down by misses."""
        times = tuning.HOST_GUESS if level == HOST else tuning.DISK_GUESS * len(self.caches)
        return times * (cache.info.cache_tokens or tuning.UNANNOUNCED_TOKENS)

    def register(self, tier: Tier) -> Tier:
        self.tiers[tier.name], self.tree.shelves[tier.name] = tier, tier.shelf
        return tier

    def private(self, cache: Cache) -> list[Tier]:
        return [tier for tier in cache.tiers.values() if not tier.name.startswith(UNNAMED)]

    def add(
        self, tier: Tier, keys: bytes, visit: Visit, now: float, path: Path[Visit] | None = None
    ) -> Run[Visit]:
        per_key, tail = visit.weights
        if tier.name == visit.replica:  # Only the GPU keeps the output.
            tail += visit.output
        run = Run(tier.name, keys, 0, per_key, now, visit, tail)
        if keys:
            self.tree.add(run, path)
        return run

    def empty(self, tier: Tier) -> None:
        self.tree.forget(tier.name, inf)
        self.extents.clear(tier.holder)

    def fit_cache(self, cache: Cache, now: float) -> None:
        for level, tier in cache.tiers.items():
            shelf, room, renewals = tier.shelf, tier.room(cache.block), _RENEWALS
            while shelf.tokens > room and shelf.runs:
                run = next(iter(shelf.runs))
                entry = self.open.get(run.value) if level == GPU else None
                if entry is None:
                    self.tree.shorten(run, shelf.tokens - room)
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

    def _drop_private(self, cache: Cache) -> None:
        for tier in self.private(cache):
            self._drop(tier)

    def _drop(self, tier: Tier) -> None:
        self.empty(tier)
        del self.tiers[tier.name], self.tree.shelves[tier.name]

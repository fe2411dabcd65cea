"""The caches that a replica can draw on, and what each holds of a prompt."""

from collections import deque
from itertools import islice
from math import inf

from msgspec import Struct

from prefixgate.routing import tuning
from prefixgate.routing.hashing import Prefix
from prefixgate.routing.index.extents import Extent, Holder, reach
from prefixgate.routing.index.tree import KEY, Path, Run, Shelf, common_keys
from prefixgate.routing.index.visits import Visit, shared_tokens
from prefixgate.routing.messages import BatchMark, ReplicaInfo

GPU, HOST, DISK = range(3)


class Tier:
    """One cache. Its shelf has the prompts that went there, and its holder what events confirm."""

    def __init__(self, name: str, capacity: int | None, guess: float = inf) -> None:
        self.name = name
        self.capacity = capacity  # In tokens, if it is known.
        self.guess = guess  # Otherwise what replies have shown of it.
        self.shelf: Shelf[Visit] = Shelf()
        self.holder = Holder(name)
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

    def confirmed(self, visit: Visit, tokens: int, block: int, now: float) -> int:
        """What events leave of the visit's first `tokens`: all, if they have nothing to say."""
        extent = visit.extent
        if extent is None or not self.followed_since <= visit.ended_at < inf:
            return tokens
        unseen = 0 if extent.anchored else visit.unseen(block)
        untold = visit.blocks + unseen < visit.tokens // block
        if untold and now < visit.ended_at + tuning.EVENTS_LATE_S:
            return tokens
        held = reach(extent, max(1, min(visit.blocks, tokens // block - unseen)), self.name)
        return min(tokens, (held + unseen) * block) if held else 0

    def has_lost(self, run: Run[Visit], block: int, now: float) -> bool:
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

    def note(self, claimed: int, found: int, sent_at: float) -> None:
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
    run: Run[Visit]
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


class Entry(Struct, eq=False):
    """What a lease has written into the index."""

    prefix: Prefix
    visit: Visit
    match: Match
    cache: "Cache"
    label: str
    sent_at: float
    sure: bool  # What it matched had been prefilled by then.
    near: Extent | None  # Where the nearest earlier prompt's blocks are.
    run: Run[Visit] | None = None  # On the GPU's shelf.


class Cache:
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
        self.recent: deque[Entry] = deque()  # Ended, but their events may still come.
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
        shelf = tier.shelf
        if not tier.capacity or not shelf.runs or shelf.tokens + tokens < tier.capacity:
            return inf
        for run in islice(shelf.runs, 3):
            tokens -= int(len(run.keys) // KEY * run.tokens_per_key)
            if tokens <= 0:
                break
        return now - run.time

    def match(
        self, prefix: Prefix, path: Path[Visit], tokens: int, reuse: float, now: float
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
            visit = run.value
            end, continues = shared_tokens(prefix, visit, depth)
            if prefix.exact and visit.extent and visit.extent.keys and tier.followed:
                end = _by_keys(prefix, visit, end, tier, block, now)
            else:
                if continues and level == GPU:  # Lower tiers take prompts only.
                    end += int(visit.output * reuse)
                end = tier.confirmed(visit, end, block, now)
            if (end := min(most, end // block * block)) <= start:
                continue
            trust = self.trusts[level + (level == DISK and visit.replica != self.info.id)]
            part = end - start
            if trust.share <= tuning.TRUSTED:
                part = int(part * trust.share) // block * block
            found = found or Match()
            found.claims += (Claim(level, tier, trust, run, depth, start, end, continues),)
            found.tokens += part
            setattr(found, _FIELDS[level], part)
            if (start := end) == most:
                break
        return found or NO_MATCH


def _by_keys(prefix: Prefix, visit: Visit, shared: int, tier: Tier, block: int, now: float) -> int:
    """Ids may go on as the engine's own blocks did, beyond any prompt that was sent."""
    held = tier.confirmed(visit, shared, block, now)
    extent, blocks = visit.extent, shared // block
    if held < shared or blocks > visit.blocks:
        return held
    per_block = block // visit.width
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

"""Keeps the prefix index up to date as requests are sent, events arrive and replies end.

A prompt is entered when it is sent. KV events then say what is left of it. Where there are none,
least-recently-used eviction is estimated, and the `cached_tokens` of replies correct that.
"""

from collections.abc import Sequence
from math import inf, nextafter
from secrets import token_hex

from prefixgate.config.routing import RoutingSettings
from prefixgate.routing import tuning
from prefixgate.routing.index.events import EventApplier
from prefixgate.routing.index.prompts import CachedPrompt, Sizes, shared_tokens
from prefixgate.routing.index.tiers import (
    DISK,
    GPU,
    HOST,
    NO_MATCH,
    Claim,
    EngineCache,
    IndexEntry,
    Match,
    TierRegistry,
)
from prefixgate.routing.index.tree import KEY, Path, held
from prefixgate.routing.messages import CacheEvent, DiskDropped, Job, Outcome, ReplicaInfo
from prefixgate.routing.prompt.hashing import Unit


class PrefixIndex:
    def __init__(self, settings: RoutingSettings) -> None:
        self.registry = TierRegistry(settings.max_index_blocks)
        self.events = EventApplier(
            self.registry, settings.block_tokens, settings.hashing == "token"
        )
        self.sizes = Sizes()
        self._widths = {Unit.TOKENS: settings.block_tokens, Unit.BYTES: settings.chunk_bytes}
        # Labels have a random prefix, since a replay of events may bring another core's.
        self._label_prefix, self._labelled = token_hex(4), 0

    @property
    def blocks(self) -> int:
        return self.registry.tree.blocks + self.registry.extents.blocks

    def resize(self, max_blocks: int) -> None:
        self.registry.max_blocks = max_blocks
        self.registry.fit()

    def set_engine(self, info: ReplicaInfo) -> None:
        before = self.registry.caches.get(info.id)
        self.registry.set_engine(info)
        if before is not None and before is not self.registry.caches[info.id]:
            self._forget_labels(before, inf)

    def remove_engine(self, engine: str) -> None:
        self._forget_labels(self.registry.caches[engine], inf)
        self.registry.remove_engine(engine)

    def apply(self, engine: str, events: Sequence[CacheEvent], now: float) -> None:
        if (cache := self.registry.caches.get(engine)) is not None:
            self.events.apply(cache, events, now)
        for event in events:
            if isinstance(event, DiskDropped):  # It applies to every engine that shares the folder.
                self.events.dropped(event)

    def sent(
        self,
        job: Job,
        engine: str,
        match: Match,
        tokens: int,
        path: Path[CachedPrompt],
        now: float,
        label: str | None = None,
    ) -> IndexEntry:
        """Enter a prompt as it is sent, so that a burst with one new prefix is seen at once."""
        registry, prefix = self.registry, job.prefix
        cache, depth = registry.caches[engine], len(prefix.keys) // KEY
        prompt = CachedPrompt(
            engine=engine,
            depth=depth,
            size=prefix.size,
            width=self._widths[prefix.unit],
            rest=prefix.rest,
            tokens=tokens,
        )
        if label is None:
            # The blocks of several prompts would all carry the one label.
            wanted = cache.info.events and job.labelled and depth and not job.other_size
            self._labelled += 1
            label = f"{self._label_prefix}{self._labelled:x}" if wanted else ""
        earlier, shared = held(path, engine)
        sure = earlier is None or earlier.value.prefilled
        entry = registry.open[prompt] = IndexEntry(
            prefix=prefix,
            prompt=prompt,
            match=match,
            cache=cache,
            label=label,
            sent_at=now,
            sure=sure,
            near=None,
            gpu_only=job.gpu_only,
        )
        if label:
            self.events.labels[label] = entry
        if earlier is not None:
            entry.near = earlier.value.extent
            if label:
                _inherit(entry, earlier.value, shared)
        entry.run = registry.add(cache.gpu, prefix.keys, prompt, now, path)
        if cache.gpu.lru.tokens > cache.gpu.room(cache.block):
            registry.fit_cache(cache, now)
        else:
            registry.fit()
        return entry

    def carry_over(self, job: Job, entry: IndexEntry, now: float) -> IndexEntry:
        """Enter the prompt of a lease that began under another index."""
        prompt, path = entry.prompt, self.registry.tree.walk(job.prefix.keys)
        new = self.sent(job, prompt.engine, NO_MATCH, prompt.tokens, path, now, entry.label)
        new.sure, new.prompt.prefilled = False, prompt.prefilled
        return new

    def ended(self, entry: IndexEntry, outcome: Outcome, prefilled: bool, now: float) -> None:
        """Record that a request has ended, and learn from its reply.

        `prefilled` says that the engine has had the time to prefill it, whatever the reply showed.
        """
        registry, prompt, cache, run = self.registry, entry.prompt, entry.cache, entry.run
        registry.open.pop(prompt, None)
        prompt.ended_at = now
        prompt.prefilled |= prefilled or outcome.prefilled or outcome.completed or prompt.first >= 0
        self.sizes.learn(entry.prefix, prompt, outcome)
        # If the engine has restarted or gone meanwhile, only a shared disk can have the prompt.
        if registry.caches.get(prompt.engine) is not cache:
            self.events.labels.pop(entry.label, None)
            disk = cache.tiers.get(DISK)
            if (
                prompt.prefilled
                and not entry.gpu_only
                and disk
                and registry.tiers.get(disk.name) is disk
            ):
                registry.add(disk, entry.prefix.keys, prompt, now)
                registry.fit()
            return
        assert run is not None
        # A prompt that the engine never computed is taken out again.
        if not prompt.prefilled:
            self.events.labels.pop(entry.label, None)
            prompt.prefilled = True
            if run.time == entry.sent_at:  # If it was renewed, older runs may continue it.
                claims = entry.match.claims
                kept = claims[0].depth if claims and claims[0].level == GPU else 0
                registry.tree.cut(run, kept)
            return
        if outcome.cached_tokens is not None and entry.sure:
            self._learn_hits(entry, outcome.cached_tokens)
        self._remember(entry, now)
        for tier in (cache.gpu,) if entry.gpu_only else cache.tiers.values():
            if tier is cache.gpu and now - run.time < 1 and run.keys:
                per_key, tail = prompt.weights
                registry.tree.weigh(run, per_key, tail + prompt.output)
            else:  # The engine ages blocks from their release.
                registry.add(tier, entry.prefix.keys, prompt, now)
        registry.fit_cache(cache, now)

    def _remember(self, entry: IndexEntry, now: float) -> None:
        """Keep an ended request's entry until its last events must have come."""
        prompt = entry.prompt
        if prompt.first < 0 and entry.prefix.exact:
            # If it had no label, events may have announced it by its ids.
            run, depth = held(self.registry.tree.walk(entry.prefix.keys), prompt.engine)
            if run is not None and run.value is not prompt:
                _inherit(entry, run.value, depth)
        self._forget_labels(entry.cache, now)
        entry.match, entry.run = NO_MATCH, None
        entry.cache.recent.append(entry)

    def _forget_labels(self, cache: EngineCache, now: float) -> None:
        recent, labels = cache.recent, self.events.labels
        while recent and now > recent[0].prompt.ended_at + tuning.EVENTS_LATE_S:
            entry = recent.popleft()
            if labels.get(entry.label) is entry:
                del labels[entry.label]

    def _learn_hits(self, entry: IndexEntry, cached: int) -> None:
        """Compare what each tier was expected to supply with the hit that the reply reported."""
        cache, prompt, claimed = entry.cache, entry.prompt, 0
        # With its block size unknown, an engine may have rounded a short match down to nothing.
        least = 2 * cache.block if cache.block > 1 else 256
        noise = max(least, int(prompt.tokens * tuning.TEXT_NOISE))
        for claim in entry.match.claims:
            earlier, claimed = claim.run.value, claim.end
            if claim.continues and claim.level == GPU:
                self.sizes.learn_reuse(earlier, cached, cache.block)
                claim.end = min(claim.end, earlier.tokens // cache.block * cache.block)
            if claim.end - claim.start >= (noise if claim.start else least):
                self._check_claim(entry, claim, max(0, cached - claim.start))
        if cached > claimed + max(tuning.SURPRISE * prompt.tokens, tuning.SURPRISE_TOKENS):
            self._assume_hidden_tiers(cache)

    def _check_claim(self, entry: IndexEntry, claim: Claim, found: int) -> None:
        """Forget a prompt that a reply did not find in a tier, and every older one there.

        This is how the index follows an engine with no events whose cache was reset, or is smaller
        than it seemed.
        """
        tier, trust, claimed = claim.tier, claim.trust, claim.end - claim.start
        counted = entry.prefix.unit is Unit.TOKENS or claim.depth == claim.run.value.depth
        missed = found < claimed / (2 if counted else tuning.ROUGH_TEXT)
        trust.record(claimed, found, entry.sent_at)
        # A disk that lacks another engine's prompt may only be private, and may have lost nothing.
        own = claim.run.value.engine == entry.prompt.engine
        if not missed or tier.name not in self.registry.tiers or not (own or tier.capacity):
            return
        until = claim.run.time
        if until <= tier.doubted_until:
            # A reset of the GPU's cache has evidently emptied this tier too.
            until = nextafter(tier.doubted_until, -inf)
        elif trust.misses == tuning.MISSES_OF_A_RESET and claim.level != DISK:
            # So many misses in a row show a reset that no event announced.
            until = nextafter(trust.missed_at, -inf)
        elif tier.has_events and trust.misses < tuning.MISSES_OF_A_RESET:
            return
        self.registry.tree.forget(tier.name, until)

    def _assume_hidden_tiers(self, cache: EngineCache) -> None:
        """Assume lower tiers after a hit that nothing foretold.

        A store such as LMCache sends no events, so this is the only way to learn of it. Its matches
        count for nothing until a reply confirms one.
        """
        info = cache.info
        for level, unknown in ((HOST, info.host_tokens is None), (DISK, info.disk is None)):
            if unknown:
                self.registry.lower(cache, level, proven=False)


def _inherit(entry: IndexEntry, earlier: CachedPrompt, depth: int) -> None:
    """Place a prompt's blocks where an earlier one's are, as a full hit causes no event."""
    if earlier.extent is not None and earlier.extent.anchored:
        shared = shared_tokens(entry.prefix, earlier, depth)[0] // entry.cache.block
        entry.prompt.extent = earlier.extent
        entry.prompt.blocks = min(earlier.blocks, shared)

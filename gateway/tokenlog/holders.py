"""Why a prompt got no hit from the caches that had been given its start."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator

from prefixgate.gateway.tokenlog.causes import Cause
from prefixgate.gateway.tokenlog.history import Cache, Node
from prefixgate.gateway.tokenlog.record import Record
from prefixgate.replicas.replica import engine_id

_RANK = {cause: rank for rank, cause in enumerate(Cause)}


def cache_of(record: Record) -> Cache:
    """That of the engine which computed the prompt. A prefiller's generation is not known."""
    if record.prefill_replica:
        engine, generation = engine_id(record.prefill_replica, record.prefill_rank), None
    else:
        engine = engine_id(record.replica or "", record.rank)
        generation = record.replica_generation
    media = tuple(record.media_digests)
    return Cache(engine, generation, record.emptied_at, record.salt_digest, media)


class Holders:
    def __init__(self) -> None:
        self._emptied: defaultdict[str, list[float]] = defaultdict(list)  # Sorted, by engine.

    def watching(self, records: Iterable[Record]) -> Iterator[Record]:
        """Passes them on. Only an engine's next record shows that its cache had been emptied."""
        for record in records:
            if (time := record.emptied_at) is not None:
                times = self._emptied[cache_of(record).replica]
                if not (at := bisect_right(times, time)) or times[at - 1] != time:
                    times.insert(at, time)
            yield record

    def nearest(self, node: Node, cache: Cache, time: float) -> tuple[Cause, str] | None:
        """Of the earlier prompts that hold `node`, the one that came closest to giving a hit.

        Prompts that go to one cache together may reach it in any order, so that shows no eviction.
        """
        found = [
            (self._why_not(holder, cache, time), seen.record)
            for holder, seen in reversed(node.holders.items())
            if (seen.held_since if holder == cache else seen.sent_at) <= time
        ]
        return min(found, key=lambda pair: _RANK[pair[0]], default=None)

    def _why_not(self, holder: Cache, cache: Cache, now: float) -> Cause:
        if holder.salt != cache.salt:
            return Cause.OTHER_SALT
        # A turn may add an image.
        if any(a != b for a, b in zip(holder.media, cache.media, strict=False)):
            return Cause.OTHER_IMAGE
        if holder.replica == cache.replica:
            same = (holder.generation, holder.emptied_at) == (cache.generation, cache.emptied_at)
            return Cause.EVICTED if same else Cause.RESTARTED
        times = self._emptied.get(holder.replica, ())
        emptied = bisect_right(times, holder.emptied_at or 0) < bisect_right(times, now)
        return Cause.RESTARTED if emptied else Cause.ELSEWHERE

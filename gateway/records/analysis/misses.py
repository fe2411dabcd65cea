"""Gives each prompt token that missed the cache a cause, from the prompts before it in the log."""

import heapq
import math
import re
from array import array
from bisect import bisect_right
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, product
from typing import TypeVar

from prefixgate.gateway.records.analysis.edits import Cause, Edit, find_edit
from prefixgate.gateway.records.analysis.history import (
    CacheIdentity,
    HistoryNode,
    PromptHistory,
    ReuseDistances,
    Sighting,
)
from prefixgate.gateway.records.reader import Selection
from prefixgate.gateway.records.record import (
    Ids,
    PromptUnpacker,
    Record,
    TokenizerName,
    Warn,
    common_length,
    prefilled_by,
    sent_at,
)
from prefixgate.replicas.replica import engine_id

_RANK = {cause: rank for rank, cause in enumerate(Cause)}

TIER_SIZES = (1_000_000, 4_000_000, 16_000_000)
_ALL = Selection()
_MEMORY_BYTES = 144 << 20
_RECORD_BYTES = 8 << 10  # A parsed record without its ids, with a decision among dozens.
_USUAL_BLOCK, _CPU_BLOCK = 16, 128  # vLLM's defaults.
_HITS_TO_TRUST = 8  # Different values of `cached_tokens` before their divisor is the block size.
_DOUBT_BYTES = 1000
_MAX_SESSIONS = 20_000
_TURNS_KEPT = 3  # An agent may send other prompts between two turns, such as one for a title.
# This finds a time, a date, a Unix time or a UUID.
_CLOCK = re.compile(
    r"\d:\d\d|\d{4}[-/]\d\d?[-/]\d|\d\d?[/.]\d\d?[/.]\d{4}|\b1\d{9}(\d{3})?\b|(-[0-9a-f]{4}){3}-"
)
_DRIFTS = (Cause.TOKENIZED_OTHERWISE, Cause.REASONING_STRIPPED, Cause.CALL_REWRITTEN)
_SAVED_BY = {  # A host tier is its replica's own, and goes with it.
    Cause.EVICTED: ("host", "disk"),
    Cause.RESTARTED: ("disk",),
    Cause.ELSEWHERE: ("disk",),
}

_Key = TypeVar("_Key")


def cache_of(record: Record) -> CacheIdentity:
    """That of the engine which computed the prompt. A prefiller's generation is not known."""
    if record.prefill_replica:
        engine, generation = engine_id(record.prefill_replica, record.prefill_rank), None
    else:
        engine = engine_id(record.replica or "", record.rank)
        generation = record.replica_generation
    media = tuple(record.media_digests)
    return CacheIdentity(engine, generation, record.emptied_at, record.salt_digest, media)


class Holders:
    """Why a prompt got no hit from the caches that had been given its start."""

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

    def nearest(
        self, node: HistoryNode, cache: CacheIdentity, time: float
    ) -> tuple[Cause, str] | None:
        """Return the earlier prompt that holds `node` and came closest to giving a hit.

        Prompts that go to one cache together may reach it in any order, so that shows no eviction.
        """
        found = [
            (self._why_not(holder, cache, time), seen.record)
            for holder, seen in reversed(node.holders.items())
            if (seen.held_since if holder == cache else seen.sent_at) <= time
        ]
        return min(found, key=lambda pair: _RANK[pair[0]], default=None)

    def _why_not(self, holder: CacheIdentity, cache: CacheIdentity, now: float) -> Cause:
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


@dataclass(slots=True, frozen=True)
class Example:
    earlier: str | None  # Record ids.
    later: str
    first_difference: int | None  # Only where that is the cause.
    tokens_lost: int


@dataclass(slots=True)
class Loss:
    example: Example  # The largest, and a pair if there is one.
    tokens: int
    prompts: int = 1


@dataclass(slots=True)
class Misses:
    records: int = 0
    unreported: int = 0  # Records without the engine's `cached_tokens`: in no other figure.
    in_time: int = 0  # Requests that met their model's targets,
    late: int = 0  # and those that did not.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    losses: dict[Cause, Loss] = field(default_factory=dict)
    hits: Counter[str] = field(default_factory=Counter)  # `cached_tokens`, by tier.
    saved: Counter[tuple[str, int]] = field(default_factory=Counter)  # By a tier and its size.
    forgot: bool = False  # Some old prompts did not fit in memory, so count as new if they return.

    def share(self, cause: Cause) -> float:
        """Return these tokens as a share of all prompt tokens."""
        return self.losses[cause].tokens / self.prompt_tokens if cause in self.losses else 0


@dataclass(slots=True, frozen=True)
class _Doubt:
    """A short change that is a timestamp if its text looks like one, and otherwise `cause`."""

    tokenizer: TokenizerName | None
    change: bytes
    cause: Cause


def find_misses(
    records: Iterable[Record],
    decode: Callable[[TokenizerName | None, Ids], str | None],
    memory_bytes: int = _MEMORY_BYTES,
    tier_sizes: Sequence[int] = TIER_SIZES,
    counted: Selection = _ALL,
) -> Misses:
    """`decode` gives the text of some ids, or None if it lacks that tokenizer.

    Records that are not `counted` still filled the caches, so they still explain the others.
    """
    history = PromptHistory(memory_bytes * 13 // 16)
    unpacker = PromptUnpacker(memory_bytes // 12)
    analysis = _Analysis(history, memory_bytes // 16 // _DOUBT_BYTES, tier_sizes)
    for record in _as_sent(analysis.holders.watching(records), memory_bytes // 8):
        analysis.add(record, unpacker.ids_of(record), record in counted)
    misses, doubts = analysis.misses, analysis.doubts
    analysis.history.clear()  # A tokenizer takes as much memory, so it must not come earlier.
    for doubt in sorted(doubts, key=lambda doubt: repr(doubt.tokenizer)):
        text = decode(doubt.tokenizer, array("I", doubt.change)) or ""
        _tally(
            misses.losses, Cause.TIMESTAMP if _CLOCK.search(text) else doubt.cause, doubts[doubt]
        )
    return misses


def by_tier(cached: int, expected: dict[str, int] | None) -> Counter[str]:
    """A reply does not say which tier served it, so the gateway's forecast decides, nearest first.
    What it did not foresee counts for the lowest tier that it named."""
    hits: Counter[str] = Counter()
    lowest = "gpu" if expected else "unknown"
    for tier in ("gpu", "host", "disk"):
        if (tokens := (expected or {}).get(tier, 0)) > 0:
            hits[tier], lowest = min(tokens, cached - hits.total()), tier
    hits[lowest] += cached - hits.total()
    return +hits


def _session_of(record: Record) -> int:
    return hash((record.key, record.model, record.session))


def _tally(losses: dict[_Key, Loss], key: _Key, more: Loss) -> None:
    loss = losses.setdefault(key, more)
    if loss is not more:
        loss.tokens += more.tokens
        loss.prompts += more.prompts
        loss.example = max(
            loss.example, more.example, key=lambda e: (bool(e.earlier), e.tokens_lost)
        )


def _as_sent(records: Iterable[Record], room: int) -> Iterator[Record]:
    """A log is in the order of finishing. This sorts it as far as `room` bytes allow."""
    waiting: list[tuple[float, int, int, Record]] = []
    for position, record in enumerate(records):
        size = _RECORD_BYTES + len(record.prompt_token_ids) + len(record.output_token_ids)
        heapq.heappush(waiting, (sent_at(record), position, size, record))
        room -= size
        while room < 0:
            _, _, size, oldest = heapq.heappop(waiting)
            room += size
            yield oldest
    while waiting:
        yield heapq.heappop(waiting)[3]


class _Analysis:
    def __init__(self, history: PromptHistory, max_doubts: int, tier_sizes: Sequence[int]) -> None:
        self.misses = Misses()
        self.history, self.holders = history, Holders()
        self.doubts: dict[_Doubt, Loss] = {}
        self._max_doubts, self._tier_sizes = max_doubts, tier_sizes
        self._reuse: defaultdict[str | None, ReuseDistances] = defaultdict(ReuseDistances)
        self._hits: dict[str | None, set[int]] = {}  # By model: a few values of `cached_tokens`.
        # Each session has the ends of its last prompts in the history.
        self._sessions: OrderedDict[int, tuple[int, ...]] = OrderedDict()

    def add(self, record: Record, ids: "Ids | None", counts: bool) -> None:
        cached = self._count(record, ids) if counts else None
        reported = record.cached_tokens is not None
        if ids and (reported or record.status == 200 or record.first_token_ms):
            if not counts and reported:
                self._block_size(record.model, max(record.cached_tokens or 0, 0))
            self._compare(record, ids, cached)

    def _count(self, record: Record, ids: "Ids | None") -> int | None:
        """Returns its cached tokens, if the engine reported them."""
        self.misses.records += 1
        if record.in_time is not None and not record.prompt_index:
            self.misses.in_time += record.in_time
            self.misses.late += not record.in_time
        total = len(ids) if ids else record.prompt_tokens
        if total is None or record.cached_tokens is None:
            self.misses.unreported += 1
            return None
        cached = max(0, min(record.cached_tokens, total))
        self.misses.prompt_tokens += total
        self.misses.cached_tokens += cached
        self.misses.hits += by_tier(cached, record.expected_tiers)
        if not ids:
            self._lose(Cause.UNKNOWN, Example(None, record.id, None, total - cached))
        return cached

    def _compare(self, record: Record, ids: Ids, cached: int | None) -> None:
        model, cache = (record.model, record.adapter), cache_of(record)
        path = self.history.path(model, ids)
        seen = Sighting(record.id, sent_at(record), prefilled_by(record))
        if cached is not None:
            seen_to = self._blame_seen(record, cache, seen.sent_at, path, cached, len(ids))
            self._blame_unseen(record, ids, path, seen_to)
        reuse = self._reuse[record.model]
        for node in path:
            reuse.use_again(node.turn, len(node.ids))
        turn = reuse.add(len(ids))
        end = self.history.add(model, ids, path, cache, seen, turn)
        if record.session:
            earlier = self._sessions.pop(name := _session_of(record), ())
            self._sessions[name] = (*earlier[1 - _TURNS_KEPT :], end)
            if len(self._sessions) > _MAX_SESSIONS:
                self._sessions.popitem(last=False)
        self.misses.forgot = self.history.forgot

    def _blame_seen(
        self,
        record: Record,
        cache: CacheIdentity,
        time: float,
        path: list[HistoryNode],
        cached: int,
        total: int,
    ) -> int:
        """Account for the start that earlier prompts share, and return where it ends."""
        block = self._block_size(record.model, cached)
        lost: dict[Cause, tuple[int, str]] = {}
        blamed_to, end, earlier = cached, 0, None
        turn = newer_to = 0  # Up to there, later prompts than the node's have used the path.
        for node in path:
            if node.turn != turn:
                turn, newer_to = node.turn, end
            if end + len(node.ids) > cached:
                if not (nearest := self.holders.nearest(node, cache, time)):
                    break
                cause, earlier = nearest
                if Cause.SKIPPED in record.warnings:
                    cause = Cause.SKIPPED
                # The engine always computes the last token.
                usable = min(end + len(node.ids), total - 1) // block * block
                if usable > blamed_to:
                    lost[cause] = (lost.get(cause, (0, ""))[0] + usable - blamed_to, earlier)
                    self._count_saved(record, cause, turn, blamed_to - newer_to, usable - blamed_to)
                    blamed_to = usable
            end += len(node.ids)
        for cause, (tokens, holder) in lost.items():
            self._lose(cause, Example(holder, record.id, None, tokens))
        self._lose(Cause.PARTIAL_BLOCK, Example(earlier, record.id, None, end - blamed_to))
        return max(end, cached)

    def _count_saved(self, record: Record, cause: Cause, turn: int, ahead: int, lost: int) -> None:
        """A tier drops tails first, so it keeps the tokens `ahead` of the lost ones for longer."""
        if tiers := _SAVED_BY.get(cause):
            distance = self._reuse[record.model].since(turn) + ahead
            for tier, size in product(tiers, self._tier_sizes):
                self.misses.saved[tier, size] += max(0, min(lost, size - distance))

    def _blame_unseen(self, record: Record, ids: Ids, path: list[HistoryNode], start: int) -> None:
        ends = accumulate(len(node.ids) for node in path)
        forks = {end for end, node in zip(ends, path, strict=True) if len(node.children) > 1}
        best, earlier, start = None, None, self._blame_drift(record, path, start, len(ids))
        own = self._earlier_turn(record, ids)
        for node in [own] if own else self.history.resembling(ids, start):
            # A log of an earlier release has no sessions, so any prompt may be the turn before.
            same = own is not None or not record.session
            edit = find_edit(node.prefix(), ids, start, forks, same_session=same)
            if edit and (best is None or edit.kept > best.kept):
                best, earlier = edit, node.record
        new = len(ids) - start
        if best:
            self._blame_edit(record, best, earlier)
            new -= best.kept
        self._lose(Cause.NEW, Example(path[-1].record if path else earlier, record.id, None, new))

    def _blame_drift(self, record: Record, path: list[HistoryNode], start: int, total: int) -> int:
        """Account for what the engine had computed under other ids, and return where that ends."""
        match record.details.get(Warn.TURN_DRIFT):
            case {"cause": str(cause), "position": int(at), "until": int(until)} if (
                cause in _DRIFTS
            ):
                end = max(start, min(until, total))
                earlier = path[-1].record if path else None
                self._lose(Cause(cause), Example(earlier, record.id, at, end - start))
                return end
        return start

    def _earlier_turn(self, record: Record, ids: Ids) -> HistoryNode | None:
        """Return the end of the recent prompt in its own session that it repeats furthest."""
        ends = map(self.history.find, reversed(self._sessions.get(_session_of(record), ())))
        return max(
            filter(None, ends), key=lambda end: common_length(end.prefix(), ids), default=None
        )

    def _blame_edit(self, record: Record, edit: Edit, earlier: str | None) -> None:
        example = Example(earlier, record.id, edit.first_difference, edit.kept)
        doubt = _Doubt(record.tokenizer, edit.short_change, edit.cause)
        if edit.short_change and (doubt in self.doubts or len(self.doubts) < self._max_doubts):
            _tally(self.doubts, doubt, Loss(example, edit.kept))
        else:
            self._lose(edit.cause, example)

    def _block_size(self, model: str | None, cached: int) -> int:
        """The engine's, which the log shows only by the sizes of its hits."""
        if not cached and model not in self._hits:
            return _USUAL_BLOCK
        hits = self._hits.setdefault(model, set())
        if cached and (len(hits) < _HITS_TO_TRUST or cached % math.gcd(*hits)):
            hits.add(cached)
        return math.gcd(*hits) if len(hits) >= _HITS_TO_TRUST else math.gcd(_CPU_BLOCK, *hits)

    def _lose(self, cause: Cause, example: Example) -> None:
        if example.tokens_lost > 0:
            _tally(self.misses.losses, cause, Loss(example, example.tokens_lost))

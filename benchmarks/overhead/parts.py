"""The parts of the benchmark. Each starts its routers afresh."""

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.overhead import replies, requests, streams
from benchmarks.overhead.stage import (
    DIRECT,
    ROUND_ROBIN,
    SMG,
    STRING_EVENTS,
    TOKEN,
    Row,
    Site,
    Subject,
    started,
)
from benchmarks.overhead.turns import Figures, measure_idle

_IDLE_S = 4.0  # Two rounds of health checks.
_WAVE_ROUNDS = 6  # A wave of streams takes as long as about this many turns of requests.


@dataclass(frozen=True, slots=True)
class Plan:
    site: Site
    rows: Sequence[Row]  # Routers only.
    rounds: int
    release: Path | None = None  # The checkout that runs a twin of each row of prefixgate's.

    def with_twins(self, rows: Sequence[Row]) -> Iterator[Row]:
        for row in rows:
            yield row
            if self.release and row.ours:
                yield row.twin(self.release)

    @property
    def waves(self) -> int:
        return max(1, self.rounds // _WAVE_ROUNDS)


@asynccontextmanager
async def _running(rows: Sequence[Row], plan: Plan) -> AsyncIterator[list[Subject]]:
    with started(list(plan.with_twins(rows)), plan.site) as subjects:
        try:
            await measure_idle(subjects, _IDLE_S)
            yield subjects
            for subject in subjects:
                subject.check()
        finally:
            for subject in subjects:
                subject.client.close()


async def _requests(plan: Plan) -> AsyncIterator[Figures]:
    async with _running([*plan.rows, DIRECT], plan) as subjects:
        routers = subjects[:-1]
        yield {(s.row.label, "idle CPU"): s.idle_share for s in routers}
        for load in (*requests.SIZES.values(), requests.NEXT_TURN):
            yield await requests.measure(subjects, load, plan.rounds)
            if TOKEN in plan.rows:
                yield requests.tokenizer_alone(plan.site.tokenizer, load, plan.rounds)
        for load in (requests.STREAMED, requests.SATURATED):
            yield await requests.measure(routers, load, plan.rounds)
        yield {(s.row.label, "blind"): s.router.blind_share() for s in routers if s.router}


async def _hits(plan: Plan) -> AsyncIterator[Figures]:
    """Caches that together hold the open chats, though no single one does."""
    rows = [replace(r, cache_tokens=430_000) for r in plan.rows if r.ours or r is ROUND_ROBIN]
    async with _running(rows, plan) as subjects:
        yield await requests.measure(subjects, requests.CHATS, plan.rounds)


async def _streams(plan: Plan) -> AsyncIterator[Figures]:
    async with _running([*plan.rows, DIRECT], plan) as subjects:
        yield await streams.per_chunk(subjects[:-1], plan.waves)
        yield await streams.added_gaps(subjects, plan.waves)


async def _replies(plan: Plan) -> AsyncIterator[Figures]:
    if STRING_EVENTS in plan.rows:
        rows = [STRING_EVENTS, replies.SPLIT, *([SMG] if SMG in plan.rows else []), DIRECT]
        async with _running(rows, plan) as subjects:
            yield await replies.whole_replies(subjects[:-1], plan.waves)
            yield await requests.measure(subjects, replies.ONE_AT_A_TIME, plan.rounds)
        async with _running([replies.CROWDED], plan) as subjects:
            for subject in subjects:
                yield await replies.under_a_queue(subject)


async def _memory(plan: Plan) -> AsyncIterator[Figures]:
    async with _running(plan.rows, plan) as subjects:
        for subject in subjects:
            yield await streams.open_memory(subject, streams.OPEN_STREAMS)


async def _fleet(plan: Plan) -> AsyncIterator[Figures]:
    for small, large in requests.LARGE_FLEETS.items():
        if small in plan.rows:
            async with _running([small, large], plan) as subjects:
                for subject in subjects:
                    if subject.row.replicas == large.replicas:
                        yield await requests.fill_index(subject, requests.INDEX_BLOCKS)
                        yield {(subject.row.label, "idle CPU"): subject.idle_share}
                yield await requests.measure(subjects, requests.IN_FLEET, plan.rounds)
                yield {(s.row.label, "blocks"): s.metric("index_blocks") for s in subjects}


async def _tiers(plan: Plan) -> AsyncIterator[Figures]:
    if STRING_EVENTS in plan.rows:
        async with _running([requests.TIERED], plan) as subjects:
            for subject in subjects:
                yield await requests.fill_tiers(subject, requests.DISK_TOKENS)
            yield await requests.measure(subjects, requests.IN_FLEET, plan.rounds)


PARTS: dict[str, Callable[[Plan], AsyncIterator[Figures]]] = {
    "requests": _requests,
    "streams": _streams,
    "replies": _replies,
    "memory": _memory,
    "fleet": _fleet,
    "tiers": _tiers,
    "hits": _hits,
}

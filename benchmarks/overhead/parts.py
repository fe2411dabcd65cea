"""The parts of the benchmark. Each starts its routers afresh."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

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

    @property
    def waves(self) -> int:
        return max(1, self.rounds // _WAVE_ROUNDS)


@asynccontextmanager
async def _running(rows: Sequence[Row], site: Site) -> AsyncIterator[list[Subject]]:
    with started(rows, site) as subjects:
        try:
            await measure_idle(subjects, _IDLE_S)
            yield subjects
            for subject in subjects:
                subject.check()
        finally:
            for subject in subjects:
                subject.client.close()


async def _requests(plan: Plan) -> AsyncIterator[Figures]:
    async with _running([*plan.rows, DIRECT], plan.site) as subjects:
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
    async with _running(rows, plan.site) as subjects:
        yield await requests.measure(subjects, requests.CHATS, plan.rounds)


async def _streams(plan: Plan) -> AsyncIterator[Figures]:
    async with _running([*plan.rows, DIRECT], plan.site) as subjects:
        yield await streams.per_chunk(subjects[:-1], plan.waves)
        yield await streams.added_gaps(subjects, plan.waves)


async def _replies(plan: Plan) -> AsyncIterator[Figures]:
    if STRING_EVENTS in plan.rows:
        rows = [STRING_EVENTS, replies.SPLIT, *([SMG] if SMG in plan.rows else []), DIRECT]
        async with _running(rows, plan.site) as subjects:
            yield await replies.whole_replies(subjects[:-1], plan.waves)
            yield await requests.measure(subjects, replies.ONE_AT_A_TIME, plan.rounds)
        async with _running([replies.CROWDED], plan.site) as subjects:
            yield await replies.under_a_queue(subjects[0])


async def _memory(plan: Plan) -> AsyncIterator[Figures]:
    async with _running(plan.rows, plan.site) as subjects:
        for subject in subjects:
            yield await streams.open_memory(subject, streams.OPEN_STREAMS)


async def _fleet(plan: Plan) -> AsyncIterator[Figures]:
    for small, large in requests.LARGE_FLEETS.items():
        if small in plan.rows:
            async with _running([small, large], plan.site) as subjects:
                yield await requests.fill_index(subjects[1], requests.INDEX_BLOCKS)
                yield await requests.measure(subjects, requests.IN_FLEET, plan.rounds)
                yield {(s.row.label, "blocks"): s.metric("index_blocks") for s in subjects}
                yield {(large.label, "idle CPU"): subjects[1].idle_share}


async def _tiers(plan: Plan) -> AsyncIterator[Figures]:
    if STRING_EVENTS in plan.rows:
        async with _running([requests.TIERED], plan.site) as subjects:
            yield await requests.fill_tiers(subjects[0], requests.DISK_TOKENS)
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

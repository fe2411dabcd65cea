"""What streams cost: CPU for a chunk, memory while open, and stalls beside large prompts."""

import asyncio
import re
import time
from collections.abc import Iterator, Sequence
from itertools import islice

from benchmarks.bench.processes import BenchError
from benchmarks.overhead import bodies
from benchmarks.overhead.bodies import FAMILIES, KB
from benchmarks.overhead.client import Tally
from benchmarks.overhead.stage import DIRECT, Subject
from benchmarks.overhead.turns import Figures, quantile, take_turns

OPEN_STREAMS = 5000
_STREAMS, _TOKENS, _GAP_MS = 64, 200, 10
_LARGE_PROMPTS, _LARGE_EVERY_S = 8, 0.2  # In each wave.
_OPENED_AT_ONCE = 100
_STAMP = re.compile(rb'"content":"@(\d+)"')


async def per_chunk(subjects: Sequence[Subject], rounds: int) -> Figures:
    """The cost of the requests themselves is spread over their chunks."""
    series = {subject: _streams("chunks", _TOKENS, _GAP_MS) for subject in subjects}
    cpu_s = await take_turns(subjects, rounds, lambda subject: _wave(subject, series[subject]))
    chunks = rounds * _STREAMS * _TOKENS
    return {(row.label, "chunk"): 1e6 * cpu_s[row] / chunks for row in cpu_s}


async def added_gaps(subjects: Sequence[Subject], rounds: int) -> Figures:
    """How much further apart two chunks arrive than they were sent, beyond that with no router."""
    streams = {subject: _streams("gaps", _TOKENS, _GAP_MS) for subject in subjects}
    large = {subject: bodies.families(2048 * KB, "gaps") for subject in subjects}
    gaps: dict[Subject, list[float]] = {subject: [] for subject in subjects}
    for subject in subjects:
        await subject.client.send(islice(large[subject], FAMILIES), 1, Tally())

    async def turn(subject: Subject) -> None:
        async def arrive(number: int, body: bytes) -> None:
            await asyncio.sleep(number * _LARGE_EVERY_S)
            await subject.client.post(body)

        arrivals = [arrive(n + 1, next(large[subject])) for n in range(_LARGE_PROMPTS)]
        await asyncio.gather(_wave(subject, streams[subject], gaps[subject]), *arrivals)

    await take_turns(subjects, rounds, turn)
    p99 = {subject.row: quantile(found, 0.99) for subject, found in gaps.items()}
    floor = p99.pop(DIRECT)
    return {(row.label, "gap"): ms - floor for row, ms in p99.items()}


async def open_memory(subject: Subject, count: int) -> Figures:
    """For a router that has served nothing else. Each stream gets a chunk every five seconds."""
    idle_mb, series = subject.memory_mb(), _streams("open", 1000, 5000)
    replies: list[asyncio.Task[bytes]] = []
    try:
        while len(replies) < count:
            begun = [asyncio.Event() for _ in range(min(_OPENED_AT_ONCE, count - len(replies)))]
            replies += (asyncio.create_task(_hold(subject, next(series), it)) for it in begun)
            for event in begun:
                await event.wait()
            for reply in filter(asyncio.Task.done, replies):
                raise BenchError(f"a stream ended early: {reply.exception()}")
        label = subject.row.label
        return {(label, "idle MB"): idle_mb, (label, "open MB"): subject.memory_mb()}
    finally:
        for reply in replies:
            reply.cancel()
        await asyncio.gather(*replies, return_exceptions=True)


def check_chunks(subject: Subject, reply: bytes, tokens: int) -> None:
    """Raises BenchError unless the client got one event for each token, as from the engine."""
    if reply.count(b'"delta"') != tokens + 1:  # The first has only the role.
        raise BenchError(f"{subject.row.label} lost or merged chunks of a stream")


async def _hold(subject: Subject, body: bytes, begun: asyncio.Event) -> bytes:
    try:
        return await subject.client.post(body, lambda _: begun.set())
    finally:
        begun.set()


def _streams(seed: str, tokens: int, gap_ms: int) -> Iterator[bytes]:
    return bodies.families(KB, seed, bodies.streamed(tokens, gap_ms))


async def _wave(subject: Subject, series: Iterator[bytes], gaps: list[float] | None = None) -> None:
    async def one(body: bytes) -> None:
        reply = await subject.client.post(body, None if gaps is None else _Gaps(gaps).note)
        check_chunks(subject, reply, _TOKENS)

    await asyncio.gather(*map(one, islice(series, _STREAMS)))


class _Gaps:
    """Of one stream, in milliseconds."""

    def __init__(self, gaps: list[float]) -> None:
        self._gaps = gaps
        self._transit_us: int | None = None

    def note(self, data: bytes) -> None:
        now_us = time.monotonic_ns() // 1000
        for stamp in _STAMP.findall(data):
            before_us, self._transit_us = self._transit_us, now_us - int(stamp)
            if before_us is not None:
                self._gaps.append((self._transit_us - before_us) / 1000)

"""A long run of steady, mixed traffic, over which the gateway's memory must not grow."""

import asyncio
from collections import Counter
from pathlib import Path
from statistics import median
from time import monotonic

from prefixgate.loadtest.client.reply import CHAT
from tests.chaos.asking import FAILURES, ask, question
from tests.chaos.stage import MEMORY_CAP, MIB, PATIENCE_S, Finding, Stage, staged

_PROMPT_TOKENS = 400
# The index grows until it mirrors the caches, so they are small enough to fill in the first fifth.
_FLAGS = ("--sim-speed", "4", "--sim-cache-tokens", "32768")
# Or a pause of the machine would end in a burst, whose peak would pass for growth.
_MOST_OPEN = 32
_FLAT = 2 * MIB
_SAMPLES = 100
# Enough to fill the status page's bounded lists, to the rarest of which one request in ten adds.
_WARM_UP = 10_000


async def soak(folder: Path, seconds: float, rate: float, warm_up: int = _WARM_UP) -> list[Finding]:
    async with staged(folder, 2, _FLAGS) as stage:
        stage.cap_memory(MEMORY_CAP)
        failures: Counter[str] = Counter()
        count = round(seconds * rate)
        early = iter(range(count, count + warm_up))

        async def warm() -> None:
            for number in early:
                await _send(stage, number, failures)

        await asyncio.gather(*(warm() for _ in range(_MOST_OPEN)))
        async with asyncio.TaskGroup() as group:
            sampling = group.create_task(_memory(stage, seconds))
            start, room = monotonic(), asyncio.Semaphore(_MOST_OPEN)
            for number in range(count):
                await asyncio.sleep(start + number / rate - monotonic())
                await room.acquire()
                sending = group.create_task(_send(stage, number, failures))
                sending.add_done_callback(lambda _: room.release())
        failed = f"{failures.total()} of {warm_up + count:,} requests failed"
        return [
            Finding(not failures, " ".join([failed, *list(failures)[:3]])),
            flatness(sampling.result()),
            stage.raised_nothing(),
        ]


def flatness(samples: list[int]) -> Finding:
    """The first fifth is the warm-up."""
    size = len(samples) // 5
    fifths = [median(samples[n * size : (n + 1) * size]) for n in range(5)]
    shown = ", ".join(f"{fifth / MIB:.1f}" for fifth in fifths)
    return Finding(
        fifths[-1] - fifths[1] <= _FLAT,
        f"resident MiB by fifth of the run: {shown} "
        f"(the last may be {_FLAT // MIB} above the second)",
    )


async def _memory(stage: Stage, seconds: float) -> list[int]:
    samples, start = [], monotonic()
    for number in range(1, _SAMPLES + 1):
        await asyncio.sleep(start + seconds * number / _SAMPLES - monotonic())
        samples.append(stage.process.memory_info().rss)
        await stage.metrics()  # A scrape must not leak either.
    return samples


async def _send(stage: Stage, number: int, failures: Counter[str]) -> None:
    """Of ten clients, one leaves in mid-stream and one names a model that nobody has."""
    asked = question(0, number, _PROMPT_TOKENS)
    try:
        async with asyncio.timeout(PATIENCE_S):
            if number % 10 > 1:
                await ask(stage.http, stage.url, asked)
                return
            body = asked.body() | ({} if asked.streamed else {"model": asked.id})
            async with stage.http.post(stage.url + CHAT, json=body) as response:
                await response.content.readany()
                response.close()
            if response.status != (200 if asked.streamed else 404):
                failures[f"HTTP {response.status}"] += 1
    except FAILURES as error:
        failures[repr(error)] += 1

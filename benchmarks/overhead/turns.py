"""Lets the routers take short turns, so that the machine's noise falls on all alike."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from random import Random
from time import monotonic

from benchmarks.overhead.client import Tally
from benchmarks.overhead.stage import Row, Subject

Figures = dict[tuple[str, str], float]  # By a row's label and the figure's name.


@dataclass(frozen=True, slots=True)
class Load:
    name: str
    bodies: Callable[[str], Iterator[bytes]]  # From a seed.
    per_turn: int
    at_once: int = 1
    warm_up: int = 0  # Requests, beyond one turn's.


async def measure_idle(subjects: Sequence[Subject], seconds: float) -> None:
    before, began = [subject.cpu_s() for subject in subjects], monotonic()
    await asyncio.sleep(seconds)
    for subject, cpu_s in zip(subjects, before, strict=True):
        subject.idle_share = (subject.cpu_s() - cpu_s) / (monotonic() - began)


async def take_turns(
    subjects: Sequence[Subject], rounds: int, turn: Callable[[Subject], Awaitable[None]]
) -> dict[Row, float]:
    """Each one's CPU seconds: with work that it put off, but not its idling in others' turns."""
    await asyncio.gather(*(subject.settle() for subject in subjects))
    before, began = {subject: subject.cpu_s() for subject in subjects}, monotonic()
    busy_s = dict.fromkeys(subjects, 0.0)
    random = Random(0)
    for _ in range(rounds):
        for subject in random.sample(subjects, len(subjects)):
            start = monotonic()
            await turn(subject)
            busy_s[subject] += monotonic() - start
    await asyncio.gather(*(subject.settle() for subject in subjects))
    took_s = monotonic() - began
    return {s.row: s.cpu_s() - before[s] - s.idle_share * (took_s - busy_s[s]) for s in subjects}


async def run_load(
    subjects: Sequence[Subject], load: Load, rounds: int
) -> dict[Row, tuple[float, Tally]]:
    """Each one's CPU for a request, in microseconds, and what its client saw."""
    series = {subject: load.bodies(load.name) for subject in subjects}
    tallies = {subject.row: Tally() for subject in subjects}
    for subject in subjects:
        first = islice(series[subject], load.per_turn + load.warm_up)
        await subject.client.send(first, load.at_once, Tally())

    async def turn(subject: Subject) -> None:
        batch = islice(series[subject], load.per_turn)
        await subject.client.send(batch, load.at_once, tallies[subject.row])

    cpu_s = await take_turns(subjects, rounds, turn)
    return {row: (1e6 * cpu_s[row] / len(tally.seconds), tally) for row, tally in tallies.items()}


def quantile(values: Sequence[float], share: float) -> float:
    return sorted(values)[int(share * len(values))]

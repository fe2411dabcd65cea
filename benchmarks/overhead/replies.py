"""What a whole streamed reply costs, the core's part of that, and what the link adds."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from time import monotonic

from benchmarks.bench.processes import BenchError
from benchmarks.overhead import bodies
from benchmarks.overhead.client import Tally
from benchmarks.overhead.stage import STRING_EVENTS, Subject
from benchmarks.overhead.streams import check_chunks
from benchmarks.overhead.turns import Figures, Load, measure_idle, take_turns

SPLIT = replace(STRING_EVENTS, label="prefixgate, 2 relays", command="prefixgate workers=2")
CROWDED = replace(SPLIT, label=f"{SPLIT.label}, 64 replicas, 1,000 queued", replicas=64)
ONE_AT_A_TIME = Load("32 KB, alone", lambda seed: bodies.families(32 * bodies.KB, seed), 60, 1, 8)
QUEUED = 1000

_TOKENS, _GAP_MS, _AT_ONCE = 400, 10, 64
_PREFILL_MS = 2500  # A replica runs one at a time, so the fleet takes about 25 requests a second.
_CLIENTS = 1400
_FILL_S, _WINDOW_S = 120, 20


async def whole_replies(subjects: Sequence[Subject], rounds: int) -> Figures:
    series = {subject: _series("replies") for subject in subjects}

    pieces = Counter[Subject]()  # A router that joined events would save itself writes.

    async def one(subject: Subject, body: bytes) -> None:
        got: list[bytes] = []
        check_chunks(subject, await subject.client.post(body, got.append), _TOKENS)
        pieces[subject] += len(got)

    async def wave(subject: Subject) -> None:
        await asyncio.gather(*(one(subject, it) for it in islice(series[subject], _AT_ONCE)))

    for subject in subjects:
        await wave(subject)
    pieces.clear()
    cores = {each: each.core() for each in subjects if each.row.command == SPLIT.command}
    replies = rounds * _AT_ONCE
    cpu_s = await take_turns(subjects, rounds, wave)
    figures = {(row.label, "reply"): 1e6 * seconds / replies for row, seconds in cpu_s.items()}
    figures |= {(each.row.label, "pieces"): count / replies for each, count in pieces.items()}
    await measure_idle(list(cores.values()), _WINDOW_S)
    cores_cpu_s, took_s = dict.fromkeys(cores, 0.0), dict.fromkeys(cores, 0.0)
    for _ in range(rounds):
        for subject, core in cores.items():
            began, before = monotonic(), core.cpu_s()
            await wave(subject)
            cores_cpu_s[subject] += core.cpu_s() - before
            took_s[subject] += monotonic() - began
    for subject, core in cores.items():
        figures |= _of_the_core(core, cores_cpu_s[subject], took_s[subject], replies)
    return figures


async def under_a_queue(subject: Subject) -> Figures:
    core, tally = subject.core(), Tally()
    await measure_idle([core], _WINDOW_S)
    series = _series("queue", b',"prefill_ms":%d' % _PREFILL_MS)
    await subject.client.send(islice(series, 4 * _AT_ONCE), _AT_ONCE, Tally())  # Teaches the speed.
    sending = asyncio.create_task(subject.client.send(series, _CLIENTS, tally))
    try:
        for _ in range(_FILL_S):
            await asyncio.sleep(1)
            if len(tally.seconds) > 4 * _AT_ONCE or sending.done():
                break
        queued = [await asyncio.to_thread(subject.metric, "queued_requests")]
        served, cpu_s = len(tally.seconds), core.cpu_s()
        await asyncio.sleep(_WINDOW_S)
        served, cpu_s = len(tally.seconds) - served, core.cpu_s() - cpu_s
        queued.append(await asyncio.to_thread(subject.metric, "queued_requests"))
        if sending.done():
            sending.result()
        if min(queued) < QUEUED or not served:
            raise BenchError(f"{subject.row.label} had only {min(queued):g} requests queued")
    finally:
        sending.cancel()
        await asyncio.gather(sending, return_exceptions=True)
    return _of_the_core(core, cpu_s, _WINDOW_S, served)


def _of_the_core(core: Subject, cpu_s: float, took_s: float, replies: int) -> Figures:
    """What it uses when idle, mostly for health checks, does not grow with the traffic."""
    found = {
        "core": 1e6 * cpu_s / replies,
        "core, less idling": 1e6 * (cpu_s - core.idle_share * took_s) / replies,
        "core idle": core.idle_share,
    }
    return {(core.row.label, name): value for name, value in found.items()}


def _series(seed: str, more: bytes = b"") -> Iterator[bytes]:
    return bodies.families(32 * bodies.KB, seed, bodies.streamed(_TOKENS, _GAP_MS) + more)

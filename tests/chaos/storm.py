"""Requests through one fault after another. Every one must get its whole, fault-free answer."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from pathlib import Path
from random import Random
from typing import Any

import msgspec
import zstandard

from tests.chaos.agents import KEYS, Answer, Turn, take, turn
from tests.chaos.asking import FAILURES
from tests.chaos.faults import FAULTS, OF_THE_CORE, ROLLING
from tests.chaos.leftovers import Leftovers
from tests.chaos.stage import PARSERS, PATIENCE_S, Finding, Stage, fault_free_engine, staged

_REPLICAS = 4
_CLIENTS = 32
_HEALTH = {"interval_s": 0.5, "stall_s": 3}
_SERVER = {"workers": 2, "api_keys": [{"key": name, "name": name} for name in KEYS]}
_USAGE = ("requests", "prompt_tokens", "cached_tokens", "output_tokens")
_TRICKLE_S = 0.1  # Between requests while the fleet recovers, so that they last until it has.
_EXTRA_FAULTS = 20
_TRIES = 4  # A fault that happens to hit no request does not count, and comes again.
_COUNTERS = ("prefixgate_retries_total", "prefixgate_failovers_total")


@dataclass(slots=True)
class _Tally:
    faults: int = 0
    missed: int = 0
    retries: int = 0
    failovers: int = 0


@dataclass(slots=True)
class Answers:
    asked: list[Turn] = field(default_factory=list)
    given: dict[str, Answer] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    told: Counter[tuple[str, str]] = field(default_factory=Counter)  # By key and kind of count.


class _Clients:
    def __init__(self, stage: Stage, url: str) -> None:
        self.answers = Answers()
        self._http, self._url = stage.http, url
        self._free = asyncio.Semaphore(_CLIENTS)
        self._open: set[asyncio.Task[None]] = set()

    async def send(self, asked: Turn) -> None:
        """Returns as soon as a client has taken it."""
        await self._free.acquire()
        self.answers.asked.append(asked)
        task = asyncio.create_task(self._ask(asked))
        self._open.add(task)
        task.add_done_callback(self._open.discard)

    async def finish(self) -> None:
        await asyncio.gather(*self._open)

    async def _ask(self, asked: Turn) -> None:
        try:
            async with asyncio.timeout(PATIENCE_S):
                answer, cached = await take(self._http, self._url, asked)
            self.answers.given[asked.id] = answer
            for name, count in zip(_USAGE, (1, answer[1], cached, answer[2]), strict=True):
                self.answers.told[asked.key, name] += count
        except FAILURES as error:
            self.answers.errors[asked.id] = repr(error)
        finally:
            self._free.release()


class _Storm:
    def __init__(self, stage: Stage, seed: int, per_fault: int) -> None:
        self.clients = _Clients(stage, stage.url)
        self.tallies: dict[str, _Tally] = defaultdict(_Tally)
        self._stage, self._seed, self._per_fault = stage, seed, per_fault
        self._rng = Random(seed)

    def plan(self, faults: int) -> list[str]:
        kinds = list(islice(cycle(FAULTS), faults))
        self._rng.shuffle(kinds)
        return kinds

    async def inflict(self, kind: str) -> None:
        tally = self.tallies[kind]
        if kind in OF_THE_CORE:  # It should move no request, and its counters go with it.
            await self._round(kind)
            tally.faults += 1
            return
        for _ in range(_TRIES):
            before = await self._stage.metrics(*_COUNTERS)
            await self._round(kind)
            after = await self._stage.metrics(*_COUNTERS)
            tally.retries += after[0] - before[0]
            tally.failovers += after[1] - before[1]
            if after != before or kind == ROLLING:  # A drain need not move any request.
                tally.faults += 1
                return
            tally.missed += 1

    async def _round(self, kind: str) -> None:
        first = len(self.clients.answers.asked)
        questions = [turn(self._seed, first + n) for n in range(self._per_fault)]
        early = self._per_fault // 3
        for asked in questions[:early]:
            await self.clients.send(asked)
        await asyncio.sleep(self._rng.uniform(0.02, 0.15))
        async with FAULTS[kind](self._stage, self._rng) as recovered:
            for asked in questions[early:]:
                await self.clients.send(asked)
                with suppress(TimeoutError):
                    await asyncio.wait_for(recovered.wait(), _TRICKLE_S)
            await self.clients.finish()


async def storm(
    folder: Path, requests: int, faults: int, seed: int, say: Callable[[str], None]
) -> list[Finding]:
    async with staged(folder, _REPLICAS, PARSERS, health=_HEALTH, server=_SERVER) as stage:
        leftovers, run = Leftovers(stage), _Storm(stage, seed, -(-requests // faults))
        await leftovers.take_baseline()
        answers = run.clients.answers
        for number, kind in enumerate(run.plan(faults), 1):
            await run.inflict(kind)
            leftovers.note_processes()
            sent, failed = len(answers.asked), len(answers.errors)
            say(f"{number}/{faults} {kind}: {sent:,} sent, {failed} failed")
        # A run must show a failover, and by chance a short one's faults may all miss the streams.
        for _ in range(_EXTRA_FAULTS):
            if any(tally.failovers for tally in run.tallies.values()):
                break
            await run.inflict("reset")
            faults += 1
        ending = [
            _billed(answers.told, await stage.admin("/admin/usage")),
            await leftovers.when_idle(),
            stage.raised_nothing(),
            await leftovers.when_stopped(),
        ]
        async with fault_free_engine(folder, PARSERS) as url:
            control = _Clients(stage, url)
            for asked in answers.asked:
                await control.send(replace(asked, streamed=False))
            await control.finish()
    return [
        *_struck(run.tallies, faults),
        *judge(answers, control.answers.given, _records(stage.log)),
        *ending,
    ]


class Record(msgspec.Struct):
    request_id: str
    status: int
    prompt_token_ids: list[int] | None
    output_tokens: int | None


def judge(answers: Answers, right: Mapping[str, Answer], log: Iterable[Record]) -> list[Finding]:
    logged: Counter[tuple[object, ...]] = Counter(
        (r.request_id, r.status, len(r.prompt_token_ids or ()), r.output_tokens) for r in log
    )
    ids, streamed = [q.id for q in answers.asked], sum(q.streamed for q in answers.asked)
    wrong = [id_ for id_ in ids if id_ not in right or answers.given.get(id_) != right[id_]]
    unlogged = [id_ for id_ in ids if logged[id_, 200, *right.get(id_, ())[1:]] != 1]
    failed = [f"{id_}: {error}" for id_, error in answers.errors.items()]
    return [
        _none(failed, f"of {len(ids):,} requests failed ({streamed:,} were streamed)"),
        _none(wrong, "differ from the fault-free text or usage"),
        _none(unlogged, "lack their one record, with its ids and output count"),
        Finding(logged.total() == len(ids), f"the token log has {logged.total():,} records"),
    ]


def _billed(told: Counter[tuple[str, str]], usage: list[dict[str, Any]]) -> Finding:
    counted = Counter({(row["key"], name): row[name] for row in usage for name in _USAGE})
    off = [
        f"{at}: {counted[at]} for {told[at]}" for at in told | counted if counted[at] != told[at]
    ]
    return _none(off, f"of the {len(usage)} keys' totals differ from what their clients were told")


def _none(found: list[str], text: str) -> Finding:
    return Finding(not found, "; ".join([f"{len(found)} {text}", *found[:5]]))


def _struck(tallies: Mapping[str, _Tally], faults: int) -> list[Finding]:
    lines = [
        f"\n  {kind}: {t.faults}, with {t.retries} retries and {t.failovers} failovers"
        + (f", and {t.missed} more that hit nothing" if t.missed else "")
        for kind, t in sorted(tallies.items())
    ]
    struck = sum(tally.faults for tally in tallies.values())
    failovers = sum(tally.failovers for tally in tallies.values())
    return [Finding(struck == faults and failovers > 0, f"{struck} faults struck{''.join(lines)}")]


def _records(log: Path) -> Iterable[Record]:
    """With those of a long run's rotated files."""
    for path in log.parent.glob(f"{log.stem}*"):
        with (zstandard.open if path.suffix == ".zst" else open)(path, "rb") as file:
            yield from msgspec.json.Decoder(Record).decode_lines(file.read())

"""One excess after another on a gateway with capped memory, while a stream runs through it."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import astuple, dataclass, field, replace
from itertools import count
from pathlib import Path
from time import monotonic

import msgspec

from prefixgate.config.server import ServerSettings
from prefixgate.loadtest.client.reply import CHAT, MeasuredReply
from tests.chaos import excesses
from tests.chaos.asking import ask, question
from tests.chaos.leftovers import Leftovers
from tests.chaos.stage import (
    MEMORY_CAP,
    MIB,
    PATIENCE_S,
    Finding,
    Stage,
    fault_free_engine,
    staged,
    until,
)

_REPLICAS = 2
# Slow, so that ten times their capacity is a load that one small machine can offer.
_FLAGS = (
    *("--sim-decode-speed", "0.5", "--sim-prefill-speed", "0.0625"),
    *("--max-num-batched-tokens", "512"),
)
_PROMPT_TOKENS = 250
_OVERLOAD_RATE = 200  # Requests a second. The fleet serves about 17 of these.
_OVERLOAD = 10
_STREAM_TOKENS = 100_000
_DEPTH = 100_000


@dataclass(frozen=True, slots=True)
class Scale:
    """By default the full trial, on default settings."""

    body_mib: int = 1024
    stalled: int = 1000
    refusals: int = 1000  # The overload lasts until this many requests have been refused.
    pause_s: float = 10  # The longest that the stream may be silent.
    server: Mapping[str, float] = field(default_factory=dict)
    routing: Mapping[str, float] = field(default_factory=dict)


class _Bystander:
    """One stream, open from before the first excess until after the last."""

    def __init__(self, stage: Stage, allowed_s: float) -> None:
        self._allowed_s = allowed_s
        self._stage = stage
        self._asked = replace(question(0, 0), output_tokens=_STREAM_TOKENS)
        self._reply = MeasuredReply(streamed=True, sent_at=monotonic())
        self._pause_s = 0.0
        self._reading = asyncio.create_task(self._read())

    async def goes_on(self) -> None:
        had = len(self._reply.text)

        async def moved() -> bool:
            return len(self._reply.text) > had or self._reading.done()

        await until(moved, "the stream to go on")

    async def beside(self, excess: Awaitable[Finding]) -> Finding:
        """Adds how the stream fared."""
        self._pause_s = 0
        holds, text = astuple(await excess)
        await self.goes_on()
        paused = f"the stream paused for {self._pause_s:.2f} s at most"
        return Finding(holds and self._pause_s < self._allowed_s, f"{text}; {paused}")

    def stop(self) -> str | None:
        """Why it had already ended, if it had."""
        if self._reading.done():
            return repr(self._reading.exception())
        self._reading.cancel()
        return None

    async def compare(self, folder: Path) -> Finding:
        text = self._reply.text
        enough = replace(self._asked, output_tokens=len(text.encode()), streamed=False)
        async with fault_free_engine(folder) as url:
            same = (await ask(self._stage.http, url, enough)).text.startswith(text)
        verb = "equal" if same else "differ from"
        return Finding(same, f"the stream's {len(text):,} characters {verb} the fault-free ones")

    async def _read(self) -> None:
        stage = self._stage
        async with stage.http.post(stage.url + CHAT, json=self._asked.body()) as response:
            last = monotonic()
            async for data in response.content.iter_any():
                self._pause_s, last = max(self._pause_s, monotonic() - last), monotonic()
                self._reply.feed(data, last)


async def limits(folder: Path, scale: Scale, say: Callable[[str], None]) -> list[Finding]:
    async with staged(
        folder, _REPLICAS, _FLAGS, server=scale.server, routing=scale.routing
    ) as stage:
        stage.cap_memory(MEMORY_CAP)
        leftovers = Leftovers(stage)
        await leftovers.take_baseline()
        cases = _bodies(scale.body_mib)
        bystander = _Bystander(stage, scale.pause_s)
        await bystander.goes_on()
        say("Sending bodies that are too large or too deep.")
        findings = [await bystander.beside(_refused(stage, *case)) for case in cases]
        say("Stalling connections.")
        findings.append(await bystander.beside(_stall(stage, scale)))
        say("Overloading the fleet.")
        findings.append(await bystander.beside(_overload(stage, scale.refusals)))
        ended, peak = bystander.stop(), stage.peak_memory()
        return [
            *findings,
            await leftovers.when_idle(),
            Finding(False, f"the stream ended: {ended}")
            if ended
            else await bystander.compare(folder),
            Finding(peak < MEMORY_CAP, f"resident memory peaked at {peak / MIB:.0f} MiB"),
            stage.raised_nothing(),
        ]


def _bodies(mib: int) -> list[tuple[str, Iterable[bytes], int, bytes]]:
    bomb = excesses.bomb(mib)
    return [
        (f"a body of {mib:,} MiB", excesses.declared(mib), 413, b"max_body_mb"),
        ("the same in chunks", excesses.chunked(mib), 413, b"max_body_mb"),
        (f"the same as {len(bomb[1]) >> 10:,} KiB of gzip", bomb, 413, b"max_body_mb"),
        (f"JSON nested {_DEPTH:,} deep", excesses.nested(_DEPTH), 400, b"nested"),
    ]


async def _refused(
    stage: Stage, name: str, pieces: Iterable[bytes], status: int, cause: bytes
) -> Finding:
    async with asyncio.timeout(PATIENCE_S):
        verdict = await excesses.attempt(stage.port, pieces, persist=True)
    return Finding(
        verdict.status == status and cause in verdict.body, f"{name} gets {verdict.status}"
    )


async def _stall(stage: Stage, scale: Scale) -> Finding:
    """A third say nothing, a third stop in the headers, and a third in the body."""
    started = excesses.head("Content-Length: 100")
    ways = [(b"", None), (started[:30], None), (started + b"{", 408)]
    chosen = [ways[number % len(ways)] for number in range(scale.stalled)]
    limit_s = scale.server.get("read_timeout_s", ServerSettings().read_timeout_s)
    start = monotonic()
    async with asyncio.timeout(limit_s + PATIENCE_S):
        stalled = asyncio.gather(*(excesses.attempt(stage.port, [sent]) for sent, _ in chosen))
        await asyncio.sleep(limit_s / 2)
        served = await _outcome(stage, 1)
        statuses = [verdict.status for verdict in await stalled]
    return Finding(
        statuses == [status for _, status in chosen] and served == "200",
        f"of {scale.stalled:,} stalled connections, {statuses.count(408)} get 408 and "
        f"{statuses.count(None)} are closed, within {monotonic() - start:.0f} s; "
        f"a request among them gets {served}",
    )


async def _overload(stage: Stage, refusals: int) -> Finding:
    """Until the queue is full and refusing. Then all the clients that still wait leave at once."""
    outcomes: Counter[str] = Counter()
    start = monotonic()

    async def send(number: int) -> None:
        outcome = await _outcome(stage, number)
        outcomes[outcome] += 1

    clients = []
    for number in count(2):
        if (early_s := start + number / _OVERLOAD_RATE - monotonic()) > 0 or number % 50 == 0:
            await asyncio.sleep(early_s)  # When behind, it catches up in small bursts.
        if outcomes.total() - outcomes["200"] >= refusals or monotonic() - start > PATIENCE_S:
            break
        clients.append(asyncio.create_task(send(number)))
    seconds = monotonic() - start
    served = outcomes["200"]
    queued, sent = await stage.metrics(
        "prefixgate_queued_requests", "prefixgate_requests_in_flight"
    )
    for client in clients:
        client.cancel()
    await asyncio.wait(clients)
    return Finding(
        outcomes.keys() <= {"200", "429"}
        and outcomes["429"] >= refusals
        and len(clients) >= _OVERLOAD * served,
        f"{len(clients) / seconds:.0f} requests a second for {seconds:.0f} s, on a fleet that "
        f"serves {served / seconds:.0f}: {queued:,} wait in the queue, {sent:,} are on replicas, "
        f"and the others get {dict(outcomes)}",
    )


async def _outcome(stage: Stage, number: int) -> str:
    body = replace(question(0, number, _PROMPT_TOKENS), output_tokens=1, streamed=False).body()
    try:
        verdict = await excesses.attempt(stage.port, excesses.whole(msgspec.json.encode(body)))
    except (OSError, asyncio.IncompleteReadError) as error:
        return type(error).__name__
    hinted = verdict.status != 429 or verdict.retry_after
    return str(verdict.status) if hinted else "429 without Retry-After"

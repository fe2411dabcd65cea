"""Sends a workload to a server, at a load that may rise in stages."""

import asyncio
import time
from collections.abc import AsyncIterator, Coroutine, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from itertools import count, cycle
from pathlib import Path
from random import Random
from typing import Any

import aiohttp

from prefixgate.loadtest.client.reply import (
    CHAT,
    COMPLETIONS,
    MeasuredReply,
    ReplyError,
    body_of,
    check_status,
    first_model,
    headers_for,
    words,
)
from prefixgate.loadtest.client.summary import Sample
from prefixgate.loadtest.simulator.builtin import BUILT_IN
from prefixgate.loadtest.simulator.traces import read_trace
from prefixgate.loadtest.simulator.workload import (
    Sessions,
    Timeline,
    Trace,
    TraceCall,
    TraceError,
    with_calls,
)

_MIN_BLOCK = 16  # vLLM's default.

_CONNECT_S = 10.0
_IDLE_S = 3.0  # Below vLLM's keep-alive, so that no request meets a closing connection.
_RETRY_S = 1.0  # An agent's wait after a failure.
_JOINING_SHARE = 1 / 3  # Of a stage, during which its new agents start.


# The simulator's workloads as traffic to send: found by name, made smaller, and put in words.


def load_workload(name: str, seed: int) -> Trace:
    """A built-in workload, or the trace at that path. Raises TraceError."""
    if name in BUILT_IN:
        return BUILT_IN[name](Random(seed))
    if not Path(name).exists():
        raise TraceError(f"{name} is neither a file nor one of {', '.join(BUILT_IN)}")
    return read_trace(Path(name))


def shrunk(workload: Trace, factor: int) -> Trace:
    """Every prompt and reply `factor` times shorter, sharing the same prefixes."""
    old = workload.block
    stride = next(n for n in count(1) if n * old % factor == 0 and n * old >= _MIN_BLOCK * factor)
    block = stride * old // factor

    def shrink(call: TraceCall) -> TraceCall:
        return replace(
            call,
            keys=call.keys[stride - 1 :: stride],
            prompt_tokens=max(1, call.prompt_tokens // factor),
            output_tokens=max(1, round(call.output_tokens / factor)),
        )

    return with_calls(workload, shrink, block)


def prompt_text(call: TraceCall, block: int, salt: str, filler: object) -> str:
    """Equal keys give equal text. `filler` seeds a last, partial block that has no key."""
    whole, rest = divmod(call.prompt_tokens, block)
    parts = [words(f"{salt} {key}", block) for key in call.keys[:whole]]
    last = call.keys[whole] if whole < len(call.keys) else f"filler {filler}"
    return "".join(parts) + words(f"{salt} {last}", rest)


@dataclass(frozen=True, slots=True)
class ReplayTarget:
    url: str
    model: str | None = None  # Default: the first that the server lists.
    api_key: str | None = None
    more_urls: tuple[str, ...] = ()  # Requests are dealt to these and `url` in turn.


@asynccontextmanager
async def replaying(target: ReplayTarget, workload: Trace, seed: int) -> AsyncIterator["Replayer"]:
    """Raises ReplyError if the model cannot be found. Leaving it cancels what is in flight."""
    url, *more = (each.rstrip("/").removesuffix("/v1") for each in (target.url, *target.more_urls))
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_S),
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_S),
        headers=headers_for(target.api_key),
    ) as session:
        model = target.model or await _find_model(session, url)
        replayer = Replayer(session, url, model, workload, seed, more)
        try:
            yield replayer
        finally:
            await replayer.finish(within_s=0)


async def _find_model(session: aiohttp.ClientSession, url: str) -> str:
    try:
        async with asyncio.timeout(_CONNECT_S), session.get(f"{url}/v1/models") as response:
            listing = await response.read()
    except (aiohttp.ClientError, TimeoutError) as error:
        raise ReplyError(f"no answer from {url}/v1/models: {error!r}") from error
    check_status(response.status, listing)
    return first_model(listing)


class Replayer:
    """Times count from when a request was due, so a late sender cannot flatter the server."""

    def __init__(
        self,
        session: aiohttp.ClientSession,
        url: str,
        model: str,
        workload: Trace,
        seed: int,
        more_urls: Sequence[str] = (),
    ) -> None:
        self.samples: list[Sample] = []
        self._session, self._urls, self._model = session, cycle([url, *more_urls]), model
        self._workload, self._seed = workload, seed
        self._requests: set[asyncio.Task[None]] = set()
        self._agents: set[asyncio.Task[None]] = set()
        self._sent = 0  # Calls of a timeline,
        self._position = 0.0  # and how far its own clock has run.

    @property
    def ran_out(self) -> bool:
        return isinstance(self._workload, Timeline) and self._sent == len(self._workload.calls)

    async def stage(self, load: float, seconds: float) -> list[Sample]:
        """The requests sent in that time, some still in flight. A timeline may run out sooner.

        A timeline goes on from where it was, at `load` times its speed. Agents join until there
        are `load` of them.
        """
        before, workload = len(self.samples), self._workload
        if isinstance(workload, Timeline):
            await self._play(workload, load, seconds)
        else:
            for number in range(len(self._agents), max(1, round(load))):
                _spawn(self._agents, self._agent(workload, number, seconds * _JOINING_SHARE))
            await asyncio.sleep(seconds)
        return self.samples[before:]

    async def finish(self, within_s: float) -> None:
        """Sends no more. What is still in flight after that time has failed."""
        for agent in self._agents:
            agent.cancel()
        if self._requests:
            await asyncio.wait(self._requests, timeout=within_s)
        for request in self._requests:
            request.cancel()
        await asyncio.gather(*self._agents, *self._requests, return_exceptions=True)

    async def _play(self, timeline: Timeline, speed: float, seconds: float) -> None:
        start, origin = time.monotonic(), self._position
        self._position += speed * seconds
        for call in timeline.calls[self._sent :]:
            due = start + (min(call.time, self._position) - origin) / speed
            if (wait := due - time.monotonic()) > 0:  # Else it would catch up one call a turn.
                await asyncio.sleep(wait)
            if call.time >= self._position:
                return
            self._sent += 1
            self._start(call, "", due)

    async def _agent(self, workload: Sessions, number: int, joins_within_s: float) -> None:
        rng = Random(f"{self._seed} {number}")
        await asyncio.sleep(rng.uniform(0, joins_within_s))
        for salt, call, pause in _turns(workload, number, rng):
            due = time.monotonic() + pause
            await asyncio.sleep(pause)
            sample, request = self._start(call, salt, due)
            await asyncio.shield(request)
            if sample.error:
                await asyncio.sleep(_RETRY_S)

    def _start(self, call: TraceCall, salt: str, due: float) -> tuple[Sample, asyncio.Task[None]]:
        sample = Sample(call, salt, MeasuredReply(call.streamed, due))
        self.samples.append(sample)
        return sample, _spawn(self._requests, self._send(sample, len(self.samples)))

    async def _send(self, sample: Sample, number: int) -> None:
        call, reply = sample.call, sample.reply
        salt, asked = f"{self._seed} {sample.salt}", dict[str, Any]()
        if call.ids:
            # The salt keeps two replays of one session from sharing a cache. Past its natural
            # end a model repeats itself, which would flatter speculation.
            path = COMPLETIONS
            asked = {"prompt": call.ids.tolist(), "cache_salt": salt, "ignore_eos": False}
        else:
            text = prompt_text(call, self._workload.block, salt, number)
            path, asked = CHAT, {"messages": [{"role": "user", "content": text}]}
        url, body = (
            next(self._urls) + path,
            body_of(self._model, asked, call.output_tokens, call.streamed),
        )
        try:
            sample.lateness_s = time.monotonic() - reply.sent_at
            # Real agents name their sessions.
            named = (
                {"x-session-id": f"{self._seed}/{sample.salt}".replace(" ", "/")}
                if sample.salt
                else {}
            )
            async with self._session.post(url, data=body, headers=named) as response:
                if response.status != 200:
                    check_status(response.status, await response.read())
                async for data in response.content.iter_any():
                    reply.feed(data, time.monotonic())
            reply.end(time.monotonic())
        except (ReplyError, aiohttp.ClientError, TimeoutError) as error:
            sample.error = str(error) or repr(error)
        else:
            sample.served, reply.text = True, ""


def _turns(workload: Sessions, agent: int, rng: Random) -> Iterator[tuple[str, TraceCall, float]]:
    """Salts, calls and pauses. An agent joins in mid-session, as most are at any moment."""
    sessions = workload.sessions
    [first] = rng.choices(sessions, list(map(len, sessions)))
    joined = rng.randrange(len(first))
    for position, call in enumerate(first[joined:]):
        yield str(agent), call, call.time if position else 0.0
    for number, session in zip(count(), cycle(rng.sample(sessions, len(sessions)))):
        yield from ((f"{agent} {number}", call, call.time) for call in session)


def _spawn(tasks: set[asyncio.Task[None]], work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    task = asyncio.create_task(work)
    tasks.add(task)
    task.add_done_callback(tasks.discard)
    return task

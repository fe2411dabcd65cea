"""Launches one replica apart from any gateway in service, and replays traffic on it."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from math import ceil
from tempfile import TemporaryDirectory
from time import monotonic

import aiohttp
from msgspec import structs

from prefixgate.config.models import ModelSettings, Targets
from prefixgate.config.server import ServerSettings
from prefixgate.config.settings import Settings
from prefixgate.gateway.capacity.traffic import Traffic, traffic_of
from prefixgate.gateway.doctor.harness import Harness, StepFailed, apart
from prefixgate.gateway.records.record import NULL, Record
from prefixgate.gateway.relay.progress import Progress
from prefixgate.gateway.runtime.embedded import Gateway
from prefixgate.gateway.runtime.roles import CoreRole, RelayRole
from prefixgate.gateway.runtime.service import serving
from prefixgate.loadtest.client.replayer import (
    Replayer,
    ReplayTarget,
    prompt_text,
    replaying,
    shrunk,
)
from prefixgate.loadtest.client.reply import COMPLETIONS, headers_for
from prefixgate.loadtest.client.summary import Sample
from prefixgate.loadtest.simulator.workload import (
    Sessions,
    Timeline,
    TraceCall,
    Workload,
    threads_of,
    with_calls,
)

# The load rises in stages. The agents grow by `_GROWTH` after each one in which at least the share
# `_KEEPING_UP` of their requests has kept up.
_STAGES, _GROWTH, _KEEPING_UP, _MOST_AGENTS = 24, 1.4, 0.75, 512
_LIGHT_SHARE = 0.25  # For at most this share of the time, the load waits for a first reply.
_FEWEST_AGENTS, _FEWEST_REPLIES = 6, 32  # A fit needs these, however slow the engine is.
_DRAIN_SHARE, _LEAST_DRAIN_S = 0.2, 40.0  # The last replies get this long to end.
_MOST_CALLS = 1200  # A few replicas reach their steady state within this many.
_LONGEST_PAUSE_S = 60.0
_TEXT_MARGIN = 1.25  # A made-up word may be more than one token, and a chat template adds some.
_SCORING = {"max_tokens": 1, "echo": True, "logprobs": 0}
_SCORED_PROMPTS, _SCORED_TOKENS, _SCORING_S = 8, 1024, 120


@dataclass(frozen=True, slots=True)
class Measurement:
    traffic: Traffic  # These are the requests that the replica served.
    complete: bool  # No request failed or was cut off, so the replica served nothing else.
    context_tokens: int
    logprobs: list[float]  # They are those of the tokens of a few prompts, if it gave them.


async def measure(
    settings: Settings, model: ModelSettings, workload: Workload, seconds: float, *, scored: bool
) -> Measurement:
    """Raises StepFailed or SettingsError if the engine does not start, or crashes."""
    records = list[Record]()

    def keep(_: Progress, record: Record) -> None:
        records.append(structs.replace(record, prompt_token_ids=NULL))

    async with _launched(settings, model) as (harness, target):
        await harness.all_ready()
        await harness.complete("Warm up.", 8)  # An engine's first request is slow.
        context = harness.context_tokens
        sessions = _as_sessions(cut_to_context(workload, context))
        harness.gateway.relay.recorder.listeners.append(keep)
        async with replaying(target, sessions, seed=0) as replayer:
            await _ramp(replayer, harness, seconds)
        traffic, samples = traffic_of(records), replayer.samples
        complete = _served(samples) == len(samples)
        logprobs = await _score(target, sessions) if scored else []
        return Measurement(
            traffic=traffic, complete=complete, context_tokens=context, logprobs=logprobs
        )


def cut_to_context(workload: Workload, context_tokens: int) -> Workload:
    """Cut a built-in workload down to the model's context. A log's requests fit already."""
    if not isinstance(workload, Sessions | Timeline):
        return workload
    if isinstance(workload, Timeline):
        workload = replace(workload, calls=workload.calls[:_MOST_CALLS])
    longest = max(
        it.prompt_tokens + it.output_tokens for each in threads_of(workload) for it in each
    )
    return shrunk(workload, ceil(_TEXT_MARGIN * longest / context_tokens))


def _as_sessions(workload: Workload) -> Sessions:
    """Every reply is streamed, so that its first token shows."""

    def streamed(call: TraceCall) -> TraceCall:
        pause_s = 0 if isinstance(workload, Timeline) else min(call.time, _LONGEST_PAUSE_S)
        return replace(call, time=pause_s, streamed=True)

    threads = threads_of(with_calls(workload, streamed, workload.block))
    return Sessions(workload.name, workload.block, threads)


@asynccontextmanager
async def _launched(
    settings: Settings, model: ModelSettings
) -> AsyncIterator[tuple[Harness, ReplayTarget]]:
    parts, key = list[CoreRole | RelayRole](), secrets.token_hex()
    with ExitStack() as files:
        folder = files.enter_context(TemporaryDirectory(prefix="prefixgate-tune-"))
        own = apart(settings, structs.replace(model, replicas=1, exact_turns=False), files)
        server = ServerSettings(port=0, admin_port=0, workers=1, state_dir=folder, api_keys=(key,))
        routing = structs.replace(own.routing, protect_sessions=False)
        own = structs.replace(own, server=server, routing=routing)
        async with serving(own, on_part=parts.append) as service:
            [relay] = (part for part in parts if isinstance(part, RelayRole))
            assert relay.locator is not None
            gateway = Gateway(relay.locator, relay.relay)
            try:
                yield Harness(gateway, own), ReplayTarget(service.url, model.name, key)
            finally:
                gateway.hurry()


async def _ramp(replayer: Replayer, harness: Harness, seconds: float) -> None:
    """Raise the load until the replica is full, and hold it there. A slow engine gets longer."""
    [replica], targets = harness.replicas, harness.model.targets
    began, failure, agents = monotonic(), replica.last_failure, 2.0
    stage_s, samples = (1 - _DRAIN_SHARE) * seconds / _STAGES, replayer.samples
    while monotonic() - began < _STAGES * stage_s or _served(samples) < _FEWEST_REPLIES:
        await replayer.stage(agents, stage_s)
        if replica.last_failure is not failure and replica.last_failure:
            crash = replica.last_failure
            raise StepFailed(f"The engine failed under load. {crash.cause}\n{crash.output or ''}")
        errors = [it.error for it in samples if it.error]
        if len(errors) >= _FEWEST_REPLIES + _served(samples):
            raise StepFailed(f"Most requests failed. The last error was: {errors[-1]}")
        if not _served(samples) and monotonic() - began < _LIGHT_SHARE * seconds:
            continue  # Only under a light load do some steps decode with no prefill beside them.
        recent = samples[-ceil(agents) :]
        in_time = sum(_keeps_up(sample, targets) for sample in recent)
        if agents < _FEWEST_AGENTS or in_time >= _KEEPING_UP * len(recent):
            agents = min(_MOST_AGENTS, agents * _GROWTH)
    await replayer.finish(max(_LEAST_DRAIN_S, _DRAIN_SHARE * seconds))


def _served(samples: Sequence[Sample]) -> int:
    return sum(sample.served for sample in samples)


def _keeps_up(sample: Sample, targets: Targets) -> bool:
    """A request in flight keeps up once its first token has come in time."""
    if sample.served or sample.error:
        return sample.in_time(targets)
    first_s = sample.reply.first_token_s
    return first_s is not None and first_s <= targets.first_token_s


async def _score(target: ReplayTarget, workload: Sessions) -> list[float]:
    """Return the logprobs of the tokens of a few prompts, or none if the engine refuses."""
    found = list[float]()
    async with aiohttp.ClientSession(
        target.url, headers=headers_for(target.api_key), raise_for_status=True
    ) as http:
        with suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(_SCORING_S):
                for calls in workload.sessions[:_SCORED_PROMPTS]:
                    prompt = _excerpt(calls[-1], workload.block)
                    body = {"model": target.model, "prompt": prompt, **_SCORING}
                    async with http.post(COMPLETIONS, json=body) as reply:
                        [choice] = (await reply.json())["choices"]
                    found += choice["logprobs"]["token_logprobs"][1:-1]
            return found
    return []


def _excerpt(call: TraceCall, block: int) -> list[int] | str:
    """The end of a prompt is what its session alone has."""
    if call.ids:
        return call.ids[-_SCORED_TOKENS:].tolist()
    short = replace(call, prompt_tokens=min(call.prompt_tokens, _SCORED_TOKENS))
    return prompt_text(short, block, "", 0)

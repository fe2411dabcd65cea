"""Keys that compete for two replicas, over HTTP. Its checks are of times, so it needs quiet."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from time import monotonic

from benchmarks.bench.processes import BenchError
from prefixgate.loadtest.client.reply import MeasuredReply, check_status, words
from tests.chaos.stage import Finding, Stage, staged
from tests.chaos.users import LIGHT, PREFILL, SLOTS, Kind, User, first_token_at, prompts

_WEIGHTS = {"light": 1, "flood": 1, "large": 3, "small": 1}
_SECONDS, _WARM_UP_S = 30.0, 5.0
_LIGHT_PER_S = 2
_COMPARED = 480  # Replies, so that the 8 which are open at either end move a ratio little.
_JITTER_S = 0.05  # A first token this close to another's was on its way already.
_GENERATE = Kind(1000, 4)
_PROMPTS = 6000


def _staged(folder: Path, kind: Kind) -> AbstractAsyncContextManager[Stage]:
    keys = [{"key": name, "name": name, "weight": weight} for name, weight in _WEIGHTS.items()]
    # A short queue is soon full. A /generate never fills one, but sends less at once.
    routing = {} if kind is _GENERATE else {"max_queue": 100}
    return staged(folder, 2, kind.flags, server={"api_keys": keys}, routing=routing)


async def sharing(folder: Path, say: Callable[[str], None]) -> list[Finding]:
    findings: list[Finding] = []
    for trial, kinds in (_flooded, (PREFILL, SLOTS, _GENERATE)), (_weighted, (PREFILL, SLOTS)):
        for kind in kinds:
            async with _staged(folder, kind) as stage:
                findings.append(await trial(stage, kind))
            say(findings[-1].text)
    return findings


async def _flooded(stage: Stage, kind: Kind) -> Finding:
    alone, light = User(stage, "light", LIGHT), User(stage, "light", LIGHT)
    single, flood = User(stage, "flood", kind), User(stage, "flood", kind)
    await alone.send(_LIGHT_PER_S, _SECONDS / 2, "alone")
    for number in range(4):
        await single.ask(words(f"single {number}", kind.prompt))
    flooding = asyncio.create_task(
        _generate(stage) if kind is _GENERATE else flood.send(10 * kind.capacity, 10 * _SECONDS, "")
    )
    await asyncio.sleep(_WARM_UP_S)
    await light.send(_LIGHT_PER_S / (2 if kind is SLOTS else 1), _SECONDS, "light")
    if flooding.done():
        raise BenchError(f"the flood ended too soon: {flooding.exception() or 'it was served'}")
    flooding.cancel()
    await asyncio.gather(flooding, return_exceptions=True)
    seen = f"{light.refused} of {len(light.replies) + light.refused} light requests were refused"
    if kind is SLOTS:
        starts = [first_token_at(reply) for reply in flood.replies]
        passed = sum(
            any(r.sent_at + _JITTER_S < at < first_token_at(r) - _JITTER_S for at in starts)
            for r in light.replies
        )
        text = f"a flood of long outputs: {seen}, and {passed} did not get the next free slot"
        return Finding(not light.refused and not passed, text)
    name = "long prompts" if kind is PREFILL else f"{_PROMPTS:,} prompts in one /generate"
    return Finding(
        not light.refused and light.p95_s() <= alone.p95_s() + single.p95_s(),
        f"a flood of {name}: {seen}; their p95 first token took {light.p95_s():.3f} s, for "
        f"{alone.p95_s():.3f} alone and {single.p95_s():.3f} of one of the flood's prefills",
    )


async def _generate(stage: Stage) -> None:
    texts = [text for text, _ in zip(prompts(_GENERATE, ""), range(_PROMPTS), strict=False)]
    body = {"text": texts, "sampling_params": {"max_new_tokens": _GENERATE.output}}
    url, headers = f"{stage.url}/generate", {"x-api-key": "flood"}
    async with stage.http.post(url, json=body, headers=headers) as sent:
        check_status(sent.status, await sent.read())


async def _weighted(stage: Stage, kind: Kind) -> Finding:
    """Both send the same kind of request, so engine time goes by their numbers."""

    async def served(*keys: str) -> list[list[MeasuredReply]]:
        users, began = [User(stage, key, kind) for key in keys], monotonic()
        seconds = _WARM_UP_S + _COMPARED / kind.capacity
        await asyncio.gather(
            *(user.send(2 * kind.capacity, seconds, f"{keys} {n}") for n, user in enumerate(users))
        )
        after = began + _WARM_UP_S
        return [[r for r in user.replies if first_token_at(r) > after] for user in users]

    def hit_rate(replies: list[MeasuredReply]) -> float:
        return sum(r.cached_tokens or 0 for r in replies) / sum(r.prompt_tokens for r in replies)

    one = [reply for each in await served("flood", "flood") for reply in each]
    large, small = await served("large", "small")
    ratio, kept = len(large) / max(len(small), 1), len(large + small) / len(one)
    hits = hit_rate(large + small), hit_rate(one)
    return Finding(
        abs(ratio / 3 - 1) <= 0.1 and kept >= 0.97 and hits[0] >= hits[1] - 0.02,
        f"weights 3 and 1 on long {'prompts' if kind is PREFILL else 'outputs'}: served in the "
        f"ratio {ratio:.2f}, {kept:.1%} as many as for one key, with {hits[0]:.1%} of tokens "
        f"cached for {hits[1]:.1%}",
    )

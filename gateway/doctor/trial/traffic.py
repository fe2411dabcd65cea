"""The same small load under the settings' policy and under round robin."""

import asyncio
import secrets
from dataclasses import dataclass
from random import Random
from statistics import median, quantiles

from msgspec.structs import replace

from prefixgate.gateway.doctor.findings import Finding, Level
from prefixgate.gateway.doctor.trial.rig import Rig
from prefixgate.gateway.tokenlog.record import Record

_CONVERSATIONS, _TURNS, _AT_ONCE = 8, 4, 2
_MAX_DOCUMENT_TOKENS = 4096
_OUTPUT_TOKENS = 4
_GOOD_FORECAST = 0.1  # Of the prompt tokens.
# Each is one token in the common vocabularies.
_WORDS = (" the", " of", " to", " in", " on", " and", " it", " you", " is", " for", " that", " as")


@dataclass(slots=True, frozen=True)
class Outcome:
    policy: str
    requests: int
    prompt_tokens: int
    hit_rate: float
    forecast_error: float  # A share of the prompt tokens.
    first_token_p50_ms: float
    first_token_p90_ms: float


def unseen_text(tokens: int) -> str:
    return "".join(secrets.choice(_WORDS) for _ in range(tokens))


async def compare(rig: Rig) -> list[Outcome]:
    """Each run has new texts, so neither gains from the other's cache. Raises Failed."""
    size = min(_MAX_DOCUMENT_TOKENS, rig.context_tokens // 3)
    for replica in rig.replicas:  # An engine's first request is slow.
        await rig.complete(unseen_text(size), _OUTPUT_TOKENS, replica=replica.id)
    ours = _outcome(rig.settings.routing.policy, await _converse(rig, size))
    in_turn = replace(rig.settings.routing, policy="round_robin", queue="off")
    await rig.gateway.seat.apply(replace(rig.settings, routing=in_turn))
    try:
        return [ours, _outcome(in_turn.policy, await _converse(rig, size))]
    finally:
        await rig.gateway.seat.apply(rig.settings)


def routing(ours: Outcome, baseline: Outcome) -> Finding:
    seen = f"Hit rate {ours.hit_rate:.1%}, for {baseline.hit_rate:.1%} with round robin"
    if ours.hit_rate > baseline.hit_rate:
        return Finding("routing", Level.OK, seen)
    cost = "Routing by prefix gained no hits here."
    change = "Heed any warning above. With a shared disk tier, look at the times instead."
    return Finding("routing", Level.WARNING, seen, cost, change)


def forecast(ours: Outcome) -> Finding:
    seen = f"The cached tokens that it foresaw were off by {ours.forecast_error:.1%} of the prompts"
    if ours.forecast_error <= _GOOD_FORECAST:
        return Finding("forecast", Level.OK, seen)
    cost, change = "Requests may miss their cache.", "Heed any warning of kv_events."
    return Finding("forecast", Level.WARNING, seen, cost, change)


async def _converse(rig: Rig, size: int) -> list[Record]:
    """Conversations grow, and take their turns in an order that is the same for each policy."""
    prompts = [unseen_text(size) for _ in range(_CONVERSATIONS)]
    order, records = Random(0), list[Record]()
    for _ in range(_TURNS):
        order.shuffle(prompts)
        for at in range(0, len(prompts), _AT_ONCE):
            together = prompts[at : at + _AT_ONCE]
            records += await asyncio.gather(*(rig.complete(it, _OUTPUT_TOKENS) for it in together))
        prompts = [prompt + unseen_text(size // 8) for prompt in prompts]
    return records


def _outcome(policy: str, records: list[Record]) -> Outcome:
    total = sum(record.prompt_tokens or 0 for record in records)
    hits = [(it.cached_tokens or 0, it.expected_cached_tokens or 0) for it in records]
    times = [record.first_token_ms or 0 for record in records]
    return Outcome(
        policy,
        len(records),
        total,
        sum(actual for actual, _ in hits) / (total or 1),
        sum(abs(actual - expected) for actual, expected in hits) / (total or 1),
        median(times),
        quantiles(times, n=10)[-1],
    )

"""The trial from start to end. A step that fails is a finding, and the later ones still run."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from random import Random
from statistics import median, quantiles
from time import monotonic

from msgspec.structs import replace

from prefixgate.config.errors import SettingsError
from prefixgate.config.models import ModelSettings
from prefixgate.config.settings import Settings
from prefixgate.gateway.doctor import fault_checks, harness
from prefixgate.gateway.doctor.examination import examine, failed_with, time_to_load
from prefixgate.gateway.doctor.findings import DoctorReport, Finding, Level, cleaned, secrets_of
from prefixgate.gateway.doctor.harness import REPLICAS, Harness, StepFailed, small_fleet
from prefixgate.gateway.records.record import Record
from prefixgate.gateway.runtime.embedded import in_one_process
from prefixgate.replicas.replica import FleetError

_CONVERSATIONS, _TURNS, _AT_ONCE = 8, 4, 2
_MAX_DOCUMENT_TOKENS = 4096
_OUTPUT_TOKENS = 4
_GOOD_FORECAST = 0.1  # Of the prompt tokens.
# Each is one token in the common vocabularies.
_WORDS = (" the", " of", " to", " in", " on", " and", " it", " you", " is", " for", " that", " as")

_NO_FLEET = "The rest could not be tried."


@dataclass(slots=True, frozen=True)
class LoadResult:
    """The result of one small load, which is run under the settings' policy and round robin."""

    policy: str
    requests: int
    prompt_tokens: int
    hit_rate: float
    forecast_error: float  # A share of the prompt tokens.
    first_token_p50_ms: float
    first_token_p90_ms: float


def unseen_text(tokens: int) -> str:
    return "".join(secrets.choice(_WORDS) for _ in range(tokens))


async def compare(harness: Harness) -> list[LoadResult]:
    """Each run has new texts, so neither gains from the other's cache. Raises Failed."""
    size = min(_MAX_DOCUMENT_TOKENS, harness.context_tokens // 3)
    for replica in harness.replicas:  # An engine's first request is slow.
        await harness.complete(unseen_text(size), _OUTPUT_TOKENS, replica=replica.id)
    ours = _outcome(harness.settings.routing.policy, await _converse(harness, size))
    in_turn = replace(harness.settings.routing, policy="round_robin", queue="off")
    await harness.gateway.locator.apply(replace(harness.settings, routing=in_turn))
    try:
        return [ours, _outcome(in_turn.policy, await _converse(harness, size))]
    finally:
        await harness.gateway.locator.apply(harness.settings)


def routing(ours: LoadResult, baseline: LoadResult) -> Finding:
    seen = f"Hit rate {ours.hit_rate:.1%}, against {baseline.hit_rate:.1%} with round robin"
    if ours.hit_rate > baseline.hit_rate:
        return Finding("routing", Level.OK, seen)
    cost = "Routing by prefix gained no hits here."
    change = "Fix any warning above. With a shared disk tier, compare the times instead."
    return Finding("routing", Level.WARNING, seen, cost, change)


def forecast(ours: LoadResult) -> Finding:
    seen = (
        f"The gateway's forecast of cached tokens was off by {ours.forecast_error:.1%} of the "
        "prompts' length"
    )
    if ours.forecast_error <= _GOOD_FORECAST:
        return Finding("forecast", Level.OK, seen)
    cost, change = "Requests may miss their cache.", "Fix any warning of the check kv_events."
    return Finding("forecast", Level.WARNING, seen, cost, change)


async def _converse(harness: Harness, size: int) -> list[Record]:
    """Conversations grow, and take their turns in an order that is the same for each policy."""
    prompts = [unseen_text(size) for _ in range(_CONVERSATIONS)]
    order, records = Random(0), list[Record]()
    for _ in range(_TURNS):
        order.shuffle(prompts)
        for at in range(0, len(prompts), _AT_ONCE):
            together = prompts[at : at + _AT_ONCE]
            records += await asyncio.gather(
                *(harness.complete(it, _OUTPUT_TOKENS) for it in together)
            )
        prompts = [prompt + unseen_text(size // 8) for prompt in prompts]
    return records


def _outcome(policy: str, records: list[Record]) -> LoadResult:
    total = sum(record.prompt_tokens or 0 for record in records)
    hits = [(it.cached_tokens or 0, it.expected_cached_tokens or 0) for it in records]
    times = [record.first_token_ms or 0 for record in records]
    return LoadResult(
        policy,
        len(records),
        total,
        sum(actual for actual, _ in hits) / (total or 1),
        sum(abs(actual - expected) for actual, expected in hits) / (total or 1),
        median(times),
        quantiles(times, n=10)[-1],
    )


@dataclass(slots=True)
class Trial:
    machine: str
    model: str
    findings: list[Finding] = field(default_factory=list)
    comparison: list[LoadResult] = field(default_factory=list)

    @property
    def works(self) -> bool:
        return all(finding.level is not Level.BROKEN for finding in self.findings)


async def run_trial(
    settings: Settings, model: ModelSettings, *, with_sleep: bool, say: Callable[[str], None]
) -> Trial:
    """The result is safe to show. It leaves no process and no file."""
    trial, secrets = Trial(await harness.described(), model.name), secrets_of(settings)
    with ExitStack() as files:
        try:
            own = await small_fleet(settings, model, files)
            say(f"Launching one replica for the doctor's checks.{time_to_load(own.models)}")
            trial.findings = [each for report in await examine(own) for each in report.findings]
            if trial.works and _generates(trial):
                say(f"Launching {REPLICAS} replicas.")
                own = replace(own, models=(replace(own.models[0], control=with_sleep),))
                async with in_one_process(own) as gateway:
                    await _try_fleet(Harness(gateway, own), trial, secrets, say)
        except SettingsError as error:
            trial.findings.append(failed_with("launch", str(error), _NO_FLEET))
    report = cleaned(DoctorReport(model.name, None, True, trial.findings), secrets)
    return Trial(trial.machine, report.model or "", report.findings, trial.comparison)


def _generates(trial: Trial) -> bool:
    return any((it.check, it.level) == ("completions", Level.OK) for it in trial.findings)


async def _try_fleet(
    harness: Harness, trial: Trial, secrets: set[str], say: Callable[[str], None]
) -> None:
    async def step(name: str, work: Callable[[], Awaitable[Finding]], cost: str) -> bool:
        limit_s = 3 * harness.settings.health.start_timeout_s
        try:
            async with asyncio.timeout(limit_s):
                finding = await work()
        except (StepFailed, FleetError, TimeoutError) as error:
            finding = failed_with(name, str(error) or f"It took over {limit_s:g} s", cost)
        secrets.update(replica.api_key for replica in harness.replicas if replica.api_key)
        trial.findings.append(finding)
        return finding.level is Level.OK

    if not await step("fleet", partial(_fleet, harness), _NO_FLEET):
        return
    say("Comparing with round robin.")
    await step("routing", partial(_routing, harness, trial), "Requests fail under load.")
    say("Trying a sleep, and killing a replica in mid-stream.")
    await step("sleep", partial(fault_checks.sleep, harness), "`sleep` and `idle` will not work.")
    if await step(
        "failover", partial(fault_checks.failover, harness), "A crash breaks open streams."
    ):
        await step(
            "restart", partial(fault_checks.restart, harness), "A crash loses a replica for good."
        )


async def _fleet(harness: Harness) -> Finding:
    began = monotonic()
    await harness.all_ready()
    places = {f"GPU {','.join(each.gpus)}" if each.gpus else "the CPU" for each in harness.replicas}
    where = "simulated engines" if harness.model.engine == "sim" else " and ".join(sorted(places))
    seen = f"{REPLICAS} replicas on {where} were ready in {monotonic() - began:,.0f} s"
    return Finding("fleet", Level.OK, seen)


async def _routing(harness: Harness, trial: Trial) -> Finding:
    trial.comparison = await compare(harness)
    trial.findings.append(forecast(trial.comparison[0]))
    return routing(*trial.comparison)

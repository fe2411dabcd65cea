"""The trial from start to end. A step that fails is a finding, and the later ones still run."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from time import monotonic

from msgspec.structs import replace

from prefixgate.config.errors import SettingsError
from prefixgate.config.models import ModelSettings
from prefixgate.config.settings import Settings
from prefixgate.gateway.app import in_one_process
from prefixgate.gateway.doctor.cleaning import cleaned, secrets_of
from prefixgate.gateway.doctor.examination import examine, failed_with
from prefixgate.gateway.doctor.findings import Finding, Level, Report
from prefixgate.gateway.doctor.trial import machine, mishaps, traffic
from prefixgate.gateway.doctor.trial.rig import REPLICAS, Failed, Rig, small_fleet
from prefixgate.replicas.errors import FleetError

_NO_FLEET = "The rest could not be tried."


@dataclass(slots=True)
class Trial:
    machine: str
    model: str
    findings: list[Finding] = field(default_factory=list)
    comparison: list[traffic.Outcome] = field(default_factory=list)

    @property
    def works(self) -> bool:
        return all(finding.level is not Level.BROKEN for finding in self.findings)


async def run_trial(
    settings: Settings, model: ModelSettings, *, with_sleep: bool, say: Callable[[str], None]
) -> Trial:
    """The result is safe to show. It leaves no process and no file."""
    trial, secrets = Trial(await machine.described(), model.name), secrets_of(settings)
    with ExitStack() as files:
        try:
            own = await small_fleet(settings, model, files)
            say("Launching one replica for the doctor's checks. vLLM takes minutes to load.")
            trial.findings = [each for report in await examine(own) for each in report.findings]
            if trial.works and _generates(trial):
                say(f"Launching {REPLICAS} replicas.")
                own = replace(own, models=(replace(own.models[0], control=with_sleep),))
                async with in_one_process(own) as gateway:
                    await _try_fleet(Rig(gateway, own), trial, secrets, say)
        except SettingsError as error:
            trial.findings.append(failed_with("launch", str(error), _NO_FLEET))
    report = cleaned(Report(model.name, None, True, trial.findings), secrets)
    return Trial(trial.machine, report.model or "", report.findings, trial.comparison)


def _generates(trial: Trial) -> bool:
    return any((it.check, it.level) == ("completions", Level.OK) for it in trial.findings)


async def _try_fleet(rig: Rig, trial: Trial, secrets: set[str], say: Callable[[str], None]) -> None:
    async def step(name: str, work: Callable[[], Awaitable[Finding]], cost: str) -> bool:
        limit_s = 3 * rig.settings.health.start_timeout_s
        try:
            async with asyncio.timeout(limit_s):
                finding = await work()
        except (Failed, FleetError, TimeoutError) as error:
            finding = failed_with(name, str(error) or f"It took over {limit_s:g} s", cost)
        secrets.update(replica.api_key for replica in rig.replicas if replica.api_key)
        trial.findings.append(finding)
        return finding.level is Level.OK

    if not await step("fleet", partial(_fleet, rig), _NO_FLEET):
        return
    say("Comparing with round robin.")
    await step("routing", partial(_routing, rig, trial), "Requests fail under load.")
    say("Trying a sleep, and killing a replica in mid-stream.")
    await step("sleep", partial(mishaps.sleep, rig), "`sleep` and `idle` will not work.")
    if await step("failover", partial(mishaps.failover, rig), "A crash breaks open streams."):
        await step("restart", partial(mishaps.restart, rig), "A crash loses a replica for good.")


async def _fleet(rig: Rig) -> Finding:
    began = monotonic()
    await rig.all_ready()
    places = {f"GPU {','.join(each.gpus)}" if each.gpus else "the CPU" for each in rig.replicas}
    where = "simulated engines" if rig.model.engine == "sim" else " and ".join(sorted(places))
    seen = f"{REPLICAS} replicas on {where} were ready in {monotonic() - began:,.0f} s"
    return Finding("fleet", Level.OK, seen)


async def _routing(rig: Rig, trial: Trial) -> Finding:
    trial.comparison = await traffic.compare(rig)
    trial.findings.append(traffic.forecast(trial.comparison[0]))
    return traffic.routing(*trial.comparison)

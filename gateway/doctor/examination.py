"""Reaches or launches each model's replicas through a fleet of its own, and checks them."""

import asyncio
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from prefixgate.config.errors import SettingsError
from prefixgate.config.idle import IdleSettings
from prefixgate.config.models import ModelSettings
from prefixgate.config.settings import Settings
from prefixgate.gateway.doctor.checks import check_engine
from prefixgate.gateway.doctor.cleaning import cleaned, secrets_of
from prefixgate.gateway.doctor.engine import Engine
from prefixgate.gateway.doctor.findings import Finding, Level, Report
from prefixgate.gateway.doctor.prompts import agreement
from prefixgate.gateway.doctor.tiers import DEV_MODE, may_have_tiers
from prefixgate.gateway.doctor.watcher import Watcher
from prefixgate.replicas.fleet import Fleet
from prefixgate.replicas.health.probe import Fault, Probe, Trouble, new_client
from prefixgate.replicas.plan import Planner
from prefixgate.replicas.replica import Replica, State
from prefixgate.replicas.tasks import first

_ANSWER_S = 5
_DISCOVERY_S = 15
_LOG_FILE = re.compile(r" \(all are in .*\)")  # It is gone by the time that anyone reads of it.
_NO_REQUESTS = "It gets no requests."
_REACH = "Check the URL, and that the engine has finished loading."
_KEY = "Give the engine's key as the model's `api_key` in a settings file."
_NONE_FOUND = Finding(
    "reach",
    Level.BROKEN,
    f"No replica was discovered within {_DISCOVERY_S} s",
    "Requests for this model wait, then fail.",
    "Check its `dns` or `kubernetes`, and that its engines are ready.",
)


async def examine(settings: Settings) -> list[Report]:
    """The reports are safe to show. It starts no gateway, so the token log is not touched."""
    secrets = secrets_of(settings)
    reports = []
    try:
        await Planner().plan(settings)  # All the replicas must fit, though only one is launched.
        for model in settings.models:
            reports += await _examine_model(model, settings, secrets)
    except SettingsError as error:
        reports.append(_not_launched(None, str(error)))
    return [cleaned(report, secrets) for report in reports]


async def find_model(url: str) -> str | Report:
    """The name of the base model that is served at `url`, or why there is none."""
    async with new_client() as client:
        probe = Probe(client, Replica("", "", url))
        served = await probe.health(_ANSWER_S) or await probe.models(_ANSWER_S)
    if isinstance(served, Trouble):
        seen, change = f"It {served.text}", _KEY if served.fault is Fault.KEY else _REACH
        finding = Finding("reach", Level.BROKEN, seen, _NO_REQUESTS, change)
    elif names := [e["id"] for e in served or () if e["id"] and not e.get("parent")]:
        return str(names[0])
    else:
        cost, change = "Nothing can be tried without its name.", "Give it with --model NAME."
        finding = Finding("model", Level.BROKEN, "It lists no model", cost, change)
    return cleaned(Report(None, url, False, [finding]), ())


def launches(model: ModelSettings) -> bool:
    return bool(model.replicas or not model.run_elsewhere)


async def _examine_model(
    model: ModelSettings, settings: Settings, secrets: set[str]
) -> list[Report]:
    """Adds the keys of launched replicas to `secrets`."""
    reports: list[Report] = []
    engines: list[Engine] = []
    for part in _parts(model):
        watcher = Watcher()
        async with _fleet(part, settings, watcher) as fleet:
            failure = await first(fleet.failure(), _settled(fleet, watcher))
            replicas = list(fleet.replicas.values())
            secrets.update(replica.api_key for replica in replicas if replica.api_key)
            if failure:
                reports.append(_not_launched(model.name, failure))
                continue
            if not replicas:
                reports.append(Report(model.name, None, False, [_NONE_FOUND]))
            batch = [Engine(replica, model, settings, watcher) for replica in replicas]
            found = await asyncio.gather(*map(_examine_replica, batch))
        for engine, findings in zip(batch, found, strict=True):
            if engine.answers:
                findings += [agreement(engine, other) for other in engines[:1]]
                engines.append(engine)
            replica = engine.replica
            reports.append(Report(str(replica.pool), replica.url, replica.launched, findings))
    return reports


def _parts(model: ModelSettings) -> Iterator[ModelSettings]:
    """Apart, since a fleet does not give up on a launch while a listed replica serves."""
    model = replace(
        model, idle=IdleSettings(), control=model.controlled and not model.run_elsewhere
    )
    if prefill := model.prefill:  # It comes with the first part.
        model = replace(model, prefill=replace(prefill, replicas=prefill.replicas and 1))
    if launches(model):
        env = {DEV_MODE: "1"} if may_have_tiers(model) else {}
        yield replace(model, replicas=1, env=env | model.env, urls=(), dns=None, kubernetes=None)
    if model.run_elsewhere:
        yield replace(model, replicas=0, prefill=None if launches(model) else model.prefill)


@asynccontextmanager
async def _fleet(
    model: ModelSettings, settings: Settings, watcher: Watcher
) -> AsyncIterator[Fleet]:
    with TemporaryDirectory(prefix="prefixgate-doctor-") as folder:
        health = replace(settings.health, log_dir=folder)
        fleet = Fleet(replace(settings, models=(model,), health=health), watcher)
        try:
            await fleet.start()
            yield fleet
        finally:
            await fleet.stop()


async def _settled(fleet: Fleet, watcher: Watcher) -> str:
    """Returns no failure, once every replica is ready or, if listed, known not to be."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_DISCOVERY_S):
            await watcher.changes.until(lambda: fleet.replicas)
    await watcher.changes.until(
        lambda: all(
            replica.state.up or (replica.state is State.FAILED and not replica.launched)
            for replica in fleet.replicas.values()
        )
    )
    return ""


async def _examine_replica(engine: Engine) -> list[Finding]:
    if engine.replica.state is not State.READY:
        seen = engine.replica.problem or "It is not ready"
        change = _KEY if "`api_key`" in seen else _REACH
        return [Finding("reach", Level.BROKEN, seen, _NO_REQUESTS, change)]
    try:
        return [Finding("reach", Level.OK, "It is healthy"), *await check_engine(engine)]
    finally:
        engine.endpoint.origin.close()


def _not_launched(model: str | None, explanation: str) -> Report:
    return Report(
        model, None, True, [failed_with("launch", explanation, "The gateway will not start.")]
    )


def failed_with(check: str, explanation: str, cost: str) -> Finding:
    """The explanation's later lines are an engine's output."""
    seen, *output = _LOG_FILE.sub("", explanation).rstrip().split("\n")
    change = "Put that right in the settings or on this machine."
    return Finding(check, Level.BROKEN, seen, cost, change, tuple(map(str.strip, output)))

"""Reaches or launches each model's replicas through a fleet of its own, and checks them."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, suppress
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from prefixgate.config.errors import SettingsError
from prefixgate.config.models import IdleSettings, ModelSettings
from prefixgate.config.settings import Settings
from prefixgate.gateway.doctor import (
    agent_checks,
    cache_checks,
    openai_checks,
    prompt_checks,
    serving_checks,
)
from prefixgate.gateway.doctor.cache_checks import DEV_MODE, may_have_tiers
from prefixgate.gateway.doctor.engine import ExaminedEngine, FleetWatcher
from prefixgate.gateway.doctor.findings import DoctorReport, Finding, Level, cleaned, secrets_of
from prefixgate.gateway.doctor.prompt_checks import agreement
from prefixgate.gateway.relay.upstream.errors import Declined, UpstreamError
from prefixgate.replicas.fleet import Fleet
from prefixgate.replicas.health.probe import Fault, Probe, ProbeClient, ProbeFailure
from prefixgate.replicas.plan import Planner
from prefixgate.replicas.replica import Replica, State
from prefixgate.replicas.tasks import first

_Check = Callable[[ExaminedEngine], Awaitable[Finding]]  # Its name is that of its finding.

_FOR_ALL: tuple[_Check, ...] = (
    serving_checks.version,
    serving_checks.model,
    serving_checks.dev_mode,
    serving_checks.completions,
)
_IF_IT_GENERATES: tuple[_Check, ...] = (
    serving_checks.chat,
    serving_checks.token_ids,
    serving_checks.timings,
    prompt_checks.render,
    cache_checks.metrics,
    cache_checks.cached_tokens,
    cache_checks.kv_events,
    cache_checks.tiers,
    prompt_checks.template,
    prompt_checks.bos,
    prompt_checks.responses_bos,
    serving_checks.resume,
    agent_checks.tools,
    agent_checks.reasoning,
    agent_checks.late_system,
)
_NEED_TEXT = (
    serving_checks.chat,
    prompt_checks.render,
    prompt_checks.bos,
    prompt_checks.responses_bos,
    agent_checks.tools,
    agent_checks.reasoning,
    agent_checks.late_system,
)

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


async def check_engine(engine: ExaminedEngine) -> list[Finding]:
    """Run the checks that apply to one replica, in their order."""
    if engine.model.engine == "openai":
        return await openai_checks.check_server(engine)
    findings = [await _run(check, engine) for check in _FOR_ALL]
    for check in _IF_IT_GENERATES if engine.answers else ():
        if not (engine.model.tokens_only and check in _NEED_TEXT):
            findings.append(await _run(check, engine))
    return findings


async def _run(check: _Check, engine: ExaminedEngine) -> Finding:
    try:
        return await check(engine)
    except UpstreamError as error:
        seen, answered = str(error), isinstance(error, Declined)
    except RecursionError:
        seen, answered = "It sent JSON that is nested too deeply to read", False
    if check is serving_checks.completions or (not answered and await engine.is_dead()):
        change = "Look for the cause in the engine's output."
        return Finding(check.__name__, Level.BROKEN, seen, "Requests fail.", change)
    return Finding(
        check.__name__,
        Level.WARNING,
        seen,
        "This could not be checked, and the gateway may have to do without it.",
        "Let the gateway reach that route, and look for the cause in the engine's output.",
    )


async def examine(settings: Settings) -> list[DoctorReport]:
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


async def find_model(url: str) -> str | DoctorReport:
    """The name of the base model that is served at `url`, or why there is none."""
    async with ProbeClient() as client:
        probe = Probe(client, Replica("", "", url))
        failure = await probe.health(_ANSWER_S)
        lacks_route = failure and failure.text.endswith("404.")  # It may be any OpenAI server.
        listed = await probe.models(_ANSWER_S) if lacks_route or not failure else None
        served = listed or failure
    if isinstance(served, ProbeFailure):
        seen, change = served.text.removesuffix("."), _KEY if served.fault is Fault.KEY else _REACH
        finding = Finding("reach", Level.BROKEN, seen, _NO_REQUESTS, change)
    elif names := [e["id"] for e in served or () if e["id"] and not e.get("parent")]:
        return str(names[0])
    else:
        cost, change = "Nothing can be tried without its name.", "Give it with --model NAME."
        finding = Finding("model", Level.BROKEN, "It lists no model", cost, change)
    return cleaned(DoctorReport(None, url, False, [finding]), ())


def launches(model: ModelSettings) -> bool:
    return bool(model.replicas or not model.run_elsewhere)


def time_to_load(models: Iterable[ModelSettings]) -> str:
    """Return a sentence to append to a notice of their launch, or nothing if they start quickly."""
    is_slow = any(launches(model) and model.engine == "vllm" for model in models)
    return " vLLM takes minutes to load." if is_slow else ""


async def _examine_model(
    model: ModelSettings, settings: Settings, secrets: set[str]
) -> list[DoctorReport]:
    """Adds the keys of launched replicas to `secrets`."""
    reports: list[DoctorReport] = []
    engines: list[ExaminedEngine] = []
    for part in _parts(model):
        watcher = FleetWatcher()
        async with _fleet(part, settings, watcher) as fleet:
            failure = await first(fleet.failure(), _settled(fleet, watcher))
            replicas = list(fleet.replicas.values())
            secrets.update(replica.api_key for replica in replicas if replica.api_key)
            if failure:
                reports.append(_not_launched(model.name, failure))
                continue
            if not replicas:
                reports.append(DoctorReport(model.name, None, False, [_NONE_FOUND]))
            batch = [ExaminedEngine(replica, model, settings, watcher) for replica in replicas]
            found = await asyncio.gather(*map(_examine_replica, batch))
        for engine, findings in zip(batch, found, strict=True):
            if engine.answers:
                findings += [agreement(engine, other) for other in engines[:1]]
                engines.append(engine)
            replica = engine.replica
            reports.append(DoctorReport(str(replica.pool), replica.url, replica.launched, findings))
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
    model: ModelSettings, settings: Settings, watcher: FleetWatcher
) -> AsyncIterator[Fleet]:
    with TemporaryDirectory(prefix="prefixgate-doctor-") as folder:
        health = replace(settings.health, log_dir=folder)
        alone = replace(model, fallback=None, canary=None)
        fleet = Fleet(replace(settings, models=(alone,), health=health), watcher)
        try:
            await fleet.start()
            yield fleet
        finally:
            await fleet.stop()


async def _settled(fleet: Fleet, watcher: FleetWatcher) -> str:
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


async def _examine_replica(engine: ExaminedEngine) -> list[Finding]:
    try:
        if engine.replica.state is State.READY:
            findings = [Finding("reach", Level.OK, "It is healthy"), *await check_engine(engine)]
        else:
            seen = engine.replica.problem or "It is not ready"
            change = _KEY if "`api_key`" in seen else _REACH
            findings = [Finding("reach", Level.BROKEN, seen, _NO_REQUESTS, change)]
        return await openai_checks.with_suggestion(engine, findings)
    finally:
        engine.endpoint.connections.close()


def _not_launched(model: str | None, explanation: str) -> DoctorReport:
    return DoctorReport(
        model, None, True, [failed_with("launch", explanation, "The gateway will not start.")]
    )


def failed_with(check: str, explanation: str, cost: str) -> Finding:
    """The explanation's later lines are an engine's output."""
    seen, *output = _LOG_FILE.sub("", explanation).rstrip().split("\n")
    change = "Correct that in the settings or on this machine."
    return Finding(check, Level.BROKEN, seen, cost, change, tuple(map(str.strip, output)))

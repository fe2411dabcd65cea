"""`prefixgate check`: read the settings as `serve` would, show the plan, and start nothing."""

import asyncio
import json
import math
import shlex
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
import msgspec

from prefixgate.config.errors import SettingsError
from prefixgate.config.loader import load_settings
from prefixgate.config.models import ModelSettings
from prefixgate.config.secrets import hide_logins, masked
from prefixgate.config.settings import DEFAULT_PATH, RaySettings, Settings
from prefixgate.gateway.records.usage import path_of
from prefixgate.gateway.runtime.sockets import tls_of
from prefixgate.replicas.launch.command import NotThisMachine
from prefixgate.replicas.launch.gpus import GpuLedger
from prefixgate.replicas.launch.parsers import choose_tool_parser
from prefixgate.replicas.plan import Plan, Planner, unused_settings, why_not_writable
from prefixgate.replicas.ray.cluster import RayCluster
from prefixgate.replicas.rollout import id_stem
from prefixgate.replicas.state_store import FILE_NAME, StateStore
from prefixgate.replicas.tiers.choice import tiers_in_words
from prefixgate.replicas.tokenizer_files import tokenizer_source
from prefixgate.replicas.wording import some
from prefixgate.routing.policies import load_policy


@click.command("check")
@click.argument("config", type=click.Path(path_type=Path))
@click.option(
    "--gpus",
    metavar="N",
    type=click.IntRange(0, 1024),
    help="Plan for another machine, which has vLLM and N GPUs, and not for this one.",
)
@click.option(
    "--json", "as_json", is_flag=True, help="Print every setting as JSON, including the defaults."
)
def command(config: Path, gpus: int | None, as_json: bool) -> None:
    """Check a settings file, and show what `serve` would launch. Secrets are never shown."""
    settings = load_settings(config, checks={"routing.policy": load_policy})
    if gpus is None:
        _check_files(settings)
    try:
        plans = asyncio.run(Planner(gpus).plan(settings))
        lines = list(_described(plans))
        if settings.ray and gpus is None and not as_json:
            lines += ["", *asyncio.run(_cluster_in_words(settings.ray, plans))]
    except NotThisMachine as error:
        if gpus is not None:
            raise
        # The file may be meant for another machine, where it must still make sense.
        pools = (pool for m in settings.models for pool in (m, m.prefill_pool) if pool)
        needed = sum(math.ceil(pool.gpus_per_replica) * (pool.most_replicas or 1) for pool in pools)
        asyncio.run(Planner(needed).plan(settings))
        lines = [f"This machine cannot serve it. {error}", "`--gpus N` plans for another machine."]
    if as_json:
        click.echo(json.dumps(_resolved(settings), indent=2))
        return
    models = ", ".join(model.name for model in settings.models)
    routing = settings.routing
    click.echo(f"{config} is valid: {models}; {routing.hashing} hashing, policy {routing.policy}.")
    click.echo("\n".join(lines))


def _check_files(settings: Settings) -> None:
    tls_of(settings.server)
    if reason := why_not_writable(state := settings.server.state_path):
        raise SettingsError(f"server.state_dir: cannot write {state}: {reason}.")
    if (state / FILE_NAME).exists():
        StateStore(state).close()
    log = Path(settings.token_log.path)
    is_new = settings.token_log.enabled and not (str(log).startswith("~") or log.exists())
    if is_new and (reason := why_not_writable(log.parent)):
        raise SettingsError(f"token_log.path: cannot write {log}: {reason}.")
    usage = path_of(settings.usage)
    is_chosen = settings.usage.enabled and settings.usage.path != DEFAULT_PATH
    if is_chosen and (reason := why_not_writable(usage.parent)):
        raise SettingsError(f"usage.path: cannot write {usage}: {reason}.")


def _described(plans: list[Plan]) -> Iterator[str]:
    ledger, ids = GpuLedger(), set[str]()
    for plan in plans:
        model = plan.model
        yield f"\n{plan.pool}"
        for _ in range(plan.count):
            name = next(it for n in count() if (it := f"{id_stem(*plan.pool)}-{n}") not in ids)
            ids.add(name)
            yield f"  {name}: {_place(plan, ledger.take(name, plan.need))}"
        if plan.launch and plan.launch.on_ray and plan.need.amount and model.replicas is None:
            yield "  It gets more for as long as the cluster has GPUs free."
        if plan.most > plan.count:
            yield f"  It grows with its load to at most {plan.most}, as far as GPUs can be had."
        if plan.launch:
            yield f"  Each runs: {shlex.join(masked(plan.launch.outline(), 'args'))}"
            yield f"  Cache tiers: {tiers_in_words(plan.launch)}"
            yield f"  Tool calls: {_tools_in_words(model)}"
        if plan.launch and plan.launch.transfer:
            yield f"  With NIXL, it {'hands over' if plan.prefills else 'pulls'} prompts' blocks."
        service = f"the Service {model.kubernetes.service}" if model.kubernetes else None
        for source in filter(None, (*model.urls, model.dns and f"all at {model.dns}", service)):
            yield f"  Run elsewhere: {hide_logins(source)}"
        if not plan.prefills and (unused := unused_settings(model)):
            yield f"  {unused}"


async def _cluster_in_words(ray: RaySettings, plans: list[Plan]) -> list[str]:
    """Look at the Ray cluster as `serve` does before it launches anything."""
    with TemporaryDirectory() as folder:
        cluster = RayCluster(ray, "check", GpuLedger(), lambda: Path(folder, "ray.log"))
        try:
            await cluster.look(must_answer=True)
        except NotThisMachine as error:
            return [f"This machine cannot serve it. {error}"]
        finally:
            await cluster.close(release=False)
    nodes = cluster.usable_nodes
    total, free = sum(node.gpus for node in nodes), sum(node.free for node in nodes)
    size = f"{some(total, 'GPU')} on {some(len(nodes), 'node')}"
    lines = [f"The Ray cluster has {size}, with {free} free."]
    for plan in plans:
        if why := cluster.why_no_room(plan.need.amount):
            lines.append(f"{plan.pool} cannot start until another node joins. {why}")
    least = sum(plan.count * plan.need.amount for plan in plans if not plan.model.idles)
    if least > total:
        lines.append(f"The models need at least {some(least, 'GPU')}, so some replicas will wait.")
    return lines + cluster.problems


def _place(plan: Plan, gpus: tuple[str, ...] | None) -> str:
    if plan.launch and plan.launch.on_ray:
        return f"on a node of the Ray cluster, with {some(plan.need.amount, 'GPU')}"
    if gpus is None:
        return "idle until a request gets it GPUs"
    if gpus:
        return f"on GPU {','.join(gpus)}"
    return "simulated" if plan.model.engine == "sim" else "on the CPU"


def _tools_in_words(model: ModelSettings) -> str:
    parser = choose_tool_parser(model, ask_hub=True)
    if parser.problem:
        return f"they will be refused. {parser.problem}"
    return f"the gateway adds {shlex.join(parser.flags)}." if parser.name else "as `args` say."


def _resolved(settings: Settings) -> Any:
    data = msgspec.to_builtins(settings)
    for model, shown in zip(settings.models, data["models"], strict=True):
        shown["source"] = model.weights
        shown["tokenizer"] = tokenizer_source(model) or "none"
        if (
            model.replicas is None and model.run_elsewhere
        ):  # Otherwise it depends on the machine's GPUs.
            shown["replicas"] = 0
    return masked(data)

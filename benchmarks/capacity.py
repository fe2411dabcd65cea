"""Checks the answers of the engine fit, of `plan` and of `tune` against what really happens."""

import asyncio
import json
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from random import Random
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import click
import uvloop

from benchmarks.bench import plan
from benchmarks.bench.processes import interrupt_on_signals
from benchmarks.bench.small_fleet import MODEL, small_gateway
from prefixgate.config.models import Targets
from prefixgate.config.routing import RoutingSettings
from prefixgate.gateway.capacity.measuring import cut_to_context
from prefixgate.gateway.capacity.traffic import read_traffic
from prefixgate.loadtest.client.replayer import ReplayTarget, load_workload, replaying, shrunk
from prefixgate.loadtest.client.summary import markdown, percent, summarise
from prefixgate.loadtest.simulator.builtin import BUILT_IN
from prefixgate.loadtest.simulator.engines import FleetSpec
from prefixgate.loadtest.simulator.fit import fit
from prefixgate.loadtest.simulator.recorded import recorded
from prefixgate.loadtest.simulator.run import IN_TIME, Scenario, Series, simulate
from prefixgate.loadtest.simulator.workload import Trace, coarsened, for_speed, with_calls
from prefixgate.replicas.sim.flags import parse_flags
from prefixgate.routing.profile import LinearStepTime
from prefixgate.routing.speculation import Drafting, draft_schedule

_COMMAND = (sys.executable, "-m", "prefixgate")


@click.group(context_settings={"show_default": True})
def main() -> None:
    """Check the engine fit, `plan` or `tune`."""


def _answer(*arguments: object) -> Any:
    return json.loads(subprocess.check_output([*_COMMAND, *map(str, arguments), "--json"]))


@main.command("fit")
@click.argument("log", type=click.Path(exists=True, path_type=Path))
@click.option("--cache-tokens", default=FleetSpec().cache_tokens)
@click.option("--max-num-seqs", "slots", default=256)
@click.option("--max-num-batched-tokens", "step_tokens", default=2048)
def check_fit(log: Path, **engine: Any) -> None:
    """Fit the first half of LOG, which one engine served with no gateway, and predict the rest."""
    requests = read_traffic(log, None, click.echo).requests
    half, rows = len(requests) // 2, []
    later = [(it.time, it.timing) for it in requests[half:] if it.timing]
    first_s = fmean((timing.first_token_at or 0) - at for at, timing in later)
    reply_s = fmean(timing.ended_at - at for at, timing in later)
    shipped = FleetSpec(replicas=1, **engine)
    if (found := fit(requests[:half], shipped)) is None:
        raise click.UsageError("The log has too few requests with times.")
    for name, fleet in (("shipped", shipped), ("fitted", found.fleet)):
        result = simulate(Scenario(recorded("", requests, half), 1, fleet), "plain-round-robin")
        errors = result.mean_first_token_s / first_s - 1, result.mean_latency_s / reply_s - 1
        rows.append([name, *(f"{error:+.1%}" for error in errors)])
    head = ["Speeds", f"Mean first token ({first_s:.1f} s)", f"Mean reply ({reply_s:.1f} s)"]
    click.echo(markdown(head, rows))


@main.command("plan")
@click.argument("name", metavar="WORKLOAD", default="agents")
@click.option("--agents", default=12, help="In the light traffic that is logged.")
@click.option("--seconds", default=300.0, help="Of each run.")
def check_plan(name: str, agents: int, seconds: float) -> None:
    """Log light traffic over HTTP, ask `plan` for 2 and 4 times the users, and try its answers."""
    interrupt_on_signals()
    workload = shrunk(coarsened(load_workload(name, 0), 512), plan.SHRINK)
    # The targets limit the first token, which a client sees only in a stream.
    workload = with_calls(workload, lambda call: replace(call, streamed=True), workload.block)
    # `plan` is told neither this speed nor this size of a cache.
    fleet = FleetSpec(replicas=4, cache_tokens=plan.CACHE_TOKENS // 2, speed=0.7 / plan.SHRINK)
    with TemporaryDirectory() as folder:
        log = Path(folder, "tokens.jsonl")
        uvloop.run(_in_time(workload, agents, fleet, seconds, log))
        limits = "--per-token-s", plan.LIMITS.per_token_s
        flags = ("--log", log, *limits, "--max-num-batched-tokens", plan.STEP_TOKENS)
        answers = {users: _answer("plan", "--users", users, *flags)["replicas"] for users in (2, 4)}
    cases = [(users, count - less) for users, count in answers.items() for less in (0, 2)]

    async def tried() -> list[float]:
        runs = (
            _in_time(workload, users * agents, replace(fleet, replicas=count), seconds)
            for users, count in cases
        )
        return await asyncio.gather(*runs)

    rows = [
        [str(users), str(answers[users]), str(count), percent(share)]
        for (users, count), share in zip(cases, uvloop.run(tried()), strict=True)
    ]
    click.echo(markdown(["Times the users", "Answer", "Replicas tried", "In time"], rows))


async def _in_time(
    workload: Trace, agents: int, fleet: FleetSpec, seconds: float, log: Path | None = None
) -> float:
    if fleet.replicas < 1:
        return 0
    async with (
        small_gateway(fleet, log) as url,
        replaying(ReplayTarget(url, MODEL), workload, seed=0) as replayer,
    ):
        samples = await replayer.stage(agents, seconds)
        await replayer.finish(120)
    return summarise(samples, agents, seconds, plan.LIMITS).in_time


class _Case(NamedTuple):
    """Simulated engines whose speeds `tune` is not told."""

    workload: str
    args: str
    targets: Targets
    host_tokens: int = 0
    drafts: int = 0  # The settings begin with speculation if this is not 0.


class _Setting(NamedTuple):
    drafts: int = 0
    step_tokens: int = 8192
    replies: bool = False
    gpus: int = 1


_GPUS, _TOKEN_BYTES, _SEEDS, _SEED_NOISE = 4, 1024, 3, 0.015
_CASES = {
    "drafts-help": _Case("agents", "--sim-acceptance 0.7", Targets(), host_tokens=1_000_000),
    "drafts-harm": _Case(
        "rag", "--sim-acceptance 0.02 --sim-prefill-speed 0.4", Targets(per_token_s=0.04), drafts=4
    ),
    "drafts-harm-chat": _Case(
        "chat", "--sim-acceptance 0.02 --sim-prefill-speed 0.25", Targets(), drafts=4
    ),
    "parallel": _Case(
        "agents", "--sim-acceptance 0.3 --sim-parallel-speed 1.9", Targets(per_token_s=0.012)
    ),
}


@main.command("tune")
@click.argument("names", metavar="[CASE]...", nargs=-1, type=click.Choice(list(_CASES)))
@click.option("--minutes", default=10.0, help="For each case.")
def check_tune(names: tuple[str, ...], minutes: float) -> None:
    """Run `tune` on simulated engines, and compare its choice with the best of all settings."""
    rows = []
    for name in names or _CASES:
        case = _CASES[name]
        chosen, guesses = _tuned(case, minutes)
        present, ours = (
            _capacity(case, _Setting(case.drafts), guesses[0]),
            _capacity(case, chosen, max(guesses)),
        )
        best, most = chosen, ours
        for setting in _all_settings(case):  # One that fails at the best load so far is no better.
            if replace(_series(case, setting), seeds=1).at(most).in_time >= IN_TIME - _SEED_NOISE:
                found = _capacity(case, setting, most)
                best, most = (setting, found) if found > most else (best, most)
        shares = percent(present / most), percent(ours / most)
        rows.append([name, shares[0], str(chosen), shares[1], str(best)])
        click.echo("  ".join(rows[-1]), err=True)
    click.echo(markdown(["Case", "As it was", "Choice", "Of the best capacity", "Best"], rows))


def _tuned(case: _Case, minutes: float) -> tuple[_Setting, list[float]]:
    """Return its choice, and the capacity that it gave each setting."""
    model = {
        "name": MODEL,
        "engine": "sim",
        "replicas": _GPUS,
        "speculation": {"method": "suffix", "tokens": case.drafts} if case.drafts else "off",
        "args": f"{case.args} --sim-token-bytes {_TOKEN_BYTES}",
        "cache": {"host_mb": case.host_tokens * _TOKEN_BYTES >> 20},
        "targets": {"per_token_s": case.targets.per_token_s},
    }
    with TemporaryDirectory() as folder:
        path = Path(folder, "settings.yaml")
        path.write_text(json.dumps({"server": {"state_dir": folder}, "models": [model]}))
        answer = _answer("tune", path, "--workload", case.workload, "--minutes", minutes)
    change = answer["change"]
    speculation = change.get("speculation", {"tokens": case.drafts})
    chosen = _Setting(
        drafts={"off": 0, "suffix": 4}[speculation]
        if isinstance(speculation, str)
        else speculation["tokens"],
        step_tokens=int(change.get("args", [0, _Setting().step_tokens])[1]),
        replies="cache" in change,
        gpus=change.get("gpus_per_replica", 1),
    )
    return chosen, [each["capacity"] or 0 for each in answer["settings"]]


def _all_settings(case: _Case) -> Iterator[_Setting]:
    replies = [False, True][: 1 + bool(case.host_tokens)]
    for each in product((0, 2, 4, 8), (512, 2048, 8192, 32768), replies, (1, 2, 4)):
        yield _Setting(*each)


def _series(case: _Case, setting: _Setting) -> Series:
    """The simulator gets the true speeds, from the flags as the engine itself reads them."""
    flags = parse_flags(["serve", MODEL, *case.args.split(), "-tp", str(setting.gpus)])
    assert isinstance(flags.engine.step_time, LinearStepTime)
    drafting = Drafting(draft_schedule(setting.drafts), flags.engine.drafting.acceptance)
    fleet = FleetSpec(
        replicas=_GPUS // setting.gpus,
        cache_tokens=flags.engine.cache_tokens,
        step_time=flags.engine.step_time,
        step_tokens=setting.step_tokens,
        tokens_per_step=drafting.at(1)[1],
        drafts=setting.drafts,
        host_tokens=case.host_tokens,
        replies_in_tiers=setting.replies,
    )
    workload = for_speed(cut_to_context(BUILT_IN[case.workload](Random(0)), flags.context_tokens))
    # These seeds are not those that `tune` uses.
    return Series("", RoutingSettings(), Scenario(workload, 0, fleet, case.targets, 100), _SEEDS)


def _capacity(case: _Case, setting: _Setting, guess: float) -> float:
    series = _series(case, setting)
    return series.sweep(guess or 1) or 0


if __name__ == "__main__":
    main()

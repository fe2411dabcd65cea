"""`make bench-overload`: agents at two and three times capacity, with and without admission."""

import json
import multiprocessing
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import click
import uvloop

from benchmarks.bench import plan
from benchmarks.bench.engines import started_engines
from benchmarks.bench.plan import LIMITS, Trial
from benchmarks.bench.processes import BenchError, interrupt_on_signals
from benchmarks.bench.routers import Backend, Contender, check_installed, started_router
from benchmarks.bench.sweep import engines_for, late_s
from prefixgate.loadtest.client.replayer import ReplayTarget, load_workload, replaying, shrunk
from prefixgate.loadtest.client.summary import Sample, hit_rate, markdown, percent
from prefixgate.loadtest.simulator.workload import Trace

_JOINING_S = 180.0  # This is the length of the first stage, in whose first third the agents join.
_DRAIN_S = 15.0
_HEADINGS = (
    "Router,Agents,Turns an hour,Hits,In time,Later turns in time,Mean opening wait,Worst wait,"
    "Refused,Engines late"
)


def _contenders() -> list[Contender]:
    programs = {
        "program_scheduling_enable_key": "auto",
        "global_queue": True,
        "token_capacity_per_dp_rank": plan.HOST_TOKENS,
    }
    config = json.dumps(programs, separators=(",", ":"))
    flags = f"--enable-program-scheduling --program-scheduling-config-json {config}"
    return [
        Contender("prefixgate", "prefixgate"),
        Contender("prefixgate, protect_sessions", "prefixgate protect_sessions=true"),
        Contender("vllm-router, program scheduling", f"vllm-router {flags}"),
    ]


@dataclass(frozen=True, slots=True)
class _Sent:
    samples: list[Sample]
    ended_at: float  # No turn was sent after this time.
    engine_late_share: float


@click.command(context_settings={"show_default": True})
@click.option("--agents", "loads", type=click.IntRange(1), multiple=True, default=(80, 160, 240))
@click.option("--seconds", type=click.FloatRange(_JOINING_S, 7200), default=720.0)
@click.option("--seed", type=int, default=1)
@click.option("--peers", type=click.Path(path_type=Path), default=".venv-peers/bin")
def main(loads: Sequence[int], seconds: float, seed: int, peers: Path) -> None:
    """Run each router at each load, all at once and on simulated engines of their own."""
    trials = [
        Trial(plan.TIERED, contender, seed, (load,), seconds)
        for contender in _contenders()
        for load in loads
    ]
    try:
        for trial in trials:
            check_installed(trial.contender, peers)
        interrupt_on_signals()
        with multiprocessing.get_context("fork").Pool(len(trials)) as pool:
            rows = pool.map(partial(_run, peers=peers), trials)
    except BenchError as error:
        raise click.ClickException(str(error)) from error
    click.echo(markdown(_HEADINGS.split(","), rows))


def _run(trial: Trial, peers: Path) -> list[str]:
    workload, launch = shrunk(load_workload("agents", trial.seed), plan.SHRINK), engines_for(trial)
    with (
        TemporaryDirectory(prefix="bench-") as folder,
        started_engines(launch, Path(folder), tcp_events=False) as urls,
        started_router(
            trial.contender,
            Backend(launch.model, urls, plan.BLOCK_SIZE, "sim"),
            peers,
            Path(folder),
        ) as router,
    ):
        sent = uvloop.run(_send(trial, workload, ReplayTarget(router.url, launch.model), urls))
    return [trial.contender.label, f"{trial.loads[0]:g}", *_figures(sent, trial.stage_s)]


async def _send(trial: Trial, workload: Trace, target: ReplayTarget, urls: list[str]) -> _Sent:
    async with replaying(target, workload, trial.seed) as replayer:
        await replayer.stage(trial.loads[0], _JOINING_S)
        await replayer.stage(trial.loads[0], trial.stage_s - _JOINING_S)
        ended_at = time.monotonic()
        await replayer.finish(_DRAIN_S)
    return _Sent(replayer.samples, ended_at, max(late_s(urls)) / trial.stage_s)


def _figures(sent: _Sent, seconds: float) -> list[str]:
    """A request that was refused, or that still waited at the end, counts as late."""
    samples, later = sent.samples, []
    waits, waiting_since, opening_waits = [], dict[str, float](), dict[str, float]()
    for sample in samples:
        reply = sample.reply
        since = waiting_since.setdefault(sample.salt, reply.sent_at)
        if sample.salt in opening_waits:
            later.append(sample)
        if sample.served:
            # A reply that is not streamed shows only its end.
            waits.append(reply.sent_at + (reply.first_token_s or reply.total_s) - since)
            opening_waits.setdefault(sample.salt, waits[-1])
            del waiting_since[sample.salt]
    waits += [sent.ended_at - since for since in waiting_since.values()]
    ended = sum(
        it.served and it.reply.sent_at + it.reply.total_s <= sent.ended_at for it in samples
    )
    return [
        f"{ended * 3600 / seconds:,.0f}",
        percent(hit_rate(samples)),
        *(percent(fmean(it.in_time(LIMITS) for it in part)) for part in (samples, later)),
        *(f"{wait:.0f} s" for wait in (fmean(opening_waits.values()), max(waits))),
        str(sum(sample.error is not None for sample in samples)),
        percent(sent.engine_late_share),
    ]


if __name__ == "__main__":
    main()

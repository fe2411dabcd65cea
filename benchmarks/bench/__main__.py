"""`make bench`: runs the trials side by side, and repeats those that do not count."""

import gc
import multiprocessing
import os
import signal
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import msgspec

from benchmarks.bench import plan
from benchmarks.bench.plan import Trial
from benchmarks.bench.plot import plot
from benchmarks.bench.processes import BenchError, interrupt_on_signals, kill_programs
from benchmarks.bench.report import grouped, report
from benchmarks.bench.results import Sweep
from benchmarks.bench.routers import Contender, check_installed
from benchmarks.bench.sweep import run_sweep

_ATTEMPTS = 3
_STARTING_AT_ONCE = 3
_COUNT = click.IntRange(min=1)
_FOLDER = click.Path(file_okay=False, path_type=Path)
_starting: AbstractContextManager[object]  # In a worker: the semaphore that all of them share.


@click.command(context_settings={"show_default": True})
@click.option(
    "--workload",
    "workloads",
    type=click.Choice(list(plan.LOADS)),
    multiple=True,
    default=list(plan.LOADS),
)
@click.option(
    "--router",
    "routers",
    multiple=True,
    help="Instead of the usual ones, as in 'smg --cache-threshold 0.5' or 'prefixgate queue=off'.",
)
@click.option("--tune", is_flag=True, help="Try a grid of the peers' thresholds.")
@click.option("--seed", "seeds", type=int, multiple=True, default=(1, 2, 3))
@click.option("--jobs", type=_COUNT, default=18, help="Trials at once. Each takes 400 MB.")
@click.option("--resume", is_flag=True, help="Keep the trials in --out that count.")
@click.option("--peers", type=_FOLDER, default=".venv-peers/bin", help="Holds their programs.")
@click.option("--out", type=_FOLDER, default="results/bench")
def main(
    workloads: Sequence[str],
    routers: Sequence[str],
    tune: bool,
    seeds: Sequence[int],
    jobs: int,
    resume: bool,
    peers: Path,
    out: Path,
) -> None:
    """Finds the capacity of prefixgate, vllm-router and smg on the same simulated replicas."""
    chosen = [Contender(each, each) for each in routers] + (plan.candidates() if tune else [])
    try:
        # Workloads take turns, so that the trials that need most CPU do not all run together.
        trials = [
            Trial(name, contender, seed, plan.loads_for(name, contender), plan.STAGE_S[name])
            for seed in seeds
            for row in zip(*(chosen or plan.contenders(each) for each in workloads), strict=True)
            for name, contender in zip(workloads, row, strict=True)
        ]
        for trial in trials:
            check_installed(trial.contender, peers)
        out.mkdir(parents=True, exist_ok=True)
        interrupt_on_signals()
        journal = out / "trials.jsonl"
        if not (resume and journal.exists()):
            journal.write_bytes(b"")
        counted = [sweep.trial for sweep in _read(journal) if sweep.flaw is None]
        if left := [trial for trial in trials if trial not in counted]:
            _run(left, jobs, peers, journal)
        sweeps = [sweep for trial in trials for sweep in _read(journal) if sweep.trial == trial]
    except (BenchError, OSError) as error:
        raise click.ClickException(str(error)) from error
    (out / "report.md").write_text(report(sweeps) + "\n")
    click.echo(report(sweeps))
    if groups := grouped(sweeps):
        plot(groups, out / "goodput.png")
    click.echo(f"The tables, the plot and every trial are in {out}.", err=True)
    if missing := len(trials) - sum(sweep.flaw is None for sweep in sweeps):
        raise click.ClickException(
            f"{missing} trials never counted: try --resume, with fewer --jobs"
        )


def _run(trials: list[Trial], jobs: int, peers: Path, journal: Path) -> None:
    context = multiprocessing.get_context("fork")
    click.echo(f"Running {len(trials)} trials of a few minutes, {jobs} at a time.", err=True)
    with (
        TemporaryDirectory(prefix="bench-") as scratch,
        context.Pool(min(jobs, len(trials)), _join, [context.Semaphore(_STARTING_AT_ONCE)]) as pool,
        journal.open("ab", buffering=0) as file,
    ):
        attempts = partial(_attempts, peers=peers, scratch=Path(scratch))
        for done in pool.imap_unordered(attempts, trials):
            file.writelines(msgspec.json.encode(sweep) + b"\n" for sweep in done)


def _read(journal: Path) -> list[Sweep]:
    try:
        return msgspec.json.Decoder(Sweep).decode_lines(journal.read_bytes())
    except msgspec.DecodeError as error:
        raise BenchError(f"{journal} cannot be resumed: {error}") from error


def _join(starting: AbstractContextManager[object]) -> None:
    global _starting
    _starting = starting
    os.setsid()  # Ctrl-C is for the parent alone, whose pool then sends SIGTERM.
    signal.signal(signal.SIGTERM, _leave)


def _leave(*_: object) -> None:
    kill_programs()
    os._exit(1)


def _attempts(trial: Trial, peers: Path, scratch: Path) -> list[Sweep]:
    sweeps = []
    for _ in range(_ATTEMPTS):
        # A collection would hold up the sender, so garbage waits for the next trial.
        gc.collect()
        gc.disable()
        with TemporaryDirectory(dir=scratch) as folder:
            sweep = run_sweep(trial, peers, Path(folder), _starting)
        sweeps.append(sweep)
        name = f"{trial.workload}, {trial.contender.label}, seed {trial.seed}"
        click.echo(f"{name}: {sweep.flaw or f'capacity {sweep.capacity:.1f}'}", err=True)
        if sweep.flaw is None:
            break
    return sweeps


if __name__ == "__main__":
    main()

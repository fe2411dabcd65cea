"""`make chaos` and `make soak`."""

import shutil
import sys
from collections.abc import Callable, Coroutine
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import aiohttp
import click
import uvloop

from benchmarks.bench.processes import BenchError, interrupt_on_signals
from tests.chaos.faults import FAULTS
from tests.chaos.limits import Scale, limits
from tests.chaos.mixed import mixed
from tests.chaos.outages import outages
from tests.chaos.resuming import resuming
from tests.chaos.sharing import sharing
from tests.chaos.soak import soak
from tests.chaos.stage import Finding
from tests.chaos.storm import storm

_say = partial(click.echo, err=True)


@click.group(context_settings={"show_default": True})
def main() -> None:
    """Trials of a gateway process on simulated replicas. Exits with 1 if a check fails."""
    if sys.platform != "linux":
        raise click.ClickException("these trials need Linux, to watch and cap a process")
    interrupt_on_signals()


@main.command("faults")
@click.option("--requests", type=click.IntRange(min=1), default=10_000)
@click.option("--faults", type=click.IntRange(min=len(FAULTS)), default=50)
@click.option("--seed", type=int, default=1)
def _faults(requests: int, faults: int, seed: int) -> None:
    """Send requests through one fault after another."""
    _run(lambda folder: storm(folder, requests, faults, seed, _say))


@main.command("mixed")
@click.option("--events", type=click.IntRange(min=1), default=200)
@click.option("--seed", type=int, default=1)
def _mixed(events: int, seed: int) -> None:
    """Give orders and strike with faults at the same moments, with every feature in use."""
    _run(lambda folder: mixed(folder, events, seed, _say))


@main.command("outages")
@click.option("--rounds", type=click.IntRange(min=1), default=2)
def _outages(rounds: int) -> None:
    """Kill and freeze the gateway's own processes, and cut a cluster's link, under load."""
    _run(lambda folder: outages(folder, rounds, _say))


@main.command("sharing")
def _sharing() -> None:
    """Let keys compete for a fleet that is far too small. It needs an idle machine."""
    _run(lambda folder: sharing(folder, _say))


@main.command("resuming")
def _resuming() -> None:
    """Time the pause of streams whose replicas die in a full fleet. It needs an idle machine."""
    _run(lambda folder: resuming(folder, _say))


@main.command("limits")
def _limits() -> None:
    """Go past each limit under a memory cap, with a stream running."""
    _run(lambda folder: limits(folder, Scale(), _say))


@main.command("soak")
@click.option("--minutes", type=click.FloatRange(min=1), default=10)
@click.option("--rate", type=click.FloatRange(min=10), default=20, help="Requests a second.")
def _soak(minutes: float, rate: float) -> None:
    """Watch the gateway's memory under steady traffic."""
    _say(f"Soaking for {minutes:g} minutes.")
    _run(lambda folder: soak(folder, minutes * 60, rate))


def _run(trial: Callable[[Path], Coroutine[Any, Any, list[Finding]]]) -> None:
    folder = Path(mkdtemp(prefix="prefixgate-chaos-"))
    try:
        findings = uvloop.run(trial(folder))
    except (BenchError, aiohttp.ClientError, OSError) as error:
        findings = [Finding(False, f"the trial broke off: {str(error) or repr(error)}")]
    for finding in findings:
        click.echo(f"{'ok' if finding.holds else 'FAILED'}: {finding.text}")
    if not all(finding.holds for finding in findings):
        raise click.ClickException(f"a check failed. The settings and logs are in {folder}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()

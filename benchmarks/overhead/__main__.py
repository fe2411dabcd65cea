"""`make bench-overhead`."""

import os
import resource
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic

import click
import uvloop

from benchmarks.bench.processes import BenchError, interrupt_on_signals
from benchmarks.bench.routers import Contender, check_installed
from benchmarks.overhead.engine.tokens import write_tokenizer
from benchmarks.overhead.parts import PARTS, Plan
from benchmarks.overhead.report import report
from benchmarks.overhead.stage import ROUTERS, Site
from benchmarks.overhead.streams import OPEN_STREAMS
from benchmarks.overhead.turns import Figures

_FOLDER = click.Path(file_okay=False, path_type=Path)
_FILES = 2 * OPEN_STREAMS + 1000


@click.command(context_settings={"show_default": True})
@click.option("--part", "parts", type=click.Choice(list(PARTS)), multiple=True, default=list(PARTS))
@click.option(
    "--router", "routers", type=click.Choice(list(ROUTERS)), multiple=True, default=list(ROUTERS)
)
@click.option("--rounds", type=click.IntRange(min=1), default=18, help="Turns for each router.")
@click.option("--peers", type=_FOLDER, default=".venv-peers/bin", help="Holds their programs.")
@click.option("--out", type=_FOLDER, default="results/bench-overhead")
@click.option(
    "--release",
    type=click.Path(file_okay=False, exists=True, resolve_path=True, path_type=Path),
    help="A checkout of an earlier release, which runs a twin of each row of prefixgate's.",
)
def main(
    *,
    parts: Sequence[str],
    routers: Sequence[str],
    rounds: int,
    peers: Path,
    out: Path,
    release: Path | None,
) -> None:
    """Measures the CPU, latency and memory of prefixgate, smg and vllm-router."""
    if sys.platform != "linux":
        raise click.ClickException("it needs Linux, to hold each router to one core")
    if release and not (release / "src/prefixgate").is_dir():  # Python would run this one instead.
        raise click.ClickException(f"{release} is no checkout: it has no src/prefixgate")
    rows = [row for name, row in ROUTERS.items() if name in routers]
    figures: Figures = {}
    try:
        for row in rows:
            check_installed(Contender(row.label, row.command or ""), peers)
        if "memory" in parts:
            _allow_files(_FILES)
        out.mkdir(parents=True, exist_ok=True)
        interrupt_on_signals()
        with TemporaryDirectory(prefix="overhead-") as scratch:
            site = Site(peers, Path(scratch), Path(scratch, "tokenizer"), _set_a_core_aside())
            write_tokenizer(site.tokenizer)
            uvloop.run(_run(parts, Plan(site, rows, rounds, release), figures))
    except (BenchError, OSError) as error:
        raise click.ClickException(str(error)) from error
    finally:
        if figures:  # Also of a run that was cut short.
            text = f"{report(figures)}\n\nLoad average at the end: {os.getloadavg()[1]:.1f}.\n"
            (out / "report.md").write_text(text)
            click.echo(text, nl=False)


async def _run(parts: Sequence[str], plan: Plan, figures: Figures) -> None:
    for part in parts:
        began = monotonic()
        async for found in PARTS[part](plan):
            figures.update(found)
        click.echo(f"Measured {part} in {monotonic() - began:.0f} s.", err=True)


def _set_a_core_aside() -> int:
    """For the routers. The client and the engines keep the others, if there are any."""
    *others, last = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, others or [last])
    return last


def _allow_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < count:
        raise BenchError(f"the open streams need {count:,} files, but `ulimit -Hn` is {hard:,}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, count), hard))


if __name__ == "__main__":
    main()

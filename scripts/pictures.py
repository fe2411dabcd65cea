"""Draws the pictures of the manual: `python -m scripts.pictures --help`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import click
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch

from prefixgate.config.routing import RoutingSettings
from prefixgate.loadtest.simulator.engines import FleetSpec
from prefixgate.loadtest.simulator.run import IN_TIME, Contender, Scenario, Series
from prefixgate.loadtest.simulator.traces import read_trace
from prefixgate.loadtest.simulator.workload import coarsened
from prefixgate.replicas.progress_bars import Bar, shown

_FOLDER = Path(__file__).parents[1] / "docs/pictures"
_OURS = "#0072b2"
_ROUTERS: dict[str, tuple[Contender, str]] = {
    "prefixgate": (RoutingSettings(), _OURS),
    "llm-d": ("llm-d", "#cc79a7"),
    "Dynamo": ("dynamo", "#e69f00"),
    "smg": ("smg", "#009e73"),
    "vllm-router, kv_aware": ("vllm-router-kv", "#d55e00"),
}
_TIERS = FleetSpec(host_tokens=1_000_000, disk_tokens=30_000_000)
_FLEETS = {
    "Engines as shipped": (FleetSpec(), (36, 44, 52, 60)),
    "With host and disk tiers": (_TIERS, (90, 105, 120, 135)),
    "With tiers and speculation": (
        replace(_TIERS, tokens_per_step=2, drafts=4),
        (125, 140, 155, 170),
    ),
}

_Point = tuple[float, float]


@click.group()
@click.option("--folder", type=click.Path(file_okay=False, path_type=Path), default=_FOLDER)
@click.pass_context
def main(context: click.Context, folder: Path) -> None:
    """Draw one picture of the manual, into docs/pictures unless --folder names another place."""
    context.obj = folder


@main.command()
@click.argument("trace", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--seeds", type=click.IntRange(1), default=3, show_default=True)
@click.pass_obj
def capacity(folder: Path, trace: Path, seeds: int) -> None:
    """Simulate the agents of TRACE with each router, and draw the share in time against load."""
    workload = coarsened(read_trace(trace), 512)
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    panels = figure.subplots(1, len(_FLEETS), sharey=True)
    for axes, (title, (fleet, loads)) in zip(panels, _FLEETS.items(), strict=True):
        with shown(), Bar(title, len(_ROUTERS)) as bar:
            for name, (contender, colour) in _ROUTERS.items():
                series = Series(name, contender, Scenario(workload, loads[0], fleet), seeds)
                shares = [100 * series.at(load).in_time for load in loads]
                width = 2.6 if colour == _OURS else 1.3
                axes.plot(loads, shares, ".-", color=colour, linewidth=width, label=name)
                bar.done += 1
        axes.axhline(100 * IN_TIME, color="black", linestyle=":", linewidth=1)
        axes.set(title=title, xlabel="agents at once", xticks=loads, ylim=(60, 100))
        axes.grid(alpha=0.25)
    panels[0].set_ylabel("requests in time, %")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.suptitle(
        "Simulated: 8 replicas. A router's capacity is where it crosses the dotted line."
    )
    _save(figure, folder / "capacity.svg")


@main.command()
@click.pass_obj
def processes(folder: Path) -> None:
    """Draw the processes of one gateway, and what passes between them."""
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    axes = figure.subplots()
    axes.set(xlim=(0, 100), ylim=(0, 46))
    axes.axis("off")
    _box(axes, (21, 0.6), (32, 43.4), "", "#f3f7fb")
    _box(axes, (70, 0.6), (29, 43.4), "", "#f7f7f7")
    axes.text(37, 41.5, "One gateway: prefixgate serve", ha="center", weight="bold")
    axes.text(84.5, 41.5, "Each launched replica", ha="center", weight="bold")
    first = "A first process opens the ports,\nand starts and replaces these."
    axes.text(37, 2.6, first, ha="center", va="center", fontsize=9, style="italic")
    _box(axes, (1, 28), (11, 9), "Clients and\noperators", "white")
    _box(axes, (1, 7), (11, 9), "State store\non disk", "white")
    relays = "Relays, one or more\nhash prompts, carry replies,\nand write the token log"
    _box(axes, (24, 27), (26, 11), relays, "#d6e9f8")
    core = "The core\nchooses replicas, keeps quotas,\nand supervises the fleet"
    _box(axes, (24, 6), (26, 11), core, "#d6e9f8")
    _box(axes, (73, 27), (23, 11), "vLLM\nholds the model and\nits KV cache", "#fdebd0")
    _box(
        axes,
        (73, 6),
        (23, 11),
        "Shim\noutlives the gateway, so that\na new one can adopt vLLM",
        "white",
    )
    _arrow(axes, [(12.5, 32.5), (23.5, 32.5)], "API and\nadmin ports", (16.5, 35))
    _arrow(axes, [(23.5, 11.5), (12.5, 11.5)], "orders", (16.5, 13))
    _arrow(axes, [(50.5, 34), (72.5, 34)], "requests", (61.5, 35.5))
    _arrow(axes, [(27, 26.5), (27, 17.5)], "a prompt's hashes,\nto ask for a replica", (35, 22))
    _arrow(axes, [(72.5, 29), (50.5, 15)], "KV events\nand metrics", (59, 26))
    _arrow(axes, [(50.5, 10), (72.5, 10)], "starts and stops", (61.5, 11.5))
    _arrow(axes, [(84.5, 17.5), (84.5, 26.5)], "runs", (87.5, 22))
    _save(figure, folder / "processes.svg")


def _box(axes: Axes, corner: _Point, size: _Point, text: str, colour: str) -> None:
    axes.add_patch(FancyBboxPatch(corner, *size, "round,pad=0.4", fc=colour, ec="#555555"))
    middle = corner[0] + size[0] / 2, corner[1] + size[1] / 2
    axes.text(*middle, text, ha="center", va="center", linespacing=1.5)


def _arrow(axes: Axes, ends: Sequence[_Point], text: str, text_at: _Point) -> None:
    axes.annotate("", ends[1], ends[0], arrowprops={"arrowstyle": "-|>", "color": "black"})
    axes.text(*text_at, text, ha="center", va="center", fontsize=9)


def _save(figure: Figure, path: Path) -> None:
    """The same drawing always gives the same file, so that it shows no change in git."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.hashsalt": "prefixgate", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
    click.echo(path)


if __name__ == "__main__":
    main()

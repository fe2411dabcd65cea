"""Draws goodput, and the share served in time, against offered load."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.bench.report import OURS, Groups, unit
from benchmarks.bench.results import ENOUGH, Sweep

_COLOURS = {"prefixgate": "#0072b2", "vllm-router": "#d55e00", "smg": "#009e73"}
_DASHES = ("-", ":", "--", "-.", ":", "--")


def plot(groups: Groups, path: Path) -> None:
    figure = Figure(figsize=(4.2 * len(groups), 7), layout="constrained")
    columns = figure.subplots(2, len(groups), sharex="col", squeeze=False).T
    dashes = _dashes(groups)
    for (top, bottom), (workload, routers) in zip(columns, groups.items(), strict=True):
        _draw(top, bottom, routers, dashes)
        top.set(title=workload, ylabel="goodput (requests/s in time)", ylim=(0, None))
        bottom.set(xlabel=f"offered load ({unit(workload)})", ylabel="% in time", ylim=(40, 102))
        bottom.axhline(100 * ENOUGH, color="black", linewidth=0.7)
    figure.legend(*columns[0][0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.suptitle("Real routers over HTTP, on simulated engines (mean of the seeds)")
    figure.savefig(path, dpi=100)


def _dashes(groups: Groups) -> dict[str, str]:
    """By label, so that one legend serves every panel even where a router is missing."""
    labels = list(dict.fromkeys(label for routers in groups.values() for label in routers))
    return {label: _DASHES[position % len(_DASHES)] for position, label in enumerate(labels)}


def _draw(top: Axes, bottom: Axes, routers: dict[str, list[Sweep]], dashes: dict[str, str]) -> None:
    for label, sweeps in routers.items():
        program = sweeps[0].trial.contender.program
        style = f".{dashes[label]}"
        loads, goodput, in_time = zip(*_curve(sweeps), strict=True)
        for axes, values in ((top, goodput), (bottom, in_time)):
            width = 2.4 if label == OURS else 1.4
            axes.plot(loads, values, style, c=_COLOURS[program], lw=width, label=label)
            axes.grid(visible=True, alpha=0.25)


def _curve(sweeps: Sequence[Sweep]) -> list[tuple[float, float, float]]:
    """As far as all seeds went: a mean of the survivors alone would flatter."""
    return [
        (
            fmean(stage.load for stage in stages),
            fmean(stage.goodput / stage.seconds for stage in stages),
            fmean(100 * stage.in_time for stage in stages),
        )
        for stages in zip(*(sweep.stages for sweep in sweeps), strict=False)
    ]

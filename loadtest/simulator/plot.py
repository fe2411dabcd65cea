"""Curves of the share served in time against load, one panel for each workload."""

from pathlib import Path

from matplotlib.figure import Figure

from prefixgate.loadtest.simulator.run import Series
from prefixgate.loadtest.simulator.workload import LOAD_UNITS


def draw(series: list[Series], path: Path) -> None:
    workloads = list(dict.fromkeys(one.scenario.workload.name for one in series))
    labels = list(dict.fromkeys(map(_label, series)))
    figure = Figure(figsize=(5 * len(workloads), 4), layout="constrained")
    panels = dict(zip(workloads, figure.subplots(1, len(workloads), squeeze=False)[0], strict=True))
    for one in series:
        workload, loads = one.scenario.workload, sorted(one.results)
        shares = [100 * one.results[load].in_time for load in loads]
        colour = f"C{labels.index(_label(one))}"
        panels[workload.name].plot(loads, shares, marker=".", color=colour, label=_label(one))
        panels[workload.name].set_xlabel(LOAD_UNITS[type(workload)])
    for name, axes in panels.items():
        axes.axhline(90, color="grey", linestyle=":")
        axes.set(title=f"{name}, simulated", ylabel="served in time, %")
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    figure.savefig(path, dpi=100)


def _label(series: Series) -> str:
    fleet = series.scenario.fleet
    label = f"{series.name}, {fleet.replicas} replicas"
    if fleet.prefill_replicas:
        label += f" and {fleet.prefill_replicas} for prefill, {fleet.split}"
    return label

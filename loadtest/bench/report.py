"""The benchmark's tables, in Markdown."""

from collections.abc import Iterable, Sequence
from statistics import fmean, geometric_mean

from prefixgate.loadtest.bench.gateways import kept_table
from prefixgate.loadtest.bench.results import Sweep
from prefixgate.loadtest.client.table import markdown, percent

OURS = "prefixgate"
Groups = dict[str, dict[str, list[Sweep]]]  # By workload, then by the router's label.


def grouped(sweeps: Iterable[Sweep]) -> Groups:
    """Only those that count."""
    groups: Groups = {}
    for sweep in sweeps:
        if sweep.flaw is None:
            routers = groups.setdefault(sweep.trial.workload, {})
            routers.setdefault(sweep.trial.contender.label, []).append(sweep)
    return groups


def unit(workload: str) -> str:
    return "agents" if workload.startswith("agents") else "requests/s"


def capacity(sweeps: Sequence[Sweep]) -> float:
    return fmean(sweep.capacity for sweep in sweeps)


def report(sweeps: Sequence[Sweep]) -> str:
    groups = grouped(sweeps)
    head = ["Workload", "Router", "Capacity", "By seed", "Hit rate", "Simulator's"]
    rows = [
        [f"{workload} ({unit(workload)})", label, *_figures(runs)]
        for workload, routers in groups.items()
        for label, runs in routers.items()
    ]
    kept = kept_table([sweep for sweep in sweeps if sweep.flaw is None])
    parts = [markdown(head, rows), _ratios(groups), kept, _accuracy(groups), _validity(sweeps)]
    return "\n\n".join(filter(None, parts))


def _figures(runs: Sequence[Sweep]) -> list[str]:
    seeds = ", ".join(
        f"{run.trial.seed}: {run.capacity:.1f}{'' if run.bracketed else '*'}" for run in runs
    )
    measured = _mean(run.hit_rate for run in runs)
    predicted = _mean(run.predicted_hit_rate for run in runs)
    return [f"{capacity(runs):.1f}", seeds, percent(measured), percent(predicted)]


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _ratio(ours: Sequence[Sweep], theirs: Sequence[Sweep]) -> float | None:
    """Over the seeds that both have, since some seeds are harder than others."""
    pairs = [(a, b) for a in ours for b in theirs if a.trial.seed == b.trial.seed]
    return capacity([a for a, _ in pairs]) / capacity([b for _, b in pairs]) if pairs else None


def _ratios(groups: Groups) -> str | None:
    rows, ratios = [], []
    for workload, routers in groups.items():
        ours = routers.get(OURS, [])
        against = {
            label: ratio
            for label, runs in routers.items()
            if runs[0].trial.contender.program != OURS and (ratio := _ratio(ours, runs))
        }
        if against:
            best = min(against, key=against.__getitem__)
            ratios.append(against[best])
            rows.append([workload, best, f"{ratios[-1]:.2f}"])
    if not ratios:
        return None
    rows.append(["geometric mean", "", f"{geometric_mean(ratios):.2f}"])
    return markdown(["Workload", "Best peer", "prefixgate's capacity, against it"], rows)


def _accuracy(groups: Groups) -> str | None:
    rows = []
    for workload, routers in groups.items():
        for label, runs in routers.items():
            if found := [run.accuracy for run in runs if run.accuracy]:
                requests = sum(each.requests for each in found)
                block = sum(each.within_block for each in found) / requests
                share = sum(each.within_share for each in found) / requests
                rows.append([workload, label, f"{requests:,}", percent(block), percent(share)])
    head = ["Workload", "Router", "Requests", "Hits foreseen to a block", "To 5% of the prompt"]
    return markdown(head, rows) if rows else None


def _validity(sweeps: Sequence[Sweep]) -> str:
    counted = [sweep for sweep in sweeps if sweep.flaw is None]
    lines = [f"The engines were simulated. {len(counted)} of {len(sweeps)} trials count."]
    if counted:
        lines.append(
            "In their worst stage, 99% of requests were sent within "
            f"{1000 * max(sweep.sender_lateness_s for sweep in counted):.0f} ms, and an engine was "
            f"late {max(sweep.engine_late_share for sweep in counted):.1%} of the time."
        )
    if not all(sweep.bracketed for sweep in counted):
        lines.append("* The capacity lies outside the loads that were tried.")
    return "\n".join(lines)

"""The benchmark's tables, in Markdown."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean, geometric_mean

from benchmarks.bench.results import ENOUGH, Sweep
from prefixgate.loadtest.client.summary import Summary, markdown, percent

_HEAD = ["Workload", "Router", "Hit rate kept", "Goodput kept", "At the highest load"]

OURS = "prefixgate"
Groups = dict[str, dict[str, list[Sweep]]]  # By workload, then by the router's label.


# What several gateways, or relays, keep of the hit rate and goodput of one.


def kept_table(sweeps: Sequence[Sweep]) -> str | None:
    """Over the loads up to the last that one gateway, with the same seed, served in time."""
    pairs: dict[tuple[str, str], list[list[tuple[Summary, Summary]]]] = {}
    for several, one in _pairs(sweeps):
        served = max((n for n, s in enumerate(one.stages) if s.in_time >= ENOUGH), default=0)
        # A sweep that gave up sooner is taken to have served nothing at the higher loads.
        stages = [*several.stages, *[_NOTHING] * len(one.stages)]
        key = several.trial.workload, several.trial.contender.label
        pairs.setdefault(key, []).append(list(zip(stages, one.stages[: served + 1], strict=False)))
    rows = []
    for key, seeds in pairs.items():
        theirs, alone = zip(*(pair for stages in seeds for pair in stages), strict=True)
        highest = zip(*(stages[-1] for stages in seeds), strict=True)
        hits = _hit_rate(theirs) / _hit_rate(alone) if _hit_rate(alone) else None
        rows.append([*key, *map(percent, (hits, _goodput(theirs, alone), _goodput(*highest)))])
    return markdown(_HEAD, rows) if rows else None


def _pairs(sweeps: Sequence[Sweep]) -> Iterator[tuple[Sweep, Sweep]]:
    alone = {_setting(sweep): sweep for sweep in sweeps if _is_one(sweep)}
    for sweep in sweeps:
        if not _is_one(sweep) and (one := alone.get(_setting(sweep))):
            yield sweep, one


def _is_one(sweep: Sweep) -> bool:
    return sweep.trial.contender.gateways == sweep.trial.contender.workers == 1


def _setting(sweep: Sweep) -> tuple[object, ...]:
    trial = sweep.trial
    routing = repr(sorted(trial.contender.routing.items()))
    return trial.workload, trial.seed, trial.contender.program, routing


def _hit_rate(stages: Sequence[Summary]) -> float:
    hits = sum((stage.hit_rate or 0) * stage.requests for stage in stages)
    return hits / max(1, sum(stage.requests for stage in stages))


def _goodput(several: Sequence[Summary], one: Sequence[Summary]) -> float:
    return sum(stage.goodput for stage in several) / max(1, sum(stage.goodput for stage in one))


_NOTHING = Summary(0, 0, 0, 0, 0, None, None, None, None, None)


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

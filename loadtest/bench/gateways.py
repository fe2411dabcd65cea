"""What several gateways, or relays, keep of the hit rate and goodput of one."""

from collections.abc import Iterator, Sequence

from prefixgate.loadtest.bench.results import ENOUGH, Sweep
from prefixgate.loadtest.client.summary import Summary
from prefixgate.loadtest.client.table import markdown, percent

_HEAD = ["Workload", "Router", "Hit rate kept", "Goodput kept", "At the highest load"]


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

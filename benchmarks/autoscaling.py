"""Compares the autoscaler with other ways to size a fleet: `python -m benchmarks.autoscaling`.

Everything is simulated. The number of agents moves fivefold through a working day, and a replica
takes three minutes to start.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from math import ceil
from pathlib import Path
from random import Random
from statistics import fmean

import click

from prefixgate.config.routing import RoutingSettings
from prefixgate.loadtest.client.summary import markdown
from prefixgate.loadtest.simulator.builtin import BUILT_IN
from prefixgate.loadtest.simulator.elastic import (
    HOUR_S,
    TICK_S,
    Controller,
    ElasticRun,
    Usage,
    autoscaled,
    run_together,
)
from prefixgate.loadtest.simulator.engines import FleetSpec
from prefixgate.loadtest.simulator.run import Scenario, simulate
from prefixgate.loadtest.simulator.traces import read_trace
from prefixgate.loadtest.simulator.workload import Sessions, TraceError, coarsened

# The share of the most agents at each full hour. It moves evenly in between.
_DAY = [0.2] * 7 + [
    0.3,
    0.55,
    0.8,
    1,
    1,
    0.85,
    0.9,
    1,
    0.95,
    0.8,
    0.65,
    0.5,
    0.4,
    0.35,
    0.3,
    0.25,
    0.2,
]
_START_S = 180.0
_SHARE = 0.9
_BLOCK = 512
_MOST_REPLICAS = 32
_STEADY_HOURS = 3  # A fleet's capacity is measured over this long.
_HPA_TARGETS = (0.05, 0.1, 0.25, 0.5, 1, 2, 4)  # Each is a queue length for one replica.
_HPA_WINDOWS_S = (300, 1800)  # The first is Kubernetes' default for scaling down.
_HEAD = ("Fleet", "GPU hours", "Most GPUs", "Starts", "In time", "In the worst hour")


class Day:
    def __init__(self, workload: Sessions, peak: int, fleet: FleetSpec, seed: int) -> None:
        self._peak, self._seconds = peak, len(_DAY) * HOUR_S
        self._scenario = Scenario(
            replace(workload, duration_s=self._seconds), peak, fleet, seed=seed
        )
        self.capacity = cache(self._capacity)

    def agents(self, time: float, later_h: float = 0) -> float:
        hour, part = divmod((time / HOUR_S - later_h) % len(_DAY), 1)
        before, after = _DAY[int(hour) % len(_DAY)], _DAY[int(hour + 1) % len(_DAY)]
        return self._peak * (before + part * (after - before))

    def _capacity(self, replicas: int) -> int:
        """Find the most agents of whose requests so many replicas serve 90% in time."""
        workload = self._scenario.workload
        assert isinstance(workload, Sessions)
        steady = replace(
            self._scenario,
            workload=replace(workload, duration_s=_STEADY_HOURS * HOUR_S),
            fleet=replace(self._scenario.fleet, replicas=replicas),
        )

        def serves(agents: int) -> bool:
            return simulate(replace(steady, load=agents), RoutingSettings()).in_time >= _SHARE

        agents = self.capacity(replicas - 1) * replicas // (replicas - 1) if replicas > 1 else 1
        if serves(agents):
            while serves(agents + 1):
                agents += 1
            return agents
        return next((fewer for fewer in range(agents - 1, 0, -1) if serves(fewer)), 0)

    def fewest(self, agents: float) -> int:
        enough = (n for n in range(1, _MOST_REPLICAS) if self.capacity(n) >= round(agents))
        return next(enough, _MOST_REPLICAS)

    def run(
        self,
        controller: Callable[[list[ElasticRun]], Controller],
        later_h: tuple[float, ...] = (0,),
        replicas: int | None = None,
    ) -> list[Usage]:
        """Run a model for each offset. Each begins with a sixth as many replicas as agents."""
        runs = [
            ElasticRun(
                replace(self._scenario, seed=self._scenario.seed + 100 * number),
                partial(self.agents, later_h=hours),
                replicas or ceil(self.agents(0, hours) / 6),
                _START_S,
            )
            for number, hours in enumerate(later_h)
        ]
        run_together(runs, controller(runs), self._seconds)
        return [run.usage for run in runs]

    def knowing(self, runs: list[ElasticRun]) -> Controller:
        """Have the fewest replicas that serve the agents, and start each just in time."""
        return lambda now: runs[0].resize(
            self.fewest(max(self.agents(now), self.agents(now + _START_S)))
        )


def hpa(target: float, window_s: float, runs: list[ElasticRun]) -> Controller:
    """Kubernetes' rule for an average value, on a minute's mean of the requests that wait.

    It acts every 15 s, ignores an error within 10%, at most doubles the fleet or adds four, and
    shrinks to the highest recommendation of the last `window_s`.
    """
    [run] = runs
    lengths = deque[int](maxlen=int(60 / TICK_S))
    advice = deque([run.count], maxlen=int(window_s / 15))

    def control(now: float) -> None:
        lengths.append(run.queue_length)
        if now % 15 == 0:
            wanted = fmean(lengths) / target
            advice.append(run.count if abs(wanted / run.count - 1) <= 0.1 else ceil(wanted))
            most = min(max(2 * run.count, run.count + 4), _MOST_REPLICAS)
            kept = min(run.count, max(advice))
            run.resize(max(1, min(max(advice[-1], kept), most)))

    return control


def _row(name: str, usages: list[Usage], gpus: int | None = None) -> list[str]:
    row = [
        name,
        f"{sum(each.gpu_hours for each in usages):.1f}",
        str(gpus or sum(each.most_gpus for each in usages)),
        str(sum(each.starts for each in usages)),
        f"{fmean(each.share for each in usages):.1%}",
        f"{min(each.worst_hour for each in usages):.1%}",
    ]
    click.echo(" ".join(row), err=True)
    return row


def _holds(usages: list[Usage]) -> bool:
    return all(each.worst_hour >= _SHARE for each in usages)


def _ours(gpus: float = float("inf")) -> Callable[[list[ElasticRun]], Controller]:
    return partial(autoscaled, least=1, most=_MOST_REPLICAS, gpus=gpus)


def _autoscaler(day: Day) -> Iterator[list[str]]:
    yield _row("prefixgate", day.run(_ours()))


def _future(day: Day) -> Iterator[list[str]]:
    yield _row("knows the future", day.run(day.knowing))


def _hpas(day: Day) -> Iterator[list[str]]:
    """Raise the target until an hour falls short."""
    for window_s in _HPA_WINDOWS_S:
        for target in _HPA_TARGETS:
            usages = day.run(partial(hpa, target, window_s))
            yield _row(f"HPA, {target:g} waiting a replica, {window_s} s", usages)
            if not _holds(usages):
                break


def _three_models(day: Day) -> Iterator[list[str]]:
    """Find the least fixed share with which every hour holds, and then share 30% fewer GPUs."""
    offsets = (0, 8, 16)
    share = day.fewest(max(map(day.agents, range(0, 24 * HOUR_S, HOUR_S))))
    share = max(1, share - 1)  # The peak is short, so one fewer than it would need for good may do.
    while True:
        usages = day.run(lambda runs: lambda now: None, offsets, share)
        yield _row(f"three models, {share} GPUs each", usages)
        if _holds(usages) or share == _MOST_REPLICAS:
            break
        share += 1
    gpus = 3 * share * 7 // 10
    yield _row(f"three models that share {gpus} GPUs", day.run(_ours(gpus), offsets), gpus)


_PARTS = {"autoscaler": _autoscaler, "future": _future, "hpa": _hpas, "three": _three_models}


@click.command(context_settings={"show_default": True})
@click.option(
    "--trace",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Recorded sessions. Default: the built-in `agents`.",
)
@click.option("--peak", type=click.IntRange(5, 160), default=80, help="The most agents.")
@click.option("--host-tokens", type=click.IntRange(0), default=0, help="Each replica's host tier.")
@click.option("--seed", type=int, default=0)
@click.option("--only", "parts", multiple=True, type=click.Choice(list(_PARTS)))
def main(trace: Path | None, peak: int, host_tokens: int, seed: int, parts: tuple[str]) -> None:
    """Simulate a day under the autoscaler, a fleet that knows the future, and an HPA."""
    try:
        workload = coarsened(read_trace(trace) if trace else BUILT_IN["agents"](Random(0)), _BLOCK)
    except TraceError as error:
        raise click.UsageError(str(error)) from error
    if not isinstance(workload, Sessions):
        raise click.UsageError("--trace needs a trace of sessions")
    day = Day(workload, peak, FleetSpec(_MOST_REPLICAS, host_tokens=host_tokens), seed)
    click.echo(markdown(_HEAD, [row for part in parts or _PARTS for row in _PARTS[part](day)]))


if __name__ == "__main__":
    main()

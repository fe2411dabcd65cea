"""Compares prefixgate with other routers' rules on traces: `python -m benchmarks.study FOLDER`."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from random import Random
from statistics import geometric_mean

import click

from prefixgate.config.models import Targets
from prefixgate.config.routing import RoutingSettings
from prefixgate.loadtest.simulator.builtin import BUILT_IN
from prefixgate.loadtest.simulator.engines import FleetSpec
from prefixgate.loadtest.simulator.peers import PEERS, POOLED
from prefixgate.loadtest.simulator.result import Result
from prefixgate.loadtest.simulator.run import Contender, Scenario, Series, simulate
from prefixgate.loadtest.simulator.traces import read_trace
from prefixgate.loadtest.simulator.workload import TraceError

_LOADS = {"conversation_trace": (2.5,), "synthetic_trace": (2.3,), "agent_sessions": (56, 72)}
_FINALISTS = 4  # Every peer runs once at each load; the best few go on to the other runs.
_OURS = RoutingSettings()


class _Study:
    def __init__(self, folder: Path, seeds: int) -> None:
        self._seeds = seeds
        self._scenarios: list[Scenario] = []
        self._traces: list[Scenario] = []  # This has each trace at its first load.
        self._finalists: dict[str, list[str]] = {}
        self._series: dict[tuple[str, Contender], Series] = {}
        for name, loads in _LOADS.items():
            workload = read_trace(folder / f"{name}.jsonl.gz")
            self._scenarios += [Scenario(workload, load) for load in loads]
            self._traces.append(Scenario(workload, loads[0]))

    def goodput(self) -> Iterator[str]:
        yield from _head(
            "Trace,Load,Round robin,Best peer,prefixgate,Ratio,Pooled cache,"
            "Mean latency,Ratio,p99 first token"
        )
        gains, latencies = [], []
        for scenario in self._scenarios:
            ranked = _rank(scenario, PEERS)[:_FINALISTS]
            self._finalists.setdefault(scenario.workload.name, ranked)
            peers = {name: self._mean(scenario, name) for name in ranked}
            name = max(peers, key=lambda name: peers[name].goodput)
            ours, best = self._mean(scenario, _OURS), peers[name]
            quickest = min(peer.mean_latency_s for peer in peers.values())
            gains.append(ours.goodput / best.goodput)
            latencies.append(ours.mean_latency_s / quickest)
            yield _row(
                scenario.workload.name,
                f"{scenario.load:g}",
                f"{simulate(scenario, 'plain-round-robin').goodput:,.0f}",
                f"{best.goodput:,.0f} ({name})",
                f"{ours.goodput:,.0f}",
                f"{gains[-1]:.3f}",
                f"{simulate(scenario, POOLED).goodput:,.0f}",
                f"{ours.mean_latency_s:.2f} s / {quickest:.2f} s",
                f"{latencies[-1]:.3f}",
                f"{ours.p99_first_token_s:.1f} s / {best.p99_first_token_s:.1f} s",
            )
        gain, latency = (f"{geometric_mean(ratios):.3f}" for ratios in (gains, latencies))
        yield _row("Geometric mean", "", "", "", "", gain, "", "", latency, "")

    def conditions(self) -> Iterator[str]:
        yield from _head(",".join(["Condition", *_LOADS]))
        for name, fleet, load, pace in [
            ("Light load (40%)", FleetSpec(), 0.4, 1),
            ("Second engine model", FleetSpec(engine="roofline"), 1, 1),
            ("Sliding window", FleetSpec(sliding_window=True), 1, 1),
            ("10 times faster", FleetSpec(speed=10), 1, 10),
            ("100 times slower", FleetSpec(speed=0.01), 1, 0.01),
            ("Two replicas at a third of the speed", FleetSpec(slow_replicas=2), 0.75, 1),
        ]:
            limits = Targets(Targets().first_token_s / pace, Targets().per_token_s / pace)
            changed = [
                Scenario(s.workload, s.load * load, fleet, limits, 0, pace) for s in self._traces
            ]
            yield _row(name, *(_versus(s, self._finalists[s.workload.name]) for s in changed))
        yield _row("Saturated throughput, against `queue: off`", *map(_saturated, self._traces))

    def built_in(self) -> Iterator[str]:
        yield from _head("Built-in workload,Goodput against the best peer")
        for name, make in BUILT_IN.items():
            workload = make(Random(0))
            yield _row(name, _versus(Scenario(workload, workload.load), PEERS))

    def capacity(self) -> Iterator[str]:
        yield from _head("Trace,Best peer's capacity,prefixgate's,Ratio")
        for scenario in self._traces:
            found = {}
            contenders: list[Contender] = [*self._finalists[scenario.workload.name], _OURS]
            for contender in contenders:
                series = self._series[scenario.workload.name, contender]
                found[series.name] = series.sweep(scenario.load) or 0.0
            ours = found.pop("prefixgate")
            name = max(found, key=found.__getitem__)
            best = found[name]
            yield _row(
                scenario.workload.name, f"{best:.3g} ({name})", f"{ours:.3g}", f"{ours / best:.3f}"
            )

    def plot(self, path: Path) -> None:
        from prefixgate.loadtest.simulator.plot import draw  # matplotlib is optional.

        draw(list(self._series.values()), path)

    def _mean(self, scenario: Scenario, contender: Contender) -> Result:
        name = contender if isinstance(contender, str) else "prefixgate"
        series = Series(name, contender, scenario, self._seeds)
        return self._series.setdefault((scenario.workload.name, contender), series).at(
            scenario.load
        )


def _rank(scenario: Scenario, peers: Iterable[str]) -> list[str]:
    """Rank the peers, best first. Of rules that route alike at this load, only one is kept."""
    distinct = {simulate(scenario, name): name for name in peers}
    return [distinct[result] for result in sorted(distinct, key=lambda result: -result.goodput)]


def _versus(scenario: Scenario, peers: Iterable[str]) -> str:
    best = max(simulate(scenario, name).goodput for name in peers)
    return f"{simulate(scenario, _OURS).goodput / best:.3f}"


def _saturated(scenario: Scenario) -> str:
    doubled = replace(scenario, load=2 * scenario.load)
    on, off = (simulate(doubled, settings) for settings in (_OURS, RoutingSettings(queue="off")))
    return f"{on.tokens_per_s / off.tokens_per_s:.3f}"


def _head(headings: str) -> list[str]:
    names = headings.split(",")
    return ["", _row(*names), "|---" * len(names) + "|"]


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--seeds", type=click.IntRange(1, 100), default=3, show_default=True)
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path))
def main(folder: Path, seeds: int, plot: Path | None) -> None:
    """Compare the default settings with the peers' rules on the three traces in FOLDER."""
    try:
        study = _Study(folder, seeds)
    except TraceError as error:
        raise click.UsageError(str(error)) from error
    for table in (study.goodput, study.conditions, study.built_in, study.capacity):
        for line in table():
            click.echo(line)
    if plot:
        study.plot(plot)


if __name__ == "__main__":
    main()

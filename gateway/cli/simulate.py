"""`prefixgate simulate`: try settings, policies and fleet sizes on traffic, with no GPU."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, replace
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from random import Random
from typing import Any

import click
import msgspec
from rich import box
from rich.console import Console
from rich.table import Table

from prefixgate.config.errors import SettingsError
from prefixgate.config.loader import load_settings
from prefixgate.config.models import ModelSettings, Targets
from prefixgate.config.routing import RoutingSettings
from prefixgate.gateway.capacity.traffic import Traffic, read_traffic
from prefixgate.gateway.cli.engine_options import (
    Positive,
    engine_options,
    engines_of,
    fits,
    why_no_fit,
)
from prefixgate.loadtest.simulator.builtin import BUILT_IN
from prefixgate.loadtest.simulator.engines import FleetSpec
from prefixgate.loadtest.simulator.fit import Fit
from prefixgate.loadtest.simulator.peers import BASELINES
from prefixgate.loadtest.simulator.recorded import recorded
from prefixgate.loadtest.simulator.run import Contender, Scenario, Series
from prefixgate.loadtest.simulator.traces import read_trace
from prefixgate.loadtest.simulator.workload import (
    Recorded,
    TraceError,
    Workload,
    coarsened,
    threads_of,
)
from prefixgate.replicas.progress_bars import Bar
from prefixgate.replicas.wording import some
from prefixgate.routing.policies import load_policy

_MOST_COPIED = 5_000_000

_MOST_RATIOS = 6
_WORTH = 1.05  # A smaller gain is within what a seed changes.
_OPTIONS = (
    click.option(
        "--prefill-replicas",
        multiple=True,
        type=click.IntRange(0, 1024),
        help="Add this many prefill replicas to those of --replicas. Repeat it to compare. "
        "Default: as in the settings.",
    ),
    click.option(
        "--split",
        "splits",
        multiple=True,
        type=click.Choice(["auto", "always"]),
        help="Which prompts go to a prefill replica. Repeat it to compare. Default: as in the "
        "settings, or else auto.",
    ),
    click.option(
        "--best-split",
        is_flag=True,
        help="Try each way to divide the replicas into prefill replicas and decoders, and name "
        "the best.",
    ),
)

_FILE = click.Path(dir_okay=False, path_type=Path)
_HEADINGS = (
    "router,replicas,load,requests,in time,refused,hit rate,latency,p50 first,p99 first,"
    "turns an hour,worst wait"
)


def split_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def divisions(fleet: FleetSpec, options: dict[str, Any]) -> Iterator[FleetSpec]:
    for count in options["prefill_replicas"] or [fleet.prefill_replicas]:
        size = fleet.replicas + count
        shares = {size * n // (_MOST_RATIOS + 2) for n in range(_MOST_RATIOS + 1)}
        for prefill in sorted(shares) if options["best_split"] else [count]:
            for split in (prefill and options["splits"]) or [fleet.split]:
                yield replace(fleet, replicas=size - prefill, prefill_replicas=prefill, split=split)


def in_words(fleet: FleetSpec) -> str:
    if not fleet.prefill_replicas:
        return str(fleet.replicas)
    return f"{fleet.replicas} + {fleet.prefill_replicas} prefill, {fleet.split}"


def verdicts(series: list[Series]) -> Iterator[str]:
    """Give a verdict on each fleet that was tried both whole and divided."""
    for whole in series:
        size = whole.scenario.fleet.size
        divided = [
            each
            for each in series
            if each.name == whole.name
            if each.scenario.fleet.size == size and each.scenario.fleet.prefill_replicas
        ]
        if whole.scenario.fleet.prefill_replicas or not divided:
            continue
        best = max(divided, key=lambda each: each.capacity or 0)
        if not (whole.capacity and best.capacity):
            yield (
                f"On {size} replicas, no load was found at which to compare the splits. Try "
                "another --first-token-s or --per-token-s."
            )
            continue
        gain = best.capacity / whole.capacity
        yield (
            f"On {size} replicas a split {'pays' if gain >= _WORTH else 'does not pay'}: the best, "
            f"{in_words(best.scenario.fleet)}, has {gain:.2f} times the capacity of none."
        )


@click.command("simulate", context_settings={"show_default": True})
@click.argument("configs", nargs=-1, type=_FILE, metavar="[CONFIG]...")
@click.option(
    "--workload",
    type=click.Choice(list(BUILT_IN)),
    help="Use this built-in traffic. Default: chat.",
)
@click.option("--trace", type=_FILE, help="Use the traffic in this trace file.")
@click.option("--log", type=_FILE, help="Use the traffic in this token log.")
@click.option(
    "--fit",
    type=_FILE,
    help="Fit the engines' speeds to this token log. Default: the log of --log.",
)
@click.option("--model", help="The model to take from a log that has several.")
@click.option(
    "--policy",
    "policies",
    multiple=True,
    help="Use this routing policy, and not that of the settings. Repeat it to compare.",
)
@click.option(
    "--baseline",
    "baselines",
    multiple=True,
    type=click.Choice([*BASELINES, "all"]),
    help="Also run this other router's rule, with a perfect index. Repeat it to compare.",
)
@click.option(
    "--replicas",
    multiple=True,
    type=click.IntRange(1, 1024),
    help="The number of replicas. Repeat it to compare. Default: as in the settings, or else 8.",
)
@split_options
@click.option(
    "--transfer-speed",
    type=Positive(),
    default=1.0,
    help="Multiply the speed of transfers from prefill replicas, which is 25 GB/s, by this.",
)
@click.option(
    "--load",
    "loads",
    multiple=True,
    type=Positive(),
    help="For agents, the number of agents. For a token log, a multiple of its users. For other "
    "traffic, a multiple of its speed. Repeat it to compare.",
)
@click.option(
    "--capacity", is_flag=True, help="Search for the load at which 90% of the requests are in time."
)
@engine_options
@click.option(
    "--blind", is_flag=True, help="Let the baselines know nothing of the host and disk tiers."
)
@click.option(
    "--first-token-s",
    type=Positive(),
    default=5.0,
    help="The first token must come within this many seconds.",
)
@click.option(
    "--per-token-s",
    type=Positive(),
    default=0.05,
    help="Each later token may take this many seconds, on average.",
)
@click.option(
    "--block-tokens",
    type=click.IntRange(1),
    help="The tokens in one block. Larger blocks make the run quicker.",
)
@click.option(
    "--seeds",
    type=click.IntRange(1, 100),
    default=1,
    help="The number of runs to average, each with its own seed.",
)
@click.option(
    "--plot",
    type=_FILE,
    help="Draw the share in time against the load, into this .png, .svg or .pdf file.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(**options: Any) -> None:
    """Compare routing settings and fleet sizes on modelled engines.

    The gateway's real scheduler runs in simulated time, so no GPU is needed. Each CONFIG is a
    settings file, and the files are compared. With no CONFIG, --policy or --baseline, the default
    settings are compared with `round_robin`.
    """
    _check_plot(options["plot"])
    if not (options["configs"] or options["policies"] or options["baselines"]):
        options["policies"] = ("cost",) if options["best_split"] else ("cost", "round_robin")
    contenders = _contenders(
        *(options[key] for key in ("configs", "policies", "baselines", "model"))
    )
    options["capacity"] |= options["best_split"]
    try:
        logs = {
            path: _read(path, options["model"]) for path in {options["log"], options["fit"]} if path
        }
        seen = logs.get(options["log"])
        workload = _workload(options, seen)
        engines, fit = engines_of(options, logs.get(options["fit"]) or seen)
        if logs and fits(options) and fit is None:
            click.echo(f"The engines have their built-in speeds. {why_no_fit(options)}", err=True)
        workload = coarsened(workload, options["block_tokens"] or 1)
        loads = options["loads"] or (workload.load,)
        _check_loads(workload, loads)
        series = list(_plan(workload, engines, contenders, options))
        _run(series, loads, capacity=options["capacity"])
    except TraceError as error:
        raise SettingsError(str(error)) from error
    if options["as_json"]:
        rows = [_as_data(one, load) for load in loads for one in series]
        data = {"simulated": True, "workload": workload.name, "fit": fit and fit.as_data()}
        click.echo(json.dumps(data | {"logged_hit_rate": seen and seen.hit_rate, "runs": rows}))
    else:
        _print(workload, series, loads, capacity=options["capacity"])
        for line in _remarks(series if options["best_split"] else [], fit, seen):
            click.echo(line)
    if options["plot"]:
        _plot(series, options["plot"])


def _run(series: list[Series], loads: tuple[float, ...], *, capacity: bool) -> None:
    with Bar("", len(series)) as bar:
        for number, one in enumerate(series, start=1):
            bar.text = f"Trying {one.name} ({number} of {len(series)})"
            for load in loads:
                one.at(load)
            if capacity:
                one.sweep(loads[0])
            bar.done = number


def _check_loads(workload: Workload, loads: Iterable[float]) -> None:
    """A log's sessions are copied, so a load may leave none of them or make far too many."""
    if not isinstance(workload, Recorded):
        return
    requests, sessions = sum(map(len, threads_of(workload))), len(workload.sessions)
    for load in loads:
        if load * sessions < 1:
            raise click.UsageError(
                f"--load {load:g} leaves less than one of the log's {some(sessions, 'session')}"
            )
        if load > 1 and load * requests > _MOST_COPIED:
            raise click.UsageError(
                f"--load {load:g} makes over {_MOST_COPIED:,} requests of this log. For that "
                "many users, use `prefixgate plan --users`."
            )


def _remarks(splits: list[Series], fit: Fit | None, seen: Traffic | None) -> Iterator[str]:
    yield from verdicts(splits)
    if fit:
        yield fit.in_words()
    if seen and seen.hit_rate is not None:
        replicas = some(len(seen.replicas), "replica")
        yield f"The log's real hit rate: {seen.hit_rate:.1%}, on {replicas}."


def _contenders(
    configs: tuple[Path, ...],
    policies: tuple[str, ...],
    baselines: tuple[str, ...],
    model: str | None,
) -> dict[str, Contender]:
    files = {str(path): _routing(path, model) for path in configs}
    contenders: dict[str, Contender] = {}
    for label, settings in (files or {"": RoutingSettings()}).items():
        for policy in policies or (settings.policy,):
            load_policy(policy)
            name = f"{label}: {policy}" if label else policy
            contenders[name] = msgspec.structs.replace(settings, policy=policy)
    return contenders | {name: name for name in (BASELINES if "all" in baselines else baselines)}


def _routing(path: Path, model: str | None) -> RoutingSettings:
    """Return the routing settings, with the model's own overrides."""
    settings = load_settings(path)
    named = [entry for entry in settings.models if entry.name == model] or settings.models
    first, *others = map(settings.routing_for, named)
    if any(other != first for other in others):
        raise click.UsageError(
            f"the models in {path} differ in `routing`: keep one, or name it with --log and --model"
        )
    return first


def _stated(path: Path, model: str | None) -> FleetSpec | None:
    """Return the stated value, or None if it depends on the machine or on which model is meant."""
    models = load_settings(path).models
    named = [entry for entry in models if entry.name == model] or models
    first, *others = (
        FleetSpec(_count(entry), prefill_replicas=_count(entry.prefill_pool), split=split)
        for entry in named
        for split in [entry.prefill.split if entry.prefill else "auto"]
    )
    return first if first.replicas and all(other == first for other in others) else None


def _count(pool: ModelSettings | None) -> int:
    return (pool.most_replicas or 0) + len(pool.urls) if pool else 0


def _plan(
    workload: Workload,
    engines: FleetSpec,
    contenders: dict[str, Contender],
    options: dict[str, Any],
) -> Iterator[Series]:
    limits = Targets(options["first_token_s"], options["per_token_s"])
    stated = {str(path): _stated(path, options["model"]) for path in options["configs"]}
    usual = next(filter(None, stated.values()), FleetSpec())
    scenario = Scenario(workload, workload.load, limits=limits, blind=options["blind"])
    for replicas, (name, contender) in product(options["replicas"] or [None], contenders.items()):
        fleet = stated.get(name.rpartition(": ")[0]) or usual
        fleet = replace(
            engines,
            replicas=replicas or fleet.replicas,
            prefill_replicas=fleet.prefill_replicas,
            split=fleet.split,
            transfer_speed=options["transfer_speed"],
        )
        if options["best_split"] and fleet.size < 2:
            raise click.UsageError("--best-split needs at least 2 replicas to divide")
        fleets = divisions(fleet, options)
        if isinstance(contender, str):  # A baseline is one router, before replicas of one kind.
            fleets = (replace(f, replicas=f.size, prefill_replicas=0, split="auto") for f in fleets)
        for fleet in dict.fromkeys(fleets):
            each = replace(scenario, fleet=fleet)
            yield Series(name, contender, each, options["seeds"])


def _read(log: Path, model: str | None) -> Traffic:
    return read_traffic(log, model, lambda text: click.echo(f"warning: {text}", err=True))


def _workload(options: dict[str, Any], logged: Traffic | None) -> Workload:
    if sum(options[name] is not None for name in ("workload", "trace", "log")) > 1:
        raise click.UsageError("give only one of --workload, --trace and --log")
    if options["model"] and not (options["log"] or options["fit"]):
        raise click.UsageError("--model chooses among the models of a --log")
    if options["trace"]:
        with Bar("Reading the trace"):
            return read_trace(options["trace"])
    if logged:
        return recorded(logged.name, logged.requests)
    return BUILT_IN[options["workload"] or "chat"](Random(0))


def _as_data(series: Series, load: float) -> dict[str, Any]:
    result = series.at(load)
    return {
        "router": series.name,
        "replicas": series.scenario.fleet.replicas,
        "prefill_replicas": series.scenario.fleet.prefill_replicas,
        "split": series.scenario.fleet.split,
        "load": load,
        "in_time": result.in_time,
        **asdict(result),
        "capacity": series.capacity,
    }


def _print(
    workload: Workload, series: list[Series], loads: tuple[float, ...], *, capacity: bool
) -> None:
    table = Table(title=f"{workload.name}, simulated", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in _HEADINGS.split(",") + ["capacity"] * capacity:
        table.add_column(heading, justify="left" if heading == "router" else "right")
    for load in loads:
        for one in series:
            r = one.at(load)
            times = r.mean_latency_s, r.p50_first_token_s, r.p99_first_token_s
            cells = [one.name, in_words(one.scenario.fleet)]
            cells += [f"{load:g}", f"{r.requests:,.0f}"]
            cells += [f"{r.in_time:.1%}", f"{r.refused:,.0f}", f"{r.hit_rate:.1%}"]
            cells += [f"{seconds:.2f} s" for seconds in times]
            cells += [f"{r.turns_per_hour:,.0f}", f"{r.worst_session_wait_s:,.0f} s"]
            found = "not found" if one.capacity is None else f"{one.capacity:.3g}"
            table.add_row(*cells, *[found] * capacity)
    Console(width=200, markup=False, highlight=False).print(table)  # Figures are never cut short.


def _check_plot(path: Path | None) -> None:
    if path is None:
        return
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise click.UsageError("--plot needs a .png, .svg or .pdf file in a folder that exists")
    if find_spec("matplotlib") is None:
        raise click.UsageError("--plot needs matplotlib: pip install 'prefixgate[loadtest]'")


def _plot(series: list[Series], path: Path) -> None:
    from prefixgate.loadtest.simulator.plot import draw  # matplotlib is optional.

    try:
        draw(series, path)
    except OSError as error:
        raise SettingsError(f"{path} cannot be written: {error.strerror}") from error

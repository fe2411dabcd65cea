"""What an endless batch gets beside agents, and what it costs them.

The fleet's capacity is the number of agents at which 90% of their requests are in time. With the
agents at a share of that, the rest is spare: the batch is compared with the same rest of its speed
on an empty fleet.
"""

import asyncio
import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from random import Random
from statistics import fmean
from typing import Any, NamedTuple

import aiohttp
import click
import uvloop

from benchmarks.bench import plan
from benchmarks.bench.processes import interrupt_on_signals
from benchmarks.bench.small_fleet import MODEL, small_gateway
from prefixgate.config.routing import RoutingSettings
from prefixgate.loadtest.client.replayer import (
    ReplayTarget,
    load_workload,
    replaying,
    shrunk,
)
from prefixgate.loadtest.client.reply import CHAT, words
from prefixgate.loadtest.client.summary import markdown, percent, summarise
from prefixgate.loadtest.simulator.background import RunWithBatch, batch_lines
from prefixgate.loadtest.simulator.engines import FleetSpec
from prefixgate.loadtest.simulator.run import Scenario, Series, simulate
from prefixgate.loadtest.simulator.workload import Sessions, TraceCall, coarsened

_SHARES = (0.3, 0.7)
_PROMPT_TOKENS, _OUTPUT_TOKENS = 1500, 250  # These are the medians of the batch's lines.
_BLOCK = 512
_ALONE_S = 200.0  # A batch alone is as steady as it will get after this long.
_LINES_PER_S = 30  # No replica of the HTTP fleet finishes more, so the file never runs out.
_START_S = 120


class Row(NamedTuple):
    """The agents' figures without the batch and with it, and the batch's part of what is spare."""

    share: float
    agents: int
    requests: tuple[float, float]
    in_time: tuple[float, float]
    hit_rate: tuple[float, float]
    of_spare: float


@click.command(context_settings={"show_default": True})
@click.argument("name", metavar="WORKLOAD")
@click.option("--host-tokens", default=1_000_000, help="Each replica's host tier; 0 for none.")
@click.option("--capacity", type=float, help="In agents. Default: the simulator searches for it.")
@click.option("--seeds", default=3, help="In the simulator.")
@click.option("--http", "over_http", is_flag=True, help="Run gateways on simulated engines.")
@click.option("--seconds", default=600.0, help="Of each run over HTTP. They run side by side.")
def main(
    name: str, host_tokens: int, capacity: float | None, seeds: int, over_http: bool, seconds: float
) -> None:
    """Runs the agents of WORKLOAD, which is a trace of sessions or `agents`, beside a batch."""
    workload = load_workload(name, 0)
    if not isinstance(workload, Sessions):
        raise click.BadParameter("it must be a workload of sessions", param_hint="WORKLOAD")
    if over_http:
        interrupt_on_signals()
        fleet = FleetSpec(
            replicas=plan.REPLICAS,
            cache_tokens=plan.CACHE_TOKENS,
            speed=1 / plan.SHRINK,
            host_tokens=host_tokens // plan.SHRINK,
        )
        small = shrunk(coarsened(workload, _BLOCK), plan.SHRINK)
        scenario = Scenario(small, 0, fleet, plan.LIMITS)
    else:
        scenario = Scenario(coarsened(workload, _BLOCK), 0, FleetSpec(host_tokens=host_tokens))
    capacity = capacity or _capacity(scenario, seeds)
    click.echo(f"The fleet's capacity is {capacity:.1f} agents.")
    if over_http:
        rows = uvloop.run(_over_http(scenario, capacity, seconds))
    else:
        rows = list(simulated(scenario, capacity, seeds))
    click.echo(_table(rows))


def _capacity(scenario: Scenario, seeds: int) -> float:
    guess = scenario.fleet.replicas * (11 if scenario.fleet.host_tokens else 6)
    if found := Series("gateway", RoutingSettings(), scenario, seeds).sweep(guess):
        return found
    raise click.ClickException("No load has 90% of its requests in time. Give --capacity.")


def _table(rows: list[Row]) -> str:
    head = [
        "Load",
        "Agents",
        "Their requests",
        "In time",
        "Hit rate",
        "The batch's part of the spare",
    ]
    cells = [
        [
            *(f"{row.share:.0%}", str(row.agents), "{:,.0f} to {:,.0f}".format(*row.requests)),
            *(" to ".join(map(percent, pair)) for pair in (row.in_time, row.hit_rate)),
            f"{row.of_spare:.0%}",
        ]
        for row in rows
    ]
    return markdown(head, cells)


def _lines(seed: int, block: int, shrink: int = 1) -> Iterator[TraceCall]:
    return batch_lines(Random(seed), block, _PROMPT_TOKENS // shrink, _OUTPUT_TOKENS // shrink)


def simulated(scenario: Scenario, capacity: float, seeds: int) -> Iterator[Row]:
    settings, workload = RoutingSettings(), scenario.workload
    assert isinstance(workload, Sessions)
    empty = replace(scenario, workload=replace(workload, duration_s=_ALONE_S), load=0)
    alone = RunWithBatch(empty, settings, _lines(0, workload.block)).result().lines_per_s
    for share in _SHARES:
        agents = round(share * capacity)
        runs = [replace(scenario, load=agents, seed=seed) for seed in range(seeds)]
        beside = [
            RunWithBatch(it, settings, _lines(it.seed, workload.block)).result() for it in runs
        ]
        before, after = [simulate(run, settings) for run in runs], [it.online for it in beside]
        requests, in_time, hit_rate = (
            (fmean(getattr(it, name) for it in before), fmean(getattr(it, name) for it in after))
            for name in ("requests", "in_time", "hit_rate")
        )
        of_spare = fmean(it.lines_per_s for it in beside) / (alone * (1 - share))
        yield Row(share, agents, requests, in_time, hit_rate, of_spare)


class _Measured(NamedTuple):
    requests: int
    in_time: float
    hit_rate: float
    lines_per_s: float


async def _over_http(scenario: Scenario, capacity: float, seconds: float) -> list[Row]:
    loads = [round(share * capacity) for share in _SHARES]
    cases = [(0, True), *((agents, batch) for agents in loads for batch in (False, True))]
    found = await asyncio.gather(*(_measure(scenario, *case, seconds) for case in cases))
    return [
        Row(
            share=share,
            agents=agents,
            requests=(before.requests, after.requests),
            in_time=(before.in_time, after.in_time),
            hit_rate=(before.hit_rate, after.hit_rate),
            of_spare=after.lines_per_s / (found[0].lines_per_s * (1 - share)),
        )
        for share, agents, before, after in zip(
            _SHARES, loads, found[1::2], found[2::2], strict=True
        )
    ]


async def _measure(scenario: Scenario, agents: int, batch: bool, seconds: float) -> _Measured:
    """The agents join during a first stage, which is not measured."""
    assert isinstance(scenario.workload, Sessions)
    async with (
        small_gateway(scenario.fleet) as url,
        aiohttp.ClientSession(url, raise_for_status=True, headers={"Connection": "close"}) as http,
        replaying(ReplayTarget(url, MODEL), scenario.workload, seed=0) as replayer,
    ):

        async def stage(length_s: float) -> Any:
            return await (
                replayer.stage(agents, length_s) if agents else asyncio.sleep(length_s, [])
            )

        async def lines_done() -> int:
            async with http.get("/v1/batches") as reply:
                return sum(it["request_counts"]["completed"] for it in (await reply.json())["data"])

        if batch:
            await _start_batch(http, int(_LINES_PER_S * plan.REPLICAS * (1.3 * seconds + 30)))
        await stage(seconds / 4)
        before, samples = await lines_done(), await stage(seconds)
        lines = await lines_done() - before
        await replayer.finish(_START_S)
    summary = summarise(samples, agents, seconds, plan.LIMITS)
    return _Measured(summary.requests, summary.in_time, summary.hit_rate or 0, lines / seconds)


async def _start_batch(http: aiohttp.ClientSession, count: int) -> None:
    def line(number: int, asked: TraceCall) -> str:
        messages = [{"role": "user", "content": words(f"line {number}", asked.prompt_tokens)}]
        body = {"messages": messages, "max_tokens": asked.output_tokens, "ignore_eos": True}
        return json.dumps({"custom_id": str(number), "method": "POST", "url": CHAT, "body": body})

    def content() -> bytes:
        calls = islice(_lines(0, _BLOCK, plan.SHRINK), count)
        return "\n".join(line(*each) for each in enumerate(calls)).encode()

    form = aiohttp.FormData({"purpose": "batch"})
    form.add_field("file", await asyncio.to_thread(content), filename="batch.jsonl")
    async with http.post("/v1/files", data=form) as reply:
        file = await reply.json()
    asked = {"input_file_id": file["id"], "endpoint": CHAT, "completion_window": "24h"}
    (await http.post("/v1/batches", json=asked)).release()


if __name__ == "__main__":
    main()

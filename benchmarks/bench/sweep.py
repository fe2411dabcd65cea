"""Runs one trial: raises the load until the router can no longer serve it in time."""

import asyncio
import json
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import uvloop
from xxhash import xxh3_64_intdigest

from benchmarks.bench import plan
from benchmarks.bench.engines import SIMULATED, Launch, started_engines
from benchmarks.bench.plan import LIMITS, Trial
from benchmarks.bench.processes import metric
from benchmarks.bench.results import ENOUGH, Sweep, read_accuracy
from benchmarks.bench.routers import Backend, cluster_sections, started_router
from prefixgate.config.routing import RoutingSettings
from prefixgate.loadtest.client.replayer import ReplayTarget, load_workload, replaying, shrunk
from prefixgate.loadtest.client.summary import Sample, hit_rate, summarise
from prefixgate.loadtest.simulator.engines import FleetSpec
from prefixgate.loadtest.simulator.run import Scenario, simulate
from prefixgate.loadtest.simulator.workload import Sessions, Timeline, Trace, chained

_HOPELESS = 0.7  # A stage that serves less than this share in time ends the sweep.
_DRAIN_S = 15.0
_ENGINES = Launch(
    SIMULATED,
    "simulated",
    plan.REPLICAS,
    [
        *("--sim-speed", str(1 / plan.SHRINK), "--sim-cache-tokens", str(plan.CACHE_TOKENS)),
        *("--block-size", str(plan.BLOCK_SIZE), "--max-num-batched-tokens", str(plan.STEP_TOKENS)),
    ],
    {},
)


# The hit rate that the fleet simulator gives for the requests that a trial sent.


def predicted_hit_rate(samples: Sequence[Sample], block: int, trial: plan.Trial) -> float | None:
    """None for a router that the simulator does not model."""
    contender = trial.contender
    modelled: RoutingSettings | str | None = contender.rule
    if contender.program == "prefixgate":
        modelled = msgspec.convert(contender.routing, RoutingSettings)
    if modelled is None or not samples:
        return None
    start = samples[0].reply.sent_at
    calls = [
        replace(
            sample.call,
            time=max(0.0, sample.reply.sent_at - start),
            # Only the prompt: over HTTP the engine writes a reply of its own, which is not reused.
            keys=chained(
                sample.call.keys[: sample.call.prompt_tokens // block],
                xxh3_64_intdigest(sample.salt.encode()),
            ),
        )
        for sample in samples
    ]
    fleet = FleetSpec(
        trial.engines,
        plan.CACHE_TOKENS,
        speed=1 / plan.SHRINK,
        host_tokens=trial.host_tokens,
        step_tokens=plan.STEP_TOKENS,
    )
    scenario = Scenario(Timeline("sent", block, calls), 1, fleet)
    return simulate(scenario, modelled).hit_rate


@dataclass(frozen=True, slots=True)
class _Stage:
    load: float
    samples: list[Sample]
    engine_late_share: float


def run_sweep(
    trial: Trial, peers: Path, folder: Path, starting: AbstractContextManager[object]
) -> Sweep:
    """`starting` is held while programs start, which takes more CPU than anything after."""
    contender = trial.contender
    with ExitStack() as stack:
        with starting:
            workload = shrunk(load_workload(trial.traffic, trial.seed), plan.SHRINK)
            urls = stack.enter_context(
                started_engines(engines_for(trial), folder, tcp_events=contender.needs_tcp_events)
            )
            backend = Backend(_ENGINES.model, urls, plan.BLOCK_SIZE, "sim")
            first, *others = cluster_sections(contender.gateways)
            router = stack.enter_context(started_router(contender, backend, peers, folder, first))
            more_urls = []
            for number, cluster in enumerate(others, 1):
                (own := folder / f"gateway-{number}").mkdir()
                another = started_router(contender, backend, peers, own, cluster)
                more_urls.append(stack.enter_context(another).url)
        target = ReplayTarget(router.url, _ENGINES.model, more_urls=tuple(more_urls))
        warm_up, *stages = uvloop.run(_climb(trial, workload, target, urls))
        blind_share = router.blind_share()
    summaries = [
        summarise(stage.samples, _offered(workload, stage.load), trial.stage_s, LIMITS)
        for stage in stages
    ]
    served = max((n for n, each in enumerate(summaries) if each.in_time >= ENOUGH), default=0)
    compared = [sample for stage in (warm_up, *stages[: served + 1]) for sample in stage.samples]
    predicted = predicted_hit_rate(compared, workload.block, trial)
    accuracy = read_accuracy(router.token_log, len(compared) // contender.gateways, plan.BLOCK_SIZE)
    return Sweep(
        trial,
        summaries,
        hit_rate(compared),
        predicted,
        accuracy,
        max(stage.engine_late_share for stage in stages),
        blind_share,
    )


def engines_for(trial: Trial) -> Launch:
    ranks = trial.contender.ranks
    args = [*_ENGINES.args, "--data-parallel-size", str(ranks)]
    launch = replace(_ENGINES, count=trial.engines // ranks, args=args)
    if not trial.host_tokens:
        return launch
    size = {"cpu_bytes_to_use": trial.host_tokens}
    tier = {"kv_connector": "OffloadingConnector", "kv_connector_extra_config": size}
    flags = "--sim-token-bytes", "1", "--kv-transfer-config", json.dumps(tier)
    return replace(launch, args=[*args, *flags])


async def _climb(
    trial: Trial, workload: Trace, target: ReplayTarget, engines: list[str]
) -> list[_Stage]:
    """The first stage only warms the caches, at the load of the second."""
    stages: list[_Stage] = []
    late_before = await asyncio.to_thread(late_s, engines)
    async with replaying(target, workload, trial.seed) as replayer:
        for load in (trial.loads[0], *trial.loads):
            samples = await replayer.stage(load, trial.stage_s)
            late = await asyncio.to_thread(late_s, engines)
            worst = max(after - before for before, after in zip(late_before, late, strict=True))
            stages.append(_Stage(load, samples, worst / trial.stage_s))
            late_before = late
            if len(stages) > 2 and _is_hopeless(samples, time.monotonic()):
                break
        await replayer.finish(_DRAIN_S)
    return stages


def late_s(engines: list[str]) -> list[float]:
    return [metric(f"{url}/metrics", "sim:late_seconds_total") for url in engines]


def _is_hopeless(samples: Sequence[Sample], now: float) -> bool:
    decided = [s for s in samples if s.served or now - s.reply.sent_at > s.allowed_s(LIMITS)]
    return sum(sample.in_time(LIMITS) for sample in decided) < _HOPELESS * len(decided)


def _offered(workload: Trace, load: float) -> float:
    """Agents, or requests a second."""
    if isinstance(workload, Sessions):
        return load
    return load * len(workload.calls) / workload.calls[-1].time

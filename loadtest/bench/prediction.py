"""The hit rate that the fleet simulator gives for the requests that a trial sent."""

from collections.abc import Sequence
from dataclasses import replace
from random import Random

import msgspec
from xxhash import xxh3_64_intdigest

from prefixgate.config.routing import RoutingSettings
from prefixgate.loadtest.bench import plan
from prefixgate.loadtest.client.summary import Sample
from prefixgate.loadtest.simulator.engines import Fleet
from prefixgate.loadtest.simulator.run import Scenario, simulate
from prefixgate.loadtest.simulator.workload import Timeline, chained
from prefixgate.replicas.sim.engine import EngineConfig


class _Fleet(Fleet):
    def config(self, replica: int, block: int, rng: Random) -> EngineConfig:
        return replace(super().config(replica, block, rng), step_tokens=plan.STEP_TOKENS)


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
    fleet = _Fleet(
        trial.engines, plan.CACHE_TOKENS, speed=1 / plan.SHRINK, host_tokens=trial.host_tokens
    )
    scenario = Scenario(Timeline("sent", block, calls), 1, fleet, gateways=contender.gateways)
    return simulate(scenario, modelled).hit_rate

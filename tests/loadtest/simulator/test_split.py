"""Prefill replicas in the fleet simulator, and so the decision that the gateway makes."""

import json
from dataclasses import replace
from random import Random

import pytest
from click.testing import CliRunner

from prefixgate.config.models import Targets
from prefixgate.config.routing import RoutingSettings
from prefixgate.gateway.cli.main import main
from prefixgate.loadtest.simulator.builtin import BUILT_IN
from prefixgate.loadtest.simulator.engines import FleetSpec
from prefixgate.loadtest.simulator.run import Scenario, simulate
from prefixgate.loadtest.simulator.workload import Timeline, TraceCall, chained, coarsened

DEFAULTS = RoutingSettings()
TIGHT = Targets(per_token_s=0.015)


def short(name, calls=300):
    workload = BUILT_IN[name](Random(0))
    return coarsened(replace(workload, calls=workload.calls[:calls]), 512)


def test_a_split_request_takes_the_prefill_the_transfer_and_one_more_step():
    workload = Timeline("one", 64, [TraceCall(0, chained(range(15)), 1000, 11)])
    alone, split = (
        simulate(Scenario(workload, 1, FleetSpec(1, prefill_replicas=n)), DEFAULTS) for n in (0, 1)
    )
    assert (alone.split_share, split.split_share, split.requests) == (0, 1, 1)
    extra_s = split.p50_first_token_s - alone.p50_first_token_s
    assert extra_s == pytest.approx(999 * 5.2e-6 + 7e-3, rel=0.02)


def test_a_split_wins_on_long_prompts_with_a_tight_limit_per_token():
    whole, split = (
        simulate(Scenario(short("unique"), 1.1, fleet, TIGHT), DEFAULTS)
        for fleet in (FleetSpec(8), FleetSpec(3, prefill_replicas=5))
    )
    assert whole.in_time < 0.8 < 0.95 < split.in_time


def test_a_link_that_is_slower_than_computing_is_left_alone():
    fleet = FleetSpec(4, prefill_replicas=4, transfer_speed=0.01)
    auto, always = (
        simulate(Scenario(short("unique"), 0.2, replace(fleet, split=split)), DEFAULTS)
        for split in ("auto", "always")
    )
    assert auto.split_share < 0.2 < always.split_share
    assert auto.goodput > 1.2 * always.goodput


@pytest.mark.parametrize("seed", range(4))
def test_every_request_ends_once_however_small_the_queues(seed):
    rng = Random(seed)
    fleet = FleetSpec(
        rng.randint(1, 3), prefill_replicas=rng.randint(1, 2), host_tokens=seed * 10**5
    )
    fleet = replace(fleet, split=rng.choice(["auto", "always"]), cache_tokens=120_000)
    settings = RoutingSettings(max_queue=rng.choice([2, 50]), queue_timeout_s=2)
    scenario = Scenario(short("rag", 120), 2, fleet, seed=seed)
    result = simulate(scenario, settings)
    assert result.requests == 120
    assert 0 < result.split_share <= 1


def test_the_command_finds_whether_a_split_pays_and_takes_the_pools_from_settings(tmp_path):
    def run(*words):
        trace = "--trace", tmp_path / "t.jsonl", "--per-token-s", 0.012
        return CliRunner().invoke(main, ["simulate", *map(str, (*trace, *words))]).output

    calls = (
        {"timestamp": 600 * n, "input_length": 8192, "output_length": 100}
        | {"hash_ids": [*range(16 * n, 16 * n + 16)]}
        for n in range(40)
    )
    (tmp_path / "t.jsonl").write_text("".join(json.dumps(call) + "\n" for call in calls))
    assert "On 2 replicas a split pays: the best, 1 + 1 prefill" in run(
        "--replicas", 2, "--best-split"
    )
    assert "needs at least 2 replicas" in run("--replicas", 1, "--best-split")

    model = {"name": "m", "replicas": 3, "prefill": {"replicas": 2, "split": "always"}}
    (tmp_path / "s.yaml").write_text(json.dumps({"models": [model]}))
    runs = json.loads(run(tmp_path / "s.yaml", "--baseline", "smg", "--json"))["runs"]
    shown = [(each["replicas"], each["prefill_replicas"], each["split_share"]) for each in runs]
    assert shown == [(3, 2, 1), (5, 0, 0)]

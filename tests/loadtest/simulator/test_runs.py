from dataclasses import replace
from random import Random

import pytest

from prefixgate.config.models import Targets
from prefixgate.config.routing import RoutingSettings
from prefixgate.loadtest.simulator.builtin import BUILT_IN
from prefixgate.loadtest.simulator.engines import FleetSpec, SimReplica
from prefixgate.loadtest.simulator.peers import BASELINES, View
from prefixgate.loadtest.simulator.result import Tally
from prefixgate.loadtest.simulator.run import Scenario, Series, simulate
from prefixgate.loadtest.simulator.workload import Sessions, Timeline, TraceCall, chained
from prefixgate.replicas.sim.engine import EngineConfig, SimEngine


def _short(name, calls=250):
    workload = BUILT_IN[name](Random(0))
    if isinstance(workload, Sessions):
        return replace(workload, duration_s=40)
    return replace(workload, calls=workload.calls[:calls])


def _conversations(streamed):
    """Sixteen at a time take turns at random; each turn repeats the reply to the one before."""
    rng, calls, chats = Random(0), [], {}
    for number in range(400):
        slot = rng.randrange(16)
        keys, tokens = chats.pop(slot, None) or (chained(range(400), number), 0)
        tokens, output = tokens + rng.randrange(200, 500), rng.randrange(20, 120)
        calls.append(TraceCall(number, keys[: (tokens + output) // 16], tokens, output, streamed))
        if tokens < 3000:
            chats[slot] = keys, tokens + output
    return Timeline("conversations", 16, calls)


@pytest.mark.parametrize("contender", [RoutingSettings(), "llm-d"])
def test_a_lone_request_takes_what_the_step_formula_says(contender):
    workload = Timeline("one", 64, [TraceCall(0, chained(range(15)), 1000, 11)])
    result = simulate(Scenario(workload, 1), contender)
    first = 7e-3 + 20e-6 + 1000 * (32e-6 + 1.2e-9 * 500)
    assert result.p50_first_token_s == pytest.approx(first)
    assert result.mean_latency_s == pytest.approx(first + 10 * (7.02e-3 + 47e-9 * 1005.5))
    assert simulate(Scenario(workload, 1, limits=Targets(0.03, 1)), contender).goodput == 0
    assert simulate(Scenario(workload, 1, limits=Targets(1, 0.007)), contender).goodput == 0


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_seed_fixes_the_result(name):
    scenario = Scenario(_short(name, 40), 4, FleetSpec(2, engine="roofline", sliding_window=True))
    first, second = (simulate(scenario, RoutingSettings()) for _ in range(2))
    assert first == second
    assert first.requests > 10


def test_refusals_and_time_in_the_queue_count_against_goodput():
    workload = Timeline(
        "burst", 64, [TraceCall(0, chained(range(1000), n), 64_000, 1) for n in range(6)]
    )
    result = simulate(Scenario(workload, 1, FleetSpec(1)), RoutingSettings(max_queue=2))
    assert (result.requests, result.refused, result.goodput) == (6, 3, 1)


def test_cost_serves_more_than_round_robin_where_prefixes_repeat():
    scenario = Scenario(_short("rag", 400), 0.6, FleetSpec(4))
    cost, turns = simulate(scenario, RoutingSettings()), simulate(scenario, "plain-round-robin")
    assert cost.hit_rate > 1.5 * turns.hit_rate
    assert cost.goodput > 1.2 * turns.goodput


def test_a_hot_prefix_is_spread():
    result = simulate(Scenario(_short("hot"), 0.05, FleetSpec(4)), RoutingSettings())
    assert result.busiest_share < 0.35
    assert result.hit_rate > 0.6


def test_a_sliding_window_hits_only_where_a_window_was_kept():
    calls = [TraceCall(n, chained([*range(100), *[n + 1000] * 20]), 7680, 1) for n in range(3)]
    scenario = Scenario(Timeline("forks", 64, calls), 1, FleetSpec(1))
    windowed = replace(scenario, fleet=FleetSpec(1, sliding_window=True))
    assert simulate(scenario, "smg").hit_rate == pytest.approx(2 * 100 / 360)
    assert simulate(windowed, "smg").hit_rate == pytest.approx(100 / 360)


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("hashing", ["token", "string"])
def test_under_eviction_events_keep_the_expected_hits_true(monkeypatch, hashing, streamed):
    served, note = [], Tally.served
    monkeypatch.setattr(Tally, "served", lambda *args: served.append(args[1]) or note(*args))
    scenario = Scenario(_conversations(streamed), 1, FleetSpec(2, cache_tokens=9000))
    result = simulate(scenario, RoutingSettings(hashing=hashing))
    errors = [(abs(r.cached_tokens - r.tag.expected_cached), r.prompt_tokens) for r in served]
    assert 0.3 < result.hit_rate < 0.7  # With no eviction it would be 0.8.
    if hashing == "token":
        assert sum(error <= 16 for error, _ in errors) >= 0.99 * len(errors)
    else:
        assert sum(error <= 0.05 * prompt for error, prompt in errors) >= 0.95 * len(errors)


@pytest.mark.parametrize("start", [0.8, 2])
def test_capacity_is_where_nine_in_ten_are_in_time(start):
    series = Series("", "dynamo", Scenario(_short("unique", 120), 1, FleetSpec(4)), seeds=1)
    capacity = series.sweep(start / 2)
    assert series.at(capacity / 1.3).in_time > 0.9 > series.at(capacity * 1.3).in_time


# Each replica: load, matched share of a 1,000-token prompt, tokens queued.
@pytest.mark.parametrize(
    ("rule", "replicas", "chosen"),
    [
        ("vllm-router", [(64, 0.31, 0), (0, 0, 0)], 0),
        ("vllm-router", [(65, 0.9, 0), (0, 0, 0)], 1),
        ("vllm-router", [(1, 0.3, 0), (0, 0, 0)], 1),
        ("smg", [(128, 0.9, 0), (0, 0, 0)], 0),
        ("smg", [(130, 0.9, 0), (0, 0, 0)], 1),
        ("smg-events", [(1, 0.1, 0), (0, 0, 0)], 0),
        ("vllm-router-kv", [(3, 0.8, 0), (0, 0, 0)], 0),
        ("vllm-router-kv", [(3, 0.8, 100), (0, 0, 0)], 1),
        ("llm-d", [(9, 0.8, 286_000), (0, 0, 0)], 0),
        ("llm-d", [(9, 0.8, 287_000), (0, 0, 0)], 1),
        ("llm-d", [(9, 0.7, 800), (0, 0, 0)], 1),
        ("llm-d-blend", [(0, 0, 0), (9, 0.1, 900)], 1),
        ("dynamo", [(1, 0.9, 0), (0, 0, 0)], 1),
        ("aibrix", [(8, 0.1, 0), (0, 0, 0)], 0),
        ("aibrix", [(9, 0.9, 0), (0, 0, 0)], 1),
        ("aibrix", [(8, 0.9, 0), (1, 0.1, 0), (0, 0, 0)], 1),
        ("production-stack", [(0, 0, 0), (999, 0.1, 0)], 1),
        ("smg-least-load", [(0, 0.9, 10), (5, 0, 0)], 1),
    ],
)
def test_the_peers_rules_turn_at_their_published_thresholds(rule, replicas, chosen):
    views = [
        View(
            SimReplica(n, SimEngine(EngineConfig()), None),
            load,
            1000 * load,
            queued,
            0,
            hit,
            round(1000 * (1 - hit)),
        )
        for n, (load, hit, queued) in enumerate(replicas)
    ]
    assert BASELINES[rule](views).replica.number == chosen


def test_an_engine_waits_while_the_others_fill_a_pooled_cache():
    calls = [TraceCall(0.01 * n, chained(range(15), n), 1000, 50) for n in range(6)]
    fleet = FleetSpec(3, cache_tokens=1100)
    whole = [TraceCall(0, chained(range(15), 9), 1000, 80), *calls]
    result = simulate(Scenario(Timeline("full", 64, whole * 3), 1, fleet), "pooled-cache")
    assert (result.requests, result.refused) == (21, 0)

"""Replicas wanted, and the decisions that follow from them."""

from dataclasses import replace
from math import inf, isfinite
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefixgate.config.models import Targets
from prefixgate.loadtest.simulator.builtin import BUILT_IN
from prefixgate.loadtest.simulator.elastic import ElasticRun, autoscaled, run_together
from prefixgate.loadtest.simulator.engines import FleetSpec
from prefixgate.loadtest.simulator.run import Scenario
from prefixgate.loadtest.simulator.workload import coarsened
from prefixgate.routing.autoscaler import Autoscaler, by_need, donors
from prefixgate.routing.demand import Load, LoadMeter, Totals, engines_wanted
from prefixgate.routing.profile import EngineProfile


def load(per_s=10, work=2000, output=200, context=4000, cold=None, **fields):
    """A minute of like requests, with enough of them running that no engine would be spare."""
    count = per_s * 60
    totals = Totals(
        arrived=count,
        ended=count,
        ran_s=6000,
        worked_s=fields.pop("worked_s", 6000),
        waited_s=fields.pop("waited_s", 0),
        work=count * work,
        work_squared=count * work**2,
        cold_work=count * (cold or work),
        output=count * output,
        context=count * output * context,
    )
    return Load(seconds=60, totals=totals, **fields)


AGENTS = {"per_s": 1, "cold": 150_000, "sessions": 60, "working_set": 4e6}


@pytest.mark.parametrize(
    ("traffic", "profile", "targets", "replicas", "why"),
    [
        ({"per_s": 0.1}, {}, Targets(), 1, "0.1 requests a second"),
        ({"per_s": 40}, {}, Targets(), 6, "each token within 0.05 s"),
        ({"per_s": 40}, {}, Targets(5, 0.015), 13, "each token within 0.015 s"),
        ({"per_s": 40}, {}, Targets(5, 0.001), 9, "No number would meet"),
        ({}, {"max_sequences": 4}, Targets(), 7, "sequence slots"),
        ({}, {"cache_tokens": 20_000}, Targets(), 6, "memory"),
        ({"per_s": 2, "work": 60_000}, {}, Targets(), 9, "first tokens within 5 s"),
        (AGENTS, {}, Targets(), 10, "60 sessions have a working set of 4,000,000"),
        (AGENTS, {"host_tokens": 2_000_000}, Targets(), 3, "caches 2,000,000"),
        (AGENTS, {"disk_tokens": 30_000_000}, Targets(), 1, "requests a second"),
        (AGENTS | {"cold": 4000}, {}, Targets(), 1, "working set"),
        (
            {"per_s": 1, "waited_s": 600, "waiting": 5, "running": 10},
            {},
            Targets(),
            3,
            "5 requests",
        ),
        ({"per_s": 100, "output": 0, "worked_s": 20}, {}, Targets(), 1, "requests a second"),
    ],
)
def test_the_tightest_limit_sets_the_number_and_is_named(traffic, profile, targets, replicas, why):
    wanted = engines_wanted(load(**traffic), EngineProfile(**profile), targets, ready=2)
    assert (wanted.replicas, why in wanted.why) == (replicas, True), wanted


amounts = st.floats(0.01, 1e5)


@given(amounts, amounts, st.floats(0, 1e4), amounts, amounts, amounts)
def test_more_load_never_wants_fewer(per_s, work, output, context, first_s, token_s):
    def need(times):
        traffic = load(per_s * times, work, output, context, worked_s=inf)
        return engines_wanted(traffic, EngineProfile(), Targets(first_s, token_s), 1).need

    assert isfinite(need(2))
    assert 0 < need(1) <= need(2) * (1 + 1e-9)


def test_tiny_prefills_after_months_of_long_ones_still_give_a_number():
    traffic = load(per_s=0.1, work=1)
    traffic.totals.work_squared = (1e18 + traffic.totals.work_squared) - 1e18
    assert engines_wanted(traffic, EngineProfile(), Targets(), 1).replicas == 1


def read_after(rates, start_s=60):
    meter = LoadMeter()
    for second, rate in enumerate(rates):
        meter.totals.arrived += rate
        last = meter.read(0, (), (), start_s, second)
    return last


def test_a_steady_rise_is_extended_over_a_start_and_a_step_is_not():
    assert read_after([10 + second / 10 for second in range(300)]).growth > 1.1
    assert read_after([10] * 250 + [30] * 50).growth == 1
    rng = Random(0)
    assert read_after([rng.randint(5, 15) for _ in range(300)]).growth == 1


def test_a_surge_is_not_diluted_by_the_quiet_before_it_and_silence_ends_the_load():
    surge = read_after([0.1] * 200 + [10] * 10)
    assert surge.totals.arrived / surge.seconds == pytest.approx(10)
    assert engines_wanted(read_after([5] * 10 + [0] * 300), EngineProfile(), Targets(), 3).need == 0


def scaler(count, need, least=1, most=16):
    one = Autoscaler(least, most, 0)
    one.count = count
    one.observe(need, 0)
    return one


def test_it_grows_at_once_within_its_range_and_shrinks_slowly_to_its_minimum():
    assert [scaler(2, need, 2, 5).lacking for need in (0, 2, 2.1, 99)] == [0, 0, 1, 3]
    one, shrank_at = scaler(5, 5, least=2), []
    for now in range(1, 2000):
        one.observe(4.5 if now == 300 else 0, now)
        if one.should_shrink(now):
            one.shrank(now)
            shrank_at.append(now)
    assert shrank_at == [661, 751, 841]


@given(st.lists(st.tuples(st.integers(1, 3), st.floats(0, 12)), min_size=2, max_size=4))
def test_short_gpus_settle_where_they_are_needed_and_keep_each_minimum(models):
    scalers = [scaler(3, need, least) for least, need in models]
    gave, took = set(), set()
    for now in range(0, 20_000, 500):
        for needy in by_need(scalers):
            others = [each for each in scalers if each is not needy]
            if donor := next(donors(needy.pressure(needy.count), others, now), None):
                donor.shrank(now)
                needy.grew(now)
                gave.add(donor)
                took.add(needy)
                break
    assert not gave & took
    assert all(each.count >= each.least for each in scalers)
    spare = [each for each in scalers if each.count > each.least and each.need <= each.count - 2]
    assert not (spare and any(each.lacking for each in scalers))


def test_a_replica_that_has_just_started_makes_way_only_for_a_minimum():
    donor = scaler(3, 0.1)
    donor.grew(0)
    assert list(donors(9, [donor], 10)) == []
    assert list(donors(inf, [donor], 10)) == list(donors(9, [donor], 999)) == [donor] * 3


def test_two_simulated_models_pass_their_gpus_on_and_stay_in_time():
    workload = replace(coarsened(BUILT_IN["agents"](Random(0)), 1024), duration_s=3000)

    def rising(time):
        return 3 + 17 * min(1, max(0, time - 600) / 1500)

    runs = [
        ElasticRun(Scenario(workload, 0, FleetSpec(8), seed=seed), agents, replicas, start_s=60)
        for seed, (agents, replicas) in enumerate([(rising, 1), (lambda t: 23 - rising(t), 5)])
    ]
    run_together(runs, autoscaled(runs, 1, 8, gpus=6), workload.duration_s)
    assert runs[0].count >= 4
    assert runs[1].count <= 2
    assert runs[0].gpus + runs[1].gpus <= 6
    assert min(run.usage.share for run in runs) >= 0.9

"""Accounts that share a simulated fleet."""

from collections import Counter
from dataclasses import replace
from random import Random

import pytest

from prefixgate.config.routing import RoutingSettings
from prefixgate.loadtest.simulator.engines import FleetSpec
from prefixgate.loadtest.simulator.run import Scenario, simulate
from prefixgate.loadtest.simulator.workload import Timeline, TraceCall, chained
from prefixgate.routing.profile import Batch, LinearStepTime

BLOCK, SERVED = 512, 200  # Each run lasts for about this many of the flood's requests.
STEP = LinearStepTime()
# A flood's prompt and output, the fleet that it saturates, and about what that serves a second.
FLOODS = {
    "prefill": (8000, 4, FleetSpec(2), 6.5),
    "slots": (100, 400, FleetSpec(2, slots=4), 2.7),
    "memory": (4000, 600, FleetSpec(2, cache_tokens=20_000), 1.5),
}


def calls(account, per_s, seconds, prompt, output, weight=1.0):
    """Half of each prompt is one of a few documents."""
    rng, time = Random(account + str(prompt)), 0
    while (time := time + rng.expovariate(per_s)) < seconds:
        document, blocks = rng.randrange(4), prompt // BLOCK
        names = [document] * (blocks // 4) + [rng.getrandbits(60)] * (blocks - blocks // 4)
        tokens = round(output * rng.uniform(0.5, 1.5))
        yield TraceCall(time, chained(names, prompt), prompt, tokens, True, account, weight)


def served(fleet, *traffic, **settings):
    timeline = sorted((call for each in traffic for call in each), key=lambda call: call.time)
    scenario, requests = Scenario(Timeline("shared", BLOCK, timeline), 1, fleet), []
    simulate(scenario, RoutingSettings(max_queue=60, **settings), requests.append)
    return requests


def first_token_s(requests):
    times = sorted(
        r.first_token_at - r.tag.arrival for r in requests if r.tag.call.account == "light"
    )
    return len(times), times[int(0.95 * len(times))]


def engine_s(request):
    prefill = request.prompt_tokens - request.cached_tokens
    positions = prefill * (request.prompt_tokens + request.cached_tokens) / 2
    return STEP(Batch(0, 0, prefill, positions))


def rates(requests):
    tokens = sum(r.prompt_tokens for r in requests)
    return tokens + sum(r.generated for r in requests), sum(
        r.cached_tokens for r in requests
    ) / tokens


@pytest.mark.parametrize("kind", FLOODS)
def test_a_light_account_is_served_through_a_flood(kind):
    prompt, output, fleet, capacity = FLOODS[kind]
    seconds = SERVED / capacity
    light = list(calls("light", 0.2 * capacity, seconds, 300, 10))
    count, alone_s = first_token_s(served(fleet, light))
    requests = served(fleet, light, calls("flood", 10 * capacity, seconds, prompt, output))
    ends = sorted(r.finished_at for r in requests if r.tag.call.account == "flood")
    longest_wait_s = max(b - a for a, b in zip([0, *ends], ends, strict=False))
    own_s = max(map(engine_s, requests))
    assert first_token_s(requests)[0] == count
    assert first_token_s(requests)[1] <= alone_s + own_s + (kind != "prefill") * longest_wait_s


@pytest.mark.parametrize(
    ("prompt", "capacity", "streamed", "prefills"),
    [(1000, 60, True, 1.5), (1000, 60, False, 1.5), (8000, 6.5, False, 2.5)],
)
def test_a_light_account_waits_little_for_a_flood_of_short_or_unstreamed_requests(
    prompt, capacity, streamed, prefills
):
    fleet, seconds = FleetSpec(2), 25
    light = list(calls("light", 2, seconds, 300, 10))
    flood = calls("flood", 2 * capacity, seconds, prompt, 4)
    requests = served(fleet, light, (replace(call, streamed=streamed) for call in flood))
    alone_s, own_s = first_token_s(served(fleet, light))[1], max(map(engine_s, requests))
    assert first_token_s(requests)[1] <= alone_s + prefills * own_s
    assert sum(r.finished_at < seconds for r in requests) >= 0.8 * capacity * seconds


@pytest.mark.parametrize("kind", FLOODS)
def test_two_floods_share_the_engines_by_weight(kind):
    prompt, output, fleet, capacity = FLOODS[kind]
    seconds = SERVED / capacity
    traffic = [
        *calls("large", 2 * capacity, seconds, prompt, output, weight=3),
        *calls("small", 4 * capacity, seconds, prompt // 2, output // 2),
    ]
    shared = [r for r in served(fleet, traffic) if seconds / 8 < r.first_token_at < seconds]
    used = Counter()
    for request in shared:
        running_s = request.finished_at - request.scheduled_at
        held = {
            "slots": running_s,
            "memory": running_s * (request.prompt_tokens + request.generated / 2),
        }
        used[request.tag.call.account] += held.get(kind, engine_s(request))
    assert used["large"] / used["small"] == pytest.approx(3, rel=0.1)


@pytest.mark.parametrize("kind", FLOODS)
def test_sharing_costs_no_throughput_and_no_hits(kind):
    prompt, output, fleet, capacity = FLOODS[kind]
    seconds = SERVED / capacity
    traffic = [
        *calls("large", 1.5 * capacity, seconds, prompt, output, weight=3),
        *calls("small", 1.5 * capacity, seconds, prompt, output),
    ]
    (tokens, hits), (tokens_alone, hits_alone) = (
        rates([r for r in served(fleet, each) if r.finished_at < seconds])
        for each in (traffic, [replace(call, account="one") for call in traffic])
    )
    assert tokens >= 0.97 * tokens_alone
    assert hits >= hits_alone - 0.02

import json

import pytest

from prefixgate.config.errors import SettingsError
from prefixgate.config.routing import RoutingSettings
from prefixgate.routing.policies import load_policy
from tests.routing.scheduling.support import Bench, as_tokens, ids

PROMPT = as_tokens(ids("prompt", 500))


class Last:
    def __init__(self, settings):
        pass

    def costs(self, request, candidate):
        return {"alphabet": -ord(candidate.replica)}


class Raises(Last):
    def costs(self, request, candidate):
        raise KeyError("oops")


class NotANumber(Last):
    def costs(self, request, candidate):
        return {"nothing": float("nan")}


class CannotStart(Last):
    def __init__(self, settings):
        raise OSError("no such file")


@pytest.mark.parametrize("replicas", ["ABC", "ABCDEFGHIJKLMNOP"])
def test_round_robin_ignores_cache_and_load(replicas):
    bench = Bench(replicas, policy="round_robin")
    assert "".join(bench.submit(PROMPT).replica for _ in replicas * 3) == replicas * 3


def test_least_busy_ignores_the_cache():
    bench = Bench("AB", policy="least_busy")
    bench.submit(PROMPT, on="A")
    assert {bench.serve(PROMPT).replica for _ in range(3)} == {"B"}


def test_a_policy_of_ones_own_sees_every_replica_and_explains_itself():
    decision = Bench("ABCDEFGHIJKLZM", policy=f"{__name__}:Last").serve(PROMPT).decision
    assert decision["candidates"][0] == {
        "replica": "Z",
        "score": -90,
        "alphabet": -90,
        "cached_tokens": 0,
        "in_flight": 0,
    }


@pytest.mark.parametrize("name", ["Raises", "NotANumber"])
def test_a_faulty_policy_leaves_requests_to_be_placed_by_load(name, caplog):
    bench = Bench(policy=f"{__name__}:{name}")
    leases = [bench.submit(PROMPT) for _ in range(3)]
    assert {lease.replica for lease in leases} == set("ABC")
    decision = json.loads(json.dumps(leases[0].decision, allow_nan=False))
    assert "Error" in decision["candidates"][0]["error"]
    assert caplog.text.count("failed, so the request is placed by load") == 1


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("round-robin", "Did you mean `round_robin`"),
        ("", "Use cost, prefix"),
        ("no_such_module:Policy", "No module named"),
        ("json:Nothing", "has no attribute"),
        ("json:JSONDecoder", "must be a class with"),
        ("json:loads", "must be a class with"),
        (":", "cannot load"),
    ],
)
def test_a_bad_name_says_what_to_do(name, message):
    with pytest.raises(SettingsError, match=message):
        load_policy(name)


def test_a_policy_that_cannot_start_leaves_the_old_one():
    bench = Bench()
    with pytest.raises(SettingsError, match="no such file"):
        bench.scheduler.configure(RoutingSettings(policy=f"{__name__}:CannotStart"))
    assert bench.serve(PROMPT).decision["policy"] == "cost"

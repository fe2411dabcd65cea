from collections import Counter
from random import Random

import pytest

from prefixgate.routing.messages import EngineLoad, Outcome, ReplicaInfo
from prefixgate.routing.prompt.hashing import root_key
from tests.routing.scheduling.support import SILENT, Bench, as_tokens, ids, reply


@pytest.mark.parametrize(("shared", "own"), [(10, 750), (20_000, 10_000)])
def test_prompts_that_share_a_start_return_to_their_own_replicas(hashed, shared, own):
    bench = Bench()
    prompts = {name: ids("system", shared) + ids(name, own) for name in "AB"}
    for name, prompt in prompts.items():
        bench.serve(hashed(prompt), on=name)
    for name, prompt in prompts.items():
        lease = bench.serve(hashed(prompt + ids("more", 20)))
        assert lease.replica == name
        assert lease.match > 0.9


def test_equal_content_after_another_prefix_does_not_match(hashed):
    bench = Bench()
    x, y = ids("x", 128), ids("y", 128)
    bench.serve(hashed(x), on="A")
    bench.serve(hashed(y), on="B")
    assert bench.cached(hashed(y + x), "A") == 0
    assert bench.preview(hashed(y + x)).replica == "B"
    assert bench.preview(hashed(y + x)).match == pytest.approx(0.5, abs=0.01)


def test_salts_and_adapters_have_caches_of_their_own(hashed):
    bench = Bench()
    prompt = ids("prompt", 640)
    bench.serve(hashed(prompt, root_key("base", "red")))
    for other in [("base", "blue"), ("base", None), ("poet", "red")]:
        assert bench.preview(hashed(prompt, root_key(*other))).match == 0
    assert bench.preview(hashed(prompt, root_key("base", "red"))).match > 0.9


@pytest.mark.parametrize("block_size", [None, 16, 128])
@pytest.mark.parametrize("streamed", [False, True])
def test_two_conversations_on_slow_replicas_part_and_stay(hashed, block_size, streamed):
    bench = Bench("AB", {"block_size": block_size})
    chats = [ids("default system prompt", 70), ids("default system prompt", 70)]
    homes = [set(), set()]
    for turn in range(3):
        for number, chat in enumerate(chats):
            chat += ids(f"{number} {turn}", 200)
            lease = bench.serve(hashed(chat), outcome=reply(chat), seconds=2, streamed=streamed)
            homes[number].add(lease.replica)
    assert homes == [{"A"}, {"B"}]


@pytest.mark.parametrize("seconds", [0.001, 0.3])
@pytest.mark.parametrize("concurrency", [1, 32])
@pytest.mark.parametrize("reports", [False, True])
def test_conversations_with_one_system_prompt_spread_and_stay(
    hashed, concurrency, seconds, reports
):
    bench, rng = Bench("ABCD"), Random(0)
    chats = [ids("system", 800) for _ in range(32)]
    homes = [set() for _ in chats]
    for turn in range(6):
        for first in range(0, 32, concurrency):
            leases = []
            for number in range(first, first + concurrency):
                chats[number] += ids(f"{number} {turn}", 300)
                leases.append(bench.submit(hashed(chats[number]), body_bytes=number))
            for lease in [*filter(None, leases), *bench.drain()]:
                number = lease.job.body_bytes
                bench.now += seconds * rng.lognormvariate(0, 0.7) / concurrency
                bench.scheduler.done(lease, reply(chats[number]) if reports else SILENT, bench.now)
                homes[number].add(lease.replica)
    assert all(len(home) == 1 for home in homes)
    assert max(Counter(home.pop() for home in homes).values()) <= 0.35 * 32


@pytest.mark.parametrize("question", [5, 100])
@pytest.mark.parametrize("warming_s", [0.001, 2])
def test_a_burst_on_a_prefix_that_one_replica_holds_is_shared(hashed, question, warming_s):
    bench = Bench()
    system = ids("system", 2000)
    bench.serve(hashed(system), on="A", seconds=warming_s, streamed=True)
    leases = [bench.submit(hashed(system + ids(n, question))) for n in range(90)]
    taken = Counter(lease.replica for lease in [*filter(None, leases), *bench.drain()])
    assert sum(taken.values()) == 90
    assert len(taken) == 3
    assert max(taken.values()) <= 45


@pytest.mark.parametrize("policy", ["cost", "prefix"])
@pytest.mark.parametrize("seconds", [0.001, 0.5])
def test_unrelated_prompts_take_turns_and_repeats_return(hashed, policy, seconds):
    bench, rng = Bench(policy=policy), Random(1)

    def serve(number):
        prompt, took = ids(number, 200), seconds * rng.lognormvariate(0, 1)
        return bench.serve(hashed(prompt), None, reply(prompt), took, streamed=True).replica

    first = [serve(number) for number in range(60)]
    assert min(Counter(first)[name] for name in "ABC") >= 10
    assert [serve(number) for number in range(60)] == first
    assert {serve(7) for _ in range(20)} == {first[7]}


def test_a_lone_conversation_of_short_turns_stays(hashed):
    bench, chat = Bench(), ids("start", 300)
    homes = set()
    for turn in range(40):
        chat += ids(turn, 6)
        homes.add(bench.serve(hashed(chat)).replica)
    assert len(homes) == 1


@pytest.mark.parametrize("policy", ["cost", "prefix", "least_busy"])
def test_load_is_work_in_progress_not_work_done(hashed, policy):
    bench = Bench("AB", policy=policy)
    for number in range(6):
        bench.scheduler.first_token(bench.submit(hashed(ids(number, 20)), "A"), bench.now)
    for number in range(200):
        bench.serve(hashed(ids(-number - 1, 20)), on="B")
    assert bench.preview(hashed(ids("unseen", 500))).replica == "B"


def test_load_that_bypasses_the_gateway_counts_until_its_gauges_go_stale():
    bench = Bench("AB")
    for _ in range(2):
        bench.scheduler.engine_load("A", EngineLoad(30, 5, 0.8), bench.now)
    assert {bench.serve(as_tokens(ids(n, 500))).replica for n in range(6)} == {"B"}
    bench.now += 60
    assert {bench.serve(as_tokens(ids(-n, 500))).replica for n in range(1, 7)} == {"A", "B"}


@pytest.mark.parametrize("streamed", [False, True])
def test_a_slow_replica_is_passed_over_until_it_recovers(streamed):
    bench, taken = Bench(), []
    for number in range(700):
        prompt = [number] * 1000
        lease = bench.submit(as_tokens(prompt), streamed=streamed)
        slowness = 20 if lease.replica == "A" and number < 300 else 1
        bench.now += 0.05 * slowness
        if streamed:
            bench.scheduler.first_token(lease, bench.now)
        bench.now += 0.2 * slowness
        bench.scheduler.done(lease, reply(prompt), bench.now)
        taken.append(lease.replica)
    assert 0 < taken[100:300].count("A") < 10
    assert taken[600:].count("A") > 25


def test_a_hint_breaks_ties_but_pins_nothing():
    bench = Bench()
    bench.serve(as_tokens(ids("first", 500)), on="B", session="s")
    assert bench.serve(as_tokens(ids("rewritten", 500)), session="s").replica == "B"
    bench.serve(as_tokens(ids("document", 3000)), on="C")
    assert bench.serve(as_tokens(ids("document", 3100)), session="s").replica == "C"


def test_a_retry_avoids_the_replica_that_failed_unless_it_is_the_last():
    bench, prefix = Bench("AB"), as_tokens(ids("prompt", 500))
    bench.serve(prefix, on="A")
    assert bench.preview(prefix, avoid=frozenset("A")).replica == "B"
    bench.scheduler.replica_changed(ReplicaInfo("B", ready=False), bench.now)
    assert bench.preview(prefix, avoid=frozenset("A")).replica == "A"


def test_a_prompt_that_never_reached_the_engine_is_not_expected_there(hashed):
    bench, prompt = Bench("A"), ids("prompt", 1280)
    bench.serve(hashed(prompt[:640]))
    bench.serve(hashed(prompt), outcome=Outcome())
    assert bench.cached(hashed(prompt), "A") in range(640, 640 + 64)  # Text: within its chunk.


def test_a_large_fleet_finds_the_holder_and_explains_itself_briefly(hashed):
    bench = Bench([f"r{n}" for n in range(64)])
    prompts = [ids("system", 600) + ids(n, 600) for n in range(200)]
    homes = [bench.serve(hashed(prompt)).replica for prompt in prompts]
    assert len(set(homes)) > 55
    leases = [bench.serve(hashed(prompt + ids("more", 50))) for prompt in prompts]
    assert [lease.replica for lease in leases] == homes
    shown = leases[-1].decision["candidates"]
    assert len(shown) <= 5
    assert shown[0]["replica"] == homes[-1]
    assert shown[0]["cached_tokens"] == leases[-1].expected_cached_tokens


def test_the_decision_shows_the_best_cached_replica_even_if_it_lost():
    bench, prefix = Bench("ABCDEFGH", policy="least_busy"), as_tokens(ids("prompt", 500))
    bench.submit(prefix, on="A")
    shown = bench.preview(prefix).decision["candidates"]
    assert shown[0]["replica"] != "A"
    assert (shown[-1]["replica"], shown[-1]["in_flight"]) == ("A", 1)


def test_a_preview_changes_nothing(hashed):
    bench, prefix = Bench(), hashed(ids("prompt", 500))
    assert {bench.preview(prefix).replica for _ in range(5)} == {bench.serve(prefix).replica}
    assert Bench([]).preview(prefix) is None


def test_a_large_fleet_looks_past_replicas_whose_one_request_is_a_long_prefill():
    bench = Bench([f"r{n}" for n in range(12)])
    for n in range(11):
        bench.submit(as_tokens([n] * 50_000), on=f"r{n}")
    for n in range(2):
        bench.scheduler.first_token(bench.submit(as_tokens(ids(n, 100)), on="r11"), bench.now)
    assert bench.preview(as_tokens(ids("short", 100))).replica == "r11"


def test_all_the_prompts_of_a_request_count_as_load(hashed):
    bench, first = Bench("AB"), hashed(ids("first", 50))
    batch = bench.submit(first, sequences=9, other_size=first.size * 8 * 160)
    for number in range(12):  # More sequences than the batch has.
        bench.scheduler.first_token(bench.submit(hashed(ids(number, 20)), "B"), bench.now)
    assert (batch.replica, bench.submit(hashed(ids("short", 50))).replica) == ("A", "B")


def test_only_lasting_outside_load_says_that_the_replicas_are_shared():
    bench, said = Bench("A"), []
    for running in [3] * 5 + [0] + [3] * 20:
        bench.now += 2
        bench.scheduler.engine_load("A", EngineLoad(running, 0, 0.1), bench.now)
        said.append(bench.scheduler.shares_replicas)
    assert (any(said[:20]), said[-1]) == (False, True)

"""Host memory and a shared disk: what the index makes of them, and where requests then go."""

from random import Random

import pytest

from prefixgate.routing.messages import (
    BlocksCopied,
    BlocksRemoved,
    CacheCleared,
    DiskDropped,
    Medium,
    ReplicaInfo,
)
from tests.routing.scheduling.support import Bench, as_tokens, hashes, ids, reply, stored

EVENTS = {"events": True, "block_size": 16}
TIERS = {"host_tokens": 10_000, "disk": "folder", "disk_tokens": 100_000}
BOTH = Medium.HOST, Medium.DISK
PROMPT = ids("prompt", 1280)
LONGER = PROMPT + ids("more", 100)
NAMES = hashes(PROMPT)


@pytest.mark.parametrize("told", [TIERS, {}], ids=["sizes known", "known by events alone"])
def test_a_match_counts_each_block_in_the_nearest_tier_that_has_it(hashed, told):
    bench = Bench("AB", EVENTS | told)
    bench.store(hashed, PROMPT, "B", *BOTH)
    bench.events("B", BlocksRemoved(NAMES[20:]), BlocksRemoved(NAMES[50:], Medium.HOST))
    lease = bench.preview(hashed(LONGER))
    assert (lease.replica, lease.expected_cached_tokens) == ("B", 1280)
    assert lease.expected_tiers == {"gpu": 320, "host": 480, "disk": 480}
    assert bench.tiers(hashed(LONGER), "A") == [0, 0, 1280]


def test_a_disk_that_is_marked_local_counts_for_its_own_replica_alone(hashed):
    bench = Bench("AB", EVENTS)
    bench.store(hashed, PROMPT, "A", Medium.OWN_DISK)
    bench.events("A", BlocksRemoved(NAMES))
    assert [bench.cached(hashed(LONGER), name) for name in "AB"] == [1280, 0]


def test_a_disk_counts_for_all_until_replies_say_otherwise(hashed):
    bench, prompts = Bench("AB", EVENTS), [ids(number, 640) for number in range(9)]
    for prompt in prompts:
        bench.store(hashed, prompt, "A", Medium.DISK)
        bench.events("A", BlocksRemoved(hashes(prompt)))
    for prompt in prompts[:-1]:
        bench.serve(hashed(prompt), "B", reply(prompt, cached=0))
    assert [bench.cached(hashed([*prompts[-1], 1]), name) for name in "AB"] == [640, 0]


def test_a_restarted_replica_is_warm_from_the_disk_until_the_blocks_are_dropped(hashed):
    bench = Bench("A", EVENTS | TIERS)
    bench.store(hashed, PROMPT, "A", *BOTH)
    bench.scheduler.replica_changed(ReplicaInfo("A", True, 1, **EVENTS, **TIERS), bench.now)
    assert bench.tiers(hashed(LONGER), "A") == [0, 0, 1280]
    for dropped, left in [(Random(0).sample(NAMES[30:], 50), 480), (None, 0)]:
        bench.events("A", DiskDropped("folder", dropped))
        assert bench.cached(hashed(LONGER), "A") == left


def test_blocks_that_reach_the_host_before_the_gpu_are_placed_when_it_tells_of_them(hashed):
    bench = Bench("AB", EVENTS | TIERS)
    bench.store(hashed, ids("other", 64), "B", *BOTH)
    bench.store(hashed, PROMPT, "A", *BOTH)
    bench.events("B", BlocksCopied(NAMES[:70], Medium.HOST))
    bench.store(hashed, PROMPT, "B")
    bench.events("B", BlocksRemoved(NAMES))
    assert bench.tiers(hashed(LONGER), "B") == [0, 1120, 160]


@pytest.mark.parametrize(("cached", "left"), [(1264, 640), (0, 0)])
def test_a_reply_shows_whether_a_reset_spared_the_host(hashed, cached, left):
    bench, other = Bench("A", EVENTS), ids("other", 640)
    for prompt in (PROMPT, other):
        bench.store(hashed, prompt, "A", Medium.HOST)
    bench.events("A", CacheCleared(only_gpu=True))
    lease = bench.store(hashed, PROMPT, "A", cached=cached)
    assert lease.expected_tiers["host"] == lease.expected_cached_tokens >= 1264
    assert bench.cached(hashed([*other, 1]), "A") == left


def test_without_events_tiers_are_estimated_from_their_sizes(hashed):
    sizes = {"block_size": 16, "cache_tokens": 1600, "host_tokens": 2240}
    bench = Bench("AB", TIERS | sizes)
    for prompt in (PROMPT, ids("other", 1280)):
        bench.serve(hashed(prompt), "A", reply(prompt, output=0))
    assert bench.tiers(hashed(LONGER), "A") == pytest.approx([320, 640, 320], abs=80)
    assert bench.tiers(hashed(LONGER), "B") == [0, 0, 1280]


@pytest.mark.parametrize("store", ["private", "shared", "none"])
def test_a_store_that_sends_no_events_is_learned_from_cached_tokens(hashed, store):
    bench, rng, seen, errors = (
        Bench("AB", {"block_size": 16, "cache_tokens": 1500}),
        Random(0),
        set(),
        [],
    )
    prompts = [ids(number, 1281) for number in range(4)]
    for _ in range(150):
        number, name = rng.randrange(4), rng.choice("AB")
        key = number, name if store == "private" else ""
        lease = bench.submit(hashed(prompts[number]), name)
        cached = max(lease.expected_tiers["gpu"], 1280 * (key in seen and store != "none"))
        bench.scheduler.done(lease, reply(prompts[number], cached, output=0), bench.now)
        errors.append(abs(lease.expected_cached_tokens - cached))
        seen.add(key)
        bench.now += 1
    assert max(errors[100:]) <= 64


@pytest.mark.parametrize(("disk_token_s", "goes_to"), [(1e-6, "B"), (1e-3, "A")])
def test_whether_a_load_beats_a_wait_depends_on_the_speed_that_replies_have_shown(
    disk_token_s, goes_to
):
    bench = Bench("AB", EVENTS | TIERS | {"disk_tokens": 10**7, "host_tokens": 10**6})
    for number in range(21):
        prompt = ids(number, 4000 + 100 * number)
        bench.store(as_tokens, prompt, "A", *BOTH)
        if number < 20:
            seconds = 0.03 + len(prompt) * disk_token_s
            bench.serve(as_tokens([*prompt, 1]), "B", seconds=seconds, streamed=True)
    bench.submit(as_tokens(ids("long", 6000)), "A")
    assert bench.preview(as_tokens([*prompt, 1])).replica == goes_to


@pytest.mark.parametrize("token_s", [1e-7, 4e-5, 4e-3])
def test_a_tier_that_has_loaded_nothing_yet_is_tried_however_fast_the_engines_are(hashed, token_s):
    bench = Bench("AB", EVENTS | {"host_tokens": 1_000_000})
    for number in range(80):
        prompt = ids(number, 500 + number % 4 * 1000)
        outcome, seconds = reply(prompt, cached=0, output=1), len(prompt) * token_s
        bench.serve(hashed(prompt), "AB"[number // 4 % 2], outcome, seconds)
    bench.store(hashed, PROMPT, "B", Medium.HOST)
    bench.events("B", BlocksRemoved(NAMES))
    assert bench.preview(hashed(LONGER)).expected_tiers["host"] == len(PROMPT)


def test_events_that_nothing_follows_stay_within_the_tiers_size():
    bench = Bench("A", EVENTS | {"cache_tokens": 1000, "host_tokens": 2000})
    for number in range(100):
        bench.store(as_tokens, ids(number, 320), "A", Medium.HOST)
        bench.events("A", stored(ids(-number, 320)))
    assert bench.scheduler.indexed_blocks() < 3 * 3000 // 16

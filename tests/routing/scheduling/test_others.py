"""Schedulers that stand before the same replicas, and never talk."""

from collections import Counter

import pytest

from prefixgate.routing.messages import BlocksStored, EngineLoad, ReplicaInfo
from tests.routing.scheduling.support import (
    ROOT,
    SILENT,
    Bench,
    as_text,
    as_tokens,
    ids,
    reply,
    stored,
)

URLS = [f"http://pod{number}" for number in range(12)]


def gateway(name, urls=URLS, events=False):
    """It has ids of its own for the replicas, and has seen one work for somebody else."""
    bench = Bench([])
    bench.urls = {f"{name}{number}": url for number, url in enumerate(urls)}
    for id_, url in bench.urls.items():
        bench.scheduler.replica_changed(ReplicaInfo(id_, True, 0, 16, None, events, url), 0)
    bench.events(f"{name}0", stored(ids("elsewhere", 32)))
    return bench


def test_gateways_agree_on_a_new_prompt_whatever_they_call_the_replicas(hashed):
    a, b, fewer = gateway("a"), gateway("b", URLS[::-1]), gateway("c", URLS[1:])
    prompts = [hashed(ids(number, 300)) for number in range(120)]
    at_a, at_b, at_fewer = ([g.urls[g.preview(p).replica] for p in prompts] for g in (a, b, fewer))
    assert at_a == at_b
    assert set(at_a) == set(URLS)
    assert {old for old, new in zip(at_a, at_fewer, strict=True) if old != new} == {URLS[0]}


def test_later_turns_follow_the_first_although_all_share_a_system_prompt(hashed):
    gateways, homes = [gateway("a", URLS[:4]), gateway("b", URLS[3::-1])], []
    for number in range(40):
        chat, urls = ids("system", 1000), set()
        for turn in range(4):
            chat += ids(f"{number} {turn}", 300)
            one = gateways[(number + turn) % 2]
            urls.add(one.urls[one.serve(hashed(chat)).replica])
        homes.append(urls)
    settled = homes[8:]  # By then each gateway knows where the system prompt ends.
    assert all(len(urls) == 1 for urls in settled)
    assert set().union(*settled) == set(URLS[:4])


def test_a_busy_home_is_passed_over():
    bench, prefix = gateway("a"), as_text(ids("prompt", 300))
    home = bench.preview(prefix).replica
    bench.scheduler.engine_load(home, EngineLoad(30, 0, 0.5), bench.now)
    assert bench.preview(prefix).replica != home


def test_gateways_do_not_all_rush_to_the_replica_that_looks_idle():
    taken = Counter()
    for name in "abcdefgh":
        bench = gateway(name, URLS[:4])
        for number, running in enumerate([2, 3, 3, 3]):
            bench.scheduler.engine_load(f"{name}{number}", EngineLoad(running, 0, 0.1), bench.now)
        taken[bench.urls[bench.preview(as_tokens(ids(name, 4000))).replica]] += 1
    assert max(taken.values()) <= 4


@pytest.mark.parametrize("replicas", [4, 12])
def test_a_conversation_known_only_from_events_is_found_and_not_taken_for_a_hot_prefix(replicas):
    bench, system = gateway("a", URLS[:replicas], events=True), ids("system", 640)
    for number in range(6):
        bench.serve(as_tokens(system + ids(number, 300)), on="a0")
    for number in range(1, replicas):
        chat = system + ids(f"chat {number}", 1280)
        bench.events(f"a{number}", stored(chat))
        bench.scheduler.engine_load(f"a{number}", EngineLoad(1, 0, 0.1), bench.now)
        lease = bench.serve(as_tokens(chat + ids("more", 100)))
        assert (lease.replica, lease.expected_cached_tokens) == (f"a{number}", len(chat))


def test_hits_that_it_did_not_expect_show_a_gateway_that_it_has_company():
    def follows_the_hash():
        return len({bench.preview(as_text(ids(f"new {n}", 300))).replica for n in range(20)}) > 1

    bench = Bench()
    for number in range(20):
        bench.serve(as_text(prompt := ids(number, 600)), outcome=reply(prompt, cached=0))
    assert not follows_the_hash()
    for number in range(20, 30):
        bench.serve(as_text(prompt := ids(number, 600)), outcome=reply(prompt, cached=400))
    assert follows_the_hash()
    bench.now += 600
    assert not follows_the_hash()


def steps_of(prompt, step=4096):
    return [stored(prompt[: end + step], first=end // 16) for end in range(0, len(prompt), step)]


@pytest.mark.parametrize("sign", ["a short step", "idle gauges"])
def test_a_job_waits_out_the_long_prefill_of_another_gateway(sign):
    bench = gateway("a", URLS[:1], events=True)
    *full, last = steps_of(ids("long", 3 * 4096 + 1000))
    for step in full[:2]:
        bench.events("a0", step)
    bench.serve(as_tokens(ids("first", 100)))  # Until now no gauge was read often.
    bench.events("a0", full[2])
    assert bench.submit(as_tokens(ids("short", 100))) is None
    assert bench.scheduler.due(bench.now) == []
    if sign == "a short step":
        bench.events("a0", last)
    else:
        bench.scheduler.engine_load("a0", EngineLoad(0, 0, 0), bench.now)
    assert [lease.replica for lease in bench.scheduler.due(bench.now)] == ["a0"]


@pytest.mark.parametrize("tokens", [100, 30_000])
@pytest.mark.parametrize("theirs", [4096, 4096 + 1024, 1024])
def test_endless_outside_work_does_not_starve_a_job(tokens, theirs):
    bench, left = gateway("a", URLS[:1], events=True), []
    bench.serve(as_tokens(ids("first", 100)))
    for number in range(40):
        for step in steps_of(ids(number, theirs)):
            bench.now += 0.1
            bench.events("a0", step)
            bench.scheduler.engine_load("a0", EngineLoad(number + 1, 0, 0.1), bench.now)
            left += bench.scheduler.due(bench.now)
        if number == 3:
            left += filter(None, [bench.submit(as_tokens(ids("ours", tokens)))])
    assert len(left) == 1


def test_fresh_gauges_are_wanted_only_with_both_company_and_traffic():
    alone, shared = Bench(), gateway("a")
    assert not shared.scheduler.wants_fresh_load(0)
    for bench in (alone, shared):
        bench.serve(as_tokens(ids("prompt", 100)))
    assert [bench.scheduler.wants_fresh_load(1) for bench in (alone, shared)] == [False, True]
    assert not shared.scheduler.wants_fresh_load(60)


def test_with_events_a_gateway_leans_to_its_own_replica_but_not_at_the_cost_of_a_hit():
    bench = gateway("a", URLS[:2], events=True)
    for number in range(12):
        ours, theirs = ids(f"ours {number}", 4096), ids(f"theirs {number}", 4096)
        lease = bench.submit(as_tokens(ours), on="a0")
        bench.events("a0", stored(ours))
        bench.events("a1", stored(theirs))
        bench.now += 1
        bench.scheduler.done(lease, SILENT, bench.now)
    assert {bench.preview(as_tokens(ids(n, 4000))).replica for n in range(20)} == {"a0"}
    assert bench.preview(as_tokens(theirs[:400] + ids("new", 3600))).replica == "a1"


def test_one_very_long_prefill_is_waited_for_to_its_end():
    bench, prompt = gateway("a", URLS[:1], events=True), ids("long", 24 * 4096)
    bench.serve(as_tokens(ids("first", 100)))
    for start in range(0, len(prompt), 4096):
        blocks, bench.now = list(range(start // 16, start // 16 + 256)), bench.now + 0.1
        parent = blocks[0] - 1 if start else None
        bench.events("a0", BlocksStored(blocks, parent, prompt[start : start + 4096], 16, ROOT))
    assert bench.submit(as_tokens(ids("short", 100))) is None
    assert len(bench.drain()) == 1


def test_a_conversation_in_the_events_is_no_hot_prefix_before_company_is_noticed():
    bench, system = Bench(info={"events": True, "block_size": 16}), ids("system", 640)
    for number in range(3):
        bench.serve(as_tokens(system + ids(number, 300)), on="A")
    bench.events("A", stored(chat := system + ids("theirs", 4000)))
    assert bench.preview(as_tokens(chat + ids("more", 100))).replica == "A"


def test_hits_within_the_first_chunk_are_no_sign_of_company():
    bench = Bench()
    for number in range(30):
        bench.serve(as_text(prompt := ids(number, 380)), outcome=reply(prompt, cached=208))
    assert not bench.scheduler.wants_fresh_load(bench.now)
    assert bench.preview(as_text(ids("new", 380))).expected_cached_tokens == 208


def test_full_steps_of_many_short_prompts_are_not_waited_for():
    bench = gateway("a", URLS[:1], events=True)
    bench.serve(as_tokens(ids("first", 100)))
    for step in range(3):
        bench.events("a0", *(stored(ids(f"{step} {n}", 512)) for n in range(8)))
    assert bench.submit(as_tokens(ids("short", 100)))

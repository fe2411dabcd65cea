import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefixgate.routing.hashing import block_keys, string_prefix, token_prefix
from prefixgate.routing.index import reply_ids
from prefixgate.routing.index.mirror import Mirror
from prefixgate.routing.index.tree import PrefixTree, Run, Shelf, held, pack
from prefixgate.routing.messages import BlocksRemoved, CacheCleared, ReplicaInfo
from tests.routing.scheduling.support import (
    ROOT,
    Bench,
    as_text,
    as_tokens,
    hashes,
    ids,
    reply,
    stored,
)

EVENTS = {"events": True, "block_size": 16}
PROMPT = ids("prompt", 1280)
LONGER = PROMPT + ids("more", 100)


@given(
    st.lists(st.tuples(st.sampled_from("AB"), st.lists(st.integers(0, 1), min_size=1, max_size=9))),
    st.integers(1, 30),
)
def test_the_tree_agrees_with_a_plain_lru_of_blocks(visits, cap):
    tree, plain = PrefixTree(), {}
    tree.shelves.update(A=Shelf(), B=Shelf())
    prompts = [block_keys(tokens, 1, ROOT) for _, tokens in visits]
    for (replica, _), keys in zip(visits, prompts, strict=True):
        tree.add(Run(replica, pack(keys), 0, 1, 0, None))
        tree.fit(cap)
        for key in reversed(keys):
            plain[replica, key] = plain.pop((replica, key), None)
        plain = dict.fromkeys(list(plain)[-cap:])
        assert tree.blocks == len(plain)
        for probe in prompts:
            for name in "AB":
                depth = held(tree.walk(pack(probe)), name)[1]
                assert depth == sum((name, key) in plain for key in probe)


def test_a_conversation_stays_one_node_however_often_its_end_is_rewritten():
    tree = PrefixTree()
    tree.shelves["A"] = Shelf()
    for turn in range(1, 50):
        keys = pack(block_keys([*range(turn * 3), 999], 1, ROOT))
        tree.add(Run("A", keys, 0, 1, 0, None))
    assert len(tree.walk(keys)) == 1


def test_the_index_keeps_to_its_cap_and_keeps_a_favourite():
    bench, favourite = Bench(max_index_blocks=1000), as_tokens(ids("favourite", 320))
    for number in range(1500):
        bench.serve(as_tokens([number] * 320))
        if number % 10 == 0:
            assert (bench.serve(favourite).match > 0.9) == (number > 0)
        assert bench.scheduler.indexed_blocks() <= 1000


def test_events_keep_to_the_cap_too():
    bench = Bench("A", EVENTS, max_index_blocks=200)
    for number in range(50):
        bench.events("A", stored([number] * 320))
        assert 0 <= bench.scheduler.indexed_blocks() <= 200


def test_without_events_a_full_cache_loses_its_oldest_tail_first(hashed):
    bench = Bench("A", {"cache_tokens": 2000, "block_size": 16})
    bench.serve(hashed(PROMPT))
    bench.serve(hashed(ids("other", 1280)))
    assert bench.cached(hashed(LONGER), "A") == pytest.approx(2000 - 1280, abs=80)


@pytest.mark.parametrize("info", [{}, EVENTS])
def test_a_restart_empties_that_replica_alone(hashed, info):
    bench = Bench("AB", info)
    for name in "AB":
        bench.events(name, stored(PROMPT))
        bench.serve(hashed(PROMPT), name, reply(PROMPT))
    old = bench.submit(hashed(PROMPT), "A")
    bench.scheduler.replica_changed(ReplicaInfo("A", True, 1, **info), bench.now)
    bench.now += 3
    bench.scheduler.done(old, reply(PROMPT), bench.now)
    assert [bench.cached(hashed(LONGER), name) for name in "AB"] == [0, 1280]
    assert bench.scheduler.in_flight("A") == 0


def test_a_cleared_cache_leaves_no_entries(hashed):
    bench = Bench("A", EVENTS)
    bench.serve(hashed(PROMPT), outcome=reply(PROMPT))
    bench.events("A", stored(PROMPT), CacheCleared())
    assert bench.scheduler.indexed_blocks() == 0
    assert bench.cached(hashed(PROMPT), "A") == 0


@pytest.mark.parametrize("info", [{}, EVENTS])
def test_replies_show_a_reset_that_no_event_did(hashed, info):
    bench, prompts = Bench("A", info), [ids(number, 640) for number in range(12)]
    for prompt in prompts:
        bench.events("A", stored(prompt))
        bench.serve(hashed(prompt), outcome=reply(prompt, cached=0))
    for prompt in prompts[:3]:
        bench.events("A", stored(prompt))
        bench.serve(hashed(prompt), outcome=reply(prompt, cached=0))
    assert [bench.cached(hashed(prompt), "A") for prompt in prompts[3:]] == [0] * 9


def test_matches_are_discounted_where_replies_keep_falling_short():
    bench = Bench("A", EVENTS)
    bench.events("A", stored(PROMPT))
    for _ in range(40):
        bench.serve(as_tokens(LONGER[:1290]), outcome=reply(LONGER[:1290], cached=768))
    assert bench.cached(as_tokens(LONGER), "A") == pytest.approx(768, abs=32)


@pytest.mark.parametrize("block", [1, 8, 16, 24, 64, 544])
def test_events_are_recut_and_matches_rounded_down_to_the_engines_blocks(block):
    bench = Bench("A", {"events": True})
    bench.events("A", stored(PROMPT[: 600 // block * block], block))
    bench.events("A", stored(PROMPT, block, first=600 // block))
    assert bench.cached(as_tokens(LONGER), "A") == 1280 // block * block
    bench.events("A", BlocksRemoved(hashes(PROMPT, block)[640 // block :]))
    assert bench.cached(as_tokens(LONGER), "A") == 640 // block * block


def test_a_block_stored_twice_stays_until_it_is_removed_twice():
    mirror, keys = Mirror(16), block_keys(PROMPT, 16, ROOT)
    for _ in range(2):
        mirror.store(stored(PROMPT))
    for left in (1280, 0, 0):
        mirror.remove(hashes(PROMPT))
        assert mirror.tokens_held(keys, 5000) == left


def test_a_burst_sees_its_first_prompt_before_any_event_and_forgets_it_if_none_comes(hashed):
    bench = Bench(info=EVENTS, policy="prefix")
    prompts = [ids("new", 512) + ids(number, 20) for number in range(4)]
    leases = [bench.submit(hashed(prompt)) for prompt in prompts]
    assert {lease.replica for lease in leases} == {"A"}
    assert [lease.match > 0.9 for lease in leases] == [False, True, True, True]
    for lease, prompt in zip(leases, prompts, strict=True):
        bench.scheduler.done(lease, reply(prompt), bench.now)
    bench.now += 2
    assert bench.cached(hashed(prompts[0]), "A") > 490
    bench.now += 30
    assert bench.cached(hashed(prompts[0]), "A") == 0


def _inexact(tokens):
    return token_prefix([id_ + 1 for id_ in tokens], 16, ROOT, exact=False)


@pytest.mark.parametrize("hashed", [as_text, as_tokens, _inexact])
@pytest.mark.parametrize("events_first", [True, False])
@pytest.mark.parametrize("streamed", [True, False])
def test_an_eviction_shows_at_once_through_the_ids_in_the_reply(hashed, events_first, streamed):
    bench = Bench("A", EVENTS)
    if events_first:
        bench.events("A", stored(PROMPT))
    bench.serve(hashed(PROMPT), outcome=reply(PROMPT), streamed=streamed)
    if not events_first:
        bench.events("A", stored(PROMPT))
    assert bench.cached(hashed(LONGER), "A") == 1280
    bench.events("A", BlocksRemoved(hashes(PROMPT)[30:]))
    assert bench.cached(hashed(LONGER), "A") == 480


def test_a_replica_that_was_warm_before_its_events_were_followed_still_matches(hashed):
    bench = Bench("A", EVENTS)
    lease = bench.submit(hashed(PROMPT))
    bench.events("A", stored(PROMPT, first=10))
    bench.scheduler.done(lease, reply(PROMPT), bench.now)
    bench.now += 60
    assert bench.cached(hashed(LONGER), "A") == 1280


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 200))), st.sampled_from([",", ", "]))
def test_ids_read_turn_by_turn_give_the_keys_of_the_whole(turns, comma):
    tokens, earlier = [], None
    for number, (rewritten, added) in enumerate(turns):
        tokens = tokens[: max(0, len(tokens) - rewritten)] + ids(number, added)
        raw = json.dumps(tokens, separators=(comma, ":")).encode()
        earlier = reply_ids.read_ids(raw, 16, ROOT, earlier)
        assert (list(earlier.keys), earlier.tokens) == (block_keys(tokens, 16, ROOT), len(tokens))


def test_only_the_ids_that_are_new_are_parsed(monkeypatch):
    bench, parsed = Bench("A", EVENTS), []
    bench.serve(as_text(PROMPT), outcome=reply(PROMPT))
    monkeypatch.setattr(reply_ids, "_decode", lambda raw: parsed.extend(json.loads(raw)) or parsed)
    bench.serve(as_text(LONGER), outcome=reply(LONGER))
    assert 100 <= len(parsed) <= 150


@pytest.mark.parametrize("comma", [",", ", "])
@pytest.mark.parametrize("shared", [0, 100, 3000, 9001, 9999])
def test_a_prompt_that_parts_from_a_long_one_is_parsed_from_near_there(monkeypatch, shared, comma):
    first, parsed = ids("first", 10_000), []
    second = first[:shared] + ids("second", 500)
    raws = [json.dumps(tokens, separators=(comma, ":")).encode() for tokens in (first, second)]
    earlier = reply_ids.read_ids(raws[0], 16, ROOT, None)
    monkeypatch.setattr(reply_ids, "_decode", lambda raw: parsed.extend(json.loads(raw)) or parsed)
    read = reply_ids.read_ids(raws[1], 16, ROOT, earlier)
    assert (list(read.keys), read.tokens) == (block_keys(second, 16, ROOT), len(second))
    assert len(parsed) < 3000


@pytest.mark.parametrize("raw", [b"", b"null", b"[1,", b'["a"]', b"[-1]", b"[1.5]", b"[[1]]"])
def test_what_is_no_array_of_ids_is_ignored(raw):
    assert reply_ids.read_ids(raw, 1, ROOT, None) is None


@pytest.mark.parametrize("shared", [1280, 1296, 1312, 1328])
def test_replies_show_where_texts_part_inside_a_chunk(shared):
    bench, document = Bench("A", {"block_size": 16}), ids("document", shared)
    first, second, third, fourth = (document + ids(n, 200) for n in range(4))
    bench.serve(as_text(first), outcome=reply(first, cached=0))
    guess = bench.serve(as_text(second), outcome=reply(second, cached=shared))
    assert abs(guess.expected_cached_tokens - shared) <= 32
    learned = bench.serve(as_text(third), outcome=reply(third, cached=shared - 320))  # Evicted.
    assert learned.expected_cached_tokens == bench.cached(as_text(fourth), "A") == shared


def test_an_opening_that_all_prompts_hit_is_expected_but_steers_nothing():
    bench, leases = Bench("AB"), []
    for number, cached in enumerate([0, 0, 16, 16, 16, 16, 16, 0, 16]):
        prompt = ids(number, 300)
        leases.append(bench.serve(as_text(prompt), outcome=reply(prompt, cached)))
        if number == 5:
            assert bench.cached(as_text(ids("salted", 300), root=7), "A") == 0
            assert bench.cached(string_prefix(bytes(900), 256, ROOT, b"other route"), "A") == 0
    assert [lease.expected_cached_tokens for lease in leases] == [0, 0, 0, 0, 0, 0, 16, 16, 0]
    assert "".join(lease.replica for lease in leases) == "ABABABABA"


def test_a_swamped_replica_makes_a_dispatch_no_dearer(monkeypatch):
    bench, added, add = Bench("A", {"cache_tokens": 1000}, queue="off"), [], PrefixTree.add
    monkeypatch.setattr(PrefixTree, "add", lambda *given: (added.append(given), add(*given)))
    for number in range(200):
        bench.now += 1
        bench.submit(as_tokens(ids(number, 500)))
    assert 200 < len(added) < 10 * 200


def test_a_learned_parting_does_not_hide_a_repeat_or_a_short_turn():
    bench, system = Bench("A"), ids("system", 132)
    for number in range(3):
        prompt = system + ids(number, 38)
        bench.serve(as_text(prompt), outcome=reply(prompt, cached=132 if number else 0, output=0))
    others = [prompt, prompt + ids("turn", 10), system + ids("another", 38)]
    assert [bench.cached(as_text(each), "A") for each in others] == [170, 170, 132]


def test_a_text_of_mixed_scripts_is_learned_and_costs_no_other_entry():
    """Its questions have five times the tokens for their size."""
    bench, document, other = Bench("A"), ids("document", 1024), ids("other", 1024)
    bench.serve(as_text(other), outcome=reply(other, cached=0))
    for number in range(3):
        outcome = reply(document + ids(number, 5000), cached=1024 if number else 0)
        bench.serve(as_text(document + ids(number, 1000)), outcome=outcome)
    assert bench.cached(as_text(document + ids("next", 1000)), "A") == 1024
    assert bench.cached(as_text(other), "A") > 1000

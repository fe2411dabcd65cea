import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefixgate.routing.index.tree import KeyRun, LruRuns, PrefixTree, held
from prefixgate.routing.messages import BlocksRemoved, CacheCleared, Outcome, ReplicaInfo
from prefixgate.routing.prompt.hashing import block_keys, pack, string_prefix, token_prefix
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
def test_the_tree_agrees_with_a_plain_lru_of_blocks(sent, cap):
    tree, plain = PrefixTree(), {}
    tree.lrus.update(A=LruRuns(), B=LruRuns())
    prompts = [block_keys(tokens, 1, ROOT) for _, tokens in sent]
    for (replica, _), keys in zip(sent, prompts, strict=True):
        tree.add(KeyRun(replica, pack(keys), 0, 1, 0, None))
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
    tree.lrus["A"] = LruRuns()
    for turn in range(1, 50):
        keys = pack(block_keys([*range(turn * 3), 999], 1, ROOT))
        tree.add(KeyRun("A", keys, 0, 1, 0, None))
    assert len(tree.walk(keys)) == 1


def test_the_index_keeps_to_its_cap_and_keeps_a_favourite():
    bench, favourite = Bench(max_index_blocks=1000), as_tokens(ids("favourite", 320))
    for number in range(1500):
        bench.serve(as_tokens([number] * 320))
        if number % 10 == 0:
            assert (bench.serve(favourite).match > 0.9) == (number > 0)
        assert bench.scheduler.indexed_blocks() <= 1000


def test_events_keep_to_the_cap_too():
    bench = Bench("A", EVENTS, hashing="token", max_index_blocks=200)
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
        bench.store(hashed, PROMPT, name)
    old = bench.submit(hashed(PROMPT), "A")
    bench.scheduler.replica_changed(ReplicaInfo("A", True, 1, **info), bench.now)
    bench.now += 3
    bench.scheduler.done(old, reply(PROMPT), bench.now)
    assert [bench.cached(hashed(LONGER), name) for name in "AB"] == [0, 1280]
    assert bench.scheduler.in_flight("A") == 0


def test_a_cleared_cache_leaves_no_entries(hashed):
    bench = Bench("A", EVENTS)
    bench.store(hashed, PROMPT, "A")
    bench.events("A", CacheCleared())
    assert bench.scheduler.indexed_blocks() == 0
    assert bench.cached(hashed(PROMPT), "A") == 0


@pytest.mark.parametrize("reply_first", [True, False])
def test_a_reset_that_is_told_with_a_prompts_own_step_spares_that_prompt(hashed, reply_first):
    bench = Bench("A", EVENTS)
    bench.store(hashed, PROMPT, "A")
    lease = bench.submit(hashed(PROMPT))
    steps = [
        lambda: bench.events("A", CacheCleared(only_gpu=True), stored(PROMPT, label=lease.label)),
        lambda: bench.scheduler.done(lease, reply(PROMPT, cached=0), bench.now),
    ]
    for step in reversed(steps) if reply_first else steps:
        step()
    bench.now += 60
    assert bench.cached(hashed(LONGER), "A") == 1280


@pytest.mark.parametrize("info", [{}, EVENTS])
def test_replies_show_a_reset_that_no_event_did(hashed, info):
    bench, prompts = Bench("A", info), [ids(number, 640) for number in range(12)]
    for prompt in prompts:
        bench.store(hashed, prompt, "A", cached=0)
    for prompt in prompts[:3]:
        bench.store(hashed, prompt, "A", cached=0)
    assert [bench.cached(hashed(prompt), "A") for prompt in prompts[3:]] == [0] * 9


@pytest.mark.parametrize("info", [{"block_size": 16}, EVENTS])
@pytest.mark.parametrize("tokens", [48, 62, 64])
def test_repeats_of_short_prompts_are_foreseen_and_leave_other_matches_whole(hashed, info, tokens):
    bench, warm, hit = Bench("A", info), ids("warm", 600), (tokens - 1) // 16 * 16
    bench.store(hashed, warm, "A", cached=0)
    foreseen = set()
    for number in range(10):
        short = ids(number, tokens)
        bench.store(hashed, short, "A", cached=0)
        for _ in range(3):
            lease = bench.serve(hashed(short), outcome=reply(short, cached=hit))
            foreseen.add(lease.expected_cached_tokens)
    assert (bench.cached(hashed(warm), "A"), foreseen) == (592, {hit})


def test_what_events_say_is_not_discounted_where_other_replies_fall_short(hashed):
    bench, warm = Bench("A", EVENTS), ids("warm", 600)
    for prompt in (warm, PROMPT):
        bench.store(hashed, prompt, "A", cached=0)
    for _ in range(40):
        bench.serve(hashed(PROMPT), outcome=reply(PROMPT, cached=768))
    assert bench.cached(hashed(warm), "A") == 592
    assert bench.tiers(hashed(warm), "A") == [592, 0, 0]


def test_an_estimate_is_discounted_where_replies_keep_falling_short():
    bench = Bench("A", {"block_size": 16})
    bench.store(as_tokens, PROMPT, "A")
    for _ in range(40):
        bench.serve(as_tokens(LONGER[:1290]), outcome=reply(LONGER[:1290], cached=768))
    assert bench.cached(as_tokens(LONGER), "A") == pytest.approx(768, abs=32)


def test_of_two_engines_that_hold_a_prompt_the_one_whose_hits_come_true_gets_it(hashed):
    bench, warm = Bench("AB", EVENTS, policy="prefix"), ids("warm", 600)
    for prompt, name in [(warm, "A"), (warm, "B"), (PROMPT, "A")]:
        bench.store(hashed, prompt, name, cached=0)
    for _ in range(40):
        bench.serve(hashed(PROMPT), "A", reply(PROMPT, cached=768))
    assert {bench.serve(hashed(warm)).replica for _ in range(4)} == {"B"}


@pytest.mark.parametrize("block", [1, 8, 16, 24, 64, 544])
def test_matches_are_rounded_down_to_the_engines_blocks(hashed, block):
    bench = Bench("A", {"events": True})
    bench.store(hashed, PROMPT, "A", block=block)
    assert bench.cached(hashed(LONGER), "A") == 1280 // block * block
    bench.events("A", BlocksRemoved(hashes(PROMPT, block)[640 // block :]))
    assert bench.cached(hashed(LONGER), "A") == 640 // block * block


@pytest.mark.parametrize("block", [16, 64])
def test_in_token_mode_prompts_that_others_sent_are_known_by_their_ids(block):
    bench, sibling = Bench("A", {"events": True}, hashing="token"), PROMPT[:640] + ids("own", 640)
    bench.events("A", stored(PROMPT[:512], block), stored(PROMPT, block, first=512 // block))
    bench.events("A", stored(sibling, block, first=640 // block))
    bench.events("A", stored(LONGER[: 1280 + block], block, first=1280 // block))
    bench.now += 10
    assert bench.cached(as_tokens(LONGER), "A") == 1280 + block
    assert bench.cached(as_tokens([*sibling, 1]), "A") == 1280
    bench.events("A", BlocksRemoved(hashes(LONGER, block)[768 // block : 1280 // block + 1]))
    assert bench.cached(as_tokens(LONGER), "A") == 768


def test_in_token_mode_a_turn_hits_as_much_of_the_last_reply_as_it_repeats():
    bench = Bench("A", EVENTS, hashing="token")
    lease = bench.submit(as_tokens(PROMPT[:1000]))
    bench.events("A", stored(PROMPT[:1000], label=lease.label))
    for block in range(62, 80):
        bench.events("A", stored(PROMPT[: 16 * block + 16], first=block, label=lease.label))
    bench.scheduler.done(lease, reply(PROMPT[:1000], output=281), bench.now)
    turns = LONGER, PROMPT[:1100] + ids("rewritten", 300)
    assert [bench.cached(as_tokens(turn), "A") for turn in turns] == [1280, 1088]


def test_a_block_stored_twice_stays_until_it_is_removed_twice(hashed):
    bench = Bench("A", EVENTS)
    for _ in range(2):
        bench.store(hashed, PROMPT, "A")
    for left in (1280, 0, 0):
        bench.events("A", BlocksRemoved(hashes(PROMPT)))
        assert bench.cached(hashed(LONGER), "A") == left


def test_a_burst_sees_its_first_prompt_before_any_event(hashed):
    bench = Bench(info=EVENTS, policy="prefix")
    leases = [bench.submit(hashed(ids("new", 512) + ids(number, 20))) for number in range(4)]
    assert {lease.replica for lease in leases} == {"A"}
    assert [lease.match > 0.9 for lease in leases] == [False, True, True, True]


def _inexact(tokens):
    return token_prefix([id_ + 1 for id_ in tokens], 16, ROOT, exact=False)


@pytest.mark.parametrize("hashing", ["string", "token"])
@pytest.mark.parametrize("hashed", [as_text, as_tokens, _inexact])
@pytest.mark.parametrize("events_first", [True, False])
def test_an_eviction_shows_at_once_through_the_label(hashing, hashed, events_first):
    bench = Bench("A", EVENTS, hashing=hashing)
    lease = bench.submit(hashed(PROMPT))
    if events_first:
        bench.events("A", stored(PROMPT, label=lease.label))
    bench.scheduler.done(lease, reply(PROMPT), bench.now)
    if not events_first:
        bench.events("A", stored(PROMPT, label=lease.label))
    assert bench.cached(hashed(LONGER), "A") == 1280
    bench.events("A", BlocksRemoved(hashes(PROMPT)[30:]))
    assert bench.cached(hashed(LONGER), "A") == 480


@pytest.mark.parametrize(
    ("hashing", "hashed", "left"), [("token", as_tokens, 480), ("string", as_text, 1280)]
)
def test_with_no_label_ids_are_hashed_or_the_estimate_stands(hashing, hashed, left):
    bench = Bench("A", EVENTS, hashing=hashing)
    lease = bench.submit(hashed(PROMPT), labelled=False)
    bench.events("A", stored(PROMPT))
    bench.now += 5
    bench.scheduler.done(lease, reply(PROMPT), bench.now)
    bench.now += 5
    bench.events("A", BlocksRemoved(hashes(PROMPT)[30:]))
    assert (lease.label, bench.cached(hashed(LONGER), "A")) == ("", left)


def test_a_replica_that_was_warm_before_its_events_were_followed_is_followed_too(hashed):
    bench = Bench("A", EVENTS)
    bench.store(hashed, PROMPT, "A", first=10, cached=160)
    assert bench.cached(hashed(LONGER), "A") == 1280
    bench.events("A", BlocksRemoved(hashes(PROMPT)[30:]))
    assert bench.cached(hashed(LONGER), "A") == 480


def test_a_hybrid_models_partial_blocks_do_not_blind_the_index(hashed):
    bench = Bench("A", {"events": True})
    lease = bench.submit(hashed(LONGER))
    tail = stored(LONGER, 32, first=42, label=lease.label)
    bench.events("A", stored(PROMPT, 128, label=lease.label), tail)
    bench.scheduler.done(lease, reply(LONGER), bench.now)
    bench.events("A", BlocksRemoved([*tail.hashes, *hashes(PROMPT, 128)[5:]]))
    assert bench.cached(hashed(LONGER), "A") == 640


@pytest.mark.parametrize("info", [{}, EVENTS])
def test_a_prompt_whose_client_gave_up_on_the_reply_goes_back_there(hashed, info):
    bench = Bench(info=info)
    bench.serve(hashed(PROMPT), "B", Outcome(), seconds=30)
    again = bench.preview(hashed(PROMPT))
    assert (again.replica, again.match > 0.9) == ("B", True)


def test_a_text_shorter_than_a_chunk_finds_its_cache():
    bench, text = Bench(info={"block_size": 16}), string_prefix(b"short " * 30, 256, ROOT)
    bench.serve(text, "B", reply(range(45)))
    again = bench.preview(text)
    assert (again.replica, again.expected_cached_tokens) == ("B", 32)
    assert bench.cached(string_prefix(b"other " * 30, 256, ROOT), "B") == 0


def test_a_swamped_replica_makes_a_dispatch_no_dearer(monkeypatch):
    bench, added, add = Bench("A", {"cache_tokens": 1000}, queue="off"), [], PrefixTree.add
    monkeypatch.setattr(PrefixTree, "add", lambda *given: (added.append(given), add(*given)))
    for number in range(200):
        bench.now += 1
        bench.submit(as_tokens(ids(number, 500)))
    assert 200 < len(added) < 10 * 200


def test_a_repeat_is_told_from_a_text_that_parts_in_its_last_chunk():
    bench, system = Bench("A"), ids("system", 132)
    prompt, sibling = (system + ids(name, 38) for name in ("one", "other"))
    bench.serve(as_text(prompt), outcome=reply(prompt, output=0))
    assert [bench.cached(as_text(each), "A") for each in (prompt, sibling)] == [169, 149]


def test_a_text_of_mixed_scripts_costs_no_other_entry():
    """Its questions have five times the tokens for their size."""
    bench, document, other = Bench("A"), ids("document", 1024), ids("other", 1024)
    bench.serve(as_text(other), outcome=reply(other, cached=0))
    for number in range(3):
        outcome = reply(document + ids(number, 5000), cached=1024 if number else 0)
        bench.serve(as_text(document + ids(number, 1000)), outcome=outcome)
    assert bench.cached(as_text(other), "A") > 1000

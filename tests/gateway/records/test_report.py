import json
import random
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefixgate.gateway.records.analysis.history import ReuseDistances
from prefixgate.gateway.records.analysis.misses import find_misses
from prefixgate.gateway.records.record import TokenizerName
from prefixgate.replicas.tokenizer_files import tokenizer_folder
from prefixgate.routing.prompt.tokenizer import Tokenizer
from tests.gateway.records.records import record, run, save

TOKENIZER = Tokenizer.from_folder(tokenizer_folder("sim"))
WORDS = "the a kite river flies over under red old stone and then slowly bridge we saw".split()  # noqa: SIM905


def fresh(seed, count):
    return random.Random(seed).choices(range(10, 50_000), k=count)


def prose(seed, count):
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def losses(records, **options):
    misses = find_misses(records, lambda tokenizer, ids: None, **options)
    return {cause: loss.tokens for cause, loss in misses.losses.items()}


def report(path, records):
    return json.loads(run("report", "--log", save(path, records), "--json").stdout)


def planted(cause, scale):
    """Two prompts with nothing in common with others; the second misses because of `cause`."""
    head, a, b, c = (fresh(f"{cause}{n}", size) for n, size in enumerate((16, 96, 96, 160 * scale)))
    same, tail = head + a + b + c, fresh(cause, 16)
    earlier, later, fields = {
        "evicted": (same, same, {}),
        "sent_elsewhere": (same, same, {"replica": "m-1"}),
        "replica_restarted": (same, same, {"replica_generation": 2}),
        "other_salt": (same, same, {"salt_digest": "blue"}),
        "other_image": (same, same, {"media_digests": ["dog"]}),
        "timestamp": ([*head, 1, 2, 3, *c], [*head, 4, 2, 5, *c], {"cached_tokens": 16}),
        "reordered_tools": (same, head + b + a + c, {"cached_tokens": 16}),
        "rewritten_history": (same, head + a + tail[::-1] + c, {"cached_tokens": 112}),
        "double_bos": (same, head[:1] + same, {}),
    }[cause]
    cat = {"media_digests": ["cat"]}
    yield record(f"{cause}-1", earlier, **cat)
    yield record(f"{cause}-2", later + tail, second=1, **cat | fields)


CAUSES = [
    "evicted",
    "timestamp",
    "sent_elsewhere",
    "reordered_tools",
    "replica_restarted",
    "rewritten_history",
    "other_salt",
    "double_bos",
    "other_image",
]


def test_each_planted_cause_is_named_and_ranked_with_its_pair(tmp_path):
    records = [r for n, cause in enumerate(CAUSES) for r in planted(cause, scale=30 - 3 * n)]
    rows = report(tmp_path / "log", records)["causes"]
    assert [row["cause"] for row in rows] == ["new_content", *CAUSES, "partial_block"]
    for row in rows[1:-1]:
        pair = row["example"]["earlier"], row["example"]["later"]
        assert pair == (f"{row['cause']}-1", f"{row['cause']}-2")
    shown = run("report", "--log", tmp_path / "log").stdout
    assert shown.index("Evicted") < shown.index("timestamp") < shown.index("Sent elsewhere")
    assert "after timestamp-1, timestamp-2 missed 4,320 tokens; they differ at index 16" in shown
    assert "lost" not in shown  # New content was never in a cache.


def chat(clock="09:00:00", tools="abc", turns=(0, 1, 2, 3), edit=""):
    listed = [
        {"name": f"tool_{name}", "description": prose(name, 12), "parameters": {"type": "object"}}
        for name in tools
    ]
    history = "".join(f"\nuser: {prose(n, 60)}{edit * (n == 1)}\nassistant: Noted." for n in turns)
    return f"{prose('rules', 120)} It is {clock}. {json.dumps(listed)} {prose('more', 60)}{history}"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"clock": "09:41:07"}, "timestamp"),
        ({"tools": "bac"}, "reordered_tools"),
        ({"tools": "cab"}, "reordered_tools"),
        ({"tools": "acb"}, "reordered_tools"),
        ({"turns": (1, 2, 3, 4)}, "rewritten_history"),
        ({"edit": " Sorry, no."}, "rewritten_history"),
        ({"turns": (0, 1, 2, 3, 4, 5)}, "new_content"),
        ({"turns": (6, 7, 8, 9)}, "new_content"),
    ],
)
def test_changes_to_real_text_are_told_apart(tmp_path, change, cause):
    earlier, later = (TOKENIZER.encode(text, False) for text in (chat(), chat(**change)))
    shared = next((n for n, id_ in enumerate(earlier) if later[n] != id_), len(earlier))
    sim = {"tokenizer": TokenizerName("sim")}
    records = [
        record("a", earlier, **sim),
        record("b", later, second=1, cached_tokens=shared // 16 * 16, **sim),
    ]
    named = {row["cause"] for row in report(tmp_path / "log", records)["causes"]}
    assert named - {"partial_block"} == {"new_content", cause}


def test_short_tools_that_change_places_count_as_reordered():
    head, a, b, rest = fresh(0, 32), fresh(1, 9), fresh(2, 9), fresh(3, 300)
    records = [record(1, head + a + b + rest), record(2, head + b + a + rest, cached_tokens=32)]
    assert losses(records)["reordered_tools"] == 300


def test_without_a_tokenizer_a_late_value_that_keeps_changing_is_a_timestamp():
    head, rest = fresh(0, 320), fresh(1, 320)
    records = [record(n, [*head, n, *rest], n, cached_tokens=320 * bool(n)) for n in range(9)]
    assert losses(records)["timestamp"] >= 7 * 320


def test_one_prompt_can_lose_tokens_to_several_causes():
    ids = fresh(0, 1000)
    records = [
        record(1, ids[:320]),
        record(2, ids[:650], 1, replica="m-1", cached_tokens=320),
        record(3, ids, 2, cached_tokens=16),
    ]
    assert losses(records) == {
        "new_content": 1000,
        "evicted": 304,
        "sent_elsewhere": 320,
        "partial_block": 10,
    }


@pytest.mark.parametrize("block", [16, 128, 544])
def test_a_perfect_cache_is_not_blamed_whatever_its_block_size(block):
    ids = fresh(0, 20_000)
    warm = [record(f"w{n}", fresh(n, block * n + 1), cached_tokens=block * n) for n in range(1, 10)]
    turns = [
        record(n, ids[: 901 * (n + 1)], n, cached_tokens=901 * n // block * block) for n in range(9)
    ]
    assert set(losses(warm + turns)) == {"new_content", "partial_block"}


def test_a_slow_request_is_not_blamed_for_one_that_came_later_and_finished_first():
    ids = fresh(0, 321)
    records = [record("fast", ids, second=1, cached_tokens=320), record("slow", ids, second=0)]
    assert losses(records) == {"new_content": 321, "partial_block": 1}


@pytest.mark.parametrize("delay", [{"queue_ms": 5000}, {"queue_ms": 1, "sent_ms": 5000}])
def test_a_request_that_was_queued_or_moved_counts_from_when_it_was_sent(delay):
    ids = fresh(0, 321)
    records = [record("prompt", ids, second=1), record("late", ids, cached_tokens=320, **delay)]
    assert losses(records) == {"new_content": 321, "partial_block": 1}
    assert find_misses(records, lambda *_: None).saved.total() == 0


@given(st.permutations(range(4)), st.sampled_from(["first_token_ms", "total_ms"]), st.booleans())
def test_a_burst_misses_for_one_reason_in_whichever_order_it_reaches_the_engine(order, end, before):
    ids = fresh(0, 321)
    burst = [
        record(n, ids, second=60, sent_ms=place + 1, cached_tokens=320 * bool(n), **{end: 100})
        for n, place in enumerate(order)
    ]
    lost = losses([record("old", ids, **{end: 100})] * before + burst)
    assert lost.get("evicted", 0) == 320 * before


def test_models_adapters_and_failed_requests_leave_nothing_to_reuse():
    ids = fresh(0, 100)
    records = [
        record(1, ids, status=400, cached_tokens=None),
        record(2, ids, model="other"),
        record(3, ids, adapter="poet"),
        record(4, ids),
    ]
    assert losses(records) == {"new_content": 300}


def test_what_the_log_does_not_show_is_counted_and_not_guessed(tmp_path):
    path = save(
        tmp_path / "log", [record(1, None, prompt_tokens=50), record(2, cached_tokens=None)]
    )
    path.write_bytes(path.read_bytes() + b'{"v":1,"id"')
    result = run("report", "--log", path, "--json")
    data = json.loads(result.stdout)
    assert (data["records"], data["bad_lines"], data["records_without_cached_tokens"]) == (2, 1, 1)
    assert [(row["cause"], row["tokens_lost"]) for row in data["causes"]] == [("unknown", 50)]
    assert "line 3" in result.stderr


@pytest.mark.parametrize("cached", [0, 16])
def test_a_log_without_one_hit_suggests_that_caching_is_off(tmp_path, cached):
    records = [record("a", fresh(0, 99)), record("b", fresh(0, 99), 1, cached_tokens=cached)]
    shown = run("report", "--log", save(tmp_path / "log", records)).stdout
    assert ("caching may be off" in shown) == (not cached)


def test_an_empty_log_has_an_empty_report(tmp_path):
    assert run("report", "--log", save(tmp_path / "log", [])).stdout.startswith("0 records")


PIECES = [fresh(n, 3 + 25 * n) for n in range(4)] + [[7] * 40]
PROMPTS = st.tuples(st.lists(st.sampled_from(PIECES), min_size=1), st.booleans(), st.floats(0, 1))


@given(st.lists(PROMPTS, max_size=12), st.sampled_from([8_000, 1 << 20]))
def test_every_missed_token_gets_exactly_one_cause(prompts, memory_bytes):
    records = []
    for n, (pieces, replica, share) in enumerate(prompts):
        ids = [id_ for piece in pieces for id_ in piece]
        records.append(record(n, ids, n, replica=str(replica), cached_tokens=int(share * len(ids))))
    missed = sum(record.prompt_tokens - record.cached_tokens for record in records)
    assert sum(losses(records, memory_bytes=memory_bytes).values()) == missed


@pytest.mark.parametrize(("length", "count"), [(4, 1000), (1000, 160)])
def test_memory_stays_bounded_and_a_prompt_in_use_is_never_forgotten(length, count):
    favourite, rest, budget = fresh(0, 33), fresh(1, length), 1 << 18
    records = (
        record(n, favourite if n % 10 == 0 else [n, *rest], n, replica=str(n % 2))
        for n in range(count)
    )
    tracemalloc.start()
    try:
        misses = find_misses(records, lambda tokenizer, ids: None, budget)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert misses.forgot
    assert peak < 1.5 * budget
    assert misses.losses["evicted"].tokens == (count // 10 - 1) * 32


def test_hits_are_shown_by_tier_with_what_a_tier_would_have_saved(tmp_path):
    a, b, c = (fresh(name, 1025) for name in "abc")
    tiers = {"gpu": 256, "host": 512, "disk": 0}
    records = [
        *(record(n, ids, second=n) for n, ids in enumerate((a, b, a))),
        record(3, b, second=3, replica="m-1"),
        record(4, c, second=4, cached_tokens=640, expected_tiers=tiers),
    ]
    log = save(tmp_path / "log", records)
    sizes = [word for size in (1025, 1125, 9999) for word in ("--tier-tokens", size)]

    found = json.loads(run("report", "--log", log, "--json", *sizes).stdout)

    assert found["cached_tokens_by_tier"] == {"gpu": 256, "host": 384}
    saved = [(row["host"], row["disk"]) for row in found["saved_by_a_tier"]]
    assert saved == [(0, 0), (100, 200), (1024, 2048)]
    text = run("report", "--log", log).stdout
    assert "host 384, gpu 256" in text
    assert "2,048 (45.7%)" in text
    assert "expected gpu 256, host 512, disk 0" in run("explain", "4", "--log", log).stdout


@given(st.lists(st.text("ab", min_size=1, max_size=5), max_size=25), st.integers(1, 12))
def test_the_saving_is_that_of_a_cache_that_drops_the_least_recently_used(prompts, blocks):
    held, hits, records = {}, 0, []
    for n, prompt in enumerate(prompts):
        chain = [prompt[:length] for length in range(1, len(prompt) + 1)]
        hits += sum(block in held for block in chain[:-1])  # The last token is always computed.
        for block in reversed(chain):
            held[block] = held.pop(block, None)
        held = dict(list(held.items())[-blocks:])
        records.append(record(n, [ord(each) for each in prompt for _ in range(16)], second=n))
    misses = find_misses(records, lambda *_: None, tier_sizes=[16 * blocks])
    assert misses.saved["host", 16 * blocks] == 16 * hits


def test_reuse_distances_stay_close_when_old_prompts_are_grouped():
    reuse = ReuseDistances()
    turns = [reuse.add(10) for _ in range(10_000)]
    for turn in turns[::997]:
        assert reuse.since(turn) == pytest.approx(10 * (10_000 - turn), rel=0.02)

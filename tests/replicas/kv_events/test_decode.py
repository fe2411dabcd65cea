"""Each vLLM version's events, and garbage."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Raw
from msgspec.msgpack import encode

from prefixgate.replicas.kv_events.decode import Decoder
from prefixgate.routing.messages import (
    BlocksCopied,
    BlocksRemoved,
    BlocksStored,
    CacheCleared,
    Medium,
)
from prefixgate.routing.prompt.hashing import root_key

HASH = 2**64 - 5
STORED = {
    "type": "BlockStored",
    "block_hashes": [HASH],
    "parent_block_hash": None,
    "token_ids": [7, 8],
    "block_size": 2,
    "lora_id": None,
    "medium": "GPU",
    "lora_name": None,
}
EXPECTED = BlocksStored([HASH], None, Raw(encode([7, 8])), 2, root_key("m"))


def decode(*events, decoder=None):
    return (decoder or Decoder("m")).decode(encode([1.5, events, 0]))


@pytest.mark.parametrize("spelling", [HASH, -5, b"\x01" * 24 + HASH.to_bytes(8, "big")])
@pytest.mark.parametrize(
    "shape",
    [
        lambda event: event,
        lambda event: event | {"new": [1]},
        lambda event: list(event.values())[:6],
        lambda event: list(event.values()),
        lambda event: [*event.values(), None, 3, None, {"newer": 1}],
    ],
)
def test_every_format_gives_the_same_event(spelling, shape):
    assert decode(shape(STORED | {"block_hashes": [spelling]})) == ([EXPECTED], 0)


def test_removals_and_resets_come_as_arrays_or_maps():
    arrays = ["BlockRemoved", [-5]], ["AllBlocksCleared"]
    maps = {"type": "BlockRemoved", "block_hashes": [HASH]}, {"type": "AllBlocksCleared"}
    assert decode(*arrays) == decode(*maps) == ([BlocksRemoved([HASH]), CacheCleared(True)], 0)


@pytest.mark.parametrize(
    "odd",
    [
        {"type": "BlockMoved"},
        ["BlockMoved", 1],
        None,
        STORED | {"block_hashes": ["text"]},
        STORED | {"lora_id": 3},
    ],
    ids=str,
)
def test_an_odd_event_is_counted_and_its_batch_kept(odd):
    assert decode(odd, STORED) == ([EXPECTED], 1)


def test_tier_events_come_together_by_their_medium_and_labels_are_kept():
    bare = STORED | {"token_ids": [], "block_size": 0}
    events, skipped = decode(
        STORED | {"session_id": "lease"},
        *(bare | {"medium": "CPU", "block_hashes": [n]} for n in (2, 1)),
        bare | {"medium": "STORAGE"},
        bare | {"medium": "STORAGE", "locality": "LOCAL"},
        bare | {"medium": "TAPE"},
        ["BlockRemoved", [3], "cpu"],
    )
    assert (events[0].label, events[0].ids(), skipped) == ("lease", [7, 8], 0)
    assert events[1:] == [
        BlocksCopied([2, 1], Medium.HOST),
        BlocksCopied([HASH], Medium.DISK),
        BlocksCopied([HASH], Medium.OWN_DISK),
        BlocksRemoved([3], Medium.HOST),
    ]


@pytest.mark.parametrize(
    ("adapter", "keys", "root"),
    [
        (None, None, root_key("m")),
        (None, ["poet"], root_key("m", "poet")),
        ("poet", ["poet"], root_key("poet")),
        ("poet", ["poet", ["image", 3], "red", b"digest"], root_key("poet", "red")),
    ],
)
def test_the_root_covers_adapter_and_salt(adapter, keys, root):
    (event,), _ = decode(STORED | {"lora_name": adapter, "extra_keys": [keys]})
    assert event.root == root


def test_a_hybrid_model_is_followed_by_one_full_attention_group():
    decoder, kinds = Decoder("m"), ["sliding_window", "full_attention", "mamba", "full_attention"]
    stores = [STORED | {"group_idx": n, "kv_cache_spec_kind": k} for n, k in enumerate(kinds)]
    removals = [{"type": "BlockRemoved", "block_hashes": [n], "group_idx": n} for n in range(4)]

    assert decode(stores[0], decoder=decoder) == ([], 0)
    assert not decoder.useful
    assert decode(*stores, *removals, decoder=decoder) == ([EXPECTED, BlocksRemoved([1])], 0)
    assert decoder.useful


@given(st.binary(max_size=8), st.integers(0, 120))
def test_damaged_bytes_never_raise(noise, at):
    payload = encode([1.5, [STORED], 0])
    events, skipped = Decoder("m").decode(payload[:at] + noise + payload[at + len(noise) :])
    assert len(events) <= 1
    assert skipped <= 2


@pytest.mark.parametrize(
    "payload", [b"", b"\x91" * 100_000, b"\xdd\xff\xff\xff\xff", b"\x81\x80\x00"], ids=len
)
def test_a_batch_that_is_not_one_is_counted(payload):
    assert Decoder("m").decode(payload) == ([], 1)


VALUES = st.recursive(
    st.none()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.text(max_size=3)
    | st.binary(max_size=3),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=5,
)


@given(st.dictionaries(st.sampled_from([*STORED, "extra_keys", "group_idx"]), VALUES, max_size=2))
def test_whatever_the_fields_hold_only_sound_events_come_out(changes):
    events, _ = decode(STORED | changes, list((STORED | changes).values()))
    for event in events:
        assert all(0 <= each < 2**64 for each in event.hashes)
        if isinstance(event, BlocksStored) and (ids := event.ids()) is not None:
            assert len(ids) == len(event.hashes) * event.block_size
            assert all(0 <= token < 2**32 for token in ids)


def test_a_batch_reads_the_same_the_quick_way_and_the_general_one():
    def one():
        hashes = [rng.choice([HASH, -5, 3, b"\1" * 32]) for _ in range(rng.randrange(3))]
        kind = rng.choice(["BlockRemoved"] * 4 + ["BlockStored", "Unknown"])
        where = {"medium": rng.choice(["GPU"] * 5 + ["CPU", None]), "group_idx": rng.randrange(2)}
        return STORED | where | {"type": kind, "block_hashes": hashes}

    def block_by_block(events):
        parts = (event.hashes if type(event) is BlocksRemoved else [event] for event in events)
        return [each for part in parts for each in part]

    rng = random.Random(1)
    for _ in range(300):
        events = [one() for _ in range(rng.randrange(12))]
        quick, general = decode(*events), decode(*events, ["AllBlocksCleared"])
        assert (block_by_block(quick[0]), quick[1]) == (block_by_block(general[0][:-1]), general[1])

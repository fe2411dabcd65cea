import secrets
from itertools import count

import msgspec
import pytest
import zmq

from tests.support.sim_client import keys
from tests.support.waiting import wait_until

WAIT_MS = 30_000
END = b"\xff" * 8
STORED = (
    "type block_hashes parent_block_hash token_ids block_size lora_id medium lora_name extra_keys "
    "group_idx kv_cache_spec_kind"
)


class Listener:
    def __init__(self, socket):
        self.socket = socket
        self.frames = []

    def events(self):
        """Those of the next batch."""
        assert self.socket.poll(WAIT_MS), "no KV events came"
        self.frames.append(self.socket.recv_multipart())
        _, events, rank = msgspec.msgpack.decode(self.frames[-1][2])
        assert rank == 0
        return events

    def until(self, wanted):
        """The first event that is `wanted`, and all that came with it or before it."""
        seen = []
        while not (found := [event for event in seen if wanted(event)]):
            seen += self.events()
        return found[0], seen

    def stored(self, ids):
        return self.until(lambda event: event.get("token_ids") == ids)[0]


@pytest.fixture
def context():
    context = zmq.Context()
    yield context
    context.destroy(linger=0)


@pytest.fixture
def source(engine):
    return engine.get("/kv_event_sources").json()["0"]


@pytest.fixture
def listener(engine, block, context, source):
    socket = context.socket(zmq.SUB)
    socket.subscribe(b"")
    socket.connect(source["endpoint"])

    def subscribed():
        engine.cached([7] * block, cache_salt=secrets.token_hex(8))
        return socket.poll(100)

    wait_until(subscribed)
    return Listener(socket)


def test_the_source_is_listed(source):
    assert keys(source) == (
        "enable_kv_cache_events publisher endpoint replay_endpoint buffer_steps hwm max_queue_size "
        "topic"
    )


def test_stored_blocks_form_a_chain(engine, block, salt, listener):
    ids = list(range(100, 100 + 3 * block))
    engine.cached(ids[: 2 * block + 5], cache_salt=salt)
    root = listener.stored(ids[: 2 * block])
    assert keys(root) == STORED
    assert [type(each) for each in root["block_hashes"]] == [int, int]
    assert list(root.values())[2:] == [
        *(None, ids[: 2 * block], block, None, "GPU", None),
        *([[salt], None], 0, "full_attention"),
    ]
    engine.cached(ids, cache_salt=salt)
    child = listener.stored(ids[2 * block :])
    assert (child["parent_block_hash"], child["extra_keys"]) == (root["block_hashes"][1], [None])
    numbers = [int.from_bytes(frames[1]) for frames in listener.frames]
    assert numbers == list(range(numbers[0], numbers[-1] + 1))
    assert {(topic, len(number)) for topic, number, _ in listener.frames} == {(b"", 8)}


def test_a_recomputed_last_block_is_stored_again(engine, block, salt, listener):
    ids = list(range(200, 200 + block))
    engine.cached(ids, cache_salt=salt)
    engine.cached(ids, cache_salt=salt)
    assert listener.stored(ids) == listener.stored(ids)


def test_replay_repeats_batches_and_marks_its_end(engine, block, salt, listener, context, source):
    engine.cached([9] * block, cache_salt=salt)
    listener.stored([9] * block)
    dealer = context.socket(zmq.DEALER)
    dealer.connect(source["replay_endpoint"])
    dealer.send_multipart([b"", listener.frames[0][1]])
    replies = []
    while not replies or replies[-1][2] != END:
        assert dealer.poll(WAIT_MS)
        replies.append(dealer.recv_multipart())
    assert replies[: len(listener.frames)] == [[b"", *frames] for frames in listener.frames]
    assert replies[-1] == [b"", b"", END, b""]


def test_a_reset_empties_the_cache_and_is_told_with_the_next_step(engine, block, salt, listener):
    ids = [8] * (block + 1)
    engine.cached(ids, cache_salt=salt)
    listener.stored(ids[:-1])
    wait_until(lambda: engine.post("/reset_prefix_cache").json()["success"])
    assert engine.cached(ids, cache_salt=salt) == 0
    cleared, stored = listener.events()
    assert (cleared, stored["token_ids"]) == ({"type": "AllBlocksCleared"}, ids[:-1])


def test_a_full_cache_evicts_the_oldest_prefix_from_its_tail(engine, block, salt, listener):
    wait_until(lambda: engine.post("/reset_prefix_cache").json()["success"])
    oldest = list(range(300, 300 + 3 * block))
    engine.cached(oldest, cache_salt=salt)
    hashes = listener.stored(oldest)["block_hashes"]
    # Fill it exactly. One block of the total is never used.
    left, fillers = int(engine.cache_info()["num_gpu_blocks"]) - 1 - 3, count(400)
    while left:
        size = min(left, 8)
        engine.cached([next(fillers)] * size * block, cache_salt=salt)
        left -= size
    engine.cached([5] * 2 * block, cache_salt=salt)
    _, seen = listener.until(lambda event: event.get("token_ids") == [5] * 2 * block)
    assert [event for event in seen if event["type"] == "BlockRemoved"] == [
        {"type": "BlockRemoved", "block_hashes": [key], "medium": "GPU", "group_idx": 0}
        for key in (hashes[2], hashes[1])
    ]
    assert engine.cached(oldest, cache_salt=salt) == block


@pytest.mark.parametrize(("body", "label"), [({}, "header"), ({"session_id": "body"}, "body")])
def test_stored_blocks_carry_the_requests_session(engine, block, salt, listener, body, label):
    ids = [11] * block
    body = {"prompt": [*ids, 1], "max_tokens": 1, "cache_salt": salt, **body}
    engine.post("/v1/completions", json=body, headers={"X-Session-ID": "header"}).raise_for_status()
    assert listener.stored(ids)["session_id"] == label

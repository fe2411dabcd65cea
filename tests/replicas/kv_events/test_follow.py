"""Following events over real ZeroMQ sockets."""

import asyncio
import json
import os
import secrets
import signal

import httpx
import pytest
import zmq
import zmq.asyncio
from msgspec.msgpack import encode

from prefixgate.replicas.replica import EventCounts
from prefixgate.routing.messages import BatchMark, BlocksStored, CacheCleared
from prefixgate.routing.prompt.hashing import root_key
from tests.support.vllm import BLOCK_SIZE
from tests.support.waiting import free_port, until

ANY_PORT = "tcp://127.0.0.1:*"


class Publisher:
    """Batch n removes block n, so the events show which batches arrived."""

    def __init__(self, context, endpoint=ANY_PORT, replay=ANY_PORT, connect=False):
        self.socket = context.socket(zmq.XPUB)  # Unlike PUB, it shows when a subscriber is there.
        (self.socket.connect if connect else self.socket.bind)(endpoint)
        self.router = context.socket(zmq.ROUTER)
        self.router.bind(replay or ANY_PORT)
        self.config = {
            "endpoint": self.socket.last_endpoint.decode(),
            "replay_endpoint": replay and self.router.last_endpoint.decode(),
        }
        self.kept = []
        self.lose_once = set()
        self.replaying = asyncio.create_task(self._replay())

    async def send(self, *sequences):
        for sequence in sequences:
            self.kept.append(sequence)
            await self.socket.send_multipart(frames(sequence))

    async def _replay(self):
        while True:
            client, _, start = await self.router.recv_multipart()
            wanted = {n for n in self.kept if n >= int.from_bytes(start, "big")} - self.lose_once
            self.lose_once = set()
            for sequence in sorted(wanted):
                await self.router.send_multipart([client, b"", *frames(sequence)])
            await self.router.send_multipart([client, b"", b"", b"\xff" * 8, b""])

    def close(self):
        self.replaying.cancel()
        self.socket.close(linger=0)
        self.router.close(linger=0)


def frames(sequence):
    return [b"", sequence.to_bytes(8, "big"), encode([0.0, [["BlockRemoved", [sequence]]]])]


@pytest.fixture
async def publish():
    context, made = zmq.asyncio.Context(), []
    yield lambda *args, **options: made.append(Publisher(context, *args, **options)) or made[-1]
    for publisher in made:
        publisher.close()
    context.term()


def listed(rig, config):
    engine = rig.engine()
    engine.state["sources"] = json.dumps({"0": config})
    return rig.model(urls=(engine.url,))


async def follow(rig, publisher):
    (replica,) = await rig.start(listed(rig, publisher.config))
    await publisher.socket.recv()
    await until(lambda: replica.events)
    return replica


async def expect(rig, *expected):
    def told():
        events = [e for e in rig.seen.events["m-0"] if not isinstance(e, BatchMark)]
        return ["clear" if e == CacheCleared() else e.hashes[0] for e in events]

    await until(lambda: len(told()) >= len(expected))
    assert told() == list(expected)


async def test_earlier_batches_are_replayed_and_none_comes_twice(rig, publish):
    publisher = publish()
    publisher.kept, publisher.lose_once = [0, 1, 2, 3], {1}
    replica = await follow(rig, publisher)
    await publisher.send(3, 4, 4, 5)
    await expect(rig, 0, 1, 2, 3, 4, 5)
    assert replica.event_counts == EventCounts(batches=6)


@pytest.mark.parametrize(("same", "again"), [(True, [2, 3]), (False, ["clear", 0, 1, 2, 3])])
async def test_a_restored_index_is_told_what_followed_its_mark(rig, publish, same, again):
    publisher = publish()
    replica = await follow(rig, publisher)
    await publisher.send(0, 1, 2, 3)
    await expect(rig, 0, 1, 2, 3)
    mark = [e for e in rig.seen.events["m-0"] if isinstance(e, BatchMark)][1]
    replica.engines[0].rewind.to(mark if same else BatchMark(1, digest=0))
    await publisher.send(4)
    await expect(rig, 0, 1, 2, 3, *again, 4)


async def test_a_gap_is_replayed(rig, publish):
    publisher = publish()
    publisher.kept = [41]
    replica = await follow(rig, publisher)
    await expect(rig, 41)
    await publisher.send(42)
    await until(lambda: replica.event_counts.batches == 2)
    publisher.kept += [43, 44]
    await publisher.send(45)
    await expect(rig, 41, 42, 43, 44, 45)


@pytest.mark.parametrize("replay", [None, ANY_PORT], ids=["no replay", "no longer kept"])
async def test_a_gap_that_cannot_be_filled_drops_what_is_known(rig, publish, replay):
    publisher = publish(replay=replay)
    replica = await follow(rig, publisher)
    await publisher.send(41)
    await expect(rig, 41)
    await publisher.send(45)
    await expect(rig, 41, "clear", 45)
    assert replica.event_counts.gaps == 1


async def test_a_sequence_that_goes_backwards_means_an_empty_cache(rig, publish):
    publisher = publish(replay=None)
    await follow(rig, publisher)
    await publisher.send(0, 1, 2, 0, 1)
    await expect(rig, 0, 1, 2, "clear", 0, 1)


async def test_garbage_is_counted_and_the_subscriber_lives_on(rig, publish):
    publisher = publish(replay=None)
    replica = await follow(rig, publisher)
    await publisher.socket.send(b"one frame")
    await publisher.socket.send_multipart([b"", bytes(8), b"\xc1"])
    await publisher.send(1)
    await expect(rig, 1)
    assert replica.event_counts.skipped == 2


async def test_a_publisher_that_goes_and_returns_is_followed_afresh(rig, publish):
    publisher = publish()
    replica = await follow(rig, publisher)
    await publisher.send(0, 1)
    await expect(rig, 0, 1)

    publisher.close()
    await until(lambda: not replica.events)
    again = publish(*publisher.config.values())
    await again.socket.recv()
    await again.send(0)

    await expect(rig, 0, 1, "clear", 0)
    assert replica.events


async def test_the_gateway_binds_where_the_engine_connects(rig, publish):
    publisher = publish(f"tcp://127.0.0.1:{free_port()}", connect=True)
    await follow(rig, publisher)
    await publisher.send(0)
    await expect(rig, 0)


@pytest.mark.parametrize("endpoint", ["ipc://{folder}/missing", "ipc://" + "x" * 200, "inproc://e"])
async def test_events_that_cannot_arrive_are_not_claimed(rig, caplog, endpoint):
    (replica,) = await rig.start(listed(rig, {"endpoint": endpoint.format(folder=rig.folder)}))
    assert not replica.events
    assert "its cache is estimated" in caplog.text


async def test_events_can_be_turned_off_and_on(rig, publish):
    model = listed(rig, publish().config)
    (replica,) = await rig.start(model, kv_events="off")
    assert not replica.events
    await rig.apply(model)
    await until(lambda: replica.events)
    await rig.apply(model, kv_events="off")
    await until(lambda: not replica.events)


async def test_a_restarted_engine_is_heard_and_its_old_process_is_not(rig, publish):
    (replica,) = await rig.start(rig.model())

    async def publisher_of_this_launch():
        config = json.loads(rig.started(replica)["argv"][-1])
        publisher = publish(config["endpoint"], config["replay_endpoint"])
        await publisher.socket.recv()
        return publisher

    old = await publisher_of_this_launch()
    await old.send(0, 1)
    await expect(rig, 0, 1)
    os.kill(replica.pid, signal.SIGKILL)
    await until(lambda: replica.generation == 1 and replica.routable)

    new = await publisher_of_this_launch()
    await old.send(2)
    await new.send(0)
    await expect(rig, 0, 1, 0)


@pytest.mark.real
async def test_real_vllms_events_are_found_and_understood(rig, real_vllm):
    model = rig.model(name=real_vllm.model, urls=(real_vllm.url,))
    ids, salt = list(range(100, 101 + 2 * BLOCK_SIZE)), secrets.token_hex(8)
    async with httpx.AsyncClient(timeout=300) as client:
        body = {"prompt": ids, "max_tokens": 1, "cache_salt": salt}
        (await client.post(f"{real_vllm.url}/v1/completions", json=body)).raise_for_status()

    (replica,) = await rig.start(model)  # Afterwards, so that the blocks come by replay.

    root, events = root_key(real_vllm.model, salt), rig.seen.events[replica.id]
    (event,) = await until(
        lambda: [e for e in events if isinstance(e, BlocksStored) and e.root == root]
    )
    assert (event.ids(), event.block_size, event.parent) == (ids[:-1], BLOCK_SIZE, None)
    assert (replica.events, replica.block_size) == (True, BLOCK_SIZE)
    assert replica.event_counts.skipped == 0

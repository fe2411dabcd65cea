"""Work that the gateway puts off or skips leaves the same results."""

import asyncio
import json
import random

import pytest

from prefixgate.gateway.relay.upstream.connection import ConnectionPool
from prefixgate.gateway.relay.upstream.errors import Broken
from prefixgate.gateway.relay.upstream.exchange import fetch
from prefixgate.gateway.relay.upstream.sse import Framer
from tests.support.gateway import gateway_on_sims, user
from tests.support.texts import prose

USUAL = (
    b"HTTP/1.1 200 OK\r\ndate: Thu, 01 Jan 2026 00:00:00 GMT\r\nserver: uvicorn\r\n"
    b"content-length: 9\r\ncontent-type: application/json\r\n\r\n"
    b'{"a":123}'
)


def test_events_are_cut_alike_from_short_and_long_pieces():
    rng, filler = random.Random(1), b"a" * 20_000
    for _ in range(500):
        data = b"".join(rng.choices([b"\n", b"\n", b"data: a", b"b"], k=rng.randrange(12)))
        short, long = Framer(), Framer()
        assert short.feed(data) == long.feed(data + filler)
        assert short.pending + filler == long.pending


async def test_a_long_conversation_is_tokenised_as_the_engine_does_on_every_turn(tmp_path):
    async with gateway_on_sims(tmp_path, 1, routing={"hashing": "token"}) as gateway:
        talk, ours = [], []
        gateway.gateway.recorder.listeners.append(
            lambda progress, record: ours.append(progress.keys.ids[0])
        )
        for turn, (count, words) in enumerate([(1, 1500), (2, 10), (1, 4000), (70, 5)]):
            talk += [user(prose(turn, words))] * count
            record = await gateway.record_of(await gateway.chat(talk))
            assert (record["warnings"], record["prompt_token_ids"]) == ([], list(ours[-1]))
            assert not isinstance(ours[-1], list)
        assert record["expected_cached_tokens"] == record["cached_tokens"] > 0


@pytest.mark.parametrize("ending", [b"", b"HTTP/1.1 500 Stray\r\n\r\n", None])
async def test_a_reply_is_read_wherever_it_is_split(ending):
    """`ending` follows the body; None: the replica closes before its last byte."""
    cuts, connections = list(range(1, len(USUAL) - 1)), []

    async def replica(reader, writer):
        connections.append(writer)
        while await reader.read(1000):
            cut = cuts.pop()
            writer.write(USUAL[:cut])
            for _ in range(3):
                await asyncio.sleep(0)
            if ending is None:
                writer.write(USUAL[cut:-1])
                break
            writer.write(USUAL[cut:] + ending)
        writer.close()

    async with await asyncio.start_server(replica, "127.0.0.1", 0) as server:
        origin = ConnectionPool(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", None)
        while cuts and ending is None:
            with pytest.raises(Broken):
                await fetch(origin, "/", None, 10)
        while cuts:
            status, headers, body = await fetch(origin, "/", None, 10)
            assert (status, json.loads(body)) == (200, {"a": 123})
            assert headers == [("content-type", "application/json")]
        origin.close()
    assert (len(connections) == 1) == (ending == b"")

"""How bytes and connections are handled between the client and a replica."""

import asyncio
import json
import random
import socket

import pytest
from aiohttp import web

from prefixgate.gateway.relay.upstream.connection import IDLE_S
from tests.support.gateway import CHAT, events_of, gateway_before, gateway_on_sims, text_of, user
from tests.support.scripted import DONE, delta, open_stream, role, scripted, whole
from tests.support.texts import prose
from tests.support.waiting import until

HI = {"messages": [user("hi")]}


async def raw_request(gateway, body, version="1.1", receive_buffer=None):
    """Sends a chat on a socket of its own, and reads nothing."""
    sock = socket.socket()
    if receive_buffer:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    sock.connect(("127.0.0.1", gateway.http.base_url.port))
    reader, writer = await asyncio.open_connection(sock=sock)
    content = json.dumps(body)
    head = f"POST {CHAT} HTTP/{version}\r\nHost: a\r\nContent-Length: {len(content)}\r\n\r\n"
    writer.write((head + content).encode())
    return reader, writer


async def test_each_event_is_relayed_at_once_to_a_client_that_offers_gzip(tmp_path):
    seen = asyncio.Queue()

    async def script(request):
        response = await open_stream(request)
        for piece in (role([1]), delta("a", [2]), delta("b", [3])):
            await response.write(piece)
            await seen.get()
        await response.write(delta("", [4], "stop") + DONE)
        return response

    async with scripted(script) as replica, gateway_before(tmp_path, replica) as gateway:
        assert "gzip" in gateway.http.headers["accept-encoding"]
        async with gateway.stream(CHAT, **HI) as reply:
            lines = [seen.put_nowait(line) async for line in reply.aiter_lines() if line]
    assert (reply.headers["content-type"], len(lines)) == ("text/event-stream", 5)
    assert "content-encoding" not in reply.headers


async def test_text_and_record_are_the_same_wherever_the_replica_splits_its_bytes(tmp_path):
    middle = delta("né 雪 🦊", [5, 6])
    cuts, begun = iter(range(len(middle) + 1)), asyncio.Queue()

    async def script(request):
        response, cut = await open_stream(request), next(cuts)
        await response.write(role([1, 2]) + middle[:cut])
        await begun.get()
        await response.write(middle[cut:] + delta("", [7], "stop") + DONE)
        return response

    async with (
        scripted(script) as replica,
        gateway_before(tmp_path, replica, token_log={"output_ids": True}) as gateway,
    ):
        for _ in range(len(middle) + 1):
            async with gateway.stream(CHAT, **HI) as reply:
                begun.put_nowait(None)
                await reply.aread()
            assert text_of(reply) == "né 雪 🦊"
        for record in await gateway.records(len(middle) + 1):
            assert (record["prompt_token_ids"], record["output_token_ids"]) == ([1, 2], [5, 6, 7])


async def test_a_first_event_of_megabytes_is_relayed_and_logged(tmp_path):
    ids = [random.Random(1).randrange(10**5, 10**6)] * 300_000

    async def script(request):
        response = await open_stream(request)
        await response.write(role(ids) + delta("a", [1]) + delta("b", [2], "stop") + DONE)
        return response

    async with scripted(script) as replica, gateway_before(tmp_path, replica) as gateway:
        reply = await gateway.chat("hi", stream=True)
        assert (text_of(reply), events_of(reply.text)[0]["prompt_token_ids"]) == ("ab", None)
        assert (await gateway.record_of(reply))["prompt_token_ids"] == ids


@pytest.mark.parametrize("when", ["not streamed", "before the first event", "in mid-stream"])
async def test_a_client_that_leaves_cancels_the_work_with_no_retry_or_penalty(tmp_path, when):
    async with gateway_on_sims(tmp_path, 2) as gateway:
        for sim in gateway.engines:
            sim.fault(**({"cut": "stall", "after_chunks": 2} if "mid" in when else {"hang": True}))
        reader, writer = await raw_request(gateway, {**HI, "stream": when != "not streamed"})
        (request,) = await until(lambda: [r for sim in gateway.engines for r in sim.requests])
        if "mid" in when:
            await reader.readuntil(b"data: ")
        writer.close()
        await until(lambda: request.cancelled)
        (record,) = await gateway.records(1)
        # Whether the engine had time for a token of a whole reply depends on the machine's speed.
        timed = {"usage_estimated"} if when == "not streamed" else set()
        assert (record["status"], set(record["warnings"]) - timed) == (499, {"cancelled"})
        assert (record["attempts"], record["ids_from"]) == (1, "engine")
        assert sum(len(sim.requests) for sim in gateway.engines) == 1
        assert [(r["state"], r["in_flight"]) for r in await gateway.replicas()] == [
            ("ready", 0)
        ] * 2


async def test_a_replica_that_closes_idle_connections_fails_no_request(tmp_path):
    """The pauses straddle the replica's idle limit, so that some sends cross its close."""
    pauses = random.Random(1)
    async with (
        scripted(keepalive_timeout=0.02) as replica,
        gateway_before(tmp_path, replica) as gateway,
    ):
        for _ in range(100):
            await asyncio.sleep(pauses.uniform(0.017, 0.021))
            assert (await gateway.chat("hi")).status_code == 200
        assert await gateway.all_ready()
    assert IDLE_S < 5, "vLLM closes idle connections after 5 s"


async def test_a_kept_connection_that_closes_as_it_is_used_costs_no_attempt(tmp_path):
    used = set()

    async def script(request):
        if request.transport in used:
            request.transport.abort()
        used.add(request.transport)
        return whole()

    async with scripted(script) as replica, gateway_before(tmp_path, replica) as gateway:
        replies = [await gateway.chat("hi") for _ in range(3)]
        assert [(await gateway.record_of(reply))["attempts"] for reply in replies] == [1] * 3
    assert len(replica.bodies) == 5


async def test_there_is_no_cap_on_connections_to_a_replica(tmp_path):
    release = asyncio.Event()

    async def script(request):
        await release.wait()
        return whole()

    async with scripted(script) as replica, gateway_before(tmp_path, replica) as gateway:
        clients = [await raw_request(gateway, {"messages": [user(f"hi {i}")]}) for i in range(300)]
        await until(lambda: replica.in_flight == 300)
        probes = replica.paths.count("/health")
        await until(lambda: replica.paths.count("/health") > probes)
        release.set()
        for reader, writer in clients:
            assert b" 200 " in await reader.readline()
            writer.close()


async def test_a_slow_reader_slows_only_its_own_stream_and_loses_nothing(tmp_path):
    piece, total, written = delta("x" * 65_000, [1]), 600, [0]

    async def script(request):
        if b"slow" not in replica.bodies[-1]:
            return whole()
        response = await open_stream(request)
        for _ in range(total):
            await response.write(piece)
            written[0] += 1
        await response.write(delta("", [2], "stop") + DONE)
        return response

    async with scripted(script) as replica, gateway_before(tmp_path, replica) as gateway:
        body = {"messages": [user("slow")], "stream": True}
        reader, writer = await raw_request(gateway, body, "1.0", receive_buffer=65_536)
        await until(lambda: written[0])
        before = None
        while before != written[0]:
            before = written[0]
            for _ in range(5):
                assert (await gateway.chat("quick")).status_code == 200
        assert written[0] < total / 2, "the gateway buffered the stream"
        stream = await reader.read()
        writer.close()
    assert stream.count(b"x" * 65_000) == total
    assert stream.endswith(DONE)


async def test_a_client_that_never_reads_is_cut_off_and_its_work_cancelled(tmp_path):
    async def script(request):
        response = await open_stream(request)
        while True:
            await response.write(delta("x" * 65_000, [1]))

    async with (
        scripted(script) as replica,
        gateway_before(tmp_path, replica, server={"write_timeout_s": 0.2}) as gateway,
    ):
        _, writer = await raw_request(gateway, {**HI, "stream": True}, receive_buffer=4096)
        assert (await gateway.records(1))[0]["status"] == 499
        await until(lambda: replica.in_flight == 0)
        writer.close()


async def test_a_reply_that_ends_with_its_connection_is_whole(tmp_path):
    async def script(request):
        head = b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n"
        request.transport.write(head + role([1]) + delta("a", [2], "stop") + DONE.strip())
        request.transport.close()
        return web.Response()

    async with scripted(script) as replica, gateway_before(tmp_path, replica) as gateway:
        reply = await gateway.chat("hi", stream=True)
    assert (text_of(reply), reply.text.count("[DONE]")) == ("a", 1)


async def test_open_streams_count_as_load_through_health_checks_until_each_ends(tmp_path):
    ends = asyncio.Semaphore(0)

    async def script(request):
        response = await open_stream(request)
        await response.write(role([1]))
        await ends.acquire()
        await response.write(delta("a", [2], "stop") + DONE)
        return response

    async with (
        scripted(script) as replica,
        gateway_before(tmp_path, replica, health={"interval_s": 0.02}) as gateway,
    ):
        calls = [asyncio.create_task(gateway.chat(prose(i, 5), stream=True)) for i in range(8)]
        await until(lambda: replica.in_flight == 8)
        last_round = replica.paths.count("/health") + 20
        while replica.paths.count("/health") < last_round:
            assert await gateway.in_flight() == 8
        for left in reversed(range(8)):
            ends.release()
            await until(lambda left=left: sum(not call.done() for call in calls) == left)
            assert await gateway.in_flight() == left

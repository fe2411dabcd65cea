"""What the main port does with raw connections: pipelining, malformed heads, and closing."""

import asyncio
import json
import random
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from tests.chaos.excesses import attempt, connected, head, read_verdict, whole
from tests.gateway.test_limits import MIB, chat_of, limited
from tests.support.gateway import CHAT, gateway_before, user
from tests.support.scripted import DONE, delta, open_stream, role, scripted
from tests.support.scripted import whole as whole_reply
from tests.support.sim import sim_engine
from tests.support.waiting import until

HEALTH = b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"


def chat(text, *headers, **fields):
    return b"".join(whole(json.dumps({"messages": [user(text)], **fields}).encode(), *headers))


@asynccontextmanager
async def echoing(folder, **sections):
    async with (
        scripted(handler=echo) as replica,
        gateway_before(folder, replica, **sections) as gateway,
    ):
        gateway.port = gateway.http.base_url.port
        yield gateway


async def echo(request):
    if request.path != CHAT:
        return web.Response(status=200 if request.path == "/health" else 404)
    body = await request.json()
    text = body["messages"][0]["content"]
    if not body.get("stream"):
        return whole_reply(text)
    response = await open_stream(request)
    await response.write(role([1]) + delta(text, [2], "stop") + DONE)
    return response


@pytest.mark.parametrize("seed", range(4))
async def test_pipelined_requests_are_answered_in_order_however_they_are_cut(tmp_path, seed):
    rng = random.Random(seed)
    texts = [f"<{n}>" + "a" * rng.choice([0, 10, 200_000]) for n in range(12)]
    sent = b"".join(map(chat, texts))
    async with echoing(tmp_path) as gateway, connected(gateway.port) as (reader, writer):
        while sent:
            size = rng.choice([1, 7, 60, 50_000, MIB if seed else 1])
            writer.write(sent[:size])
            sent = sent[size:]
            await asyncio.sleep(0)
        for text in texts:
            status, body, _ = await read_verdict(reader)
            assert (status, json.loads(body)["choices"][0]["message"]["content"]) == (200, text)


@pytest.mark.slow
async def test_a_client_that_sends_far_ahead_is_made_to_wait(tmp_path):
    async def script(request):
        await asyncio.Event().wait()

    async with limited(tmp_path, script) as gateway, connected(gateway.port) as (_, writer):
        writer.write(chat("hi") + HEALTH * MIB)
        await until(lambda: gateway.replica.in_flight)
        for _ in range(50):
            assert (await gateway.http.get("/health")).status_code == 200
        assert writer.transport.get_write_buffer_size() > 8 * MIB


@pytest.mark.parametrize(
    "sent",
    [
        head("Content-Length: 2", "Content-Length: 3"),
        head("Content-Length: 2", "Transfer-Encoding: chunked"),
        head("Content-Length: +2"),
        head("Content-Length : 2"),
        HEALTH.replace(b"\r", b""),
        b"\x16\x03\x01",
    ],
)
async def test_a_malformed_request_after_a_good_one_is_refused(tmp_path, sent):
    async with limited(tmp_path) as gateway, connected(gateway.port) as (reader, writer):
        writer.write(HEALTH)
        assert (await read_verdict(reader)).status == 200
        writer.write(sent)
        assert [(await read_verdict(reader)).status for _ in range(2)] == [400, None]


async def test_a_connection_closes_when_asked_to_or_when_idle_but_not_while_busy(tmp_path):
    async def script(request):
        await released.wait()
        return whole_reply()

    released = asyncio.Event()
    async with (
        limited(tmp_path, script, server={"read_timeout_s": 0.3}) as gateway,
        connected(gateway.port) as (busy, writer),
    ):
        writer.write(chat("hi"))
        await until(lambda: gateway.replica.in_flight)
        assert (await attempt(gateway.port, [])).status is None
        released.set()
        assert [(await read_verdict(busy)).status for _ in range(2)] == [200, None]
        async with connected(gateway.port) as (reader, writer):
            writer.write(chat("hi", "Connection: close"))
            assert [(await read_verdict(reader)).status for _ in range(2)] == [200, None]


async def test_a_client_that_sends_all_before_it_reads_still_gets_an_early_refusal(tmp_path):
    async with (
        limited(tmp_path, server={"max_body_mb": 1}) as gateway,
        connected(gateway.port) as (reader, writer),
    ):
        writer.writelines([*whole(chat_of(16 * MIB))])
        await writer.drain()
        assert [(await read_verdict(reader)).status for _ in range(2)] == [413, None]


async def test_stopping_closes_idle_connections(tmp_path):
    async with limited(tmp_path) as gateway:
        reader, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
        writer.write(HEALTH)
        assert (await read_verdict(reader)).status == 200
    assert await reader.read() == b""
    writer.close()


@pytest.mark.parametrize(
    "sent", [b"GET / FOO\r\n", b"POST /health HTTP/1.1\r\nbad header\r\n", b"HELLO"]
)
async def test_a_head_is_refused_as_soon_as_it_goes_wrong(tmp_path, sent):
    async with echoing(tmp_path) as gateway:
        reader, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
        writer.write(sent)
        assert b" 400 " in await reader.readline()
        writer.close()


async def test_a_client_that_sent_ahead_is_still_seen_to_leave(tmp_path):
    async with sim_engine() as engine, gateway_before(tmp_path, engine) as gateway:
        engine.fault(hang=True)
        _, writer = await asyncio.open_connection("127.0.0.1", gateway.http.base_url.port)
        writer.write(chat("first") + chat("x" * 200_000))
        await until(lambda: engine.in_flight)
        writer.close()
        await until(lambda: not engine.in_flight)
        assert (await gateway.records(1))[0]["status"] == 499

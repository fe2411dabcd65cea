"""What a relay tells the core when a request ends, and when the lease goes back."""

import asyncio

import pytest
from aiohttp import web

from prefixgate.gateway.link import messages as m
from prefixgate.gateway.link.rpc import Rpc
from prefixgate.gateway.relay.http.sink import HttpSink
from prefixgate.gateway.relay.late_ids import LateIds
from tests.support.gateway import gateway_on_sims, served, user
from tests.support.scripted import scripted
from tests.support.sim import MODEL
from tests.support.waiting import until


@pytest.fixture
def endings(monkeypatch):
    """The messages that have ended a ticket or a request, as the core gets them."""
    heard, handle = [], Rpc.handle

    def listening(self, message):
        if isinstance(message, m.Done | m.RequestEnded | m.RecordSummary):
            heard.append(message)
        handle(self, message)

    monkeypatch.setattr(Rpc, "handle", listening)
    return heard


def held_until(go, method):
    async def held(*arguments):
        await go.wait()
        return await method(*arguments)

    return held


@pytest.mark.parametrize("stream", [False, True])
async def test_one_message_ends_a_request(tmp_path, endings, stream):
    async with gateway_on_sims(tmp_path) as gateway:
        record = await gateway.record_of(await gateway.chat("Hi", stream=stream))
        assert await gateway.in_flight() == 0
    [ended] = endings
    assert (ended.done.outcome.completed, ended.report.status) == (True, 200)
    assert [summary.id for summary in ended.summaries] == [record["id"]]


async def test_the_lease_does_not_wait_for_a_slow_client(tmp_path, endings, monkeypatch):
    async with gateway_on_sims(tmp_path) as gateway:
        go = asyncio.Event()
        monkeypatch.setattr(HttpSink, "send", held_until(go, HttpSink.send))
        asking = asyncio.create_task(gateway.chat("Hi"))
        [done] = await until(lambda: endings)
        assert done.outcome.completed
        assert await gateway.in_flight() == 0
        go.set()
        await gateway.record_of(await asking)
    assert [type(each) for each in endings] == [m.Done, m.RequestEnded]
    assert endings[1].done is None


async def test_the_lease_does_not_wait_for_late_ids(tmp_path, endings, monkeypatch):
    go = asyncio.Event()
    monkeypatch.setattr(LateIds, "_render", held_until(go, LateIds._render))
    async with gateway_on_sims(tmp_path) as gateway:
        body = {"model": gateway.model, "messages": [user("Hi")], "max_tokens": 2}
        reply = await gateway.post("/v1/messages", body)
        assert await gateway.in_flight() == 0
        go.set()
        record = await gateway.record_of(reply)
    ended, summary = endings
    assert (ended.done.outcome.completed, ended.summaries) == (True, [])
    assert summary.id == record["id"]


async def test_a_count_that_no_message_can_hold_does_not_keep_the_lease(tmp_path):
    async def boasting(request):
        usage = {"prompt_tokens": 1 << 64, "completion_tokens": 1}
        return web.json_response({"choices": [], "usage": usage})

    async with (
        scripted(boasting) as engine,
        served(tmp_path, [{"name": MODEL, "urls": [engine.url]}], server={"workers": 2}) as gateway,
    ):
        await gateway.record_of(await gateway.chat("Hi"))

        async def counted():
            return await gateway.metric("prefixgate_requests_total") == 1

        await until(counted)
        assert await gateway.in_flight() == 0


async def test_an_error_that_quotes_half_a_surrogate_pair_is_retried(tmp_path):
    answers = [({"error": {"message": "bad \ud83d"}}, 500), ({"choices": []}, 200)]

    async def failing_once(request):
        body, status = answers.pop(0)
        return web.json_response(body, status=status)

    async with scripted(failing_once) as first, scripted(failing_once) as second:
        model = {"name": MODEL, "urls": [first.url, second.url]}
        async with served(tmp_path, [model], server={"workers": 2}) as gateway:
            await until(gateway.all_ready)
            record = await gateway.record_of(await gateway.chat("Hi"))
    assert (record["status"], record["attempts"]) == (200, 2)

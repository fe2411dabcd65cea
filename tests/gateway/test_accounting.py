"""Tokens count against their key even where the engine's reply does not tell of them."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from tests.support.gateway import CHAT, gateway_before, gateway_on_sims, user
from tests.support.scripted import delta, open_stream, role, scripted
from tests.support.texts import prose
from tests.support.waiting import until

RESPONSES = "/v1/responses"
KEY = {"x-api-key": "k"}


def limited(tokens):
    return {"api_keys": [{"key": "k", "name": "shop", "tokens_per_minute": tokens}]}


async def counted(gateway):
    """The key's prompt and output tokens, once it has any of the former."""

    async def found():
        rows = (await gateway.admin("GET", "/admin/usage")).json()
        return rows and rows[0]["prompt_tokens"] and rows[0]

    row = await until(found, 10)
    return row["prompt_tokens"], row["output_tokens"]


@asynccontextmanager
async def answering(folder, replies, **sections):
    """A gateway whose engine answers each path in `replies` with what it holds at the time."""

    async def handle(request):
        if request.path in replies:
            return web.json_response(replies[request.path])
        return web.Response(status=200 if request.path == "/health" else 404)

    async with (
        scripted(handler=handle) as engine,
        gateway_before(folder, engine, server=limited(1000), **sections) as gateway,
    ):
        yield gateway


async def test_a_whole_reply_that_its_client_leaves_is_counted_by_estimate(tmp_path):
    flags = ("--sim-speed", 4)
    async with gateway_on_sims(tmp_path, 1, flags, server=limited(10**6)) as gateway:
        [sim] = gateway.engines
        body = {"messages": [user(prose("left", 100))], "max_tokens": 5000, "ignore_eos": True}
        asking = asyncio.create_task(gateway.post(CHAT, body, headers=KEY))
        await until(lambda: sim.driver.metrics._generated >= 200)
        asking.cancel()
        [record] = await gateway.records(1)
        prompt, output = await counted(gateway)
    assert (record["status"], prompt) == (499, len(record["prompt_token_ids"]))
    assert 0 < output == record["details"]["usage_estimated"]["output_tokens"] <= 5000


@pytest.mark.parametrize(
    ("path", "body", "reply", "tokens"),
    [
        (
            f"{CHAT}/batch",
            {"messages": [[user("a")], [user("b")]]},
            {"choices": [], "usage": {"prompt_tokens": 700, "completion_tokens": 900}},
            (700, 900),
        ),
        (
            "/v2/embed",
            {"texts": ["a"]},
            {"meta": {"billed_units": {"input_tokens": 1600}}},
            (1600, 0),
        ),
    ],
)
async def test_routes_with_their_own_form_of_usage_are_counted(tmp_path, path, body, reply, tokens):
    async with answering(tmp_path, {path: reply}) as gateway:
        assert (await gateway.post(path, body, headers=KEY)).status_code == 200
        assert await counted(gateway) == tokens
        assert (await gateway.post(path, body, headers=KEY)).status_code == 429


async def test_a_background_response_holds_its_replica_until_it_ends_and_is_counted(tmp_path):
    queued = {"id": "resp_1", "status": "queued", "background": True}
    replies = {RESPONSES: queued, f"{RESPONSES}/resp_1": queued}
    async with answering(tmp_path, replies) as gateway:
        body = {"input": "Hi", "background": True}
        assert (await gateway.post(RESPONSES, body, headers=KEY)).json() == queued
        assert (await gateway.http.get(f"{RESPONSES}/resp_1", headers=KEY)).json() == queued
        assert await gateway.in_flight() == 1  # A model with a request in flight is not idle.

        usage = {"input_tokens": 700, "output_tokens": 900}
        replies[f"{RESPONSES}/resp_1"] = {**queued, "status": "completed", "usage": usage}
        assert await counted(gateway) == (700, 900)
        assert await gateway.in_flight() == 0
        assert (await gateway.post(RESPONSES, body, headers=KEY)).status_code == 429


async def test_a_background_response_that_its_replica_forgets_gives_its_place_back(tmp_path):
    async with answering(tmp_path, {RESPONSES: {"id": "resp_1", "status": "queued"}}) as gateway:
        await gateway.post(RESPONSES, {"input": "Hi", "background": True}, headers=KEY)
        await gateway.records(1)
        assert await gateway.in_flight() == 0


async def test_a_client_that_hangs_up_on_the_last_event_was_served(tmp_path):
    async def never_closing(request):
        response = await open_stream(request)
        await response.write(role([1, 5]) + delta("Hi", [7], "stop"))
        await asyncio.Event().wait()

    async with scripted(never_closing) as engine, gateway_before(tmp_path, engine) as gateway:
        options = {"include_usage": True}
        async with gateway.stream(CHAT, messages=[user("Hi")], stream_options=options) as reply:
            async for line in reply.aiter_lines():
                if line and json.loads(line[5:])["choices"][0]["finish_reason"]:
                    break
        [record] = await gateway.records(1)
    assert (record["status"], record["error"]) == (200, None)

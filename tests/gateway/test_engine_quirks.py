"""Engines that would change a reply without saying so, and the gateway's own mistakes."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from msgspec import convert

from prefixgate.gateway.relay.editors.completion import CompletionEditor
from prefixgate.gateway.relay.upstream.endpoint import Endpoint
from tests.gateway.control.support import controlled, order, under_way
from tests.gateway.test_moving import drain
from tests.gateway.test_prefill import is_right, pools
from tests.support.breaker import breaker_before
from tests.support.gateway import (
    CHAT,
    COMPLETIONS,
    events_of,
    gateway_before,
    gateway_on_sims,
    text_of,
    user,
)
from tests.support.sim import BOS_ID, MODEL, sim_engine
from tests.support.texts import prose
from tests.support.waiting import until

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
BODIES = {
    CHAT: {"messages": [user("Hi")], "max_tokens": 20},
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 20},
    MESSAGES: {"model": MODEL, "messages": [user("Hi")], "max_tokens": 20},
    RESPONSES: {"input": "Hi", "max_output_tokens": 20},
}


@asynccontextmanager
async def breakable(folder):
    async with (
        sim_engine() as sim,
        breaker_before(sim.url) as breaker,
        gateway_before(folder, *breaker.replicas) as gateway,
    ):
        yield gateway, breaker, sim


async def continues_from_output(gateway, breaker, path, **fields):
    """Break a stream, and say whether the next request had the output in its prompt."""
    body = {**BODIES[path], "stream": True, **fields}
    reply = await breaker.broken(gateway, path, body, 8, count=lambda event: 1)
    assert not [event for event in events_of(reply.text) if "error" in event]
    first, *_, last = breaker.sent
    return "kv_transfer_params" in last or last.get("prompt") != first.get("prompt")


@pytest.mark.parametrize("path", BODIES)
async def test_a_penalty_in_the_generation_config_counts_like_one_in_the_request(tmp_path, path):
    async with breakable(tmp_path) as (gateway, breaker, sim):
        sim.inference.quirks.default_sampling = {"presence_penalty": 1.5}
        assert not await continues_from_output(gateway, breaker, path)
        if path != MESSAGES:
            assert await continues_from_output(gateway, breaker, path, presence_penalty=0)


@pytest.mark.parametrize(("shown", "continues"), [(0.0, True), (1.5, False), (None, False)])
async def test_without_render_a_response_shows_the_penalties(
    tmp_path, monkeypatch, shown, continues
):
    post = Endpoint.post

    async def showing_penalties(self, path, body, shape, timeout_s):
        """vLLM's responses have these two fields, and the simulated engine's do not."""
        if path != RESPONSES:
            return await post(self, path, body, shape, timeout_s)
        response = await post(self, path, body, dict, timeout_s)
        return convert({**response, "presence_penalty": shown, "frequency_penalty": 0.0}, shape)

    if shown is not None:
        monkeypatch.setattr(Endpoint, "post", showing_penalties)
    async with breakable(tmp_path) as (gateway, breaker, _):
        breaker.hidden = ("/render",)
        assert await continues_from_output(gateway, breaker, COMPLETIONS) == continues


async def test_a_response_that_the_engine_stores_is_resumed_whole_and_stored(tmp_path):
    async with breakable(tmp_path) as (gateway, breaker, sim):
        method, serve = sim._routes[RESPONSES]

        def with_a_store(exchange):
            exchange.body = exchange.body.replace(b'"background": true', b'"background": false')
            exchange.body = exchange.body.replace(b'"background":true', b'"background":false')
            serve(exchange)

        sim._routes[RESPONSES] = method, with_a_store
        assert not await continues_from_output(gateway, breaker, RESPONSES)
        assert breaker.sent[-1].get("store") is not False
        assert await continues_from_output(gateway, breaker, RESPONSES, store=False)


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
async def test_an_engine_that_ignores_prompt_ids_repeats_no_text(tmp_path, path):
    def deltas(reply):
        if path == CHAT:
            return text_of(reply)
        found = (event.get("delta", "") for event in events_of(reply.text))
        return "".join(each.get("text", "") if isinstance(each, dict) else each for each in found)

    async with breakable(tmp_path) as (gateway, breaker, sim):
        sim.inference.quirks.ignores_prompt_ids = True
        body = {**BODIES[path], "stream": True}
        broken = await breaker.broken(gateway, path, body, 8, count=lambda event: 1)
        assert deltas(broken) == deltas(await gateway.post(path, body)) != ""
        assert (await gateway.record_of(broken))["warnings"] == ["resumed"]


async def test_a_drain_moves_no_chat_to_an_engine_that_ignores_prompt_ids(tmp_path):
    flags, retry = ("--sim-speed", 1), {"move_after_s": 0}
    async with gateway_on_sims(tmp_path, 2, flags, retry=retry) as gateway:
        for sim in gateway.engines:
            sim.inference.quirks.ignores_prompt_ids = True
        asking = asyncio.create_task(gateway.chat("Hi", stream=True, max_tokens=100))
        [busy] = await until(lambda: [sim for sim in gateway.engines if sim.in_flight])
        await drain(gateway, busy)
        assert (await gateway.record_of(await asking))["attempts"] == 1


@pytest.mark.parametrize("takes_ids", [True, False])
async def test_a_response_gets_one_bos_if_the_engine_takes_ids(tmp_path, takes_ids):
    async with gateway_on_sims(tmp_path) as gateway:
        quirks = gateway.engines[0].inference.quirks
        quirks.doubles_bos_on_responses, quirks.ignores_prompt_ids = True, not takes_ids
        record = await gateway.record_of(await gateway.post(RESPONSES, BODIES[RESPONSES]))
    expected = (1, ["double_bos_fixed"]) if takes_ids else (2, ["double_bos"])
    assert (record["prompt_token_ids"].count(BOS_ID), record["warnings"]) == expected


async def test_both_legs_of_a_split_response_get_one_bos(tmp_path):
    async with pools(tmp_path) as gateway:
        for sim in (*gateway.engines, *gateway.prefillers):
            sim.inference.quirks.doubles_bos_on_responses = True
        record = await is_right(gateway, RESPONSES)
    assert (record["warnings"], bool(record["prefill_replica"])) == (["double_bos_fixed"], True)


async def test_a_pull_that_never_ends_becomes_a_plain_request(tmp_path):
    async with pools(tmp_path, prefill={"lease_s": 6}, health={"stall_s": 0.5}) as gateway:
        # The decoder stays healthy, and only these two requests get no token.
        gateway.engines[0].fault(cut="stall", after_chunks=0, count=2)
        asking = (is_right(gateway, prompt=prose(n, 400), stream=bool(n)) for n in range(2))
        records = await asyncio.wait_for(asyncio.gather(*asking), 30)
    for record in records:
        assert (record["warnings"], record["prefill_replica"]) == (["prefill_failed"], None)


async def test_an_exception_in_an_editor_is_the_gateways_fault(tmp_path, monkeypatch):
    monkeypatch.setattr(CompletionEditor, "_edit", lambda self, event: 1 / 0)
    async with gateway_on_sims(tmp_path, 2) as gateway:
        reply = await gateway.chat("Hi", stream=True)
        record = await gateway.record_of(reply)
        assert "The gateway failed" in reply.json()["error"]["message"]
        assert (record["status"], record["attempts"], await gateway.in_flight()) == (500, 1, 0)


@pytest.mark.parametrize(
    "part",
    [
        '{"type": "image_embeds", "image_embeds": "AAAA"}',
        '{"audio_embeds": "AAAA"}',
        '{"type": "text", "text": "a", "uuid": "1", "image\\u005fembeds": "AAAA"}',
    ],
)
@pytest.mark.parametrize("args", [[], ["--enable-mm-embeds"]])
async def test_tensors_reach_the_engine_only_if_args_ask_for_them(tmp_path, part, args):
    async with gateway_on_sims(tmp_path, model={"args": args}) as gateway:
        body = f'{{"messages": [{{"role": "user", "content": [{part}]}}], "max_tokens": 1}}'
        reply = await gateway.http.post(CHAT, content=body)
        assert len(gateway.engines[0].requests) == len(args)
        assert args or (reply.status_code, "--enable-mm-embeds" in reply.text) == (400, True)
        assert (await gateway.chat("What are image_embeds?")).status_code == 200


async def test_a_tensor_is_found_among_plain_messages_and_beside_them(tmp_path):
    tensor = {"content": "a", "image_embeds": "AAAA"}
    async with gateway_on_sims(tmp_path) as gateway:
        for body in (
            {"messages": [user("a"), user([user("a"), tensor]), user("b")]},
            {"messages": [user("a")], "input": [tensor]},
        ):
            assert "--enable-mm-embeds" in (await gateway.post(CHAT, body)).text


async def test_a_stream_outlasts_a_control_call_that_blocks_its_engine(tmp_path):
    async with controlled(tmp_path, 1, health={"stall_s": 0.5, "interval_s": 0.05}) as gateway:
        [sim] = gateway.engines
        path, blocked = "/init_weight_transfer_engine", []
        method, finish = sim._routes[path]

        def block(exchange):
            sim.fault(hang=True)
            blocked.append(exchange)

        sim._routes[path] = method, block
        streaming = await under_way(gateway, stream=True)
        ordering = asyncio.create_task(order(gateway, "weights/init", init_info={}))
        await until(lambda: blocked)
        assert not (await asyncio.wait([streaming], timeout=1.5))[0]  # That is three stalls.
        sim.fault()
        finish(blocked[0])
        await ordering
        record = await gateway.record_of(await streaming)
    assert (record["status"], record["attempts"]) == (200, 1)

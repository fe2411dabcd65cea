"""Streams that break after the client has had part of them."""

import asyncio
from contextlib import asynccontextmanager
from functools import partial

import openai
import pytest
from aiohttp import web

from tests.support.breaker import breaker_before
from tests.support.gateway import (
    CHAT,
    COMPLETIONS,
    events_of,
    gateway_before,
    text_of,
    user,
)
from tests.support.scripted import DONE, delta, open_stream, role, scripted, whole
from tests.support.sim import sim_engine
from tests.support.transparency import TOOLS
from tests.support.waiting import until

STREAM = {"stream": True, "max_tokens": 24, "temperature": 0, "ignore_eos": True}
PROMPTS = {CHAT: {"messages": [user("Hello!")]}, COMPLETIONS: {"prompt": "Hello!"}}


@asynccontextmanager
async def breakable(folder, *flags, **options):
    async with (
        sim_engine("--sim-speed", 50, *flags) as sim,
        breaker_before(sim.url) as breaker,
        gateway_before(folder, *breaker.replicas, **options) as gateway,
    ):
        gateway.sent, gateway.broken = breaker.sent, partial(breaker.broken, gateway)
        yield gateway


@pytest.fixture
async def gateway(tmp_path):
    """The engine's tool parser turns a token with no text yet into an empty delta."""
    parser = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes")
    async with breakable(tmp_path, *parser, token_log={"output_ids": True}) as gateway:
        yield gateway


def joined(reply):
    chunks = events_of(reply.text)
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    return {
        "text": text_of(reply),
        "ids": [id_ for choice in choices for id_ in choice.get("token_ids") or ()],
        "roles": sum("role" in choice.get("delta", {}) for choice in choices),
        "prompts": [p for part in chunks + choices if (p := part.get("prompt_token_ids"))],
        "logprobs": [entry for c in choices for entry in (c["logprobs"] or {}).get("content", ())],
        "finishes": [choice["finish_reason"] for choice in choices if choice["finish_reason"]],
        "counts": [
            [chunk["usage"][f"{kind}_tokens"] for kind in ("prompt", "completion", "total")]
            for chunk in chunks
            if chunk.get("usage")
        ],
        "identities": len({(chunk["id"], chunk["created"]) for chunk in chunks}),
        "ends": reply.text.count("[DONE]"),
    }


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {}),
        (CHAT, {"return_token_ids": True, "logprobs": True}),
        (COMPLETIONS, {"stream_options": {"include_usage": True}}),
        (COMPLETIONS, {"return_token_ids": True}),
    ],
)
async def test_a_stream_broken_after_any_token_is_finished_exactly(gateway, path, fields):
    for attempt in range(50):
        prompt = f"Hello {attempt}!"
        body = {"messages": [user(prompt)]} if path == CHAT else {"prompt": prompt}
        body |= {**STREAM, "max_tokens": 10, **fields}
        unbroken = await gateway.post(path, body)
        if not text_of(unbroken)[:-3].isascii():
            break
    expected, logged = joined(unbroken), await gateway.record_of(unbroken)
    assert not expected["text"].isascii(), "some break should fall inside an emoji"

    for after in range(1, 10):
        reply = await gateway.broken(path, body, after)
        assert joined(reply) == expected, after
        record = await gateway.record_of(reply)
        for name in ("prompt_token_ids", "output_token_ids", "output_tokens", "status"):
            assert record[name] == logged[name], (after, name)
        assert record["warnings"] == ["resumed"]
    assert await gateway.metric("prefixgate_failovers_total") == 9


@pytest.mark.parametrize("cut", ["reset", "close", "error", "abort"])
async def test_the_next_replica_gets_the_ids_so_far_and_the_remaining_budget(gateway, cut):
    body = {**PROMPTS[COMPLETIONS], **STREAM, "min_tokens": 12, "return_token_ids": True}
    body["max_tokens"] = None  # A completion then gets 16.
    reply = await gateway.broken(COMPLETIONS, body, 10, cut)
    result, second = joined(reply), gateway.sent[1]
    assert result == joined(await gateway.post(COMPLETIONS, body))
    record = await gateway.record_of(reply)
    assert record["replica"] != reply.headers["x-prefixgate-replica"]
    kept = 16 - second["max_tokens"]
    assert 7 <= kept <= 10
    assert second["prompt"] == result["prompts"][0] + result["ids"][:kept]
    assert second["min_tokens"] == 12 - kept


@pytest.mark.parametrize(
    "unsafe",
    [
        {"stop": ["never"]},
        {"seed": 0},
        {"presence_penalty": 0.5},
        {"response_format": {"type": "json_object"}},
        {"tools": TOOLS, "tool_choice": "required"},
        {"n": 2, "temperature": 1},
    ],
    ids=lambda fields: next(iter(fields)),
)
async def test_where_resuming_is_unsafe_the_official_client_raises(gateway, unsafe):
    body = {**PROMPTS[CHAT], "stream": True, "max_tokens": 20, **unsafe}
    reply = await gateway.broken(CHAT, body, 4)

    async def replay(request):
        return web.Response(body=reply.content, content_type="text/event-stream")

    async with (
        scripted(replay) as server,
        openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="-") as client,
    ):
        stream = await client.chat.completions.create(model="m", messages=[], stream=True)
        with pytest.raises(openai.APIError, match="cannot be continued exactly"):
            [chunk async for chunk in stream]
    (record,) = await gateway.records(1)
    assert (record["status"], record["finish_reason"], record["attempts"]) == (502, None, 1)
    assert "incomplete" in record["warnings"]


async def test_generate_on_tokens_only_replicas_resumes_even_with_stop_strings(tmp_path):
    async with breakable(tmp_path, "--tokens-only", model={"tokens_only": True}) as gateway:
        params = {"max_new_tokens": 24, "stop": ["never"]}
        body = {"text": "Hello!", "sampling_params": params, "stream": True}
        expected = events_of((await gateway.post("/generate", body)).text)[-1]
        reply = await gateway.broken("/generate", body, 12)
        last = events_of(reply.text)[-1]
        assert "resumed" in (await gateway.record_of(reply))["warnings"]
    assert (last["text"], last["output_ids"]) == (expected["text"], expected["output_ids"])


async def after_the_client_has_read(tmp_path, first, second, **fields):
    """One replica sends `first`, closes cleanly, and then answers the next request by `second`."""
    seen = asyncio.Event()

    async def script(request):
        response = await open_stream(request)
        await response.write(second if seen.is_set() else first)
        await seen.wait()
        return response

    async with scripted(script) as replica, gateway_before(tmp_path, replica) as gateway:
        async with gateway.stream(CHAT, **PROMPTS[CHAT], **fields) as reply:
            seen.set()
            await reply.aread()
        return events_of(reply.text)


async def test_a_replica_that_ignores_the_ids_does_not_start_the_answer_again(tmp_path):
    again = role([1, 2]) + delta("Again", [5], "stop") + DONE
    *chunks, last = await after_the_client_has_read(tmp_path, role([1, 2, 3]), again)
    assert len(chunks) == 1
    assert "did not take the ids" in last["error"]["message"]


async def test_a_broken_stream_with_no_budget_left_ends_with_length(tmp_path):
    sent = role([1]) + delta("a", [4]) + delta("b", [5])
    chunks = await after_the_client_has_read(tmp_path, sent, b"", max_tokens=2)
    assert [c["choices"][0]["finish_reason"] for c in chunks] == [None] * 3 + ["length"]


async def test_reasoning_is_not_resumed(tmp_path):
    thought = delta("b", [6]).replace(b'"content"', b'"reasoning"')
    sent = role([1]) + delta("a", [4]) + delta(None, [5]) + thought
    assert (
        "parser" in (await after_the_client_has_read(tmp_path, sent, b""))[-1]["error"]["message"]
    )


async def test_only_a_silent_stream_counts_as_stalled_however_long_the_others_take(tmp_path):
    stalled_ended = asyncio.Event()

    async def script(request):
        asked = replica.bodies[-1]
        if b"whole" in asked:
            await stalled_ended.wait()
            return whole("patient")
        response = await open_stream(request)
        await response.write(role([1]) + delta("a", [2]))
        while b"stalled" in asked or not stalled_ended.is_set():
            await asyncio.sleep(0.02)
            await response.write(b": keep-alive\n\n" if b"stalled" in asked else delta("", [3]))
        await response.write(delta("z", [4], "stop") + DONE)
        return response

    async with (
        scripted(script) as replica,
        gateway_before(tmp_path, replica, health={"stall_s": 1}) as gateway,
    ):
        steady = asyncio.create_task(gateway.chat("steady", stream=True))
        await until(lambda: replica.in_flight == 1)
        patient = asyncio.create_task(gateway.chat("whole"))
        await until(lambda: replica.in_flight == 2)
        stalled = await gateway.chat("stalled", stream=True, seed=1)
        stalled_ended.set()
        assert "sent nothing" in events_of(stalled.text)[-1]["error"]["message"]
        assert (text_of(await steady), text_of(await patient)) == ("az", "patient")


@pytest.mark.parametrize(
    ("sent", "kept"),
    [
        ([("a", [4]), ("b", [5])], [4, 5]),
        ([("a", [4]), ("", [5]), ("", [6])], [4]),
        ([("", [5])], []),
        ([("ab", [4, 5])], None),
    ],
)
async def test_without_detokenize_the_chunks_show_where_a_character_ended(tmp_path, sent, kept):
    first = role([1]) + b"".join(delta(text, ids) for text, ids in sent)
    second = role([1, *(kept or [])]) + delta("!", [9], "stop") + DONE
    last = (await after_the_client_has_read(tmp_path, first, second))[-1]
    if kept is None:
        assert "/detokenize" in last["error"]["message"]
    else:
        assert last["choices"][0]["delta"] == {"content": "!"}

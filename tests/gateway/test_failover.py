"""Streams that break after the client has had part of them."""

import asyncio
from contextlib import asynccontextmanager
from functools import partial

import pytest
from aiohttp import web

from prefixgate.routing.prompt.tokenizer import Tokenizer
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
from tests.support.sim import TOKENIZER, sim_engine
from tests.support.transparency import comparable
from tests.support.waiting import until

STREAM = {"stream": True, "max_tokens": 24, "temperature": 0, "ignore_eos": True}
WORDS = Tokenizer.from_folder(TOKENIZER)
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


def entries(reply):
    return [choice for chunk in events_of(reply.text) for choice in chunk["choices"]]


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
    ("path", "stateful"),
    [
        (CHAT, {"seed": 0, "n": 2, "temperature": 1}),
        (CHAT, {"presence_penalty": 0.5, "logprobs": True}),
        (CHAT, {"response_format": {"type": "json_object"}, "return_token_ids": True}),
        (COMPLETIONS, {"echo": True}),
        (COMPLETIONS, {"logprobs": 1, "seed": 3}),
    ],
)
async def test_a_stream_with_state_in_the_engine_is_generated_again(gateway, path, stateful):
    body = {**PROMPTS[path], **STREAM, **stateful}
    expected = await gateway.post(path, body)
    for after in (1, 9):
        reply = await gateway.broken(path, body, after, count=lambda event: 1)
        assert comparable(reply) == comparable(expected)
        assert gateway.sent[0] == gateway.sent[1]


async def test_the_record_of_a_moved_stream_says_when_its_last_attempt_began(gateway):
    await gateway.broken(CHAT, {**PROMPTS[CHAT], **STREAM}, 4)
    (record,) = await gateway.records(1)
    assert record["first_token_ms"] < record["sent_ms"] < record["total_ms"]


async def test_a_stream_that_has_no_attempt_left_names_the_setting(tmp_path):
    async with breakable(tmp_path, retry={"max_attempts": 1}) as gateway:
        reply = await gateway.broken(CHAT, {**PROMPTS[CHAT], **STREAM}, 4)
    assert "`retry.max_attempts`" in events_of(reply.text)[-1]["error"]["message"]


async def test_a_stream_that_does_not_repeat_itself_ends_with_an_error(gateway):
    body = {**PROMPTS[COMPLETIONS], **STREAM, "seed": 1}
    reply = await gateway.broken(COMPLETIONS, body, 4, then={"prompt": "Another"})
    *chunks, last = events_of(reply.text)
    assert "cannot be continued exactly" in last["error"]["message"]
    assert len(chunks) == 4
    (record,) = await gateway.records(1)
    assert (record["status"], record["finish_reason"], record["attempts"]) == (502, None, 2)


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
@pytest.mark.parametrize("fields", [{}, {"include_stop_str_in_output": True}])
async def test_a_stop_string_is_found_wherever_the_stream_breaks(gateway, path, fields):
    body = {**PROMPTS[path], **STREAM, **fields}
    free = [
        c.get("text") or c.get("delta", {}).get("content")
        for c in entries(await gateway.post(path, body))
    ]
    body["stop"] = ["never", "".join(filter(None, free[7:10]))[2:-1]]
    expected = joined(await gateway.post(path, body))
    assert expected["finishes"] == ["stop"]
    for after in range(1, 9):
        assert joined(await gateway.broken(path, body, after)) == expected, after
    assert gateway.sent[1]["max_tokens"] < body["max_tokens"]


@pytest.mark.parametrize(
    ("path", "fields"),
    [(CHAT, {"n": 3}), (COMPLETIONS, {"n": 2, "prompt": ["One", "Two and a half"]})],
)
async def test_each_of_several_choices_goes_on_from_its_own_ids(gateway, path, fields):
    body = {**PROMPTS[path], **STREAM, **fields, "temperature": 1, "max_tokens": 6}
    body |= {"return_token_ids": True, "stream_options": {"include_usage": True}}
    unbroken = joined(await gateway.post(path, body))
    for after in (1, 8, 16):
        reply = await gateway.broken(path, body, after)
        result, choices = joined(reply), entries(reply)
        for name in ("roles", "finishes", "counts", "identities", "ends"):
            assert result[name] == unbroken[name], (after, name)
        assert sorted(result["prompts"]) == sorted(unbroken["prompts"])
        for index in range(len(unbroken["finishes"])):
            own = [choice for choice in choices if choice["index"] == index]
            ids = [id_ for choice in own for id_ in choice.get("token_ids") or ()]
            text = "".join(c.get("text") or c.get("delta", {}).get("content", "") for c in own)
            assert (len(ids), text) == (6, WORDS.decode(ids).rstrip("\ufffd"))
        assert gateway.sent[1]["n"] == 1


async def test_a_sampled_completion_keeps_the_ids_of_half_a_character(gateway):
    """The second choice writes an emoji of four ids, which a new request would not repeat."""
    body = {**STREAM, "prompt": "One", "n": 2, "max_tokens": 6, "temperature": 1}
    body["return_token_ids"] = True
    for after in (4, 6, 8):
        own = [c for c in entries(await gateway.broken(COMPLETIONS, body, after)) if c["index"]]
        ids = [id_ for choice in own for id_ in choice["token_ids"]]
        text = "".join(choice["text"] for choice in own)
        assert (len(ids), text) == (6, WORDS.decode(ids).rstrip("\ufffd"))
        assert not text.isascii()
        assert [request["n"] for request in gateway.sent] == [2, 1, 1]


async def test_a_chat_about_an_image_goes_on_from_its_text(gateway):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    body = {**STREAM, "messages": [user([image])], "max_tokens": 10}
    expected = joined(await gateway.post(CHAT, body))
    for after in (1, 5, 9):
        assert joined(await gateway.broken(CHAT, body, after)) == expected
        assert len(gateway.sent) == 2
    assert gateway.sent[1]["continue_final_message"]


async def test_what_the_engine_adds_to_a_request_holds_after_a_break(tmp_path):
    cap = ("--override-generation-config", '{"max_new_tokens": 40}')
    async with breakable(tmp_path, *cap, "--enable-force-include-usage") as gateway:
        body = {**PROMPTS[CHAT], "stream": True}
        expected, reply = await gateway.post(CHAT, body), await gateway.broken(CHAT, body, 35)
    assert text_of(reply) == text_of(expected)
    last = events_of(reply.text)[-1]
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 40)
    assert sum(last["usage"]["prompt_tokens_details"].values()) <= last["usage"]["prompt_tokens"]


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

    async def handle(request):
        if request.path == "/v1/responses":  # The gateway asks whether the model has penalties.
            return web.json_response({"presence_penalty": 0, "frequency_penalty": 0})
        if request.path != CHAT:
            return web.Response(status=200 if request.path == "/health" else 404)
        response = await open_stream(request)
        await response.write(second if seen.is_set() else first)
        await seen.wait()
        return response

    async with scripted(handler=handle) as replica, gateway_before(tmp_path, replica) as gateway:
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


async def test_reasoning_never_goes_on_as_text(tmp_path):
    sent = role([1]) + delta("b", [6]).replace(b'"content"', b'"reasoning"')
    rest = role([1, 6]) + delta("c", [7], "stop") + DONE
    *chunks, last = await after_the_client_has_read(tmp_path, sent, rest)
    assert len(chunks) == 2
    assert "/derender" in last["error"]["message"]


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
        gateway_before(
            tmp_path, replica, health={"stall_s": 1}, retry={"max_attempts": 1}
        ) as gateway,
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

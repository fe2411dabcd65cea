import json

import pytest

from tests.support.gateway import CHAT, COMPLETIONS, gateway_on_sims, user
from tests.support.transparency import cases, comparable

PARSER = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes")


@pytest.fixture
async def gateway(tmp_path):
    async with gateway_on_sims(tmp_path, flags=PARSER) as gateway:
        yield gateway


async def test_a_reply_is_the_direct_reply_and_its_ids_are_logged(gateway):
    direct = gateway.engines[0].url
    for name, path, body in cases():
        await gateway.post(direct + path, body)  # So that both find the prompt cached.
        expected, reply = await gateway.post(direct + path, body), await gateway.post(path, body)
        assert reply.status_code == 200, name
        assert comparable(reply) == comparable(expected), name

    prompts = [2 if body.get("prompt") == ["One", "Two 🦊"] else 1 for _, _, body in cases()]
    records = await gateway.records(sum(prompts))
    assert len(records) == sum(prompts)
    assert all(record["prompt_token_ids"] and record["status"] == 200 for record in records)


async def test_unknown_fields_key_order_and_number_spelling_survive(gateway):
    sent = (
        '{ "top_k": 7, "temperature":0.10e0,"chat_template_kwargs": {"tone": "dry"},\n'
        '"x_future": {"a": [1, null]}, "max_tokens": 2, "x_big": 123456789012345678901234567890,'
        '"messages": [{"x_note": "\\u00e9", "role": "user", "content": "hi"}] '
    )
    reply = await gateway.http.post(CHAT, content=sent + "}\n")
    assert reply.status_code == 200
    assert gateway.engines[0].requests[0].body.decode() == sent + ',"return_token_ids":true}'


@pytest.mark.parametrize("edited", [{}, {"return_token_ids": False, "stream_options": {}}])
async def test_schemas_keep_their_order_when_the_body_is_edited(gateway, edited):
    schema = {"type": "object", "properties": {"why": {}, "score": {"z": 1, "a": 2}, "answer": {}}}
    body = {
        "messages": [user("hi")],
        "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}},
        "tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}],
        "stream": True,
        **edited,
    }
    await gateway.post(CHAT, body)
    received = gateway.engines[0].requests[0]
    assert received.body.count(json.dumps(schema).encode()) == 2
    assert received.body.count(b"return_token_ids") == 1
    additions = {"return_token_ids": True, "stream_options": {"include_usage": True}}
    assert received.json == {"model": gateway.model, **body, **additions}


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [{"type": "function", "function": {"name": "bare"}}]},
        {"reasoning_effort": "extreme"},
        {"messages": [{"role": "critic", "content": "hm"}]},
        {"messages": "not a list"},
        {"messages": [None, 3, {"role": [], "content": {"a": 1}}]},
        {"return_token_ids": "banana"},
        {"stream_options": {"include_usage": True}},
        {"n": 0},
    ],
)
@pytest.mark.parametrize("hashing", ["string", "token"])
async def test_the_verdict_on_odd_fields_is_the_engines(tmp_path, hashing, fields):
    async with gateway_on_sims(tmp_path, flags=PARSER, routing={"hashing": hashing}) as gateway:
        sim, body = gateway.engines[0], {"messages": [user("hi")], "max_tokens": 2, **fields}
        reply = await gateway.post(CHAT, body)
        assert fields.items() <= sim.requests[0].json.items()
        assert reply.status_code == (await gateway.post(sim.url + CHAT, body)).status_code
        assert (await gateway.record_of(reply))["status"] == reply.status_code


@pytest.mark.parametrize("hashing", ["string", "token"])
async def test_every_form_of_prompt_arrives_unchanged_and_has_its_records(tmp_path, hashing):
    forms = ["hi", ["a", "b"], [11, 12, 13], [[11, 12], [21, 22]]]
    async with gateway_on_sims(tmp_path, routing={"hashing": hashing}) as gateway:
        for prompt in forms:
            assert (await gateway.complete(prompt)).status_code == 200
        assert [request.json["prompt"] for request in gateway.engines[0].requests] == forms
        records = await gateway.records(6)
    assert [record["prompt_index"] for record in records] == [0, 0, 1, 0, 0, 1]
    assert [r["prompt_token_ids"] for r in records[3:]] == [[11, 12, 13], [11, 12], [21, 22]]
    assert len({record["id"] for record in records}) == 6


@pytest.mark.parametrize("stream", [False, True])
async def test_an_engines_refusal_keeps_its_status_and_body(tmp_path, stream):
    async with gateway_on_sims(tmp_path, 2, flags=("--max-model-len", 32)) as gateway:
        body = {"prompt": "word " * 100, "stream": stream}
        reply = await gateway.post(COMPLETIONS, body)
        assert sum(len(sim.requests) for sim in gateway.engines) == 1
        direct = await gateway.post(gateway.engines[0].url + COMPLETIONS, body)
    assert (reply.status_code, reply.content) == (400, direct.content)
    assert reply.headers["content-type"] == "application/json"


@pytest.mark.parametrize("hashing", ["string", "token"])
@pytest.mark.parametrize("stream", [False, True])
async def test_half_an_emoji_is_forwarded_and_logged(tmp_path, hashing, stream):
    half = "cut \ud83e here"
    async with gateway_on_sims(tmp_path, routing={"hashing": hashing}) as gateway:
        sim = gateway.engines[0]
        tools = [{"type": "function", "function": {"name": half}}]
        extras = {"tools": tools, "cache_salt": half, "return_token_ids": False, half: half}
        for body in ({"messages": [user(half)]}, {"messages": [user("hi")], **extras}):
            body["stream"] = stream
            reply = await gateway.post(CHAT, body)
            assert sim.requests[-1].json["messages"] == body["messages"]
            assert reply.status_code == (await gateway.post(sim.url + CHAT, body)).status_code
            assert (await gateway.record_of(reply))["status"] == reply.status_code
        assert (await gateway.record_of(await gateway.chat("hi", model=half)))["status"] == 404


async def test_a_clients_headers_go_on_but_not_those_that_steer_the_engine(gateway):
    headers = {"x-custom": "1", "x-data-parallel-rank": "1", "x-request-id": "mine-1"}
    reply = await gateway.chat("hi", headers=headers)
    received = gateway.engines[0].requests[0].headers
    assert received["x-custom"] == "1"
    assert "x-data-parallel-rank" not in received
    assert (reply.headers["x-request-id"], reply.json()["id"]) == ("mine-1", "chatcmpl-mine-1")


async def test_a_request_id_that_is_not_sane_is_replaced(gateway):
    reply = await gateway.chat("hi", headers={"x-request-id": "<b>" * 10})
    assert reply.headers["x-request-id"].isalnum()

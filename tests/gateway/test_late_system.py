"""System and developer messages in the middle of a conversation keep their place and the cache."""

import json
import re

import pytest

from tests.support.gateway import gateway_on_sims
from tests.support.sim import TOOLS
from tests.support.tool_loop import (
    FORMS,
    SYSTEM_FIRST,
    claude_code,
    codex,
    run_loop,
    share_of_possible_hits,
    worst_forecast,
)

STRICT = ("--chat-template", SYSTEM_FIRST, *TOOLS)


@pytest.mark.parametrize("path", FORMS)
@pytest.mark.parametrize("hashing", ["string", "token"])
async def test_a_tool_loop_keeps_its_cache_and_every_reminder(tmp_path, path, hashing):
    async with gateway_on_sims(tmp_path, 2, STRICT, routing={"hashing": hashing}) as gateway:
        records = await run_loop(gateway, path, "a task", 8, lines=60)
        text = gateway.engines[0].inference.model.tokenizer.decode(records[-1]["prompt_token_ids"])
    assert share_of_possible_hits(records, 16) > 0.98
    assert worst_forecast(records[2:]) < 0.1
    expected = [f"{what} {turn}" for turn in range(7) for what in ("line 0 of file", "Reminder")]
    assert re.findall(r"(?:line 0 of file|Reminder) \d", text) == expected
    assert ["late_system_fixed" in each["warnings"] for each in records] == [False] + [True] * 7
    assert len({each["session"] for each in records}) == 1


@pytest.mark.parametrize("path", FORMS)
@pytest.mark.parametrize("hashing", ["string", "token"])
async def test_with_warn_the_forecast_follows_the_engine(tmp_path, path, hashing):
    sections = {"routing": {"hashing": hashing}, "tokens": {"late_system": "warn"}}
    async with gateway_on_sims(tmp_path, 1, STRICT, **sections) as gateway:
        records = await run_loop(gateway, path, "a task", 6, lines=60)
    assert share_of_possible_hits(records, 16) < 0.3
    assert worst_forecast(records[2:]) < 0.1
    assert "late_system" in records[-1]["warnings"]


async def test_where_the_engine_moves_nothing_the_body_is_untouched(tmp_path):
    async with gateway_on_sims(tmp_path, 1, TOOLS) as gateway:
        body = claude_code("a task", 3)
        reply = await gateway.post("/v1/messages", body)
        sent = json.loads(gateway.engines[0].requests[-1].body)
        assert sent["messages"] == body["messages"]
        assert (await gateway.record_of(reply))["warnings"] == []
        # The same template has no developer role, so there the engine does move them.
        reply = await gateway.post("/v1/responses", codex("a task", 3))
        assert (await gateway.record_of(reply))["warnings"] == ["late_system_fixed"]


@pytest.mark.parametrize("flags", [(), ("--no-enable-scale-out",)])
async def test_a_count_of_tokens_is_that_of_the_prompt_which_is_sent(tmp_path, flags):
    async with gateway_on_sims(tmp_path, 1, (*STRICT, *flags)) as gateway:
        body = claude_code("a task", 3)
        counted = await gateway.post("/v1/messages/count_tokens", body)
        record = await gateway.record_of(await gateway.post("/v1/messages", body))
    assert "late_system_fixed" in record["warnings"]
    assert counted.json()["input_tokens"] == record["prompt_tokens"]


@pytest.mark.parametrize("path", FORMS)
async def test_an_image_in_a_tools_result_is_not_charged_as_text(tmp_path, path):
    key = {"key": "k", "name": "ann", "tokens_per_minute": 20_000}
    data, body = "QUJD" * 150_000, FORMS[path]("a task", 1)
    if "messages" in body:
        source = {"type": "base64", "media_type": "image/png", "data": data}
        body["messages"][2]["content"][0]["content"] = [{"type": "image", "source": source}]
    else:
        url = f"data:image/png;base64,{data}"
        body["input"][3]["output"] = [{"type": "input_image", "image_url": url}]
    async with gateway_on_sims(tmp_path, 1, TOOLS, server={"api_keys": [key]}) as gateway:
        charged = []
        gateway.gateway.recorder.listeners.append(lambda it, _: charged.append(it.charged))
        record = await gateway.record_of(await gateway.post(path, body, headers={"x-api-key": "k"}))
    assert (record["status"], len(record["media_digests"])) == (200, 1)
    assert charged[0] < 1000


@pytest.mark.parametrize("name", ["compact", "input_tokens"])
async def test_the_other_routes_of_responses_get_the_engines_answer(tmp_path, name):
    async with gateway_on_sims(tmp_path) as gateway:
        reply = await gateway.post(f"/v1/responses/{name}", {"input": "Hi"})
    assert (reply.status_code, reply.json()) == (404, {"detail": "Not Found"})


@pytest.mark.parametrize("path", FORMS)
@pytest.mark.parametrize("setting", ["fix", "warn"])
async def test_a_role_that_is_no_text_gets_the_engines_answer(tmp_path, path, setting):
    body = FORMS[path]("a task", 2)
    body["messages" if "messages" in body else "input"].append({"role": [], "content": "Hi"})
    async with gateway_on_sims(tmp_path, 1, STRICT, tokens={"late_system": setting}) as gateway:
        reply = await gateway.post(path, body)
        assert reply.status_code < 500
        assert json.loads(gateway.engines[0].requests[-1].body)

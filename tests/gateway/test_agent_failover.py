"""Streams with reasoning and tool calls that break, in each API, read by the official clients."""

import asyncio
from contextlib import asynccontextmanager

import anthropic
import openai
import pytest

from prefixgate.replicas.sim.wire_openai import Parser
from prefixgate.routing.prompt.tokenizer import Tokenizer
from tests.support.agent import (
    APIS,
    CALLING,
    CALLS,
    MESSAGES,
    RESPONSES,
    SAID,
    THINKING,
    WORDS,
    Agent,
    at_every_break,
    body_of,
)
from tests.support.breaker import Break, breaker_before
from tests.support.gateway import CHAT, events_of, gateway_before, read_log
from tests.support.sim import TOKENIZER, TOOLS, sim_engine
from tests.support.waiting import until

DERENDER = f"{CHAT}/derender"
BLOCKS = pytest.mark.parametrize("path", [MESSAGES, RESPONSES])
CLIENT_ERRORS = (openai.APIError, anthropic.APIError)


@asynccontextmanager
async def breakable(folder, reasoning_parser="olmo3", **sections):
    flags = [*TOOLS]
    flags += ["--reasoning-parser", reasoning_parser] if reasoning_parser else []
    async with (
        sim_engine(*flags) as sim,
        breaker_before(sim.url) as breaker,
        gateway_before(folder, *breaker.replicas, **sections) as gateway,
        Agent(gateway.url, gateway.model) as agent,
    ):
        gateway.agent, gateway.sim = agent, sim
        yield gateway, breaker


def at(text, **options):
    """A break after the first event that holds `text`."""
    return Break(1, lambda event: text.encode() in event, **options)


async def ask(gateway, breaker, path, body, *breaks):
    begun = asyncio.Event()
    for each in breaks:
        each.go = begun
    breaker.plans["agent"] = list(breaks)
    answer = await gateway.agent.ask(path, body, on_begin=begun.set)
    assert not breaker.plans["agent"]
    return answer


@pytest.mark.parametrize("path", APIS)
async def test_reasoning_and_two_calls_survive_a_break_in_any_phase(tmp_path, path):
    """The test on real vLLM leaves out no event."""
    some = slice(None, None, 5 if path == CHAT else 3)
    async with breakable(tmp_path) as (gateway, breaker):
        unbroken, broken = await at_every_break(gateway, breaker, path, body_of(path), some)
        assert unbroken[0] == SAID
        assert broken == [unbroken] * len(broken)
        assert await gateway.metric("prefixgate_failovers_total") >= len(broken) - 2 > 10
        records = await gateway.records(len(broken) + 1)
    assert len({(r["status"], r["output_tokens"], *r["prompt_token_ids"]) for r in records}) == 1


@pytest.mark.parametrize("path", APIS)
async def test_before_any_call_a_sampled_stream_goes_on_without_derender(tmp_path, path):
    body = body_of(path, WORDS + CALLING, temperature=1)
    async with breakable(tmp_path, None) as (gateway, breaker):
        unbroken = await gateway.agent.ask(path, body, "unbroken")
        for word in ("If", "look"):
            breaker.sent.clear()
            assert await ask(gateway, breaker, path, body, at(f'{word}"')) == unbroken
            assert "prompt_token_ids" in breaker.sent[1]["kv_transfer_params"]
        marks = (await gateway.records(3))[-1]["warnings"]
    assert DERENDER not in breaker.paths
    assert marks == ["resumed"] + ["resumed_from_text"] * (path != CHAT)


@pytest.mark.parametrize(
    ("script", "fields", "expected"),
    [
        ("Look: " + CALLING, {}, [("text", "Look: "), *CALLS]),
        ("Look: <b>", {"tools": None}, [("text", "Look: <b>")]),
    ],
)
async def test_what_a_parser_held_of_the_last_token_goes_where_it_belongs(
    tmp_path, script, fields, expected
):
    body = body_of(CHAT, script, **fields)
    [marker] = Tokenizer.from_folder(TOKENIZER).encode("<", False)

    def with_marker(event):
        return event.replace(b"]}],", b",%d]}]," % marker)

    async with breakable(tmp_path) as (gateway, breaker):
        said, *_ = await ask(gateway, breaker, CHAT, body, at('"content":" "', edit=with_marker))
    assert said == expected
    assert DERENDER in breaker.paths


async def test_a_parser_that_goes_by_the_prompt_needs_no_derender_inside_reasoning(tmp_path):
    async with breakable(tmp_path, "deepseek_r1") as (gateway, breaker):
        said, *_ = await ask(gateway, breaker, CHAT, body_of(CHAT), at('"reasoning":"?"'))
    assert said == SAID
    assert DERENDER not in breaker.paths


async def test_derender_gets_many_ids_at_once_and_is_left_when_reasoning_is_over(tmp_path):
    thought, text = "river " * 300 + "end", "Well: " + "stone " * 300
    async with breakable(tmp_path) as (gateway, breaker):
        breaker.merges = 1000
        body = body_of(CHAT, f"<think>{thought}</think>{text}")
        said, *_ = await ask(gateway, breaker, CHAT, body, at("river"))
    assert said == [("reasoning", thought), ("text", text)]
    assert breaker.paths.count(DERENDER) < 40


async def test_a_parser_that_loses_text_after_a_marker_in_one_chunk_loses_none(
    tmp_path, monkeypatch
):
    """As vLLM's olmo3 parser does."""
    feed = Parser.feed

    def lossy(self, text, tokens, *, last):
        delta = feed(self, text, tokens, last=last)
        return {"reasoning": delta["reasoning"]} if tokens > 1 and "reasoning" in delta else delta

    monkeypatch.setattr(Parser, "feed", lossy)
    async with breakable(tmp_path) as (gateway, breaker):
        breaker.merges = 1000
        assert (await ask(gateway, breaker, CHAT, body_of(CHAT), at("reasoning")))[0] == SAID


@pytest.mark.parametrize("path", APIS)
async def test_a_stream_survives_three_breaks(tmp_path, path):
    async with breakable(tmp_path) as (gateway, breaker):
        unbroken = await gateway.agent.ask(path, body_of(path), "unbroken")
        breaks = at("🌊"), at("look"), at("🦊")
        assert await ask(gateway, breaker, path, body_of(path), *breaks) == unbroken


async def test_the_count_of_reasoning_tokens_covers_both_replicas(tmp_path):
    body = body_of(CHAT, stream=True, stream_options={"include_usage": True})
    async with breakable(tmp_path) as (gateway, breaker):
        replies = [await gateway.post(CHAT, body)]
        replies += [await breaker.broken(gateway, CHAT, body, after) for after in (7, 30)]
    details = [events_of(reply.text)[-1]["usage"]["completion_tokens_details"] for reply in replies]
    assert details == [details[0]] * 3
    assert details[0]["reasoning_tokens"] > 5


@pytest.mark.parametrize("path", APIS)
async def test_what_cannot_be_joined_ends_with_an_error_that_the_client_raises(tmp_path, path):
    other = {"vllm_xargs": {"script": "<think>Something else</think>"}}
    async with breakable(tmp_path) as (gateway, breaker):
        breaker.hidden = ("/derender",)
        with pytest.raises(CLIENT_ERRORS, match=r"did not repeat.*cannot be continued exactly"):
            await ask(gateway, breaker, path, body_of(path), at("🦊", then=other))
        (record,) = await gateway.records(1)
    assert (record["status"], record["attempts"]) == (502, 2)
    assert "incomplete" in record["warnings"]


@pytest.mark.parametrize("fields", [{}, {"include_reasoning": False}, {"tool_choice": "required"}])
async def test_without_derender_or_ids_or_with_a_grammar_a_chat_is_generated_again(
    tmp_path, fields
):
    async with breakable(tmp_path) as (gateway, breaker):
        breaker.hidden = ("/derender",)
        unbroken = await gateway.agent.ask(CHAT, body_of(CHAT, **fields), "unbroken")
        for place in ("weather", "🦊"):
            assert await ask(gateway, breaker, CHAT, body_of(CHAT, **fields), at(place)) == unbroken
            assert "kv_transfer_params" not in breaker.sent[-1]


@pytest.mark.parametrize(
    ("fields", "of_the_engine"),
    [({"parallel_tool_calls": False}, {}), ({}, {"structured_outputs": {"structural_tag": "{}"}})],
)
async def test_a_call_under_a_grammar_that_the_request_does_not_name_is_generated_again(
    tmp_path, fields, of_the_engine
):
    body = body_of(CHAT, WORDS + CALLING, **fields)
    async with breakable(tmp_path, None) as (gateway, breaker):
        gateway.sim.inference.quirks.default_sampling = of_the_engine
        unbroken = await gateway.agent.ask(CHAT, body, "unbroken")
        for place, from_ids in (('look"', True), ("weather", False)):
            assert await ask(gateway, breaker, CHAT, body, at(place)) == unbroken
            assert ("kv_transfer_params" in breaker.sent[-1]) == from_ids


@BLOCKS
@pytest.mark.parametrize(
    ("hold_back", "start", "kept"),
    [("calls", WORDS, [("text", WORDS)]), ("reasoning", THINKING, [])],
)
async def test_what_is_held_back_need_not_be_repeated(tmp_path, path, hold_back, start, kept):
    second = CALLING[CALLING.rindex("<tool_call>") :]
    other = {"vllm_xargs": {"script": (WORDS if kept else "") + second}}
    options = {"retry": {"hold_back": hold_back}, "server": {"keepalive_s": 0.05}}
    async with breakable(tmp_path, None if kept else "olmo3", **options) as (gateway, breaker):
        body = body_of(path, start + CALLING)
        said, *_ = await ask(gateway, breaker, path, body, at("🦊", then=other))
    assert said == [*kept, CALLS[1]]


@BLOCKS
async def test_what_was_held_back_of_an_aborted_reply_is_never_sent(tmp_path, path):
    async with breakable(tmp_path, retry={"hold_back": "reasoning"}) as (gateway, _):
        gateway.sim.fault(cut="abort", after_chunks=6)
        assert (await gateway.agent.ask(path, body_of(path)))[0] == SAID
        assert len(gateway.sim.requests) == 2


@BLOCKS
async def test_a_text_that_the_next_replica_ends_at_once_is_closed(tmp_path, path):
    async with breakable(tmp_path, None) as (gateway, breaker):
        unbroken = await gateway.agent.ask(path, body_of(path, WORDS), "unbroken")
        assert await ask(gateway, breaker, path, body_of(path, WORDS), at("look")) == unbroken


@BLOCKS
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("after", [0, 8])
async def test_a_reply_that_the_engine_aborts_is_not_passed_off_as_whole(
    tmp_path, path, stream, after
):
    body = body_of(path, WORDS * 3)
    async with (
        sim_engine(*TOOLS, "--sim-speed", 20) as sim,
        breaker_before(sim.url) as breaker,
        gateway_before(tmp_path, *breaker.replicas) as gateway,
        Agent(gateway.url, gateway.model) as agent,
    ):
        sim.fault(cut="abort", after_chunks=after)
        if stream:
            assert (await agent.ask(path, body))[0] == [("text", WORDS * 3)]
        else:
            assert WORDS * 3 in (await gateway.post(path, body)).text
        await until(lambda: read_log(gateway.log))
    assert [(r["status"], r["attempts"]) for r in read_log(gateway.log)] == [(200, 2)]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_response_shows_its_ids_only_to_the_log(tmp_path, stream):
    async with sim_engine(*TOOLS) as sim, gateway_before(tmp_path, sim) as gateway:
        body = body_of(RESPONSES, WORDS, stream=stream)
        replies = [await gateway.post(RESPONSES, body) for _ in range(2)]
        asking = await gateway.post(RESPONSES, {**body, "enable_response_messages": True})
        record = await gateway.record_of(replies[0])
    assert '"input_messages":null,"output_messages":null}' in replies[0].text.split("data:")[-1]
    assert f'"tokens":{record["prompt_token_ids"]}'.replace(" ", "") in asking.text
    paths = [request.path for request in sim.received]
    assert paths.count("/detokenize") == 1
    rendered = [request.json for request in sim.received if request.path == f"{RESPONSES}/render"]
    assert [body["input"] for body in rendered] == ["a"]  # Only the BOS guard's one probe.

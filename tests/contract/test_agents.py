"""Reasoning and tool calls in each API, and /derender."""

import json

import pytest

from tests.support.agent import (
    APIS,
    CALLS,
    MESSAGES,
    RESPONSES,
    SAID,
    SCRIPT,
    THINKING,
    WORDS,
    Agent,
    body_of,
)
from tests.support.sim import TOOLS, sim_process
from tests.support.sim_client import CHAT, EngineClient, compact, entries, keys

ENDS = {CHAT: "tool_calls", MESSAGES: "tool_use", RESPONSES: "completed"}


@pytest.fixture(scope="module", params=["sim", pytest.param("vllm", marks=pytest.mark.real)])
def agent_engine(request):
    if request.param == "vllm":
        yield request.getfixturevalue("real_agent")
    else:
        with sim_process(
            *TOOLS, "--tool-call-parser", "hermes", "--reasoning-parser", "olmo3"
        ) as sim:
            yield sim


@pytest.fixture(scope="module")
def client(agent_engine):
    with EngineClient(agent_engine.url) as client:
        client.ask = lambda path, body: client.whole(path, model=agent_engine.model, **body)
        client.named = {"model": agent_engine.model}
        yield client


def named_events(client, path, body):
    *events, rest = client.send_json(path, {**body, **client.named, "stream": True}).text.split(
        "\n\n"
    )
    assert rest == ""
    parsed = [compact(event.partition("\ndata: ")[2]) for event in events]
    assert [event.partition("\n")[0] for event in events] == [f"event: {e['type']}" for e in parsed]
    return parsed


def outline(events, *inner):
    """Each event's type and keys, with repeats left out."""
    lines = [
        " ".join([e["type"], keys(e), *(keys(e[name]) for name in inner if name in e)])
        for e in events
    ]
    return [line for line, before in zip(lines, [None, *lines], strict=False) if line != before]


@pytest.mark.parametrize("path", APIS)
async def test_the_official_client_gets_reasoning_text_and_two_calls(agent_engine, client, path):
    async with Agent(agent_engine.url, agent_engine.model) as agent:
        said, end, prompt_tokens, output_tokens = await agent.ask(path, body_of(path))
    assert (said, end) == (SAID, ENDS[path])
    assert prompt_tokens == len(client.ask(f"{path}/render", body_of(path))["token_ids"])
    assert output_tokens == len(client.tokenize(prompt=SCRIPT, add_special_tokens=False)) + 1


def test_the_events_of_a_message(client):
    delta, stop = "content_block_delta type delta index type", "content_block_stop type index"
    start = "content_block_start type content_block index type"
    assert outline(named_events(client, MESSAGES, body_of(MESSAGES)), "content_block", "delta") == [
        "message_start type message",
        *(f"{start} thinking", f"{delta} thinking", f"{delta} signature", stop),
        *(f"{start} text", f"{delta} text", stop),
        *(f"{start} id name input", f"{delta} partial_json", stop) * 2,
        "message_delta type delta usage stop_reason stop_sequence",
        "message_stop type",
    ]


def test_the_events_of_a_response(client):
    def line(name, *fields):
        return " ".join([f"response.{name}", *fields, "type"])

    place, item = "output_index sequence_number", "item output_index sequence_number"
    part = "content_index item_id output_index part sequence_number"

    def text(name, more):
        return [
            *(line("output_item.added", item), line("content_part.added", part)),
            line(f"{name}.delta", "content_index delta", more, place),
            line(f"{name}.done", "content_index", more, place, "text"),
            *(line("content_part.done", part), line("output_item.done", item)),
        ]

    call = [
        line("output_item.added", item),
        line("function_call_arguments.delta", "delta item_id", place),
        line("function_call_arguments.done", "arguments item_id", place) + " name",
        line("output_item.done", item),
    ]
    assert outline(named_events(client, RESPONSES, body_of(RESPONSES))) == [
        *(line(name, "response sequence_number") for name in ("created", "in_progress")),
        *text("reasoning_text", "item_id"),
        *text("output_text", "item_id logprobs"),
        *call * 2,
        line("completed", "response sequence_number"),
    ]


def test_whole_replies(client):
    message = client.ask(CHAT, body_of(CHAT))["choices"][0]["message"]
    assert [("reasoning", message["reasoning"]), ("text", message["content"])] == SAID[:2]
    functions = [call["function"] for call in message["tool_calls"]]
    assert [(each["name"], json.loads(each["arguments"])) for each in functions] == CALLS

    reply = client.ask(MESSAGES, body_of(MESSAGES))
    assert keys(reply) == "id type role content model stop_reason usage"
    assert [b["type"] for b in reply["content"]] == ["thinking", "text", "tool_use", "tool_use"]

    kinds = [item["type"] for item in client.ask(RESPONSES, body_of(RESPONSES))["output"]]
    assert kinds == ["reasoning", "message", "function_call", "function_call"]


def test_a_response_can_show_its_ids_of_which_the_last_has_no_text(client):
    body = body_of(RESPONSES, THINKING + WORDS, enable_response_messages=True)
    reply = client.ask(RESPONSES, body)
    [prompt], [output] = reply["input_messages"], reply["output_messages"]
    assert prompt["tokens"] == client.ask(f"{RESPONSES}/render", body)["token_ids"]
    assert output["message"] == THINKING + WORDS
    assert client.whole("/detokenize", tokens=output["tokens"][:-1])["prompt"] == output["message"]
    assert client.whole("/detokenize", tokens=output["tokens"][-1:])["prompt"].startswith("<|")


@pytest.mark.parametrize("path", [MESSAGES, RESPONSES])
def test_ids_can_take_the_place_of_the_prompt(client, path):
    body = body_of(path, kv_transfer_params={"prompt_token_ids": [11, 12, 13]})
    assert client.ask(f"{path}/render", body)["token_ids"] == [11, 12, 13]


def test_derender_says_of_each_chunk_what_the_stream_said(client):
    body = body_of(CHAT)
    opening, *chunks = client.events(CHAT, **body, return_token_ids=True)
    state, asked = {"role_sent": True}, {"stream": True, "chat_request": body}
    asked["prompt_token_ids"] = opening["prompt_token_ids"]

    def spoken(delta):
        calls = [(c["index"], c["function"].get("arguments")) for c in delta.get("tool_calls", ())]
        return delta.get("reasoning") or None, delta.get("content") or None, calls

    for entry in entries(chunks)[:-1]:
        chunk = {"choices": [{"index": 0, "token_ids": entry["token_ids"], "finish_reason": None}]}
        reply = client.ask(
            f"{CHAT}/derender", {**asked, "generate_chunk": chunk, "stream_state": state}
        )
        state = reply["stream_state"]
        assert spoken(reply["chunk"]["choices"][0]["delta"]) == spoken(entry["delta"])
    assert (len(state["last_tool_call_ids"]), state["tools_streamed"]) == (2, True)

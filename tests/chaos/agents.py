"""An agent's requests, in each of its APIs: all offer tools, and most answers reason or call."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random
from typing import Any

import aiohttp

from prefixgate.loadtest.client.reply import CHAT, ReplyError, check_status, words
from prefixgate.replicas.sim.choice import call_text
from tests.chaos.asking import question
from tests.chaos.stage import MODEL

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"

Answer = tuple[str, int, int]  # All that was said and why it ended; prompt and output tokens.
_Json = dict[str, Any]

KEYS = ("red", "green", "blue")

_CACHED = re.compile(rb'"(?:cached_tokens|cache_read_input_tokens)": ?(\d+)')
_TOOLS = ("read", "search")
_SCHEMA = {"type": "object", "properties": {"what": {"type": "string"}}}


@dataclass(frozen=True, slots=True)
class Turn:
    id: str
    path: str
    system: str
    user: str
    script: str  # What the simulated model is to write.
    streamed: bool

    @property
    def key(self) -> str:
        return Random(self.id).choice(KEYS)

    def body(self) -> _Json:
        user = {"role": "user", "content": self.user}
        body: _Json = {"model": MODEL, "temperature": 0, "stream": self.streamed}
        body["vllm_xargs"] = {"script": self.script}
        if self.path == MESSAGES:
            tools = [{"name": name, "input_schema": _SCHEMA} for name in _TOOLS]
            return body | {
                "system": self.system,
                "messages": [user],
                "tools": tools,
                "max_tokens": 500,
            }
        functions = [{"name": name, "parameters": _SCHEMA} for name in _TOOLS]
        if self.path == RESPONSES:
            body["tools"] = [{"type": "function", **each} for each in functions]
            return body | {"instructions": self.system, "input": [user]}
        body["tools"] = [{"type": "function", "function": each} for each in functions]
        body |= {"stream_options": {"include_usage": True}} if self.streamed else {}
        return body | {"messages": [{"role": "system", "content": self.system}, user]}


def turn(seed: int, number: int) -> Turn:
    """Two of three are streamed."""
    asked, rng = question(seed, number), Random(f"turn {seed} {number}")

    def some_words(most: int) -> str:
        return words(rng.getrandbits(32), rng.randint(2, most)).strip() + rng.choice(("", " 🦊"))

    calls = [
        call_text(name, {"what": some_words(4)}) for name in _TOOLS[: rng.choice((0, 0, 1, 2))]
    ]
    script = rng.choice(("", f"<think>{some_words(16)}</think>"))
    script += some_words(8 if calls else 32) if not calls or rng.random() < 0.5 else ""
    path = rng.choice((CHAT, MESSAGES, RESPONSES))
    return Turn(asked.id, path, asked.system, asked.user, script + "".join(calls), number % 3 > 0)


async def take(http: aiohttp.ClientSession, url: str, asked: Turn) -> tuple[Answer, int]:
    """With its cached tokens. Raises one of `asking.FAILURES`."""
    headers = {"x-request-id": asked.id, "x-api-key": asked.key}
    async with http.post(url + asked.path, json=asked.body(), headers=headers) as reply:
        text = await reply.read()
    check_status(reply.status, text)
    try:
        events = list(_events(text)) if asked.streamed else [json.loads(text)]
        read = {CHAT: _chat, MESSAGES: _message, RESPONSES: _response}[asked.path]
        said, prompt_tokens, output_tokens = read(events)
    except (ValueError, LookupError, TypeError) as error:
        raise ReplyError(f"not a whole reply of {asked.path}: {error!r}") from error
    cached = [0, *_CACHED.findall(text)][-1]
    return (json.dumps(said), prompt_tokens, output_tokens), int(cached)


def _events(stream: bytes) -> Iterator[_Json]:
    for line in stream.splitlines():
        if line.startswith(b"data: {"):
            event = json.loads(line[6:])
            if "error" in event:
                raise ReplyError(f"error inside the reply: {str(event['error'])[:400]}")
            yield event


def _chat(chunks: list[_Json]) -> tuple[object, int, int]:
    texts = {"reasoning": "", "content": ""}
    calls: list[list[str]] = []
    ends: list[str] = []
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        part = choice.get("delta") or choice.get("message") or {}
        texts = {name: text + (part.get(name) or "") for name, text in texts.items()}
        ends += filter(None, [choice["finish_reason"]])
        for call in part.get("tool_calls") or ():
            if "id" in call:
                calls.append([call["function"]["name"], ""])
            calls[call.get("index", -1)][1] += call["function"].get("arguments", "")
    usage = chunks[-1]["usage"]
    return [texts, calls, ends], usage["prompt_tokens"], usage["completion_tokens"]


def _message(events: list[_Json]) -> tuple[object, int, int]:
    last = events[-2] if len(events) > 1 else events[0]
    blocks: list[_Json] = events[0].get("content", [])
    for event in events:
        if "content_block" in event:
            blocks.append(event["content_block"])
        elif event["type"] == "content_block_delta":
            block = blocks[event["index"]]
            for name in event["delta"].keys() - {"type"}:
                block[name] = block.get(name, "") + event["delta"][name]
    said = [
        [b["type"], b.get("name"), b.get("text"), b.get("thinking"), _input_of(b)] for b in blocks
    ]
    usage, end = last["usage"], last.get("delta", last)["stop_reason"]
    prompt = sum(count for name, count in usage.items() if name.endswith("input_tokens"))
    return [said, end], prompt, usage["output_tokens"]


def _input_of(block: _Json) -> object:
    return json.loads(block["partial_json"]) if "partial_json" in block else block.get("input")


def _response(events: list[_Json]) -> tuple[object, int, int]:
    response = events[-1].get("response", events[-1])
    said = [
        [item["type"], item.get("name"), item.get("arguments") or item["content"][0]["text"]]
        for item in response["output"]
    ]
    if len(events) > 1:
        streamed = [""] * len(said)
        for event in events:
            if "delta" in event:
                streamed[event["output_index"]] += event["delta"]
        in_order = [event["sequence_number"] for event in events] == list(range(len(events)))
        if streamed != [item[-1] for item in said] or not in_order:
            raise ReplyError("the events do not add up to the response")
    usage = response["usage"]
    return [said, response["status"]], usage["input_tokens"], usage["output_tokens"]

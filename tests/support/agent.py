"""An agent's request in each API, and the message that the official client makes of its stream."""

import asyncio
import json
import secrets

import anthropic
import openai

from prefixgate.replicas.sim.choice import call_text
from tests.support.breaker import Break
from tests.support.gateway import CHAT, user

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
APIS = [CHAT, MESSAGES, RESPONSES]

THOUGHT, WORDS = "Rain? 🌊 Ask twice", "If 1 < 2, I look"
CALLS = [("weather", {"city": "Oslo 🦊"}), ("clock", {"city": "Lima"})]
THINKING = f"<think>{THOUGHT}</think>"
CALLING = "".join(call_text(*call) for call in CALLS)
SCRIPT = THINKING + WORDS + CALLING
SAID = [("reasoning", THOUGHT), ("text", WORDS), *CALLS]

_ALL = slice(None)
_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}


def body_of(path, script=SCRIPT, **fields):
    """The engine is told what to write, since no small model would call tools by itself."""
    functions = [{"name": name, "parameters": _SCHEMA} for name, _ in CALLS]
    asked = [user("Is it raining?")]
    own = {
        CHAT: {
            "messages": asked,
            "tools": [{"type": "function", "function": f} for f in functions],
        },
        MESSAGES: {
            "messages": asked,
            "max_tokens": 200,
            "tools": [{"name": name, "input_schema": _SCHEMA} for name, _ in CALLS],
        },
        RESPONSES: {"input": asked, "tools": [{"type": "function", **f} for f in functions]},
    }
    return {**own[path], "temperature": 0, "vllm_xargs": {"script": script}, **fields}


class Agent:
    """`ask` gives what was said, why it ended, and the tokens of the prompt and of the output."""

    def __init__(self, url, model):
        self._model = model
        self._openai = openai.AsyncOpenAI(base_url=f"{url}/v1", **_options(openai))
        self._anthropic = anthropic.AsyncAnthropic(base_url=url, **_options(anthropic))

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self._openai.close()
        await self._anthropic.close()

    async def ask(self, path, body, name="agent", on_begin=lambda: None):
        ask = {CHAT: self._chat, MESSAGES: self._messages, RESPONSES: self._responses}[path]
        options = {
            "model": self._model,
            "extra_body": body,
            "extra_headers": {"x-request-id": name},
        }
        return await ask(options, on_begin)

    async def _chat(self, options, on_begin):
        options |= {"messages": [], "stream_options": {"include_usage": True}}
        async with self._openai.chat.completions.stream(**options) as stream:
            on_begin()
            chunks = [event.chunk async for event in stream if event.type == "chunk"]
            reply = stream.current_completion_snapshot
        [choice] = reply.choices
        message, calls = choice.message, choice.message.tool_calls or []
        begun = [c.id for k in chunks for e in k.choices for c in e.delta.tool_calls or () if c.id]
        assert begun == [call.id for call in calls]
        assert len(set(begun)) == len(begun)
        assert len({(chunk.id, chunk.created) for chunk in chunks}) == 1
        said = [("reasoning", getattr(message, "reasoning", None)), ("text", message.content)]
        said += [(call.function.name, json.loads(call.function.arguments)) for call in calls]
        usage = reply.usage
        counts = usage.prompt_tokens, usage.completion_tokens
        assert usage.total_tokens == sum(counts)
        return [part for part in said if part[1]], choice.finish_reason, *counts

    async def _messages(self, options, on_begin):
        async with self._anthropic.messages.stream(messages=[], max_tokens=1, **options) as stream:
            on_begin()
            events = [event async for event in stream]
            message = await stream.get_final_message()
        frame = [
            (e.type, getattr(e, "index", None)) for e in events if e.type[-4:] in ("tart", "stop")
        ]
        blocks = range(len(message.content))
        inner = [(f"content_block_{edge}", i) for i in blocks for edge in ("start", "stop")]
        assert frame == [("message_start", None), *inner, ("message_stop", None)]
        assert all(block.signature for block in message.content if block.type == "thinking")
        usage = message.usage
        cached = (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
        said = list(map(_block, message.content))
        return said, message.stop_reason, usage.input_tokens + cached, usage.output_tokens

    async def _responses(self, options, on_begin):
        async with self._openai.responses.stream(input=[], **options) as stream:
            on_begin()
            events = [event async for event in stream]
        first, final = events[0].response, events[-1].response
        assert [event.sequence_number for event in events] == list(range(len(events)))
        for name in ("id", "created_at", "max_output_tokens"):
            assert getattr(final, name) == getattr(first, name)
        for index, item in enumerate(final.output):
            added, *inner, done = (e for e in events if getattr(e, "output_index", None) == index)
            assert {added.item.id, done.item.id, *(event.item_id for event in inner)} == {item.id}
            assert (
                len({getattr(each, "call_id", None) for each in (added.item, done.item, item)}) == 1
            )
            text = "".join(event.delta for event in inner if event.type.endswith(".delta"))
            ended = next(event for event in inner if event.type.endswith(".done"))
            assert {_text(item), _text(done.item), _text(ended)} == {text}
        usage = final.usage
        assert usage.total_tokens == usage.input_tokens + usage.output_tokens
        return list(map(_item, final.output)), final.status, usage.input_tokens, usage.output_tokens


def _options(library):
    client = library.DefaultAsyncHttpxClient(verify=False)  # Loading certificates is slow.
    return {"api_key": "-", "max_retries": 0, "http_client": client}


def _block(block):
    if block.type == "tool_use":
        return block.name, block.input
    return ("text", block.text) if block.type == "text" else ("reasoning", block.thinking)


def _text(holder):
    return (
        getattr(holder, "arguments", None)
        or getattr(holder, "text", None)
        or holder.content[0].text
    )


def _item(item):
    if item.type == "function_call":
        return item.name, json.loads(item.arguments)
    return "text" if item.type == "message" else "reasoning", _text(item)


async def at_every_break(gateway, breaker, path, body, which=_ALL):
    """The unbroken message, and those of a stream broken after each of its events in turn."""
    free = asyncio.Semaphore(8)

    async def broken(after):
        name, begun = f"{secrets.token_hex(4)}-{after}", asyncio.Event()
        async with free:
            # Until its first block is open a response has no headers, and is simply retried.
            breaker.plans[name] = [
                Break(after, go=None if path == RESPONSES and after < 4 else begun)
            ]
            return await agent.ask(path, body, name, begun.set)

    async with Agent(gateway.url, gateway.model) as agent:
        unbroken = await agent.ask(path, body, "unbroken")
        places = range(1, breaker.events["unbroken"])[which]
        return unbroken, await asyncio.gather(*map(broken, places))

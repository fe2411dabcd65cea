"""Requests whose reply through the gateway must be the direct reply, apart from ids and times."""

import re
from itertools import product

from tests.support.gateway import CHAT, COMPLETIONS, user

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "The weather in a city.",
            "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
        },
    }
]
_NAMED = {"type": "function", "function": {"name": "weather"}}
_SAMPLED = {"n": 2, "temperature": 1, "top_k": 1, "seed": 1}
_CHAT = {
    "plain": {},
    "echo": {"echo": True},
    "n": _SAMPLED,
    "logprobs": {"logprobs": True, "top_logprobs": 2},
    "tools": {"tools": TOOLS},
    "named tool": {"tools": TOOLS, "tool_choice": _NAMED, "max_tokens": 14},
}
_COMPLETIONS = {
    "plain": {},
    "echo": {"echo": True},
    "echo with logprobs": {"echo": True, "logprobs": 1},
    "n": _SAMPLED,
    "logprobs": {"logprobs": 2},
    "two prompts": {"prompt": ["One", "Two 🦊"]},
    "ids": {"prompt": [1, 300, 301]},
}
_DELIVERY = {
    "whole": {},
    "stream": {"stream": True},
    "usage": {"stream": True, "stream_options": {"include_usage": True}},
    "no usage": {"stream": True, "stream_options": {"continuous_usage_stats": True}},
    "running usage": {
        "stream": True,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    },
}
_IDS = {"": {}, " with ids": {"return_token_ids": True}}
_BASE = {CHAT: {"messages": [user("Say né 雪 🦊")]}, COMPLETIONS: {"prompt": "Say né 雪 🦊"}}


def cases():
    """Each is a name, a route and a body."""
    for path, features in ((CHAT, _CHAT), (COMPLETIONS, _COMPLETIONS)):
        for choice in product(features.items(), _DELIVERY.items(), _IDS.items()):
            (feature, a), (delivery, b), (ids, c) = choice
            body = {**_BASE[path], "max_tokens": 3, "temperature": 0, **a, **b, **c}
            yield f"{path} {feature}, {delivery}{ids}", path, body


def comparable(reply):
    """The very bytes, with ids and times blanked. Choices may interleave in any order."""
    text = re.sub(r'"(id|created)":("[^"]*"|\d+)', r'"\1":_', reply.text)
    text = re.sub(r'"metrics":\{[^{}]*\}', '"metrics":_', text)
    events = text.split("\n\n")

    def choice(event):
        found = re.search(r'"choices":\[\{"index":(\d+)', event)
        return int(found[1]) if found else len(events)

    return reply.status_code, reply.headers["content-type"], sorted(events, key=choice)

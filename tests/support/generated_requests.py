"""Seeded chat and completion requests that are hard to tokenise."""

import json
import random

FRAGMENTS = [
    *("Hello", " world", "  ", "\n", "\r\n", "\t", " 12", "  3", "²", "don't", "<b>&", '"\\'),
    *("日本語", "한국", "é", "e\u0301", "Ω", "مرحبا", "😀", "👩‍🔬", "\u00a0", "\u200b", "\ufffd"),
    *(
        "<|im_start|>",
        "<|im_end|>",
        "<|endoftext|>",
        "<|im_",
        "<s>",
        "</s>",
        "{{ x }}",
        "\x00",
        "▁",
    ),
]
_SCHEMA = {"type": "object", "properties": {"z": {"maximum": 1.5}, "ä<": {"type": "string"}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "look", "description": "Voir ☀", "parameters": _SCHEMA},
    },
    {"type": "function", "function": {"name": "wait", "description": "", "parameters": {}}},
]


def text(rng, most=4):
    return "".join(rng.choices(FRAGMENTS, k=rng.randint(1, most)))


def tool_call(arguments):
    function = {"name": "look", "arguments": arguments}
    return {"id": "call_1", "type": "function", "function": function}


def _chat(rng):
    body = {"messages": [{"role": "user", "content": text(rng)}]}
    messages = body["messages"]
    if rng.random() < 0.25:
        body |= {"tools": TOOLS[: rng.randint(1, 2)], "tool_choice": rng.choice(["auto", "none"])}
    elif rng.random() < 0.3:
        messages.insert(0, {"role": "system", "content": text(rng)})
    elif rng.random() < 0.2:
        body["chat_template_kwargs"] = {"tone": "dry"}

    if "tools" in body and rng.random() < 0.4:
        call = tool_call(json.dumps({"z": 1.0, "a": text(rng, 1)}))
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": text(rng, 2)})
    elif rng.random() < 0.4:
        messages += ({"role": role, "content": text(rng, 2)} for role in ("assistant", "user"))

    if rng.random() < 0.15:
        messages.append({"role": "assistant", "content": "So" + text(rng, 2)})
        body |= {"add_generation_prompt": False, "continue_final_message": rng.random() < 0.7}
    return body


def generated_requests(count, seed=0):
    rng = random.Random(seed)
    for _ in range(count):
        body = _chat(rng) if rng.random() < 0.7 else {"prompt": text(rng, 8)}
        if rng.random() < 0.2:
            body["add_special_tokens"] = rng.random() < 0.5
        yield body

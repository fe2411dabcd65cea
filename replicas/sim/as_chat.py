"""A request to /v1/messages or /v1/responses, as the chat that vLLM makes of it."""

import json
from typing import Any, Literal

from msgspec import Struct

from prefixgate.replicas.sim.errors import ApiError
from prefixgate.replicas.sim.params import Body, read_params

_SHARED = (
    *("model", "stream", "temperature", "top_p", "cache_salt", "session_id"),
    *("kv_transfer_params", "vllm_xargs", "chat_template_kwargs"),
)
_RESPONSES_ONLY = (
    *("stop", "stop_token_ids", "ignore_eos", "priority", "request_id"),
    *("include_reasoning", "enable_response_messages"),
)


class _Part(Struct):
    """A block of either API's content, or an item of a response's input."""

    type: str = "message"
    role: str = "user"
    text: str = ""
    content: "str | list[_Part] | None" = None
    output: "str | list[_Part] | None" = None
    name: str = ""
    id: str | None = None
    call_id: str = ""
    tool_use_id: str = ""
    arguments: str = "{}"
    input: dict[str, Any] = {}
    source: dict[str, str] = {}
    image_url: str = ""


class _Tool(Struct):
    name: str
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    parameters: dict[str, Any] | None = None


class _Choice(Struct):
    type: str
    name: str | None = None


class _Messages(Struct):
    model: str
    messages: list[_Part]
    max_tokens: int
    system: str | list[_Part] | None = None
    stop_sequences: list[str] | None = None
    tools: list[_Tool] | None = None
    tool_choice: _Choice | None = None
    thinking: dict[str, Any] | None = None


class _Responses(Struct):
    input: str | list[_Part]
    instructions: str | None = None
    max_output_tokens: int | None = None
    previous_response_id: str | None = None
    tools: list[_Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | _Choice | None = None
    reasoning: dict[str, Any] | None = None


def from_messages(body: Body) -> Body:
    asked = read_params(body, _Messages)
    messages: list[Body] = []
    if asked.system:
        messages.append({"role": "system", "content": _text(asked.system)})
    for message in asked.messages:
        blocks = message.content if isinstance(message.content, list) else []
        results = [_result(b.tool_use_id, b.content) for b in blocks if b.type == "tool_result"]
        calls = [_call(b.id, b.name, json.dumps(b.input)) for b in blocks if b.type == "tool_use"]
        messages += results
        if (content := _content(message.content)) or not results:
            turn = {"role": message.role, "content": content}
            messages.append(turn | ({"tool_calls": calls} if calls else {}))
    chat = _chat(body, _SHARED, messages, asked.tools, asked.tool_choice)
    effort = "none" if (asked.thinking or {}).get("type") == "disabled" else None
    limits = {"max_tokens": asked.max_tokens, "stop": asked.stop_sequences}
    return {**chat, **limits, "reasoning_effort": effort}


def from_responses(body: Body) -> Body:
    asked = read_params(body, _Responses)
    if asked.previous_response_id:
        raise ApiError("No response is stored here.", "response_id", 404, "invalid_request_error")
    messages: list[Body] = []
    if asked.instructions:
        messages.append({"role": "system", "content": asked.instructions})
    for item in [_Part(content=asked.input)] if isinstance(asked.input, str) else asked.input:
        if item.type == "message":
            messages.append({"role": item.role, "content": _content(item.content)})
        elif item.type == "function_call_output":
            messages.append(_result(item.call_id, item.output))
        elif item.type == "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            call = _call(item.call_id, item.name, item.arguments)
            messages[-1].setdefault("tool_calls", []).append(call)
    chat = _chat(body, _SHARED + _RESPONSES_ONLY, messages, asked.tools, asked.tool_choice)
    effort = (asked.reasoning or {}).get("effort")
    return {**chat, "max_tokens": asked.max_output_tokens, "reasoning_effort": effort}


def _chat(
    body: Body,
    shared: tuple[str, ...],
    messages: list[Body],
    tools: list[_Tool] | None,
    choice: str | _Choice | None,
) -> Body:
    chat = {name: body[name] for name in shared if name in body} | {"messages": messages}
    if tools:
        chat["tools"] = [{"type": "function", "function": _function(tool)} for tool in tools]
        if isinstance(choice, _Choice) and choice.name:
            chat["tool_choice"] = {"type": "function", "function": {"name": choice.name}}
        else:
            kind = choice.type if isinstance(choice, _Choice) else choice
            chat["tool_choice"] = "required" if kind == "any" else kind
    return chat


def _function(tool: _Tool) -> Body:
    parameters = tool.input_schema or tool.parameters
    return {"name": tool.name, "description": tool.description, "parameters": parameters}


def _call(id_: str | None, name: str, arguments: str) -> Body:
    return {"id": id_ or "", "type": "function", "function": {"name": name, "arguments": arguments}}


def _result(id_: str, content: str | list[_Part] | None) -> Body:
    return {"role": "tool", "tool_call_id": id_, "content": _text(content)}


def _text(content: str | list[_Part] | None) -> str:
    return content if isinstance(content, str) else "".join(part.text for part in content or ())


def _content(content: str | list[_Part] | None) -> str | list[Body]:
    if isinstance(content, str):
        return content
    parts: list[Body] = []
    for part in content or ():
        if part.type in ("image", "input_image"):
            inline = f"data:{part.source.get('media_type')};base64,{part.source.get('data')}"
            url = part.image_url or part.source.get("url") or inline
            parts.append({"type": "image_url", "image_url": {"url": url}})
        elif part.text:
            parts.append({"type": "text", "text": part.text})
    return parts or ""

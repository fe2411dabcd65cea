"""Turns a request's messages into those that vLLM hands to the chat template."""

import json
from collections.abc import Mapping
from operator import itemgetter
from typing import Any

from prefixgate.routing.prompt.media import media_digest, modality
from prefixgate.routing.prompt.options import RenderError
from prefixgate.routing.prompt.reading import BILLING_HEADER
from prefixgate.routing.prompt.template import Message

_Part = dict[str, Any]

_TEXT_FIELD = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
}
# Any other key of a part, such as `cache_control`, reaches the template.
_STANDARD_KEYS = frozenset(
    {"type", "text", "refusal", "thinking", "closed", "name", "uuid", "data", "file"}
    | {"image_url", "image_pil", "image_embeds", "video_url", "video_embeds"}
    | {"audio_url", "audio_embeds", "input_audio", "prompt_cache_breakpoint"}
)


def media_marker(digest: str) -> str:
    """Stands in the text for an image or the like, whose ids only the engine can work out."""
    return f"<media:{digest}>"


class Conversation:
    """Holds copies: nothing that the request owns is changed."""

    def __init__(
        self, messages: list[dict[str, Any]], *, as_parts: bool, knows_developer: bool
    ) -> None:
        self.media: list[str] = []  # Digests, in order.
        self._as_parts = as_parts
        self.messages = [*map(self._message, messages)]
        if not knows_developer and "developer" in map(itemgetter("role"), self.messages):
            self.messages = _developer_as_system(self.messages)

    def _message(self, given: Mapping[str, Any]) -> Message:
        role, content = given.get("role"), given.get("content")
        plain = len(given) == 2 and role in ("user", "assistant", "system") and not self._as_parts
        if plain and isinstance(content, str) and not content.startswith(BILLING_HEADER):
            return {"role": role, "content": content}
        role = _string(role, "a message's `role`")
        parts = _given_parts(given)
        if role == "system":
            parts = _without_billing_header(parts)
        message: Message = {"role": role, "content": self._content(parts, role)}
        if role == "assistant":
            message |= _assistant_fields(given)
        elif role == "tool" and "tool_call_id" in given:
            message["tool_call_id"] = given["tool_call_id"]
        message |= {key: given[key] for key in ("name", "task") if isinstance(given.get(key), str)}
        if role == "developer":
            message["tools"] = given.get("tools")
        return message

    def _content(self, given: list[_Part], role: str) -> str | list[_Part]:
        parts: list[_Part] = []
        markers: list[str] = []
        for part in given:
            if (kind := modality(part)) is None:
                parts += _text_part(part)
                continue
            self.media.append(media_digest(part))
            markers.append(media_marker(self.media[-1]))
            if self._as_parts:
                parts += [{"type": kind, **_extras(part)}, {"type": "text", "text": markers[-1]}]
        only_text = all(part["type"] == "text" for part in parts)
        if self._as_parts and not (role == "tool" and only_text):
            return parts
        texts = [part["text" if part["type"] == "text" else "name"] for part in parts]
        return "\n".join(texts if self._as_parts else filter(None, [*markers, *texts]))


def _string(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise RenderError(f"{what} must be a string")
    return value


def _given_parts(message: Mapping[str, Any]) -> list[_Part]:
    content = message.get("content")
    refusal = message.get("refusal")
    if not content and message["role"] == "assistant" and refusal and isinstance(refusal, str):
        content = refusal
    if content is None:
        return []
    parts = [content] if isinstance(content, str) else content
    if not isinstance(parts, list) or not all(isinstance(part, str | dict) for part in parts):
        raise RenderError("a message's `content` must be a string or a list of parts")
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


def _without_billing_header(parts: list[_Part]) -> list[_Part]:
    kept = []
    for part in parts:
        text = part.get("text") if part.get("type") == "text" else None
        if not (isinstance(text, str) and text.startswith(BILLING_HEADER)):
            kept.append(part)
        elif rest := text.partition("\n")[2]:
            kept.append({**part, "text": rest})
    return kept


def _text_part(part: _Part) -> list[_Part]:
    """The part as templates know it, or nothing if vLLM skips it."""
    kind = _string(part.get("type"), "a content part's `type`")
    if kind == "tool_reference":
        return [{"type": kind, "name": _string(part.get("name"), "a tool reference's `name`")}]
    if kind not in _TEXT_FIELD:
        raise RenderError(f"content parts of type {kind[:40]!r} are not supported")
    text = part.get(_TEXT_FIELD[kind])
    if text is None and kind in ("text", "refusal"):
        return []
    return [{"type": "text", "text": _string(text, f"`{_TEXT_FIELD[kind]}`"), **_extras(part)}]


def _extras(part: _Part) -> _Part:
    return {key: value for key, value in part.items() if key not in _STANDARD_KEYS}


def _assistant_fields(given: Mapping[str, Any]) -> Message:
    fields: Message = {}
    if calls := given.get("tool_calls"):
        if not isinstance(calls, list):
            raise RenderError("`tool_calls` must be a list")
        fields["tool_calls"] = [_tool_call(call) for call in calls]
    reasoning = given.get("reasoning")
    if reasoning is None:
        reasoning = given.get("reasoning_content")
    if reasoning is not None:
        fields["reasoning"] = fields["reasoning_content"] = _string(reasoning, "`reasoning`")
    return fields


def _tool_call(call: Any) -> dict[Any, Any]:
    match call:
        case {"id": str(id_), "type": "function", "function": {"name": str(name), **rest}, **more}:
            # The keys in the order that vLLM's validation leaves them.
            function = {"arguments": _arguments(rest.pop("arguments", None)), "name": name, **rest}
            return {"id": id_, "function": function, "type": "function", **more}
    raise RenderError("a tool call needs an `id`, `type: function` and a `function` with a `name`")


def _arguments(given: object) -> dict[str, Any]:
    """Templates take an object; whatever is not one becomes an empty one."""
    if isinstance(given, str):
        try:
            given = json.loads(given)
        except json.JSONDecodeError:
            return {}
        except (ValueError, RecursionError) as error:
            raise RenderError(f"a tool call's `arguments` cannot be read: {error}") from error
    return given if isinstance(given, dict) else {}


def _developer_as_system(messages: list[Message]) -> list[Message]:
    """Put all system text in one message at the start, as some templates demand."""
    instructions = [m for m in messages if m["role"] in ("system", "developer")]
    others = [m for m in messages if m["role"] not in ("system", "developer")]
    if len(instructions) == 1 and instructions[0] is messages[0]:
        first = {key: value for key, value in messages[0].items() if key != "tools"}
        return [{**first, "role": "system"}, *others]
    texts = (_as_text(message["content"]) for message in instructions)
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *others]


def _as_text(content: str | list[_Part]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content if "text" in part)

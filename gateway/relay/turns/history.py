"""Reads what a request's history says, in a form that does not depend on how a client writes it.

Clients send our replies back in many spellings: with null fields or without, with the arguments of
a call written anew, with their reasoning or with none. None of that makes it another history.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from hashlib import blake2b
from itertools import groupby
from typing import Any, NamedTuple

from msgspec import Struct

from prefixgate.gateway.routes import Route

Json = dict[str, Any]

_CALL_ITEMS = {"function_call": "arguments", "custom_tool_call": "input"}
_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text")
_NOT_SAID = ("id", "status", "type", "cache_control")
# Beside the messages, these fields decide how a conversation is written out.
_FRAMING = (
    *("tools", "documents", "instructions", "chat_template", "chat_template_kwargs"),
    *("reasoning_effort", "reasoning", "add_special_tokens"),
)


class Call(NamedTuple):
    id: str
    name: str
    arguments: str


class Said(Struct, frozen=True, kw_only=True):
    """One reply of the model, as its client sees it."""

    content: str = ""
    reasoning: str = ""
    calls: Sequence[Call] = ()

    @classmethod
    def in_message(cls, message: Mapping[str, Any]) -> "Said":
        """Read an assistant's message of a chat."""
        calls = []
        for call in _dicts(message.get("tool_calls")):
            function = call.get("function")
            function = function if isinstance(function, dict) else {}
            calls.append(_call(call.get("id"), function.get("name"), function.get("arguments")))
        reasoning = message.get("reasoning") or message.get("reasoning_content")
        return cls(content=_text(message.get("content")), reasoning=_text(reasoning), calls=calls)

    @classmethod
    def in_items(cls, items: Sequence[Json]) -> "Said":
        """Read the output items of a response."""
        return cls(
            content="".join(_text(it.get("content")) for it in items if _is_assistants(it)),
            reasoning="".join(_text(it.get("content")) for it in items if _is_reasoning(it)),
            calls=[
                _call(it.get("call_id"), it.get("name"), it.get(_CALL_ITEMS[it["type"]]))
                for it in items
                if is_call_item(it)
            ],
        )

    @property
    def canonical(self) -> bytes:
        calls = [(call.name, _parsed(call.arguments)) for call in self.calls]
        return _written(["assistant", self.content.strip(), calls])

    @property
    def reasoning_digest(self) -> bytes:
        """It is empty if the reply shows no reasoning."""
        reasoning = self.reasoning.strip()
        return _digest(_written(reasoning)) if reasoning else b""


class LastReply(NamedTuple):
    """The last reply in a history, which the request may continue."""

    key: bytes
    answers: bytes  # The digest of the history before it.
    said: Said
    place: slice  # Where it lies among the request's messages or items.


class History(Struct, frozen=True, kw_only=True):
    digest: bytes  # It covers the whole request, so it is what a reply to it follows.
    reasoning: list[bytes]  # Each reply's `reasoning_digest`. The digest above leaves them out.
    last_reply: LastReply | None


def read_history(route: Route, fields: Mapping[str, Any], scope: Sequence[object]) -> History:
    """`scope` is all else that two turns must have in common. Raises RecursionError."""
    framing = [fields.get(name) or None for name in _FRAMING]
    hasher = blake2b(_written([route.path, *scope, *framing]), digest_size=16)
    turns, reasoning, last = turns_of(route, fields), [], None
    for place, said in _pieces(route, turns):
        if said is None:
            hasher.update(_written(_canonical(turns[place.start])))
            continue
        # A message that the model is to go on with is a part of the new turn.
        if not (fields.get("continue_final_message") and place.stop == len(turns)):
            before = hasher.digest()
            last = LastReply(key=reply_key(before, said), answers=before, said=said, place=place)
            reasoning.append(said.reasoning_digest)
        hasher.update(said.canonical)
    return History(digest=hasher.digest(), reasoning=reasoning, last_reply=last)


def reply_key(history: bytes, said: Said) -> bytes:
    return _digest(history + said.canonical)


def turns_of(route: Route, fields: Mapping[str, Any]) -> list[Any]:
    """Return a chat's messages, or a response's input as a list of items."""
    turns = fields.get("messages" if route.chat else "input")
    if isinstance(turns, str):
        return [{"role": "user", "content": turns}]
    return turns if isinstance(turns, list) else []


def last_reply_in(route: Route, turns: list[Any]) -> slice | None:
    """Find the last reply, at a cost that does not grow with what comes before it."""
    belongs = _is_assistants if route.chat else _is_output_item
    stop = next((at for at in range(len(turns), 0, -1) if belongs(turns[at - 1])), None)
    if stop is None:
        return None
    start = stop - 1
    while not route.chat and start and belongs(turns[start - 1]):
        start -= 1
    return slice(start, stop)


def said_in(route: Route, reply: list[Json]) -> Said:
    return Said.in_message(reply[0]) if route.chat else Said.in_items(reply)


def is_call_item(item: Json) -> bool:
    return str(item.get("type")) in _CALL_ITEMS


def _pieces(route: Route, turns: list[Any]) -> Iterator[tuple[slice, Said | None]]:
    """Yield the place of each reply with what it says, and of each other message with None."""
    at = 0
    for is_reply, run in groupby(turns, _is_assistants if route.chat else _is_output_item):
        items = list(run)
        for piece in [items] if is_reply and not route.chat else ([item] for item in items):
            yield slice(at, at + len(piece)), said_in(route, piece) if is_reply else None
            at += len(piece)


def _is_assistants(turn: Any) -> bool:
    return isinstance(turn, dict) and turn.get("role") == "assistant"


def _is_reasoning(item: Json) -> bool:
    return item.get("type") == "reasoning"


def _is_output_item(item: Any) -> bool:
    return isinstance(item, dict) and (
        _is_assistants(item) or _is_reasoning(item) or is_call_item(item)
    )


def _canonical(turn: Any) -> Any:
    if not isinstance(turn, dict):
        return turn
    said = {name: value for name, value in turn.items() if value and name not in _NOT_SAID}
    if isinstance(content := said.get("content"), list):
        said["content"] = [_part_text(part) or part for part in content]
    elif content:
        said["content"] = [content]
    return said


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(_part_text(part) or "" for part in content)
    return content if isinstance(content, str) else ""


def _part_text(part: Any) -> str | None:
    if isinstance(part, dict) and part.get("type") in _TEXT_PARTS:
        part = part.get("text")
    return part if isinstance(part, str) else None


def _call(id_: Any, name: Any, arguments: Any) -> Call:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments or {})
    return Call(id=str(id_ or ""), name=str(name or ""), arguments=text)


def _dicts(value: Any) -> list[Json]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def _parsed(arguments: str) -> Any:
    try:
        return json.loads(arguments or "{}")
    except ValueError:
        return arguments


def _written(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True).encode()


def _digest(data: bytes) -> bytes:
    return blake2b(data, digest_size=16).digest()

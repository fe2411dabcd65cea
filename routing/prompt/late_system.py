"""System and developer messages that come after a conversation has begun.

With some chat templates vLLM moves each of them into the opening system message. Every new one then
changes the top of the prompt, and the whole history is computed again. The functions here rewrite
the turns of Anthropic's messages API and of OpenAI's responses API, and change none that they are
given.
"""

from collections.abc import Collection
from typing import Any

from prefixgate.routing.prompt.reading import BILLING_HEADER

Turn = dict[str, Any]

_INSTRUCTING = ("system", "developer")
_RESULTS = ("function_call_output", "custom_tool_call_output")
_GAP = "\n\n"


def late_roles(turns: object) -> set[str]:
    """Return the roles of the system and developer messages that follow another kind of turn."""
    if not isinstance(turns, list):
        return set()
    try:
        roles = [turn.get("role") for turn in turns]
    except AttributeError:  # The engine will refuse it.
        return set()
    late = roles[_opening_length(turns) :]
    return {role for role in _INSTRUCTING if role in late}


def kept_in_place(turns: list[Turn], roles: Collection[str], text_type: str) -> list[Turn]:
    """Turn the late messages of these roles into text that stays where it is.

    The text goes to the end of the user's message or the tool's result before it, since a turn of
    its own would make some templates drop the earlier reasoning. It never joins the assistant's
    words, and a developer's, which is policy, never joins what a tool returned. `text_type` is the
    API's name for a block of text.
    """
    opening = _opening_length(turns)
    kept = turns[:opening]
    made = None  # This is the user's turn that we last made up.
    for turn in turns[opening:]:
        if not _has_role(turn, roles) or (text := _text_of(turn)) is None:
            # Some templates refuse two user turns in a row.
            follows_made = kept and kept[-1] is made
            if follows_made and (joined := _prepended(turn, kept[-1]["content"], text_type)):
                kept[-1] = joined
            else:
                kept.append(turn)
        elif not text:
            continue
        elif longer := _appended(kept[-1], text, text_type, results=turn["role"] == "system"):
            if kept[-1] is made:
                made = longer
            kept[-1] = longer
        else:
            kept.append(made := {"role": "user", "content": text})
    return kept


def moved_to_top(turns: list[Turn], roles: Collection[str]) -> list[Turn]:
    """Return the turns in the order in which the engine renders them."""
    opening = _opening_length(turns)
    return turns[:opening] + sorted(turns[opening:], key=lambda turn: not _has_role(turn, roles))


def _has_role(turn: Turn, roles: Collection[str]) -> bool:
    """Nobody has checked the request yet, so its role may be a list, which no set can look up."""
    role = turn.get("role")
    return isinstance(role, str) and role in roles


def _opening_length(turns: list[Turn]) -> int:
    others = (n for n, turn in enumerate(turns) if turn.get("role") not in _INSTRUCTING)
    return next(others, len(turns))


def _text_of(message: Turn) -> str | None:
    """Return what the model would see of a message, or None if it holds more than text."""
    content = message.get("content")
    if isinstance(content, str):
        texts: list[Any] = [content]
    elif isinstance(content, list):
        texts = [block.get("text") if isinstance(block, dict) else None for block in content]
    else:
        return None
    if not all(isinstance(text, str) for text in texts):
        return None
    return "\n".join(text for text in texts if text and not text.startswith(BILLING_HEADER))


def _appended(turn: Turn, text: str, text_type: str, *, results: bool) -> Turn | None:
    """Return a user's message, or with `results` a tool's result, that ends with the text."""
    if turn.get("type") in _RESULTS:
        return _extended(turn, "output", text, text_type) if results else None
    if turn.get("role") != "user":
        return None
    blocks = turn.get("content")
    if isinstance(blocks, list) and blocks and _is_result(blocks[-1]):
        result = _extended(blocks[-1], "content", text, text_type) if results else None
        return result and {**turn, "content": [*blocks[:-1], result]}
    return _extended(turn, "content", text, text_type)


def _extended(holder: Turn, field: str, text: str, text_type: str) -> Turn | None:
    content = holder.get(field) or ""
    if isinstance(content, str):
        return {**holder, field: content + _GAP + text if content else text}
    if isinstance(content, list):
        return {**holder, field: [*content, {"type": text_type, "text": text}]}
    return None


def _prepended(turn: Turn, text: str, text_type: str) -> Turn | None:
    """Return a user's message that begins with the text."""
    content = turn.get("content") if turn.get("role") == "user" else None
    if isinstance(content, str):
        return {**turn, "content": text + _GAP + content}
    if isinstance(content, list) and not any(map(_is_result, content)):
        return {**turn, "content": [{"type": text_type, "text": text}, *content]}
    return None


def _is_result(block: object) -> bool:
    return isinstance(block, dict) and block.get("type") == "tool_result"

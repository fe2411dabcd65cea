"""What in a request makes the engine keep a state of its own, which a new request would lack."""

from collections.abc import Mapping
from typing import Any

from prefixgate.gateway.routes import Kind, Route

_STATEFUL = (
    "structured_outputs",
    "presence_penalty",
    "frequency_penalty",
    "bad_words",
    "repetition_detection",
    "use_beam_search",
    "echo",
    "return_prompt_text",
    "prompt_embeds",
    "include",
    "enable_response_messages",
)
_EVEN_AT_ZERO = ("seed", "thinking_token_budget", "prompt_logprobs")
_FREE = ("auto", "none", "text", None)


def stateful_field(route: Route, fields: Mapping[str, Any], *, called: bool) -> str | None:
    """`called`: a tool call has begun. Until then the grammar of a strict tool is at its start."""
    used = [name for name in _STATEFUL if _uses(name, fields.get(name))]
    used += [name for name in _EVEN_AT_ZERO if fields.get(name) is not None]
    used += [name for name in ("response_format", "tool_choice") if _binds(fields.get(name))]
    used += [
        name for name in ("text", "output_config") if _binds(_member(fields.get(name), "format"))
    ]
    if called and any(map(_is_strict, fields.get("tools") or ())):
        used.append("strict")
    if route.kind is Kind.COMPLETION and fields.get("logprobs") is not None:
        used.append("logprobs")  # Their offsets would start again.
    return used[0] if used else None


def offers_tools(fields: Mapping[str, Any]) -> bool:
    return bool(fields.get("tools")) and fields.get("tool_choice") != "none"


def _uses(name: str, value: Any) -> bool:
    return "logprobs" in str(value) if name == "include" else bool(value)


def _binds(choice: Any) -> bool:
    return (choice.get("type") if isinstance(choice, dict) else choice) not in _FREE


def _is_strict(tool: Any) -> bool:
    return bool(_member(tool, "strict") or _member(_member(tool, "function"), "strict"))


def _member(holder: Any, name: str) -> Any:
    return holder.get(name) if isinstance(holder, dict) else None

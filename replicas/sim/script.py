"""What the simulated model means to write before it falls back on words: thoughts and calls."""

import json
from dataclasses import dataclass
from random import Random
from typing import Any

from prefixgate.replicas.sim.errors import ApiError
from prefixgate.replicas.sim.params import ChatParams
from prefixgate.routing.tokens.tokenizer import Tokenizer

_EXAMPLES = {"integer": 1, "number": 1.5, "boolean": True, "array": [], "object": {}, "null": None}
_THOUGHTS = "perhaps first then check the answer again so yes no wait"
_THOUGHT_WORDS = 8


@dataclass(frozen=True, slots=True)
class Script:
    ids: list[int]
    ends: bool  # The reply ends with it. Otherwise words follow.


NO_SCRIPT = Script([], ends=False)


@dataclass(frozen=True, slots=True)
class Plan:
    text: str
    ends: bool

    def after(self, said: list[int], tokenizer: Tokenizer) -> Script:
        """What is left, if the prompt already holds `said`: as ids, or tokenised from its text."""
        ids = tokenizer.encode(self.text, False)
        if ids[: len(said)] == said:
            return Script(ids[len(said) :], self.ends)
        for whole in range(len(said), max(len(said) - 4, -1), -1):  # It may end in a character.
            if self.text.startswith(text := tokenizer.decode(said[:whole])):
                rest = tokenizer.encode(self.text[len(text) :], False)
                begun = len(said) - whole
                return (
                    Script(rest[begun:], self.ends) if rest[:begun] == said[whole:] else NO_SCRIPT
                )
        return NO_SCRIPT


def plan_of(params: ChatParams, *, reasons: bool) -> Plan | None:
    function = _function_to_call(params)
    if isinstance(script := (params.vllm_xargs or {}).get("script"), str):
        return Plan(script, ends=True)
    text = ""
    if reasons and params.thinks:
        asked = next((m for m in reversed(params.messages) if m.get("role") != "assistant"), None)
        words = Random(ascii(asked)).choices(_THOUGHTS.split(), k=_THOUGHT_WORDS)
        text = f"<think>{' '.join(words)}</think>"
    if function:
        text += call_text(function["name"], _example_arguments(function))
    return Plan(text, ends=function is not None) if text else None


def call_text(name: str, arguments: dict[str, Any]) -> str:
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>{call}</tool_call>"


def _function_to_call(params: ChatParams) -> dict[str, Any] | None:
    """The named tool or the first one. Left free, the model answers a tool's result in words."""
    choice = params.tool_choice or "auto"
    if not params.tools or choice == "none":
        return None
    functions: list[dict[str, Any]] = [tool["function"] for tool in params.tools]
    if isinstance(choice, dict):
        named = choice.get("function")
        name = named.get("name") if isinstance(named, dict) else None
        functions = [function for function in functions if function["name"] == name]
        if not functions:
            raise ApiError("`tool_choice` names no function in `tools`.", "tool_choice")
    answered = choice == "auto" and params.messages[-1].get("role") == "tool"
    return None if answered else functions[0]


def _example_arguments(function: dict[str, Any]) -> dict[str, Any]:
    properties = (function.get("parameters") or {}).get("properties")
    schemas = properties if isinstance(properties, dict) else {}
    return {name: _example(each) for name, each in schemas.items()}


def _example(schema: object) -> object:
    if not isinstance(schema, dict):
        return None
    if isinstance(options := schema.get("enum"), list) and options:
        return options[0]
    return _EXAMPLES.get(str(schema.get("type")), "simulated")

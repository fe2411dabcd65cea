"""The one tool call that the simulated model makes, and the parser that finds it again."""

import json
import secrets
from typing import Any

from prefixgate.replicas.sim.errors import ApiError
from prefixgate.replicas.sim.params import ChatParams

_EXAMPLES = {"integer": 1, "number": 1.5, "boolean": True, "array": [], "object": {}, "null": None}


class ToolCall:
    def __init__(self, function: dict[str, Any]) -> None:
        self._name = function["name"]
        properties = (function.get("parameters") or {}).get("properties")
        schemas = properties if isinstance(properties, dict) else {}
        self._arguments = json.dumps({name: _example(each) for name, each in schemas.items()})
        opening = f'<tool_call>{{"name": {json.dumps(self._name)}, "arguments": '
        self._arguments_at = len(opening)
        self.text = f"{opening}{self._arguments}}}</tool_call>"

    def whole(self) -> dict[str, Any]:
        function = {"name": self._name, "arguments": self._arguments}
        return {"id": _new_id(), "type": "function", "function": function}

    def delta(self, start: int, text: str) -> dict[str, Any] | None:
        """What a client is told of `text`, which is the output from character `start` on."""
        end, at = start + len(text), self._arguments_at
        call: dict[str, Any] = {"index": 0, "function": {}}
        if start < at <= end:
            call = {"id": _new_id(), "type": "function", **call, "function": {"name": self._name}}
        if arguments := self._arguments[max(0, start - at) : max(0, end - at)]:
            call["function"]["arguments"] = arguments
        content = text[max(0, len(self.text) - start) :]
        if call["function"]:
            return {"content": content or None, "tool_calls": [call]}
        return {"content": content} if content else None


def tool_call(params: ChatParams) -> ToolCall | None:
    """A call of the named tool or the first one. Left free, it answers a tool's result in words."""
    choice = params.tool_choice or "auto"
    if not params.tools or choice == "none":
        return None
    functions = [tool["function"] for tool in params.tools]
    if isinstance(choice, dict):
        named = choice.get("function")
        name = named.get("name") if isinstance(named, dict) else None
        functions = [function for function in functions if function["name"] == name]
        if not functions:
            raise ApiError("`tool_choice` names no function in `tools`.", "tool_choice")
    answered = choice == "auto" and params.messages[-1].get("role") == "tool"
    return None if answered else ToolCall(functions[0])


def _example(schema: object) -> object:
    if not isinstance(schema, dict):
        return None
    if isinstance(options := schema.get("enum"), list) and options:
        return options[0]
    return _EXAMPLES.get(str(schema.get("type")), "simulated")


def _new_id() -> str:
    return f"chatcmpl-tool-{secrets.token_hex(8)}"

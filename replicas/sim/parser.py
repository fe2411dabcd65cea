"""Finds reasoning and tool calls in the output, as it comes. Like vLLM's parsers it keeps a state,
holds back what may be the start of a marker, and is misled if it starts in the middle."""

import re
import secrets
from typing import Any

from prefixgate.replicas.sim.flags import Flags
from prefixgate.replicas.sim.params import ChatParams
from prefixgate.routing.tokens.tokenizer import Tokenizer

_THINK, _THOUGHT = "<think>", "</think>"
_CALL, _CALLED = "<tool_call>", "}</tool_call>"
_HEAD = re.compile(r'\s*\{"name": "([^"]*)", "arguments": ')
_NEXT = {_THINK: "reasoning", _THOUGHT: "content", _CALL: "head", _CALLED: "content"}


class Parser:
    def __init__(
        self, params: ChatParams, flags: Flags, tokenizer: Tokenizer, prompt: list[int]
    ) -> None:
        self.calls = 0
        self.reasoning_tokens = 0
        self._calls_tools = bool(params.tools) and params.tool_choice != "none"
        self._may_think = flags.reasoning_parser is not None
        self.active = self._calls_tools or self._may_think or flags.tool_call_parser is not None
        self._hides = not params.include_reasoning
        self._field = "content"
        self._held = ""
        self._tokens = 0
        self._first_thought: int | None = None
        if flags.reasoning_parser == "deepseek_r1" and params.thinks:  # It goes by the prompt.
            turn = tokenizer.decode(prompt, False).rpartition("assistant\n")[2]
            self._field = "content" if _THOUGHT in turn else "reasoning"

    @property
    def inside_call(self) -> bool:
        return self._field in ("head", "arguments")

    def feed(self, text: str, tokens: int, *, last: bool) -> dict[str, Any]:
        """A chat's delta: empty while there is nothing to say."""
        if not self.active:
            return {"content": text}
        self._held += text
        said: dict[str, str] = {}
        calls: list[dict[str, Any]] = []
        while self._field != "head" or self._begin_call(calls):
            field, (piece, marker) = self._field, self._take(last)
            if piece and field == "arguments":
                calls += [] if calls else [{"index": self.calls - 1, "function": {}}]
                calls[-1]["function"]["arguments"] = piece
            elif piece:
                said[field] = said.get(field, "") + piece
            if marker is None:
                break
            self._field = _NEXT[marker]
            self._may_think &= marker == _THINK
        self._count(tokens, thought="reasoning" in said)
        if self._hides:
            said.pop("reasoning", None)
        delta: dict[str, Any] = dict(sorted(said.items()))
        return {"content": None, **delta, "tool_calls": calls} if calls else delta

    def _markers(self) -> list[str]:
        if self._field == "arguments":
            return [_CALLED]
        thinking = [_THINK, _THOUGHT] * self._may_think
        return thinking + [_CALL] * (self._calls_tools and self._field == "content")

    def _take(self, last: bool) -> tuple[str, str | None]:
        """The text up to the next marker, or up to what may become one."""
        held, markers = self._held, self._markers()
        if found := [(held.index(marker), marker) for marker in markers if marker in held]:
            at, marker = min(found)
            self._held = held[at + len(marker) :]
            return held[:at], marker
        ends = range(max(len(held) - len(_CALLED), 0), 0 if last else len(held))
        at = next((at for at in ends if any(m.startswith(held[at:]) for m in markers)), len(held))
        self._held = held[at:]
        return held[:at], None

    def _begin_call(self, calls: list[dict[str, Any]]) -> bool:
        if head := _HEAD.match(self._held):
            call = {"id": f"chatcmpl-tool-{secrets.token_hex(8)}", "type": "function"}
            calls.append({**call, "index": self.calls, "function": {"name": head[1]}})
            self.calls += 1
            self._field, self._held = "arguments", self._held[head.end() :]
        return head is not None

    def _count(self, tokens: int, *, thought: bool) -> None:
        if thought and self._first_thought is None:
            self._first_thought = self._tokens
        self._tokens += tokens
        if thought and self._first_thought is not None:
            self.reasoning_tokens = self._tokens - self._first_thought

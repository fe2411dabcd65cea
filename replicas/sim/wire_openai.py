"""The replies of /v1/chat/completions and /v1/completions."""

import re
import secrets
from typing import Any

from prefixgate.replicas.sim.choice import SimChoice
from prefixgate.replicas.sim.flags import Flags
from prefixgate.replicas.sim.params import ChatParams, CompletionParams
from prefixgate.replicas.sim.wire import Json, Wire
from prefixgate.routing.prompt.tokenizer import Tokenizer

_THINK, _THOUGHT = "<think>", "</think>"
_CALL, _CALLED = "<tool_call>", ["}" + gap + "</tool_call>" for gap in ("", " ", "\n")]
_HEAD = re.compile(r'\s*\{\s*"name":\s*"([^"]*)",\s*"arguments":\s*(?=\S)')
_NEXT = {_THINK: "reasoning", _THOUGHT: "content", _CALL: "head"} | dict.fromkeys(
    _CALLED, "content"
)


# The parser finds reasoning and tool calls in the output as it comes. Like vLLM's, it keeps a
# state, holds back what may be the start of a marker, and is misled if it starts in the middle.


class Parser:
    def __init__(
        self, params: ChatParams, flags: Flags, tokenizer: Tokenizer, prompt: list[int]
    ) -> None:
        self.calls = 0
        self.reasoning_tokens = 0
        parses_calls = flags.tool_call_parser is not None
        self._calls_tools = parses_calls and bool(params.tools) and params.tool_choice != "none"
        self._may_think = flags.reasoning_parser is not None
        self.active = self._may_think or parses_calls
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
            elif piece and not (self.calls and piece.isspace()):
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
            return _CALLED
        thinking = [_THINK, _THOUGHT] * self._may_think
        return thinking + [_CALL] * (self._calls_tools and self._field == "content")

    def _take(self, last: bool) -> tuple[str, str | None]:
        """The text up to the next marker, or up to what may become one."""
        held, markers = self._held, self._markers()
        if found := [(held.index(marker), marker) for marker in markers if marker in held]:
            at, marker = min(found)
            self._held = held[at + len(marker) :]
            return held[:at], marker
        ends = range(max(len(held) - len(_CALLED[-1]), 0), 0 if last else len(held))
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


class ChatWire(Wire[ChatParams]):
    """The replies of /v1/chat/completions."""

    WHOLE = "chat.completion"
    CHUNK = "chat.completion.chunk"

    def _set_up(self) -> None:
        self._begun = False
        self._parsers = [self._parser(choice) for choice in self.choices]
        self._shows_ids = self.params.include_reasoning or not self._parsers[0].active

    def chunks(self, choice: SimChoice, ids: list[int]) -> list[Json]:
        params = self.params
        chunks = [] if self._begun else self._opening()
        self._begun = True
        delta = self._delta(choice, ids)
        with_ids = params.return_token_ids and self._shows_ids
        if delta or choice.finish_reason or params.logprobs or with_ids:
            entry = {"index": choice.index, "delta": delta, "logprobs": self._logprobs_of(ids)}
            entry["finish_reason"] = None
            if choice.finish_reason:
                entry["finish_reason"] = self._finish_reason(choice)
                entry["stop_reason"] = choice.stop_reason
            entry["token_ids"] = ids if with_ids else None
            if choice.finish_reason:
                entry["weight_versions"] = self._weight_versions(choice)
            chunks.append(self._chunk(choice, entry))
        return chunks

    def _opening(self) -> list[Json]:
        def chunk(choice: SimChoice, delta: Json) -> Json:
            entry = {"index": choice.index, "delta": delta, "logprobs": None, "finish_reason": None}
            usage = {"usage": self._running_usage(choice, 0)} if self._always_usage else {}
            return {**self._head, "choices": [entry], **usage}

        role, echo = {"role": self._role(), "content": ""}, self._echo()
        chunks = [chunk(choice, role) | self._prompt() for choice in self.choices]
        return chunks + [chunk(choice, {"content": echo}) for choice in self.choices if echo]

    def _parser(self, choice: SimChoice) -> Parser:
        return Parser(self.params, self._flags, self._tokenizer, choice.prompt.ids)

    def _delta(self, choice: SimChoice, ids: list[int]) -> Json:
        last = choice.finish_reason is not None
        return self._parsers[choice.index].feed(choice.new_text, len(ids), last=last)

    def _parsed(self, choice: SimChoice) -> Json:
        """The whole output as one delta. A call that was cut short is plain text."""
        text, counting = "".join(choice.pieces), self._parsers[choice.index]
        parser = self._parser(choice)
        delta = parser.feed(text, choice.output_tokens, last=True)
        for piece in choice.pieces if parser.active else ():
            counting.feed(piece, 1, last=False)
        if parser.inside_call:
            counting.calls = 0
            return {
                "content": text[text.index("<tool_call>") :],
                "reasoning": delta.get("reasoning"),
            }
        return delta

    def _whole_choice(self, choice: SimChoice) -> Json:
        parsed = self._parsed(choice)
        text = self._echo() + (parsed.get("content") or "")
        found = [
            {name: call[name] for name in ("id", "type", "function")}
            for call in parsed.get("tool_calls", ())
        ]
        calls = {"tool_calls": found} if found else {}
        return {
            "index": choice.index,
            "message": {
                "role": self._role(),
                "content": (text or None) if calls else text,
                **dict.fromkeys(("refusal", "annotations", "audio", "function_call")),
                **calls,
                "reasoning": parsed.get("reasoning"),
            },
            "logprobs": self._logprobs_of(choice.output_ids),
            "finish_reason": self._finish_reason(choice),
            "stop_reason": choice.stop_reason,
            "token_ids": choice.output_ids if self.params.return_token_ids else None,
            "routed_experts": None,
            "weight_versions": self._weight_versions(choice),
        }

    def _finish_reason(self, choice: SimChoice) -> str | None:
        called = self._parsers[choice.index].calls > 0
        return finish_reason(self.params, choice.finish_reason, called=called)

    def _output_details(self) -> Json | None:
        tokens = sum(parser.reasoning_tokens for parser in self._parsers)
        return {"reasoning_tokens": tokens} if self._flags.reasoning_parser else None

    def _logprobs_of(self, ids: list[int]) -> Json | None:
        top = self.params.top
        return None if top is None else self._logprobs.for_chat(ids, top)

    def _role(self) -> str:
        params = self.params
        return "assistant" if params.add_generation_prompt else str(params.messages[-1].get("role"))

    def _echo(self) -> str:
        """The last message, if the answer is in the same role."""
        last = self.params.messages[-1]
        if not self.params.echo or last.get("role") != self._role():
            return ""
        content = last.get("content") or ""
        parts = content if isinstance(content, list) else [content]
        return "\n".join(str(p.get("text", "") if isinstance(p, dict) else p) for p in parts)

    def _prompt(self) -> Json:
        prompt = self.choices[0].prompt
        return {
            "prompt_token_ids": prompt.ids if self.params.return_token_ids else None,
            "prompt_text": prompt.text if self.params.return_prompt_text else None,
        }

    def _about_prompt(self) -> Json:
        logprobs = self._logprobs.for_prompt(self.choices[0].prompt.ids, self.params.prompt_top)
        return {"prompt_logprobs": logprobs, **self._prompt()}

    def _created_cache_tokens(self) -> int:
        request, block = self.choices[0].request, self._flags.engine.block_size
        return request.prompt_tokens // block * block - request.cached_tokens

    def _running_usage(self, choice: SimChoice, output: int) -> Json:
        return super()._running_usage(choice, output) | {"completion_tokens_details": None}


def finish_reason(params: ChatParams, engines: str | None, *, called: bool) -> str | None:
    named = isinstance(params.tool_choice, dict)
    return "tool_calls" if engines == "stop" and called and not named else engines


class CompletionWire(Wire[CompletionParams]):
    """The replies of /v1/completions."""

    WHOLE = CHUNK = "text_completion"

    @property
    def engine_ids(self) -> set[str]:
        prompts = len(self.choices) // self.params.choices
        return {f"{self._head['id']}-{index}" for index in range(prompts)}

    def chunks(self, choice: SimChoice, ids: list[int]) -> list[Json]:
        params, first = self.params, choice.output_tokens == len(ids)
        tells_prompt = first and (params.return_token_ids or params.echo)
        entry = self._entry(choice, choice.new_text, ids, first)
        entry["prompt_token_ids"] = choice.prompt.ids if tells_prompt else None
        entry["token_ids"] = ids if params.return_token_ids else None
        entry["weight_versions"] = self._weight_versions(choice)
        return [self._chunk(choice, entry)]

    def _whole_choice(self, choice: SimChoice) -> Json:
        params, ids = self.params, choice.output_ids
        return {
            **self._entry(choice, "".join(choice.pieces), ids, first=True),
            "token_ids": ids if params.return_token_ids else None,
            "prompt_logprobs": self._logprobs.for_prompt(choice.prompt.ids, params.prompt_top),
            "prompt_token_ids": choice.prompt.ids if params.return_token_ids else None,
            "routed_experts": None,
            "weight_versions": self._weight_versions(choice),
        }

    def _entry(self, choice: SimChoice, text: str, ids: list[int], first: bool) -> Json:
        params, logprobs = self.params, None
        echoes = first and bool(params.echo)
        if echoes:
            text, ids = ("", []) if params.only_echoes else (text, ids)
            text, ids = self._echo(choice) + text, choice.prompt.ids + ids
        if params.logprobs is not None:
            offset = 0 if first else len(self._echo(choice)) + choice.text_length
            logprobs = self._logprobs.for_completion(
                ids, params.logprobs, offset, from_start=echoes
            )
        return {
            "index": choice.index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": choice.finish_reason,
            "stop_reason": choice.stop_reason,
        }

    def _echo(self, choice: SimChoice) -> str:
        """vLLM echoes no text when it returns ids."""
        if not self.params.echo or self.params.return_token_ids:
            return ""
        return choice.prompt.text or self._tokenizer.decode(choice.prompt.ids)

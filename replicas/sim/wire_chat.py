"""The replies of /v1/chat/completions."""

from prefixgate.replicas.sim.choice import Choice
from prefixgate.replicas.sim.params import ChatParams
from prefixgate.replicas.sim.parser import Parser
from prefixgate.replicas.sim.wire import Json, Wire


class ChatWire(Wire[ChatParams]):
    WHOLE = "chat.completion"
    CHUNK = "chat.completion.chunk"

    def _set_up(self) -> None:
        self._begun = False
        self._parsers = [self._parser(choice) for choice in self.choices]
        self._shows_ids = self.params.include_reasoning or not self._parsers[0].active

    def chunks(self, choice: Choice, ids: list[int]) -> list[Json]:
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
                entry["weight_versions"] = None
            chunks.append(self._chunk(choice, entry))
        return chunks

    def _opening(self) -> list[Json]:
        def chunk(choice: Choice, delta: Json) -> Json:
            entry = {"index": choice.index, "delta": delta, "logprobs": None, "finish_reason": None}
            usage = {"usage": self._running_usage(choice, 0)} if self._always_usage else {}
            return {**self._head, "choices": [entry], **usage}

        role, echo = {"role": self._role(), "content": ""}, self._echo()
        chunks = [chunk(choice, role) | self._prompt() for choice in self.choices]
        return chunks + [chunk(choice, {"content": echo}) for choice in self.choices if echo]

    def _parser(self, choice: Choice) -> Parser:
        return Parser(self.params, self._flags, self._tokenizer, choice.prompt.ids)

    def _delta(self, choice: Choice, ids: list[int]) -> Json:
        last = choice.finish_reason is not None
        return self._parsers[choice.index].feed(choice.new_text, len(ids), last=last)

    def _parsed(self, choice: Choice) -> Json:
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

    def _whole_choice(self, choice: Choice) -> Json:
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
            "weight_versions": None,
        }

    def _finish_reason(self, choice: Choice) -> str | None:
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

    def _running_usage(self, choice: Choice, output: int) -> Json:
        return super()._running_usage(choice, output) | {"completion_tokens_details": None}


def finish_reason(params: ChatParams, engines: str | None, *, called: bool) -> str | None:
    named = isinstance(params.tool_choice, dict)
    return "tool_calls" if engines == "stop" and called and not named else engines

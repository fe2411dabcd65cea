"""The replies of /v1/chat/completions."""

from prefixgate.replicas.sim.choice import Choice
from prefixgate.replicas.sim.params import ChatParams
from prefixgate.replicas.sim.tool_call import ToolCall
from prefixgate.replicas.sim.wire import Json, Wire


class ChatWire(Wire[ChatParams]):
    WHOLE = "chat.completion"
    CHUNK = "chat.completion.chunk"

    call: ToolCall | None = None  # What each choice begins with.
    _begun = False

    def chunks(self, choice: Choice, ids: list[int]) -> list[Json]:
        params = self.params
        chunks = [] if self._begun else self._opening()
        self._begun = True
        delta = self._delta(choice)
        if delta or choice.finish_reason or params.logprobs or params.return_token_ids:
            entry = {"index": choice.index, "delta": delta, "logprobs": self._logprobs_of(ids)}
            entry["finish_reason"] = None
            if choice.finish_reason:
                entry["finish_reason"] = self._finish_reason(choice)
                entry["stop_reason"] = choice.stop_reason
            entry["token_ids"] = ids if params.return_token_ids else None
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

    def _delta(self, choice: Choice) -> Json:
        """Empty while a parser has nothing to say."""
        if self.call:
            return self.call.delta(choice.text_length, choice.new_text) or {}
        if self._flags.tool_call_parser and not choice.new_text:
            return {}
        return {"content": choice.new_text}

    def _whole_choice(self, choice: Choice) -> Json:
        text, calls = "".join(choice.pieces), {}
        if self.call and self._called(choice):
            text, calls = text[len(self.call.text) :], {"tool_calls": [self.call.whole()]}
        text = self._echo() + text
        return {
            "index": choice.index,
            "message": {
                "role": self._role(),
                "content": (text or None) if calls else text,
                **dict.fromkeys(("refusal", "annotations", "audio", "function_call")),
                **calls,
                "reasoning": None,
            },
            "logprobs": self._logprobs_of(choice.output_ids),
            "finish_reason": self._finish_reason(choice),
            "stop_reason": choice.stop_reason,
            "token_ids": choice.output_ids if self.params.return_token_ids else None,
            "routed_experts": None,
            "weight_versions": None,
        }

    def _called(self, choice: Choice) -> bool:
        return self.call is not None and "".join(choice.pieces).startswith(self.call.text)

    def _finish_reason(self, choice: Choice) -> str | None:
        named = isinstance(self.params.tool_choice, dict)
        if choice.finish_reason == "stop" and not named and self._called(choice):
            return "tool_calls"
        return choice.finish_reason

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

"""The replies of /v1/messages."""

import json
import secrets

from prefixgate.replicas.sim.choice import Choice
from prefixgate.replicas.sim.errors import ApiError
from prefixgate.replicas.sim.wire import Json
from prefixgate.replicas.sim.wire_blocks import Block, BlocksWire

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesWire(BlocksWire):
    def chunks(self, choice: Choice, ids: list[int]) -> list[Json]:
        begun, self._begun = self._begun, True
        if begun:
            return super().chunks(choice, ids)
        message = self._message([], stop_reason=None, stop_sequence=None, usage=self._counts(0))
        return [{"type": "message_start", "message": message}, *super().chunks(choice, ids)]

    def last_chunks(self) -> list[Json]:
        usage = self._counts(self.choices[0].output_tokens)
        last = {"type": "message_delta", "delta": self._stop(), "usage": usage}
        return [*super().last_chunks(), last, {"type": "message_stop"}]

    def failure(self, error: ApiError) -> bytes:
        closing = b"".join(map(self.event, super().last_chunks()))
        return closing + self.event(error.anthropic())

    def refusal(self, error: ApiError) -> bytes:
        return json.dumps(error.anthropic()).encode()

    def whole(self) -> Json:
        content = [_content(block) for block in self._whole_blocks() or [Block("content", 0)]]
        for block in content:
            block |= {"signature": secrets.token_hex(16)} if "thinking" in block else {}
        stop = {name: value for name, value in self._stop().items() if value is not None}
        return self._message(content, **stop, usage=self._counts(self.choices[0].output_tokens))

    def _opened(self, block: Block) -> list[Json]:
        start = {"type": "content_block_start", "content_block": _content(block)}
        return [{**start, "index": block.index}]

    def _grown(self, block: Block, text: str) -> Json:
        return _delta(block, *_DELTAS[block.kind], text)

    def _closed(self, block: Block) -> list[Json]:
        signed = [_delta(block, "signature_delta", "signature", secrets.token_hex(16))]
        stop = {"type": "content_block_stop", "index": block.index}
        return [*signed, stop] if block.kind == "reasoning" else [stop]

    def _message(self, content: list[Json], **more: object) -> Json:
        start = {"id": self._head["id"], "type": "message", "role": "assistant"}
        return {**start, "content": content, "model": self._head["model"], **more}

    def _stop(self) -> Json:
        choice = self.choices[0]
        reason = {"length": "max_tokens", "stop": "end_turn"}.get(choice.finish_reason or "")
        if reason == "end_turn" and any(block.kind == "call" for block in self._blocks):
            reason = "tool_use"
        elif isinstance(choice.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": choice.stop_reason}
        return {"stop_reason": reason, "stop_sequence": None}

    def _counts(self, output: int) -> Json:
        prompt = len(self.choices[0].prompt.ids)
        if not self._flags.enable_prompt_tokens_details:
            return {"input_tokens": prompt, "output_tokens": output}
        read, written = self.choices[0].cached_tokens, self._created_cache_tokens()
        return {
            "input_tokens": prompt - read - written,
            "output_tokens": output,
            "cache_creation_input_tokens": written,
            "cache_read_input_tokens": read,
        }


def _content(block: Block) -> Json:
    if block.kind == "call":
        arguments = json.loads(block.text or "{}")
        return {"type": "tool_use", "id": block.id, "name": block.name, "input": arguments}
    name = _DELTAS[block.kind][1]
    return {"type": name, name: block.text}


def _delta(block: Block, kind: str, name: str, text: str) -> Json:
    delta = {"type": kind, name: text}
    return {"type": "content_block_delta", "delta": delta, "index": block.index}

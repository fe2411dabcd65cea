"""The replies of /v1/messages and /v1/responses, which give a chat's output as a row of blocks."""

import json
import secrets
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

from msgspec.json import encode

from prefixgate.replicas.sim.choice import SimChoice
from prefixgate.replicas.sim.errors import EngineError
from prefixgate.replicas.sim.wire import Json
from prefixgate.replicas.sim.wire_openai import ChatWire

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}

_STREAMS = {
    "reasoning": "reasoning_text",
    "content": "output_text",
    "call": "function_call_arguments",
}
_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}


@dataclass(slots=True)
class OutputBlock:
    kind: str  # "reasoning", "content" or "call".
    index: int
    text: str = ""
    name: str = ""
    id: str = ""


class BlocksWire(ChatWire):
    ENDING = b""

    def _set_up(self) -> None:
        super()._set_up()
        self._blocks: list[OutputBlock] = []

    @abstractmethod
    def _opened(self, block: OutputBlock) -> list[Json]: ...

    @abstractmethod
    def _grown(self, block: OutputBlock, text: str) -> Json: ...

    @abstractmethod
    def _closed(self, block: OutputBlock) -> list[Json]: ...

    def chunks(self, choice: SimChoice, ids: list[int]) -> list[Json]:
        return list(self._events(self._delta(choice, ids)))

    def last_chunks(self) -> list[Json]:
        return self._closed(self._blocks[-1]) if self._blocks else []

    def event(self, chunk: Json) -> bytes:
        return b"event: %b\ndata: %b\n\n" % (chunk["type"].encode(), encode(chunk))

    def _whole_blocks(self) -> list[OutputBlock]:
        list(self._events(self._parsed(self.choices[0])))
        return self._blocks

    def _events(self, delta: Json) -> Iterator[Json]:
        blocks = self._blocks
        pieces: list[tuple[str, str | None, Json]] = [
            (kind, text, {}) for kind in ("reasoning", "content") if (text := delta.get(kind))
        ]
        pieces += [("call", c["function"].get("arguments"), c) for c in delta.get("tool_calls", ())]
        for kind, text, call in pieces:
            if not blocks or blocks[-1].kind != kind or "id" in call:
                yield from self._closed(blocks[-1]) if blocks else ()
                name = call.get("function", {}).get("name", "")
                blocks.append(OutputBlock(kind, len(blocks), "", name, call.get("id", "")))
                yield from self._opened(blocks[-1])
            if text:
                blocks[-1].text += text
                yield self._grown(blocks[-1], text)


class MessagesWire(BlocksWire):
    """The replies of /v1/messages."""

    def chunks(self, choice: SimChoice, ids: list[int]) -> list[Json]:
        begun, self._begun = self._begun, True
        if begun:
            return super().chunks(choice, ids)
        message = self._message([], stop_reason=None, stop_sequence=None, usage=self._counts(0))
        return [{"type": "message_start", "message": message}, *super().chunks(choice, ids)]

    def last_chunks(self) -> list[Json]:
        usage = self._counts(self.choices[0].output_tokens)
        last = {"type": "message_delta", "delta": self._stop(), "usage": usage}
        return [*super().last_chunks(), last, {"type": "message_stop"}]

    def failure(self, error: EngineError) -> bytes:
        closing = b"".join(map(self.event, super().last_chunks()))
        return closing + self.event(error.anthropic())

    def refusal(self, error: EngineError) -> bytes:
        return json.dumps(error.anthropic()).encode()

    def whole(self) -> Json:
        content = [_content(block) for block in self._whole_blocks() or [OutputBlock("content", 0)]]
        for block in content:
            block |= {"signature": secrets.token_hex(16)} if "thinking" in block else {}
        stop = {name: value for name, value in self._stop().items() if value is not None}
        return self._message(content, **stop, usage=self._counts(self.choices[0].output_tokens))

    def _opened(self, block: OutputBlock) -> list[Json]:
        start = {"type": "content_block_start", "content_block": _content(block)}
        return [{**start, "index": block.index}]

    def _grown(self, block: OutputBlock, text: str) -> Json:
        return _delta(block, *_DELTAS[block.kind], text)

    def _closed(self, block: OutputBlock) -> list[Json]:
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


def _content(block: OutputBlock) -> Json:
    if block.kind == "call":
        arguments = json.loads(block.text or "{}")
        return {"type": "tool_use", "id": block.id, "name": block.name, "input": arguments}
    name = _DELTAS[block.kind][1]
    return {"type": name, name: block.text}


def _delta(block: OutputBlock, kind: str, name: str, text: str) -> Json:
    delta = {"type": kind, name: text}
    return {"type": "content_block_delta", "delta": delta, "index": block.index}


class ResponsesWire(BlocksWire):
    """The replies of /v1/responses. As in vLLM, one that is aborted says that it is complete."""

    def _set_up(self) -> None:
        super()._set_up()
        self._sequence = count()
        self._items = secrets.token_hex(6)

    def first_chunks(self) -> list[Json]:
        response = self._response("in_progress", [])
        return [self._told(kind, response=response) for kind in ("created", "in_progress")]

    def last_chunks(self) -> list[Json]:
        closing, response = super().last_chunks(), self._final(self._blocks)
        return [*closing, self._told(response["status"], response=response)]

    def failure(self, error: EngineError) -> bytes:
        """vLLM cannot write its error as an event of this API, and just stops."""
        return b""

    def whole(self) -> Json:
        return self._final(self._whole_blocks())

    def _opened(self, block: OutputBlock) -> list[Json]:
        item = self._item(block, "in_progress")
        added = [self._told("output_item.added", item=item, output_index=block.index)]
        if block.kind != "call":
            added.append(self._about(block, "content_part.added", part=_part(block)))
        return added

    def _grown(self, block: OutputBlock, text: str) -> Json:
        logprobs: Json = {"logprobs": []} if block.kind == "content" else {}
        return self._about(block, f"{_STREAMS[block.kind]}.delta", delta=text, **logprobs)

    def _closed(self, block: OutputBlock) -> list[Json]:
        done = f"{_STREAMS[block.kind]}.done"
        if block.kind == "call":
            events = [self._about(block, done, arguments=block.text) | {"name": block.name}]
        else:
            logprobs: Json = {"logprobs": []} if block.kind == "content" else {}
            events = [
                self._about(block, done, text=block.text, **logprobs),
                self._about(block, "content_part.done", part=_part(block)),
            ]
        item = self._item(block, self._status(block))
        return [*events, self._told("output_item.done", item=item, output_index=block.index)]

    def _told(self, kind: str, **fields: object) -> Json:
        fields |= {"sequence_number": next(self._sequence), "type": f"response.{kind}"}
        return dict(sorted(fields.items()))

    def _about(self, block: OutputBlock, kind: str, **fields: object) -> Json:
        fields |= {} if block.kind == "call" else {"content_index": 0}
        return self._told(kind, item_id=self._id_of(block), output_index=block.index, **fields)

    def _id_of(self, block: OutputBlock) -> str:
        return f"{_PREFIXES[block.kind]}_{self._items}{block.index:04x}"

    def _status(self, block: OutputBlock | None) -> str:
        last = block is None or block is self._blocks[-1]
        return "incomplete" if last and self.choices[0].finish_reason == "length" else "completed"

    def _item(self, block: OutputBlock, status: str) -> Json:
        item: Json = {"id": self._id_of(block), "status": status}
        if block.kind == "call":
            call = {"arguments": block.text, "call_id": block.id, "name": block.name}
            return {**call, "type": "function_call", **item}
        content = [_part(block)] if block.text else []
        if block.kind == "reasoning":
            return {**item, "summary": [], "type": "reasoning", "content": content or None}
        return {**item, "content": content, "role": "assistant", "type": "message"}

    def _response(self, status: str, output: list[Json]) -> Json:
        params = self.params
        return {
            "id": self._head["id"],
            "created_at": self._head["created"],
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "model": self._head["model"],
            "object": "response",
            "output": output,
            "parallel_tool_calls": True,
            "temperature": 1.0 if params.temperature is None else params.temperature,
            "tool_choice": "auto" if params.tools else "none",
            "tools": [{**tool["function"], "type": "function"} for tool in params.tools or ()],
            "background": False,
            "max_output_tokens": self.choices[0].request.output_tokens,
            "status": status,
            "usage": None,
            "input_messages": None,
            "output_messages": None,
        }

    def _final(self, blocks: list[OutputBlock]) -> Json:
        choice = self.choices[0]
        items = [self._item(block, self._status(block)) for block in blocks]
        response = self._response(self._status(None), items)
        response["usage"] = {
            "input_tokens": len(choice.prompt.ids),
            "input_tokens_details": {
                "cached_tokens": choice.cached_tokens,
                "cache_write_tokens": self._created_cache_tokens(),
            },
            "output_tokens": choice.output_tokens,
            "output_tokens_details": {"reasoning_tokens": self._parsers[0].reasoning_tokens},
            "total_tokens": len(choice.ids),
        }
        if self.params.enable_response_messages:
            response["input_messages"] = _raw(choice.prompt.text, choice.prompt.ids)
            response["output_messages"] = _raw("".join(choice.pieces), choice.output_ids)
        return response


def _part(block: OutputBlock) -> Json:
    if block.kind == "reasoning":
        return {"text": block.text, "type": "reasoning_text"}
    return {"annotations": [], "text": block.text, "type": "output_text", "logprobs": None}


def _raw(text: str, ids: list[int]) -> list[Json]:
    return [{"message": text, "tokens": ids, "type": "raw_message_tokens"}] if ids else []

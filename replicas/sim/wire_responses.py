"""The replies of /v1/responses. As in vLLM, one that is aborted says that it is complete."""

import secrets
from itertools import count

from prefixgate.replicas.sim.errors import ApiError
from prefixgate.replicas.sim.wire import Json
from prefixgate.replicas.sim.wire_blocks import Block, BlocksWire

_STREAMS = {
    "reasoning": "reasoning_text",
    "content": "output_text",
    "call": "function_call_arguments",
}
_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}


class ResponsesWire(BlocksWire):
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

    def failure(self, error: ApiError) -> bytes:
        """vLLM cannot write its error as an event of this API, and just stops."""
        return b""

    def whole(self) -> Json:
        return self._final(self._whole_blocks())

    def _opened(self, block: Block) -> list[Json]:
        item = self._item(block, "in_progress")
        added = [self._told("output_item.added", item=item, output_index=block.index)]
        if block.kind != "call":
            added.append(self._about(block, "content_part.added", part=_part(block)))
        return added

    def _grown(self, block: Block, text: str) -> Json:
        logprobs: Json = {"logprobs": []} if block.kind == "content" else {}
        return self._about(block, f"{_STREAMS[block.kind]}.delta", delta=text, **logprobs)

    def _closed(self, block: Block) -> list[Json]:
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

    def _about(self, block: Block, kind: str, **fields: object) -> Json:
        fields |= {} if block.kind == "call" else {"content_index": 0}
        return self._told(kind, item_id=self._id_of(block), output_index=block.index, **fields)

    def _id_of(self, block: Block) -> str:
        return f"{_PREFIXES[block.kind]}_{self._items}{block.index:04x}"

    def _status(self, block: Block | None) -> str:
        last = block is None or block is self._blocks[-1]
        return "incomplete" if last and self.choices[0].finish_reason == "length" else "completed"

    def _item(self, block: Block, status: str) -> Json:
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

    def _final(self, blocks: list[Block]) -> Json:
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


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"text": block.text, "type": "reasoning_text"}
    return {"annotations": [], "text": block.text, "type": "output_text", "logprobs": None}


def _raw(text: str, ids: list[int]) -> list[Json]:
    return [{"message": text, "tokens": ids, "type": "raw_message_tokens"}] if ids else []

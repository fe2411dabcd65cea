"""How the events of /v1/responses are fitted to an old stream."""

from itertools import count

from prefixgate.gateway.relay.editors.blocks import Step
from prefixgate.gateway.relay.editors.responses import Response, ResponsesEditor
from prefixgate.gateway.relay.resuming.blocks import BlockSplice, Start
from prefixgate.gateway.relay.resuming.debt import Json
from prefixgate.gateway.relay.resuming.stream import Diverged, Stream


class ResponsesSplice(BlockSplice[ResponsesEditor]):
    LIMIT = "max_output_tokens"

    def __init__(self, stream: Stream, editor: ResponsesEditor, start: Start | None) -> None:
        super().__init__(stream, editor, start)
        self._first = editor.first or Response()
        self._numbers = count(editor.next_number)
        if self._first.id:
            self.changes["request_id"] = self._first.id
        if start:  # It would be stored without its start, and a later turn would lack that too.
            self.changes["store"] = False

    def _write(self, event: Json) -> bytes:
        return super()._write({**event, "sequence_number": next(self._numbers)})

    def _fit(self, event: Json, step: Step) -> Json:
        if "response" in event:
            self._fit_response(event["response"])
        if "output_index" not in event:
            return event
        index = event["output_index"] = event["output_index"] + self._shift
        if "item" in event:
            self._fit_item(event["item"], index)
        elif index < len(self._sent):
            event["item_id"] = self._sent[index].ids.get("id")
            if self._start and step is Step.CLOSE:
                holder = event.get("part") or event
                holder["text"] = self._start.text + holder["text"]
        return event

    def _fit_item(self, item: Json, index: int) -> None:
        if index < len(self._sent):
            item |= self._sent[index].ids
            if self._start:
                rest = "".join(part["text"] for part in item["content"])
                item["content"] = [_part(self._start.text + rest)]

    def _fit_response(self, response: Json) -> None:
        first, start = self._first, self._start
        response |= {name: getattr(first, name) for name in ("id", "created_at", self.LIMIT)}
        if self._shift:
            response["output"].insert(0, self._message(""))
        for index, item in enumerate(response["output"]):
            self._fit_item(item, index)
        if start and (usage := response["usage"])["output_tokens"]:
            room = usage["input_tokens"] = len(start.prompt)
            usage["output_tokens"] += len(start.ids)
            details = usage.get("input_tokens_details") or {}
            for name in filter(details.get, ("cached_tokens", "cache_write_tokens")):
                details[name] = min(details[name], room)
                room -= details[name]
            for message in response.get("input_messages") or ():
                message["tokens"] = start.prompt
            for message in response.get("output_messages") or ():
                message["tokens"] = start.ids + message["tokens"]

    def _with_text(self, event: Json, text: str) -> Json:
        if event.get("logprobs") and text != event["delta"]:
            raise Diverged("sent logprobs that cannot be matched to the text")
        return {**event, "delta": text}

    def _closing(self, text: str) -> list[Json]:
        place = {"content_index": 0, "item_id": self._sent[0].ids.get("id"), "output_index": 0}
        return [
            {**place, "logprobs": [], "text": text, "type": "response.output_text.done"},
            {**place, "part": _part(text), "type": "response.content_part.done"},
            {"item": self._message(text), "output_index": 0, "type": "response.output_item.done"},
        ]

    def _message(self, text: str) -> Json:
        item = {**self._sent[0].ids, "content": [_part(text)], "role": "assistant"}
        return {**item, "status": "completed", "type": "message"}


def _part(text: str) -> Json:
    return {"annotations": [], "text": text, "type": "output_text", "logprobs": None}

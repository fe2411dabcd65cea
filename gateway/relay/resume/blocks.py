"""Joins a new stream of /v1/messages or /v1/responses to the old one.

It either repeats the old one's blocks, or it goes on from the one text that was sent.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import count
from typing import Any, Generic, TypeVar

from prefixgate.gateway.body import dumps
from prefixgate.gateway.relay.editors.blocks import (
    TEXTS,
    Block,
    BlockEditor,
    BlockKind,
    BlockStep,
    MessagesEditor,
    Reading,
)
from prefixgate.gateway.relay.editors.responses import Response, ResponsesEditor
from prefixgate.gateway.relay.editors.sent import stop_strings
from prefixgate.gateway.relay.resume.already_sent import NOT_REPEATED, Json, SentText
from prefixgate.gateway.relay.resume.stream import (
    IDS_IGNORED,
    Diverged,
    Stream,
    less,
    may_begin_stop,
    with_ids,
)
from prefixgate.gateway.relay.upstream.chunks import read_as
from prefixgate.gateway.relay.upstream.errors import Broken

_E = TypeVar("_E", bound=BlockEditor)

_PROMPT_PARTS = ("cache_read_input_tokens", "cache_creation_input_tokens")


@dataclass(slots=True, frozen=True)
class Start:
    """The text that was sent, which the new replica has in its prompt."""

    text: str
    prompt: list[int]
    ids: list[int]
    changes: dict[str, Any]


async def tokenise(stream: Stream, block: Block, limit_name: str) -> Start:
    """Turn the sent text into ids to continue from.

    They need not be the ids that the model wrote.
    """
    text, fields = block.text, stream.fields
    if may_begin_stop(text, stop_strings(fields)):
        raise Diverged("The engine could not take over the search for stop strings.")
    asked = await stream.render({})
    ids = (await stream.endpoint.tokenize({"prompt": text, "add_special_tokens": False})).tokens
    changes = with_ids(fields, asked.token_ids + ids)
    if (await stream.render(changes)).token_ids != asked.token_ids + ids:
        raise Diverged(IDS_IGNORED)
    if limit := asked.limit or fields.get(limit_name):
        changes[limit_name] = less(limit, len(ids))
        if changes[limit_name] <= 0:
            raise Diverged("The engine found no tokens left of the request's limit.")
    if minimum := fields.get("min_tokens"):
        changes["min_tokens"] = max(less(minimum, len(ids)), 0)
    return Start(text, asked.token_ids, ids, changes)


class BlockSplice(ABC, Generic[_E]):
    def __init__(self, stream: Stream, editor: _E, start: Start | None) -> None:
        self.changes = dict(start.changes) if start else {}
        self._stream, self._editor, self._start = stream, editor, start
        self._sent = list(editor.checkpoint() or ())
        self._unrepeated = [SentText("" if start else block.text) for block in self._sent]
        self._at = -1  # The client's number for the block that the new stream is in.
        self._shift = 0  # 1 if the new stream has no part in the text that it goes on from.

    @property
    def finished(self) -> bool:
        return self._editor.complete

    async def take(self, payloads: list[bytes]) -> None:
        for payload in payloads:
            event = read_as(dict[str, Any], payload) or {}
            try:
                events = self._join(event, self._editor.read(payload))
                written = b"".join(map(self._write, events))
            except (AttributeError, LookupError, TypeError, RecursionError, UnicodeError):
                raise Diverged("The engine sent an event in an unknown form.") from None
            await self._stream.emit(written)

    @abstractmethod
    def _fit(self, event: Json, step: BlockStep) -> Json:
        """Gives an event that is passed on the old stream's numbers, ids and texts."""

    @abstractmethod
    def _with_text(self, event: Json, text: str) -> Json:
        """A delta with only the new end of its text."""

    @abstractmethod
    def _closing(self, text: str) -> list[Json]:
        """The events that end the first block, a text."""

    def _write(self, event: Json) -> bytes:
        return b"event: %b\ndata: %b\n\n" % (event.get("type", "error").encode(), dumps(event))

    def _join(self, event: Json, reading: Reading) -> list[Json]:
        step, before = reading.step, []
        if step is BlockStep.ERROR:
            return [event]
        if step is BlockStep.HEAD:
            return [] if self._editor.has_head else [event]
        if self._start and self._at < 0 and (step is BlockStep.END or reading.block):
            before = self._leave_text(self._start, reading.block)
        if reading.block:
            self._begin(reading.block)
        owes = self._at < len(self._sent) - 1 or bool(self._unrepeated and self._unrepeated[-1])
        if step is BlockStep.END and owes:  # Most likely it was aborted.
            raise Broken("The engine ended before it had repeated what was sent.")
        if step is BlockStep.DELTA and 0 <= self._at < len(self._sent):
            text = self._unrepeated[self._at].skip_repeated(reading.text)
            if text and self._at < len(self._sent) - 1:
                raise Diverged(NOT_REPEATED)
            return [self._fit(self._with_text(event, text), step)] if text else []
        repeats = self._at < len(self._sent) and (
            owes or step in (BlockStep.OPENING, BlockStep.OPEN)
        )
        return before if repeats else [*before, self._fit(event, step)]

    def _leave_text(self, start: Start, block: Block | None) -> list[Json]:
        if block and block.kind is BlockKind.REASONING:
            raise Diverged("The engine took the rest of the text for reasoning.")
        if block and block.kind is BlockKind.TEXT:
            return []
        self._at, self._shift = 0, 1
        return self._closing(start.text)

    def _begin(self, block: Block) -> None:
        if 0 <= self._at < len(self._sent) and self._unrepeated[self._at]:
            raise Diverged(NOT_REPEATED)
        self._at += 1
        if self._at < len(self._sent):
            old = self._sent[self._at]
            if (old.kind, old.name) != (block.kind, block.name):
                raise Diverged(NOT_REPEATED)


class MessagesSplice(BlockSplice[MessagesEditor]):
    """How the events of /v1/messages are fitted to an old stream."""

    LIMIT = "max_tokens"

    def _fit(self, event: Json, step: BlockStep) -> Json:
        if "index" in event:
            event["index"] += self._shift
        if self._start and (usage := event.get("usage")):
            room = len(self._start.prompt)
            for name in filter(usage.get, _PROMPT_PARTS):
                usage[name] = min(usage[name], room)
                room -= usage[name]
            usage["input_tokens"] = room
            usage["output_tokens"] += len(self._start.ids) if usage["output_tokens"] else 0
        return event

    def _with_text(self, event: Json, text: str) -> Json:
        event["delta"][TEXTS[event["delta"]["type"]]] = text
        return event

    def _closing(self, text: str) -> list[Json]:
        return [{"type": "content_block_stop", "index": 0}]


class ResponsesSplice(BlockSplice[ResponsesEditor]):
    """How the events of /v1/responses are fitted to an old stream."""

    LIMIT = "max_output_tokens"

    def __init__(self, stream: Stream, editor: ResponsesEditor, start: Start | None) -> None:
        super().__init__(stream, editor, start)
        self._first = editor.first or Response()
        self._numbers = count(editor.next_number)
        if self._first.id:
            self.changes["request_id"] = self._first.id
        if start:  # Either the client wanted nothing stored, or the engine has no store.
            self.changes["store"] = False

    def _write(self, event: Json) -> bytes:
        return super()._write({**event, "sequence_number": next(self._numbers)})

    def _fit(self, event: Json, step: BlockStep) -> Json:
        if "response" in event:
            self._fit_response(event["response"])
        if "output_index" not in event:
            return event
        index = event["output_index"] = event["output_index"] + self._shift
        if "item" in event:
            self._fit_item(event["item"], index)
        elif index < len(self._sent):
            event["item_id"] = self._sent[index].ids.get("id")
            if self._start and step is BlockStep.CLOSE:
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
            raise Diverged("The engine sent logprobs that cannot be matched to the text.")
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

"""Joins a new stream of /v1/messages or /v1/responses to the old one.

It either repeats the old one's blocks, or it goes on from the one text that was sent.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from prefixgate.gateway.body import dumps
from prefixgate.gateway.relay.chunks import read_as
from prefixgate.gateway.relay.editors.blocks import Block, BlockEditor, Kind, Reading, Step
from prefixgate.gateway.relay.failures import Broken
from prefixgate.gateway.relay.resuming.debt import NOT_REPEATED, Json, Owed
from prefixgate.gateway.relay.resuming.stream import (
    Diverged,
    Stream,
    less,
    may_begin_stop,
    stop_strings,
    with_ids,
)

_E = TypeVar("_E", bound=BlockEditor)


@dataclass(slots=True, frozen=True)
class Start:
    """The text that was sent, which the new replica has in its prompt."""

    text: str
    prompt: list[int]
    ids: list[int]
    changes: dict[str, Any]


async def tokenise(stream: Stream, block: Block, limit_name: str) -> Start:
    """Exact in text, but these need not be the ids that the model wrote."""
    text, fields = block.text, stream.fields
    if may_begin_stop(text, stop_strings(fields)):
        raise Diverged("could not take over the search for stop strings")
    asked = await stream.render({})
    ids = (await stream.endpoint.tokenize({"prompt": text, "add_special_tokens": False})).tokens
    changes = with_ids(fields, asked.token_ids + ids)
    if (await stream.render(changes)).token_ids != asked.token_ids + ids:
        raise Diverged("did not take the ids to continue from")
    if limit := asked.limit or fields.get(limit_name):
        changes[limit_name] = less(limit, len(ids))
        if changes[limit_name] <= 0:
            raise Diverged("found no tokens left of the request's limit")
    if minimum := fields.get("min_tokens"):
        changes["min_tokens"] = max(less(minimum, len(ids)), 0)
    return Start(text, asked.token_ids, ids, changes)


class BlockSplice(ABC, Generic[_E]):
    def __init__(self, stream: Stream, editor: _E, start: Start | None) -> None:
        self.changes = dict(start.changes) if start else {}
        self._stream, self._editor, self._start = stream, editor, start
        self._sent = list(editor.checkpoint() or ())
        self._owed = [Owed("" if start else block.text) for block in self._sent]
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
                raise Diverged("sent an event in an unknown form") from None
            await self._stream.emit(written)

    @abstractmethod
    def _fit(self, event: Json, step: Step) -> Json:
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
        if step is Step.ERROR:
            return [event]
        if step is Step.HEAD:
            return [] if self._editor.has_head else [event]
        if self._start and self._at < 0 and (step is Step.END or reading.block):
            before = self._leave_text(self._start, reading.block)
        if reading.block:
            self._begin(reading.block)
        owes = self._at < len(self._sent) - 1 or bool(self._owed and self._owed[-1])
        if step is Step.END and owes:  # Most likely it was aborted.
            raise Broken("ended before it had repeated what was sent")
        if step is Step.DELTA and 0 <= self._at < len(self._sent):
            text = self._owed[self._at].pay(reading.text)
            if text and self._at < len(self._sent) - 1:
                raise Diverged(NOT_REPEATED)
            return [self._fit(self._with_text(event, text), step)] if text else []
        repeats = self._at < len(self._sent) and (owes or step in (Step.OPENING, Step.OPEN))
        return before if repeats else [*before, self._fit(event, step)]

    def _leave_text(self, start: Start, block: Block | None) -> list[Json]:
        if block and block.kind is Kind.REASONING:
            raise Diverged("took the rest of the text for reasoning")
        if block and block.kind is Kind.TEXT:
            return []
        self._at, self._shift = 0, 1
        return self._closing(start.text)

    def _begin(self, block: Block) -> None:
        if 0 <= self._at < len(self._sent) and self._owed[self._at]:
            raise Diverged(NOT_REPEATED)
        self._at += 1
        if self._at < len(self._sent):
            old = self._sent[self._at]
            if (old.kind, old.name) != (block.kind, block.name):
                raise Diverged(NOT_REPEATED)

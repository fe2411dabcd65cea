"""Joins a new stream of a chat or a completion to the old one."""

from abc import ABC, abstractmethod
from typing import Any

from prefixgate.gateway.body import dumps
from prefixgate.gateway.relay.chunks import read_as
from prefixgate.gateway.relay.editors.base import ABORTED
from prefixgate.gateway.relay.editors.completion import CompletionEditor
from prefixgate.gateway.relay.editors.said import Checkpoint
from prefixgate.gateway.relay.failures import Broken
from prefixgate.gateway.relay.resuming.debt import Debt, Json
from prefixgate.gateway.relay.resuming.stream import Diverged, Stream
from prefixgate.gateway.relay.sse import event_of


class ChunkSplice(ABC):
    def __init__(self, stream: Stream, editor: CompletionEditor, changes: dict[str, Any]) -> None:
        self.changes = changes
        self._stream, self._editor = stream, editor

    async def take(self, payloads: list[bytes]) -> None:
        chunks: list[Json] = []
        try:
            for payload in payloads:
                chunk = read_as(dict[str, Any], payload) or {}
                choices = chunk.get("choices") or ()
                if choices and choices[0].get("finish_reason") != "abort":
                    chunks.append(chunk)
                    continue
                await self._join(chunks)
                chunks = []
                await self._join_other(chunk, payload)
            await self._join(chunks)
        except (AttributeError, LookupError, TypeError, RecursionError):
            raise Diverged("sent a chunk in an unknown form") from None

    @abstractmethod
    async def _join(self, chunks: list[Json]) -> None:
        """Each has one choice."""

    def _correct(self, usage: Json, *, last: bool) -> None:  # noqa: B027
        """Makes it what the old replica would have said."""

    async def _join_other(self, chunk: Json, payload: bytes) -> None:
        if chunk.get("choices"):
            raise Broken(ABORTED)
        if chunk.get("error"):
            await self._stream.emit(event_of(payload))
        elif chunk.get("usage") and self._editor.complete and not self._editor.usage_seen:
            await self._send([chunk])

    async def _send(self, chunks: list[Json]) -> None:
        first = self._editor.first
        identity = {"id": first.id, "created": first.created} if first else {}
        for chunk in chunks:
            chunk |= {name: value for name, value in identity.items() if name in chunk}
            if chunk.get("usage"):
                self._correct(chunk["usage"], last=not chunk["choices"])
        await self._stream.emit(b"".join(event_of(dumps(chunk)) for chunk in chunks))


def without_opening(chunk: Json) -> bool:
    """Takes out what only a choice's first chunk has, and says whether anything is left."""
    choice = chunk["choices"][0]
    for holder in (chunk, choice):
        holder |= {name: None for name in ("prompt_token_ids", "prompt_text") if name in holder}
    delta = choice.get("delta") or {}
    return not delta.pop("role", None) or any(delta.values()) or bool(choice.get("finish_reason"))


def ids_are_seen(stream: Stream, editor: CompletionEditor) -> bool:
    """Then the client must not get any twice, even those that have had no text."""
    return not editor.additions.ids or bool(stream.fields.get("logprobs"))


class Again(ChunkSplice):
    """The request as it was, which serves if it repeats what the client has had."""

    def __init__(self, stream: Stream, editor: CompletionEditor) -> None:
        super().__init__(stream, editor, {})
        points = [point for point in editor.checkpoint() if point.begun]
        self._ended = {point.index for point in points if point.finished}
        self._prompts = {point.index: point.prompt for point in points if point.prompt}
        self._debts = {point.index: self._debt(point) for point in points}

    @property
    def finished(self) -> bool:
        return self._editor.complete

    def _debt(self, point: Checkpoint) -> Debt:
        ids = point.ids
        if point.silent and not (point.finished or ids_are_seen(self._stream, self._editor)):
            del ids[-point.silent :]
            self._editor.rewind(point.index, len(ids))
        return Debt(ids, point.texts, point.calls)

    async def _join(self, chunks: list[Json]) -> None:
        for chunk in chunks:  # One by one: those before a difference are good.
            choice = chunk["choices"][0]
            debt = self._debts.get(choice["index"])
            prompt = chunk.get("prompt_token_ids") or choice.get("prompt_token_ids")
            if prompt and self._prompts.get(choice["index"], prompt) != prompt:
                raise Diverged("made other ids of the prompt")
            if choice["index"] in self._ended:
                continue
            if debt is None or (without_opening(chunk) and debt.pay(choice)):
                await self._send([chunk])

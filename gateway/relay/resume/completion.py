"""Continues a broken chat or completion, and joins the new stream to the old one."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from prefixgate.gateway.body import REMOVE, dumps
from prefixgate.gateway.relay.editors.completion import CompletionEditor
from prefixgate.gateway.relay.editors.sent import CONTENT, Checkpoint
from prefixgate.gateway.relay.resume.already_sent import AlreadySent, Cut, Json, find_cut
from prefixgate.gateway.relay.resume.parsers import Parsers
from prefixgate.gateway.relay.resume.stream import (
    IDS_IGNORED,
    Diverged,
    Splice,
    Stream,
    less,
    with_ids,
)
from prefixgate.gateway.relay.upstream.chunks import read_as
from prefixgate.gateway.relay.upstream.errors import Declined, EngineAborted
from prefixgate.gateway.relay.upstream.sse import event_of
from prefixgate.routing.prompt.reading import split_prompts

_COMPLETION_DEFAULT_TOKENS = 16
_IDENTITY = ("id", "request_id", "created")


class ChunkSplice(ABC):
    """Joins a new stream of a chat or a completion to the old one."""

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
            raise Diverged("The engine sent a chunk in an unknown form.") from None

    @abstractmethod
    async def _join(self, chunks: list[Json]) -> None:
        """Pass on what is new in these chunks, each of which has one choice."""

    def _correct(self, usage: Json, *, last: bool) -> None:  # noqa: B027
        """Makes it what the old replica would have said."""

    async def _join_other(self, chunk: Json, payload: bytes) -> None:
        if chunk.get("choices"):
            raise EngineAborted
        if chunk.get("error"):
            await self._stream.emit(event_of(payload))
        elif chunk.get("usage") and self._editor.complete and not self._editor.usage_seen:
            await self._send([chunk])

    async def _send(self, chunks: list[Json]) -> None:
        first = self._editor.first
        identity = {name: getattr(first, name) for name in _IDENTITY} if first else {}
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


def ids_are_seen(fields: Mapping[str, Any], editor: CompletionEditor) -> bool:
    """Then the client must not get any twice, even those that have had no text."""
    logprobs = fields.get("logprobs")  # A completion asks for them with a number, which may be 0.
    return not editor.additions.ids or not (logprobs is None or logprobs is False)


class Again(ChunkSplice):
    """The request as it was, which serves if it repeats what the client has had."""

    def __init__(self, stream: Stream, editor: CompletionEditor) -> None:
        super().__init__(stream, editor, {})
        points = [point for point in editor.checkpoint() if point.begun]
        self._ended = {point.index for point in points if point.finished}
        self._prompts = {point.index: point.prompt for point in points if point.prompt}
        self._already_sent_by_choice = {point.index: self._already_sent(point) for point in points}

    @property
    def finished(self) -> bool:
        return self._editor.complete

    def _already_sent(self, point: Checkpoint) -> AlreadySent:
        ids = point.ids
        if point.silent and not (point.finished or ids_are_seen(self._stream.fields, self._editor)):
            del ids[-point.silent :]
            self._editor.rewind(point.index, len(ids))
        return AlreadySent(ids, point.texts, point.calls)

    async def _join(self, chunks: list[Json]) -> None:
        for chunk in chunks:  # One by one: those before a difference are good.
            choice = chunk["choices"][0]
            already_sent = self._already_sent_by_choice.get(choice["index"])
            prompt = chunk.get("prompt_token_ids") or choice.get("prompt_token_ids")
            if prompt and self._prompts.get(choice["index"], prompt) != prompt:
                raise Diverged(
                    "The engine made other ids from the prompt than the first replica did."
                )
            if choice["index"] in self._ended:
                continue
            if already_sent is None or (
                without_opening(chunk) and already_sent.skip_repeated(choice)
            ):
                await self._send([chunk])


async def continue_choice(
    stream: Stream, editor: CompletionEditor, point: Checkpoint
) -> Splice | None:
    """Prepare the request that continues a choice from its ids, unless its budget is used up."""
    changes: dict[str, Any] = {"n": 1} if editor.n > 1 else {}
    if point.prompt is None:  # One of several prompts, and still in its prefill.
        prompt = split_prompts(stream.fields["prompt"])[point.index // editor.n]
        return _FromIds(stream, editor, {**changes, "prompt": prompt}, point, Cut([]))
    seen = ids_are_seen(stream.fields, editor)
    cut, (name, limit) = await asyncio.gather(
        find_cut(stream, point, keep_silent=seen), _limit(stream, point.prompt)
    )
    if not seen:
        editor.rewind(point.index, len(cut.kept))
    if limit is not None:
        changes[name] = less(limit, len(cut.kept))
        if changes[name] <= 0:
            await stream.emit(editor.out_of_tokens(point.index, cut.unsent))
            return None
    if minimum := stream.fields.get("min_tokens"):
        changes["min_tokens"] = max(less(minimum, len(cut.kept)), 0)
    if stream.media:
        changes |= await _as_open_message(stream, point.prompt, cut.kept)
    else:
        changes |= _as_prompt(stream, point.prompt + cut.kept)
    return _FromIds(stream, editor, changes, point, cut)


def _as_prompt(stream: Stream, ids: list[int]) -> dict[str, Any]:
    changes = dict.fromkeys(("truncate_prompt_tokens", "suffix"), REMOVE)
    return changes | (with_ids(stream.fields, ids) if stream.route.chat else {"prompt": ids})


async def _as_open_message(stream: Stream, prompt: list[int], kept: list[int]) -> dict[str, Any]:
    """Ids cannot stand for media. The first chunk shows whether this text gives the same ones."""
    if not kept:
        return {}
    said = {"role": "assistant", "content": await stream.text_of(kept, after=prompt)}
    opened = {"continue_final_message": True, "add_generation_prompt": False}
    return {"messages": [*stream.fields["messages"], said], **opened}


async def _limit(stream: Stream, prompt: list[int]) -> tuple[str, Any]:
    """The field that limits the output, and the limit that the old replica had."""
    fields, chat = stream.fields, stream.route.chat
    newer = chat and fields.get("max_completion_tokens") is not None
    name = "max_completion_tokens" if newer else "max_tokens"
    limit = fields.get(name) or (None if chat else _COMPLETION_DEFAULT_TOKENS)
    if not stream.media:
        with suppress(Declined):
            limit = (await stream.render(_as_prompt(stream, prompt))).limit or limit
    return name, limit


class _FromIds(ChunkSplice):
    """Continues one choice from the prompt's ids and those that it has already sent."""

    def __init__(
        self,
        stream: Stream,
        editor: CompletionEditor,
        changes: dict[str, Any],
        point: Checkpoint,
        cut: Cut,
    ) -> None:
        super().__init__(stream, editor, changes)
        self._point, self._kept, self._unsent = point, len(cut.kept), cut.unsent
        self._expected = point.prompt and point.prompt + cut.kept
        unrepeated = point.ids[self._kept :] if ids_are_seen(stream.fields, editor) else []
        self._already_sent = AlreadySent(unrepeated, {CONTENT: cut.unrepeated}, {})
        self._open_ids = cut.kept[self._kept - cut.open_ids :]
        self._before_open = (point.prompt or []) + cut.kept[: self._kept - cut.open_ids]
        # The new request counts its offsets from the start of its own text.
        self._offset = len(point.texts.get(CONTENT, "")) + len(cut.unsent) - len(cut.unrepeated)
        self._parsers = Parsers(stream, point, cut.kept) if stream.route.chat else None

    @property
    def finished(self) -> bool:
        return self._point.index in self._editor.reply_state.finish_reasons

    async def _join(self, chunks: list[Json]) -> None:
        if chunks and self._expected and not self._start(chunks[0]):
            del chunks[0]
        if self._parsers is None:
            await self._pass(chunks)
        else:
            async for parsed in self._parsers.parse(chunks):
                await self._pass(parsed)

    def _start(self, chunk: Json) -> bool:
        """Checks the first chunk, and says whether the client needs it."""
        choice, expected, self._expected = chunk["choices"][0], self._expected, None
        holder = chunk if "delta" in choice else choice
        if holder.get("prompt_token_ids") != expected:
            raise Diverged(IDS_IGNORED)
        if self._point.begun:
            return without_opening(chunk)
        holder["prompt_token_ids"] = self._point.prompt
        return True

    async def _pass(self, chunks: list[Json]) -> None:
        for chunk in chunks:
            choice = chunk["choices"][0]
            choice["index"] = self._point.index
            self._stream.extend_weight_spans(choice, self._kept)
            if offsets := (choice.get("logprobs") or {}).get("text_offset"):
                offsets[:] = [offset + self._offset for offset in offsets]
            if self._open_ids:
                await self._finish_character(choice)
            if self._unsent:
                holder, name = (choice["delta"], CONTENT) if "delta" in choice else (choice, "text")
                holder[name], self._unsent = self._unsent + (holder.get(name) or ""), ""
        await self._send(
            [chunk for chunk in chunks if self._already_sent.skip_repeated(chunk["choices"][0])]
        )

    async def _finish_character(self, choice: Json) -> None:
        """After a prompt that ends inside a character, vLLM's first text holds the whole prompt."""
        self._open_ids += choice["token_ids"]
        if choice.get("text"):
            text = await self._stream.text_of(self._open_ids, after=self._before_open)
            if not choice["text"].endswith(text):
                raise Diverged("The engine did not finish the character that was begun.")
            self._offset -= len(choice["text"]) - len(text)
            choice["text"], self._open_ids = text, []

    def _correct(self, usage: Json, *, last: bool) -> None:
        editor = self._editor
        if last:
            usage |= editor.usage()
        else:
            usage["prompt_tokens"] -= self._kept
            usage["completion_tokens"] += self._kept
        room, details = usage["prompt_tokens"], usage.get("prompt_tokens_details") or {}
        for name in filter(details.get, ("cached_tokens", "created_cache_tokens")):
            details[name] = min(details[name], room)
            room -= details[name]
        if "reasoning_tokens" in (usage.get("completion_tokens_details") or {}):
            usage["completion_tokens_details"]["reasoning_tokens"] = editor.reasoning_tokens()

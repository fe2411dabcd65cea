"""Continues each choice of a chat or a completion from the prompt's ids and those already sent."""

import asyncio
from contextlib import suppress
from typing import Any

from prefixgate.gateway.body import REMOVE
from prefixgate.gateway.relay.editors.completion import CompletionEditor
from prefixgate.gateway.relay.editors.said import CONTENT, Checkpoint
from prefixgate.gateway.relay.failures import Declined
from prefixgate.gateway.relay.resuming.chunks import ChunkSplice, ids_are_seen, without_opening
from prefixgate.gateway.relay.resuming.cut import Cut, find_cut
from prefixgate.gateway.relay.resuming.debt import Debt, Json
from prefixgate.gateway.relay.resuming.parsers import Parsers
from prefixgate.gateway.relay.resuming.stream import Diverged, Splice, Stream, less, with_ids
from prefixgate.routing.prompt import split_prompts

_COMPLETION_DEFAULT_TOKENS = 16


async def continue_choice(
    stream: Stream, editor: CompletionEditor, point: Checkpoint
) -> Splice | None:
    """None if it needs no request, as its budget is used up."""
    changes: dict[str, Any] = {"n": 1} if editor.n > 1 else {}
    if point.prompt is None:  # One of several prompts, and still in its prefill.
        prompt = split_prompts(stream.fields["prompt"])[point.index // editor.n]
        return _Onward(stream, editor, {**changes, "prompt": prompt}, point, Cut([]))
    seen = ids_are_seen(stream, editor)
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
    return _Onward(stream, editor, changes, point, cut)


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


class _Onward(ChunkSplice):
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
        owed = point.ids[self._kept :] if ids_are_seen(stream, editor) else []
        self._debt = Debt(owed, {CONTENT: cut.owed}, {})
        self._parsers = Parsers(stream, point, cut.kept) if stream.route.chat else None

    @property
    def finished(self) -> bool:
        return self._point.index in self._editor.notes.finish_reasons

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
            raise Diverged("did not take the ids to continue from")
        if self._point.begun:
            return without_opening(chunk)
        holder["prompt_token_ids"] = self._point.prompt
        return True

    async def _pass(self, chunks: list[Json]) -> None:
        for chunk in chunks:
            choice = chunk["choices"][0]
            choice["index"] = self._point.index
            if self._unsent:
                holder, name = (choice["delta"], CONTENT) if "delta" in choice else (choice, "text")
                holder[name], self._unsent = self._unsent + (holder.get(name) or ""), ""
        await self._send([chunk for chunk in chunks if self._debt.pay(chunk["choices"][0])])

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

"""Gets a chat's output parsed as the old replica would have, whose parsers had seen its start.

The new replica's parsers start afresh. They serve if they prove to be in the same state. Until
then only its ids are used, and `/derender` parses them, after all those before.
"""

import asyncio
from collections.abc import AsyncIterator
from time import monotonic
from typing import Any

from msgspec import Raw, Struct

from prefixgate.gateway.body import REMOVE, dumps
from prefixgate.gateway.relay.editors.sent import (
    CONTENT,
    Checkpoint,
    Field,
    pieces_of,
    stop_strings,
)
from prefixgate.gateway.relay.resume.already_sent import MARKER_STARTS, Json, chunk_lengths
from prefixgate.gateway.relay.resume.stream import (
    TAIL_IDS,
    UNFINISHED,
    Diverged,
    Stream,
    offers_tools,
)
from prefixgate.gateway.relay.upstream.errors import Unsupported

_MAX_SILENT_IDS = 32  # A parser that says nothing for longer may be lost.
_MAX_REST_S = 0.5


class _Chunk(Struct):
    choices: list[Json]


class _Derendered(Struct):
    chunk: _Chunk
    stream_state: Json


class Parsers:
    def __init__(self, stream: Stream, point: Checkpoint, kept: list[int]) -> None:
        self._stream, self._point, self._kept = stream, point, kept
        self._trusted = not kept  # The new replica's own.
        self._derenderer: _Derenderer | None = None
        self._waiting: list[Json] = []

    async def parse(self, chunks: list[Json]) -> AsyncIterator[list[Json]]:
        self._waiting += chunks
        if not (self._trusted or self._derenderer):
            verdict = await self._starts_right()
            self._trusted = bool(verdict)
            if verdict is False:
                self._derenderer = _Derenderer(self._stream, self._point, self._kept)
        while self._waiting and self._derenderer and not self._trusted:
            chunk, self._trusted = await self._derenderer.parse(self._waiting)
            yield [chunk]
        if self._trusted:
            waiting, self._waiting = self._waiting, []
            yield waiting
        elif self._derenderer:
            await self._derenderer.rest()

    async def _starts_right(self) -> bool | None:
        """Whether the first that they say is what the old ones would have. None until they do."""
        point, ids = self._point, []
        if point.calls:
            return False
        for chunk in self._waiting:
            choice = chunk["choices"][0]
            ids += choice["token_ids"]
            said = _texts([chunk])
            if said or choice.get("finish_reason") or len(ids) > _MAX_SILENT_IDS:
                break
        else:
            return None
        silent_kept = len(self._kept) > len(point.ids) - point.silent
        stops = stop_strings(self._stream.fields)
        if point.phase == CONTENT and not (offers_tools(self._stream.fields) or silent_kept):
            return said.keys() <= {CONTENT} and (bool(stops) or not await self._held_a_marker())
        try:
            text = await self._stream.text_of(ids, after=(point.prompt or []) + self._kept)
            if not (stops or await self._nothing_is_held()):
                return False
        except Unsupported:
            return False
        phase = CONTENT if point.phase is None else point.phase
        if phase in said:
            return text.startswith(said[phase])
        # A call or the end, which some parsers take for granted only at the start of an output.
        thinks = any(isinstance(field, str) for field in said)
        return phase == CONTENT and not thinks and text.startswith("<")

    async def _held_a_marker(self) -> bool:
        """A reasoning parser looks for its markers even in an answer that has no reasoning."""
        try:
            last = await self._stream.endpoint.detokenize(self._kept[-1:])
        except Unsupported:
            return False
        return not (MARKER_STARTS.isdisjoint(last) or self._point.texts[CONTENT].endswith(last))

    async def _nothing_is_held(self) -> bool:
        """The old parser may have sent a part of the last token, and kept a marker's start."""
        point = self._point
        sent = "" if point.phase is None else point.texts[point.phase]
        tail = (await self._stream.endpoint.detokenize(self._kept[-TAIL_IDS:])).lstrip(UNFINISHED)
        return bool(sent) and (sent.endswith(tail) or tail.endswith(sent))


class _Derenderer:
    """Each call parses the whole output again, so it is given many chunks at once. But a parser
    can lose text when a marker lies inside such a batch, which is therefore halved until it is
    plainly whole."""

    def __init__(self, stream: Stream, point: Checkpoint, kept: list[int]) -> None:
        if stop_strings(stream.fields):
            raise Diverged("The engine cannot parse what follows while it looks for stop strings.")
        self._stream = stream
        self._request = {
            "stream": True,
            "chat_request": Raw(stream.encode({"n": REMOVE})),
            "prompt_token_ids": Raw(dumps(point.prompt)),
        }
        self._state: Json = {
            "role_sent": True,
            "output_token_ids": kept,
            "output_chunk_lens": chunk_lengths(point, len(kept)),
            "last_tool_call_ids": [call.id or "" for call in point.calls.values()],
            "tools_streamed": bool(point.calls),
        }
        self._call: Field | None = point.phase if point.calls else None  # The latest.
        self._batch = 1
        self._busy_s = 0.0

    async def parse(self, waiting: list[Json]) -> tuple[Json, bool]:
        """Takes some of `waiting`. Says too whether the replica's own parsers now agree."""
        while True:
            batch = waiting[: self._batch]
            if len(batch) > 1 and batch[-1]["choices"][0].get("finish_reason"):
                del batch[-1]
            chunk = _merged(batch)
            reply = await self._ask(chunk["choices"][0])
            _take_over(chunk["choices"][0], reply.chunk.choices[0])
            if len(batch) == 1 or await self._is_whole(chunk):
                break
            self._batch = len(batch) // 2
        del waiting[: len(batch)]
        said = _texts([chunk])
        self._state, self._batch = reply.stream_state, max(self._batch, 2 * len(batch))
        self._call = max((field for field in said if isinstance(field, int)), default=self._call)
        return chunk, self._call is None and bool(said) and said == _texts(batch)

    async def rest(self) -> None:
        """Wait for as long as /derender worked, since the replica's other clients share it."""
        busy_s, self._busy_s = self._busy_s, 0
        await asyncio.sleep(min(busy_s, _MAX_REST_S))

    async def _ask(self, choice: Json) -> _Derendered:
        ids, ended = choice["token_ids"], choice.get("finish_reason")
        if ended in ("stop", "tool_calls"):  # The id that ends an output has no text.
            ended = "stop"
            ids = ids if self._stream.fields.get("include_stop_str_in_output") else ids[:-1]
        generated = {"choices": [{"index": 0, "token_ids": ids, "finish_reason": ended}]}
        body = dumps({**self._request, "generate_chunk": generated, "stream_state": self._state})
        started = monotonic()
        reply: _Derendered = await self._stream.ask("/derender", body, _Derendered)
        self._busy_s += monotonic() - started
        return reply

    async def _is_whole(self, chunk: Json) -> bool:
        said = _texts([chunk])
        if said.keys() <= {self._call}:
            return True
        if len(said) > 1:
            return False
        text = await self._stream.endpoint.detokenize(chunk["choices"][0]["token_ids"])
        return text.replace(UNFINISHED, "").strip() in said.popitem()[1]


def _texts(chunks: list[Json]) -> dict[Field, str]:
    texts: dict[Field, str] = {}
    for chunk in chunks:
        for piece in pieces_of(chunk["choices"][0]["delta"]):
            texts[piece.field] = texts.get(piece.field, "") + piece.text
    return texts


def _merged(chunks: list[Json]) -> Json:
    """A copy of the last, with the ids and logprobs of all."""
    choices = [chunk["choices"][0] for chunk in chunks]
    choice = {**choices[-1], "token_ids": [id_ for c in choices for id_ in c["token_ids"]]}
    if choice.get("logprobs"):
        choice["logprobs"] = {"content": [e for c in choices for e in c["logprobs"]["content"]]}
    return {**chunks[-1], "choices": [choice]}


def _take_over(choice: Json, parsed: Json) -> None:
    choice["delta"] = _without_nulls({k: v for k, v in parsed["delta"].items() if v})
    if choice.get("finish_reason") in ("stop", "tool_calls"):
        choice["finish_reason"] = parsed["finish_reason"]


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_nulls(each) for name, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value

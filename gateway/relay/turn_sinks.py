"""Reads an exact turn's reply on its way to the client, and removes what only the gateway wanted.

The end of the reply waits until the turn is stored, since the client's next request may reach
another relay at once.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from prefixgate.gateway.body import dumps
from prefixgate.gateway.records.record import Warn
from prefixgate.gateway.relay.editors.sent import CONTENT, Field, Piece, pieces_of
from prefixgate.gateway.relay.progress import Progress
from prefixgate.gateway.relay.turns.exact import SampledReply, Turn
from prefixgate.gateway.relay.turns.history import Json, Said
from prefixgate.gateway.relay.upstream.chunks import read_as
from prefixgate.gateway.relay.upstream.editor import status_of
from prefixgate.gateway.relay.upstream.errors import JSON_TYPE, Headers, Reply
from prefixgate.gateway.relay.upstream.exchange import Flow, Sink
from prefixgate.gateway.relay.upstream.sse import Framer, data_of, event_of, header_in

_RESPONSE_LOGPROBS = "message.output_text.logprobs"
_RESPONSE_ENDS = (b"event: response.completed", b"event: response.incomplete")
_MALFORMED = (AttributeError, LookupError, TypeError, ValueError)


def follow_reply(progress: Progress, turn: Turn, client: Sink) -> tuple[Json, Sink]:
    """Return the changes with which the engine tells all that a turn needs, and the sink."""
    kind = _ChatSink if progress.request.route.chat else _ResponseSink
    sink = kind(progress, turn, client)
    return sink.changes, sink


class _TurnSink(ABC):
    def __init__(self, progress: Progress, turn: Turn, client: Sink) -> None:
        self.changes: Json = {}
        self._progress, self._turn, self._client = progress, turn, client
        self._asked = progress.request.body.fields
        self._held: list[bytes] = []

    @property
    def committed(self) -> bool:
        return self._client.committed

    async def drain(self) -> None:
        await self._client.drain()

    async def open(self, headers: Headers) -> None:
        await self._client.open(headers)

    def write(self, data: bytes) -> Flow | None:
        if header_in(data):
            return self._client.write(data)
        events = b"".join(map(self._edit, Framer().feed(data)))
        return self._client.write(events) if events else None

    async def close(self) -> None:
        await self._finish()
        self._client.write(b"".join(self._held))
        await self._client.close()

    @abstractmethod
    def _edit(self, event: bytes) -> bytes:
        """Return what the client gets of an event now."""

    @abstractmethod
    async def _finish(self) -> None:
        """Give the turn its replies, if they are whole."""

    def _hold(self, event: bytes) -> bytes:
        self._held.append(event)
        return b""

    def _is_own_end(self, ids: list[int]) -> bool:
        """An id at which the client had the engine stop need not end a turn."""
        stop_ids = self._asked.get("stop_token_ids")
        return bool(ids) and not (isinstance(stop_ids, list) and ids[-1] in stop_ids)


class _Choice:
    """One choice of a chat, gathered from its chunks or from a whole reply."""

    def __init__(self) -> None:
        self.ids: list[int] = []
        self.logprobs: list[Json] = []
        self.last: Json = {}
        self._texts: defaultdict[Field, list[str]] = defaultdict(list)
        self._calls: dict[int, Piece] = {}

    def add(self, choice: Json) -> None:
        self.last = dict(choice)
        self.ids += choice.get("token_ids") or ()
        self.logprobs += (choice.get("logprobs") or {}).get("content") or ()
        for piece in pieces_of(choice.get("delta") or {}):
            self._texts[piece.field].append(piece.text)
            if isinstance(piece.field, int):
                begun = self._calls.setdefault(piece.field, piece)
                self._calls[piece.field] = begun._replace(name=begun.name or piece.name)

    @property
    def message(self) -> Json:
        whole: Json | None = self.last.get("message")
        if whole is not None:
            return whole
        texts = {field: "".join(pieces) for field, pieces in self._texts.items()}
        calls = [
            {"id": it.id, "type": "function", "function": {"name": it.name, "arguments": texts[at]}}
            for at, it in self._calls.items()
        ]
        return {
            "role": "assistant",
            "content": texts.get(CONTENT, None if calls else ""),
            **dict.fromkeys(("refusal", "annotations", "audio", "function_call")),
            **({"tool_calls": calls} if calls else {}),
            "reasoning": texts.get("reasoning"),
        }

    def as_whole(self) -> Json:
        logprobs = {"content": self.logprobs} if self.logprobs else None
        ending = {name: value for name, value in self.last.items() if name != "delta"}
        whole = {"message": self.message, "logprobs": logprobs, "token_ids": self.ids}
        return {"routed_experts": None, **ending, **whole}


class _ChatSink(_TurnSink):
    """Asks for ids, logprobs and reasoning, and hides those that the client did not ask for."""

    def __init__(self, progress: Progress, turn: Turn, client: Sink) -> None:
        super().__init__(progress, turn, client)
        asked = self._asked
        self._hides_ids = asked.get("return_token_ids") in (None, False)
        wants_logprobs = asked.get("logprobs") not in (None, False) or asked.get("top_logprobs")
        self._hides_logprobs = not wants_logprobs
        # The engine would hide the ids and the logprobs along with the reasoning.
        hides_all = self._hides_ids and self._hides_logprobs
        self._hides_reasoning = hides_all and asked.get("include_reasoning") is False
        # Where the engine does not say which weights made each token, only a stream shows it.
        assert progress.target is not None
        needs_stream = progress.target.model.settings.control and not turn.engine_gives_spans
        whole = asked.get("stream") in (None, False) and asked.get("prompt_logprobs") is None
        self._gathers = needs_stream and whole and not asked.get("stream_options")
        for wanted, changes in (
            (self._hides_ids, {"return_token_ids": True}),
            (self._hides_logprobs, {"logprobs": True, "top_logprobs": 0}),
            (self._hides_reasoning, {"include_reasoning": True}),
            (self._gathers, {"stream": True, "stream_options": {"include_usage": True}}),
        ):
            self.changes |= changes if wanted else {}
        self._begin([])

    async def send(self, reply: Reply) -> None:
        if reply.status == 200 and (body := read_as(Json, reply.body)):
            self._begin([])
            if self._read(body):
                await self._finish()
                reply = reply._replace(body=dumps(self._as_asked(body)))
        await self._client.send(reply)

    async def open(self, headers: Headers) -> None:
        self._begin(headers)
        if not self._gathers:
            await super().open(headers)

    def write(self, data: bytes) -> Flow | None:
        if self._gathers and (header := header_in(data)):
            self._headers[header[0]] = header[1]
            return None
        return super().write(data)

    async def close(self) -> None:
        if not self._gathers:
            return await super().close()
        headers, body = [*(self._headers | dict([JSON_TYPE])).items()], self._gathered
        if "error" in body:
            error = {"error": body["error"]}
            return await self._client.send(Reply(status_of(body["error"]), headers, dumps(error)))
        await self._finish()
        choices = [self._choices[index].as_whole() for index in sorted(self._choices)]
        body |= {"object": "chat.completion", "choices": choices, "prompt_token_ids": self._prompt}
        return await self._client.send(Reply(200, headers, dumps(self._as_asked(body))))

    def _begin(self, headers: Headers) -> None:
        """A reply that has not reached the client may be started afresh."""
        self._headers, self._held = dict(headers), []
        self._choices: defaultdict[int, _Choice] = defaultdict(_Choice)
        self._prompt: list[int] | None = None
        self._gathered: Json = {}
        self._readable = True

    def _edit(self, event: bytes) -> bytes:
        chunk = read_as(Json, data_of(event) or b"")
        if chunk and not self._read(chunk):
            return event
        if self._gathers:
            self._gathered |= chunk or {}
            return b""
        if not (chunk and chunk.get("choices")):
            return self._hold(event) if self._held else event
        choices = self._as_asked(chunk)["choices"]
        if any(choice.get("finish_reason") for choice in choices):
            return self._hold(event_of(dumps(chunk)))
        # While a parser holds text back, vLLM sends chunks that only carry ids and logprobs.
        carried = ("delta", "token_ids", "logprobs")
        is_empty = not any(choice.get(name) for choice in choices for name in carried)
        return b"" if is_empty else event_of(dumps(chunk))

    def _read(self, chunk: Json) -> bool:
        try:
            self._prompt = self._prompt or chunk.get("prompt_token_ids")
            for choice in chunk.get("choices") or ():
                self._choices[choice["index"]].add(choice)
        except _MALFORMED:
            self._readable = False
        return self._readable

    def _as_asked(self, chunk: Json) -> Json:
        hidden = ["token_ids"] * self._hides_ids + ["logprobs"] * self._hides_logprobs
        if self._hides_ids and "prompt_token_ids" in chunk:
            chunk["prompt_token_ids"] = None
        for choice in chunk.get("choices") or ():
            choice |= {name: None for name in hidden if name in choice}
            if self._hides_reasoning and choice.get("message"):
                choice["message"] = choice["message"] | {"reasoning": None}
            elif self._hides_reasoning and choice.get("delta"):
                choice["delta"].pop("reasoning", None)
        return chunk

    async def _finish(self) -> None:
        choices = [self._choices[index] for index in range(self._progress.n)]
        if not all(choice.last.get("finish_reason") for choice in choices):
            return
        try:
            replies = [*map(self._sampled, choices)] if self._readable else []
        except _MALFORMED:
            replies = []
        await self._turn.finish(self._prompt, replies)

    def _sampled(self, choice: _Choice) -> SampledReply:
        logprobs = [float(entry["logprob"]) for entry in choice.logprobs]
        stopped = choice.last["finish_reason"] in ("stop", "tool_calls")
        at_a_string = isinstance(choice.last.get("stop_reason"), str)
        return SampledReply(
            said=Said.in_message(choice.message),
            ids=choice.ids,
            logprobs=logprobs if len(logprobs) == len(choice.ids) else None,
            ends_turn=stopped and not at_a_string and self._is_own_end(choice.ids),
        )


class _ResponseSink(_TurnSink):
    """The editor has the ids. vLLM gives logprobs only with the text of a whole response."""

    def __init__(self, progress: Progress, turn: Turn, client: Sink) -> None:
        super().__init__(progress, turn, client)
        include = self._asked.get("include") or []
        is_whole = self._asked.get("stream") is not True
        if is_whole and isinstance(include, list) and _RESPONSE_LOGPROBS not in include:
            self.changes = {"include": [*include, _RESPONSE_LOGPROBS]}
        self._response: Json | None = None

    async def send(self, reply: Reply) -> None:
        if reply.status == 200 and (response := read_as(Json, reply.body)):
            self._response = response
            await self._finish()
            if self.changes and (parts := _text_parts(response)):
                for part in parts:
                    part["logprobs"] = None
                reply = reply._replace(body=dumps(response))
        await self._client.send(reply)

    def _edit(self, event: bytes) -> bytes:
        if event.startswith(_RESPONSE_ENDS):
            self._response = (read_as(Json, data_of(event) or b"") or {}).get("response")
            return self._hold(event)
        return self._hold(event) if self._held else event

    async def _finish(self) -> None:
        if not isinstance(response := self._response, dict):
            return
        reply_state, replies = self._progress.reply_state, []
        prompt = read_as(list[int], reply_state.prompt_ids.get(0, b""))
        ids = read_as(list[int], reply_state.output_ids(0) or b"")
        if ids and Warn.RESUMED_FROM_TEXT not in self._progress.warnings:
            try:
                replies = [self._sampled(response, ids)]
            except _MALFORMED:
                replies = []
        await self._turn.finish(prompt, replies)

    def _sampled(self, response: Json, ids: list[int]) -> SampledReply:
        entries = (entry for part in _text_parts(response) for entry in part.get("logprobs") or ())
        logprobs = [float(entry["logprob"]) for entry in entries]
        completed = response.get("status") == "completed" and not self._asked.get("stop")
        return SampledReply(
            said=Said.in_items(response["output"]),
            ids=ids,
            logprobs=logprobs if len(logprobs) == len(ids) else None,
            ends_turn=completed and self._is_own_end(ids),
        )


def _text_parts(response: Mapping[str, Any]) -> list[Json]:
    try:
        parts = (part for item in response["output"] for part in item.get("content") or ())
        return [part for part in parts if part.get("type") == "output_text"]
    except _MALFORMED:
        return []

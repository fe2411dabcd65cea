"""Edits a reply of /v1/responses, which we ask for its ids. They come only with its end."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from msgspec import Raw, Struct

from prefixgate.gateway.body import dumps, loads
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.relay.editors.blocks import (
    Block,
    BlockEditor,
    BlockKind,
    BlockStep,
    Reading,
)
from prefixgate.gateway.relay.editors.sent import stop_strings
from prefixgate.gateway.relay.upstream.chunks import Details, Timings, read_as
from prefixgate.gateway.relay.upstream.editor import status_of
from prefixgate.gateway.relay.upstream.errors import JSON_TYPE, ErrorReply, Reply
from prefixgate.gateway.relay.upstream.sse import data_of, event_of

ASK_FOR_IDS = "enable_response_messages"

_KINDS = {"reasoning": BlockKind.REASONING, "message": BlockKind.TEXT}
_TEXTS = ("output_text", "reasoning_text", "function_call_arguments", "custom_tool_call_input")
_STEPS = {
    **dict.fromkeys(("created", "in_progress"), BlockStep.HEAD),
    **dict.fromkeys(("content_part.added", "reasoning_part.added"), BlockStep.OPEN),
    **dict.fromkeys((f"{name}.delta" for name in _TEXTS), BlockStep.DELTA),
    **dict.fromkeys(
        (f"{name}.done" for name in (*_TEXTS, "content_part", "reasoning_part", "output_item")),
        BlockStep.CLOSE,
    ),
    **dict.fromkeys(("completed", "incomplete", "failed"), BlockStep.END),
}
_STOPS = ("stop", "stop_token_ids")
_NULL = Raw(b"null")


class _Usage(Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: Details | None = None


class _Tokens(Struct):
    tokens: Raw
    message: Raw


class Response(Struct):
    id: str | None = None
    created_at: Any = None
    max_output_tokens: int | None = None
    status: str | None = None
    background: bool | None = None
    usage: _Usage | None = None
    metrics: Timings | None = None
    input_messages: Raw = _NULL
    output_messages: Raw = _NULL


class _Item(Struct):
    type: str = ""
    name: str | None = None
    id: str | None = None
    call_id: str | None = None


class _Event(Struct):
    type: str = ""
    sequence_number: int = -1
    response: Response | None = None
    item: _Item | None = None
    delta: Any = None
    error: Any = None


class Doubt(NamedTuple):
    """What shows whether a "completed" response was aborted, since vLLM calls both complete."""

    ids: list[int]
    text: str
    stops: list[str]


class ResponsesEditor(BlockEditor):
    _DELTA = re.compile(
        rb"event: response\.(?:output_text|reasoning_text|function_call_arguments)\.delta\n"
        rb'data: \{(?:"content_index":0,)?"delta":"((?:[^"\\\n]|\\.)*)","item_id":"\w+",'
        rb'(?:"logprobs":\[\],)?"output_index":\d+,"sequence_number":\d+,"type":"[a-z_.]+"\}\n\n'
    )

    def __init__(
        self, fields: Mapping[str, Any] | None = None, hold_from: frozenset[BlockKind] = frozenset()
    ) -> None:
        """`fields` are those of the request, if it is one that generates."""
        super().__init__(hold_from)
        # It is told the id by which the client may ask for the response again.
        self.on_id: Callable[[str], None] = lambda id_: None
        self.first: Response | None = None
        self.doubt: Doubt | None = None  # While it is set, a stream's end waits for `finalize`.
        self._fields = fields or {}
        self._generates = fields is not None and not fields.get("background")
        if self._generates and not self._fields.get(ASK_FOR_IDS):
            self.added = {ASK_FOR_IDS: True}

    @property
    def next_number(self) -> int:
        last = read_as(_Event, data_of(self.last_sent) or b"")
        return last.sequence_number + 1 if last else 0

    @property
    def background_id(self) -> str | None:
        """The id of a background response that has been accepted and has not ended."""
        id_, status = self.reply_state.reply_id, self.reply_state.finish_reasons.get(0)
        running = self._fields.get("background") and status in (None, "queued", "in_progress")
        return id_ if running and isinstance(id_, str) else None

    def as_incomplete(self, body: bytes) -> bytes:
        """Correct a whole response that a pause has aborted."""
        return dumps(_cut_short(loads(body)))

    def whole(self, body: bytes) -> bytes:
        response = read_as(Response, body)
        return self._finish(response, body) if response else body

    def finalize(self) -> bytes:
        """Return the end of the stream, now that any doubt about it is settled."""
        self.doubt = None
        return self._release()

    def fail(self, error: ApiError) -> bytes:
        fields = {"code": "server_error", "message": error.message, "param": None}
        # OpenAI's clients raise only for an event that also has an `error` member.
        event = {"type": "error", **fields, **loads(error.body())}
        return b"event: error\n" + event_of(dumps({**event, "sequence_number": self.next_number}))

    def carry_on(self) -> None:
        super().carry_on()
        self.doubt = None

    def read(self, payload: bytes) -> Reading:
        event = read_as(_Event, payload) or _Event()
        if event.type == "error" or event.error is not None:
            return Reading(BlockStep.ERROR)
        if event.type == "response.output_item.added" and (item := event.item):
            ids = {name: id_ for name in ("id", "call_id") if (id_ := getattr(item, name))}
            if item.type in _KINDS:
                return Reading(BlockStep.OPENING, Block(_KINDS[item.type], ids=ids))
            if item.call_id:
                return Reading(BlockStep.OPEN, Block(BlockKind.CALL, item.name or "", ids))
        step = _STEPS.get(event.type.removeprefix("response."), BlockStep.OTHER)
        return Reading(step, text=event.delta if isinstance(event.delta, str) else "")

    def precedes_prefill(self, payload: bytes) -> bool:
        response = (read_as(_Event, payload) or _Event()).response
        return response is not None and not (response.background or response.usage)

    def _release(self, *events: bytes) -> bytes:
        if self.aborted:
            self._held = [_event_cut_short(event) for event in (*self._held, *events)]
            return super()._release()
        return super()._release(*events)

    def _record_head(self, payload: bytes) -> None:
        response = (read_as(_Event, payload) or _Event()).response or Response()
        self.first = self.first or response
        self.reply_state.reply_id = self.first.id
        if response.id:
            self.on_id(response.id)

    def _end(self, step: BlockStep, event: bytes, payload: bytes) -> bytes:
        read = read_as(_Event, payload) or _Event()
        if step is BlockStep.ERROR:
            if (status := status_of(read.error)) >= 500:
                raise ErrorReply(Reply(status, [JSON_TYPE], payload))
            self.reply_state.error_status, self.reply_state.error_event = status, payload
        elif read.response:
            event = self._finish(read.response, event)
        if not self.doubt:
            return self._release(event)
        # Something must go out, or a stream with no output would never be opened.
        head = b"" if self.has_head else self._release()
        self._held.append(event)
        return head

    def _finish(self, response: Response, text: bytes) -> bytes:
        reply_state, status = self.reply_state, response.status or "completed"
        prompt, output = (_only(raw) for raw in (response.input_messages, response.output_messages))
        if self._generates:
            self._check(response, output)
        if response.id and reply_state.finish_reasons.get(0) is None:
            self.on_id(response.id)
        reply_state.reply_id = reply_state.reply_id or response.id
        reply_state.finish_reasons[0] = "abort" if self.aborted else status
        reply_state.timings = response.metrics
        if usage := response.usage:
            reply_state.prompt_tokens, reply_state.output_tokens = (
                usage.input_tokens,
                usage.output_tokens,
            )
            reply_state.cached_tokens = (usage.input_tokens_details or Details()).cached_tokens
        if prompt and output:
            reply_state.prompt_ids[0] = bytes(prompt.tokens)
            reply_state.output.pop(0, None)
            reply_state.add_output(0, bytes(output.tokens))
        for name in ("output_messages", "input_messages") if self.added else ():
            key = b'"%b":' % name.encode()
            head, found, tail = text.rpartition(key + getattr(response, name))
            text = head + key + b"null" + tail if found else text
        return text

    def _check(self, response: Response, output: _Tokens | None) -> None:
        fields, tokens = self._fields, (response.usage or _Usage()).output_tokens
        if response.status == "cancelled":
            self.record_abort()
        if response.status != "completed":
            return
        endless = fields.get("ignore_eos") is True and not any(map(fields.get, _STOPS))
        limit = response.max_output_tokens or fields.get("max_output_tokens")
        if tokens == 0 or (endless and tokens and isinstance(limit, int) and tokens < limit):
            self.record_abort()
        elif output:
            self.doubt = self._doubt_about(output)

    def _doubt_about(self, output: _Tokens) -> Doubt | None:
        fields = self._fields
        ids, text = read_as(list[int], bytes(output.tokens)), read_as(str, bytes(output.message))
        stop_ids = fields.get("stop_token_ids")
        if not ids or text is None or (isinstance(stop_ids, list) and ids[-1] in stop_ids):
            return None
        if fields.get("include_stop_str_in_output") and fields.get("skip_special_tokens") is False:
            # Even a true ending has text then, so only a pause can tell us of an abort.
            if self.wants_abort and self.wants_abort():
                self.record_abort()
            return None
        return Doubt(ids, text, stop_strings(fields))


def _cut_short(response: dict[str, Any]) -> dict[str, Any]:
    for holder in (response, *(response.get("output") or ())[-1:]):
        if holder.get("status") == "completed":
            holder["status"] = "incomplete"
    return response


def _event_cut_short(event: bytes) -> bytes:
    fields = read_as(dict[str, Any], data_of(event) or b"") or {}
    match dict(fields):
        case {"type": "response.completed", "response": dict(response)}:
            fields |= {"type": "response.incomplete", "response": _cut_short(response)}
        case {"type": "response.output_item.done", "item": dict(item)}:
            item["status"] = "incomplete"
        case _:
            return event
    return b"event: %b\n%b" % (fields["type"].encode(), event_of(dumps(fields)))


def _only(messages: Raw) -> _Tokens | None:
    """Return the one message that holds ids. There is none for gpt-oss."""
    found = read_as(list[_Tokens], bytes(messages))
    return found[0] if found and len(found) == 1 else None

"""Reads a reply of /v1/responses. It changes nothing."""

import json
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from prefixgate.gateway.body import dumps
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.relay.chunks import Details, Timings, read_as
from prefixgate.gateway.relay.editors.base import Editor
from prefixgate.gateway.relay.failures import JSON_TYPE, Failed, Reply
from prefixgate.gateway.relay.sse import data_of, event_of

_BEFORE_PREFILL = ("response.created", "response.in_progress")
_LAST = ("response.completed", "response.incomplete", "response.failed")


class _Usage(Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: Details | None = None


class _Response(Struct):
    id: str | None = None
    status: str | None = None
    background: bool | None = None
    usage: _Usage | None = None
    metrics: Timings | None = None


class _Event(Struct):
    type: str = ""
    sequence_number: int = -1
    response: _Response | None = None
    error: Any = None


class ResponsesEditor(Editor):
    def __init__(self, on_id: Callable[[str], None]) -> None:
        """`on_id` hears the response's id, by which the client may ask for it again."""
        super().__init__()
        self._on_id = on_id
        self._sequence = -1
        self._early = b""  # Held until the engine has produced something, so a retry stays free.

    def whole(self, body: bytes) -> bytes:
        if response := read_as(_Response, body):
            self._note(response, last=True)
        return body

    def fail(self, error: ApiError) -> bytes:
        fields = {"code": "server_error", "message": error.message, "param": None}
        # OpenAI's clients raise only for an event that also has an `error` member.
        event = {"type": "error", **fields, **json.loads(error.body())}
        return b"event: error\n" + event_of(dumps({**event, "sequence_number": self._sequence + 1}))

    def _edit(self, event: bytes) -> bytes:
        if (payload := data_of(event)) is None:
            return event if self.notes.events else b""
        read = read_as(_Event, payload) or _Event()
        if read.type == "error" or read.error is not None:
            code = read.error.get("code") if isinstance(read.error, dict) else None
            if not (isinstance(code, int) and 400 <= code < 500):
                raise Failed(Reply(500, [JSON_TYPE], payload))
            self.notes.error_status = code
        self._sequence = max(self._sequence, read.sequence_number)
        if read.response:
            self._note(read.response, last=read.type in _LAST)
            if read.type in _BEFORE_PREFILL and not read.response.background:
                self._early += event
                return b""
        early, self._early = self._early, b""
        return early + super()._edit(event)

    def _note(self, response: _Response, *, last: bool) -> None:
        notes = self.notes
        if response.id:
            self._on_id(response.id)
        if last:
            notes.finish_reasons[0] = response.status or "completed"
        if usage := response.usage:
            notes.prompt_tokens, notes.output_tokens = usage.input_tokens, usage.output_tokens
            notes.cached_tokens = (usage.input_tokens_details or Details()).cached_tokens
        notes.timings = response.metrics

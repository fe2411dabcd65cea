"""Reads a reply of /v1/messages, Anthropic's API. It changes nothing."""

from typing import Any

from msgspec import Struct

from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.relay.chunks import read_as
from prefixgate.gateway.relay.editors.base import Editor
from prefixgate.gateway.relay.failures import JSON_TYPE, Broken, Failed, Reply
from prefixgate.gateway.relay.sse import data_of, event_of

_STOP = b'event: message_stop\ndata: {"type":"message_stop"}\n\n'


class _Usage(Struct):
    input_tokens: int | None = None  # Without those read from the cache or written to it.
    output_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    cache_read_input_tokens: int | None = None


class _Delta(Struct):
    stop_reason: str | None = None


class _Message(Struct):
    type: str = ""
    stop_reason: str | None = None
    delta: _Delta | None = None
    usage: _Usage | None = None
    error: dict[str, Any] | None = None


class MessagesEditor(Editor):
    def __init__(self) -> None:
        super().__init__()
        self._stopped = False

    def whole(self, body: bytes) -> bytes:
        if (message := read_as(_Message, body)) and message.type == "message":
            self._note(message, message.stop_reason)
        return body

    def close(self) -> bytes:
        return b"" if self._stopped or self.notes.error_status else _STOP

    def fail(self, error: ApiError) -> bytes:
        return b"event: error\n" + event_of(error.body(anthropic=True))

    def _edit(self, event: bytes) -> bytes:
        if (payload := data_of(event)) is None:
            return event if self.notes.events else b""
        message = read_as(_Message, payload) or _Message()
        if message.type == "message_delta" and message.delta:
            self._note(message, message.delta.stop_reason)
        elif message.type == "message_stop":
            if not self.complete:
                raise Broken("ended its stream with no stop reason")
            self._stopped = True
        elif message.error is not None:
            if message.error.get("type") not in ("BadRequestError", "invalid_request_error"):
                raise Failed(Reply(500, [JSON_TYPE], payload))
            self.notes.error_status = 400
        return super()._edit(event)

    def _note(self, message: _Message, stop_reason: str | None) -> None:
        if stop_reason is None:  # This is all that shows of an abort.
            raise Broken("aborted the request")
        notes = self.notes
        notes.finish_reasons[0] = stop_reason
        if usage := message.usage:
            notes.cached_tokens = usage.cache_read_input_tokens
            parts = (usage.input_tokens, usage.cache_creation_input_tokens, notes.cached_tokens)
            notes.prompt_tokens, notes.output_tokens = sum(filter(None, parts)), usage.output_tokens

"""Reads a reply of /v1/messages, Anthropic's API. It changes nothing."""

import re
from typing import Any

from msgspec import Struct

from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.relay.chunks import read_as
from prefixgate.gateway.relay.editors.blocks import Block, BlockEditor, Kind, Reading, Step
from prefixgate.gateway.relay.failures import JSON_TYPE, Broken, Failed, Reply
from prefixgate.gateway.relay.sse import event_of

TEXTS = {"thinking_delta": "thinking", "text_delta": "text", "input_json_delta": "partial_json"}

_STOP = b'event: message_stop\ndata: {"type":"message_stop"}\n\n'
_KINDS = {"thinking": Kind.REASONING, "text": Kind.TEXT, "tool_use": Kind.CALL}
_STEPS = {
    "message_start": Step.HEAD,
    "ping": Step.HEAD,
    "content_block_stop": Step.CLOSE,
    "message_delta": Step.END,
    "message_stop": Step.END,
}
# Anthropic's names, and those that vLLM had before 0.35.
_STATUSES = {
    **dict.fromkeys(("invalid_request_error", "BadRequestError"), 400),
    **dict.fromkeys(("not_found_error", "NotFoundError"), 404),
    **dict.fromkeys(("overloaded_error", "ServiceUnavailableError"), 503),
    "authentication_error": 401,
    "permission_error": 403,
    "request_too_large": 413,
    "rate_limit_error": 429,
}


class _Usage(Struct):
    input_tokens: int | None = None  # Without those read from the cache or written to it.
    output_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    cache_read_input_tokens: int | None = None


class _Block(Struct):
    type: str = ""
    name: str = ""


class _Start(Struct):
    id: Any = None


class _Message(_Start):
    type: str = ""
    message: _Start | None = None
    stop_reason: str | None = None
    content_block: _Block | None = None
    delta: dict[str, Any] = {}
    usage: _Usage | None = None
    error: dict[str, Any] | None = None


class MessagesEditor(BlockEditor):
    _DELTA = re.compile(
        rb'event: content_block_delta\ndata: \{"type":"content_block_delta","delta":\{"type":"'
        rb'(?:text_delta","text|thinking_delta","thinking|input_json_delta","partial_json)":"'
        rb'((?:[^"\\\n]|\\.)*)"\},"index":\d+\}\n\n'
    )
    _stopped = False

    def whole(self, body: bytes) -> bytes:
        if (message := read_as(_Message, body)) and message.type == "message":
            self.notes.reply_id = message.id
            self._note(message, message.stop_reason)
        return body

    def close(self) -> bytes:
        stopped, self._stopped = self._stopped, True
        return b"" if stopped or self.notes.error_status else _STOP

    def fail(self, error: ApiError) -> bytes:
        return b"event: error\n" + event_of(error.body(anthropic=True))

    def read(self, payload: bytes) -> Reading:
        message = read_as(_Message, payload) or _Message()
        if message.error is not None:
            return Reading(Step.ERROR)
        if (block := message.content_block) and block.type in _KINDS:
            return Reading(Step.OPEN, Block(_KINDS[block.type], block.name))
        if message.type == "content_block_delta":
            kind = str(message.delta.get("type"))
            if isinstance(text := message.delta.get(TEXTS.get(kind, "")), str):
                return Reading(Step.DELTA, text=text)
            return Reading(Step.CLOSE if kind == "signature_delta" else Step.OTHER)
        return Reading(_STEPS.get(message.type, Step.OTHER))

    def _note_head(self, payload: bytes) -> None:
        if not self.has_head and (message := read_as(_Message, payload)) and message.message:
            self.notes.reply_id = message.message.id

    def _end(self, step: Step, event: bytes, payload: bytes) -> bytes:
        message = read_as(_Message, payload) or _Message()
        if message.error is not None:
            if (status := _STATUSES.get(str(message.error.get("type")), 500)) >= 500:
                raise Failed(Reply(status, [JSON_TYPE], payload))
            self.notes.error_status, self.notes.error_event = status, payload
        elif message.type == "message_delta":
            self._note(message, message.delta.get("stop_reason"))
        elif self.complete:
            self._stopped = True
        else:
            raise Broken("ended its stream with no stop reason")
        return self._release(event)

    def _note(self, message: _Message, stop_reason: object) -> None:
        usage = message.usage
        if not isinstance(stop_reason, str) or (usage and usage.output_tokens == 0):
            self.note_abort()  # Nothing else shows it.
        notes = self.notes
        notes.finish_reasons[0] = "abort" if self.aborted else str(stop_reason)
        if usage:
            notes.cached_tokens = usage.cache_read_input_tokens
            parts = (usage.input_tokens, usage.cache_creation_input_tokens, notes.cached_tokens)
            notes.prompt_tokens, notes.output_tokens = sum(filter(None, parts)), usage.output_tokens

"""Reads a reply that is a row of blocks and carries no ids, as /v1/messages and responses send."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple

from msgspec import Struct

from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.relay.editors.sent import escape, unescape
from prefixgate.gateway.relay.upstream.chunks import read_as
from prefixgate.gateway.relay.upstream.editor import Editor
from prefixgate.gateway.relay.upstream.errors import JSON_TYPE, Broken, ErrorReply, Reply
from prefixgate.gateway.relay.upstream.sse import data_of, event_of

TEXTS = {"thinking_delta": "thinking", "text_delta": "text", "input_json_delta": "partial_json"}

_STOP = b'event: message_stop\ndata: {"type":"message_stop"}\n\n'


# Both APIs send a reply as a row of blocks. An event that ends a block is held until the next block
# or a good end, with which it comes anyway. An engine that gives up sends such events too, and
# holding them means that a broken stream always stops inside an open block.


class BlockKind(Enum):
    REASONING = auto()
    TEXT = auto()
    CALL = auto()


class BlockStep(Enum):
    """What an event does."""

    HEAD = auto()  # It comes before any block.
    OPENING = auto()  # It begins a block, which needs one more event to be open.
    OPEN = auto()
    DELTA = auto()
    CLOSE = auto()
    END = auto()
    ERROR = auto()
    OTHER = auto()  # It is of no block that we know.


@dataclass(slots=True)
class Block:
    kind: BlockKind
    name: str = ""  # Of a call.
    ids: dict[str, str] = field(default_factory=dict)  # Those that a second try would not repeat.
    escaped: bytearray = field(default_factory=bytearray)

    @property
    def text(self) -> str:
        """Raises ValueError."""
        return unescape(self.escaped)


class Reading(NamedTuple):
    step: BlockStep
    block: Block | None = None  # The one that it begins.
    text: str = ""  # Of a delta.


class BlockEditor(Editor, ABC):
    _DELTA: ClassVar[re.Pattern[bytes]]  # An ordinary one, with its text as the first group.

    def __init__(self, hold_from: frozenset[BlockKind] = frozenset()) -> None:
        """From a block of those kinds on, the reply is held back until it is whole."""
        super().__init__()
        self.has_head = False
        self.last_sent = b""  # An event.
        self._hold_from = hold_from
        self._blocks: list[Block] | None = []
        self._next: Block | None = None
        self._held: list[bytes] = []
        self._holding = False

    @abstractmethod
    def read(self, payload: bytes) -> Reading:
        """Say what an event does, without changing the editor's state."""

    def checkpoint(self) -> list[Block] | None:
        """The blocks that the client has had, the last still open. None if it had others too."""
        return self._blocks

    def carry_on(self) -> None:
        super().carry_on()
        self._held, self._next, self._holding = [], None, False

    def feed(self, data: bytes) -> bytes:
        return self.quickly(data) or super().feed(data)

    def quickly(self, data: bytes) -> bytes | None:
        if not self._blocks or self._held or self.failure or self._framer.pending:
            return None
        if (delta := self._DELTA.fullmatch(data)) is None:
            return None
        self._blocks[-1].escaped += delta[1]
        self.reply_state.events += 1
        self.last_sent = data
        return data

    def _edit(self, event: bytes) -> bytes:
        if (payload := data_of(event)) is None:
            return event if self.reply_state.events else b""
        step, block, text = self.read(payload)
        if step in (BlockStep.END, BlockStep.ERROR):
            self.reply_state.events += 1
            return self._end(step, event, payload)
        if step is BlockStep.HEAD:
            self._record_head(payload)
            if self.precedes_prefill(payload):  # It waits, so that a retry stays free.
                self._held.append(event)
                return b""
        self.reply_state.events += 1
        self._next = block or self._next
        self._holding |= block is not None and block.kind in self._hold_from
        head = b"" if self.has_head else self._release()
        self._held.append(event)
        if self._holding or step in (BlockStep.OPENING, BlockStep.CLOSE):
            return head
        self._record_block(step, text)
        return head + self._release()

    def _record_head(self, payload: bytes) -> None:
        """Notes an event that comes before any block."""

    @abstractmethod
    def _end(self, step: BlockStep, event: bytes, payload: bytes) -> bytes: ...

    def _record_block(self, step: BlockStep, text: str) -> None:
        if self._blocks is None:
            return
        if self._next:
            self._blocks.append(self._next)
            self._next = None
        if step is BlockStep.DELTA and self._blocks:
            self._blocks[-1].escaped += escape(text)
        elif step in (BlockStep.DELTA, BlockStep.OTHER):
            self._blocks = None

    def _release(self, *events: bytes) -> bytes:
        held, self._held = [*self._held, *events], []
        if held:
            self.has_head, self.last_sent = True, held[-1]
        return b"".join(held)


_KINDS = {"thinking": BlockKind.REASONING, "text": BlockKind.TEXT, "tool_use": BlockKind.CALL}
_STEPS = {
    "message_start": BlockStep.HEAD,
    "ping": BlockStep.HEAD,
    "content_block_stop": BlockStep.CLOSE,
    "message_delta": BlockStep.END,
    "message_stop": BlockStep.END,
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
    """Reads a reply of /v1/messages, Anthropic's API. It changes nothing."""

    _DELTA = re.compile(
        rb'event: content_block_delta\ndata: \{"type":"content_block_delta","delta":\{"type":"'
        rb'(?:text_delta","text|thinking_delta","thinking|input_json_delta","partial_json)":"'
        rb'((?:[^"\\\n]|\\.)*)"\},"index":\d+\}\n\n'
    )
    _stopped = False

    def whole(self, body: bytes) -> bytes:
        if (message := read_as(_Message, body)) and message.type == "message":
            self.reply_state.reply_id = message.id
            self._record(message, message.stop_reason)
        return body

    def close(self) -> bytes:
        stopped, self._stopped = self._stopped, True
        return b"" if stopped or self.reply_state.error_status else _STOP

    def fail(self, error: ApiError) -> bytes:
        return b"event: error\n" + event_of(error.body(anthropic=True))

    def read(self, payload: bytes) -> Reading:
        message = read_as(_Message, payload) or _Message()
        if message.error is not None:
            return Reading(BlockStep.ERROR)
        if (block := message.content_block) and block.type in _KINDS:
            return Reading(BlockStep.OPEN, Block(_KINDS[block.type], block.name))
        if message.type == "content_block_delta":
            kind = str(message.delta.get("type"))
            if isinstance(text := message.delta.get(TEXTS.get(kind, "")), str):
                return Reading(BlockStep.DELTA, text=text)
            return Reading(BlockStep.CLOSE if kind == "signature_delta" else BlockStep.OTHER)
        return Reading(_STEPS.get(message.type, BlockStep.OTHER))

    def _record_head(self, payload: bytes) -> None:
        if not self.has_head and (message := read_as(_Message, payload)) and message.message:
            self.reply_state.reply_id = message.message.id

    def _end(self, step: BlockStep, event: bytes, payload: bytes) -> bytes:
        message = read_as(_Message, payload) or _Message()
        if message.error is not None:
            if (status := _STATUSES.get(str(message.error.get("type")), 500)) >= 500:
                raise ErrorReply(Reply(status, [JSON_TYPE], payload))
            self.reply_state.error_status, self.reply_state.error_event = status, payload
        elif message.type == "message_delta":
            self._record(message, message.delta.get("stop_reason"))
        elif self.complete:
            self._stopped = True
        else:
            raise Broken("The engine ended its stream with no stop reason.")
        return self._release(event)

    def _record(self, message: _Message, stop_reason: object) -> None:
        usage = message.usage
        if not isinstance(stop_reason, str) or (usage and usage.output_tokens == 0):
            self.record_abort()  # Nothing else shows it.
        reply_state = self.reply_state
        reply_state.finish_reasons[0] = "abort" if self.aborted else str(stop_reason)
        if usage:
            reply_state.cached_tokens = usage.cache_read_input_tokens
            parts = (
                usage.input_tokens,
                usage.cache_creation_input_tokens,
                reply_state.cached_tokens,
            )
            reply_state.prompt_tokens, reply_state.output_tokens = (
                sum(filter(None, parts)),
                usage.output_tokens,
            )

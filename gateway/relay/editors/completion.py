"""Edits a chat or completion reply: undoes our additions, and notes ids, usage and its end."""

import re
from collections import deque
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from prefixgate.gateway.body import dumps
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.relay.chunks import Chunk, Lifted, read_as
from prefixgate.gateway.relay.editors.additions import Additions
from prefixgate.gateway.relay.editors.base import Editor
from prefixgate.gateway.relay.failures import JSON_TYPE, Broken, Failed, Reply
from prefixgate.gateway.relay.notes import count_ids
from prefixgate.gateway.relay.sse import DONE, Framer, data_of, event_of

# How vLLM spells the end of an ordinary delta, before and after its array of ids.
_CHAT_IDS = b'"finish_reason":null,"token_ids":'
_COMPLETION_IDS = b'"finish_reason":null,"stop_reason":null,"prompt_token_ids":null,"token_ids":'
_AFTER_IDS = (
    b'}],"kv_transfer_params":null}\n\n',
    b',"weight_versions":null}],"kv_transfer_params":null}\n\n',
    b"}]}\n\n",  # Before vLLM 0.35.
)
_CHAT_ENDS, _COMPLETION_ENDS = (
    (before + b"[", {after: before + b"null" + after for after in _AFTER_IDS})
    for before in (_CHAT_IDS, _COMPLETION_IDS)
)
_EMPTY_DELTA = b'"delta":{},"logprobs":null,'
_NEWLINE = ord("\n")  # `in` is several times quicker with a number than with bytes.

_HAS_LOGPROBS = re.compile(rb'"logprobs"\s*:\s*\{')
_LATEST_EVENTS = 5  # Enough to reach back past a character of four tokens.
_ABORTED = "aborted the request"
_finish_reason = attrgetter("finish_reason")


class CompletionEditor(Editor):
    """After a failover the same editor carries on, so the stream stays one."""

    def __init__(self, additions: Additions, *, chat: bool, prompts: int, n: int) -> None:
        super().__init__()
        self.added = additions.fields
        self.first: Chunk | None = None  # It has the reply's id and time.
        self.plain = True  # All output has been content, with its ids.
        self.latest: deque[bytes] = deque(maxlen=_LATEST_EVENTS)
        self.silent_ids = 0  # At the end of the output: a parser is holding their text back.
        self.additions = additions
        self._strips_ids = additions.ids
        self._between_events = True
        self._chat = chat
        self._n = n
        self.choices = prompts * n
        self._rewrite: Callable[[bytes], bytes] | None = None
        self._held = b""  # A finish chunk that waits for the fingerprint.
        self._usage_seen = self._done = False
        self._marker, self._nulled_ends = _CHAT_ENDS if chat else _COMPLETION_ENDS
        self._output: bytearray | None = None  # Set while deltas may take the short way.

    @property
    def complete(self) -> bool:
        """`[DONE]` proves nothing: an aborted stream has one too."""
        notes = self.notes
        return len(notes.finish_reasons) >= self.choices or notes.error_status is not None

    def whole(self, body: bytes) -> bytes:
        lifted = Lifted(body)
        if chunk := read_as(Chunk, lifted.numbered()):
            if _aborted(chunk):
                raise Broken(_ABORTED)
            self._note(chunk, lifted.arrays)
        return lifted.nulled() if self.additions.ids else body

    def feed(self, data: bytes) -> bytes:
        if edited := self.quickly(data):
            return edited
        self._between_events = True
        edited = b"".join([self.quickly(e) or self._event(e) for e in self._framer.feed(data)])
        self._between_events = not self._framer.pending
        return edited

    def quickly(self, data: bytes) -> bytes | None:
        """The short way, for exactly one ordinary delta: nearly all of a stream's events."""
        output = self._output
        if output is None or self.failure or not self._between_events:
            return None
        head, _, ids = data.partition(self._marker)
        ids, _, end = ids.partition(b"]")
        nulled = self._nulled_ends.get(end)
        if nulled is None or _NEWLINE in head or head.endswith(_EMPTY_DELTA):
            return None
        if ids:
            output += b"," + ids
        self.notes.events += 1
        self.latest.append(data)
        return head + nulled if self._strips_ids else data

    def close(self) -> bytes:
        if self._done:
            return b""
        ending = self._release()
        prompt = self.notes.prompt_ids.get(0)
        if self.additions.client_usage and not self._usage_seen and prompt and self.choices == 1:
            sizes = count_ids(prompt), self.notes.output_count(range(1)) or 0
            usage = {"prompt_tokens": sizes[0], "total_tokens": sum(sizes)}
            ending += self._compose([], usage={**usage, "completion_tokens": sizes[1]})
        return ending + DONE

    def out_of_tokens(self) -> bytes:
        """Finishes a broken stream that had used up its budget."""
        text = {"delta": {"content": ""}} if self._chat else {"text": ""}
        self.notes.finish_reasons[0] = "length"
        finish = {"index": 0, **text, "logprobs": None, "finish_reason": "length"}
        return self._compose([finish]) + self.close()

    def fail(self, error: ApiError) -> bytes:
        return self._release() + event_of(error.body()) + DONE

    def carry_on(self, rewrite: Callable[[bytes], bytes]) -> None:
        """Further events come from another replica; `rewrite` makes them fit this stream."""
        self.failure, self._output = None, None
        self._framer, self._between_events = Framer(), True
        self._rewrite = rewrite

    def _edit(self, event: bytes) -> bytes:
        if self._done:
            return b""
        if self._rewrite:
            event = self._rewrite(event)
        lifted = Lifted(event)
        payload = data_of(lifted.numbered())
        if payload is None:  # A comment is no reason to give up the free retry.
            return event if self.notes.events else b""
        if payload == b"[DONE]":
            if not self.complete:
                raise Broken("ended its stream with no finish reason")
            self._done, self._output = True, None
            return self._release() + event
        chunk = read_as(Chunk, payload)
        if chunk:
            self._check(chunk, payload)
            self._note(chunk, lifted.arrays)
        self.notes.events += 1
        self.latest.append(event)
        event = lifted.nulled() if self.additions.ids else event
        return self._undo(chunk, event) if chunk else self._release() + event

    def _check(self, chunk: Chunk, payload: bytes) -> None:
        if _aborted(chunk):
            raise Broken(_ABORTED)
        if chunk.error is not None:
            code = chunk.error.get("code") if isinstance(chunk.error, dict) else None
            status = code if isinstance(code, int) and 400 <= code < 600 else 500
            if status >= 500:
                raise Failed(Reply(status, [JSON_TYPE], payload))
            self.notes.error_status = status

    def _undo(self, chunk: Chunk, event: bytes) -> bytes:
        if not chunk.choices:
            self._usage_seen |= chunk.usage is not None
            if chunk.usage and self.additions.usage:
                return self._release(chunk.system_fingerprint)
            return self._release() + event
        earlier, choice = self._release(), chunk.choices[0]
        if choice.finish_reason:
            self._output = None
            if self.additions.usage and chunk.system_fingerprint is None:
                self._held = event
                return earlier
            return earlier + event
        if choice.delta:
            self.plain &= not any(
                value for name, value in choice.delta.items() if name not in ("role", "content")
            )
        # What follows a silence goes the long way, since it may be the start of reasoning.
        quick = self.choices == 1 and not (self._rewrite or self.complete or self.silent_ids)
        self._output = self.notes.output.get(0) if quick else None
        # While a parser holds text back, vLLM sends chunks that are there only to carry ids.
        if self.additions.ids and choice.delta == {} and not _HAS_LOGPROBS.search(event):
            return earlier
        return earlier + event

    def _note(self, chunk: Chunk, arrays: list[bytes]) -> None:
        notes = self.notes
        self.first = self.first or chunk
        if (ids := _array(arrays, chunk.prompt_token_ids)) is not None:
            notes.prompt_ids.setdefault(0, ids)
        for choice in chunk.choices:
            if (ids := _array(arrays, choice.prompt_token_ids)) is not None:
                notes.prompt_ids.setdefault(choice.index // self._n, ids)
            if (ids := _array(arrays, choice.token_ids)) is not None:
                notes.add_output(choice.index, ids)
                self.silent_ids = self.silent_ids + count_ids(ids) if choice.delta == {} else 0
            elif choice.delta and choice.delta.get("content"):
                self.plain = False
            if choice.finish_reason:
                notes.finish_reasons[choice.index] = choice.finish_reason
        if usage := chunk.usage:
            notes.prompt_tokens, notes.output_tokens = usage.prompt_tokens, usage.completion_tokens
            if usage.prompt_tokens_details:
                notes.cached_tokens = usage.prompt_tokens_details.cached_tokens
        notes.timings = chunk.metrics or notes.timings

    def _release(self, fingerprint: Any = None) -> bytes:
        held, self._held = self._held, b""
        if not held or fingerprint is None:
            return held
        at = held.rfind(b',"kv_transfer_params":')  # It is the last member, since vLLM 0.35.
        at = held.rindex(b"}") if at < 0 else at
        return b'%b,"system_fingerprint":%b%b' % (held[:at], dumps(fingerprint), held[at:])

    def _compose(self, choices: list[Any], **more: Any) -> bytes:
        first = self.first or Chunk()
        identity = {name: getattr(first, name) for name in ("id", "object", "created", "model")}
        return event_of(dumps({**identity, "choices": choices, **more}))


def _aborted(chunk: Chunk) -> bool:
    return "abort" in map(_finish_reason, chunk.choices)


def _array(arrays: list[bytes], number: int | None) -> bytes | None:
    return arrays[number] if number is not None and 0 <= number < len(arrays) else None

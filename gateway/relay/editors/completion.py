"""Edits a chat or completion reply: undoes our additions, and notes ids, usage and its end."""

import re
from collections import defaultdict
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import msgspec
from msgspec import Struct

from prefixgate.gateway.body import dumps
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.relay.editors.sent import (
    CONTENT,
    Checkpoint,
    SentOutput,
    pieces_of,
    unescape,
)
from prefixgate.gateway.relay.upstream.chunks import (
    Choice,
    Chunk,
    Lifted,
    count_ids,
    count_output,
    read_as,
)
from prefixgate.gateway.relay.upstream.editor import Editor, status_of
from prefixgate.gateway.relay.upstream.errors import JSON_TYPE, Broken, ErrorReply, Reply
from prefixgate.gateway.relay.upstream.sse import DONE, data_of, event_of

# A delta that adds one text. Those that follow it mostly differ only in that text and their ids.
_SHAPE = re.compile(
    rb'"(?:content|reasoning|arguments|text)":"(?P<text>[^"\\]*(?:\\.[^"\\]*)*)'
    rb'(?:(?P<logprobs>"[}\]]*,"logprobs":\{).*|(?="))'
    rb'(?P<marker>(?(logprobs)"finish_reason":).*"token_ids":)\[[\d,]+\](?P<end>.*\n\n)\Z'
)
_QUOTE, _NEWLINE = b'"\n'  # `in` is several times quicker with a number than with bytes.
_NEXT_MEMBER = b',"'  # No text holds this, since its quotes are escaped.
_HAS_LOGPROBS = re.compile(rb'"logprobs"\s*:\s*\{')
_WEIGHT_SPANS = re.compile(
    rb'(?<="weight_versions":)\[(?:\{"version":"(?:[^"\\]|\\.)*"[^{}]*\},?)*\]'
)
_finish_reason = attrgetter("finish_reason")
_IDENTITY, _TOKENS_IDENTITY = ("id", "object", "created", "model"), ("request_id", "output_mode")


class Additions(Struct, frozen=True):
    """What the gateway adds to a chat or completion request, to learn its ids and cached tokens."""

    fields: dict[str, Any]
    ids: bool  # We asked for ids and the client did not, so they come out of the reply.
    usage: bool  # The same, for a stream's usage chunk.
    client_usage: bool  # The client asked for that chunk itself.
    spans: bool = False  # We asked for the spans of the weights' versions, and the client did not.


NOTHING_ADDED = Additions({}, ids=False, usage=False, client_usage=False)


def plan_additions(
    fields: Mapping[str, Any],
    *,
    chat: bool,
    choices: int,
    tokens: bool = False,
    spans: bool = False,
) -> Additions:
    """A value that is neither absent nor false is left for the engine to read or refuse.

    With `tokens`, the route gives ids and spans unasked. With `spans`, the weights may change.
    """
    added: dict[str, Any] = {}
    # Asking a completion for ids empties the text that it echoes.
    lacks_ids = not tokens and _unset(fields.get("return_token_ids"))
    if lacks_ids and (chat or _unset(fields.get("echo"))):
        added["return_token_ids"] = True
    if spans := spans and not tokens and _unset(fields.get("return_weight_versions")):
        added["return_weight_versions"] = True

    # Asking for usage moves the fingerprint from each finish chunk to the usage chunk. Putting it
    # back means holding a finish chunk until then, which only the last choice can afford.
    options = fields.get("stream_options")
    options = {} if options is None else options
    single_stream = fields.get("stream") is True and choices == 1
    if single_stream and isinstance(options, dict) and _unset(options.get("include_usage")):
        added["stream_options"] = {**options, "include_usage": True}
        added["stream_options"].pop("continuous_usage_stats", None)  # Idle until now.
    asked = isinstance(options, dict) and bool(options.get("include_usage"))
    return Additions(added, "return_token_ids" in added, "stream_options" in added, asked, spans)


def _unset(value: Any) -> bool:
    return value is None or value is False


class CompletionEditor(Editor):
    """Edits a chat or a completion. It carries on after a failover, so the stream stays one."""

    # The shape of the deltas that take the short way, and where their texts and ids are kept.
    _start = _logprobs = _nulled_end = b""
    _marker = b"\n"
    _end: bytes | None = None  # None while no delta may.
    _text: bytearray
    _output: bytearray

    def __init__(
        self, additions: Additions, *, chat: bool, prompts: int, n: int, tokens: bool = False
    ) -> None:
        """`tokens` means that the reply is one of /inference/v1/generate."""
        super().__init__()
        self._tokens = tokens
        self.added = additions.fields
        self.first: Chunk | None = None  # It has the reply's id and time.
        self.additions = additions
        self.n, self.choices = n, prompts * n
        self.usage_seen = False
        self._said: defaultdict[int, SentOutput] = defaultdict(SentOutput)
        self._strips_ids, self._strips_usage = additions.ids, additions.usage
        self._between_events = True
        self._chat = chat
        self._held = b""  # A finish chunk that waits for the fingerprint.
        self._done = False

    @property
    def complete(self) -> bool:
        """`[DONE]` proves nothing: an aborted stream has one too."""
        reply_state = self.reply_state
        return (
            len(reply_state.finish_reasons) >= self.choices or reply_state.error_status is not None
        )

    def whole(self, body: bytes) -> bytes:
        lifted = Lifted(body)
        if chunk := read_as(Chunk, lifted.numbered()):
            if _aborted(chunk):
                self.record_abort()
            self._record(chunk, lifted.arrays)
        return self._without_spans(lifted.nulled() if self._strips_ids else body)

    def feed(self, data: bytes) -> bytes:
        if edited := self.quickly(data):
            return edited
        self._between_events = True
        edited = b"".join([self.quickly(e) or self._event(e) for e in self._framer.feed(data)])
        self._between_events = not self._framer.pending
        return edited

    def quickly(self, data: bytes) -> bytes | None:
        """The short way, for exactly one ordinary delta: nearly all of a stream's events."""
        head, _, ids = data.rpartition(self._marker)
        ids, _, end = ids.partition(b"]")
        if end != self._end or ids == b"[" or not self._between_events:
            return None
        text = head.removeprefix(self._start)
        if not text or _QUOTE in text or _NEWLINE in text:
            if self._logprobs:
                text = text.partition(self._logprobs)[0]
            if _NEXT_MEMBER in text or _NEWLINE in head or not head.startswith(self._start):
                return None
            if not text:
                self._said[0].hush(len(self._output))
        self._text += text
        self._output += ids
        self.reply_state.events += 1
        return head + self._nulled_end if self._strips_ids else data

    def close(self) -> bytes:
        if self._done:
            return b""
        self._done, ending = True, self._release()
        if self.additions.client_usage and not self.usage_seen and self.reply_state.prompt_ids:
            ending += self._compose([], usage=self.usage())
        return ending + DONE

    def fail(self, error: ApiError) -> bytes:
        return self._release() + event_of(error.body()) + DONE

    def carry_on(self) -> None:
        super().carry_on()
        self._end, self._between_events = None, True

    def checkpoint(self) -> list[Checkpoint]:
        """Return what each choice has sent. Raises ValueError if that cannot be read."""
        prompts = {i: _ids(array) for i, array in self.reply_state.prompt_ids.items()}
        return [self._checkpoint(i, prompts.get(i // self.n)) for i in range(self.choices)]

    def rewind(self, index: int, kept: int) -> None:
        """Forgets a choice's later ids, which will be generated again."""
        output = self.reply_state.output.get(index, bytearray())
        for _ in range(count_output(output) - kept):
            del output[max(output.rfind(b"["), output.rfind(b",", max(len(output) - 32, 0))) :]
        self._said[index].rewind(len(output))

    def usage(self) -> dict[str, int]:
        """Counted from the ids."""
        prompt = sum(map(count_ids, self.reply_state.prompt_ids.values()))
        output = sum(map(count_output, self.reply_state.output.values()))
        return {
            "prompt_tokens": prompt,
            "total_tokens": prompt + output,
            "completion_tokens": output,
        }

    def reasoning_tokens(self) -> int:
        outputs = self.reply_state.output.items()
        return sum(self._said[index].reasoning_tokens(output) for index, output in outputs)

    def out_of_tokens(self, index: int, text: str) -> bytes:
        """An event, to be fed, that ends a choice which had used up its budget when it broke."""
        return self._ending(index, text, "length")

    def aborted_ending(self) -> bytes:
        """Events, to be fed, that end the choices which are still open."""
        open_ = (
            index for index in range(self.choices) if index not in self.reply_state.finish_reasons
        )
        return b"".join(self._ending(index, "", "abort") for index in open_)

    def _ending(self, index: int, text: str, reason: str) -> bytes:
        said: dict[str, Any] = {"delta": {CONTENT: text}} if self._chat else {"text": text}
        if self._tokens:
            has_text = self.first and self.first.output_mode == "text"
            said = {"token_ids": [], **(said if has_text else {})}
        return self._compose([{"index": index, **said, "logprobs": None, "finish_reason": reason}])

    def _checkpoint(self, index: int, prompt: list[int] | None) -> Checkpoint:
        begun = index in self._said
        said, output = (
            self._said.get(index) or SentOutput(),
            self.reply_state.output.get(index, bytearray()),
        )
        chunks = [_ids(b"[" + ids + b"]") for ids in output.split(b"[")[1:]]
        return Checkpoint(
            index,
            prompt,
            chunks if said.has_ids else None,
            count_output(output[said.spoken_to(len(output)) :]),
            {field: unescape(text) for field, text in said.texts.items()},
            dict(said.calls),
            said.phase,
            begun,
            finished=index in self.reply_state.finish_reasons,
        )

    def _edit(self, event: bytes) -> bytes:
        if self._done:
            return b""
        lifted = Lifted(event)
        payload = data_of(lifted.numbered())
        if payload is None:  # A comment is no reason to give up the free retry.
            return event if self.reply_state.events else b""
        end, self._end = self._end, None
        if payload == b"[DONE]":
            if not self.complete:
                raise Broken("The engine ended its stream with no finish reason.")
            self._done = True
            return self._release() + event
        chunk = read_as(Chunk, payload)
        if chunk:
            self._check(chunk, payload)
            pieces = sum(map(self._handle, chunk.choices))
            self._record(chunk, lifted.arrays)
            if self.choices == 1 and not (self.complete or chunk.usage):
                if pieces == 1 and len(lifted.arrays) == 1 and chunk.choices[0].token_ids == 0:
                    self._learn(event)
                elif not pieces:
                    self._end = end
        self.reply_state.events += 1
        event = self._without_spans(lifted.nulled() if self._strips_ids else event)
        return self._undo(chunk, event) if chunk else self._release() + event

    def _without_spans(self, text: bytes) -> bytes:
        has_ours = self.additions.spans and self.reply_state.weight_spans is not None
        return _WEIGHT_SPANS.sub(b"null", text) if has_ours else text

    def _check(self, chunk: Chunk, payload: bytes) -> None:
        if _aborted(chunk):
            self.record_abort()
        if chunk.error is not None:
            if (status := status_of(chunk.error)) >= 500:
                raise ErrorReply(Reply(status, [JSON_TYPE], payload))
            self.reply_state.error_status, self.reply_state.error_event = status, payload

    def _handle(self, choice: Choice) -> int:
        """Notes what the choice says, and counts its pieces."""
        said, position = (
            self._said[choice.index],
            len(self.reply_state.output.get(choice.index, b"")),
        )
        if pieces := pieces_of(choice.delta or {CONTENT: choice.text}):
            said.add(pieces, position)
            said.has_ids &= choice.token_ids is not None
        else:
            said.hush(position)
        return len(pieces)

    def _learn(self, event: bytes) -> None:
        said, shape = self._said.get(0), _SHAPE.search(event, event.find(b'"choices"'))
        if shape and said and said.phase is not None and 0 in self.reply_state.output:
            self._start = event[: shape.start("text")]
            _, self._logprobs, self._marker, self._end = shape.groups(b"")
            self._nulled_end = self._marker + b"null" + self._end
            self._text, self._output = said.texts[said.phase], self.reply_state.output[0]

    def _undo(self, chunk: Chunk, event: bytes) -> bytes:
        if not chunk.choices:
            self.usage_seen |= chunk.usage is not None
            if chunk.usage and self._strips_usage:
                return self._release(chunk.system_fingerprint)
            return self._release() + event
        if chunk.usage:  # We did not ask for that: the engine gives usage to all its clients.
            self._strips_usage = False
        earlier, choice = self._release(), chunk.choices[0]
        if choice.finish_reason:
            if self._strips_usage and chunk.system_fingerprint is None:
                self._held = event
                return earlier
            return earlier + event
        # While a parser holds text back, vLLM sends chunks that are there only to carry ids.
        if self._strips_ids and choice.delta == {} and not _HAS_LOGPROBS.search(event):
            return earlier
        return earlier + event

    def _record(self, chunk: Chunk, arrays: list[bytes]) -> None:
        reply_state = self.reply_state
        self.first = self.first or chunk
        reply_state.reply_id = self.first.id or self.first.request_id
        if (ids := _array(arrays, chunk.prompt_token_ids)) is not None:
            reply_state.prompt_ids.setdefault(0, ids)
        for choice in chunk.choices:
            if (ids := _array(arrays, choice.prompt_token_ids)) is not None:
                reply_state.prompt_ids.setdefault(choice.index // self.n, ids)
            if (ids := _array(arrays, choice.token_ids)) is not None:
                reply_state.add_output(choice.index, ids)
            if choice.finish_reason:
                reply_state.finish_reasons[choice.index] = choice.finish_reason
            if choice.weight_versions is not None:
                reply_state.weight_spans = reply_state.weight_spans or {}
                reply_state.weight_spans[choice.index] = choice.weight_versions
        if usage := chunk.usage:
            reply_state.prompt_tokens, reply_state.output_tokens = (
                usage.prompt_tokens,
                usage.completion_tokens,
            )
            if usage.prompt_tokens_details:
                reply_state.cached_tokens = usage.prompt_tokens_details.cached_tokens
        reply_state.timings = chunk.metrics or reply_state.timings

    def _release(self, fingerprint: Any = None) -> bytes:
        held, self._held = self._held, b""
        if not held or fingerprint is None:
            return held
        at = held.rfind(b',"kv_transfer_params":')  # It is the last member, since vLLM 0.35.
        at = held.rindex(b"}") if at < 0 else at
        return b'%b,"system_fingerprint":%b%b' % (held[:at], dumps(fingerprint), held[at:])

    def _compose(self, choices: list[Any], **more: Any) -> bytes:
        first = self.first or Chunk()
        names = _TOKENS_IDENTITY if self._tokens else _IDENTITY
        identity = {name: getattr(first, name) for name in names}
        return event_of(dumps({**identity, "choices": choices, **more}))


def _aborted(chunk: Chunk) -> bool:
    return "abort" in map(_finish_reason, chunk.choices)


def _array(arrays: list[bytes], number: int | None) -> bytes | None:
    return arrays[number] if number is not None and 0 <= number < len(arrays) else None


def _ids(array: bytes) -> list[int]:
    return msgspec.json.decode(array, type=list[int])

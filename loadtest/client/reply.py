"""One chat request's body, and the measurements taken from its reply. No I/O."""

from dataclasses import dataclass, field
from hashlib import shake_128
from typing import Any

import msgspec
from msgspec import Struct

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
_QUOTED = 200  # Characters of an error that are kept.

Message = dict[str, str]

# Each is one token, after a space, in the simulated engine's tokenizer and in the common ones.
_TEXT = (
    "the of to be in on and it you is for that with no as was we are or do this at have not from "
    "by they so but all can some up one will out if has use how what when more them its who time "
    "like then go new had any know now make may just our help two over work way see many good well "
    "long need here want day own read next take last find give down move call why life look high "
    "show say come set keep end word far turn name line hand old few open ask case fact try form "
    "home let best run add big man act week"
)
_WORDS = [f" {word}" for word in _TEXT.split()]
_WORD_OF_BYTE = [_WORDS[byte % len(_WORDS)] for byte in range(256)]


class ReplyError(Exception):
    """The request failed. The message says how."""


class _Text(Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(Struct):
    delta: _Text | None = None
    message: _Text | None = None
    text: str | None = None
    finish_reason: str | None = None


class _Details(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _Details | None = None


class _Event(Struct):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: Any = None


class _Card(Struct):
    id: str


class _Models(Struct):
    data: list[_Card]


_decode_event = msgspec.json.Decoder(_Event).decode


def chat_body(model: str, messages: list[Message], output_tokens: int, streamed: bool) -> bytes:
    return body_of(model, {"messages": messages}, output_tokens, streamed)


def body_of(model: str, prompt: dict[str, Any], output_tokens: int, streamed: bool) -> bytes:
    """Ask for exactly this many tokens, unless the fields of `prompt` let the reply end sooner."""
    body = {"model": model, "ignore_eos": True, **prompt, "max_tokens": output_tokens}
    if streamed:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    return msgspec.json.encode(body)


def headers_for(api_key: str | None) -> dict[str, str]:
    key = {"authorization": f"Bearer {api_key}"} if api_key else {}
    return {"content-type": "application/json", **key}


def check_status(status: int, body: bytes) -> None:
    if status != 200:
        raise ReplyError(f"HTTP {status}: {body[:_QUOTED].decode(errors='replace')}")


def first_model(listing: bytes) -> str:
    """From the reply of /v1/models."""
    try:
        return msgspec.json.decode(listing, type=_Models).data[0].id
    except (msgspec.DecodeError, IndexError) as error:
        raise ReplyError("/v1/models lists no model") from error


@dataclass(slots=True)
class MeasuredReply:
    """Give it the body with `feed`, then call `end`. Both raise ReplyError."""

    streamed: bool
    sent_at: float
    text: str = ""
    prompt_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int | None = None  # None if the engine does not say.
    first_token_s: float | None = None  # None unless streamed.
    total_s: float = 0.0
    _finish_reason: str | None = None
    _done: bool = False
    _unread: bytearray = field(default_factory=bytearray)

    @property
    def per_token_s(self) -> float | None:
        if self.first_token_s is None or self.output_tokens < 2:
            return None
        return (self.total_s - self.first_token_s) / (self.output_tokens - 1)

    def feed(self, data: bytes, now: float) -> None:
        self._unread += data
        if not self.streamed:
            return
        *lines, self._unread = self._unread.split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                self._take(line[5:].strip(), now)

    def end(self, now: float) -> None:
        self.total_s = now - self.sent_at
        if not self.streamed:
            self._take(self._unread, now)
        elif not self._done:
            raise ReplyError("the stream ended without [DONE]")
        if self._finish_reason in (None, "abort", "error"):
            raise ReplyError(f"the reply is not whole: finish_reason is {self._finish_reason}")

    def _take(self, data: bytearray, now: float) -> None:
        if data == b"[DONE]":
            self._done = True
            return
        try:
            event = _decode_event(data)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise ReplyError(f"not a chat reply: {error}") from error
        if event.error is not None:
            raise ReplyError(f"error inside the reply: {str(event.error)[:_QUOTED]}")
        for choice in event.choices:
            part = choice.delta or choice.message or _Text(choice.text)
            self.text += part.content or ""
            self._finish_reason = choice.finish_reason or self._finish_reason
            # A chunk with the role alone can come before any token does.
            token = part.content or part.reasoning or part.reasoning_content or choice.finish_reason
            if token and self.streamed and self.first_token_s is None:
                self.first_token_s = now - self.sent_at
        if usage := event.usage:
            self.prompt_tokens, self.output_tokens = usage.prompt_tokens, usage.completion_tokens
            if details := usage.prompt_tokens_details:
                self.cached_tokens = details.cached_tokens


# Made-up prompts of a known length.


def words(seed: object, tokens: int) -> str:
    """The same for the same seed, and a shorter text is a prefix of a longer one."""
    return "".join(map(_WORD_OF_BYTE.__getitem__, shake_128(str(seed).encode()).digest(tokens)))

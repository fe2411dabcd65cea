"""Reads a chat or completion reply, or one chunk of it, without parsing its arrays of ids."""

import re
from typing import Any, TypeVar

from msgspec import Struct, field

from prefixgate.gateway.body import decode
from prefixgate.gateway.records.record import WeightSpan

_Shape = TypeVar("_Shape")

_ARRAY = re.compile(rb'(?:(?<=")|(?<="prompt_))token_ids"\s*:\s*(?=\[[\s\d\]])')


class Details(Struct, gc=False):
    cached_tokens: int | None = None


class Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: Details | None = None


class Drafts(Struct, gc=False):
    num_accepted_draft_tokens: int = 0


class Timings(Struct, gc=False):
    queue_time_ms: float | None = None
    time_to_first_token_ms: float | None = None
    mean_itl_ms: float | None = None
    speculative_decoding: Drafts | None = None


class Choice(Struct, gc=False):
    index: int = 0
    delta: dict[str, Any] | None = None
    text: Any = None
    finish_reason: str | None = None
    token_ids: int | None = None  # These two are positions in `Lifted.arrays`.
    prompt_token_ids: int | None = None
    weight_versions: list[WeightSpan] | None = None


class Chunk(Struct, gc=False):
    id: Any = None
    request_id: Any = None  # /inference/v1/generate has this in the place of `id`.
    output_mode: Any = None  # And this in the place of `object`.
    object: Any = None
    created: Any = None
    model: Any = None
    choices: list[Choice] = []
    prompt_token_ids: int | None = None
    usage: Usage | None = None
    metrics: Timings | None = None
    system_fingerprint: Any = None
    error: Any = None


class Lifted:
    """JSON with its arrays of ids cut out. A prompt's ids can be most of a reply."""

    __slots__ = ("_around", "arrays")

    def __init__(self, text: bytes) -> None:
        self._around: list[bytes] = []
        self.arrays: list[bytes] = []
        start = position = 0
        # Quotes inside JSON strings are escaped, so generated text cannot pass for these keys.
        while (found := text.find(b'token_ids"', position)) >= 0:
            position = found + 1
            key = _ARRAY.match(text, found)
            if key and (end := text.find(b"]", begin := key.end()) + 1):
                self._around.append(text[start:begin])
                self.arrays.append(text[begin:end])
                start = position = end
        self._around.append(text[start:])

    def nulled(self) -> bytes:
        """Return the JSON as vLLM writes it when no ids were asked for."""
        return b"null".join(self._around)

    def numbered(self) -> bytes:
        """Return the JSON with each array replaced by its position in `arrays`."""
        around = self._around
        if len(around) == 3:  # Of one prompt and one choice.
            return b"%b0%b1%b" % (around[0], around[1], around[2])
        heads = map(b"%b%d".__mod__, zip(around, range(len(self.arrays)), strict=False))
        return b"".join([*heads, around[-1]])


def read_as(shape: type[_Shape], payload: bytes) -> _Shape | None:
    """Read JSON, or return None if it is not of that shape."""
    try:
        value: _Shape = decode(payload, shape)[0]
    except (ValueError, RecursionError):
        return None
    return value


class ReplyState(Struct):
    """What a reply has shown so far, for the scheduler, the token log and failover."""

    prompt_ids: dict[int, bytes] = field(default_factory=dict)  # JSON arrays, by prompt.
    # By choice. Each id follows a comma, or a `[` if it was the first of its chunk.
    output: dict[int, bytearray] = field(default_factory=dict)
    finish_reasons: dict[int, str] = field(default_factory=dict)  # By choice.
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    timings: Timings | None = None
    events: int = 0  # Of a stream; about one for each step, which drafts make several tokens.
    error_status: int | None = None  # Of a client's error that came inside a stream.
    error_event: bytes = b""  # Its JSON.
    reply_id: object = None  # As the client was given it.
    weight_spans: dict[int, list[WeightSpan]] | None = None  # By choice, if the engine gave them.

    def output_ids(self, choice: int) -> bytes | None:
        ids = self.output.get(choice)
        return None if ids is None else b"[" + ids[1:].replace(b"[", b",") + b"]"

    def add_output(self, choice: int, array: bytes) -> None:
        ids = self.output.setdefault(choice, bytearray())
        if items := array[1:-1].strip():
            ids += b"[" + items

    def output_count(self, choices: range) -> int | None:
        seen = [self.output[choice] for choice in choices if choice in self.output]
        return sum(map(count_output, seen)) if seen else None


def count_ids(array: bytes) -> int:
    return array.count(b",") + 1 if array[1:16].strip() != b"]" else 0


def count_output(ids: bytearray) -> int:
    return ids.count(b",") + ids.count(b"[")

"""One line of the token log. The format is a promise: fields may be added, never changed."""

import json
import re
from array import array
from collections.abc import Callable
from contextlib import suppress
from enum import StrEnum
from typing import Any, Literal, Protocol, TypeAlias

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from prefixgate.gateway.timespec import unix_time
from prefixgate.routing.prompt.hashing import Memo

NULL = Raw(b"null")
_QUOTED_INPUT = re.compile(r"(?:, )?(?:['\"]input['\"]: |input_value=).*", re.DOTALL)

IdsFrom = Literal["engine", "gateway", "client"]

Ids: TypeAlias = "array[int]"

_SLICE_BYTES, _SHARED_SLICE_BYTES = 1 << 18, 1 << 11
_decode_ids = msgspec.json.Decoder(list[int], strict=False).decode

CLIENT_LEFT = 499  # The status that logs give to a request whose client did not wait.


class Warn(StrEnum):
    """The warnings that a record can have. A gateway's refusal also adds the name of its cause."""

    ABORTED = "aborted"
    CACHE_SKIPPED = "cache_skipped"
    CANCELLED = "cancelled"
    DOUBLE_BOS = "double_bos"
    DOUBLE_BOS_FIXED = "double_bos_fixed"
    ENGINE_ERROR = "engine_error"
    FELL_BACK = "fell_back"
    IDS_UNAVAILABLE = "ids_unavailable"
    INCOMPLETE = "incomplete"
    LATE_SYSTEM = "late_system"
    LATE_SYSTEM_FIXED = "late_system_fixed"
    MISSING_BOS = "missing_bos"
    MIXED_WEIGHTS = "mixed_weights"
    NOT_TOKENIZED = "not_tokenized"
    PREEMPTED = "preempted"
    PREFILL_FAILED = "prefill_failed"
    RESUMED = "resumed"
    RESUMED_FROM_TEXT = "resumed_from_text"
    RETRIED = "retried"
    SAMPLED_OUT = "sampled_out"
    TOKENIZER_DRIFT = "tokenizer_drift"
    TURN_DRIFT = "turn_drift"
    TURN_NOT_EXACT = "turn_not_exact"
    UNREADABLE_PROMPT = "unreadable_prompt"
    USAGE_ESTIMATED = "usage_estimated"


_MEANINGS: dict[str, str] = {
    Warn.ABORTED: "It was aborted, by a pause or by its id.",
    Warn.CACHE_SKIPPED: (
        "It asks for the prompt's logprobs, so the engine computed all of the prompt."
    ),
    Warn.CANCELLED: "The client left before the reply had ended.",
    Warn.DOUBLE_BOS: (
        "The prompt begins with two BOS tokens. `tokens.double_bos: fix` prevents that."
    ),
    Warn.DOUBLE_BOS_FIXED: "The prompt had its own BOS token, so the engine was told to add none.",
    Warn.ENGINE_ERROR: "The error came from the engine, not from the gateway.",
    Warn.FELL_BACK: "The model that it asked for could not serve it in time, so a fallback did.",
    Warn.IDS_UNAVAILABLE: "The prompt's ids are not known.",
    Warn.INCOMPLETE: "The stream broke off after it had begun.",
    Warn.LATE_SYSTEM: (
        "The engine moved a late system message to the top, so the history was computed again. "
        "`tokens.late_system: fix` prevents that."
    ),
    Warn.LATE_SYSTEM_FIXED: "A late system message was kept in its place, as part of a user turn.",
    Warn.MISSING_BOS: "The prompt does not begin with the BOS token that this model expects.",
    Warn.MIXED_WEIGHTS: "The model's weights changed while it ran.",
    Warn.NOT_TOKENIZED: "The gateway could not tokenise the prompt, and routed it without its ids.",
    Warn.PREEMPTED: "It is background work, and gave way to an online request for a while.",
    Warn.PREFILL_FAILED: "It was served without its prefill replica.",
    Warn.RESUMED: "The stream went on at another replica.",
    Warn.RESUMED_FROM_TEXT: (
        "It went on from its text, so the output's ids may not be the model's."
    ),
    Warn.RETRIED: "It was sent again.",
    Warn.SAMPLED_OUT: "`token_log.sample` left its ids out.",
    Warn.TOKENIZER_DRIFT: "The gateway's tokenizer gave other ids than the engine's.",
    Warn.TURN_DRIFT: "The prompt lacks the ids that were sampled in the turn before it.",
    Warn.TURN_NOT_EXACT: "It does not go on from the ids of an earlier turn.",
    Warn.UNREADABLE_PROMPT: "The gateway could not read the prompt, and routed it by load alone.",
    Warn.USAGE_ESTIMATED: "The engine never reported its output, so usage counts an estimate.",
}


class DriftCause(StrEnum):
    """Why a prompt lacks the ids that were sampled in the turn before it."""

    TOKENIZED_OTHERWISE = "tokenized_otherwise"
    REASONING_STRIPPED = "reasoning_stripped"
    CALL_REWRITTEN = "call_rewritten"
    TEXT_CHANGED = "text_changed"
    UNKNOWN = "unknown"


DRIFT_IN_WORDS: dict[str, str] = {
    DriftCause.TOKENIZED_OTHERWISE: "The same text was tokenised into other ids than were sampled.",
    DriftCause.REASONING_STRIPPED: "The model's reasoning was stripped.",
    DriftCause.CALL_REWRITTEN: "The template wrote a tool call differently from the model.",
    DriftCause.TEXT_CHANGED: "The client or the chat template changed the text.",
}


class WeightSpan(Struct, frozen=True, gc=False):
    """The output tokens from `start` up to `end` were sampled with this version of the weights."""

    version: str
    start: int
    end: int


class TurnLink(Struct, frozen=True, kw_only=True):
    """The place of an exact turn in its sequence."""

    id: str
    sequence: str  # The `id` of the first turn that leads to it.
    follows: str | None = None  # The `id` of the turn that it goes on from.
    follows_choice: int = 0
    reused_tokens: int = 0  # So much of its prompt is that turn's prompt and that choice's output.
    forks: bool = False  # That turn is another named session's, whose sequence may end there.


class Output(Struct, frozen=True, kw_only=True):
    """What one choice sampled. A record has the same fields for its first choice."""

    output_token_ids: Raw = NULL
    output_logprobs: list[float] | None = None
    output_weights: list[WeightSpan] | None = None
    finish_reason: str | None = None


class CanaryDraw(Struct, frozen=True):
    """Whether a request that could have gone to this canary was chosen for it."""

    model: str
    chosen: bool


class TokenizerName(Struct, frozen=True):
    source: str  # Hub id or folder; "sim" for the simulated engine's embedded tokenizer.
    revision: str | None = None


class Record(Struct, kw_only=True):
    v: int = 1
    id: str  # Unique, which a client's request id need not be.
    time: str  # Of arrival, UTC, to the millisecond.
    request_id: str
    route: str
    model: str | None
    replica: str | None = None
    status: int
    prompt_index: int = 0  # The prompt's position in its request.
    prompt_token_ids: Raw = NULL  # A JSON array, copied from the reply without being parsed.
    ids_from: IdsFrom | None = None
    prompt_tokens: int | None = None
    expected_cached_tokens: int | None = None
    cached_tokens: int | None = None
    warnings: list[str] = []
    details: dict[str, Any] = {}  # More about a warning, under its name.
    decision: dict[str, Any] = {}
    tokenizer: TokenizerName | None = None
    adapter: str | None = None
    salt_digest: str | None = None
    media_digests: list[str] = []
    stream: bool = False
    output_tokens: int | None = None
    output_token_ids: Raw = NULL  # Of the prompt's first choice.
    finish_reason: str | None = None
    queue_ms: float | None = None
    first_token_ms: float | None = None
    total_ms: float | None = None
    attempts: int = 0
    replica_generation: int | None = None
    expected_tiers: dict[str, int] | None = None  # `expected_cached_tokens` by gpu, host and disk.
    key: str | None = None  # Its name.
    tenant: str | None = None
    weights: str | None = None  # Their version; several, with commas, if they changed meanwhile.
    rank: int | None = None  # Of `replica`, if it has several.
    prefill_replica: str | None = None  # The one that computed the prompt, if `replica` did not.
    prefill_rank: int | None = None
    error: str | None = None  # What the client was told.
    reply_id: str | None = None  # The `id` in the reply's body.
    custom_id: str | None = None  # A batch line's, or the `rid` of /generate.
    sent_ms: float | None = None  # From arrival until it went to the one that computed the prompt.
    emptied_at: float | None = None  # Unix time at which that one's cache was last empty.
    adapter_version: str | None = None  # A digest of the files of an adapter from the settings.
    session: str | None = None  # Named by the client or inferred. It is unique within `key`.
    cache_sizes: dict[str, int] | None = None  # Those of `replica`, in tokens by tier.
    tokens_per_step: float | None = None  # Only an engine that speculates may report this.
    in_time: bool | None = None  # Whether its request met the model's targets, if they apply.
    output_logprobs: list[float] | None = None  # An exact turn has one for each id of its output.
    output_weights: list[WeightSpan] | None = None
    other_choices: list[Output] | None = None  # Those after the first, where output ids are kept.
    turn: TurnLink | None = None
    asked_model: str | None = None  # It is set if another model served in that one's place.
    canary: CanaryDraw | None = None
    background: bool = False


def outputs_of(record: Record) -> list[Output]:
    """Return what each of a record's choices sampled."""
    first = Output(**{name: getattr(record, name) for name in Output.__struct_fields__})
    return [first, *(record.other_choices or ())]


def without_output(record: Record) -> Record:
    return replace(record, output_token_ids=NULL, output_logprobs=None, other_choices=None)


def without_input(error: str | None) -> str | None:
    """vLLM quotes a request that it cannot validate, prompt and all."""
    return error and _QUOTED_INPUT.sub("…", error)


class _Stored(Record, kw_only=True):
    """What a reader accepts: a line needs no more than the format's first fields."""

    id: str = ""


_encode_lines = msgspec.json.Encoder(enc_hook=repr).encode_lines
_decode = msgspec.json.Decoder(_Stored, strict=False).decode  # pandas writes 200 as 200.0.


def encode_line(record: Record) -> bytes:
    try:
        line = _encode_lines([record])
    except UnicodeEncodeError:
        line = _encode_lines([_well_formed(record)])
    # A line break can only be white space between raw ids.
    if line.find(b"\n", 0, -1) >= 0 or line.find(b"\r") >= 0:
        return line.translate(None, b"\r\n") + b"\n"
    return line


def decode_line(line: bytes) -> Record:
    """Raises ValueError, with the cause, for a line that is not a version 1 record."""
    try:
        record: Record = _decode(line)
    except msgspec.ValidationError as error:
        raise ValueError(f"not a record: {error}") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        record = _decode_leniently(line)
    if record.v != 1:
        raise ValueError(f"a version {record.v} record, which needs a newer prefixgate")
    record.id = record.id or record.request_id
    return record


def _decode_leniently(line: bytes) -> Record:
    """Read what other tools write and msgspec refuses: a BOM, half a surrogate pair, NaN.

    `body.decode` cannot serve here, because it can neither fill a `Raw` field nor repair a string.
    """
    if line.rstrip().endswith(b"}"):  # Parsing a long, torn line would only cost memory.
        with suppress(ValueError, msgspec.DecodeError, RecursionError):
            return _decode(_encode_lines([_well_formed(json.loads(line))]))
    raise ValueError("not a whole JSON record")


def _well_formed(value: Any) -> Any:
    """`value` with U+FFFD for each lone surrogate: many JSON readers refuse even its escape."""
    if isinstance(value, str):
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.asdict(value)
    if isinstance(value, dict):
        return {_well_formed(key): _well_formed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_well_formed(item) for item in value]
    return value


def unpack_ids(raw: msgspec.Raw | bytes) -> "Ids | None":
    """Return a JSON list of ids as a compact array, or None for anything else."""
    return _unpack(bytes(raw), _SLICE_BYTES, _parse_ids)


class PromptUnpacker:
    """Unpacks the prompts of a log, most of which begin like an earlier one.

    Prompts that begin alike are cut into the same slices, so each of those is parsed only once.
    """

    def __init__(self, max_bytes: int = 16 << 20) -> None:
        self._slices = Memo[Ids](max_bytes)

    def ids_of(self, record: Record) -> "Ids | None":
        return _unpack(bytes(record.prompt_token_ids), _SHARED_SLICE_BYTES, self._parse)

    def _parse(self, text: bytes) -> Ids:
        if (ids := self._slices.get(digest := xxh3_64_intdigest(text))) is None:
            ids = _parse_ids(text)
            self._slices.put(digest, ids, ids.itemsize * len(ids))
        return ids


def _unpack(text: bytes, slice_bytes: int, parse: Callable[[bytes], Ids]) -> "Ids | None":
    if not text.startswith(b"["):
        return None
    ids = array("I")
    start = 1
    try:
        while start:  # A slice at a time: as a list, ids take ten times the memory.
            comma = text.find(b",", start + slice_bytes)
            ids += parse(text[start:comma])
            start = comma + 1
    except (msgspec.DecodeError, OverflowError):
        return None
    return ids


def _parse_ids(text: bytes) -> Ids:
    ids = array("I")
    ids.fromlist(_decode_ids(b"[%b]" % text))
    return ids


def common_length(first: Ids, second: Ids, first_at: int = 0, second_at: int = 0) -> int:
    """Count the ids on which the two agree, from the given places on."""
    limit = min(len(first) - first_at, len(second) - second_at)
    length, step = 0, limit
    while step:
        a, b = first_at + length, second_at + length
        if first[a : a + step] == second[b : b + step]:
            length += step
            step = min(step, limit - length)
        else:
            step //= 2
    return length


def first_difference(first: Ids, second: Ids) -> int | None:
    """Return where the two first differ or where one ends, or None if they are equal."""
    return None if first == second else common_length(first, second)


class Ending(StrEnum):
    """How a request ended, in the few kinds that an operator tells apart."""

    SERVED = "served"
    RETRIED = "retried"  # Served, but not at its first attempt.
    LEFT = "left"
    REFUSED = "refused"  # With a 4xx, or with such an error inside its stream.
    FAILED = "failed"


class _Ended(Protocol):
    @property
    def status(self) -> int: ...
    @property
    def attempts(self) -> int: ...
    @property
    def error(self) -> str | None: ...


def ending_of(request: _Ended) -> Ending:
    if request.status >= 500:
        return Ending.FAILED
    if request.status == CLIENT_LEFT:
        return Ending.LEFT
    if request.status >= 400 or request.error:
        return Ending.REFUSED
    return Ending.RETRIED if request.attempts > 1 else Ending.SERVED


# The next functions give a request's events in Unix time. An unreadable arrival counts as 0.


def sent_at(record: Record) -> float:
    """Return when it went to the replica that computed its prompt. Old logs have only the wait."""
    return _after(record, _sent_ms(record))


def prefilled_by(record: Record) -> float:
    """A resumed stream's first token came from another replica, so only its end tells."""
    sent_ms, first_ms = _sent_ms(record), record.first_token_ms or 0
    return _after(record, first_ms if first_ms > sent_ms else max(sent_ms, record.total_ms or 0))


def ended_at(record: Record) -> float:
    return _after(record, record.total_ms or 0)


def _sent_ms(record: Record) -> float:
    return record.sent_ms or record.queue_ms or 0


def _after(record: Record, ms: float) -> float:
    return (unix_time(record.time) or 0) + ms / 1000


def in_words(warning: str, record: Record) -> str:
    """Explain one of a record's warnings, or return "" if the record's `error` says it all."""
    meaning = _MEANINGS.get(warning, "")
    match record.details.get(warning):
        case None | {"status": _}:
            return meaning
        case {"message": message}:
            return "" if message == record.error else str(message)
        case {"reason": reason}:
            return f"{meaning.removesuffix('.')}: {str(reason).removesuffix('.')}."
        case {"output_tokens": tokens}:
            return f"{meaning.removesuffix('.')} of {tokens} tokens."
        case {"position": position, "cause": cause}:
            where = f"{meaning.removesuffix('.')}, from token {position} on."
            return f"{where} {DRIFT_IN_WORDS.get(str(cause), '')}".rstrip()
        case {"position": position}:
            return f"{meaning.removesuffix('.')}, from token {position} on."
        case {"changed_after_tokens": tokens}:
            return f"{meaning.removesuffix('.')}, after this many tokens of output: {tokens}."
        case list(events):
            return " ".join([*map(str, events), meaning])
        case other:
            return f"{meaning} {json.dumps(other)}".lstrip()


def failure_of(record: Record) -> str | None:
    """What its client was told, if that was an error. Early releases noted less."""
    if record.error:
        return record.error
    if record.status < 400 and Warn.ENGINE_ERROR not in record.warnings:
        return None
    told = (in_words(warning, record) for warning in record.warnings)
    return next(filter(None, told), "No cause was recorded.")

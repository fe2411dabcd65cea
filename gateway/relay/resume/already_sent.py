"""What a client has had already, and a new stream must repeat before it may say anything new."""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from prefixgate.gateway.relay.editors.sent import CONTENT, Checkpoint, Field, Piece, stop_strings
from prefixgate.gateway.relay.resume.stream import (
    TAIL_IDS,
    UNFINISHED,
    Diverged,
    Stream,
    may_begin_stop,
)
from prefixgate.gateway.relay.upstream.errors import Unsupported

Json = dict[str, Any]

NOT_REPEATED = "The engine did not repeat what had been sent."

_MAX_STEPS_BACK = 32
MARKER_STARTS = frozenset("<[{")  # With one of these a parser's marker may begin.


class SentText:
    """A text that the client has had, and how much of it the new stream has repeated."""

    def __init__(self, text: str) -> None:
        self._text, self._repeated = text, 0

    def __bool__(self) -> bool:
        return self._repeated < len(self._text)

    def skip_repeated(self, text: str) -> str:
        """The part of `text` that is new."""
        due = self._text[self._repeated : self._repeated + len(text)]
        if not text.startswith(due):
            raise Diverged(NOT_REPEATED)
        self._repeated += len(due)
        return text[len(due) :]


class AlreadySent:
    """The ids, texts and calls that the client has had of one choice of a chat or a completion."""

    def __init__(
        self, ids: Iterable[int], texts: Mapping[Field, str], calls: Mapping[int, Piece]
    ) -> None:
        self._ids = deque(ids)
        self._texts = {field: SentText(text) for field, text in texts.items()}
        self._calls = dict(calls)  # Those that have not begun again.
        self._called = bool(calls)  # Then later deltas may name a call by another id.

    def skip_repeated(self, choice: Json) -> bool:
        """Takes out of `choice` what the client has had, and says whether anything is left."""
        if not (self._ids or self._called or self._has_unrepeated_text()):
            return True
        skipped = self._skip_ids(choice)
        if "delta" in choice:
            says = self._skip_in_delta(choice["delta"])
        elif says := bool(choice.get("text")):
            choice["text"] = self._skip_text(CONTENT, choice["text"])
            says = bool(choice["text"])
        ends = bool(choice.get("finish_reason"))
        if ((says or ends) and self._has_unrepeated_text()) or (ends and self._ids):
            raise Diverged(NOT_REPEATED)
        if says and choice.get("logprobs") and not (skipped or choice.get("token_ids")):
            raise Diverged("The engine sent logprobs that cannot be matched to the text.")
        return says or ends or bool(choice.get("token_ids"))

    def _has_unrepeated_text(self) -> bool:
        return bool(self._calls) or any(self._texts.values())

    def _skip_ids(self, choice: Json) -> int:
        ids = choice.get("token_ids") or []
        count = min(len(ids), len(self._ids))
        if ids[:count] != [self._ids.popleft() for _ in range(count)]:
            raise Diverged(NOT_REPEATED)
        for values in filter(None, (ids, *(choice.get("logprobs") or {}).values())):
            del values[:count]
        return count

    def _skip_in_delta(self, delta: Json) -> bool:
        calls = [call for call in delta.pop("tool_calls", None) or () if self._skip_in_call(call)]
        texts = {name: self._skip_text(name, text) for name, text in delta.items() if text}
        delta.clear()
        delta |= {name: text for name, text in texts.items() if text}
        delta |= {"tool_calls": calls} if calls else {}
        return bool(delta)

    def _skip_in_call(self, call: Json) -> bool:
        index, function = call["index"], call["function"]
        if index not in self._texts:
            return True
        if (begun := self._calls.pop(index, None)) and function.get("name") != begun.name:
            raise Diverged(NOT_REPEATED)
        arguments = self._skip_text(index, function.get("arguments") or "")
        call.clear()
        call |= {"index": index, "function": {"arguments": arguments}}
        return bool(arguments)

    def _skip_text(self, field: Field, text: str) -> str:
        unrepeated = self._texts.get(field)
        return unrepeated.skip_repeated(text) if unrepeated else text


@dataclass(slots=True, frozen=True)
class Cut:
    """The point in a choice's output from which a new request can go on."""

    kept: list[int]  # The output that becomes prompt.
    unsent: str = ""  # The end of its text, which the old replica held back.
    unrepeated: str = ""  # Text after it that the client has had.
    open_ids: int = 0  # How many of the kept ids are the start of an unfinished character.


async def find_cut(stream: Stream, point: Checkpoint, *, keep_silent: bool) -> Cut:
    """Find where to go on from. With `keep_silent`, the client has seen ids that had no text."""
    ids = point.ids
    if stream.tokens_only or not ids:
        return Cut(ids)
    spoken = ids[: len(ids) - point.silent]
    if stops := stop_strings(stream.fields):
        return await _before_stop(stream, point, stops)
    try:
        whole = await _whole_characters(stream, ids if keep_silent else spoken)
    except Unsupported:
        if spoken and chunk_lengths(point, len(spoken))[-1] > 1:  # Else that id ended a character.
            raise Diverged(
                "The engine has no /detokenize to show where the last character ended."
            ) from None
        return Cut(spoken)
    # A client that has had the ids of half a character must not get others sampled in their place.
    # In a chat they cannot be kept, because its parsers would see the prompt as output.
    if keep_silent and not stream.route.chat:
        return Cut(ids, open_ids=len(ids) - len(whole))
    return Cut(whole)


def chunk_lengths(point: Checkpoint, ids: int) -> list[int]:
    """Return the lengths of the chunks in which the first `ids` ids came."""
    lengths = []
    for chunk in point.chunks or ():
        if ids > 0:
            lengths.append(min(len(chunk), ids))
        ids -= len(chunk)
    return lengths


async def _whole_characters(stream: Stream, ids: list[int]) -> list[int]:
    """If a prompt ends inside a character, vLLM's first delta holds the whole prompt as text."""
    for end in _ends(ids):
        tail = ids[max(end - TAIL_IDS, 0) : end]
        if not (tail and (await stream.endpoint.detokenize(tail)).endswith(UNFINISHED)):
            return ids[:end]
    raise Diverged("The engine was given output that does not end in valid text.")


async def _before_stop(stream: Stream, point: Checkpoint, stops: list[str]) -> Cut:
    """To match stop strings, the engine sends ids ahead of their text."""
    ids, sent = point.ids, point.texts.get(CONTENT, "")
    for end in _ends(ids):
        text = await stream.text_of(ids[:end], after=point.prompt or [])
        unsent = text[len(sent) :]
        if text.endswith(UNFINISHED) or may_begin_stop(text, stops):
            continue
        if not (text.startswith(sent) or sent.startswith(text)):
            break
        if not stream.route.chat or MARKER_STARTS.isdisjoint(unsent):
            return Cut(ids[:end], unsent, sent[len(text) :])
    raise Diverged("The engine could not take over the search for stop strings.")


def _ends(ids: list[int]) -> range:
    return range(len(ids), max(len(ids) - _MAX_STEPS_BACK, -1), -1)

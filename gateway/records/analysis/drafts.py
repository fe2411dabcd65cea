"""Works out from a log's replies how many tokens a step would gain with drafts from the context.

A draft is accepted where it equals the token that was really sampled. On average that gives the
same count as vLLM's rejection sampling, so no model is needed.
"""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from random import Random
from typing import NamedTuple

from prefixgate.gateway.records.reader import Selection
from prefixgate.gateway.records.record import NULL, Ids, PromptUnpacker, Record, unpack_ids
from prefixgate.routing.speculation import NGRAM, SUFFIX, Lookup

METHODS = {"suffix": SUFFIX, "ngram": NGRAM}
DRAFT_COUNTS = (2, 4, 8)

# These bound the time and the memory, whatever the size of the log.
_MAX_REPLIES, _MAX_REPLY_TOKENS, _MAX_CONTEXT_TOKENS, _MAX_TOKENS = 256, 2048, 32_768, 40_000
_MAX_SESSIONS, _MAX_INTERLEAVED, _TAIL_BYTES = 4096, 64, 256
_UNPACKER_BYTES = 4 << 20
_NATIVE_UTF_32 = "utf-32-le" if sys.byteorder == "little" else "utf-32-be"


class _Turn(NamedTuple):
    """A prompt whose reply has not been seen. It is known by the end of its ids, as JSON."""

    end: int
    tail: bytes
    output_tokens: int


class _Reply(NamedTuple):
    text: str  # Each id of the context and then of the reply is one character, for `str.rfind`.
    start: int


@dataclass(slots=True, frozen=True)
class DraftEstimate:
    replies: int  # It rests on this many replies,
    tokens: int  # which have this many tokens in all.
    tokens_per_step: dict[str, dict[int, float]]  # These go by method, and by the count of drafts.


class ReplySample:
    """Keeps an even sample of a log's replies, each with its context."""

    def __init__(self) -> None:
        self._replies: list[_Reply] = []
        self._unanswered: OrderedDict[int, list[_Turn]] = OrderedDict()
        self._unpacker = PromptUnpacker(_UNPACKER_BYTES)
        self._seen = 0
        self._random = Random(0)

    def watching(self, records: Iterable[Record], chosen: Selection) -> Iterator[Record]:
        """Pass the records on, and sample the replies of the chosen ones."""
        for record in records:
            if record.prompt_token_ids != NULL and record in chosen:
                self._add(record)
            yield record

    def _add(self, record: Record) -> None:
        """A reply whose ids were not logged shows in the prompt of the next turn."""
        if record.output_token_ids != NULL:
            if (place := self._draw()) is not None:
                prompt, reply = self._unpacker.ids_of(record), unpack_ids(record.output_token_ids)
                if prompt and reply:
                    self._keep(place, prompt + reply, len(prompt))
            return
        raw, name = memoryview(record.prompt_token_ids), hash((record.key, record.session))
        turns = self._unanswered.pop(name, [])
        for turn in reversed(turns):
            if raw[turn.end - len(turn.tail) : turn.end + 1] == turn.tail + b",":
                turns.remove(turn)
                if (place := self._draw()) is not None and (ids := self._unpacker.ids_of(record)):
                    start = raw[: turn.end].tobytes().count(b",") + 1
                    self._keep(place, ids[: start + turn.output_tokens], start)
                break
        if record.output_tokens:
            turns.append(_Turn(len(raw) - 1, raw[-_TAIL_BYTES:-1].tobytes(), record.output_tokens))
        # A log of an earlier release has no sessions, so all of its turns come under one name.
        self._unanswered[name] = turns[-2 if record.session else -_MAX_INTERLEAVED :]
        if len(self._unanswered) > _MAX_SESSIONS:
            self._unanswered.popitem(last=False)

    def _draw(self) -> int | None:
        """Return a place in the sample for the next reply, or None if it is left out."""
        self._seen += 1
        place = self._random.randrange(self._seen)
        return min(place, len(self._replies)) if place < _MAX_REPLIES else None

    def _keep(self, place: int, ids: Ids, start: int) -> None:
        first = max(0, start - _MAX_CONTEXT_TOKENS)
        ids = ids[first : start + _MAX_REPLY_TOKENS]
        if len(ids) > start - first + 1 and (text := _as_characters(ids)):
            self._replies.append(_Reply(text, start - first))
            # The swap keeps the list shuffled, and what it moves past the limit is dropped.
            self._replies[place], self._replies[-1] = self._replies[-1], self._replies[place]
            del self._replies[_MAX_REPLIES:]

    def estimate(self) -> DraftEstimate | None:
        """Return None if the log showed no reply."""
        steps = {method: dict.fromkeys(DRAFT_COUNTS, 0) for method in METHODS}
        replies = tokens = 0
        for reply in self._replies:
            if tokens >= _MAX_TOKENS:
                break
            replies, tokens = replies + 1, tokens + len(reply.text) - reply.start
            for method, lookup in METHODS.items():
                source_at = cache(partial(_source, reply.text, lookup))
                for drafts in DRAFT_COUNTS:
                    steps[method][drafts] += _steps(reply, drafts, source_at)
        if not replies:
            return None
        gains = {it: {n: tokens / count for n, count in steps[it].items()} for it in METHODS}
        return DraftEstimate(replies, tokens, gains)


def _as_characters(ids: Ids) -> str | None:
    """Return None if an id is beyond Unicode's range, which no vocabulary exceeds."""
    try:
        return str(ids, _NATIVE_UTF_32, "surrogatepass")
    except UnicodeDecodeError:
        return None


def _steps(reply: _Reply, drafts: int, source_at: Callable[[int], int]) -> int:
    """Count the steps for one reply. The first is its prefill, which verifies no drafts."""
    text, known, steps = reply.text, reply.start + 1, 1
    while known < len(text):
        accepted = 0
        if source := source_at(known):
            most = min(drafts, known - source, len(text) - known - 1)
            while accepted < most and text[source + accepted] == text[known + accepted]:
                accepted += 1
        known, steps = known + accepted + 1, steps + 1
    return steps


def _source(text: str, lookup: Lookup, known: int) -> int:
    """Find the longest earlier copy of the end of `text[:known]`, and among equals the latest.

    Return the position of the token that follows it, or 0 if there is no copy.
    """
    length, source, before = lookup.shortest - 1, 0, known - 1
    while length < min(lookup.longest, known - 1):
        at = text.rfind(text[known - length - 1 : known], 0, before)
        if at < 0:
            break
        length += 1
        source = before = at + length
    return source

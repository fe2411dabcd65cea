"""Finds the point in a choice's output from which a new request can go on."""

from dataclasses import dataclass

from prefixgate.gateway.relay.editors.said import CONTENT, Checkpoint
from prefixgate.gateway.relay.failures import Unsupported
from prefixgate.gateway.relay.resuming.stream import (
    TAIL_IDS,
    UNFINISHED,
    Diverged,
    Stream,
    may_begin_stop,
    stop_strings,
)

_MAX_STEPS_BACK = 32
MARKER_STARTS = frozenset("<[{")  # With one of these a parser's marker may begin.


@dataclass(slots=True, frozen=True)
class Cut:
    kept: list[int]  # The output that becomes prompt.
    unsent: str = ""  # The end of its text, which the old replica held back.
    owed: str = ""  # Text after it that the client has had.


async def find_cut(stream: Stream, point: Checkpoint, *, keep_silent: bool) -> Cut:
    ids = point.ids
    if stream.tokens_only or not ids:
        return Cut(ids)
    spoken = ids[: len(ids) - point.silent]
    if stops := stop_strings(stream.fields):
        return await _before_stop(stream, point, stops)
    try:
        return Cut(await _whole_characters(stream, ids if keep_silent else spoken))
    except Unsupported:
        if spoken and chunk_lengths(point, len(spoken))[-1] > 1:  # Else that id ended a character.
            raise Diverged("has no /detokenize to show where the last character ended") from None
        return Cut(spoken)


def chunk_lengths(point: Checkpoint, ids: int) -> list[int]:
    """Of the chunks in which the first `ids` ids came."""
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
    raise Diverged("was given output that does not end in valid text")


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
    raise Diverged("could not take over the search for stop strings")


def _ends(ids: list[int]) -> range:
    return range(len(ids), max(len(ids) - _MAX_STEPS_BACK, -1), -1)

"""Joins the exact turns of a token log into whole sequences, for a trainer."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh3_128, xxh3_128_digest

from prefixgate.gateway.records.record import (
    NULL,
    Ids,
    Output,
    Record,
    TurnLink,
    Warn,
    WeightSpan,
    outputs_of,
    unpack_ids,
    without_output,
)


class Episode(Struct, frozen=True, kw_only=True):
    """One sequence. Its four lists have an entry for each token."""

    session: str | None
    model: str | None
    adapter: str | None
    key: str | None
    records: list[str]  # The id of each turn's record, in order.
    finish_reason: str | None  # How its last reply ended.
    restarted: str | None  # Why its first turn did not continue the reply in its history.
    token_ids: list[int]
    loss_mask: list[int]  # It is 1 for a token that the model sampled.
    logprobs: list[float | None]
    weights: list[str | None]


class Incomplete(Struct, frozen=True, kw_only=True):
    """A sequence that the log does not hold whole."""

    session: str | None
    record: str  # That of its last turn.
    reason: str


@dataclass(slots=True, frozen=True)
class _Reply:
    ids: Ids
    logprobs: Sequence[float] | None
    spans: Sequence[WeightSpan]
    finish_reason: str | None


@dataclass(slots=True, frozen=True)
class _Turn:
    """A record without the ids that its earlier turns hold, so memory grows with the episodes."""

    record: Record
    link: TurnLink
    reused_digest: bytes
    new_ids: "Ids | None"
    replies: list[_Reply | None]


class _Unlinked(NamedTuple):
    """A request whose client got a reply, or a part of one, that is in no sequence."""

    time: str
    record: str
    prompt_tokens: int | None
    reason: str


_Conversation = tuple[str | None, ...]


class _NotWhole(Exception):
    """The message says what the log lacks."""


def find_episodes(
    records: Iterable[Record], is_wanted: Callable[[Record], bool] = lambda _: True
) -> Iterator[tuple[Record, Episode | Incomplete]]:
    """Yield each sequence that no later turn continues, with the record of its last turn.

    `is_wanted` chooses among them by that record.
    """
    turns, went_on = _read_all(records)
    continued: defaultdict[str | None, set[int]] = defaultdict(set)
    gaps: dict[str, int] = {}  # By sequence, the tokens up to the end of its latest missing turn.
    for link in (turn.link for turn in turns.values()):
        if not link.forks:
            continued[link.follows].add(link.follows_choice)
        if link.follows is not None and link.follows not in turns:
            gaps[link.sequence] = max(gaps.get(link.sequence, 0), link.reused_tokens)
    for id_, turn in turns.items():
        if not is_wanted(turn.record):
            continue
        for choice in sorted({*range(len(turn.replies))} - continued[id_]):
            try:
                if after := went_on.get(id_):
                    raise _NotWhole(f"its session went on in {after.record}, {after.reason}")
                episode = _join(_path_to(turn, choice, turns))
                if len(episode.token_ids) < gaps.get(turn.link.sequence, 0):
                    raise _NotWhole("a turn that may have followed it is missing from the log")
                yield turn.record, episode
            except _NotWhole as reason:
                last = turn.record
                yield last, Incomplete(session=last.session, record=last.id, reason=str(reason))


def _read_all(records: Iterable[Record]) -> tuple[dict[str, _Turn], dict[str, _Unlinked]]:
    """Return the turns by their ids, and for those whose session went on unlinked, where it did."""
    turns: dict[str, _Turn] = {}
    latest: dict[_Conversation, _Turn] = {}
    unlinked: dict[_Conversation, _Unlinked] = {}  # It too has the latest of each.
    for record in records:
        key = _conversation_of(record)
        if link := record.turn:
            turn = turns[link.id] = _read(record, link)
            latest[key] = max(turn, latest.get(key, turn), key=attrgetter("record.time"))
        elif record.session and (lost := _as_unlinked(record)):
            unlinked[key] = max(lost, unlinked.get(key, lost), key=attrgetter("time"))
    went_on = {
        turn.link.id: unlinked[key]
        for key, turn in latest.items()
        if key in unlinked and _comes_after(unlinked[key], turn.record)
    }
    return turns, went_on


def _conversation_of(record: Record) -> _Conversation:
    """A fallback may serve a turn, so this goes by the model that the client asked for."""
    return record.key, record.session, record.asked_model or record.model, record.route


def _as_unlinked(record: Record) -> _Unlinked | None:
    if record.status != 200 and not (record.stream and record.output_tokens):
        return None
    if Warn.ABORTED in record.warnings:
        reason = "which was aborted before it had any output"
    elif why := _why_not_exact(record):
        reason = f"which is in no sequence because {why}"
    elif record.finish_reason is None and record.stream:
        reason = "whose stream was closed or broke before its end"
    else:
        reason = "which is in no sequence"
    return _Unlinked(
        time=record.time, record=record.id, prompt_tokens=record.prompt_tokens, reason=reason
    )


def _comes_after(unlinked: _Unlinked, record: Record) -> bool:
    """One with a prompt of the same length is taken for another try at the same turn."""
    return unlinked.time >= record.time and unlinked.prompt_tokens != record.prompt_tokens


def _why_not_exact(record: Record) -> str | None:
    details: Any = record.details.get(Warn.TURN_NOT_EXACT)
    return str(details.get("reason")) if isinstance(details, dict) else None


def _read(record: Record, link: TurnLink) -> _Turn:
    prompt, reused = unpack_ids(record.prompt_token_ids), max(link.reused_tokens, 0)
    light = replace(without_output(record), prompt_token_ids=NULL, decision={})
    return _Turn(
        record=light,
        link=link,
        reused_digest=xxh3_128_digest(prompt[:reused].tobytes() if prompt else b""),
        new_ids=None if prompt is None else prompt[reused:],
        replies=[_read_reply(output) for output in outputs_of(record)],
    )


def _read_reply(output: Output) -> _Reply | None:
    if (ids := unpack_ids(output.output_token_ids)) is None:
        return None
    given = output.output_logprobs
    logprobs = array("d", given) if given is not None and len(given) == len(ids) else None
    return _Reply(ids, logprobs, output.output_weights or (), output.finish_reason)


def _path_to(last: _Turn, choice: int, turns: dict[str, _Turn]) -> list[tuple[_Turn, int]]:
    """Return each turn of a sequence from the first on, with the choice that it went on from."""
    path = [(last, choice)]
    while (link := path[-1][0].link).follows is not None:
        if link.follows not in turns:
            raise _NotWhole(f"the log has no record of the turn before {path[-1][0].record.id}")
        if len(path) > len(turns):
            raise _NotWhole("its turns follow each other in a circle")
        path.append((turns[link.follows], link.follows_choice))
    return path[::-1]


def _join(path: list[tuple[_Turn, int]]) -> Episode:
    ids, digest = array("I"), xxh3_128()
    mask: list[int] = []
    logprobs: list[float | None] = []
    weights: list[str | None] = []
    for turn, choice in path:
        new, reply = _whole(turn, choice)
        if digest.digest() != turn.reused_digest:
            raise _NotWhole(f"the prompt of {turn.record.id} does not start with its earlier turns")
        added, sampled = new + reply.ids, len(reply.ids)
        ids += added
        digest.update(added.tobytes())
        mask += [0] * len(new) + [1] * sampled
        logprobs += [None] * len(new)
        logprobs += [None] * sampled if reply.logprobs is None else reply.logprobs
        weights += [None] * len(new)
        weights += _versions(reply.spans, sampled)
    first, last = path[0][0].record, path[-1][0].record
    return Episode(
        session=last.session,
        model=last.model,
        adapter=last.adapter,
        key=last.key,
        records=[turn.record.id for turn, _ in path],
        finish_reason=reply.finish_reason,
        restarted=_why_not_exact(first),
        token_ids=ids.tolist(),
        loss_mask=mask,
        logprobs=logprobs,
        weights=weights,
    )


def _whole(turn: _Turn, choice: int) -> tuple[Ids, _Reply]:
    if Warn.SAMPLED_OUT in turn.record.warnings:
        raise _NotWhole(f"`token_log.sample` left out the ids of {turn.record.id}")
    reply = turn.replies[choice] if 0 <= choice < len(turn.replies) else None
    if turn.new_ids is None or reply is None:
        raise _NotWhole(f"the record {turn.record.id} lacks ids")
    return turn.new_ids, reply


def _versions(spans: Sequence[WeightSpan], length: int) -> list[str | None]:
    versions: list[str | None] = [None] * length
    for span in spans:
        start, end = max(span.start, 0), min(span.end, length)
        if start < end:
            versions[start:end] = [span.version] * (end - start)
    return versions

"""Notices where a prompt lacks the ids that were sampled in the turn before it.

When a request ends, its relay leaves a `SampledTurn` with the core, under a digest of the request's
history. A later request whose history goes on from that one gets those turns with its grant. Ids
are compared as the JSON that they came in, and are parsed only if they differ.
"""

import re
from array import array
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from msgspec import Struct
from xxhash import xxh3_64, xxh3_64_intdigest

from prefixgate.gateway.link.messages import SampledTurn
from prefixgate.gateway.records.record import DriftCause, Ids, common_length, unpack_ids
from prefixgate.gateway.relay.request import Request
from prefixgate.gateway.relay.turns.history import Said, last_reply_in, said_in, turns_of
from prefixgate.gateway.relay.upstream.chunks import ReplyState
from prefixgate.gateway.relay.upstream.endpoint import Endpoint
from prefixgate.gateway.relay.upstream.errors import UpstreamError
from prefixgate.gateway.routes import Kind
from prefixgate.routing.prompt.reading import Prompt, start_of_last_reply

_TAIL_BYTES = 2048  # So much of a prompt's end is kept as it is, which is about 400 ids.
_BLOCKS = 32  # The rest of it, the head, is kept as the digests of at most this many blocks.
_MIN_BLOCK_BYTES = 1024
_CONTEXT, _WINDOW = 3, 8  # The ids before and after a difference whose text shows its cause.
_BRACKET_AS_COMMA = bytes.maketrans(b"[", b",")
_REASONING = re.compile(r"[<\[][/|\w:]*(think|thought|reason)|>(analysis|thought)", re.IGNORECASE)


class HistoryKeys(Struct, frozen=True, gc=False):
    own: int  # The digest of the request's whole history.
    earlier: int  # That of the history before the last reply, or 0 if there is no reply.


def history_keys(request: Request, prompts: Sequence[Prompt], model: str) -> HistoryKeys | None:
    """Return the digests that link a request to the turn before it and to the turn after it.

    A plain prompt does not show where its turns begin, so only a session's id can link those.
    """
    route, fields, prompt = request.route, request.body.fields, prompts[0]
    is_conversation = route.kind in (Kind.CHAT, Kind.RESPONSES)
    if not (is_conversation or (request.session and route.kind in (Kind.COMPLETION, Kind.TOKENS))):
        return None
    scope = f"{model}\0{request.key_name}\0{request.session}"
    hasher = xxh3_64(scope.encode(errors="surrogatepass"))
    if not is_conversation:
        key = hasher.intdigest()
        return HistoryKeys(own=key, earlier=key) if len(prompts) == 1 else None
    if not (text := memoryview(prompt.text)):
        return None
    cut = 0 if fields.get("continue_final_message") else start_of_last_reply(prompt)
    hasher.update(prompt.options)
    hasher.update(text[:cut])
    earlier = hasher.intdigest() if cut else 0
    hasher.update(text[cut:])
    return HistoryKeys(own=hasher.intdigest(), earlier=earlier)


def sampled_turn(
    request: Request, keys: HistoryKeys, prompt: bytes, reply_state: ReplyState
) -> SampledTurn:
    """Describe a request that has ended, whose prompt had these ids, for its next turn."""
    ids = _compact(prompt)
    head = memoryview(ids)[: max(len(ids) - 1 - _TAIL_BYTES, 0)]
    return SampledTurn(
        history=keys.own,
        request_id=request.request_id,
        head_bytes=len(head),
        head_digests=_digests(head) if head else (),
        tail=ids[len(head) : -1],
        outputs=tuple(map(bytes, filter(None, reply_state.output.values()))),
        replaces_shorter=keys.own == keys.earlier,
    )


class Drift(Struct, frozen=True, kw_only=True):
    position: int
    within: int  # If this is above 0, the first difference may be up to so many tokens later.
    until: int  # About here, the prompt has caught up with what was sampled.
    after: str  # The request id of the earlier turn.
    # A few ids around the position, as they were and as they are. If the position is too far back
    # for that, these are only the ids around the start of the reply.
    sampled: list[int]
    sent: list[int]

    def details(self, cause: DriftCause) -> dict[str, Any]:
        rough = {"within": self.within} if self.within else {}
        place = {"position": self.position, **rough, "until": self.until}
        return {**place, "cause": cause.value, "after": self.after}


def find_drift(earlier: Sequence[SampledTurn], prompt: bytes) -> Drift | None:
    """Return where the prompt leaves the closest of these turns, unless it continues one."""
    ids = _compact(prompt)
    view = memoryview(ids)
    heads = {turn.head_bytes for turn in earlier}
    digests = {size: _digests(view[:size], size) if size else () for size in heads}
    intact = [turn for turn in earlier if turn.head_digests == digests[turn.head_bytes]]
    for turn in intact:
        if ids.startswith(turn.tail, turn.head_bytes):
            start = turn.head_bytes + len(turn.tail)
            if any(_holds(ids, output, start) for output in turn.outputs):
                return None
    if not intact:
        first = earlier[0]
        return (
            None if first.replaces_shorter else _locate_block(first, digests[first.head_bytes], ids)
        )
    # A head may end inside an id, so its tail's whole ids begin at the next comma.
    sizes = {turn.head_bytes for turn in intact}
    ends = {size: _end_after(ids, ids.find(b",", size) if size else 0) for size in sizes}
    found = [
        _compare(turn, output, end)
        for turn in intact
        if (end := ends[turn.head_bytes])
        for output in turn.outputs
    ]
    return max(filter(None, found), key=lambda drift: drift.position, default=None)


async def cause_of(drift: Drift, request: Request, endpoint: Endpoint | None) -> DriftCause:
    """Tell the cause by the text around the position, which a replica is asked for."""
    if endpoint:
        with suppress(UpstreamError):
            sampled = await endpoint.detokenize(drift.sampled)
            sent = await endpoint.detokenize(drift.sent) if drift.sent else ""
            return _cause_in(sampled, sent, drift, request)
    return DriftCause.UNKNOWN


def _cause_in(sampled: str, sent: str, drift: Drift, request: Request) -> DriftCause:
    shorter, longer = sorted((sampled.rstrip("\ufffd"), sent.rstrip("\ufffd")), key=len)
    if drift.sent and longer.startswith(shorter):
        return DriftCause.TOKENIZED_OTHERWISE
    route = request.route
    turns = turns_of(route, request.body.fields) if route.renders else []
    reply = last_reply_in(route, turns)
    said = said_in(route, turns[reply]) if reply else Said()
    # Some models reason from their first token on, with no mark before it.
    opening = said.reasoning.strip()[:_WINDOW]
    if _REASONING.search(sampled) or (opening in sampled and opening not in sent):
        return DriftCause.REASONING_STRIPPED
    if drift.sent and said.calls:
        return DriftCause.CALL_REWRITTEN
    return DriftCause.TEXT_CHANGED


def _compact(ids: bytes) -> bytes:
    return ids.translate(None, b" \t\r\n") if ids.find(b" ", 0, 32) >= 0 else ids


def _block_bytes(head_bytes: int) -> int:
    return max(-(-head_bytes // _BLOCKS), _MIN_BLOCK_BYTES)


def _digests(head: memoryview, head_bytes: int | None = None) -> tuple[int, ...]:
    size = _block_bytes(head_bytes or len(head))
    return tuple([xxh3_64_intdigest(head[at : at + size]) for at in range(0, len(head), size)])


def _with_commas(output: bytes) -> bytes:
    """In `ReplyState.output`, the first id of each chunk follows a bracket."""
    return output.translate(_BRACKET_AS_COMMA, b" \t\r\n")


def _holds(ids: bytes, output: bytes, start: int) -> bool:
    sampled = _with_commas(output)
    return ids.startswith((sampled + b",", sampled + b"]"), start)


def _known_ids(turn: SampledTurn, output: bytes) -> tuple[Ids, Ids]:
    """Return the whole ids of the prompt's tail, and the ids of the output."""
    tail = turn.tail.partition(b",")[2] if turn.head_bytes else turn.tail[1:]
    ids = (unpack_ids(b"[%b]" % text) for text in (tail, _with_commas(output)[1:]))
    prompt, sampled = (each or array("I") for each in ids)
    return prompt, sampled


class _End(Struct, frozen=True):
    """The last ids of a prompt. Those before them are counted, which is quicker than parsing."""

    start: int  # This many ids come before them.
    ids: Ids


def _end_after(ids: bytes, mark: int) -> _End | None:
    """Parse what follows the comma or the opening bracket at `mark`, or nothing if that is -1."""
    if mark < 0:
        return _End(ids.count(b",") + 1, array("I"))
    end = unpack_ids(b"[" + ids[mark + 1 :])
    return None if end is None else _End(ids.count(b",", 0, mark + 1), end)


def _compare(turn: SampledTurn, output: bytes, end: _End) -> Drift | None:
    """Compare the end of a prompt with a turn whose head it shares."""
    tail, sampled = _known_ids(turn, output)
    old, new = tail + sampled, end.ids
    same = common_length(old, new)
    # Among a session's plain prompts, one that repeats or leaves the last prompt is a new start.
    if turn.replaces_shorter and (same < len(tail) - 1 or len(new) <= len(tail)):
        return None
    position, context = end.start + same, min(same, _CONTEXT)
    return Drift(
        position=position,
        within=0,
        until=end.start + _end_of_reply(new, same, sampled, len(old) - same),
        after=turn.request_id,
        sampled=old[same - context : same + _WINDOW].tolist(),
        sent=new[same - context : same + _WINDOW].tolist(),
    )


def _locate_block(turn: SampledTurn, digests: tuple[int, ...], ids: bytes) -> Drift | None:
    """Find the block in which a prompt leaves the head of a turn."""
    pairs = enumerate(zip(turn.head_digests, digests, strict=False))
    block = next((index for index, (old, now) in pairs if old != now), len(digests))
    size = _block_bytes(turn.head_bytes)
    if (end := _end_after(ids, max(ids.rfind(b",", 0, block * size), 0))) is None:
        return None
    tail, sampled = _known_ids(turn, turn.outputs[0])
    return Drift(
        position=end.start,
        within=ids.count(b",", block * size, (block + 1) * size) + 1,
        until=end.start + _end_of_reply(end.ids, 0, sampled, len(end.ids)),
        after=turn.request_id,
        sampled=(tail[-_CONTEXT:] + sampled[:_WINDOW]).tolist(),
        sent=[],
    )


def _end_of_reply(new: Ids, position: int, sampled: Ids, most: int) -> int:
    """Return where the reply's last ids turn up in the prompt, or else the most that is lost."""
    text = new.tobytes()
    for ending in (sampled[-_WINDOW:], sampled[-1:]):
        found = text.find(ending.tobytes(), position * new.itemsize)
        if ending and found >= 0:
            return found // new.itemsize + len(ending)
    return min(position + most, len(new))

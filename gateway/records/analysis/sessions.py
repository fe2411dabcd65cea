"""A token log by session: a summary of each, and the turns of one."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from prefixgate.gateway.records.analysis.edits import Cause, find_edit
from prefixgate.gateway.records.record import Ids, Record, common_length, failure_of, unpack_ids
from prefixgate.replicas.replica import engine_id

_MAX_SESSIONS = 200_000
# A template may end a prompt with this many tokens that the next turn does not repeat.
_OPENING_TOKENS = 8


@dataclass(slots=True)
class Summary:
    session: str
    key: str | None
    model: str | None  # Of several, it is the one with the longest context.
    first: str  # These two are the times at which its first and its last turn arrived.
    last: str
    turns: int = 0
    failed: int = 0
    context_tokens: int = 0  # This is the size of its last prompt.
    prompt_tokens: int = 0  # These two count only the prompts whose hit is known.
    cached_tokens: int = 0
    worst_wait_ms: float = 0
    moves: int = 0
    engines: dict[str, str] = field(default_factory=dict)  # Each model's last, by its name.

    def add(self, record: Record) -> None:
        self.turns += 1
        self.failed += failure_of(record) is not None
        self.first, self.last = min(self.first, record.time), max(self.last, record.time)
        if record.prompt_tokens and (
            record.model == self.model or record.prompt_tokens > self.context_tokens
        ):
            self.model, self.context_tokens = record.model, record.prompt_tokens
        self.worst_wait_ms = max(self.worst_wait_ms, record.queue_ms or 0)
        if record.prompt_tokens and record.cached_tokens is not None:
            self.prompt_tokens += record.prompt_tokens
            self.cached_tokens += record.cached_tokens
        if engine := _engine_of(record):
            self.moves += self.engines.get(record.model or "", engine) != engine
            self.engines[record.model or ""] = engine


def summarise(records: Iterable[Record]) -> tuple[list[Summary], int]:
    """Return the sessions, latest first, and how many older ones were dropped to bound memory."""
    found: OrderedDict[tuple[str | None, str], Summary] = OrderedDict()
    dropped = 0
    for record in records:
        if not record.session or record.prompt_index:
            continue
        name = record.key, record.session
        summary = found.pop(name, None) or Summary(
            record.session, record.key, record.model, first=record.time, last=record.time
        )
        summary.add(record)
        found[name] = summary
        if len(found) > _MAX_SESSIONS:
            found.popitem(last=False)
            dropped += 1
    return sorted(found.values(), key=lambda each: each.last, reverse=True), dropped


@dataclass(slots=True, frozen=True)
class Break:
    """The place at which a prompt stops repeating the turn before it."""

    earlier: str  # This is the id of that turn's record.
    position: int
    cause: Cause | None  # It is None if the two have little in common from there on.


@dataclass(slots=True, frozen=True)
class Turn:
    record: Record
    ids: "Ids | None"
    engine: str | None
    moved_from: str | None
    broke: Break | None


def turns_of(records: Iterable[Record]) -> Iterator[Turn]:
    """Go through one session's records in the order of their arrival.

    An agent may ask a second model for titles or summaries, so each model's turns are compared
    only with one another.
    """
    engines: dict[str | None, str] = {}
    prompts: dict[str | None, tuple[str, Ids]] = {}
    for record in sorted(records, key=lambda each: each.time):
        ids, engine = unpack_ids(record.prompt_token_ids), _engine_of(record)
        last_engine, earlier = engines.get(record.model), prompts.get(record.model)
        yield Turn(
            record=record,
            ids=ids,
            engine=engine,
            moved_from=last_engine if engine not in (None, last_engine) else None,
            broke=_break_between(*earlier, ids) if earlier and ids else None,
        )
        if engine:
            engines[record.model] = engine
        if ids:
            prompts[record.model] = record.id, ids


def _break_between(earlier: str, old: Ids, new: Ids) -> Break | None:
    position = common_length(old, new)
    if position >= len(old) - _OPENING_TOKENS:
        return None
    edit = find_edit(old, new, position, set())
    return Break(earlier, position, edit.cause if edit else None)


def _engine_of(record: Record) -> str | None:
    return engine_id(record.replica, record.rank) if record.replica else None

"""Says which session a job belongs to. Hints, records, admission and canaries all ask here.

A client may name its session. Otherwise the session is inferred: a prompt that extends an earlier
prompt belongs to that one's session. Each prompt leaves marks for this, which a later prompt finds
among its own prefix keys. An agent that rewrites its history matches no mark, but may still be
known by its trunk, which is a start that only its own prompts have. All of this is kept apart by
account, so no API key can follow the session of another.
"""

from bisect import bisect_left
from collections import OrderedDict, deque
from collections.abc import Iterator
from itertools import count, takewhile
from math import inf
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from prefixgate.routing.messages import Job

# Sessions of a single turn are bounded apart from those that have continued, so that a flood of
# single requests pushes out no conversation.
_MAX_SINGLE, _MAX_CONTINUED = 4096, 16384
_MAX_MARKS = 24  # A session keeps those of its first prompt, and of about its last eight.
_EXPORTED_S = 900.0  # The next core is told of the sessions that were heard of within this time.
_KEPT_PAUSES = 512
_REWRITTEN_KEYS = 2  # A client or a template may write this much of a prompt's end anew.
# A session whose history was rewritten is known by its trunk only if it began with a prompt of this
# size, has had this many turns, and the new prompt is this many times its first.
_TRUNK_SIZE, _TRUNK_TURNS, _TRUNK_GROWTH = 8192, 4, 1.15
_FALSE_STARTS = 4  # This many short sessions may have begun with the trunk before its owner did.
# A trunk is looked up at these numbers of keys, from 16 on, each about 1.4 times the last.
_TRUNK_DEPTHS = sorted({int(2 ** (half / 2)) for half in range(8, 34)})


class Session(Struct, gc=False, eq=False):
    """One conversation, or one run of an agent."""

    id: str
    account: str
    first_at: float
    last_at: float  # A job of it last arrived or ended then.
    turns: int = 0  # It has sent this many different prompts.
    tokens: int = 0  # This is the size of its latest context.
    shared_tokens: int = 0  # So much of its first prompt was cached already, for others.
    engine: str | None = None  # Its latest job went here.
    running: int = 0  # This many of its jobs have a lease.
    placed: bool = False  # It has a place among the sessions that the tiers hold.
    turned_away: bool = False  # It stopped waiting for a place, and may send its prompt again.
    fallback: str | None = None  # This model serves it instead of its own.
    opening_keys: int = 0  # Its first prompt had this many keys.
    latest: int = 0  # This is a hash of its latest prompt,
    latest_keys: int = 0  # which had this many keys.
    marks: list[int] = []
    opening_marks: int = 0  # This many of them, at the front, are those of its first prompt.


class _Opening(Struct, gc=False):
    """The mark of a first prompt, which may be no more than a system prompt that many share.

    Several sessions can begin alike, as the rollouts of one task do, and each is continued once.
    """

    prompt: int  # This is the prompt's hash, or 0 if different prompts have left this mark.
    waiting: list[Session]  # These began with it, and no second turn has claimed them yet.


class _Trunks:
    """Knows which stretches at the start of a long first prompt no other session has begun with.

    An agent may rewrite most of its history, and then only such a trunk is left to know it by.
    """

    def __init__(self) -> None:
        self._sessions: dict[int, set[Session]] = {}
        self._names: dict[Session, list[int]] = {}

    def add(self, session: Session, names: list[int]) -> None:
        self._names[session] = names
        for name in names:
            self._sessions.setdefault(name, set()).add(session)

    def remove(self, session: Session) -> None:
        for name in self._names.pop(session, ()):
            self._sessions[name].remove(session)
            if not self._sessions[name]:
                del self._sessions[name]

    def owner(self, names: list[int], keys: int) -> Session | None:
        """Return the one session with this trunk, if `keys` are too many for a first prompt."""
        found = filter(None, map(self._sessions.get, reversed(names)))
        if not 0 < len(sessions := next(found, ())) <= _FALSE_STARTS + 1:
            return None
        *earlier, session = sorted(sessions, key=attrgetter("first_at"))
        # An agent's first prompts often differ from the next, and are then sessions of their own.
        if any(it.turns >= _TRUNK_TURNS or it.last_at > session.first_at for it in earlier):
            return None
        first, grown = session.opening_keys, session.latest_keys - session.opening_keys
        is_long = keys >= max(_TRUNK_GROWTH * first, first + grown / 3)
        return session if is_long and session.turns >= _TRUNK_TURNS else None


def _trunk_names(account: str, keys: "memoryview[int]") -> list[int]:
    depths = _TRUNK_DEPTHS[: bisect_left(_TRUNK_DEPTHS, len(keys))]
    return [hash((account, keys[depth])) for depth in depths]


_Marks = dict[int, Session | _Opening]
_Table = OrderedDict[tuple[str, str], Session]


class SessionTracker:
    def __init__(self, quiet_s: float) -> None:
        self.quiet_s = quiet_s
        # Sessions with a place were silent for this many seconds before their latest turns.
        self.pauses = deque[float](maxlen=_KEPT_PAUSES)
        # Both have the session that was last heard of at their end.
        self._single: _Table = OrderedDict()
        self._continued: _Table = OrderedDict()
        self._marks: dict[str, _Marks] = {}
        self._trunks = _Trunks()
        self._serials = count()

    def identify(self, job: Job, now: float) -> Session | None:
        """Return the job's session, and name it in the job. Asking again changes nothing.

        A job has none if it is not a turn of a conversation, or has neither a name nor keys.
        """
        if not job.conversational or not (job.session or job.prefix.keys):
            return None
        keys = memoryview(job.prefix.keys).cast("Q")
        prompt = hash((keys[-1] if keys else 0, job.prefix.size, job.prefix.rest))
        if (marks := self._marks.get(job.account)) is None:
            marks = self._marks[job.account] = {}
        session = self.find(job.account, job.session) if job.session else _infer(job, keys, marks)
        is_long = job.prefix.size >= _TRUNK_SIZE
        trunk = _trunk_names(job.account, keys) if session is None and is_long else []
        if trunk and not job.session:
            session = self._trunks.owner(trunk, len(keys))
        if session is None:
            unique = b"%d %f %d" % (prompt, now, next(self._serials))
            name = job.session or f"s-{xxh3_64_hexdigest(unique)}"
            session = Session(name, job.account, now, now, opening_keys=len(keys))
            if trunk:
                self._trunks.add(session, trunk)
        pause_s = now - session.last_at
        if pause_s > self.quiet_s and not session.running:
            session.placed = False
        if prompt != session.latest:
            if session.placed:
                self.pauses.append(pause_s)
            session.latest, session.latest_keys = prompt, len(keys)
            session.turns += 1
            _leave_marks(session, job, keys, marks)
        job.session = session.id
        self.touch(session, now)
        return session

    def find(self, account: str, id_: str) -> Session | None:
        return self._continued.get((account, id_)) or self._single.get((account, id_))

    def finish(self, account: str, id_: str) -> None:
        """Its client has said that it is over, so it gives up its place without going quiet."""
        if session := self.find(account, id_):
            session.placed = False

    def touch(self, session: Session, now: float) -> None:
        """Record that the session has been heard of."""
        session.last_at, name = now, (session.account, session.id)
        table, most = self._single, _MAX_SINGLE
        if session.turns > 1:
            table.pop(name, None)
            table, most = self._continued, _MAX_CONTINUED
        table[name] = session
        table.move_to_end(name)
        if len(table) > most:
            oldest = table.popitem(last=False)[1]
            self._trunks.remove(oldest)
            for mark in oldest.marks:
                _remove_mark(oldest, mark, self._marks[oldest.account])

    def active(self, now: float) -> Iterator[Session]:
        """Yield the sessions that have not gone quiet. Their tokens are the working set."""
        return self._since(now - self.quiet_s)

    def export(self, now: float) -> list[Session]:
        """Copy the recent sessions for the next core. Their times count back from `now`."""
        return [
            replace(each, first_at=each.first_at - now, last_at=each.last_at - now, running=0)
            for each in self._since(now - max(_EXPORTED_S, self.quiet_s))
        ]

    def restore(self, exported: list[Session], now: float) -> None:
        """Take on what another core exported, apart from the sessions that are known already."""
        known = list(self._since(-inf))
        for session in exported:
            if newer := self.find(session.account, session.id):
                newer.first_at = session.first_at + now
                newer.placed |= session.placed
                continue
            session.first_at += now
            session.last_at += now
            marks = self._marks.setdefault(session.account, {})
            if session.turns == 1:
                _mark_opening(session, session.marks, marks)
            else:
                marks |= dict.fromkeys(session.marks[session.opening_marks :], session)
            known.append(session)
        for session in sorted(known, key=attrgetter("last_at")):
            self.touch(session, session.last_at)

    def _since(self, time: float) -> Iterator[Session]:
        for table in (self._continued, self._single):
            yield from takewhile(lambda session: session.last_at > time, reversed(table.values()))


def _infer(job: Job, keys: "memoryview[int]", marks: _Marks) -> Session | None:
    """Find the session of the longest earlier prompt that this one extends or repeats."""
    if lineage := job.lineage:
        mark = marks.get(lineage.prompt)
        if session := _retry(mark) if isinstance(mark, _Opening) else mark:
            return session
        mark = marks.get(lineage.before_reply)
        if session := _continue(mark) if isinstance(mark, _Opening) else mark:
            return session
    key = next(filter(marks.__contains__, reversed(keys.tolist())), None)
    if key is None:
        return None
    mark = marks[key]
    if isinstance(mark, Session):
        return mark
    return _retry(mark) if key == keys[-1] else _continue(mark)


def _retry(opening: _Opening) -> Session | None:
    """The same first prompt begins another session, unless the oldest one never got in."""
    if opening.waiting and (session := opening.waiting[0]).turned_away:
        session.turned_away = False
        return session
    return None


def _continue(opening: _Opening) -> Session | None:
    """Take a session that began this way and has gone no further."""
    while opening.waiting:
        if (session := opening.waiting.pop(0)).turns == 1:
            return session
    return None


def _leave_marks(session: Session, job: Job, keys: "memoryview[int]", marks: _Marks) -> None:
    names = [job.lineage.prompt] if job.lineage else []
    if session.turns == 1:
        names += keys[-1:]
        _mark_opening(session, names, marks)
        session.opening_marks = len(names)
    else:
        own = keys[session.opening_keys :]
        names += {*own[-1:], *own[-1 - _REWRITTEN_KEYS : -_REWRITTEN_KEYS]}
        for name in names:
            marks[name] = session
    session.marks += names
    while len(session.marks) > _MAX_MARKS:
        if (oldest := session.marks.pop(session.opening_marks)) not in session.marks:
            _remove_mark(session, oldest, marks)


def _mark_opening(session: Session, names: list[int], marks: _Marks) -> None:
    for name in names:
        mark = marks.get(name)
        if mark is None:
            marks[name] = _Opening(session.latest, [session])
        elif isinstance(mark, _Opening) and mark.prompt == session.latest:
            mark.waiting.append(session)
        elif isinstance(mark, _Opening):
            # Different prompts end at this key, so it lies in what they share.
            marks[name] = _Opening(0, [])


def _remove_mark(session: Session, name: int, marks: _Marks) -> None:
    mark = marks.get(name)
    if isinstance(mark, _Opening) and session in mark.waiting:
        mark.waiting.remove(session)
    if mark is session or (isinstance(mark, _Opening) and not mark.waiting):
        del marks[name]

"""Turns the requests of a token log into sessions that can be replayed for any number of users."""

from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import accumulate, pairwise

from prefixgate.loadtest.simulator.workload import Recorded, RecordedSession, TraceCall
from prefixgate.routing.messages import Job
from prefixgate.routing.prompt.hashing import Prefix, Unit
from prefixgate.routing.sessions import SessionTracker

BLOCK = 64

_WARM_UP_SHARE = 0.25  # A part of a log is replayed from this many more requests before it.
_NEXT_TASK_S = 60.0  # A session that begins this soon after another is taken for the same user's.
_CLOCK_S = 0.005  # A turn may seem to begin this much before the one before it has ended.


@dataclass(frozen=True, slots=True)
class Timing:
    """How an engine served a request. All times are Unix times."""

    engine: str
    sent_at: float
    first_token_at: float | None
    ended_at: float
    cached_tokens: int | None
    host_tokens: int = 0  # These two are the parts of the hit that came from the tiers.
    disk_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Logged:
    """One request from a token log."""

    time: float
    keys: "array[int]"  # There is one for each `BLOCK` tokens of the prompt.
    prompt_tokens: int
    output_tokens: int
    streamed: bool
    cut_short: bool = False  # It failed, was refused for lack of room, or its client left.
    session: str | None = None  # It is unique in the log. Earlier releases logged none.
    ended_at: float | None = None
    timing: Timing | None = None  # It is None unless one engine served it whole, at the first try.
    ids: "array[int] | None" = None  # They are kept only for a replay on real engines.


def busiest(requests: Sequence[Logged], most: int) -> tuple[Sequence[Logged], int]:
    """Return the `most` requests in a row that brought tokens fastest, after some that warm up.

    The second result says how many at the front only warm up. The requests must be in order.
    """
    if len(requests) <= most * (1 + _WARM_UP_SHARE):
        return requests, 0
    tokens = [0, *accumulate(each.prompt_tokens + each.output_tokens for each in requests)]

    def rate(first: int) -> float:
        seconds = requests[first + most - 1].time - requests[first].time
        return (tokens[first + most] - tokens[first]) / (seconds or 1e-3)

    first = max(range(len(requests) - most + 1), key=rate)
    warm_up = min(first, int(most * _WARM_UP_SHARE))
    return requests[first - warm_up : first + most], warm_up


def recorded(name: str, requests: Sequence[Logged], warm_up: int = 0) -> Recorded:
    """Group the requests, which must be in order. The first `warm_up` count in no result."""
    by_session: dict[str, list[Logged]] = {}
    for request, session in zip(requests, _sessions_of(requests), strict=True):
        by_session.setdefault(session, []).append(request)
    users = Counter(
        key for turns in by_session.values() for key in set().union(*(it.keys for it in turns))
    )
    began, counted_from = requests[0].time, requests[warm_up].time

    def call(turn: Logged, pause_s: float, following: Logged | None) -> TraceCall:
        return TraceCall(
            time=pause_s,
            keys=_with_reply(turn, following),
            prompt_tokens=turn.prompt_tokens,
            output_tokens=max(1, turn.output_tokens),
            streamed=turn.streamed,
            shared_keys=bisect_left(turn.keys, True, key=lambda key: users[key] < 2),
            counted=turn.time >= counted_from,
            ids=turn.ids,
        )

    sessions = []
    for turns in _by_user(by_session.values()):
        threads = []
        for thread in _threads(turns):
            pauses = [max(0, b.time - (a.ended_at or a.time)) for a, b in pairwise(thread)]
            calls = list(
                map(call, thread, [thread[0].time - turns[0].time, *pauses], [*thread[1:], None])
            )
            threads.append(calls)
        sessions.append(RecordedSession(turns[0].time - began, threads))
    return Recorded(name, BLOCK, sessions, duration_s=requests[-1].time - began)


def _sessions_of(requests: Sequence[Logged]) -> Iterator[str]:
    tracker = SessionTracker(quiet_s=0)
    for number, request in enumerate(requests):
        if request.session:
            yield request.session
            continue
        job = Job(Prefix(request.keys.tobytes(), request.prompt_tokens, Unit.TOKENS, exact=True))
        inferred = tracker.identify(job, request.time)
        yield inferred.id if inferred else str(number)


def _by_user(sessions: Iterable[list[Logged]]) -> list[list[Logged]]:
    """Join each session of several turns to one that had just ended, as the same user's next task.

    Otherwise both would run at once on a slower fleet, as if it had more users.
    """
    users: list[list[Logged]] = []
    ends: list[tuple[float, int]] = []  # This heap has the end of each user's last session.
    for turns in sessions:
        if len(turns) < 2 or not all(turn.ended_at for turn in turns):
            users.append(turns)
            continue
        while ends and ends[0][0] < turns[0].time - _NEXT_TASK_S:
            heappop(ends)
        if ends and ends[0][0] <= turns[0].time:
            _, user = heappop(ends)
            users[user] += turns
        else:
            user = len(users)
            users.append(list(turns))
        heappush(ends, (max(turn.ended_at or 0 for turn in turns), user))
    return users


def _threads(turns: list[Logged]) -> list[list[Logged]]:
    """Split a session so that each turn follows one that had ended. Others ran side by side."""
    threads: list[list[Logged]] = []
    for turn in turns:
        ended = (it for it in threads if (it[-1].ended_at or turn.time + 1) <= turn.time + _CLOCK_S)
        if (thread := next(ended, None)) is None:
            threads.append(thread := [])
        thread.append(turn)
    return threads


def _with_reply(turn: Logged, following: Logged | None) -> "array[int]":
    """Add the keys of the reply, as far as the next turn found that in the cache."""
    if following and following.timing and following.keys[: len(turn.keys)] == turn.keys:
        reused = min(following.timing.cached_tokens or 0, turn.prompt_tokens + turn.output_tokens)
        return following.keys[: max(len(turn.keys), reused // BLOCK)]
    return turn.keys

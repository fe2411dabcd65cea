"""Traffic as the simulator knows it: times, lengths and the identity of each block."""

from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from random import Random
from typing import Any, TypeVar

from prefixgate.routing.prompt.hashing import chain

_MOST_SPREAD_S = 120.0
_BLOCKS_A_PROMPT = 64


class TraceError(Exception):
    """The traffic cannot be read or replayed. The message says where and why."""


@dataclass(slots=True, frozen=True)
class TraceCall:
    time: float  # It is in seconds from the start, or in a session from the end of the call before.
    # There is one for each whole block of the prompt, and then of the output if that is known.
    keys: "array[int]"
    prompt_tokens: int
    output_tokens: int
    streamed: bool = True
    account: str = ""
    weight: float = 1.0
    background: bool = False
    shared_keys: int = 0  # Other sessions have this many of its keys too, and so will its copies.
    counted: bool = True  # Otherwise it only warms the caches.
    ids: "array[int] | None" = None  # A replay on real engines sends these, if they are known.


@dataclass(slots=True, frozen=True)
class Timeline:
    """Calls that arrive whatever the fleet does. Its load is a multiple of its recorded speed."""

    name: str
    block: int
    calls: list[TraceCall]  # They are in order of time.
    load: float = 1.0  # This load is used if none is given.


@dataclass(slots=True, frozen=True)
class Sessions:
    """Agents, each of which waits for a reply before its next call. Its load is their number."""

    name: str
    block: int
    sessions: list[list[TraceCall]]
    load: float = 56
    duration_s: float = 1500.0


@dataclass(slots=True, frozen=True)
class RecordedSession:
    start: float
    threads: list[list[TraceCall]]  # Within each, a call waits for the reply to the one before.


@dataclass(slots=True, frozen=True)
class Recorded:
    """Sessions that begin when they did in a log. Its load is a multiple of the log's users."""

    name: str
    block: int
    sessions: list[RecordedSession]
    duration_s: float
    load: float = 1.0

    def copies(self, load: float, rng: Random) -> Iterator[RecordedSession]:
        """Yield `load` copies of each session, on average.

        Further copies begin a little earlier or later. That keeps the log's busy hours, but does
        not make all users act in the same second.
        """
        spread_s = min(_MOST_SPREAD_S, self.duration_s / 4)
        owed = rng.random()
        for session in self.sessions:
            copies, owed = divmod(owed + load, 1)
            for copy in range(int(copies)):
                start = abs(session.start + (rng.uniform(-spread_s, spread_s) if copy else 0))
                yield replace(session, start=min(start, 2 * self.duration_s - start))


Trace = Timeline | Sessions
Workload = Trace | Recorded
LOAD_UNITS = {
    Sessions: "agents",
    Recorded: "times the log's users",
    Timeline: "times the recorded speed",
}
_W = TypeVar("_W", bound=Workload)


def threads_of(workload: Workload) -> list[list[TraceCall]]:
    """Return all of a workload's calls, in lists."""
    if isinstance(workload, Recorded):
        return [thread for session in workload.sessions for thread in session.threads]
    return workload.sessions if isinstance(workload, Sessions) else [workload.calls]


def with_calls(workload: _W, change: Callable[[TraceCall], TraceCall], block: int) -> _W:
    """Return the workload with each call changed, and with this size of a block."""

    def changed(threads: list[list[TraceCall]]) -> list[list[TraceCall]]:
        return [list(map(change, calls)) for calls in threads]

    parts: dict[str, Any]
    if isinstance(workload, Recorded):
        parts = {"sessions": [replace(it, threads=changed(it.threads)) for it in workload.sessions]}
    elif isinstance(workload, Sessions):
        parts = {"sessions": changed(workload.sessions)}
    else:
        parts = {"calls": list(map(change, workload.calls))}
    return replace(workload, block=block, **parts)


def sped_up(workload: Recorded, factor: float) -> Recorded:
    """Return the workload with its starts and its pauses this many times closer together."""
    quick = with_calls(
        workload, lambda call: replace(call, time=call.time / factor), workload.block
    )
    sessions = [replace(each, start=each.start / factor) for each in quick.sessions]
    return replace(quick, sessions=sessions, duration_s=quick.duration_s / factor)


def coarsened(workload: _W, block: int) -> _W:
    """Return the workload in blocks of up to `block` tokens, if those are larger than its own."""
    step = max(1, block // workload.block)

    def thinned(call: TraceCall) -> TraceCall:
        return replace(call, keys=call.keys[step - 1 :: step], shared_keys=call.shared_keys // step)

    return with_calls(workload, thinned, step * workload.block)


def for_speed(workload: _W) -> _W:
    """Return the workload in blocks that are as large as its prompts allow."""
    prompts = [call.prompt_tokens for calls in threads_of(workload) for call in calls]
    return coarsened(workload, sum(prompts) // len(prompts) // _BLOCKS_A_PROMPT)


def chained(ids: Iterable[int], parent: int = 0) -> "array[int]":
    """Return keys for the blocks that `ids` name. Two are equal only if all ids up to them are."""
    return array("Q", chain(array("Q", ids).tobytes(), 8, parent))

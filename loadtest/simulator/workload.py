"""Traffic as the simulator knows it: times, lengths and the identity of each block."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, replace

from prefixgate.routing.hashing import chain


class TraceError(Exception):
    """The traffic cannot be read or replayed. The message says where and why."""


@dataclass(slots=True, frozen=True)
class Call:
    time: float  # Seconds from the start; in a session, from the end of the call before.
    keys: "array[int]"  # One for each whole block of the prompt, then of the output if known.
    prompt_tokens: int
    output_tokens: int
    streamed: bool = True
    account: str = ""
    weight: float = 1.0


@dataclass(slots=True, frozen=True)
class Timeline:
    """Calls that arrive whatever the fleet does. Its load is a multiple of its recorded speed."""

    name: str
    block: int
    calls: list[Call]  # In order of time.
    load: float = 1.0  # A load that suits it, for when none is given.


@dataclass(slots=True, frozen=True)
class Sessions:
    """Agents, each of which waits for a reply before its next call. Its load is their number."""

    name: str
    block: int
    sessions: list[list[Call]]
    load: float = 56
    duration_s: float = 1500.0


Workload = Timeline | Sessions


def coarsened(workload: Workload, block: int) -> Workload:
    """In blocks of at most `block` tokens, if those are larger than its own."""
    step = max(1, block // workload.block)

    def thinned(calls: list[Call]) -> list[Call]:
        return [replace(call, keys=call.keys[step - 1 :: step]) for call in calls]

    if isinstance(workload, Sessions):
        sessions = list(map(thinned, workload.sessions))
        return replace(workload, block=step * workload.block, sessions=sessions)
    return replace(workload, block=step * workload.block, calls=thinned(workload.calls))


def chained(ids: Iterable[int], parent: int = 0) -> "array[int]":
    """Keys for blocks named by `ids`: equal only where all the ids up to there are."""
    return array("Q", chain(array("Q", ids).tobytes(), 8, parent))

"""Traffic as the simulator knows it: times, lengths and the identity of each block."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from random import Random

from prefixgate.routing.prompt.hashing import block_keys, chain

_BLOCK = 64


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


Workload = Timeline | Sessions


def coarsened(workload: Workload, block: int) -> Workload:
    """Return the workload in blocks of up to `block` tokens, if those are larger than its own."""
    step = max(1, block // workload.block)

    def thinned(calls: list[TraceCall]) -> list[TraceCall]:
        return [replace(call, keys=call.keys[step - 1 :: step]) for call in calls]

    if isinstance(workload, Sessions):
        sessions = list(map(thinned, workload.sessions))
        return replace(workload, block=step * workload.block, sessions=sessions)
    return replace(workload, block=step * workload.block, calls=thinned(workload.calls))


def chained(ids: Iterable[int], parent: int = 0) -> "array[int]":
    """Return keys for the blocks that `ids` name. Two are equal only if all ids up to them are."""
    return array("Q", chain(array("Q", ids).tobytes(), 8, parent))


@dataclass(frozen=True, slots=True)
class Logged:
    """One request from a token log."""

    time: float
    # It is None where the log was sampled, and the prompt then matches nothing.
    ids: Sequence[int] | None
    root: int  # This is the root key of its adapter, salt and media.
    prompt_tokens: int
    output_tokens: int
    streamed: bool


def replay(name: str, requests: Iterable[Logged]) -> Timeline:
    rng = Random(0)
    calls = sorted((_call(request, rng) for request in requests), key=lambda call: call.time)
    if not calls:
        raise TraceError(f"{name} has no request whose prompt's length is known")
    return Timeline(name, _BLOCK, [replace(call, time=call.time - calls[0].time) for call in calls])


def _call(request: Logged, rng: Random) -> TraceCall:
    if request.ids is None:
        keys = chained(range(request.prompt_tokens // _BLOCK), rng.getrandbits(64))
    else:
        keys = array("Q", block_keys(request.ids, _BLOCK, request.root))
    output = max(1, request.output_tokens)
    return TraceCall(request.time, keys, request.prompt_tokens, output, request.streamed)

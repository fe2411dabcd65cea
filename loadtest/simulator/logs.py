"""Traffic from a token log's records."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from random import Random

from prefixgate.loadtest.simulator.workload import Call, Timeline, TraceError, chained
from prefixgate.routing.hashing import block_keys

_BLOCK = 64


@dataclass(frozen=True, slots=True)
class Logged:
    time: float
    ids: Sequence[int] | None  # None where the log was sampled: such a prompt matches nothing.
    root: int  # Of its adapter, salt and media.
    prompt_tokens: int
    output_tokens: int
    streamed: bool


def replay(name: str, requests: Iterable[Logged]) -> Timeline:
    rng = Random(0)
    calls = sorted((_call(request, rng) for request in requests), key=lambda call: call.time)
    if not calls:
        raise TraceError(f"{name} has no request whose prompt's length is known")
    return Timeline(name, _BLOCK, [replace(call, time=call.time - calls[0].time) for call in calls])


def _call(request: Logged, rng: Random) -> Call:
    if request.ids is None:
        keys = chained(range(request.prompt_tokens // _BLOCK), rng.getrandbits(64))
    else:
        keys = array("Q", block_keys(request.ids, _BLOCK, request.root))
    output = max(1, request.output_tokens)
    return Call(request.time, keys, request.prompt_tokens, output, request.streamed)

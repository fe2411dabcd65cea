"""The simulator's workloads as traffic to send: found by name, made smaller, and put in words."""

from dataclasses import replace
from itertools import count
from pathlib import Path
from random import Random

from prefixgate.loadtest.client.text import words
from prefixgate.loadtest.simulator.builtin import BUILT_IN
from prefixgate.loadtest.simulator.traces import read_trace
from prefixgate.loadtest.simulator.workload import Call, Sessions, TraceError, Workload

_MIN_BLOCK = 16  # vLLM's default.


def load_workload(name: str, seed: int) -> Workload:
    """A built-in workload, or the trace at that path. Raises TraceError."""
    if name in BUILT_IN:
        return BUILT_IN[name](Random(seed))
    if not Path(name).exists():
        raise TraceError(f"{name} is neither a file nor one of {', '.join(BUILT_IN)}")
    return read_trace(Path(name))


def shrunk(workload: Workload, factor: int) -> Workload:
    """Every prompt and reply `factor` times shorter, sharing the same prefixes."""
    old = workload.block
    stride = next(n for n in count(1) if n * old % factor == 0 and n * old >= _MIN_BLOCK * factor)
    block = stride * old // factor

    def shrink(call: Call) -> Call:
        return replace(
            call,
            keys=call.keys[stride - 1 :: stride],
            prompt_tokens=max(1, call.prompt_tokens // factor),
            output_tokens=max(1, round(call.output_tokens / factor)),
        )

    if isinstance(workload, Sessions):
        sessions = [list(map(shrink, calls)) for calls in workload.sessions]
        return replace(workload, block=block, sessions=sessions)
    return replace(workload, block=block, calls=list(map(shrink, workload.calls)))


def prompt_text(call: Call, block: int, salt: str, filler: object) -> str:
    """Equal keys give equal text. `filler` seeds a last, partial block that has no key."""
    whole, rest = divmod(call.prompt_tokens, block)
    parts = [words(f"{salt} {key}", block) for key in call.keys[:whole]]
    last = call.keys[whole] if whole < len(call.keys) else f"filler {filler}"
    return "".join(parts) + words(f"{salt} {last}", rest)

"""Seeded workloads that need no file. At load 1 each keeps eight default engines busy."""

from array import array
from collections.abc import Callable, Iterator
from random import Random

from prefixgate.loadtest.simulator.workload import Sessions, Timeline, Trace, TraceCall, chained

_BLOCK = 64
_DURATION_S = 300.0


class _Text:
    """A prompt that can be continued in several ways."""

    def __init__(self, rng: Random, tokens: int = 0, keys: "array[int] | None" = None) -> None:
        self._rng, self.tokens, self.keys = rng, tokens, keys or array("Q")

    def plus(self, tokens: int) -> "_Text":
        blocks = (self.tokens + tokens) // _BLOCK - len(self.keys)
        new = chained(range(blocks), self._rng.getrandbits(64))
        return _Text(self._rng, self.tokens + tokens, self.keys + new)


def _size(rng: Random, median: int) -> int:
    return 1 + int(median * min(8.0, rng.lognormvariate(0, 0.7)))


def _arrivals(rng: Random, per_s: float) -> Iterator[float]:
    time = 0.0
    while (time := time + rng.expovariate(per_s)) < _DURATION_S:
        yield time


def _one_shot(name: str, rng: Random, per_s: float, prompt: Callable[[], _Text]) -> Timeline:
    calls = []
    for time in _arrivals(rng, per_s):
        text = prompt()
        calls.append(TraceCall(time, text.keys, text.tokens, _size(rng, 120)))
    return Timeline(name, _BLOCK, calls)


def _unique(rng: Random) -> Timeline:
    return _one_shot("unique", rng, 16, lambda: _Text(rng).plus(_size(rng, 5000)))


def _hot(rng: Random) -> Timeline:
    """Four requests in five share one long system prompt."""
    prompts = [_Text(rng).plus(8000) for _ in range(21)]

    def prompt() -> _Text:
        system = prompts[0] if rng.random() < 0.8 else rng.choice(prompts[1:])
        return system.plus(_size(rng, 2000))

    return _one_shot("hot", rng, 30, prompt)


def _rag(rng: Random) -> Timeline:
    """Ask questions about documents of uneven popularity, more than the fleet can hold."""
    system = _Text(rng).plus(500)
    documents = [system.plus(_size(rng, 12_000)) for _ in range(400)]
    weights = [(rank + 1) ** -0.7 for rank in range(len(documents))]
    return _one_shot(
        "rag", rng, 16, lambda: rng.choices(documents, weights)[0].plus(_size(rng, 150))
    )


def _chat(rng: Random) -> Timeline:
    system = _Text(rng).plus(1500)
    calls = []
    for time in _arrivals(rng, 7):
        text = system
        while time < _DURATION_S:
            text = text.plus(_size(rng, 1200))
            output = _size(rng, 150)
            answered = text.plus(output)
            calls.append(TraceCall(time, answered.keys, text.tokens, output))
            if rng.random() < 0.2 or answered.tokens > 60_000:
                break
            text, time = answered, time + 10 + rng.expovariate(1 / 15)
    return Timeline("chat", _BLOCK, sorted(calls, key=lambda call: call.time))


def _agents(rng: Random) -> Sessions:
    """Build long sessions of tool calls, half of which are not streamed."""
    sessions = []
    for _ in range(100):
        text, streamed = _Text(rng).plus(12_000 + _size(rng, 4000)), rng.random() < 0.5
        calls = []
        for _ in range(_size(rng, 20)):
            output = _size(rng, 200)
            answered = text.plus(output)
            pause = min(60.0, rng.lognormvariate(1.5, 1))
            calls.append(TraceCall(pause, answered.keys, text.tokens, output, streamed))
            text = answered.plus(_size(rng, 2000))
            if text.tokens > 120_000:
                break
        sessions.append(calls)
    return Sessions("agents", _BLOCK, sessions, load=64, duration_s=600)


BUILT_IN: dict[str, Callable[[Random], Trace]] = {
    "chat": _chat,
    "rag": _rag,
    "agents": _agents,
    "hot": _hot,
    "unique": _unique,
}

"""A modelled replica, a request in flight, and what stands between the two."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from prefixgate.loadtest.simulator.engines import Windows
from prefixgate.loadtest.simulator.workload import Call
from prefixgate.replicas.sim.engine import Engine
from prefixgate.replicas.sim.work import Request, Step
from prefixgate.routing.messages import EngineLoad


@dataclass(slots=True, eq=False)
class Flight:
    call: Call
    keys: list[int]  # The call's, made distinct for each replay of a session.
    arrival: float
    session: Iterator[Call] | None = None  # The calls that follow this one.
    salt: int = 0
    expected_cached: int = 0
    label: str = ""
    second_leg: "Flight | None" = None  # If it only computes that one's prompt.
    remote_hit: int | None = None  # That of its first leg, if it has had one.


class Replica:
    def __init__(self, number: int, engine: Engine[Flight], windows: Windows | None) -> None:
        self.number = number
        self.engine = engine
        self.stated_slots: int | None = None
        self.pull_token_s = 0.0
        self.gauges = EngineLoad(0, 0, 0.0)
        self._windows = windows
        self._block = engine.config.block_size

    def publish_gauges(self) -> None:
        """As in vLLM, they show the end of the last step, and nothing that has come since."""
        engine = self.engine
        self.gauges = EngineLoad(len(engine.running), engine.held_back, engine.usage)

    def cached_tokens(self, flight: Flight, *, tiers: bool) -> int:
        """The truth, counting prompts that wait here: a perfect index."""
        blocks = self._cached_blocks(flight, tiers=tiers)
        if self._windows is not None:
            blocks = self._windows.usable(flight.keys, blocks)
        return blocks * self._block

    def add(self, flight: Flight, now: float) -> None:
        call = flight.call
        request = Request(flight.keys, call.prompt_tokens, call.output_tokens, flight)
        if flight.remote_hit is not None:
            request.pull_token_s = self.pull_token_s
        if self._windows is not None:
            blocks = self._cached_blocks(flight, tiers=True)
            request.hit_limit = self._windows.usable(flight.keys, blocks) * self._block
            self._windows.keep(flight.keys, blocks, call.prompt_tokens // self._block)
        self.engine.add(request, now)

    def _cached_blocks(self, flight: Flight, *, tiers: bool) -> int:
        keys, match = flight.keys, self.engine.cache.match
        limit = (flight.call.prompt_tokens - 1) // self._block
        if not limit:
            return 0
        blocks = 0
        if match(keys[:1]):
            blocks = bisect_left(keys, True, 1, limit, key=lambda key: not match((key,)))
        for other in (*self.engine.running[-1:], *self.engine.waiting):
            end = min(limit, other.prompt_tokens // self._block)
            while blocks < end and other.keys[blocks] == keys[blocks]:
                blocks += 1
        if tiers and (below := self.engine.tiers) is not None:
            blocks += sum(below.match(keys[blocks:limit]))
        return blocks


# A flight and the replica that it goes to; None if it is refused.
Verdict = tuple[Flight, Replica | None]


class Router(Protocol):
    @property
    def wake_at(self) -> float:
        """When `wake` next has something to do; infinite if never."""

    def arrive(self, flight: Flight, now: float) -> list[Verdict]: ...

    def stepped(self, replica: Replica, step: Step[Flight]) -> None: ...

    def wake(self, now: float) -> list[Verdict]: ...

"""A run with an endless batch beside its workload, which the gateway serves as background work."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from random import Random

from prefixgate.config.routing import RoutingSettings
from prefixgate.loadtest.simulator.engines import Flight, SimReplica, Verdict
from prefixgate.loadtest.simulator.gateway import GatewayRouter
from prefixgate.loadtest.simulator.result import Result
from prefixgate.loadtest.simulator.run import Run, Scenario
from prefixgate.loadtest.simulator.workload import TraceCall, chained
from prefixgate.replicas.sim.work import SimRequest

_WAITING_LINES = 16  # For each replica, so many lines always wait in the gateway.


def batch_lines(rng: Random, block: int, prompt: int, output: int) -> Iterator[TraceCall]:
    """Yield lines that share nothing, with lengths that scatter around these medians."""
    while True:
        tokens, length = (1 + int(n * min(8, rng.lognormvariate(0, 0.7))) for n in (prompt, output))
        keys = chained(range((tokens + length) // block), rng.getrandbits(64))
        yield TraceCall(0, keys, tokens, length, account="batch", background=True)


@dataclass(frozen=True, slots=True)
class BatchResult:
    online: Result
    lines_per_s: float
    preempted_share: float  # There were this many stops for each line that was finished.


class RunWithBatch(Run):
    """The scenario's workload must be one of sessions, whose duration is the batch's too."""

    _router: GatewayRouter

    def __init__(
        self, scenario: Scenario, settings: RoutingSettings, lines: Iterator[TraceCall]
    ) -> None:
        super().__init__(scenario, settings, None)
        self._router.scheduler.background.targets = scenario.limits
        self._lines = lines
        self._running: dict[Flight, tuple[SimReplica, SimRequest[Flight]]] = {}
        self._lines_done = self._preempted = 0
        if not scenario.load:
            self._arrivals.clear()

    def result(self) -> BatchResult:
        self._apply([], 0.0)
        online = self.finish()
        share = self._preempted / max(1, self._lines_done)
        return BatchResult(online, self._lines_done / self._end, share)

    def _apply(self, verdicts: list[Verdict], now: float) -> None:
        router, waiting = self._router, self._router.scheduler.background.waiting
        for flight, replica in verdicts:
            if replica and flight.call.background:
                self._running[flight] = replica, replica.add(flight, now)
                self._schedule_step(replica)
        for flight in router.preempt(now):
            self._stop(flight, now)
        super()._apply([each for each in verdicts if not each[0].call.background], now)
        while now < self._end and len(waiting) < _WAITING_LINES * len(self._replicas):
            call = next(self._lines)
            router.arrive(Flight(call, call.keys.tolist(), now), now)

    def _stop(self, flight: Flight, now: float) -> None:
        """The line goes on later, with its output so far as a part of its prompt."""
        replica, request = self._running.pop(flight)
        replica.engine.remove(request, now)
        self._schedule_step(replica)
        self._preempted += 1
        call, done = flight.call, request.generated
        rest = replace(
            call, prompt_tokens=call.prompt_tokens + done, output_tokens=call.output_tokens - done
        )
        self._router.arrive(Flight(rest, flight.keys, now, resumed=True), now)

    def _finished(self, request: SimRequest[Flight], replica: SimReplica, now: float) -> None:
        if self._running.pop(request.tag, None):
            self._lines_done += now <= self._end
        else:
            super()._finished(request, replica, now)

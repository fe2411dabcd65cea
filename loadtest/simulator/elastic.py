"""Runs fleets that grow and shrink while the number of agents moves, in simulated time.

Each model has a run of its own. They advance side by side, and share nothing but their GPUs.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from math import inf
from random import Random

from prefixgate.config.routing import RoutingSettings
from prefixgate.loadtest.simulator.engines import Flight, SimReplica, Verdict
from prefixgate.loadtest.simulator.gateway import GatewayRouter
from prefixgate.loadtest.simulator.run import Run, Scenario
from prefixgate.loadtest.simulator.workload import Sessions, TraceCall
from prefixgate.replicas.sim.engine import SimEngine
from prefixgate.replicas.sim.tiers import LruStore
from prefixgate.replicas.sim.work import SimRequest
from prefixgate.routing.autoscaler import Autoscaler, by_need, donors

HOUR_S = 3600
TICK_S = 5.0  # Fleets are resized this often.


@dataclass(slots=True)
class Usage:
    """What one model's fleet achieved and what it took. Requests count by their hour of arrival."""

    requests: Counter[int] = field(default_factory=Counter)
    in_time: Counter[int] = field(default_factory=Counter)
    gpu_hours: float = 0  # A replica holds its GPU from its start to the end of its drain.
    most_gpus: int = 0
    starts: int = 0

    @property
    def share(self) -> float:
        return self.in_time.total() / max(1, self.requests.total())

    @property
    def worst_hour(self) -> float:
        return min(self.in_time[hour] / count for hour, count in self.requests.items())


class ElasticRun(Run):
    """One model. Its scenario's fleet is the largest that it may have, with a GPU a replica."""

    def __init__(
        self, scenario: Scenario, agents: Callable[[float], float], replicas: int, start_s: float
    ) -> None:
        """It begins with `replicas` ready. `agents` gives their number at each time."""
        self.usage, self.start_s = Usage(), start_s
        self._agents, self._present = agents, 0
        super().__init__(scenario, RoutingSettings(), self._served)
        assert isinstance(self._router, GatewayRouter)
        self._gateway = self._router
        self.scheduler = self._gateway.scheduler
        self.ready, self._stopped = self._replicas[:replicas], self._replicas[replicas:]
        self._starting: list[tuple[float, SimReplica]] = []
        self._draining: list[SimReplica] = []
        self._now = 0.0
        for replica in self._stopped:
            self._gateway.remove(replica, 0)

    @property
    def count(self) -> int:
        return len(self.ready) + len(self._starting)

    @property
    def gpus(self) -> int:
        return self.count + self.draining

    @property
    def draining(self) -> int:
        return len(self._draining)

    @property
    def queue_length(self) -> int:
        return self.scheduler.waiting + sum(each.gauges.waiting for each in self.ready)

    def need(self) -> float:
        return self.scheduler.wanted(self._scenario.limits, self.start_s, self._now).need

    def tick(self, now: float) -> None:
        """Run until `now`, and then let agents join, starts end and drained replicas go."""
        self.run_until(now)
        self.usage.gpu_hours += self.gpus * (now - self._now) / HOUR_S
        self.usage.most_gpus, self._now = max(self.usage.most_gpus, self.gpus), now
        while self._present < round(self._agents(now)):
            self._present += 1
            self._plan_next_call(
                iter(()), 0, now + self._rng.uniform(0, 60 if now == 0 else TICK_S)
            )
        while self._starting and self._starting[0][0] <= now:
            self.ready.append(replica := self._starting.pop(0)[1])
            self._gateway.announce(replica, now, ready=True)
        for replica in [each for each in self._draining if each.engine.wake_at is None]:
            self._draining.remove(replica)
            self._stopped.append(replica)
            self._gateway.remove(replica, now)

    def grow(self) -> None:
        """Start a replica with empty caches, unless every one is in use or still draining."""
        if self._stopped:
            replica = self._stopped.pop(0)
            if tiers := replica.engine.tiers:
                tiers.host = LruStore(tiers.host.capacity)
            replica.engine = SimEngine(replica.engine.config, tiers)
            self._starting.append((self._now + self.start_s, replica))
            self.usage.starts += 1

    def shrink(self) -> None:
        """Give up a start, or else drain the replica whose cache costs least to lose."""
        if self._starting:
            self._stopped.append(self._starting.pop()[1])
            return
        values = self.scheduler.cache_values(self._now)
        replica = min(self.ready, key=lambda each: values[str(each.number)])
        self.ready.remove(replica)
        self._draining.append(replica)
        self._gateway.announce(replica, self._now, ready=False)

    def resize(self, count: int) -> None:
        for _ in range(count - self.count):
            self.grow()
        for _ in range(self.count - count):
            self.shrink()

    def _plan(self, rng: Random) -> None:
        workload = self._scenario.workload
        assert isinstance(workload, Sessions)
        self._sessions = cycle(rng.sample(workload.sessions, len(workload.sessions)))
        self._end, self._rng = workload.duration_s, rng

    def _plan_next_call(self, session: Iterator[TraceCall], salt: int, now: float) -> None:
        if self._present > round(self._agents(now)):
            self._present -= 1
        else:
            super()._plan_next_call(session, salt, now)

    def _apply(self, verdicts: list[Verdict], now: float) -> None:
        for flight, replica in verdicts:
            self.usage.requests[int(flight.arrival // HOUR_S)] += replica is None
        super()._apply(verdicts, now)

    def _served(self, request: SimRequest[Flight]) -> None:
        arrival = request.tag.arrival
        first_s, total_s = (
            (request.first_token_at or 0) - arrival,
            (request.finished_at or 0) - arrival,
        )
        self.usage.requests[hour := int(arrival // HOUR_S)] += 1
        self.usage.in_time[hour] += self._scenario.limits.met(first_s, total_s, request.generated)


# A controller is called at each tick, and resizes the runs.
Controller = Callable[[float], None]


def run_together(runs: Sequence[ElasticRun], controller: Controller, seconds: float) -> None:
    for tick in range(int(seconds / TICK_S) + 1):
        for run in runs:
            run.tick(tick * TICK_S)
        controller(tick * TICK_S)
    for run in runs:
        run.run_until(inf)


def autoscaled(runs: Sequence[ElasticRun], least: int, most: int, gpus: float = inf) -> Controller:
    """Resize the runs as the gateway would, with this many GPUs for all of them."""
    run_of = {Autoscaler(least, most, 0): run for run in runs}

    def control(now: float) -> None:
        for scaler, run in run_of.items():
            scaler.count, scaler.start_s = run.count, run.start_s
            scaler.observe(run.need(), now)
            if scaler.should_shrink(now):
                scaler.shrank(now)
                run.shrink()
        free = gpus - sum(run.gpus for run in runs)
        freeing = sum(run.draining for run in runs)
        while needy := by_need(run_of):
            if free < 1:
                break
            free -= 1
            needy[0].grew(now)
            run_of[needy[0]].grow()
        for scaler in needy[freeing:]:
            others = [each for each in run_of if each is not scaler]
            if donor := next(donors(scaler.pressure(scaler.count), others, now), None):
                donor.shrank(now)
                run_of[donor].shrink()

    return control

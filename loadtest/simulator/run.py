"""Runs a workload through a router on a modelled fleet, and sweeps the load for its capacity."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from heapq import heappop, heappush
from itertools import count, cycle
from math import inf
from random import Random

from prefixgate.config.models import Targets
from prefixgate.config.routing import RoutingSettings
from prefixgate.loadtest.simulator.engines import (
    FleetSpec,
    Flight,
    Router,
    SimReplica,
    Verdict,
    Windows,
)
from prefixgate.loadtest.simulator.gateway import GatewayRouter
from prefixgate.loadtest.simulator.peers import BASELINES, POOLED, RuleRouter
from prefixgate.loadtest.simulator.result import Result, Tally, mean_of
from prefixgate.loadtest.simulator.workload import (
    Recorded,
    Sessions,
    TraceCall,
    TraceError,
    Workload,
    threads_of,
)
from prefixgate.replicas.progress_bars import Bar
from prefixgate.replicas.sim.engine import BlockCache, SimEngine
from prefixgate.replicas.sim.work import SimRequest
from prefixgate.replicas.wording import some
from prefixgate.routing.prompt.hashing import chain

_GAUGES_S = 2.0
_VERDICT_S = 1.0  # A run that only has to pass or fail is judged this often.
_STAGGER_S = 60.0  # Agents start at random moments within this time.

# A contender is the gateway with these settings, or the name of a baseline.
Contender = RoutingSettings | str
Watch = Callable[[SimRequest[Flight]], None]  # It is called with each request that was served.

# Capacity is the load at which this share is in time. A sweep changes the load by a factor of
# `_STEP`.
IN_TIME = 0.9
_STEP = 1.15
_MAX_STEPS = 30


@dataclass(frozen=True, slots=True)
class Scenario:
    """Everything that fixes the result of a run, apart from the router."""

    workload: Workload
    load: float
    fleet: FleetSpec = field(default_factory=FleetSpec)
    limits: Targets = field(default_factory=Targets)
    seed: int = 0
    pace: float = 1.0  # It divides all of the workload's times, to keep up with a faster fleet.
    blind: bool = False  # A baseline knows nothing of the tiers.


def simulate(scenario: Scenario, contender: Contender, watch: Watch | None = None) -> Result:
    return Run(scenario, contender, watch).finish()


class Run:
    """One run, as a loop over three kinds of event: arrivals, engine steps and router timers."""

    def __init__(self, scenario: Scenario, contender: Contender, watch: Watch | None) -> None:
        self._watch = watch
        self._scenario = scenario
        self._replicas = _replicas(scenario, pooled=contender == POOLED)
        self._router: Router
        if isinstance(contender, str):
            rule, rng = BASELINES[contender], Random(scenario.seed)
            self._router = RuleRouter(rule, self._replicas, rng, blind=scenario.blind)
        else:
            self._router = GatewayRouter(
                contender, self._replicas, scenario.fleet, scenario.limits, _GAUGES_S
            )
        self._end = inf
        self._wakes = [inf] * len(self._replicas)
        self._arrivals: list[tuple[float, int, TraceCall, Iterator[TraceCall] | None, int]] = []
        self._order = count()
        self._calls = 0  # So many will arrive, unless the run ends at a fixed time instead.
        self._counted = 0  # This many of those count in the result, if the workload is a log's.
        self._plan(Random(scenario.seed))
        self._bar = Bar(
            f"Simulating {some(len(self._replicas), 'replica')} at load {scenario.load:.3g}", 1
        )
        self._tally = Tally(scenario.limits, len(self._replicas), self._end)

    def finish(self) -> Result:
        with self._bar:
            self.run_until(inf)
        return self._tally.result()

    def passes(self) -> bool:
        """Whether enough requests are in time. A log's run stops as soon as that is certain."""
        with self._bar:
            now = 0.0
            while (now := self.run_until(now + _VERDICT_S)) < inf:
                lowest, highest = self._tally.in_time_between(self._counted)
                if self._counted and not lowest < IN_TIME <= highest:
                    return lowest >= IN_TIME
        return self._tally.result().in_time >= IN_TIME

    def run_until(self, end: float) -> float:
        """Return the time of the next event, which is infinity once the run is over."""
        arrivals, wakes, router = self._arrivals, self._wakes, self._router
        while True:
            step_at, router_at = min(wakes), router.wake_at
            now = min(step_at, router_at, arrivals[0][0] if arrivals else inf)
            if now >= end:
                return now
            if now == step_at:
                self._advance(self._replicas[wakes.index(now)], now)
            elif now == router_at:
                self._apply(router.wake(now), now)
            else:
                self._arrive(now)

    def _plan(self, rng: Random) -> None:
        workload, load, pace = self._scenario.workload, self._scenario.load, self._scenario.pace
        if isinstance(workload, Sessions):
            self._sessions: Iterator[list[TraceCall]] = cycle(
                rng.sample(workload.sessions, len(workload.sessions))
            )
            self._end = workload.duration_s / pace
            for _ in range(max(1, round(load))):
                start = rng.uniform(0, min(_STAGGER_S / pace, self._end / 10))
                self._plan_next_call(iter(()), 0, start)
            return
        if isinstance(workload, Recorded):
            self._sessions = iter(())
            for salt, session in enumerate(workload.copies(load, rng), start=1):
                for thread in session.threads:
                    self._calls += len(thread)
                    self._counted += sum(call.counted for call in thread)
                    self._plan_next_call(iter(thread), salt, session.start / pace)
            return
        self._calls = len(workload.calls)
        for call in workload.calls:
            # A few milliseconds of jitter make each seed order a burst differently.
            time = (call.time / load + rng.uniform(0, 0.005)) / pace
            heappush(self._arrivals, (time, next(self._order), call, None, 0))

    def _plan_next_call(self, session: Iterator[TraceCall], salt: int, now: float) -> None:
        """Plan an agent's next call, and give it a new session when this one is over."""
        if (call := next(session, None)) is None:
            session, salt = iter(next(self._sessions, ())), next(self._order) + 1
            call = next(session, None)
        if call and (time := now + call.time / self._scenario.pace) < self._end:
            heappush(self._arrivals, (time, next(self._order), call, session, salt))

    def _arrive(self, now: float) -> None:
        _, _, call, session, salt = heappop(self._arrivals)
        self._bar.done = self._bar.done + 1 / self._calls if self._calls else now / self._end
        shared = call.shared_keys if salt else len(call.keys)
        keys = call.keys[:shared].tolist() + chain(call.keys[shared:].tobytes(), 8, salt)
        self._apply(self._router.arrive(Flight(call, keys, now, session, salt), now), now)

    def _apply(self, verdicts: list[Verdict], now: float) -> None:
        for flight, replica in verdicts:
            if replica is None:
                self._tally.refused(flight, now)
                self._ended(flight, now + 1 / self._scenario.pace)  # It obeys Retry-After.
            else:
                replica.add(flight, now)
                self._schedule_step(replica)

    def _advance(self, replica: SimReplica, now: float) -> None:
        for step in replica.engine.advance(now):
            replica.publish_gauges()
            self._router.stepped(replica, step)
            for request in step.finished:
                if not request.tag.second_leg:
                    self._finished(request, replica, now)
        self._schedule_step(replica)

    def _finished(self, request: SimRequest[Flight], replica: SimReplica, now: float) -> None:
        self._tally.served(request, replica.number)
        if self._watch:
            self._watch(request)
        self._ended(request.tag, now)

    def _schedule_step(self, replica: SimReplica) -> None:
        wake = replica.engine.wake_at
        self._wakes[replica.number] = inf if wake is None else wake

    def _ended(self, flight: Flight, now: float) -> None:
        if flight.session is not None:
            self._plan_next_call(flight.session, flight.salt, now)


def _replicas(scenario: Scenario, *, pooled: bool) -> list[SimReplica]:
    fleet, workload, rng = scenario.fleet, scenario.workload, Random(scenario.seed)
    groups = threads_of(workload)
    longest = max(call.prompt_tokens + call.output_tokens for calls in groups for call in calls)
    blocks = fleet.cache_tokens // workload.block
    if longest > blocks * workload.block:
        raise TraceError(
            f"{workload.name} has a request of {longest:,} tokens, which a cache of "
            f"{fleet.cache_tokens:,} cannot hold: raise --cache-tokens"
        )
    shared = BlockCache(blocks * fleet.size, pooled=True)
    shared_windows = Windows(fleet.cache_tokens * fleet.size)
    replicas = []
    for number, tiers in enumerate(fleet.tiers(workload.block)):
        engine: SimEngine[Flight] = SimEngine(fleet.config(number, workload.block, rng), tiers)
        windows = shared_windows if pooled else Windows(fleet.cache_tokens)
        if pooled:
            engine.cache = shared
        replicas.append(SimReplica(number, engine, windows if fleet.sliding_window else None))
        replicas[-1].stated_slots, replicas[-1].pull_token_s = fleet.slots, fleet.pull_token_s
    return replicas


@dataclass
class Series:
    """The results of one router on one fleet at several loads, and the capacity that they show."""

    name: str
    contender: Contender
    scenario: Scenario
    seeds: int
    # Each load has its mean over the seeds.
    results: dict[float, Result] = field(default_factory=dict)
    capacity: float | None = None

    def at(self, load: float) -> Result:
        if load not in self.results:
            seeds = range(self.scenario.seed, self.scenario.seed + self.seeds)
            runs = (replace(self.scenario, load=load, seed=seed) for seed in seeds)
            self.results[load] = mean_of([simulate(run, self.contender) for run in runs])
        return self.results[load]

    def sweep(self, load: float) -> float | None:
        """Step from `load` until the share in time crosses 90%, and interpolate the last step."""
        for _ in range(_MAX_STEPS):
            margin = self.at(load).in_time - IN_TIME
            further = load * _STEP if margin >= 0 else load / _STEP
            beyond = self.at(further).in_time - IN_TIME
            if (margin >= 0) != (beyond >= 0):
                self.capacity = load + (further - load) * margin / (margin - beyond)
                break
            load = further
        return self.capacity

"""Finds the fewest replicas that would serve a multiple of a log's users, on the simulator."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from math import ceil

from prefixgate.config.models import USUAL_DRAFTS, Targets
from prefixgate.config.routing import RoutingSettings
from prefixgate.gateway.capacity.traffic import Traffic
from prefixgate.loadtest.simulator.engines import FleetSpec, Flight
from prefixgate.loadtest.simulator.recorded import Logged, busiest, recorded
from prefixgate.loadtest.simulator.result import Result
from prefixgate.loadtest.simulator.run import IN_TIME, Run, Scenario, simulate
from prefixgate.loadtest.simulator.workload import Recorded, for_speed, threads_of
from prefixgate.replicas.progress_bars import Bar
from prefixgate.replicas.sim.work import SimRequest
from prefixgate.replicas.wording import some

# These bound the time that a plan takes. A run replays about `_RUN_REQUESTS`, which are copied from
# at least `_FEWEST_LOGGED` of the log's requests. Smaller runs are repeated with other seeds.
_RUN_REQUESTS, _FEWEST_LOGGED, _MOST_SEEDS = 8000, 1000, 3
_MOST_REPLICAS = 128
_FEW_REPLICAS = 10  # Below this, one replica more or less is a large part of the answer.

_HOST_TIER, _DISK = 2, 20  # These are the sizes that are tried, in GPU caches.
_SHORT_LOG_S, _FEW_SESSIONS = 600, 20  # With less than these, the answer comes with a warning.
_BEYOND = 1.5  # A batch that is this many times the largest in the log is a guess.


@dataclass(frozen=True, slots=True)
class SizeResult:
    """What a fleet of one size gave, in the worst of its runs."""

    replicas: int
    result: Result
    largest_batch: int

    @property
    def passes(self) -> bool:
        return self.result.in_time >= IN_TIME


@dataclass(frozen=True, slots=True)
class Saving:
    change: str
    replicas: int | None


@dataclass(frozen=True, slots=True)
class Sizing:
    replicas: int | None  # It is None if no number of replicas meets the targets.
    sizes: list[SizeResult]  # They are in order of size, and before `scale`.
    scale: float  # The simulation had this many times fewer users than were asked for.
    logged_requests: int  # It replayed this many, from the log's busiest stretch.
    logged_s: float
    savings: list[Saving]
    extrapolations: list[str]


def plan(
    traffic: Traffic,
    users: float,
    fleet: FleetSpec,
    routing: RoutingSettings,
    targets: Targets,
    say: Callable[[str], None],
) -> Sizing:
    """`fleet` describes each engine. Raises TraceError if a request cannot fit one's cache."""
    window, warm_up = busiest(traffic.requests, max(_FEWEST_LOGGED, int(_RUN_REQUESTS / users)))
    served_by = max(1, len(traffic.replicas))
    workload = recorded(traffic.name, window, warm_up)
    quick, threads = for_speed(workload), len(threads_of(workload))

    def begin(load: float) -> tuple[Scenario, int, int]:
        """Return the scenario, its number of seeds, and the most replicas that are worth a try."""
        seeds = max(1, min(_MOST_SEEDS, int(_RUN_REQUESTS / (load * len(window)))))
        most = min(max(_MOST_REPLICAS, 4 * served_by), ceil(load) * threads)
        return Scenario(quick, load, fleet, targets), seeds, most

    def affordable(replicas: float) -> float:
        """Return the load to simulate, if the log's users take this many replicas."""
        return min(users, max(1, min(_RUN_REQUESTS / len(window), _MOST_REPLICAS / 4 / replicas)))

    def scaled(replicas: int | None) -> int | None:
        return replicas and max(1, ceil(replicas * users / load - 1e-9))

    # A very small part of the users would have too few sessions to judge by, or none.
    load = max(affordable(served_by), min(1, _FEW_SESSIONS / len(workload.sessions)))
    guess = ceil(served_by * load)
    while True:
        scenario, seeds, most = begin(load)
        search = _Trials(scenario, routing, seeds, say)
        fewest = _fewest(search.measure, guess, most)
        # If the logged fleet was mostly idle, a few replicas would be rounded up and multiplied.
        if not fewest or (more := affordable(fewest / load)) < min(users, 2 * load) or more <= load:
            break
        load, guess = more, ceil(fewest * more / load / 2)
        say(f"Trying {load:,.4g} times the users.")
    savings, changes = [], list(_changes(fleet, traffic))
    with Bar("Trying other engine settings", len(changes)) as bar:
        for change, changed in changes:
            say(f"Trying {change}.")
            other = _Trials(replace(scenario, fleet=changed), routing, seeds, say)
            savings.append(Saving(change, scaled(_fewest(other.judge, fewest or most, most))))
            bar.done += 1
    return Sizing(
        replicas=scaled(fewest),
        sizes=[search.sizes[size] for size in sorted(search.sizes)],
        scale=users / load,
        logged_requests=len(window) - warm_up,
        logged_s=window[-1].time - window[warm_up].time,
        savings=savings,
        extrapolations=list(
            _extrapolations(traffic, workload, fleet, search.sizes.get(fewest or 0), users / load)
        ),
    )


def _fewest(passes: Callable[[int], bool], guess: int, most: int) -> int | None:
    """Double the guess until it passes, and then halve the gap to the largest that failed."""
    too_few, enough = 0, min(guess, most)
    while not passes(enough):
        if enough >= most:
            return None
        too_few, enough = enough, min(most, 2 * enough)
    while enough - too_few > 1:
        middle = (too_few + enough + 1) // 2
        too_few, enough = (too_few, middle) if passes(middle) else (middle, enough)
    return enough


class _Trials:
    """Tries one scenario on fleets of several sizes. A size must pass with every seed."""

    def __init__(
        self, scenario: Scenario, routing: RoutingSettings, seeds: int, say: Callable[[str], None]
    ) -> None:
        self.sizes: dict[int, SizeResult] = {}
        self._scenario, self._routing, self._seeds, self._say = scenario, routing, seeds, say

    def measure(self, replicas: int) -> bool:
        """Return whether this size passes, and keep its figures in `sizes`."""
        runs = []
        for scenario in self._scenarios(replicas):
            runs.append(self._run(scenario))
            if not runs[-1].passes:
                break
        worst = self.sizes[replicas] = min(runs, key=lambda run: run.result.in_time)
        self._say(f"{some(replicas, 'replica')}: {worst.result.in_time:.1%} in time.")
        return worst.passes

    def judge(self, replicas: int) -> bool:
        """Return whether this size passes. That is quicker, above all for an overloaded fleet."""
        passes = all(Run(it, self._routing, None).passes() for it in self._scenarios(replicas))
        self._say(f"{some(replicas, 'replica')}: {'enough' if passes else 'too few'}.")
        return passes

    def _scenarios(self, replicas: int) -> Iterator[Scenario]:
        fleet = replace(self._scenario.fleet, replicas=replicas)
        return (replace(self._scenario, fleet=fleet, seed=seed) for seed in range(self._seeds))

    def _run(self, scenario: Scenario) -> SizeResult:
        spans = list[_Span]()

        def watch(served: SimRequest[Flight]) -> None:
            spans.append((served.tag.replica, served.first_token_at or 0, served.finished_at or 0))

        result = simulate(scenario, self._routing, watch)
        return SizeResult(scenario.fleet.replicas, result, _largest_batch(spans))


_Span = tuple[object, float, float]  # An engine, and from when until when it decoded a request.


def _largest_batch(spans: Iterable[_Span]) -> int:
    changes = defaultdict[object, list[tuple[float, int]]](list)
    for engine, began, ended in spans:
        changes[engine] += [(began, 1), (ended, -1)]
    running = (accumulate(change for _, change in sorted(each)) for each in changes.values())
    return max(map(max, running), default=0)


def _logged_spans(requests: Iterable[Logged]) -> Iterator[_Span]:
    for timing in filter(None, (request.timing for request in requests)):
        yield timing.engine, timing.first_token_at or timing.sent_at, timing.ended_at


def _changes(fleet: FleetSpec, traffic: Traffic) -> Iterator[tuple[str, FleetSpec]]:
    """Yield each thing that the engines lack and that may save replicas, and then all together."""
    host, disk = _HOST_TIER * fleet.cache_tokens, _DISK * fleet.cache_tokens
    every = fleet
    if not fleet.profile.host_tokens:
        every = replace(fleet, host_tokens=host)
        yield f"a host tier of {host:,} tokens on each replica", every
    if not fleet.disk_tokens:
        alone = "" if fleet.profile.host_tokens else "that host tier and "
        every = replace(every, disk_tokens=disk)
        yield f"{alone}a shared disk of {disk:,} tokens", every
    if not fleet.drafts and (estimate := traffic.replies.estimate()):
        gain = estimate.tokens_per_step["suffix"][USUAL_DRAFTS]
        drafting = replace(fleet, tokens_per_step=gain, drafts=USUAL_DRAFTS)
        yield f"`speculation: suffix`, at the {gain:.2f} tokens a step of these replies", drafting
        if not fleet.disk_tokens:
            yield "all of these", replace(every, tokens_per_step=gain, drafts=USUAL_DRAFTS)


def _extrapolations(
    traffic: Traffic, workload: Recorded, fleet: FleetSpec, chosen: SizeResult | None, scale: float
) -> Iterator[str]:
    """Say where the answer rests on something that the log does not show."""
    seen = _largest_batch(_logged_spans(traffic.requests))
    if chosen and seen and chosen.largest_batch > _BEYOND * seen:
        yield (
            f"An engine would decode up to {chosen.largest_batch:,} requests at once, and in the "
            f"log none decoded more than {seen:,}."
        )
    timings = [request.timing for request in traffic.requests if request.timing]
    if fleet.profile.host_tokens and not any(it.host_tokens + it.disk_tokens for it in timings):
        yield (
            "The log has no hit from a tier, so the time to load from a tier is a typical value "
            "and not a measured one."
        )
    if fleet.drafts and not traffic.drafted:
        yield "The log shows no speculation, so the cost of drafts comes from the engine model."
    if workload.duration_s < _SHORT_LOG_S or len(workload.sessions) < _FEW_SESSIONS:
        yield (
            f"What was replayed has only {some(len(workload.sessions), 'user')} in "
            f"{workload.duration_s:,.0f} s. Other hours may be busier, or have longer sessions."
        )
    if scale > 1:
        yield (
            f"The simulation had {round(scale, 1):,g} times fewer users, and its answer was "
            "multiplied by that. A larger fleet evens out bursts better, so it may need less."
        )
    if scale > 1 and chosen and chosen.replicas < _FEW_REPLICAS:
        yield (
            f"The simulation needed only {some(chosen.replicas, 'replica')}, and rounding up to "
            f"that may have added {ceil(scale) - 1:,} to the answer. A log of busier hours "
            "gives a closer answer."
        )
    if scale < 1 and chosen and chosen.replicas > 1:
        yield (
            f"So few users have too few sessions to judge by. The simulation had {1 / scale:,.1f} "
            "times more, and its answer was divided by that. A small fleet may need one more."
        )

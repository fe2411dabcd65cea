"""What a run measures. Times count from arrival at the router, and a refusal is a failure."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from math import inf
from statistics import fmean

from prefixgate.config.models import Targets
from prefixgate.loadtest.simulator.engines import Flight
from prefixgate.replicas.sim.work import SimRequest


@dataclass(frozen=True, slots=True)
class Result:
    requests: float
    goodput: float  # This many requests were served within both limits.
    refused: float
    late_first_token: float
    slow_tokens: float
    hit_rate: float
    mean_latency_s: float
    p50_first_token_s: float
    p99_first_token_s: float
    tokens_per_s: float  # It counts prompt and output, from the start to the last reply.
    busiest_share: float  # The busiest replica served this share of the requests.
    match_error: float  # Expected and actual cached tokens differ by this share of all prompts.
    split_share: float = 0.0  # This share of the served requests used a prefill replica.
    mean_first_token_s: float = 0.0
    turns_per_hour: float = 0.0  # It counts the replies that ended while the traffic lasted.
    # A session's wait lasts until a first token, through any refusals on the way.
    worst_session_wait_s: float = 0.0
    mean_opening_wait_s: float = 0.0  # This is the mean wait of a session's first turn.
    later_turns_in_time: float = 0.0  # Of the turns of sessions that had been served before.

    @property
    def in_time(self) -> float:
        return self.goodput / max(1, self.requests)


class Tally:
    def __init__(self, limits: Targets, replicas: int, until: float = inf) -> None:
        """No session sends a call after `until`."""
        self._until, self._turns = until, 0
        self._refused_since: dict[int, float] = {}  # These two go by the session's salt.
        self._opening_waits: dict[int, float] = {}
        self._worst_wait_s = 0.0
        self._later = self._later_good = 0
        self._limits = limits
        self._by_replica = [0] * replicas
        self._latencies: list[float] = []
        self._first_tokens: list[float] = []
        self._good = self._late = self._slow = self._split = 0
        self._prompt = self._output = self._cached = self._error = 0
        self._end = 0.0

    def in_time_between(self, requests: int) -> tuple[float, float]:
        """Return the lowest and the highest share in time that a run of this many can end with."""
        remaining = requests - len(self._latencies)
        return self._good / max(1, requests), (self._good + remaining) / max(1, requests)

    def refused(self, flight: Flight, now: float) -> None:
        if not flight.call.counted:
            return
        self._latencies.append(now - flight.arrival)
        self._first_tokens.append(now - flight.arrival)
        self._later += flight.salt in self._opening_waits
        since = self._refused_since.setdefault(flight.salt, flight.arrival)
        self._worst_wait_s = max(
            self._worst_wait_s, now - (since if flight.salt else flight.arrival)
        )

    def served(self, request: SimRequest[Flight], replica: int) -> None:
        flight, first, last = request.tag, request.first_token_at or 0.0, request.finished_at or 0.0
        if not flight.call.counted:
            return
        late = first - flight.arrival > self._limits.first_token_s
        slow = last - first > self._limits.per_token_s * (request.generated - 1)
        self._good += not (late or slow)
        self._count_turn(flight, first, in_time=not (late or slow))
        self._turns += last <= self._until
        self._late += late
        self._slow += slow
        self._latencies.append(last - flight.arrival)
        self._first_tokens.append(first - flight.arrival)
        self._by_replica[replica] += 1
        self._prompt += request.prompt_tokens
        self._output += request.generated
        cached = request.cached_tokens if flight.remote_hit is None else flight.remote_hit
        self._split += flight.remote_hit is not None
        self._cached += cached
        self._error += abs(cached - flight.expected_cached)
        self._end = max(self._end, last)

    def _count_turn(self, flight: Flight, first_token_at: float, *, in_time: bool) -> None:
        since = self._refused_since.pop(flight.salt, flight.arrival)
        wait_s = first_token_at - (since if flight.salt else flight.arrival)
        self._worst_wait_s = max(self._worst_wait_s, wait_s)
        if flight.salt in self._opening_waits:
            self._later += 1
            self._later_good += in_time
        elif flight.salt:
            self._opening_waits[flight.salt] = wait_s

    def result(self) -> Result:
        firsts, served = sorted(self._first_tokens) or [0.0], sum(self._by_replica)
        return Result(
            requests=len(self._latencies),
            goodput=self._good,
            refused=len(self._latencies) - served,
            late_first_token=self._late,
            slow_tokens=self._slow,
            hit_rate=self._cached / max(1, self._prompt),
            mean_latency_s=fmean(self._latencies or [0.0]),
            p50_first_token_s=firsts[len(firsts) // 2],
            p99_first_token_s=firsts[int(len(firsts) * 0.99)],
            tokens_per_s=(self._prompt + self._output) / self._end if self._end else 0.0,
            busiest_share=max(self._by_replica) / max(1, served),
            match_error=self._error / max(1, self._prompt),
            split_share=self._split / max(1, served),
            mean_first_token_s=fmean(firsts),
            turns_per_hour=3600 * self._turns / (min(self._until, self._end) or 1),
            worst_session_wait_s=self._worst_wait_s,
            mean_opening_wait_s=fmean(self._opening_waits.values() or [0.0]),
            later_turns_in_time=self._later_good / max(1, self._later),
        )


def mean_of(results: Sequence[Result]) -> Result:
    return Result(*map(fmean, zip(*map(astuple, results), strict=True)))

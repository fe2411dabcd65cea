"""What a run measures. Times count from arrival at the router, and a refusal is a failure."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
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

    @property
    def in_time(self) -> float:
        return self.goodput / max(1, self.requests)


class Tally:
    def __init__(self, limits: Targets, replicas: int) -> None:
        self._limits = limits
        self._by_replica = [0] * replicas
        self._latencies: list[float] = []
        self._first_tokens: list[float] = []
        self._good = self._late = self._slow = self._split = 0
        self._prompt = self._output = self._cached = self._error = 0
        self._end = 0.0

    def refused(self, flight: Flight, now: float) -> None:
        self._latencies.append(now - flight.arrival)
        self._first_tokens.append(now - flight.arrival)

    def served(self, request: SimRequest[Flight], replica: int) -> None:
        flight, first, last = request.tag, request.first_token_at or 0.0, request.finished_at or 0.0
        late = first - flight.arrival > self._limits.first_token_s
        slow = last - first > self._limits.per_token_s * (request.generated - 1)
        self._good += not (late or slow)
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
        )


def mean_of(results: Sequence[Result]) -> Result:
    return Result(*map(fmean, zip(*map(astuple, results), strict=True)))

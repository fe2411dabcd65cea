"""Other routers' published rules with their default constants, as baselines.

Each is given more than it has in life: a perfect index, gauges with no delay, and the moment of
every first token, streamed or not. Ties are broken at random. Unless it is blind, a rule
knows the tiers too, and counts a block there as most of one in the GPU.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from random import Random
from statistics import fmean, pstdev

from prefixgate.loadtest.simulator.engines import Flight, SimReplica, Verdict
from prefixgate.replicas.sim.work import StepResult

_TIER_WORTH = 0.8


@dataclass(slots=True)
class View:
    """One replica, as a rule sees it for one request."""

    replica: SimReplica
    load: int = 0  # This many requests are in flight.
    tokens: int = 0  # Their prompts have this many tokens.
    queued: int = 0  # This many uncached tokens were sent there and are not prefilled yet.
    last_sent: int = 0
    hit: float = 0  # This share of the prompt is cached.
    new: int = 0  # This many of its tokens are not.


Rule = Callable[[list[View]], View]


def _least_loaded(views: list[View]) -> View:
    return min(views, key=lambda v: v.load)


def _best_match(views: list[View]) -> View:
    return min(views, key=lambda v: (v.new, v.load))


def _round_robin(views: list[View]) -> View:
    return min(views, key=lambda v: v.last_sent)


def _vllm_router(views: list[View]) -> View:
    least, most = _least_loaded(views), max(v.load for v in views)
    if most - least.load > 64 and most > 1.5 * least.load:
        return least
    best = _best_match(views)
    return best if best.hit > 0.3 else least


def _vllm_router_kv(views: list[View]) -> View:
    return min(views, key=lambda v: (v.queued + v.new) * (v.load + 1))


def _smg(views: list[View], threshold: float = 0.3) -> View:
    best, mean = _best_match(views), fmean(v.load for v in views)
    spills = best.load > mean + 64 and best.load > 1.5 * mean
    return best if best.hit > threshold and not spills else _least_loaded(views)


def _smg_events(views: list[View]) -> View:
    return _smg(views, threshold=0)


def _smg_least_load(views: list[View]) -> View:
    def seconds(view: View) -> float:
        used = min(0.999, view.replica.engine.usage)
        return view.queued / 2000 + 0.15 * used / (1 - used)

    return min(views, key=seconds)


def _llm_d(views: list[View]) -> View:
    warm = [v for v in views if v.hit >= 0.8]
    cold = min((v.queued for v in views if v.hit < 0.8), default=inf)
    if warm and (min(v.queued for v in warm) - cold) / 15_928 <= 18:
        views = warm
    return min(views, key=lambda v: v.queued + v.new)


def _llm_d_blend(views: list[View]) -> View:
    queues = [v.replica.engine.held_back for v in views]
    longest, spread = max(queues), max(queues) - min(queues)

    def score(view: View) -> float:
        engine = view.replica.engine
        short = (longest - engine.held_back) / spread if spread else 1
        return 3 * view.hit + 2 * short + 2 * (1 - engine.usage)

    return max(views, key=score)


def _dynamo(views: list[View]) -> View:
    return min(views, key=lambda v: v.queued + v.new + v.tokens)


def _aibrix(views: list[View]) -> View:
    loads = [v.load for v in views]
    limit = fmean(loads) + pstdev(map(float, loads))
    if max(loads) - min(loads) > 8:
        views = [v for v in views if v.load == min(loads)]
    matching = [v for v in views if v.hit and v.load <= limit]
    return _best_match(matching) if matching else _least_loaded(views)


def _production_stack(views: list[View]) -> View:
    return min(views, key=lambda v: v.new)


def _pooled(views: list[View]) -> View:
    return min(views, key=lambda v: (v.queued + v.new) * (v.load + 1) + v.tokens)


PEERS: dict[str, Rule] = {
    "vllm-router": _vllm_router,
    "vllm-router-kv": _vllm_router_kv,
    "smg": _smg,
    "smg-events": _smg_events,
    "smg-least-load": _smg_least_load,
    "llm-d": _llm_d,
    "llm-d-blend": _llm_d_blend,
    "dynamo": _dynamo,
    "aibrix": _aibrix,
    "production-stack": _production_stack,
}
POOLED = "pooled-cache"  # This is no real router: all the engines share one cache.
BASELINES: dict[str, Rule] = {"plain-round-robin": _round_robin, **PEERS, POOLED: _pooled}


class RuleRouter:
    wake_at = inf

    def __init__(self, rule: Rule, replicas: list[SimReplica], rng: Random, *, blind: bool) -> None:
        self._blind = blind
        self._rule = rule
        self._views = [View(replica) for replica in replicas]
        self._rng = rng
        self._sent = 0

    def arrive(self, flight: Flight, now: float) -> list[Verdict]:
        tokens = flight.call.prompt_tokens
        views = self._rng.sample(self._views, len(self._views))
        for view in views:
            cached = view.replica.cached_tokens(flight, tiers=False)
            if view.replica.engine.tiers and not self._blind:
                below = view.replica.cached_tokens(flight, tiers=True) - cached
                cached += int(_TIER_WORTH * below)
            view.hit, view.new = cached / tokens, tokens - cached
        view = self._rule(views)
        self._sent += 1
        view.last_sent = self._sent
        view.load += 1
        view.tokens += tokens
        view.queued += view.new
        flight.expected_cached = tokens - view.new
        return [(flight, view.replica)]

    def stepped(self, replica: SimReplica, step: StepResult[Flight]) -> None:
        view = self._views[replica.number]
        for request in step.started:
            view.queued -= request.prompt_tokens - request.tag.expected_cached
        for request in step.finished:
            view.load -= 1
            view.tokens -= request.prompt_tokens

    def wake(self, now: float) -> list[Verdict]:
        return []

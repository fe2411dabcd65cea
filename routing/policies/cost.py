"""The fewest seconds of delay, to this request and to those already on the replica."""

from prefixgate.config.routing import RoutingSettings
from prefixgate.routing.policies.protocol import Candidate, Request
from prefixgate.routing.speed import prefill_work

_STALL = 0.25  # Weight of the time that each running sequence sits out a prefill.
_DECODE = 1.5  # Weight of slower steps: above 1, since those who come later suffer them too.
_SEQUENCE_TOKENS = 400  # A sequence slows a step as much as this many tokens of context.
_SEQUENCE_WORK = 128  # And takes as much compute as this many tokens of prefill.
_WARM_S = 20.0  # A prefix last used this long ago is half as likely to be wanted again.
_HINT = 0.9  # A session's last replica may hold what the index cannot see.


class Cost:
    def __init__(self, settings: RoutingSettings) -> None:
        self._reuse = settings.reuse_weight
        self._eviction = settings.eviction_weight

    def costs(self, request: Request, candidate: Candidate) -> dict[str, float]:
        tokens, running = request.prompt_tokens, candidate.running
        cached = candidate.cached_tokens
        if request.hot_tokens > cached:
            cached = request.hot_tokens
        work = prefill_work(tokens, cached) * request.prefill_s * (1 - candidate.home)
        if candidate.hinted:
            work *= _HINT
        context = candidate.kv_tokens + running * (tokens + 2 * _SEQUENCE_TOKENS)
        steps = _DECODE * request.expected_output
        slowness = candidate.slowness
        return {
            "wait": candidate.pending_s,
            "load": running * _SEQUENCE_WORK * request.prefill_s,
            "prefill": work * slowness * (1 + _STALL * running),
            "decode": steps
            * (request.context_s * context * slowness + request.step_s * (slowness - 1)),
            # These two multiply any error in a replica's speed, so they use the fleet's.
            "reuse": work * self._reuse,
            "eviction": work * self._eviction * _WARM_S / (_WARM_S + candidate.eviction_age_s),
        }

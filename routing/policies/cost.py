"""The fewest seconds of delay, to this request and to those already on the replica."""

from prefixgate.config.routing import RoutingSettings
from prefixgate.routing import tuning
from prefixgate.routing.policies.protocol import Candidate, Request
from prefixgate.routing.speed import prefill_work


class Cost:
    def __init__(self, settings: RoutingSettings) -> None:
        self._reuse = settings.reuse_weight
        self._eviction = settings.eviction_weight

    def costs(self, request: Request, candidate: Candidate) -> dict[str, float]:
        tokens, running = request.prompt_tokens, candidate.running
        cached, fetch = candidate.cached_tokens, 0.0
        if loaded := candidate.host_tokens + candidate.disk_tokens:
            seconds = (
                candidate.host_tokens * request.host_s + candidate.disk_tokens * request.disk_s
            )
            cached += loaded
            if request.hot_tokens < cached:
                fetch = candidate.pending_fetch_s + tuning.FETCH * seconds
        work = prefill_work(tokens, max(cached, request.hot_tokens)) * request.prefill_s
        if candidate.hinted:
            work *= tuning.HINT
        context = candidate.kv_tokens + running * (tokens + 2 * tuning.SEQUENCE_TOKENS)
        steps = tuning.DECODE * request.expected_output
        slowness = candidate.slowness
        terms = {
            "wait": candidate.pending_s + candidate.pending_room_s,
            "fetch": fetch,
            "load": running * tuning.SEQUENCE_WORK * request.prefill_s,
            "prefill": work * slowness * (1 + tuning.STALL * running),
            "decode": steps
            * (request.context_s * context * slowness + request.step_s * (slowness - 1)),
            # These two multiply any error in a replica's speed, so they use the fleet's.
            "reuse": (work + candidate.idling_s) * self._reuse,
            "eviction": work
            * self._eviction
            * tuning.WARM_S
            / (tuning.WARM_S + candidate.eviction_age_s),
        }
        if candidate.adapter_s:  # The engine reads it between two steps, so all wait.
            terms["adapter"] = candidate.adapter_s * (1 + tuning.STALL * running)
        return terms

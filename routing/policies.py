"""Policies score the replicas for a request. This has their protocol and the built-in ones."""

from difflib import get_close_matches
from importlib import import_module
from inspect import signature
from typing import Protocol

from msgspec import Struct

from prefixgate.config.errors import SettingsError
from prefixgate.config.routing import RoutingSettings
from prefixgate.routing import tuning
from prefixgate.routing.speed import prefill_work

# What a policy is given and what it answers.


class Request(Struct, gc=False):
    prompt_tokens: int  # Estimated where prompts are hashed as text.
    hot_tokens: int  # Leading tokens that so much traffic shares that another copy would pay.
    expected_output: float
    priority: int
    prefill_s: float  # The fleet's typical time for a token at the start of a prompt,
    step_s: float  # for a decode step,
    context_s: float  # and what each token held by running requests adds to a step.
    host_s: float = 0  # Its time to load a token from host memory,
    disk_s: float = 0  # and from the disk.


class Candidate(Struct, gc=False):
    replica: str
    cached_tokens: int  # In the GPU's cache.
    in_flight: int  # This gateway's requests.
    running: int  # Sequences, with those that bypassed the gateway.
    kv_tokens: int  # Held by those.
    pending_s: float  # Prefill that would run before this request's.
    slowness: float  # Against the fleet's typical speed; 1 unless the difference is clear.
    eviction_age_s: float  # Since the last use of what this prompt would evict; inf if nothing.
    last_sent: int  # Higher for a replica that was chosen more recently.
    hinted: bool  # The request's session was last served here.
    host_tokens: int = 0  # Those that follow `cached_tokens` in host memory,
    disk_tokens: int = 0  # and after them on the disk.
    pending_fetch_s: float = 0  # Loads that would run before this request's.
    pending_room_s: float = 0  # Until running requests leave room for it in the GPU's cache.
    adapter_s: float = 0  # To load the request's adapter, if the replica lacks it.
    idling_s: float = 0  # Its wait for a slot, if another replica has nothing to do meanwhile.


class Policy(Protocol):
    def __init__(self, settings: RoutingSettings) -> None: ...

    def costs(self, request: Request, candidate: Candidate) -> dict[str, float]:
        """Named terms. The candidate with the lowest sum wins, and equal ones take turns."""
        ...


class Cost:
    """The fewest seconds of delay, to this request and to those already on the replica."""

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


class LeastBusy:
    """The fewest running sequences, whatever is cached."""

    def __init__(self, settings: RoutingSettings) -> None:
        pass

    def costs(self, request: Request, candidate: Candidate) -> dict[str, float]:
        return {"load": candidate.running}


class LongestPrefix:
    """The longest cached prefix, whatever the load; among equals, the fewest running sequences."""

    def __init__(self, settings: RoutingSettings) -> None:
        pass

    def costs(self, request: Request, candidate: Candidate) -> dict[str, float]:
        # A token in a lower tier counts for a little less than one in the GPU.
        cached = candidate.cached_tokens + 0.9 * candidate.host_tokens + 0.8 * candidate.disk_tokens
        return {
            "uncached": request.prompt_tokens - cached,
            "load": candidate.running / (candidate.running + 1),  # Always less than one token.
        }


class RoundRobin:
    """Each replica in turn."""

    def __init__(self, settings: RoutingSettings) -> None:
        pass

    def costs(self, request: Request, candidate: Candidate) -> dict[str, float]:
        return {"turn": candidate.last_sent}


BUILT_IN: dict[str, type[Policy]] = {
    "cost": Cost,
    "prefix": LongestPrefix,
    "least_busy": LeastBusy,
    "round_robin": RoundRobin,
}


def load_policy(name: str) -> type[Policy]:
    """The class of a built-in policy, or the one that `package.module:Class` names."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    if ":" in name:
        return _import_policy(name)
    nearest = get_close_matches(name, BUILT_IN, n=1)
    advice = f" Did you mean `{nearest[0]}`?" if nearest else ""
    raise SettingsError(
        f"routing.policy: there is no policy `{name}`.{advice} "
        f"Use {', '.join(BUILT_IN)} or package.module:Class."
    )


def _import_policy(name: str) -> type[Policy]:
    module, _, attribute = name.partition(":")
    try:
        policy: type[Policy] = getattr(import_module(module), attribute)
    except Exception as error:  # Importing runs the operator's code, which may raise anything.
        raise SettingsError(
            f"routing.policy: cannot load `{name}`: {type(error).__name__}: {error}. "
            "Install the module beside prefixgate, or put its folder on PYTHONPATH."
        ) from error
    try:
        signature(policy).bind("settings")
        signature(policy.costs).bind("self", "request", "candidate")
    except (AttributeError, TypeError, ValueError) as error:
        raise SettingsError(
            f"routing.policy: `{name}` must be a class with `__init__(self, settings)` and "
            "`costs(self, request, candidate)`."
        ) from error
    return policy

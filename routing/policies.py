"""The protocol of a routing policy, and the built-in ones. See docs/reference/routing.md."""

from difflib import get_close_matches
from importlib import import_module
from inspect import signature
from typing import Protocol

from msgspec import Struct

from prefixgate.config.errors import SettingsError
from prefixgate.config.routing import RoutingSettings
from prefixgate.routing import tuning
from prefixgate.routing.speed import prefill_work


class Request(Struct, gc=False):
    """What a policy knows about the request, and about the fleet's typical speeds."""

    prompt_tokens: int  # It is an estimate where prompts are hashed as text.
    hot_tokens: int  # So much traffic shares these leading tokens that another copy would pay.
    expected_output: float
    priority: int
    prefill_s: float  # A token at the start of a prompt takes this long.
    step_s: float  # A decode step takes this long.
    context_s: float  # Each token that running requests hold adds this much to a step.
    host_s: float = 0  # Loading a token from host memory takes this long.
    disk_s: float = 0  # Loading a token from the disk takes this long.


class Candidate(Struct, gc=False):
    """What a policy knows about one engine that could serve the request."""

    replica: str
    cached_tokens: int  # This many of the prompt's leading tokens are in the GPU's cache.
    in_flight: int  # It counts only this gateway's requests.
    running: int  # It counts sequences, including those that bypassed the gateway.
    kv_tokens: int  # The running sequences hold this many tokens.
    pending_s: float  # This much prefill would run before this request's.
    slowness: float  # It takes this many times the fleet's time, or 1 if that is unclear.
    # What this prompt would evict was last used this long ago. It is infinite if nothing would be.
    eviction_age_s: float
    last_sent: int  # It is higher for an engine that was chosen more recently.
    hinted: bool  # The request's session was last served here.
    host_tokens: int = 0  # This many tokens after `cached_tokens` are in host memory.
    disk_tokens: int = 0  # This many tokens after those are on the disk.
    # Loads from those tiers would run for this long before this request's.
    pending_fetch_s: float = 0
    pending_room_s: float = 0  # It would wait this long for a slot and for room in the GPU's cache.
    adapter_s: float = 0  # Loading the request's adapter would take this long.
    idling_s: float = 0  # It would wait this long for a slot while another engine is idle.


class Policy(Protocol):
    def __init__(self, settings: RoutingSettings) -> None: ...

    def costs(self, request: Request, candidate: Candidate) -> dict[str, float]:
        """Return named costs. The lowest sum wins, and candidates with equal sums take turns."""
        ...


class Cost:
    """Picks the engine that adds the least delay, to this request and to those already there."""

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
        if cached < request.hot_tokens:
            cached = request.hot_tokens
        work = prefill_work(tokens, cached) * request.prefill_s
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
            # These two terms would multiply any error in an engine's speed, so they use the
            # fleet's.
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
    """Picks the engine with the fewest running sequences, whatever is cached."""

    def __init__(self, settings: RoutingSettings) -> None:
        pass

    def costs(self, request: Request, candidate: Candidate) -> dict[str, float]:
        return {"load": candidate.running}


class LongestPrefix:
    """Picks the longest cached prefix. Among equals, the fewest running sequences win."""

    def __init__(self, settings: RoutingSettings) -> None:
        pass

    def costs(self, request: Request, candidate: Candidate) -> dict[str, float]:
        # A token in a lower tier counts for a little less than one in the GPU.
        cached = candidate.cached_tokens + 0.9 * candidate.host_tokens + 0.8 * candidate.disk_tokens
        return {
            "uncached": request.prompt_tokens - cached,
            "load": candidate.running / (candidate.running + 1),  # This is always under one token.
        }


class RoundRobin:
    """Picks each engine in turn."""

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
    """Return the class of a built-in policy, or the one that `package.module:Class` names."""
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

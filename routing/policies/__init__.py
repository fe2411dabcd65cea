"""Rules that pick a replica for a prompt."""

from difflib import get_close_matches
from importlib import import_module
from inspect import signature

from prefixgate.config.errors import SettingsError
from prefixgate.routing.policies.cost import Cost
from prefixgate.routing.policies.least_busy import LeastBusy
from prefixgate.routing.policies.prefix import LongestPrefix
from prefixgate.routing.policies.protocol import Candidate, Policy, Request
from prefixgate.routing.policies.round_robin import RoundRobin

__all__ = ["BUILT_IN", "Candidate", "Policy", "Request", "load_policy"]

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

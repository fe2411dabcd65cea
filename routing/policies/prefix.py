"""The longest cached prefix, whatever the load; among equals, the fewest running sequences."""

from prefixgate.config.routing import RoutingSettings
from prefixgate.routing.policies.protocol import Candidate, Request


class LongestPrefix:
    def __init__(self, settings: RoutingSettings) -> None:
        pass

    def costs(self, request: Request, candidate: Candidate) -> dict[str, float]:
        return {
            "uncached": (request.prompt_tokens - candidate.cached_tokens) * (1 - candidate.home),
            "load": candidate.running / (candidate.running + 1),  # Always less than one token.
        }

"""The longest cached prefix, whatever the load; among equals, the fewest running sequences."""

from prefixgate.config.routing import RoutingSettings
from prefixgate.routing.policies.protocol import Candidate, Request


class LongestPrefix:
    def __init__(self, settings: RoutingSettings) -> None:
        pass

    def costs(self, request: Request, candidate: Candidate) -> dict[str, float]:
        # A token in a lower tier counts for a little less than one in the GPU.
        cached = candidate.cached_tokens + 0.9 * candidate.host_tokens + 0.8 * candidate.disk_tokens
        return {
            "uncached": request.prompt_tokens - cached,
            "load": candidate.running / (candidate.running + 1),  # Always less than one token.
        }

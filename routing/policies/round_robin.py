"""Each replica in turn."""

from prefixgate.config.routing import RoutingSettings
from prefixgate.routing.policies.protocol import Candidate, Request


class RoundRobin:
    def __init__(self, settings: RoutingSettings) -> None:
        pass

    def costs(self, request: Request, candidate: Candidate) -> dict[str, float]:
        return {"turn": candidate.last_sent}

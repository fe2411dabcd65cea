"""The fewest running sequences, whatever is cached."""

from prefixgate.config.routing import RoutingSettings
from prefixgate.routing.policies.protocol import Candidate, Request


class LeastBusy:
    def __init__(self, settings: RoutingSettings) -> None:
        pass

    def costs(self, request: Request, candidate: Candidate) -> dict[str, float]:
        return {"load": candidate.running}

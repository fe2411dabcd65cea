"""Makes the scheduler follow a batch's lanes, while it still fails over as it does online."""

from contextvars import ContextVar

from msgspec.structs import replace

from prefixgate.config.model_routing import ModelRouting
from prefixgate.config.routing import RoutingSettings
from prefixgate.config.settings import Settings
from prefixgate.routing.policies.protocol import Candidate, Request

# Set in each request's own task. With the queue off, that is where the policy is asked.
planned_replica: ContextVar[str | None] = ContextVar("planned_replica", default=None)


class Planned:
    """The lane's replica. If that cannot take the request, the least busy of the others."""

    def __init__(self, settings: RoutingSettings) -> None:
        pass

    def costs(self, request: Request, candidate: Candidate) -> dict[str, float]:
        planned = candidate.replica == planned_replica.get()
        return {"off_plan": 0 if planned else 1 + candidate.in_flight}


def following_lanes(settings: Settings) -> Settings:
    """Online policies copy a busy prefix to every replica, and the queue reorders requests."""
    routing = replace(settings.routing, policy=f"{__name__}:{Planned.__name__}", queue="off")
    models = tuple(replace(model, routing=ModelRouting()) for model in settings.models)
    return replace(settings, routing=routing, models=models)

"""Several gateways behind a round-robin front. They share nothing but the engines."""

from itertools import cycle
from operator import attrgetter

from prefixgate.loadtest.simulator.gateway import GatewayRouter
from prefixgate.loadtest.simulator.replica import Flight, Replica, Verdict
from prefixgate.replicas.sim.work import Step

_WAKE_AT = attrgetter("wake_at")


class Front:
    def __init__(self, gateways: list[GatewayRouter]) -> None:
        self._gateways = gateways
        self._turns = cycle(gateways)

    @property
    def wake_at(self) -> float:
        return min([gateway.wake_at for gateway in self._gateways])

    def arrive(self, flight: Flight, now: float) -> list[Verdict]:
        return next(self._turns).arrive(flight, now)

    def stepped(self, replica: Replica, step: Step[Flight]) -> None:
        events = self._gateways[0].events_of(step)
        for gateway in self._gateways:
            gateway.stepped(replica, step, events)

    def wake(self, now: float) -> list[Verdict]:
        return min(self._gateways, key=_WAKE_AT).wake(now)

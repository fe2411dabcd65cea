"""All replicas of one model, prefill ones included, and how an operation reaches each."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager

from prefixgate.config.models import ModelSettings
from prefixgate.replicas.control.course import Audience, Orders
from prefixgate.replicas.control.steward import Steward
from prefixgate.replicas.owner import Owner
from prefixgate.replicas.replica import Abandon, State
from prefixgate.replicas.writer import Context

_POLL_S = 0.02

Faults = dict[str, str]  # By replica. Each completes "It ...".


class Crew:
    def __init__(
        self,
        model: ModelSettings,
        context: Context,
        audience: Audience,
        everyone: Callable[[], list[Owner]],
    ) -> None:
        self.model, self.context, self.audience = model, context, audience
        self.course = context.courses[model.name]
        self.summons = 0  # Operations that want it awake, as a request would.
        self.waking = False  # It was idle, and its first replica is on its way.
        self._everyone = everyone
        self._announced = False, Orders()

    def configure(self, model: ModelSettings) -> None:
        self.model, self.course.controlled = model, model.controlled
        self.waking &= model.idles

    @property
    def owners(self) -> list[Owner]:
        return [owner for owner in self._everyone() if owner.replica.model == self.model.name]

    @property
    def reachable(self) -> list[Owner]:
        """Those with an engine that has started, unless it has made way for another model's."""
        return [
            owner
            for owner in self.owners
            if owner.replica.state not in (State.STOPPED, State.STARTING)
            and not (owner.steward.dozing and (owner.steward.asleep or owner.parked))
        ]

    @property
    def dormant(self) -> bool:
        """No replica will serve until one is roused."""
        stewards = [o.steward for o in self.owners if (o.wanted or o.parked) and _serves(o)]
        return bool(stewards) and all(steward.dozing for steward in stewards)

    def announce(self) -> None:
        """Brings the replicas' states and the audience in line with the orders."""
        orders, owners = self.course.orders, self.owners
        changed = orders != self._announced[1]
        resting = bool(orders.rest) or self.waking or self.dormant or _resting_by_hand(owners)
        if (resting, orders) != self._announced:
            self._announced = resting, orders
            self.audience.hold(self.model.name, resting, orders)
        for owner in owners if changed else ():
            owner.orders_changed()

    def order(self, **changes: object) -> None:
        self.course.order(**changes)
        self.announce()
        self.context.changes.notify()

    async def each(
        self, owners: Iterable[Owner], work: Callable[[Steward], Awaitable[object]]
    ) -> Faults:
        """All at once, as a transfer of weights needs. One's fault does not stop the others."""
        stewards = [owner.steward for owner in owners]
        faults = await asyncio.gather(*(steward.attempt(work) for steward in stewards))
        return {s.replica.id: fault for s, fault in zip(stewards, faults, strict=True) if fault}

    async def until(self, condition: Callable[[], object]) -> None:
        """For what nobody announces, such as the end of a request."""
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)

    @asynccontextmanager
    async def awake(self) -> AsyncIterator[None]:
        """Rouses an idle model, waits for the replicas that have to start, and keeps it so."""
        self.summons += 1
        try:
            if self._has_yet_to_wake():
                await self.until(lambda: not self._has_yet_to_wake())
                await self.until(lambda: not any(owner.coming for owner in self.owners))
            yield
        finally:
            self.summons -= 1

    def _has_yet_to_wake(self) -> bool:
        if self.model.idles:
            return self.dormant or self.waking
        return not self.course.orders.rest and any(o.steward.dozing for o in self.owners)

    async def move_requests_off(self, owners: Iterable[Owner]) -> None:
        """They would go on with the wrong weights."""
        observer = self.context.observer
        if busy := [owner.replica for owner in owners if observer.in_flight(owner.replica)]:
            for replica in busy:
                observer.abandon(replica, Abandon.DRAIN)
            await self.audience.heard()

    def starting(self) -> Faults:
        names = (o.replica.id for o in self.owners if o.replica.state is State.STARTING)
        return dict.fromkeys(names, "is still starting")


def _resting_by_hand(owners: list[Owner]) -> bool:
    """Someone has paused or put to sleep all that could serve."""
    able = [o for o in owners if o.replica.state.up and _serves(o) and not o.steward.behind]
    return bool(able) and all(owner.steward.paused for owner in able)


def _serves(owner: Owner) -> bool:
    return not owner.replica.prefills

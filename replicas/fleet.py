"""All replicas of all models: the one object that the gateway talks to."""

import asyncio
from collections.abc import Iterable, Mapping

from prefixgate.config.settings import Settings
from prefixgate.replicas.health.probe import new_client
from prefixgate.replicas.owner import Owner
from prefixgate.replicas.plan import Planner
from prefixgate.replicas.process.machine import Machine
from prefixgate.replicas.replica import Observer, Replica, State
from prefixgate.replicas.rollout import Rollout
from prefixgate.replicas.tasks import Changes, cancel, spawn
from prefixgate.replicas.writer import Context


class FleetError(Exception):
    """The message is for the operator."""


class UnknownReplica(FleetError):
    pass


class LastReplica(FleetError):
    """The operation would leave a model without a ready replica."""


class RestartFailed(FleetError):
    pass


class Fleet:
    def __init__(self, settings: Settings, observer: Observer) -> None:
        self._replicas: dict[str, Replica] = {}
        self.replicas: Mapping[str, Replica] = self._replicas
        self._changes = Changes()
        self._context = Context(settings, observer, new_client(), Machine(), self._changes)
        self._planner = Planner()
        self._rollouts: dict[str, Rollout] = {}
        self._first_rollouts: list[Rollout] = []
        self._applying = asyncio.Lock()
        self._restarting = asyncio.Lock()
        self._stepper: asyncio.Task[None] | None = None
        self._stopping: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Returns without waiting for readiness. On a SettingsError, nothing has started."""
        await self.apply(self._context.settings)
        self._first_rollouts = list(self._rollouts.values())

    async def apply(self, settings: Settings) -> None:
        """Check and adopt new settings; replicas follow in the background."""
        async with self._applying:
            plans = {plan.model.name: plan for plan in await self._planner.plan(settings)}
            if self._stopping:
                return
            self._context.settings = settings
            for name, rollout in self._rollouts.items():
                if name not in plans:
                    rollout.follow(None)
            for name, plan in plans.items():
                if name not in self._rollouts:
                    self._rollouts[name] = Rollout(name, self._context, self._replicas)
                self._rollouts[name].follow(plan)
            for owner in self._owners():
                owner.suspect()  # Ends its pause, which may be of the old `interval_s`.
            self._stepper = self._stepper or spawn(self._changes.until(self._step), "fleet")
            self._changes.notify()

    def _step(self) -> None:
        for rollout in list(self._rollouts.values()):
            rollout.step()
            if not (rollout.owners or rollout.sources.running):
                del self._rollouts[rollout.name]

    async def stop(self, *, now: bool = False) -> None:
        """End every process, without waiting for requests. `now` also hurries an earlier call."""
        for rollout in self._rollouts.values():
            rollout.sources.follow(None)
        for owner in self._owners():
            owner.shut_down(now=now)
        self._stopping = self._stopping or spawn(self._close(), "stop of the fleet")
        await asyncio.shield(self._stopping)

    async def _close(self) -> None:
        if self._stepper:
            await cancel(self._stepper)
        for rollout in self._rollouts.values():
            await rollout.sources.finished()
        for owner in self._owners():
            await owner.finished()
        await self._context.client.aclose()
        await self._context.machine.close()

    async def failure(self) -> str:
        """Completes if a model given at the start cannot be served. Later ones never count."""

        def explanation() -> str:
            return "\n".join(filter(None, (rollout.hopeless() for rollout in self._first_rollouts)))

        await self._changes.until(explanation)
        return explanation()

    @property
    def problem(self) -> str | None:
        """Why settings that were accepted are not what is running."""
        return (
            " ".join(filter(None, (rollout.problem for rollout in self._rollouts.values()))) or None
        )

    def refused(self, replica: Replica) -> None:
        """A request could not connect: the replica is out until it passes a check."""
        for owner in self._owners():
            if owner.replica is replica:
                owner.refused()

    def suspect(self, replica: Replica) -> None:
        """A request broke or got a 5xx: check now. Only the check decides."""
        for owner in self._owners():
            if owner.replica is replica:
                owner.suspect()

    async def drain(self, id: str, *, force: bool = False) -> None:  # noqa: A002
        """Take a replica out of service until `restart`. Its errors come before any await."""
        owner = self._find(id)
        self._spare_the_last(owner, force=force)
        owner.drain()
        await self._changes.until(lambda: owner.wanted or owner.replica.state is State.STOPPED)

    async def restart(self, ids: Iterable[str] | None = None, *, force: bool = False) -> None:
        """Restart these replicas, or all launched or drained ones, one at a time.

        UnknownReplica comes before any await, and so does LastReplica if it can be foreseen.
        """
        if ids is None:
            owners = [o for o in self._owners() if o.replica.launched or not o.wanted]
        else:
            owners = [self._find(name) for name in dict.fromkeys(ids)]
        # Those that are down go first: once back, they cover for the others.
        owners.sort(key=lambda owner: owner.replica.state is State.READY)
        for owner in owners:
            if sum(other.replica.model == owner.replica.model for other in owners) == 1:
                self._spare_the_last(owner, force=force)
        restarts = [owner.replica.restarts for owner in owners]
        async with self._restarting:
            for owner, before in zip(owners, restarts, strict=True):
                # One that has restarted since it was asked to, whatever the reason, is done.
                if owner.replica.restarts == before or owner.replica.state is not State.READY:
                    await self._restart(owner, force=force)

    async def _restart(self, owner: Owner, *, force: bool) -> None:
        if self._stopping:
            raise RestartFailed("The gateway is stopping.")
        if owner.retiring:
            return
        self._spare_the_last(owner, force=force)
        failures = owner.failures
        self._rollouts[owner.replica.model].restart(owner)
        await self._changes.until(
            lambda: (
                owner.replica.state is State.READY or owner.failures > failures or not owner.wanted
            )
        )
        if owner.failures > failures:
            raise RestartFailed(f"The restart went no further. {owner.explanation}")

    def _owners(self) -> list[Owner]:
        return [owner for rollout in self._rollouts.values() for owner in rollout.owners]

    def _find(self, name: str) -> Owner:
        for owner in self._owners():
            if owner.replica.id == name:
                return owner
        raise UnknownReplica(f"There is no replica {name!r}, only {', '.join(self._replicas)}.")

    def _spare_the_last(self, owner: Owner, *, force: bool) -> None:
        replica = owner.replica
        if not force and self._rollouts[replica.model].ready() == [owner]:
            raise LastReplica(
                f"{replica.id} is the last ready replica of {replica.model}. "
                "Use force to take it anyway: requests will wait until one is ready."
            )

"""A model's controller: it takes the operator's orders, and has every replica follow them.

Each operation stores its order, tells the relays, and then reconciles all the replicas at once. A
replica that fails in it keeps trying by itself, and the same operation can safely be repeated.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Literal

from prefixgate.config.models import ModelSettings
from prefixgate.replicas.control.desired import INCOMPLETE, INITIAL, Mode, Orders
from prefixgate.replicas.control.engine import Observed
from prefixgate.replicas.lifecycle import FleetContext
from prefixgate.replicas.replica import Conflict, State
from prefixgate.replicas.supervisor import ReplicaSupervisor, Weights

_POLL_S = 0.02

Faults = dict[str, str]  # By replica: a sentence on how an operation failed there.


class ModelController:
    def __init__(
        self, name: str, context: FleetContext, members: Callable[[], list[ReplicaSupervisor]]
    ) -> None:
        """`members` gives the supervisors of the model's replicas, prefill replicas included."""
        self.context, self.desired = context, context.desired(name)
        self.wake_holds = 0  # Operations that need the model awake, as a request would.
        self.waking = False  # It was idle, and its first replica is on its way.
        self.starved = False  # It is asked for, and the models on its GPUs cannot yield them.
        self._halts = 0  # Orders to pause or sleep so far. These do not wait for their turn.
        self._members = members
        self._announced = False, Orders()
        self._versions_found: set[str] = set()

    @property
    def model(self) -> ModelSettings:
        return self.desired.model

    @property
    def supervisors(self) -> list[ReplicaSupervisor]:
        return self._members()

    @property
    def reachable(self) -> list[ReplicaSupervisor]:
        """Those whose engine has started, and has not made way for another model's."""
        return [
            each
            for each in self.supervisors
            if each.replica.state not in (State.STOPPED, State.STARTING)
            and not (each.idle and (each.engine.observed is Observed.ASLEEP or not each.wanted))
        ]

    @property
    def all_idle(self) -> bool:
        """No replica will serve until one is woken."""
        serving = [each for each in self._decoders() if each.wanted or each.idle]
        return bool(serving) and all(each.idle for each in serving)

    @property
    def problem(self) -> str | None:
        """Why the model cannot serve until the operator steps in."""
        name, orders = self.model.name, self.desired.orders
        if len(self._versions_found) > 1 and not self.desired.weights_known:
            return (
                f"The replicas of {name} have different weights "
                f"({', '.join(sorted(self._versions_found))}), and the gateway does not know "
                "which are right. Choose with `prefixgate reset-weights --version NAME`, or "
                "load new ones."
            )
        if self.starved:
            return f"{name} cannot wake, since the models on its GPUs cannot give them up."
        up = [each for each in self._decoders() if each.replica.state.up]
        if up and all(each.weights is Weights.BEHIND and not _may_catch_up(each) for each in up):
            return (
                f"No replica of {name} can get the weights {orders.weights}. Load or send them "
                "again, or go back to the first weights with `prefixgate reset-weights`."
            )
        return None

    # The operator's orders. Those for weights are in `weights.py`.

    async def pause(self, mode: Mode) -> Faults:
        return await self._halt(
            "asleep" if self.desired.orders.rest == "asleep" else "paused", mode
        )

    async def sleep(self, mode: Mode, level: int) -> Faults:
        faults = await self._halt("asleep", mode, sleep_level=level)
        return self.still_starting() | faults

    async def resume(self) -> Faults:
        """End a pause or a sleep, even one that was ordered at an engine directly."""
        halts = self._halts
        async with self.desired.operation():
            if halts != self._halts:
                raise self._overruled()
            return await self.let_run(must_store=True)

    async def wake(self) -> Faults:
        """Resume, end an idle spell, and wait for the replicas that must start or load weights."""
        faults = await self.resume()
        async with self.awake():
            await self.until(lambda: not any(each.converging for each in self.supervisors))
        kept_out = ((each.replica.id, _why_kept_out(each)) for each in self.supervisors)
        return {name: reason for name, reason in kept_out if reason} | faults

    async def wake_weights(self) -> Faults:
        """Give a sleeping model the memory for its weights alone, so that it can be updated."""
        async with self.desired.operation():
            return await self.each(self.reachable, lambda each: each.engine.wake_weights())

    async def reset_cache(self) -> Faults:
        """The engines pause for it, or running requests would write old blocks to the disk."""

        async def empty(supervisor: ReplicaSupervisor) -> None:
            engine = supervisor.engine
            paused_directly = engine.observed is Observed.PAUSED and not engine.halted_by
            try:
                may_run = supervisor.weights is Weights.CURRENT and not paused_directly
                await engine.empty_caches(may_run=may_run)
            finally:
                if paused_directly:
                    engine.record_halt(None)

        async with self.desired.operation():
            awake = [each for each in self.reachable if each.engine.observed is not Observed.ASLEEP]
            faults = await self.each(awake, empty)
            try:
                await self.context.disks.empty(self.desired.folders)
            finally:
                faults |= await self.each(awake, ReplicaSupervisor.reconcile)
            return faults

    async def _halt(self, rest: Literal["paused", "asleep"], mode: Mode, **more: Any) -> Faults:
        self._halts += 1
        await self.stop_requests(rest, mode, **more)
        async with self.desired.operation():
            if self.desired.orders.rest != rest:
                raise self._overruled()
            reconcile = partial(ReplicaSupervisor.reconcile, repeat=True)
            return await self.each(self.reachable, reconcile)

    def _overruled(self) -> Conflict:
        return Conflict(f"A later operation on {self.model.name} has overruled this one.")

    # The steps that operations share.

    def order(self, *, must_store: bool = True, **changes: Any) -> None:
        """Store the new orders, and only then announce them. Raises FleetError."""
        self.desired.write(must_store=must_store, **changes)
        self.announce()

    async def stop_requests(self, rest: str, mode: Mode, **more: Any) -> None:
        """Have the relays hold new requests. With `wait`, return once the running ones have ended.

        The waiting is done here and not by the engine, which would refuse a request that is just
        on its way. A later order with another mode cuts it short.
        """
        self.order(rest=rest, aborting=mode == "abort", finishing=mode == "wait", **more)
        await self.context.requests.barrier()
        await self.until(lambda: not any(each.lets_requests_finish for each in self.supervisors))

    async def let_run(self, *, must_store: bool) -> Faults:
        """End the model's rest. The caller is inside `desired.operation`."""
        supervisors = [each for each in self.reachable if not each.idle]
        for each in supervisors:
            each.engine.record_halt("order")
        self.order(must_store=must_store, rest=None, aborting=False, finishing=False)
        return await self.each(supervisors, ReplicaSupervisor.reconcile)

    async def each(
        self,
        supervisors: Iterable[ReplicaSupervisor],
        work: Callable[[ReplicaSupervisor], Awaitable[object]],
    ) -> Faults:
        """Do the work on all at once, as a transfer needs. One's fault does not stop the others."""
        attempts = {
            it.replica.id: it.engine.run_exclusively(partial(work, it)) for it in supervisors
        }
        faults = await asyncio.gather(*attempts.values())
        self.announce()
        return {name: fault for name, fault in zip(attempts, faults, strict=True) if fault}

    async def until(self, condition: Callable[[], object]) -> None:
        """Poll for what nobody announces, such as the end of a request."""
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)

    @asynccontextmanager
    async def awake(self) -> AsyncIterator[None]:
        """Wake an idle model, wait for the replicas that have to start, and keep it awake."""
        self.wake_holds += 1
        try:
            if self._has_yet_to_wake():
                await self._until_waking()
                await self.until(lambda: not any(each.converging for each in self.supervisors))
            yield
        finally:
            self.wake_holds -= 1

    async def _until_waking(self) -> None:
        seconds = self.context.settings.health.start_timeout_s
        try:
            async with asyncio.timeout(seconds):
                await self.until(lambda: not self._has_yet_to_wake())
        except TimeoutError:
            message = (
                f"{self.model.name} did not wake within `start_timeout_s` ({seconds:g} s). "
                "`prefixgate status` shows what its replicas are doing."
            )
            raise Conflict(message) from None

    def still_starting(self) -> Faults:
        starting = (it.replica for it in self.supervisors if it.replica.state is State.STARTING)
        return {replica.id: "It is still starting." for replica in starting}

    def _has_yet_to_wake(self) -> bool:
        if self.model.idles:
            return self.all_idle or self.waking
        return not self.desired.orders.rest and any(each.idle for each in self.supervisors)

    # What the relays and the supervisors are told.

    def announce(self) -> None:
        """Tell the relays whether to hold the model's requests, and the supervisors its orders."""
        was_known = self.desired.weights_known
        self._find_weights()
        orders, held = self.desired.orders, self._is_held()
        changed = orders != self._announced[1] or was_known != self.desired.weights_known
        if (held, orders) != self._announced:
            self._announced = held, orders
            self.context.requests.hold(self.model.name, held, orders)
        if changed:
            for supervisor in self.supervisors:
                supervisor.refresh_state()
            self.context.changes.notify()

    def _is_held(self) -> bool:
        """A model that is stuck is not held: its requests get their time limit, and it is not
        ready. Apart from a rest that someone ordered, each reason to hold it has an end."""
        if self.desired.orders.rest or self.waking:
            return True
        decoders = self._decoders()
        if self.all_idle:
            return not self.starved and any(
                each.idle and self._serves_once_woken(each) for each in decoders
            )
        able = [it for it in decoders if it.replica.state.up and it.weights is Weights.CURRENT]
        if any(each.replica.state is State.READY for each in able):
            return False
        # Either someone has halted the engine directly, or it is resuming just now.
        return any(not each.engine.halted_by or each.converging for each in able)

    def _serves_once_woken(self, supervisor: ReplicaSupervisor) -> bool:
        has_weights = supervisor.weights is Weights.CURRENT or self.desired.restorable
        return has_weights and supervisor.replica.state is not State.FAILED

    def _find_weights(self) -> None:
        """Until an order names the model's weights, they are those that its replicas agree on."""
        desired, orders = self.desired, self.desired.orders
        if orders.weights != INITIAL or orders.weights_id or not self.model.controlled:
            desired.weights_known = True
            return
        supervisors = self.supervisors
        versions = (each.engine.version for each in supervisors)
        found = self._versions_found = {
            it for it in versions if it and it not in (INITIAL, INCOMPLETE)
        }
        unasked = any(
            each.replica.state is State.STARTING and not each.replica.launched
            for each in supervisors
        )
        desired.weights_known = not found or (len(found) == 1 and not unasked)
        if found and desired.weights_known:
            desired.assume_version(*found)

    def _decoders(self) -> list[ReplicaSupervisor]:
        return [each for each in self.supervisors if not each.replica.prefills]


def _may_catch_up(supervisor: ReplicaSupervisor) -> bool:
    return supervisor.can_restore_weights and not supervisor.engine.fault


def _why_kept_out(supervisor: ReplicaSupervisor) -> str | None:
    """A replica that waits for a trainer's weights has not failed."""
    if not supervisor.wanted:
        return None
    if supervisor.replica.state is State.FAILED:
        return f"It has failed. {supervisor.replica.problem}"
    return supervisor.engine.fault if supervisor.can_restore_weights else None

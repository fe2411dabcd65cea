"""Pause, sleep, resume and the emptying of caches, for a whole model. Each can be repeated."""

from typing import Literal

from prefixgate.replicas.control.crew import Crew, Faults
from prefixgate.replicas.control.steward import Steward
from prefixgate.replicas.errors import Conflict
from prefixgate.replicas.owner import Owner
from prefixgate.replicas.replica import State

Mode = Literal["keep", "wait", "abort"]


async def pause(crew: Crew, mode: Mode) -> Faults:
    rest = "asleep" if crew.course.orders.rest == "asleep" else "paused"
    await _close(crew, rest, mode)
    async with crew.course.turn:
        _check_still(crew, rest)
        return await crew.each(crew.reachable, lambda steward: _halt(steward, mode))


async def sleep(crew: Crew, mode: Mode, level: int) -> Faults:
    async def work(steward: Steward) -> None:
        await _halt(steward, mode)
        await steward.sleep(level, "keep")

    await _close(crew, "asleep", mode)
    async with crew.course.turn:
        _check_still(crew, "asleep")
        return crew.starting() | await crew.each(crew.reachable, work)


async def resume(crew: Crew) -> Faults:
    """From a pause or a sleep alike."""
    async with crew.course.turn:
        return await let_run(crew)


async def wake(crew: Crew) -> Faults:
    """Also ends an idle spell, and waits for the replicas that have to start."""
    faults = await resume(crew)
    async with crew.awake():
        await crew.until(lambda: not any(owner.coming for owner in crew.owners))
    return {o.replica.id: why for o in crew.owners if o.wanted and (why := _kept_out(o))} | faults


def _kept_out(owner: Owner) -> str | None:
    """Waiting for a trainer's weights is no failure."""
    if owner.replica.state is State.FAILED:
        return f"has failed. {owner.replica.problem}".rstrip(".")
    return owner.steward.fault if owner.steward.can_catch_up else None


async def reset_cache(crew: Crew) -> Faults:
    """Under a pause, or running requests would write their old blocks to the disk again."""
    async with crew.course.turn:
        owners = [owner for owner in crew.reachable if not owner.steward.asleep]
        running = [o for o in owners if not o.steward.paused or o.steward.fault]
        faults = await crew.each(owners, lambda steward: steward.pause("keep", clear=True))
        try:
            await crew.context.disks.empty(crew.course.folders)
        finally:
            paused = [o for o in running if o.steward.paused and not crew.course.orders.rest]
            faults |= await crew.each(paused, Steward.run)
        return faults


async def let_run(crew: Crew) -> Faults:
    """For the holder of the turn."""
    await crew.move_requests_off(owner for owner in crew.owners if owner.steward.behind)
    faults = await crew.each(crew.reachable, Steward.run)
    crew.order(rest=None, aborting=False)
    return faults


async def _halt(steward: Steward, mode: Mode) -> None:
    # vLLM's `wait` would let the requests that an earlier pause has frozen run again.
    await steward.pause("keep" if steward.paused and mode == "wait" else mode)


async def stop_sending(crew: Crew, rest: str, mode: Mode) -> None:
    crew.order(rest=rest, aborting=mode == "abort")
    await crew.audience.heard()


async def let_finish(crew: Crew) -> None:
    """Here and not in the engine, which would refuse a request that is just on its way."""
    observer, orders = crew.context.observer, crew.course.orders

    def busy(owner: Owner) -> bool:
        return not owner.steward.paused and observer.in_flight(owner.replica) > 0

    await crew.until(lambda: crew.course.orders != orders or not any(map(busy, crew.owners)))


async def _close(crew: Crew, rest: str, mode: Mode) -> None:
    async with crew.course.turn:
        await stop_sending(crew, rest, mode)
    if mode == "wait":  # Without the turn, so that another call can cut it short.
        await let_finish(crew)


def _check_still(crew: Crew, rest: str) -> None:
    if crew.course.orders.rest != rest:
        raise Conflict(f"A later operation on {crew.model.name} has overruled this one.")

"""Models that give up their GPUs while unused, and take turns at them.

Whichever has waited longest claims first. The least recently used model in its way yields: at once
if it is out of use, and otherwise when it has had a turn that was worth the cost of waking it.
"""

import logging
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass
from math import inf
from operator import attrgetter
from typing import Any

from prefixgate.replicas.control.crew import Crew
from prefixgate.replicas.control.steward import Steward
from prefixgate.replicas.owner import Owner
from prefixgate.replicas.process.gpus import GpuLedger, Need
from prefixgate.replicas.replica import State

_log = logging.getLogger(__name__)

_TURN = 4  # Times what waking took, so that taking turns costs about a fifth of the time.
_LEAST_WAKE_S = 0.25
_FIRST_TO_WAKE = attrgetter("replica.prefills", "parked")

Start = Callable[[Coroutine[Any, Any, None]], None]


@dataclass(slots=True, eq=False)
class _Seat:
    crew: Crew
    used_at: float
    progress: int = 0
    busy: bool = False
    wanted_at: float = inf  # Since when it has waited for GPUs.
    roused_at: float = 0
    awake_at: float = 0  # inf while it is waking.
    wake_s: float = _LEAST_WAKE_S
    new: bool = True  # It starts awake if it fits.

    @property
    def pinned(self) -> bool:
        """An operation is using it, or a stop would lose weights that only a trainer has."""
        crew, course = self.crew, self.crew.course
        precious = crew.model.idle.action == "stop" and not course.restorable
        in_use = course.orders.rest or course.steps or course.turn.locked() or crew.summons
        return bool(in_use or precious)

    def may_yield(self, now: float) -> bool:
        unused = not self.busy and now - self.used_at >= self.wake_s
        return self.awake_at <= now and (unused or now - self.awake_at >= _TURN * self.wake_s)


class Idling:
    def __init__(self, ledger: GpuLedger, start: Start, restart: Callable[[Owner], None]) -> None:
        self._ledger, self._start, self._restart = ledger, start, restart
        self._seats: dict[Crew, _Seat] = {}
        self._moving: set[Owner] = set()  # On their way down, or out of a sleep.

    def step(self, crews: Iterable[Crew], now: float, *, inherited: bool = False) -> None:
        """`inherited`: another core ran these models, so one that it stopped stays stopped."""
        crews = list(crews)
        seats = self._seats = {
            crew: self._seats.get(crew)
            or _Seat(crew, now, new=not (inherited and crew.model.idle.action == "stop"))
            for crew in crews
            if crew.model.idles
        }
        for seat in seats.values():
            self._observe(seat, now)
        claimed: set[str] = set()
        for crew in crews:
            for owner in crew.owners:
                if owner.wanted and not owner.has_gpus and not owner.steward.dozing:
                    self._make_room(owner, owner.need, claimed, now)
                elif crew not in seats and owner.steward.dozing and not crew.course.orders.rest:
                    self._claim(owner, claimed, now)
        waiting = [seat for seat in seats.values() if seat.wanted_at <= now]
        for seat in sorted(waiting, key=lambda seat: seat.wanted_at):
            first = min(self._dozing(seat), key=_FIRST_TO_WAKE, default=None)
            if first and self._claim(first, claimed, now):
                seat.wanted_at, seat.roused_at, seat.awake_at = inf, now, inf
                seat.crew.waking = True
        for seat in seats.values():
            self._fill(seat, claimed, now)

    def _observe(self, seat: _Seat, now: float) -> None:
        crew, observer = seat.crew, seat.crew.context.observer
        owners = crew.owners
        asked = crew.summons > 0 or (
            not crew.course.orders.rest and crew.audience.waiting(crew.model.name) > 0
        )
        progress = sum(observer.progress(owner.replica) for owner in owners)
        seat.busy = asked or any(observer.in_flight(owner.replica) for owner in owners)
        if seat.busy or progress != seat.progress or seat.awake_at > now or seat.pinned:
            seat.used_at, seat.progress = now, progress
        if seat.awake_at > now and not any(map(self._is_coming, owners)):
            first_start = seat.new and crew.model.idle.action == "sleep"  # No guide to a wake.
            seat.wake_s = max(0 if first_start else now - seat.roused_at, _LEAST_WAKE_S)
            seat.awake_at, seat.new, crew.waking = now, False, False
        for owner in owners:
            found_asleep = owner.steward.asleep and owner.wanted and not owner.steward.dozing
            if found_asleep and not seat.pinned:
                self._doze(seat, owner)
        seat.wanted_at = min(seat.wanted_at, now) if asked and crew.dormant else inf
        if now - seat.used_at >= (crew.model.idle.after_s or inf):
            for owner in self._awake(seat):
                if owner.replica.state is not State.STARTING:
                    self._doze(seat, owner)

    def _is_coming(self, owner: Owner) -> bool:
        return owner in self._moving or owner.coming

    def _awake(self, seat: _Seat) -> list[Owner]:
        return [owner for owner in seat.crew.owners if owner.wanted and not owner.steward.dozing]

    def _dozing(self, seat: _Seat) -> list[Owner]:
        return [owner for owner in seat.crew.owners if owner.steward.dozing and not owner.retiring]

    def _fill(self, seat: _Seat, claimed: set[str], now: float) -> None:
        """A model that is in use gets its other replicas wherever GPUs are free."""
        first = seat.new and seat.awake_at == 0 and not self._awake(seat)
        in_use = self._awake(seat) and (seat.busy or seat.awake_at > now)
        if (first or in_use) and seat.crew.course.orders.rest != "asleep":
            for owner in self._dozing(seat):
                if (owner.parked or not first) and self._rouse(owner, claimed) and first:
                    seat.roused_at, seat.awake_at = now, inf
        seat.awake_at = seat.awake_at or now

    def _claim(self, owner: Owner, claimed: set[str], now: float) -> bool:
        """True once it is waking."""
        if self._rouse(owner, claimed):
            return True
        if owner in self._moving or owner.leaving:
            return False
        hopeless = not self._make_room(owner, _need_of(owner), claimed, now)
        if hopeless and not owner.parked and self._taken_for_good(owner):
            owner.park()  # Stopped, it can start on other GPUs.
        return False

    def _taken_for_good(self, owner: Owner) -> bool:
        idle = [each for crew in self._seats for each in crew.owners]
        return self._ledger.fit(_need_of(owner), without=idle) is None

    def _make_room(self, owner: Owner, need: Need, claimed: set[str], now: float) -> bool:
        """Later claims must leave the GPUs that this one waits for. False if none can come."""
        need = need.besides(claimed)
        rivals = sorted(
            (
                (seat, each)
                for seat in self._seats.values()
                for each in seat.crew.owners
                if self._ledger.held(each)
                and each.replica.model != owner.replica.model
                and (each.steward.dozing or not seat.pinned)
            ),
            key=lambda it: (not it[1].steward.dozing, not it[0].may_yield(now), it[0].used_at),
        )
        for count in range(len(rivals) + 1):
            gpus = self._ledger.fit(need, without=[each for _, each in rivals[:count]])
            if gpus is not None:
                claimed.update(gpus)
                for seat, each in rivals[:count]:
                    if seat.may_yield(now) and not set(gpus).isdisjoint(self._ledger.held(each)):
                        self._doze(seat, each)
                return True
        return False

    def _rouse(self, owner: Owner, claimed: set[str]) -> bool:
        if owner in self._moving or owner.leaving:
            return False
        if self._ledger.take(owner, _need_of(owner).besides(claimed)) is None:
            return False
        _log.info("Waking replica %s.", owner.replica.id)
        if owner.parked:
            owner.steward.dozing = False
            self._restart(owner)
        else:
            self._move(owner, self._wake(owner))
        return True

    async def _wake(self, owner: Owner) -> None:
        async with owner.steward.course.turn:
            owner.steward.dozing = False
            fault = await owner.steward.attempt(_run_unless_held)
        if fault and owner.wanted:
            self._restart(owner)

    def _doze(self, seat: _Seat, owner: Owner) -> None:
        if owner.wanted and not owner.steward.dozing and owner not in self._moving:
            _log.info("Replica %s is idle, and gives up its GPUs.", owner.replica.id)
            owner.steward.dozing = True
            seat.crew.announce()
            owner.steward.settle()
            self._move(owner, self._go_down(seat.crew, owner))

    async def _go_down(self, crew: Crew, owner: Owner) -> None:
        steward, replica = owner.steward, owner.replica
        await crew.until(lambda: steward.asleep or not crew.context.observer.in_flight(replica))
        if crew.model.idle.action == "sleep" and replica.state.up:
            async with crew.course.turn:
                await steward.attempt(lambda each: each.sleep(1, "keep"))
            if steward.asleep:
                self._ledger.release(owner)
                return
        if replica.launched and owner.wanted:
            owner.park()

    def _move(self, owner: Owner, work: Coroutine[Any, Any, None]) -> None:
        async def moving() -> None:
            try:
                await work
            finally:
                self._moving.discard(owner)

        self._moving.add(owner)
        self._start(moving())


async def _run_unless_held(steward: Steward) -> None:
    await steward.run()
    if steward.course.orders.rest:
        await steward.pause("keep")


def _need_of(owner: Owner) -> Need:
    """A sleeping engine can wake only on the GPUs that it started on."""
    return owner.need if owner.parked else Need(owner.need.amount, owner.replica.gpus)

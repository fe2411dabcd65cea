"""The task that owns one replica. Others ask it for things, and wait for its state to change.

Each source of replicas is a subclass that says how to keep one in service and how to let it go.
"""

import asyncio
import logging
from abc import ABC, abstractmethod
from itertools import count
from time import monotonic

from prefixgate.replicas.control.steward import Steward
from prefixgate.replicas.health.monitor import Monitor
from prefixgate.replicas.lifecycle import Event, back_off_s
from prefixgate.replicas.process.gpus import Need
from prefixgate.replicas.replica import Abandon, State
from prefixgate.replicas.tasks import cancel, first, spawn
from prefixgate.replicas.writer import Context, ReplicaWriter

_log = logging.getLogger(__name__)
_DRAIN_POLL_S = 0.05
PARKED = "It is stopped until it is needed."


class Owner(ABC):
    def __init__(self, writer: ReplicaWriter, context: Context) -> None:
        self.writer, self.replica, self._context = writer, writer.replica, context
        self.steward = Steward(writer, context)
        self.wanted = self.replica.state is not State.STOPPED  # False: once drained, it stays so.
        self.steward.dozing = not self.wanted
        self.has_gpus = True  # All that it needs.
        self.retiring = False  # It leaves the fleet once stopped.
        self.failures = 0  # Of all kinds, so far.
        self.explanation = ""  # Of the last failure.
        self._monitor: Monitor | None = None
        self._patient = True  # A drain waits for the requests in flight.
        self._detached = False  # The replica is left as it is, for another gateway.
        self._unparked = not self.wanted  # Its next start is no restart.
        self._tasks = [self._spawn_owner()] if self.wanted else []

    def _spawn_owner(self) -> asyncio.Task[None]:
        return spawn(self._own(), f"owner of {self.replica.id}")

    @property
    def need(self) -> Need:
        return Need()

    @property
    def source(self) -> str | None:
        """What it was launched with."""
        return None

    @property
    def parked(self) -> bool:
        """It is stopped, or stopping, only until it is needed."""
        return self.steward.dozing and not self.wanted

    @property
    def leaving(self) -> bool:
        return self.replica.state is State.DRAINING

    def drain(self) -> None:
        self.wanted = self.steward.dozing = False
        self.writer.move(Event.DRAIN, problem="It is draining.")
        if self.replica.problem == PARKED:
            self.writer.update(problem="It is stopped.")

    def park(self) -> None:
        self.wanted, self.steward.dozing, self._unparked = False, True, True
        self.writer.move(Event.DRAIN, problem="It is stopping until it is needed.")

    def restart(self) -> None:
        if self.steward.dozing and self.replica.launched:  # Another model may have its GPUs.
            self.park()
            return
        self.wanted = True
        if self.replica.state is State.STOPPED:
            self._tasks = [self._spawn_owner()]
            self._start_again()
        else:
            self.writer.move(Event.DRAIN, problem="It is draining before a restart.")

    def shut_down(self, *, now: bool) -> None:
        """Stop without waiting for requests; `now`, without waiting for the engine either."""
        self._patient = False
        self.drain()

    async def detach(self) -> None:
        self._detached = True
        await cancel(*self._tasks)

    def settings_changed(self) -> None:
        self.suspect()  # Ends its pause, which may be of the old `interval_s`.

    def orders_changed(self) -> None:
        self.steward.settle()

    async def finished(self) -> None:
        for task in self._tasks:
            await asyncio.wait([task])

    @property
    def on_its_way(self) -> bool:
        """It is starting, or soon will be."""
        return self.wanted and self.replica.state in (State.STARTING, State.DRAINING)

    @property
    def restoring(self) -> bool:
        """It is getting the model's weights, and has not failed in that yet."""
        steward = self.steward
        return (steward.can_catch_up or steward.catching_up) and not steward.fault

    @property
    def coming(self) -> bool:
        return self.on_its_way or self.restoring

    def refused(self) -> None:
        if self._monitor:
            self._monitor.refused()

    def suspect(self) -> None:
        if self._monitor:
            self._monitor.wake()

    def leave(self) -> None:  # noqa: B027
        """It has stopped for good: give back whatever was reserved for it."""

    @abstractmethod
    async def _serve(self) -> None:
        """Bring it up and keep it up. Returns only if there is nothing left to drain."""

    async def _release(self) -> None:
        """Undo `_serve`, wherever that was cancelled."""
        if self._monitor:
            await self._monitor.close()
            self._monitor = None

    async def _own(self) -> None:
        """A fault of our own costs the replica a restart, not its supervision."""
        for faults in count(1):
            try:
                return await self._live()
            except Exception:  # noqa: BLE001
                _log.exception("The supervision of replica %s failed.", self.replica.id)
            await asyncio.sleep(back_off_s(faults, had_started=True))
            self._start_again()
        return None

    async def _live(self) -> None:
        while True:
            try:
                await first(self._serve(), self._drained())
                self._abandon(Abandon.DRAIN)
            except Exception as error:
                self.failures += 1
                self.writer.take_out(f"met a fault in the gateway ({type(error).__name__})")
                self.explanation = f"Replica {self.replica.id}: {self.replica.problem}"
                self._abandon(Abandon.HUNG)
                raise
            finally:
                await self._release()
            self.steward.forget()
            problem = PARKED if self.parked else "It is stopped."
            self.writer.move(Event.GONE, problem=problem, pid=None, weights=None)
            if not self.wanted:
                _log.info("Replica %s has stopped.", self.replica.id)
                return
            self._start_again()

    def _start_again(self) -> None:
        counts, self._unparked = self.replica.launched and not self._unparked, False
        self.writer.move(
            Event.START,
            problem="It is starting.",
            restarts=self.replica.restarts + counts,
            weights=None,
            **self.writer.next_generation(),
        )

    async def _drained(self) -> None:
        await self._context.changes.until(lambda: self.leaving)
        began = monotonic()
        while self._patient and (held := self._context.observer.in_flight(self.replica)):
            if monotonic() - began >= self._context.settings.health.drain_timeout_s:
                message = "Replica %s still has %d requests after `drain_timeout_s`."
                _log.warning(message, self.replica.id, held)
                return
            await asyncio.sleep(_DRAIN_POLL_S)

    def _abandon(self, cause: Abandon) -> None:
        if self._context.observer.in_flight(self.replica):
            self._context.observer.abandon(self.replica, cause)

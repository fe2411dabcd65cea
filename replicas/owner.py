"""The task that owns one replica. Others ask it for things, and wait for its state to change.

Each source of replicas is a subclass that says how to keep one in service and how to let it go.
"""

import asyncio
import logging
from abc import ABC, abstractmethod
from itertools import count
from time import monotonic

from prefixgate.replicas.health.monitor import Monitor
from prefixgate.replicas.lifecycle import Event, back_off_s
from prefixgate.replicas.replica import Abandon, State
from prefixgate.replicas.tasks import cancel, first, spawn
from prefixgate.replicas.writer import Context, ReplicaWriter

_log = logging.getLogger(__name__)
_DRAIN_POLL_S = 0.05


class Owner(ABC):
    def __init__(self, writer: ReplicaWriter, context: Context) -> None:
        self.writer, self.replica, self._context = writer, writer.replica, context
        self.wanted = True  # False: once drained, it stays stopped.
        self.retiring = False  # It leaves the fleet once stopped.
        self.failures = 0  # Of all kinds, so far.
        self.explanation = ""  # Of the last failure.
        self._monitor: Monitor | None = None
        self._patient = True  # A drain waits for the requests in flight.
        self._detached = False  # The replica is left as it is, for another gateway.
        self._task = spawn(self._own(), f"owner of {self.replica.id}")

    def drain(self) -> None:
        self.wanted = False
        self.writer.move(Event.DRAIN, problem="It is draining.")

    def restart(self) -> None:
        self.wanted = True
        if self.replica.state is State.STOPPED:
            self._task = spawn(self._own(), self._task.get_name())
            self._start_again()
        else:
            self.writer.move(Event.DRAIN, problem="It is draining before a restart.")

    def shut_down(self, *, now: bool) -> None:
        """Stop without waiting for requests; `now`, without waiting for the engine either."""
        self._patient = False
        self.drain()

    async def detach(self) -> None:
        self._detached = True
        await cancel(self._task)

    def settings_changed(self) -> None:
        self.suspect()  # Ends its pause, which may be of the old `interval_s`.

    async def finished(self) -> None:
        await asyncio.wait([self._task])

    @property
    def on_its_way(self) -> bool:
        """It is starting, or soon will be."""
        return self.wanted and self.replica.state in (State.STARTING, State.DRAINING)

    def _draining(self) -> bool:
        return self.replica.state is State.DRAINING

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
            self.writer.move(Event.GONE, problem="It is stopped.", pid=None)
            if not self.wanted:
                _log.info("Replica %s has stopped.", self.replica.id)
                return
            self._start_again()

    def _start_again(self) -> None:
        self.writer.move(
            Event.START,
            problem="It is starting.",
            restarts=self.replica.restarts + self.replica.launched,
            generation=self.replica.generation + 1,
        )

    async def _drained(self) -> None:
        await self._context.changes.until(self._draining)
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

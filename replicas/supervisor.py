"""The task that owns one replica. Others ask it for things, and wait for its state to change.

Each source of replicas is a subclass that says how to keep one in service and how to let it go.
"""

import asyncio
import logging
from abc import ABC, abstractmethod
from itertools import count
from time import monotonic

from prefixgate.replicas.control.engine import EngineControl
from prefixgate.replicas.discovery.findings import Pod
from prefixgate.replicas.health.monitor import Monitor
from prefixgate.replicas.health.probe import Fault
from prefixgate.replicas.launch.gpus import Need
from prefixgate.replicas.lifecycle import Event, FleetContext, ReplicaWriter, back_off_s
from prefixgate.replicas.replica import AbandonCause, State
from prefixgate.replicas.tasks import cancel, first, spawn

_log = logging.getLogger(__name__)
_DRAIN_POLL_S = 0.05
SCALED_TO_ZERO = "It is stopped until it is needed."


class ReplicaSupervisor(ABC):
    def __init__(self, writer: ReplicaWriter, context: FleetContext) -> None:
        self.writer, self.replica, self._context = writer, writer.replica, context
        self.engine_control = EngineControl(writer, context)
        self.wanted = self.replica.state is not State.STOPPED  # False: once drained, it stays so.
        self.engine_control.idle = not self.wanted
        self.has_gpus = True  # All that it needs.
        self.retiring = False  # It leaves the fleet once stopped.
        self.failures = 0  # Of all kinds, so far.
        self.explanation = ""  # Of the last failure.
        self._monitor: Monitor | None = None
        self._patient = True  # A drain waits for the requests in flight.
        self._detached = False  # The replica is left as it is, for another gateway.
        self._starts_from_zero = not self.wanted  # Its next start is no restart.
        self._tasks = [self._spawn_supervisor()] if self.wanted else []

    def _spawn_supervisor(self) -> asyncio.Task[None]:
        return spawn(self._supervise(), f"supervisor of {self.replica.id}")

    @property
    def need(self) -> Need:
        return Need()

    @property
    def source(self) -> str | None:
        """What it was launched with."""
        return None

    @property
    def scaled_to_zero(self) -> bool:
        """It is stopped, or stopping, only until it is needed."""
        return self.engine_control.idle and not self.wanted

    @property
    def leaving(self) -> bool:
        return self.replica.state is State.DRAINING

    def drain(self) -> None:
        self.wanted = self.engine_control.idle = False
        self.writer.move(Event.DRAIN, problem="It is draining.")
        if self.replica.problem == SCALED_TO_ZERO:
            self.writer.update(problem="It is stopped.")

    def scale_to_zero(self) -> None:
        self.wanted, self.engine_control.idle, self._starts_from_zero = False, True, True
        self.writer.move(Event.DRAIN, problem="It is stopping until it is needed.")

    def restart(self) -> None:
        if self.engine_control.idle and self.replica.launched:  # Another model may have its GPUs.
            self.scale_to_zero()
            return
        self.wanted = True
        if self.replica.state is State.STOPPED:
            self._tasks = [self._spawn_supervisor()]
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
        self.engine_control.refresh_state()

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
        engine_control = self.engine_control
        return (
            engine_control.can_catch_up or engine_control.catching_up
        ) and not engine_control.fault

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

    async def _supervise(self) -> None:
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
                self._abandon(AbandonCause.DRAIN)
            except Exception as error:
                self.failures += 1
                self.writer.take_out(f"met a fault in the gateway ({type(error).__name__})")
                self.explanation = f"Replica {self.replica.id}: {self.replica.problem}"
                self._abandon(AbandonCause.HUNG)
                raise
            finally:
                await self._release()
            self.engine_control.forget()
            problem = SCALED_TO_ZERO if self.scaled_to_zero else "It is stopped."
            self.writer.move(Event.GONE, problem=problem, pid=None, weights=None)
            if not self.wanted:
                _log.info("Replica %s has stopped.", self.replica.id)
                return
            self._start_again()

    def _start_again(self) -> None:
        counts, self._starts_from_zero = self.replica.launched and not self._starts_from_zero, False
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

    def _abandon(self, cause: AbandonCause) -> None:
        if self._context.observer.in_flight(self.replica):
            self._context.observer.abandon(self.replica, cause)


class ListedSupervisor(ReplicaSupervisor):
    """A replica that someone else runs: it is ejected and readmitted, never restarted."""

    def __init__(self, writer: ReplicaWriter, context: FleetContext, pod: Pod | None) -> None:
        super().__init__(writer, context)
        self.pod = pod  # Another pod at the same address is another replica.

    async def _serve(self) -> None:
        self._monitor = monitor = Monitor(
            self.writer, self._context, engine_control=self.engine_control
        )
        self.engine_control.forget()
        given_up_at: float | None = None
        while True:
            lost = await monitor.check()
            if self.replica.state is State.FAILED:
                self.failures += 1
                self.explanation = f"Replica {self.replica.id}: {self.replica.problem}"
            # The last one standing goes on getting requests, which may well succeed. Only a hang or
            # a long silence is a reason to keep giving up on them.
            fault = monitor.probe_failure.fault if monitor.probe_failure else None
            overdue = monotonic() - (given_up_at or 0) >= self._context.settings.health.stall_s
            if not (lost and fault):
                given_up_at = None
            elif given_up_at is None or fault is Fault.HUNG or (fault is Fault.SILENT and overdue):
                given_up_at = monotonic()
                self._abandon(fault.cause)
            await monitor.pause()

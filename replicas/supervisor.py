"""A replica's supervisor: the one owner of its state, which keeps it as it is desired to be.

Three facts describe a replica. `desired` is what it should be doing, `engine.observed` is what its
engine is doing, and `weights` says whether it has its model's version. `reconcile` makes the calls
that bring them in line, and `publish_state` derives from them the state that everyone else sees.

A subclass for each source of replicas says how to keep one in service and how to let it go.
"""

import asyncio
import logging
from abc import ABC, abstractmethod
from enum import Enum, auto
from itertools import count
from time import monotonic

from prefixgate.replicas.control.desired import INCOMPLETE, INITIAL, listed_identity
from prefixgate.replicas.control.engine import ControlError, EngineControl, Observed
from prefixgate.replicas.discovery.findings import Pod
from prefixgate.replicas.health.monitor import Monitor
from prefixgate.replicas.health.probe import Fault
from prefixgate.replicas.launch.gpus import Need
from prefixgate.replicas.lifecycle import Event, FleetContext, ReplicaWriter, back_off_s
from prefixgate.replicas.replica import JUST_STARTING, AbandonCause, State
from prefixgate.replicas.tasks import Tasks, first, in_thread
from prefixgate.replicas.tiers.weights import files_mark
from prefixgate.replicas.wording import some

_log = logging.getLogger(__name__)

_POLL_S = 0.05  # Nobody announces the end of a request, so a wait for that must poll.
_RESTS = {
    "paused": "It is paused until `prefixgate resume`.",
    "asleep": "It is asleep until `prefixgate wake`.",
    "updating": "It is paused while its model's weights are updated.",
}


class Desired(Enum):
    RUN = auto()
    PAUSE = auto()  # This and the next follow from the orders for its model.
    SLEEP = auto()
    IDLE = auto()  # Its model is unused, so it takes no requests and gives up its GPUs.
    SCALE_TO_ZERO = auto()  # It is stopped until it is needed.
    STOP = auto()  # It is stopped until someone restarts it.
    REMOVE = auto()  # It is stopped, and then leaves the fleet.


class Weights(Enum):
    UNKNOWN = auto()  # The engine has not said which it has, or the model's are not settled.
    CURRENT = auto()
    BEHIND = auto()
    UPDATING = auto()  # It is behind, and an open update is to change that.


_STOPPED = {
    Desired.SCALE_TO_ZERO: "It is stopped until it is needed.",
    Desired.STOP: "It was drained, and is stopped until someone restarts it.",
    Desired.REMOVE: "It is stopped.",
}


class ReplicaSupervisor(ABC):
    def __init__(self, writer: ReplicaWriter, context: FleetContext, identity: str) -> None:
        """`identity` names the replica in the state store. Nothing runs until `start`."""
        self.writer, self.replica, self.identity = writer, writer.replica, identity
        self.engine = EngineControl(writer, context, identity, self.refresh_state)
        self.has_gpus = True  # It holds all the GPUs that it needs.
        self.retiring = False
        self.start_s: float | None = None  # Its engine's last start took this long.
        self.failures = 0  # How often it has failed, in any way.
        self.explanation = ""  # The last of those failures in full, for an operator.
        self._context, self._model = context, context.desired(writer.replica.model)
        self._goal = Desired.RUN  # What is desired of it, apart from its model's orders.
        self._monitor: Monitor | None = None
        self._patient = True  # A drain waits for the requests in flight.
        self._detached = False  # The replica is left as it is, for another gateway.
        self._starts_from_zero = False  # Its next start does not count as a restart.
        self._reconciling = False
        self._logged_as_resting = False  # The log's last word on it is "paused" or "asleep".
        self._tasks, self._reconciler = Tasks(), Tasks()

    def start(self, *, scaled_to_zero: bool = False) -> None:
        """Begin supervising, in whichever state an earlier core may have left the replica."""
        if self.identity in self._context.replica_orders.drained:
            self._goal = Desired.STOP
        elif scaled_to_zero:
            self._goal, self._starts_from_zero = Desired.SCALE_TO_ZERO, True
        elif self.engine.halted_by == "idle":
            self._goal = Desired.IDLE
        if self.wanted or self.has_engine:
            self._tasks.start(self._supervise())
        if not self.wanted:
            self.writer.move(Event.DRAIN, problem="It is draining.")
        if not (self.wanted or self.has_engine):
            self.writer.move(Event.GONE, problem=_STOPPED[self._goal])

    # What the replica is desired to be, and what it is.

    @property
    def desired(self) -> Desired:
        return self._as_ordered() if self._goal is Desired.RUN else self._goal

    def _as_ordered(self) -> Desired:
        rest = self._model.orders.rest
        return Desired.SLEEP if rest == "asleep" else Desired.PAUSE if rest else Desired.RUN

    @property
    def wanted(self) -> bool:
        """Whether it should have an engine at all."""
        return self._goal in (Desired.RUN, Desired.IDLE)

    @property
    def idle(self) -> bool:
        """Whether it serves again only once a request has woken its model."""
        return self._goal in (Desired.IDLE, Desired.SCALE_TO_ZERO)

    @property
    def weights(self) -> Weights:
        model, version, loaded = self._model, self.engine.version, self.engine.loaded
        if not model.model.controlled:
            return Weights.CURRENT
        if version is None or not model.weights_known:
            return Weights.UNKNOWN
        same_update = loaded is None or loaded.weights_id == model.orders.weights_id
        if version == model.orders.weights and (same_update or version == INITIAL):
            return Weights.CURRENT
        return Weights.UPDATING if model.updating else Weights.BEHIND

    @property
    def leaving(self) -> bool:
        return self.replica.state is State.DRAINING

    @property
    def starting(self) -> bool:
        """It is starting, or soon will be."""
        return self.wanted and self.replica.state in (State.STARTING, State.DRAINING)

    @property
    def converging(self) -> bool:
        """It is on its way to the state that is desired, and has not failed on that way yet."""
        return self.starting or (self._is_out_of_line() and not self.engine.fault)

    @property
    def can_restore_weights(self) -> bool:
        """It lacks its model's weights, and can get them without a trainer."""
        model, loaded = self._model, self.engine.loaded
        # With no orders of ours, the replica may be in the middle of someone else's update.
        if self.weights is not Weights.BEHIND or not model.orders.serial:
            return False
        if self._has_foreign_weights():
            return False
        return model.restorable or bool(loaded and loaded.weights_id == model.orders.weights_id)

    def _has_foreign_weights(self) -> bool:
        """It has a version that the store has never seen it with, which may be the newest."""
        return self.engine.version not in (None, INITIAL, INCOMPLETE) and self.engine.loaded is None

    @property
    def has_engine(self) -> bool:
        """Whether the gateway runs a process for it."""
        return False

    @property
    def need(self) -> Need:
        return Need()

    # What others ask of it.

    def drain(self) -> None:
        """Stop it until `restart`. Raises FleetError if that order cannot be stored."""
        self._context.replica_orders.set_drained(self.identity, True)
        self._stop(Desired.STOP)

    def follow_stored_drain(self) -> None:
        """Another gateway's core may have drained or restarted it."""
        drained = self.identity in self._context.replica_orders.drained
        if drained and self._goal not in (Desired.STOP, Desired.REMOVE):
            self._stop(Desired.STOP)
        elif self._goal is Desired.STOP and not drained:
            self.restart()

    def retire(self) -> None:
        """It is no longer in the plan. It serves on until its rollout can spare it."""
        self.retiring = True

    def remove(self) -> None:
        self._stop(Desired.REMOVE)

    def shut_down(self, *, now: bool) -> None:
        """Stop without waiting for requests. With `now`, do not wait for the engine either."""
        self._patient = False
        self._stop(Desired.REMOVE)
        self.writer.changes.notify()

    def go_idle(self) -> None:
        self.engine.record_halt("idle")
        self._goal = Desired.IDLE
        self.engine.clear_fault()

    def scale_to_zero(self) -> None:
        self._starts_from_zero = True
        self._stop(Desired.SCALE_TO_ZERO)

    def wake(self) -> None:
        """End an idle spell. The caller has found it GPUs, and restarts it if it is stopped."""
        self._goal, self.has_gpus = Desired.RUN, True
        self.engine.clear_fault()
        self.refresh_state()

    def restart(self) -> None:
        """This also ends a drain. Raises FleetError if that cannot be stored."""
        self._context.replica_orders.set_drained(self.identity, False)
        if self.idle and self.replica.launched:  # Another model may have its GPUs by now.
            self.scale_to_zero()
            return
        self._goal = self._goal if self.wanted else Desired.RUN
        if self.replica.state is State.STOPPED:
            self._tasks.start(self._supervise())
            self._start_again()
        else:
            self.writer.move(Event.DRAIN, problem="It is draining before a restart.")

    async def detach(self) -> None:
        """Stop supervising, and leave the replica as it is."""
        self._detached = True
        await self._reconciler.close()
        await self._tasks.close()

    async def finished(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks)

    def settings_changed(self) -> None:
        self.suspect()  # The wait for its next check may be one of the old `interval_s`.

    def refused(self) -> None:
        if self._monitor:
            self._monitor.refused()

    def suspect(self) -> None:
        if self._monitor:
            self._monitor.wake()

    def leave(self) -> None:  # noqa: B027
        """It has stopped for good, so give back whatever was reserved for it."""

    def _stop(self, desired: Desired) -> None:
        self._goal = desired
        idle = desired is Desired.SCALE_TO_ZERO
        problem = "It is stopping until it is needed." if idle else "It is draining."
        if self.replica.state is State.STOPPED:
            self.writer.update(problem=_STOPPED[desired])
        else:
            self.writer.move(Event.DRAIN, problem=problem)

    # Bringing the engine in line.

    async def reconcile(self, *, repeat: bool = False, restore_weights: bool = False) -> None:
        """Make the calls that give the engine the desired state. Run it in
        `engine.run_exclusively`.

        With `repeat`, the engine is told to pause even if it seems to be paused already.
        """
        engine = self.engine
        if restore_weights and self._should_restore_weights():
            await self._restore_weights()
        # One that is draining still has requests, which follow the model's orders.
        desired = self.desired if self.wanted else self._as_ordered()
        if desired is Desired.RUN and engine.halted_by:
            await self._let_run()
        elif desired is not Desired.RUN and not self.lets_requests_finish:
            await self._halt(desired, repeat=repeat)
        if self.weights is Weights.CURRENT:  # Otherwise the fault may be why it is behind.
            engine.clear_fault()

    async def _let_run(self) -> None:
        if self.weights is Weights.CURRENT:
            if self._in_flight():  # A frozen stream must not go on before its relay has marked it.
                self.refresh_state()
                await self._context.requests.barrier()
            await self.engine.resume()
        elif self.weights is not Weights.UNKNOWN:  # It stays halted, so its requests must move.
            await self.move_requests_off()

    async def _halt(self, desired: Desired, *, repeat: bool) -> None:
        engine, orders = self.engine, self._model.orders
        asleep = engine.observed is Observed.ASLEEP
        if desired is Desired.IDLE:
            if self._sleeps_when_idle() and not asleep:
                await engine.sleep(1)
            return
        if desired is Desired.PAUSE and self._must_wake_from_idle():
            await engine.resume()
        if repeat or engine.observed is Observed.RUNNING:
            await engine.pause("abort" if orders.aborting else "keep")
        engine.record_halt("order")
        if desired is Desired.SLEEP and not asleep:
            await engine.sleep(orders.sleep_level)

    async def move_requests_off(self) -> None:
        """Have its requests continued elsewhere, since here they would get the wrong weights."""
        if self._in_flight():
            await self._context.requests.barrier()  # Relays may have yet to join a new core.
            self._context.observer.abandon(self.replica, AbandonCause.DRAIN)
            await self._context.requests.barrier()

    async def begin_loading(self, *, transfer: bool = False) -> None:
        """Make the engine ready for other weights: halted, emptied and marked as incomplete."""
        await self.engine.wake_weights()
        await self.engine.empty_caches(
            may_run=self.weights is Weights.CURRENT or not self._in_flight()
        )
        await self.engine.mark_incomplete(transfer=transfer)

    def source_path(self) -> str:
        """Where the engine can read the weights that it started with."""
        roots = (entry.get("root") for entry in self.replica.served if not entry.get("parent"))
        return next(roots, None) or self._model.model.weights

    async def _restore_weights(self) -> None:
        engine, orders = self.engine, self._model.orders
        path = orders.path or self.source_path()

        async def check_unchanged() -> None:
            if orders.path and orders.files and await in_thread(files_mark, path) != orders.files:
                raise ControlError(
                    f"It cannot read its weights from {path}, whose files have changed or are "
                    "gone. Load the weights as a new version, or go back to the first ones with "
                    "`prefixgate reset-weights`."
                )

        # A core may have died between loading the weights and naming them.
        if not (engine.loaded and engine.loaded.weights_id == orders.weights_id):
            await self.move_requests_off()
            await check_unchanged()
            await self.begin_loading()
            await engine.read_weights(path)
            await check_unchanged()
            engine.record_loaded(orders.weights_id)
        await engine.confirm_version(orders.weights, orders.weights_id)

    def _is_out_of_line(self) -> bool:
        """Whether `reconcile` has anything to do, now or once running requests have finished."""
        engine, desired = self.engine, self.desired
        if not self.replica.state.up:
            return False
        if self._should_restore_weights():
            return True
        match desired:
            case Desired.RUN if engine.halted_by:
                behind = self.weights in (Weights.BEHIND, Weights.UPDATING)
                return self.weights is Weights.CURRENT or (behind and self._in_flight())
            case Desired.PAUSE:
                return engine.observed is Observed.RUNNING or self._must_wake_from_idle()
            case Desired.SLEEP:
                return engine.observed is not Observed.ASLEEP
            case Desired.IDLE:
                return self._sleeps_when_idle() and engine.observed is not Observed.ASLEEP
        return False

    def _should_restore_weights(self) -> bool:
        # Whoever paused the engine directly may be about to give it weights.
        ours = self.engine.halted_by or self.engine.observed is Observed.RUNNING
        awake = self.desired in (Desired.RUN, Desired.PAUSE)
        return bool(awake and ours and self.can_restore_weights)

    def _must_wake_from_idle(self) -> bool:
        asleep = self.engine.observed is Observed.ASLEEP
        return asleep and self.engine.halted_by == "idle" and self.weights is Weights.CURRENT

    def _sleeps_when_idle(self) -> bool:
        return self._model.model.idle_action == "sleep"

    @property
    def lets_requests_finish(self) -> bool:
        """It is to halt, but only once the requests that it is running have ended."""
        patient = self._goal is Desired.IDLE or self._model.orders.finishing
        return patient and self.engine.observed is Observed.RUNNING and self._in_flight()

    def _in_flight(self) -> bool:
        return self._context.observer.in_flight(self.replica) > 0

    async def _keep_reconciling(self) -> None:
        """Runs for as long as the engine is out of line, and backs off while that fails."""

        async def work() -> None:
            if not self._model.in_operation and not self.lets_requests_finish:
                await self.reconcile(restore_weights=True)

        failures = 0
        try:
            while self._is_out_of_line():
                if self._model.in_operation:
                    await self._context.changes.until(lambda: not self._model.in_operation)
                elif self.lets_requests_finish or not await self.engine.run_exclusively(work):
                    await asyncio.sleep(_POLL_S if self._is_out_of_line() else 0)
                else:
                    failures += 1
                    await self._back_off(4 * back_off_s(failures, had_started=True))
        finally:
            self._reconciling = False
            self._context.changes.notify()

    async def _back_off(self, seconds: float) -> None:
        """New orders are followed at once, however the old ones fared."""
        before = self._model.orders, self._goal
        changed = self._context.changes.until(lambda: (self._model.orders, self._goal) != before)
        await first(asyncio.sleep(seconds), changed)

    # The state that everyone else sees.

    def publish_state(self) -> bool:
        """Give a replica that has passed a check the state that is due. True if that is news."""
        if self.weights is Weights.CURRENT and self.engine.version != INITIAL:
            self.engine.record_loaded(self._model.orders.weights_id)
        problem = self._why_not_ready()
        asleep = self.engine.observed is Observed.ASLEEP
        event = Event.UP if problem is None else Event.SLEEP if asleep else Event.PAUSE
        version = self._published_version
        moved = self.writer.move(event, problem=problem, weights=version)
        if self.replica.state.up:
            self.writer.update(problem=problem, weights=version)
        if not (self._reconciling or self._detached) and self._is_out_of_line():
            self._reconciling = True
            self._reconciler.start(self._keep_reconciling())
        return moved

    def _admit(self) -> None:
        """It has passed a check."""
        if self.publish_state():
            self._log_state()

    def _log_state(self) -> None:
        replica = self.replica
        self._logged_as_resting = replica.state.resting
        why = f" {replica.problem}" if replica.problem else ""
        _log.info("Replica %s is %s at %s.%s", replica.id, replica.state, replica.url, why)

    def refresh_state(self) -> None:
        """Call when the orders, or anything that is known of the engine, have changed."""
        if self.replica.state.up:
            # A trainer pauses its model at every step, so not every such change is logged.
            if self.publish_state() and self._logged_as_resting:
                self._log_state()
        elif self.leaving:  # Its last requests must still be told of a change of weights.
            self.writer.update(weights=self._published_version)

    @property
    def _published_version(self) -> str | None:
        return self.engine.version if self._model.model.controlled else None

    def _why_not_ready(self) -> str | None:
        reasons = [*filter(None, (self._why_halted(), self._why_behind()))]
        if reasons and self.engine.fault:
            reasons.append(self.engine.fault)
        return " ".join(reasons) or None

    def _why_halted(self) -> str | None:
        engine, rest = self.engine, self._model.orders.rest
        if rest == "asleep" and engine.observed is not Observed.ASLEEP:
            return "It is about to sleep, and takes no new requests."
        if rest:
            return _RESTS[rest]
        if self.idle:
            return "It is idle, and the next request wakes it."
        if engine.observed is Observed.RUNNING:
            return None
        if engine.halted_by:
            return "It has not resumed yet." if self.weights is Weights.CURRENT else None
        if engine.observed is Observed.ASLEEP:
            return (
                "It was put to sleep directly at its engine, and gets no requests until someone "
                "wakes it there."
            )
        return (
            "It was paused directly at its engine, and gets no requests until someone resumes "
            "it there."
        )

    def _why_behind(self) -> str | None:
        model, engine, wanted = self._model, self.engine, self._model.orders.weights
        if self.weights is Weights.CURRENT:
            return None
        if not model.weights_known:
            return "It gets no requests until it is known which weights its model is to have."
        if engine.observed is Observed.ASLEEP and model.restorable and not engine.fault:
            return f"It will read the weights {wanted} when it wakes."
        has = "older ones of that name" if engine.version == wanted else engine.version
        reason = (
            f"It gets no requests until it has the weights {wanted}; it has "
            f"{has or 'not said which'}."
        )
        if self._has_foreign_weights() and not model.updating:
            return f"{reason} They are left alone, since this gateway did not load them."
        if model.restorable or model.orders.rest:
            return reason
        return f"{reason} Only a trainer has them, so repeat the transfer."

    # The replica's life: served, drained, released, and started again.

    @abstractmethod
    async def _serve(self) -> None:
        """Bring it up and keep it up. This returns only if there is nothing left to drain."""

    async def _release(self) -> None:
        """Undo `_serve`, wherever that was cancelled."""
        self.engine.give_up()
        await self._reconciler.close()
        self._reconciling = False
        if self._monitor:
            await self._monitor.close()
            self._monitor = None

    async def _supervise(self) -> None:
        """A fault of the gateway's own costs the replica a restart, and not its supervision."""
        for faults in count(1):
            try:
                await self._live()
                return
            except Exception:  # noqa: BLE001
                _log.exception("The supervision of replica %s failed.", self.replica.id)
            await asyncio.sleep(back_off_s(faults, had_started=True))
            self._start_again()

    async def _live(self) -> None:
        while True:
            try:
                await first(self._serve(), self._drained())
                self._abandon(AbandonCause.DRAIN)
            except Exception as error:
                self.failures += 1
                self.writer.take_out(f"It met a fault in the gateway ({type(error).__name__}).")
                self.explanation = f"Replica {self.replica.id}: {self.replica.problem}"
                self._abandon(AbandonCause.HUNG)
                raise
            finally:
                await self._release()
            self.engine.forget()
            problem = _STOPPED.get(self._goal, "It is stopped.")
            self.writer.move(Event.GONE, problem=problem, pid=None, weights=None)
            if not self.wanted:
                _log.info("Replica %s has stopped.", self.replica.id)
                return
            self._start_again()

    def _start_again(self) -> None:
        is_restart = self.replica.launched and not self._starts_from_zero
        self._starts_from_zero = False
        self.writer.move(
            Event.START,
            problem=JUST_STARTING,
            restarts=self.replica.restarts + is_restart,
            weights=None,
            emptied=True,
        )

    async def _drained(self) -> None:
        """Return once the replica is to stop, and its requests have ended or had their time."""
        await self.writer.changes.until(lambda: self.leaving)
        began = monotonic()
        while self._patient and (held := self._context.observer.in_flight(self.replica)):
            if monotonic() - began >= self._context.settings.health.drain_timeout_s:
                message = "Replica %s has reached `drain_timeout_s`, so the gateway retries %s."
                _log.warning(message, self.replica.id, some(held, "unfinished request"))
                return
            await asyncio.sleep(_POLL_S)

    def _abandon(self, cause: AbandonCause) -> None:
        self.engine.give_up()
        if self._in_flight():
            self._context.observer.abandon(self.replica, cause)


class ListedSupervisor(ReplicaSupervisor):
    """Supervises a replica that someone else runs. It is ejected and readmitted, not restarted."""

    def __init__(self, writer: ReplicaWriter, context: FleetContext, pod: Pod | None) -> None:
        replica = writer.replica
        identity = listed_identity(replica.model, replica.url, pod.uid if pod else None)
        super().__init__(writer, context, identity)
        self.pod = pod  # Another pod at the same address is another replica.

    async def _serve(self) -> None:
        self._monitor = monitor = Monitor(self.writer, self._context, self.engine, self._admit)
        self.engine.forget()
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
            await monitor.wait_for_next_check()

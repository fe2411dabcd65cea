"""The states that a replica moves through, and the only code that writes a replica's record."""

import logging
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from prefixgate.config.settings import Settings
from prefixgate.replicas.control.desired import DesiredState, ReplicaOrders, RequestSource
from prefixgate.replicas.health.probe import ProbeClient
from prefixgate.replicas.launch.command import Launch
from prefixgate.replicas.launch.gpus import Need
from prefixgate.replicas.launch.launcher import LocalLauncher
from prefixgate.replicas.launch.machine import Machine
from prefixgate.replicas.ray.cluster import RayCluster
from prefixgate.replicas.replica import Engine, Observer, Replica, ReplicaFailure, State
from prefixgate.replicas.state_store import StateStore
from prefixgate.replicas.tasks import Changes
from prefixgate.replicas.tiers.disks import Disks

_log = logging.getLogger(__name__)

_EARLIER_FAILURES = 4


class Event(Enum):
    """Every change of a replica's state is one of these, and goes through `TRANSITIONS`."""

    START = auto()
    UP = auto()  # It passed a check.
    PAUSE = auto()  # Likewise, but it is to get no requests.
    SLEEP = auto()
    DOWN = auto()  # It exited, failed a check or refused a connection.
    DRAIN = auto()
    GONE = auto()  # Its requests have ended, and so have its processes.


_CHECKED = {Event.UP: State.READY, Event.PAUSE: State.PAUSED, Event.SLEEP: State.ASLEEP}
_RUNNING = _CHECKED | {Event.DOWN: State.FAILED, Event.DRAIN: State.DRAINING}

TRANSITIONS = {
    State.STOPPED: {Event.START: State.STARTING},
    State.STARTING: _RUNNING,
    State.READY: _RUNNING,
    State.PAUSED: _RUNNING,
    State.ASLEEP: _RUNNING,
    # It may only have been taken out of rotation, and recover without a restart.
    State.FAILED: _CHECKED | {Event.START: State.STARTING, Event.DRAIN: State.DRAINING},
    State.DRAINING: {Event.GONE: State.STOPPED},
}


def after(state: State, event: Event) -> State:
    """An event that the table does not list for a state changes nothing."""
    return TRANSITIONS[state].get(event, state)


def back_off_s(failures: int, *, had_started: bool) -> float:
    """The pause after so many failures in a row. What did start is likely to start again."""
    return min(0.25 * 2.0 ** min(failures - 1, 10), 4 if had_started else 60)


@dataclass(slots=True)
class FleetContext:
    """What all of a fleet's replicas share."""

    settings: Settings  # Replaced when new ones are applied, so read it at each use.
    observer: Observer
    requests: RequestSource
    client: ProbeClient
    machine: Machine
    launcher: LocalLauncher
    cluster: RayCluster | None
    disks: Disks
    changes: Changes  # Notified whenever a replica changes.
    store: StateStore
    replica_orders: ReplicaOrders
    desired_states: dict[str, DesiredState] = field(default_factory=dict)  # By model.

    def desired(self, model: str) -> DesiredState:
        return self.desired_states[model]

    def need_of(self, launch: Launch) -> Need:
        """On Ray, the GPUs to choose among change with the cluster."""
        return (
            self.cluster.need(launch.need.amount) if self.cluster and launch.on_ray else launch.need
        )


class ReplicaWriter:
    """The only code that assigns to a `Replica`. It publishes each change."""

    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self.changes = Changes()  # Notified whenever this replica changes.
        self.barred = False  # It serves another model than the others, so it is never let in.
        self._publish: Callable[[ReplicaWriter], None] = lambda writer: None

    def publish_to(self, publish: Callable[["ReplicaWriter"], None]) -> None:
        """The replica joins the fleet. Until now, nobody has heard of it."""
        self._publish = publish
        self._changed()

    def set_routable(self, last_resort: bool) -> bool:
        """A listed replica that has failed is still tried as the `last_resort`. True if changed."""
        replica = self.replica
        tried_anyway = replica.state is State.FAILED and not (replica.launched or self.barred)
        routable = replica.state is State.READY or (last_resort and tried_anyway)
        changed, replica.routable = replica.routable != routable, routable
        return changed

    def _changed(self) -> None:
        self._publish(self)
        self.changes.notify()

    def update(self, *, emptied: bool = False, **fields: Any) -> None:
        """With `emptied`, the replica begins a new generation, in which its cache is empty."""
        if emptied:
            fields |= {"generation": self.replica.generation + 1, "emptied_at": time.time()}
        if any(getattr(self.replica, name) != value for name, value in fields.items()):
            for name, value in fields.items():
                setattr(self.replica, name, value)
            self._changed()

    def set_engines(self, numbers: Collection[int]) -> bool:
        """Set its engines from the numbers that it gives its ranks. True if they are new."""
        replica, in_order = self.replica, sorted(numbers)
        if len(in_order) <= 1:
            engines = replica.engines if replica.ranks == 1 else (Engine(replica),)
        elif in_order == [engine.number for engine in replica.engines]:
            engines = replica.engines
        else:
            engines = tuple(Engine(replica, *each) for each in enumerate(in_order))
        if new := engines is not replica.engines:
            self.update(engines=engines, events=False)
        return new

    def set_events(self, engine: Engine, followed: bool) -> None:
        if engine.events != followed:
            engine.events = followed
            self.replica.events = all(each.events for each in self.replica.engines)
            self._changed()

    def move(self, event: Event, **fields: Any) -> bool:
        """Apply the event, and with it the fields, if the lifecycle allows it now."""
        state = after(self.replica.state, event)
        if state is self.replica.state:
            return False
        self.update(state=state, **fields)
        return True

    def take_out(self, problem: str) -> None:
        """The replica has failed. `problem` is a sentence that says how."""
        failure = ReplicaFailure(time.time(), problem)
        last, earlier = self.replica.last_failure, self.replica.earlier_failures
        kept = (last, *earlier)[:_EARLIER_FAILURES] if last else ()
        if self.move(
            Event.DOWN, problem=failure.cause, last_failure=failure, earlier_failures=kept
        ):
            _log.warning("Replica %s (%s) is out. %s", self.replica.id, self.replica.url, problem)
        elif self.replica.state is State.FAILED and self.replica.problem != failure.cause:
            self.update(problem=failure.cause, last_failure=failure)

    def add_output(self, output: str) -> None:
        """An engine's last lines are known only once its processes have gone."""
        if failure := self.replica.last_failure:
            self.update(last_failure=replace(failure, output=output))

"""A replica's record, and the only code that writes it."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

import httpx

from prefixgate.config.settings import Settings
from prefixgate.replicas.control.course import Course
from prefixgate.replicas.lifecycle import Event, after
from prefixgate.replicas.process.machine import Machine
from prefixgate.replicas.replica import Engine, Failure, Observer, Replica, State
from prefixgate.replicas.tasks import Changes
from prefixgate.replicas.tiers.disks import Disks

_log = logging.getLogger(__name__)

_EARLIER_FAILURES = 4


@dataclass(slots=True)
class Context:
    """What all of a fleet's replicas share."""

    settings: Settings  # Replaced when new ones are applied, so read it at each use.
    observer: Observer
    client: httpx.AsyncBaseTransport
    machine: Machine
    disks: Disks
    changes: Changes  # Notified whenever a replica changes.
    courses: defaultdict[str, Course] = field(default_factory=lambda: defaultdict(Course))


class ReplicaWriter:
    def __init__(self, replica: Replica, changed: Callable[[Replica], None]) -> None:
        self.replica = replica
        self.barred = False  # It serves another model than the others, so it is never let in.
        self._changed = changed

    def update(self, **fields: Any) -> None:
        if any(getattr(self.replica, name) != value for name, value in fields.items()):
            for name, value in fields.items():
                setattr(self.replica, name, value)
            self._changed(self.replica)

    def next_generation(self) -> dict[str, Any]:
        """The fields that say that its cache is empty from now on."""
        return {"generation": self.replica.generation + 1, "emptied_at": time.time()}

    def set_engines(self, numbers: Collection[int]) -> bool:
        """By the numbers that the replica gives them. True if they are new."""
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
            self._changed(self.replica)

    def move(self, event: Event, **fields: Any) -> bool:
        """Apply the event, and with it the fields, if the lifecycle allows it now."""
        state = after(self.replica.state, event)
        if state is self.replica.state:
            return False
        self.update(state=state, **fields)
        return True

    def take_out(self, problem: str) -> None:
        """`problem` completes "It ..."."""
        failure = Failure(time.time(), f"It {problem}.")
        last, earlier = self.replica.last_failure, self.replica.earlier_failures
        kept = (last, *earlier)[:_EARLIER_FAILURES] if last else ()
        if self.move(
            Event.DOWN, problem=failure.cause, last_failure=failure, earlier_failures=kept
        ):
            _log.warning("Replica %s (%s) %s.", self.replica.id, self.replica.url, problem)
        elif self.replica.state is State.FAILED and self.replica.problem != failure.cause:
            self.update(problem=failure.cause, last_failure=failure)

    def add_output(self, output: str) -> None:
        """An engine's last lines are known only once its processes have gone."""
        if failure := self.replica.last_failure:
            self.update(last_failure=replace(failure, output=output))

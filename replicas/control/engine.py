"""One replica's side of its model's orders: what its engine is doing, and the calls that change it.

The engine is the authority. It is asked whether it is paused and which weights it has, and each
version is stamped into it, so a restart or a new core cannot be mistaken about either.
"""

import logging
import re
from collections.abc import Awaitable, Callable

from prefixgate.replicas.control.desired import INITIAL, TORN
from prefixgate.replicas.health.probe import NO_ROUTE, Probe
from prefixgate.replicas.lifecycle import Event, FleetContext, ReplicaWriter
from prefixgate.replicas.replica import State

_log = logging.getLogger(__name__)

VERSION = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:+/@-]{0,127}")  # Safe in a header.
_SLEEPING = re.compile(
    rb'\nvllm:engine_sleep_state\{.*sleep_state="(?:weights_offloaded|discard_all)".*\} +(\d)'
)
_DISK_TIER = re.compile(rb'\nvllm:kv_offload_tiering_\w+\{.*tier="[1-9]')
_DOUBTFUL_S = 5  # For a replica that has failed its checks.
_RESTS = {
    "paused": "It is paused until `prefixgate resume`.",
    "asleep": "It is asleep until `prefixgate wake`.",
    "updating": "It is paused while its model's weights are updated.",
}


class ControlError(Exception):
    """The message completes "It ..."."""


class EngineControl:
    def __init__(self, writer: ReplicaWriter, context: FleetContext) -> None:
        self.replica, self.desired = writer.replica, context.desired(writer.replica.model)
        self.idle = False  # Closed for being idle: it is asleep or stopped, or soon will be.
        self.catching_up = False  # From its pause for the model's weights until it has resumed.
        self._writer, self._context = writer, context
        self._probe = Probe(context.client, writer.replica)
        self._calls = self._ended = 0  # Spells of work: those under way, and those that are over.
        self.forget()

    def forget(self) -> None:
        """The engine is a new one, or may be."""
        self.paused = self.asleep = False  # The engine is. Asleep, it is paused too.
        self.fault: str | None = None  # How the last operation failed here.
        self.missed = False  # It failed in an update, so its own word on its weights is void.
        self.receiving = False  # The engine has a transfer open,
        self.steps: set[int] = set()  # and has had these calls of it.
        self._has_routes = True
        self._weights: str | None = None

    @property
    def weights(self) -> str | None:
        """None until the engine has said, and for a model without `control`."""
        return TORN if self.missed else self._weights if self.desired.controlled else None

    @property
    def behind(self) -> bool:
        return self.desired.controlled and self.weights != self.desired.orders.weights

    @property
    def can_catch_up(self) -> bool:
        """It is behind, and the model's weights can be read from a path."""
        free = self.replica.state is State.PAUSED and not (self.idle or self.receiving)
        desired = self.desired
        # With no orders of our own, it may be in the middle of someone else's update.
        known = self.behind and self.weights is not None and desired.orders.serial > 0
        return known and free and desired.restorable and desired.steps is None

    @property
    def excused(self) -> bool:
        """No progress can be expected of it."""
        return self.paused or self._calls > 0

    def admit(self) -> bool:
        """It has passed a check: put it in the state that is due. True if that is news."""
        problem = self._why_not_ready()
        event = Event.UP if problem is None else Event.SLEEP if self.asleep else Event.PAUSE
        if self._writer.move(event, problem=problem, weights=self.weights):
            return True
        if self.replica.state.up:
            self._writer.update(problem=problem, weights=self.weights)
        return False

    def refresh_state(self) -> None:
        """Call when the orders, or anything known of the engine, have changed."""
        if self.replica.state.up:
            self.admit()

    def _why_not_ready(self) -> str | None:
        orders, reasons = self.desired.orders, []
        if orders.rest == "asleep" and not self.asleep:
            reasons.append("It is to sleep, and takes no new requests.")
        elif orders.rest:
            reasons.append(_RESTS[orders.rest])
        elif self.idle:
            reasons.append("It is idle, and the next request wakes it.")
        elif self.paused and not (self.fault or self._calls):
            how, remedy = ("put to sleep", "wake") if self.asleep else ("paused", "resume")
            reasons.append(f"It was {how} directly, and stays out until its `{remedy}`.")
        elif self.paused:
            reasons.append("It has not resumed yet.")
        if self.behind and self.asleep and self.desired.restorable and not self.fault:
            reasons.append(f"It will read the weights {orders.weights} when it wakes.")
        elif self.behind:
            reasons.append(
                f"It stays out until it has the weights {orders.weights}; "
                f"it has {self.weights or 'not said which'}."
            )
            if not (self.desired.restorable or orders.rest):
                reasons.append("Only a trainer has them, so repeat the transfer.")
        if reasons and self.fault:
            reasons.append(f"It {self.fault}.")
        return " ".join(reasons) or None

    async def look(self, within_s: float) -> None:
        """Part of each check. An engine without the routes is asked only once."""
        if self._calls or not self._has_routes:
            return
        ended, read = self._ended, self._probe.read
        posture = await read("/is_paused", within_s)
        paused = _member(posture, "is_paused")
        page = await self._probe.metrics_page(within_s) if paused else None
        asks = self.desired.controlled and paused is not None
        version = _member(await read("/weight_info", within_s), "weight_version") if asks else None
        if self._calls or ended != self._ended:  # The answers may be from before an operation.
            return
        if posture is NO_ROUTE:
            self._has_routes, self._weights = False, INITIAL
        elif isinstance(paused, bool):
            gauges = _SLEEPING.findall(page or b"")
            self.paused = paused
            self.asleep = paused and (b"1" in gauges if gauges else self.asleep)
        if isinstance(version, str):
            self._observe_version(version if VERSION.fullmatch(version) else TORN)

    def _observe_version(self, version: str) -> None:
        """A version that was set directly becomes the model's, unless the replica was behind."""
        before, self._weights, desired = self._weights, version, self.desired
        if version in (before, INITIAL, TORN, desired.orders.weights):
            return
        if before == desired.orders.weights:
            _log.info("Replica %s has been given the weights %s.", self.replica.id, version)
            desired.order(weights=version, path=None)
        elif before is None and not self.replica.launched:
            desired.find(version)
        self._context.changes.notify()

    async def has_own_disk(self) -> bool:
        """A disk tier that the gateway did not give it."""
        page = None if self.replica.disk else await self._probe.metrics_page(_DOUBTFUL_S)
        return bool(page and _DISK_TIER.search(page))

    async def attempt(self, work: Callable[["EngineControl"], Awaitable[object]]) -> str | None:
        """For work that makes the calls below. Returns how it failed."""
        self._calls += 1
        try:
            await work(self)
        except ControlError as error:
            _log.warning("Replica %s %s.", self.replica.id, error)
            self.fault = str(error)
            return self.fault
        else:
            self.fault = self.fault if self.behind else None  # That may be why it is behind.
            return None
        finally:
            self._calls, self._ended = self._calls - 1, self._ended + 1
            self.refresh_state()

    async def pause(self, mode: str, *, clear: bool = False) -> None:
        """`clear` empties its caches, and running requests compute theirs again."""
        await self.call(f"/pause?mode={mode}&clear_cache={str(clear).lower()}")
        self.paused = True
        if clear:
            self.cache_emptied()

    async def sleep(self, level: int, mode: str) -> None:
        if self.asleep:
            return
        if level > 1:  # It drops its weights.
            await self.set_version(TORN)
        async with self._context.machine.gpus.turn(self.replica.gpus):
            await self.call(f"/sleep?level={level}&mode={mode}", slow=True)
        self.paused = self.asleep = True
        self.cache_emptied()

    async def wake_weights(self) -> None:
        """Enough for an update, while a trainer still has the rest of the GPU."""
        if self.asleep:
            await self.call("/wake_up?tags=weights", slow=True)

    async def run(self) -> None:
        if self.asleep:
            async with self._context.machine.gpus.turn(self.replica.gpus):
                await self.call("/wake_up", slow=True)
            self.asleep = False
        await self.call("/resume")
        self.paused = False

    async def set_version(self, version: str) -> None:
        await self.call("/update_weight_version", {"new_version": version})
        self._weights, self.missed = version, False

    async def confirm_version(self, version: str) -> None:
        """Ends an update, unless the engine is no longer the one that began it."""
        answer = await self._probe.read("/weight_info", self._context.settings.health.stall_s)
        if _member(answer, "weight_version") != TORN:
            raise ControlError("has restarted, or does not answer, since its weights were loaded")
        await self.set_version(version)

    def cache_emptied(self) -> None:
        self._writer.update(**self._writer.next_generation())

    async def call(self, path: str, body: object = None, *, slow: bool = False) -> None:
        health = self._context.settings.health
        within_s = health.start_timeout_s if slow else health.stall_s
        if self.replica.state is State.FAILED and not slow:
            within_s = min(within_s, _DOUBTFUL_S)
        if probe_failure := await self._probe.order(path, body, within_s):
            raise ControlError(probe_failure.text)


def _member(answer: object, name: str) -> object:
    return answer.get(name) if isinstance(answer, dict) else None

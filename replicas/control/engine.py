"""One engine's control routes: what it is observed to be doing, and the calls that change that.

The engine is the authority. It is asked whether it is paused and which weights it has, and each
version's name is written into it, so neither a restart nor a new core can be mistaken about them.
"""

import asyncio
import logging
import re
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from enum import Enum, auto

from msgspec import json

from prefixgate.replicas.control.desired import INCOMPLETE, INITIAL, HaltReason, LoadedWeights, Mode
from prefixgate.replicas.health.probe import NO_ROUTE, Fault, Probe, ProbeFailure, ProbeReply
from prefixgate.replicas.lifecycle import FleetContext, ReplicaWriter
from prefixgate.replicas.replica import State
from prefixgate.replicas.tasks import first

_log = logging.getLogger(__name__)

VERSION = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:+/@-]{0,127}")  # Such a name is safe in a header.

_SLEEPING = re.compile(
    rb'\nvllm:engine_sleep_state\{.*sleep_state="(?:weights_offloaded|discard_all)".*\} +(\d)'
)
_DISK_TIER = re.compile(rb'\nvllm:kv_offload_tiering_\w+\{.*tier="[1-9]')
_ASKS_A_CONNECTOR = re.compile(rb"\nvllm:external_prefix_cache_queries_total(?:\{.*\})? +[1-9]")
_KNOWN_CONNECTOR = re.compile(rb"\nvllm:(?:kv_offload|nixl)_")
_IN_TRANSFER = f"{INCOMPLETE} in a transfer"
_DOUBTFUL_S = 5  # The time that a replica which has failed its checks gets to answer a call.
# How long the engine may run before each further try at emptying its caches.
_STEPPING_S = (0.05, 0.2, 0.5, 1, 2)


class ControlError(Exception):
    """A control call failed. The message is a sentence about the replica."""


class Observed(Enum):
    RUNNING = auto()
    PAUSED = auto()
    ASLEEP = auto()


class EngineControl:
    def __init__(
        self,
        writer: ReplicaWriter,
        context: FleetContext,
        identity: str,
        changed: Callable[[], None],
    ) -> None:
        """`changed` is called whenever a piece of work on the engine has ended."""
        self.replica = writer.replica
        self.observed = Observed.RUNNING
        self.label: str | None = None  # The engine's name for its weights, once it has said.
        self.fault: str | None = None  # How the last piece of work failed, if it did.
        self._writer, self._context, self._identity = writer, context, identity
        self._desired, self._changed = context.desired(writer.replica.model), changed
        self._probe = Probe(context.client, writer.replica)
        self._turn = asyncio.Lock()
        self._works_ended = 0
        self._given_up = asyncio.Event()
        self._has_routes = True

    @property
    def version(self) -> str | None:
        """The version of the engine's weights, INCOMPLETE between two, or None until it has
        said."""
        return self.label if self.label is None or VERSION.fullmatch(self.label) else INCOMPLETE

    @property
    def halted_by(self) -> HaltReason | None:
        """Why the gateway has halted the engine. It never ends a pause that someone else made."""
        return self._context.replica_orders.halted.get(self._identity)

    @property
    def loaded(self) -> LoadedWeights | None:
        """Which update the engine's weights came from, if the gateway knows."""
        loaded = self._context.replica_orders.loaded.get(self._identity)
        return loaded if loaded and loaded.label == self.label else None

    @property
    def busy(self) -> bool:
        return self._turn.locked()

    @property
    def excused(self) -> bool:
        """Whether it is no fault of the engine's if it makes no progress."""
        return self.busy or self.observed is not Observed.RUNNING

    def record_halt(self, reason: HaltReason | None) -> None:
        """Store why the engine is halted. Call this before halting it, in case the core dies."""
        self._context.replica_orders.set_halted(self._identity, reason)

    def record_loaded(self, weights_id: int) -> None:
        if self.label is not None:
            loaded = LoadedWeights(self.label, weights_id)
            self._context.replica_orders.set_loaded(self._identity, loaded)

    def forget(self) -> None:
        """The engine is a new one, or may be, so it must be asked again."""
        self.observed, self.label, self.fault = Observed.RUNNING, None, None
        self._has_routes = True

    def clear_fault(self) -> None:
        self.fault = None

    def give_up(self) -> None:
        """End the call under way, since the engine has been found dead or hung."""
        self._given_up.set()

    async def observe(self, within_s: float, *, ask_version: bool) -> None:
        """Part of each health check. An engine that lacks the routes is asked only once."""
        if self.busy or not self._has_routes:
            return
        works_ended, read = self._works_ended, self._probe.read
        answer = await read("/is_paused", within_s)
        paused = _member(answer, "is_paused")
        page = await self._probe.metrics_page(within_s) if paused else None
        label = None
        if ask_version and paused is not None:
            label = _member(await read("/weight_info", within_s), "weight_version")
        if self.busy or works_ended != self._works_ended:  # The answers may be out of date.
            return
        if answer is NO_ROUTE:
            self._has_routes, self.label = False, INITIAL
            self.record_halt(None)
        elif paused is False:
            self.observed = Observed.RUNNING
        elif paused:
            gauges = _SLEEPING.findall(page or b"")
            asleep = b"1" in gauges if gauges else self.observed is Observed.ASLEEP
            self.observed = Observed.ASLEEP if asleep else Observed.PAUSED
        if isinstance(label, str):
            # It may have been given other weights while no core, or another store, was watching.
            stored = self._context.replica_orders.loaded.get(self._identity)
            before, self.label = self.version or (stored.label if stored else None), label
            self._desired.record_direct_update(self.replica.id, before, self.version)
            if self.loaded is None:
                self._context.replica_orders.set_loaded(self._identity, None)

    async def has_foreign_store(self) -> bool:
        """Whether its metrics show a store of KV blocks that the gateway cannot empty."""
        page = await self._probe.metrics_page(_DOUBTFUL_S) or b""
        own_disk = not self.replica.disk and _DISK_TIER.search(page)
        unknown = _ASKS_A_CONNECTOR.search(page) and not _KNOWN_CONNECTOR.search(page)
        return bool(own_disk or (unknown and not self.replica.launched))

    async def run_exclusively(self, work: Callable[[], Awaitable[object]]) -> str | None:
        """Run work that makes the calls below, one piece at a time. Returns how it failed."""
        try:
            async with self._turn:
                self._given_up.clear()
                self._writer.update(excused=True)
                await work()
        except ControlError as error:
            _log.warning("A control call to replica %s failed. %s", self.replica.id, error)
            self.fault = str(error)
            return self.fault
        finally:
            self._works_ended += 1
            self._writer.update(excused=self.busy)
            self._changed()
        return None

    async def pause(self, mode: Mode = "keep", *, clear: bool = False) -> None:
        self.record_halt(self.halted_by or "order")
        await self.call(f"/pause?mode={mode}&clear_cache={str(clear).lower()}")
        if self.observed is Observed.RUNNING:
            self.observed = Observed.PAUSED
        if clear:
            self._writer.update(emptied=True)

    async def empty_caches(self, *, may_run: bool) -> None:
        """Pause the engine and empty its caches. Running requests then compute theirs again.

        vLLM refuses while a request is loading blocks from a tier, and only its own steps end that
        load. So if the engine `may_run` with the weights that it has, it is let run for a moment.
        """
        await self.pause()
        for seconds in _STEPPING_S if may_run and self.observed is Observed.PAUSED else ():
            with suppress(ControlError):
                return await self.pause(clear=True)
            await self.call("/resume")
            await asyncio.sleep(seconds)
            await self.pause()
        return await self.pause(clear=True)

    async def sleep(self, level: int) -> None:
        self.record_halt(self.halted_by or "order")
        if level > 1:  # At this level the engine drops its weights.
            await self.mark_incomplete()
        async with self._context.machine.gpus.turn(self.replica.gpus):
            await self.call(f"/sleep?level={level}&mode=keep", slow=True)
        self.observed = Observed.ASLEEP
        self._writer.update(emptied=True)

    async def wake_weights(self) -> None:
        """Wake only as much as an update needs, since a trainer may have the rest of the GPU."""
        if self.observed is Observed.ASLEEP:
            await self.call("/wake_up?tags=weights", slow=True)

    async def resume(self) -> None:
        if self.observed is Observed.ASLEEP:
            async with self._context.machine.gpus.turn(self.replica.gpus):
                await self.call("/wake_up", slow=True)
            self.observed = Observed.PAUSED
        await self.call("/resume")
        self.observed = Observed.RUNNING
        self.record_halt(None)

    async def mark_incomplete(self, *, transfer: bool = False) -> None:
        """Label the weights as incomplete. The label is unique, so only its writer can end it.

        It also says whether a transfer is to follow, since one that is given up must be closed.
        """
        if self.label and self.label.startswith(_IN_TRANSFER):
            with suppress(ControlError):  # vLLM answers with an error if it has none open.
                await self.call("/finish_weight_update", {}, slow=True)
        await self._set_label(f"{_IN_TRANSFER if transfer else INCOMPLETE} {secrets.token_hex(4)}")

    async def read_weights(self, path: str) -> None:
        call = {"method": "reload_weights", "kwargs": {"weights_path": path}}
        await self.call("/collective_rpc", call, slow=True)

    async def confirm_version(self, version: str, weights_id: int) -> None:
        """Name the weights that were loaded, unless the engine has lost them meanwhile."""
        answer = await self._probe.read("/weight_info", self._context.settings.health.stall_s)
        loaded = LoadedWeights(str(_member(answer, "weight_version")), weights_id)
        if loaded != self.loaded:
            raise ControlError("It has restarted, or fallen silent, since its weights were loaded.")
        await self._set_label(version)
        self.record_loaded(weights_id)

    async def call(self, path: str, body: object = None, *, slow: bool = False) -> None:
        """Raises ControlError. A `slow` call may take as long as the engine's start."""
        health = self._context.settings.health
        within_s = health.start_timeout_s if slow else health.stall_s
        if self.replica.state is State.FAILED and not slow:
            within_s = min(within_s, _DOUBTFUL_S)
        if failure := await first(self._probe.order(path, body, within_s), self._until_given_up()):
            raise ControlError(failure.text)

    async def ask(self, path: str, body: object = None) -> ProbeReply:
        """Return the engine's own reply to a POST, or without a body to a GET.

        Raises ControlError if there is none.
        """
        health = self._context.settings.health
        if body is None:
            reply = await self._probe.call(path, health.stall_s)
        else:
            posting = self._probe.call(path, health.start_timeout_s, json.encode(body))
            reply = await first(posting, self._until_given_up())
        if isinstance(reply, ProbeFailure):
            raise ControlError(reply.text)
        return reply

    async def _set_label(self, label: str) -> None:
        await self.call("/update_weight_version", {"new_version": label})
        self.label = label

    async def _until_given_up(self) -> ProbeFailure:
        await self._given_up.wait()
        return ProbeFailure(Fault.SILENT, "It stopped answering in the middle of a control call.")


def _member(answer: object, name: str) -> object:
    return answer.get(name) if isinstance(answer, dict) else None

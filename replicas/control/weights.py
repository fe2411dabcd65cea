"""A weight update of a whole model, as a transaction with a deadline and an abort.

begin   The update is stored, and the relays hold new requests.
load    Each engine is paused, emptied and labelled as incomplete, and then gets the weights.
commit  The disk tier is emptied, the version is stored, and the engines are given its name.
end     The model runs again, unless someone had paused it.

Wherever a fault cuts this short, an engine either has a version and only that version's blocks, or
is known to be behind. An abort is therefore just the end without the commit: each supervisor then
restores the model's version by itself.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from msgspec import json
from xxhash import xxh3_64_intdigest

from prefixgate.replicas.control.checkpoint import check_checkpoint, weight_files
from prefixgate.replicas.control.controller import Faults, ModelController
from prefixgate.replicas.control.desired import INITIAL, Mode, PendingUpdate
from prefixgate.replicas.control.engine import ControlError, Observed
from prefixgate.replicas.launch.command import environment
from prefixgate.replicas.replica import Conflict, FleetError
from prefixgate.replicas.supervisor import ReplicaSupervisor, Weights
from prefixgate.replicas.tasks import Tasks, cancel, in_thread
from prefixgate.replicas.tiers.flags import foreign_kv_store
from prefixgate.replicas.tiers.weights import files_mark

_log = logging.getLogger(__name__)

_FIRST_CHECKS_S = 5  # How long a new core waits to hear from the replicas before it goes on.

Json = dict[str, Any]


class EngineCall(NamedTuple):
    route: str
    body: Json | None = None


_FINISH = EngineCall("/finish_weight_update", {})


@dataclass(slots=True, frozen=True)
class UpdateOptions:
    """What the caller has said. Each step uses only some of it."""

    mode: Mode = "keep"  # What becomes of running requests, if the model has to be paused.
    version: str | None = None
    force: bool = False  # The caller empties the stores of KV blocks that the gateway cannot.
    complete: bool = False  # The caller vouches for a checkpoint that the gateway cannot see.
    body: Json = field(default_factory=dict)  # For the engines.
    own: dict[str, Json] = field(default_factory=dict)  # By replica, laid over `body`.
    route: str | None = None  # A trainer's own route for this step, in the place of vLLM's.

    def body_for(self, supervisor: ReplicaSupervisor) -> Json:
        return _merged(self.body, self.own.get(supervisor.replica.id, {}))


class _Load(NamedTuple):
    """The outcome of the load phase."""

    weights_id: int
    loaded: set[ReplicaSupervisor]
    faults: Faults


@dataclass(slots=True)
class _Receipt:
    """What one engine has had of a transfer. It is void once the engine has another label."""

    label: str | None
    parts: set[int] = field(default_factory=set)
    open: bool = True


@dataclass(slots=True)
class _Transfer:
    """An update whose weights a trainer sends, in parts that each engine must get."""

    opening: EngineCall  # This makes an engine ready for the parts.
    parts: set[int] = field(default_factory=set)  # Digests of the calls that carried them.
    receipts: dict[ReplicaSupervisor, _Receipt] = field(default_factory=dict)
    committed: bool = False  # It stays open only so that the replicas that failed can be repaired.

    def receipt_of(self, supervisor: ReplicaSupervisor) -> _Receipt | None:
        receipt = self.receipts.get(supervisor)
        return receipt if receipt and receipt.label == supervisor.engine.label else None


class WeightUpdater:
    """Carries out one model's updates. Its public methods raise FleetError."""

    def __init__(self, controller: ModelController) -> None:
        self._controller, self._desired = controller, controller.desired
        self._transfer: _Transfer | None = None
        self._deadline: asyncio.TimerHandle | None = None
        self._abort_reason: str | None = None  # Why the last update was aborted, if it was.
        self._steps, self._recovery, self._tasks = Tasks(), Tasks(), Tasks()

    async def reload(self, options: UpdateOptions) -> Faults:
        """Have the engines read a checkpoint from a path."""
        return await self._run(self._reload(options))

    async def reset(self, options: UpdateOptions) -> Faults:
        """Go back to the model's `source` or, given a version, to one that replicas have."""
        return await self._run(self._choose(options.version) if options.version else self._reset())

    async def update_at_once(self, call: EngineCall) -> Faults:
        """Make a trainer's own call, with which each engine replaces its weights."""
        return await self._run(self._update_at_once(call))

    async def rename(self, version: str) -> Faults:
        """Make the engines' present weights a new version, since a trainer has changed them."""
        return await self._run(self._rename(version))

    async def connect(self, options: UpdateOptions) -> Faults:
        route = options.route or "/init_weight_transfer_engine"
        return await self._run(self._pass_on(route, options, wake=True))

    async def disconnect(self, options: UpdateOptions) -> Faults:
        return await self._run(self._pass_on("/shutdown_weight_transfer_engine", options))

    async def start(self, options: UpdateOptions) -> Faults:
        return await self._run(self._start(options))

    async def send(self, options: UpdateOptions) -> Faults:
        """One part of a transfer. A replica that fails in it must be sent all the parts again."""
        return await self._run(self._send(options))

    async def finish(self, options: UpdateOptions) -> Faults:
        return await self._run(self._finish(options))

    async def abort(self, reason: str = "The update was aborted.") -> Faults:
        """Give up the open update, even in the middle of a step."""
        self._abort_reason = reason
        await cancel(*self._others_recovery())
        await self._steps.close()
        async with self._desired.operation():
            return await self._end()

    async def abort_if_unfinished(self) -> None:
        """A transfer that was left unfinished cannot serve, so letting the model run ends it."""
        if self._desired.orders.update and not self._desired.in_operation:
            await self.abort("The update was given up when the model was resumed.")

    def recover(self) -> None:
        """Finish or roll back an update that the stored orders show, and that is not ours."""
        orders = self._desired.orders
        if (orders.update or orders.rest == "updating") and not self._desired.updating:
            self._desired.updating = True
            self._recovery.start(self._recover(orders.update or PendingUpdate()))

    async def close(self) -> None:
        """An open update stays in the store, for the next core."""
        self._set_deadline(False)
        await self._tasks.close()
        await self._recovery.close()
        await self._steps.close()

    async def _run(self, step: Coroutine[Any, Any, Faults]) -> Faults:
        """Each step is a task of its own, so that `abort` can cancel it and tell its caller."""
        if recovery := self._others_recovery():  # The earlier core's update comes first.
            await asyncio.wait(recovery)
        task = self._steps.start(step)
        await asyncio.wait([task])
        if task.cancelled():
            raise Conflict(self._abort_reason or "The gateway's core has stopped. Repeat the call.")
        if not isinstance(task.exception(), FleetError | None):  # A fault of the gateway's own.
            await self.abort(
                "The update was given up after a fault in the gateway. The gateway's log has "
                "the cause."
            )
        return task.result()

    def _others_recovery(self) -> list[asyncio.Task[Any]]:
        """The recovery that is under way, unless that is who is asking."""
        return [task for task in self._recovery if task is not asyncio.current_task()]

    # Updates from a path.

    async def _reload(self, options: UpdateOptions) -> Faults:
        controller = self._controller
        paths = {options.body_for(each).get("path") for each in controller.supervisors}
        shared = None if options.own else options.body["path"]
        checked: dict[str, object] = {}  # The files that each path had when it was checked.

        async def load(supervisor: ReplicaSupervisor) -> None:
            path = options.body_for(supervisor).get("path")
            if path not in checked:
                raise ControlError("It has joined the model since the update was ordered.")
            await self._begin_loading(supervisor)
            await supervisor.engine.read_weights(path)
            if await in_thread(weight_files, path) != checked[path]:
                raise ControlError(f"The files in {path} changed while it was reading them.")

        for path in filter(None, paths):  # Before anything is paused, or any model is woken.
            checked[path] = await in_thread(weight_files, path)
            await in_thread(check_checkpoint, path, options.complete, environment(controller.model))
        async with controller.awake(), self._desired.operation():
            await self._check_replicas(options)
            await self._begin(options.mode, PendingUpdate(version=options.version, path=shared))
            self._transfer, supervisors = None, controller.reachable
            self._set_deadline(False)  # Each call of the load has a time limit of its own.
            files = await in_thread(files_mark, shared) if shared else ""
            faults = await self._commit(
                await self._load(supervisors, load), options.version, shared, files
            )
            return await self._end() | faults

    async def _reset(self) -> Faults:
        controller = self._controller

        async def load(supervisor: ReplicaSupervisor) -> None:
            if supervisor.engine.version == INITIAL:  # It may yet have the later ones' blocks.
                await supervisor.engine.empty_caches(may_run=False)
                return
            await self._begin_loading(supervisor)
            await supervisor.engine.read_weights(supervisor.source_path())

        async with controller.awake(), self._desired.operation():
            await self._begin("keep", PendingUpdate())
            self._transfer, supervisors = None, controller.reachable
            self._set_deadline(False)
            faults = await self._commit(await self._load(supervisors, load), INITIAL)
            return await self._end() | faults

    async def _choose(self, version: str) -> Faults:
        controller = self._controller
        async with self._desired.operation():
            holders = [each for each in controller.reachable if each.engine.version == version]
            if not holders:
                raise Conflict(f"No replica of {controller.model.name} has the weights {version}.")
            await self._begin("keep", PendingUpdate())
            faults = await self._commit(await self._load(holders, self._empty_caches), version)
            return await self._end() | faults

    async def _update_at_once(self, call: EngineCall) -> Faults:
        controller = self._controller

        async def load(supervisor: ReplicaSupervisor) -> None:
            await self._begin_loading(supervisor)
            await supervisor.engine.call(*call, slow=True)

        async with controller.awake(), self._desired.operation():
            await self._check_replicas(UpdateOptions())
            await self._begin("keep", PendingUpdate())
            self._transfer = None
            self._set_deadline(False)
            faults = await self._commit(await self._load(controller.reachable, load), None)
            return await self._end() | faults

    async def _rename(self, version: str) -> Faults:
        controller = self._controller
        async with controller.awake(), self._desired.operation():
            if self._desired.orders.update:
                raise Conflict(
                    f"An update of {controller.model.name} is open. Finish it first, or give it "
                    "up with /admin/weights/abort."
                )
            await self._check_replicas(UpdateOptions())
            holders = [each for each in controller.reachable if each.weights is Weights.CURRENT]
            if not holders:
                raise Conflict(f"No replica of {controller.model.name} has its present weights.")
            await self._begin("keep", PendingUpdate())
            faults = await self._commit(await self._load(holders, self._empty_caches), version)
            return await self._end() | faults

    async def _recover(self, update: PendingUpdate) -> None:
        controller, name = self._controller, self._controller.model.name
        with suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_CHECKS_S):
                await controller.until(lambda: not controller.still_starting())
        if update.path:
            _log.warning("An update of %s was cut short, and is now repeated.", name)
            body = {"path": update.path}
            # The checks that these two waive were made when the update began.
            options = UpdateOptions(version=update.version, force=True, complete=True, body=body)
            with suppress(FleetError):
                await self.reload(options)
                return
        _log.warning("An update of %s was cut short, and is now rolled back.", name)
        await self.abort("The update was rolled back, since the gateway's core was replaced.")

    # Transfers from a trainer.

    async def _pass_on(self, route: str, options: UpdateOptions, *, wake: bool = False) -> Faults:
        controller = self._controller

        async def call(supervisor: ReplicaSupervisor) -> None:
            await supervisor.engine.call(route, options.body_for(supervisor), slow=True)

        async with controller.awake() if wake else nullcontext(), self._desired.operation():
            return await controller.each(controller.reachable, call)

    async def _start(self, options: UpdateOptions) -> Faults:
        controller = self._controller
        async with controller.awake(), self._desired.operation():
            await self._check_replicas(options)
            await self._begin(options.mode, PendingUpdate())
            transfer = self._transfer = _Transfer(
                EngineCall(options.route or "/start_weight_update", options.body or None)
            )
            faults = await controller.each(controller.reachable, partial(self._listen, transfer))
            self._set_deadline(True)
            return controller.still_starting() | faults

    async def _listen(self, transfer: _Transfer, supervisor: ReplicaSupervisor) -> _Receipt:
        await self._begin_loading(supervisor, transfer=True)
        await supervisor.engine.call(*transfer.opening, slow=True)
        receipt = transfer.receipts[supervisor] = _Receipt(supervisor.engine.label)
        return receipt

    async def _send(self, options: UpdateOptions) -> Faults:
        controller = self._controller
        part = xxh3_64_intdigest(json.encode([options.body, options.own], order="sorted"))

        async def receive(supervisor: ReplicaSupervisor) -> None:
            receipt = transfer.receipt_of(supervisor)
            if not (receipt and receipt.open):
                receipt = await self._listen(transfer, supervisor)
            del transfer.receipts[supervisor]  # If the call fails, the engine drops the transfer.
            route = options.route or "/update_weights"
            await supervisor.engine.call(route, options.body_for(supervisor), slow=True)
            receipt.parts.add(part)
            transfer.receipts[supervisor] = receipt

        async with self._desired.operation():
            transfer = self._open_transfer()
            await self._begin(options.mode, PendingUpdate())
            transfer.parts.add(part)
            transfer.committed = False
            faults = await controller.each(controller.reachable, receive)
            self._set_deadline(True)
            return controller.still_starting() | faults

    async def _finish(self, options: UpdateOptions) -> Faults:
        controller = self._controller

        async def close(supervisor: ReplicaSupervisor) -> None:
            receipt = transfer.receipt_of(supervisor)
            if not (receipt and transfer.parts and receipt.parts >= transfer.parts):
                raise ControlError(
                    "It has not had every part of the update, so send all parts again."
                )
            if receipt.open:
                closing = EngineCall(options.route, options.body) if options.route else _FINISH
                await supervisor.engine.call(*closing, slow=True)
                receipt.open = False
            if transfer.committed:
                orders = self._desired.orders
                supervisor.engine.record_loaded(orders.weights_id)
                await supervisor.engine.confirm_version(orders.weights, orders.weights_id)

        async with self._desired.operation():
            transfer, supervisors = self._open_transfer(), controller.reachable
            self._set_deadline(True)
            if transfer.committed:  # The others have the version, and may be serving it.
                supervisors = [each for each in supervisors if each.weights is not Weights.CURRENT]
                faults = await controller.each(supervisors, close) | controller.still_starting()
            else:
                load = await self._load(supervisors, close)
                transfer.committed = len(load.faults) < len(supervisors)
                faults = await self._commit(load, options.version)
            return await self._end(repairable=bool(faults)) | faults

    def _open_transfer(self) -> _Transfer:
        if self._transfer is None:
            name, reason = self._controller.model.name, self._abort_reason
            message = (
                f"No update of {name} is open. Call /admin/weights/start or "
                "/start_weight_update first."
            )
            raise Conflict(f"{reason} {message}" if reason else message)
        return self._transfer

    # The phases of the transaction.

    async def _check_replicas(self, options: UpdateOptions) -> None:
        supervisors, model = self._controller.reachable, self._controller.model
        if not supervisors:
            raise Conflict(f"No replica of {model.name} is running. Try again once one is.")
        if options.force:
            return
        found = await asyncio.gather(*(each.engine.has_foreign_store() for each in supervisors))
        if store := foreign_kv_store(model) or (any(found) and "a store of their own"):
            raise Conflict(
                f"The replicas of {model.name} keep KV blocks in {store}, which the gateway cannot "
                "empty, and those blocks would be used with the new weights. Pause the model, "
                'empty that store, and repeat the call with "force": true.'
            )

    async def _begin(self, mode: Mode, update: PendingUpdate) -> None:
        controller, orders = self._controller, self._desired.orders
        if orders.update != update:
            controller.order(update=update)
        self._desired.updating, self._abort_reason = True, None
        self._set_deadline(True)
        if orders.rest is None:
            await controller.stop_requests("updating", mode)

    async def _begin_loading(
        self, supervisor: ReplicaSupervisor, *, transfer: bool = False
    ) -> None:
        if self._desired.orders.aborting and supervisor.engine.observed is Observed.RUNNING:
            await supervisor.engine.pause("abort")
        await supervisor.begin_loading(transfer=transfer)

    async def _empty_caches(self, supervisor: ReplicaSupervisor) -> None:
        await supervisor.engine.empty_caches(may_run=supervisor.weights is Weights.CURRENT)

    async def _load(
        self,
        supervisors: list[ReplicaSupervisor],
        work: Callable[[ReplicaSupervisor], Awaitable[None]],
    ) -> _Load:
        """Each engine's label is recorded as soon as it has loaded, so a later restart shows."""
        weights_id = time.time_ns()

        async def load(supervisor: ReplicaSupervisor) -> None:
            await work(supervisor)
            supervisor.engine.record_loaded(weights_id)

        faults = await self._controller.each(supervisors, load)
        loaded = {each for each in supervisors if each.replica.id not in faults}
        return _Load(weights_id=weights_id, loaded=loaded, faults=faults)

    async def _commit(
        self, load: _Load, version: str | None, path: str | None = None, files: str = ""
    ) -> Faults:
        """The version becomes the model's if any replica has loaded it. Returns all the faults."""
        controller, (weights_id, loaded, faults) = self._controller, load
        if not loaded:
            return controller.still_starting() | faults
        name = version or _version_after(self._desired.orders.weights)
        try:
            others = (each for each in controller.supervisors if each not in loaded)
            await asyncio.gather(*(each.move_requests_off() for each in others))
            await controller.context.disks.empty(self._desired.folders)
            controller.order(
                weights=name, weights_id=weights_id, path=path, files=files, update=None
            )
        except FleetError as error:
            await self._end()
            raise FleetError(f"{error} The update was rolled back.") from None
        source = f", from {path!r}" if path else ""
        _log.info("The model %s now has the weights %s%s.", controller.model.name, name, source)
        faults |= await controller.each(
            loaded, lambda each: each.engine.confirm_version(name, weights_id)
        )
        return controller.still_starting() | faults

    async def _end(self, *, repairable: bool = False) -> Faults:
        """A `repairable` transfer stays open until its deadline, for the replicas that failed."""
        controller = self._controller
        self._set_deadline(repairable)
        self._transfer = self._transfer if repairable else None
        self._desired.updating = repairable
        if self._desired.orders.update:
            controller.order(must_store=False, update=None)
        if self._desired.orders.rest == "updating":
            return await controller.let_run(must_store=False)
        for each in controller.supervisors:
            each.refresh_state()
        if self._desired.orders.rest:
            return {}
        return await controller.each(controller.reachable, ReplicaSupervisor.reconcile)

    def _set_deadline(self, wanted: bool) -> None:
        """Start the time anew that the update has for its next sign of progress, or stop it."""
        if self._deadline:
            self._deadline.cancel()
        seconds = self._controller.context.settings.health.update_timeout_s
        loop = asyncio.get_running_loop()
        self._deadline = loop.call_later(seconds, self._expire, seconds) if wanted else None

    def _expire(self, seconds: float) -> None:
        reason = (
            f"The update of {self._controller.model.name} was given up, since it made no progress "
            f"for `health.update_timeout_s` ({seconds:g} s)."
        )
        _log.warning("%s", reason)
        self._tasks.start(self.abort(reason))


def _version_after(version: str) -> str:
    return str(int(version) + 1) if version.isdecimal() else "1"


def _merged(shared: Json, own: Json) -> Json:
    def pick(name: str) -> Any:
        both = isinstance(shared.get(name), dict) and isinstance(own[name], dict)
        return _merged(shared[name], own[name]) if both else own[name]

    return shared | {name: pick(name) for name in own}

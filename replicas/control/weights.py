"""New weights for a whole model, read from a path or sent by a trainer.

Each replica is paused, emptied and stamped as incomplete before anything is loaded, and stamped
with the version only after the disk tier is empty too. Wherever a fault cuts this short, a replica
either has a version and only its blocks, or is known to be behind.
"""

from collections.abc import Awaitable
from dataclasses import dataclass, field
from typing import Any

from msgspec import json
from xxhash import xxh3_64_intdigest

from prefixgate.replicas.control.controller import (
    Faults,
    Mode,
    ModelController,
    let_finish,
    let_run,
    stop_sending,
)
from prefixgate.replicas.control.desired import TORN
from prefixgate.replicas.control.engine import ControlError, EngineControl
from prefixgate.replicas.replica import Conflict
from prefixgate.replicas.supervisor import ReplicaSupervisor
from prefixgate.replicas.tasks import in_thread
from prefixgate.replicas.tiers.weights import files_mark

Json = dict[str, Any]


@dataclass(slots=True, frozen=True)
class UpdateOptions:
    """What the caller has said. A step uses only some of it."""

    mode: Mode = "keep"  # For the pause, if the model is running.
    version: str | None = None
    force: bool = False  # The caller empties the disk tiers that the gateway cannot.
    body: Json = field(default_factory=dict)  # For the engines,
    own: dict[str, Json] = field(default_factory=dict)  # with these laid over it, by replica.

    def body_for(self, engine_control: EngineControl) -> Json:
        return _merged(self.body, self.own.get(engine_control.replica.id, {}))


async def reload(controller: ModelController, update: UpdateOptions) -> Faults:
    async def load(engine_control: EngineControl) -> None:
        await _open(engine_control, update)
        await _read(engine_control, update.body_for(engine_control)["path"])

    async with controller.awake(), controller.desired.turn:
        await _check(controller, update)
        await _hold(controller, update.mode)
        controller.desired.steps, supervisors = None, controller.reachable
        path = None if update.own else update.body["path"]
        files = await in_thread(files_mark, path) if path else ""
        faults = await controller.each(supervisors, load)
        return await _seal(controller, supervisors, faults, update.version, path, files)


async def connect(controller: ModelController, update: UpdateOptions) -> Faults:
    async with controller.awake(), controller.desired.turn:
        return await _pass_on(controller, "/init_weight_transfer_engine", update)


async def disconnect(controller: ModelController, update: UpdateOptions) -> Faults:
    async with controller.desired.turn:
        return await _pass_on(controller, "/shutdown_weight_transfer_engine", update)


async def start(controller: ModelController, update: UpdateOptions) -> Faults:
    async with controller.awake(), controller.desired.turn:
        await _check(controller, update)
        await _hold(controller, update.mode)
        controller.desired.steps = set()
        return controller.starting() | await controller.each(
            controller.reachable, lambda s: _listen(s, update)
        )


async def send(controller: ModelController, update: UpdateOptions) -> Faults:
    """One part of a transfer. A replica that fails in it must be sent all parts again."""
    step = xxh3_64_intdigest(json.encode([update.body, update.own], order="sorted"))

    async def receive(engine_control: EngineControl) -> None:
        if not engine_control.receiving:
            await _listen(engine_control, update)
        # As on a fault.
        had, engine_control.steps, engine_control.receiving = engine_control.steps, set(), False
        await engine_control.call("/update_weights", update.body_for(engine_control), slow=True)
        engine_control.steps, engine_control.receiving = had | {step}, True

    async with controller.desired.turn:
        _open_steps(controller).add(step)
        await _hold(controller, update.mode)
        return controller.starting() | await controller.each(controller.reachable, receive)


async def finish(controller: ModelController, update: UpdateOptions) -> Faults:
    async def close(engine_control: EngineControl) -> None:
        if not (steps and engine_control.steps >= steps):
            raise ControlError("has not had every part of the update, so send them all again")
        if engine_control.receiving:
            await engine_control.call("/finish_weight_update", {}, slow=True)
            engine_control.receiving = False

    async with controller.desired.turn:
        steps, desired = _open_steps(controller), controller.desired
        # A repeat is for those that failed. The others have the version, and may be serving it.
        repeat = any(
            o.engine_control.steps >= steps and not o.engine_control.behind
            for o in controller.supervisors
        )
        supervisors = [
            supervisor
            for supervisor in controller.reachable
            if supervisor.engine_control.behind or not repeat
        ]
        faults = await controller.each(supervisors, close)
        if repeat:
            faults |= await controller.each(
                _good(supervisors, faults), lambda s: _rejoin(controller, s)
            )
            faults |= controller.starting()
        else:
            faults = await _seal(controller, supervisors, faults, update.version)
        desired.steps = steps if faults else None
        return faults


async def catch_up(controller: ModelController, supervisor: ReplicaSupervisor) -> Faults:
    """For the holder of the turn, if the model's weights are `restorable`."""
    roots = (each.get("root") for each in supervisor.replica.served if not each.get("parent"))
    orders = controller.desired.orders
    path = orders.path or next(roots, None) or controller.model.weights

    async def check_unchanged() -> None:
        if orders.path and orders.files and await in_thread(files_mark, path) != orders.files:
            advice = "so load them as a new version"
            raise ControlError(
                f"cannot read its weights from {path}, whose files have changed, {advice}"
            )

    async def work(engine_control: EngineControl) -> None:
        await check_unchanged()
        await _open(engine_control, UpdateOptions())
        await _read(engine_control, path)
        await check_unchanged()
        await _rejoin(controller, engine_control)

    await controller.move_requests_off([supervisor])
    supervisor.engine_control.catching_up = True
    try:
        return await controller.each([supervisor], work)
    finally:
        supervisor.engine_control.catching_up = False


async def _check(controller: ModelController, update: UpdateOptions) -> None:
    if not controller.reachable:
        raise Conflict(f"No replica of {controller.model.name} is running. Try again once one is.")
    for supervisor in () if update.force else controller.reachable:
        if await supervisor.engine_control.has_own_disk():
            raise Conflict(
                f"Replica {supervisor.replica.id} has a disk tier that the gateway cannot empty, "
                "and its blocks would be used with the new weights. Pause the model, empty that "
                'folder, and repeat the call with "force": true.'
            )


async def _hold(controller: ModelController, mode: Mode) -> None:
    if controller.desired.orders.rest is None:
        await stop_sending(controller, "updating", mode)
        if mode == "wait":
            await let_finish(controller)


async def _open(engine_control: EngineControl, update: UpdateOptions) -> None:
    if engine_control.asleep:
        await engine_control.wake_weights()
    if update.mode != "keep" and not engine_control.paused:
        await engine_control.pause(update.mode)
    await engine_control.pause("keep", clear=True)
    await engine_control.set_version(TORN)
    engine_control.steps = set()


async def _listen(engine_control: EngineControl, update: UpdateOptions) -> None:
    await _open(engine_control, update)
    if not engine_control.receiving:
        await engine_control.call("/start_weight_update", slow=True)
        engine_control.receiving = True


async def _read(engine_control: EngineControl, path: str) -> None:
    call = {"method": "reload_weights", "kwargs": {"weights_path": path}}
    await engine_control.call("/collective_rpc", call, slow=True)


async def _rejoin(controller: ModelController, engine_control: EngineControl) -> None:
    await engine_control.confirm_version(controller.desired.orders.weights)
    if not (controller.desired.orders.rest or engine_control.asleep):
        await engine_control.run()


async def _seal(
    controller: ModelController,
    supervisors: list[ReplicaSupervisor],
    faults: Faults,
    version: str | None,
    path: str | None = None,
    files: str = "",
) -> Faults:
    """The version is the model's as soon as one replica has it."""
    if good := _good(supervisors, faults):
        others = [supervisor for supervisor in controller.supervisors if supervisor not in good]
        await controller.move_requests_off(others)
        await controller.context.disks.empty(controller.desired.folders)
        version = version or _after(controller.desired.orders.weights)
        for supervisor in others:  # It may have older weights of the same name.
            supervisor.engine_control.missed = supervisor.engine_control.weights == version
        controller.order(weights=version, path=path, files=files)
        faults |= await controller.each(
            good, lambda engine_control: engine_control.confirm_version(version)
        )
        # Before a frozen stream goes on, its relay has marked it.
        await controller.requests.barrier()
    faults = controller.starting() | faults
    if controller.desired.orders.rest == "updating":
        faults = await let_run(controller) | faults
    return faults


def _pass_on(controller: ModelController, path: str, update: UpdateOptions) -> Awaitable[Faults]:
    return controller.each(
        controller.reachable, lambda s: s.call(path, update.body_for(s), slow=True)
    )


def _open_steps(controller: ModelController) -> set[int]:
    if controller.desired.steps is None:
        raise Conflict(
            f"No update of {controller.model.name} is open. Call /admin/weights/start first."
        )
    return controller.desired.steps


def _good(supervisors: list[ReplicaSupervisor], faults: Faults) -> list[ReplicaSupervisor]:
    return [supervisor for supervisor in supervisors if supervisor.replica.id not in faults]


def _after(version: str) -> str:
    return str(int(version) + 1) if version.isdecimal() else "1"


def _merged(shared: Json, own: Json) -> Json:
    def pick(name: str) -> Any:
        both = isinstance(shared.get(name), dict) and isinstance(own[name], dict)
        return _merged(shared[name], own[name]) if both else own[name]

    return shared | {name: pick(name) for name in own}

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

from prefixgate.replicas.control.course import TORN
from prefixgate.replicas.control.crew import Crew, Faults
from prefixgate.replicas.control.resting import Mode, let_finish, let_run, stop_sending
from prefixgate.replicas.control.steward import Balked, Steward
from prefixgate.replicas.errors import Conflict
from prefixgate.replicas.owner import Owner
from prefixgate.replicas.tasks import in_thread
from prefixgate.replicas.tiers.weights import files_mark

Json = dict[str, Any]


@dataclass(slots=True, frozen=True)
class Update:
    """What the caller has said. A step uses only some of it."""

    mode: Mode = "keep"  # For the pause, if the model is running.
    version: str | None = None
    force: bool = False  # The caller empties the disk tiers that the gateway cannot.
    body: Json = field(default_factory=dict)  # For the engines,
    own: dict[str, Json] = field(default_factory=dict)  # with these laid over it, by replica.

    def body_for(self, steward: Steward) -> Json:
        return _merged(self.body, self.own.get(steward.replica.id, {}))


async def reload(crew: Crew, update: Update) -> Faults:
    async def load(steward: Steward) -> None:
        await _open(steward, update)
        await _read(steward, update.body_for(steward)["path"])

    async with crew.awake(), crew.course.turn:
        await _check(crew, update)
        await _hold(crew, update.mode)
        crew.course.steps, owners = None, crew.reachable
        path = None if update.own else update.body["path"]
        files = await in_thread(files_mark, path) if path else ""
        faults = await crew.each(owners, load)
        return await _seal(crew, owners, faults, update.version, path, files)


async def connect(crew: Crew, update: Update) -> Faults:
    async with crew.awake(), crew.course.turn:
        return await _pass_on(crew, "/init_weight_transfer_engine", update)


async def disconnect(crew: Crew, update: Update) -> Faults:
    async with crew.course.turn:
        return await _pass_on(crew, "/shutdown_weight_transfer_engine", update)


async def start(crew: Crew, update: Update) -> Faults:
    async with crew.awake(), crew.course.turn:
        await _check(crew, update)
        await _hold(crew, update.mode)
        crew.course.steps = set()
        return crew.starting() | await crew.each(crew.reachable, lambda s: _listen(s, update))


async def send(crew: Crew, update: Update) -> Faults:
    """One part of a transfer. A replica that fails in it must be sent all parts again."""
    step = xxh3_64_intdigest(json.encode([update.body, update.own], order="sorted"))

    async def receive(steward: Steward) -> None:
        if not steward.receiving:
            await _listen(steward, update)
        had, steward.steps, steward.receiving = steward.steps, set(), False  # As on a fault.
        await steward.call("/update_weights", update.body_for(steward), slow=True)
        steward.steps, steward.receiving = had | {step}, True

    async with crew.course.turn:
        _open_steps(crew).add(step)
        await _hold(crew, update.mode)
        return crew.starting() | await crew.each(crew.reachable, receive)


async def finish(crew: Crew, update: Update) -> Faults:
    async def close(steward: Steward) -> None:
        if not (steps and steward.steps >= steps):
            raise Balked("has not had every part of the update, so send them all again")
        if steward.receiving:
            await steward.call("/finish_weight_update", {}, slow=True)
            steward.receiving = False

    async with crew.course.turn:
        steps, course = _open_steps(crew), crew.course
        # A repeat is for those that failed. The others have the version, and may be serving it.
        repeat = any(o.steward.steps >= steps and not o.steward.behind for o in crew.owners)
        owners = [owner for owner in crew.reachable if owner.steward.behind or not repeat]
        faults = await crew.each(owners, close)
        if repeat:
            faults |= await crew.each(_good(owners, faults), lambda s: _rejoin(crew, s))
            faults |= crew.starting()
        else:
            faults = await _seal(crew, owners, faults, update.version)
        course.steps = steps if faults else None
        return faults


async def catch_up(crew: Crew, owner: Owner) -> Faults:
    """For the holder of the turn, if the model's weights are `restorable`."""
    roots = (each.get("root") for each in owner.replica.served if not each.get("parent"))
    orders = crew.course.orders
    path = orders.path or next(roots, None) or crew.model.weights

    async def check_unchanged() -> None:
        if orders.path and orders.files and await in_thread(files_mark, path) != orders.files:
            advice = "so load them as a new version"
            raise Balked(f"cannot read its weights from {path}, whose files have changed, {advice}")

    async def work(steward: Steward) -> None:
        await check_unchanged()
        await _open(steward, Update())
        await _read(steward, path)
        await check_unchanged()
        await _rejoin(crew, steward)

    await crew.move_requests_off([owner])
    owner.steward.catching_up = True
    try:
        return await crew.each([owner], work)
    finally:
        owner.steward.catching_up = False


async def _check(crew: Crew, update: Update) -> None:
    if not crew.reachable:
        raise Conflict(f"No replica of {crew.model.name} is running. Try again once one is.")
    for owner in () if update.force else crew.reachable:
        if await owner.steward.has_own_disk():
            raise Conflict(
                f"Replica {owner.replica.id} has a disk tier that the gateway cannot empty, and "
                "its blocks would be used with the new weights. Pause the model, empty that "
                'folder, and repeat the call with "force": true.'
            )


async def _hold(crew: Crew, mode: Mode) -> None:
    if crew.course.orders.rest is None:
        await stop_sending(crew, "updating", mode)
        if mode == "wait":
            await let_finish(crew)


async def _open(steward: Steward, update: Update) -> None:
    if steward.asleep:
        await steward.wake_weights()
    if update.mode != "keep" and not steward.paused:
        await steward.pause(update.mode)
    await steward.pause("keep", clear=True)
    await steward.stamp(TORN)
    steward.steps = set()


async def _listen(steward: Steward, update: Update) -> None:
    await _open(steward, update)
    if not steward.receiving:
        await steward.call("/start_weight_update", slow=True)
        steward.receiving = True


async def _read(steward: Steward, path: str) -> None:
    call = {"method": "reload_weights", "kwargs": {"weights_path": path}}
    await steward.call("/collective_rpc", call, slow=True)


async def _rejoin(crew: Crew, steward: Steward) -> None:
    await steward.vouch(crew.course.orders.weights)
    if not (crew.course.orders.rest or steward.asleep):
        await steward.run()


async def _seal(
    crew: Crew,
    owners: list[Owner],
    faults: Faults,
    version: str | None,
    path: str | None = None,
    files: str = "",
) -> Faults:
    """The version is the model's as soon as one replica has it."""
    if good := _good(owners, faults):
        others = [owner for owner in crew.owners if owner not in good]
        await crew.move_requests_off(others)
        await crew.context.disks.empty(crew.course.folders)
        version = version or _after(crew.course.orders.weights)
        for owner in others:  # It may have older weights of the same name.
            owner.steward.missed = owner.steward.weights == version
        crew.order(weights=version, path=path, files=files)
        faults |= await crew.each(good, lambda steward: steward.vouch(version))
        await crew.audience.heard()  # Before a frozen stream goes on, its relay has marked it.
    faults = crew.starting() | faults
    if crew.course.orders.rest == "updating":
        faults = await let_run(crew) | faults
    return faults


def _pass_on(crew: Crew, path: str, update: Update) -> Awaitable[Faults]:
    return crew.each(crew.reachable, lambda s: s.call(path, update.body_for(s), slow=True))


def _open_steps(crew: Crew) -> set[int]:
    if crew.course.steps is None:
        raise Conflict(f"No update of {crew.model.name} is open. Call /admin/weights/start first.")
    return crew.course.steps


def _good(owners: list[Owner], faults: Faults) -> list[Owner]:
    return [owner for owner in owners if owner.replica.id not in faults]


def _after(version: str) -> str:
    return str(int(version) + 1) if version.isdecimal() else "1"


def _merged(shared: Json, own: Json) -> Json:
    def pick(name: str) -> Any:
        both = isinstance(shared.get(name), dict) and isinstance(own[name], dict)
        return _merged(shared[name], own[name]) if both else own[name]

    return shared | {name: pick(name) for name in own}

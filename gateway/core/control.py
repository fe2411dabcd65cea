"""An operator's orders for a whole model: read, carried out, and announced to the relays."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from prefixgate.config.models import ModelSettings
from prefixgate.gateway.core.core import Core
from prefixgate.gateway.core.peer import RelayPeer
from prefixgate.gateway.errors import ApiError, quoted
from prefixgate.gateway.link import messages as m
from prefixgate.gateway.link.rpc import NoAnswer
from prefixgate.replicas.control.controller import Faults, ModelController
from prefixgate.replicas.control.desired import INITIAL, Mode, Orders
from prefixgate.replicas.control.engine import VERSION
from prefixgate.replicas.control.weights import Json, UpdateOptions, WeightUpdater
from prefixgate.replicas.fleet import Fleet

_REJOIN_S, _POLL_S = 8, 0.05


class Announcer:
    """The fleet's `RequestSource`: it tells the relays what a model has been ordered to do."""

    def __init__(self, core: Core) -> None:
        self._core = core

    def hold(self, model: str, held: bool, orders: Orders) -> None:
        message = m.Hold(model, held, orders)
        self._core.broadcast(message)
        if pool := self._core.models.get(model):
            pool.set_hold(message, monotonic())

    async def barrier(self) -> None:
        core, deadline = self._core, monotonic() + _REJOIN_S
        # The relays of a new core have requests open, and must hear of changes before those go on.
        while (core.expects_relays or not core.peers) and monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)
        await asyncio.gather(*map(_confirm, self._core.peers))

    def waiting(self, model: str) -> int:
        return self._core.models[model].demand(monotonic())


async def _confirm(peer: RelayPeer) -> None:
    with suppress(NoAnswer):
        await peer.rpc.ask(m.Barrier())


class _Order(Struct, forbid_unknown_fields=True, kw_only=True):
    model: str | None = None


class _Pause(_Order):
    mode: Mode = "keep"


class _Halt(_Pause):
    abort_queued: bool = False


class _Sleep(_Halt):
    mode: Mode = "wait"
    level: Literal[1, 2] = 1


class _Weights(_Pause):
    version: str | int | None = None
    force: bool = False
    complete: bool = False
    replicas: dict[str, Json] = {}
    path: Annotated[str, Meta(min_length=1)] | None = None
    init_info: Json | None = None
    update_info: Json | list[Json] | None = None

    def options(self, controller: ModelController, needs: str | None) -> UpdateOptions:
        """`needs` is the one field that this step passes to the engines."""
        version = checked_version(None if self.version is None else str(self.version), "version")
        known = [supervisor.replica.id for supervisor in controller.supervisors]
        if unknown := self.replicas.keys() - set(known):
            message = f"There is no replica {quoted(min(unknown))}, only {', '.join(known)}."
            raise ApiError(400, message, param="replicas")
        fields = {"path": self.path, "init_info": self.init_info, "update_info": self.update_info}
        body = {name: value for name, value in fields.items() if value is not None}
        for each in (body | self.replicas.get(name, {}) for name in known):
            if each.keys() != {needs} - {None}:
                takes = f"`{needs}` for every replica, and nothing else" if needs else "nothing"
                raise ApiError(400, f"This step passes {takes} to the engines.")
            if not isinstance(each.get("path", ""), str):
                raise ApiError(400, "Each replica's `path` must be text.", param="replicas")
        return UpdateOptions(
            mode=self.mode,
            version=version,
            force=self.force,
            complete=self.complete,
            body=body,
            own=self.replicas,
        )


def checked_version(version: str | None, field: str) -> str | None:
    """Raises ApiError unless weights may have this name."""
    if version is not None and (version == INITIAL or not VERSION.fullmatch(version)):
        advice = f"up to 128 letters, digits and `._:+/@-`, other than `{INITIAL}`"
        raise ApiError(400, f"`{field}` must be {advice}.", param=field)
    return version


_Work = Callable[[ModelController, WeightUpdater, Any], Awaitable[Faults]]


def _step(
    step: Callable[[WeightUpdater, UpdateOptions], Awaitable[Faults]], needs: str | None = None
) -> tuple[type[_Order], _Work]:
    return _Weights, lambda model, updater, order: step(updater, order.options(model, needs))


def _running_again(
    work: Callable[[ModelController], Awaitable[Faults]],
) -> tuple[type[_Order], _Work]:
    async def run(model: ModelController, updater: WeightUpdater, order: _Order) -> Faults:
        await updater.abort_if_unfinished()
        return await work(model)

    return _Order, run


# For each operation: the shape of its body, and its work.
_OPERATIONS: dict[str, tuple[type[_Order], _Work]] = {
    "pause": (_Halt, lambda model, _, order: model.pause(order.mode)),
    "resume": _running_again(ModelController.resume),
    "sleep": (_Sleep, lambda model, _, order: model.sleep(order.mode, order.level)),
    "wake": _running_again(ModelController.wake),
    "reset-cache": (_Order, lambda model, _, order: model.reset_cache()),
    "weights/reload": _step(WeightUpdater.reload, "path"),
    "weights/reset": _step(WeightUpdater.reset),
    "weights/init": _step(WeightUpdater.connect, "init_info"),
    "weights/start": _step(WeightUpdater.start),
    "weights/update": _step(WeightUpdater.send, "update_info"),
    "weights/finish": _step(WeightUpdater.finish),
    "weights/abort": (_Order, lambda _, updater, order: updater.abort()),
    "weights/shutdown": _step(WeightUpdater.disconnect),
}
OPERATIONS = tuple(_OPERATIONS)  # Each is a route under /admin/.


async def steer(core: Core, fleet: Fleet, operation: str, body: bytes) -> dict[str, Any]:
    """A result for each replica, and an `error` if any has one. Raises ApiError or FleetError."""
    shape, work = _OPERATIONS[operation]
    try:
        order = msgspec.json.decode(body, type=shape)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body does not suit {operation}: {error}.") from None
    aborts_queued = isinstance(order, _Halt) and order.abort_queued
    if isinstance(order, _Halt) and aborts_queued and order.mode != "abort":
        raise ApiError(400, "`abort_queued` needs the mode `abort`.", param="abort_queued")
    name = controlled_model(core, order.model).name
    controller = fleet.controller(name)
    faults = await work(controller, fleet.updater(name), order)
    if aborts_queued:
        await abort_requests(core, m.AbortRequests(model=name))
    replicas = [
        {
            "id": replica.id,
            "ok": replica.id not in faults,
            "state": replica.state.value,
            "weights": replica.weights,
            "problem": replica.problem,
            "error": faults.get(replica.id),
        }
        for replica in (supervisor.replica for supervisor in controller.supervisors)
    ]
    result = {
        "model": controller.model.name,
        "weights": controller.desired.orders.weights,
        "replicas": replicas,
    }
    if not faults:
        return result
    message = describe_faults(faults, len(replicas))
    return result | {"error": {"message": message, "type": "server_error", "code": 502}}


def describe_faults(faults: Faults, replicas: int) -> str:
    each = " ".join(f"Replica {id_} failed. {fault}" for id_, fault in faults.items())
    others = " The others are done." * (len(faults) < replicas)
    return f"{each}{others} Repeat the call once that is put right."


async def abort_requests(core: Core, order: m.AbortRequests) -> int:
    """Have every relay abort the requests that the order names, and return their number."""

    async def ask_all(question: m.Question) -> int:
        async def ask(peer: RelayPeer) -> int:
            with suppress(NoAnswer):
                return int(await peer.rpc.ask(question))
            return 0

        return sum(await asyncio.gather(*map(ask, core.peers)))

    # An engine aborts every request of one id, whichever key sent it.
    if order.key and order.ids and await ask_all(m.CountOthers(order.key, order.ids)):
        order = replace(order, at_engines=False)
    return await ask_all(order)


def named_model(core: Core, name: str | None) -> ModelSettings:
    """Find the model of that name, or else the only one that there is. Raises ApiError."""
    models = core.settings.models
    named = [each for each in models if name is None or name in (each.name, *each.aliases)]
    if len(named) != 1:
        message = f"Set `model` to one of: {', '.join(each.name for each in models)}."
        raise ApiError(400 if name is None else 404, message, param="model")
    return named[0]


def controlled_model(core: Core, name: str | None) -> ModelSettings:
    """Find it as `named_model` does, and refuse it unless it has `control`. Raises ApiError."""
    model = named_model(core, name)
    if not model.controlled:
        advice = "Set `control: true` on it."
        raise ApiError(409, f"The settings do not allow this for {model.name}. {advice}")
    return model

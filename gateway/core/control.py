"""An operator's orders for a whole model: read, carried out, and announced to the relays."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from prefixgate.config.models import ModelSettings
from prefixgate.gateway.core.core import Core
from prefixgate.gateway.core.peer import RelayPeer
from prefixgate.gateway.errors import ApiError, quoted
from prefixgate.gateway.link import messages as m
from prefixgate.gateway.link.rpc import NoAnswer
from prefixgate.replicas.control import controller as operations
from prefixgate.replicas.control import weights
from prefixgate.replicas.control.controller import Faults, Mode, ModelController
from prefixgate.replicas.control.desired import INITIAL, Orders
from prefixgate.replicas.control.engine import VERSION
from prefixgate.replicas.control.weights import Json, UpdateOptions
from prefixgate.replicas.fleet import Fleet


class Announcer:
    """The fleet's `Audience`."""

    def __init__(self, core: Core) -> None:
        self._core = core

    def hold(self, model: str, held: bool, orders: Orders) -> None:
        message = m.Hold(model, held, orders)
        self._core.broadcast(message)
        if dispatcher := self._core.models.get(model):
            dispatcher.set_hold(message, monotonic())

    async def barrier(self) -> None:
        await asyncio.gather(*map(_sound, self._core.peers))

    def waiting(self, model: str) -> int:
        return len(self._core.models[model].waiting)


async def _sound(peer: RelayPeer) -> None:
    with suppress(NoAnswer):
        await peer.rpc.ask(m.Barrier())


class _Order(Struct, forbid_unknown_fields=True, kw_only=True):
    model: str | None = None


class _Pause(_Order):
    mode: Mode = "keep"


class _Sleep(_Order):
    mode: Mode = "wait"
    level: Literal[1, 2] = 1


class _Weights(_Pause):
    version: str | int | None = None
    force: bool = False
    replicas: dict[str, Json] = {}
    path: Annotated[str, Meta(min_length=1)] | None = None
    init_info: Json | None = None
    update_info: Json | list[Json] | None = None

    def update(self, controller: ModelController, needs: str | None) -> UpdateOptions:
        """`needs` is the one field that this step passes to the engines."""
        version = None if self.version is None else str(self.version)
        if version is not None and (version == INITIAL or not VERSION.fullmatch(version)):
            advice = f"up to 128 letters, digits and `._:+/@-`, other than `{INITIAL}`"
            raise ApiError(400, f"`version` must be {advice}.", param="version")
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
        return UpdateOptions(self.mode, version, self.force, body, self.replicas)


_Work = Callable[[ModelController, Any], Awaitable[Faults]]


def _step(work: _Work, needs: str | None = None) -> tuple[type[_Order], _Work]:
    return _Weights, lambda controller, order: work(controller, order.update(controller, needs))


_OPERATIONS: dict[str, tuple[type[_Order], _Work]] = {
    "pause": (_Pause, lambda controller, order: operations.pause(controller, order.mode)),
    "resume": (_Order, lambda controller, _: operations.resume(controller)),
    "sleep": (
        _Sleep,
        lambda controller, order: operations.sleep(controller, order.mode, order.level),
    ),
    "wake": (_Order, lambda controller, _: operations.wake(controller)),
    "reset-cache": (_Order, lambda controller, _: operations.reset_cache(controller)),
    "weights/reload": _step(weights.reload, "path"),
    "weights/init": _step(weights.connect, "init_info"),
    "weights/start": _step(weights.start),
    "weights/update": _step(weights.send, "update_info"),
    "weights/finish": _step(weights.finish),
    "weights/shutdown": _step(weights.disconnect),
}
OPERATIONS = tuple(_OPERATIONS)  # Each is a route under /admin/.


async def steer(core: Core, fleet: Fleet, operation: str, body: bytes) -> dict[str, Any]:
    """A result for each replica, and an `error` if any has one. Raises ApiError or FleetError."""
    shape, work = _OPERATIONS[operation]
    try:
        order = msgspec.json.decode(body, type=shape)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body does not suit {operation}: {error}.") from None
    controller = fleet.controller(_model_of(core, order.model).name)
    faults = await work(controller, order)
    replicas = [
        {
            "id": replica.id,
            "ok": replica.id not in faults,
            "state": replica.state.value,
            "weights": replica.weights,
            "problem": replica.problem,
            "error": f"It {faults[replica.id]}." if replica.id in faults else None,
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
    each = " ".join(f"Replica {name} {fault}." for name, fault in faults.items())
    others = " The others are done." * (len(faults) < len(replicas))
    message = f"{each}{others} Repeat the call once that is put right."
    return result | {"error": {"message": message, "type": "server_error", "code": 502}}


def _model_of(core: Core, name: str | None) -> ModelSettings:
    models = core.settings.models
    named = [each for each in models if name is None or name in (each.name, *each.aliases)]
    if len(named) != 1:
        message = f"Set `model` to one of: {', '.join(each.name for each in models)}."
        raise ApiError(400 if name is None else 404, message, param="model")
    if not named[0].controlled:
        advice = "Set `control: true` on it; that opens routes on its engines that ask for no key."
        raise ApiError(409, f"The settings do not allow this for {named[0].name}. {advice}")
    return named[0]

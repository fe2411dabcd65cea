"""An operator's orders for a whole model: read, carried out, and told to the relays."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from prefixgate.config.models import ModelSettings
from prefixgate.gateway.core.core import Core
from prefixgate.gateway.core.peer import Peer
from prefixgate.gateway.errors import ApiError, quoted
from prefixgate.gateway.link import messages as m
from prefixgate.gateway.link.questions import NoAnswer
from prefixgate.replicas.control import resting, updates
from prefixgate.replicas.control.course import INITIAL, Orders
from prefixgate.replicas.control.crew import Crew, Faults
from prefixgate.replicas.control.resting import Mode
from prefixgate.replicas.control.steward import VERSION
from prefixgate.replicas.control.updates import Json, Update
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

    async def heard(self) -> None:
        await asyncio.gather(*map(_sound, self._core.peers))

    def waiting(self, model: str) -> int:
        return len(self._core.models[model].waiting)


async def _sound(peer: Peer) -> None:
    with suppress(NoAnswer):
        await peer.questions.ask(m.Sound())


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

    def update(self, crew: Crew, needs: str | None) -> Update:
        """`needs` is the one field that this step passes to the engines."""
        version = None if self.version is None else str(self.version)
        if version is not None and (version == INITIAL or not VERSION.fullmatch(version)):
            advice = f"up to 128 letters, digits and `._:+/@-`, other than `{INITIAL}`"
            raise ApiError(400, f"`version` must be {advice}.", param="version")
        known = [owner.replica.id for owner in crew.owners]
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
        return Update(self.mode, version, self.force, body, self.replicas)


_Work = Callable[[Crew, Any], Awaitable[Faults]]


def _step(work: _Work, needs: str | None = None) -> tuple[type[_Order], _Work]:
    return _Weights, lambda crew, order: work(crew, order.update(crew, needs))


_OPERATIONS: dict[m.Operation, tuple[type[_Order], _Work]] = {
    "pause": (_Pause, lambda crew, order: resting.pause(crew, order.mode)),
    "resume": (_Order, lambda crew, _: resting.resume(crew)),
    "sleep": (_Sleep, lambda crew, order: resting.sleep(crew, order.mode, order.level)),
    "wake": (_Order, lambda crew, _: resting.wake(crew)),
    "reset-cache": (_Order, lambda crew, _: resting.reset_cache(crew)),
    "weights/reload": _step(updates.reload, "path"),
    "weights/init": _step(updates.connect, "init_info"),
    "weights/start": _step(updates.start),
    "weights/update": _step(updates.send, "update_info"),
    "weights/finish": _step(updates.finish),
    "weights/shutdown": _step(updates.disconnect),
}


async def steer(core: Core, fleet: Fleet, question: m.Steer) -> dict[str, Any]:
    """A result for each replica, and an `error` if any has one. Raises ApiError or FleetError."""
    shape, work = _OPERATIONS[question.operation]
    try:
        order = msgspec.json.decode(question.body, type=shape)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body does not suit {question.operation}: {error}.") from None
    crew = fleet.crew(_model_of(core, order.model).name)
    faults = await work(crew, order)
    replicas = [
        {
            "id": replica.id,
            "ok": replica.id not in faults,
            "state": replica.state.value,
            "weights": replica.weights,
            "problem": replica.problem,
            "error": f"It {faults[replica.id]}." if replica.id in faults else None,
        }
        for replica in (owner.replica for owner in crew.owners)
    ]
    result = {"model": crew.model.name, "weights": crew.course.orders.weights, "replicas": replicas}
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

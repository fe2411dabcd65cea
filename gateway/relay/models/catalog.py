"""All the models, by every name that a client may send, and the core's news of their replicas."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any

from msgspec.structs import replace

from prefixgate.gateway.body import dumps
from prefixgate.gateway.errors import ApiError, quoted
from prefixgate.gateway.keys import Client
from prefixgate.gateway.link.messages import ReplicaView
from prefixgate.gateway.relay.models.model import LoadedModel, Model
from prefixgate.gateway.relay.upstream.endpoint import Endpoint, list_models
from prefixgate.gateway.relay.upstream.errors import UpstreamError
from prefixgate.replicas.tasks import Changes

_APART_S = 0.25  # Between looks, however many clients ask.
_LISTING_S, _LOADING_S = 2, 30
_MAX_NAMES = 4  # In one look.
_MAX_NAME = 256


@dataclass(slots=True, frozen=True)
class Target:
    model: Model
    entry: dict[str, Any]  # For /v1/models.
    only: frozenset[str] | None = None
    adapter: str | None = None


class Catalog:
    def __init__(self) -> None:
        self.by_name: dict[str, Model] = {}  # Retired ones too, until their last replica has gone.
        self.changes = Changes()
        self._targets: dict[str, Target] | None = None

    @property
    def serving(self) -> list[Model]:
        return [model for model in self.by_name.values() if not model.retired]

    @property
    def ready(self) -> bool:
        return bool(self.serving) and all(model.ready for model in self.serving)

    @property
    def targets(self) -> dict[str, Target]:
        """By every name that a client may send: the models, and what their replicas list."""
        if self._targets is None:
            self._targets = {
                name: _base(model, name)
                for model in self.serving
                for name in (model.name, *model.settings.aliases)
            }
            for model in self.serving:
                for name in model.settings.adapters:
                    entry = _base(model, name).entry | {"root": name, "parent": model.name}
                    self._targets[name] = Target(model, entry, adapter=name)
            for model in self.serving:
                for name, target in _listed(model).items():
                    self._targets.setdefault(name, target)
        return self._targets

    def endpoints(self) -> Iterator[Endpoint]:
        for model in self.by_name.values():
            yield from model.endpoints.values()
            yield from model.prefillers.values()

    def open_to(self, client: Client | None) -> dict[str, Target]:
        return {name: it for name, it in self.targets.items() if _may_use(client, name, it)}

    def resolve(self, name: Any, client: Client | None = None) -> Target:
        """Raises ApiError."""
        target = self._find(name)
        if target and _may_use(client, name, target):
            return target
        known = ", ".join(self.open_to(client))
        advice = f"Use one of: {known}." if known else "This key may use none that is served."
        if target:
            message = f"This key may not use the model {quoted(target.entry['id'])}. {advice}"
            raise ApiError(403, message, param="model", cause="model_not_allowed")
        if not name or not isinstance(name, str):
            raise ApiError(400, f"Set `model` to one of: {known}.", param="model")
        message = f"The model {quoted(name)} does not exist. {advice}"
        raise ApiError(404, message, param="model", cause="unknown_model")

    def _find(self, name: Any) -> Target | None:
        if isinstance(name, str) and (target := self.targets.get(name)):
            return target
        if len(self.serving) == 1:
            base = next(iter(self.targets.values()))
            if not name or not isinstance(name, str):  # The engine's default, or its verdict.
                return base
            endpoints = base.model.routable()
            if endpoints and not any(endpoint.replica.served for endpoint in endpoints):
                return Target(base.model, base.entry, adapter=name)  # Only the engine can know.
        return None

    def configure(self, loaded: Iterable[LoadedModel]) -> None:
        old, self.by_name = self.by_name, {}
        for each in loaded:  # Clients see the models in the settings' order.
            name = each.settings.name
            self.by_name[name] = old.pop(name) if name in old else Model(each)
            self.by_name[name].configure(each)
        for model in old.values():
            model.retired = True
        self.by_name |= old
        self._changed()

    def update(self, replica: ReplicaView) -> None:
        if model := self.by_name.get(replica.model):
            model.update(replica)
            self._changed()

    def remove(self, name: str, replica: str) -> None:
        if model := self.by_name.get(name):
            model.remove(replica)
            self._changed()

    def replace(self, replicas: list[ReplicaView]) -> None:
        """With a new core's table."""
        kept = {(replica.model, replica.id) for replica in replicas}
        for old in [endpoint.replica for endpoint in self.endpoints()]:
            if (old.model, old.id) not in kept:
                self.remove(old.model, old.id)
        for replica in replicas:
            self.update(replica)

    def close(self) -> None:
        for model in self.by_name.values():
            model.close()

    def _changed(self) -> None:
        for model in list(self.by_name.values()):
            if model.retired and not (model.endpoints or model.prefillers):
                self.by_name.pop(model.name).close()
        self._targets = None
        self.changes.notify()


def _may_use(client: Client | None, name: Any, target: Target) -> bool:
    """A model's names all stand for it. An adapter may be another team's, so it must be named."""
    if client is None or client.key.models is None:
        return True
    model = target.model.settings
    names = (target.adapter,) if target.adapter else (name, model.name, *model.aliases)
    return any(each in client.key.models for each in names)


def _base(model: Model, name: str) -> Target:
    entries = (
        entry
        for endpoint in model.endpoints.values()
        for entry in endpoint.replica.served
        if entry.get("id") == endpoint.served_name
    )
    entry = next(entries, {"object": "model", "created": 0, "owned_by": "prefixgate"})
    return Target(model, {**entry, "id": name})


def _listed(model: Model) -> dict[str, Target]:
    """Adapters and the engines' own aliases, each with the replicas that have it."""
    entries: dict[str, dict[str, Any]] = {}
    holders: dict[str, set[str]] = {}
    for id_, endpoint in model.endpoints.items():
        for entry in endpoint.replica.served:
            if isinstance(name := entry.get("id"), str) and name not in model.dropped:
                entries.setdefault(name, entry)
                holders.setdefault(name, set()).add(id_)
    return {
        name: Target(model, entry, frozenset(holders[name]), name if entry.get("parent") else None)
        for name, entry in entries.items()
    }


class AdapterFinder:
    """Looks again at what the replicas serve, when a client names a model that is not known."""

    def __init__(self, models: Catalog) -> None:
        self._models = models
        self._turn = asyncio.Lock()
        self._wanted: set[str] = set()
        self._began = self._ended = 0.0  # The last look.

    async def look_for(self, name: str) -> None:
        """Returns once a look that began after this call has ended."""
        asked = monotonic()
        if len(self._wanted) < _MAX_NAMES and len(name) <= _MAX_NAME and name.isprintable():
            self._wanted.add(name)
        async with self._turn:
            if self._began >= asked:
                return
            await asyncio.sleep(self._ended + _APART_S - monotonic())
            began, wanted, self._wanted = monotonic(), self._wanted, set()
            try:
                await self._look(wanted)
                self._began = began
            finally:
                self._ended = monotonic()

    async def _look(self, wanted: set[str]) -> None:
        models = self._models.serving
        await asyncio.gather(*(self._list(each) for model in models for each in model.routable()))
        if missing := wanted - self._models.targets.keys():
            chosen = filter(None, (model.least_busy() for model in models))
            await asyncio.gather(*(self._offer(endpoint, missing) for endpoint in chosen))

    async def _offer(self, endpoint: Endpoint, names: set[str]) -> None:
        """An engine with a resolver loads an adapter when any request first names it."""
        for name in names:
            with suppress(UpstreamError):
                body = dumps({"model": name, "prompt": ""})
                await endpoint.post("/tokenize", body, object, _LOADING_S)
                await self._list(endpoint)

    async def _list(self, endpoint: Endpoint) -> None:
        with suppress(UpstreamError, TimeoutError):
            served = await list_models(endpoint.connections, _LISTING_S)
            if served is not None and endpoint in self._models.endpoints():
                self._models.update(replace(endpoint.replica, served=served))

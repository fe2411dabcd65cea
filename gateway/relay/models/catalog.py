"""All the models, by every name that a client may send, and the core's news of their replicas."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from random import sample
from time import monotonic
from typing import Any

from msgspec.structs import replace

from prefixgate.gateway.body import dumps
from prefixgate.gateway.errors import ApiError, quoted
from prefixgate.gateway.keys import Client
from prefixgate.gateway.link.adapter_names import unmarked
from prefixgate.gateway.link.messages import ReplicaView
from prefixgate.gateway.relay.models.model import LoadedModel, Model
from prefixgate.gateway.relay.upstream.adapters import list_models
from prefixgate.gateway.relay.upstream.endpoint import Endpoint
from prefixgate.gateway.relay.upstream.errors import UpstreamError
from prefixgate.gateway.routes import COMPLETIONS
from prefixgate.replicas.tasks import Changes

_APART_S = 0.25  # Between looks, however many clients ask.
_LISTING_S, _LOADING_S = 2, 30
_MAX_LISTED = 8  # The most replicas that one look asks. Health checks find what the others have.
_OFFERS_AT_ONCE = 4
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
        """What each name that a client may send stands for: a model, an alias or an adapter."""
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
        advice = (
            f"Use one of: {known}."
            if known
            else "This key may use none of the models that are served."
        )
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
            if (
                endpoints
                and name == unmarked(name)
                and not any(e.replica.served for e in endpoints)
            ):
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
        """Replace all that is known of the replicas with a new core's table."""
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
    """Adapters and the engines' own aliases, each with the replicas that have it.

    An adapter that a gateway loaded is left out, since only the settings can offer it.
    """
    entries: dict[str, dict[str, Any]] = {}
    holders: dict[str, set[str]] = {}
    for id_, endpoint in () if model.openai else model.endpoints.items():
        for entry in endpoint.replica.served:
            if isinstance(name := entry.get("id"), str) and name == unmarked(name):
                entries.setdefault(name, entry)
                holders.setdefault(name, set()).add(id_)
    return {
        name: Target(model, entry, frozenset(holders[name]), name if entry.get("parent") else None)
        for name, entry in entries.items()
    }


class AdapterFinder:
    """Looks for a model that a client names and the catalog does not know."""

    def __init__(self, models: Catalog) -> None:
        self._models = models
        self._turn = asyncio.Lock()
        self._offers = asyncio.Semaphore(_OFFERS_AT_ONCE)
        self._began = self._ended = 0.0  # These are the times of the last look.

    async def look_for(self, name: str) -> None:
        """Return once the catalog has the name, or the replicas that were asked do not."""
        if len(name) > _MAX_NAME or not name.isprintable() or name != unmarked(name):
            return
        await self._look_again()
        if name not in self._models.targets:
            async with self._offers:
                chosen = filter(None, (model.least_busy() for model in self._models.serving))
                await asyncio.gather(*(self._offer(endpoint, name) for endpoint in chosen))

    async def _look_again(self) -> None:
        """Ask a few replicas what they serve. All who wait at one time share the answers."""
        asked = monotonic()
        async with self._turn:
            if self._began >= asked:
                return
            await asyncio.sleep(self._ended + _APART_S - monotonic())
            began = monotonic()
            endpoints = [each for model in self._models.serving for each in model.routable()]
            try:
                chosen = sample(endpoints, min(len(endpoints), _MAX_LISTED))
                await asyncio.gather(*map(self._list, chosen))
                self._began = began
            finally:
                self._ended = monotonic()

    async def _offer(self, endpoint: Endpoint, name: str) -> None:
        """An engine with a resolver plug-in loads an adapter when a request first names it."""
        body = dumps({"model": name, "prompt": "a", "max_tokens": 1})
        with suppress(UpstreamError):
            for path in ("/tokenize", COMPLETIONS.path):
                reply = await endpoint.call(path, body, _LOADING_S)
                if reply.status == 404 and b"does not exist" in reply.body:
                    return
                await self._list(endpoint)
                if name in self._models.targets:
                    return

    async def _list(self, endpoint: Endpoint) -> None:
        if endpoint.openai:  # Whatever else it lists is not for our clients.
            return
        with suppress(UpstreamError, TimeoutError):
            served = await list_models(endpoint.connections, _LISTING_S)
            if served is not None and endpoint in self._models.endpoints():
                self._models.update(replace(endpoint.replica, served=served))

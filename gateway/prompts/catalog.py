"""All the models, by every name that a client may send, and the core's news of their replicas."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from prefixgate.gateway.errors import ApiError, quoted
from prefixgate.gateway.keys import Client
from prefixgate.gateway.link.messages import Row
from prefixgate.gateway.prompts.model import Loaded, Model
from prefixgate.gateway.relay.endpoint import Endpoint
from prefixgate.replicas.tasks import Changes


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

    def configure(self, loaded: Iterable[Loaded]) -> None:
        old, self.by_name = self.by_name, {}
        for each in loaded:  # Clients see the models in the settings' order.
            name = each.settings.name
            self.by_name[name] = old.pop(name) if name in old else Model(each)
            self.by_name[name].configure(each)
        for model in old.values():
            model.retired = True
        self.by_name |= old
        self._changed()

    def update(self, replica: Row) -> None:
        if model := self.by_name.get(replica.model):
            model.update(replica)
            self._changed()

    def remove(self, name: str, replica: str) -> None:
        if model := self.by_name.get(name):
            model.remove(replica)
            self._changed()

    def replace(self, replicas: list[Row]) -> None:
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

"""All the models: which pool serves a name, and the fleet's news passed to the right one."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass
from time import monotonic
from typing import Any

from prefixgate.gateway.errors import ApiError, quoted
from prefixgate.gateway.pipeline.member import Member
from prefixgate.gateway.pipeline.pool import Pool
from prefixgate.gateway.relay.failures import Abandoned
from prefixgate.replicas.replica import Abandon, Replica
from prefixgate.routing.messages import CacheEvent, EngineLoad


@dataclass(slots=True, frozen=True)
class Target:
    pool: Pool
    entry: dict[str, Any]  # For /v1/models.
    only: frozenset[str] | None = None
    adapter: str | None = None


class Pools:
    """The fleet's `Observer`."""

    def __init__(self) -> None:
        self.by_name: dict[str, Pool] = {}  # Retired ones too, until their last replica has gone.
        self.joining: set[str] = set()  # Models of new settings that may yet be refused.
        self.changed = asyncio.Event()  # Set, and replaced, whenever a replica changes.
        self._targets: dict[str, Target] | None = None

    @property
    def serving(self) -> list[Pool]:
        return [pool for pool in self.by_name.values() if not pool.retired]

    @property
    def ready(self) -> bool:
        return bool(self.serving) and all(pool.ready for pool in self.serving)

    @property
    def targets(self) -> dict[str, Target]:
        """By every name that a client may send: the models, and what their replicas list."""
        if self._targets is None:
            self._targets = {
                name: _base(pool, name)
                for pool in self.serving
                for name in (pool.name, *pool.model.aliases)
            }
            for pool in self.serving:
                for name, target in _listed(pool).items():
                    self._targets.setdefault(name, target)
        return self._targets

    def members(self) -> Iterator[Member]:
        for pool in self.by_name.values():
            yield from pool.members.values()

    def resolve(self, name: Any) -> Target:
        if isinstance(name, str) and (target := self.targets.get(name)):
            return target
        known = ", ".join(self.targets)
        if len(self.serving) == 1:
            base = next(iter(self.targets.values()))
            if not name or not isinstance(name, str):  # The engine's default, or its verdict.
                return base
            members = base.pool.routable()
            if members and not any(member.replica.served for member in members):
                return Target(base.pool, base.entry, adapter=name)  # Only the engine can know.
        if not name or not isinstance(name, str):
            raise ApiError(400, f"Set `model` to one of: {known}.", param="model")
        message = f"The model {quoted(name)} does not exist. Use one of: {known}."
        raise ApiError(404, message, param="model", cause="unknown_model")

    def replica_changed(self, replica: Replica) -> None:
        self.by_name[replica.model].update(replica)
        self.announce()

    def replica_removed(self, replica: Replica) -> None:
        self.by_name[replica.model].remove(replica)
        self.announce()

    def engine_load(self, replica: Replica, load: EngineLoad) -> bool:
        pool = self.by_name[replica.model]
        pool.dispatcher.tell(pool.scheduler.engine_load, replica.id, load)
        return pool.scheduler.wants_fresh_load(monotonic())

    def cache_events(self, replica: Replica, events: list[CacheEvent]) -> None:
        pool = self.by_name[replica.model]
        pool.dispatcher.tell(pool.scheduler.cache_events, replica.id, events)

    def in_flight(self, replica: Replica) -> int:
        return self.by_name[replica.model].scheduler.in_flight(replica.id)

    def progress(self, replica: Replica) -> int:
        return self._member(replica).progress

    def abandon(self, replica: Replica, cause: Abandon) -> None:
        for attempt in list(self._member(replica).attempts):
            attempt.abandon(Abandoned("stopped working"))

    def _member(self, replica: Replica) -> Member:
        return self.by_name[replica.model].members[replica.id]

    def announce(self) -> None:
        """Something has changed."""
        for pool in list(self.by_name.values()):
            if pool.retired and not pool.members and pool.name not in self.joining:
                self.by_name.pop(pool.name).close()
        self._targets = None
        self.changed.set()
        self.changed = asyncio.Event()


def _base(pool: Pool, name: str) -> Target:
    entries = (
        entry
        for member in pool.members.values()
        for entry in member.replica.served
        if entry.get("id") == member.served_name
    )
    entry = next(entries, {"object": "model", "created": 0, "owned_by": "prefixgate"})
    return Target(pool, {**entry, "id": name})


def _listed(pool: Pool) -> dict[str, Target]:
    """Adapters and the engines' own aliases, each with the replicas that have it."""
    entries: dict[str, dict[str, Any]] = {}
    holders: dict[str, set[str]] = {}
    for id_, member in pool.members.items():
        for entry in member.replica.served:
            if isinstance(name := entry.get("id"), str):
                entries.setdefault(name, entry)
                holders.setdefault(name, set()).add(id_)
    return {
        name: Target(pool, entry, frozenset(holders[name]), name if entry.get("parent") else None)
        for name, entry in entries.items()
    }

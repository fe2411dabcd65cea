"""What the operator has ordered for a model and for its replicas, as kept in the state store.

An order is written to the store first and acted on afterwards, so a new core finds every order
that anyone may have seen take effect.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Literal, Protocol

from msgspec import Struct
from msgspec.structs import replace

from prefixgate.config.models import ModelSettings
from prefixgate.replicas.replica import FleetError
from prefixgate.replicas.state_store import Kind, StateError, StateStore
from prefixgate.replicas.tasks import Changes
from prefixgate.replicas.tiers.folder import new_mark

_log = logging.getLogger(__name__)

INITIAL = "default"  # What vLLM calls the weights that it started with.
# Stands for weights between two versions. No version can have this name.
INCOMPLETE = "(incomplete)"

Mode = Literal["keep", "wait", "abort"]  # Running requests freeze, finish or return what they have.
HaltReason = Literal["order", "idle"]


class PendingUpdate(Struct, frozen=True):
    """A weight update that has begun, and has been neither committed nor rolled back."""

    version: str | None = None
    path: str | None = None  # A new core can repeat the update only if it has this.


class Orders(Struct, frozen=True):
    """The orders for one model. This is a stored format, so a new field needs a default."""

    serial: int = 0  # Of two sets of orders, the later has the higher serial. 0 means none given.
    # `updating` is the pause that an update makes by itself, and ends by itself.
    rest: Literal["paused", "asleep", "updating"] | None = None
    aborting: bool = False  # Running requests were told to return what they had.
    finishing: bool = False  # Running requests may finish before their engine is halted.
    sleep_level: int = 1
    weights: str = INITIAL
    weights_id: int = 0  # Tells apart two updates that gave their versions the same name.
    path: str | None = None  # Where the weights can be read again. None if a trainer sent them.
    files: str = ""  # The `files_mark` that the path had when they were read.
    update: PendingUpdate | None = None
    source: str | None = None  # The model's `source` when these weights became its own.
    launched: bool = False  # The gateway ran all the replicas, so the orders end with them.


class LoadedWeights(Struct, frozen=True):
    """Which update an engine's weights came from, for as long as it reports this label."""

    label: str
    weights_id: int


class Rollback(Struct, frozen=True):
    """Launch settings with which a replica failed to start, so that its pool keeps the old ones."""

    launch: str  # A digest, since the settings may hold secrets.
    reason: str


class RequestSource(Protocol):
    """Whoever sends the replicas their requests."""

    def hold(self, model: str, held: bool, orders: Orders) -> None:
        """While a model is `held`, its requests wait with no time limit and it counts as ready."""

    async def barrier(self) -> None:
        """Return once all that was announced has reached every relay."""

    def waiting(self, model: str) -> int:
        """How many requests are queued for the model."""


class NoRequests:
    """The `RequestSource` of a fleet that only gets checked, as by `prefixgate doctor`."""

    def hold(self, model: str, held: bool, orders: Orders) -> None:
        pass

    async def barrier(self) -> None:
        pass

    def waiting(self, model: str) -> int:
        return 0


class DesiredState:
    """One model's orders. The model's controller writes them, and its supervisors follow them."""

    def __init__(self, model: ModelSettings, store: StateStore, changes: Changes) -> None:
        self.model = model
        self.orders = Orders()
        # With no orders, the replicas' own word decides which weights the model has. This is
        # false while some have named a version and others disagree or have yet to be asked.
        self.weights_known = True
        self.updating = False  # An update is open, so no replica loads weights by itself.
        self.folders: set[Path] = set()  # Those of the disk tier, which an update empties.
        self.mark = new_mark()  # Part of the folders' names, so that no other model shares them.
        self._turn = asyncio.Lock()
        self._store, self._changes = store, changes

    @property
    def restorable(self) -> bool:
        """Whether a replica can get the model's weights without a trainer."""
        return self.orders.weights == INITIAL or self.orders.path is not None

    @property
    def in_operation(self) -> bool:
        return self._turn.locked()

    @asynccontextmanager
    async def operation(self) -> AsyncIterator[None]:
        """Operations on a model take turns. Supervisors start no work of their own meanwhile."""
        try:
            async with self._turn:
                yield
        finally:
            self._changes.notify()

    def write(self, *, must_store: bool = True, **changes: Any) -> None:
        """Change the orders. Raises FleetError, and changes nothing, if they cannot be stored.

        Without `must_store` they change all the same. That is for ending a pause of the gateway's
        own, which a full disk must not prolong.
        """
        model = self.model
        orders = replace(
            self.orders,
            serial=max(time.time_ns(), self.orders.serial + 1),
            source=model.weights if "weights" in changes else self.orders.source,
            launched=not model.run_elsewhere,
            **changes,
        )
        if must_store:
            store_order(self._store, "orders", model.name, orders)
        else:
            store_fact(self._store, "orders", model.name, orders)
        self.orders = orders

    def recall(self, orders: Orders) -> None:
        """Take the orders that an earlier core gave, unless later ones are known."""
        if orders.serial > self.orders.serial:
            self.orders = orders

    def migrate(self, orders: Orders, source: str) -> None:
        """Store orders that were found in a replica's state file, where they were first kept."""
        if orders.serial > self.orders.serial:
            self.orders = replace(orders, source=source, launched=not self.model.run_elsewhere)
            store_fact(self._store, "orders", self.model.name, self.orders)

    def delete(self) -> None:
        """The model has left the settings. If it comes back, it inherits nothing."""
        self.orders, self.updating = Orders(), False
        self.use_new_folders()
        store_fact(self._store, "orders", self.model.name, None)

    def use_new_folders(self) -> None:
        self.folders, self.mark = set(), new_mark()

    def assume_version(self, version: str) -> None:
        """The replicas were found with this version. That is no order, so it is not stored."""
        self.orders = replace(self.orders, serial=self.orders.serial or 1, weights=version)

    def record_direct_update(self, replica: str, before: str | None, version: str | None) -> None:
        """A version that a trainer gives a current replica directly becomes the model's."""
        if before == self.orders.weights and version not in (before, None, INITIAL, INCOMPLETE):
            _log.info("Replica %s has been given the weights %s.", replica, version)
            new = {"weights": version, "weights_id": time.time_ns(), "path": None, "files": ""}
            self.write(must_store=False, **new)
            self._changes.notify()


class ReplicaOrders:
    """What is stored of each replica, by its identity.

    A replica's supervisor writes its drain, and its `EngineControl` writes the rest.
    """

    def __init__(self, store: StateStore) -> None:
        self.drained: dict[str, bool] = {}
        self.halted: dict[str, HaltReason] = {}  # The engines that the gateway itself has halted.
        self.loaded: dict[str, LoadedWeights] = {}
        self._store = store

    def read(self) -> None:
        """Raises StateError."""
        self.drained = self._store.read("drain", bool)
        self.halted = self._store.read("halt", HaltReason)  # type: ignore[arg-type]
        self.loaded = self._store.read("loaded", LoadedWeights)

    def set_drained(self, identity: str, drained: bool) -> None:
        """Raises FleetError."""
        if drained != (identity in self.drained):
            store_order(self._store, "drain", identity, drained or None)
            _put(self.drained, identity, drained or None)

    def set_halted(self, identity: str, reason: HaltReason | None) -> None:
        if _put(self.halted, identity, reason):
            store_fact(self._store, "halt", identity, reason)

    def set_loaded(self, identity: str, loaded: LoadedWeights | None) -> None:
        if _put(self.loaded, identity, loaded):
            store_fact(self._store, "loaded", identity, loaded)

    def forget(self, identity: str) -> None:
        """The replica has gone for good, and another may be given its identity."""
        self.set_halted(identity, None)
        self.set_loaded(identity, None)
        if _put(self.drained, identity, None):
            store_fact(self._store, "drain", identity, None)

    def forget_launched(self, except_of: Collection[str]) -> None:
        """Forget the launched replicas of all models but these."""
        kept = tuple(launched_identity(model, "") for model in except_of)
        for identity in {*self.drained, *self.halted, *self.loaded}:
            if identity.startswith(_LAUNCHED) and not identity.startswith(kept):
                self.forget(identity)


_LAUNCHED = "launched "


def launched_identity(model: str, replica: str) -> str:
    """A launched replica is known by its id, until it is removed or its model is launched anew."""
    return f"{_LAUNCHED}{model} {replica}"


def listed_identity(model: str, url: str, pod_uid: str | None) -> str:
    """The ids of listed replicas depend on their order, so they are known by their address."""
    return f"listed {model} {url} {pod_uid or ''}".rstrip()


def store_order(store: StateStore, kind: Kind, key: str, value: object) -> None:
    """Store what an operator ordered, or refuse the order with a FleetError."""
    try:
        store.write(kind, {key: value})
    except StateError as error:
        raise FleetError(
            f"The order was not carried out, as it cannot be stored in `server.state_dir`. {error}"
        ) from None


def store_fact(store: StateStore, kind: Kind, key: str, value: object) -> None:
    """Store what holds whether or not it can be stored."""
    try:
        store.write(kind, {key: value}, durable=False)
    except StateError as error:
        _log.error(
            "The state of the replicas cannot be saved, so a new core would not know all of it. %s",
            error,
        )


def _put(values: dict[str, Any], key: str, value: object) -> bool:
    """Set the value, or with None remove it. Returns whether that changed anything."""
    changed = values.get(key) != value
    if value is None:
        values.pop(key, None)
    else:
        values[key] = value
    return changed

"""What a model's replicas have been ordered to be. Each replica's engine control follows it."""

import asyncio
import re
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from msgspec import Struct
from msgspec.structs import replace

from prefixgate.replicas.state_store import StateStore
from prefixgate.replicas.tiers.folder import new_mark

INITIAL = "default"  # What vLLM calls the weights that it started with.
TORN = "(incomplete)"  # Between two versions. No version can have this name.


class Orders(Struct, frozen=True):
    """A stored format, in each replica's state file."""

    serial: int = 0  # The higher of two is the later.
    rest: Literal["paused", "asleep", "updating"] | None = None  # `updating` ends by itself.
    aborting: bool = False  # Running requests were told to return what they had.
    weights: str = INITIAL
    path: str | None = None  # Where those can be read again. None if a trainer sent them.
    files: str = ""  # The `files_mark` that the path had.


class RequestSource(Protocol):
    """Whoever sends the replicas their requests."""

    def hold(self, model: str, held: bool, orders: Orders) -> None:
        """`held`: its requests wait with no time limit, and it counts as ready."""

    async def barrier(self) -> None:
        """Returns once all that was announced has reached everyone."""

    def waiting(self, model: str) -> int: ...


class NoRequests:
    def hold(self, model: str, held: bool, orders: Orders) -> None:
        pass

    async def barrier(self) -> None:
        pass

    def waiting(self, model: str) -> int:
        return 0


@dataclass(slots=True)
class DesiredState:
    model: str
    store: StateStore
    orders: Orders = field(default_factory=Orders)
    controlled: bool = False  # Its settings allow orders.
    steps: set[int] | None = None  # Digests of an open transfer's calls, which each must have had.
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)  # Held by an operation.
    folders: set[Path] = field(default_factory=set)  # Of the disk tier. No other model has them,
    mark: str = field(default_factory=new_mark)  # since this is in their names.

    def order(self, **changes: Any) -> None:
        serial = max(time.time_ns(), self.orders.serial + 1)
        orders = replace(self.orders, serial=serial, **changes)
        self.store.write("orders", {self.model: orders})
        self.orders = orders

    def recall(self, orders: Orders) -> None:
        """Takes those that an earlier core gave, unless later ones are known."""
        if orders.serial > self.orders.serial:
            self.orders = orders

    def find(self, version: str) -> None:
        """Until orders are known, it has the highest version that a replica is found with."""
        ours = self.orders
        if not ours.serial or (ours.serial == 1 and _natural(version) > _natural(ours.weights)):
            self.orders = Orders(serial=1, weights=version)

    @property
    def restorable(self) -> bool:
        """A replica can get the model's weights with no trainer."""
        return self.orders.weights == INITIAL or self.orders.path is not None


def _natural(version: str) -> str:
    """So that `step-10` comes after `step-9`."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), version)

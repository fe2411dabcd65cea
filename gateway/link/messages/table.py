"""The core's news of replicas and settings, and a relay's of a replica."""

from typing import Any, Self

from msgspec import Struct

from prefixgate.gateway.link.messages.base import Tagged
from prefixgate.replicas.control.course import Orders
from prefixgate.replicas.replica import Abandon as Cause
from prefixgate.replicas.replica import Replica, State, engine_id


class Row(Struct, frozen=True, array_like=True):
    """What a relay needs to know of a `Replica`."""

    id: str
    model: str
    url: str
    api_key: str | None
    state: State
    routable: bool
    generation: int
    served: list[dict[str, Any]]
    cache_tokens: int | None
    problem: str | None
    prefills: bool = False
    ranks: int = 1
    weights: str | None = None
    emptied_at: float | None = None

    @classmethod
    def of(cls, replica: Replica) -> Self:
        return cls(*(getattr(replica, name) for name in cls.__struct_fields__))

    @property
    def engines(self) -> dict[str, int | None]:
        """The rank of each, by its id."""
        ranks = range(self.ranks) if self.ranks > 1 else [None]
        return {engine_id(self.id, rank): rank for rank in ranks}

    def __repr__(self) -> str:
        return f"Row({self.id!r})"  # Without its key.


class Changed(Tagged):
    replica: Row


class Removed(Tagged):
    model: str
    replica: str


class Abandon(Tagged):
    """The requests on this replica must move elsewhere."""

    model: str
    url: str
    cause: Cause


class Hold(Tagged):
    """How a model stands. A relay sends it back to a core that knows only earlier orders."""

    model: str
    held: bool = False  # Its requests wait with no time limit, and it counts as ready.
    orders: Orders = Orders()


class Commit(Tagged):
    """Ends a `Prepare`: the settings are applied, or else dropped."""

    apply: bool


class Unreachable(Tagged):
    replica: str
    generation: int


News = Changed | Removed | Abandon | Hold | Commit | Unreachable

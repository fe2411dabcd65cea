"""What the repairs of a prompt have in common. The handler runs them in order, before keying.

Each is learned from the engine, recorded as a warning, and hashed as the engine will see it.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from msgspec import Struct

from prefixgate.config.settings import TokenSettings
from prefixgate.gateway.records.record import Warn
from prefixgate.gateway.relay.request import Request
from prefixgate.gateway.relay.upstream.endpoint import Endpoint
from prefixgate.routing.prompt.reading import Prompt


class Repair(Struct, frozen=True, kw_only=True):
    """What one step has found. A step that must first ask a replica returns None instead."""

    changes: dict[str, Any] = {}  # These fields are to be set in the request.
    warning: Warn | None = None
    details: Any = None
    ids: list[list[int]] | None = None  # The engine will then see these, if they were rendered.
    # If the engine will rearrange the prompts by itself, these are what it makes of them.
    prompts: Sequence[Prompt] | None = None


NO_REPAIR = Repair()

Check = Callable[
    [Request, Sequence[Prompt], TokenSettings, Endpoint | None], Awaitable[Repair | None]
]

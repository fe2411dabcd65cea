"""A relay as the core knows it, and the tickets that it has open."""

from dataclasses import dataclass, field

from msgspec import Struct

from prefixgate.gateway.core.limits import Account
from prefixgate.gateway.link.messages import Heartbeat, Hello, Submit
from prefixgate.gateway.link.rpc import Rpc
from prefixgate.gateway.link.transport import Link
from prefixgate.routing.messages import Lease


@dataclass(slots=True, eq=False)
class RelayPeer:
    hello: Hello
    link: Link
    rpc: Rpc
    tickets: dict[int, "Ticket"] = field(default_factory=dict)
    admitted: dict[int, Account] = field(default_factory=dict)
    heartbeat: Heartbeat | None = None  # Its latest.
    silent_rounds: int = 0


class Ticket(Struct, eq=False):
    """One attempt, from its `Submit` to its `Done`."""

    peer: RelayPeer
    submit: Submit
    lease: Lease | None = None  # None while it waits.
    replica: str = ""  # The lease's, which itself names an engine.

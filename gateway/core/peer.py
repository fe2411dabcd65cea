"""A relay as the core knows it, and the tickets that it has open."""

from dataclasses import dataclass, field

from msgspec import Struct

from prefixgate.gateway.link.messages import Hello, RelayStats, Submit
from prefixgate.gateway.link.quota import Account
from prefixgate.gateway.link.rpc import Rpc
from prefixgate.gateway.link.transport import Link
from prefixgate.routing.messages import Job, Lease


@dataclass(slots=True, eq=False)
class RelayPeer:
    hello: Hello
    link: Link
    rpc: Rpc = field(init=False)
    tickets: dict[int, "Ticket"] = field(default_factory=dict)
    admitted: dict[int, Account] = field(default_factory=dict)
    stats: RelayStats | None = None  # The latest that it sent.


class Ticket(Struct, eq=False):
    """One attempt, from its `Submit` to its `Done`."""

    peer: RelayPeer
    submit: Submit
    job: Job  # The core's own copy, which it may change.
    lease: Lease | None = None  # It is None while the ticket waits.
    replica: str = ""  # The lease names only an engine, and this is that engine's replica.

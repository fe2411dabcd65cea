"""A relay as the core knows it, and the tickets that it has open."""

from dataclasses import dataclass, field

from msgspec import Struct

from prefixgate.gateway.core.accounts import Account
from prefixgate.gateway.link.messages import Hello, Submit, Tick
from prefixgate.gateway.link.questions import Questions
from prefixgate.gateway.link.transports import Link
from prefixgate.routing.messages import Lease


@dataclass(slots=True, eq=False)
class Peer:
    hello: Hello
    link: Link
    questions: Questions
    tickets: dict[int, "Ticket"] = field(default_factory=dict)
    admitted: dict[int, Account] = field(default_factory=dict)
    tick: Tick | None = None  # Its latest.
    silent_rounds: int = 0


class Ticket(Struct, eq=False):
    """One attempt, from its `Submit` to its `Done`."""

    peer: Peer
    submit: Submit
    lease: Lease | None = None  # None while it waits.
    replica: str = ""  # The lease's, which itself names an engine.

"""A request's way through the core. An `id` is the relay's own number for a ticket."""

from typing import Any

from msgspec import Struct, field

from prefixgate.gateway.link.messages.base import Refusal, Tagged
from prefixgate.routing.messages import Job, Outcome


class Admit(Tagged):
    """A request of a key that has limits. It counts against them until `Done`."""

    id: int
    account: str
    running: bool = False  # It was let in earlier, so it cannot be refused.


class Admitted(Tagged):
    id: int
    headers: list[tuple[str, str]] = field(
        default_factory=list
    )  # What is left of the key's limits.
    refusal: Refusal | None = None  # If that is too little.


class Charge(Struct, array_like=True):
    """Against a key's tokens a minute: an estimate at first, and in the end what that missed."""

    account: str
    tokens: int
    refusable: bool = False  # The later prompts of one request are not refused.


class Submit(Tagged):
    """One attempt wants a replica."""

    id: int
    model: str
    job: Job
    digest: int  # Of the body.
    charge: Charge | None = None
    running_at: str | None = None  # The replica's URL, if it was placed before this core knew,
    label: str = ""  # and the label that it was sent with,
    rank: int | None = None  # to this rank.


class Grant(Tagged):
    id: int
    replica: str
    expected_cached_tokens: int = 0
    match: float = 0.0
    decision: dict[str, Any] = field(default_factory=dict)
    label: str = ""
    expected_tiers: dict[str, int] | None = None
    rank: int | None = None  # If the replica has several.
    split: bool = False  # One of the job's `prefillers` should compute its prompt.


class Refuse(Tagged):
    id: int
    refusal: Refusal


class FirstToken(Tagged):
    id: int


class Done(Tagged):
    """Ends a ticket, whether it was granted or still waits."""

    id: int
    outcome: Outcome | None = None


OfTicket = Admit | Admitted | Submit | Grant | Refuse | FirstToken | Done

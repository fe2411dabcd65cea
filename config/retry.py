"""The `retry` section: what happens to a request whose replica fails."""

from typing import Annotated, Literal

from msgspec import Meta

from prefixgate.config.section import Section


class RetrySettings(Section, frozen=True, kw_only=True):
    max_attempts: Annotated[
        int,
        Meta(ge=1, description="Times that one request may reach a replica, failovers included."),
    ] = 4
    quarantine_s: Annotated[
        float, Meta(ge=0, description="How long a request that crashed two replicas is refused.")
    ] = 300
    move_after_s: Annotated[
        float,
        Meta(ge=0, description="Time that streams have on a draining replica before they move."),
    ] = 5
    hold_back: Annotated[
        Literal["nothing", "calls", "reasoning"],
        Meta(description="From what on a stream of messages or responses is sent only when whole."),
    ] = "nothing"

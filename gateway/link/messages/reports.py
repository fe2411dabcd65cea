"""What a relay tells the core of requests that have ended."""

from msgspec import Struct

from prefixgate.gateway.link.messages.base import Tagged
from prefixgate.gateway.link.messages.tickets import Charge


class Holder(Struct, array_like=True):
    """Of a stored response, as far as they are known."""

    replica: str = ""
    tenant: str | None = None


class Stored(Tagged):
    response: str
    holder: Holder


class Report(Tagged):
    """A request has ended."""

    model: str  # These two are empty if it had none.
    replica: str
    route: str
    status: int
    retries: int
    failovers: int
    queue_s: float
    first_token_s: float | None
    total_s: float
    prompt_tokens: int
    cached_tokens: int | None
    output_tokens: int
    expected_cached_tokens: int
    expected_tiers: dict[str, int] | None
    key: str  # Its name, if it had one and counts as usage.
    requests: int  # For that: 0 for the later prompts of one request.
    charge: Charge | None


class Unauthorized(Tagged):
    """A request had no key, or a wrong one."""


class Summary(Tagged):
    """The fields of a token-log record that lists show. There is one for each prompt."""

    id: str
    time: str
    request_id: str
    route: str
    model: str | None
    replica: str | None
    status: int
    warnings: list[str]
    prompt_index: int
    prompt_tokens: int | None
    cached_tokens: int | None
    expected_cached_tokens: int | None
    output_tokens: int | None
    queue_ms: float | None
    first_token_ms: float | None
    total_ms: float | None
    attempts: int
    finish_reason: str | None
    expected_tiers: dict[str, int] | None = None
    key: str | None = None
    error: str | None = None  # Short, and without the request that it may quote.
    reply_id: str | None = None
    custom_id: str | None = None
    rank: int | None = None
    prefill_replica: str | None = None


Ended = Stored | Report | Unauthorized | Summary

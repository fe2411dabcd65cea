"""One line of the token log. The format is a promise: fields may be added, never changed."""

import re
from typing import Any, Literal

from msgspec import Raw, Struct

NULL = Raw(b"null")
_QUOTED_INPUT = re.compile(r"(?:, )?(?:['\"]input['\"]: |input_value=).*", re.DOTALL)

IdsFrom = Literal["engine", "gateway", "client"]


class TokenizerName(Struct, frozen=True):
    source: str  # Hub id or folder; "sim" for the simulated engine's embedded tokenizer.
    revision: str | None = None


class Record(Struct, kw_only=True):
    v: int = 1
    id: str  # Unique, which a client's request id need not be.
    time: str  # Of arrival, UTC, to the millisecond.
    request_id: str
    route: str
    model: str | None
    replica: str | None = None
    status: int
    prompt_index: int = 0  # The prompt's position in its request.
    prompt_token_ids: Raw = NULL  # A JSON array, copied from the reply without being parsed.
    ids_from: IdsFrom | None = None
    prompt_tokens: int | None = None
    expected_cached_tokens: int | None = None
    cached_tokens: int | None = None
    warnings: list[str] = []
    details: dict[str, Any] = {}  # More about a warning, under its name.
    decision: dict[str, Any] = {}
    tokenizer: TokenizerName | None = None
    adapter: str | None = None
    salt_digest: str | None = None
    media_digests: list[str] = []
    stream: bool = False
    output_tokens: int | None = None
    output_token_ids: Raw = NULL  # Of the prompt's first choice.
    finish_reason: str | None = None
    queue_ms: float | None = None
    first_token_ms: float | None = None
    total_ms: float | None = None
    attempts: int = 0
    replica_generation: int | None = None
    expected_tiers: dict[str, int] | None = None  # `expected_cached_tokens` by gpu, host and disk.
    key: str | None = None  # Its name.
    tenant: str | None = None
    weights: str | None = None  # Their version; several, with commas, if they changed meanwhile.
    rank: int | None = None  # Of `replica`, if it has several.
    prefill_replica: str | None = None  # The one that computed the prompt, if `replica` did not.
    prefill_rank: int | None = None
    error: str | None = None  # What the client was told.
    reply_id: str | None = None  # The `id` in the reply's body.
    custom_id: str | None = None  # A batch line's, or the `rid` of /generate.
    sent_ms: float | None = None  # From arrival until it went to the one that computed the prompt.
    emptied_at: float | None = None  # Unix time at which that one's cache was last empty.


def without_input(error: str | None) -> str | None:
    """vLLM quotes a request that it cannot validate, prompt and all."""
    return error and _QUOTED_INPUT.sub("…", error)

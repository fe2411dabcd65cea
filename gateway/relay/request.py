"""One request, and all that is learned about it on its way."""

from collections.abc import Sequence
from time import monotonic, time
from typing import Any

from msgspec import Struct, field

from prefixgate.gateway.body import Body
from prefixgate.gateway.keys import Client
from prefixgate.gateway.link.messages import Grant
from prefixgate.gateway.records.record import CLIENT_LEFT as CLIENT_LEFT
from prefixgate.gateway.relay.upstream.chunks import ReplyState
from prefixgate.gateway.relay.upstream.editor import Editor
from prefixgate.gateway.routes import RESPONSES, Route
from prefixgate.routing.prompt.hashing import Prefix
from prefixgate.routing.prompt.reading import UNREADABLE, Prompt

_NO_BODY = Body(b"{}")


class Call(Struct, eq=False, weakref=True):
    # From the client.
    route: Route  # The engine's route.
    path: str  # The one that the client called, which the log names.
    request_id: str
    body: Body = _NO_BODY
    headers: bytes = b""  # Header lines to send on.
    first_index: int = 0  # Of its first prompt, where one request became several calls.
    streamed: bool = False
    client: Client | None = None
    tenant: str | None = None  # None if no key has one; else empty for a key that has none.
    priority: int = 0
    hint: int | None = None
    planned: str | None = None  # The engine that a batch wants for its first attempt.
    custom_id: str | None = None  # A batch line's, or the `rid` of /generate.
    arrived: float = field(default_factory=monotonic)
    wall_time: float = field(default_factory=time)

    # Before routing.
    model: str | None = None  # A served one, whatever the client called it.
    adapter: str | None = None
    only: frozenset[str] | None = None  # The replicas that have its model, if not all do.
    prompts: Sequence[Prompt] = (UNREADABLE,)
    n: int = 1  # Choices for each prompt.
    bos_checked: bool = False
    ids: Sequence[Sequence[int]] | None = None  # What the engine should see, if tokenised first.
    ids_from_engine: bool = False
    prefix: Prefix | None = None
    other_size: int = 0  # Of the prompts after the first, in the prefix's unit.
    digest: int = 0  # Of the body.

    # Of the latest attempt.
    grant: Grant | None = None
    generation: int | None = None
    editor: Editor | None = None
    weights: tuple[str, ...] = ()  # The versions that made the reply, in their order.
    prefill_grant: Grant | None = None  # If a prefill replica computed its prompt,
    prefill_s: float = 0.0  # which took this long.
    sent_s: float = 0.0  # From its arrival until it went to the replica that computed its prompt,
    emptied_at: float | None = None  # and when that one's cache was last empty.

    # After a split has failed.
    failed_prefillers: frozenset[str] = frozenset()
    unsplit: bool = False  # It tries no other.
    distrusts_cache: bool = False  # Its decoder may have pulled wrong blocks, and cached them.

    # In the end.
    status: int = 500
    error: str | None = None  # What the client was told.
    charged: int = 0  # Tokens that its key has paid for in advance.
    attempts: int = 0
    queue_s: float = 0.0
    first_token_s: float | None = None
    warnings: dict[str, Any] = field(default_factory=dict)  # Name to details, or to None.

    @property
    def reply_state(self) -> ReplyState:
        return self.editor.reply_state if self.editor else ReplyState()

    @property
    def wants_prompt_logprobs(self) -> bool:
        """For these, vLLM computes all of the prompt, whatever it has cached."""
        fields = self.body.fields
        if isinstance(sampling := fields.get("sampling_params"), dict):
            fields = sampling
        echoed = bool(fields.get("echo")) and (
            self.route.chat or fields.get("logprobs") is not None
        )
        return echoed or fields.get("prompt_logprobs") is not None

    @property
    def previous_response(self) -> str | None:
        id_ = self.body.fields.get("previous_response_id") if self.route is RESPONSES else None
        return id_ if isinstance(id_, str) and id_ else None

"""One request, and all that is learned about it on its way."""

from collections.abc import Sequence
from time import monotonic, time
from typing import TYPE_CHECKING, Any

from msgspec import Struct, field

from prefixgate.gateway.body import Body
from prefixgate.gateway.pipeline.routes import RESPONSES, Route
from prefixgate.gateway.relay.editors.base import Editor
from prefixgate.gateway.relay.notes import Notes
from prefixgate.routing.hashing import Prefix
from prefixgate.routing.messages import Lease
from prefixgate.routing.prompt import UNREADABLE, Prompt

if TYPE_CHECKING:
    from prefixgate.gateway.pipeline.member import Member
    from prefixgate.gateway.pipeline.pool import Pool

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
    priority: int = 0
    hint: int | None = None
    arrived: float = field(default_factory=monotonic)
    wall_time: float = field(default_factory=time)

    # Before routing.
    pool: "Pool | None" = None
    adapter: str | None = None
    only: frozenset[str] | None = None  # The replicas that have its model, if not all do.
    prompts: Sequence[Prompt] = (UNREADABLE,)
    n: int = 1  # Choices for each prompt.
    bos_checked: bool = False
    ids: Sequence[Sequence[int]] | None = None  # What the engine should see, if tokenised first.
    ids_from_engine: bool = False
    prefix: Prefix | None = None

    # Of the latest attempt.
    lease: Lease | None = None
    member: "Member | None" = None
    generation: int | None = None
    editor: Editor | None = None

    # In the end.
    status: int = 500
    attempts: int = 0
    queue_s: float = 0.0
    first_token_s: float | None = None
    warnings: dict[str, Any] = field(default_factory=dict)  # Name to details, or to None.
    digest: int | None = None  # Of the body; worked out only after a failure.

    @property
    def notes(self) -> Notes:
        return self.editor.notes if self.editor else Notes()

    @property
    def previous_response(self) -> str | None:
        id_ = self.body.fields.get("previous_response_id") if self.route is RESPONSES else None
        return id_ if isinstance(id_, str) and id_ else None

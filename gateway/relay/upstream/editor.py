"""What happens to a reply is the job of one editor for each kind of route.

An editor does no I/O, and its result is the same however the bytes are split.
"""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.relay.upstream.chunks import ReplyState, Usage, read_as
from prefixgate.gateway.relay.upstream.errors import EngineAborted, UpstreamError
from prefixgate.gateway.relay.upstream.sse import Framer, data_of, event_of


class _Choice(Struct):
    finish_reason: str | None = None


class _BilledUnits(Struct):
    input_tokens: int | None = None
    image_tokens: int | None = None


class _Meta(Struct):
    billed_units: _BilledUnits | None = None


class _Whole(Struct):
    """A whole reply. /v2/embed gives its usage as `meta`, and the other routes as `usage`."""

    id: Any = None
    choices: list[_Choice] = []
    usage: Usage | None = None
    meta: _Meta | None = None


class Editor:
    """Reads one request's reply. This base class changes nothing, and only notes the usage."""

    wants_abort: Callable[[], bool] | None = None  # True once a pause has asked for one.
    aborted = False  # So the reply is partial, and must stay so.

    def __init__(self) -> None:
        self.reply_state = ReplyState()
        self.added: dict[str, Any] = {}  # Fields for the request, whose effect it will undo.
        self.failure: UpstreamError | None = None  # Once set, the rest of the reply is ignored.
        self._framer = Framer()

    @property
    def complete(self) -> bool:
        """The stream has said how it ended."""
        return bool(self.reply_state.finish_reasons) or self.reply_state.error_status is not None

    def whole(self, body: bytes) -> bytes:
        """A reply that was not streamed. Raises UpstreamError if it shows a failure."""
        reply_state, reply = self.reply_state, read_as(_Whole, body) or _Whole()
        reply_state.reply_id = reply.id
        if any(choice.finish_reason == "abort" for choice in reply.choices):
            self.record_abort()
        if reply.usage:
            reply_state.prompt_tokens = reply.usage.prompt_tokens
            reply_state.output_tokens = reply.usage.completion_tokens
        elif billed := reply.meta and reply.meta.billed_units:
            reply_state.prompt_tokens = (billed.input_tokens or 0) + (billed.image_tokens or 0)
        return body

    def feed(self, data: bytes) -> bytes:
        """The next bytes of a stream in, whole events out."""
        return b"".join(map(self._event, self._framer.feed(data)))

    def quickly(self, data: bytes) -> bytes | None:
        """What `feed` would give, if `data` is one ordinary event. Else None, and no effect."""
        return None

    def flush(self) -> bytes:
        """The replica has ended its reply properly, though perhaps not its last event."""
        return self.feed(b"\n\n") if self._framer.pending.strip() else b""

    def close(self) -> bytes:
        """What a complete stream still lacks, if its connection broke at the very end."""
        return b""

    def fail(self, error: ApiError) -> bytes:
        """Ends the stream with an event that makes the official clients raise."""
        return event_of(error.body())

    def carry_on(self) -> None:
        """Further events come from another replica. What the client has not had is dropped."""
        self.failure, self._framer = None, Framer()

    def expect_abort(self) -> None:
        """Someone has asked for this request to be aborted, so that is no failure."""
        self.wants_abort = lambda: True

    def record_abort(self) -> None:
        """Raises EngineAborted, unless the abort was asked for."""
        if not (self.wants_abort and self.wants_abort()):
            raise EngineAborted
        self.aborted = True

    def precedes_prefill(self, payload: bytes) -> bool:
        """Whether the engine sends this event before it has done any work."""
        return False

    def _event(self, event: bytes) -> bytes:
        if self.failure:
            return b""
        try:
            return self._edit(event)
        except UpstreamError as failure:
            self.failure = failure
            return b""

    def _edit(self, event: bytes) -> bytes:
        self.reply_state.events += 1
        if data_of(event) == b"[DONE]":
            self.reply_state.finish_reasons[0] = "stop"
        return event


def status_of(error: object) -> int:
    """Return the HTTP status that an OpenAI error inside a stream stands for."""
    code = error.get("code") if isinstance(error, dict) else None
    return code if isinstance(code, int) and 400 <= code < 600 else 500

"""How far the gateway has got with a request.

Only the handler writes a `Progress`, from the results that its steps return. Everything else, such
as the attempts, the recorder and the spans, only reads it.
"""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct, field

from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.link.messages import Grant
from prefixgate.gateway.records.record import Warn
from prefixgate.gateway.relay.models.catalog import Target
from prefixgate.gateway.relay.request import PromptKeys, Request
from prefixgate.gateway.relay.upstream.chunks import ReplyState
from prefixgate.gateway.relay.upstream.editor import Editor
from prefixgate.routing.prompt.reading import UNREADABLE, Prompt


class AttemptReport(Struct, frozen=True, kw_only=True):
    """What an attempt tells the handler when it ends, whether it succeeded or not."""

    grant: Grant
    generation: int  # It rises whenever the replica's cache is emptied.
    sent_s: float  # From arrival until the request went to the replica that computed its prompt.
    emptied_at: float | None  # When that replica's cache was last empty.
    delivered: bool  # The replica was sent the request itself.
    first_token_s: float | None = None
    adapter_version: str | None = None
    halted_s: float = 0.0  # The time for which the replica was paused or asleep meanwhile.
    weights: tuple[str, ...] = ()  # The versions that made the reply, in their order.
    weights_changed_after: tuple[int | None, ...] = ()  # The output's length at each change.
    prefill_grant: Grant | None = None  # Set if a prefill replica computed the prompt.
    prefill_s: float = 0.0
    prefill_queue_s: float = 0.0
    from_text: bool = False  # A stream was resumed from its text, for lack of its ids.


class Result(Struct, frozen=True, kw_only=True):
    """What the client was told in the end."""

    status: int
    error: str | None = None
    engine_status: int | None = None  # Set if the error came from the engine.
    refusal: ApiError | None = None  # Set if the error came from the gateway.
    incomplete: bool = False  # The error ended a stream that had begun.


_UNFINISHED = Result(status=500)


class Progress(Struct, eq=False, weakref=True):
    """What has become of a request so far. Each field has one place in the handler that sets it."""

    request: Request  # It is replaced by another if the gateway has to edit its body.

    # These are set while the request is resolved and prepared.
    streamed: bool = False  # The client wants a stream, whatever the engine is asked for.
    n: int = 1  # The number of choices for each prompt.
    target: Target | None = None
    only: frozenset[str] | None = None  # The replicas that can serve it, if not all can.
    prompts: Sequence[Prompt] = (UNREADABLE,)
    repaired: bool = False  # Every repair has had its say, with a replica if it needed one.
    keys: PromptKeys | None = None

    # These are set as it is placed and sent.
    charged: int = 0  # The tokens that its key has paid for in advance.
    queue_s: float = 0.0
    attempts: int = 0
    grant: Grant | None = None  # The place of the latest attempt, which may still be running.
    editor: Editor | None = None
    report: AttemptReport | None = None  # From the latest attempt that has ended.
    retries: int = 0
    failovers: int = 0

    result: Result = _UNFINISHED
    warnings: dict[Warn, Any] = field(default_factory=dict)  # Each has its details, or None.

    @property
    def model(self) -> str | None:
        """The name of the model that serves it, whatever the client called that."""
        return self.target.model.name if self.target else None

    @property
    def adapter(self) -> str | None:
        return self.target.adapter if self.target else None

    @property
    def session(self) -> str | None:
        """The id of its session. One that is inferred is known from the first grant on."""
        return (self.grant and self.grant.session) or self.request.session

    @property
    def reply_state(self) -> ReplyState:
        return self.editor.reply_state if self.editor else ReplyState()

    @property
    def first_token_s(self) -> float | None:
        """A whole reply shows no first token, but the engine may say when it had one."""
        if (report := self.report) is None:
            return None
        timings = self.editor.reply_state.timings if self.editor else None
        if report.first_token_s is not None or not timings:
            return report.first_token_s
        engine_ms = (timings.queue_time_ms or 0) + (timings.time_to_first_token_ms or 0)
        return report.sent_s + report.prefill_s + engine_ms / 1000

    def all_warnings(self) -> dict[str, Any]:
        """Return the warnings so far, and those that describe the reply and its ending."""
        warnings = {warning.value: details for warning, details in self.warnings.items()}
        result, report = self.result, self.report
        if report and report.weights_changed_after:
            changes = list(report.weights_changed_after)
            warnings[Warn.MIXED_WEIGHTS.value] = {"changed_after_tokens": changes}
        if self.editor and self.editor.aborted:
            warnings[Warn.ABORTED.value] = None
        if result.engine_status:
            warnings[Warn.ENGINE_ERROR.value] = {"status": result.engine_status}
        if result.refusal:
            warnings[result.refusal.cause] = {"message": result.error}
        if result.incomplete:
            warnings[Warn.INCOMPLETE.value] = None
        return warnings

"""How far the gateway has got with a request.

Only the handler writes a `Progress`, from the results that its steps return. Everything else, such
as the attempts, the recorder and the spans, only reads it.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from msgspec import Struct, field

from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.link.messages import Fallback, Grant
from prefixgate.gateway.records.record import CanaryDraw, Warn, WeightSpan
from prefixgate.gateway.relay.models.catalog import Target
from prefixgate.gateway.relay.request import PromptKeys, Request
from prefixgate.gateway.relay.turns.drift import HistoryKeys
from prefixgate.gateway.relay.turns.exact import Turn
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
    cache_sizes: dict[str, int] | None = None
    adapter_version: str | None = None
    halted_s: float = 0.0  # The time for which the replica was paused or asleep meanwhile.
    weights: tuple[str, ...] = ()  # The versions that made the reply, in their order.
    # At each change, how many tokens each choice had, if that is known.
    weights_changed_after: tuple[dict[int, int] | None, ...] = ()
    prefill_grant: Grant | None = None  # Set if a prefill replica computed the prompt.
    prefill_s: float = 0.0
    prefill_queue_s: float = 0.0
    from_text: bool = False  # A stream was resumed from its text, for lack of its ids.

    def weight_spans(self, choice: int, length: int) -> list[WeightSpan] | None:
        """Return the spans of a choice's first `length` tokens, or None if they are not known."""
        known = [each for each in self.weights_changed_after if each is not None]
        if len(known) != len(self.weights) - 1:
            return None
        cuts = (min(lengths.get(choice, 0), length) for lengths in known)
        spans = zip(self.weights, pairwise([0, *cuts, length]), strict=True)
        return [WeightSpan(version, start, end) for version, (start, end) in spans if start < end]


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
    history: HistoryKeys | None = None
    turn: Turn | None = None  # It is set if the model has `exact_turns`.
    asked_model: str | None = None  # It is set once another model has taken that one's place.
    canary: CanaryDraw | None = None
    fallback: Fallback | None = None  # It may still go there.

    # These are set as it is placed and sent.
    charged: int = 0  # The tokens that its key has paid for in advance.
    queue_s: float = 0.0
    attempts: int = 0
    grant: Grant | None = None  # The place of the latest attempt, which may still be running.
    editor: Editor | None = None
    report: AttemptReport | None = None  # From the latest attempt that has ended.
    retries: int = 0
    failovers: int = 0
    abort_asked: bool = False  # Someone has asked for this very request to be aborted.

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
            changes = [each and each.get(0, 0) for each in report.weights_changed_after]
            warnings[Warn.MIXED_WEIGHTS.value] = {"changed_after_tokens": changes}
        if self.editor and self.editor.aborted:
            warnings[Warn.ABORTED.value] = None
        if (turn := self.turn) and turn.problem and result.status == 200:
            warnings[Warn.TURN_NOT_EXACT.value] = {"reason": turn.problem}
        if result.engine_status:
            warnings[Warn.ENGINE_ERROR.value] = {"status": result.engine_status}
        if result.refusal:
            warnings[result.refusal.cause] = {"message": result.error}
        if result.incomplete:
            warnings[Warn.INCOMPLETE.value] = None
        return warnings

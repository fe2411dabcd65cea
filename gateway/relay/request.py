"""One request: what the client asked for, and how far the gateway has got with it.

A `Request` never changes. A `Progress` is written only by the handler, from the results that its
steps return. Everything else, such as the attempts, the recorder and the spans, only reads it.
"""

from collections.abc import Sequence
from time import monotonic, time
from typing import TYPE_CHECKING, Any

from msgspec import Struct, field

from prefixgate.gateway.body import Body
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.keys import Client
from prefixgate.gateway.link.messages import Grant
from prefixgate.gateway.records.record import Warn
from prefixgate.gateway.relay.upstream.chunks import ReplyState
from prefixgate.gateway.relay.upstream.editor import Editor
from prefixgate.gateway.routes import RESPONSES, Kind, Route
from prefixgate.routing.prompt.hashing import Prefix, Unit
from prefixgate.routing.prompt.reading import UNREADABLE, Prompt

if TYPE_CHECKING:
    from prefixgate.gateway.relay.models.catalog import Target

_NO_BODY = Body(b"{}")
_OUTPUT_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
_BYTES_A_TOKEN = 4


class Request(Struct, frozen=True, kw_only=True, eq=False):
    """What a client or a batch line asked for, once the guards have passed it."""

    route: Route  # The engine's route that serves it.
    path: str  # The route that the client called, which the log names.
    request_id: str
    body: Body = _NO_BODY
    headers: bytes = b""  # The header lines to send on to the engine.
    first_index: int = 0  # Its position in a list of prompts that /generate has split up.
    client: Client | None = None
    tenant: str | None = None  # None if no key has a tenant, and empty if only this key has none.
    priority: int = 0
    hint: int | None = None  # A hash of the client's session id or cache key.
    planned: str | None = None  # The engine that a batch wants for the first attempt.
    custom_id: str | None = None  # The id of a batch line, or the `rid` of /generate.
    arrived: float = field(default_factory=monotonic)
    wall_time: float = field(default_factory=time)

    @property
    def sampling(self) -> dict[str, Any]:
        """The fields that control generation, which one route keeps in an object of their own."""
        if self.route.kind is not Kind.TOKENS:
            return self.body.fields
        params = self.body.fields.get("sampling_params")
        return params if isinstance(params, dict) else {}

    @property
    def choices(self) -> int:
        """How many outputs it wants for each prompt."""
        return _positive(self.sampling.get("n")) or 1

    @property
    def max_output(self) -> int | None:
        if self.route.pooling:
            return 1
        return _positive(next(filter(None, map(self.sampling.get, _OUTPUT_LIMITS)), None))

    @property
    def wants_prompt_logprobs(self) -> bool:
        """For these, vLLM computes all of the prompt, whatever it has cached."""
        fields = self.sampling
        if fields.get("echo") and (self.route.chat or fields.get("logprobs") is not None):
            return True
        return fields.get("prompt_logprobs") is not None

    @property
    def previous_response(self) -> str | None:
        id_ = self.body.fields.get("previous_response_id") if self.route is RESPONSES else None
        return id_ if isinstance(id_, str) and id_ else None


class PromptKeys(Struct, frozen=True, kw_only=True):
    """What a request is routed by, and the ids that were found on the way to that."""

    prefix: Prefix  # The keys of the first prompt.
    other_size: int = 0  # The size of the other prompts, in the prefix's unit.
    digest: int = 0  # A hash of the body, by which the core knows a request that kills replicas.
    ids: Sequence[Sequence[int]] | None = None  # What the engine should see, for each prompt.
    ids_from_engine: bool = False
    problem: tuple[Warn, Any] | None = None  # Why the prefix has no keys, with the details.

    @property
    def estimated_tokens(self) -> int:
        size = self.prefix.size + self.other_size
        return 1 + size // _BYTES_A_TOKEN if self.prefix.unit is Unit.BYTES else size


class AttemptReport(Struct, frozen=True, kw_only=True):
    """What an attempt tells the handler when it ends, whether it succeeded or not."""

    grant: Grant
    generation: int  # It counts the replica's restarts.
    sent_s: float  # From arrival until the request went to the replica that computed its prompt.
    emptied_at: float | None  # When that replica's cache was last empty.
    delivered: bool  # The replica was sent the request itself.
    first_token_s: float | None = None
    adapter_version: str | None = None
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

    request: Request

    # These are set while the request is resolved and prepared.
    streamed: bool = False  # The client wants a stream, whatever the engine is asked for.
    n: int = 1  # The number of choices for each prompt.
    target: "Target | None" = None
    only: frozenset[str] | None = None  # The replicas that can serve it, if not all can.
    prompts: Sequence[Prompt] = (UNREADABLE,)
    bos_checked: bool = False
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
    def reply_state(self) -> ReplyState:
        return self.editor.reply_state if self.editor else ReplyState()

    @property
    def first_token_s(self) -> float | None:
        """A whole reply shows no first token, but the engine may say when it had one."""
        if (report := self.report) is None:
            return None
        if report.first_token_s is not None or not (timings := self.reply_state.timings):
            return report.first_token_s
        engine_ms = (timings.queue_time_ms or 0) + (timings.time_to_first_token_ms or 0)
        return report.sent_s + report.prefill_s + engine_ms / 1000

    def all_warnings(self) -> dict[str, Any]:
        """Return the warnings so far, and those that describe the reply and its ending."""
        warnings: dict[str, Any] = {name.value: more for name, more in self.warnings.items()}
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


def _positive(value: object) -> int | None:
    """Above any real limit, a number is the engine's to refuse and of no use to us."""
    return value if type(value) is int and 0 < value < 1 << 31 else None

"""One try of a request on one replica. It holds the lease, and releases it on every exit."""

import secrets
from functools import partial
from time import monotonic
from typing import Any

from msgspec.structs import replace

from prefixgate.config.settings import Settings
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.link.core_client import CoreClient
from prefixgate.gateway.link.messages import Grant
from prefixgate.gateway.relay.editors.blocks import BlockKind as Block
from prefixgate.gateway.relay.editors.blocks import MessagesEditor
from prefixgate.gateway.relay.editors.completion import (
    NOTHING_ADDED,
    CompletionEditor,
    plan_additions,
)
from prefixgate.gateway.relay.editors.responses import ResponsesEditor
from prefixgate.gateway.relay.models.model import Model
from prefixgate.gateway.relay.prefill import PrefillLeg, headers_for, outcome_of
from prefixgate.gateway.relay.request import Call
from prefixgate.gateway.relay.response_owners import ResponseOwners
from prefixgate.gateway.relay.resume.resumption import Resumption, confirm_end
from prefixgate.gateway.relay.resume.strategy import Strategy
from prefixgate.gateway.relay.upstream.editor import Editor
from prefixgate.gateway.relay.upstream.endpoint import Endpoint
from prefixgate.gateway.relay.upstream.errors import (
    WORTH_RETRYING,
    AdapterLost,
    Broken,
    Drained,
    ErrorReply,
    Headers,
    Refused,
    Reply,
    UpstreamError,
)
from prefixgate.gateway.relay.upstream.exchange import Sink, StreamingExchange
from prefixgate.gateway.relay.upstream.sse import WEIGHTS, mark_of
from prefixgate.gateway.routes import Kind
from prefixgate.replicas.control.desired import TORN
from prefixgate.routing.messages import Job, Outcome

_ABORTED = ("x-prefixgate-aborted", "true")

_HELD_FROM = {
    "nothing": frozenset[Block](),
    "calls": frozenset({Block.CALL}),
    "reasoning": frozenset({Block.CALL, Block.REASONING}),
}
# Times `stall_s`: such a stream is silent while a parser holds text back.
_PATIENCE_WITHOUT_IDS = 3
_RELOADS = 3  # Of an adapter, for one request.


# Tells the client and the log which weights made a reply, and whether a pause cut it short.


class WeightMarks:
    """For one attempt on a model with `control`."""

    def __init__(self, call: Call, model: Model, endpoint: Endpoint, sink: Sink) -> None:
        self._call, self._model, self._endpoint, self._sink = call, model, endpoint, sink
        self._began = monotonic()
        self._torn = False  # The next weights are new ones, even under the same name.
        self._streaming = sink.committed  # The headers have gone out.
        if not sink.committed:
            call.weights = ()
            call.warnings.pop("mixed_weights", None)
        self.record_weights()

    def wants_abort(self) -> bool:
        return self._model.has_aborted(since=self._began)

    def record_weights(self) -> bool:
        """True if they have changed."""
        call, version = self._call, self._endpoint.replica.weights
        if version is None or version == TORN:
            self._torn |= version == TORN
            return False
        torn, self._torn = self._torn, False
        if call.weights[-1:] == (version,) and not torn:
            return False
        if not call.weights or (call.streamed and not (self._streaming or call.reply_state.events)):
            call.weights = (version,)
            return True
        call.weights += (version,)
        tokens = call.reply_state.output_count(range(1)) if self._streaming else None
        mixed = call.warnings.setdefault("mixed_weights", {"changed_after_tokens": []})
        mixed["changed_after_tokens"].append(tokens)
        if self._streaming:
            self._sink.write(mark_of(self._weights_header()))
        return True

    def stream_headers(self) -> Headers:
        self._streaming = True
        return [self._weights_header()] if self._call.weights else []

    def finish(self, headers: Headers | None) -> None:
        """`headers` are those of a whole reply."""
        call = self._call
        if headers is not None and call.weights:
            headers.append(self._weights_header())
        if call.editor and call.editor.aborted:
            call.warnings["aborted"] = None
            if headers is None:
                self._sink.write(mark_of(_ABORTED))
            else:
                headers.append(_ABORTED)

    def excuse(self, failure: UpstreamError) -> None:
        """Returns once it has ended a stream that a pause aborted. Otherwise it raises."""
        editor = self._call.editor
        if self._sink.committed and self.wants_abort() and not isinstance(failure, Drained):
            if not isinstance(editor, CompletionEditor):
                raise ApiError(409, "The request was aborted by a pause.", cause="aborted")
            editor.carry_on()
            self._sink.write(editor.feed(editor.aborted_ending()) + editor.close())
            self.finish(None)
        elif failure.reply and failure.reply.status == 503 and self._model.hold.held:
            raise Drained from None  # It came just after the pause, and waits like the others.
        else:
            raise failure

    def _weights_header(self) -> tuple[str, str]:
        return WEIGHTS, ",".join(self._call.weights)


class _Late(UpstreamError):
    """Ends a second leg whose lease has run out."""


class Attempt:
    def __init__(
        self,
        call: Call,
        model: Model,
        endpoint: Endpoint,
        grant: Grant,
        core: CoreClient,
        owners: ResponseOwners,
        sink: Sink,
    ) -> None:
        self.call, self.grant = call, grant
        self.replica = endpoint.replica  # As it was when the attempt began.
        self.model, self.endpoint = model, endpoint
        self._core = core
        self._record_stored = partial(owners.record, self.replica.id, call.tenant)
        self._sink = sink
        self._resumed = sink.committed
        self._told = call.reply_state.events if self._resumed else 0
        self._editor: Editor | None = None
        self._exchange: StreamingExchange | Resumption | None = None
        self._leg: PrefillLeg | None = None
        self._abandoned: UpstreamError | None = None
        self._completed = False
        self._marks = WeightMarks(call, model, endpoint, sink) if endpoint.replica.weights else None
        self._events, self._quiet_since = 0, monotonic()

    @property
    def flowing(self) -> bool:
        """The client is getting a stream from this replica, and the end is not yet in sight."""
        begun = (
            self._exchange is not None and self._exchange.expects_events and self._sink.committed
        )
        return begun and self._editor is not None and not self._editor.complete

    async def run(self, settings: Settings, job: Job) -> Reply | None:
        """The whole reply, or None if it was a stream, which the sink has then had.

        Raises UpstreamError, or Unsplit.
        """
        call, endpoint = self.call, self.endpoint
        self._record_start()
        endpoint.open_attempts += 1
        try:
            if not call.bos_checked:
                await self._check_bos(settings.tokens.double_bos)
            if call.adapter in endpoint.adapters.paths:
                await endpoint.adapters.provide(endpoint.connections, call.adapter)
            extra = await self._first_leg(job) if self.grant.split else {}
            if self._abandoned:
                raise self._abandoned
            if not self._resumed:
                call.editor = self._new_editor(settings.retry.hold_back)
            editor = self._editor = call.editor
            assert editor is not None
            editor.wants_abort = self._marks.wants_abort if self._marks else None
            begin = self._second_leg if self._leg else self._begin
            whole = await (self._resume(editor) if self._resumed else begin(editor, extra))
            if isinstance(editor, ResponsesEditor) and editor.doubt:
                await confirm_end(editor, endpoint, self._sink)
            good = whole is None or whole.status == 200
            self._completed = (
                good and editor.reply_state.error_status is None and not editor.aborted
            )
            if self._marks:
                self._marks.finish(whole.headers if whole else None)
            return whole
        except UpstreamError as failure:
            if not self._marks:
                raise
            self._marks.excuse(failure)
            return None
        finally:
            self._exchange = None  # It refers back to us, which would leave work for the collector.
            endpoint.open_attempts -= 1
            self._core.release(self.grant.id, self._outcome())

    def abandon(self, error: UpstreamError) -> None:
        self._abandoned = error
        if self._exchange is not None:
            self._exchange.abandon(error)
        elif self._leg:
            self._leg.abandon(Drained())

    def abandon_at(self, model: str, url: str, error: UpstreamError) -> None:
        """If that is where either of its legs is."""
        leg = self._leg
        if self.replica.model != model:
            return
        if leg and leg.endpoint and leg.endpoint.replica.url == url:
            leg.abandon(error)
        elif self.replica.url == url and leg and self._exchange is None:
            # The decoder never saw it, and the next attempt will find the prompt computed.
            self._abandoned = Refused(*error.args) if error.lost else error
        elif self.replica.url == url:
            self.abandon(error)

    def record_weights(self) -> None:
        """Its replica may have new ones."""
        changed = self._marks and self._marks.record_weights()
        if changed and self._leg and self._exchange and not self._sink.committed:
            self.abandon(Drained())  # It may have yet to pull blocks that the old ones made.

    def growth(self) -> int | None:
        """The stream's tokens, if a working engine has added some since this was last asked."""
        editor = self._editor
        if (
            editor is None
            or editor.reply_state.error_status
            or editor.reply_state.events <= self._told
        ):
            return None
        self._told = editor.reply_state.events
        return self._told

    def check_stall(self, now: float, stall_s: float) -> None:
        """Gives up on a stream that has fallen silent, even if its replica serves others."""
        if self._leg and self._leg.expired(now):
            self.abandon(_Late())
        call, events = self.call, self.call.reply_state.events
        waits = call.route.utility or (self._exchange is not None and self._exchange.expects_events)
        resting = self.model.hold.held or self.endpoint.replica.state.resting
        if events != self._events or resting or not waits:
            self._events, self._quiet_since = events, now
            return
        hides_ids = not call.route.returns_ids or call.body.fields.get("include_reasoning") is False
        if hides_ids and not call.route.utility:
            stall_s *= _PATIENCE_WITHOUT_IDS
        if now - self._quiet_since >= stall_s:
            self.abandon(Broken(f"sent nothing for {stall_s:g} s"))

    def first_event(self) -> None:
        call = self.call
        if not self._resumed:
            call.first_token_s = monotonic() - call.arrived
        if self._leg:
            self._leg.pulled(monotonic())
        self._core.first_token(self.grant.id)

    def reply_headers(self) -> Headers:
        """Of a stream, which they begin. Raises Unsplit if it must not reach the client."""
        self._vet()
        return headers_of(self.grant) + (self._marks.stream_headers() if self._marks else [])

    def _record_start(self) -> None:
        call = self.call
        call.grant, call.generation = self.grant, self.replica.generation
        call.attempts += 1
        if not self._resumed:
            call.prefill_grant, call.prefill_s = None, 0
        if call.prefill_grant is None:
            call.sent_s, call.emptied_at = monotonic() - call.arrived, self.replica.emptied_at

    def _vet(self) -> None:
        if self._leg and self._editor:
            self._leg.vet(self._editor.reply_state)

    def _headers(self) -> bytes:
        return headers_for(self.call, self.grant)

    async def _check_bos(self, policy: str) -> None:
        """For a request that came before any replica could be asked about the BOS."""
        call, guard = self.call, self.model.bos
        if not guard.known:
            await guard.learn(self.endpoint)
        if guard.known and guard.check(call, policy):
            call.ids = None

    def _new_editor(self, hold_back: str) -> Editor:
        call, fields = self.call, self.call.body.fields
        if call.route.returns_ids:
            chat, prompts = call.route.chat, len(call.prompts)
            additions = plan_additions(fields, chat=chat, choices=prompts * call.n)
            return CompletionEditor(additions, chat=chat, prompts=prompts, n=call.n)
        if call.route.kind is Kind.RESPONSES:
            return ResponsesEditor(self._record_stored, fields, _HELD_FROM[hold_back])
        if call.route.kind is Kind.MESSAGES:
            return MessagesEditor(_HELD_FROM[hold_back])
        if call.route.kind is Kind.TOKENS:
            return CompletionEditor(NOTHING_ADDED, chat=False, prompts=1, n=call.n)
        return Editor()

    async def _first_leg(self, job: Job) -> dict[str, Any]:
        """From here on, the hit that the request expects is the prefill replica's."""
        call = self.call
        leg = self._leg = PrefillLeg(call, self.model, self._core, self._new_editor("nothing"))
        theirs, extra = await leg.run(job, self.endpoint)
        call.prefill_grant = theirs
        call.grant = self.grant = replace(
            self.grant,
            expected_cached_tokens=theirs.expected_cached_tokens,
            expected_tiers=theirs.expected_tiers,
            match=theirs.match,
        )
        return extra

    async def _second_leg(self, editor: Editor, extra: dict[str, Any]) -> Reply | None:
        assert self._leg is not None
        try:
            return await self._begin(editor, extra)
        except _Late:
            raise self._leg.too_late() from None
        except ErrorReply as error:
            if self._sink.committed:
                raise
            raise self._leg.refused(error) from None

    async def _begin(self, editor: Editor, extra: dict[str, Any]) -> Reply | None:
        call, endpoint = self.call, self.endpoint
        if call.distrusts_cache:
            extra = {"cache_salt": secrets.token_hex(16)}
        body = call.body.pieces(editor.added | endpoint.naming(call.body) | extra)
        size = sum(map(len, body))
        head = endpoint.connections.head(
            "POST", call.route.path, size, self._headers(), call.body.media_type
        )
        exchange = self._exchange = StreamingExchange(
            endpoint.connections, editor, self._sink, self
        )
        reply = await exchange.run(head, *body)
        if exchange.streamed:
            return None
        if reply.status == 200:
            reply = Reply(200, reply.headers, editor.whole(reply.body))
        self._vet()
        reply.headers.extend(headers_of(self.grant))
        if reply.status in WORTH_RETRYING:
            raise ErrorReply(reply)
        if endpoint.adapters.has_forgotten(call.adapter, reply) and call.attempts <= _RELOADS:
            raise AdapterLost("had lost the adapter")
        if reply.status == 404 and call.previous_response:
            raise ErrorReply(reply, blames=False)
        return reply

    async def _resume(self, editor: Editor) -> None:
        if isinstance(editor, ResponsesEditor):
            editor.on_id = self._record_stored
        resumption = self._exchange = Resumption(
            self.call,
            self.endpoint,
            self._headers(),
            self._sink,
            self.first_event,
            tokens_only=self.model.settings.tokens_only,
        )
        try:
            await resumption.run()
        finally:
            if resumption.strategy is Strategy.FROM_TEXT:
                self.call.warnings["resumed_from_text"] = None

    def _outcome(self) -> Outcome:
        if self._editor is None or self.call.distrusts_cache:
            return Outcome()
        if self._resumed:  # Its counts and times mix two replicas' work.
            return Outcome(prefilled=self._completed)
        one_prompt = len(self.call.prompts) == 1
        outcome = outcome_of(self._editor.reply_state, self._completed, one_prompt=one_prompt)
        if self._leg is None:
            return outcome
        pull_s = self._leg.pull_s
        if pull_s is None and outcome.engine_first_token_s is not None:
            pull_s = (outcome.engine_queue_s or 0) + outcome.engine_first_token_s
        return replace(outcome, cached_tokens=None, pull_s=pull_s)  # That hit was not this one's.


def headers_of(grant: Grant) -> Headers:
    return [("x-prefixgate-replica", grant.replica), ("x-prefixgate-match", f"{grant.match:.3f}")]

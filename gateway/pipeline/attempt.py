"""One try of a request on one replica. It holds the lease, and releases it on every exit."""

import secrets
from functools import partial
from time import monotonic
from typing import Any

from msgspec.structs import replace

from prefixgate.config.settings import Settings
from prefixgate.gateway.call import Call
from prefixgate.gateway.link.line import Line
from prefixgate.gateway.link.messages import Grant
from prefixgate.gateway.pipeline.marks import Marks
from prefixgate.gateway.pipeline.owners import Owners
from prefixgate.gateway.pipeline.prefill_leg import PrefillLeg
from prefixgate.gateway.pipeline.sending import headers_for, outcome_of
from prefixgate.gateway.prompts.model import Model
from prefixgate.gateway.relay.editors.additions import NOTHING_ADDED, plan_additions
from prefixgate.gateway.relay.editors.base import Editor
from prefixgate.gateway.relay.editors.blocks import Kind as Block
from prefixgate.gateway.relay.editors.completion import CompletionEditor
from prefixgate.gateway.relay.editors.messages import MessagesEditor
from prefixgate.gateway.relay.editors.responses import ResponsesEditor
from prefixgate.gateway.relay.endpoint import Endpoint
from prefixgate.gateway.relay.exchange import Carrier
from prefixgate.gateway.relay.failures import (
    WORTH_RETRYING,
    Broken,
    Drained,
    Failed,
    Forgotten,
    Headers,
    Refused,
    Reply,
    UpstreamError,
)
from prefixgate.gateway.relay.resuming.ending import confirm_end
from prefixgate.gateway.relay.resuming.resumption import Resumption, Way
from prefixgate.gateway.relay.sink import Sink
from prefixgate.gateway.routes import Kind
from prefixgate.routing.messages import Job, Outcome

_HELD_FROM = {
    "nothing": frozenset[Block](),
    "calls": frozenset({Block.CALL}),
    "reasoning": frozenset({Block.CALL, Block.REASONING}),
}
# Times `stall_s`: such a stream is silent while a parser holds text back.
_PATIENCE_WITHOUT_IDS = 3
_RELOADS = 3  # Of an adapter, for one request.


class _Late(UpstreamError):
    """Ends a second leg whose lease has run out."""


class Attempt:
    def __init__(
        self,
        call: Call,
        model: Model,
        endpoint: Endpoint,
        grant: Grant,
        line: Line,
        owners: Owners,
        sink: Sink,
    ) -> None:
        self.call, self.grant = call, grant
        self.replica = endpoint.replica  # As it was when the attempt began.
        self.model, self.endpoint = model, endpoint
        self._line = line
        self._note_stored = partial(owners.note, self.replica.id, call.tenant)
        self._sink = sink
        self._resumed = sink.committed
        self._told = call.notes.events if self._resumed else 0
        self._editor: Editor | None = None
        self._carrier: Carrier | Resumption | None = None
        self._leg: PrefillLeg | None = None
        self._abandoned: UpstreamError | None = None
        self._completed = False
        self._marks = Marks(call, model, endpoint, sink) if endpoint.replica.weights else None
        self._events, self._quiet_since = 0, monotonic()

    @property
    def flowing(self) -> bool:
        """The client is getting a stream from this replica, and the end is not yet in sight."""
        begun = self._carrier is not None and self._carrier.expects_events and self._sink.committed
        return begun and self._editor is not None and not self._editor.complete

    async def run(self, settings: Settings, job: Job) -> Reply | None:
        """The whole reply, or None if it was a stream, which the sink has then had.

        Raises UpstreamError, or Unsplit.
        """
        call, endpoint = self.call, self.endpoint
        self._note_start()
        endpoint.open_attempts += 1
        try:
            if not call.bos_checked:
                await self._check_bos(settings.tokens.double_bos)
            if call.adapter in endpoint.adapters.paths:
                await endpoint.adapters.provide(endpoint.origin, call.adapter)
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
            self._completed = good and editor.notes.error_status is None and not editor.aborted
            if self._marks:
                self._marks.finish(whole.headers if whole else None)
            return whole
        except UpstreamError as failure:
            if not self._marks:
                raise
            self._marks.excuse(failure)
            return None
        finally:
            self._carrier = None  # It refers back to us, which would leave work for the collector.
            endpoint.open_attempts -= 1
            self._line.release(self.grant.id, self._outcome())

    def abandon(self, error: UpstreamError) -> None:
        self._abandoned = error
        if self._carrier is not None:
            self._carrier.abandon(error)
        elif self._leg:
            self._leg.abandon(Drained())

    def abandon_at(self, model: str, url: str, error: UpstreamError) -> None:
        """If that is where either of its legs is."""
        leg = self._leg
        if self.replica.model != model:
            return
        if leg and leg.endpoint and leg.endpoint.replica.url == url:
            leg.abandon(error)
        elif self.replica.url == url and leg and self._carrier is None:
            # The decoder never saw it, and the next attempt will find the prompt computed.
            self._abandoned = Refused(*error.args) if error.lost else error
        elif self.replica.url == url:
            self.abandon(error)

    def note_weights(self) -> None:
        """Its replica may have new ones."""
        changed = self._marks and self._marks.note_weights()
        if changed and self._leg and self._carrier and not self._sink.committed:
            self.abandon(Drained())  # It may have yet to pull blocks that the old ones made.

    def growth(self) -> int | None:
        """The stream's tokens, if a working engine has added some since this was last asked."""
        editor = self._editor
        if editor is None or editor.notes.error_status or editor.notes.events <= self._told:
            return None
        self._told = editor.notes.events
        return self._told

    def check_stall(self, now: float, stall_s: float) -> None:
        """Gives up on a stream that has fallen silent, even if its replica serves others."""
        if self._leg and self._leg.expired(now):
            self.abandon(_Late())
        call, events = self.call, self.call.notes.events
        waits = call.route.utility or (self._carrier is not None and self._carrier.expects_events)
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
        self._line.first_token(self.grant.id)

    def reply_headers(self) -> Headers:
        """Of a stream, which they begin. Raises Unsplit if it must not reach the client."""
        self._vet()
        return headers_of(self.grant) + (self._marks.stream_headers() if self._marks else [])

    def _note_start(self) -> None:
        call = self.call
        call.grant, call.generation = self.grant, self.replica.generation
        call.attempts += 1
        if not self._resumed:
            call.prefill_grant, call.prefill_s = None, 0
        if call.prefill_grant is None:
            call.sent_s, call.emptied_at = monotonic() - call.arrived, self.replica.emptied_at

    def _vet(self) -> None:
        if self._leg and self._editor:
            self._leg.vet(self._editor.notes)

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
            return ResponsesEditor(self._note_stored, fields, _HELD_FROM[hold_back])
        if call.route.kind is Kind.MESSAGES:
            return MessagesEditor(_HELD_FROM[hold_back])
        if call.route.kind is Kind.TOKENS:
            return CompletionEditor(NOTHING_ADDED, chat=False, prompts=1, n=call.n)
        return Editor()

    async def _first_leg(self, job: Job) -> dict[str, Any]:
        """From here on, the hit that the request expects is the prefill replica's."""
        call = self.call
        leg = self._leg = PrefillLeg(call, self.model, self._line, self._new_editor("nothing"))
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
        except Failed as error:
            if self._sink.committed:
                raise
            raise self._leg.refused(error) from None

    async def _begin(self, editor: Editor, extra: dict[str, Any]) -> Reply | None:
        call, endpoint = self.call, self.endpoint
        if call.distrusts_cache:
            extra = {"cache_salt": secrets.token_hex(16)}
        body = call.body.pieces(editor.added | endpoint.naming(call.body) | extra)
        size = sum(map(len, body))
        head = endpoint.origin.head(
            "POST", call.route.path, size, self._headers(), call.body.media_type
        )
        carrier = self._carrier = Carrier(endpoint.origin, editor, self._sink, self)
        reply = await carrier.run(head, *body)
        if carrier.streamed:
            return None
        if reply.status == 200:
            reply = Reply(200, reply.headers, editor.whole(reply.body))
        self._vet()
        reply.headers.extend(headers_of(self.grant))
        if reply.status in WORTH_RETRYING:
            raise Failed(reply)
        if endpoint.adapters.has_forgotten(call.adapter, reply) and call.attempts <= _RELOADS:
            raise Forgotten("had lost the adapter")
        if reply.status == 404 and call.previous_response:
            raise Failed(reply, blames=False)
        return reply

    async def _resume(self, editor: Editor) -> None:
        if isinstance(editor, ResponsesEditor):
            editor.on_id = self._note_stored
        resumption = self._carrier = Resumption(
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
            if resumption.way is Way.FROM_TEXT:
                self.call.warnings["resumed_from_text"] = None

    def _outcome(self) -> Outcome:
        if self._editor is None or self.call.distrusts_cache:
            return Outcome()
        if self._resumed:  # Its counts and times mix two replicas' work.
            return Outcome(prefilled=self._completed)
        one_prompt = len(self.call.prompts) == 1
        outcome = outcome_of(self._editor.notes, self._completed, one_prompt=one_prompt)
        if self._leg is None:
            return outcome
        pull_s = self._leg.pull_s
        if pull_s is None and outcome.engine_first_token_s is not None:
            pull_s = (outcome.engine_queue_s or 0) + outcome.engine_first_token_s
        return replace(outcome, cached_tokens=None, pull_s=pull_s)  # That hit was not this one's.


def headers_of(grant: Grant) -> Headers:
    return [("x-prefixgate-replica", grant.replica), ("x-prefixgate-match", f"{grant.match:.3f}")]

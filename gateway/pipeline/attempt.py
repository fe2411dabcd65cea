"""One try of a request on one replica. It holds the lease, and releases it on every exit."""

import re
from functools import partial
from time import monotonic

from prefixgate.config.settings import Settings
from prefixgate.gateway.call import Call
from prefixgate.gateway.link.line import Line
from prefixgate.gateway.link.messages import Grant
from prefixgate.gateway.pipeline.marks import Marks
from prefixgate.gateway.pipeline.owners import Owners
from prefixgate.gateway.prompts.model import Model
from prefixgate.gateway.relay.chunks import Timings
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
    Failed,
    Headers,
    Reply,
    UpstreamError,
)
from prefixgate.gateway.relay.resuming.ending import confirm_end
from prefixgate.gateway.relay.resuming.resumption import Resumption, Way
from prefixgate.gateway.relay.sink import Sink
from prefixgate.gateway.routes import Kind
from prefixgate.routing.messages import Outcome

_HELD_FROM = {
    "nothing": frozenset[Block](),
    "calls": frozenset({Block.CALL}),
    "reasoning": frozenset({Block.CALL, Block.REASONING}),
}
# Times `stall_s`: such a stream is silent while a parser holds text back.
_PATIENCE_WITHOUT_IDS = 3
_THEIR_LABEL = re.compile(rb"^x-session-id:.*\n", re.IGNORECASE | re.MULTILINE)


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
        self._abandoned: UpstreamError | None = None
        self._completed = False
        self.marks = Marks(call, model, endpoint, sink) if endpoint.replica.weights else None
        self._events, self._quiet_since = 0, monotonic()

    @property
    def flowing(self) -> bool:
        """The client is getting a stream from this replica, and the end is not yet in sight."""
        begun = self._carrier is not None and self._carrier.expects_events and self._sink.committed
        return begun and self._editor is not None and not self._editor.complete

    async def run(self, settings: Settings) -> Reply | None:
        """The whole reply, or None if it was a stream, which the sink has then had."""
        call, endpoint = self.call, self.endpoint
        call.grant, call.generation = self.grant, self.replica.generation
        call.attempts += 1
        endpoint.open_attempts += 1
        try:
            if not call.bos_checked:
                await self._check_bos(settings.tokens.double_bos)
            if self._abandoned:
                raise self._abandoned
            if not self._resumed:
                call.editor = self._new_editor(settings.retry.hold_back)
            editor = self._editor = call.editor
            assert editor is not None
            editor.wants_abort = self.marks.wants_abort if self.marks else None
            whole = await (self._resume(editor) if self._resumed else self._begin(editor))
            if isinstance(editor, ResponsesEditor) and editor.doubt:
                await confirm_end(editor, endpoint, self._sink)
            good = whole is None or whole.status == 200
            self._completed = good and editor.notes.error_status is None and not editor.aborted
            if self.marks:
                self.marks.finish(whole.headers if whole else None)
            return whole
        except UpstreamError as failure:
            if not self.marks:
                raise
            self.marks.excuse(failure)
            return None
        finally:
            self._carrier = None  # It refers back to us, which would leave work for the collector.
            endpoint.open_attempts -= 1
            self._line.release(self.grant.id, self._outcome())

    def abandon(self, error: UpstreamError) -> None:
        self._abandoned = error
        if self._carrier is not None:
            self._carrier.abandon(error)

    def growth(self) -> int | None:
        """The stream's tokens, if a working engine has added some since this was last asked."""
        editor = self._editor
        if editor is None or editor.notes.error_status or editor.notes.events <= self._told:
            return None
        self._told = editor.notes.events
        return self._told

    def check_stall(self, now: float, stall_s: float) -> None:
        """Gives up on a stream that has fallen silent, even if its replica serves others."""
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
        self._line.first_token(self.grant.id)

    def reply_headers(self) -> Headers:
        return headers_of(self.grant) + (self.marks.stream_headers() if self.marks else [])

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

    async def _begin(self, editor: Editor) -> Reply | None:
        call, endpoint = self.call, self.endpoint
        body = call.body.pieces(editor.added | endpoint.naming(call.body))
        size = sum(map(len, body))
        head = endpoint.origin.head(
            "POST", call.route.path, size, self._headers(), call.body.media_type
        )
        carrier = self._carrier = Carrier(endpoint.origin, editor, self._sink, self)
        reply = await carrier.run(head, *body)
        if carrier.streamed:
            return None
        reply.headers.extend(headers_of(self.grant))
        if reply.status in WORTH_RETRYING:
            raise Failed(reply)
        if reply.status == 404 and call.previous_response:
            raise Failed(reply, blames=False)
        return Reply(200, reply.headers, editor.whole(reply.body)) if reply.status == 200 else reply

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
        if self._editor is None:
            return Outcome()
        notes = self._editor.notes
        timings = notes.timings or Timings()
        if self._resumed:  # Its counts and times mix two replicas' work.
            return Outcome(prefilled=self._completed)
        return Outcome(
            completed=self._completed,
            prefilled=self._completed or bool(notes.prompt_ids),
            prompt_tokens=notes.prompt_tokens if len(self.call.prompts) == 1 else None,
            cached_tokens=notes.cached_tokens if len(self.call.prompts) == 1 else None,
            output_tokens=notes.output_tokens,
            engine_queue_s=_seconds(timings.queue_time_ms),
            engine_first_token_s=_seconds(timings.time_to_first_token_ms),
            engine_per_token_s=_seconds(timings.mean_itl_ms),
        )


def headers_for(call: Call, grant: Grant) -> bytes:
    """For the engine. It copies the label into its KV events, which ties them to this lease."""
    headers = call.headers
    if grant.rank is not None:
        headers += b"X-data-parallel-rank: %d\r\n" % grant.rank
    if not grant.label:
        return headers
    if call.hint is not None:
        headers = _THEIR_LABEL.sub(b"", headers)
    return b"%bX-Session-ID: %b\r\n" % (headers, grant.label.encode())


def headers_of(grant: Grant) -> Headers:
    return [("x-prefixgate-replica", grant.replica), ("x-prefixgate-match", f"{grant.match:.3f}")]


def _seconds(milliseconds: float | None) -> float | None:
    return None if milliseconds is None else milliseconds / 1000

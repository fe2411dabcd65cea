"""One try of a request on one replica. It holds the lease, and releases it on every exit."""

import re
from functools import partial
from time import monotonic
from typing import Any

from prefixgate.gateway.call import Call
from prefixgate.gateway.link.line import Line
from prefixgate.gateway.link.messages import Grant, Stored
from prefixgate.gateway.prompts.model import Model
from prefixgate.gateway.relay.chunks import Timings
from prefixgate.gateway.relay.editors.additions import plan_additions
from prefixgate.gateway.relay.editors.base import Editor
from prefixgate.gateway.relay.editors.completion import CompletionEditor
from prefixgate.gateway.relay.editors.messages import MessagesEditor
from prefixgate.gateway.relay.editors.responses import ResponsesEditor
from prefixgate.gateway.relay.endpoint import Endpoint
from prefixgate.gateway.relay.exchange import Carrier
from prefixgate.gateway.relay.failures import Broken, Failed, Headers, Reply, UpstreamError
from prefixgate.gateway.relay.resume import Diverged, resume
from prefixgate.gateway.relay.sink import Sink
from prefixgate.gateway.routes import Kind
from prefixgate.routing.messages import Outcome

_WORTH_RETRYING = frozenset({500, 502, 503, 504})
_MAX_RESPONSE_ID = 256
_THEIR_LABEL = re.compile(rb"^x-session-id:.*\n", re.IGNORECASE | re.MULTILINE)


class Attempt:
    def __init__(
        self, call: Call, model: Model, endpoint: Endpoint, grant: Grant, line: Line, sink: Sink
    ) -> None:
        self.call, self.grant = call, grant
        self.replica = endpoint.replica  # As it was when the attempt began.
        self._model = model
        self._endpoint = endpoint
        self._line = line
        self._sink = sink
        self._resumed = sink.committed
        self._told = call.notes.events if self._resumed else 0
        self._editor: Editor | None = None
        self._carrier: Carrier | None = None
        self._abandoned: UpstreamError | None = None
        self._completed = False
        self._events, self._quiet_since = 0, 0.0

    async def run(self, double_bos: str) -> Reply | None:
        """The whole reply, or None if it was a stream, which the sink has then had."""
        call, endpoint = self.call, self._endpoint
        call.grant, call.generation = self.grant, self.replica.generation
        call.attempts += 1
        endpoint.open_attempts += 1
        try:
            if not call.bos_checked:
                await self._check_bos(double_bos)
            editor, changes = await self._resume() if self._resumed else self._begin()
            if self._abandoned:
                raise self._abandoned
            body = call.body.pieces(editor.added | changes | endpoint.naming(call.body))
            size = sum(map(len, body))
            head = endpoint.origin.head("POST", call.route.path, size, self._headers())
            self._editor = editor
            carrier = self._carrier = Carrier(endpoint.origin, editor, self._sink, self)
            reply = await carrier.run(head, *body)
            whole = None if carrier.streamed else self._finish(reply, editor)
            self._completed = reply.status == 200 and editor.notes.error_status is None
            return whole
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
        # A parser may hold text back for long. Chunks then keep coming only if they carry ids.
        call = self.call
        silent_ok = not call.route.returns_ids or call.body.fields.get("include_reasoning") is False
        events = self.call.notes.events
        if (
            events != self._events
            or silent_ok
            or not (self._carrier and self._carrier.expects_events)
        ):
            self._events, self._quiet_since = events, now
        elif now - self._quiet_since >= stall_s:
            self.abandon(Broken(f"sent nothing on a stream for {stall_s:g} s"))

    def first_event(self) -> None:
        call = self.call
        if not self._resumed:
            call.first_token_s = monotonic() - call.arrived
        self._line.first_token(self.grant.id)

    def reply_headers(self) -> Headers:
        return [
            ("x-prefixgate-replica", self.grant.replica),
            ("x-prefixgate-match", f"{self.grant.match:.3f}"),
        ]

    def _headers(self) -> bytes:
        """The engine copies the label into its KV events, which ties them to this attempt."""
        headers, label = self.call.headers, self.grant.label
        if not label:
            return headers
        if self.call.hint is not None:
            headers = _THEIR_LABEL.sub(b"", headers)
        return b"%bX-Session-ID: %b\r\n" % (headers, label.encode())

    async def _check_bos(self, policy: str) -> None:
        """For a request that came before any replica could be asked about the BOS."""
        call, guard = self.call, self._model.bos
        if not guard.known:
            await guard.learn(self._endpoint)
        if guard.known and guard.check(call, policy):
            call.ids = None

    def _begin(self) -> tuple[Editor, dict[str, Any]]:
        call = self.call
        if call.route.returns_ids:
            chat, prompts = call.route.chat, len(call.prompts)
            additions = plan_additions(call.body.fields, chat=chat, choices=prompts * call.n)
            call.editor = CompletionEditor(additions, chat=chat, prompts=prompts, n=call.n)
        elif call.route.kind is Kind.RESPONSES:
            call.editor = ResponsesEditor(partial(_note_stored, self._line, self.replica.id))
        else:
            call.editor = MessagesEditor() if call.route.kind is Kind.MESSAGES else Editor()
        return call.editor, {}

    async def _resume(self) -> tuple[Editor, dict[str, Any]]:
        call = self.call
        assert isinstance(call.editor, CompletionEditor)
        detokenize = None if self._model.settings.tokens_only else self._endpoint.detokenize
        changes = await resume(call.body.fields, call.editor, detokenize, chat=call.route.chat)
        return call.editor, changes

    def _finish(self, reply: Reply, editor: Editor) -> Reply:
        reply.headers.extend(self.reply_headers())
        if reply.status in _WORTH_RETRYING:
            raise Failed(reply)
        if reply.status == 404 and self.call.previous_response:
            raise Failed(reply, blames=False)
        if self._resumed:
            raise Diverged(f"would not continue the stream: it {Failed(reply)}")
        if reply.status != 200:
            return reply
        return Reply(200, reply.headers, editor.whole(reply.body))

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


def _note_stored(line: Line, replica: str, response: str) -> None:
    line.tell(Stored(response[:_MAX_RESPONSE_ID], replica))


def _seconds(milliseconds: float | None) -> float | None:
    return None if milliseconds is None else milliseconds / 1000

"""One try of a request on one replica. It holds the lease, and releases it on every exit."""

from time import monotonic
from typing import Any

from prefixgate.gateway.pipeline.call import Call
from prefixgate.gateway.pipeline.member import Member
from prefixgate.gateway.pipeline.pool import Pool
from prefixgate.gateway.pipeline.routes import Kind
from prefixgate.gateway.relay.chunks import Timings
from prefixgate.gateway.relay.editors.additions import plan_additions
from prefixgate.gateway.relay.editors.base import Editor
from prefixgate.gateway.relay.editors.completion import CompletionEditor
from prefixgate.gateway.relay.editors.messages import MessagesEditor
from prefixgate.gateway.relay.editors.responses import ResponsesEditor
from prefixgate.gateway.relay.exchange import Relay
from prefixgate.gateway.relay.failures import Broken, Failed, Headers, NotHere, Reply, UpstreamError
from prefixgate.gateway.relay.resume import Diverged, resume
from prefixgate.gateway.relay.sink import Sink
from prefixgate.routing.messages import Lease, Outcome

_WORTH_RETRYING = frozenset({500, 502, 503, 504})


class Attempt:
    def __init__(self, call: Call, pool: Pool, member: Member, lease: Lease, sink: Sink) -> None:
        self.call = call
        self._pool = pool
        self._member = member
        self._lease = lease
        self._sink = sink
        self._resumed = sink.committed
        self._earlier_events = call.notes.events if self._resumed else 0
        self._editor: Editor | None = None
        self._relay: Relay | None = None
        self._abandoned: UpstreamError | None = None
        self._completed = False
        self._events, self._quiet_since = 0, 0.0

    @property
    def output(self) -> int:
        """Events and whole replies that only a working engine could have sent."""
        editor = self._editor
        if editor is None or editor.notes.error_status or self.call.route.utility:
            return 0
        return editor.notes.events - self._earlier_events + self._completed

    async def run(self, double_bos: str) -> Reply | None:
        """The whole reply, or None if it was a stream, which the sink has then had."""
        call, member = self.call, self._member
        call.lease, call.member, call.generation = self._lease, member, member.replica.generation
        call.attempts += 1
        member.attempts.add(self)
        try:
            if not call.bos_checked:
                await self._check_bos(double_bos)
            editor, changes = await self._resume() if self._resumed else self._begin()
            if self._abandoned:
                raise self._abandoned
            body = call.body.pieces(editor.added | changes | member.naming(call.body))
            head = member.origin.head("POST", call.route.path, sum(map(len, body)), call.headers)
            self._editor = editor
            relay = self._relay = Relay(member.origin, editor, self._sink, self)
            reply = await relay.run(head, *body)
            whole = None if relay.streamed else self._finish(reply, editor)
            self._completed = reply.status == 200 and editor.notes.error_status is None
            member.trusted |= self._completed
            return whole
        finally:
            self._relay = None  # It refers back to us, which would leave work for the collector.
            member.attempts.discard(self)
            member.past_output += self.output
            self._pool.release(self._lease, self._outcome())

    def abandon(self, error: UpstreamError) -> None:
        self._abandoned = error
        if self._relay is not None:
            self._relay.abandon(error)

    def check_stall(self, now: float, stall_s: float) -> None:
        """Gives up on a stream that has fallen silent, even if its replica serves others."""
        # A parser may hold text back for long. Chunks then keep coming only if they carry ids.
        call = self.call
        silent_ok = not call.route.returns_ids or call.body.fields.get("include_reasoning") is False
        events = self.call.notes.events
        if events != self._events or silent_ok or not (self._relay and self._relay.expects_events):
            self._events, self._quiet_since = events, now
        elif now - self._quiet_since >= stall_s:
            self.abandon(Broken(f"sent nothing on a stream for {stall_s:g} s"))

    def first_event(self) -> None:
        call = self.call
        if not self._resumed:
            call.first_token_s = monotonic() - call.arrived
        self._pool.scheduler.first_token(self._lease, monotonic(), self._prompt_ids())
        self._pool.dispatcher.start_due()

    def progress(self) -> None:
        self._pool.dispatcher.tell(
            self._pool.scheduler.progress, self._lease, self.call.notes.events
        )

    def reply_headers(self) -> Headers:
        lease = self._lease
        return [
            ("x-prefixgate-replica", lease.replica),
            ("x-prefixgate-match", f"{lease.match:.3f}"),
        ]

    async def _check_bos(self, policy: str) -> None:
        """For a request that came before any replica could be asked about the BOS."""
        call, guard = self.call, self._pool.bos
        if not guard.known:
            await guard.learn(self._member)
        if guard.known and guard.check(call, policy):
            call.ids = None

    def _begin(self) -> tuple[Editor, dict[str, Any]]:
        call = self.call
        if call.route.returns_ids:
            chat, prompts = call.route.chat, len(call.prompts)
            additions = plan_additions(call.body.fields, chat=chat, choices=prompts * call.n)
            call.editor = CompletionEditor(additions, chat=chat, prompts=prompts, n=call.n)
        elif call.route.kind is Kind.RESPONSES:
            call.editor = ResponsesEditor(self._member.note_response)
        else:
            call.editor = MessagesEditor() if call.route.kind is Kind.MESSAGES else Editor()
        return call.editor, {}

    async def _resume(self) -> tuple[Editor, dict[str, Any]]:
        call = self.call
        assert isinstance(call.editor, CompletionEditor)
        detokenize = None if self._pool.model.tokens_only else self._member.detokenize
        changes = await resume(call.body.fields, call.editor, detokenize, chat=call.route.chat)
        return call.editor, changes

    def _finish(self, reply: Reply, editor: Editor) -> Reply:
        reply.headers.extend(self.reply_headers())
        if reply.status in _WORTH_RETRYING:
            raise Failed(reply)
        if reply.status == 404 and self.call.previous_response:
            raise NotHere(reply)
        if self._resumed:
            raise Diverged(f"would not continue the stream: it {Failed(reply)}")
        if reply.status != 200:
            return reply
        return Reply(200, reply.headers, editor.whole(reply.body))

    def _prompt_ids(self) -> bytes | None:
        call = self.call
        return call.notes.prompt_ids.get(0) if len(call.prompts) == 1 else None

    def _outcome(self) -> Outcome:
        if self._editor is None:
            return Outcome()
        notes = self._editor.notes
        timings = notes.timings or Timings()
        if self._resumed:  # Its counts and times mix two replicas' work.
            return Outcome(prefilled=self._completed, prompt_ids=self._prompt_ids())
        return Outcome(
            completed=self._completed,
            prefilled=self._completed or bool(notes.prompt_ids),
            prompt_tokens=notes.prompt_tokens if len(self.call.prompts) == 1 else None,
            cached_tokens=notes.cached_tokens if len(self.call.prompts) == 1 else None,
            output_tokens=notes.output_tokens,
            prompt_ids=self._prompt_ids(),
            engine_queue_s=_seconds(timings.queue_time_ms),
            engine_first_token_s=_seconds(timings.time_to_first_token_ms),
            engine_per_token_s=_seconds(timings.mean_itl_ms),
        )


def _seconds(milliseconds: float | None) -> float | None:
    return None if milliseconds is None else milliseconds / 1000

"""One try of a request on one replica: plain, disaggregated, or resumed.

The handler calls `run`, then `report`, then `release`. Anyone may call `cancel` at any stage,
which makes `run` raise the given error. An attempt reads the request's `Progress`, but never
writes it.
"""

import asyncio
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import lru_cache, partial
from time import monotonic
from typing import Any, TypeVar
from urllib.parse import quote

from msgspec import Struct
from msgspec.structs import replace

from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.link.core_client import CoreClient
from prefixgate.gateway.link.messages import Grant
from prefixgate.gateway.relay.aborts import RequestAborted, engine_ids, was_told_to_abort
from prefixgate.gateway.relay.editors.responses import ResponsesEditor
from prefixgate.gateway.relay.models.model import Model
from prefixgate.gateway.relay.prefill import PrefillLeg, Unsplit, headers_for, outcome_of
from prefixgate.gateway.relay.progress import AttemptReport, Progress
from prefixgate.gateway.relay.response_owners import ResponseOwners
from prefixgate.gateway.relay.response_status import confirm_end, wait_for_background
from prefixgate.gateway.relay.resume.resumption import Resumption
from prefixgate.gateway.relay.resume.strategy import Strategy
from prefixgate.gateway.relay.upstream.editor import Editor
from prefixgate.gateway.relay.upstream.endpoint import Endpoint
from prefixgate.gateway.relay.upstream.errors import (
    WORTH_RETRYING,
    AdapterLost,
    Broken,
    Drained,
    EngineAborted,
    ErrorReply,
    Headers,
    Refused,
    Reply,
    UpstreamError,
)
from prefixgate.gateway.relay.upstream.exchange import Sink, StreamingExchange
from prefixgate.gateway.relay.upstream.sse import ABORTED_MARK, mark_of
from prefixgate.gateway.relay.weight_marks import WeightMarks
from prefixgate.gateway.routes import speaks_anthropic
from prefixgate.gateway.session_ids import SESSION_HEADER
from prefixgate.routing.messages import Job, Outcome

_T = TypeVar("_T")

# A stream with no ids is silent while a parser holds text back, so it gets this many `stall_s`.
_PATIENCE_WITHOUT_IDS = 3
_ABORT_S = 5  # An engine gets this long to return a reply that it was told to abort.
_MAX_RELOADS = 3  # How often one request may find that its replica has lost the adapter.


class Placement(Struct, frozen=True, kw_only=True):
    """Where the scheduler has put an attempt."""

    model: Model
    endpoint: Endpoint
    job: Job
    grant: Grant
    distrusts_cache: bool  # An earlier attempt may have left wrong blocks for this prompt.


class Attempt(ABC):
    """What the three kinds of attempt share: the lease, cancellation, and watching the stream."""

    _aborted_by_trainer: bool | None = None  # It is None until the engine has been asked.

    def __init__(
        self,
        progress: Progress,
        placement: Placement,
        sink: Sink,
        core: CoreClient,
        owners: ResponseOwners,
    ) -> None:
        self.progress = progress
        self.model, self.endpoint, self.grant = placement.model, placement.endpoint, placement.grant
        self._placement, self._sink, self._core, self._owners = placement, sink, core, owners
        self._replica = self.endpoint.replica  # This keeps it as it was when the attempt began.
        self._began = self._quiet_since = monotonic()
        self._marks, self._halted_before_s = None, 0.0
        if self._replica.weights:  # Its model has `control`.
            self._halted_before_s = self.endpoint.halted_s()
            self._marks = WeightMarks(progress, self.model, self.endpoint, sink)
        self._editor: Editor | None = None  # It is set just before the request is sent.
        self._stream: StreamingExchange | Resumption | None = None
        self._interrupt: Callable[[UpstreamError], object] | None = None  # Ends the current stage.
        self._cancelled: UpstreamError | None = None
        self._failed = self._completed = False
        self._first_token_at: float | None = None
        self._adapter_version: str | None = None
        self._events_seen = 0
        self._events_told = progress.reply_state.events if sink.committed else 0
        self.endpoint.open_attempts += 1

    async def run(self) -> Reply | None:
        """Return the whole reply, or None once the sink has had a stream.

        Raises UpstreamError or RequestAborted, or Unsplit if the request must be placed again.
        """
        try:
            if self.model.adapters and self.progress.adapter in self.model.adapters:
                await self._load_adapter()
            reply = await self._send()
            editor = self._editor
            assert editor is not None
            if type(editor) is ResponsesEditor:
                reply = await self._finish_response(editor, reply)
        except UpstreamError as failure:
            self._failed = True
            if await self._comes_of_an_abort(failure):
                raise RequestAborted from None
            paused = self._marks and self.model.hold.held
            if paused and failure.reply and failure.reply.status == 503:
                raise Drained from None  # It came just after the pause, and waits like the others.
            raise
        finally:
            # These refer back to the attempt, which would leave work for the garbage collector.
            self._stream = self._interrupt = None
        good = (reply is None or reply.status == 200) and editor.reply_state.error_status is None
        self._completed = good and not editor.aborted
        if self._marks:
            self._marks.finish(reply.headers if reply else None)
        if editor.aborted and reply:
            reply.headers.append(ABORTED_MARK)
        elif editor.aborted:
            self._sink.write(mark_of(ABORTED_MARK))
        return reply

    def abort(self, *, at_engine: bool) -> list[str]:
        """End the attempt as aborted, or return the ids by which its engine must be told to.

        Only the engine has the output of a reply that the client has had nothing of yet.
        """
        if self._editor:
            self._editor.expect_abort()
            if at_engine and not self._sink.committed and (ids := engine_ids(self.progress)):
                # The engine may get the order before the request, and then does nothing.
                asyncio.get_running_loop().call_later(_ABORT_S, self.cancel, Drained())
                return ids
        self.cancel(Drained())
        return []

    def cancel(self, error: UpstreamError) -> None:
        """Stop whatever the attempt is waiting for, and make it fail with `error`."""
        self._cancelled = self._as_seen_from_here(error)
        if self._interrupt:
            self._interrupt(self._cancelled)

    async def step(self, work: Coroutine[Any, Any, _T]) -> _T:
        """Await `work` in such a way that `cancel` ends it."""
        task = asyncio.create_task(work)
        self._interrupt = lambda _: task.cancel()
        if self._cancelled:
            task.cancel()
        try:
            return await task
        except asyncio.CancelledError:
            caller = asyncio.current_task()
            if self._cancelled is None or (caller and caller.cancelling()):
                raise
            raise self._cancelled from None
        finally:
            self._interrupt = None

    def report(self) -> AttemptReport:
        arrived, marks = self.progress.request.arrived, self._marks
        return AttemptReport(
            grant=self.grant,
            generation=self._replica.generation,
            sent_s=self._began - arrived,
            emptied_at=self._replica.emptied_at,
            delivered=self._editor is not None and not self._failed,
            first_token_s=None if self._first_token_at is None else self._first_token_at - arrived,
            cache_sizes=self.endpoint.cache_sizes,
            adapter_version=self._adapter_version,
            halted_s=self.endpoint.halted_s() - self._halted_before_s if marks else 0.0,
            weights=marks.versions if marks else (),
            weights_changed_after=marks.changed_after if marks else (),
        )

    def release(self) -> None:
        """Give the lease back, and tell the scheduler what it can learn from the attempt."""
        self.endpoint.open_attempts -= 1
        learns = self._editor is not None and not self._placement.distrusts_cache
        outcome = self._outcome() if learns else Outcome()
        if self._failed:  # The core must know of this before it hears of the next attempt.
            self._core.release(self.grant.id, outcome)
        else:
            self._core.release_with_report(self.grant.id, outcome)

    @property
    def background_id(self) -> str | None:
        """The id of a background response that the engine is still working on."""
        if type(self._editor) is ResponsesEditor and not self._failed:
            return self._editor.background_id
        return None

    async def follow_background(self, stall_s: float) -> None:
        """Return once that response has ended, or its replica has been given up."""
        assert isinstance(self._editor, ResponsesEditor)
        self._completed = False
        with suppress(UpstreamError):
            await self.step(wait_for_background(self._editor, self.endpoint, stall_s))
            self._completed = self._editor.reply_state.output_tokens is not None

    # The handler calls these while the attempt runs.

    @property
    def committed(self) -> bool:
        return self._sink.committed

    @property
    def flowing(self) -> bool:
        """The client is getting a stream from this replica, and the end is not yet in sight."""
        begun = self._expects_events and self._sink.committed
        return begun and self._editor is not None and not self._editor.complete

    @property
    def adapter_is_outdated(self) -> bool:
        """The adapter has new files, so no other replica could continue this stream."""
        adapter = self.model.adapters.get(self.progress.adapter or "")
        return (adapter.version if adapter else None) != self._adapter_version

    def leave(self, url: str, error: UpstreamError) -> None:
        """Cancel the attempt if it depends on the replica at `url`."""
        if self._replica.url == url:
            self.cancel(error)

    def check_weights(self) -> None:
        if self._marks:
            self._marks.check()

    def growth(self) -> int | None:
        """Return the stream's length in tokens, if a working engine has added to it."""
        if self._editor is None:
            return None
        reply_state = self._editor.reply_state
        if reply_state.error_status or reply_state.events <= self._events_told:
            return None
        self._events_told = reply_state.events
        return self.model.pace.tokens_in(self._events_told)

    def check_stall(self, now: float, stall_s: float) -> None:
        """Give up on a stream that has fallen silent, even if its replica serves others."""
        request, events = self.progress.request, self.progress.reply_state.events
        waits = request.route.utility or self._expects_events
        if events != self._events_seen or self._excused or not waits:
            self._events_seen, self._quiet_since = events, now
            return
        hides_reasoning = request.body.fields.get("include_reasoning") is False
        if (hides_reasoning or not request.route.returns_ids) and not request.route.utility:
            stall_s *= _PATIENCE_WITHOUT_IDS
        if now - self._quiet_since >= stall_s:
            self.cancel(Broken(f"The engine sent nothing for {stall_s:g} s."))

    # The exchange calls these two when a stream begins.

    def first_event(self) -> None:
        self._first_token_at = monotonic()
        self._core.first_token(self.grant.id)

    def reply_headers(self) -> Headers:
        return headers_of(self.grant, self.model.name) + (
            self._marks.stream_headers() if self._marks else []
        )

    @abstractmethod
    async def _send(self) -> Reply | None:
        """Send the request and relay its reply. The result is that of `run`."""

    @property
    def _expects_events(self) -> bool:
        return self._stream is not None and self._stream.expects_events

    @property
    def _excused(self) -> bool:
        """The engine is silent because the gateway itself has paused it or is calling it."""
        return self.model.hold.held or self.endpoint.halted

    async def _comes_of_an_abort(self, failure: UpstreamError) -> bool:
        """Whether someone wanted the request aborted, so that it must not be tried again."""
        if self.progress.abort_asked:
            return True
        if not self._marks or isinstance(failure, Drained):
            return False
        if self._sink.committed and self._marks.wants_abort():
            return True
        return isinstance(failure, EngineAborted) and await self._was_aborted_by_trainer()

    async def _was_aborted_by_trainer(self) -> bool:
        """Only a replica that someone else runs takes orders from a trainer directly."""
        if self._aborted_by_trainer is None:
            is_open = self.model.settings.control and not self._replica.launched
            self._aborted_by_trainer = is_open and await was_told_to_abort(self.endpoint)
        return self._aborted_by_trainer

    def _as_seen_from_here(self, error: UpstreamError) -> UpstreamError:
        """A replica that was lost before it got the request did not die of that request."""
        return Refused(str(error)) if error.lost and self._editor is None else error

    async def _load_adapter(self) -> None:
        name = self.progress.adapter or ""
        while adapter := self.model.adapters.get(name):  # Its files may change during a load.
            if self.endpoint.adapters.has(adapter):
                self._adapter_version = adapter.version
                return
            await self.step(self.model.load_adapter(self.endpoint, adapter))

    def _take_editor(self) -> Editor:
        """Connect the request's editor to this attempt, which is about to send."""
        if self._cancelled:
            raise self._cancelled
        editor = self._editor = self.progress.editor
        assert editor is not None
        editor.wants_abort = self._marks.wants_abort if self._marks else None
        if type(editor) is ResponsesEditor:
            tenant = self.progress.request.tenant
            editor.on_id = partial(self._owners.record, self._replica.id, tenant)
        return editor

    def _fresh_salt(self) -> dict[str, Any]:
        """A new salt keeps the request away from blocks that may be wrong."""
        return {"cache_salt": secrets.token_hex(16)} if self._placement.distrusts_cache else {}

    async def _finish_response(self, editor: ResponsesEditor, reply: Reply | None) -> Reply | None:
        """vLLM calls a response complete even if it was aborted, so its end is checked first."""
        self._stream = None
        if editor.doubt and editor.doubt.ids[-1] not in self.endpoint.endings:
            await self.step(confirm_end(editor, self.endpoint))
        if ending := editor.finalize():
            self._sink.write(ending)
        if reply and editor.aborted:
            return reply._replace(body=editor.as_incomplete(reply.body))
        return reply

    def _outcome(self) -> Outcome:
        one_prompt = len(self.progress.prompts) == 1
        return outcome_of(self.progress.reply_state, self._completed, one_prompt=one_prompt)


class PlainAttempt(Attempt):
    """Sends the request to one replica, and relays the reply."""

    async def _send(self) -> Reply | None:
        return await self._exchange(self._fresh_salt())

    async def _exchange(self, extra: dict[str, Any]) -> Reply | None:
        request, endpoint, editor = self.progress.request, self.endpoint, self._take_editor()
        body = request.body.pieces(editor.added | endpoint.naming(request.body) | extra)
        head = endpoint.connections.head(
            "POST",
            request.route.path,
            sum(map(len, body)),
            headers_for(request, self.grant),
            request.body.media_type,
        )
        exchange = self._stream = StreamingExchange(endpoint.connections, editor, self._sink, self)
        self._interrupt = exchange.abandon
        reply = await exchange.run(head, *body)
        if exchange.streamed:
            return None
        if reply.status == 200:
            try:
                edited = editor.whole(reply.body)
            except EngineAborted:
                if not await self._was_aborted_by_trainer():
                    raise
                editor.expect_abort()
                edited = editor.whole(reply.body)
            reply = Reply(200, reply.headers, edited)
        if refused_key := reply.status == 401:
            reply = self._key_refused()
        reply.headers.extend(headers_of(self.grant, self.model.name))
        if refused_key:
            raise ErrorReply(reply, blames=False)
        if reply.status != 200:
            self._raise_if_worth_retrying(reply)
        return reply

    def _key_refused(self) -> Reply:
        """A 401 would tell the client that its own key is wrong, and may quote a part of ours."""
        error = ApiError(
            502,
            f"Replica {self.grant.replica} refuses the gateway's key (401). The operator must "
            f"check the `api_key` of {self.model.name}.",
        )
        body = error.body(anthropic=speaks_anthropic(self.progress.request.path))
        return Reply(error.status, error.headers(), body)

    def _raise_if_worth_retrying(self, reply: Reply) -> None:
        progress = self.progress
        if reply.status in WORTH_RETRYING:
            raise ErrorReply(reply)
        if reply.status != 404:
            return
        if self._adapter_version and b"does not exist" in reply.body:
            self.endpoint.adapters.forget()  # The engine has restarted unseen, or was told to.
            if progress.attempts <= _MAX_RELOADS:
                raise AdapterLost("The engine had lost the adapter.")
        if progress.request.previous_response:  # Another replica may have stored it.
            raise ErrorReply(reply, blames=False)


class DisaggregatedAttempt(PlainAttempt):
    """Has a prefill replica compute the prompt, and then sends the request to the decoder."""

    _leg: PrefillLeg | None = None
    _distrusts_decoder = False

    async def _send(self) -> Reply | None:
        leg = self._leg = PrefillLeg(self.progress, self.model, self._core)
        extra = await self.step(leg.run(self._placement.job, self.endpoint))
        assert leg.grant is not None
        # From here on, the hit that the request expects is the prefill replica's.
        self.grant = replace(
            self.grant,
            expected_cached_tokens=leg.grant.expected_cached_tokens,
            expected_tiers=leg.grant.expected_tiers,
            match=leg.grant.match,
        )
        try:
            reply = await self._exchange(extra)
            if reply:
                leg.vet(self.progress.reply_state)
        except Unsplit as failure:
            self._distrusts_decoder = failure.distrusts_cache
            raise
        except ErrorReply as error:
            if self._sink.committed:
                raise
            # The error may come of the transfer, so it is not held against the decoder.
            raise Unsplit(error.at(self.grant.replica)) from None
        return reply

    def report(self) -> AttemptReport:
        report, leg = super().report(), self._leg
        if leg is None:
            return report
        report = replace(report, prefill_queue_s=leg.queue_s)
        if leg.grant is None:
            return report
        return replace(
            report,
            prefill_grant=leg.grant,
            prefill_s=leg.handed_at - leg.began,
            sent_s=leg.began - self.progress.request.arrived,
            emptied_at=leg.emptied_at,
        )

    def leave(self, url: str, error: UpstreamError) -> None:
        leg = self._leg
        if leg and leg.endpoint and leg.endpoint.replica.url == url:
            leg.abandon(error)
        elif leg and leg.endpoint and self._replica.url == url:
            # The prefill is left to finish, so that the next attempt finds the prompt computed.
            self._cancelled = self._as_seen_from_here(error)
        else:
            super().leave(url, error)

    def check_weights(self) -> None:
        changed = self._marks and self._marks.check()
        if changed and self._stream and not self._sink.committed:
            self.cancel(Drained())  # It may have yet to pull blocks that the old weights made.

    def check_stall(self, now: float, stall_s: float) -> None:
        if self._leg and (failure := self._leg.overdue(now, stall_s, excused=self._excused)):
            self.cancel(failure)
        super().check_stall(now, stall_s)

    def first_event(self) -> None:
        assert self._leg is not None
        self._leg.pulled(monotonic())
        super().first_event()

    def reply_headers(self) -> Headers:
        """Raises Unsplit if the stream must not reach the client."""
        assert self._leg is not None
        self._leg.vet(self.progress.reply_state)
        return super().reply_headers()

    def _outcome(self) -> Outcome:
        if self._distrusts_decoder or self._leg is None:
            return Outcome()
        outcome, pull_s = super()._outcome(), self._leg.pull_s
        if pull_s is None and outcome.engine_first_token_s is not None:
            pull_s = (outcome.engine_queue_s or 0) + outcome.engine_first_token_s
        return replace(outcome, cached_tokens=None, pull_s=pull_s)  # The hit was the prefiller's.


class ResumedAttempt(Attempt):
    """Finishes a stream that broke on another replica, through the same editor and sink."""

    _from_text = False

    async def _send(self) -> None:
        editor, request = self._take_editor(), self.progress.request
        if self._adapter_version != self._earlier.adapter_version:
            raise UpstreamError("The adapter's files have changed since the stream began.")
        resumption = self._stream = Resumption(
            self.progress,
            self.endpoint,
            self._sink,
            self.first_event,
            headers=headers_for(request, self.grant),
            extra=self._fresh_salt(),
            tokens_only=self.model.settings.tokens_only,
        )
        try:
            await self.step(resumption.run())
        except UpstreamError as failure:
            if not (failure is self._cancelled and editor.complete):
                raise
            self._sink.write(editor.close())
        finally:
            self._from_text = resumption.strategy is Strategy.FROM_TEXT

    @property
    def _earlier(self) -> AttemptReport:
        assert self.progress.report is not None
        return self.progress.report

    def report(self) -> AttemptReport:
        """The first token and the prefill are still those of the attempt that began the stream."""
        earlier = self._earlier
        report = replace(
            super().report(),
            first_token_s=earlier.first_token_s,
            adapter_version=earlier.adapter_version,
            from_text=self._from_text,
        )
        if earlier.prefill_grant is None:
            return report
        return replace(
            report,
            prefill_grant=earlier.prefill_grant,
            prefill_s=earlier.prefill_s,
            sent_s=earlier.sent_s,
            emptied_at=earlier.emptied_at,
        )

    def _outcome(self) -> Outcome:
        return Outcome(prefilled=self._completed)  # Its counts and times mix two replicas' work.


@lru_cache(1024)
def _model_header(model: str) -> tuple[str, str]:
    return "x-prefixgate-model", quote(model, safe="/:@+=,", errors="replace")


def headers_of(grant: Grant, model: str) -> Headers:
    headers = [
        _model_header(model),
        ("x-prefixgate-replica", grant.replica),
        ("x-prefixgate-match", f"{grant.match:.3f}"),
    ]
    if grant.session:
        headers.append((SESSION_HEADER, grant.session))
    return headers

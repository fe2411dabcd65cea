"""The way of a request through the relay. Every route and the batch command use `serve`.

A request is resolved to a model, prepared for routing, and then placed and attempted until a
replica answers it. However it ends, it leaves through `_exit`, which records it.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from time import monotonic

from msgspec.structs import replace

from prefixgate.config.settings import Settings
from prefixgate.gateway.body import Body
from prefixgate.gateway.errors import (
    FALLS_BACK,
    STRANDED,
    ApiError,
    gateway_fault,
    message_in,
    model_removed,
    shutting_down,
    stranded,
    waited_too_long,
)
from prefixgate.gateway.keys import Client
from prefixgate.gateway.link.core_client import CoreClient
from prefixgate.gateway.link.messages import (
    AbortRequests,
    Charge,
    CountOthers,
    Grant,
    IdentifySession,
)
from prefixgate.gateway.link.rpc import NoAnswer
from prefixgate.gateway.records.record import CLIENT_LEFT, CanaryDraw, Warn
from prefixgate.gateway.relay import background, guards
from prefixgate.gateway.relay.aborts import (
    RequestAborted,
    abort_attempts,
    end_as_aborted,
    ids_of,
    named_by,
)
from prefixgate.gateway.relay.attempt import (
    Attempt,
    DisaggregatedAttempt,
    Placement,
    PlainAttempt,
    ResumedAttempt,
)
from prefixgate.gateway.relay.background import JoiningSink, Preempted, Preemptor
from prefixgate.gateway.relay.editors.choose import new_editor
from prefixgate.gateway.relay.migration import DrainMigrator
from prefixgate.gateway.relay.models import stand_ins, tokens_only
from prefixgate.gateway.relay.models.catalog import AdapterFinder, Catalog, Target
from prefixgate.gateway.relay.models.keying import find_keys
from prefixgate.gateway.relay.models.late_system import check_late_system
from prefixgate.gateway.relay.models.model import Model
from prefixgate.gateway.relay.models.repair import Check
from prefixgate.gateway.relay.prefill import Unsplit, prefillers_for
from prefixgate.gateway.relay.progress import Progress, Result
from prefixgate.gateway.relay.recorder import Recorder
from prefixgate.gateway.relay.request import Request
from prefixgate.gateway.relay.response_owners import ResponseOwners
from prefixgate.gateway.relay.retry import RetryHistory, check_resumable
from prefixgate.gateway.relay.turn_sinks import follow_reply
from prefixgate.gateway.relay.turns.drift import history_keys
from prefixgate.gateway.relay.turns.exact import ExactTurns, Turn
from prefixgate.gateway.relay.turns.store import TurnStore
from prefixgate.gateway.relay.upstream.adapters import UnmarkingSink
from prefixgate.gateway.relay.upstream.endpoint import Endpoint
from prefixgate.gateway.relay.upstream.errors import (
    Broken,
    Drained,
    ErrorReply,
    Reply,
    UpstreamError,
)
from prefixgate.gateway.relay.upstream.exchange import Sink
from prefixgate.gateway.routes import CHAT, COMPLETIONS, Kind, speaks_anthropic
from prefixgate.replicas.replica import AbandonCause
from prefixgate.replicas.tasks import Tasks
from prefixgate.routing.messages import Job
from prefixgate.routing.prompt.reading import UNREADABLE, Prompt

_NO_TICKET = -1
_HOLDERS_S = 0.5  # The pause between two looks for a replica that has a request's adapter.
_FOR_A_CORE_S = 2.0  # The draw for a canary waits this long for a core to name the session.
_SERVED = Result(status=200)

# Only on routes of these kinds may a repair have to ask a replica.
_ASKING_KINDS = (Kind.MESSAGES, Kind.RESPONSES, Kind.UTILITY)


class RequestHandler:
    """Serves the requests of one relay, and is the only writer of their `Progress`."""

    def __init__(
        self,
        settings: Callable[[], Settings],
        models: Catalog,
        core: CoreClient,
        recorder: Recorder,
    ) -> None:
        self.attempts: set[Attempt] = set()
        self.exact_turns = ExactTurns(TurnStore(lambda: settings().server.state_path))
        self.idle = asyncio.Event()
        self.idle.set()
        self.owners = ResponseOwners(core, recorder.ledger)
        self._settings = settings
        self._models = models
        self._core = core
        self._recorder = recorder
        self._tasks = Tasks()
        self._adapters = AdapterFinder(models)
        self._migrator = DrainMigrator(models, self._tasks)
        self._preemptor = Preemptor(self._tasks)
        # These are responses with `background: true`, which are unrelated to background work.
        self._background_responses: dict[Progress, Attempt] = {}
        self._open: dict[Progress, Job | None] = {}  # Each has the job that it last asked with.
        self._cut_off = False

    @property
    def open_calls(self) -> int:
        return len(self._open)

    async def serve(
        self,
        progress: Progress,
        sink: Sink,
        refusal: ApiError | None = None,
        *,
        aborted: bool = False,
    ) -> None:
        """Give the sink a reply or an error, and record the request however it ends.

        A request that the guards did not pass comes with its `refusal`, and gets only that.
        One that was `aborted` before its turn came gets a reply with no output.
        """
        progress.abort_asked = aborted
        self._open[progress] = None
        self.idle.clear()
        result = None
        try:
            try:
                model = await self._resolve(progress, refusal)
                asked, client = progress.request, sink
                if model.settings.canary or model.settings.fallback:
                    model = await self._choose_model(progress, model)
                while True:
                    if progress.keys is None:
                        await self._prepare(progress, model)
                    sink = _adapt_sink(progress, model, client)
                    try:
                        reply = await self._deliver(progress, model, sink)
                    except ApiError as error:
                        model = await self._fall_back(progress, asked, error)
                        continue
                    if reply is None or not self._is_handed_back(progress, model, reply):
                        break
                    model = await self._take_back(progress, asked, reply)
                result = _result_of(progress, reply)
                await (sink.send(reply) if reply else sink.close())
            except ApiError as error:
                result = Result(
                    status=error.status,
                    error=error.message,
                    refusal=error.with_traceback(None),
                    incomplete=sink.committed and not isinstance(sink, JoiningSink),
                )
                await _send_error(progress, sink, error)
        except (asyncio.CancelledError, ConnectionError):
            if progress.editor and progress.editor.complete:  # It left with all of its reply.
                result = result or _result_of(progress, None)
            else:
                result = replace(result or _SERVED, status=CLIENT_LEFT)
                _warn(progress, Warn.CANCELLED)
            raise
        finally:
            progress.result = result or _fault(progress.request)
            if attempt := self._background_responses.pop(progress, None):
                self._tasks.start(self._follow_background(progress, attempt))
            else:
                self._exit(progress)

    async def find(self, name: object, client: Client | None) -> Target:
        """Look up a model or an adapter by the name that a client sent. Raises ApiError."""
        try:
            return self._models.resolve(name, client)
        except ApiError as error:
            if error.status != 404:
                raise
        await self._adapters.look_for(str(name))
        return self._models.resolve(name, client)

    async def preview(self, body: Body) -> tuple[str, Job, list[str]]:
        """Return the model, the job and the warnings that a chat or a completion would have."""
        route = CHAT if "messages" in body.fields else COMPLETIONS
        progress = Progress(Request(route=route, path=route.path, request_id="", body=body))
        model = await self._resolve(progress)
        await self._prepare(progress, model)
        return model.name, _job_of(progress, model), list(progress.all_warnings())

    # The relay calls these when something happens that concerns the open requests.

    def replicas_changed(self, name: str) -> None:
        """Wake the queued requests of a model that wait for replicas which are no longer there."""
        if model := self._models.by_name.get(name):
            self._core.refuse_waiting(stranded(), name, model.strands)

    def weights_changed(self) -> None:
        for attempt in self.attempts:
            attempt.check_weights()

    def abandon_at(self, model: str, url: str, cause: AbandonCause) -> None:
        """Take all requests off a replica that has failed or is being stopped."""
        for attempt in list(self.attempts):
            if attempt.model.name == model:
                broken = Broken("The engine stopped working.", lost=True)
                attempt.leave(url, Drained() if cause is AbandonCause.DRAIN else broken)

    async def abort(self, order: AbortRequests) -> int:
        """Have the requests that the order names return what they have, and count them."""
        chosen = {
            progress
            for progress in self._named(order.ids)
            if order.model in (None, progress.model)
            and order.key in (None, progress.request.key_name)
        }
        chosen -= self._background_responses.keys()
        for progress in chosen:
            progress.abort_asked = True
        jobs = {self._open[progress] for progress in chosen}
        for model in {progress.model for progress in chosen if progress.model}:
            self._core.refuse_waiting(stranded(), model, jobs.__contains__)
        running = [attempt for attempt in self.attempts if attempt.progress in chosen]
        await abort_attempts(running, at_engines=order.at_engines)
        return len(chosen)

    async def count_others(self, asked: CountOthers) -> int:
        """Count the requests that have one of these ids and belong to another key name."""
        return sum(progress.request.key_name != asked.key for progress in self._named(asked.ids))

    def _named(self, ids: list[str] | None) -> list[Progress]:
        names = named_by(ids or ())
        return [it for it in self._open if ids is None or not names.isdisjoint(ids_of(it.request))]

    def preempt(self, tickets: list[int]) -> None:
        """Stop these background attempts, after any that was just granted has had time to start."""
        wanted = set(tickets)

        def stop() -> None:
            self._preemptor.stop([it for it in self.attempts if it.grant.id in wanted])

        asyncio.get_running_loop().call_soon(stop)

    def growth(self) -> list[tuple[int, int]]:
        """Return the ticket and the length of each stream that has grown since the last call."""
        grown = ((attempt.grant.id, attempt.growth()) for attempt in self.attempts)
        return [(ticket, tokens) for ticket, tokens in grown if tokens]

    def sweep(self) -> None:
        """Give up on attempts that have stalled, and move streams off draining replicas."""
        now, settings = monotonic(), self._settings()
        for attempt in list(self.attempts):
            attempt.check_stall(now, settings.health.stall_s)
        self._migrator.sweep(self.attempts, now, settings.retry.move_after_s)

    def cut_off(self) -> None:
        """End every open request with an error."""
        self._cut_off = True
        self._core.refuse_waiting(shutting_down())
        for attempt in list(self.attempts):
            attempt.cancel(Broken("The gateway gave up the request because it is shutting down."))

    # The phases of a request follow, in their order.

    async def _resolve(self, progress: Progress, refusal: ApiError | None = None) -> Model:
        """Choose the model, and the replicas that have the adapter or the stored response."""
        if refusal:
            raise refusal
        request = progress.request
        fields = request.body.fields
        progress.streamed, progress.n = fields.get("stream") is True, request.choices
        target = progress.target = await self.find(fields.get("model"), request.client)
        model, only = target.model, target.only
        if fields.get("model") in model.settings.aliases:
            _edit_body(progress, {"model": model.name})
        if not model.takes_embeddings:
            guards.refuse_embeddings(fields)
        if request.route.kind is Kind.RESPONSES:
            await self.owners.check_free(fields.get("request_id"), request.tenant)
            if previous := request.previous_response:
                holder = await self.owners.holder_of(previous, request.tenant)
                if other := stand_ins.holding(self._models, model, holder, request):
                    return await self._switch_model(progress, request, other.name)
                if holder in (endpoint.replica.id for endpoint in model.routable(only)):
                    only = frozenset({holder})
        _restrict(progress, only)
        return model

    async def _choose_model(self, progress: Progress, model: Model) -> Model:
        """Give the request to its model's canary if its session is drawn, and note its fallback."""
        asked, models, canary = progress.request, self._models, model.settings.canary
        assert progress.target is not None
        if not stand_ins.may_cross(asked, progress.target):
            return model
        other = stand_ins.stand_in(models, canary.model, asked) if canary else None
        if canary and other and other.ready and not other.hold.orders.rest:
            session = asked.session or await self._infer_session(progress, model)
            progress.canary = CanaryDraw(other.name, stand_ins.in_canary(canary, asked, session))
            if progress.canary.chosen:
                await self._switch_model(progress, replace(asked, session=session), other.name)
                progress.fallback = stand_ins.fallback_of(models, other, asked, model)
                return other
            progress.request = replace(progress.request, session=session)
        progress.fallback = stand_ins.fallback_of(models, model, asked)
        return model

    async def _infer_session(self, progress: Progress, model: Model) -> str | None:
        """Ask the core, which knows a session by the model that was asked for, whichever serves."""
        await self._prepare(progress, model)
        question = IdentifySession(model.name, _job_of(progress, model))
        with suppress(NoAnswer):
            session: str | None = await self._core.ask(question, str | None, _FOR_A_CORE_S)
            return session
        return None

    async def _fall_back(self, progress: Progress, asked: Request, error: ApiError) -> Model:
        """Turn to the fallback if the error says so, and otherwise raise the error."""
        fallback, progress.fallback = progress.fallback, None
        if fallback is None or error.cause != FALLS_BACK:
            raise error
        model = await self._switch_model(
            progress, replace(asked, session=progress.session), fallback.model
        )
        _warn(progress, Warn.FELL_BACK, {"reason": error.message})
        return model

    def _is_handed_back(self, progress: Progress, model: Model, reply: Reply) -> bool:
        """Say whether the request's own model should serve what a stand-in has refused.

        A fallback may have a shorter context or a rate limit, which must not fail a request that
        could have waited. A canary's refusals are a result of its trial, unless it lacks the route.
        """
        if reply.status == 200 or progress.request.previous_response:
            return False
        own = self._models.by_name.get(progress.asked_model or "")
        if own is None or self._may_have_sent_headers(progress):
            return False
        refused = Warn.FELL_BACK in progress.warnings and 400 <= reply.status < 500
        return (refused and own.ready) or stand_ins.lacks_route(
            model, progress.request, reply.status
        )

    async def _take_back(self, progress: Progress, asked: Request, reply: Reply) -> Model:
        assert progress.grant is not None
        assert progress.asked_model is not None
        _warn_again(progress, Warn.RETRIED, ErrorReply(reply).at(progress.grant.replica))
        fell_back = Warn.FELL_BACK in progress.warnings
        progress.retries += 1
        progress.report = progress.editor = None
        if progress.canary and progress.canary.chosen:
            progress.canary = None  # It belongs to neither side of the comparison.
        asked = replace(asked, session=progress.session)
        model = await self._switch_model(progress, asked, progress.asked_model)
        progress.fallback = None if fell_back else stand_ins.fallback_of(self._models, model, asked)
        return model

    def _may_have_sent_headers(self, progress: Progress) -> bool:
        """A keep-alive sends a stream's headers, which name the model that has it just then."""
        keepalive_s = self._settings().server.keepalive_s
        return progress.streamed and 0 < keepalive_s <= monotonic() - progress.request.arrived

    async def _switch_model(self, progress: Progress, asked: Request, name: str) -> Model:
        """Begin again from what the client sent, so that no model gets another's repairs."""
        first = progress.asked_model or progress.model
        progress.asked_model = None if first == name else first
        progress.request = replace(asked, body=asked.body.edited({"model": name}))
        progress.keys = progress.history = progress.turn = progress.grant = None
        progress.repaired = False
        progress.warnings = {
            it: more for it, more in progress.warnings.items() if it is Warn.RETRIED
        }
        return await self._resolve(progress)

    async def _prepare(
        self, progress: Progress, model: Model, endpoint: Endpoint | None = None
    ) -> None:
        """Read the prompts, repair them, and find the keys to route by.

        If a repair could not ask a replica yet, this runs again once the request has one.
        """
        request, target, settings = progress.request, progress.target, self._settings()
        assert target is not None
        prompts, ids, changed = _read_prompts(request), None, False
        try:
            if endpoint and not model.bos.known:
                await model.bos.learn(endpoint)
            if endpoint is None and request.route.kind in _ASKING_KINDS:
                endpoint = model.answering(progress.only)
            progress.repaired = True
            for check in (check_late_system, model.bos.check, *self._turn_check(progress, prompts)):
                repair = await check(request, prompts, settings.tokens, endpoint)
                if repair is None:  # A later step may depend on what this one will change.
                    progress.repaired = False
                    break
                if repair.warning:
                    changed = True
                    _warn(progress, repair.warning, repair.details)
                if repair.changes:
                    request = _edit_body(progress, repair.changes)
                    prompts = _read_prompts(request)
                prompts, ids = repair.prompts or prompts, repair.ids or ids
                changed |= repair.ids is not None
            if progress.keys and not changed:
                return
            if model.settings.tokens_only:
                ids = await tokens_only.tokenise(request, prompts, model)
            keys = progress.keys = await find_keys(request, prompts, ids, target, settings.routing)
            logged = settings.token_log.enabled
            progress.history = history_keys(request, prompts, model.name) if logged else None
            if keys.problem:
                _warn(progress, *keys.problem)
        finally:
            # The texts are as large as the body, and are no longer needed.
            progress.prompts = [replace(p, text=b"") for p in prompts]

    def _turn_check(self, progress: Progress, prompts: Sequence[Prompt]) -> tuple[Check, ...]:
        """Return the repair that makes its turn exact, if its model has `exact_turns`."""
        request, target = progress.request, progress.target
        is_served = request.route.generates and request.request_id  # A preview has no id.
        if not (target and target.model.settings.exact_turns and is_served):
            return ()
        progress.turn = progress.turn or Turn(self.exact_turns, request, prompts, target)
        return (progress.turn.check,)

    async def _deliver(self, progress: Progress, model: Model, sink: Sink) -> Reply | None:
        """Make attempts until one succeeds. Return the whole reply, or None after a stream."""
        history = RetryHistory()
        while True:
            try:
                placement = await self._place(progress, model, history, resumed=sink.committed)
                if isinstance(sink, JoiningSink) and sink.committed:
                    sink.start_afresh_unless_exact(progress, placement.endpoint)
                return await self._attempt(progress, placement, sink)
            except RequestAborted:
                progress.editor = progress.editor or new_editor(progress)
                return await end_as_aborted(progress, sink)
            except Unsplit as failure:
                history.record_unsplit(failure)
                if failure.reason:
                    _warn_again(progress, Warn.PREFILL_FAILED, failure.reason)
            except Preempted:
                _warn(progress, Warn.PREEMPTED)
            except UpstreamError as failure:
                if not await self._recover(progress, model, sink, failure, history):
                    return failure.reply

    async def _place(
        self, progress: Progress, model: Model, history: RetryHistory, *, resumed: bool
    ) -> Placement:
        """Wait for a replica. The attempt that gets the placement must release its lease."""
        while not self._cut_off:
            if progress.abort_asked:
                raise RequestAborted
            if model.retired:
                raise model_removed(model.name)
            if progress.only is not None and not model.will_serve(progress.only):
                await self._wait_for_holders(progress, model)
            job = _job_of(progress, model, avoid=history.avoid, resumed=resumed)
            self._open[progress] = job
            if model.prefillers and history.may_split and not (resumed or job.background):
                job.prefillers = prefillers_for(progress, model) - history.failed_prefillers
            try:
                grant = await self._lease(progress, model, job)
            except ApiError as error:
                deadline = progress.request.deadline
                waits_on = error.cause == "queue_timeout" and deadline and monotonic() < deadline
                if error.cause != STRANDED and not waits_on:
                    raise
                continue
            wanted = not (self._cut_off or progress.abort_asked)
            if (endpoint := model.endpoints.get(grant.replica)) and wanted:
                return Placement(
                    model=model,
                    endpoint=endpoint,
                    job=job,
                    grant=grant,
                    distrusts_cache=history.distrusts_cache,
                )
            self._core.release(grant.id)
        raise shutting_down()

    async def _wait_for_holders(self, progress: Progress, model: Model) -> None:
        """The replicas that had its adapter or its stored response have gone, or are restarting."""
        name = progress.request.body.fields.get("model")
        deadline = monotonic() + model.routing.queue_timeout_s
        while not (self._cut_off or model.retired):
            await self._adapters.look_for(str(name))
            _restrict(progress, self._models.resolve(name).only)
            if progress.only is None or model.will_serve(progress.only):
                return
            if monotonic() > deadline:
                raise waited_too_long()
            await asyncio.sleep(_HOLDERS_S)

    async def _lease(self, progress: Progress, model: Model, job: Job) -> Grant:
        request, keys = progress.request, progress.keys
        assert keys is not None
        if request.route.utility:  # A paused replica can answer, unless it must load an adapter.
            choose = model.least_busy if job.adapter else model.answering
            if endpoint := choose(job.only, job.avoid):
                return Grant(_NO_TICKET, endpoint.replica.id)
        if request.planned and not (progress.attempts or request.background):
            _follow_plan(job, request.planned, model)
        # The prompt is paid for at once, or a burst would pass the limit before any of it ended.
        charge, client = None, request.client
        if client and client.key.tokens_per_minute is not None and not progress.charged:
            tokens = max(keys.estimated_tokens, 1)
            charge = Charge(client.account, tokens, refusable=not request.first_index)
        asked = monotonic()
        try:
            return await self._core.lease(
                model.name,
                job,
                keys.digest,
                charge,
                progress.history.earlier if progress.history else 0,
                None if job.resumed else progress.fallback,
            )
        except ApiError as error:
            if error.cause == "rate_limited":
                charge = None
            raise
        finally:
            progress.charged += charge.tokens if charge else 0
            _add_wait(progress, monotonic() - asked)

    async def _attempt(self, progress: Progress, placement: Placement, sink: Sink) -> Reply | None:
        """Run one attempt, take in its report, and release its lease. Raises as `Attempt.run`."""
        kind: type[Attempt] = DisaggregatedAttempt if placement.grant.split else PlainAttempt
        if sink.committed:
            kind = ResumedAttempt
        attempt = kind(progress, placement, sink, self._core, self.owners)
        self.attempts.add(attempt)
        progress.attempts += 1
        progress.grant = placement.grant
        try:
            if not sink.committed:
                progress.editor = new_editor(progress, self._settings().retry.hold_back)
            if not progress.repaired:
                await attempt.step(self._prepare(progress, placement.model, placement.endpoint))
            if placement.grant.gpu_only:
                _edit_body(progress, background.staying_on_gpu(progress.request.body.fields))
            return await attempt.run()
        finally:
            report = progress.report = attempt.report()
            if report.prefill_queue_s:
                _add_wait(progress, report.prefill_queue_s)
            if report.from_text:
                _warn(progress, Warn.RESUMED_FROM_TEXT)
            if attempt.background_id:
                self._background_responses[progress] = attempt
            else:
                self._release(attempt)

    async def _recover(
        self,
        progress: Progress,
        model: Model,
        sink: Sink,
        failure: UpstreamError,
        history: RetryHistory,
    ) -> bool:
        """Return True to try again, or False to pass the replica's error on. Raises ApiError."""
        if self._cut_off:
            raise shutting_down()
        assert progress.grant is not None
        what, settings = failure.at(progress.grant.replica), self._settings().retry
        if self._may_have_sent_headers(progress):
            progress.fallback = None
        if isinstance(sink, JoiningSink) and sink.committed:
            if not failure.retryable:  # It could not go on, and has not been seen by its client.
                sink.start_afresh(always=True)
                return True
            sink.start_afresh_unless_exact(progress, None)
        try:
            allowed = await history.may_retry(progress, model, failure, self._core, settings)
        except ApiError as error:
            fallback = progress.fallback
            if (
                error.cause != "no_replica"
                or not fallback
                or fallback.unreachable
                or sink.committed
            ):
                raise
            progress.fallback = replace(fallback, unreachable=True)
            return True
        if sink.committed:
            spent = failure.retryable and history.deliveries >= settings.max_attempts
            check_resumable(progress, what, allowed=allowed, spent=spent)
            progress.failovers += 1
            _warn_again(progress, Warn.RESUMED, what)
            return True
        if not (allowed or failure.reply):
            raise ApiError(failure.status, f"{what} Try again.", cause="replica_failed")
        if allowed and (failure.blames or not failure.reply):
            progress.retries += 1
            _warn_again(progress, Warn.RETRIED, what)
        return allowed

    async def _follow_background(self, progress: Progress, attempt: Attempt) -> None:
        """A background response keeps its lease, so its replica stays up and its tokens count."""
        try:
            await attempt.follow_background(self._settings().health.stall_s)
        finally:
            progress.report = attempt.report()
            self._release(attempt)
            self._exit(progress)

    def _release(self, attempt: Attempt) -> None:
        self.attempts.remove(attempt)
        attempt.release()

    def _exit(self, progress: Progress) -> None:
        del self._open[progress]
        if not self._open:
            self.idle.set()
        self._recorder.record(progress)


def _edit_body(progress: Progress, changes: Mapping[str, object]) -> Request:
    """Put a request with these changes in the place of the present one, and return it."""
    progress.request = replace(progress.request, body=progress.request.body.edited(changes))
    return progress.request


def _restrict(progress: Progress, replicas: frozenset[str] | None) -> None:
    progress.only = replicas


def _add_wait(progress: Progress, seconds: float) -> None:
    progress.queue_s += seconds


def _warn(progress: Progress, warning: Warn, details: object = None) -> None:
    progress.warnings[warning] = details


def _warn_again(progress: Progress, warning: Warn, event: str) -> None:
    """Add to a warning whose details list each time that it happened."""
    _warn(progress, warning, [*progress.warnings.get(warning, ()), event])


def _read_prompts(request: Request) -> Sequence[Prompt]:
    try:
        return request.route.read(request.body.fields)
    except RecursionError:  # JSON that parsed can still be too deep to write out again.
        return (UNREADABLE,)


def _adapt_sink(progress: Progress, model: Model, sink: Sink) -> Sink:
    """Wrap the sink where the engine is asked for something other than the client asked for."""
    if model.adapters and progress.adapter in model.adapters:
        sink = UnmarkingSink(sink)
    if (turn := progress.turn) and turn.possible:
        changes, sink = follow_reply(progress, turn, sink)
        _edit_body(progress, changes)
    if model.settings.tokens_only:
        ids = progress.keys.ids if progress.keys else None
        changes, sink = tokens_only.ask_for_ids(
            progress.request, ids, model, sink, lambda: progress.reply_state
        )
        _edit_body(progress, changes)
    if progress.request.background and background.can_be_joined(progress, model):
        tier = progress.request.body.fields.get("service_tier")
        sink = JoiningSink(sink, chat=progress.request.route.chat, service_tier=tier)
        _edit_body(progress, background.AS_STREAM)
    return sink


def _job_of(
    progress: Progress, model: Model, *, avoid: frozenset[str] = frozenset(), resumed: bool = False
) -> Job:
    request, keys = progress.request, progress.keys
    assert keys is not None
    fields, client, adapter = request.body.fields, request.client, progress.adapter
    job = Job(
        prefix=keys.prefix,
        streamed=fields.get("stream") is True,
        max_output=request.max_output,
        sequences=len(progress.prompts) * progress.n,
        priority=request.priority,
        session=progress.session,
        lineage=keys.lineage,
        conversational=request.route.generates and not (request.planned or request.background),
        avoid=avoid,
        only=progress.only,
        in_time_s=model.settings.targets.first_token_s - progress.queue_s,
        body_bytes=len(request.body.raw),
        other_size=keys.other_size,
        labelled=not fields.get("session_id"),
        resumed=resumed,
        adapter=model.engine_name(adapter) if adapter and progress.only is None else None,
        account=request.key_name,
        weight=client.key.weight if client else 1,
    )
    if request.background:
        job.background, job.gpu_only = True, background.can_stay_on_gpu(progress, model)
        # One that was stopped has its prompt cached where it ran.
        job.planned = progress.grant.engine if progress.grant else request.planned
        job.deadline_s = request.deadline and request.deadline - monotonic()
    return job


def _follow_plan(job: Job, engine: str, model: Model) -> None:
    """Tie the job to the engine that a batch has planned for it, if that engine is in service."""
    for replica in (endpoint.replica for endpoint in model.routable(job.only)):
        if engine in (engines := replica.engines):
            job.only, job.rank = frozenset({replica.id}), engines[engine]


def _result_of(progress: Progress, reply: Reply | None) -> Result:
    """The engine's error may be a whole reply, or an event in a stream whose status is 200."""
    reply_state, status = progress.reply_state, reply.status if reply else 200
    if status == 200 and reply_state.error_status is None:
        return _SERVED
    engine_status = reply_state.error_status or (status if status >= 400 else None)
    error = message_in(reply.body if reply else reply_state.error_event) if engine_status else None
    return Result(status=status, error=error, engine_status=engine_status)


def _fault(request: Request) -> Result:
    return Result(status=500, error=gateway_fault(request.request_id).message)


async def _send_error(progress: Progress, sink: Sink, error: ApiError) -> None:
    if isinstance(sink, JoiningSink):
        sink.start_afresh()
    if sink.committed and progress.editor:
        sink.write(progress.editor.fail(error))
        await sink.close()
    else:
        body = error.body(anthropic=speaks_anthropic(progress.request.path))
        await sink.send(Reply(error.status, error.headers(), body))

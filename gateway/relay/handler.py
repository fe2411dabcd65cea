"""The phases of a request. Every route and the batch command use `RequestHandler.serve`."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic

from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from prefixgate.config.settings import RetrySettings, Settings
from prefixgate.gateway.body import Body
from prefixgate.gateway.errors import (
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
from prefixgate.gateway.link.messages import AttemptFailed, Charge, Grant, RetryVerdict, Unreachable
from prefixgate.gateway.link.rpc import NoAnswer
from prefixgate.gateway.relay.attempt import Attempt
from prefixgate.gateway.relay.migration import DrainMigrator
from prefixgate.gateway.relay.models import tokens_only
from prefixgate.gateway.relay.models.catalog import AdapterFinder, Catalog, Target
from prefixgate.gateway.relay.models.keying import find_prefix
from prefixgate.gateway.relay.models.model import Model
from prefixgate.gateway.relay.prefill import Unsplit, prefillers_for
from prefixgate.gateway.relay.recorder import Recorder
from prefixgate.gateway.relay.request import CLIENT_LEFT, Call
from prefixgate.gateway.relay.response_owners import ResponseOwners
from prefixgate.gateway.relay.resume.strategy import NotResumable, strategies
from prefixgate.gateway.relay.upstream.errors import Broken, Drained, Reply, UpstreamError
from prefixgate.gateway.relay.upstream.exchange import Sink
from prefixgate.gateway.routes import CHAT, COMPLETIONS, Kind, speaks_anthropic
from prefixgate.replicas.replica import AbandonCause
from prefixgate.replicas.tasks import Tasks
from prefixgate.routing.messages import Job
from prefixgate.routing.prompt.hashing import Unit
from prefixgate.routing.prompt.reading import UNREADABLE

_log = logging.getLogger(__name__)

_SMALL_BYTES = 2048
_OUTPUT_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
_BYTES_A_TOKEN = 4
_NO_TICKET = -1
_INEXACT = "cannot be continued exactly"
_HOLDERS_S = 0.5


# Decides whether a request whose attempt failed is tried again, and where not.


@dataclass(slots=True)
class RetryHistory:
    """Of one request's failed attempts."""

    avoid: frozenset[str] = frozenset()  # For the next attempt.
    tried: set[str] = field(default_factory=set)
    unreachable: set[tuple[str, int]] = field(default_factory=set)  # Replicas and generations.
    deliveries: int = 0
    incidents: list[int] = field(default_factory=list)  # As the core numbers them.


async def may_retry(
    call: Call,
    model: Model,
    error: UpstreamError,
    history: RetryHistory,
    core: CoreClient,
    settings: RetrySettings,
) -> bool:
    """Notes the failure. Raises ApiError if there is more to tell the client than that."""
    assert call.grant is not None
    life = replica, _ = call.grant.replica, call.generation or 0
    _log.debug("Replica %s %s.", replica, error)
    history.tried.add(replica)
    history.avoid = frozenset(history.tried)
    history.deliveries += error.delivered
    if error.lost:
        if not error.delivered:
            core.send(Unreachable(*life))
        if life in history.unreachable:  # The last replica standing keeps being offered.
            raise _none_reachable(model)
        history.unreachable.add(life)
    routable = (endpoint.replica.id for endpoint in model.routable(call.only))
    untried = [name for name in routable if name not in history.tried]
    worth_it = error.retryable and (bool(untried) or error.reply is None)
    if not (error.delivered and error.blames):
        return worth_it
    failure = AttemptFailed(
        *life,
        call.digest,
        call.request_id,
        error.lost,
        error.reply is not None,
        history.deliveries,
        untried,
        history.incidents,
    )
    try:
        verdict: RetryVerdict = await core.ask(failure, RetryVerdict)
    except NoAnswer:
        return worth_it and history.deliveries < settings.max_attempts
    history.avoid |= set(verdict.avoid)
    history.incidents = verdict.incidents
    return verdict.retry


def _none_reachable(model: Model) -> ApiError:
    message = (
        f"No replica of {model.name} can be reached. Try again later; the operator can see why "
        "with `prefixgate status`."
    )
    return ApiError(503, message, retry_after_s=2, cause="no_replica")


class RequestHandler:
    def __init__(
        self,
        settings: Settings | Callable[[], Settings],
        models: Catalog,
        core: CoreClient,
        recorder: Recorder,
    ) -> None:
        self._settings = settings
        self._migrator = DrainMigrator(models, Tasks())
        self.attempts: set[Attempt] = set()
        self.open_calls = 0
        self.idle = asyncio.Event()
        self.idle.set()
        self.owners = ResponseOwners(core, recorder.ledger)
        self._models = models
        self._adapters = AdapterFinder(models)
        self._core = core
        self._recorder = recorder
        self._cut_off = False

    @property
    def settings(self) -> Settings:
        return self._settings() if callable(self._settings) else self._settings

    @settings.setter
    def settings(self, settings: Settings) -> None:
        self._settings = settings

    async def preview(self, body: Body) -> tuple[str, Job, list[str]]:
        """Return the model, the job and the warnings that a chat or a completion would have."""
        route = CHAT if "messages" in body.fields else COMPLETIONS
        call = Call(route, route.path, "", body)
        model = await self.resolve(call)
        await self.prepare(call, model)
        return model.name, job_of(call), list(call.warnings)

    def weights_changed(self) -> None:
        for attempt in self.attempts:
            attempt.record_weights()

    def abandon_at(self, model: str, url: str, cause: AbandonCause) -> None:
        for attempt in list(self.attempts):
            broken = Broken("stopped working", lost=True)
            attempt.abandon_at(model, url, Drained() if cause is AbandonCause.DRAIN else broken)

    def growth(self) -> list[tuple[int, int]]:
        grown = ((attempt.grant.id, attempt.growth()) for attempt in self.attempts)
        return [(id_, tokens) for id_, tokens in grown if tokens]

    def sweep(self) -> None:
        for attempt in list(self.attempts):
            attempt.check_stall(monotonic(), self.settings.health.stall_s)
        self._migrator.sweep(self.attempts, monotonic(), self.settings.retry.move_after_s)

    async def serve(self, call: Call, sink: Sink) -> None:
        """Gives the sink a reply or an error, and records the call however it ends."""
        self.open_calls += 1
        self.idle.clear()
        model = None
        try:
            try:
                model = await self.resolve(call)
                await self.prepare(call, model)
                if model.settings.tokens_only:
                    sink = tokens_only.ask_for_ids(call, model, sink)
                await self._deliver(call, model, sink)
            except ApiError as error:
                await _fail(call, sink, error)
        except (asyncio.CancelledError, ConnectionError):
            if not (call.editor and call.editor.complete):
                call.status = CLIENT_LEFT
                call.warnings["cancelled"] = None
            raise
        except Exception:
            call.error = gateway_fault(call.request_id).message
            raise
        finally:
            self.open_calls -= 1
            if not self.open_calls:
                self.idle.set()
            self._recorder.record(call, model)

    async def refuse(self, call: Call, sink: Sink, error: ApiError) -> None:
        """For a call that cannot even be served: it gets its error, and its record."""
        try:
            await _fail(call, sink, error)
        finally:
            self._recorder.record(call, None)

    async def find(self, name: object, client: Client | None) -> Target:
        """Raises ApiError."""
        try:
            return self._models.resolve(name, client)
        except ApiError as error:
            if error.status != 404:
                raise
        await self._adapters.look_for(str(name))
        return self._models.resolve(name, client)

    async def resolve(self, call: Call) -> Model:
        fields = call.body.fields
        call.streamed |= fields.get("stream") is True
        params = fields.get("sampling_params") if call.route.kind is Kind.TOKENS else fields
        call.n = _positive(params.get("n") if isinstance(params, dict) else None) or 1
        target = await self.find(fields.get("model"), call.client)
        call.model, call.only, call.adapter = target.model.name, target.only, target.adapter
        if fields.get("model") in target.model.settings.aliases:
            call.body.set("model", call.model)
        return target.model

    async def prepare(self, call: Call, model: Model) -> None:
        """Finds the call's prompts and prefix keys. Sends it nowhere."""
        call.digest = xxh3_64_intdigest(call.body.raw)
        if call.route.kind is Kind.RESPONSES:
            await self.owners.check_free(call.body.fields.get("request_id"), call.tenant)
        if id_ := call.previous_response:
            holder = await self.owners.holder_of(id_, call.tenant)
            if holder in (endpoint.replica.id for endpoint in model.routable(call.only)):
                call.only = frozenset({holder})
        _read_prompts(call)
        if model.bos.known and model.bos.check(call, self.settings.tokens.double_bos):
            _read_prompts(call)
        if model.settings.tokens_only:
            await tokens_only.tokenise(call, model)
        call.prefix = await find_prefix(call, model, self.settings.routing)
        call.other_size = _other_size(call)
        # The texts are as large as the body, and no longer needed.
        if call.bos_checked and len(call.body.raw) > _SMALL_BYTES:
            call.prompts = [replace(prompt, text=b"") for prompt in call.prompts]

    def replicas_changed(self, name: str) -> None:
        if model := self._models.by_name.get(name):
            self._core.refuse_waiting(stranded(), name, model.strands)

    def cut_off(self) -> None:
        """Ends every open call with an error."""
        self._cut_off = True
        self._core.refuse_waiting(shutting_down())
        for attempt in list(self.attempts):
            attempt.abandon(Broken("was left at shutdown"))

    async def _deliver(self, call: Call, model: Model, sink: Sink) -> None:
        history: RetryHistory | None = None
        while True:
            try:
                reply = await self._attempt(call, model, sink, history)
                break
            except UpstreamError as failure:
                history = history or RetryHistory()
                if not await self._recover(call, model, sink, failure, history):
                    reply = failure.reply
                    break
        call.status = reply.status if reply else 200
        if status := call.reply_state.error_status or (call.status if call.status >= 400 else None):
            call.warnings["engine_error"] = {"status": status}
            call.error = message_in(reply.body if reply else call.reply_state.error_event)
        await (sink.send(reply) if reply else sink.close())

    async def _attempt(
        self, call: Call, model: Model, sink: Sink, history: RetryHistory | None
    ) -> Reply | None:
        while not self._cut_off:
            if model.retired:
                raise model_removed(model.name)
            if call.only is not None and not model.will_serve(call.only):
                await self._find_holders(call, model)
            try:
                job = job_of(call, history, resumed=sink.committed)
                if model.prefillers and not job.resumed:
                    job.prefillers = prefillers_for(call, model)
                grant = await self._place(call, model, job)
            except ApiError as error:
                if error.cause != STRANDED:
                    raise
                continue
            if (endpoint := model.endpoints.get(grant.replica)) and not self._cut_off:
                attempt = Attempt(call, model, endpoint, grant, self._core, self.owners, sink)
                self.attempts.add(attempt)
                try:
                    return await attempt.run(self.settings, job)
                except Unsplit:
                    continue
                finally:
                    self.attempts.remove(attempt)
            self._core.release(grant.id)
        raise shutting_down()

    async def _find_holders(self, call: Call, model: Model) -> None:
        """Those that had its adapter or its stored response have gone, or are restarting."""
        deadline = monotonic() + model.routing.queue_timeout_s
        while not (self._cut_off or model.retired):
            await self._adapters.look_for(str(call.body.fields.get("model")))
            call.only = self._models.resolve(call.body.fields.get("model")).only
            if call.only is None or model.will_serve(call.only):
                return
            if monotonic() > deadline:
                raise waited_too_long()
            await asyncio.sleep(_HOLDERS_S)

    async def _place(self, call: Call, model: Model, job: Job) -> Grant:
        if call.route.utility and (endpoint := model.least_busy(job.only, job.avoid)):
            return Grant(_NO_TICKET, endpoint.replica.id)
        if call.planned and not call.attempts:
            _follow_plan(job, call.planned, model)
        asked, charge = monotonic(), _advance(call, job)
        try:
            return await self._core.lease(model.name, job, call.digest, charge)
        except ApiError as error:
            if charge and error.cause == "rate_limited":
                call.charged = 0
            raise
        finally:
            call.queue_s += monotonic() - asked

    async def _recover(
        self, call: Call, model: Model, sink: Sink, failure: UpstreamError, history: RetryHistory
    ) -> bool:
        """True: try again. False: pass the replica's error on. Else raises ApiError."""
        if self._cut_off:
            raise shutting_down()
        assert call.grant is not None
        what = f"Replica {call.grant.replica} {failure}."
        allowed = await may_retry(call, model, failure, history, self._core, self.settings.retry)
        if sink.committed:
            spent = history.deliveries >= self.settings.retry.max_attempts
            _check_resumable(call, what, allowed, spent=spent and failure.retryable)
            call.warnings.setdefault("resumed", []).append(what)
            return True
        if allowed and (failure.blames or not failure.reply):
            call.warnings.setdefault("retried", []).append(what)
        if not (allowed or failure.reply):
            raise ApiError(failure.status, f"{what} Try again.", cause="replica_failed")
        return allowed


def job_of(call: Call, history: RetryHistory | None = None, *, resumed: bool = False) -> Job:
    assert call.prefix is not None
    fields = call.body.fields
    return Job(
        call.prefix,
        streamed=fields.get("stream") is True,
        max_output=1
        if call.route.pooling
        else _positive(next(filter(None, map(fields.get, _OUTPUT_LIMITS)), None)),
        sequences=len(call.prompts) * call.n,
        priority=call.priority,
        hint=call.hint,
        avoid=history.avoid if history else frozenset(),
        only=call.only,
        body_bytes=len(call.body.raw),
        other_size=call.other_size,
        labelled=not fields.get("session_id"),
        resumed=resumed,
        adapter=call.adapter if call.only is None else None,
        account=call.client.name if call.client else "",
        weight=call.client.key.weight if call.client else 1,
    )


def _follow_plan(job: Job, engine: str, model: Model) -> None:
    for replica in (endpoint.replica for endpoint in model.routable(job.only)):
        if engine in (engines := replica.engines):
            job.only, job.rank = frozenset({replica.id}), engines[engine]


def _advance(call: Call, job: Job) -> Charge | None:
    """The prompt is paid for at once, or a burst would pass the limit before any of it ended."""
    if call.client is None or call.client.key.tokens_per_minute is None or call.charged:
        return None
    size = job.prefix.size + job.other_size
    call.charged = 1 + size // (_BYTES_A_TOKEN if job.prefix.unit is Unit.BYTES else 1)
    return Charge(call.client.account, call.charged, refusable=not call.first_index)


def _other_size(call: Call) -> int:
    """Of the prompts after the first, in the unit of the first."""
    if len(call.prompts) == 1 or call.prefix is None:
        return 0
    sizes = [len(prompt.ids or prompt.text) for prompt in call.prompts]
    as_text = call.prefix.unit is Unit.BYTES
    return sum(sizes[1:]) if as_text else sum(sizes[1:]) * call.prefix.size // max(sizes[0], 1)


def _read_prompts(call: Call) -> None:
    try:
        call.prompts = call.route.read(call.body.fields)
    except RecursionError:  # JSON that parsed can still be too deep to write out again.
        call.prompts = (UNREADABLE,)


def _check_resumable(call: Call, what: str, allowed: bool, *, spent: bool) -> None:
    """Raises ApiError."""
    why = "has had all of its attempts (`retry.max_attempts`)" if spent else _INEXACT
    try:
        strategies(call)
    except NotResumable as reason:
        allowed, why = False, f"{_INEXACT}, since {reason}"
    if not allowed:
        message = f"{what} The stream {why}. Send the request again."
        raise ApiError(502, message, cause="replica_failed")


async def _fail(call: Call, sink: Sink, error: ApiError) -> None:
    call.status, call.error = error.status, error.message
    call.warnings[error.cause] = {"message": error.message}
    if sink.committed and call.editor:
        call.warnings["incomplete"] = None
        sink.write(call.editor.fail(error))
        await sink.close()
    else:
        body = error.body(anthropic=speaks_anthropic(call.path))
        await sink.send(Reply(error.status, error.headers(), body))


def _positive(value: object) -> int | None:
    """Above any real limit, a number is the engine's to refuse and of no use to us."""
    return value if type(value) is int and 0 < value < 1 << 31 else None

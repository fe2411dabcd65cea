"""The phases of a request. Every route and the batch command come through `Pipeline.serve`."""

import asyncio
from time import monotonic

from msgspec.structs import replace

from prefixgate.config.settings import Settings
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.pipeline import tokens_only
from prefixgate.gateway.pipeline.attempt import Attempt
from prefixgate.gateway.pipeline.call import Call
from prefixgate.gateway.pipeline.keying import find_prefix
from prefixgate.gateway.pipeline.pool import Pool
from prefixgate.gateway.pipeline.pools import Pools
from prefixgate.gateway.pipeline.recorder import Recorder
from prefixgate.gateway.pipeline.retries import History, Retries
from prefixgate.gateway.pipeline.routes import speaks_anthropic
from prefixgate.gateway.relay.editors.completion import CompletionEditor
from prefixgate.gateway.relay.failures import Broken, Failed, NotHere, Reply, UpstreamError
from prefixgate.gateway.relay.resume import obstacle, tokens_left
from prefixgate.gateway.relay.sink import Sink
from prefixgate.routing.messages import Job, Outcome
from prefixgate.routing.prompt import UNREADABLE

CLIENT_LEFT = 499  # The status that logs give to a request whose client did not wait.

_SMALL_BYTES = 2048
_OUTPUT_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens")


class Pipeline:
    def __init__(
        self, settings: Settings, pools: Pools, retries: Retries, recorder: Recorder
    ) -> None:
        self.settings = settings
        self.open_calls = 0
        self.idle = asyncio.Event()
        self.idle.set()
        self._pools = pools
        self._retries = retries
        self._recorder = recorder
        self._cut_off = False

    async def serve(self, call: Call, sink: Sink) -> None:
        """Gives the sink a reply or an error, and records the call however it ends."""
        self.open_calls += 1
        self.idle.clear()
        try:
            try:
                pool = await self.prepare(call)
                if pool.model.tokens_only:
                    sink = tokens_only.ask_for_ids(call, pool, sink)
                # The texts are as large as the body, and no longer needed.
                if call.bos_checked and len(call.body.raw) > _SMALL_BYTES:
                    call.prompts = [replace(prompt, text=b"") for prompt in call.prompts]
                await self._deliver(call, pool, sink)
            except ApiError as error:
                await _fail(call, sink, error)
        except (asyncio.CancelledError, ConnectionError):
            if not (call.editor and call.editor.complete):
                call.status = CLIENT_LEFT
                call.warnings["cancelled"] = None
            raise
        finally:
            self.open_calls -= 1
            if not self.open_calls:
                self.idle.set()
            self._recorder.record_soon(call)

    async def refuse(self, call: Call, sink: Sink, error: ApiError) -> None:
        """For a call that cannot even be served: it gets its error, and its record."""
        try:
            await _fail(call, sink, error)
        finally:
            self._recorder.record(call)

    async def prepare(self, call: Call) -> Pool:
        """Finds the call's model, prompts and prefix keys. Sends it nowhere."""
        fields = call.body.fields
        call.streamed |= fields.get("stream") is True
        call.n = _positive(fields.get("n")) or 1
        target = self._pools.resolve(fields.get("model"))
        pool = call.pool = target.pool
        call.only, call.adapter = target.only, target.adapter
        if fields.get("model") in pool.model.aliases:
            call.body.set("model", pool.name)
        if id_ := call.previous_response:
            holders = [m.replica.id for m in pool.routable(call.only) if id_ in m.responses]
            call.only = frozenset(holders) or call.only
        self._retries.crashes.admit(call)
        _read_prompts(call)
        if pool.bos.known and pool.bos.check(call, self.settings.tokens.double_bos):
            _read_prompts(call)
        if pool.model.tokens_only:
            await tokens_only.tokenise(call, pool)
        call.prefix = await find_prefix(call, pool, self.settings.routing)
        return pool

    def cut_off(self) -> None:
        """Ends every open call with an error."""
        self._cut_off = True
        for pool in self._pools.by_name.values():
            pool.dispatcher.refuse_waiting(shutting_down())
        for member in self._pools.members():
            for attempt in list(member.attempts):
                attempt.abandon(Broken("was left at shutdown"))

    async def _deliver(self, call: Call, pool: Pool, sink: Sink) -> None:
        history: History | None = None
        while True:
            try:
                reply = await self._attempt(call, pool, sink, history)
                self._retries.succeeded()
                break
            except UpstreamError as failure:
                history = history or History()
                if await self._recover(call, sink, failure, history):
                    continue
                reply = (
                    failure.reply if isinstance(failure, Failed) and not sink.committed else None
                )
                break
        call.status = reply.status if reply else 200
        if status := call.notes.error_status or (call.status if call.status >= 400 else None):
            call.warnings["engine_error"] = {"status": status}
        await (sink.send(reply) if reply else sink.close())

    async def _attempt(
        self, call: Call, pool: Pool, sink: Sink, history: History | None
    ) -> Reply | None:
        while not self._cut_off:
            if pool.retired:
                raise model_removed(pool)
            asked = monotonic()
            try:
                lease = await pool.lease(job_of(call, history), call.route.utility)
            finally:
                call.queue_s += monotonic() - asked
            member = pool.members.get(lease.replica)
            if member is not None and not self._cut_off:
                attempt = Attempt(call, pool, member, lease, sink)
                return await attempt.run(self.settings.tokens.double_bos)
            pool.release(lease, Outcome())
        raise shutting_down()

    async def _recover(
        self, call: Call, sink: Sink, failure: UpstreamError, history: History
    ) -> bool:
        """True: try again. False: the reply is as whole as it will get. Else raises ApiError."""
        if self._cut_off:
            raise shutting_down()
        assert call.lease is not None
        what = f"Replica {call.lease.replica} {failure}."
        allowed = await self._retries.allow(call, failure, history, self.settings.retry)
        if sink.committed:
            return _may_resume(call, sink, what, allowed)
        if allowed and not isinstance(failure, NotHere):
            call.warnings.setdefault("retried", []).append(what)
        if not allowed and not isinstance(failure, Failed):
            raise ApiError(502, f"{what} Try again.", cause="replica_failed")
        return allowed


def job_of(call: Call, history: History | None = None) -> Job:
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
    )


def shutting_down() -> ApiError:
    message = "The gateway is shutting down. Send the request again."
    return ApiError(503, message, retry_after_s=1, cause="shutdown")


def model_removed(pool: Pool) -> ApiError:
    return ApiError(404, f"The model {pool.name} is no longer served.", cause="unknown_model")


def _read_prompts(call: Call) -> None:
    try:
        call.prompts = call.route.read(call.body.fields)
    except RecursionError:  # JSON that parsed can still be too deep to write out again.
        call.prompts = (UNREADABLE,)


def _may_resume(call: Call, sink: Sink, what: str, allowed: bool) -> bool:
    editor, fields, chat = call.editor, call.body.fields, call.route.chat
    if not isinstance(editor, CompletionEditor):
        what += f" A stream of {call.path} cannot be continued."
        raise ApiError(502, f"{what} Send the request again.", cause="replica_failed")
    reason = "it has media" if call.prompts[0].media else obstacle(fields, editor, chat=chat)
    if reason:
        what += f" The stream cannot be continued exactly, since {reason}."
    else:
        generated = editor.notes.output_count(range(1)) or 0
        if any(left <= 0 for left in tokens_left(fields, generated, chat=chat).values()):
            sink.write(editor.out_of_tokens())
            return False
    if reason or not allowed:
        raise ApiError(502, f"{what} Send the request again.", cause="replica_failed")
    call.warnings.setdefault("resumed", []).append(what)
    return True


async def _fail(call: Call, sink: Sink, error: ApiError) -> None:
    call.status = error.status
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

"""The first leg of a split request: a prefill replica computes the prompt for a decoder to pull.

Its decoder is reserved by then, so nothing waits between the legs, and the parameters serve once.
"""

import re
from contextlib import suppress
from math import inf
from time import monotonic
from typing import Any

from msgspec import Struct

from prefixgate.gateway.body import REMOVE
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.link.core_client import CoreClient
from prefixgate.gateway.link.messages import AttemptFailed, Grant, RetryVerdict, Unreachable
from prefixgate.gateway.records.record import without_input
from prefixgate.gateway.relay.editors.choose import new_editor
from prefixgate.gateway.relay.models.model import Model
from prefixgate.gateway.relay.progress import Progress
from prefixgate.gateway.relay.request import Request
from prefixgate.gateway.relay.upstream.chunks import ReplyState, Timings, read_as
from prefixgate.gateway.relay.upstream.endpoint import Endpoint
from prefixgate.gateway.relay.upstream.errors import (
    WORTH_RETRYING,
    Declined,
    ErrorReply,
    UpstreamError,
)
from prefixgate.gateway.relay.upstream.exchange import Exchange
from prefixgate.gateway.routes import Kind
from prefixgate.routing.disaggregation import first_leg
from prefixgate.routing.messages import Job, Outcome

_THEIR_LABEL = re.compile(rb"^x-session-id:.*\n", re.IGNORECASE | re.MULTILINE)

_ONE_TOKEN: dict[Kind, dict[str, Any]] = {
    Kind.CHAT: {"max_tokens": 1, "max_completion_tokens": REMOVE},
    Kind.COMPLETION: {"max_tokens": 1},
    Kind.MESSAGES: {"max_tokens": 1},
    Kind.RESPONSES: {"max_output_tokens": 1, "store": False},
    Kind.TOKENS: {},
}
_FOR_THE_DECODER = dict.fromkeys(("stream", "stream_options", "min_tokens"), REMOVE)
# With these the decoder needs all of the prompt's logits, or the two legs' prompts may differ.
_IN_ONE_PIECE = ("echo", "use_beam_search", "background", "previous_response_id", "prompt_embeds")
_USABLE = 5 / 6  # Of a lease. The rest is for a decoder to notice that a request was given up.
_LONG_OUTPUT_TOKENS = 8192  # This is assumed of a request that sets no limit.
_SLOWDOWN = 3  # How much slower than usual a healthy decoder may be.


def headers_for(request: Request, grant: Grant) -> bytes:
    """Return the headers for an engine. It copies the lease's label into its KV events."""
    headers = request.headers
    if grant.rank is not None:
        headers += b"X-data-parallel-rank: %d\r\n" % grant.rank
    if not grant.label:
        return headers
    if request.session is not None:
        headers = _THEIR_LABEL.sub(b"", headers)
    return b"%bX-Session-ID: %b\r\n" % (headers, grant.label.encode())


def outcome_of(reply_state: ReplyState, completed: bool, *, one_prompt: bool = True) -> Outcome:
    timings = reply_state.timings or Timings()
    return Outcome(
        completed=completed,
        prefilled=completed or bool(reply_state.prompt_ids),
        prompt_tokens=reply_state.prompt_tokens if one_prompt else None,
        cached_tokens=reply_state.cached_tokens if one_prompt else None,
        output_tokens=reply_state.output_tokens,
        engine_queue_s=_seconds(timings.queue_time_ms),
        engine_first_token_s=_seconds(timings.time_to_first_token_ms),
        engine_per_token_s=_seconds(timings.mean_itl_ms),
    )


def _seconds(milliseconds: float | None) -> float | None:
    return None if milliseconds is None else milliseconds / 1000


class Unsplit(UpstreamError):
    """The request must be placed again. Nothing has reached the client.

    A `reason` goes into the record, and means that the request is not split again, unless it never
    reached the `prefiller` that is named. One that did reach it may be what killed it.
    """

    def __init__(
        self, reason: str = "", *, prefiller: str | None = None, distrusts_cache: bool = False
    ) -> None:
        super().__init__(reason)
        self.reason, self.prefiller = reason, prefiller
        self.may_split_again = not reason or prefiller is not None
        self.distrusts_cache = distrusts_cache  # The decoder may have cached wrong blocks.


class _Handover(Struct):
    kv_transfer_params: dict[str, Any]


def prefillers_for(progress: Progress, model: Model) -> frozenset[str]:
    """Return the prefill replicas that could compute the request's prompt now."""
    if not _can_split(progress):
        return frozenset()
    name = model.engine_name(progress.adapter)
    if name is None and progress.only is not None:
        name = progress.request.body.fields.get("model")
    return frozenset(
        id_
        for id_, endpoint in model.prefillers.items()
        if endpoint.replica.routable
        if name is None or any(entry.get("id") == name for entry in endpoint.replica.served)
    )


def _can_split(progress: Progress) -> bool:
    fields, kind = progress.request.body.fields, progress.request.route.kind
    sampling = fields.get("sampling_params", {}) if kind is Kind.TOKENS else fields
    several = len(progress.prompts) * progress.n > 1
    if kind not in _ONE_TOKEN or not isinstance(sampling, dict) or several:
        return False
    tools = fields.get("tools") if kind is Kind.RESPONSES else None
    # The engine would use the parameters again after each call of a tool that it runs itself.
    runs_tools = isinstance(tools, list) and not all(
        isinstance(tool, dict) and tool.get("type") == "function" for tool in tools
    )
    return not (
        runs_tools
        or any(map(fields.get, _IN_ONE_PIECE))
        or sampling.get("prompt_logprobs") is not None
        or sampling.get("truncate_prompt_tokens") == -1
        or fields.get("truncation") == "auto"
    )


class PrefillLeg:
    """Has the prompt computed, and then watches the time that the decoder has to pull it."""

    def __init__(self, progress: Progress, model: Model, core: CoreClient) -> None:
        self.endpoint: Endpoint | None = None  # It is set while the prefill replica computes.
        self.grant: Grant | None = None  # It is set once the prompt is ready to be pulled.
        self.emptied_at: float | None = None
        self.queue_s = self.began = 0.0
        self.handed_at = inf
        self.pull_s: float | None = None
        self._progress, self._model, self._core = progress, model, core
        self._editor = new_editor(progress)
        self._exchange: Exchange | None = None
        self._seen_open = [0.0, 0.0]  # The last two times at which its reply had not come.
        self._expires_at = inf
        self._excused_at = 0.0

    async def run(self, job: Job, decoder: Endpoint) -> dict[str, Any]:
        """Return the field that the decoder's request needs. Raises Unsplit."""
        grant = await self._lease(job)
        self.began, completed = monotonic(), False
        try:
            if (endpoint := self._model.prefillers.get(grant.replica)) is None:
                raise Unsplit
            replica = endpoint.replica
            try:
                params = await self._compute(endpoint, grant)
                completed = True
            except UpstreamError as error:
                if self._model.has_aborted(since=self.began):  # With no token, it waits its turn.
                    raise Unsplit from None
                await self._report(replica.id, replica.generation, error)
                unreached = error.retryable and not error.delivered and error.reply is None
                prefiller = replica.id if unreached else None
                raise Unsplit(error.at(replica.id), prefiller=prefiller) from None
        finally:
            self.endpoint = self._exchange = None
            self._core.release(grant.id, outcome_of(self._editor.reply_state, completed))
        self.handed_at = monotonic()
        if params.get("remote_blocks_expiry_time") is None:  # Else the decoder minds the lease.
            self._expires_at = self._finished_at(self.began) + _USABLE * self._lease_s
        if replica.weights != decoder.replica.weights:
            raise Unsplit(Declined("It had other weights than the decoder has.").at(replica.id))
        if self._expired(self.handed_at):
            raise Unsplit(Declined("Its reply came too late to be used.").at(replica.id))
        self.grant, self.emptied_at = grant, replica.emptied_at
        return {"kv_transfer_params": self._own_params | params}

    def abandon(self, error: UpstreamError) -> None:
        if self._exchange:
            self._exchange.abandon(error)

    def overdue(self, now: float, stall_s: float, *, excused: bool) -> Unsplit | None:
        """Return the reason to give the decoder up, if there is one. Call it about once a second.

        A pull can hang without failing. By the end of the lease the blocks are gone, so a decoder
        that is still silent `stall_s` later is not waited for. A whole reply shows no first token,
        so it also gets ample time for all of its output.
        """
        if self._expired(now):
            return _too_late()
        if excused:
            self._excused_at = now
        request, patience_s = self._progress.request, self._lease_s + stall_s
        if request.body.fields.get("stream") is not True:
            tokens = request.max_output or _LONG_OUTPUT_TOKENS
            patience_s += _SLOWDOWN * tokens * self._model.pace.token_s
        if self.pull_s is None and now - max(self.handed_at, self._excused_at) > patience_s:
            return Unsplit(f"The decoder showed no token within {patience_s:.0f} s of the prefill.")
        return None

    def pulled(self, now: float) -> None:
        """The decoder has shown its first token."""
        self.pull_s = now - self.handed_at
        if now < self._expires_at:
            self._expires_at = inf

    def vet(self, theirs: ReplyState) -> None:
        """Check the decoder's reply before the client gets any of it. Raises Unsplit."""
        ours = self._editor.reply_state
        if self._expired(monotonic()):
            raise _too_late()
        if ours.prompt_ids and theirs.prompt_ids and ours.prompt_ids != theirs.prompt_ids:
            reason = "The prefill replica and the decoder made different prompts from the request."
            raise Unsplit(reason, distrusts_cache=True)

    async def _lease(self, job: Job) -> Grant:
        asked = monotonic()
        try:
            able = job.prefillers & prefillers_for(self._progress, self._model)
            return await self._core.lease(
                self._model.name, first_leg(job, able), self._digest, None
            )
        except ApiError as error:
            raise Unsplit(f"No prefill replica took it: {error.message}") from None
        finally:
            self.queue_s = monotonic() - asked

    def _expired(self, now: float) -> bool:
        """Whether the decoder may have read blocks that were no longer this prompt's.

        Before vLLM 0.35 it does so without complaint.
        """
        self._seen_open = [self._seen_open[1], now]
        return now >= self._expires_at

    @property
    def _digest(self) -> int:
        return self._progress.keys.digest if self._progress.keys else 0

    @property
    def _own_params(self) -> dict[str, Any]:
        """The BOS guard may have put the prompt's ids here, which both legs must then use."""
        params = self._progress.request.body.fields.get("kv_transfer_params")
        return params if isinstance(params, dict) else {}

    @property
    def _lease_s(self) -> float:
        return self._model.settings.prefill.lease_s if self._model.settings.prefill else 0

    def _finished_at(self, began: float) -> float:
        """Return the earliest time at which the prefill can have ended and its lease begun."""
        at, timings = max(began, self._seen_open[0]), self._editor.reply_state.timings
        if timings and timings.time_to_first_token_ms is not None:
            at = began + ((timings.queue_time_ms or 0) + timings.time_to_first_token_ms) / 1000
        return at

    async def _compute(self, endpoint: Endpoint, grant: Grant) -> dict[str, Any]:
        request = self._progress.request
        changes = _ONE_TOKEN[request.route.kind] | _FOR_THE_DECODER | endpoint.naming(request.body)
        changes["kv_transfer_params"] = self._own_params | {"do_remote_decode": True}
        if request.route.returns_ids:
            changes["return_token_ids"] = True
        if request.route.kind is Kind.TOKENS:
            sampling = request.body.fields.get("sampling_params", {})
            changes["sampling_params"] = sampling | {"max_tokens": 1, "min_tokens": 0}
        body = request.body.encode(changes)
        head = endpoint.connections.head(
            "POST", request.route.path, len(body), headers_for(request, grant)
        )
        self.endpoint, self._exchange = endpoint, Exchange(endpoint.connections)
        reply = await self._exchange.run(head, body)
        if reply.status != 200:
            raise ErrorReply(reply, blames=reply.status in WORTH_RETRYING)
        self._editor.whole(reply.body)
        handover = read_as(_Handover, reply.body)
        if not (handover and handover.kv_transfer_params.get("do_remote_prefill")):
            raise ErrorReply(reply._replace(body=b"no `kv_transfer_params`; it needs a connector"))
        return handover.kv_transfer_params

    async def _report(self, replica: str, generation: int, error: UpstreamError) -> None:
        """Have the core check the replica. Whatever its verdict, a decoder comes next."""
        if error.lost and not error.delivered:
            self._core.send(Unreachable(replica, generation))
        elif error.delivered and error.blames:
            failure = AttemptFailed(
                replica=replica,
                generation=generation,
                digest=self._digest,
                request_id=self._progress.request.request_id,
                lost=error.lost,
                answered=error.reply is not None,
                deliveries=1,
                untried=list(self._model.endpoints),
                incidents=[],
                cause=without_input(str(error)) or "",
            )
            with suppress(ApiError):
                await self._core.ask(failure, RetryVerdict)


def _too_late() -> Unsplit:
    reason = "The decoder showed no token within the lease on the prompt's blocks."
    return Unsplit(reason, distrusts_cache=True)

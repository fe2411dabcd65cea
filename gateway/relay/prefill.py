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
from prefixgate.gateway.relay.models.model import Model
from prefixgate.gateway.relay.request import Call
from prefixgate.gateway.relay.upstream.chunks import ReplyState, Timings, read_as
from prefixgate.gateway.relay.upstream.editor import Editor
from prefixgate.gateway.relay.upstream.endpoint import Endpoint
from prefixgate.gateway.relay.upstream.errors import WORTH_RETRYING, ErrorReply, UpstreamError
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


# What both legs of a request have in common: their headers, and what the core hears of them.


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


class Unsplit(Exception):
    """The request must be placed again. Nothing has reached the client."""


class _Handover(Struct):
    kv_transfer_params: dict[str, Any]


def prefillers_for(call: Call, model: Model) -> frozenset[str]:
    """The prefill replicas that could compute its prompt now."""
    if call.unsplit or not _can_split(call):
        return frozenset()
    name = call.body.fields.get("model") if call.only is not None or call.adapter else None
    return frozenset(
        id_
        for id_, endpoint in model.prefillers.items()
        if endpoint.replica.routable and id_ not in call.failed_prefillers
        if name is None or any(entry.get("id") == name for entry in endpoint.replica.served)
    )


def _can_split(call: Call) -> bool:
    fields, kind = call.body.fields, call.route.kind
    sampling = fields.get("sampling_params", {}) if kind is Kind.TOKENS else fields
    if kind not in _ONE_TOKEN or not isinstance(sampling, dict) or len(call.prompts) * call.n > 1:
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
    def __init__(self, call: Call, model: Model, core: CoreClient, editor: Editor) -> None:
        """`editor` is a new one of the route's kind, which reads this leg's reply."""
        self.endpoint: Endpoint | None = None  # While it computes.
        self.pull_s: float | None = None
        self._call, self._model, self._core, self._editor = call, model, core, editor
        self._exchange: Exchange | None = None
        self._seen_open = [0.0, 0.0]  # The last two times at which its reply had not come.
        self._handed_at = self._expires_at = inf

    async def run(self, job: Job, decoder: Endpoint) -> tuple[Grant, dict[str, Any]]:
        """Its grant, and the field that the decoder's request needs. Raises Unsplit."""
        call, asked = self._call, monotonic()
        try:
            leg = first_leg(job, prefillers_for(call, self._model))
            grant = await self._core.lease(self._model.name, leg, call.digest, None)
        except ApiError as error:
            raise self._give_up(f"No prefill replica took it: {error.message}") from None
        finally:
            call.queue_s += monotonic() - asked
        began, completed = monotonic(), False
        try:
            if (endpoint := self._model.prefillers.get(grant.replica)) is None:
                raise Unsplit
            replica = endpoint.replica
            try:
                params = await self._compute(endpoint, grant)
                completed = True
            except UpstreamError as error:
                if self._model.has_aborted(since=began):  # With no token, it waits its turn.
                    raise Unsplit from None
                await self._report(replica.id, replica.generation, error)
                raise self._give_up(f"Replica {replica.id} {error}.", replica.id, error) from None
        finally:
            self.endpoint = self._exchange = None
            self._core.release(grant.id, outcome_of(self._editor.reply_state, completed))
        self._handed_at = monotonic()
        call.prefill_s = self._handed_at - began
        if params.get("remote_blocks_expiry_time") is None:  # Else the decoder minds the lease.
            self._expires_at = self._finished_at(began) + _USABLE * self._lease_s
        if replica.weights != decoder.replica.weights:
            raise self._give_up(f"Replica {replica.id} had other weights than the decoder has.")
        if self.expired(self._handed_at):
            raise self._give_up(f"The reply of replica {grant.replica} came too late to be used.")
        call.sent_s, call.emptied_at = began - call.arrived, replica.emptied_at
        return grant, {"kv_transfer_params": params}

    def abandon(self, error: UpstreamError) -> None:
        if self._exchange:
            self._exchange.abandon(error)

    def expired(self, now: float) -> bool:
        """Whether the decoder may have read blocks that were no longer this prompt's.

        Before vLLM 0.35 it does so without complaint. To be called every second or so.
        """
        self._seen_open = [self._seen_open[1], now]
        return now >= self._expires_at

    def pulled(self, now: float) -> None:
        """The decoder has shown its first token."""
        self.pull_s = now - self._handed_at
        if now < self._expires_at:
            self._expires_at = inf

    def vet(self, theirs: ReplyState) -> None:
        """Before the client gets any of the decoder's reply. Raises Unsplit."""
        ours = self._editor.reply_state
        if self.expired(monotonic()):
            raise self.too_late()
        if ours.prompt_ids and theirs.prompt_ids and ours.prompt_ids != theirs.prompt_ids:
            self._call.distrusts_cache = True
            raise self._give_up("The prefill replica and the decoder made different prompts of it.")

    def too_late(self) -> Unsplit:
        self._call.distrusts_cache = True
        return self._give_up("The decoder showed no token within the lease on the prompt's blocks.")

    def refused(self, error: UpstreamError) -> Unsplit:
        """The decoder's error may come of the transfer, so it is not held against it."""
        return self._give_up(f"The decoder {error}.")

    @property
    def _lease_s(self) -> float:
        return self._model.settings.prefill.lease_s if self._model.settings.prefill else 0

    def _finished_at(self, began: float) -> float:
        """At the earliest, though its reply or this process may have been held up since."""
        at, timings = max(began, self._seen_open[0]), self._editor.reply_state.timings
        if timings and timings.time_to_first_token_ms is not None:
            at = began + ((timings.queue_time_ms or 0) + timings.time_to_first_token_ms) / 1000
        return at

    async def _compute(self, endpoint: Endpoint, grant: Grant) -> dict[str, Any]:
        call = self._call
        changes = _ONE_TOKEN[call.route.kind] | _FOR_THE_DECODER | endpoint.naming(call.body)
        changes["kv_transfer_params"] = {"do_remote_decode": True}
        if call.route.returns_ids:
            changes["return_token_ids"] = True
        if call.route.kind is Kind.TOKENS:
            sampling = call.body.fields.get("sampling_params", {})
            changes["sampling_params"] = sampling | {"max_tokens": 1, "min_tokens": 0}
        body = call.body.encode(changes)
        head = endpoint.connections.head(
            "POST", call.route.path, len(body), headers_for(call, grant)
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
        """So that the core checks the replica. Whatever its verdict, a decoder comes next."""
        call, decoders = self._call, list(self._model.endpoints)
        if error.lost and not error.delivered:
            self._core.send(Unreachable(replica, generation))
        elif error.delivered and error.blames:
            facts = call.digest, call.request_id, error.lost, error.reply is not None
            with suppress(ApiError):
                await self._core.ask(
                    AttemptFailed(replica, generation, *facts, 1, decoders, []), RetryVerdict
                )

    def _give_up(self, why: str, replica: str = "", error: UpstreamError | None = None) -> Unsplit:
        """Only a request that never reached a prefill replica tries another: it may kill them."""
        call = self._call
        if error and error.retryable and not error.delivered and error.reply is None:
            call.failed_prefillers |= {replica}
        else:
            call.unsplit = True
        call.warnings.setdefault("prefill_failed", []).append(why)
        return Unsplit()

"""Ends requests that someone has asked to abort, each with the output that it has so far."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import starmap
from typing import Any, Protocol

from prefixgate.gateway.body import dumps
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.relay.editors.completion import CompletionEditor
from prefixgate.gateway.relay.progress import Progress
from prefixgate.gateway.relay.request import Request
from prefixgate.gateway.relay.upstream.endpoint import Endpoint
from prefixgate.gateway.relay.upstream.errors import JSON_TYPE, Reply, UpstreamError
from prefixgate.gateway.relay.upstream.exchange import Sink, fetch
from prefixgate.gateway.relay.upstream.sse import ABORTED_MARK, DONE, EVENTS_TYPE, event_of, mark_of
from prefixgate.gateway.routes import ABORT_REQUESTS, Kind

_Json = dict[str, Any]

_ASKING_S = 5
_SHUTDOWN_S = 0.3  # An engine that aborts because it is shutting down stops answering by then.
_MAX_EMPTY_CHOICES = 16_384  # This is vLLM's default limit on `n`.
# What vLLM puts before a request's id. It also puts a prompt's number after that of a completion.
_PREFIXES = {Kind.CHAT: "chatcmpl-", Kind.COMPLETION: "cmpl-", Kind.TOKENS: "generate-tokens-"}
_ENGINE_ID = re.compile(r"(?:chatcmpl|cmpl|generate-tokens)-((.*?)(?:-\d+)?)", re.DOTALL)


class RequestAborted(Exception):
    """The request must end now, as aborted, and its engine has given no proper ending."""


def named_by(ids: Iterable[str]) -> set[str]:
    """Return the request ids that these may stand for, as a reply's or an engine's id does."""
    names = set(ids)
    matches = filter(None, map(_ENGINE_ID.fullmatch, names))
    return names.union(*(match.groups() for match in matches))


def ids_of(request: Request) -> set[str]:
    """Return the ids by which its client knows a request."""
    own = request.body.fields.get("request_id")
    return {request.request_id, own} if isinstance(own, str) else {request.request_id}


def engine_ids(progress: Progress) -> list[str]:
    """Return the ids by which the engine can abort the request, if it has a way to."""
    request = progress.request
    prefix = _PREFIXES.get(request.route.kind)
    if prefix is None or (progress.target and progress.target.model.openai):
        return []
    name = prefix + _name_at_engine(request)
    if request.route.kind is not Kind.COMPLETION:
        return [name]
    return [f"{name}-{index}" for index in range(len(progress.prompts))]


def _name_at_engine(request: Request) -> str:
    own = request.body.fields.get("request_id")
    sent_as_header = b"X-Request-Id: " in request.headers
    return own if isinstance(own, str) and not sent_as_header else request.request_id


class Abortable(Protocol):
    """What is needed of an attempt to abort it."""

    endpoint: Endpoint

    def abort(self, *, at_engine: bool) -> list[str]: ...


async def abort_attempts(attempts: Iterable[Abortable], *, at_engines: bool) -> None:
    """Abort them, with one call to each engine that must return partial replies."""
    waiting = defaultdict[Endpoint, dict[Abortable, list[str]]](dict)
    for attempt in attempts:
        if ids := attempt.abort(at_engine=at_engines):
            waiting[attempt.endpoint][attempt] = ids
    await asyncio.gather(*starmap(_abort_at_engine, waiting.items()))


async def _abort_at_engine(endpoint: Endpoint, attempts: dict[Abortable, list[str]]) -> None:
    body = dumps({"request_ids": [id_ for ids in attempts.values() for id_ in ids]})
    for path in (ABORT_REQUESTS, "/abort_requests"):
        with suppress(UpstreamError):
            if (await endpoint.call(path, body, _ASKING_S)).status == 200:
                return
    for attempt in attempts:
        attempt.abort(at_engine=False)


async def was_told_to_abort(endpoint: Endpoint) -> bool:
    """Whether an engine that has aborted a request did so on someone else's order.

    vLLM has only one other reason, which is that it is shutting down.
    """
    # A paused engine was told to. So was one that still answers after a shutdown would have ended.
    for wait_s in (0, _SHUTDOWN_S):
        await asyncio.sleep(wait_s)
        try:
            reply = await fetch(endpoint.connections, "/is_paused", None, _ASKING_S)
        except (UpstreamError, TimeoutError):
            return False
        if reply.status != 200 or b"true" in reply.body:
            return reply.status == 200
    return True


async def end_as_aborted(progress: Progress, sink: Sink) -> Reply | None:
    """End the stream that has begun, or give a reply with no output. Raises ApiError.

    A whole reply is returned, and a stream is written to the sink.
    """
    editor, request = progress.editor, progress.request
    assert editor is not None
    if sink.committed:
        if not isinstance(editor, CompletionEditor):
            raise _aborted()
        editor.carry_on()
        editor.expect_abort()
        sink.write(editor.feed(editor.aborted_ending()) + editor.close())
    else:
        streams = request.body.fields.get("stream") is True
        body = _empty_reply(progress, streams=streams)
        editor.aborted, editor.reply_state.finish_reasons[0] = True, "abort"
        if not streams:
            return Reply(200, [JSON_TYPE, ABORTED_MARK], dumps(body))
        await sink.open([EVENTS_TYPE, ABORTED_MARK])
        sink.write(b"".join(_as_events(request.route.kind, body)))
    sink.write(mark_of(ABORTED_MARK))
    return None


def _aborted() -> ApiError:
    return ApiError(409, "The request was aborted.", cause="aborted")


def _empty_reply(progress: Progress, *, streams: bool) -> _Json:
    request, kind = progress.request, progress.request.route.kind
    name, created = _name_at_engine(request), int(request.wall_time)
    model = progress.adapter or progress.model
    no_usage = {"input_tokens": 0, "output_tokens": 0}
    if kind is Kind.MESSAGES:
        message: _Json = {
            "type": "message",
            "role": "assistant",
            "content": [],
            "stop_reason": None,
        }
        return {"id": f"chatcmpl-{name}", **message, "model": model, "usage": no_usage}
    if kind is Kind.RESPONSES:
        response: _Json = {
            "object": "response",
            "status": "incomplete",
            "output": [],
            "usage": None,
        }
        return {"id": f"resp_{name}", "created_at": created, "model": model, **response}
    count = len(progress.prompts) * progress.n  # No engine has checked it, so it may be billions.
    if kind not in _PREFIXES or count > _MAX_EMPTY_CHOICES:
        raise _aborted()
    choice = {**_empty_output(request, streams=streams), "finish_reason": "abort"}
    choices = [{"index": index, **choice} for index in range(count)]
    head = {"request_id" if kind is Kind.TOKENS else "id": _PREFIXES[kind] + name}
    if kind is Kind.CHAT:
        head["object"] = "chat.completion.chunk" if streams else "chat.completion"
    elif kind is Kind.COMPLETION:
        head["object"] = "text_completion"
    else:
        head["output_mode"] = request.body.fields.get("output_mode", "tokens")
    usage = None if streams else {"prompt_tokens": 0, "total_tokens": 0, "completion_tokens": 0}
    return {**head, "created": created, "model": model, "choices": choices, "usage": usage}


def _empty_output(request: Request, *, streams: bool) -> _Json:
    """Trainers index into the ids and the logprobs, so those that were asked for are not null."""
    asked, kind = request.sampling, request.route.kind
    output: _Json = {}
    logprobs: _Json = {"content": []}
    if kind is Kind.CHAT:
        output["delta" if streams else "message"] = {"role": "assistant", "content": ""}
    elif kind is Kind.COMPLETION:
        output["text"] = ""
        logprobs = {
            name: [] for name in ("text_offset", "token_logprobs", "tokens", "top_logprobs")
        }
    else:
        output["sampling_mask"] = None
        if request.body.fields.get("output_mode") == "text":
            output["text"] = ""
    wants_logprobs = asked.get("logprobs") is not None and asked["logprobs"] is not False
    wants_ids = kind is Kind.TOKENS or asked.get("return_token_ids")
    return output | {
        "logprobs": logprobs if wants_logprobs else None,
        "stop_reason": None,
        "token_ids": [] if wants_ids else None,
    }


def _as_events(kind: Kind, body: _Json) -> Sequence[bytes]:
    events: list[_Json]
    if kind is Kind.MESSAGES:
        events = [{"type": "message_start", "message": body}, {"type": "message_stop"}]
    elif kind is Kind.RESPONSES:
        events = [
            {"type": f"response.{name}", "response": body, "sequence_number": number}
            for number, name in enumerate(("created", "incomplete"))
        ]
    else:
        chunks = ({**body, "choices": [choice]} for choice in body["choices"])
        return [*(event_of(dumps(chunk)) for chunk in chunks), DONE]
    return [b"event: %b\n%b" % (each["type"].encode(), event_of(dumps(each))) for each in events]

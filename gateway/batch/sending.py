"""Takes one request of a batch through the pipeline, and turns its reply into a result."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from time import time

import msgspec

from prefixgate.gateway.api import guards
from prefixgate.gateway.batch.backlog import Stored
from prefixgate.gateway.batch.results import Failure, Response
from prefixgate.gateway.body import Body
from prefixgate.gateway.call import Call
from prefixgate.gateway.errors import ApiError, message_in
from prefixgate.gateway.pipeline.pipeline import Pipeline
from prefixgate.gateway.relay.failures import Headers, Reply

_MAX_MESSAGE = 500
_SHORTEST_PAUSE_S = 0.1
_RAW = msgspec.json.Decoder(msgspec.Raw)


class _Collector:
    """A sink that keeps the reply. Nothing reaches the file midway, so a retry is always free."""

    committed = False

    def __init__(self) -> None:
        self.status = 200
        self.headers: Headers = []
        self.body = bytearray()

    async def send(self, reply: Reply) -> None:
        self.status, self.headers, self.body = reply.status, reply.headers, bytearray(reply.body)

    async def open(self, headers: Headers) -> None:
        self.body.clear()

    def write(self, data: bytes) -> None:
        self.body += data

    async def drain(self) -> None:
        pass

    async def close(self) -> None:
        pass


async def send(
    pipeline: Pipeline,
    request: Stored,
    lane: str | None,
    may_wait: Callable[[float], bool] = lambda pause_s: False,
) -> tuple[Call, Response, Failure | None]:
    """A busy server is asked again after its `Retry-After`, while `may_wait` allows."""
    while True:
        call, sink = await _send_once(pipeline, request, lane)
        busy = sink.status in (429, 503) and "engine_error" in call.warnings
        pause_s = _retry_after_s(sink.headers) if busy else None
        if pause_s is None or not may_wait(pause_s := max(_SHORTEST_PAUSE_S, pause_s)):
            return call, *_read(call.request_id, sink.status, sink.body.decode(errors="replace"))
        await asyncio.sleep(pause_s)


async def _send_once(
    pipeline: Pipeline, request: Stored, lane: str | None
) -> tuple[Call, _Collector]:
    route, id_ = request.route, os.urandom(8).hex()
    call = Call(route, route.path, id_, planned=lane, custom_id=request.custom_id)
    sink = _Collector()
    try:
        call.body = Body(request.body)
        _vet(call)
    except ApiError as error:
        await pipeline.refuse(call, sink, error)
    else:
        await pipeline.serve(call, sink)
    return call, sink


def _retry_after_s(headers: Headers) -> float | None:
    value = next((value for name, value in headers if name.lower() == "retry-after"), "")
    with suppress(ValueError):
        return float(value)
    with suppress(ValueError):
        return parsedate_to_datetime(value).timestamp() - time()
    return None


def _vet(call: Call) -> None:
    guards.refuse_too_many_prompts(call.body.fields)
    guards.refuse_internals(call.body.fields)
    call.priority = guards.priority_of(call.body, {}, None)
    # The engine names its reply after this header, in preference to the body's field.
    if "request_id" not in call.body.fields:
        call.headers = b"X-Request-Id: %b\r\n" % call.request_id.encode()


def _read(request_id: str, status: int, text: str) -> tuple[Response, Failure | None]:
    try:
        # In valid JSON a line break is only ever space between values.
        body = msgspec.Raw(bytes(_RAW.decode(text)).translate(None, b"\r\n"))
    except (ValueError, RecursionError):
        message = f"The reply, with status {status}, is not JSON: {text[:_MAX_MESSAGE]}"
        return Response(status, request_id, text), Failure("invalid_response", message)
    response = Response(status, request_id, body)
    if status == 200:
        return response, None
    code = "request_refused" if 400 <= status < 500 else "server_error"
    return response, Failure(code, f"{message_in(text.encode())[:_MAX_MESSAGE]} (status {status})")

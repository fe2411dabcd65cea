"""Gives one line of a batch to the relay's handler, and turns its reply into a result."""

import os
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from time import time

import msgspec
from msgspec.structs import replace

from prefixgate.gateway.batch.backlog import StoredLine
from prefixgate.gateway.batch.results import BatchFailure, BatchResponse
from prefixgate.gateway.body import Body
from prefixgate.gateway.errors import ApiError, message_in
from prefixgate.gateway.relay import guards
from prefixgate.gateway.relay.handler import RequestHandler
from prefixgate.gateway.relay.progress import Progress
from prefixgate.gateway.relay.request import Request
from prefixgate.gateway.relay.upstream.errors import Headers, Reply
from prefixgate.gateway.routes import Kind

_MAX_MESSAGE = 500
_RAW = msgspec.json.Decoder(msgspec.Raw)


class Collector:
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


async def send_once(
    handler: RequestHandler,
    line: StoredLine,
    lane: str | None,
    vet: Callable[[Request], Request],
    on_begin: Callable[[Progress], None] = lambda progress: None,
) -> tuple[Progress, Collector]:
    """`vet` applies the guards. If it raises ApiError, that is the reply."""
    request = Request(
        route=line.route,
        path=line.route.path,
        request_id=os.urandom(8).hex(),
        planned=lane,
        custom_id=line.custom_id,
    )
    sink, refusal = Collector(), None
    try:
        request = replace(request, body=Body(line.body))
        guards.refuse_too_many_prompts(request.body.fields)
        if line.route.kind is Kind.BATCH:
            guards.refuse_too_many_chats(request.body.fields)
        request = vet(request)
    except ApiError as error:
        refusal = error
    on_begin(progress := Progress(request))
    await handler.serve(progress, sink, refusal)
    return progress, sink


def result_of(progress: Progress, sink: Collector) -> tuple[BatchResponse, BatchFailure | None]:
    text = sink.body.decode(errors="replace")
    response, failure = _read(progress.request.request_id, sink.status, text)
    if failure is None and progress.editor and progress.editor.aborted:
        failure = BatchFailure("aborted", "A pause aborted the request, so its reply is partial.")
    return response, failure


def retry_after_s(headers: Headers) -> float | None:
    value = next((value for name, value in headers if name.lower() == "retry-after"), "")
    with suppress(ValueError):
        return float(value)
    with suppress(ValueError):
        return parsedate_to_datetime(value).timestamp() - time()
    return None


def _read(request_id: str, status: int, text: str) -> tuple[BatchResponse, BatchFailure | None]:
    try:
        # In valid JSON a line break is only ever space between values.
        body = msgspec.Raw(bytes(_RAW.decode(text)).translate(None, b"\r\n"))
    except (ValueError, RecursionError):
        message = f"The reply, with status {status}, is not JSON: {text[:_MAX_MESSAGE]}"
        return BatchResponse(status, request_id, text), BatchFailure("invalid_response", message)
    response = BatchResponse(status, request_id, body)
    if status == 200:
        return response, None
    code = "request_refused" if 400 <= status < 500 else "server_error"
    return response, BatchFailure(
        code, f"{message_in(text.encode())[:_MAX_MESSAGE]} (status {status})"
    )

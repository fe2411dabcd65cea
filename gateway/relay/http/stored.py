"""Requests that only read from a replica or tell it to stop: stored responses, and the version."""

import asyncio
import re
from contextlib import suppress

from aiohttp import web

from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.relay.editors.responses import ResponsesEditor
from prefixgate.gateway.relay.relay import Relay
from prefixgate.gateway.relay.response_owners import no_such_response
from prefixgate.gateway.relay.upstream.adapters import UnmarkingSink
from prefixgate.gateway.relay.upstream.chunks import ReplyState
from prefixgate.gateway.relay.upstream.errors import Broken, Headers, Reply, UpstreamError
from prefixgate.gateway.relay.upstream.exchange import Sink, StreamingExchange, fetch

# An id starts with a letter or digit, so the path cannot step out of /v1/responses.
STORED_PATH = re.compile(
    r"/v1/responses/(?P<id>(?!render\b)\w[\w.:-]*)(?P<cancel>/cancel)?", re.ASCII
)
_VERSION_S = 5


class _Unwatched:
    def __init__(self, replica: str) -> None:
        self._replica = replica

    def first_event(self) -> None:
        """No lease is held, so there is no one to tell."""

    def reply_headers(self) -> Headers:
        return [("x-prefixgate-replica", self._replica)]


async def relay_stored(
    relay: Relay, request: web.BaseRequest, id_: str, tenant: str | None, sink: Sink
) -> None:
    """Asks the replica that made it, or else each in turn: the core may have forgotten."""
    holder = await relay.handler.owners.holder_of(id_, tenant)
    endpoints = [endpoint for endpoint in relay.models.endpoints() if endpoint.replica.url]
    endpoints.sort(key=lambda each: (each.replica.id != holder, not each.replica.routable))
    unreachable, sink = None, UnmarkingSink(sink)
    for endpoint in endpoints:
        editor, watcher = ResponsesEditor(), _Unwatched(endpoint.replica.id)
        exchange = StreamingExchange(endpoint.connections, editor, sink, watcher)
        try:
            head = endpoint.connections.head(request.method, request.rel_url.raw_path_qs, 0)
            reply = await _unless_silent(
                exchange, head, editor.reply_state, relay.settings.health.stall_s
            )
        except UpstreamError as failure:
            error = ApiError(502, f"{failure.at(endpoint.replica.id)} Try again.")
            if sink.committed:
                sink.write(editor.fail(error))
                return
            unreachable = error if endpoint.replica.routable else unreachable
            continue
        if exchange.streamed:
            return
        if reply.status != 404:
            await sink.send(reply._replace(headers=reply.headers + watcher.reply_headers()))
            return
    raise unreachable or no_such_response(id_)


async def relay_version(relay: Relay, sink: Sink) -> None:
    for endpoint in relay.models.endpoints():
        if endpoint.replica.routable:
            with suppress(UpstreamError, TimeoutError):
                return await sink.send(
                    await fetch(endpoint.connections, "/version", None, _VERSION_S)
                )
    raise ApiError(503, "No replica can tell its version. Try again later.", retry_after_s=2)


async def _unless_silent(
    exchange: StreamingExchange, head: bytes, reply_state: ReplyState, stall_s: float
) -> Reply:
    reading, events = asyncio.create_task(exchange.run(head, b"")), 0
    try:
        while not (await asyncio.wait([reading], timeout=stall_s))[0]:
            if reply_state.events == events and (exchange.expects_events or not events):
                raise Broken(f"The engine sent nothing for {stall_s:g} s.")
            events = reply_state.events
        return reading.result()
    finally:
        reading.cancel()

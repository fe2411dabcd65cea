"""The main port's handler. Only the routes named here exist; nothing else reaches an engine."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from aiohttp import web
from msgspec.structs import replace
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from prefixgate.config.server import is_loopback
from prefixgate.gateway.api import guards
from prefixgate.gateway.api.access import Client, Keyring
from prefixgate.gateway.api.cors import cors_headers
from prefixgate.gateway.api.generate.request import read_request
from prefixgate.gateway.api.generate.serve import generate
from prefixgate.gateway.api.http_sink import HttpSink
from prefixgate.gateway.api.intake import Intake, check_size, headers_to_send_on, request_id_of
from prefixgate.gateway.api.plain.connection import PlainConnection
from prefixgate.gateway.api.plain.head import Head
from prefixgate.gateway.api.plain.sink import PlainSink
from prefixgate.gateway.api.stored import STORED_PATH, relay_stored
from prefixgate.gateway.app import Gateway
from prefixgate.gateway.body import Body, dumps
from prefixgate.gateway.errors import ApiError, quoted
from prefixgate.gateway.pipeline.call import Call
from prefixgate.gateway.pipeline.pipeline import CLIENT_LEFT, shutting_down
from prefixgate.gateway.pipeline.routes import COMPLETIONS, ROUTES, speaks_anthropic
from prefixgate.gateway.relay.failures import JSON_TYPE, Headers, Reply

if TYPE_CHECKING:
    from prefixgate.gateway.tracing.spans import Trace

_METRICS_TYPE = ("content-type", CONTENT_TYPE_PLAIN_0_0_4)
_log = logging.getLogger(__name__)

_GENERATE = "/generate"
_ROUTES = {**ROUTES, _GENERATE: COMPLETIONS}

_Request = web.BaseRequest | Head
_BodySource = web.BaseRequest | PlainConnection
_ClientSink = HttpSink | PlainSink


class Front:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._keys = gateway.settings.server.api_keys
        self._keyring = Keyring(self._keys)
        self._intake = Intake()
        self._exposed = not is_loopback(gateway.settings.server.host)
        self._open_pages: dict[str, Callable[[], Reply]] = {
            "/health": lambda: _json(200, {"status": "ok"}),
            "/ready": self._ready,
            "/metrics": self._metrics,
        }
        self.plain_paths = {*_ROUTES, *self._open_pages, "/v1/models"}

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        request_id, headers = self._greet(request)
        sink = HttpSink(request, headers, self._gateway.settings.server.write_timeout_s)
        try:
            await self._answer(request, request, request_id, sink)
        except Exception as error:
            if sink.committed and not isinstance(error, ApiError | ConnectionError):
                raise  # aiohttp logs it and cuts the connection, which clients notice.
            await sink.send(_reply_to(error, request.path, request_id))
        assert sink.response is not None
        if self._gateway.draining or not request.content.is_eof():
            sink.response.force_close()
        return sink.response

    async def handle_plain(self, head: Head, connection: PlainConnection) -> bool:
        """Says whether the connection may carry another request."""
        request_id, headers = self._greet(head)
        if head.closes:
            headers.append(("Connection", "close"))
        sink = PlainSink(connection, headers, self._gateway.settings.server.write_timeout_s)
        try:
            await self._answer(head, connection, request_id, sink)
        except Exception as error:
            if sink.committed:
                raise
            await sink.send(_reply_to(error, head.path, request_id))
        last = head.closes or self._gateway.draining or connection.missing > 0
        sink.finish(say_last=last and not head.closes)
        if connection.writing_paused:
            await sink.drain()
        return not last

    def _greet(self, request: _Request) -> tuple[str, Headers]:
        """The request's id, and the headers that any reply to it has."""
        server = self._gateway.settings.server
        if server.api_keys is not self._keys:
            self._keyring.replace(server.api_keys)
            self._keys = server.api_keys
        request_id = request_id_of(request)
        headers = [("x-request-id", request_id)]
        if server.cors_origins:
            headers += cors_headers(request, server.cors_origins)
        return request_id, headers

    async def _answer(
        self, request: _Request, source: _BodySource, request_id: str, sink: _ClientSink
    ) -> None:
        path = request.path
        if request.method == "OPTIONS":  # A browser asks this before it will send a key.
            return await sink.send(Reply(204, [], b""))
        if page := self._open_pages.get(path):
            _expect(request, "GET", "HEAD")
            return await sink.send(page())
        if path == "/metrics/replicas":
            _expect(request, "GET", "HEAD")
            merged = await self._gateway.metrics.replicas.render()
            return await sink.send(Reply(200, [_METRICS_TYPE], merged))
        client = self._keyring.identify(request.headers)
        if route := _ROUTES.get(path):
            _expect(request, "POST")
            return await self._infer(request, source, Call(route, path, request_id), client, sink)
        if path == "/v1/models":
            _expect(request, "GET", "HEAD")
            entries = [target.entry for target in self._gateway.pools.targets.values()]
            return await sink.send(_json(200, {"object": "list", "data": entries}))
        if isinstance(request, web.BaseRequest) and (stored := STORED_PATH.fullmatch(path)):
            _expect(request, "POST" if stored["cancel"] else "GET")
            return await relay_stored(self._gateway.pools, request, stored["id"], sink)
        known = ", ".join([*_ROUTES, "/v1/models"])
        raise ApiError(404, f"There is no route {quoted(path)}. Use one of: {known}.")

    async def _infer(
        self,
        request: _Request,
        source: _BodySource,
        call: Call,
        client: Client | None,
        sink: _ClientSink,
    ) -> None:
        pipeline = self._gateway.pipeline
        admitted, raw = None, b""
        tracer = self._gateway.tracing.tracer
        trace = tracer.begin(call, request.headers) if tracer else None
        try:
            if self._gateway.draining:
                raise shutting_down()
            if client:
                client.admit()
                admitted = client
            if isinstance(source, PlainConnection):
                raw = await self._intake.read_plain(source, self._gateway.settings.server)
            else:
                raw = await self._intake.read(source, self._gateway.settings.server)
            call.body = Body(raw)
            guards.refuse_too_many_prompts(call.body.fields)
            if call.path == _GENERATE:
                await self._generate(call, request, client, sink, trace)
            else:
                self._vet(call, request, client, trace)
                await pipeline.serve(call, sink)
        except ApiError as error:
            await pipeline.refuse(call, sink, error)
        finally:
            self._intake.open_bytes -= len(raw)
            if admitted:
                admitted.open_requests -= 1
            if trace:
                trace.end(sink.status or CLIENT_LEFT)

    async def _generate(
        self,
        whole: Call,
        request: _Request,
        client: Client | None,
        sink: _ClientSink,
        trace: "Trace | None",
    ) -> None:
        asked = read_request(whole.body.fields)
        calls, size = [], 0
        for index, item in enumerate(asked.items):
            model = self._gateway.pools.resolve(item.completion.get("model")).entry
            body = Body(whole.body.write(item.for_engine(model.get("max_model_len"))))
            # Shared fields are copied to each prompt, which must not multiply the body's limit.
            size += len(body.raw)
            check_size(size // 2, self._gateway.settings.server)
            calls.append(replace(whole, body=body, first_index=index, warnings={}))
            self._vet(calls[-1], request, client, trace)
        await generate(self._gateway.pipeline, asked, calls, sink)

    def _vet(
        self, call: Call, request: _Request, client: Client | None, trace: "Trace | None"
    ) -> None:
        fields, key = call.body.fields, client.key if client else None
        guards.refuse_internals(fields)
        if self._exposed:
            guards.refuse_foreign_media(fields, self._gateway.settings.server.media_domains)
        if key and self._keyring.has_tenants and not call.route.utility:
            guards.salt_for_tenant(call.body, key.tenant)
        call.priority = guards.priority_of(call.body, request.headers, key)
        call.hint = guards.hint_of(fields, request.headers)
        call.headers = headers_to_send_on(request)
        # The engine names its reply after this header, in preference to the body's field.
        if "request_id" not in fields or "x-request-id" in request.headers:
            call.headers += b"X-Request-Id: %b\r\n" % call.request_id.encode()
        if trace:
            trace.pass_on(call)

    def _ready(self) -> Reply:
        gateway = self._gateway
        if gateway.ready:
            return _json(200, {"status": "ready"})
        return _json(503, {"status": "draining" if gateway.draining else "waiting for replicas"})

    def _metrics(self) -> Reply:
        return Reply(200, [_METRICS_TYPE], self._gateway.metrics.render())


def _reply_to(error: Exception, path: str, request_id: str) -> Reply:
    if isinstance(error, ConnectionError):
        return Reply(CLIENT_LEFT, [], b"")
    if not isinstance(error, ApiError):
        _log.error("Request %s met a fault in the gateway.", request_id, exc_info=error)
        error = ApiError(500, f"The gateway failed. Its log has the cause, under {request_id}.")
    return Reply(error.status, error.headers(), error.body(anthropic=speaks_anthropic(path)))


def _expect(request: _Request, *methods: str) -> None:
    if request.method not in methods:
        raise ApiError(405, f"{request.path} takes {methods[0]}.")


def _json(status: int, value: object) -> Reply:
    return Reply(status, [JSON_TYPE], dumps(value))

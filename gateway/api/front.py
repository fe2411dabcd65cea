"""The main port's handler. Only the routes named here exist; nothing else reaches an engine."""

from collections.abc import Callable
from dataclasses import replace

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from prefixgate.config.server import is_loopback
from prefixgate.gateway.api import guards
from prefixgate.gateway.api.access import Client, Keyring
from prefixgate.gateway.api.generate.request import read_request
from prefixgate.gateway.api.generate.serve import generate
from prefixgate.gateway.api.http_sink import HttpSink
from prefixgate.gateway.api.intake import Intake, check_size, headers_to_send_on, request_id_of
from prefixgate.gateway.app import Gateway
from prefixgate.gateway.body import Body, dumps
from prefixgate.gateway.errors import ApiError, quoted
from prefixgate.gateway.pipeline.call import Call
from prefixgate.gateway.pipeline.pipeline import CLIENT_LEFT, shutting_down
from prefixgate.gateway.pipeline.routes import COMPLETIONS, ROUTES, Route

_GENERATE = "/generate"
_ROUTES = {**ROUTES, _GENERATE: COMPLETIONS}


class Front:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._keyring = Keyring(gateway.settings.server.api_keys)
        self._intake = Intake()
        self._exposed = not is_loopback(gateway.settings.server.host)
        self._open_pages: dict[str, Callable[[], web.Response]] = {
            "/health": lambda: _json(200, {"status": "ok"}),
            "/ready": self._ready,
            "/metrics": self._metrics,
        }

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        request_id = request_id_of(request)
        try:
            response = await self._answer(request, request_id)
        except ApiError as error:
            headers = [*error.headers(), ("x-request-id", request_id)]
            response = web.Response(status=error.status, body=error.body(), headers=headers)
        except ConnectionError:
            response = web.Response(status=CLIENT_LEFT)
        if self._gateway.draining or not request.content.is_eof():
            response.force_close()
        return response

    async def _answer(self, request: web.BaseRequest, request_id: str) -> web.StreamResponse:
        path = request.path
        if page := self._open_pages.get(path):
            _expect(request, "GET", "HEAD")
            return page()
        client = self._keyring.identify(request.headers)
        if route := _ROUTES.get(path):
            _expect(request, "POST")
            return await self._infer(request, route, request_id, client)
        if path == "/v1/models":
            _expect(request, "GET", "HEAD")
            entries = [target.entry for target in self._gateway.pools.targets.values()]
            response = _json(200, {"object": "list", "data": entries})
            response.headers["x-request-id"] = request_id
            return response
        known = ", ".join([*_ROUTES, "/v1/models"])
        raise ApiError(404, f"There is no route {quoted(path)}. Use one of: {known}.")

    async def _infer(
        self, request: web.BaseRequest, route: Route, request_id: str, client: Client | None
    ) -> web.StreamResponse:
        limits, pipeline = self._gateway.settings.server, self._gateway.pipeline
        call = Call(route, request.path, request_id)
        sink = HttpSink(request, [("x-request-id", request_id)], limits.write_timeout_s)
        admitted, raw = None, b""
        try:
            if self._gateway.draining:
                raise shutting_down()
            if client:
                client.admit()
                admitted = client
            raw = await self._intake.read(request, limits)
            call.body = Body(raw)
            guards.refuse_too_many_prompts(call.body.fields)
            if call.path == _GENERATE:
                await self._generate(call, request, client, sink)
            else:
                self._vet(call, request, client)
                await pipeline.serve(call, sink)
        except ApiError as error:
            await pipeline.refuse(call, sink, error)
        finally:
            self._intake.open_bytes -= len(raw)
            if admitted:
                admitted.open_requests -= 1
        assert sink.response is not None
        return sink.response

    async def _generate(
        self, whole: Call, request: web.BaseRequest, client: Client | None, sink: HttpSink
    ) -> None:
        asked = read_request(whole.body.fields)
        calls, size = [], 0
        for index, item in enumerate(asked.items):
            body = Body(dumps(item.completion))
            # Shared fields are copied to each prompt, which must not multiply the body's limit.
            size += len(body.raw)
            check_size(size // 2, self._gateway.settings.server)
            calls.append(replace(whole, body=body, first_index=index, warnings={}))
            self._vet(calls[-1], request, client)
        await generate(self._gateway.pipeline, asked, calls, sink)

    def _vet(self, call: Call, request: web.BaseRequest, client: Client | None) -> None:
        fields, key = call.body.fields, client.key if client else None
        guards.refuse_internals(fields)
        if self._exposed:
            guards.refuse_foreign_media(fields, self._gateway.settings.server.media_domains)
        if key and self._keyring.has_tenants:
            guards.salt_for_tenant(call.body, key.tenant)
        call.priority = guards.priority_of(call.body, request.headers, key)
        call.hint = guards.hint_of(fields, request.headers)
        call.headers = headers_to_send_on(request)
        # The engine names its reply after this header, in preference to the body's field.
        if "request_id" not in fields or "x-request-id" in request.headers:
            call.headers += b"X-Request-Id: %b\r\n" % call.request_id.encode()

    def _ready(self) -> web.Response:
        gateway = self._gateway
        if gateway.ready:
            return _json(200, {"status": "ready"})
        return _json(503, {"status": "draining" if gateway.draining else "waiting for replicas"})

    def _metrics(self) -> web.Response:
        headers = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
        return web.Response(body=self._gateway.metrics.render(), headers=headers)


def _expect(request: web.BaseRequest, *methods: str) -> None:
    if request.method not in methods:
        raise ApiError(405, f"{request.path} takes {methods[0]}.")


def _json(status: int, value: object) -> web.Response:
    return web.Response(status=status, body=dumps(value), content_type="application/json")

"""The main port's handler. Only the routes named here exist; nothing else reaches an engine."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING
from urllib.parse import unquote

from aiohttp import web
from msgspec.structs import replace
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from prefixgate.config.server import is_loopback
from prefixgate.gateway.body import Body, Form, dumps
from prefixgate.gateway.errors import ApiError, gateway_fault, quoted, shutting_down
from prefixgate.gateway.keys import Client
from prefixgate.gateway.link.messages import Unauthorized
from prefixgate.gateway.records.record import CLIENT_LEFT
from prefixgate.gateway.relay import guards
from prefixgate.gateway.relay.http import vllm_routes
from prefixgate.gateway.relay.http.body_reader import (
    BodyReader,
    check_size,
    headers_to_send_on,
    request_id_of,
)
from prefixgate.gateway.relay.http.generate import generate, read_request
from prefixgate.gateway.relay.http.sink import HttpSink, KeepAlive
from prefixgate.gateway.relay.http.stored import STORED_PATH, relay_stored, relay_version
from prefixgate.gateway.relay.progress import Progress
from prefixgate.gateway.relay.relay import Relay
from prefixgate.gateway.relay.request import Request
from prefixgate.gateway.relay.upstream.errors import JSON_TYPE, Headers, Reply
from prefixgate.gateway.relay.vetting import tenant_of, vet
from prefixgate.gateway.routes import (
    ABORT_REQUESTS,
    AUDIO_ROUTES,
    COMPLETIONS,
    INVOCATIONS,
    POOLED_INVOCATION,
    ROUTES,
    Kind,
    is_set,
    speaks_anthropic,
)
from prefixgate.gateway.session_ids import SESSION_HEADER, session_id

if TYPE_CHECKING:
    from prefixgate.gateway.relay.spans import Trace

_log = logging.getLogger(__name__)

_EVERY_S = 60

# These are the headers that a page from another origin may read.
_EXPOSED = ", ".join(
    [
        *("x-request-id", "request-id", "retry-after"),
        *(
            f"x-prefixgate-{name}"
            for name in ("model", "replica", "match", "session", "weights", "aborted")
        ),
        *(
            name
            for what in ("limit", "remaining", "reset")
            for unit in ("requests", "tokens")
            for name in (f"x-ratelimit-{what}-{unit}", f"anthropic-ratelimit-{unit}-{what}")
        ),
    ]
)

_METRICS_TYPE = ("content-type", CONTENT_TYPE_PLAIN_0_0_4)

_NOTHING = nullcontext()
_GENERATE = "/generate"
_ROUTES = {**ROUTES, **AUDIO_ROUTES, _GENERATE: COMPLETIONS, INVOCATIONS: POOLED_INVOCATION}
_ABOUT_MODEL = ("/tokenizer_info", "/inference/v1/render_fingerprint")
_SMALL_GETS = (*_ABOUT_MODEL, "/version", "/load")
_SMALL_ROUTES = (*_SMALL_GETS, "/finish_session")
_IN_SESSION = "/sessions/"


# Answers a request if it knows the path, and says whether it did.
OtherRoutes = Callable[[web.BaseRequest, Client | None, HttpSink], Awaitable[bool]]


class AuthFailureLog:
    """Says that requests come with a wrong key, without letting them fill the log."""

    def __init__(self) -> None:
        self._count = 0
        self._quiet_until = 0.0

    def record(self, address: str | None, refusal: str) -> None:
        self._count += 1
        if monotonic() >= self._quiet_until:
            more = f" {self._count - 1} more since the last such line." * (self._count > 1)
            _log.warning("Refused %s: %s.%s", address, refusal.partition(".")[0], more)
            self._count, self._quiet_until = 0, monotonic() + _EVERY_S


def cors_headers(request: web.BaseRequest, origins: tuple[str, ...]) -> Headers:
    """Return the headers that let pages from `server.cors_origins` call the main port."""
    if not origins:
        return []
    origin, headers = request.headers.get("Origin", ""), [("Vary", "Origin")]
    listed = (allowed.rstrip("/").lower() in ("*", origin.lower()) for allowed in origins)
    if not (origin and origin.isascii() and any(listed)):
        return headers
    headers.append(("Access-Control-Allow-Origin", origin))
    if request.method != "OPTIONS":
        return [*headers, ("Access-Control-Expose-Headers", _EXPOSED)]
    asked = request.headers.get("Access-Control-Request-Headers", "")
    return [
        *headers,
        ("Access-Control-Allow-Methods", "GET, POST, DELETE"),
        ("Access-Control-Allow-Headers", asked if asked.isascii() else ""),
        ("Access-Control-Max-Age", "600"),
    ]


def serves_generation(path: str) -> bool:
    """Whether a trainer's port passes this path on to the main port's handler."""
    others = ("/ping", ABORT_REQUESTS, *_SMALL_ROUTES)
    return (
        path in _ROUTES
        or path in others
        or path.startswith((_IN_SESSION, "/v1/models", "/v1/responses/"))
    )


class ApiHandler:
    """Answers the main port: it identifies the client, finds the route, and applies the guards."""

    def __init__(self, relay: Relay, relays: Callable[[], int], batch_api: OtherRoutes) -> None:
        self.retiring = False  # Requests are still served, but each ends its connection.
        self.open_requests = 0
        self.busy_at = 0.0  # When the last one ended.
        self._relay = relay
        self._batch_api = batch_api
        self._auth_failures = AuthFailureLog()
        self._body_reader = BodyReader(relays)
        self._keepalive = KeepAlive(lambda: relay.settings.server)
        self._exposed = not is_loopback(relay.settings.server.host)
        self._open_pages: dict[str, Callable[[web.BaseRequest], Awaitable[Reply]]] = {
            "/health": self._health,
            "/ping": self._ping,
            "/ready": self._ready,
            "/metrics": self._metrics,
            "/metrics/replicas": self._metrics,
        }

    async def handle(
        self, request: web.BaseRequest, trained: Sequence[str] = ()
    ) -> web.StreamResponse:
        """A request from the admin port needs no API key, and may use only the `trained` models."""
        server = self._relay.settings.server
        if request.path.startswith(_IN_SESSION):
            request = _with_session_from_path(request)
        request_id = request_id_of(request)
        headers = [("x-request-id", request_id), *cors_headers(request, server.cors_origins)]
        if speaks_anthropic(request.path):
            headers.append(("request-id", request_id))
        sink = HttpSink(request, headers, server.write_timeout_s, self._is_leaving)
        self.open_requests += 1
        try:
            await self._answer(request, request_id, sink, trained)
        except Exception as error:
            if sink.committed and not isinstance(error, ApiError | ConnectionError):
                raise  # aiohttp logs it and cuts the connection, which clients notice.
            await sink.send(_reply_to(error, request.path, request_id))
        finally:
            self.open_requests -= 1
            self.busy_at = monotonic()
        assert sink.response is not None
        if self._relay.draining or not request.content.is_eof():
            sink.response.force_close()
        return sink.response

    def _is_leaving(self) -> bool:
        return self.retiring or self._relay.draining

    async def _answer(
        self, request: web.BaseRequest, request_id: str, sink: HttpSink, trained: Sequence[str]
    ) -> None:
        path = request.path
        if request.method == "OPTIONS":  # A browser asks this before it will send a key.
            return await sink.send(Reply(204, [], b""))
        if page := self._open_pages.get(path):
            _expect(request, "GET", "HEAD", *["POST"] * (path == "/ping"))
            return await sink.send(await page(request))
        client = None if trained else self._identify(request)
        tenant = tenant_of(client, self._relay.keyring)
        if route := _ROUTES.get(path):
            _expect(request, "POST")
            asked = Request(
                route=route, path=path, request_id=request_id, client=client, tenant=tenant
            )
            return await self._infer(request, asked, sink, trained)
        if path == "/v1/models" or path.startswith("/v1/models/"):
            _expect(request, "GET", "HEAD")
            return await sink.send(await self._models(path, client, trained))
        if path == ABORT_REQUESTS:
            return await self._abort(request, client, sink)
        if path in _SMALL_ROUTES:
            answering = partial(self._answer_small, request, client, sink, trained)
            return await self._within_limits(client, sink, answering)
        if stored := STORED_PATH.fullmatch(path):
            _expect(request, "POST" if stored["cancel"] else "GET")
            asking = partial(relay_stored, self._relay, request, stored["id"], tenant, sink)
            return await self._within_limits(client, sink, asking)
        if not trained and await self._batch_api(request, client, sink):
            return None
        known = ", ".join([*_ROUTES, "/v1/models", "/v1/files", "/v1/batches"])
        raise ApiError(404, f"There is no route {quoted(path)}. Use one of: {known}.")

    async def _answer_small(
        self, http: web.BaseRequest, client: Client | None, sink: HttpSink, trained: Sequence[str]
    ) -> None:
        relay, path = self._relay, http.path
        _expect(http, "GET" if path in _SMALL_GETS else "POST")
        if path == "/version":
            return await relay_version(relay, sink)
        if path in _ABOUT_MODEL:
            name = http.query.get("model") or (trained[0] if len(trained) == 1 else None)
            reply = await vllm_routes.describe_model(relay, path, name, client)
        elif path == "/load":
            reply = await vllm_routes.server_load(relay, client)
        else:
            reply = await vllm_routes.finish_session(relay, http.query.get("session_id"), client)
        return await sink.send(reply)

    async def _abort(self, http: web.BaseRequest, client: Client | None, sink: HttpSink) -> None:
        """A key that is over its limits is refused only if the call has aborted nothing."""
        _expect(http, "POST")
        raw = await self._body_reader.read(http, self._relay.settings.server)
        try:
            aborted = await vllm_routes.abort_own_requests(self._relay, Body(raw), client)
        finally:
            self._body_reader.open_bytes -= len(raw)
        answer = partial(sink.send, Reply(200, [], b""))
        await (answer() if aborted else self._within_limits(client, sink, answer))

    def _identify(self, request: web.BaseRequest) -> Client | None:
        try:
            return self._relay.keyring.identify(request.headers)
        except ApiError as error:
            self._relay.core.send(Unauthorized())
            self._auth_failures.record(request.remote, error.message)
            raise

    async def _admit(self, client: Client | None, sink: HttpSink, path: str = "") -> int | None:
        if client is None or not client.limited:
            return None
        return await self._relay.core.admit(
            client.account, sink.headers, anthropic=speaks_anthropic(path)
        )

    async def _within_limits(
        self, client: Client | None, sink: HttpSink, answer: Callable[[], Awaitable[None]]
    ) -> None:
        admission = await self._admit(client, sink)
        try:
            await answer()
        finally:
            if admission is not None:
                self._relay.core.release(admission)

    async def _infer(
        self, http: web.BaseRequest, request: Request, sink: HttpSink, trained: Sequence[str]
    ) -> None:
        """Admit the request, read its body, and give it to the handler, even if it is refused."""
        relay = self._relay
        admission, raw = None, b""
        tracer = relay.tracing.tracer
        trace = tracer.begin(request, http.headers) if tracer else None
        try:
            if relay.draining:
                raise shutting_down()
            if request.client:
                admission = await self._admit(request.client, sink, http.path)
            raw = await self._body_reader.read(http, relay.settings.server)
            body = _body_of(raw, http, request.route.kind)
            if request.path == INVOCATIONS:
                route, body = await vllm_routes.read_invocation(relay, http, body, request.client)
                request = replace(request, route=route)
            if trained:
                body = await vllm_routes.for_trained_model(relay, body, trained)
            request = replace(request, body=body, headers=headers_to_send_on(http))
            if request.path == _GENERATE:
                await self._generate(request, http, sink, trace)
            else:
                progress = self._vet(request, http, trace)
                with self._kept_alive(sink, [progress]):
                    await relay.handler.serve(progress, sink)
        except ApiError as error:
            await relay.handler.serve(Progress(request), sink, refusal=error)
        finally:
            self._body_reader.open_bytes -= len(raw)
            if admission is not None:
                relay.core.release(admission)
            if trace:
                trace.end(sink.status or CLIENT_LEFT)

    async def _generate(
        self, whole: Request, http: web.BaseRequest, sink: HttpSink, trace: "Trace | None"
    ) -> None:
        """Serve each prompt of a /generate request as a completion of its own."""
        asked = read_request(whole.body.fields)
        parts, size = [], 0
        for index, item in enumerate(asked.items):
            target = await self._relay.handler.find(item.completion.get("model"), whole.client)
            body = Body(whole.body.write(item.for_engine(target.entry.get("max_model_len"))))
            # Shared fields are copied to each prompt, which must not multiply the body's limit.
            size += len(body.raw)
            check_size(size // 2, self._relay.settings.server)
            request = replace(whole, body=body, first_index=index, custom_id=item.rid)
            parts.append(self._vet(request, http, trace))
        with self._kept_alive(sink, parts):
            await generate(self._relay.handler, asked, parts, sink, target.model)

    def _kept_alive(self, sink: HttpSink, parts: list[Progress]) -> AbstractContextManager[None]:
        request = parts[0].request
        streams = request.route.generates and request.body.fields.get("stream") is True
        return self._keepalive.watching(sink, parts) if streams else _NOTHING

    def _vet(self, request: Request, http: web.BaseRequest, trace: "Trace | None") -> Progress:
        """Apply the guards, and add what the key and the headers decide. Raises ApiError."""
        request = vet(request, http.headers, self._relay.settings.server, exposed=self._exposed)
        return trace.follow(request) if trace else Progress(request)

    async def _models(self, path: str, client: Client | None, trained: Sequence[str]) -> Reply:
        if path == "/v1/models":
            targets = self._relay.models.open_to(client).values()
            entries = [it.entry for it in targets if not trained or it.model.name in trained]
            return _json(200, {"object": "list", "data": entries})
        name = path.removeprefix("/v1/models/")
        entry = (await self._relay.handler.find(name, client)).entry
        if entry["id"] != name:
            raise ApiError(404, f"The model {quoted(name)} is not listed.", param="model")
        return _json(200, entry)

    async def _health(self, request: web.BaseRequest) -> Reply:
        return _json(200, {"status": "ok"})

    async def _ping(self, request: web.BaseRequest) -> Reply:
        """This is SageMaker's health check, which comes with no key."""
        serves = any(model.ready for model in self._relay.models.serving)
        return Reply(200 if serves and not self._relay.draining else 503, [], b"")

    async def _ready(self, request: web.BaseRequest) -> Reply:
        """Check every model, or those that `model` names. With `any`, one ready model is enough."""
        models, query = self._relay.models, request.query
        targets = [models.targets.get(name) for name in query.getall("model", ())]
        if None in targets:
            return _json(404, {"status": "no such model"})
        ready = [it.model.ready for it in targets if it] or [it.ready for it in models.serving]
        if self._relay.draining:
            return _json(503, {"status": "draining"})
        if any(ready) and (all(ready) or is_set(request, "any")):
            return _json(200, {"status": "ready"})
        return _json(503, {"status": "waiting for replicas"})

    async def _metrics(self, request: web.BaseRequest) -> Reply:
        page = await self._relay.metrics_page(of_replicas=request.path != "/metrics")
        return Reply(200, [_METRICS_TYPE], page)


def _with_session_from_path(request: web.BaseRequest) -> web.BaseRequest:
    """Treat /sessions/ID/PATH as a request for PATH with a header that names the session."""
    name, _, path = request.rel_url.raw_path.removeprefix(_IN_SESSION).partition("/")
    if not (name and path):
        return request
    headers = request.headers.copy()
    headers[SESSION_HEADER] = headers.get(SESSION_HEADER) or session_id(unquote(name))
    url = request.rel_url.with_path(f"/{path}", encoded=True, keep_query=True)
    return request.clone(rel_url=url, headers=headers)


def _body_of(raw: bytes, request: web.BaseRequest, kind: Kind) -> Body:
    if kind is Kind.AUDIO:
        return Form(raw, request.headers.get("Content-Type", ""))
    body = Body(raw)
    guards.refuse_too_many_prompts(body.fields)
    if kind is Kind.BATCH:
        guards.refuse_too_many_chats(body.fields)
    return body


def _reply_to(error: Exception, path: str, request_id: str) -> Reply:
    if isinstance(error, ConnectionError):
        return Reply(CLIENT_LEFT, [], b"")
    if not isinstance(error, ApiError):
        _log.error("Request %s met a fault in the gateway.", request_id, exc_info=error)
        error = gateway_fault(request_id)
    return Reply(error.status, error.headers(), error.body(anthropic=speaks_anthropic(path)))


def _expect(request: web.BaseRequest, *methods: str) -> None:
    if request.method not in methods:
        raise ApiError(405, f"{request.path} takes {methods[0]}.")


def _json(status: int, value: object) -> Reply:
    return Reply(status, [JSON_TYPE], dumps(value))

"""The admin port: what the replicas are doing, and the operations on them."""

import json
from functools import partial
from importlib.resources import files
from time import time
from typing import Literal, get_args

from aiohttp import web
from aiohttp.typedefs import Handler
from yarl import URL

from prefixgate.config.server import is_loopback
from prefixgate.gateway.admin_key import CHALLENGE_HEADER, AdminKey
from prefixgate.gateway.body import Body, dumps
from prefixgate.gateway.errors import ApiError, quoted
from prefixgate.gateway.keys import offers
from prefixgate.gateway.link.messages import (
    Grant,
    Operate,
    Operation,
    Page,
    Preview,
    QueryUsage,
    Reload,
    Show,
    Steer,
)
from prefixgate.gateway.records.usage import groups_in, hours_of
from prefixgate.gateway.relay.relay import Relay
from prefixgate.gateway.routes import is_set
from prefixgate.gateway.timespec import period

FILES = {
    "/": ("index.html", "text/html"),
    "/status.css": ("status.css", "text/css"),
    **{
        f"/{name}.js": (f"{name}.js", "text/javascript")
        for name in ("status", "api", "fleet", "list", "panel", "request", "view")
    },
    "/icon.svg": ("icon.svg", "image/svg+xml"),
}
# With trusted types and no policy, the browser refuses every way of turning a string into markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}

_PAGES: dict[str, Page] = {
    "/admin/gateways": "gateways",
    "/admin/replicas": "replicas",
    "/admin/requests": "requests",
    "/admin/requests/{id:.+}": "request",
    "/admin/request": "request",  # With `?id=`, for an id such as `..` that no path can hold.
}


# The status page's files. They hold no data, so they are served without the key.


def add_page(app: web.Application) -> None:
    """Also sets the protective headers, on every reply of the port."""
    for path in FILES:
        app.router.add_get(path, _file)
    app.on_response_prepare.append(_protect)


async def _file(request: web.Request) -> web.Response:
    name, kind = FILES[request.path]
    content = (files("prefixgate.gateway.relay.http") / "page" / name).read_bytes()
    return web.Response(body=content, content_type=kind, charset="utf-8")


async def _protect(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


class AdminApi:
    """Any relay takes the call, and the core answers it."""

    def __init__(self, relay: Relay) -> None:
        self._relay = relay

    def application(self) -> web.Application:
        app = web.Application(
            middlewares=[self._guard],
            client_max_size=int(self._relay.settings.server.max_body_mb * 2**20),
        )
        add_page(app)
        for path, page in _PAGES.items():
            app.router.add_get(path, partial(self._show, page))
        app.router.add_get("/admin/status", self._status)
        app.router.add_get("/admin/usage", self._usage)
        app.router.add_post("/admin/replicas/{id}/drain", partial(self._operate, "drain"))
        app.router.add_post("/admin/replicas/{id}/restart", partial(self._operate, "restart"))
        app.router.add_post("/admin/restart", partial(self._operate, "restart"))
        app.router.add_post("/admin/reload", self._reload)
        app.router.add_post("/admin/route", self._route)
        for operation in get_args(Operation):
            app.router.add_post(f"/admin/{operation}", partial(self._steer, operation))
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        server, key = self._relay.settings.server, self._relay.admin_key
        assert key is not None
        local = _is_local(request)
        try:
            _refuse_other_sites(request)
            # A reload can take `admin_key` away from a port that was opened to the network.
            if not (local or server.admin_key):
                raise ApiError(
                    403,
                    f"The admin port does not answer to the name {quoted(request.host)}. "
                    "Use 127.0.0.1, or set `server.admin_key`.",
                )
            needs_key = request.path not in FILES and not (local and server.allow_anonymous_admin)
            if needs_key and not offers(request.headers, key.secret):
                return _ask_for_key(request, key)
            return await handler(request)
        except ApiError as error:
            return _refusal(error)

    async def _show(self, page: Page, request: web.Request) -> web.Response:
        query = {_text(name): _text(value) for name, value in request.query.items()}
        shown = await self._relay.ask(
            Show(page, _id(request) or query.get("id", ""), filters=query), bytes
        )
        return web.Response(body=shown, content_type="application/json")

    async def _status(self, request: web.Request) -> web.Response:
        status = json.loads(await self._relay.ask(Show("status"), bytes))
        return web.json_response(status | {"state": "draining"} if self._relay.draining else status)

    async def _usage(self, request: web.Request) -> web.Response:
        query = request.query
        try:
            hours = hours_of(*period(query.get("since"), query.get("until"), time()))
            question = QueryUsage(*hours, groups_in(query.getall("by", ())))
        except ValueError as error:
            raise ApiError(400, str(error)) from None
        shown = await self._relay.ask(question, bytes)
        return web.Response(body=shown, content_type="application/json")

    async def _operate(
        self, operation: Literal["drain", "restart"], request: web.Request
    ) -> web.Response:
        order = Operate(operation, _id(request), is_set(request, "force"), is_set(request, "wait"))
        await self._relay.ask(order, None)
        return await self._show("replicas", request)

    async def _steer(self, operation: Operation, request: web.Request) -> web.Response:
        if request.query:
            raise ApiError(400, "Give the options of this operation in a JSON body.")
        fields = Body((await request.read()).strip() or b"{}").fields
        result = await self._relay.ask(Steer(operation, dumps(fields)), dict)
        return web.json_response(result, status=502 if "error" in result else 200)

    async def _reload(self, request: web.Request) -> web.Response:
        return web.json_response({"path": await self._relay.ask(Reload(), str)})

    async def _route(self, request: web.Request) -> web.Response:
        model, job, warnings = await self._relay.handler.preview(Body(await request.read()))
        grant: Grant = await self._relay.ask(Preview(model, job), Grant)
        return web.json_response(
            {
                "model": model,
                "replica": grant.replica,
                "match": grant.match,
                "expected_cached_tokens": grant.expected_cached_tokens,
                "expected_tiers": grant.expected_tiers,
                "warnings": list(warnings),
                "decision": grant.decision,
            }
        )


def _id(request: web.Request) -> str | None:
    given = request.match_info.get("id")
    return given and _text(given)


def _text(given: str) -> str:
    return given.encode(errors="replace").decode()


def _refusal(error: ApiError) -> web.Response:
    return web.Response(status=error.status, body=error.body(), headers=error.headers())


def _ask_for_key(request: web.Request, key: AdminKey) -> web.Response:
    where = f"in the file {key.file}" if key.file else "the value of `server.admin_key`"
    message = f"Send the admin key as `Authorization: Bearer` or `x-api-key`. It is {where}."
    response = _refusal(ApiError(401, message, cause="unauthorized"))
    challenge, address = request.headers.get(CHALLENGE_HEADER), request.get_extra_info("sockname")
    if challenge and address:
        response.headers.update(key.directions(challenge, address))
    return response


def _refuse_other_sites(request: web.Request) -> None:
    """Any web page can make a browser call loopback."""
    origin = request.headers.get("Origin")
    if origin is not None and origin.partition("://")[2].lower() != request.host.lower():
        raise ApiError(403, f"The admin port does not answer pages from {quoted(origin)}.")


def _is_local(request: web.Request) -> bool:
    """The name counts too, since a web page can point a name of its own at loopback."""
    try:
        name = URL(f"//{request.host}").host or ""
    except ValueError:
        return False
    return is_loopback(name) and is_loopback(request.remote or "")

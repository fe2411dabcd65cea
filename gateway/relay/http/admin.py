"""The admin port: what the replicas are doing, and the operations on them."""

from importlib.resources import files

from aiohttp import web
from aiohttp.typedefs import Handler
from yarl import URL

from prefixgate.config.server import is_loopback
from prefixgate.gateway.admin_key import CHALLENGE_HEADER, AdminKey
from prefixgate.gateway.body import Body, dumps
from prefixgate.gateway.errors import ApiError, quoted
from prefixgate.gateway.keys import offers
from prefixgate.gateway.link.messages import AdminCall, AdminReply
from prefixgate.gateway.relay.http.api import ApiHandler, serves_generation
from prefixgate.gateway.relay.relay import Relay
from prefixgate.gateway.routes import is_set

# The status page's files, by path.
FILES = {
    "/": ("index.html", "text/html"),
    "/status.css": ("status.css", "text/css"),
    **{
        f"/{name}.js": (f"{name}.js", "text/javascript")
        for name in ("status", "api", "fleet", "list", "load", "panel", "request", "view")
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


def add_page(app: web.Application) -> None:
    """Serve the status page's files, and set the protective headers on every reply.

    The files hold no data, so they need no key.
    """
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
    """Any relay takes the call and checks its key. The core has the table of routes."""

    def __init__(self, relay: Relay, api: ApiHandler) -> None:
        """`api` serves the requests of a trainer that has only this port's URL."""
        self._relay, self._api = relay, api

    def application(self) -> web.Application:
        app = web.Application(
            middlewares=[self._guard],
            client_max_size=int(self._relay.settings.server.max_body_mb * 2**20),
        )
        add_page(app)
        app.router.add_get("/metrics", self._get)
        app.router.add_get("/admin/status", self._status)
        app.router.add_get("/admin/requests/{id:.+}", self._request)
        app.router.add_get("/admin/{page:.*}", self._get)
        app.router.add_post("/admin/route", self._route)
        app.router.add_post("/admin/replicas/{id}/{operation:drain|restart}", self._post_replica)
        app.router.add_post("/admin/{operation:.*}", self._post)
        app.router.add_get("/{path:.+}", self._for_trainer)
        app.router.add_post("/{path:.+}", self._for_trainer)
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

    async def _get(self, request: web.Request) -> web.Response:
        call = AdminCall("GET", _text(request.path), _query(request))
        return _response(await self._relay.call_core(call))

    async def _status(self, request: web.Request) -> web.Response:
        query = {"draining": "true"} if self._relay.draining else {}
        return _response(await self._relay.call_core(AdminCall("GET", request.path, query)))

    async def _request(self, request: web.Request) -> web.Response:
        call = AdminCall("GET", "/admin/request", {"id": _text(request.match_info["id"])})
        return _response(await self._relay.call_core(call))

    async def _post(self, request: web.Request) -> web.Response:
        fields = Body((await request.read()).strip() or b"{}").fields
        call = AdminCall("POST", _text(request.path), _query(request), dumps(fields))
        return _response(await self._relay.call_core(call))

    async def _post_replica(self, request: web.Request) -> web.Response:
        query = _query(request) | {"id": _text(request.match_info["id"])}
        call = AdminCall("POST", f"/admin/replicas/{request.match_info['operation']}", query)
        return _response(await self._relay.call_core(call))

    async def _for_trainer(self, request: web.Request) -> web.StreamResponse:
        """Serve vLLM's own routes, for the model that the path starts with or that has control."""
        models = [each.name for each in self._relay.settings.models if each.control]
        path, query = request.path, _query(request)
        for name in sorted(models, key=len, reverse=True):
            if path.startswith(f"/models/{name}/"):
                path, models, query["model"] = path.removeprefix(f"/models/{name}"), [name], name
                break
        if models and serves_generation(path):
            url = request.rel_url.with_path(path, keep_query=True)
            return await self._api.handle(request.clone(rel_url=url), trained=models)
        if request.method != "POST":
            return _response(await self._relay.call_core(AdminCall("GET", _text(path), query)))
        fields = Body((await request.read()).strip() or b"{}").fields
        call = AdminCall("POST", _text(path), query, dumps(fields))
        return _response(await self._relay.call_core(call))

    async def _route(self, request: web.Request) -> web.Response:
        model, job, warnings = await self._relay.handler.preview(Body(await request.read()))
        grant = await self._relay.preview(model, job)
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


def _query(request: web.Request) -> dict[str, str]:
    """The values of a name that is given several times are joined by commas."""
    query = {_text(name): _text(",".join(request.query.getall(name))) for name in request.query}
    for switch in query.keys() & {"force", "wait"}:
        query[switch] = "true" if is_set(request, switch) else ""
    return query


def _response(reply: AdminReply) -> web.Response:
    headers = {"Content-Type": "application/json", **reply.headers}
    return web.Response(status=reply.status, body=reply.body, headers=headers)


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

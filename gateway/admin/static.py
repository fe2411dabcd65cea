"""The status page's files. They hold no data, so they are served without the key."""

from importlib.resources import files

from aiohttp import web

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


def add_page(app: web.Application) -> None:
    """Also sets the protective headers, on every reply of the port."""
    for path in FILES:
        app.router.add_get(path, _file)
    app.on_response_prepare.append(_protect)


async def _file(request: web.Request) -> web.Response:
    name, kind = FILES[request.path]
    content = (files("prefixgate.gateway.admin") / "page" / name).read_bytes()
    return web.Response(body=content, content_type=kind, charset="utf-8")


async def _protect(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)

"""Lets pages from the origins in `server.cors_origins` call the main port."""

from aiohttp import web

from prefixgate.gateway.relay.failures import Headers

_EXPOSED = (
    "x-request-id, request-id, x-prefixgate-replica, x-prefixgate-match, retry-after"
    + "".join(
        f", x-ratelimit-{what}-{unit}"
        for what in ("limit", "remaining", "reset")
        for unit in ("requests", "tokens")
    )
)


def cors_headers(request: web.BaseRequest, origins: tuple[str, ...]) -> Headers:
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
        ("Access-Control-Allow-Methods", "GET, POST"),
        ("Access-Control-Allow-Headers", asked if asked.isascii() else ""),
        ("Access-Control-Max-Age", "600"),
    ]

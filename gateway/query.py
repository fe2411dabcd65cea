"""Switches in a URL's query, on either port."""

from aiohttp import web


def is_set(request: web.BaseRequest, name: str) -> bool:
    return request.query.get(name, "false").lower() in ("", "1", "true", "yes")

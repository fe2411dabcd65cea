"""A middleware that makes vLLM ask for its API key on every route but /health.

vLLM itself checks the key only under /v1 and a few other prefixes. That leaves open routes that
generate text, such as /invocations, and the control routes, which can replace the weights.

This file runs in the engine's interpreter, where prefixgate may not be installed, so it uses only
the standard library. To use it, put its folder on PYTHONPATH, set VLLM_API_KEY, and start vLLM
with `--middleware prefixgate_guard.RequireKey`. It does not depend on the address that vLLM binds.
"""

import hmac
import os

_REFUSAL = b'{"error":"Unauthorized"}'


class RequireKey:
    """A plain ASGI middleware, so that it adds no work to the chunks of a stream."""

    def __init__(self, app):
        self._app = app
        self._key = os.fsencode(os.environ.get("VLLM_API_KEY", ""))
        if not self._key:
            raise RuntimeError("prefixgate_guard needs the engine's key in VLLM_API_KEY.")

    async def __call__(self, scope, receive, send):
        if scope["type"] == "lifespan" or scope["path"] == "/health" or self._has_key(scope):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008})
        else:
            headers = [(b"content-type", b"application/json")]
            await send({"type": "http.response.start", "status": 401, "headers": headers})
            await send({"type": "http.response.body", "body": _REFUSAL})

    def _has_key(self, scope):
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(key, self._key)

"""A middleware that gives a version's name to weights which a trainer loads without naming them.

vLLM reports the name with every token that it samples, and the gateway takes its marks from that.
SkyRL, prime-rl and TRL change the weights and leave the name as it was. This names them as the
update ends, before the trainer can let the engine go on.

This file runs in the engine's interpreter, where prefixgate may not be installed, so it uses only
the standard library. Launched engines of a model with `control` load it. For any other, put its
folder on PYTHONPATH, and start vLLM with `--middleware prefixgate_versions.NameUpdates`.
"""

import json
import re
from pathlib import PurePosixPath

_ROUTES = ("/update_weights", "/finish_weight_update", "/collective_rpc")
_LAST_CALLS = ("skyrl_finish_weight_update", "reload_weights")
_STEP = re.compile(r"(?=.*\d)[A-Za-z0-9][\w.+@-]{0,127}", re.ASCII)  # Such as `step_12`.


def version_after(route, body, version):
    """Return the name that the weights get after this call, or None if it ends no update."""
    if version.startswith("("):  # The gateway is making this update, and will name it.
        return None
    if route == "/update_weights":
        ends_update = "weight_dir" in body  # This is prime-rl's form.
    elif route == "/collective_rpc":
        ends_update = body.get("method") in _LAST_CALLS
    else:
        ends_update = not body.get("weight_version")
    if not ends_update:
        return None
    # A folder's name is the same on every engine, even on one that had the call twice.
    folder = PurePosixPath(str(body.get("weight_dir") or "")).name
    if _STEP.fullmatch(folder):
        return folder
    return str(int(version) + 1) if version.isdecimal() else "1"


class NameUpdates:
    """A plain ASGI middleware, so that it adds no work to any other route."""

    def __init__(self, app):
        self._app = app

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http" or scope["path"] not in _ROUTES:
            await self._app(scope, receive, send)
            return
        pieces = []

        async def keep_body():
            message = await receive()
            pieces.append(message.get("body", b""))
            return message

        async def name_first(message):
            if message["type"] == "http.response.start" and message["status"] == 200:
                engine = scope["app"].state.engine_client
                body = json.loads(b"".join(pieces) or b"{}") or {}
                name = version_after(scope["path"], body, await engine.get_weight_version())
                if name:
                    await engine.update_weight_version(name)
            await send(message)

        await self._app(scope, keep_body, name_first)

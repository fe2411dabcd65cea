"""A relay's side of one replica: its connections, and the calls that we make to it."""

import logging
from typing import Any

import msgspec
from msgspec import Raw, Struct

from prefixgate.gateway.body import Body, dumps
from prefixgate.gateway.link.messages import Row
from prefixgate.gateway.relay.exchange import fetch
from prefixgate.gateway.relay.failures import Broken, Declined, Unsupported
from prefixgate.gateway.relay.loader import Loader
from prefixgate.gateway.relay.upstream import Origin
from prefixgate.gateway.routes import Route

_log = logging.getLogger(__name__)

_QUICK_S = 5
_RENDER_S = 30


class _Rendered(Struct):
    token_ids: Raw


class Tokenized(Struct):
    tokens: list[int]
    token_strs: list[str] | None = None


class _Detokenized(Struct):
    prompt: str


class Endpoint:
    def __init__(self, replica: Row) -> None:
        self.replica = replica
        self.origin = Origin(replica.url, replica.api_key)
        self.adapters = Loader(replica.id)
        self.open_attempts = 0  # Of this relay.
        self.served_name = _served_name(replica)  # What the replica itself calls the model.
        self.endings: set[int] = set()  # Ids that are known to end its outputs.
        self._lacks_render: dict[str, int] = {}  # By route, the generation that was found to.
        self._warned = False

    def update(self, replica: Row) -> None:
        if replica.generation != self.replica.generation:
            self.adapters.forget()
        if (replica.url, replica.api_key) != (self.replica.url, self.replica.api_key):
            self.origin.close()
            self.origin = Origin(replica.url, replica.api_key)
        self.replica, self.served_name = replica, _served_name(replica)

    def naming(self, body: Body) -> dict[str, Any]:
        """The change that `body` needs if this replica knows the model by another name."""
        model = self.replica.model
        renamed = self.served_name != model and body.fields.get("model") == model
        return {"model": self.served_name} if renamed else {}

    async def render(self, route: Route, body: Body, *, media: bool = False) -> list[bytes]:
        """Each prompt's ids as a JSON array, made by the code that serves `route`."""
        replica = self.replica
        if self._lacks_render.get(route.path) == replica.generation:
            raise Unsupported("has no /render route")
        extra = self.naming(body) | ({"mm_payload": "none"} if media else {})
        if str(body.fields.get("model")) in self.adapters.paths:  # It may not be loaded here.
            extra["model"] = self.served_name
        try:
            rendered = await self.post(
                f"{route.path}/render", body.encode(extra), _Rendered | list[_Rendered], _RENDER_S
            )
        except Unsupported:
            if not self._warned:
                self._warned = True
                _log.warning(
                    "Replica %s has no %s/render, so ids that a reply does not carry cannot be "
                    "logged. vLLM offers that route with --enable-scale-out.",
                    replica.id,
                    route.path,
                )
            self._lacks_render[route.path] = replica.generation
            raise
        items = rendered if isinstance(rendered, list) else [rendered]
        return [bytes(item.token_ids) for item in items]

    async def tokenize(self, fields: dict[str, Any], timeout_s: float = _QUICK_S) -> Tokenized:
        body = dumps({"model": self.served_name, **fields})
        tokenized: Tokenized = await self.post("/tokenize", body, Tokenized, timeout_s)
        return tokenized

    async def detokenize(self, ids: list[int]) -> str:
        body = dumps({"model": self.served_name, "tokens": ids})
        detokenized: _Detokenized = await self.post("/detokenize", body, _Detokenized, _QUICK_S)
        return detokenized.prompt

    async def post(self, path: str, body: bytes, shape: Any, timeout_s: float) -> Any:
        try:
            reply = await fetch(self.origin, path, body, timeout_s)
        except TimeoutError:
            raise Broken(f"did not answer {path} within {timeout_s} s") from None
        if reply.status in (403, 404, 405, 501) and b"does not exist" not in reply.body:
            raise Unsupported(f"has no {path} route")
        if reply.status != 200:
            raise Declined(f"answered {path} with {reply.status}")
        try:
            return msgspec.json.decode(reply.body, type=shape)
        except ValueError as error:
            raise Declined(f"answered {path} in an unknown form ({error})") from None


def _served_name(replica: Row) -> str:
    names = [entry.get("id") for entry in replica.served if not entry.get("parent")]
    return replica.model if not names or replica.model in names else str(names[0])

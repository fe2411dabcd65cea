"""A relay's side of one replica: its connections, and the calls that we make to it."""

import logging
from collections.abc import Mapping
from time import monotonic
from typing import Any

import msgspec
from msgspec import Raw, Struct

from prefixgate.gateway.body import REMOVE, Body, dumps
from prefixgate.gateway.link.messages import ReplicaView
from prefixgate.gateway.relay.upstream.adapters import Adapter, AdapterLoader
from prefixgate.gateway.relay.upstream.connection import ConnectionPool
from prefixgate.gateway.relay.upstream.errors import (
    Broken,
    Declined,
    Reply,
    Unsupported,
)
from prefixgate.gateway.relay.upstream.exchange import fetch
from prefixgate.gateway.routes import Route
from prefixgate.replicas.control.desired import INITIAL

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
    """The connections to one replica, and what this relay has learned about its engine."""

    def __init__(
        self, replica: ReplicaView, adapters: Mapping[str, Adapter], *, openai: bool = False
    ) -> None:
        """`adapters` is the model's own table of the adapters in the settings."""
        self.replica = replica
        self.openai = openai  # It gets only what clients send, and no call of the gateway's own.
        self.connections = ConnectionPool(replica.url, replica.api_key, openai=self.openai)
        self.adapters = AdapterLoader(replica.id)
        self.open_attempts = 0  # Only this relay's are counted.
        self.served_name = _served_name(replica)  # What the replica itself calls the model.
        self.endings: set[int] = set()  # Ids that are known to end its outputs.
        self.traits: dict[object, Any] = {}  # The answers that `traits.py` has had.
        self._known_adapters = adapters
        self._lacks_render: dict[str, int] = {}  # By route, the generation that did not have it.
        self._warned = False
        self._halted_before_s, self._updated_at = 0.0, monotonic()
        self.update(replica)

    @property
    def halted(self) -> bool:
        """The engine generates nothing, because it is paused, asleep or busy with our own call."""
        return self.replica.state.resting or self.replica.excused

    def halted_s(self) -> float:
        """Read a clock that runs only while the engine is halted."""
        return self._halted_before_s + (monotonic() - self._updated_at if self.halted else 0)

    def update(self, replica: ReplicaView) -> None:
        self._halted_before_s, self._updated_at = self.halted_s(), monotonic()
        if replica.generation != self.replica.generation:
            self.adapters.forget()
            self.traits = {}
        if (replica.url, replica.api_key) != (self.replica.url, self.replica.api_key):
            self.connections.close()
            self.connections = ConnectionPool(replica.url, replica.api_key, openai=self.openai)
        self.replica, self.served_name = replica, _served_name(replica)
        sizes = {
            "gpu": replica.cache_tokens,
            "host": replica.host_tokens,
            "disk": replica.disk_tokens,
        }
        self.cache_sizes = {tier: size for tier, size in sizes.items() if size} or None
        # A launched engine gets a new key at each start, so it cannot be taken for the old one.
        self.connections.checks_weights = not (
            replica.launched or replica.weights in (None, INITIAL)
        )

    def naming(self, body: Body) -> dict[str, Any]:
        """Return the change that `body` needs if the engine knows its model by another name."""
        if self.openai:
            # A tenant's salt has served for routing, and such a server may refuse the field.
            ours = "cache_salt" in body.fields and b'"cache_salt"' not in body.raw
            changes: dict[str, Any] = {"cache_salt": REMOVE} if ours else {}
            same = body.fields.get("model") == self.served_name
            return changes if same else changes | {"model": self.served_name}
        asked = body.fields.get("model")
        if asked == self.replica.model:
            return {} if asked == self.served_name else {"model": self.served_name}
        adapter = self._known_adapters.get(asked) if isinstance(asked, str) else None
        return {"model": adapter.engine_name} if adapter else {}

    async def render(self, route: Route, body: Body, *, media: bool = False) -> list[bytes]:
        """Return each prompt's ids as a JSON array, made by the code that serves `route`."""
        replica = self.replica
        if self.openai or self._lacks_render.get(route.path) == replica.generation:
            raise Unsupported("The engine has no /render route.")
        extra = self.naming(body) | ({"mm_payload": "none"} if media else {})
        if str(body.fields.get("model")) in self._known_adapters:  # It may not be loaded here.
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

    async def call(self, path: str, body: bytes, timeout_s: float) -> Reply:
        """Make a call of the gateway's own. Raises UpstreamError."""
        if self.openai:
            raise Unsupported(f"With `engine: openai`, the gateway does not call {path} itself.")
        try:
            return await fetch(self.connections, path, body, timeout_s)
        except TimeoutError:
            raise Broken(f"The engine did not answer {path} within {timeout_s} s.") from None

    async def post(self, path: str, body: bytes, shape: Any, timeout_s: float) -> Any:
        """Make such a call, and read its reply as `shape`. Raises Declined for any other reply."""
        reply = await self.call(path, body, timeout_s)
        if reply.status in (403, 404, 405, 501) and b"does not exist" not in reply.body:
            raise Unsupported(f"The engine has no {path} route.")
        if reply.status != 200:
            raise Declined(f"The engine answered {path} with {reply.status}.")
        try:
            return msgspec.json.decode(reply.body, type=shape)
        except ValueError as error:
            raise Declined(f"The engine answered {path} in an unknown form ({error}).") from None


def _served_name(replica: ReplicaView) -> str:
    names = [entry.get("id") for entry in replica.served if not entry.get("parent")]
    return replica.model if not names or replica.model in names else str(names[0])

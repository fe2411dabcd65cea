"""A relay's side of one replica: its connections, and the calls that we make to it."""

import asyncio
import logging
from collections import defaultdict
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw, Struct

from prefixgate.gateway.body import Body, dumps
from prefixgate.gateway.errors import ApiError, quoted
from prefixgate.gateway.link.messages import ReplicaView
from prefixgate.gateway.relay.upstream.chunks import read_as
from prefixgate.gateway.relay.upstream.connection import ConnectionPool
from prefixgate.gateway.relay.upstream.errors import (
    JSON_TYPE,
    Broken,
    Declined,
    ErrorReply,
    Reply,
    Unsupported,
    UpstreamError,
)
from prefixgate.gateway.relay.upstream.exchange import fetch
from prefixgate.gateway.routes import Route

_log = logging.getLogger(__name__)

_LISTING_S, _LOADING_S = 30, 600  # It may have to be downloaded.

_QUICK_S = 5
_RENDER_S = 30


# Makes sure that a replica has an adapter from the settings before a request names it.
#
# The engine is asked, not told: other relays load adapters too, and a restart forgets them all. It
# pushes the least used out of its memory by itself, so none is unloaded to make room.


class _Listing(Struct):
    data: list[dict[str, Any]]


async def list_models(connections: ConnectionPool, timeout_s: float) -> list[dict[str, Any]] | None:
    """Raises UpstreamError or TimeoutError."""
    reply = await fetch(connections, "/v1/models", None, timeout_s)
    listing = read_as(_Listing, reply.body)
    return listing.data if listing and reply.status == 200 else None


class AdapterLoader:
    """For one replica."""

    def __init__(self, replica: str) -> None:
        self.paths: dict[str, str] = {}  # As the settings have them.
        self._replica = replica
        self._seen: dict[str, str] = {}  # The paths that the engine was last known to have.
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def forget(self) -> None:
        self._seen.clear()

    async def provide(self, connections: ConnectionPool, name: str) -> None:
        """Raises UpstreamError."""
        async with self._turns[name]:
            if (path := self.paths.get(name)) and self._seen.get(name) != path:
                try:
                    await self._load(connections, name, path)
                except TimeoutError:
                    raise Broken(f"did not load the adapter {quoted(name)} in time") from None
                self._seen[name] = path

    def has_forgotten(self, name: str | None, reply: Reply) -> bool:
        """By its reply to a request for the adapter: it has restarted unseen, or was told to."""
        if lacks := name in self.paths and reply.status == 404 and b"does not exist" in reply.body:
            self.forget()
        return lacks

    async def remove(self, connections: ConnectionPool, name: str) -> None:
        self._seen.pop(name, None)
        self._turns.pop(name, None)
        with suppress(UpstreamError, TimeoutError):
            await _unload(connections, name)

    async def _load(self, connections: ConnectionPool, name: str, path: str) -> None:
        entries = await list_models(connections, _LISTING_S) or ()
        if entry := next((each for each in entries if each.get("id") == name), None):
            if entry.get("root") == path:
                return
            await _unload(connections, name)  # Not in place: running requests keep the old one.
        body = dumps({"lora_name": name, "lora_path": path})
        reply = await fetch(connections, "/v1/load_lora_adapter", body, _LOADING_S)
        if reply.status != 200 and b"already been loaded" not in reply.body:
            raise self._refusal(name, reply)

    def _refusal(self, name: str, reply: Reply) -> ErrorReply:
        """Only the log quotes the engine, which names its own files."""
        cause = reply.body[:500].decode(errors="replace")
        if reply.body == b'{"detail":"Not Found"}':
            cause = "start it with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1."
        _log.warning("Replica %s cannot load the adapter %s: %s", self._replica, name, cause)
        message = (
            f"The adapter {quoted(name)} could not be loaded. The gateway's log has the cause."
        )
        return ErrorReply(Reply(502, [JSON_TYPE], ApiError(502, message).body()), blames=False)


async def _unload(connections: ConnectionPool, name: str) -> None:
    await fetch(connections, "/v1/unload_lora_adapter", dumps({"lora_name": name}), _LISTING_S)


class _Rendered(Struct):
    token_ids: Raw


class Tokenized(Struct):
    tokens: list[int]
    token_strs: list[str] | None = None


class _Detokenized(Struct):
    prompt: str


class Endpoint:
    def __init__(self, replica: ReplicaView) -> None:
        self.replica = replica
        self.connections = ConnectionPool(replica.url, replica.api_key)
        self.adapters = AdapterLoader(replica.id)
        self.open_attempts = 0  # Of this relay.
        self.served_name = _served_name(replica)  # What the replica itself calls the model.
        self.endings: set[int] = set()  # Ids that are known to end its outputs.
        self._lacks_render: dict[str, int] = {}  # By route, the generation that was found to.
        self._warned = False

    def update(self, replica: ReplicaView) -> None:
        if replica.generation != self.replica.generation:
            self.adapters.forget()
        if (replica.url, replica.api_key) != (self.replica.url, self.replica.api_key):
            self.connections.close()
            self.connections = ConnectionPool(replica.url, replica.api_key)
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
            reply = await fetch(self.connections, path, body, timeout_s)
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


def _served_name(replica: ReplicaView) -> str:
    names = [entry.get("id") for entry in replica.served if not entry.get("parent")]
    return replica.model if not names or replica.model in names else str(names[0])

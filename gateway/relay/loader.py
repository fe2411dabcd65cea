"""Makes sure that a replica has an adapter from the settings before a request names it.

The engine is asked, not told: other relays load adapters too, and a restart forgets them all. It
pushes the least used out of its memory by itself, so none is unloaded to make room.
"""

import asyncio
import logging
from collections import defaultdict
from contextlib import suppress
from typing import Any

from msgspec import Struct

from prefixgate.gateway.body import dumps
from prefixgate.gateway.errors import ApiError, quoted
from prefixgate.gateway.relay.chunks import read_as
from prefixgate.gateway.relay.exchange import fetch
from prefixgate.gateway.relay.failures import JSON_TYPE, Broken, Failed, Reply, UpstreamError
from prefixgate.gateway.relay.upstream import Origin

_log = logging.getLogger(__name__)

_QUICK_S, _LOADING_S = 30, 600  # It may have to be downloaded.


class _Listing(Struct):
    data: list[dict[str, Any]]


async def list_models(origin: Origin, timeout_s: float) -> list[dict[str, Any]] | None:
    """Raises UpstreamError or TimeoutError."""
    reply = await fetch(origin, "/v1/models", None, timeout_s)
    listing = read_as(_Listing, reply.body)
    return listing.data if listing and reply.status == 200 else None


class Loader:
    """For one replica."""

    def __init__(self, replica: str) -> None:
        self.paths: dict[str, str] = {}  # As the settings have them.
        self._replica = replica
        self._seen: dict[str, str] = {}  # The paths that the engine was last known to have.
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def forget(self) -> None:
        self._seen.clear()

    async def provide(self, origin: Origin, name: str) -> None:
        """Raises UpstreamError."""
        async with self._turns[name]:
            if (path := self.paths.get(name)) and self._seen.get(name) != path:
                try:
                    await self._load(origin, name, path)
                except TimeoutError:
                    raise Broken(f"did not load the adapter {quoted(name)} in time") from None
                self._seen[name] = path

    def has_forgotten(self, name: str | None, reply: Reply) -> bool:
        """By its reply to a request for the adapter: it has restarted unseen, or was told to."""
        if lacks := name in self.paths and reply.status == 404 and b"does not exist" in reply.body:
            self.forget()
        return lacks

    async def remove(self, origin: Origin, name: str) -> None:
        self._seen.pop(name, None)
        self._turns.pop(name, None)
        with suppress(UpstreamError, TimeoutError):
            await _unload(origin, name)

    async def _load(self, origin: Origin, name: str, path: str) -> None:
        entries = await list_models(origin, _QUICK_S) or ()
        if entry := next((each for each in entries if each.get("id") == name), None):
            if entry.get("root") == path:
                return
            await _unload(origin, name)  # Not in place: running requests keep the old one.
        body = dumps({"lora_name": name, "lora_path": path})
        reply = await fetch(origin, "/v1/load_lora_adapter", body, _LOADING_S)
        if reply.status != 200 and b"already been loaded" not in reply.body:
            raise self._refusal(name, reply)

    def _refusal(self, name: str, reply: Reply) -> Failed:
        """Only the log quotes the engine, which names its own files."""
        cause = reply.body[:500].decode(errors="replace")
        if reply.body == b'{"detail":"Not Found"}':
            cause = "start it with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1."
        _log.warning("Replica %s cannot load the adapter %s: %s", self._replica, name, cause)
        message = (
            f"The adapter {quoted(name)} could not be loaded. The gateway's log has the cause."
        )
        return Failed(Reply(502, [JSON_TYPE], ApiError(502, message).body()), blames=False)


async def _unload(origin: Origin, name: str) -> None:
    await fetch(origin, "/v1/unload_lora_adapter", dumps({"lora_name": name}), _QUICK_S)

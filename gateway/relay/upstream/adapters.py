"""The LoRA adapters of the settings, as the engines know them.

An engine caches blocks under an adapter's name, so the gateway loads each adapter under a name
that also holds a digest of its files: `poet@prefixgate-0123456789ab`. New files are then a new
adapter to every cache. The mark also shows which adapters a gateway loaded, so one that has left
the settings is never mistaken for the engine's own. Clients see only the name in the settings.
"""

import asyncio
import logging
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from hashlib import file_digest
from pathlib import Path
from typing import Any, Self

from msgspec import Struct
from xxhash import xxh3_64

from prefixgate.gateway.body import dumps
from prefixgate.gateway.errors import ApiError, quoted
from prefixgate.gateway.link.adapter_names import MARKED, VERSION_DIGITS, marked, unmarked
from prefixgate.gateway.relay.upstream.chunks import read_as
from prefixgate.gateway.relay.upstream.connection import ConnectionPool
from prefixgate.gateway.relay.upstream.errors import (
    JSON_TYPE,
    Broken,
    ErrorReply,
    Headers,
    Reply,
    UpstreamError,
)
from prefixgate.gateway.relay.upstream.exchange import Flow, Sink, fetch

_log = logging.getLogger(__name__)

_MARKED_BYTES = re.compile(MARKED.pattern.encode())
# Quotes inside JSON strings are escaped, so generated text cannot pass for this member.
_MARKED_MODEL = re.compile(rb'("model": ?"(?:[^"\\]|\\.)*?)%b"' % _MARKED_BYTES.pattern)
_FILES = ("adapter_*", "new_embeddings.*")  # A trainer's folder also holds its optimizer's state.
_LISTING_S = 30
_LOADING_S = 600  # The engine may have to download the adapter.


@dataclass(slots=True, frozen=True)
class Adapter:
    name: str
    path: str
    version: str

    @classmethod
    def read(cls, name: str, path: str) -> Self:
        """Digest the path and the files there, if this machine has them. This blocks."""
        digest = xxh3_64(path.encode(errors="replace"))
        with suppress(OSError, RuntimeError, ValueError):
            folder = Path(path).expanduser()
            for file in sorted(file for pattern in _FILES for file in folder.glob(pattern)):
                if file.is_file():
                    stat = file.stat()
                    digest.update(_digest_of(file, stat.st_ino, stat.st_size, stat.st_ctime_ns))
        return cls(name, path, digest.hexdigest()[:VERSION_DIGITS])

    @property
    def engine_name(self) -> str:
        return marked(self.name, self.version)


@lru_cache(maxsize=4096)
def _digest_of(file: Path, *identity: int) -> bytes:
    """`identity` changes with the file, so a reload reads only the files that are new."""
    with file.open("rb") as content:
        return file_digest(content, "sha256").digest()


class _Listing(Struct):
    data: list[dict[str, Any]]


async def list_models(connections: ConnectionPool, timeout_s: float) -> list[dict[str, Any]] | None:
    """Return the entries of an engine's /v1/models. Raises UpstreamError or TimeoutError."""
    reply = await fetch(connections, "/v1/models", None, timeout_s)
    listing = read_as(_Listing, reply.body)
    return listing.data if listing and reply.status == 200 else None


class AdapterLoader:
    """Loads adapters on one replica.

    It asks the engine what is there, because other relays load adapters too and a restart forgets
    them all. The engine pushes the least used out of its memory, so none is unloaded to make room.
    """

    def __init__(self, replica: str) -> None:
        self._replica = replica
        self._loaded: dict[str, Adapter] = {}
        self._loading: dict[Adapter, asyncio.Task[None]] = {}

    def has(self, adapter: Adapter) -> bool:
        return self._loaded.get(adapter.name) == adapter

    def forget(self) -> None:
        self._loaded.clear()

    async def load(self, connections: ConnectionPool, adapter: Adapter) -> None:
        """All requests that need an adapter share one load, and its UpstreamError if it fails."""

        def ended(task: asyncio.Task[None]) -> None:
            del self._loading[adapter]
            if not task.cancelled() and task.exception() is None:
                self._loaded[adapter.name] = adapter

        if adapter not in self._loading:
            self._loading[adapter] = asyncio.create_task(self._load(connections, adapter))
            self._loading[adapter].add_done_callback(ended)
        await asyncio.shield(self._loading[adapter])

    async def unload(self, connections: ConnectionPool, engine_name: str) -> None:
        """Requests that are running keep the adapter. A failure only leaves it there unused."""
        loaded = self._loaded.get(unmarked(engine_name))
        if loaded and loaded.engine_name == engine_name:
            del self._loaded[loaded.name]
        with suppress(UpstreamError, TimeoutError):
            body = dumps({"lora_name": engine_name})
            await fetch(connections, "/v1/unload_lora_adapter", body, _LISTING_S)

    async def _load(self, connections: ConnectionPool, adapter: Adapter) -> None:
        try:
            entries = await list_models(connections, _LISTING_S) or ()
            names = [str(entry.get("id")) for entry in entries]
            if adapter.engine_name in names:
                return
            for name in names:
                if name != adapter.name and unmarked(name) == adapter.name:  # An older version.
                    await self.unload(connections, name)
            body = dumps({"lora_name": adapter.engine_name, "lora_path": adapter.path})
            reply = await fetch(connections, "/v1/load_lora_adapter", body, _LOADING_S)
        except TimeoutError:
            message = f"The engine did not load the adapter {quoted(adapter.name)} in time."
            raise Broken(message) from None
        if reply.status != 200 and b"already been loaded" not in reply.body:
            raise self._refusal(adapter.name, reply)

    def _refusal(self, name: str, reply: Reply) -> ErrorReply:
        """Only the log quotes the engine, which names its own files."""
        cause = reply.body[:500].decode(errors="replace")
        if reply.body == b'{"detail":"Not Found"}':
            cause = "Start it with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1."
        _log.warning("Replica %s cannot load the adapter %s. %s", self._replica, name, cause)
        message = (
            f"The adapter {quoted(name)} could not be loaded. The gateway's log has the cause."
        )
        return ErrorReply(Reply(502, [JSON_TYPE], ApiError(502, message).body()), blames=False)


class UnmarkingSink:
    """Passes a reply on with the adapter's name as the client knows it."""

    def __init__(self, client: Sink) -> None:
        self._client = client

    @property
    def committed(self) -> bool:
        return self._client.committed

    async def send(self, reply: Reply) -> None:
        if reply.status == 200:
            body = _MARKED_MODEL.sub(rb'\1"', reply.body)
        else:
            body = _MARKED_BYTES.sub(b"", reply.body)
        await self._client.send(reply._replace(body=body))

    async def open(self, headers: Headers) -> None:
        await self._client.open(headers)

    def write(self, data: bytes) -> Flow | None:
        return self._client.write(_MARKED_MODEL.sub(rb'\1"', data))

    async def drain(self) -> None:
        await self._client.drain()

    async def close(self) -> None:
        await self._client.close()

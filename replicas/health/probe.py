"""The calls that the fleet makes to a replica. None of them raises."""

import asyncio
import errno
import ssl
from collections import Counter
from contextlib import aclosing
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, lru_cache
from time import monotonic
from typing import Any

import httpx
import msgspec

from prefixgate.replicas.health.metrics import Metrics, parse_metrics
from prefixgate.replicas.replica import Abandon, Replica

_MAX_REPLY_BYTES = 16 * 2**20
_QUOTED_BYTES = 400
_UNUSED_S = 8
SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class Fault(Enum):
    UNREACHABLE = auto()
    SILENT = auto()  # Connected, but no answer came; it may only be busy.
    UNHEALTHY = auto()
    KEY = auto()
    HUNG = auto()
    OURS = auto()  # The gateway has run out of sockets, which says nothing about the replica.

    @property
    def cause(self) -> Abandon:
        """If a replica's requests are given up for this."""
        return Abandon.CRASH if self in (Fault.UNREACHABLE, Fault.UNHEALTHY) else Abandon.HUNG


@dataclass(slots=True, frozen=True)
class Trouble:
    fault: Fault
    text: str  # Completes "It ...".


NO_ROUTE = Trouble(
    Fault.UNHEALTHY, "lacks the routes for this: start it with VLLM_SERVER_DEV_MODE=1"
)


@dataclass(slots=True, frozen=True)
class _Reply:
    status: int
    body: bytes

    def json(self) -> Any:
        try:
            return msgspec.json.decode(self.body) if self.status == 200 else None
        except (ValueError, RecursionError):
            return None


@cache
def client_tls() -> ssl.SSLContext:
    """For every call to a replica. Reading the system's authorities takes some 50 ms."""
    return ssl.create_default_context()


def new_client() -> httpx.AsyncBaseTransport:
    """Bare: an `AsyncClient` would add cookies, proxies and a fifth to the cost of a check."""
    return _Spread()


class _Spread(httpx.AsyncBaseTransport):
    """A pool for each address: a call costs httpx the square of its pool's size."""

    def __init__(self) -> None:
        self._pools: dict[bytes, httpx.AsyncHTTPTransport] = {}
        self._calls: Counter[bytes] = Counter()  # Those that wait for a reply.
        self._used_at: dict[bytes, float] = {}

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        await self._close_unused()
        address = request.url.netloc
        if address not in self._pools:
            limits = httpx.Limits(
                max_connections=None, max_keepalive_connections=1, keepalive_expiry=4
            )
            self._pools[address] = httpx.AsyncHTTPTransport(verify=client_tls(), limits=limits)
        self._calls[address] += 1
        try:
            return await self._pools[address].handle_async_request(request)
        finally:
            self._calls[address] -= 1
            self._used_at[address] = monotonic()

    async def aclose(self) -> None:
        for pool in list(self._pools.values()):
            await pool.aclose()

    async def _close_unused(self) -> None:
        """httpx closes an expired connection only when its pool is used, and addresses go away."""
        oldest = monotonic() - _UNUSED_S
        for address, used_at in self._used_at.items():
            if used_at < oldest and not self._calls[address]:
                del self._used_at[address], self._calls[address]
                await self._pools.pop(address).aclose()
                return


class Probe:
    def __init__(self, client: httpx.AsyncBaseTransport, replica: Replica) -> None:
        self._client = client
        self._replica = replica

    async def health(self, within_s: float) -> Trouble | None:
        reply = await self._call("/health", within_s)
        if isinstance(reply, Trouble):
            return reply
        if not 200 <= reply.status < 300:
            return Trouble(Fault.UNHEALTHY, f"answers /health with {reply.status}")
        return None

    async def metrics(self, within_s: float) -> Metrics | None:
        page = await self.metrics_page(within_s)
        return None if page is None else parse_metrics(page)

    async def metrics_page(self, within_s: float) -> bytes | None:
        reply = await self._call("/metrics", within_s)
        return None if isinstance(reply, Trouble) or reply.status != 200 else reply.body

    async def models(self, within_s: float) -> list[dict[str, Any]] | Trouble | None:
        """None if it has no list. vLLM asks for no key on /health, so a wrong one shows here."""
        reply = await self._call("/v1/models", within_s)
        if isinstance(reply, Trouble):
            return reply if reply.fault is Fault.KEY else None
        match reply.json():
            case {"data": list(entries)}:
                return [e for e in entries if isinstance(e, dict) and isinstance(e.get("id"), str)]
        return None

    async def event_sources(self, within_s: float) -> object:
        reply = await self._call("/kv_event_sources", within_s)
        return None if isinstance(reply, Trouble) else reply.json()

    async def read(self, path: str, within_s: float) -> Any:
        """Its JSON, or NO_ROUTE. None on any other failure."""
        reply = await self._call(path, within_s)
        if isinstance(reply, Trouble):
            return None
        return NO_ROUTE if 400 <= reply.status < 500 else reply.json()

    async def order(self, path: str, body: object, within_s: float) -> Trouble | None:
        reply = await self._call(path, within_s, b"" if body is None else msgspec.json.encode(body))
        if isinstance(reply, Trouble):
            return reply
        if reply.status in (404, 405):
            return NO_ROUTE
        words = " ".join(reply.body[:_QUOTED_BYTES].decode(errors="replace").split())
        text = f"answers {path.partition('?')[0]} with {reply.status}: {words}"
        return None if reply.status == 200 else Trouble(Fault.UNHEALTHY, text)

    async def generates(self, within_s: float) -> bool:
        """Whether the engine's loop still turns, which /health does not show."""
        reply = await self._call(f"/health_generate?timeout_s={within_s:g}", within_s)
        if isinstance(reply, _Reply) and reply.status in (404, 405, 501):
            # A prompt of ids, since the engine may have no tokenizer.
            body = {"model": self._replica.model, "prompt": [1], "max_tokens": 1}
            reply = await self._call("/v1/completions", within_s, msgspec.json.encode(body))
        if isinstance(reply, Trouble):
            return reply.fault in (Fault.OURS, Fault.KEY)
        # A refusal of the request, as from a model that only embeds, is no proof of a hang.
        return reply.status < 500 or reply.status == 501

    async def _call(
        self, path: str, within_s: float, body: bytes | None = None
    ) -> _Reply | Trouble:
        route = path.partition("?")[0]
        try:
            async with asyncio.timeout(within_s):
                try:
                    reply = await self._send(path, body)
                except (httpx.RemoteProtocolError, httpx.ReadError):
                    reply = await self._send(path, body)  # It closed an idle connection just then.
        except (httpx.ConnectError, httpx.InvalidURL, UnicodeError) as error:
            cause = _root_cause(error)
            ours = isinstance(cause, OSError) and cause.errno in SHORTAGES
            reason = "connection refused" if isinstance(cause, ConnectionRefusedError) else cause
            return Trouble(
                Fault.OURS if ours else Fault.UNREACHABLE, f"cannot be reached: {reason}"
            )
        except TimeoutError:
            return Trouble(Fault.SILENT, f"does not answer {route} within {within_s:g} s")
        except (httpx.HTTPError, OSError) as error:  # Its text could quote the key.
            return Trouble(Fault.SILENT, f"breaks off {route} ({type(error).__name__})")
        if reply.status == 401 or (reply.status == 403 and route == "/v1/models"):
            advice = "check its model's `api_key`"
            if self._replica.launched:
                advice = "it must take its key from VLLM_API_KEY"
            return Trouble(Fault.KEY, f"refuses authentication ({reply.status}): {advice}")
        return reply

    async def _send(self, path: str, body: bytes | None) -> _Reply:
        url, key = self._replica.url + path, self._replica.api_key
        request, content = _get(url, key) if body is None else _post(url, key, body), bytearray()
        async with aclosing(await self._client.handle_async_request(request)) as response:
            async for chunk in response.aiter_bytes():
                content += chunk
                if len(content) > _MAX_REPLY_BYTES:
                    break
        return _Reply(response.status_code, bytes(content))


@lru_cache(1024)  # Parsing its URL is a tenth of a call's cost.
def _get(url: str, key: str | None) -> httpx.Request:
    return httpx.Request("GET", url, headers=_authorization(key))


def _post(url: str, key: str | None, body: bytes) -> httpx.Request:
    headers = _authorization(key) | {"content-type": "application/json"}
    return httpx.Request("POST", url, headers=headers, content=body)


def _authorization(key: str | None) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"} if key else {}


def _root_cause(error: BaseException) -> BaseException:
    """httpx wraps the system's error three times, and has a group of them for several addresses."""
    if isinstance(error, BaseExceptionGroup):
        return _root_cause(error.exceptions[0])
    inner = error.__cause__ or (None if getattr(error, "errno", None) else error.__context__)
    return _root_cause(inner) if inner else error

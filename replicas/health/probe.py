"""The calls that the fleet makes to a replica. None of them raises."""

import asyncio
import errno
import re
import ssl
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache, lru_cache
from typing import Any, Self

import aiohttp
import msgspec
from yarl import URL

from prefixgate.config.elsewhere import names_version
from prefixgate.replicas.replica import AbandonCause, Replica
from prefixgate.routing.messages import EngineLoad

# The page has a thousand lines and is read every few seconds, so only these are parsed.
_SAMPLE = re.compile(
    rb"\nvllm:(num_requests_running|num_requests_waiting|(?:kv|gpu)_cache_usage_perc|"
    rb"(?:prompt|generation|spec_decode_num_accepted)_tokens_total|"
    rb"(?:external_)?prefix_cache_queries_total)"
    rb"(?:\{.*\})? +(\S+)"
)
_GAUGE_OF_RANK = re.compile(
    rb"\nvllm:(num_requests_running|num_requests_waiting|(?:kv|gpu)_cache_usage_perc)"
    rb'\{(?:.*,)?engine="(\d{1,4})".*\} +(\S+)'
)
_CACHE_INFO = re.compile(rb"\nvllm:cache_config_info\{(.*)\}")
_HOST_TOKENS = re.compile(
    rb'\nvllm:kv_offload_config_info\{.*cpu_kv_cache_size_tokens="(\d{1,15})"'
)
_BY_TIER = re.compile(rb'\nvllm:prompt_tokens_cached_by_source_total\{.*source="(\w+)".*\} +(\S+)')
_LOADS = re.compile(
    rb"\nvllm:kv_offload_((?:load|tiering_read)_(?:bytes|time))_total(?:\{.*\})? +(\S+)"
)
_TIER_NAMES = {b"device": "gpu", b"host": "host", b"disk": "disk"}  # Any other is `remote`.
_NUMERIC_LABEL = re.compile(rb'(\w+)="(\d{1,15})"')

_MAX_REPLY_BYTES = 16 * 2**20
_QUOTED_BYTES = 400
_KEEP_ALIVE_S = 4  # Below the 5 s after which vLLM closes an idle connection.
_ALIVE = (404, 405, 429, 501)  # It has no list of models, or does not want to be asked so often.
SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


@dataclass(slots=True, frozen=True)
class EngineMetrics:
    """The few figures that the gateway reads from an engine's /metrics. A missing one is None."""

    load: EngineLoad | None
    tokens: float | None  # Prompt and generated tokens since the engine started.
    block_size: int | None
    cache_tokens: int | None
    host_tokens: int | None = None
    hits: dict[str, int] = field(default_factory=dict)  # Cached tokens so far, by tier.
    ranks: dict[int, EngineLoad] = field(default_factory=dict)  # By number, if there are several.
    generated: float = 0  # It has generated this many tokens since it started,
    accepted: float | None = None  # and this many of them were drafts, if it speculates.

    @property
    def busy(self) -> bool:
        return self.load is not None and self.load.running + self.load.waiting > 0


def parse_metrics(page: bytes) -> EngineMetrics:
    page = b"\n" + page
    samples = _by_name(_SAMPLE.findall(page))

    load = _load(samples)
    ranks = _loads_by_rank(page) if len(samples[b"num_requests_running"]) > 1 else {}
    tokens = samples[b"prompt_tokens_total"] + samples[b"generation_tokens_total"]

    info = _CACHE_INFO.search(page)
    labels = {name: int(value) for name, value in _NUMERIC_LABEL.findall(info[1] if info else b"")}
    block = labels.get(b"block_size", 0)
    blocks = labels.get(b"num_gpu_blocks", 0) // (len(ranks) or 1)  # vLLM sums it over the ranks.
    capacity = labels.get(b"kv_cache_size_tokens") or blocks * block

    sizes = [int(size) for size in _HOST_TOKENS.findall(page)]
    # An engine with any tier asks it for whatever the GPU lacks.
    asked_below = samples[b"external_prefix_cache_queries_total"]
    none = sum(samples[b"prefix_cache_queries_total"]) and asked_below and not sum(asked_below)
    host = sum(sizes) // (len(ranks) or 1) if sizes else 0 if none else None
    hits: Counter[str] = Counter()
    for source, counts in _by_name(_BY_TIER.findall(page)).items():
        hits[_TIER_NAMES.get(source, "remote")] += int(sum(counts))
    total = sum(tokens) if tokens else None
    accepted = samples[b"spec_decode_num_accepted_tokens_total"]
    return EngineMetrics(
        load=load,
        tokens=total,
        block_size=block or None,
        cache_tokens=capacity or None,
        host_tokens=host,
        hits=dict(hits),
        ranks=ranks,
        generated=sum(samples[b"generation_tokens_total"]),
        accepted=sum(accepted) if accepted else None,
    )


def _load(samples: defaultdict[bytes, list[float]]) -> EngineLoad | None:
    if not (running := samples[b"num_requests_running"]):
        return None
    usage = samples[b"kv_cache_usage_perc"] or samples[b"gpu_cache_usage_perc"] or [0]
    waiting = samples[b"num_requests_waiting"]
    return EngineLoad(int(sum(running)), int(sum(waiting)), min(max(usage), 1))


def _loads_by_rank(page: bytes) -> dict[int, EngineLoad]:
    found: defaultdict[int, list[tuple[bytes, bytes]]] = defaultdict(list)
    for name, number, value in _GAUGE_OF_RANK.findall(page):
        found[int(number)].append((name, value))
    loads = {number: load for number, each in found.items() if (load := _load(_by_name(each)))}
    return loads if len(loads) > 1 else {}


def load_speeds(page: bytes) -> dict[str, float]:
    """Bytes a second, for each tier that has loaded anything."""
    sums = {name: sum(each) for name, each in _by_name(_LOADS.findall(b"\n" + page)).items()}
    return {
        tier: sums.get(stem + b"_bytes", 0) / seconds
        for tier, stem in (("host", b"load"), ("disk", b"tiering_read"))
        if (seconds := sums.get(stem + b"_time"))
    }


def _by_name(found: list[tuple[bytes, bytes]]) -> defaultdict[bytes, list[float]]:
    samples: defaultdict[bytes, list[float]] = defaultdict(list)
    for name, text in found:
        with suppress(ValueError):
            if 0 <= (value := float(text)) < 2**63:
                samples[name].append(value)
    return samples


class Fault(Enum):
    UNREACHABLE = auto()
    SILENT = auto()  # Connected, but no answer came; it may only be busy.
    UNHEALTHY = auto()
    KEY = auto()
    HUNG = auto()
    OURS = auto()  # The gateway has run out of sockets, which says nothing about the replica.

    @property
    def cause(self) -> AbandonCause:
        """The cause to give if a replica's requests are abandoned for this fault."""
        return (
            AbandonCause.CRASH
            if self in (Fault.UNREACHABLE, Fault.UNHEALTHY)
            else AbandonCause.HUNG
        )


@dataclass(slots=True, frozen=True)
class ProbeFailure:
    fault: Fault
    text: str  # A sentence about the replica.


NO_ROUTE = ProbeFailure(
    Fault.UNHEALTHY,
    "It lacks the routes for pause, sleep and weights. Start it with VLLM_SERVER_DEV_MODE=1.",
)


@dataclass(slots=True, frozen=True)
class ProbeReply:
    status: int
    body: bytes

    def json(self) -> Any:
        try:
            return msgspec.json.decode(self.body) if self.status == 200 else None
        except (ValueError, RecursionError):
            return None


@cache
def client_tls() -> ssl.SSLContext:
    """All calls to replicas share this, as reading the system's authorities takes 50 ms."""
    return ssl.create_default_context()


class ProbeClient:
    """Keeps a connection open to each replica that is being checked."""

    def __init__(self) -> None:
        self._session: aiohttp.ClientSession | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def send(self, url: str, key: str | None, body: bytes | None) -> ProbeReply:
        """A GET, or with a body a POST. Raises aiohttp.ClientError, OSError or ValueError."""
        headers = {"authorization": f"Bearer {key}"} if key else {}
        if body is not None:
            headers["content-type"] = "application/json"
        self._session = self._session or _new_session()
        method, content = "GET" if body is None else "POST", bytearray()
        async with self._session.request(
            method, _parsed(url), headers=headers, data=body, allow_redirects=False
        ) as response:
            while len(content) <= _MAX_REPLY_BYTES and (chunk := await response.content.readany()):
                content += chunk
        return ProbeReply(response.status, bytes(content))

    async def aclose(self) -> None:
        if self._session:
            await self._session.close()


_parsed = lru_cache(8192)(URL)  # Parsing its URL is a tenth of what a call costs.


def _new_session() -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(
        limit=0, keepalive_timeout=_KEEP_ALIVE_S, use_dns_cache=False, ssl=client_tls()
    )
    return aiohttp.ClientSession(
        connector=connector, cookie_jar=aiohttp.DummyCookieJar(), timeout=aiohttp.ClientTimeout()
    )


class Probe:
    """The calls to one replica. Each returns a failure as a value."""

    def __init__(self, client: ProbeClient, replica: Replica) -> None:
        self._client = client
        self._replica = replica

    async def health(self, within_s: float) -> ProbeFailure | None:
        """An OpenAI server is well if it answers at all, with anything but an error of its own."""
        openai = self._replica.openai
        path = "/v1/models" if openai else "/health"
        reply = await self.call(path, within_s)
        if isinstance(reply, ProbeFailure):
            return reply
        if 200 <= reply.status < 300 or (openai and reply.status in _ALIVE):
            return None
        return ProbeFailure(Fault.UNHEALTHY, f"It answers {path} with {reply.status}.")

    async def metrics(self, within_s: float) -> EngineMetrics | None:
        page = await self.metrics_page(within_s)
        return None if page is None else parse_metrics(page)

    async def metrics_page(self, within_s: float) -> bytes | None:
        reply = await self.call("/metrics", within_s)
        return None if isinstance(reply, ProbeFailure) or reply.status != 200 else reply.body

    async def models(self, within_s: float) -> list[dict[str, Any]] | ProbeFailure | None:
        """What it serves, or None if it has no list. A wrong key shows here, unlike on /health."""
        reply = await self.call("/v1/models", within_s)
        if isinstance(reply, ProbeFailure):
            return reply if reply.fault is Fault.KEY else None
        match reply.json():
            case {"data": list(entries)}:
                return [e for e in entries if isinstance(e, dict) and isinstance(e.get("id"), str)]
        return None

    async def event_sources(self, within_s: float) -> object:
        reply = await self.call("/kv_event_sources", within_s)
        return None if isinstance(reply, ProbeFailure) else reply.json()

    async def read(self, path: str, within_s: float) -> Any:
        """Its JSON, or NO_ROUTE. None on any other failure."""
        reply = await self.call(path, within_s)
        if isinstance(reply, ProbeFailure):
            return None
        return NO_ROUTE if 400 <= reply.status < 500 else reply.json()

    async def order(self, path: str, body: object, within_s: float) -> ProbeFailure | None:
        reply = await self.call(path, within_s, b"" if body is None else msgspec.json.encode(body))
        if isinstance(reply, ProbeFailure):
            return reply
        if reply.status in (404, 405):
            return NO_ROUTE
        words = " ".join(reply.body[:_QUOTED_BYTES].decode(errors="replace").split())
        text = f"It answers {path.partition('?')[0]} with {reply.status}: {words.rstrip('.')}."
        return None if reply.status == 200 else ProbeFailure(Fault.UNHEALTHY, text)

    async def generates(self, within_s: float) -> bool:
        """Whether the engine's loop still turns, which /health does not show."""
        reply = await self.call(f"/health_generate?timeout_s={within_s:g}", within_s)
        if isinstance(reply, ProbeReply) and reply.status in (404, 405, 501):
            # A prompt of ids, since the engine may have no tokenizer.
            path, body = "/v1/completions", {"model": self._replica.model, "prompt": [1]}
            if self._replica.openai:
                name = next((entry["id"] for entry in self._replica.served), self._replica.model)
                chat = [{"role": "user", "content": "a"}]
                path, body = "/v1/chat/completions", {"model": name, "messages": chat}
            reply = await self.call(path, within_s, msgspec.json.encode(body | {"max_tokens": 1}))
        if isinstance(reply, ProbeFailure):
            return reply.fault in (Fault.OURS, Fault.KEY)
        # A refusal of the request, as from a model that only embeds, is no proof of a hang.
        return reply.status < 500 or reply.status == 501

    async def call(
        self, path: str, within_s: float, body: bytes | None = None
    ) -> ProbeReply | ProbeFailure:
        route, replica = path.partition("?")[0], self._replica
        if replica.openai and not route.startswith("/v1/"):
            return ProbeReply(404, b"")
        if replica.openai and names_version(replica.url):
            path = path.removeprefix("/v1")
        try:
            async with asyncio.timeout(within_s):
                try:
                    reply = await self._client.send(replica.url + path, replica.api_key, body)
                except aiohttp.ServerDisconnectedError:  # It closed an idle connection just then.
                    reply = await self._client.send(replica.url + path, replica.api_key, body)
        except (aiohttp.ClientConnectorError, ValueError) as error:
            cause = getattr(error, "os_error", error)
            number = getattr(cause, "errno", None)
            reason = "connection refused" if number == errno.ECONNREFUSED else cause
            fault = Fault.OURS if number in SHORTAGES else Fault.UNREACHABLE
            return ProbeFailure(fault, f"It cannot be reached: {reason}.")
        except TimeoutError:
            return ProbeFailure(Fault.SILENT, f"It does not answer {route} within {within_s:g} s.")
        except (aiohttp.ClientError, OSError) as error:  # Its text could quote the key.
            return ProbeFailure(Fault.SILENT, f"It breaks off {route} ({type(error).__name__}).")
        if reply.status == 401 or (reply.status == 403 and route == "/v1/models"):
            advice = "check its model's `api_key`"
            if self._replica.launched:
                advice = "it must take its key from VLLM_API_KEY"
            return ProbeFailure(Fault.KEY, f"It refuses authentication ({reply.status}): {advice}.")
        return reply

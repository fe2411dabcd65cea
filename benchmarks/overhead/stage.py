"""Starts each router on engines of its own, and reads its CPU time and memory."""

import asyncio
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import mkdtemp

import psutil

from benchmarks.bench.processes import HOST, BenchError, call, free_ports, metric, running
from benchmarks.bench.routers import Backend, Contender, Router, started_router
from benchmarks.overhead import bodies
from benchmarks.overhead.client import Client
from benchmarks.overhead.engine.cache import BLOCK_TOKENS
from benchmarks.overhead.engine.replies import MODEL

RELEASE = " (release)"  # It ends the label of a row that an earlier release runs.

_START_S = 120.0
_SETTLE_S = 120.0
_QUIET_S = 0.2  # Longer than the token log gathers records for.
# The client leaves some streams. Its next turns do not hold the reply that the engine gave, so
# prefixgate locates that drift in each, as it must for a model whose reasoning is stripped.
_EXPECTED_WARNINGS = ("cancelled", "turn_drift")


@dataclass(frozen=True, slots=True)
class Row:
    label: str
    command: str | None  # As a `Contender`'s. None: the client talks to an engine.
    events: bool = False
    replicas: int = 4
    cache_tokens: int = 1 << 20
    host_tokens: int = 0  # With these, the replicas also share a disk.
    release: Path | None = None  # The checkout that runs it, if that is not this one.

    @property
    def ours(self) -> bool:
        return (self.command or "").startswith("prefixgate")

    def twin(self, release: Path) -> "Row":
        """The same row, as an earlier release runs it."""
        return replace(self, label=self.label + RELEASE, release=release)


STRING = Row("prefixgate, string", "prefixgate")
STRING_EVENTS = Row("prefixgate, string, events", "prefixgate", events=True)
TOKEN = Row("prefixgate, token", "prefixgate hashing=token")
TOKEN_EVENTS = Row("prefixgate, token, events", "prefixgate hashing=token", events=True)
# On one core it would admit only 4,096 requests at once.
SMG = Row("smg", "smg --policy cache_aware --max-concurrent-requests 8192")
VLLM_ROUTER = Row("vllm-router", "vllm-router --policy cache_aware")
ROUND_ROBIN = Row("vllm-router, round robin", "vllm-router --policy round_robin")
DIRECT = Row("no router", None)
ROUTERS = {
    "string": STRING,
    "string-events": STRING_EVENTS,
    "token": TOKEN,
    "token-events": TOKEN_EVENTS,
    "smg": SMG,
    "vllm-router": VLLM_ROUTER,
    "round-robin": ROUND_ROBIN,
}


@dataclass(frozen=True, slots=True)
class Site:
    peers: Path  # Holds their programs.
    scratch: Path
    tokenizer: Path
    router_core: int


class Subject:
    """A row's router while it runs."""

    def __init__(self, row: Row, url: str, router: Router | None, pids: Sequence[int]) -> None:
        self.row, self.url, self.router = row, url, router
        self.client = Client(row.label, url)
        self.idle_share = 0.0  # Of a core, with no requests.
        self._pids = pids

    def cpu_s(self) -> float:
        """Of all its threads, past and present, by Linux's clock for each process."""
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in self._pids)

    def core(self) -> "Subject":
        """The core's process alone."""
        assert self.router is not None
        listed = self.router.ask_admin("/admin/gateways")
        return Subject(self.row, self.url, None, [e["pid"] for e in listed if e["role"] == "core"])

    def memory_mb(self) -> float:
        return sum(psutil.Process(pid).memory_info().rss for pid in self._pids) / 1e6

    def metric(self, name: str, **labels: str) -> float:
        return metric(f"{self.url}/metrics", name, **labels)

    async def settle(self) -> None:
        """Rotates prefixgate's log, so that writing and compressing it fall within a measurement.

        Left alone, that work comes every 64 MB, whatever is being measured by then.
        """
        if self.router is None or not self.row.ours:
            return
        await asyncio.sleep(_QUIET_S)
        log = self.router.token_log
        log.rename(f"{log}.seg{time.time_ns()}")
        await self.client.post(next(bodies.families(bodies.KB, "settle")))
        deadline = time.monotonic() + _SETTLE_S
        while not log.exists() or any(log.parent.glob(f"{log.name}.seg*[0-9]")):
            if time.monotonic() > deadline:
                raise BenchError(f"{self.row.label} did not compress its token log")
            await asyncio.sleep(0.02)

    def check(self) -> None:
        """Raises BenchError unless prefixgate did all its work."""
        if not self.row.ours:
            return
        expected = sum(self.metric("warnings_total", warning=name) for name in _EXPECTED_WARNINGS)
        if self.metric("warnings_total") > expected:
            raise BenchError(f"{self.row.label} logged requests with warnings")
        for name in ("token_log_dropped_records_total", "kv_event_gaps_total"):
            if count := self.metric(name):
                raise BenchError(f"{self.row.label} counted {count:g} in {name}")
        if bool(self.metric("kv_event_batches_total")) != self.row.events:
            raise BenchError(f"{self.row.label} did not follow the KV events as it should")


@contextmanager
def started(rows: Sequence[Row], site: Site) -> Iterator[list[Subject]]:
    with ExitStack() as stack:
        yield [stack.enter_context(_started(row, site)) for row in rows]


@contextmanager
def _started(row: Row, site: Site) -> Iterator[Subject]:
    folder = Path(mkdtemp(dir=site.scratch))
    with ExitStack() as stack:
        urls = stack.enter_context(_engines(row, site, folder))
        if row.command is None:
            yield Subject(row, urls[0], None, [])
            return
        backend = Backend(MODEL, urls, BLOCK_TOKENS, str(site.tokenizer))
        others = _descendants()
        with _on_core(site.router_core):
            contender = Contender(row.label, row.command, release=row.release)
            router = stack.enter_context(started_router(contender, backend, site.peers, folder))
        yield Subject(row, router.url, router, sorted(_descendants() - others))


@contextmanager
def _engines(row: Row, site: Site, folder: Path) -> Iterator[list[str]]:
    ports = free_ports(row.replicas)
    command = [
        *(sys.executable, "-m", "benchmarks.overhead.engine", *map(str, ports)),
        *("--tokenizer", str(site.tokenizer), "--cache-tokens", str(row.cache_tokens)),
        *("--host-tokens", str(row.host_tokens)),
        *(("--events", str(folder)) if row.events else ()),
    ]
    urls = [f"http://{HOST}:{port}" for port in ports]
    with running(command, folder / "engines.log", {}) as program:
        program.wait_until(lambda: call("GET", f"{urls[-1]}/health").is_success, _START_S)
        yield urls


@contextmanager
def _on_core(core: int) -> Iterator[None]:
    """A program that is started meanwhile stays there, and sizes its thread pools for that."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {core})
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def _descendants() -> set[int]:
    return {child.pid for child in psutil.Process().children(recursive=True)}

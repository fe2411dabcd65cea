"""A gateway process with launched simulated replicas, and what can be seen of it from outside."""

import asyncio
import json
import resource
import secrets
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any

import aiohttp
import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.bench.engines import SIMULATED, Launch, started_engines
from benchmarks.bench.processes import HOST, BenchError, Program, call, free_ports, running

MODEL = "simulated"
PARSERS = (
    "--enable-auto-tool-choice",
    "--tool-call-parser",
    "hermes",
    "--reasoning-parser",
    "olmo3",
)
UP = ("ready", "failing")  # One that fails is let back in by its next request.
MIB = 1 << 20
MEMORY_CAP = 10**9
PATIENCE_S = 180.0  # For what takes seconds on an idle machine.

ADMIN_KEY = secrets.token_hex()
AS_ADMIN = {"x-api-key": ADMIN_KEY}

_POLL_S = 0.1
# Polling would keep idle connections alive in turn, and they would be counted as left over.
_ONCE = {"Connection": "close"}


@dataclass(frozen=True, slots=True)
class Finding:
    """One line of a trial's report."""

    holds: bool
    text: str


@dataclass(frozen=True, slots=True)
class Stage:
    http: aiohttp.ClientSession
    program: Program
    port: int
    admin_url: str
    log: Path

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    @property
    def process(self) -> psutil.Process:
        return psutil.Process(self.program.process.pid)

    async def page(self, url: str, key: str = ADMIN_KEY) -> str:
        """Waits for a core, if there is none."""
        deadline = monotonic() + PATIENCE_S
        while True:
            async with self.http.get(
                url, headers=_ONCE | {"Authorization": f"Bearer {key}"}
            ) as response:
                if response.status != 503 or monotonic() > deadline:
                    return await response.text()

    async def admin(self, path: str) -> list[dict[str, Any]]:
        listed: list[dict[str, Any]] = json.loads(await self.page(self.admin_url + path))
        return listed

    async def replicas(self) -> list[dict[str, Any]]:
        return await self.admin("/admin/replicas")

    async def pids(self, *roles: str) -> set[int]:
        return {
            each["pid"] for each in await self.admin("/admin/gateways") if each["role"] in roles
        }

    async def all_ready(self) -> bool:
        return all(replica["state"] in UP for replica in await self.replicas())

    async def metrics(self, *names: str, url: str | None = None, key: str = ADMIN_KEY) -> list[int]:
        """The sum of each name's series: the gateway's, or those of the replica at `url`."""
        lines = (await self.page(f"{url or self.url}/metrics", key)).splitlines()
        wanted = "\n".join(line for line in lines if line.startswith(names))
        samples = [s for family in text_string_to_metric_families(wanted) for s in family.samples]
        return [round(sum(s.value for s in samples if s.name == name)) for name in names]

    def cap_memory(self, size: int) -> None:
        """Past it an allocation fails. Unlike a cgroup, this needs no privilege."""
        resource.prlimit(self.process.pid, resource.RLIMIT_DATA, (size, size))

    def peak_memory(self) -> int:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024

    def raised_nothing(self) -> Finding:
        _, found, after = self.program.output.read_text(errors="replace").partition("Traceback")
        if found:
            return Finding(False, f"the gateway logged an exception{after[:2000]}")
        return Finding(
            self.program.process.poll() is None, "the gateway runs and logged no exception"
        )


@asynccontextmanager
async def staged(
    folder: Path, replicas: int, flags: Sequence[str], **sections: Mapping[str, object]
) -> AsyncIterator[Stage]:
    """Yields once every replica is ready. `sections` are those of the settings file."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    port, admin_port = free_ports(2)
    log, config = folder / "tokens.jsonl", folder / "prefixgate.yaml"
    settings = {
        **sections,
        "models": [{"name": MODEL, "engine": "sim", "replicas": replicas, "args": flags}],
        "server": {
            **sections.get("server", {}),
            "port": port,
            "admin_port": admin_port,
            **admin_settings(folder),
        },
        "health": {**sections.get("health", {}), "log_dir": str(folder / "replicas")},
        "token_log": {"path": str(log)},
        "usage": {"path": str(folder / "usage.db")},
    }
    config.write_text(json.dumps(settings))
    command = [sys.executable, "-m", "prefixgate", "serve", str(config)]
    async with AsyncExitStack() as stack:
        program = stack.enter_context(running(command, folder / "gateway.log", {}))
        program.wait_until(
            lambda: call("GET", f"http://{HOST}:{port}/ready").is_success, PATIENCE_S
        )
        http = await stack.enter_async_context(session())
        stage = Stage(http, program, port, f"http://{HOST}:{admin_port}", log)
        await until(stage.all_ready, "the replicas to start")
        yield stage


def admin_settings(folder: Path) -> dict[str, str]:
    return {"admin_key": ADMIN_KEY, "state_dir": str(folder / "state")}


def session() -> aiohttp.ClientSession:
    # It drops an idle connection well before the gateway would, so none closes as it is used.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=1)
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())


@asynccontextmanager
async def fault_free_engine(folder: Path, flags: Sequence[str] = ()) -> AsyncIterator[str]:
    """The URL of an engine with no gateway and no delay, which says what a text should be."""
    launch = Launch(SIMULATED, MODEL, 1, ["--sim-speed", "inf", *flags], {})
    with started_engines(launch, folder, tcp_events=False) as (url,):
        yield url


async def comes_true(condition: Callable[[], Awaitable[object]], within_s: float) -> bool:
    deadline = monotonic() + within_s
    while not await condition():
        if monotonic() > deadline:
            return False
        await asyncio.sleep(_POLL_S)
    return True


async def until(condition: Callable[[], Awaitable[object]], what: str) -> None:
    if not await comes_true(condition, PATIENCE_S):
        raise BenchError(f"waited {PATIENCE_S:g} s for {what}")

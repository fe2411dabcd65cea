"""Faults of the gateway itself: two gateways in a cluster, each with a core and two relays."""

import asyncio
import json
import sqlite3
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from time import monotonic
from typing import Any

import aiohttp
import psutil

from benchmarks.bench.engines import SIMULATED, Launch, started_engines
from benchmarks.bench.processes import HOST, call, free_ports, running
from prefixgate.loadtest.client.reply import CHAT, MeasuredReply, ReplyError, check_status, words
from tests.chaos.stage import (
    AS_ADMIN,
    MODEL,
    PATIENCE_S,
    Finding,
    admin_settings,
    comes_true,
    session,
    until,
)

_ENGINES = Launch(SIMULATED, MODEL, 4, (), {})
_RELAYS, _CLIENTS, _PROBES = 2, 16, 8
_BACK_WITHIN_S = 10.0
_CUT_S = 8.0  # Longer than either end waits for the other.
_SAVED_S = 3.0  # The index is kept for the next core by then.
_FAILURES = (ReplyError, aiohttp.ClientError, TimeoutError)


class Wire:
    """Carries connections to a port until it is cut, and then swallows all that is sent."""

    def __init__(self, port: int) -> None:
        self.cut = False
        self._port = port
        self._carrying: list[object] = []  # While it is cut, nothing else may refer to a task.

    async def carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._carrying.append(asyncio.current_task())
        with suppress(OSError, asyncio.CancelledError):
            far_reader, far_writer = await asyncio.open_connection(HOST, self._port)
            try:
                await asyncio.gather(self.pump(reader, far_writer), self.pump(far_reader, writer))
            finally:
                far_writer.close()
        writer.close()

    async def pump(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while data := await reader.read(1 << 16):
            if not (self.cut or writer.is_closing()):
                writer.write(data)
        if not self.cut:
            writer.close()


@dataclass(slots=True)
class _Site:
    http: aiohttp.ClientSession
    wire: Wire
    ports: list[int] = field(default_factory=list)
    admin_urls: list[str] = field(default_factory=list)
    gateways: list[psutil.Process] = field(default_factory=list)
    served: list[float] = field(default_factory=list)  # When each request ended.
    kills: list[float] = field(default_factory=list)  # Of relays, which may lose usage.
    failed: list[str] = field(default_factory=list)

    async def admin(self, path: str, body: object = None, gateway: int = 0) -> Any:
        """None while no core answers."""
        method, url = "GET" if body is None else "POST", self.admin_urls[gateway] + path
        with suppress(aiohttp.ClientError):
            async with self.http.request(method, url, json=body, headers=AS_ADMIN) as response:
                return await response.json() if response.ok else None
        return None

    async def processes(self, role: str) -> list[psutil.Process]:
        listed = await self.admin("/admin/gateways") or []
        return [psutil.Process(each["pid"]) for each in listed if each["role"] == role]

    async def is_whole(self) -> bool:
        return len(await self.processes("relay")) == 2 * _RELAYS

    async def ask(self, port: int, seed: object) -> MeasuredReply:
        reply = MeasuredReply(True, monotonic())
        body = {**_chat(seed), "stream": True, "stream_options": {"include_usage": True}}
        async with self.http.post(f"http://{HOST}:{port}{CHAT}", json=body) as sent:
            if sent.status != 200:
                check_status(sent.status, await sent.read())
            async for data in sent.content.iter_any():
                reply.feed(data, monotonic())
        reply.end(monotonic())
        self.served.append(monotonic())
        return reply

    async def keep_asking(self, client: int, stopping: asyncio.Event) -> None:
        while not stopping.is_set():
            try:
                await asyncio.wait_for(self.ask(self.ports[client % 2], client), PATIENCE_S)
            except _FAILURES as error:
                self.failed.append(repr(error))


def _chat(seed: object) -> dict[str, object]:
    messages = [{"role": "user", "content": words(str(seed), 400)}]
    return {"model": MODEL, "messages": messages, "max_tokens": 32, "ignore_eos": True}


async def _strike_core(site: _Site, *, freeze: bool) -> int:
    """Each fault returns how many requests it may cost."""
    (core,) = await site.processes("core")
    (core.suspend if freeze else core.kill)()
    return 0


async def _kill_relay(site: _Site) -> int:
    def clients(relay: psutil.Process) -> int:
        found = relay.net_connections("tcp")
        return sum(
            bool(each.raddr and each.laddr and each.laddr.port in site.ports) for each in found
        )

    relay = max(await site.processes("relay"), key=clients)
    relay.suspend()  # So that its connections hold still while they are counted.
    held = clients(relay)
    relay.kill()
    site.kills.append(monotonic())
    return held


async def _cut_link(site: _Site) -> int:
    site.wire.cut = True
    await asyncio.sleep(_CUT_S)
    site.wire.cut = False
    return 0


OUTAGES: dict[str, Callable[[_Site], Awaitable[int]]] = {
    "SIGKILL of the core": partial(_strike_core, freeze=False),
    "SIGSTOP of the core": partial(_strike_core, freeze=True),
    "SIGKILL of a relay": _kill_relay,
    "a cut link": _cut_link,
}


async def outages(folder: Path, rounds: int, say: Callable[[str], None]) -> list[Finding]:
    findings, stopping, seeds = [], asyncio.Event(), count(_CLIENTS)
    async with _staged(folder) as site:
        clients = asyncio.gather(*(site.keep_asking(n, stopping) for n in range(_CLIENTS)))
        try:
            for name in [*OUTAGES] * rounds:
                findings.append(await _inflict(site, name, [next(seeds) for _ in range(_PROBES)]))
                say(findings[-1].text)
        finally:
            stopping.set()
            await clients

        async def idle() -> bool:
            replicas = await site.admin("/admin/replicas")
            return bool(replicas) and not any(replica["in_flight"] for replica in replicas)

        left = f"no lease is left after {len(site.served) + len(site.failed):,} requests"
        findings.append(Finding(await comes_true(idle, _BACK_WITHIN_S), left))
        return [*findings, await _kill_all(site, folder / "usage.db")]


async def _kill_all(site: _Site, usage: Path) -> Finding:
    stopping = asyncio.Event()
    clients = asyncio.gather(*(site.keep_asking(n, stopping) for n in range(_CLIENTS)))
    await asyncio.sleep(_SAVED_S)
    for process in [each for gateway in site.gateways for each in (*gateway.children(), gateway)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    site.kills.append(monotonic())
    stopping.set()
    await clients
    safe = sum(not any(kill - 1 < at < kill + 0.1 for kill in site.kills) for at in site.served)
    with closing(sqlite3.connect(usage)) as file:
        sound = file.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        (counted,) = file.execute("SELECT sum(requests) FROM usage").fetchone()
    return Finding(
        sound and safe <= counted <= len(site.served) + len(site.failed),
        f"after SIGKILL of every process, the usage file is {'sound' if sound else 'damaged'} and "
        f"has {counted:,} of {len(site.served):,} requests, of which {safe:,} ended over a second "
        "before any kill",
    )


async def _inflict(site: _Site, name: str, probes: list[int]) -> Finding:
    """The probes are cached before the fault and not sent during it, so only an index has them."""

    async def routes_right() -> bool:
        asked = (site.admin("/admin/route", _chat(seed), seed % 2) for seed in probes)
        routes = await asyncio.gather(*asked)
        return all(route and route["match"] > 0.8 for route in routes) and await site.is_whole()

    await asyncio.gather(*(site.ask(site.ports[0], seed) for seed in probes))
    await asyncio.sleep(_SAVED_S)
    before = len(site.failed)
    allowed = await OUTAGES[name](site)
    began = monotonic()
    await comes_true(routes_right, PATIENCE_S)
    took_s = monotonic() - began
    replies = await asyncio.gather(*(site.ask(site.ports[seed % 2], seed) for seed in probes))
    hits, failed = sum(bool(reply.cached_tokens) for reply in replies), site.failed[before:]
    return Finding(
        len(failed) <= allowed and hits == len(probes) and took_s <= _BACK_WITHIN_S,
        f"{name}: {len(failed)} requests failed, and it held {allowed}; routing was back in "
        f"{took_s:.1f} s, and {hits} of {len(probes)} warm prompts hit",
    )


@asynccontextmanager
async def _staged(folder: Path) -> AsyncIterator[_Site]:
    """The second gateway reaches the first through the wire."""
    async with AsyncExitStack() as stack:
        urls = stack.enter_context(started_engines(_ENGINES, folder, tcp_events=False))
        wire_port, *ports = free_ports(7)
        site = _Site(await stack.enter_async_context(session()), Wire(ports[0]))
        stack.callback((await asyncio.start_server(site.wire.carry, HOST, wire_port)).close)
        for number, first in enumerate((ports[0], wire_port)):
            own, port, admin_port = ports[number::2]
            peers = [f"{HOST}:{first}", f"{HOST}:{ports[1]}"]
            settings = {
                "server": {
                    "port": port,
                    "admin_port": admin_port,
                    "workers": _RELAYS,
                    **admin_settings(folder),
                },
                "cluster": {"key": folder.name, "address": f"{HOST}:{own}", "peers": peers},
                "models": [{"name": MODEL, "urls": urls}],
                "token_log": {"path": str(folder / "tokens.jsonl")},
                "usage": {"path": str(folder / "usage.db")},
            }
            (config := folder / f"gateway-{number}.yaml").write_text(json.dumps(settings))
            command = [sys.executable, "-m", "prefixgate", "serve", str(config)]
            program = stack.enter_context(running(command, config.with_suffix(".log"), {}))
            ready = partial(_is_ready, f"http://{HOST}:{port}/ready")
            await asyncio.to_thread(program.wait_until, ready, PATIENCE_S)
            site.gateways.append(psutil.Process(program.process.pid))
            site.ports.append(port)
            site.admin_urls.append(f"http://{HOST}:{admin_port}")
        await until(site.is_whole, "the gateways to join")
        yield site


def _is_ready(url: str) -> bool:
    return call("GET", url).is_success

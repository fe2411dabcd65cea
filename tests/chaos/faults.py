"""The faults. Each strikes as its block is entered, and is over when the block has been left."""

import asyncio
import os
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from random import Random
from typing import Any

from benchmarks.bench.processes import BenchError
from tests.chaos.stage import AS_ADMIN, UP, Stage, until

ROLLING = "rolling restart"
OF_THE_CORE = {"SIGKILL of the core": signal.SIGKILL, "SIGSTOP of the core": signal.SIGSTOP}

_REQUESTS_STRUCK = 3

# It yields an event that is set once the fleet has recovered.
_Fault = Callable[[Stage, Random], AbstractAsyncContextManager[asyncio.Event]]


@asynccontextmanager
async def _signal(number: int, stage: Stage, rng: Random) -> AsyncIterator[asyncio.Event]:
    victim = await _busy_replica(stage, rng)
    os.kill(victim["pid"], number)
    async with _replacing(stage, [victim]) as recovered:
        yield recovered


@asynccontextmanager
async def _signal_core(number: int, stage: Stage, rng: Random) -> AsyncIterator[asyncio.Event]:
    (core,), relays = await stage.pids("core"), await stage.pids("relay")
    os.kill(core, number)

    async def replaced() -> bool:
        return core not in await stage.pids("core") and await stage.pids("relay") == relays

    async with _recovering(replaced) as recovered:
        yield recovered


@asynccontextmanager
async def _rolling_restart(stage: Stage, rng: Random) -> AsyncIterator[asyncio.Event]:
    old = await stage.replicas()
    await _post(stage, f"{stage.admin_url}/admin/restart", {})
    async with _replacing(stage, old) as recovered:
        yield recovered


@asynccontextmanager
async def _bad_replies(
    choices: list[dict[str, object]], stage: Stage, rng: Random
) -> AsyncIterator[asyncio.Event]:
    victim = await _busy_replica(stage, rng)
    url = f"{victim['url']}/sim/faults"  # Unlike the routes that generate, it takes no key.
    fault = {**rng.choice(choices), "after_chunks": rng.randrange(16), "count": _REQUESTS_STRUCK}
    await _post(stage, url, fault)
    async with _replacing(stage, []) as recovered:
        yield recovered
    if any(replica["pid"] == victim["pid"] for replica in await stage.replicas()):
        await _post(stage, url, {})


FAULTS: dict[str, _Fault] = {
    "SIGKILL": partial(_signal, signal.SIGKILL),
    "SIGSTOP": partial(_signal, signal.SIGSTOP),
    "reset": partial(_bad_replies, [{"cut": "reset"}]),
    "500": partial(_bad_replies, [{"status": 500}]),
    "early end": partial(_bad_replies, [{"cut": cut} for cut in ("close", "error", "abort")]),
    ROLLING: _rolling_restart,
    **{name: partial(_signal_core, number) for name, number in OF_THE_CORE.items()},
}


def _replacing(
    stage: Stage, old: list[dict[str, Any]]
) -> AbstractAsyncContextManager[asyncio.Event]:
    pids = {replica["pid"] for replica in old}

    async def replaced() -> bool:
        return all(r["state"] in UP and r["pid"] not in pids for r in await stage.replicas())

    return _recovering(replaced)


@asynccontextmanager
async def _recovering(is_whole: Callable[[], Awaitable[bool]]) -> AsyncIterator[asyncio.Event]:
    recovered = asyncio.Event()
    watching = asyncio.create_task(until(is_whole, "the fleet to recover"))
    watching.add_done_callback(lambda _: recovered.set())
    try:
        yield recovered
        await watching
    finally:
        watching.cancel()


async def _busy_replica(stage: Stage, rng: Random) -> dict[str, Any]:
    await until(stage.all_ready, "the fleet to be whole")
    replicas = [replica for replica in await stage.replicas() if replica["pid"]]
    rng.shuffle(replicas)
    return max(replicas, key=lambda replica: replica["in_flight"] > 0)


async def _post(stage: Stage, url: str, body: dict[str, object]) -> None:
    async with stage.http.post(url, json=body, headers=AS_ADMIN) as response:
        if not response.ok:
            raise BenchError(f"{url} answered {response.status}: {await response.text()}")

import asyncio
from contextlib import asynccontextmanager

from tests.support.gateway import COMPLETIONS, gateway_on_sims
from tests.support.gateways import pids
from tests.support.waiting import until

HASTY = {"health": {"stall_s": 1.5, "interval_s": 0.05}, "routing": {"queue_timeout_s": 1}}
WEIGHTS = "x-prefixgate-weights"
LONG = {"max_tokens": 120, "ignore_eos": True}


@asynccontextmanager
async def controlled(folder, count=2, flags=(), model=None, **sections):
    flags, model = ("--sim-control", "--sim-speed", 1, *flags), {"control": True, **(model or {})}
    async with gateway_on_sims(folder, count, flags, model=model, **sections) as gateway:
        yield gateway


async def order(gateway, operation, status=200, **body):
    reply = await gateway.admin("POST", f"/admin/{operation}", json=body)
    assert reply.status_code == status, reply.text
    return reply.json()


async def states(gateway):
    reply = await gateway.admin("GET", "/admin/replicas")
    return [replica["state"] for replica in reply.json()] if reply.is_success else None


async def until_states(gateway, *wanted, within=30):
    async def reached():
        return await states(gateway) == list(wanted)

    await until(reached, within)


async def until_another_core(gateway, old):
    """The pid of the core that has replaced that one."""

    async def another():
        return next((pid for pid in await pids(gateway, "core") if pid != old), None)

    return await until(another, 60)


async def under_way(gateway, path=COMPLETIONS, **body):
    """A request that has had its first tokens, as a task."""

    def generated():
        return sum(sim.driver.metrics._generated for sim in gateway.engines)

    before = generated()
    body = body if path == "/generate" else {"prompt": "Once", **LONG, **body}
    task = asyncio.create_task(gateway.post(path, body))
    await until(lambda: generated() >= before + 3)
    return task


async def checks(sim, count):
    """Lets that many of the gateway's checks pass, as a measure of time."""

    def seen():
        return sum(request.path == "/is_paused" for request in sim.received)

    before = seen()
    await until(lambda: seen() >= before + count)


def checkpoint(folder, name):
    (folder / name).mkdir(exist_ok=True)
    return str(folder / name)

"""Gateways of several processes, and clusters of them."""

import asyncio
import json
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from tempfile import TemporaryDirectory

import httpx

from tests.support.gateway import PROGRAM, Client, gateway_before, gateway_process, text_of, user
from tests.support.sim import sim_engine
from tests.support.texts import prose
from tests.support.waiting import free_port, until

SYSTEM = {"role": "system", "content": prose("system", 200)}


@asynccontextmanager
async def engines_with_events(count, *flags):
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(TemporaryDirectory())  # A socket's path must be short.
        engines = []
        for number in range(count):
            config = {
                "enable_kv_cache_events": True,
                "endpoint": f"ipc://{folder}/events{number}",
                "replay_endpoint": f"ipc://{folder}/replay{number}",
            }
            engine = sim_engine("--kv-events-config", json.dumps(config), *flags)
            engines.append(await stack.enter_async_context(engine))
        yield engines


def cluster_sections(count):
    peers = [f"127.0.0.1:{free_port()}" for _ in range(count)]
    return [{"key": "a test's key", "address": address, "peers": peers} for address in peers]


@asynccontextmanager
async def member_before(folder, engines, cluster, **sections):
    """A gateway in this event loop, with a folder of its own, once it follows the KV events."""
    (own := folder / f"gateway-{free_port()}").mkdir()
    more = {"cluster": cluster} if cluster else {}
    async with gateway_before(own, *engines, **more, **sections) as gateway:

        async def followed():
            return all(replica["kv_events"] for replica in await gateway.replicas())

        await until(followed)
        yield gateway


@contextmanager
def successor(folder, config, *flags, within=60):
    (own := folder / f"successor-{free_port()}").mkdir()
    with gateway_process(own, [*PROGRAM, "serve", str(config), *flags], within=within) as running:
        yield running


async def pids(gateway, role):
    """Empty while no core answers."""
    try:
        reply = await gateway.admin("GET", "/admin/gateways", headers={"connection": "close"})
    except httpx.TransportError:
        return []
    return (
        [each["pid"] for each in reply.json() if each["role"] == role] if reply.is_success else []
    )


async def has_relays(gateway, count):
    async def counted():
        return len(found := await pids(gateway, "relay")) == count and found

    return await until(counted, 60)


@asynccontextmanager
async def connections_to(gateway, count):
    """Clients that each keep one connection, and so one relay."""
    async with AsyncExitStack() as stack:
        clients = []
        for _ in range(count):
            client = Client(
                gateway.url,
                gateway.admin_url,
                gateway.log,
                gateway.model,
                await gateway.admin_key(),
            )
            await stack.enter_async_context(client.http)
            await client.http.get("/health")
            clients.append(client)
        yield clients


async def match_of(gateway, prompt):
    reply = await gateway.admin("POST", "/admin/route", json={"messages": [user(prompt)]})
    return reply.json()["match"] if reply.is_success else 0


async def hit_rate(fronts, seed):
    """Of conversations whose every turn goes through the next front."""
    slots, usages = asyncio.Semaphore(4), []

    async def talk(number):
        messages = [SYSTEM]
        for turn in range(4):
            messages.append(user(prose(f"{seed} {number} {turn}", 200)))
            async with slots:
                reply = await fronts[(number + turn) % len(fronts)].chat(messages)
            messages.append({"role": "assistant", "content": text_of(reply)})
            usages.append(reply.json()["usage"])

    await asyncio.gather(*map(talk, range(24)))
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    return cached / sum(usage["prompt_tokens"] for usage in usages)

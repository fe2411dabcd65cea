"""Fleets in the states that the status page must tell apart."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import count

from aiohttp import ClientSession, TCPConnector

from tests.support.gateway import CHAT, served, user
from tests.support.sim import MODEL, sim_engine
from tests.support.texts import prose
from tests.support.waiting import until

KEYS = [{"key": name, "name": name} for name in ("crawler", "chat")]


def bearer(key):
    return {"authorization": f"Bearer {key}"}


async def status_of(gateway):
    return (await gateway.admin("GET", "/admin/status")).json()


async def findings_of(gateway):
    """The subject of each kind of problem."""
    findings = (await status_of(gateway))["verdict"]["findings"]
    return {it["kind"]: it["subject"] for it in findings if it["level"] != "note"}


async def until_found(gateway, *kinds):
    async def found():
        await asyncio.sleep(0.1)
        return set(kinds) <= (problems := await findings_of(gateway)).keys() and problems

    return await until(found, 60)


@asynccontextmanager
async def fleet_of(folder, speeds, slots=4, model=None, **server):
    """`prefixgate serve` with two keys, before an engine of each speed."""
    async with AsyncExitStack() as stack:
        engines = [
            await stack.enter_async_context(
                sim_engine("--sim-speed", speed, "--max-num-seqs", slots)
            )
            for speed in speeds
        ]
        entry = {"name": MODEL, "tokenizer": "sim", "urls": [engine.url for engine in engines]}
        started = served(folder, [entry | (model or {})], server={"api_keys": KEYS, **server})
        gateway = await stack.enter_async_context(started)
        gateway.engines = engines
        yield gateway


@asynccontextmanager
async def chatting(gateway, key, users, words=30, turns=1, **fields):
    """Each user sends its next request as soon as it has a reply. All must be served."""

    # With httpx, so many users would wait in its pool of connections and not in the gateway.
    http = ClientSession(headers=bearer(key), connector=TCPConnector(limit=0, force_close=True))

    async def chat(number):
        for serial in count():
            messages = []
            for turn in range(turns):
                messages.append(user(prose(f"{key} {number} {serial} {turn} {words}", words)))
                body = {"model": gateway.model, "messages": messages, **fields}
                async with http.post(gateway.url + CHAT, json=body) as reply:
                    text = await reply.text()
                assert reply.status == 200, text
                messages.append({"role": "assistant", "content": "I see."})

    tasks = [asyncio.create_task(chat(number)) for number in range(users)]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        ends = await asyncio.gather(*tasks, return_exceptions=True)
        await http.close()
        assert [end for end in ends if not isinstance(end, asyncio.CancelledError)] == []

"""The gateway's own resources: descriptors, memory, and the time that keys take."""

import asyncio
import hashlib
import resource
from collections import Counter
from contextlib import AsyncExitStack, suppress

import psutil

from prefixgate.gateway import keys
from tests.chaos.excesses import connected, head
from tests.support.gateway import served
from tests.support.gateways import match_of
from tests.support.sim import MODEL, sim_engine
from tests.support.texts import prose
from tests.support.waiting import until

MIB = 1 << 20


async def test_our_own_shortages_blame_no_replica_and_hold_no_more_memory(tmp_path):
    async with AsyncExitStack() as stack:
        sims = [await stack.enter_async_context(sim_engine()) for _ in range(3)]
        models = [{"name": MODEL, "urls": [sim.url for sim in sims]}]
        gateway = await stack.enter_async_context(served(tmp_path, models))
        process = psutil.Process(gateway.running.process.pid)
        await unread_scrapes_hold_back_what_follows(gateway, process)
        await too_few_descriptors_eject_nobody(gateway, process, sims)


async def unread_scrapes_hold_back_what_follows(gateway, process):
    before, sent = process.memory_info().rss, 0
    async with connected(gateway.http.base_url.port) as (_, writer):
        writer.transport.pause_reading()
        writer.write(b"GET /metrics HTTP/1.1\r\nHost: a\r\n\r\n" * 300)
        writer.write(head(f"Content-Length: {1 << 30}"))
        with suppress(TimeoutError, ConnectionError):
            while sent < 200 * MIB:
                writer.write(bytes(MIB))
                await asyncio.wait_for(writer.drain(), 1)
                sent += MIB
        assert process.memory_info().rss - before < 30 * MIB


async def too_few_descriptors_eject_nobody(gateway, process, sims):
    warm = prose("warm", 600)
    await gateway.chat(warm)
    limits = process.rlimit(resource.RLIMIT_NOFILE)
    process.rlimit(resource.RLIMIT_NOFILE, (process.num_fds() + 100, limits[1]))
    for sim in sims:
        sim.fault(hang=True)
    calls = [asyncio.create_task(gateway.chat(f"hi {n}", stream=True)) for n in range(70)]
    await until(lambda: any(call.done() for call in calls))
    for sim in sims:
        sim.fault()
    replies = await asyncio.gather(*calls)
    process.rlimit(resource.RLIMIT_NOFILE, limits)
    assert Counter(reply.status_code for reply in replies).keys() == {200, 503}
    assert all("ulimit -n" in reply.text for reply in replies if reply.status_code == 503)
    assert [(r["state"], r["generation"]) for r in await gateway.replicas()] == [("ready", 0)] * 3
    assert await match_of(gateway, warm) > 0.9


def test_a_key_is_found_by_one_digest_however_many_there_are(monkeypatch):
    ring, digests = keys.Keyring(f"key-{n}" for n in range(2000)), []
    sha256 = hashlib.sha256
    monkeypatch.setattr(hashlib, "sha256", lambda data: digests.append(data) or sha256(data))
    assert ring.identify({"Authorization": "Bearer key-1234"}).key.key == "key-1234"
    assert digests == [b"key-1234"]

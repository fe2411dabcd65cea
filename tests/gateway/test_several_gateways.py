"""Gateways that are not joined, and share nothing but the engines."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

import httpx

from tests.support.gateway import CHAT, gateway_before, served, user
from tests.support.gateways import engines_with_events
from tests.support.sim import MODEL
from tests.support.texts import prose
from tests.support.waiting import until


@asynccontextmanager
async def gateways_before(folder, engines, count, hashing):
    """Each lists the engines in another order, so their ids for one engine differ."""
    async with AsyncExitStack() as stack:
        gateways = []
        for number in range(count):
            (own := folder / f"{count}-{number}").mkdir()
            listed = engines[number:] + engines[:number]
            gateway = gateway_before(own, *listed, routing={"hashing": hashing})
            gateways.append(await stack.enter_async_context(gateway))
        replicas = [r for client in gateways for r in client.gateway.fleet.replicas.values()]
        await until(lambda: all(replica.events for replica in replicas))
        yield gateways


async def test_a_gateway_that_starts_late_finds_what_the_first_one_cached(tmp_path):
    prompts = [prose(seed, 300) for seed in range(10)]
    async with engines_with_events(10) as engines:  # More than are scored for each request.
        async with gateways_before(tmp_path, engines, 1, "token") as (first,):
            homes = [first.engine_of(await first.complete(prompt)) for prompt in prompts]
        async with gateways_before(tmp_path, engines, 2, "token") as (_, late):

            async def caught_up():
                asked = (late.admin("POST", "/admin/route", json={"prompt": p}) for p in prompts)
                return all(reply.json()["match"] > 0.9 for reply in await asyncio.gather(*asked))

            await until(caught_up)
            assert [late.engine_of(await late.complete(prompt)) for prompt in prompts] == homes


async def test_killing_a_gateway_costs_only_its_own_open_requests(tmp_path):
    async def stream(gateway):
        async with gateway.stream(CHAT, messages=[user("Hello")], **long) as reply:
            return await reply.aread()

    long = {"max_tokens": 20, "ignore_eos": True}
    (tmp_path / "doomed").mkdir()
    async with engines_with_events(2) as engines:
        model = {"name": MODEL, "tokenizer": "sim", "urls": [engine.url for engine in engines]}
        async with (
            served(tmp_path / "doomed", [model]) as doomed,
            gateway_before(tmp_path, *engines) as survivor,
        ):
            for engine in engines:
                engine.fault(hang=True)
            lost, kept = (
                asyncio.gather(*(stream(gateway) for _ in range(4)), return_exceptions=True)
                for gateway in (doomed, survivor)
            )
            await until(lambda: sum(engine.in_flight for engine in engines) == 8)
            doomed.running.process.kill()
            assert all(isinstance(error, httpx.TransportError) for error in await lost)
            await until(lambda: sum(engine.in_flight for engine in engines) == 4)
            for engine in engines:
                engine.fault()
            assert all(body.endswith(b"data: [DONE]\n\n") for body in await kept)
            assert (await survivor.chat("And now?")).status_code == 200


async def test_a_gateway_that_sees_lasting_outside_load_advises_a_cluster_once(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr("prefixgate.routing.tuning.LASTING_S", 0)
    async with (
        engines_with_events(1, "--sim-speed", 1) as engines,
        gateways_before(tmp_path, engines, 2, "string") as (busy, idle),
    ):
        async with busy.stream(CHAT, messages=[user("Hi")], max_tokens=100_000, ignore_eos=True):
            await until(lambda: "`cluster`" in caplog.text)
            checks = len(engines[0].received)
            await until(lambda: len(engines[0].received) > checks + 12)
        assert (await idle.chat("hi")).status_code == 200
    assert caplog.text.count("`cluster`") == 1

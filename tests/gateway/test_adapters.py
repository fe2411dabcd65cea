"""Adapters that come and go while the gateway runs."""

import asyncio

from tests.support.gateway import gateway_before, gateway_on_sims
from tests.support.sim import sim_engine
from tests.support.waiting import until

RARELY = {"health": {"interval_s": 60}}


def listings(sim):
    return sum(request.path == "/v1/models" for request in sim.received)


async def test_an_adapter_is_found_as_soon_as_it_is_loaded(tmp_path):
    async with gateway_on_sims(tmp_path, 2, **RARELY) as gateway:
        holder = gateway.engines[1]
        holder.flags.lora_modules = [("poet", "/x")]
        assert gateway.engine_of(await gateway.chat("Hi", model="poet")) is holder
        assert (await gateway.http.get("/v1/models/poet")).json()["parent"] == gateway.model


async def test_an_engine_may_load_an_adapter_when_it_is_first_named(tmp_path):
    async with gateway_on_sims(tmp_path, **RARELY) as gateway:
        [sim] = gateway.engines
        handle = sim._routes["/tokenize"][1]

        def resolving(exchange):
            sim.flags.lora_modules = [("poet", "/x")] * (b"poet" in exchange.body)
            handle(exchange)

        sim._routes["/tokenize"] = "POST", resolving
        assert (await gateway.chat("Hi", model="poet")).json()["model"] == "poet"


async def test_names_that_nobody_has_are_404_and_cause_few_looks(tmp_path):
    async with gateway_on_sims(tmp_path, **RARELY) as gateway:
        [sim] = gateway.engines
        before = listings(sim)
        replies = await asyncio.gather(*(gateway.chat("Hi", model=f"m{n}") for n in range(40)))
        assert {reply.status_code for reply in replies} == {404}
        assert not sim.requests
        assert listings(sim) - before < 10


async def test_a_request_does_not_wait_for_a_holder_that_has_gone(tmp_path):
    async with (
        sim_engine("--lora-modules", "poet=/x", "bard=/y") as holder,
        sim_engine() as other,
        gateway_before(tmp_path, holder, other) as gateway,
    ):
        holder.stop()
        poet, bard = (asyncio.create_task(gateway.chat("Hi", model=m)) for m in ("poet", "bard"))

        async def is_out():
            return (await gateway.replicas())[0]["state"] == "failed"

        await until(is_out)
        other.flags.lora_modules = [("poet", "/x")]
        assert gateway.engine_of(await poet) is other
        await gateway.use(other)
        assert (await bard).status_code == 404

"""An adapter from the settings is known by its files, and only while the settings have it."""

import asyncio
from contextlib import AsyncExitStack

from tests.support.gateway import events_of, gateway_before, gateway_on_sims
from tests.support.sim import sim_engine
from tests.support.texts import prose

LOADING = ("--sim-control", "--enable-lora", "--max-cpu-loras", 16)
PROMPT = prose("adapter", 200)


def adapter_at(folder, weights):
    (folder / "poet").mkdir(exist_ok=True)
    (folder / "poet" / "adapter_model.safetensors").write_text(weights)
    return {"adapters": {"poet": str(folder / "poet")}}


async def cached_and_version(gateway):
    reply = await gateway.chat(PROMPT, model="poet")
    assert reply.json()["model"] == "poet"
    record = await gateway.record_of(reply)
    assert record["adapter"] == "poet"
    return record["cached_tokens"], record.get("adapter_version")


async def test_new_files_at_the_same_path_share_no_block_with_the_old(tmp_path):
    async with sim_engine(*LOADING) as sim:
        async with gateway_before(tmp_path, sim, model=adapter_at(tmp_path, "one")) as gateway:
            _, first = await cached_and_version(gateway)
            await gateway.use(sim)
            cached, same = await cached_and_version(gateway)
            assert (cached > 0, same) == (True, first)

            adapter_at(tmp_path, "two")
            await gateway.use(sim)
            cached, second = await cached_and_version(gateway)
            assert cached == 0
            assert len(sim.flags.lora_modules) == 1

            stream = await gateway.chat("Hi", model="poet", stream=True)
            assert {event["model"] for event in events_of(stream.text)} == {"poet"}

        async with gateway_before(tmp_path, sim, model=adapter_at(tmp_path, "three")) as gateway:
            cached, third = await cached_and_version(gateway)
    assert (cached, len({first, second, third})) == (0, 3)


async def test_files_that_change_with_no_reload_are_not_loaded_as_the_old_version(tmp_path):
    async with gateway_on_sims(tmp_path, 1, LOADING, model=adapter_at(tmp_path, "one")) as gateway:
        _, first = await cached_and_version(gateway)
        adapter_at(tmp_path, "two")
        gateway.engines[0].flags.lora_modules = []
        cached, second = await cached_and_version(gateway)
    assert (cached, second != first) == (0, True)


async def test_one_that_left_the_settings_is_404_after_a_restart(tmp_path):
    model = adapter_at(tmp_path, "one")
    # An earlier release loaded it under its plain name. The operator loaded `bard`.
    loaded = ("--lora-modules", f"poet={model['adapters']['poet']}", "bard=/y")
    async with sim_engine(*LOADING, *loaded) as sim:
        async with gateway_before(tmp_path, sim, model=model) as gateway:
            assert (await gateway.chat("Hi", model="poet")).status_code == 200
        async with gateway_before(tmp_path, sim) as gateway:
            listed = (await gateway.http.get("/v1/models")).json()["data"]
            assert [entry["id"] for entry in listed] == [gateway.model, "bard"]
            for name in {"poet", *dict(sim.flags.lora_modules)} - {"bard"}:
                assert (await gateway.chat("Hi", model=name)).status_code == 404


async def test_requests_that_wait_for_a_load_leave_a_frozen_replica(tmp_path):
    options = {"health": {"stall_s": 0.5}, "routing": {"policy": "round_robin"}}
    model = adapter_at(tmp_path, "one")
    async with gateway_on_sims(tmp_path, 2, LOADING, model=model, **options) as gateway:
        frozen, other = gateway.engines
        frozen._routes = {
            path: (method, lambda exchange: None) for path, (method, _) in frozen._routes.items()
        }
        asking = asyncio.gather(*(gateway.chat(f"{n}", model="poet") for n in range(6)))
        # That is less than the time limit on any one call to the frozen engine.
        replies = await asyncio.wait_for(asking, 25)
        assert [gateway.engine_of(reply) for reply in replies] == [other] * 6


async def test_a_resolver_is_found_without_tokenize_and_among_mistyped_names(tmp_path):
    async with gateway_on_sims(tmp_path, health={"interval_s": 60}) as gateway:
        [sim] = gateway.engines
        handle = sim.handle

        def resolving(exchange):
            if b'"poet"' in exchange.body:
                if exchange.target == "/tokenize":
                    return exchange.respond(404, b'{"detail":"Not Found"}')
                sim.flags.lora_modules = [("poet", "/x")]
            return handle(exchange)

        for connection in list(sim._connections):
            connection.close()
        sim.handle = resolving
        names = [*(f"typo{n}" for n in range(9)), "poet"]
        replies = await asyncio.gather(*(gateway.chat("Hi", model=name) for name in names))
    assert [reply.status_code for reply in replies] == [404] * 9 + [200]


async def test_a_mistyped_name_does_not_ask_every_replica(tmp_path):
    async with AsyncExitStack() as stack:
        sims = [await stack.enter_async_context(sim_engine()) for _ in range(12)]
        rarely = {"health": {"interval_s": 60}}
        gateway = await stack.enter_async_context(gateway_before(tmp_path, *sims, **rarely))

        def listings():
            return sum(each.path == "/v1/models" for sim in sims for each in sim.received)

        before = listings()
        assert (await gateway.chat("Hi", model="typo")).status_code == 404
        assert listings() - before <= 8

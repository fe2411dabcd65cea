"""Adapters from the settings, loaded where they are needed."""

import asyncio
import random

import pytest

from prefixgate.config.loader import build_settings
from tests.gateway.control.support import checkpoint
from tests.support.gateway import gateway_on_sims, gateway_with, settings_data, text_of
from tests.support.sim import MODEL
from tests.support.texts import prose
from tests.support.waiting import until

LOADING = ("--sim-control", "--enable-lora", "--max-cpu-loras", 16)


def loads(sim):
    return sum(request.path == "/v1/load_lora_adapter" for request in sim.received)


async def test_one_is_loaded_once_where_it_is_needed_and_again_when_it_is_lost(tmp_path):
    model = {"adapters": {"poet": checkpoint(tmp_path, "poet"), "typo": str(tmp_path / "no")}}
    async with gateway_on_sims(tmp_path, 2, LOADING, model=model) as gateway:
        assert (await gateway.http.get("/v1/models/poet")).json()["parent"] == MODEL
        assert not any(map(loads, gateway.engines))
        replies = await asyncio.gather(*(gateway.chat("Hi", model="poet") for _ in range(4)))
        holder = gateway.engine_of(replies[0])
        assert sorted(map(loads, gateway.engines)) == [0, 1]
        assert text_of(replies[0]) != text_of(await gateway.chat("Hi"))

        holder.flags.lora_modules = []
        assert text_of(await gateway.chat("Hi", model="poet")) == text_of(replies[0])

        refused = await gateway.chat("Hi", model="typo")
        assert refused.status_code == 502
        assert "could not be loaded" in refused.text
        assert str(tmp_path) not in refused.text
        assert await gateway.all_ready()


async def test_a_reload_adds_moves_and_removes_them_with_no_restart(tmp_path):
    def models(**adapters):
        paths = {name: checkpoint(tmp_path, folder) for name, folder in adapters.items()}
        return [{"name": MODEL, "engine": "sim", "replicas": 1, "adapters": paths}]

    async with gateway_with(tmp_path, models(poet="a", bard="b")) as gateway:
        poet, bard = [text_of(await gateway.chat("Hi", model=m)) for m in ("poet", "bard")]
        data = settings_data(tmp_path, models(poet="b", scribe="a"))
        await gateway.gateway.apply(build_settings(data, "the test"))
        assert text_of(await gateway.chat("Hi", model="poet")) == bard != poet
        assert text_of(await gateway.chat("Hi", model="scribe")) == poet
        assert (await gateway.chat("Hi", model="bard")).status_code == 404

        async def shown():
            [replica] = await gateway.replicas()
            return sorted(replica["adapters"]) == ["poet", "scribe"] and not replica["restarts"]

        await until(shown)
        await gateway.admin("POST", "/admin/restart?force&wait")
        assert text_of(await gateway.chat("Hi", model="scribe")) == poet


@pytest.mark.slow
@pytest.mark.long
async def test_fifty_on_four_replicas_need_a_fifth_of_the_loads_of_round_robin(tmp_path):
    """`-s` shows the counts, which are the engines' own."""
    names = [f"adapter-{n}" for n in range(50)]
    model = {"adapters": {name: checkpoint(tmp_path, name) for name in names}}

    async def count(policy, popularity):
        rng, clients = random.Random(0), asyncio.Semaphore(16)
        options = {"model": model, "routing": {"policy": policy}}
        async with gateway_on_sims(tmp_path, 4, (*LOADING, "--sim-speed", 1), **options) as gateway:

            async def ask(number, name):
                async with clients:
                    reply = await gateway.chat(prose(f"{number}", 100), model=name, max_tokens=8)
                assert reply.status_code == 200

            asked = rng.choices(names, popularity, k=1000)
            await asyncio.gather(*(ask(*each) for each in enumerate(asked)))
            served = [len(sim.requests) for sim in gateway.engines]
            return sum(sim.driver.metrics.adapter_loads for sim in gateway.engines), served

    for popularity in (None, [1 / rank for rank in range(1, 51)]):
        (ours, served), (theirs, _) = [await count(p, popularity) for p in ("cost", "round_robin")]
        print(f"\n{'skewed' if popularity else 'even'}: {ours} loads against {theirs}; {served}")
        assert ours <= theirs / 5
        assert max(served) < 500  # The most wanted one alone has over a fifth of the requests.

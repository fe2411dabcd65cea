"""Replicas with several data-parallel ranks, each of which has a cache of its own."""

import asyncio
import json
from collections import Counter

import pytest

from tests.support.gateway import CHAT, gateway_on_sims, gateway_with, text_of, user
from tests.support.gateways import cluster_sections, engines_with_events, hit_rate, member_before
from tests.support.sim import MODEL, sim_engine
from tests.support.texts import prose
from tests.support.waiting import until

EVENTS = {"enable_kv_cache_events": True, "endpoint": "tcp://*:0", "replay_endpoint": "tcp://*:0"}
RANKS = ("-dp", 3, "--kv-events-config", json.dumps(EVENTS))


async def keeps_each_prompt_on_its_rank(gateway, ranks, words=300):
    prompts = [prose(seed, words) for seed in range(2 * ranks)]
    first = [await gateway.record_of(await gateway.chat(prompt)) for prompt in prompts]
    again = [await gateway.record_of(await gateway.chat(prompt)) for prompt in prompts]
    places = [(record["replica"], record["rank"]) for record in first]
    assert len(set(places)) == ranks
    assert places == [(record["replica"], record["rank"]) for record in again]
    assert all(record["cached_tokens"] > words - 32 for record in again)


async def test_launched_ranks_are_followed_and_shown_under_one_replica(tmp_path):
    model = {"name": MODEL, "engine": "sim", "replicas": 1, "args": ["-dp", "2", "--sim-speed=inf"]}
    async with gateway_with(tmp_path, [model | {"cache": {"host_mb": 256}}]) as gateway:
        await keeps_each_prompt_on_its_rank(gateway, 2)
        (replica,) = await gateway.replicas()
        assert [(each["rank"], each["kv_events"]) for each in replica["ranks"]] == [
            (0, True),
            (1, True),
        ]
        assert replica["host_tokens"] == 128 * 2**20 // 131_072


@pytest.mark.parametrize("flags", [RANKS, RANKS[:2]], ids=["events", "no events"])
async def test_the_ranks_of_listed_replicas_are_found(tmp_path, flags):
    async with gateway_on_sims(tmp_path, 2, flags) as gateway:
        await keeps_each_prompt_on_its_rank(gateway, 6)
        assert {each["kv_events"] for each in await gateway.replicas()} == {flags is RANKS}


async def test_an_event_of_one_rank_leaves_the_others_caches_known(tmp_path):
    async with gateway_on_sims(tmp_path, 1, RANKS) as gateway:
        prompts = [prose(seed, 300) for seed in range(3)]
        ranks = [(await gateway.record_of(await gateway.chat(each)))["rank"] for each in prompts]
        driver = gateway.engines[0].drivers[ranks[0]]
        driver.reset_cache()
        driver.events.publish([])

        async def only_the_first_is_gone():
            asks = (
                gateway.admin("POST", "/admin/route", json={"messages": [user(each)]})
                for each in prompts
            )
            return [(await ask).json()["match"] > 0.9 for ask in asks] == [False, True, True]

        await until(only_the_first_is_gone)


async def test_load_is_spread_over_ranks_and_counted_for_each(tmp_path):
    async with gateway_on_sims(tmp_path, 1, RANKS) as gateway:
        (engine,) = gateway.engines
        engine.fault(count=None, cut="stall")
        asks = [asyncio.create_task(gateway.chat(prose(seed, 20))) for seed in range(6)]
        await until(lambda: engine.in_flight == 6)
        sent = Counter(request.headers["x-data-parallel-rank"] for request in engine.requests)
        assert sent == {"0": 2, "1": 2, "2": 2}
        assert await gateway.metric("prefixgate_rank_requests_in_flight", rank="1") == 2
        assert await gateway.metric("prefixgate_requests_in_flight") == 6
        for ask in asks:
            ask.cancel()
        await until(lambda: engine.in_flight == 0)


async def test_a_stream_leaves_all_the_ranks_of_a_replica_that_broke_it(tmp_path):
    async with gateway_on_sims(tmp_path, 2, RANKS) as gateway:
        body = {"messages": [user(prose("story", 300))], "max_tokens": 12, "stream": True}
        whole = await gateway.post(CHAT, body)
        gateway.engine_of(whole).fault(count=None, cut="reset", after_chunks=4)
        broken = await gateway.post(CHAT, body)
        record = await gateway.record_of(broken)
        assert (text_of(broken), record["attempts"]) == (text_of(whole), 2)


async def test_a_replica_may_come_back_with_another_number_of_ranks(tmp_path):
    async with gateway_on_sims(tmp_path, 1, RANKS) as gateway:
        (engine,) = gateway.engines
        engine.stop()
        async with sim_engine("--port", engine.port):

            async def single():
                (replica,) = await gateway.replicas()
                return replica["state"] == "ready" and not replica["ranks"]

            await until(single)
            records = [await gateway.record_of(await gateway.chat(str(n))) for n in range(3)]
            assert {(record["status"], record["rank"]) for record in records} == {(200, None)}


@pytest.mark.slow
async def test_a_cluster_routes_to_ranks_as_well_as_to_single_replicas(tmp_path):
    first, second = cluster_sections(2)
    async with (
        sim_engine(*RANKS) as ranked,
        member_before(tmp_path, [ranked], first) as one,
        member_before(tmp_path, [ranked], second) as other,
        engines_with_events(3) as singles,
        member_before(tmp_path, singles, None) as plain,
    ):
        assert await hit_rate([one, other], "ranks") >= 0.98 * await hit_rate([plain], "ranks")

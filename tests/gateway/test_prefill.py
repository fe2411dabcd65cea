"""Prefill apart from decode, on simulated engines that give wrong text for wrong blocks."""

import asyncio
import os
import signal
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import count

import httpx
import pytest

from prefixgate.gateway.relay import prefill
from tests.support.gateway import CHAT, COMPLETIONS, gateway_before, gateway_with, served
from tests.support.gateways import cluster_sections
from tests.support.pairs import RESPONSES, ROUTES, body_of, nixl, said
from tests.support.sim import MODEL, sim_engine
from tests.support.texts import prose
from tests.support.waiting import until

LONG = prose("long", 1500)


@asynccontextmanager
async def pools(folder, decoders=1, prefillers=1, flags=(), split="always", **sections):
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        first = [await enter(sim_engine(*nixl("kv_producer"), *flags)) for _ in range(prefillers)]
        second = [await enter(sim_engine(*nixl("kv_consumer"), *flags)) for _ in range(decoders)]
        model = {"prefill": {"urls": [each.url for each in first], "split": split}}
        model["prefill"] |= sections.pop("prefill", {})
        model |= sections.pop("model", {})
        gateway = await enter(gateway_before(folder, *second, model=model, **sections))
        gateway.prefillers, gateway.entry = first, model
        gateway.alone = await enter(httpx.AsyncClient(base_url=(await enter(sim_engine())).url))
        yield gateway


async def is_right(gateway, path=CHAT, prompt=LONG, **fields):
    """Returns its record."""
    body = body_of(path, prompt, **fields)
    reply = await gateway.post(path, body)
    assert said(reply) == said(await gateway.alone.post(path, json={"model": MODEL, **body}))
    return await gateway.record_of(reply)


def pulls(engine):
    return ["kv_transfer_params" in request.json for request in engine.requests]


async def test_every_route_gives_one_engines_text_and_ids_and_the_decoder_computes_nothing(
    tmp_path,
):
    async with pools(tmp_path, flags=("-dp", 2)) as gateway:
        for number, path in enumerate(ROUTES * 2):
            prompt = prose(number, 300)
            record = await is_right(gateway, path, prompt, stream=number >= len(ROUTES))
            body = body_of(path, prompt, model=MODEL)
            rendered = await gateway.alone.post(f"{path}/render", json=body)
            (ids,) = rendered.json() if path == COMPLETIONS else [rendered.json()]
            assert record["prompt_token_ids"] == ids["token_ids"]
            assert (record["prefill_replica"], record["attempts"]) == ("sim-model-prefill-0", 1)
            assert record["prefill_rank"] in (0, 1)
        page = (await gateway.http.get(f"{gateway.engines[0].url}/metrics")).text.splitlines()
        assert sum(float(line.split()[-1]) for line in page if "local_compute" in line) == 8
        assert await gateway.metric("prefixgate_split_requests_total") == 8
        roles = {each["id"]: each["role"] for each in await gateway.replicas()}
        assert roles == {"sim-model-0": "decode", "sim-model-prefill-0": "prefill"}


async def test_a_launched_pair_with_tiers_splits_only_what_pays(tmp_path):
    model = {"name": MODEL, "engine": "sim", "replicas": 1, "cache": {"host_mb": 512}}
    async with gateway_with(tmp_path, [model | {"prefill": {"replicas": 1}}]) as gateway:
        records = [await gateway.record_of(await gateway.chat(p)) for p in ("Hi", LONG, LONG)]
        assert [r["prefill_replica"] for r in records] == [None, "sim-model-prefill-0", None]
        costs = records[1]["decision"]["prefill"]
        assert costs["split"] < costs["plain"]
        assert records[2]["cached_tokens"] > 1400


async def test_prefill_replicas_are_chosen_by_prefix_and_their_hit_is_the_one_logged(tmp_path):
    async with pools(tmp_path, prefillers=3) as gateway:
        documents = [prose(number, 600) for number in range(3)]
        first = [await is_right(gateway, prompt=each) for each in documents]
        again = [await is_right(gateway, prompt=f"{each} Why?") for each in reversed(documents)]
        places = [record["prefill_replica"] for record in first]
        assert len(set(places)) == 3
        assert [record["prefill_replica"] for record in reversed(again)] == places
        assert [record["cached_tokens"] for record in first] == [0, 0, 0]
        assert all(abs(r["expected_cached_tokens"] - r["cached_tokens"]) < 100 for r in again)


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"n": 2, "temperature": 1}),
        (CHAT, {"prompt_logprobs": 0}),
        (COMPLETIONS, {"echo": True}),
        (COMPLETIONS, {"truncate_prompt_tokens": -1}),
        (RESPONSES, {"truncation": "auto"}),
    ],
)
async def test_what_needs_one_engine_is_not_split(tmp_path, path, fields):
    async with pools(tmp_path) as gateway:
        await is_right(gateway, path, "Hi", **fields)
        assert not gateway.prefillers[0].requests


async def test_a_client_cannot_send_transfer_parameters(tmp_path):
    async with pools(tmp_path) as gateway:
        reply = await gateway.chat("Hi", kv_transfer_params={"do_remote_decode": True})
        assert reply.status_code == 400
        assert not gateway.prefillers[0].requests


async def test_both_legs_lose_a_double_bos(tmp_path):
    async with pools(tmp_path) as gateway:
        record = await gateway.record_of(await gateway.complete(f"<|bos|>{LONG}"))
        assert record["prefill_replica"]
        assert record["prompt_token_ids"].count(1) == 1


@pytest.mark.parametrize(
    "fault",
    [{"status": 500}, {"status": 400}, {"cut": "reset"}, {"cut": "abort"}, {"exit_on": "long"}],
)
async def test_a_first_leg_that_fails_leaves_a_plain_request(tmp_path, fault):
    async with pools(tmp_path, prefillers=2, retry={"max_attempts": 1}) as gateway:
        for engine in gateway.prefillers:
            engine.fault(count=None, **fault)
        record = await is_right(gateway, stream=True)
        assert (record["prefill_replica"], record["warnings"]) == (None, ["prefill_failed"])
        assert pulls(gateway.engines[0]) == [False]
        assert sorted(bool(engine.requests) for engine in gateway.prefillers) == [False, True]
        assert await gateway.in_flight() == 0


async def test_with_no_prefill_replica_the_decoders_serve_alone(tmp_path):
    async with pools(tmp_path, prefillers=2, health={"interval_s": 60}) as gateway:
        gateway.prefillers[0].stop()
        records = [await is_right(gateway, prompt=prose(n, 50)) for n in range(2)]
        assert {record["prefill_replica"] for record in records} == {"sim-model-prefill-1"}
        gateway.prefillers[1].stop()
        records = [await is_right(gateway, prompt=prose(n, 60)) for n in range(2)]
        assert (records[-1]["prefill_replica"], records[-1]["attempts"]) == (None, 1)
        assert (await gateway.http.get("/ready")).is_success


async def test_a_hung_prefill_replica_gives_up_its_running_and_its_waiting_legs(tmp_path):
    async with pools(tmp_path, health={"stall_s": 0.5}) as gateway:
        gateway.prefillers[0].fault(hang=True)
        await asyncio.gather(*(is_right(gateway, prompt=prose(n, 9000)) for n in range(4)))
        assert await gateway.in_flight() == 0


@pytest.mark.parametrize("stream", [True, False])
async def test_a_decoders_error_is_followed_by_a_plain_request(tmp_path, stream):
    async with pools(tmp_path) as gateway:
        gateway.engines[0].fault(cut="error")
        await is_right(gateway, stream=stream)
        assert pulls(gateway.engines[0]) == [True, False]


@pytest.mark.parametrize("after_chunks", [0, 3])
async def test_parameters_are_never_used_twice(tmp_path, after_chunks):
    async with pools(tmp_path, decoders=2) as gateway:
        gateway.engines[0].fault(count=None, cut="reset", after_chunks=after_chunks)
        for number in range(2):
            await is_right(gateway, prompt=prose(number, 300), stream=True)
        assert gateway.engines[0].requests
        sent = [r.json.get("kv_transfer_params", {}) for e in gateway.engines for r in e.requests]
        leases = {params["sim_lease_ends"] for params in sent if "sim_lease_ends" in params}
        assert len(leases) == len(gateway.prefillers[0].requests)


async def test_a_decoder_that_dies_during_the_first_leg_is_replaced(tmp_path):
    async with pools(tmp_path, decoders=2) as gateway:
        (prefiller,) = gateway.prefillers
        prefiller.driver.pause(True)
        asked = asyncio.create_task(is_right(gateway))
        await until(lambda: prefiller.in_flight)
        (url,) = (
            r["url"] for r in await gateway.replicas() if r["in_flight"] and r["role"] == "decode"
        )
        next(engine for engine in gateway.engines if engine.url == url).stop()
        prefiller.driver.pause(False)
        assert (await asked)["prefill_replica"]


async def test_a_client_that_leaves_ends_its_first_leg(tmp_path):
    async with pools(tmp_path) as gateway:
        (prefiller,) = gateway.prefillers
        prefiller.fault(cut="stall")
        asked = asyncio.create_task(gateway.chat(LONG))
        await until(lambda: prefiller.in_flight)
        asked.cancel()
        await until(lambda: not prefiller.in_flight)
        assert await gateway.in_flight() == 0


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("held_s", [0.3, 5])
async def test_a_second_leg_held_past_the_lease_gives_right_text(
    tmp_path, monkeypatch, stream, held_s
):
    """Of an engine that would read recycled blocks. It answers before the next sweep, or not."""
    monkeypatch.setattr(prefill.PrefillLeg, "_lease_s", 0.2)
    flags = ("--sim-reads-expired", *nixl("kv_both", lease_s=0.2))
    async with pools(tmp_path, flags=flags) as gateway:
        (decoder,) = gateway.engines
        handle, loop = decoder.inference.chat, asyncio.get_running_loop()

        def late(exchange):
            wait_s = held_s if b"kv_transfer_params" in exchange.body else 0
            exchange.on_leave = loop.call_later(wait_s, handle, exchange).cancel

        decoder._routes[CHAT] = ("POST", late)
        record = await is_right(gateway, stream=stream)
        assert "within the lease" in record["details"]["prefill_failed"][0]
        assert decoder.requests[-1].json["cache_salt"]


async def test_pools_that_make_different_prompts_give_no_wrong_text(tmp_path):
    (template := tmp_path / "other.jinja").write_text("{{ messages[0].content }}")
    async with pools(tmp_path) as gateway:
        gateway.prefillers[0].stop()
        flags = ("--port", gateway.prefillers[0].port, "--chat-template", template)
        async with sim_engine(*flags, *nixl("kv_producer")):
            await until(gateway.all_ready)
            for stream in (True, False):
                record = await is_right(gateway, stream=stream)
                assert "different prompts" in record["details"]["prefill_failed"][0]


async def test_a_follower_in_a_cluster_splits_and_goes_on_when_its_core_is_lost(tmp_path):
    first, second = cluster_sections(2)
    (tmp_path / "core").mkdir()
    async with AsyncExitStack() as core, sim_engine(*nixl("kv_producer")) as prefiller:
        model = {"prefill": {"urls": [prefiller.url], "split": "always"}}
        async with sim_engine(*nixl("kv_consumer")) as decoder:
            before = {"model": model, "cluster": first}
            await core.enter_async_context(gateway_before(tmp_path / "core", decoder, **before))
            async with gateway_before(tmp_path, decoder, model=model, cluster=second) as follower:
                await until(follower.all_ready)
                prefiller.driver.pause(True)
                asked = asyncio.create_task(follower.chat(LONG))
                await until(lambda: prefiller.in_flight)
                await core.aclose()

                async def adopted():
                    reply = await follower.admin("GET", "/admin/replicas")
                    return reply.is_success and [r["in_flight"] for r in reply.json()] == [1, 1]

                await until(adopted)
                prefiller.driver.pause(False)
                assert (await follower.record_of(await asked))["prefill_replica"]


@pytest.mark.slow
async def test_relays_lose_nothing_through_a_pause_and_a_kill_in_each_pool_of_ranks(tmp_path):
    model = {"name": MODEL, "engine": "sim", "replicas": 2, "args": "-dp 2", "control": True}
    model["prefill"] = {"replicas": 2, "split": "always"}
    async with served(tmp_path, [model], server={"workers": 2}) as gateway, sim_engine() as alone:
        seeds, records, stop = count(), [], asyncio.Event()

        async def keep_asking():
            while not stop.is_set():
                seed = next(seeds)
                fields = {"prompt": prose(seed, 2000), "stream": seed % 2 == 0}
                records.append(await is_right(gateway, **fields))

        async def more():
            wanted = len(records) + 20
            await until(lambda: len(records) > wanted)

        async with (
            httpx.AsyncClient(base_url=alone.url) as gateway.alone,
            asyncio.TaskGroup() as users,
        ):
            for _ in range(8):
                users.create_task(keep_asking())
            for mode in ("keep", "wait"):
                await more()
                assert (await gateway.admin("POST", "/admin/pause", json={"mode": mode})).is_success
                assert (await gateway.admin("POST", "/admin/resume", json={})).is_success
            for replica in (await gateway.replicas())[1:3]:
                await more()
                os.kill(replica["pid"], signal.SIGKILL)
            await more()
            stop.set()
        assert sum(bool(record["prefill_replica"]) for record in records) > len(records) / 2
        assert await gateway.in_flight() == 0

"""Failures before the first byte reaches the client."""

import asyncio
import gc
import weakref
from collections import Counter

import pytest
from msgspec.structs import replace

from tests.support.gateway import gateway_on_sims, gateway_with, text_of
from tests.support.texts import prose
from tests.support.waiting import until

FAULTS = {
    "500": {"status": 500},
    "503": {"status": 503},
    **{cut: {"cut": cut} for cut in ("reset", "close", "error", "abort")},
}


def delivered(gateway):
    return sum(len(sim.requests) for sim in gateway.engines)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_failure_before_the_first_byte_is_retried_elsewhere(tmp_path, stream):
    async with gateway_on_sims(tmp_path, 2) as gateway:
        for name, fault in FAULTS.items():
            first = await gateway.chat(prose(name, 300), stream=stream, temperature=0)
            gateway.engine_of(first).fault(**fault, count=None)
            reply = await gateway.chat(prose(name, 300), stream=stream, temperature=0)
            gateway.engine_of(first).fault()
            assert text_of(reply) == text_of(first), name
            record = await gateway.record_of(reply)
            assert record["attempts"] == 2, name
            assert record["replica"] != first.headers["x-prefixgate-replica"]
        assert await gateway.all_ready()


async def test_a_refused_connection_is_retried_and_the_last_replica_gives_a_clear_error(tmp_path):
    async with gateway_on_sims(tmp_path, 2, health={"interval_s": 60}) as gateway:
        owner = gateway.engine_of(await gateway.chat(prose(1, 300)))
        owner.stop()
        reply = await gateway.chat(prose(1, 300))
        assert reply.status_code == 200
        gateway.engine_of(reply).stop()
        reply = await gateway.chat(prose(1, 300))
        assert (reply.status_code, "can be reached" in reply.text) == (503, True)
        record = await gateway.record_of(reply)
    assert (record["prompt_token_ids"], record["ids_from"]) == (None, None)
    assert {"no_replica", "ids_unavailable"} <= set(record["warnings"])


async def test_client_errors_are_not_retried_and_count_against_nobody(tmp_path):
    async with gateway_on_sims(tmp_path, 2) as gateway:
        for status in (400, 429):
            for sim in gateway.engines:
                sim.fault(status=status, retry_after=3, count=None)
            replies = [await gateway.chat("hi") for _ in range(30)]
            assert {(r.status_code, r.headers["retry-after"]) for r in replies} == {(status, "3")}
        assert delivered(gateway) == 60
        for sim in gateway.engines:
            sim.fault()
        assert (await gateway.chat("hi")).status_code == 200
        assert [(r["state"], r["generation"]) for r in await gateway.replicas()] == [
            ("ready", 0)
        ] * 2


async def test_requests_that_fail_everywhere_eject_nobody_and_stop_being_multiplied(tmp_path):
    async with gateway_on_sims(tmp_path, 3) as gateway:
        for sim in gateway.engines:
            sim.fault(status=500, count=None)
        replies = [await gateway.chat(f"bad {i}") for i in range(50)]
        assert {reply.status_code for reply in replies} == {500}
        assert 50 < delivered(gateway) <= 50 + 21
        record = await gateway.record_of(replies[-1])
        assert (record["status"], record["ids_from"]) == (500, "engine")
        assert await gateway.metric("prefixgate_replica_ready") == 3
        assert not gateway.gateway.core.models[gateway.model].outliers.to_avoid(now=0)
        assert {replica["state"] for replica in await gateway.replicas()} == {"failing"}
        for sim in gateway.engines:
            sim.fault()
        assert (await gateway.chat("good")).status_code == 200


async def test_the_victims_of_one_crash_are_spread_and_none_is_blamed(tmp_path):
    async with gateway_on_sims(tmp_path, 4, routing={"policy": "prefix"}) as gateway:
        shared = prose("shared", 400)
        home = gateway.engine_of(await gateway.chat(shared))
        home.fault(hang=True)
        calls = asyncio.gather(*(gateway.chat(f"{shared} {i}") for i in range(9)))
        await until(lambda: len(home.requests) == 10)
        home.stop()
        replies = await calls
    assert {reply.status_code for reply in replies} == {200}
    assert list(Counter(map(gateway.engine_of, replies)).values()) == [3, 3, 3]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_request_that_kills_replicas_kills_two_and_is_then_refused(tmp_path, stream):
    async with gateway_on_sims(tmp_path, 4) as gateway:
        for sim in gateway.engines:
            sim.fault(exit_on="boom-17")
        for _ in range(2):
            reply = await gateway.chat("boom-17", stream=stream)
            assert (reply.status_code, "crashed" in reply.text) == (500, True)
            assert "crashes_replicas" in (await gateway.record_of(reply))["warnings"]
        assert sum(sim.exit_code is not None for sim in gateway.engines) == delivered(gateway) == 2
        assert (await gateway.chat("fine")).status_code == 200


async def test_refused_connections_and_resets_are_not_crashes_of_the_request(tmp_path):
    options = {"health": {"interval_s": 60}, "routing": {"policy": "prefix"}}
    async with gateway_on_sims(tmp_path, 5, **options) as gateway:
        *others, good = gateway.engines
        for sim in others[:2]:
            sim.stop()
        for sim in others[2:]:
            sim.fault(cut="reset", count=None)
        replies = [await gateway.chat(prose(seed, 100)) for seed in range(6)]
    assert set(map(gateway.engine_of, replies)) == {good}
    assert {reply.status_code for reply in replies} == {200}


async def test_requests_wait_while_the_only_replica_starts_and_restarts(tmp_path):
    model = {"name": "m", "engine": "sim", "replicas": 1, "args": ["--sim-speed", "inf"]}
    async with gateway_with(tmp_path, [model], wait=False) as gateway:
        assert (await gateway.http.get("/ready")).status_code == 503
        record = await gateway.record_of(await gateway.complete("<|bos|>early"))
        assert (record["status"], record["warnings"]) == (200, ["double_bos_fixed"])
        assert (await gateway.admin("POST", "/admin/restart")).status_code == 409
        await gateway.admin("POST", "/admin/restart?force=true")
        record = await gateway.record_of(await gateway.chat("during"))
        assert (record["status"], record["replica_generation"]) == (200, 1)


async def test_every_way_to_end_releases_the_load_and_leaves_no_state(tmp_path):
    async def leave(sim_fault, **fields):
        for sim in gateway.engines:
            sim.fault(**sim_fault, count=None)
        before = delivered(gateway)
        calls = [asyncio.create_task(gateway.chat(f"hi {i}", **fields)) for i in range(20)]
        await until(lambda: delivered(gateway) == before + 20)
        for call in calls:
            call.cancel()
        await until(lambda: not any(sim.in_flight for sim in gateway.engines))

    async def statuses(*faults, **fields):
        for sim, fault in zip(gateway.engines, faults, strict=True):
            sim.fault(**fault, count=None)
        replies = await asyncio.gather(*(gateway.chat(f"hi {i}", **fields) for i in range(20)))
        return {reply.status_code for reply in replies}

    async with gateway_on_sims(tmp_path, 2) as gateway:
        calls = weakref.WeakSet()
        gateway.gateway.recorder.listeners.append(lambda call, record: calls.add(call))
        await leave({"hang": True})
        await leave({"cut": "stall", "after_chunks": 1}, stream=True)
        assert await statuses({"status": 500}, {}) == {200}
        assert await statuses({"status": 500}, {"status": 500}) == {500}
        live = gateway.gateway
        await live.apply(replace(live.settings, health=replace(live.settings.health, stall_s=0.3)))
        stalling = {"cut": "stall", "after_chunks": 1}
        assert await statuses(stalling, {}, stream=True) == {200}
        for sim in gateway.engines:
            sim.stop()
        assert await statuses({}, {}) == {503}

        assert len(await gateway.records(120)) == 120
        assert [replica["in_flight"] for replica in await gateway.replicas()] == [0, 0]
        assert live.handler.open_calls == 0
        assert not live.handler.attempts
        assert not any(peer.tickets for peer in live.core.peers)
        await until(lambda: (gc.collect(), len(calls))[1] == 0)


async def test_a_hung_replica_is_found_though_it_still_sends_headers_and_errors(tmp_path):
    options = {"health": {"stall_s": 1}, "routing": {"policy": "prefix", "queue": "off"}}
    async with gateway_on_sims(tmp_path, 2, **options) as gateway:
        text = prose("hung", 300)
        hung = gateway.engine_of(await gateway.chat(text))
        hung.fault(hang=True)
        calls = [asyncio.create_task(gateway.chat(text))]

        async def moved():
            calls.append(asyncio.create_task(gateway.chat(text, stream=True)))
            await gateway.chat(text, max_tokens=-1)
            await asyncio.wait(calls[:1], timeout=0.05)
            return calls[0].done()

        await until(moved)
        replies = await asyncio.gather(*calls)
    assert {reply.status_code for reply in replies} == {200}
    assert hung not in map(gateway.engine_of, replies)


async def test_bad_requests_do_not_switch_off_the_retries_of_good_ones(tmp_path):
    async with gateway_on_sims(tmp_path, 2, routing={"policy": "round_robin"}) as gateway:
        for sim in gateway.engines:
            sim.fault(status=500, count=None)
        for number in range(25):
            await gateway.chat(f"bad {number}")
        gateway.engines[1].fault()
        statuses = [(await gateway.chat(f"good {number}")).status_code for number in range(20)]
    assert statuses[1:] == [200] * 19


@pytest.mark.parametrize("frozen", [False, True], ids=["health answers", "nothing answers"])
async def test_an_only_replica_that_hangs_gives_503_and_the_request_is_not_blamed(tmp_path, frozen):
    async with gateway_on_sims(tmp_path, health={"stall_s": 0.6}) as gateway:
        (sim,) = gateway.engines
        sim.fault(hang=True)
        if frozen:
            sim.handle = lambda exchange: None
        assert (await gateway.chat("innocent")).status_code == 503
        sim.fault()
        vars(sim).pop("handle", None)
        await until(gateway.all_ready)
        assert (await gateway.chat("innocent")).status_code == 200


async def test_a_fault_in_the_gateway_is_a_json_error_and_is_recorded(tmp_path, monkeypatch):
    async with gateway_on_sims(tmp_path) as gateway:
        monkeypatch.setattr("prefixgate.gateway.relay.editors.choose.plan_additions", None)
        reply = await gateway.chat("hi")
        assert reply.headers["x-request-id"] in reply.json()["error"]["message"]
        assert ((await gateway.record_of(reply))["status"], await gateway.in_flight()) == (500, 0)

import asyncio
import json
import socket
from contextlib import suppress

import httpx
import pytest

from tests.support.sim import sim_engine, sim_process
from tests.support.waiting import until

PATH = "/v1/completions"
BODY = {"prompt": "Hi", "max_tokens": 9}


@pytest.fixture
async def sim():
    async with sim_engine() as sim:
        yield sim


@pytest.fixture
async def client(sim):
    async with httpx.AsyncClient(base_url=sim.url, timeout=60, verify=False) as client:
        yield client


async def read_stream(client, into, **body):
    async with client.stream("POST", PATH, json={**BODY, "stream": True, **body}) as response:
        assert response.status_code == 200
        async for line in response.aiter_lines():
            if line:
                into.append(line.removeprefix("data: "))
    return into


def finish_reasons(events):
    return [json.loads(event)["choices"][0]["finish_reason"] for event in events]


async def test_the_next_requests_get_a_status(client):
    await client.post("/sim/faults", json={"status": 429, "retry_after": 3, "count": 2})
    replies = [await client.post(PATH, json=BODY) for _ in range(3)]
    assert [reply.status_code for reply in replies] == [429, 429, 200]
    assert (replies[0].headers["retry-after"], replies[0].json()["error"]["code"]) == ("3", 429)


async def test_a_fault_with_no_count_lasts_until_it_is_healed(sim, client):
    sim.fault(status=500, count=None)
    assert [(await client.post(PATH, json=BODY)).status_code for _ in range(3)] == [500] * 3
    await client.post("/sim/faults", json={})
    assert (await client.post(PATH, json=BODY)).status_code == 200


async def test_a_fault_that_does_not_exist_is_refused(client):
    response = await client.post("/sim/faults", json={"explode": True})
    assert (response.status_code, "explode" in response.text) == (400, True)


@pytest.mark.parametrize("after", [0, 3])
async def test_a_reset_comes_after_its_chunks(sim, client, after):
    sim.fault(cut="reset", after_chunks=after)
    events = []
    with pytest.raises(httpx.ReadError):
        await read_stream(client, events)
    assert (finish_reasons(events), sim.in_flight) == ([None] * after, 0)


async def test_a_clean_close_has_no_finish_and_no_done(sim, client):
    sim.fault(cut="close", after_chunks=3)
    assert finish_reasons(await read_stream(client, [])) == [None] * 3


async def test_an_error_inside_a_stream(sim, client):
    sim.fault(cut="error", after_chunks=2)
    *events, error, done = await read_stream(client, [])
    assert (len(events), json.loads(error)["error"]["code"], done) == (2, 500, "[DONE]")


async def test_an_abort_looks_like_success_but_for_its_reason(sim, client):
    sim.fault(cut="abort", after_chunks=2, count=2)
    *events, done = await read_stream(client, [])
    assert (finish_reasons(events), done) == ([None, None, "abort"], "[DONE]")
    whole = (await client.post(PATH, json=BODY)).json()
    assert (whole["choices"][0]["finish_reason"], whole["usage"]["completion_tokens"]) == (
        "abort",
        2,
    )


async def test_cuts_of_a_reply_that_is_not_streamed(sim, client):
    sim.fault(cut="error")
    assert (await client.post(PATH, json=BODY)).status_code == 500
    for cut, error in (("reset", httpx.ReadError), ("close", httpx.RemoteProtocolError)):
        sim.fault(cut=cut, after_chunks=1)
        with pytest.raises(error):
            await client.post(PATH, json=BODY)


async def test_a_stalled_stream_stays_open_while_others_are_served(sim, client):
    sim.fault(cut="stall", after_chunks=1)
    events = []
    stalled = asyncio.create_task(read_stream(client, events))
    await until(lambda: events)
    assert (await client.post(PATH, json=BODY)).status_code == 200
    assert (len(events), stalled.done()) == (1, False)
    stalled.cancel()
    await until(lambda: sim.requests[0].cancelled and not sim.in_flight)
    assert not sim.requests[1].cancelled


async def test_a_hung_engine_is_healthy_but_fails_its_probe_and_can_recover(sim, client):
    sim.fault(hang=True)
    waiting = asyncio.create_task(client.post(PATH, json=BODY))
    await until(lambda: sim.in_flight)
    probe = await client.get("/health_generate?timeout_s=0.01")
    assert (probe.status_code, probe.json()["reason"]) == (503, "probe_timeout")
    assert ((await client.get("/health")).status_code, waiting.done()) == (200, False)
    sim.fault()
    assert (await waiting).status_code == (await client.get("/health_generate")).status_code == 200


async def test_a_dead_engine_fails_old_and_new_requests(sim, client):
    sim.fault(hang=True)
    old = asyncio.create_task(read_stream(client, []))
    await until(lambda: sim.in_flight)
    sim.fault(dead=True)
    assert json.loads((await old)[0])["error"]["code"] == 500
    assert (await client.post(PATH, json=BODY)).status_code == 500
    assert (await client.get("/health")).status_code == 503
    assert (await client.get("/health_generate")).json()["reason"] == "engine_dead"


async def test_with_no_delay_a_long_reply_does_not_hold_up_a_short_one(sim, client):
    body = {**BODY, "max_tokens": 130_000, "ignore_eos": True}
    long = asyncio.create_task(client.post(PATH, json=body))
    await until(lambda: sim.in_flight)
    assert (await client.post(PATH, json=BODY)).status_code == 200
    assert sim.in_flight == 1
    long.cancel()


def test_it_exits_on_a_prompt():
    with sim_process("--sim-faults", '{"exit_on": "boom-17"}') as sim:
        assert httpx.post(sim.url + PATH, json=BODY).status_code == 200
        with pytest.raises(httpx.TransportError):
            httpx.post(sim.url + PATH, json={"prompt": "say boom-17 now"})
        assert sim.process.wait() == 1


def test_it_exits_on_demand_with_any_code():
    with sim_process() as sim:
        assert httpx.post(f"{sim.url}/sim/faults", json={"exit": 7}).status_code == 200
        assert sim.process.wait() == 7


@pytest.mark.parametrize("turns", range(5))
async def test_no_connection_outlives_a_stop_however_new_it_is(sim, turns):
    with socket.create_connection(("127.0.0.1", sim.port), timeout=30) as connection:
        for _ in range(turns):
            await asyncio.sleep(0)
        sim.stop()
        with suppress(ConnectionResetError):
            assert await asyncio.to_thread(connection.recv, 1) == b""

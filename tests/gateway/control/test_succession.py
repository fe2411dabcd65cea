"""Orders reach every relay, and outlast the core that gave them."""

import asyncio
import os
import signal

import httpx
import pytest

from tests.gateway.control.support import (
    LONG,
    WEIGHTS,
    checkpoint,
    order,
    states,
    until_another_core,
    until_states,
)
from tests.support.gateway import gateway_before, served, text_of
from tests.support.gateways import (
    cluster_sections,
    connections_to,
    engines_with_events,
    has_relays,
    member_before,
    pids,
    successor,
)
from tests.support.sim import MODEL
from tests.support.waiting import free_port, until


@pytest.mark.slow
async def test_a_pause_and_a_version_outlast_a_crash_of_the_core_and_a_take_over(tmp_path):
    models = [
        {"name": MODEL, "engine": "sim", "replicas": 2, "control": True},
        {"name": "idle", "engine": "sim", "replicas": 1, "idle": {"after_s": 0.5}},
    ]
    server = {"workers": 2, "port": free_port(), "admin_port": free_port()}
    sections = {"server": server, "routing": {"queue_timeout_s": 0.5}, "health": {"stall_s": 2}}
    resting = "paused", "paused", "asleep"
    async with (
        served(tmp_path, models, **sections) as gateway,
        connections_to(gateway, 6) as fronts,
    ):
        await order(gateway, "weights/reload", model=MODEL, path=checkpoint(tmp_path, "a"))
        expected = text_of(await gateway.complete("Once", **LONG))
        await order(gateway, "pause", model=MODEL)
        waiting = [asyncio.create_task(front.complete("Once", **LONG)) for front in fronts]
        await until_states(gateway, *resting)
        before = [replica["pid"] for replica in await gateway.replicas()]

        [core] = await pids(gateway, "core")
        os.kill(core, signal.SIGSTOP)  # The relays are alone for longer than the queue's limit.
        assert not (await asyncio.wait(waiting, timeout=3.5))[0]
        os.kill(core, signal.SIGKILL)
        await until_another_core(gateway, core)
        await has_relays(gateway, 2)
        await until_states(gateway, *resting)
        assert not any(task.done() for task in waiting)

        [core] = await pids(gateway, "core")
        with successor(tmp_path, gateway.config, "--take-over"):
            await until_another_core(gateway, core)
            await until_states(gateway, *resting)
            assert [replica["pid"] for replica in await gateway.replicas()] == before
            await order(gateway, "resume", model=MODEL)
            for reply in await asyncio.gather(*waiting):
                assert reply.status_code == 200, reply.text
                assert (text_of(reply), reply.headers[WEIGHTS]) == (expected, "1")
            assert (await gateway.complete("Once", model="idle")).status_code == 200

            await gateway.admin("POST", f"/admin/replicas/{MODEL}-0/restart?wait")
            assert [replica["weights"] for replica in await gateway.replicas()][:2] == ["1", "1"]


@pytest.mark.slow
async def test_a_model_that_was_stopped_for_idleness_stays_so_through_a_take_over(tmp_path):
    idle = {"after_s": 1, "action": "stop"}
    models = [{"name": MODEL, "engine": "sim", "replicas": 1, "idle": idle}]
    server = {"workers": 2, "port": free_port(), "admin_port": free_port()}
    async with served(tmp_path, models, server=server) as gateway:
        await until_states(gateway, "stopped")
        [core] = await pids(gateway, "core")
        with successor(tmp_path, gateway.config, "--take-over"):
            await until_another_core(gateway, core)
            await until_states(gateway, "stopped")
            assert [replica["generation"] for replica in await gateway.replicas()] == [0]
            assert (await gateway.http.get("/ready")).status_code == 200
            assert (await gateway.complete("Once")).status_code == 200


async def test_the_next_core_of_a_cluster_keeps_out_one_that_missed_an_update(tmp_path):
    first, second = cluster_sections(2)
    model = {"control": True}
    async with engines_with_events(2, "--sim-control") as engines:
        leader = member_before(tmp_path, engines, first, model=model)
        await leader.__aenter__()
        async with member_before(tmp_path, engines, second, model=model) as gateway:
            try:
                await order(gateway, "weights/reload", path=checkpoint(tmp_path, "a"))
                engines[0].fault(routes=["/pause"])
                await order(gateway, "weights/reload", 502, path=checkpoint(tmp_path, "b"))
            finally:
                await leader.__aexit__(None, None, None)
            await until(lambda: gateway.gateway.locator.running)
            assert (await gateway.complete("Once")).headers[WEIGHTS] == "2"
            assert await states(gateway) == ["paused", "ready"]
            engines[0].fault()
            await until_states(gateway, "ready", "ready")
            assert len({engine.inference.model.weights for engine in engines}) == 1


@pytest.mark.parametrize("other", ["step-10", "step-9"])
async def test_with_no_order_a_gateway_takes_the_version_that_replicas_agree_on(tmp_path, other):
    async with engines_with_events(3, "--sim-control") as engines, httpx.AsyncClient() as http:
        for engine, version in zip(engines, (other, "step-10", "default"), strict=True):
            await http.post(f"{engine.url}/update_weight_version", json={"new_version": version})
        model = {"control": True}
        async with gateway_before(tmp_path, *engines, model=model, wait=False) as gateway:
            if other == "step-10":
                await until_states(gateway, "ready", "ready", "paused")
                return
            await until_states(gateway, "paused", "paused", "paused")
            assert (await gateway.http.get("/ready")).status_code == 503
            status = (await gateway.admin("GET", "/admin/status")).json()
            assert "different weights (step-10, step-9)" in status["models"][0]["problem"]
            await order(gateway, "weights/reset", version="step-9")
            await until_states(gateway, "ready", "paused", "paused")
            assert (await gateway.complete("Once")).headers[WEIGHTS] == "step-9"

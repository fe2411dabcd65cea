"""What an operator ordered outlasts a lost core, a take-over and a restart."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from tests.gateway.control.support import (
    WEIGHTS,
    checkpoint,
    checks,
    order,
    states,
    until_another_core,
    until_states,
)
from tests.support.gateway import gateway_before, served, text_of
from tests.support.gateways import engines_with_events, pids, successor
from tests.support.sim import MODEL
from tests.support.waiting import free_port, until

CONTROLLED = {"model": {"control": True}, "health": {"interval_s": 0.05}}


async def operate(gateway, replica, operation):
    reply = await gateway.admin("POST", f"/admin/replicas/{MODEL}-{replica}/{operation}?wait")
    assert reply.status_code == 200, reply.text


@pytest.mark.parametrize("last_name", ["step-100", "step-200"])
async def test_the_last_weights_hold_through_a_restart_whatever_their_name(tmp_path, last_name):
    async with engines_with_events(2, "--sim-control") as engines:
        async with gateway_before(tmp_path, *engines, **CONTROLLED) as gateway:
            first, last = checkpoint(tmp_path, "first"), checkpoint(tmp_path, "last")
            await order(gateway, "weights/reload", path=first, version="step-200")
            await operate(gateway, 0, "drain")
            await order(gateway, "weights/reload", path=last, version=last_name)
            expected = text_of(await gateway.complete("Once"))

        async with gateway_before(tmp_path, *engines, wait=False, **CONTROLLED) as gateway:
            await until_states(gateway, "stopped", "ready")
            reply = await gateway.complete("Once")
            assert (text_of(reply), reply.headers[WEIGHTS]) == (expected, last_name)
            await operate(gateway, 0, "restart")
            await until_states(gateway, "ready", "ready")
            assert engines[0].inference.model.weights == engines[1].inference.model.weights


async def test_a_drain_follows_its_replica_and_not_its_id(tmp_path):
    async with engines_with_events(2) as engines:
        async with gateway_before(tmp_path, *engines) as gateway:
            await operate(gateway, 0, "drain")
        async with gateway_before(tmp_path, *reversed(engines), wait=False) as gateway:
            await until_states(gateway, "ready", "stopped")


async def test_a_pause_of_listed_replicas_holds_through_a_restart(tmp_path):
    async with engines_with_events(1, "--sim-control") as [engine]:
        async with gateway_before(tmp_path, engine, **CONTROLLED) as gateway:
            await order(gateway, "pause")
        engine.driver.hold(False)  # As if it had been restarted meanwhile.
        async with gateway_before(tmp_path, engine, wait=False, **CONTROLLED) as gateway:
            await until_states(gateway, "paused")
            await until(lambda: engine.driver.held)
            await order(gateway, "resume")
            assert (await gateway.complete("Once")).status_code == 200


async def test_a_resume_that_was_cut_short_is_finished_by_the_next_gateway(tmp_path):
    async with engines_with_events(2, "--sim-control") as engines:
        ours, theirs = engines
        async with gateway_before(tmp_path, *engines, **CONTROLLED) as gateway:
            await order(gateway, "pause")
            ours.fault(routes=["/resume"])
            await order(gateway, "resume", 502)
            await gateway.http.post(f"{theirs.url}/pause?mode=keep")
        ours.fault()
        async with gateway_before(tmp_path, *engines, wait=False, **CONTROLLED) as gateway:
            await until_states(gateway, "ready", "paused")
            await checks(theirs, 3)
            assert theirs.driver.held  # The gateway never ends a pause that it did not make.


async def test_weights_that_cannot_be_restored_are_reported_and_one_call_clears_them(tmp_path):
    async with engines_with_events(1, "--sim-control") as [engine]:
        async with gateway_before(tmp_path, engine, **CONTROLLED) as gateway:
            original = text_of(await gateway.complete("Once"))
            Path(path := checkpoint(tmp_path, "a"), "model.safetensors").write_text("one")
            await order(gateway, "weights/reload", path=path, version="v1")
        Path(path, "model.safetensors").unlink()
        engine.inference.model.version = "(incomplete)"

        async with gateway_before(tmp_path, engine, wait=False, **CONTROLLED) as gateway:

            async def reported():
                status = (await gateway.admin("GET", "/admin/status")).json()
                return "prefixgate reset-weights" in (status["models"][0]["problem"] or "")

            await until(reported)
            assert (await gateway.http.get("/ready")).status_code == 503
            await order(gateway, "weights/reset")
            reply = await gateway.complete("Once")
            assert (text_of(reply), reply.headers[WEIGHTS]) == (original, "default")


async def test_an_old_order_does_not_overwrite_weights_that_were_loaded_since(tmp_path):
    (here := tmp_path / "here").mkdir()
    (elsewhere := tmp_path / "elsewhere").mkdir()
    async with engines_with_events(1, "--sim-control") as engines:
        for folder, version in ((here, "step-100"), (elsewhere, "step-300")):
            async with gateway_before(folder, *engines, **CONTROLLED) as gateway:
                path = checkpoint(tmp_path, version)
                await order(gateway, "weights/reload", path=path, version=version)
                expected = text_of(await gateway.complete("Once"))
        async with gateway_before(here, *engines, **CONTROLLED) as gateway:
            reply = await gateway.complete("Once")
            assert (text_of(reply), reply.headers[WEIGHTS]) == (expected, "step-300")


async def test_orders_outlast_the_deletion_of_their_folder_under_a_running_gateway(tmp_path):
    async with engines_with_events(3) as engines:
        async with gateway_before(tmp_path, *engines) as gateway:
            await operate(gateway, 0, "drain")
            key = {"x-api-key": (tmp_path / "state/admin_key").read_text().strip()}
            shutil.rmtree(tmp_path / "state")
            path = f"{gateway.admin_url}/admin/replicas/{MODEL}-1/drain?wait"
            assert (await gateway.http.post(path, headers=key)).status_code == 200
        async with gateway_before(tmp_path, *engines, wait=False) as gateway:
            await until_states(gateway, "stopped", "stopped", "ready")


async def test_the_orders_for_one_source_are_not_applied_to_another(tmp_path):
    async with engines_with_events(2, "--sim-control") as [old, new]:
        async with gateway_before(tmp_path, old, **CONTROLLED) as gateway:
            await order(gateway, "weights/reload", path=checkpoint(tmp_path, "a"), version="v1")
        other = {"control": True, "source": "org/another"}
        async with gateway_before(tmp_path, new, model=other) as gateway:
            assert (await gateway.complete("Once")).headers[WEIGHTS] == "default"
            assert not new.inference.model.weights


@pytest.mark.slow
async def test_an_idle_model_keeps_its_weights_through_a_take_over(tmp_path):
    idle = {"after_s": 1, "action": "stop"}
    models = [{"name": MODEL, "engine": "sim", "replicas": 1, "control": True, "idle": idle}]
    server = {"port": free_port(), "admin_port": free_port()}
    async with served(tmp_path, models, server=server) as gateway:
        await order(gateway, "weights/reload", path=checkpoint(tmp_path, "a"), version="v1")
        expected = text_of(await gateway.complete("Once"))
        await until_states(gateway, "stopped")
        await gateway.http.get("/health", headers={"connection": "close"})  # It can leave at once.
        with successor(tmp_path, gateway.config, "--take-over"):
            await until(lambda: gateway.running.process.poll() is not None)
            reply = await gateway.complete("Once")
            assert (text_of(reply), reply.headers[WEIGHTS]) == (expected, "v1")


@pytest.mark.slow
async def test_a_drain_outlasts_a_lost_core_and_a_take_over_but_not_a_new_launch(tmp_path):
    models = [{"name": MODEL, "engine": "sim", "replicas": 3}]
    server = {"workers": 2, "port": free_port(), "admin_port": free_port()}

    async def stopped():
        shown = await states(gateway) and await gateway.replicas()
        settled = shown and all(each["state"] in ("ready", "stopped") for each in shown)
        return settled and [[each["id"] for each in shown if each["state"] == "stopped"]]

    async with served(tmp_path, models, server=server) as gateway:
        await operate(gateway, 1, "drain")
        [core] = await pids(gateway, "core")
        os.kill(core, signal.SIGKILL)
        core = await until_another_core(gateway, core)
        assert await until(stopped) == [[f"{MODEL}-1"]]
        with successor(tmp_path, gateway.config, "--take-over"):
            await until_another_core(gateway, core)
            assert await until(stopped) == [[f"{MODEL}-1"]]
    async with served(tmp_path, models, server=server) as gateway:
        assert await states(gateway) == ["ready"] * 3

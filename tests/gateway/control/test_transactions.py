"""A weight update is whole or undone, and no wait for one lasts for ever."""

import asyncio
import json
import os
import signal
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

from tests.gateway.control.support import (
    HASTY,
    WEIGHTS,
    checkpoint,
    checks,
    controlled,
    order,
    states,
    under_way,
    until_another_core,
    until_states,
)
from tests.support.gateway import gateway_before, gateway_with, served, text_of
from tests.support.gateways import engines_with_events, pids, successor
from tests.support.sim import MODEL
from tests.support.waiting import free_port, until

SHORT_DEADLINE = {"health": {"interval_s": 0.05, "update_timeout_s": 0.5}}
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


def block(engine, route):
    """Calls to the route get no answer until the function that is returned is called."""
    method, handler = engine._routes[route]
    engine._routes[route] = method, (calls := []).append

    def release():
        engine._routes[route] = method, handler
        for call in calls:
            handler(call)

    release.calls = calls
    return release


async def answer(gateway):
    reply = await gateway.complete("Once")
    return text_of(reply), reply.headers[WEIGHTS]


@pytest.mark.parametrize(
    "files",
    [
        {SHARDS[0]: ""},
        {SHARDS[1]: "", "config.json": "{}"},
        {"a.bin": "", "model.index.json": json.dumps({"weight_map": {"x": "a.bin", "y": "b.bin"}})},
        {**dict.fromkeys(SHARDS, ""), "model.safetensors.index.json": '{"weight_map": {"x'},
    ],
)
async def test_a_checkpoint_that_is_still_being_written_is_refused(tmp_path, files):
    path = checkpoint(tmp_path, "a")
    async with controlled(tmp_path, 1) as gateway:
        before = await answer(gateway)
        for name, content in files.items():
            Path(path, name).write_text(content)
        await order(gateway, "weights/reload", 409, path=path, complete=True)
        assert await answer(gateway) == before

        for name in SHARDS:
            Path(whole := checkpoint(tmp_path, "b"), name).touch()
        await order(gateway, "weights/reload", path=whole)
        assert (await answer(gateway))[1] == "1"


async def test_files_that_change_during_the_load_get_no_version(tmp_path):
    Path(path := checkpoint(tmp_path, "a"), "model.safetensors").write_text("one")
    async with controlled(tmp_path, 1) as gateway:
        before, release = await answer(gateway), block(gateway.engines[0], "/collective_rpc")
        update = asyncio.create_task(order(gateway, "weights/reload", 502, path=path))
        await until(lambda: release.calls)
        Path(path, "model.safetensors").write_text("another")
        release()
        await update
        assert await answer(gateway) == before


async def test_a_restart_that_is_noticed_during_an_update_still_gets_no_version(tmp_path):
    async with controlled(tmp_path, **HASTY) as gateway:
        quick, slow = gateway.engines
        release, path = block(slow, "/collective_rpc"), checkpoint(tmp_path, "a")
        update = asyncio.create_task(order(gateway, "weights/reload", 502, path=path))
        await until(lambda: release.calls and quick.inference.model.weights)
        await checks(quick, 2)
        quick.inference.model.weights, quick.inference.model.version = 0, "default"
        await checks(quick, 2)
        release()
        await update
        await until_states(gateway, "ready", "ready")
        assert quick.inference.model.weights == slow.inference.model.weights


async def test_a_request_on_a_draining_replica_is_told_of_new_weights(tmp_path):
    async with controlled(tmp_path, flags=("--sim-speed", 0.5)) as gateway:
        running = await under_way(gateway)
        [busy] = [each["id"] for each in await gateway.replicas() if each["in_flight"]]
        await gateway.admin("POST", f"/admin/replicas/{busy}/drain")
        await order(gateway, "weights/reload", path=checkpoint(tmp_path, "a"), version="v1")
        assert (await running).headers[WEIGHTS] == "default,v1"


async def test_a_resume_that_waited_for_its_turn_does_not_undo_a_later_pause(tmp_path):
    async with controlled(tmp_path, 1, **HASTY) as gateway:
        [engine], path = gateway.engines, checkpoint(tmp_path, "a")
        release, calls = block(engine, "/collective_rpc"), []
        turn = gateway.gateway.fleet.controller(MODEL).desired._turn
        calls.append(asyncio.create_task(order(gateway, "weights/reload", path=path)))
        await until(lambda: release.calls)
        for operation, status in (("resume", 409), ("pause", 200)):
            calls.append(asyncio.create_task(order(gateway, operation, status)))
            await until(lambda: len(turn._waiters or ()) == len(calls) - 1)
        release()
        await asyncio.gather(*calls)
        assert await states(gateway) == ["paused"]


async def test_an_abort_also_ends_the_repeat_of_an_update_by_a_new_gateway(tmp_path):
    async with engines_with_events(2, "--sim-control") as engines:
        async with gateway_before(tmp_path, *engines, model={"control": True}) as gateway:
            release = block(engines[0], "/collective_rpc")
            body = {"path": checkpoint(tmp_path, "a")}
            update = asyncio.create_task(gateway.admin("POST", "/admin/weights/reload", json=body))
            await until(lambda: release.calls)
            update.cancel()
        release()
        start = block(engines[1], "/health")  # The new gateway waits to hear from this one.
        options = {"model": {"control": True}, "wait": False, "health": {"interval_s": 0.05}}
        async with gateway_before(tmp_path, *engines, **options) as gateway:
            await order(gateway, "weights/abort")
            start()
            await checks(engines[1], 3)
            await gateway.admin("POST", "/admin/resume")
            await until_states(gateway, "ready", "ready")
            assert [engine.inference.model.weights for engine in engines] == [0, 0]


async def test_an_update_is_refused_beside_a_connector_that_keeps_old_blocks(tmp_path):
    connector = json.dumps({"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_both"})
    args = ["--kv-transfer-config", connector]
    model = {"name": MODEL, "engine": "sim", "replicas": 1, "control": True, "args": args}
    async with gateway_with(tmp_path, [model]) as gateway:
        refusal = await order(gateway, "weights/reload", 409, path=str(tmp_path))
        assert "LMCacheConnectorV1" in refusal["error"]["message"]
        await order(gateway, "weights/start", 409)
        assert (await answer(gateway))[1] == "default"


@pytest.mark.parametrize("ending", ["deadline", "weights/abort", "resume"])
async def test_a_transfer_whose_trainer_has_died_is_rolled_back(tmp_path, ending):
    async with controlled(tmp_path, **(SHORT_DEADLINE if ending == "deadline" else {})) as gateway:
        await order(gateway, "weights/reload", path=checkpoint(tmp_path, "a"), version="v1")
        before = await answer(gateway)
        await order(gateway, "weights/start")
        await order(gateway, "weights/update", update_info={"names": ["half"]})
        waiting = asyncio.create_task(answer(gateway))
        if ending != "deadline":
            await order(gateway, ending)
        assert await asyncio.wait_for(waiting, 20) == before
        await order(gateway, "weights/finish", 409)

        await until_states(gateway, "ready", "ready")
        for step, body in [("start", {}), ("update", {"update_info": {}}), ("finish", {})]:
            await order(gateway, f"weights/{step}", **body)


async def test_a_model_that_cannot_be_rolled_back_is_not_ready(tmp_path):
    async with controlled(tmp_path, 1, routing={"queue_timeout_s": 0.2}) as gateway:
        for step, body in [("start", {}), ("update", {"update_info": {}}), ("finish", {})]:
            await order(gateway, f"weights/{step}", **body)
        await order(gateway, "weights/start")
        await order(gateway, "weights/abort")
        assert (await gateway.http.get("/ready")).status_code == 503
        assert (await gateway.complete("Once")).status_code == 503


async def test_an_abort_gets_through_to_a_step_that_hangs(tmp_path):
    async with controlled(tmp_path, 1) as gateway:
        before, release = await answer(gateway), block(gateway.engines[0], "/update_weights")
        await order(gateway, "weights/start")
        step = asyncio.create_task(order(gateway, "weights/update", 409, update_info={}))
        await until(lambda: release.calls)
        await order(gateway, "weights/abort")
        assert "aborted" in (await step)["error"]["message"]
        assert await answer(gateway) == before


@pytest.mark.parametrize("ending", ["deadline", "pause"])
async def test_an_update_does_not_wait_for_a_long_stream_for_ever(tmp_path, ending):
    sections = SHORT_DEADLINE if ending == "deadline" else {}
    async with controlled(tmp_path, 1, ("--sim-speed", 0.2), **sections) as gateway:
        stream = await under_way(gateway, stream=True, max_tokens=4000)
        status, body = 409 if ending == "deadline" else 200, {"path": str(tmp_path), "mode": "wait"}
        update = asyncio.create_task(order(gateway, "weights/reload", status, **body))
        if ending == "pause":
            await until_states(gateway, "paused")
            await asyncio.wait_for(order(gateway, "pause", mode="abort"), 20)
            assert "x-prefixgate-aborted" in (await stream).text
            await order(gateway, "resume")
        await asyncio.wait_for(update, 20)
        assert (await answer(gateway))[1] == ("default" if ending == "deadline" else "1")
        stream.cancel()


async def test_a_disk_that_cannot_be_emptied_undoes_the_update(tmp_path, monkeypatch):
    def refuse(_folder):
        raise PermissionError("the disk is read-only")

    cache = {"disk": str(tmp_path / "kv")}
    model = {"name": MODEL, "engine": "sim", "replicas": 1, "control": True, "cache": cache}
    async with gateway_with(tmp_path, [model]) as gateway:
        before = await answer(gateway)
        monkeypatch.setattr("prefixgate.replicas.tiers.folder.empty", refuse)
        await order(gateway, "weights/reload", 500, path=checkpoint(tmp_path, "a"))
        assert await asyncio.wait_for(answer(gateway), 20) == before


@pytest.mark.parametrize("operation", ["reset-cache", "weights/reload"])
async def test_an_engine_that_is_loading_from_a_tier_is_let_step_and_asked_again(
    tmp_path, operation
):
    async with controlled(tmp_path, 1) as gateway:
        [engine] = gateway.engines
        method, pause = engine._routes["/pause"]

        def like_vllm(exchange):
            has_stepped = sum(each.path == "/resume" for each in engine.received) >= 2
            if has_stepped or "clear_cache=false" in exchange.target:
                return pause(exchange)
            engine.driver.hold(True)
            return exchange.respond(500, b"Failed to reset the KV cache.")

        engine._routes["/pause"] = method, like_vllm
        running = await under_way(gateway)
        await order(gateway, operation, **({"path": str(tmp_path)} if "/" in operation else {}))
        assert (await running).status_code == 200
        assert await states(gateway) == ["ready"]


async def test_a_replica_that_fails_to_wake_is_asked_ever_more_seldom(tmp_path):
    model = {"control": False, "idle": {"after_s": 0.2}}
    async with controlled(tmp_path, 1, model=model, wait=False, **HASTY) as gateway:
        [engine] = gateway.engines
        await until_states(gateway, "asleep")
        await until(lambda: engine.driver.metrics.sleep_level)
        engine.fault(routes=["/wake_up"])
        assert (await asyncio.wait_for(gateway.complete("Once"), 20)).status_code == 503
        assert (await gateway.http.get("/ready")).status_code == 503
        await checks(engine, 5)
        calls = [each.path for each in engine.received]
        assert calls.count("/wake_up") * 3 < calls.count("/is_paused")

        engine.fault()
        await until(lambda: any(each.path == "/resume" for each in engine.received))
        assert (await gateway.complete("Once")).status_code == 200


async def test_a_restart_in_the_middle_of_a_transfer_rolls_it_back(tmp_path):
    async with engines_with_events(2, "--sim-control") as engines:
        async with gateway_before(tmp_path, *engines, model={"control": True}) as gateway:
            before = await answer(gateway)
            await order(gateway, "weights/start")
            await order(gateway, "weights/update", update_info={})
        options = {"model": {"control": True}, "wait": False}
        async with gateway_before(tmp_path, *engines, **options) as gateway:
            await until_states(gateway, "ready", "ready")
            assert await answer(gateway) == before


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["kill", "take-over"])
async def test_the_next_core_finishes_an_update_from_a_path(tmp_path, loss):
    server = {"workers": 2, "port": free_port(), "admin_port": free_port()}
    async with engines_with_events(2, "--sim-control", "--sim-speed", 0.5) as engines:
        urls = [engine.url for engine in engines]
        models = [{"name": MODEL, "tokenizer": "sim", "urls": urls, "control": True}]
        async with served(tmp_path, models, server=server) as gateway, AsyncExitStack() as stack:
            gateway.engines, [core] = engines, await pids(gateway, "core")
            stream = await under_way(gateway, stream=True, max_tokens=400)
            release = block(engines[0], "/collective_rpc")
            body = {"path": checkpoint(tmp_path, "a"), "version": "v1"}
            update = asyncio.create_task(gateway.admin("POST", "/admin/weights/reload", json=body))
            await until(lambda: release.calls)
            if loss == "kill":
                os.kill(core, signal.SIGKILL)
            else:
                taking_over = successor(tmp_path, gateway.config, "--take-over")
                await asyncio.to_thread(stack.enter_context, taking_over)
            await until_another_core(gateway, core)
            release()
            await update
            await until_states(gateway, "ready", "ready")
            assert (await answer(gateway))[1] == "v1"
            assert engines[0].inference.model.weights == engines[1].inference.model.weights != 0
            assert f": {WEIGHTS}: default,v1" in (await stream).text

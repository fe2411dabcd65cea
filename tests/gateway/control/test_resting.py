"""Pause, sleep and the emptying of caches."""

import asyncio

import pytest
from click.testing import CliRunner

from prefixgate.gateway.cli.main import main
from tests.gateway.control.support import (
    HASTY,
    LONG,
    checks,
    controlled,
    order,
    states,
    under_way,
    until_states,
)
from tests.gateway.test_prefill import is_right, pools
from tests.support.gateway import CHAT, COMPLETIONS, events_of, gateway_on_sims, text_of, user
from tests.support.texts import prose
from tests.support.waiting import until


async def test_a_pause_outlasts_every_time_limit_and_loses_nothing(tmp_path):
    async with controlled(tmp_path, **HASTY) as gateway:
        running = [await under_way(gateway, stream=stream) for stream in (True, False)]
        result = await order(gateway, "pause")
        assert [(each["ok"], each["state"]) for each in result["replicas"]] == [
            (True, "paused")
        ] * 2
        new = asyncio.create_task(gateway.complete("Once", **LONG))
        await checks(gateway.engines[0], 40)
        assert not any(task.done() for task in (*running, new))
        assert (await gateway.http.get("/ready")).status_code == 200

        await order(gateway, "resume")
        assert len({text_of(reply) for reply in await asyncio.gather(*running, new)}) == 1
        assert [record["attempts"] for record in await gateway.records(3)] == [1] * 3
        assert not any(replica["last_failure"] for replica in await gateway.replicas())


@pytest.mark.parametrize("operation", ["pause", "sleep"])
async def test_with_wait_running_requests_finish_first(tmp_path, operation):
    async with controlled(tmp_path, 1) as gateway:
        running = await under_way(gateway)
        await order(gateway, operation, mode="wait")
        assert (await running).json()["usage"]["completion_tokens"] == LONG["max_tokens"]
        assert await states(gateway) == ["paused" if operation == "pause" else "asleep"]


async def test_an_aborted_request_comes_back_partial_and_marked_on_every_api(tmp_path):
    asks = {
        COMPLETIONS: {},
        CHAT: {"messages": [user("Hi")]},
        "/v1/messages": {"messages": [user("Hi")]},
        "/v1/responses": {"input": "Hi", "max_output_tokens": 900},
    }
    async with controlled(tmp_path, 1) as gateway:
        [sim] = gateway.engines
        for path, stream in ((path, stream) for path in asks for stream in (False, True)):
            running = await under_way(gateway, path, stream=stream, max_tokens=900, **asks[path])
            await order(gateway, "pause", mode="abort")
            reply = await running
            assert reply.status_code == 200
            if stream:
                assert ": x-prefixgate-aborted: true\n\n" in reply.text
                assert not any("error" in event for event in events_of(reply.text))
            else:
                assert reply.headers["x-prefixgate-aborted"] == "true"
            await order(gateway, "resume")
            record = await gateway.record_of(reply)
            assert "aborted" in record["warnings"]
            assert 0 < record["output_tokens"] < 900
            assert record["finish_reason"] == "abort" or path == "/v1/responses"
        assert len(sim.requests) == 2 * len(asks)


@pytest.mark.parametrize(
    ("route", "state"), [("/pause?mode=keep", "paused"), ("/sleep?mode=keep", "asleep")]
)
async def test_a_replica_that_is_halted_directly_is_neither_used_nor_given_up(
    tmp_path, route, state
):
    flags = ("--sim-control", "--sim-speed", 1)
    async with gateway_on_sims(tmp_path, 2, flags, **HASTY) as gateway:
        running = await under_way(gateway, stream=True)
        halted, other = sorted(gateway.engines, key=lambda sim: -sim.in_flight)
        await gateway.http.post(halted.url + route)
        await checks(halted, 40)
        [shown] = [each for each in await gateway.replicas() if each["url"] == halted.url]
        assert (shown["state"], shown["last_failure"]) == (state, None)
        assert "directly" in shown["problem"]
        assert gateway.engine_of(await gateway.complete("Once")) is other

        await gateway.http.post(halted.url + "/wake_up")
        assert (await gateway.record_of(await running))["attempts"] == 1
        await until_states(gateway, "ready", "ready")


async def test_a_reset_empties_the_engines_and_the_index(tmp_path):
    async with controlled(tmp_path) as gateway:
        prompt = prose("reset", 200)
        await gateway.complete(prompt)
        running = await under_way(gateway)
        await order(gateway, "reset-cache")
        record = await gateway.record_of(await gateway.complete(prompt))
        assert (record["expected_cached_tokens"], record["cached_tokens"]) == (0, 0)
        assert (await running).json()["usage"]["completion_tokens"] == LONG["max_tokens"]


@pytest.mark.parametrize(
    ("before", "operation", "route", "after"),
    [
        (None, "pause", "/pause", "paused"),
        ("pause", "resume", "/resume", "ready"),
        (None, "sleep", "/sleep", "asleep"),
        ("sleep", "wake", "/wake_up", "ready"),
        (None, "reset-cache", "/resume", "ready"),
    ],
)
async def test_a_fault_on_one_replica_is_explained_and_the_same_call_repairs_it(
    tmp_path, before, operation, route, after
):
    async with controlled(tmp_path, **HASTY) as gateway:
        if before:
            await order(gateway, before)
        gateway.engines[1].fault(routes=[route])
        result = await order(gateway, operation, 502)
        assert [replica["ok"] for replica in result["replicas"]] == [True, False]
        await checks(gateway.engines[1], 2)
        good, bad = await gateway.replicas()
        assert good["state"] == after
        assert f"answers {route} with 500" in bad["problem"]

        gateway.engines[1].fault()
        await order(gateway, operation)
        assert await states(gateway) == [after] * 2
        assert [sim.driver.held for sim in gateway.engines] == [after != "ready"] * 2


async def test_bad_orders_are_refused_and_the_main_port_takes_none(tmp_path):
    async with controlled(tmp_path, 1) as gateway:
        for operation, status, body in [
            ("pause", 400, {"mode": "freeze"}),
            ("pause", 404, {"model": "other"}),
            ("resume", 400, {"mode": "keep"}),
            ("wake", 400, {"model": ["a"]}),
            ("sleep", 400, {"level": 3}),
            ("weights/reload", 400, {}),
            ("weights/reload", 400, {"path": "/x", "version": "a\nb"}),
            ("weights/init", 400, {"init_info": {}, "replicas": {"nobody": {}}}),
            ("weights/finish", 409, {}),
        ]:
            assert (await order(gateway, operation, status, **body))["error"]["message"]
        for path in (
            "/pause",
            "/sleep",
            "/collective_rpc",
            "/admin/pause",
            "/v1/load_lora_adapter",
        ):
            assert (await gateway.post(path, {})).status_code == 404
        assert await states(gateway) == ["ready"]
    async with gateway_on_sims(tmp_path) as gateway:
        assert "`control: true`" in (await order(gateway, "pause", 409))["error"]["message"]


async def test_a_wake_returns_only_once_the_reloaded_replica_has_resumed(tmp_path):
    async with controlled(tmp_path, 1, **HASTY) as gateway:
        (sim,), held = gateway.engines, []
        await order(gateway, "sleep", level=2)
        method, resume = sim._routes["/resume"]
        sim._routes["/resume"] = method, held.append
        waking = asyncio.create_task(order(gateway, "wake"))
        await until(lambda: held)
        assert sim.inference.model.version == "default"  # It never runs without its weights.
        sim.received.clear()
        await until(lambda: sum(each.path == "/health" for each in sim.received) > 1)
        assert not waking.done()
        resume(held.pop())
        await waking
        assert await states(gateway) == ["ready"]


async def test_the_commands(tmp_path):
    async with controlled(tmp_path, 1) as gateway:

        async def run(*words):
            words = [*words, "--admin-url", gateway.admin_url]
            return await asyncio.to_thread(CliRunner().invoke, main, words)

        for words, shown in [
            (["pause", gateway.model, "--mode", "wait"], "paused"),
            (["resume"], "ready"),
            (["sleep", "--level", "2"], "asleep"),
            (["wake", "--model", gateway.model], "ready, with the weights default"),
            (["reset-cache"], "ready"),
            (["load-weights", str(tmp_path), "--version", "v7"], "ready, with the weights v7"),
        ]:
            assert f"sim-model-0: {shown}" in (await run(*words)).output
        gateway.engines[0].fault(routes=["/pause"])
        failed = await run("pause")
        assert failed.exit_code == 1
        assert "Replica sim-model-0 failed. It answers /pause with 500" in failed.output


async def test_a_prompt_that_is_rendered_for_the_log_needs_no_running_replica(tmp_path):
    async with controlled(tmp_path, 1) as gateway:
        running = await under_way(gateway, "/v1/messages", messages=[user("Hi")])
        await order(gateway, "pause", mode="abort")
        record = await gateway.record_of(await running)
        assert record["warnings"] == ["aborted"]
        assert record["prompt_token_ids"]


async def test_an_abort_is_not_held_against_the_prefill_replica(tmp_path):
    async with pools(tmp_path, flags=("--sim-control",), model={"control": True}) as gateway:
        [prefiller] = gateway.prefillers
        prefiller.fault(hang=True)
        caught = asyncio.create_task(is_right(gateway))
        await until(lambda: prefiller.in_flight)
        await order(gateway, "pause", mode="abort")
        await until(lambda: not prefiller.in_flight)
        prefiller.fault()
        await order(gateway, "resume")
        assert "prefill_failed" not in (await caught)["warnings"]

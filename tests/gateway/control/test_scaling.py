"""Fleets that follow their load, over HTTP, with simulated engines that the gateway launches."""

import asyncio
import os
import signal
from contextlib import asynccontextmanager

import pytest

from prefixgate.config.errors import SettingsError
from prefixgate.config.loader import build_settings
from prefixgate.replicas.plan import Planner, memory_demand
from tests.gateway.control.support import order, states, until_another_core, until_states
from tests.gateway.control.test_idle import on_gpus
from tests.gateway.records.records import run
from tests.support.gateway import gateway_on_sims, gateway_with, served, settings_data
from tests.support.gateways import pids
from tests.support.texts import prose
from tests.support.waiting import until

NARROW = ["--max-num-seqs", "2", "--sim-speed", "1"]
TARGETS = {"first_token_s": 0.5, "per_token_s": 1}
WANTED = "prefixgate_replicas_wanted"


def elastic(least, most, shrink_after_s=1, **fields):
    replicas = {"min": least, "max": most, "shrink_after_s": shrink_after_s}
    return {"replicas": replicas, "args": NARROW, "targets": TARGETS, **fields}


def simulated(*range_, **fields):
    return {"name": "m", "engine": "sim", **elastic(*range_, **fields)}


@asynccontextmanager
async def users(gateway, count, **fields):
    """Each keeps one request open. Every reply must be whole."""
    stopping = False

    async def ask(user):
        while not stopping:
            body = {"max_tokens": 40, "ignore_eos": True, "stream": user % 2 == 0, **fields}
            reply = await gateway.complete(prose(user, 20), **body)
            assert reply.status_code == 200, reply.text
            assert '"length"' in reply.text

    asking = asyncio.gather(*map(ask, range(count)))
    try:
        yield
    finally:
        stopping = True
        await asking


async def until_ready(gateway, **counts):
    async def reached():
        replicas = await gateway.replicas()
        ready = [each["model"] for each in replicas if each["state"] == "ready"]
        return {name: ready.count(name) for name in counts} == counts

    await until(reached, 90)


async def why(gateway, name):
    models = (await gateway.admin("GET", "/admin/status")).json()["models"]
    return next(model["why_wanted"] for model in models if model["name"] == name)


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"replicas": {"min": 3, "max": 2}}, "must not be above `max`"),
        ({"replicas": {"min": 1}}, "`max` is required"),
        ({"replicas": {"min": 0, "max": 0}}, "max"),
        ({"replicas": {"min": 1, "max": 2}, "idle": {"after_s": 5}}, "set it to 0"),
        ({"replicas": {"min": 0, "max": 2}, "urls": ["http://127.0.0.1:1"]}, "1 or more"),
    ],
)
def test_a_range_that_makes_no_sense_is_refused(fields, complaint):
    with pytest.raises(SettingsError, match=complaint):
        build_settings({"models": [{"name": "m", **fields}]}, "the test")


async def test_only_the_minimums_must_fit_and_memory_is_shared_out_by_the_gpus_there_are():
    async def plan(*ranges):
        models = [{"name": f"m{n}", "replicas": each} for n, each in enumerate(ranges)]
        return await Planner(7).plan(build_settings({"models": models}, "the test"))

    plans = await plan({"min": 2, "max": 50}, {"min": 1, "max": 50}, None)
    assert [(each.count, each.most) for each in plans] == [(2, 50), (1, 50), (2, 0)]
    assert memory_demand(plans).weight == 7
    with pytest.raises(SettingsError, match="too few GPUs"):
        await plan({"min": 4, "max": 5}, {"min": 4, "max": 5})


async def test_replicas_that_someone_else_runs_get_the_gauge_and_its_reason(tmp_path):
    async with gateway_on_sims(tmp_path, flags=NARROW, model={"targets": TARGETS}) as gateway:

        async def wants_more():
            return await gateway.metric(WANTED, model=gateway.model) > 1

        assert not await wants_more()
        async with users(gateway, 12):
            await until(wants_more)
            options = "--admin-url", gateway.admin_url, "--admin-key", await gateway.admin_key()
            shown = (await asyncio.to_thread(run, "status", *options)).stdout
    wanted = shown.partition(f"{gateway.model} wants ")[2].splitlines()[0]
    assert " replicas. " in wanted
    assert "requests" in wanted


@pytest.mark.slow
@pytest.mark.timeout(300)
async def test_a_fleet_grows_and_shrinks_through_a_lost_core_and_loses_no_request(tmp_path):
    async with served(tmp_path, [simulated(1, 3)], server={"workers": 2}) as gateway:
        async with users(gateway, 1):
            async with users(gateway, 12):
                await until_ready(gateway, m=3)
                engines = {each["pid"] for each in await gateway.replicas()}
                [core] = await pids(gateway, "core")
                os.kill(core, signal.SIGKILL)
                await until_another_core(gateway, core)
                await until_states(gateway, "ready", "ready", "ready")
                assert {each["pid"] for each in await gateway.replicas()} == engines

                async def at_its_limit():
                    return "`replicas.max` allows 3" in await why(gateway, "m")

                await until(at_its_limit)
            await until_states(gateway, "ready", within=200)
        assert "Traceback" not in gateway.running.output


@pytest.mark.slow
async def test_the_replica_with_the_sessions_is_the_one_that_stays(tmp_path):
    async with gateway_with(tmp_path, [simulated(3, 3, 600)]) as gateway:
        for user in range(2):  # Whichever replica is the third to be chosen gets the session.
            await gateway.complete(prose(user, 300))
        for turn in range(1, 4):
            reply = await gateway.complete(prose(9, 900) + " And then?" * 99 * turn)
        data = settings_data(tmp_path, [simulated(1, 3, 0.1)])
        holder = reply.headers["x-prefixgate-replica"]
        await gateway.gateway.apply(build_settings(data, "the test"))

        async def one_is_left():
            await gateway.complete(prose(9, 900) + " And then?" * 99 * 3)
            return await states(gateway) == ["ready"]

        await until(one_is_left)
        assert [each["id"] for each in await gateway.replicas()] == [holder]


@pytest.mark.slow
async def test_a_minimum_of_0_stops_an_unused_model_and_a_request_brings_it_back(tmp_path):
    async with gateway_with(tmp_path, [simulated(0, 2)], wait=False) as gateway:
        await until_states(gateway, "stopped")
        assert await gateway.metric(WANTED) == 0
        assert (await gateway.http.get("/ready")).status_code == 200
        async with users(gateway, 12):
            await until_ready(gateway, m=2)
        await until_states(gateway, "stopped")
        assert await gateway.metric("prefixgate_replica_restarts_total") == 0


@pytest.mark.slow
async def test_a_range_that_sleeps_keeps_its_spare_replicas_ready_to_wake(tmp_path):
    model = simulated(0, 2, idle={"after_s": 1})
    async with gateway_with(tmp_path, [model], wait=False) as gateway:
        engines = []
        for _ in range(2):
            async with users(gateway, 12):
                await until_ready(gateway, m=2)
            await until_states(gateway, "asleep", "asleep")
            engines.append({each["pid"] for each in await gateway.replicas()})
        assert engines[0] == engines[1]


@pytest.mark.slow
async def test_a_paused_model_keeps_its_size_and_a_new_replica_gets_the_weights(tmp_path):
    async with gateway_with(tmp_path, [simulated(1, 2, control=True)]) as gateway:
        (checkpoint := tmp_path / "v1").mkdir()
        await order(gateway, "weights/reload", path=str(checkpoint), version="v1")
        async with users(gateway, 12):
            await until_ready(gateway, m=2)
            assert {each["weights"] for each in await gateway.replicas()} == {"v1"}
        await order(gateway, "pause")
        model = gateway.gateway.core.models["m"]
        await until(lambda: model.wanted.need < 1, 60)
        assert await states(gateway) == ["paused", "paused"]
        await order(gateway, "resume")
        await until_states(gateway, "ready")


@pytest.mark.slow
@pytest.mark.timeout(300)
async def test_gpus_move_to_the_model_that_needs_them_and_each_keeps_its_minimum(tmp_path):
    models = [on_gpus(tmp_path, name, 3, **elastic(1, 3, 600)) for name in "ab"]
    models[0]["replicas"]["shrink_after_s"] = 30
    models.append(on_gpus(tmp_path, "c", 3, replicas={"min": 0, "max": 1, "shrink_after_s": 1}))
    async with gateway_with(tmp_path, models, wait=False) as gateway:
        core, counts = gateway.gateway.core, []
        changed = core.replica_changed

        def count(replica):
            changed(replica)
            gpus = [gpu for each in core.replicas() if each.pid for gpu in each.gpus]
            counts.append((len(gpus) - len(set(gpus)), len(core.models["b"].replicas)))

        await until_ready(gateway, a=1, b=1)
        core.replica_changed = count
        async with users(gateway, 12, model="a"):
            await until_ready(gateway, a=2, b=1, c=0)

            async def is_short():
                return "finds no GPUs" in await why(gateway, "a")

            await until(is_short)
            assert (await gateway.complete("Once", model="c")).status_code == 200
            await until_ready(gateway, a=2, b=1, c=0)
        async with users(gateway, 12, model="b"):
            await until_ready(gateway, a=1, b=2)
    assert set(counts) == {(0, 1), (0, 2)}


async def test_status_says_when_a_drained_replica_keeps_a_model_from_growing(tmp_path):
    async with gateway_with(tmp_path, [simulated(2, 2)]) as gateway:
        assert (await gateway.admin("POST", "/admin/replicas/m-0/drain")).is_success

        async def explained():
            return "count towards `replicas.max`: m-0" in await why(gateway, "m")

        await until(explained)


@pytest.mark.parametrize("at_first", [1, 2])
async def test_a_model_with_a_minimum_of_0_still_wakes_after_a_drain(tmp_path, at_first):
    async with gateway_with(tmp_path, [simulated(at_first, 2)]) as gateway:
        assert (await gateway.admin("POST", "/admin/replicas/m-0/drain?force&wait")).is_success
        data = settings_data(tmp_path, [simulated(0, 2, 0.2)])
        await gateway.gateway.apply(build_settings(data, "the test"))
        for _ in range(2):

            async def all_stopped():
                return {*await states(gateway)} == {"stopped"}

            await until(all_stopped)
            assert (await asyncio.wait_for(gateway.complete("Hello"), 20)).status_code == 200
        await until(all_stopped)
        assert "idle until its next request" in await why(gateway, "m")
        assert len(await gateway.replicas()) == 2
        data = settings_data(tmp_path, [simulated(0, 1, 0.2)])
        await gateway.gateway.apply(build_settings(data, "the test"))
        assert (await asyncio.wait_for(gateway.complete("Hello"), 20)).status_code == 200

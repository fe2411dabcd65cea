"""Models that give up their GPUs, on simulated engines that are launched as vLLM would be."""

import asyncio
import os
import random
import signal
import time
from collections import Counter

import pytest

from prefixgate.config.errors import SettingsError
from prefixgate.config.loader import build_settings
from prefixgate.replicas.health.probe import Probe
from prefixgate.replicas.plan import Planner
from tests.gateway.control.support import HASTY, controlled, order, states, until_states
from tests.support.fleet import write_torch
from tests.support.gateway import gateway_with
from tests.support.sim import COMMAND
from tests.support.waiting import until


def on_gpus(folder, name, gpus, **fields):
    write_torch(folder / "site", gpus)
    env = {"PYTHONPATH": str(folder / "site")}
    common = {"command": COMMAND, "env": env, "tokenizer": "sim", "cache": {"host_mb": 0}}
    return {"name": name, **common, **fields}


async def test_an_unused_model_sleeps_is_still_offered_and_wakes_for_a_request(tmp_path):
    model = {"control": False, "idle": {"after_s": 0.2}}
    async with controlled(tmp_path, 1, model=model, wait=False, **HASTY) as gateway:
        for _ in range(2):
            await until_states(gateway, "asleep")
            assert gateway.engines[0].driver.metrics.sleep_level == 1
            assert (await gateway.http.get("/ready")).status_code == 200
            assert (await gateway.http.get("/v1/models")).json()["data"][0]["id"] == gateway.model
            reply = await gateway.complete("Once", max_tokens=60, ignore_eos=True)
            assert reply.json()["usage"]["completion_tokens"] == 60

        await until_states(gateway, "asleep")
        await order(gateway, "weights/reload", path=str(tmp_path), version="v1")
        await until_states(gateway, "asleep")
        assert (await gateway.complete("Once")).headers["x-prefixgate-weights"] == "v1"

        await order(gateway, "sleep")
        waiting = asyncio.create_task(gateway.complete("Once"))
        await asyncio.wait([waiting], timeout=1.2)  # Longer than the queue's limit.
        assert await states(gateway) == ["asleep"]
        await order(gateway, "wake")
        assert (await waiting).status_code == 200


async def test_each_idle_model_must_fit_beside_those_that_never_yield():
    async def counts(*models):
        data = {"models": [{"name": f"m{n}", **fields} for n, fields in enumerate(models)]}
        plans = await Planner(2).plan(build_settings(data, "the test"))
        return [plan.count for plan in sorted(plans, key=lambda plan: plan.model.name)]

    idle = {"idle": {"after_s": 60}}
    assert await counts(idle) == [2]
    assert await counts(idle, idle, idle | {"replicas": 2}) == [1, 1, 2]
    assert await counts({}, idle, idle) == [1, 1, 1]
    with pytest.raises(SettingsError, match="m1: too few GPUs"):
        await counts({}, idle | {"replicas": 2})


@pytest.mark.slow
async def test_a_sleeper_that_dies_does_not_take_anothers_gpu(tmp_path):
    models = [on_gpus(tmp_path, name, 1, idle={"after_s": 600}) for name in "ab"]
    async with gateway_with(tmp_path, models, wait=False) as gateway:
        await until_states(gateway, "ready", "stopped")
        assert (await gateway.complete("Once", model="b")).status_code == 200
        assert await states(gateway) == ["asleep", "ready"]
        os.kill((await gateway.replicas())[0]["pid"], signal.SIGKILL)
        await until_states(gateway, "stopped", "ready")
        assert (await gateway.complete("Once", model="a")).status_code == 200
        assert await states(gateway) == ["ready", "asleep"]


@pytest.mark.slow
async def test_a_model_whose_gpus_cannot_become_free_does_not_hold_its_requests(tmp_path):
    models = [on_gpus(tmp_path, name, 1, idle={"after_s": 600}, control=True) for name in "ab"]
    routing = {"queue_timeout_s": 0.3}
    async with gateway_with(tmp_path, models, wait=False, routing=routing) as gateway:
        await until_states(gateway, "ready", "stopped")
        await order(gateway, "pause", model="a")
        assert (await gateway.complete("Once", model="b")).status_code == 503
        await order(gateway, "resume", model="a")
        assert (await gateway.complete("Once", model="b")).status_code == 200


class Census:
    """An engine is awake from its launch, or the call that wakes it, until it has slept or gone."""

    def __init__(self, replicas, core, monkeypatch):
        self.most, self.wakes, self.awake = Counter(), Counter(), set()
        self._replicas, asleep = replicas, set()
        order, changed = Probe.order, core.replica_changed

        async def ordered(probe, path, *more):
            if path.startswith("/wake_up"):
                asleep.discard(probe._replica)
                self._count(asleep)
            trouble = await order(probe, path, *more)
            if path.startswith("/sleep") and not trouble:
                asleep.add(probe._replica)
                self._count(asleep)
            return trouble

        monkeypatch.setattr(Probe, "order", ordered)
        monkeypatch.setattr(core, "replica_changed", lambda r: (changed(r), self._count(asleep)))

    def _count(self, asleep):
        now = {replica for replica in self._replicas if replica.pid and replica not in asleep}
        self.most |= Counter(gpu for replica in now for gpu in replica.gpus)
        self.wakes.update(replica.model for replica in now - self.awake)
        self.awake = now


@pytest.mark.slow
async def test_five_models_share_two_gpus(tmp_path, monkeypatch):
    """Two are never idle, and one stops where the others sleep. `-s` shows the figures."""
    actions = dict.fromkeys("abcd", "sleep") | {"e": "stop"}
    models = [
        on_gpus(tmp_path, name, 2, idle={"after_s": 3, "action": action})
        for name, action in actions.items()
    ]
    sections = {"routing": {"queue_timeout_s": 1}}
    async with gateway_with(tmp_path, models, wait=False, **sections) as gateway:
        replicas, core = gateway.gateway.fleet.replicas.values(), gateway.gateway.core
        census = Census(replicas, core, monkeypatch)
        await until(lambda: all(model.ready for model in core.serving))
        rng, waits, end = random.Random(0), {name: [] for name in actions}, time.monotonic() + 20

        async def client(name, pause_s):
            while (began := time.monotonic()) < end:
                reply = await gateway.complete(f"{began}", model=name, stream=rng.random() < 0.5)
                assert reply.status_code == 200, reply.text
                assert "error" not in reply.text
                waits[name].append(time.monotonic() - began)
                await asyncio.sleep(pause_s * rng.random())

        pauses = [*zip("aaabbb", [0.02] * 6, strict=True), ("c", 1), ("d", 3), ("e", 3)]
        await asyncio.gather(*(client(*each) for each in pauses))
        await until(lambda: not census.awake)
        most, wakes = census.most.copy(), census.wakes.copy()

    shown = {name: (len(each), wakes[name], round(max(each), 1)) for name, each in waits.items()}
    print(f"\nRequests, wakes and the longest wait in seconds: {shown}")
    assert most == {"0": 1, "1": 1}
    assert all(len(each) >= 2 for each in waits.values())
    assert wakes.total() < sum(map(len, waits.values())) / 5
    assert not any(replica.restarts or replica.last_failure for replica in replicas)

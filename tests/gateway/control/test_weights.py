"""Weight versions."""

import asyncio
import json
import os
import random
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from prefixgate.gateway.cli.main import main
from tests.gateway.control.support import (
    HASTY,
    WEIGHTS,
    checkpoint,
    checks,
    controlled,
    order,
    states,
    under_way,
    until_states,
)
from tests.gateway.test_prefill import pools
from tests.support.gateway import gateway_with, text_of, user
from tests.support.sim import MODEL
from tests.support.texts import prose
from tests.support.waiting import until

PROMPT = prose("weights", 200)


async def transfer(gateway, *parts, status=200, **finish):
    await order(gateway, "weights/start")
    for part in parts:
        await gateway.admin("POST", "/admin/weights/update", json={"update_info": {"names": part}})
    return await order(gateway, "weights/finish", status, **finish)


async def test_an_update_changes_the_output_and_marks_what_spans_it(tmp_path):
    async with controlled(tmp_path) as gateway:
        old = await gateway.complete(PROMPT)
        assert old.headers[WEIGHTS] == "default"
        stream, whole = [await under_way(gateway, stream=each) for each in (True, False)]
        await order(gateway, "weights/reload", path=checkpoint(tmp_path, "a"), version="v1")

        new = await gateway.complete(PROMPT)
        record = await gateway.record_of(new)
        assert text_of(new) != text_of(old)
        assert new.headers[WEIGHTS] == record["weights"] == "v1"
        assert record["cached_tokens"] == record["expected_cached_tokens"] == 0

        stream, whole = await stream, await whole
        assert whole.headers[WEIGHTS] == "default,v1"
        assert stream.headers[WEIGHTS] == "default"
        before, mark, _ = stream.text.partition(f": {WEIGHTS}: default,v1\n\n")
        record = await gateway.record_of(stream)
        assert mark
        assert record["weights"] == "default,v1"
        assert record["details"]["mixed_weights"]["changed_after_tokens"] == [before.count("data:")]


@pytest.mark.parametrize(
    ("path", "body", "model"),
    [
        ("/generate", {"text": "Once", "sampling_params": {"max_new_tokens": 120}}, {}),
        ("/v1/completions", {}, {"tokens_only": True}),
        ("/v1/messages", {"messages": [user("Hi")]}, {}),
    ],
)
async def test_the_mark_passes_every_layer_even_if_the_name_stays(tmp_path, path, body, model):
    async with controlled(tmp_path, 1, model=model) as gateway:
        await order(gateway, "weights/reload", path=str(tmp_path), version="last")
        running = [await under_way(gateway, path, stream=each, **body) for each in (True, False)]
        await order(gateway, "weights/reload", path=checkpoint(tmp_path, "a"), version="last")
        stream, whole = await asyncio.gather(*running)
        assert f"\n: {WEIGHTS}: last,last\n\n" in stream.text
        assert whole.headers[WEIGHTS] == "last,last"


async def test_a_stream_whose_headers_went_out_early_is_told_its_weights(tmp_path):
    server = {"keepalive_s": 0.05, "keepalive_in_queue": True}
    async with controlled(tmp_path, 1, server=server) as gateway:
        await order(gateway, "pause")
        async with gateway.stream("/v1/completions", prompt="Once", max_tokens=2) as stream:
            await order(gateway, "resume")
            assert f": {WEIGHTS}: default\n\n".encode() in await stream.aread()


async def test_one_that_restarts_while_the_others_load_is_not_taken_for_updated(tmp_path):
    async with controlled(tmp_path) as gateway:
        quick, slow = gateway.engines
        method, load = slow._routes["/collective_rpc"]
        calls = []
        slow._routes["/collective_rpc"] = method, calls.append
        update = asyncio.create_task(order(gateway, "weights/reload", 502, path=str(tmp_path)))
        await until(lambda: calls and quick.inference.model.weights)
        quick.inference.model.weights, quick.inference.model.version = 0, "default"
        load(*calls)
        assert [each["ok"] for each in (await update)["replicas"]] == [False, True]
        await until_states(gateway, "ready", "ready")
        assert quick.inference.model.weights == slow.inference.model.weights


async def test_each_replica_gets_its_own_part_of_a_call(tmp_path):
    async with controlled(tmp_path) as gateway:
        own = {f"{MODEL}-{n}": {"init_info": {"rank_offset": n + 1}} for n in range(2)}
        await order(gateway, "weights/init", init_info={"world_size": 3}, replicas=own)
        for n, sim in enumerate(gateway.engines):
            [call] = [each for each in sim.received if each.path == "/init_weight_transfer_engine"]
            assert call.json == {"init_info": {"world_size": 3, "rank_offset": n + 1}}


@pytest.mark.parametrize(
    "route", ["/pause", "/update_weight_version", "/update_weights", "/finish_weight_update"]
)
async def test_one_that_fails_in_a_transfer_stays_out_until_it_is_repeated(tmp_path, route):
    async with controlled(tmp_path, **HASTY) as gateway:
        running = [await under_way(gateway, stream=True, prompt=f"{n}") for n in range(2)]
        good, bad = gateway.engines
        bad.fault(routes=[route])
        await gateway.admin("POST", "/admin/weights/start")
        await gateway.admin("POST", "/admin/weights/update", json={"update_info": {}})
        result = await order(gateway, "weights/finish", 502, version="v1")
        assert [each["ok"] for each in result["replicas"]] == [True, False]
        await checks(bad, 2)
        assert await states(gateway) == ["ready", "paused"]
        assert "until it has the weights v1" in (await gateway.replicas())[1]["problem"]
        for reply in await asyncio.gather(*running):
            record = await gateway.record_of(reply)
            assert (record["weights"], record["replica"]) == ("default,v1", f"{MODEL}-0")

        bad.fault()
        if route != "/finish_weight_update":
            await order(gateway, "weights/update", update_info={})
        await order(gateway, "weights/finish", version="v1")
        assert await states(gateway) == ["ready", "ready"]
        assert good.inference.model.weights == bad.inference.model.weights != 0


async def test_a_bad_path_leaves_the_model_with_the_weights_that_it_had(tmp_path):
    async with controlled(tmp_path) as gateway:
        await order(gateway, "weights/reload", path=checkpoint(tmp_path, "a"))
        before = await gateway.complete(PROMPT)
        result = await order(gateway, "weights/reload", 409, path=str(tmp_path / "typo"))
        assert "finds nothing at" in result["error"]["message"]
        typo = {"path": str(tmp_path / "typo"), "complete": True}
        result = await order(gateway, "weights/reload", 502, **typo)
        assert "Cannot find any model weights" in result["error"]["message"]
        after = await gateway.complete(PROMPT)
        assert (text_of(after), after.headers[WEIGHTS]) == (text_of(before), "1")


async def test_a_checkpoint_that_was_written_again_does_not_pass_for_its_old_version(tmp_path):
    path = checkpoint(tmp_path, "latest")
    Path(path, "model.safetensors").write_text("one")
    async with controlled(tmp_path, **HASTY) as gateway:
        await order(gateway, "weights/reload", path=path)
        Path(path, "model.safetensors").write_text("another")
        gateway.engines[0].inference.model.version = "default"  # As after a restart.

        async def explained():
            return "files have changed" in ((await gateway.replicas())[0]["problem"] or "")

        await until(explained)
        assert await states(gateway) == ["paused", "ready"]
        await order(gateway, "weights/reload", path=path)
        assert await states(gateway) == ["ready", "ready"]


async def test_a_wake_fails_if_the_dropped_weights_cannot_be_read_again(tmp_path):
    path = checkpoint(tmp_path, "latest")
    Path(path, "model.safetensors").write_text("one")
    async with controlled(tmp_path, 1) as gateway:
        await order(gateway, "weights/reload", path=path)
        (asleep,) = (await order(gateway, "sleep", level=2))["replicas"]
        assert asleep["problem"].endswith("It will read the weights 1 when it wakes.")
        Path(path, "model.safetensors").write_text("another")
        for _ in range(2):
            (woken,) = (await order(gateway, "wake", 502))["replicas"]
            assert "files have changed" in woken["error"]
        await order(gateway, "weights/reload", path=path)
        assert await states(gateway) == ["ready"]


async def test_a_wake_waits_for_a_replica_that_is_starting(tmp_path):
    model = {"name": "m", "engine": "sim", "replicas": 1, "control": True}
    async with gateway_with(tmp_path, [model], wait=False) as gateway:
        assert await states(gateway) == ["starting"]
        assert [each["state"] for each in (await order(gateway, "wake"))["replicas"]] == ["ready"]


async def test_a_disk_tier_that_cannot_be_emptied_is_refused(tmp_path):
    extra = {
        "cpu_bytes_to_use": 2**28,
        "secondary_tiers": [{"type": "fs", "root_dir": str(tmp_path)}],
    }
    own = {"kv_connector": "OffloadingConnector", "kv_connector_extra_config": extra}
    async with controlled(tmp_path, 1, ("--kv-transfer-config", json.dumps(own))) as gateway:
        await order(gateway, "weights/reload", 409, path=str(tmp_path))
        assert await states(gateway) == ["ready"]
        await order(gateway, "weights/reload", path=str(tmp_path), force=True)


@pytest.mark.slow
async def test_no_old_block_and_no_old_weights_come_back(tmp_path):
    cache = {"disk": str(tmp_path / "kv")}
    model = {"name": MODEL, "engine": "sim", "control": True, "cache": cache, "replicas": 2}

    async def ask(gateway):
        reply = await gateway.complete(PROMPT)
        record = await gateway.record_of(reply)
        return text_of(reply), record["weights"], bool(record["cached_tokens"])

    async def kill(gateway):
        replicas = await gateway.replicas()
        for replica in replicas:
            os.kill(replica["pid"], signal.SIGKILL)
        await until(lambda: all(r.restarts > replicas[0]["restarts"] for r in fleet.values()))

    async with gateway_with(tmp_path, [model]) as gateway:
        fleet = gateway.gateway.fleet.replicas
        original, *_ = await ask(gateway)
        assert list(tmp_path.glob("kv/**/*.bin"))
        await order(gateway, "weights/reload", path=checkpoint(tmp_path, "a"))
        changed, *facts = await ask(gateway)
        assert changed != original
        assert facts == ["1", False]

        await kill(gateway)
        assert await ask(gateway) == (changed, "1", True)

        await until(gateway.all_ready)
        await transfer(gateway, ["a"], ["b"])
        sent, *facts = await ask(gateway)
        assert facts == ["2", False]
        await kill(gateway)
        await until_states(gateway, "paused", "paused")
        waiting = asyncio.create_task(ask(gateway))
        await transfer(gateway, ["a"], ["b"], version="2")
        assert await waiting == (sent, "2", False)
    async with gateway_with(tmp_path, [model | {"replicas": 1}]) as gateway:
        assert await ask(gateway) == (original, "default", False)


@pytest.mark.parametrize("seed", range(3))
async def test_whatever_fails_a_ready_replica_has_the_weights_of_its_version(tmp_path, seed):
    rng, meaning = random.Random(seed), {"default": 0}
    routes = ["/pause", "/resume", "/sleep", "/wake_up", "/update_weight_version"]
    routes += [
        "/collective_rpc",
        "/start_weight_update",
        "/update_weights",
        "/finish_weight_update",
    ]
    async with controlled(tmp_path, 3) as gateway:
        for step in range(40):
            for sim in gateway.engines:
                sim.fault(routes=rng.sample(routes, rng.choice([0, 0, 0, 2])))
            operation, body = rng.choice(
                [
                    *[(name, {}) for name in ("pause", "resume", "wake", "reset-cache")],
                    ("sleep", {"level": rng.choice([1, 2])}),
                    ("weights/reload", {"path": checkpoint(tmp_path, f"{step}")}),
                    ("weights/start", {}),
                    ("weights/update", {"update_info": {"names": [step]}}),
                    ("weights/finish", {}),
                ]
            )
            reply = await gateway.admin("POST", f"/admin/{operation}", json=body)
            assert reply.status_code in (200, 409, 502)
            replicas = gateway.gateway.fleet.replicas.values()
            for replica, sim in zip(replicas, gateway.engines, strict=True):
                if replica.state == "ready":
                    real = sim.inference.model.weights
                    assert meaning.setdefault(replica.weights, real) == real
                    assert not sim.driver.held
        for sim in gateway.engines:
            sim.fault()
        await order(gateway, "weights/reload", path=str(tmp_path))
        await order(gateway, "wake")
        assert await states(gateway) == ["ready"] * 3


async def test_the_log_says_when_a_restarted_replica_has_its_weights_again(tmp_path, caplog):
    caplog.set_level("INFO", "prefixgate")
    model = {"name": MODEL, "engine": "sim", "replicas": 1, "control": True}
    async with gateway_with(tmp_path, [model]) as gateway:
        await order(gateway, "weights/reload", path=checkpoint(tmp_path, "a"))
        caplog.clear()
        assert (await gateway.admin("POST", "/admin/restart?force&wait")).is_success
        assert re.findall(r"Replica \S+ is (\w+) at", caplog.text) == ["paused", "ready"]
        assert "It gets no requests until it has the weights 1" in caplog.text


async def test_the_example_runs(tmp_path):
    example = Path(__file__).parents[3] / "docs/examples/rollouts.py"
    async with controlled(tmp_path) as gateway:
        paths = [checkpoint(tmp_path, name) for name in "ab"]
        command = [sys.executable, example, gateway.url, gateway.admin_url, *paths]
        output = await asyncio.to_thread(subprocess.check_output, command, text=True)
        assert await asyncio.to_thread(subprocess.call, [*command[:4], tmp_path / "typo"]) == 1
        await until_states(gateway, "ready", "ready")
    versions, ids = zip(*(line.split(" ", 1) for line in output.splitlines()), strict=True)
    assert versions == ("default",) * 4 + ("step-1",) * 4 + ("step-2",) * 4
    assert len(set(ids)) == 12


async def test_an_update_reaches_the_prefill_pool_and_every_rank(tmp_path):
    flags = ("--sim-control", "-dp", 2, "--sim-speed", 1)
    async with pools(tmp_path, flags=flags, model={"control": True}) as gateway:
        [prefiller], [decoder] = gateway.prefillers, gateway.engines
        old = await gateway.complete(PROMPT)
        prefiller.fault(hang=True)
        caught = asyncio.create_task(gateway.complete(PROMPT))  # In its first leg.
        await until(lambda: prefiller.in_flight)
        await order(gateway, "pause")
        prefiller.fault()
        result = await order(gateway, "weights/reload", path=str(tmp_path))
        assert [replica["weights"] for replica in result["replicas"]] == ["1", "1"]
        assert all(driver.held for sim in (prefiller, decoder) for driver in sim.drivers)
        await order(gateway, "resume")
        record = await gateway.record_of(await caught)
        assert (record["weights"], record["cached_tokens"]) == ("1", 0)
        words = ["status", "--admin-url", gateway.admin_url]
        shown = (await asyncio.to_thread(CliRunner().invoke, main, words)).output
        assert re.search(r"-prefill-0 +ready +prefill +1 +0\+0 ", shown)
        new = await gateway.complete(PROMPT + " and more")
        record = await gateway.record_of(new)
        assert (record["prefill_replica"], record["weights"]) == (f"{MODEL}-prefill-0", "1")
        assert text_of(await caught) != text_of(old)


async def test_a_resume_says_why_a_replica_still_cannot_serve(tmp_path):
    async with controlled(tmp_path, 1) as gateway:
        await transfer(gateway, ["a"])
        await order(gateway, "sleep", level=2)
        [replica] = (await order(gateway, "wake"))["replicas"]
        assert replica["problem"].endswith("Only a trainer has them, so repeat the transfer.")

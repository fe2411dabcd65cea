"""One gateway as a core and several relays, each a real process."""

import asyncio
import os
import signal
import sys
from collections import Counter
from functools import partial

import psutil
import pytest
import yaml

from prefixgate.config.loader import build_settings, load_settings
from prefixgate.gateway.cli import settings_flags
from prefixgate.gateway.runtime import layout, service
from prefixgate.gateway.runtime.reload import SettingsFile
from prefixgate.replicas.plan import Planner
from tests.support.gateway import (
    CHAT,
    Client,
    gateway_before,
    is_gone,
    read_log,
    served,
    settings_data,
    user,
)
from tests.support.gateways import (
    connections_to,
    engines_with_events,
    has_relays,
    hit_rate,
    match_of,
    member_before,
    pids,
)
from tests.support.sim import MODEL
from tests.support.texts import prose
from tests.support.traffic import under_load
from tests.support.waiting import until

LIMITED = {"key": "limited", "max_concurrent": 2}


async def index_is_saved(gateway):
    """Twice, since the first may have been taken before now."""
    settings = load_settings(gateway.config)
    index = service._runtime_dir(settings, SettingsFile(gateway.config, load_settings)) / "index"

    def saved_at():
        return index.exists() and index.stat().st_mtime_ns

    for _ in range(2):
        before = saved_at()
        await until(lambda before=before: saved_at() != before)


def listing(engines):
    return [{"name": MODEL, "tokenizer": "sim", "urls": [engine.url for engine in engines]}]


def clients_of(pid, gateway):
    port = gateway.http.base_url.port
    found = psutil.Process(pid).net_connections("tcp")
    return sum(each.status == "ESTABLISHED" and each.laddr.port == port for each in found)


async def long_stream(client):
    async with client.stream(CHAT, messages=[user("Hi")], max_tokens=20, ignore_eos=True) as reply:
        return await reply.aread()


async def test_several_relays_are_one_gateway(tmp_path):
    async with engines_with_events(4) as engines:
        async with member_before(tmp_path, engines, None) as alone:
            one = await hit_rate([alone], "one")
        async with (
            served(tmp_path, listing(engines), server={"workers": 4}) as gateway,
            connections_to(gateway, 8) as clients,
        ):
            relays = await has_relays(gateway, 4)
            assert len({*relays, *await pids(gateway, "core"), gateway.running.process.pid}) == 6
            assert min(clients_of(pid, gateway) for pid in relays) >= 1
            assert await hit_rate(clients, "many") >= 0.98 * one > 0.5
            assert await gateway.metric("prefixgate_requests_total") == 96
            for record in (await gateway.records(96))[::12]:
                shown = (await gateway.admin("GET", f"/admin/requests/{record['id']}")).json()
                assert shown["prompt"]["length"] == record["prompt_tokens"]

            data = yaml.safe_load(gateway.config.read_text())
            data["server"]["api_keys"] = [LIMITED]
            for log, status in ({"path": "/dev/null/log"}, 400), (data["token_log"], 200):
                gateway.config.write_text(yaml.safe_dump(data | {"token_log": log}))
                assert (await gateway.admin("POST", "/admin/reload")).status_code == status
                replies = [await client.chat("hi") for client in clients]
                assert {reply.status_code for reply in replies} == {200 if status == 400 else 401}

            for engine in engines:
                engine.fault(hang=True)
            calls = [asyncio.create_task(c.chat("hi", {"x-api-key": "limited"})) for c in clients]
            await until(lambda: sum(call.done() for call in calls) == 6)
            for engine in engines:
                engine.fault()
            assert Counter(r.status_code for r in await asyncio.gather(*calls)) == {200: 2, 429: 6}
            processes = gateway.running.descendants()
    assert gateway.running.process.returncode == 0
    assert all(map(is_gone, processes))


@pytest.mark.slow
async def test_a_dead_relay_costs_its_own_requests_and_a_dead_or_frozen_core_none(tmp_path):
    model = {"name": MODEL, "engine": "sim", "replicas": 2}
    async with served(tmp_path, [model], server={"workers": 2}) as gateway:
        gateway.http.headers["connection"] = "close"  # So that it holds to no relay.
        replicas, warm = await gateway.replicas(), prose("warm", 600)
        await gateway.chat(warm)
        await index_is_saved(gateway)

        async def hang(on):
            for replica in replicas:
                await gateway.http.post(f"{replica['url']}/sim/faults", json={"hang": on})

        async def holds(count):
            return await gateway.in_flight() == count

        async with connections_to(gateway, 4) as clients:
            victim, _ = await has_relays(gateway, 2)
            await hang(True)
            streams = asyncio.gather(*map(long_stream, clients), return_exceptions=True)
            await until(lambda: holds(4))
            held = clients_of(victim, gateway)
            os.kill(victim, signal.SIGKILL)
            await until(lambda: holds(4 - held))
            await hang(False)
            ended = [isinstance(r, bytes) and r.endswith(b"[DONE]\n\n") for r in await streams]
            assert 0 < held == ended.count(False) < 4
        assert victim not in await has_relays(gateway, 2)

        async with under_load(gateway, users=2) as traffic:
            for number in (signal.SIGKILL, signal.SIGSTOP):
                (core,) = await pids(gateway, "core")
                os.kill(core, number)

                async def replaced(core=core):
                    return await pids(gateway, "core") not in ([], [core])

                await until(replaced, 60)
                await has_relays(gateway, 2)
                await traffic.more(4)

                async def remembered():
                    return await match_of(gateway, warm) > 0.9

                await until(remembered)
            traffic.stopping = True
            await until(lambda: holds(0))
            assert [r["pid"] for r in await gateway.replicas()] == [r["pid"] for r in replicas]
        assert "no_core" in {record["decision"].get("policy") for record in read_log(gateway.log)}

        processes = gateway.running.descendants() + [psutil.Process(r["pid"]) for r in replicas]
        gateway.running.process.kill()
        await until(lambda: all(map(is_gone, processes)))


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ({"urls": ["http://127.0.0.1:1"]}, (1, False)),
        ({"dns": "localhost:1"}, (1, True)),
        ({"command": [sys.executable], "gpus_per_replica": 1}, (2, True)),
    ],
)
async def test_the_layout_follows_the_gpus_and_discovery(model, expected, monkeypatch):
    monkeypatch.setattr(layout, "_cpus", lambda: 8)
    monkeypatch.setattr(layout, "Planner", lambda: Planner(gpus=8))
    settings = build_settings({"models": [{"name": "m", **model}]}, "the test")
    assert await layout.choose_layout(settings) == expected


async def test_a_gateway_in_one_process_stays_there_and_says_when_it_is_too_small(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(layout, "_cpus", lambda: 8)
    monkeypatch.setattr(layout, "_ENGINES_A_RELAY", 1)
    async with (
        engines_with_events(2) as engines,
        gateway_before(tmp_path, engines[0], server={"workers": "auto"}) as gateway,
    ):
        await gateway.use(*engines)
        await until(lambda: "--take-over" in caplog.text)
        assert await pids(gateway, "core") == await pids(gateway, "relay") == [os.getpid()]


@pytest.mark.slow
async def test_a_fleet_that_grows_gets_relays_with_no_request_lost(tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "_cpus", lambda: 8)
    monkeypatch.setattr(layout, "_ENGINES_A_RELAY", 1)
    async with engines_with_events(3, "--sim-speed", 5) as engines:
        path = tmp_path / "prefixgate.yaml"

        def write(count):
            data = settings_data(tmp_path, listing(engines[:count]), server={"workers": "auto"})
            path.write_text(yaml.safe_dump(data))

        write(2)
        source = SettingsFile(path, partial(settings_flags._settings, path, {}, []))
        async with service.serving(load_settings(path), source) as running:
            gateway = Client(running.url, running.admin_url, tmp_path / "tokens.jsonl")
            async with gateway.http, under_load(gateway, users=2) as traffic:
                before, core = await has_relays(gateway, 2), await pids(gateway, "core")
                write(3)
                assert set(before) < set(await has_relays(gateway, 3))
                assert await pids(gateway, "core") == core
                await traffic.more(4)

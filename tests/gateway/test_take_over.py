"""A new gateway in the place of a running one, or of one that crashed."""

import asyncio
import os
import re
import shlex
import socket
import subprocess
from pathlib import Path

import psutil
import pytest
import yaml

from tests.support.fleet import write_program
from tests.support.gateway import CHAT, PROGRAM, is_gone, served, user
from tests.support.gateways import match_of, pids, successor
from tests.support.sim import MODEL, sim_engine
from tests.support.texts import prose
from tests.support.traffic import under_load
from tests.support.waiting import free_port, until

MODELS = [{"name": MODEL, "engine": "sim", "replicas": 2}]
WARM = prose("warm", 600)


@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 1)])
async def test_a_take_over_under_load_loses_nothing_and_reloads_nothing(tmp_path, before, after):
    async with served(tmp_path, MODELS, server={"workers": before}) as gateway:
        old, engines = gateway.running.process, [r["pid"] for r in await gateway.replicas()]
        await gateway.chat(WARM)
        data = yaml.safe_load(gateway.config.read_text())
        data["server"]["workers"] = after
        gateway.config.write_text(yaml.safe_dump(data))
        new = successor(tmp_path, gateway.config, "--take-over")
        long = {"messages": [user("Go on.")], "max_tokens": 100_000, "ignore_eos": True}
        try:
            async with under_load(gateway, users=2) as traffic:
                async with gateway.stream(CHAT, **long) as stream:
                    lines = stream.aiter_lines()
                    running = await asyncio.to_thread(new.__enter__)
                    await traffic.more(6)
                    for _ in range(50):
                        assert "error" not in await anext(lines)
                    assert (running.url, old.poll()) == (gateway.url, None)
                await until(lambda: old.poll() == 0)
                await traffic.more(4)
            assert await match_of(gateway, WARM) > 0.9
            assert [replica["pid"] for replica in await gateway.replicas()] == engines
            assert len(await pids(gateway, "relay")) == after
            engines = list(map(psutil.Process, engines))
        finally:
            await asyncio.to_thread(new.__exit__, None, None, None)
    await until(lambda: all(map(is_gone, engines)))


@pytest.mark.slow
async def test_the_old_gateway_goes_on_if_the_new_one_cannot_start(tmp_path):
    (tmp_path / "once.py").write_text(
        "import os, pathlib\n"
        "from prefixgate.routing.policies import BUILT_IN\n"
        "import prefixgate.gateway.runtime.supervisor as supervisor\n"
        "supervisor.ProcessSupervisor.open = lambda self: os._exit(9)\n"
        "Policy = BUILT_IN['cost']\n"
    )
    ports = {"port": free_port(), "admin_port": free_port()}
    async with served(tmp_path, MODELS, server=ports) as gateway, under_load(gateway, 2) as traffic:
        engines, data = await gateway.replicas(), yaml.safe_load(gateway.config.read_text())
        await gateway.chat(WARM)
        missing = {"models": [{"name": "m", "command": ["no-such-program"]}]}
        dies_late = {"routing": {"policy": "once:Policy"}}
        for change, code in (missing, 2), (dies_late, 9):
            (config := tmp_path / "new.yaml").write_text(yaml.safe_dump(data | change))
            command = [*PROGRAM, "serve", str(config), "--take-over"]
            done = await asyncio.to_thread(subprocess.run, command, cwd=tmp_path)
            assert done.returncode == code
        await until(lambda: "this one goes on" in gateway.running.output)
        await until(lambda: pids(gateway, "core"))
        await traffic.more(4)
        assert [r["pid"] for r in await gateway.replicas()] == [r["pid"] for r in engines]
        assert await match_of(gateway, WARM) > 0.9


async def test_after_a_crash_the_next_gateway_adopts_the_replicas(tmp_path):
    ports = {"port": free_port(), "admin_port": free_port()}
    async with served(tmp_path, MODELS, server=ports, health={"orphan_s": 60}) as gateway:
        engines = [replica["pid"] for replica in await gateway.replicas()]
        gateway.running.process.kill()
        gateway.running.process.wait()
        with successor(tmp_path, gateway.config):
            assert [replica["pid"] for replica in await gateway.replicas()] == engines
            assert (await gateway.chat("hi")).status_code == 200


async def test_the_systemd_units_reload_makes_a_successor_the_main_process(tmp_path):
    unit = (Path(__file__).parents[2] / "deploy/systemd/prefixgate.service").read_text()
    line = re.search(r"(?m)^ExecReload=(.*)", unit.replace("\\\n", ""))[1].replace("$$", "$")
    write_program(tmp_path / "systemctl", f"#!/bin/sh\ncat {tmp_path}/main-pid\n")
    (tmp_path / "main-pid").touch()
    async with sim_engine() as sim, served(tmp_path, [{"name": MODEL, "urls": [sim.url]}]) as old:
        line = line.replace("/opt/prefixgate/bin/prefixgate", shlex.join(PROGRAM))
        line = line.replace("/etc/prefixgate/prefixgate.yaml", str(old.config))
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices:
            notices.bind("")
            notices.settimeout(60)
            env = {"NOTIFY_SOCKET": f"@{notices.getsockname()[1:].decode()}"}
            env["PATH"] = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
            reload = subprocess.Popen(shlex.split(line), env=os.environ | env)
            pid = re.match(rb"MAINPID=(\d+)\n", await asyncio.to_thread(notices.recv, 99))[1]
        new = psutil.Process(int(pid))
        try:
            assert reload.poll() is None
            (tmp_path / "main-pid").write_bytes(pid)
            await until(lambda: reload.poll() == old.running.process.poll() == 0)
            assert await pids(old, "core") == [new.pid]
        finally:
            new.terminate()
            await until(lambda: is_gone(new))

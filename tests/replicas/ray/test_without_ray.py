"""What can be checked with no cluster: the settings, the ledger, and an agent on loopback."""

import asyncio
import os
import secrets
import signal
import subprocess
import sys
from contextlib import asynccontextmanager

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import json

from prefixgate.config.errors import SettingsError
from prefixgate.config.loader import build_settings
from prefixgate.replicas.fleet import Fleet
from prefixgate.replicas.launch.gpus import GpuLedger, Need, host_of
from prefixgate.replicas.launch.launcher import RunSpec
from prefixgate.replicas.launch.machine import Machine
from prefixgate.replicas.plan import Planner, unused_settings
from prefixgate.replicas.ray import wire
from prefixgate.replicas.ray.agent import Agent
from prefixgate.replicas.ray.node import Choose, Node
from prefixgate.replicas.tiers import memory
from prefixgate.replicas.tiers.choice import TierRequest
from prefixgate.replicas.tiers.memory import GIB
from tests.support.fleet import Recorder, write_program
from tests.support.gateway import is_gone
from tests.support.waiting import free_port, until

REQUEST = TierRequest(replica="m-0", automatic=True, gateway="", mark="", folders=[], sleepers=())


def settings(ray=True, **fields):
    sections = {"ray": {} if ray is True else ray} if ray else {}
    return build_settings({"models": [{"name": "m", **fields}], **sections}, "the test")


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"env": {"VLLM_USE_RUST_FRONTEND": "1"}}, "open to the network"),
        ({"env": {"CUDA_VISIBLE_DEVICES": "0"}}, "Ray chooses the GPUs"),
        ({"args": ["--kv-events-config", "{}"]}, "read prompts"),
        ({"prefill": {}}, "trusted_network"),
        ({"ray": {"address": "ray://head:10001"}}, "HOST:PORT"),
    ],
)
async def test_what_would_be_open_or_could_not_work_on_ray_is_refused(fields, complaint):
    with pytest.raises(SettingsError, match=complaint):
        await Planner().plan(settings(**fields))


async def test_on_a_trusted_network_prefill_replicas_are_reached_at_their_nodes():
    for plan in await Planner().plan(settings({"trusted_network": True}, prefill={})):
        env = plan.launch.env(["0"], "key", 1, "192.0.2.2")
        assert env["VLLM_NIXL_SIDE_CHANNEL_HOST"] == "192.0.2.2"
        assert "UCX_NET_DEVICES" not in env


async def test_a_missing_ray_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    fleet = Fleet(settings(), Recorder())
    with pytest.raises(SettingsError, match=r"pip install 'prefixgate\[ray\]'"):
        await fleet.start()
    await fleet.stop()


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"cache": {"host_mb": 64}}, "`cache` has no effect"),
        ({"env": {"A": "1"}, "gpus_per_replica": 2}, "`env`, `gpus_per_replica` have no effect"),
        ({"args": "-tp 2"}, None),
        ({"cache": {"host_mb": 64}, "replicas": 1}, None),
    ],
)
def test_settings_for_launching_beside_urls_say_that_they_do_nothing(fields, said):
    note = unused_settings(settings(False, urls=["http://127.0.0.1:1"], **fields).models[0])
    assert said in note if said else note is None


@given(st.lists(st.integers(0, 4), max_size=4), st.lists(st.sampled_from([0.5, 1, 2, 3])))
def test_a_replicas_gpus_are_on_one_node_and_it_is_refused_only_if_no_node_has_room(sizes, amounts):
    among = tuple(f"{gpu}@node{node}" for node, size in enumerate(sizes) for gpu in range(size))
    ledger = GpuLedger()
    for holder, amount in enumerate(amounts):
        free = [host_of(gpu) for gpu in among if gpu not in ledger.in_use()]
        if gpus := ledger.take(holder, Need(amount, among)):
            assert (len(gpus), len({*map(host_of, gpus)})) == (max(1, amount), 1)
        else:
            assert all(free.count(node) < amount for node in free)


_ACTOR = """
import json, sys
from prefixgate.replicas.ray.actor import attach
print(json.dumps(attach(sys.argv[1], "127.0.0.1", 1)), flush=True)
sys.stdin.read()
"""


@asynccontextmanager
async def agent():
    """An agent that a stand-in for an actor has started. Both must end once nobody needs them."""
    command = [sys.executable, "-c", _ACTOR, secrets.token_hex(8)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as actor:
        address = await asyncio.to_thread(actor.stdout.readline)
        node = Node(json.decode(address, type=wire.AgentAddress))
        async with node.watch():
            yield node
        await until(lambda: actor.poll() is not None)


async def start(node, machine, folder, script):
    program = write_program(folder / "engine", f"#!/bin/sh\n{script}\n")
    [plan] = await Planner().plan(settings(command=[str(program)], gpus_per_replica=0))
    choice = await node.choose(plan.launch, REQUEST, free_port(), 0)
    spec = RunSpec(
        launch=plan.launch,
        tiers=choice.tiers,
        port=choice.port,
        side_port=0,
        key="the-key",
        gpus=("3@127.0.0.1",),
        start_timeout_s=60,
    )
    return node.start(machine.new_run(), spec, folder / "log")


async def test_an_agent_runs_engines_for_its_gateway_alone_and_leaves_nothing(tmp_path):
    machine = Machine(None)
    async with agent() as node:
        script = 'echo "on $CUDA_VISIBLE_DEVICES with $VLLM_API_KEY"; exit 7'
        process = await start(node, machine, tmp_path, script)
        assert await process.exit() == "exited with code 7"
        await process.kill()
        process.run.remove()
        assert (tmp_path / "log").read_text() == "on 3 with [key]\n"

        process = await start(node, machine, tmp_path, "exec sleep 600")
        engine = psutil.Process(await until(lambda: process.engine_pid))
        assert engine.pid != process.pid
        os.kill(process.pid, signal.SIGKILL)
        await process.kill()
        assert is_gone(engine)
        process.run.remove()

        stranger = Node(wire.AgentAddress(node.host, node.agent.port, "0" * wire.KEY_BYTES))
        with pytest.raises(ConnectionError):
            await stranger.empty(tmp_path)
    machine.close()


@pytest.mark.parametrize(
    ("gpus", "gib"), [(2, (600 - 2 * 6) * 0.8 / 2), (4, (600 - 4 * 6) * 0.8 / 4)]
)
async def test_a_host_tier_is_a_share_of_its_own_nodes_memory(tmp_path, monkeypatch, gpus, gib):
    monkeypatch.setattr(memory, "free_bytes", lambda: (600 * GIB, 1000 * GIB))
    write_program(tmp_path / "nvidia-smi", "#!/bin/sh\necho 65536\n")
    fields = {"command": ["/bin/true"], "env": {"PATH": str(tmp_path), "HF_HUB_OFFLINE": "1"}}
    [plan] = await Planner().plan(settings(replicas=100, **fields))
    choice = await Agent("127.0.0.1", gpus)._choose(Choose(plan.launch, REQUEST, free_port(), 0))
    assert choice.tiers.host_bytes == pytest.approx(gib * GIB)

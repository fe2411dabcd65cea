"""Replicas outlive a gateway for as long as the settings say, and a successor adopts them."""

import asyncio
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from prefixgate.config.errors import SettingsError
from prefixgate.config.models import ModelSettings
from prefixgate.replicas.fleet import FleetError
from prefixgate.replicas.process.home import hold, home_for
from prefixgate.replicas.process.run import SHARED_MEMORY, Run
from prefixgate.replicas.process.state import read_state
from prefixgate.replicas.replica import Failure
from tests.replicas.test_launched import tell
from tests.support.fleet import alive
from tests.support.waiting import until

GATEWAY = """
import asyncio, pathlib, sys
from tests.support.fleet import Rig

async def main(folder, home, orphan_s, *args):
    rig = Rig(pathlib.Path(folder))
    await rig.start(rig.model(*args), home=pathlib.Path(home), orphan_s=1000)
    await rig.apply(rig.model(*args), orphan_s=float(orphan_s))
    print("ready", flush=True)
    await asyncio.sleep(100)

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.fixture
def home():
    return home_for(secrets.token_hex(4))


@contextmanager
def gateway(rig, home, orphan_s, *args):
    """Yields its keeper's pid and then those of the engine, and is killed afterwards."""
    argv = [sys.executable, "-c", GATEWAY, rig.folder, home, str(orphan_s), *args]
    root = Path(__file__).parents[2]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, cwd=root, start_new_session=True) as it:
        try:
            assert it.stdout.readline() == b"ready\n"
            yield [child.pid for child in psutil.Process(it.pid).children(recursive=True)]
        finally:
            os.killpg(it.pid, signal.SIGKILL)


def identity(replica):
    fields = "id", "url", "api_key", "gpus", "pid", "generation", "restarts", "last_failure"
    return [getattr(replica, name) for name in (*fields, "emptied_at")]


async def hand_over(rig, home, *models, **more):
    old = rig.fleet
    await old.detach()
    replicas = await rig.start(*models, home=home, **more)
    await old.stop()
    return replicas


async def test_a_successor_adopts_the_replicas_as_they_are_and_supervises_them(rig, home):
    model = rig.model(replicas=2, **rig.with_gpus(3))
    first, second = await rig.start(model, home=home)
    os.kill(second.pid, signal.SIGKILL)
    await until(lambda: second.restarts and second.routable)
    old = rig.fleet

    adopted = await hand_over(rig, home, rig.model(replicas=3, **rig.with_gpus(3)), ready=False)

    assert [replica.routable for replica in adopted] == [True, True, False]
    assert list(map(identity, adopted[:2])) == [identity(first), identity(second)]
    with pytest.raises(FleetError, match="taken over"):
        await old.drain(first.id)
    os.kill(first.pid, signal.SIGTERM)
    await until(lambda: adopted[0].restarts)
    await rig.all_ready()
    assert "ended by signal 15" in adopted[0].last_failure.cause
    assert [replica.gpus for replica in adopted] == [("0",), ("1",), ("2",)]
    await rig.fleet.stop()
    assert not home.exists()


async def test_a_successor_follows_the_same_event_sockets(rig, home):
    model = ModelSettings(name="m", engine="sim", replicas=1)
    (old,) = await rig.start(model, home=home)
    (new,) = await hand_over(rig, home, model)
    await until(lambda: new.events)
    assert new.pid == old.pid


async def test_a_replica_that_is_still_loading_is_adopted_too(rig, home):
    model = rig.model("--gate", rig.folder / "gate")
    await rig.start(model, home=home, ready=False)
    await hand_over(rig, home, model, ready=False)
    (rig.folder / "gate").touch()
    await rig.all_ready()
    assert len(rig.records()) == 1


async def test_old_settings_are_rolled_and_a_dropped_model_stops_once_they_are_idle(rig, home):
    old = await rig.start(rig.model(replicas=2), rig.model(name="gone"), home=home)
    for replica in old:
        await tell(replica, running=1)
    new = await hand_over(rig, home, rig.model("--new", replicas=2), ready=False)
    checks = rig.seen.progress_reads
    await until(lambda: rig.seen.progress_reads > checks + 12)
    assert [replica.routable for replica in new] == [False, True]
    assert all(alive(replica.pid) for replica in old)

    for replica in old:
        await tell(replica, running=0)

    await until(lambda: all(r.restarts == 1 and r.routable for r in new) and not alive(old[2].pid))
    assert all("--new" in rig.started(replica)["argv"] for replica in new)


async def test_a_successor_whose_settings_fail_goes_back_to_the_adopted_ones(rig, home):
    await rig.start(rig.model(), home=home)
    (replica,) = await hand_over(rig, home, rig.model("--fail", "no"), ready=False)
    await until(lambda: rig.fleet.problem and replica.routable)


async def test_a_killed_gateways_replicas_stay_while_the_home_is_held(rig, home):
    with hold(home):
        with gateway(rig, home, 0) as (_, engine):
            pass
        (replica,) = await rig.start(rig.model(), home=home)
    assert (replica.pid, replica.restarts) == (engine, 0)


async def test_orphans_wait_for_a_successor_and_then_for_no_other(rig, home):
    with gateway(rig, home, 100) as (keeper, engine):
        pass
    (replica,) = await rig.start(rig.model(), home=home, orphan_s=0.3)
    assert replica.pid == engine
    await rig.fleet.detach()
    await rig.fleet.stop()
    await until(lambda: not (alive(engine) or alive(keeper) or home.exists()))


async def test_nothing_outlives_a_killed_gateway_by_default(rig, home):
    with gateway(rig, home, 0, "--child-session", "--stubborn") as pids:
        (run,) = Run.all_in(home)
        (tier := SHARED_MEMORY / f"vllm_offload_{run.mark}.mmap.1").touch()
        with socket.socket(socket.AF_UNIX) as door:
            door.bind(str(home / "gateway.sock"))
    assert len(pids) == 3
    await until(lambda: not any(map(alive, pids)))
    assert (home.exists(), tier.exists()) == (False, False)


async def test_an_engine_dies_with_its_keeper_and_the_next_gateway_clears_up(rig, home):
    with gateway(rig, home, 0, "--child", "--stubborn") as (keeper, *engine):
        os.kill(keeper, signal.SIGSTOP)  # So that neither sees the other's end.
    os.kill(keeper, signal.SIGKILL)
    await until(lambda: not any(map(alive, engine)))

    (replica,) = await rig.start(rig.model(), home=home)

    assert (replica.restarts, replica.last_failure) == (0, None)
    await rig.fleet.stop()
    assert not home.exists()


@pytest.mark.parametrize("state", [b"", b'{"version": 2}'])
async def test_an_engine_whose_state_cannot_be_read_is_replaced(rig, home, state):
    (old,) = await rig.start(rig.model(), home=home)
    await rig.fleet.detach()
    Run.all_in(home)[0].state.write_bytes(state)
    (new,) = await hand_over(rig, home, rig.model())
    await until(lambda: not alive(old.pid))
    assert alive(new.pid)


async def test_a_home_that_others_can_write_to_is_refused(rig):
    (home := rig.folder / "home").mkdir()
    home.chmod(0o777)
    with pytest.raises(SettingsError, match="open to another user"):
        await rig.start(rig.model(), home=home)
    await asyncio.sleep(0)
    assert rig.records() == []


def test_the_first_version_of_the_state_file_opens(tmp_path):
    sample = Path(__file__).with_name("state_version1.json").read_text()
    run = Run.make(tmp_path)
    run.write(run.state, json.dumps(json.loads(sample) | {"from_a_later_release": 1}).encode())

    state = read_state(run)

    assert (state.id, state.url, state.gpus) == ("model-1", "http://127.0.0.1:20001", ("1",))
    assert state.launch.model == ModelSettings(name="org/model", args=("--max-model-len", "4096"))
    assert state.last_failure == Failure(1790000000, "It exited with code 1.")
    assert run.state.stat().st_mode & 0o777 == 0o600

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
from msgspec.structs import replace

from prefixgate.config.errors import SettingsError
from prefixgate.config.models import ModelSettings
from prefixgate.replicas.control.weights import UpdateOptions
from prefixgate.replicas.launch.adoption import read_state
from prefixgate.replicas.launch.runtime_dir import SHARED_MEMORY, RunDir, hold, runtime_dir_for
from prefixgate.replicas.replica import FleetError, LastReplica, ReplicaFailure, RestartFailed
from tests.replicas.test_launched import tell
from tests.support.fleet import alive
from tests.support.waiting import until

GATEWAY = """
import asyncio, pathlib, sys
from tests.support.fleet import Rig

async def main(folder, home, orphan_s, *args):
    rig = Rig(pathlib.Path(folder))
    await rig.start(rig.model(*args), runtime_dir=pathlib.Path(home), orphan_s=1000)
    await rig.apply(rig.model(*args), orphan_s=float(orphan_s))
    print("ready", flush=True)
    await asyncio.sleep(100)

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.fixture
def runtime_dir():
    return runtime_dir_for(secrets.token_hex(4))


@contextmanager
def gateway(rig, runtime_dir, orphan_s, *args):
    """Yields its shim's pid and then those of the engine, and is killed afterwards."""
    argv = [sys.executable, "-c", GATEWAY, rig.folder, runtime_dir, str(orphan_s), *args]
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


async def hand_over(rig, runtime_dir, *models, **more):
    old = rig.fleet
    await old.detach()
    replicas = await rig.start(*models, runtime_dir=runtime_dir, **more)
    await old.stop()
    return replicas


async def test_a_successor_adopts_the_replicas_as_they_are_and_supervises_them(rig, runtime_dir):
    model = rig.model(replicas=2, **rig.with_gpus(3))
    first, second = await rig.start(model, runtime_dir=runtime_dir)
    os.kill(second.pid, signal.SIGKILL)
    await until(lambda: second.restarts and second.routable)
    old = rig.fleet

    adopted = await hand_over(
        rig, runtime_dir, rig.model(replicas=3, **rig.with_gpus(3)), ready=False
    )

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
    assert not runtime_dir.exists()


async def test_a_successor_does_not_try_again_the_arguments_that_were_rolled_back(rig, runtime_dir):
    replicas = await rig.start(rig.model("--old", replicas=2), runtime_dir=runtime_dir)
    bad = rig.model("--fail", "unrecognized arguments", replicas=2)
    await rig.apply(bad)
    await until(lambda: replicas[0].restarts == 2 and replicas[0].routable)

    adopted = await hand_over(rig, runtime_dir, bad)

    assert list(map(identity, adopted)) == list(map(identity, replicas))
    assert "runs with the old ones" in rig.fleet.problem


async def test_new_settings_do_not_cost_a_model_the_weights_that_a_trainer_sent(rig, runtime_dir):
    model = ModelSettings(name="m", engine="sim", replicas=1, control=True)
    (old,) = await rig.start(model, runtime_dir=runtime_dir)
    updater, part = rig.fleet.updater("m"), UpdateOptions(body={"update_info": {}})
    assert not await updater.start(UpdateOptions())
    assert not await updater.send(part)
    assert not await updater.finish(UpdateOptions(version="sent"))

    (new,) = await hand_over(rig, runtime_dir, replace(model, args=("--max-num-seqs", "7")))

    assert (new.pid, new.weights) == (old.pid, "sent")
    assert "a restart would lose the weights" in rig.fleet.problem
    await rig.fleet.updater("m").reload(UpdateOptions(body={"path": str(rig.folder)}))
    await until(lambda: new.restarts and new.routable)


async def test_a_roll_stops_at_the_first_replica_that_cannot_read_its_weights_again(rig):
    model = ModelSettings(name="m", engine="sim", replicas=2, control=True)
    replicas = await rig.start(model)
    (path := rig.folder / "checkpoint").mkdir()
    assert not await rig.fleet.updater("m").reload(UpdateOptions(body={"path": str(path)}))
    path.rmdir()

    await rig.apply(replace(model, args=("--max-num-seqs", "7")))

    await until(lambda: "Cannot find any model weights" in (replicas[0].problem or ""))
    reads = rig.seen.progress_reads
    await until(lambda: rig.seen.progress_reads > reads + 12)
    assert (replicas[1].restarts, replicas[1].routable) == (0, True)


@pytest.mark.parametrize("paused", [False, True])
async def test_a_restart_stops_at_the_first_replica_that_cannot_read_its_weights_again(rig, paused):
    replicas = await rig.start(ModelSettings(name="m", engine="sim", replicas=2, control=True))
    (path := rig.folder / "checkpoint").mkdir()
    assert not await rig.fleet.updater("m").reload(UpdateOptions(body={"path": str(path)}))
    if paused:
        assert not await rig.fleet.controller("m").pause("keep")
    await rig.fleet.restart(["m-0"])
    path.rmdir()

    with pytest.raises(RestartFailed, match="m-0 could not read its model's weights again"):
        await rig.fleet.restart()

    assert (replicas[1].restarts, replicas[1].weights) == (0, "1")


async def test_the_last_copy_of_a_trainers_weights_is_taken_only_by_force(rig):
    replicas = await rig.start(ModelSettings(name="m", engine="sim", replicas=2, control=True))
    updater = rig.fleet.updater("m")
    assert not await rig.fleet.controller("m").pause("keep")
    assert not await updater.start(UpdateOptions())
    assert not await updater.send(UpdateOptions(body={"update_info": {}}))
    assert not await updater.finish(UpdateOptions(version="sent"))

    with pytest.raises(LastReplica, match="the weights that a trainer sent"):
        await rig.fleet.restart()
    assert [each.weights for each in replicas] == ["sent", "sent"]
    await rig.fleet.drain("m-0")
    with pytest.raises(LastReplica, match="the weights that a trainer sent"):
        await rig.fleet.drain("m-1")
    await rig.fleet.restart(force=True)
    assert [each.weights for each in replicas] == ["default", "default"]


async def test_a_successor_follows_the_same_event_sockets(rig, runtime_dir):
    model = ModelSettings(name="m", engine="sim", replicas=1)
    (old,) = await rig.start(model, runtime_dir=runtime_dir)
    (new,) = await hand_over(rig, runtime_dir, model)
    await until(lambda: new.events)
    assert new.pid == old.pid


async def test_a_replica_that_is_still_loading_is_adopted_too(rig, runtime_dir):
    model = rig.model("--gate", rig.folder / "gate")
    await rig.start(model, runtime_dir=runtime_dir, ready=False)
    await hand_over(rig, runtime_dir, model, ready=False)
    (rig.folder / "gate").touch()
    await rig.all_ready()
    assert len(rig.records()) == 1


async def test_old_settings_are_rolled_and_a_dropped_model_stops_once_they_are_idle(
    rig, runtime_dir
):
    old = await rig.start(rig.model(replicas=2), rig.model(name="gone"), runtime_dir=runtime_dir)
    for replica in old:
        await tell(replica, running=1)
    new = await hand_over(rig, runtime_dir, rig.model("--new", replicas=2), ready=False)
    checks = rig.seen.progress_reads
    await until(lambda: rig.seen.progress_reads > checks + 12)
    assert [replica.routable for replica in new] == [False, True]
    assert all(alive(replica.pid) for replica in old)

    for replica in old:
        await tell(replica, running=0)

    await until(lambda: all(r.restarts == 1 and r.routable for r in new) and not alive(old[2].pid))
    assert all("--new" in rig.started(replica)["argv"] for replica in new)


async def test_a_successor_whose_settings_fail_goes_back_to_the_adopted_ones(rig, runtime_dir):
    await rig.start(rig.model(), runtime_dir=runtime_dir)
    (replica,) = await hand_over(rig, runtime_dir, rig.model("--fail", "no"), ready=False)
    await until(lambda: rig.fleet.problem and replica.routable)


async def test_a_killed_gateways_replicas_stay_while_the_home_is_held(rig, runtime_dir):
    with hold(runtime_dir):
        with gateway(rig, runtime_dir, 0) as (_, engine):
            pass
        (replica,) = await rig.start(rig.model(), runtime_dir=runtime_dir)
    assert (replica.pid, replica.restarts) == (engine, 0)


async def test_orphans_wait_for_a_successor_and_then_for_no_other(rig, runtime_dir):
    with gateway(rig, runtime_dir, 100) as (shim, engine):
        pass
    (replica,) = await rig.start(rig.model(), runtime_dir=runtime_dir, orphan_s=0.3)
    assert replica.pid == engine
    await rig.fleet.detach()
    await rig.fleet.stop()
    await until(lambda: not (alive(engine) or alive(shim) or runtime_dir.exists()))


async def test_nothing_outlives_a_killed_gateway_by_default(rig, runtime_dir):
    with gateway(rig, runtime_dir, 0, "--child-session", "--stubborn") as pids:
        (run,) = RunDir.all_in(runtime_dir)
        (tier := SHARED_MEMORY / f"vllm_offload_{run.mark}.mmap.1").touch()
        with socket.socket(socket.AF_UNIX) as door:
            door.bind(str(runtime_dir / "gateway.sock"))
    assert len(pids) == 3
    await until(lambda: not any(map(alive, pids)))
    assert (runtime_dir.exists(), tier.exists()) == (False, False)


async def test_an_engine_dies_with_its_keeper_and_the_next_gateway_clears_up(rig, runtime_dir):
    with gateway(rig, runtime_dir, 0, "--child", "--stubborn") as (shim, *engine):
        os.kill(shim, signal.SIGSTOP)  # So that neither sees the other's end.
    os.kill(shim, signal.SIGKILL)
    await until(lambda: not any(map(alive, engine)))

    (replica,) = await rig.start(rig.model(), runtime_dir=runtime_dir)

    assert (replica.restarts, replica.last_failure) == (0, None)
    await rig.fleet.stop()
    assert not runtime_dir.exists()


@pytest.mark.parametrize("state", [b"", b'{"version": 2}'])
async def test_an_engine_whose_state_cannot_be_read_is_replaced(rig, runtime_dir, state):
    (old,) = await rig.start(rig.model(), runtime_dir=runtime_dir)
    await rig.fleet.detach()
    RunDir.all_in(runtime_dir)[0].state.write_bytes(state)
    (new,) = await hand_over(rig, runtime_dir, rig.model())
    await until(lambda: not alive(old.pid))
    assert alive(new.pid)


async def test_a_home_that_others_can_write_to_is_refused(rig):
    (runtime_dir := rig.folder / "home").mkdir()
    runtime_dir.chmod(0o777)
    with pytest.raises(SettingsError, match="open to another user"):
        await rig.start(rig.model(), runtime_dir=runtime_dir)
    await asyncio.sleep(0)
    assert rig.records() == []


def test_the_first_version_of_the_state_file_opens(tmp_path):
    sample = Path(__file__).with_name("state_version1.json").read_text()
    run = RunDir.make(tmp_path)
    run.write(run.state, json.dumps(json.loads(sample) | {"from_a_later_release": 1}).encode())

    state = read_state(run)

    assert (state.id, state.url, state.gpus) == ("model-1", "http://127.0.0.1:20001", ("1",))
    assert state.launch.model == ModelSettings(name="org/model", args=("--max-model-len", "4096"))
    assert state.last_failure == ReplicaFailure(1790000000, "It exited with code 1.")
    assert run.state.stat().st_mode & 0o777 == 0o600

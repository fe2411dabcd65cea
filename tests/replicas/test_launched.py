"""Launching engines, and keeping them alive."""

import asyncio
import json
import os
import resource
import signal
import stat
import threading
import time
from pathlib import Path

import httpx
import psutil
import pytest

from prefixgate.config.models import ModelSettings
from prefixgate.replicas.fleet import Fleet
from prefixgate.replicas.launch import machine
from prefixgate.replicas.replica import AbandonCause, State
from prefixgate.routing.messages import EngineLoad
from tests.support.fleet import STAND_IN, alive, write_program
from tests.support.waiting import free_port, until


async def tell(replica, **changes):
    async with httpx.AsyncClient(verify=False, trust_env=False) as client:
        await client.get(f"{replica.url}/set", params=changes)


async def test_a_launched_replica_is_announced_and_then_described(rig):
    (replica,) = await rig.start(rig.model(name="org/Some Model"))

    first = rig.seen.history[0]
    assert (first.id, first.state, first.routable) == ("some-model-0", State.STARTING, False)
    assert replica.routable
    assert (replica.block_size, replica.cache_tokens, replica.events) == (32, 6400, False)
    assert [entry["id"] for entry in replica.served] == ["org/Some Model"]
    assert rig.seen.loads[replica.id] == EngineLoad(running=0, waiting=0, kv_usage=0.25)


async def test_the_key_is_in_neither_the_command_line_nor_any_log(rig, caplog):
    (replica,) = await rig.start(rig.model())
    started = rig.started(replica)
    await rig.fleet.stop()

    log = rig.folder / "logs/m-0.log"
    assert started["env"]["VLLM_API_KEY"] == replica.api_key
    assert replica.api_key not in json.dumps(started["argv"]) + caplog.text
    assert log.read_text() == "loading with key [key]\n"
    assert stat.S_IMODE(log.stat().st_mode) == 0o600


async def test_event_sockets_are_private_and_removed_afterwards(rig):
    (replica,) = await rig.start(rig.model())
    argv = rig.started(replica)["argv"]
    endpoint = json.loads(argv[argv.index("--kv-events-config") + 1])["endpoint"]
    folder = Path(endpoint.removeprefix("ipc://")).parent

    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    await rig.fleet.stop()
    assert not folder.parent.exists()


async def test_an_engine_with_only_a_health_route_becomes_ready(rig):
    (replica,) = await rig.start(rig.model("--bare"))
    assert (replica.routable, replica.block_size, replica.served) == (True, None, [])


async def test_the_pid_is_the_engines_own_behind_a_wrapper(rig):
    wrapper = write_program(rig.folder / "wrapper", '#!/bin/sh\n"$@"\nexit $?\n')
    (replica,) = await rig.start(rig.model(command=(str(wrapper), *STAND_IN)))
    assert replica.pid == rig.records()[0]["pid"]
    assert psutil.Process(replica.pid).ppid() != os.getpid()


@pytest.mark.parametrize("child", ["--child", "--child-session"])
async def test_a_dead_engines_child_is_gone_before_the_replacement_starts(rig, child):
    (replica,) = await rig.start(rig.model(child))
    old, orphan = replica.pid, rig.started(replica)["child"]
    rig.seen.requests[replica.id] = 2

    os.kill(old, signal.SIGKILL)
    await until(lambda: replica.pid not in (old, None))

    assert not alive(orphan)
    assert (rig.seen.abandoned, rig.seen.causes) == ([replica.id], [AbandonCause.CRASH])
    await rig.all_ready()
    assert (replica.restarts, replica.generation) == (1, 1)
    assert "ended by signal 9" in replica.last_failure.cause
    assert 0 <= time.time() - replica.last_failure.at < 120


async def test_a_killed_engines_shared_memory_is_freed(rig):
    (replica,) = await rig.start(rig.model("--shm", "--child"))
    file = Path("/dev/shm", rig.started(replica)["shared"])
    assert file.exists()
    os.kill(replica.pid, signal.SIGKILL)
    await until(lambda: replica.restarts)
    assert not file.exists()


async def test_a_restart_does_not_wait_behind_a_full_thread_pool(rig):
    (replica,) = await rig.start(rig.model())
    loop, free = asyncio.get_running_loop(), threading.Event()
    busy = [loop.run_in_executor(None, free.wait) for _ in range(40)]
    try:
        os.kill(replica.pid, signal.SIGKILL)
        await until(lambda: replica.restarts == 1 and replica.routable)
    finally:
        free.set()
        await asyncio.gather(*busy)


async def test_a_fault_in_the_supervision_costs_one_restart(rig, caplog, monkeypatch):
    (replica,) = await rig.start(rig.model())
    old, rig.seen.requests[replica.id] = replica.pid, 1

    def fail_once(*_):
        monkeypatch.undo()
        raise KeyError

    monkeypatch.setattr(rig.seen, "engine_load", fail_once)
    await until(lambda: replica.restarts == 1 and replica.routable)

    assert (alive(old), rig.seen.causes) == (False, [AbandonCause.HUNG])
    assert "fault in the gateway" in replica.last_failure.cause
    assert "KeyError" in caplog.text
    caplog.clear()


async def test_stop_ends_every_process_and_task_and_can_be_repeated(rig):
    tasks, children = asyncio.all_tasks(), psutil.Process().children()
    replicas = await rig.start(rig.model("--child", replicas=2))

    await asyncio.gather(rig.fleet.stop(), rig.fleet.stop())
    await rig.fleet.stop()

    assert not [entry for entry in rig.records() if alive(entry["pid"]) or alive(entry["child"])]
    assert {(replica.state, replica.pid) for replica in replicas} == {(State.STOPPED, None)}
    assert asyncio.all_tasks() <= tasks
    assert set(psutil.Process().children()) <= set(children)


async def test_stop_now_hurries_a_stop_that_the_engine_ignores(rig, monkeypatch):
    monkeypatch.setattr("prefixgate.replicas.launch.supervisor._STOP_GRACE_S", 3600)
    (replica,) = await rig.start(rig.model("--stubborn"))
    pid = replica.pid
    gentle = asyncio.create_task(rig.fleet.stop())
    await until(lambda: not replica.routable)
    assert alive(pid)

    await rig.fleet.stop(now=True)

    await gentle
    assert not alive(pid)


async def test_stop_during_start_launches_nothing(rig):
    rig.fleet = Fleet(rig.settings(rig.model(**rig.with_gpus(1))), rig.seen)
    starting = asyncio.create_task(rig.fleet.start())
    await asyncio.sleep(0)
    await rig.fleet.stop()
    await starting
    assert rig.seen.history == []


async def test_an_engine_whose_core_died_is_replaced(rig, caplog):
    (replica,) = await rig.start(rig.model())
    await tell(replica, health=503)
    await until(lambda: replica.restarts == 1 and replica.routable)
    assert "answers /health with 503" in caplog.text


@pytest.mark.parametrize(
    "fault", [{"generate": "hang"}, {"health_generate": 503}, {"silent": "yes"}], ids=str
)
async def test_a_hung_engine_gives_up_its_requests_and_is_replaced(rig, fault):
    (replica,) = await rig.start(rig.model())
    old = replica.pid
    await tell(replica, **fault)
    rig.seen.requests[replica.id] = 3

    await rig.apply(rig.model(), stall_s=0.4)
    await until(lambda: rig.seen.abandoned)
    await rig.apply(rig.model())

    await until(lambda: replica.restarts == 1 and replica.routable)
    assert (alive(old), rig.seen.causes) == (False, [AbandonCause.HUNG])


async def test_an_engine_that_streams_but_answers_no_probe_is_left_alone(rig):
    (replica,) = await rig.start(rig.model())
    rig.seen.requests[replica.id] = 40
    rig.seen.streaming.add(replica.id)
    await tell(replica, silent="yes")
    changes = len(rig.seen.history)

    await rig.apply(rig.model(), stall_s=0.2)
    await until(lambda: len(rig.records("unanswered")) > 5)

    assert rig.seen.history[changes:] == []
    assert rig.seen.abandoned == []


async def test_a_gateway_out_of_sockets_does_not_blame_its_replicas(rig):
    (replica,) = await rig.start(rig.model())
    changes, limits = len(rig.seen.history), resource.getrlimit(resource.RLIMIT_NOFILE)

    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        checks = rig.seen.progress_reads
        await until(lambda: rig.seen.progress_reads > checks + 5 or not replica.routable)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    assert rig.seen.history[changes:] == []


async def test_a_slow_start_is_left_alone_and_a_failed_one_is_reported(rig, caplog, monkeypatch):
    monkeypatch.setattr("prefixgate.replicas.launch.supervisor._PROGRESS_S", 0.1)
    gate = rig.folder / "gate"
    models = rig.model("--gate", gate, name="slow"), rig.model("--fail", "no such luck", name="bad")
    await rig.start(*models, ready=False, stall_s=0.2)
    slow = rig.fleet.replicas["slow-0"]

    explanation = await rig.fleet.failure()

    assert "bad-0 has failed. It exited with code 3" in explanation
    assert "no such luck" in explanation
    assert "slow-0" not in explanation
    await until(lambda: "s: loading with key" in caplog.text)
    assert (slow.state, slow.routable) == (State.STARTING, False)
    await rig.apply(*models)
    gate.touch()
    await until(lambda: slow.routable)
    assert slow.restarts == 0


async def test_an_engine_that_never_listens_runs_into_the_start_limit(rig):
    await rig.start(rig.model("--gate", rig.folder / "never"), ready=False, start_timeout_s=0.1)
    assert "not ready within `start_timeout_s` (0.1 s)" in await rig.fleet.failure()


async def test_a_program_that_cannot_be_run_is_a_failed_start(rig):
    program = write_program(rig.folder / "broken", "#!/no/such/interpreter\n")
    await rig.start(rig.model(command=(str(program),)), ready=False)
    assert "could not be launched" in await rig.fleet.failure()


async def test_an_engine_with_a_key_of_its_own_is_a_failed_start(rig):
    await rig.start(rig.model(command=("env", "VLLM_API_KEY=other", *STAND_IN)), ready=False)
    assert "refuses authentication (401)" in await rig.fleet.failure()


async def test_a_crash_loop_is_not_fatal_once_the_model_has_served(rig, caplog):
    broken = rig.folder / "broken"
    (replica,) = await rig.start(rig.model("--fail-if", broken))
    failure = asyncio.create_task(rig.fleet.failure())

    broken.touch()
    os.kill(replica.pid, signal.SIGKILL)
    await until(lambda: "3 failures in a row" in caplog.text)
    broken.unlink()

    await until(lambda: replica.routable)
    assert not failure.done()
    failure.cancel()


async def test_ports_are_distinct_and_a_taken_one_is_skipped(rig, monkeypatch):
    other = rig.engine()
    taken = other.server_address[1]
    offers = [taken, *(port for _ in range(12) for port in [free_port()] * 2)]
    monkeypatch.setattr(machine.secrets, "choice", lambda _: offers.pop(0))

    replicas = await rig.start(rig.model(replicas=6))

    configs = {entry["argv"][-1] for entry in rig.records()}
    assert len({replica.url for replica in replicas} - {other.url}) == len(configs) == 6
    assert other.calls == []


async def test_a_server_that_takes_the_port_during_a_start_is_not_the_replica(rig):
    gate = rig.folder / "gate"
    (replica,) = await rig.start(rig.model("--gate", gate), ready=False)
    await until(rig.records)
    other = rig.engine(httpx.URL(replica.url).port, bare=True)
    await until(lambda: len(other.calls) > 4)

    gate.touch()
    await rig.all_ready()

    assert not [seen for seen in rig.seen.history if seen.routable and seen.url == other.url]


async def test_replicas_that_share_a_gpu_start_one_at_a_time(rig):
    gates = rig.folder / "gate-0", rig.folder / "gate-1"
    args = "--gate", rig.folder / "gate-{gpu}"
    model = rig.model(*args, replicas=3, **rig.with_gpus(2, each=0.5))
    gates[1].touch()
    *sharing, alone = await rig.start(model, ready=False)

    await until(lambda: alone.routable)
    assert [replica.gpus for replica in (*sharing, alone)] == [("0",), ("0",), ("1",)]
    assert [replica.pid is None for replica in sharing].count(True) == 1
    gates[0].touch()
    await rig.all_ready()

    gates[0].unlink()
    for replica in sharing:
        os.kill(replica.pid, signal.SIGKILL)
    await until(lambda: len(rig.records()) > 3 and all(r.state is State.STARTING for r in sharing))
    assert [replica.pid is None for replica in sharing].count(True) == 1
    gates[0].touch()
    await rig.all_ready()
    assert alone.restarts == 0


async def test_the_simulated_engine_is_launched_like_vllm_and_needs_no_gpu(rig):
    model = ModelSettings(name="m", engine="sim", replicas=1)
    (replica,) = await rig.start(model)
    await until(lambda: replica.events)
    headers = {"authorization": f"Bearer {replica.api_key}"}

    async with httpx.AsyncClient(headers=headers, timeout=30, trust_env=False) as client:
        body = {"model": "m", "prompt": [5] * (replica.block_size + 1), "max_tokens": 1}
        (await client.post(f"{replica.url}/v1/completions", json=body)).raise_for_status()

    stored, *_ = await until(lambda: rig.seen.events[replica.id])
    assert (stored.ids(), replica.gpus) == ([5] * replica.block_size, ())

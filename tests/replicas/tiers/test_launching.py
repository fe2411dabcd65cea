"""Which tiers a launched replica gets, and what is left of them afterwards."""

import json
import os
import signal
from pathlib import Path

import httpx
import pytest

from prefixgate.config.errors import SettingsError
from prefixgate.config.loader import build_settings
from prefixgate.config.models import CacheSettings, IdleSettings, ModelSettings
from prefixgate.replicas.launch.runtime_dir import SHARED_MEMORY
from prefixgate.replicas.tiers import memory
from prefixgate.replicas.tiers.memory import GIB, Demand, MemoryLedger, free_bytes
from prefixgate.routing.messages import DiskDropped
from tests.support.fleet import write_program
from tests.support.waiting import until


@pytest.fixture
def machine(rig, monkeypatch):
    """Two GPUs of 40 GiB, and this much free memory. Returns the fields of a model on them."""

    def with_free(gib, shm_gib=1000, gpu_mib=40960, gpus=2):
        monkeypatch.setattr(memory, "free_bytes", lambda: (gib * GIB, shm_gib * GIB))
        write_program(rig.folder / "bin/nvidia-smi", f"#!/bin/sh\necho '{gpu_mib}'\n")
        fields = rig.with_gpus(gpus)
        fields["env"] |= {"PATH": str(rig.folder / "bin"), "HF_HUB_OFFLINE": "1"}
        return fields

    return with_free


def transfer_of(started):
    argv = started["argv"]
    assert argv.count("--kv-transfer-config") <= 1
    flag = "--kv-transfer-config"
    return json.loads(argv[argv.index(flag) + 1]) if flag in argv else None


async def test_replicas_on_gpus_share_the_free_memory_by_default(rig, machine):
    await rig.start(rig.model(**machine(212)))

    configs = list(map(transfer_of, rig.records()))
    assert [c["kv_connector_extra_config"] for c in configs] == [{"cpu_bytes_to_use": 80 * GIB}] * 2
    assert len({config["engine_id"] for config in configs}) == 2


@pytest.mark.parametrize("free", [(100,), (1000, 1)], ids=["memory", "/dev/shm"])
async def test_a_tier_that_would_hold_little_more_than_the_gpu_is_left_off(
    rig, machine, caplog, free
):
    (replica,) = await rig.start(rig.model(replicas=1, **machine(*free) | {"gpus_per_replica": 2}))
    assert (transfer_of(rig.started(replica)), replica.host_tokens) == (None, 0)
    assert caplog.text.count("has no cache tier in host memory: its share") == 1


def tier_gib(rig):
    configs = [config or {} for config in map(transfer_of, rig.records())]
    extras = [config.get("kv_connector_extra_config", {}) for config in configs]
    return [extra.get("cpu_bytes_to_use", 0) / GIB for extra in extras]


def weights_of(rig, gib):
    """A model's folder, with a sparse file of weights."""
    os.truncate(write_program(rig.folder / "model/model.safetensors", ""), int(gib * GIB))
    return str(rig.folder / "model")


async def test_a_gpu_of_unknown_size_gets_no_automatic_tier(rig, machine, caplog):
    await rig.start(rig.model(**machine(500, gpu_mib="[N/A]", gpus=1)))
    assert tier_gib(rig) == [0]
    assert "the size of its GPU's memory is unknown" in caplog.text


async def test_automatic_tiers_leave_room_for_the_weights_of_sleeping_replicas(rig, machine):
    idle = IdleSettings(after_s=600)
    await rig.start(rig.model(source=weights_of(rig, 30), idle=idle, **machine(212)))
    assert tier_gib(rig) == [(212 - 2 * 6 - 2 * 30) * 0.8 / 2] * 2


@pytest.mark.parametrize(("weights_gib", "expected"), [(1.4, 0), (15, 100.4)], ids=["0.6B", "8B"])
async def test_a_large_machine_pins_only_what_is_of_use_and_leaves_shared_memory_to_spare(
    rig, machine, weights_gib, expected
):
    h100s = machine(2000, shm_gib=1006, gpu_mib=81559, gpus=8)
    await rig.start(rig.model(source=weights_of(rig, weights_gib), **h100s))
    assert tier_gib(rig) == [pytest.approx(expected)] * 8


@pytest.mark.parametrize(
    ("version", "added"), [("0.35.0", False), ("0.36.0+cu130", True), ("1.0.0rc1", True)]
)
async def test_the_flags_follow_the_version_that_is_installed_at_each_start(rig, version, added):
    write_program(rig.folder / "site/vllm/__init__.py", "")
    file = write_program(rig.folder / "site/vllm/_version.py", "__version__ = '0.32.0'")
    (replica,) = await rig.start(rig.model(env={"PYTHONPATH": str(rig.folder / "site")}))
    file.write_text(f"__version__ = {version!r}")
    os.kill(replica.pid, signal.SIGKILL)
    await until(lambda: len(rig.records()) == 2)
    assert ["--enable-prompt-token-ids" in r["argv"] for r in rig.records()] == [False, added]


async def test_a_replica_that_fails_with_an_automatic_tier_starts_without(rig, machine, caplog):
    (replica,) = await rig.start(rig.model("--fail-with", "Offload", replicas=1, **machine(500)))
    assert [bool(transfer_of(each)) for each in rig.records()] == [True, False]
    assert "so it starts again without one" in caplog.text

    os.kill(replica.pid, signal.SIGKILL)
    await until(lambda: len(rig.records()) == 3 and replica.routable)


async def test_an_automatic_tier_is_dropped_after_repeated_crashes(rig, machine, monkeypatch):
    monkeypatch.setattr("prefixgate.replicas.launch.supervisor.back_off_s", lambda *_, **__: 0)
    (replica,) = await rig.start(rig.model(replicas=1, **machine(500)))
    for starts in range(2, 5):
        os.kill(replica.pid, signal.SIGKILL)
        await until(lambda starts=starts: len(rig.records()) == starts and replica.routable)
    assert [bool(gib) for gib in tier_gib(rig)] == [True, True, True, False]


async def test_a_tier_that_was_asked_for_is_never_dropped(rig):
    model = rig.model("--fail-with", "CpuTiers", cache=CacheSettings(host_mb=100))
    await rig.start(model, ready=False)
    assert "that connector is not supported" in await rig.fleet.failure()
    folders = rig.records()[0]["env"]["PYTHONPATH"].split(os.pathsep)
    assert Path(folders[-1], "prefixgate_cpu_tiers.py").exists()


async def test_a_users_own_tiers_win_and_each_replica_gets_its_own_id_and_port(rig, machine):
    own = {"kv_connector": "NixlConnector", "engine_id": "mine"}
    cache = CacheSettings(host_mb=100)
    await rig.start(rig.model("--kv-transfer-config", json.dumps(own), cache=cache, **machine(500)))

    configs = list(map(transfer_of, rig.records()))
    assert [config | {"engine_id": "mine"} for config in configs] == [own, own]
    assert len({config["engine_id"] for config in configs}) == 2
    assert len({each["env"]["VLLM_NIXL_SIDE_CHANNEL_PORT"] for each in rig.records()}) == 2


async def test_a_failed_start_leaves_nothing_of_a_users_own_tier_in_shared_memory(rig):
    own = {"kv_connector_extra_config": {"spec_name": "TieringOffloadingSpec"}}
    await rig.start(
        rig.model("--kv-transfer-config", json.dumps(own), "--gate", "/never"), ready=False
    )
    (started,) = await until(rig.records)
    (tier := SHARED_MEMORY / f"vllm_offload_{transfer_of(started)['engine_id']}.mmap").touch()
    os.kill(started["pid"], signal.SIGKILL)
    await until(lambda: not tier.exists())


async def test_a_folder_that_cannot_be_written_is_a_settings_error(rig):
    (rig.folder / "file").touch()
    with pytest.raises(SettingsError, match=r"cache\.disk: .* cannot be written"):
        await rig.start(rig.model(cache=CacheSettings(disk=str(rig.folder / "file/kv"))))


async def test_the_folder_stays_private_and_under_its_cap_and_drops_are_told(rig):
    disk, block_mb = rig.folder / "kv", 2

    def model(disk_mb):
        cache = CacheSettings(host_mb=200, disk=str(disk), disk_mb=disk_mb)
        args = ("--block-size", "16", "--sim-speed", "100")
        return ModelSettings(name="m", engine="sim", replicas=1, args=args, cache=cache)

    def files():
        return {int(file.stem[-16:], 16) for file in disk.rglob("*.bin")}

    def dropped():
        events = [e for e in rig.seen.events[replica.id] if isinstance(e, DiskDropped)]
        assert {event.disk for event in events} <= {replica.disk}
        return {each for event in events for each in event.hashes}

    (replica,) = await rig.start(model(100 * block_mb))
    await until(lambda: replica.events)
    headers = {"authorization": f"Bearer {replica.api_key}"}
    async with httpx.AsyncClient(headers=headers, timeout=30, trust_env=False) as client:

        async def send(token):
            before = files()
            body = {"model": "m", "prompt": [token] * (10 * 16 + 1), "max_tokens": 1}
            (await client.post(f"{replica.url}/v1/completions", json=body)).raise_for_status()
            await until(lambda: len(files() - before) == 10)
            return files() - before

        older, newer = await send(5), await send(6)
    await until(lambda: (replica.disk_tokens, replica.host_tokens) == (1600, 1600))

    await rig.apply(model(15 * block_mb))

    await until(lambda: len(dropped()) == 8)
    chain = next(e.hashes for e in rig.seen.events[replica.id] if set(e.hashes or ()) == older)
    assert (files(), dropped()) == (newer | set(chain[:2]), set(chain[2:]))
    assert [each.stat().st_mode & 0o777 for each in (disk, disk / replica.disk)] == [0o700] * 2
    assert replica.restarts == 0


def test_a_restarted_replica_gets_its_share_again_and_a_late_one_only_what_is_left(monkeypatch):
    free, ledger = 212 * GIB, MemoryLedger()
    monkeypatch.setattr(memory, "free_bytes", lambda: (free, 1000 * GIB))
    ledger.demand = Demand(engines=2, weight=2)
    for holder in "ab":
        assert ledger.share(1) == 80 * GIB
        ledger.take(holder, 1, 80 * GIB, shared=True)
        free -= 86 * GIB
    ledger.mark_allocated("a")
    ledger.release("b")
    free += 86 * GIB
    assert ledger.share(1) == 80 * GIB

    ledger.take("b", 1, 80 * GIB, shared=True)
    ledger.demand = Demand(engines=3, weight=3)
    assert ledger.share(1) == 0


@pytest.mark.parametrize(
    ("line", "files"),
    [
        (
            "0::/pod/box",
            {"pod/box/memory.max": "max", "pod/memory.max": 9, "pod/memory.current": 5},
        ),
        ("0::/", {"memory.high": 9, "memory.current": 5}),
        (
            "4:memory:/docker/1",
            {"memory/memory.limit_in_bytes": 9, "memory/memory.usage_in_bytes": 5},
        ),
    ],
)
def test_free_memory_is_within_the_containers_limit(tmp_path, monkeypatch, line, files):
    monkeypatch.setattr(memory, "_ROOT", tmp_path)
    write_program(tmp_path / "proc/meminfo", "MemTotal: 900 kB\nMemAvailable:   500 kB\n")
    assert free_bytes()[0] == 500 * 1024
    write_program(tmp_path / "proc/self/cgroup", f"1:cpu,cpuacct:/\n{line}\n")
    for name, content in files.items():
        file = write_program(tmp_path / "sys/fs/cgroup" / name, f"{content}\n")
        file.with_name("memory.stat").write_text("anon 3\ninactive_file 2\n")
    assert free_bytes()[0] == 9 - 3


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ({"host_mb": "64GB", "disk_mb": "2 TB"}, CacheSettings(host_mb=2**16, disk_mb=2**21)),
        ({"host_mb": "off", "disk": "off"}, CacheSettings(host_mb=0)),
        ({"host_mb": 0, "disk": "/kv"}, "host_mb: cannot be 0"),
        ({"disk": "true"}, "name a folder"),
        ({"host_mb": "lots"}, "expected a size"),
    ],
    ids=str,
)
def test_cache_settings_are_read_as_they_are_typed(written, read):
    data = {"models": [{"name": "m", "cache": written}]}
    if isinstance(read, str):
        with pytest.raises(SettingsError, match=read):
            build_settings(data, "the test")
    else:
        assert build_settings(data, "the test").models[0].cache == read

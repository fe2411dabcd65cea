"""A disk tier keeps across a reboot only the blocks that are known to have reached the disk."""

import time

import httpx
import pytest

from prefixgate.config.models import CacheSettings, ModelSettings
from prefixgate.replicas.tiers import durability
from tests.support.fleet import write_program
from tests.support.waiting import until, wait_until


def reboot(disk):
    """Leaves the folder as the next boot would find it: marked with another boot's id."""
    for mark in disk.glob("prefixgate-synced-*"):
        mark.rename(disk / "prefixgate-synced-0000")


def next_tick(folder):
    """Waits until a file that is written gets a later time than all before it."""
    probe = folder / "clock"

    def now():
        probe.touch()
        return probe.stat().st_ctime_ns

    began = now()
    wait_until(lambda: now() > began)


async def test_a_block_written_after_the_last_sync_is_not_served_after_a_reboot(rig):
    disk = rig.folder / "kv"
    model = ModelSettings(
        name="m",
        engine="sim",
        replicas=1,
        args=("--block-size", "16", "--sim-speed", "100"),
        env={"HF_HUB_OFFLINE": "1"},
        cache=CacheSettings(host_mb=200, disk=str(disk)),
    )

    async def cached_tokens(replica, token):
        body = {"model": "m", "prompt": [token] * (4 * 16 + 1), "max_tokens": 1}
        headers = {"authorization": f"Bearer {replica.api_key}"}
        async with httpx.AsyncClient(headers=headers, timeout=30, trust_env=False) as client:
            reply = await client.post(f"{replica.url}/v1/completions", json=body)
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    def blocks():
        return set(disk.rglob("*.bin"))

    (replica,) = await rig.start(model)
    await cached_tokens(replica, 5)
    await until(lambda: len(blocks()) == 4)
    synced = blocks()
    await cached_tokens(replica, 6)
    await until(lambda: len(blocks()) == 8)
    await rig.fleet.stop()
    next_tick(rig.folder)
    durability.sync_blocks(disk)
    for file in blocks() - synced:
        with file.open("r+b") as damaged:
            damaged.write(b"wrong")
    reboot(disk)

    (replica,) = await rig.start(model)
    assert [await cached_tokens(replica, token) for token in (5, 6)] == [64, 0]


@pytest.mark.parametrize("rebooted", [False, True])
def test_blocks_without_a_mark_are_kept_only_if_this_boot_wrote_them(
    tmp_path, monkeypatch, rebooted
):
    block = write_program(tmp_path / f"prefixgate-{'0' * 16}/m_r0/abc/de_g0/{'1' * 16}.bin", "x")
    if rebooted:
        monkeypatch.setattr(time, "clock_gettime_ns", lambda clock: 0)  # The time since the boot.
    durability.drop_unsynced_blocks(tmp_path)
    assert block.exists() != rebooted


async def test_a_gateway_that_stops_in_good_order_syncs_the_disk(rig):
    disk = rig.folder / "kv"
    await rig.start(rig.model(env={"HF_HUB_OFFLINE": "1"}, cache=CacheSettings(disk=str(disk))))
    block = write_program(disk / f"prefixgate-{'0' * 16}/m_r0/abc/de_g0/{'1' * 16}.bin", "x")
    next_tick(rig.folder)
    await rig.fleet.stop()
    reboot(disk)
    durability.drop_unsynced_blocks(disk)
    assert block.exists()

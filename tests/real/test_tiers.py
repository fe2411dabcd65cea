"""Two launched real replicas, with vLLM's own host and disk tiers. `-s` shows the times."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from prefixgate.replicas.health.probe import parse_metrics
from prefixgate.replicas.launch.runtime_dir import SHARED_MEMORY
from tests.real.test_launched import ask_directly, engine_metrics, replica_named
from tests.support import vllm
from tests.support.gateway import CHAT, COMPLETIONS, is_gone, served, user
from tests.support.texts import prose
from tests.support.waiting import until

pytestmark = pytest.mark.real

BLOCK_MB = 1.40625
MAIN_BLOCKS, HOST_BLOCKS, DISK_BLOCKS = 16, 40, 50


def two_replicas(folder, hashing):
    vllm.download(vllm.MODEL)
    model = {
        "name": vllm.MODEL,
        "replicas": 2,
        "gpus_per_replica": 0,
        "command": [vllm.program(), "serve"],
        "args": [*vllm.ARGS, "--num-gpu-blocks-override", MAIN_BLOCKS, "--max-model-len", 448],
        "env": vllm.ENV,
        "cache": {
            "host_mb": int(HOST_BLOCKS * BLOCK_MB),
            "disk": str(folder / "kv"),
            "disk_mb": int(DISK_BLOCKS * BLOCK_MB),
        },
    }
    sections = {"routing": {"hashing": hashing}, "health": {"interval_s": 0.5}}
    return served(folder, [model], vllm.START_S, **sections)


class Asker:
    """Sends one prompt again and again, and checks each reply against the first."""

    def __init__(self, gateway):
        self.gateway, self.seconds, self.first_token = gateway, {}, None
        greedy = {"max_tokens": 1, "temperature": 0, "logprobs": True}
        self.body = {"messages": [user(prose("tiers", 270))], **greedy}

    async def ask(self, case):
        await until(self._replicas_look_idle)
        began = time.monotonic()
        reply = await self.gateway.post(CHAT, self.body)
        self.seconds[case] = round(time.monotonic() - began, 2)
        (first,) = reply.json()["choices"][0]["logprobs"]["content"]
        token = first["token"], first["logprob"]
        self.first_token = self.first_token or token
        assert token == (self.first_token[0], pytest.approx(self.first_token[1], abs=1e-3))
        return await self.gateway.record_of(reply)

    async def hits_in(self, tier, case):
        """Returns the replica, which the gateway expected to find nearly all of it there."""
        before = await self._hits(tier)
        record = await self.ask(case)
        cached, expected = record["cached_tokens"], record["expected_cached_tokens"]
        assert cached >= record["prompt_tokens"] - vllm.BLOCK_SIZE
        assert abs(expected - cached) <= 2 * vllm.BLOCK_SIZE  # A string chunk is 45 tokens.

        async def counted():
            grown = (await self._hits(tier))[record["replica"]] - before[record["replica"]]
            return grown >= cached - 2 * vllm.BLOCK_SIZE

        await until(counted)
        return record["replica"]

    async def _replicas_look_idle(self):
        """What the test sends them directly shows in their gauges until the next reading."""
        route = (await self.gateway.admin("POST", "/admin/route", json=self.body)).json()
        return not any(each["load"] for each in route["decision"]["candidates"])

    async def _hits(self, tier):
        """By each engine's own count."""
        ready = [each for each in await self.gateway.replicas() if each["state"] == "ready"]
        pages = {each["id"]: await engine_metrics(self.gateway, each["id"]) for each in ready}
        return {id_: parse_metrics(page.content).hits[tier] for id_, page in pages.items()}


async def flood(gateway, id_, first, blocks=13):
    prompt = list(range(first, first + blocks * vllm.BLOCK_SIZE + 1))
    body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 0}
    (await ask_directly(gateway, id_, COMPLETIONS, body)).raise_for_status()


@pytest.mark.parametrize("hashing", ["string", "token"])
async def test_a_prompt_is_found_in_each_tier_and_nothing_is_left_behind(tmp_path, hashing):
    def on_disk():
        return len(list(tmp_path.glob("kv/**/*.bin")))

    async with two_replicas(tmp_path, hashing) as gateway:
        asker, ids = Asker(gateway), [replica["id"] for replica in await gateway.replicas()]
        for first, id_ in enumerate(ids):  # An engine's first request with logprobs is slow.
            await flood(gateway, id_, 1000 + first, blocks=1)
        home = (await asker.ask("cold"))["replica"]
        (other,) = set(ids) - {home}
        assert await asker.hits_in("gpu", "main cache") == home

        await flood(gateway, home, 2000)
        assert await asker.hits_in("host", "host memory") == home

        killed = await replica_named(gateway, home)
        shared = shared_memory_of(await processes_of(gateway))
        os.kill(killed["pid"], signal.SIGKILL)
        await until(lambda: _has_failed(gateway, home))
        assert await asker.hits_in("disk", "disk, on the other replica") == other

        await until(gateway.all_ready, vllm.START_S)
        await flood(gateway, home, 1002, blocks=1)
        drained = await gateway.admin("POST", f"/admin/replicas/{other}/drain")
        assert drained.is_success
        assert await asker.hits_in("disk", "disk, after a restart") == home

        for first in (3000, 4000, 5000):
            await flood(gateway, home, first)
        await until(lambda: DISK_BLOCKS / 2 < on_disk() <= DISK_BLOCKS * 0.9)

        processes = await processes_of(gateway)
        shared |= shared_memory_of(processes)
        if hashing == "token":
            gateway.running.process.kill()
    await until(lambda: all(map(is_gone, processes)))
    print(f"\nSeconds to the first token, with {hashing} hashing: {asker.seconds}")
    assert sum(name.startswith("vllm_offload") for name in shared.values()) == 3, shared
    assert not [entry.name for entry in os.scandir(SHARED_MEMORY) if entry.inode() in shared]


async def _has_failed(gateway, id_):
    return (await replica_named(gateway, id_))["state"] != "ready"


async def processes_of(gateway):
    engines = [psutil.Process(r["pid"]) for r in await gateway.replicas() if r["pid"]]
    theirs = [child for engine in engines for child in engine.children(recursive=True)]
    return {*gateway.running.descendants(), *engines, *theirs}


def shared_memory_of(processes):
    """Other tests run engines too. By inode, since a semaphore is mapped under another name."""
    found = {}
    for process in processes:
        with suppress(OSError):
            maps = map(str.split, Path(f"/proc/{process.pid}/maps").read_text().splitlines())
            named = ((int(fields[4]), Path(fields[5])) for fields in maps if len(fields) > 5)
            found |= {inode: path.name for inode, path in named if path.parent == SHARED_MEMORY}
    return found

"""Batches of the API through lost processes, and at OpenAI's largest size."""

import asyncio
import json
import os
import resource
import signal
from contextlib import ExitStack, suppress
from time import monotonic

import psutil
import pytest

from tests.support.batches import ended, line, once, results, sdk, start, texts
from tests.support.gateway import CHAT, PROGRAM, gateway_process, is_gone, served, user
from tests.support.gateways import pids, successor
from tests.support.sim import MODEL
from tests.support.texts import prose
from tests.support.waiting import free_port, until


def models(*args):
    return [{"name": MODEL, "engine": "sim", "replicas": 2, "args": list(args)}]


@pytest.mark.timeout(600)
@pytest.mark.slow
async def test_every_line_gets_its_one_result_through_kills_and_a_take_over(tmp_path):
    count = 10_000
    topics = [prose(topic, 60) for topic in range(20)]
    lines = [line(n, f"{topics[n % 20]} {n}", max_tokens=12) for n in range(count)]
    engines = models("--max-num-seqs", "64", "--sim-speed", "1")
    sections = {"server": {"port": free_port(), "workers": 2}, "health": {"orphan_s": 60}}
    with ExitStack() as stack:
        async with served(tmp_path, engines, **sections) as gateway:
            client = sdk(gateway)
            batch = await start(client, lines)

            async def after(share):
                now = await once(client, batch, lambda it: done(it) >= share * count, 200)
                assert now.status == "in_progress"

            await after(0.05)
            os.kill((await gateway.replicas())[0]["pid"], signal.SIGKILL)
            await after(0.2)
            parts = [*await pids(gateway, "relay"), *await pids(gateway, "core")]
            parts = list(map(psutil.Process, {gateway.running.process.pid, *parts}))
            for process in parts:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            await until(lambda: all(map(is_gone, parts)))
            (again := tmp_path / "again").mkdir()
            restart = gateway_process(again, [*PROGRAM, "serve", str(gateway.config)])
            second = await asyncio.to_thread(stack.enter_context, restart)
            await after(0.3)
            take_over = successor(tmp_path, gateway.config, "--take-over")
            await asyncio.to_thread(stack.enter_context, take_over)
            await until(lambda: second.process.poll() == 0)
            disturbed, failures = await results(client, await ended(client, batch, 200))
    (calm := tmp_path / "calm").mkdir()
    async with served(calm, models("--sim-speed", "inf")) as gateway:
        client = sdk(gateway)
        undisturbed, _ = await results(client, await ended(client, await start(client, lines), 200))
    assert (len(disturbed), failures) == (count, {})
    assert texts(disturbed) == texts(undisturbed)


def done(batch):
    return batch.request_counts.completed


@pytest.mark.slow
async def test_a_limit_on_file_size_stops_a_batch_until_it_is_lifted(tmp_path):
    """The kernel itself refuses the writes, as on a full disk."""
    sections = {"token_log": {"enabled": False}, "usage": {"enabled": False}}
    async with served(tmp_path, models("--max-num-seqs", "3"), **sections) as gateway:
        client, process = sdk(gateway), psutil.Process(gateway.running.process.pid)
        batch = await start(client, list(map(line, range(600))))
        await once(client, batch, done)
        limits = process.rlimit(resource.RLIMIT_FSIZE)
        process.rlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        assert (await once(client, batch, lambda it: it.errors)).errors.data[0].code == "disk_full"
        assert (await gateway.chat("Hello")).status_code == 200
        process.rlimit(resource.RLIMIT_FSIZE, limits)
        good, bad = await results(client, await ended(client, batch))
        assert (len(good), bad) == (600, {})


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_the_largest_file_is_taken_in_bounded_memory_while_a_stream_goes_on(tmp_path):
    path, filler = tmp_path / "largest.jsonl", prose("filler", 2000)
    with path.open("w") as file:
        for n in range(50_000):
            text = f"{n % 500} {filler}"[: 4100 - len(json.dumps(line(n, "a")))]
            file.write(json.dumps(line(n, text)) + "\n")
    assert 200_000_000 <= path.stat().st_size <= 200 * 2**20
    long = {"messages": [user("Go on.")], "max_tokens": 100_000, "ignore_eos": True}
    async with served(tmp_path, models(), token_log={"enabled": False}) as gateway:
        client, process = sdk(gateway), psutil.Process(gateway.running.process.pid)
        gaps, memory, readers = [], [process.memory_info().rss], [0]

        async def follow_stream():
            async with gateway.stream(CHAT, **long) as stream:
                last = None
                async for _ in stream.aiter_raw():
                    gaps.append(monotonic() - (last or monotonic()))
                    last = monotonic()
                    if len(gaps) % 10 == 0:
                        memory.append(process.memory_info().rss)
                        readers.extend(_memory_of_readers(process))

        following = asyncio.create_task(follow_stream())
        await until(lambda: gaps)
        began = monotonic()
        with path.open("rb") as file:
            uploaded = await client.files.create(file=file, purpose="batch")
        upload_s, during_upload = monotonic() - began, len(gaps)
        batch = await client.batches.create(
            input_file_id=uploaded.id, endpoint=CHAT, completion_window="24h"
        )
        batch = await once(client, batch, lambda it: it.status != "validating", 400)
        following.cancel()
        print(
            f"Upload {upload_s:.1f} s, then validation {monotonic() - began - upload_s:.1f} s. The "
            f"longest of {len(gaps)} gaps was {1000 * max(gaps):.0f} ms. The gateway grew by "
            f"{(max(memory) - memory[0]) >> 20} MiB, and its reader took {max(readers) >> 20} MiB."
        )
        assert (batch.status, batch.request_counts.total) == ("in_progress", 50_000)
        assert 10 < during_upload < len(gaps) - 10
        assert max(memory) - memory[0] < 60 << 20
        assert 0 < max(readers) < 120 << 20
        await client.batches.cancel(batch.id)
        counts = (await ended(client, batch, 200)).request_counts
        assert counts.completed + counts.failed == 50_000


def _memory_of_readers(gateway):
    for child in gateway.children():
        with suppress(psutil.Error):
            if "prefixgate.gateway.batch.survey" in child.cmdline():
                yield child.memory_info().rss

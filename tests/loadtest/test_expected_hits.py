"""Under eviction, the gateway's index must follow the engines' caches through their events."""

import json
from pathlib import Path
from random import Random

import pytest

from benchmarks.bench.results import read_accuracy
from prefixgate.config.loader import build_settings
from prefixgate.loadtest.client.reply import words
from tests.support.gateway import gateway_on_sims, gateway_with, settings_data, text_of, user
from tests.support.sim import MODEL
from tests.support.waiting import until

BLOCK, REQUESTS = 16, 120
EVENTS = {
    "enable_kv_cache_events": True,
    "endpoint": "tcp://127.0.0.1:*",
    "replay_endpoint": "tcp://127.0.0.1:*",
}
FLAGS = ("--sim-cache-tokens", 4000, "--kv-events-config", json.dumps(EVENTS))


async def converse(gateway, settled):
    """Returns to conversations that together are too large for the caches.

    Now and then a request goes straight to an engine, and evicts what no estimate could know of.
    """
    rng = Random(1)
    conversations = [[] for _ in range(8)]
    for _ in range(REQUESTS):
        if rng.random() < 0.15:
            body = {"prompt": words(rng.random(), 2500), "max_tokens": 1}
            await gateway.http.post(f"{rng.choice(gateway.engines).url}/v1/completions", json=body)
        messages = rng.choice(conversations)
        if len(messages) > 10 or not messages:
            messages[:] = [{"role": "system", "content": words(rng.randrange(3), 600)}]
        messages.append(user(words(rng.random(), rng.randrange(100, 400))))
        await until(settled)
        reply = await gateway.chat(messages, stream=rng.random() < 0.5)
        messages.append({"role": "assistant", "content": text_of(reply)})


async def accuracy_with(folder, **routing):
    async with gateway_on_sims(folder, 2, FLAGS, routing=routing) as gateway:
        replicas = list(gateway.gateway.fleet.replicas.values())

        def events_have_arrived():
            published = sum(engine.driver.events._sequence for engine in gateway.engines)
            received = sum(replica.event_counts.batches for replica in replicas)
            following = all(replica.events for replica in replicas)
            return routing.get("kv_events") == "off" or (following and received >= published)

        await converse(gateway, events_have_arrived)
        await gateway.records(REQUESTS)
    return read_accuracy(Path(gateway.log), REQUESTS, BLOCK)


async def test_token_hashing_foresees_hits_to_a_block(tmp_path):
    assert (await accuracy_with(tmp_path, hashing="token")).within_block >= 0.99 * REQUESTS


async def test_string_hashing_foresees_hits_to_a_twentieth_of_the_prompt(tmp_path):
    assert (await accuracy_with(tmp_path, hashing="string")).within_share >= 0.95 * REQUESTS


async def test_without_events_those_evictions_go_unseen(tmp_path):
    accuracy = await accuracy_with(tmp_path, hashing="token", kv_events="off")
    assert accuracy.within_share < 0.9 * REQUESTS


@pytest.mark.parametrize("hashing", ["string", "token"])
async def test_hits_are_foreseen_while_every_tier_evicts(tmp_path, hashing):
    """A token takes a kilobyte. The disk is trimmed between requests, which here come so fast
    that they would outrun the news of what was deleted."""
    args = "--sim-speed inf --sim-cache-tokens 1600 --sim-token-bytes 1024 --sim-reply-tokens 20"
    requests, routing = 60, {"hashing": hashing}

    def models(disk_mb):
        cache = {"host_mb": 2, "disk": str(tmp_path / "kv"), "disk_mb": disk_mb}
        return [{"name": MODEL, "engine": "sim", "replicas": 2, "args": args, "cache": cache}]

    async def cap_disk(disk_mb):
        data = settings_data(tmp_path, models(disk_mb), routing=routing)
        await gateway.gateway.apply(build_settings(data, "the test"))
        await until(lambda: all(replica.disk_tokens == 1024 * disk_mb for replica in replicas))

    async with gateway_with(tmp_path, models(100), routing=routing) as gateway:
        replicas = gateway.gateway.fleet.replicas.values()
        await until(lambda: all(replica.events for replica in replicas))
        rng, conversations = Random(1), [[] for _ in range(14)]
        for number in range(requests):
            if number == requests // 2:
                await cap_disk(5)
                await until(lambda: len(list(tmp_path.glob("kv/**/*.bin"))) <= 5 * 1024 // BLOCK)
                await cap_disk(100)
            messages = rng.choice(conversations)
            messages.append(user(words(rng.random(), 60 if messages else 600)))
            reply = await gateway.chat(messages, stream=rng.random() < 0.5)
            messages.append({"role": "assistant", "content": text_of(reply)})
        records = await gateway.records(requests)
    for tier in ("gpu", "host", "disk"):
        assert any(record["expected_tiers"][tier] > 100 for record in records)
    assert any(r["cached_tokens"] < 200 < 690 < r["prompt_tokens"] for r in records)
    assert read_accuracy(Path(gateway.log), requests, BLOCK).within_share >= 0.95 * requests

"""The gateway launches two real replicas. A start takes a minute, so each test checks much."""

import asyncio
import os
import signal
from contextlib import ExitStack

import openai
import psutil
import pytest
import yaml

from tests.gateway.admin.test_page import page_of, shows
from tests.support import vllm
from tests.support.gateway import CHAT, COMPLETIONS, events_of, is_gone, served, text_of, user
from tests.support.gateways import successor
from tests.support.texts import prose
from tests.support.waiting import until

pytestmark = pytest.mark.real

CACHE_TOKENS = 1024


def two_replicas(folder, hashing):
    vllm.download(vllm.MODEL)
    small = ["--num-gpu-blocks-override", str(CACHE_TOKENS // vllm.BLOCK_SIZE)]
    model = {
        "name": vllm.MODEL,
        "replicas": 2,
        "gpus_per_replica": 0,
        "command": [vllm.program(), "serve"],
        "args": [*vllm.ARGS, *small, "--max-model-len", "768"],
        "env": vllm.ENV,
    }
    sections = {"routing": {"hashing": hashing}, "health": {"interval_s": 1}}
    return served(folder, [model], vllm.START_S, token_log={"output_ids": True}, **sections)


async def replica_named(gateway, id_):
    return next(replica for replica in await gateway.replicas() if replica["id"] == id_)


async def address_and_key(gateway, id_):
    """A launched replica has a key of its own, which only its environment shows."""
    replica = await replica_named(gateway, id_)
    key = psutil.Process(replica["pid"]).environ()["VLLM_API_KEY"]
    return replica["url"], {"authorization": f"Bearer {key}"}


async def ask_directly(gateway, id_, path, body):
    url, headers = await address_and_key(gateway, id_)
    return await gateway.post(url + path, body, headers=headers)


async def engine_metrics(gateway, id_):
    url, headers = await address_and_key(gateway, id_)
    return (await gateway.http.get(f"{url}/metrics", headers=headers)).raise_for_status()


async def conversations_stay_apart_and_hit(gateway):
    chats, homes = [[user(prose(seed, 130))] for seed in (1, 2)], []
    async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="-") as client:
        for turn in range(3):
            for messages in chats:
                reply = await client.chat.completions.with_raw_response.create(
                    model=vllm.MODEL, messages=messages, max_tokens=4, temperature=0
                )
                homes.append(reply.headers["x-prefixgate-replica"])
                answer = reply.parse()
                assert (answer.usage.prompt_tokens_details.cached_tokens > 0) == (turn > 0)

                body = {"messages": messages, "max_tokens": 1, "return_token_ids": True}
                direct = await ask_directly(gateway, homes[-1], CHAT, body)
                record = await gateway.record_of(reply)
                assert record["prompt_token_ids"] == direct.json()["prompt_token_ids"]
                assert record["warnings"] == []
                said = {"role": "assistant", "content": answer.choices[0].message.content}
                messages += [said, user("And then?")]
    assert homes[0] != homes[1]
    assert homes == homes[:2] * 3


async def the_index_follows_evictions(gateway):
    """The evictions come from work that bypasses the gateway, so only events can tell of them."""
    body = {"prompt": prose("victim", 320), "max_tokens": 1}

    async def expected():
        reply = await gateway.admin("POST", "/admin/route", json=body)
        return reply.json()["expected_cached_tokens"]

    async def shrunk():
        return await expected() <= whole - 3 * vllm.BLOCK_SIZE

    home = (await gateway.post(COMPLETIONS, body)).headers["x-prefixgate-replica"]
    whole = await expected()
    for first in (1000, 2000):
        flood = {"prompt": list(range(first, first + 416)), "max_tokens": 1}
        await ask_directly(gateway, home, COMPLETIONS, flood)
    await until(shrunk)
    left = await expected()
    usage = (await ask_directly(gateway, home, COMPLETIONS, body)).json()["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    assert 0 < cached < whole
    # A string chunk is about 45 tokens, and only whole ones count.
    assert abs(left - cached) <= 2 * vllm.BLOCK_SIZE


async def streams_survive_a_kill(gateway):
    common = {"max_tokens": 60, "temperature": 0, "ignore_eos": True}
    text = prose("shared", 100) + "\nCount up from one: 1, 2, 3,"
    bodies = {CHAT: {"messages": [user(text)]}, COMPLETIONS: {"prompt": text}}
    for path, prompt in bodies.items():
        await until(gateway.all_ready, vllm.START_S)
        unbroken = await gateway.post(path, {**prompt, **common})
        pids = {replica["id"]: replica["pid"] for replica in await gateway.replicas()}
        lines = []
        async with gateway.stream(path, **prompt, **common) as reply:
            async for line in reply.aiter_lines():
                lines.append(line)
                if len(lines) == 10:
                    os.kill(pids[reply.headers["x-prefixgate-replica"]], signal.SIGKILL)
        choices = [chunk["choices"][0] for chunk in events_of("\n".join(lines))]
        pieces = [
            choice.get("text") or choice.get("delta", {}).get("content") for choice in choices
        ]
        assert "".join(filter(None, pieces)) == text_of(unbroken)
        record, whole = await gateway.record_of(reply), await gateway.record_of(unbroken)
        assert (record["warnings"], record["status"]) == (["resumed"], 200)
        assert record["output_token_ids"] == whole["output_token_ids"]


async def the_page_shows_the_crashes(gateway):
    async with page_of(gateway, 1280) as page:
        await page.locator("#failures summary").first.click()
        await shows(page, "#failures summary", "signal 9")
        await shows(page, "#failures pre", "POST /v1/")


async def a_stopped_engine_core_is_replaced(gateway):
    text = prose("frozen", 100)
    home = (await gateway.chat(text)).headers["x-prefixgate-replica"]
    # Only now, so that a busy machine cannot pass for a hang earlier in the test.
    settings = yaml.safe_load(gateway.config.read_text())
    settings["health"]["stall_s"] = 10
    gateway.config.write_text(yaml.safe_dump(settings))
    assert (await gateway.admin("POST", "/admin/reload")).status_code == 200
    leader = psutil.Process((await replica_named(gateway, home))["pid"])
    tree = [leader, *leader.children(recursive=True)]
    next(process for process in tree if "EngineCor" in process.name()).suspend()
    reply = await gateway.chat(text, max_tokens=1)
    assert (reply.status_code, (await gateway.record_of(reply))["attempts"]) == (200, 2)
    await until(lambda: all(map(is_gone, tree)))
    await until(gateway.all_ready, vllm.START_S)
    assert (await replica_named(gateway, home))["restarts"] == 1


async def test_string_hashing_then_a_hang_and_a_clean_stop(tmp_path):
    async with two_replicas(tmp_path, "string") as gateway:
        await conversations_stay_apart_and_hit(gateway)
        await the_index_follows_evictions(gateway)
        await a_stopped_engine_core_is_replaced(gateway)
        processes = gateway.running.descendants()
    assert gateway.running.process.returncode == 0
    assert len(processes) >= 4
    assert all(map(is_gone, processes))


async def a_successor_takes_over_under_load(gateway, folder, stack):
    warm, engines = prose("warm", 150), [replica["pid"] for replica in await gateway.replicas()]
    settings = yaml.safe_load(gateway.config.read_text())
    settings["server"]["workers"] = 2
    gateway.config.write_text(yaml.safe_dump(settings))
    replies, done = [await gateway.chat(warm)], asyncio.Event()

    async def keep_asking(user_):
        while not done.is_set():
            replies.append(await gateway.chat(f"Say {user_}.", stream=True, max_tokens=8))

    asking = asyncio.gather(*map(keep_asking, range(3)))
    starting = successor(folder, gateway.config, "--take-over", within=vllm.START_S)
    new = await asyncio.to_thread(stack.enter_context, starting)
    await until(lambda: gateway.running.process.poll() == 0, vllm.START_S)
    done.set()
    await asking
    assert [r.text for r in replies if r.status_code != 200 or '"error"' in r.text] == []
    assert [replica["pid"] for replica in await gateway.replicas()] == engines
    again = await gateway.chat(warm)
    assert float(again.headers["x-prefixgate-match"]) > 0.7
    assert again.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    return new


async def test_token_hashing_then_failover_a_take_over_and_a_killed_gateway(tmp_path):
    async with two_replicas(tmp_path, "token") as gateway:
        await conversations_stay_apart_and_hit(gateway)
        await the_index_follows_evictions(gateway)
        await streams_survive_a_kill(gateway)
        await until(gateway.all_ready, vllm.START_S)
        await the_page_shows_the_crashes(gateway)
        engines = gateway.running.descendants()
        with ExitStack() as stack:
            new = await a_successor_takes_over_under_load(gateway, tmp_path, stack)
            for process in [*new.descendants(), new.process]:
                process.kill()
        await until(lambda: all(map(is_gone, engines)), within=20)

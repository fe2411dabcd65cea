"""`service_tier: flex` and batches beside online requests, over HTTP."""

import asyncio
import json

import pytest

from tests.support.agent import MESSAGES, THINKING, WORDS
from tests.support.batches import ended, jsonl, line, sdk, start
from tests.support.gateway import (
    CHAT,
    COMPLETIONS,
    PROGRAM,
    events_of,
    gateway_on_sims,
    gateway_with,
    read_log,
    text_of,
    user,
)
from tests.support.sim import MODEL
from tests.support.texts import prose
from tests.support.waiting import until

FLEX = {"service_tier": "flex"}
ONE_SLOT = ("--max-num-seqs", "1", "--sim-speed", "4")
LONG = {"max_tokens": 300, "ignore_eos": True, "temperature": 0}
ASKED = {
    CHAT: {"messages": [user("Go on.")]},
    COMPLETIONS: {"prompt": "Go on."},
    MESSAGES: {"messages": [user("Go on.")]},
}


def one_slot(folder, *flags):
    return gateway_on_sims(folder, flags=(*ONE_SLOT, *flags), model={"args": ONE_SLOT[:2]})


async def has_output(engine, tokens=20):
    await until(lambda: any(it.generated >= tokens for it in engine.driver.engine.running))


def comparable(body):
    """A reply's body without its identity, its timings and the fields that are empty."""
    if isinstance(body, list):
        return list(map(comparable, body))
    if not isinstance(body, dict):
        return body
    left_out = ("id", "created", "service_tier", "prompt_tokens_details", "metrics")
    return {
        k: comparable(v) for k, v in body.items() if k not in left_out and v not in (None, [], "")
    }


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
@pytest.mark.parametrize("stream", [False, True])
async def test_it_gives_way_and_goes_on_from_its_ids(tmp_path, path, stream):
    body = ASKED[path] | LONG | {"stream": stream}
    async with one_slot(tmp_path) as gateway:
        engine = gateway.engines[0]
        flex = asyncio.create_task(gateway.post(path, body | FLEX))
        await has_output(engine)
        assert (await gateway.chat("Hello")).status_code == 200
        assert not flex.done()
        reply = await flex
        last = engine.requests[-1].json
        record = await gateway.record_of(reply)
        undisturbed = await gateway.post(path, body)
        assert text_of(reply) == text_of(undisturbed)
        assert stream or comparable(reply.json()) == comparable(undisturbed.json())
        assert last["max_tokens"] <= LONG["max_tokens"] - 19
        assert (record["warnings"], record["output_tokens"]) == (["preempted"], LONG["max_tokens"])
        assert (record["background"], record["session"], record["in_time"]) == (True, None, None)
        assert await gateway.metric("prefixgate_request_duration_seconds_count") == 2


@pytest.mark.parametrize(
    ("path", "fields"),
    [(CHAT, {"logprobs": True}), (CHAT, {"seed": 1, "temperature": 1}), (MESSAGES, {})],
)
async def test_a_whole_reply_that_cannot_go_on_starts_again(tmp_path, path, fields):
    body = ASKED[path] | LONG | fields
    async with one_slot(tmp_path) as gateway:
        flex = asyncio.create_task(gateway.post(path, body | FLEX))
        await has_output(gateway.engines[0], 2)
        await gateway.chat("Hello")
        reply = await flex
        assert comparable(reply.json()) == comparable((await gateway.post(path, body)).json())
        assert "preempted" in (await gateway.record_of(reply))["warnings"]


async def test_a_stream_that_could_not_go_on_is_left_to_finish(tmp_path):
    body = ASKED[CHAT] | LONG | FLEX | {"stream": True, "seed": 1, "temperature": 1}
    async with one_slot(tmp_path) as gateway:
        flex = asyncio.create_task(gateway.post(CHAT, body))
        await has_output(gateway.engines[0])
        await gateway.chat("Hello")
        assert events_of((await flex).text)[-1]["choices"][0]["finish_reason"] == "length"
        assert (await gateway.record_of(await flex))["attempts"] == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 3, "max_tokens": 9},
        {"vllm_xargs": {"script": THINKING + WORDS}, "max_tokens": 200},
        {"vllm_xargs": {"script": THINKING + WORDS}, "max_tokens": 4},
        {"vllm_xargs": {"script": WORDS}, "stop": [","], "max_tokens": 200},
        {"temperature": -1},
    ],
)
async def test_a_joined_reply_is_the_one_that_the_engine_would_send_whole(tmp_path, fields):
    async with gateway_on_sims(tmp_path, flags=("--reasoning-parser", "qwen3")) as gateway:
        body = ASKED[CHAT] | {"temperature": 0} | fields
        whole, joined = await gateway.post(CHAT, body), await gateway.post(CHAT, body | FLEX)
        assert gateway.engines[0].requests[-1].json["stream"]
        assert joined.status_code == whole.status_code
        assert comparable(joined.json()) == comparable(whole.json())
        assert joined.headers["content-type"] == "application/json"


async def test_a_sampled_reply_starts_again_on_an_engine_that_takes_no_ids(tmp_path):
    async with one_slot(tmp_path) as gateway:
        gateway.engines[0].inference.quirks.ignores_prompt_ids = True
        body = ASKED[CHAT] | LONG | FLEX | {"temperature": 1}
        flex = asyncio.create_task(gateway.post(CHAT, body))
        await has_output(gateway.engines[0])
        await gateway.chat("Hello")
        assert (await flex).json()["usage"]["completion_tokens"] == LONG["max_tokens"]


async def test_with_every_slot_wanted_by_a_batch_an_online_request_waits_for_no_line(tmp_path):
    flags = ("--max-num-seqs", "4", "--sim-speed", "1")
    endless = {"max_tokens": 30_000, "ignore_eos": True}
    async with gateway_on_sims(tmp_path, flags=flags, model={"args": flags[:2]}) as gateway:
        engine = gateway.engines[0].driver.engine
        await start(sdk(gateway), [line(n, **endless) for n in range(20)])
        await until(lambda: len(engine.running) == 3)
        replies = await asyncio.gather(*(gateway.chat(f"Hello {n}") for n in range(4)))
        assert [reply.status_code for reply in replies] == [200] * 4
        assert not any(record["background"] for record in read_log(gateway.log))
        assert await gateway.metric("prefixgate_queued_requests") == 0
        assert await gateway.metric("prefixgate_queued_background_requests") >= 17
        await until(lambda: len(engine.running) == 3)


async def test_with_every_slot_wanted_a_first_token_takes_at_most_two_more_steps(tmp_path):
    flags = ("--max-num-seqs", "4")
    model = {"args": flags, "targets": {"per_token_s": 5}}
    async with gateway_on_sims(tmp_path, flags=flags, model=model) as gateway:
        driver = gateway.engines[0].driver
        engine, deliver, steps = driver.engine, driver._deliver, []
        driver._deliver = lambda step: (steps.append(step), deliver(step))

        def online():
            return [it for it in (*engine.running, *engine.waiting) if it.output_tokens <= 5]

        async def steps_to_first_tokens(name):
            """The engine stands still while the requests arrive, so that only its steps count."""
            driver.hold(True)
            asking = (gateway.chat(f"{name} {n}", stream=True, max_tokens=5) for n in range(3))
            replies = asyncio.gather(*asking)
            await until(lambda: len(online()) == 3)
            await until(lambda: len(engine.running) + len(engine.waiting) <= 4)
            requests = online()
            steps.clear()
            driver.hold(False)
            await replies
            return max(n for n, it in enumerate(steps, 1) if any(r in it.started for r in requests))

        alone = await steps_to_first_tokens("Alone")
        await start(sdk(gateway), [line(n, max_tokens=30_000, ignore_eos=True) for n in range(20)])
        for number in range(3):
            await until(lambda: len(engine.running) == 3 and not engine.waiting)
            assert await steps_to_first_tokens(f"Burst {number}") <= alone + 2


async def test_a_batch_leaves_a_warm_session_in_the_host_tier(tmp_path):
    args = ["--sim-speed", "inf", "--num-gpu-blocks-override", "128"]
    model = {"name": MODEL, "engine": "sim", "replicas": 1, "args": args, "cache": {"host_mb": 600}}
    async with gateway_with(tmp_path, [model]) as gateway:
        await gateway.chat(turn := prose("session", 500))
        client = sdk(gateway)
        batch = await start(client, [line(n, prose(n, 400)) for n in range(40)])
        batch = await ended(client, batch)
        usage = (await gateway.chat(turn)).json()["usage"]
        host_tokens = (await gateway.replicas())[0]["host_tokens"]
        assert batch.usage.input_tokens > 2 * host_tokens
        assert usage["prompt_tokens_details"]["cached_tokens"] > 0.9 * usage["prompt_tokens"]


@pytest.mark.slow
async def test_a_batch_wakes_an_idle_model_only_when_its_deadline_calls_for_it(tmp_path):
    model = {"name": MODEL, "engine": "sim", "replicas": 1, "idle": {"after_s": 0.2}}
    async with gateway_with(tmp_path, [model]) as gateway:
        client, pool = sdk(gateway), gateway.gateway.core.models[MODEL]
        await until(lambda: pool.hold.held)
        patient = await start(client, [line(0)])
        await until(lambda: pool.waiting)
        assert (pool.replicas_wanted, pool.hold.held) == (0, True)
        urgent = await ended(client, await start(client, [line(1)], window="5s"))
        assert urgent.status == (await ended(client, patient)).status == "completed"
        assert urgent.completed_at >= urgent.created_at + 2


async def test_the_batch_command_behind_a_gateway_is_background_work(tmp_path):
    async with gateway_on_sims(tmp_path) as gateway:
        (own := tmp_path / "batch").mkdir()
        (own / "in").write_bytes(jsonl(map(line, range(5))))
        (own / "s.yaml").write_text(
            json.dumps({"models": [{"name": MODEL, "urls": [gateway.url]}]})
        )
        command = [*PROGRAM, "batch", "in", "-o", "out", "--config", "s.yaml"]
        process = await asyncio.create_subprocess_exec(*command, cwd=own)
        assert await process.wait() == 0
        records = [it for it in await gateway.records(5) if it["route"] == CHAT]
        assert [it["background"] for it in records] == [True] * 5

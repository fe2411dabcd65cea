"""The gateway in front of the reference engine, whose tokenizer and template both write a BOS."""

import asyncio
import json
import random
import subprocess

import anthropic
import openai
import pytest
import yaml
import zmq

from tests.support import vllm
from tests.support.breaker import breaker_before
from tests.support.gateway import (
    CHAT,
    COMPLETIONS,
    PROGRAM,
    events_of,
    gateway_before,
    read_log,
    settings_data,
    text_of,
    user,
)
from tests.support.texts import prose
from tests.support.transparency import cases, comparable
from tests.support.waiting import until

pytestmark = [pytest.mark.real, pytest.mark.filterwarnings("ignore:deprecated")]

MODES = pytest.mark.parametrize("hashing", ["string", "token"])


def model_of(engine):
    return {"name": engine.model, "tokenizer": str(engine.tokenizer)}


def before(folder, engine, *replicas, **sections):
    return gateway_before(folder, *(replicas or [engine]), model=model_of(engine), **sections)


async def expected_hit(gateway, body):
    reply = await gateway.admin("POST", "/admin/route", json=body)
    return reply.json()["expected_cached_tokens"]


async def catch_up(gateway, engine):
    """A new gateway first replays the engine's events, with the resets of earlier tests."""
    body = {"prompt": random.choices(range(100, 1000), k=vllm.BLOCK_SIZE + 1), "max_tokens": 1}
    await gateway.post(engine.url + COMPLETIONS, body)  # A reset is announced with the next step.
    source = (await gateway.http.get(f"{engine.url}/kv_event_sources")).json()["0"]

    async def heard_all():
        heard = await gateway.metric("prefixgate_kv_event_batches_total")
        return heard >= await asyncio.to_thread(batches_kept, source["replay_endpoint"])

    await until(heard_all)


def batches_kept(endpoint):
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger, socket.rcvtimeo, socket.rcvhwm = 0, 30_000, 0
        socket.connect(endpoint)
        socket.send_multipart([b"", bytes(8)])
        return sum(1 for _ in iter(lambda: socket.recv_multipart()[-2], b"\xff" * 8))


async def test_a_reply_is_the_direct_reply(real_vllm, tmp_path):
    """One request at a time, and all from a warm cache: else rounding would change logprobs."""
    warm = set()
    async with before(tmp_path, real_vllm) as gateway:
        for name, path, body in cases():
            if (feature := name.partition(",")[0]) not in warm:
                warm.add(feature)
                await gateway.post(real_vllm.url + path, body)
            direct = await gateway.post(real_vllm.url + path, body)
            reply = await gateway.post(path, body)
            assert reply.status_code == 200, name
            assert comparable(reply) == comparable(direct), name
            assert (await gateway.record_of(reply))["prompt_token_ids"], name


@MODES
async def test_all_four_paths_have_one_bos_and_the_same_ids(real_vllm, tmp_path, hashing):
    chat = {"model": real_vllm.model, "messages": [user("Name a colour.")], "max_tokens": 1}
    routing = {"hashing": hashing}
    async with before(tmp_path, real_vllm, routing=routing) as gateway:
        ids = (await gateway.post(f"{real_vllm.url}{CHAT}/render", chat)).json()["token_ids"]
        text = (await gateway.post(f"{real_vllm.url}/detokenize", {"tokens": ids})).json()["prompt"]
        completion = {"model": real_vllm.model, "prompt": text, "max_tokens": 1}
        asking = {**completion, "return_token_ids": True}
        direct = (await gateway.post(real_vllm.url + COMPLETIONS, asking)).json()["choices"][0]
        assert ids[0] == vllm.BOS_ID != ids[1]
        assert direct["prompt_token_ids"] == [vllm.BOS_ID, *ids]
        bodies = {CHAT: chat, COMPLETIONS: completion}
        for path, body in bodies.items():
            await gateway.post(path, body)

    models = [{**model_of(real_vllm), "urls": [real_vllm.url]}]
    (tmp_path / "c.yaml").write_text(
        yaml.safe_dump(settings_data(tmp_path, models, routing=routing))
    )
    lines = [{"custom_id": p, "method": "POST", "url": p, "body": b} for p, b in bodies.items()]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    command = [*PROGRAM, "batch", "in.jsonl", "-o", "out.jsonl", "--config", "c.yaml"]
    subprocess.run(command, cwd=tmp_path, check=True)

    records = sorted(read_log(gateway.log), key=lambda record: record["route"])
    assert [record["prompt_token_ids"] for record in records] == [ids] * 4
    assert [record["warnings"] for record in records] == [[]] * 2 + [["double_bos_fixed"]] * 2


async def ask_openai_chat(gateway, turns, stream):
    async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="k") as client:
        reply = await client.chat.completions.create(
            model=gateway.model, messages=turns, max_tokens=3, temperature=0, stream=stream
        )
        if stream:
            return "".join([chunk.choices[0].delta.content or "" async for chunk in reply])
        return reply.choices[0].message.content


async def ask_openai_completions(gateway, turns, stream):
    async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="k") as client:
        prompt = "".join(f"{turn['role']}: {turn['content']}\n" for turn in turns) + "assistant:"
        reply = await client.completions.create(
            model=gateway.model, prompt=prompt, max_tokens=3, temperature=0, stream=stream
        )
        return (
            "".join([c.choices[0].text async for c in reply]) if stream else reply.choices[0].text
        )


async def ask_openai_responses(gateway, turns, stream):
    async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="k") as client:
        reply = await client.responses.create(
            model=gateway.model, input=turns, max_output_tokens=3, temperature=0, stream=stream
        )
        return ([event async for event in reply][-1].response if stream else reply).output_text


async def ask_anthropic(gateway, turns, stream):
    async with anthropic.AsyncAnthropic(base_url=gateway.url, api_key="k") as client:
        request = {"model": gateway.model, "messages": turns}
        assert (await client.messages.count_tokens(**request)).input_tokens > vllm.BLOCK_SIZE
        request |= {"max_tokens": 3, "extra_body": {"temperature": 0}}
        if not stream:
            return (await client.messages.create(**request)).content[0].text
        async with client.messages.stream(**request) as events:
            return await events.get_final_text()


@MODES
async def test_the_official_clients_work_and_their_second_turn_hits(real_vllm, tmp_path, hashing):
    """The replies are greedy, since sampled tokens can come back as others, which is a drift."""
    askers = [ask_openai_chat, ask_openai_completions, ask_openai_responses, ask_anthropic]
    options = {"routing": {"hashing": hashing}, "server": {"api_keys": ["k"]}}
    async with before(tmp_path, real_vllm, **options) as gateway:
        await catch_up(gateway, real_vllm)
        count = 0
        for ask, stream in [(ask, stream) for ask in askers for stream in (False, True)]:
            turns = [user(prose(f"{tmp_path.name} {count}", 70))]
            for _ in range(2):
                text = await ask(gateway, turns, stream)
                assert text
                turns += [{"role": "assistant", "content": text}, user("Go on.")]
                record = (await gateway.records(count := count + 1))[-1]
                assert (record["status"], record["ids_from"]) == (200, "engine")
                assert len(record["prompt_token_ids"]) == record["prompt_tokens"]
            assert record["cached_tokens"] >= 2 * vllm.BLOCK_SIZE, (ask.__name__, stream)
            assert record["expected_cached_tokens"] > 0
            assert record["prompt_token_ids"][:2] != [vllm.BOS_ID] * 2
            assert record["warnings"] == ["double_bos_fixed"] * (ask is ask_openai_responses)


async def test_vllms_own_benchmark_runs_against_it(real_vllm, tmp_path):
    async with before(tmp_path, real_vllm) as gateway:
        command = [vllm.program(), "bench", "serve", "--base-url", gateway.url]
        command += ["--model", real_vllm.model, "--dataset-name", "random", "--num-prompts", "4"]
        command += ["--random-input-len", "16", "--random-output-len", "4"]
        done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Successful requests: 4 " in " ".join(done.stdout.split())
    assert {record["status"] for record in read_log(gateway.log)} == {200}


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
async def test_a_stream_broken_inside_an_emoji_has_no_gap_repeat_or_leak(real_vllm, tmp_path, path):
    foxes = "🦊🦊🦊🦊🦊🦊"
    opened = [user("Repeat the fox."), {"role": "assistant", "content": foxes}]
    chat = {"messages": opened, "continue_final_message": True, "add_generation_prompt": False}
    body = chat if path == CHAT else {"prompt": f"Secret: {foxes * 3}"}
    body |= {"stream": True, "max_tokens": 6, "temperature": 0, "ignore_eos": True}
    async with (
        breaker_before(real_vllm.url) as breaker,
        before(tmp_path, real_vllm, *breaker.replicas, token_log={"output_ids": True}) as gateway,
    ):
        unbroken = await gateway.post(path, body)
        logged = await gateway.record_of(unbroken)
        assert text_of(unbroken) == "🦊🦊", "each fox should be three tokens"
        for after, kept in ((1, 0), (3, 3), (4, 3), (5, 3)):
            reply = await breaker.broken(gateway, path, body, after)
            second = breaker.sent[1]
            sent = second.get("prompt") or second["kv_transfer_params"]["prompt_token_ids"]
            assert sent == logged["prompt_token_ids"] + logged["output_token_ids"][:kept]
            assert text_of(reply) == "🦊🦊"
            assert len({chunk["id"] for chunk in events_of(reply.text)}) == 1
            record = await gateway.record_of(reply)
            for name in ("prompt_tokens", "output_tokens", "output_token_ids"):
                assert record[name] == logged[name]
        for after in (1, 2, 4) if path == COMPLETIONS else ():  # This client sees every id.
            reply = await breaker.broken(gateway, path, {**body, "return_token_ids": True}, after)
            kept = logged["prompt_token_ids"] + logged["output_token_ids"][:after]
            assert (text_of(reply), breaker.sent[-1]["prompt"]) == ("🦊🦊", kept)


@MODES
async def test_the_index_follows_a_reset_made_on_the_replica(real_vllm, tmp_path, hashing):
    body = {"prompt": prose(tmp_path.name, 150), "max_tokens": 1}

    async def forgotten():
        return await expected_hit(gateway, body) == 0

    async with before(tmp_path, real_vllm, routing={"hashing": hashing}) as gateway:
        await catch_up(gateway, real_vllm)
        await gateway.post(COMPLETIONS, body)
        assert await expected_hit(gateway, body) >= 3 * vllm.BLOCK_SIZE
        await gateway.post(f"{real_vllm.url}/reset_prefix_cache", {})
        # An idle engine announces the reset only with its next step.
        await gateway.post(real_vllm.url + COMPLETIONS, {"prompt": "step", "max_tokens": 1})
        await until(forgotten)

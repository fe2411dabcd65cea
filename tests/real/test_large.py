"""A launched prefill/decode pair with NIXL, and a launched replica of two ranks."""

import asyncio
import os
import signal
from contextlib import contextmanager

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.gateway.test_ranks import keeps_each_prompt_on_its_rank
from tests.real.test_launched import ask_directly, engine_metrics, replica_named
from tests.support import vllm
from tests.support.gateway import CHAT, COMPLETIONS, events_of, served
from tests.support.pairs import ROUTES, body_of, said
from tests.support.texts import prose
from tests.support.waiting import until

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]

DECODER, PREFILLER = "smollm2-135m-instruct-0", "smollm2-135m-instruct-prefill-0"
LEASE_S = 12
SMALL = ["--max-model-len", "512", "--num-gpu-blocks-override", "24"]


def launched(folder, *args, **more):
    vllm.download(vllm.MODEL)
    model = {
        "name": vllm.MODEL,
        "replicas": 1,
        "gpus_per_replica": 0,
        "command": [vllm.program(), "serve"],
        "args": [*vllm.ARGS, *SMALL, *args],
        "env": vllm.ENV,
    }
    return served(folder, [model | more], vllm.START_S, health={"interval_s": 0.5})


async def count_of(gateway, id_, name, **labels):
    page = await engine_metrics(gateway, id_)
    samples = (s for family in text_string_to_metric_families(page.text) for s in family.samples)
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


async def alone(gateway, path, body):
    """From one engine, which under this salt has nothing of the pair's in its cache."""
    return await ask_directly(gateway, DECODER, path, body | {"cache_salt": "alone"})


async def processes_of(gateway, id_):
    first = psutil.Process((await replica_named(gateway, id_))["pid"])
    return [first, *first.children(recursive=True)]


@contextmanager
def frozen(processes, then=signal.SIGCONT):
    for process in processes:
        os.kill(process.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for process in processes:
            os.kill(process.pid, then)


async def asking(gateway, seed, tokens=6, **fields):
    """Returns what starts a request and checks its text. That in turn gives its record."""
    body = body_of(CHAT, prose(seed, 70), tokens, ignore_eos=True)
    expected = said(await alone(gateway, CHAT, body))

    async def ask():
        reply = await gateway.post(CHAT, body | fields)
        assert said(reply) == expected
        return await gateway.record_of(reply)

    return lambda: asyncio.create_task(ask())


async def until_handed_over(gateway, ask):
    before = await count_of(gateway, PREFILLER, "vllm:request_success_total")
    asked = ask()

    async def handed_over():
        done = await count_of(gateway, PREFILLER, "vllm:request_success_total") > before
        return done and not (await replica_named(gateway, PREFILLER))["in_flight"]

    await until(handed_over)
    return asked


async def until_computing(gateway, ask):
    asked = ask()

    async def computing():
        return (await replica_named(gateway, PREFILLER))["in_flight"]

    await until(computing)
    return asked


async def every_route_is_as_on_one_engine(gateway):
    async def computed():
        name = "vllm:prompt_tokens_by_source_total"
        return await count_of(gateway, DECODER, name, source="local_compute")

    for number, path in enumerate(ROUTES * 2):
        body = body_of(path, prose(number, 70), 4, stream=number >= len(ROUTES))
        before, reply = await computed(), await gateway.post(path, body)
        record = await gateway.record_of(reply)
        assert (record["prefill_replica"], record["warnings"]) == (PREFILLER, [])
        assert await computed() - before <= 1
        assert said(reply) == said(await alone(gateway, path, body))
        rendered = (await alone(gateway, f"{path}/render", body)).json()
        ids = (rendered[0] if path == COMPLETIONS else rendered)["token_ids"]
        assert (record["prompt_token_ids"], record["prompt_tokens"]) == (ids, len(ids))


async def ids_and_forced_tool_calls_are_split_too(gateway):
    """One token of a call cannot be parsed, which must not fail the first leg."""
    tool = {"name": "wait", "parameters": {"type": "object", "properties": {}}}
    forced = {"tools": [{"type": "function", "function": tool}], "tool_choice": "required"}
    ids = {"token_ids": [*range(100, 170)], "sampling_params": {"max_tokens": 4, "temperature": 0}}
    for path, body in ((CHAT, body_of(CHAT, "Wait.", **forced)), ("/inference/v1/generate", ids)):
        reply = await gateway.post(path, body)
        record = await gateway.record_of(reply)
        assert (record["status"], record["prefill_replica"]) == (200, PREFILLER), record["details"]
    assert reply.json()["choices"] == (await alone(gateway, path, body)).json()["choices"]


async def a_second_leg_held_past_the_lease_gives_right_text(gateway):
    asks = [await asking(gateway, f"held {stream}", stream=stream) for stream in (True, False)]

    async def recycled():
        await ask_directly(gateway, PREFILLER, CHAT, body_of(CHAT, "Hi", 1))
        return await count_of(gateway, PREFILLER, "vllm:nixl_num_kv_expired_reqs_total") >= 2

    with frozen(await processes_of(gateway, DECODER)):
        held = [await until_handed_over(gateway, ask) for ask in asks]
        await until(recycled, 3 * LEASE_S)
        for seed in "ab":
            await ask_directly(gateway, PREFILLER, CHAT, body_of(CHAT, prose(seed, 350), 1))
    for record in await asyncio.gather(*held):
        assert "within the lease" in str(record["details"])
    await asyncio.gather(*(ask() for ask in asks))  # No wrong block stayed in its cache.


async def killing_it_at_each_stage_loses_no_request(gateway, victim):
    """One request is streaming, one is between its legs, and one is in the first."""
    streaming = body_of(CHAT, prose(f"{victim} stream", 70), 30, ignore_eos=True)
    expected = said(await alone(gateway, CHAT, streaming))
    between, first = [await asking(gateway, f"{victim} {stage}") for stage in (1, 2)]
    sides = {id_: await processes_of(gateway, id_) for id_ in (PREFILLER, DECODER)}
    endings = dict.fromkeys(sides, signal.SIGCONT) | {victim: signal.SIGKILL}
    async with gateway.stream(CHAT, **streaming) as stream:
        pieces = stream.aiter_text()
        text = await anext(pieces)
        with frozen(sides[DECODER], endings[DECODER]):
            asked = [await until_handed_over(gateway, between)]
            with frozen(sides[PREFILLER], endings[PREFILLER]):
                asked.append(await until_computing(gateway, first))
        text += "".join([piece async for piece in pieces])
    deltas = (chunk["choices"][0]["delta"] for chunk in events_of(text))
    assert "".join(delta.get("content") or "" for delta in deltas) == expected
    records = await asyncio.gather(*asked)
    assert records[1]["warnings"] == ["prefill_failed" if victim == PREFILLER else "retried"]


async def test_a_pair_is_as_one_engine_whatever_befalls_either_side(tmp_path):
    tools = "--enable-auto-tool-choice", "--tool-call-parser", "hermes"
    prefill = {"replicas": 1, "split": "always", "lease_s": LEASE_S}
    async with launched(tmp_path, *tools, prefill=prefill, cache={"host_mb": 60}) as gateway:
        warm_up = body_of(CHAT, "Hi", 2)
        await asyncio.gather(
            *(ask_directly(gateway, id_, CHAT, warm_up) for id_ in (DECODER, PREFILLER))
        )
        await every_route_is_as_on_one_engine(gateway)
        listening = [
            each.laddr
            for id_ in (DECODER, PREFILLER)
            for process in await processes_of(gateway, id_)
            for each in process.net_connections()
            if each.status == psutil.CONN_LISTEN
        ]
        assert {address.ip for address in listening} == {"127.0.0.1"}
        await ids_and_forced_tool_calls_are_split_too(gateway)
        await a_second_leg_held_past_the_lease_gives_right_text(gateway)
        for victim in (DECODER, PREFILLER):
            await killing_it_at_each_stage_loses_no_request(gateway, victim)


async def test_two_ranks_each_keep_their_prompts(tmp_path):
    async with launched(
        tmp_path, "-dp", "2", "--load-format", "dummy", "--hf-overrides", '{"num_hidden_layers": 1}'
    ) as gateway:
        await keeps_each_prompt_on_its_rank(gateway, 2, words=100)
        (replica,) = await gateway.replicas()
        assert [rank["kv_events"] for rank in replica["ranks"]] == [True, True]
        assert replica["cache_tokens"] == 24 * vllm.BLOCK_SIZE

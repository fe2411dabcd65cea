"""The Batch API and background work, on real vLLM."""

import asyncio

import pytest

from tests.gateway.test_background import FLEX, comparable
from tests.real.test_through_gateway import model_of
from tests.support.batches import ended, line, once, results, sdk, start, texts
from tests.support.gateway import CHAT, COMPLETIONS, gateway_before, read_log, text_of, user

pytestmark = pytest.mark.real


async def test_a_batch_gives_way_and_its_text_is_that_of_online_requests(tmp_path, real_vllm):
    # The gateway is told of one slot, so every request runs alone and greedy text is repeatable.
    model = model_of(real_vllm) | {"args": ["--max-num-seqs", "1"]}
    fields = {"model": real_vllm.model, "max_tokens": 16, "ignore_eos": True}
    lines = [line(n, f"Count from {n} to twenty.", **fields) for n in range(8)]
    async with gateway_before(tmp_path, real_vllm, model=model) as gateway:
        client = sdk(gateway)
        batch = await start(client, lines)
        await once(client, batch, lambda it: it.request_counts.completed, 200)
        attempts = gateway.gateway.handler.attempts
        while not any(3 < it.progress.reply_state.events < 10 for it in attempts):
            await asyncio.sleep(0.005)
        assert (await gateway.chat("Hello", max_tokens=1)).status_code == 200
        good, bad = await results(client, await ended(client, batch, 300))
        online = {it["custom_id"]: text_of(await gateway.post(CHAT, it["body"])) for it in lines}
        assert (texts(good), bad) == (online, {})
        assert ["preempted"] in [record["warnings"] for record in read_log(gateway.log)]


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
async def test_a_joined_reply_is_the_engines_whole_reply(tmp_path, real_vllm, path):
    asked = {"messages": [user("Name a colour.")]} if path == CHAT else {"prompt": "One, two,"}
    body = asked | {"max_tokens": 6, "temperature": 0}
    async with gateway_before(tmp_path, real_vllm, model=model_of(real_vllm)) as gateway:
        whole, joined = await gateway.post(path, body), await gateway.post(path, body | FLEX)
        assert comparable(joined.json()) == comparable(whole.json())

"""`report` on the log of a running gateway, whose caches are too large to evict anything."""

import json

import pytest

from tests.gateway.control.support import controlled, order
from tests.gateway.records.records import run
from tests.support.gateway import CHAT, COMPLETIONS, gateway_on_sims, gateway_with
from tests.support.pairs import body_of
from tests.support.sim import MODEL
from tests.support.texts import prose

PROMPT = prose("shared", 300)
LAUNCHED = {"name": MODEL, "engine": "sim", "replicas": 1}


async def causes(gateway, records):
    await gateway.records(records)
    shown = json.loads(run("report", "--log", gateway.log, "--json").stdout)
    return {row["cause"] for row in shown["causes"]} - {"new_content", "partial_block"}


async def test_a_replica_that_a_new_gateway_launched_has_restarted(tmp_path):
    for _ in range(2):
        async with gateway_with(tmp_path, [LAUNCHED]) as gateway:
            await gateway.complete(PROMPT)
    assert await causes(gateway, 2) == {"replica_restarted"}


async def test_a_reset_of_a_prefill_replica_is_no_eviction(tmp_path):
    model = LAUNCHED | {"control": True, "prefill": {"replicas": 1, "split": "always"}}
    async with gateway_with(tmp_path, [model]) as gateway:
        await gateway.complete(PROMPT)
        await order(gateway, "reset-cache")
        record = await gateway.record_of(await gateway.complete(PROMPT))
        assert record["prefill_replica"]
        assert record["sent_ms"] < record["first_token_ms"] <= record["total_ms"]
        assert await causes(gateway, 2) == {"replica_restarted"}


async def test_after_a_reset_no_replica_had_the_prefix(tmp_path):
    prompts = [prose(n, 300) for n in range(2)]
    async with controlled(tmp_path, routing={"policy": "round_robin"}) as gateway:
        before = [await gateway.complete(prompt) for prompt in prompts]
        await order(gateway, "reset-cache")
        after = [await gateway.complete(prompt) for prompt in prompts[::-1]]
        assert gateway.engine_of(before[0]) is not gateway.engine_of(after[1])
        assert await causes(gateway, 4) == {"replica_restarted"}
        for _ in range(2):
            await gateway.complete(PROMPT)
        assert await causes(gateway, 6) == {"replica_restarted", "sent_elsewhere"}


@pytest.mark.parametrize(
    ("path", "fields", "skips"),
    [
        (COMPLETIONS, {"prompt_logprobs": 0}, True),
        (COMPLETIONS, {"echo": True, "logprobs": 0}, True),
        (COMPLETIONS, {"echo": True}, False),
        (CHAT, {"echo": True}, True),
    ],
)
async def test_a_request_for_the_prompts_logprobs_skips_the_cache(tmp_path, path, fields, skips):
    async with gateway_on_sims(tmp_path) as gateway:
        for _ in range(2):
            reply = await gateway.post(path, body_of(path, PROMPT, **fields))
        assert ((await gateway.record_of(reply))["expected_cached_tokens"] == 0) == skips
        assert await causes(gateway, 2) == ({"cache_skipped"} if skips else set())

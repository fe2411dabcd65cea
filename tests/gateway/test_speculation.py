"""Everything holds when a step gives several tokens."""

import json

import pytest

from prefixgate.config.errors import SettingsError
from prefixgate.config.loader import build_settings
from prefixgate.replicas.plan import Planner
from tests.support.agent import APIS, CALLING, CALLS, THINKING, WORDS, at_every_break, body_of
from tests.support.breaker import breaker_before
from tests.support.gateway import (
    CHAT,
    events_of,
    gateway_before,
    gateway_on_sims,
    served,
    text_of,
    user,
)
from tests.support.sim import TOOLS, sim_engine
from tests.support.waiting import until

CONFIG = json.dumps({"method": "ngram", "num_speculative_tokens": 4})
DRAFTS = ("--speculative-config", CONFIG, "--sim-acceptance", 0.8)
PER_STEP = sum(0.8**n for n in range(5))
ASK = {"max_tokens": 120, "ignore_eos": True, "temperature": 0}


async def flags_of(**fields):
    settings = build_settings({"models": [{"name": "m", "engine": "sim", **fields}]}, "the test")
    [plan] = await Planner().plan(settings)
    return plan.launch.outline()


async def test_drafts_follow_the_batch_and_never_come_from_other_requests():
    assert "--speculative-config" not in await flags_of()
    flags = await flags_of(speculation={"method": "suffix", "tokens": 8})
    config = json.loads(flags[flags.index("--speculative-config") + 1])
    assert (config["method"], config["suffix_decoding_corpus_tokens"]) == ("suffix", 0)
    ranges = config["num_speculative_tokens_per_batch_size"]
    assert [drafts for _, _, drafts in ranges] == [8, 4, 2, 1, 0]
    assert [first for first, _, _ in ranges] == [1, *(last + 1 for _, last, _ in ranges[:-1])]


async def test_it_cannot_be_set_up_twice():
    with pytest.raises(SettingsError, match="Remove one of the two"):
        await flags_of(speculation="ngram", args=["--speculative-config", CONFIG])


@pytest.mark.parametrize("cut_after", [1, 2, 7])
async def test_a_stream_moves_with_the_same_text_ids_and_usage(tmp_path, cut_after):
    logging = {"token_log": {"output_ids": True}}
    usage = {"stream": True, "stream_options": {"include_usage": True}}
    async with gateway_on_sims(tmp_path, 2, DRAFTS, **logging) as gateway, sim_engine() as plain:
        body = {"messages": [user("Hi")], "return_token_ids": True, **ASK}
        expected = (await gateway.http.post(plain.url + CHAT, json=body)).json()
        gateway.engines[0].fault(cut="reset", after_chunks=cut_after)
        gateway.engines[1].fault(cut="reset", after_chunks=cut_after)
        reply = await gateway.chat("Hi", **ASK, **usage)
        record = await gateway.record_of(reply)
    assert "resumed" in record["warnings"]
    assert text_of(reply) == expected["choices"][0]["message"]["content"]
    assert record["output_token_ids"] == expected["choices"][0]["token_ids"]
    assert events_of(reply.text)[-1]["usage"]["completion_tokens"] == 120
    assert len(events_of(reply.text)) < 60


@pytest.mark.parametrize("path", APIS)
async def test_a_stream_moves_in_the_middle_of_reasoning_or_of_a_tool_call(tmp_path, path):
    async with (
        sim_engine(*DRAFTS, *TOOLS, "--reasoning-parser", "olmo3") as sim,
        breaker_before(sim.url) as breaker,
        gateway_before(tmp_path, *breaker.replicas) as gateway,
    ):
        body = body_of(path, THINKING + WORDS + CALLING)
        unbroken, broken = await at_every_break(gateway, breaker, path, body, slice(None))
    assert unbroken[0][-2:] == list(CALLS)
    assert broken == [unbroken] * len(broken) != []


async def test_a_stream_without_ids_is_counted_in_tokens_and_not_in_events(tmp_path):
    async with gateway_on_sims(tmp_path, 1, DRAFTS) as gateway:
        body = {"messages": [user("Hi")], "max_tokens": 200, "stream": True}
        await gateway.record_of(await gateway.post("/v1/messages", body))
        gateway.engines[0].fault(cut="stall", after_chunks=30)
        async with gateway.stream("/v1/messages", **body):
            [attempt] = gateway.gateway.handler.attempts
            await until(lambda: attempt.progress.reply_state.events >= 30)
            attempt._events_told = 0
            assert attempt.growth() == pytest.approx(30 * PER_STEP, rel=0.25)


async def test_tokens_a_step_are_in_the_record_the_status_and_the_metrics(tmp_path):
    model = {"name": "m", "engine": "sim", "replicas": 1, "speculation": "ngram"}
    async with served(tmp_path, [model | {"args": ["--sim-acceptance", "0.8"]}]) as gateway:
        record = await gateway.record_of(await gateway.chat("Hi", **ASK))
        assert record["tokens_per_step"] == pytest.approx(PER_STEP, rel=0.1)

        async def shown():
            [replica] = await gateway.replicas()
            return replica["tokens_per_step"] == pytest.approx(PER_STEP, rel=0.1)

        await until(shown)
        assert await gateway.metric("prefixgate_tokens_per_step") == pytest.approx(
            PER_STEP, rel=0.1
        )

"""Episodes and trainers on real vLLM, sampled at temperature 1. `-s` shows the counts.

Each test of episodes runs 8 of them. With EPISODES=100 it runs as many as that says.
"""

import asyncio
import os
import random
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest

from prefixgate.replicas.launch.guard import PLUGINS
from tests.gateway.control.support import WEIGHTS, order
from tests.real.test_agent_failover import MARKERS
from tests.support import vllm
from tests.support.breaker import breaker_before
from tests.support.checkpoints import write_other_weights
from tests.support.episodes import TOOLS, ChatAgent, break_in, episodes_in, sequence_of
from tests.support.gateway import COMPLETIONS, events_of, gateway_before, user
from tests.support.trainers import KEEP, PrimeRl, SkyRl, Trl
from tests.support.waiting import until

pytestmark = pytest.mark.real

EPISODES = int(os.environ.get("EPISODES", "8"))
TOKENS = "/inference/v1/generate"
THINGS = ("a cat", "the sea", "Paris", "tea", "a comet", "jazz", "snow", "an owl", "chess", "Mars")
# This model neither reasons nor calls tools, so a grammar gives it the form. It picks the tokens.
THOUGHT = r"(<think>[a-z ]{4,12}</think>)"
ANSWER = THOUGHT + r"?[A-Z][a-z ]{3,14}\."
CALL = (
    THOUGHT
    + r'<tool_call>\{"name": "weather", "arguments": \{"city": ?"[A-Z][a-z]{2,6}"\}\}</tool_call>'
)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """It has the model's own template, and is started as a trainer's engines are."""
    folder = tmp_path_factory.mktemp("own")
    env = {"VLLM_SERVER_DEV_MODE": "1", "PYTHONPATH": str(PLUGINS)}
    flags = ("--middleware", "prefixgate_versions.NameUpdates", "--enable-tokenizer-info-endpoint")
    with vllm.serving(folder, *flags, env=env) as url:
        yield vllm.RunningVllm(url, vllm.download(vllm.MODEL))


@pytest.fixture(scope="module")
def reasoning_engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reasoning")
    tokenizer = vllm.write_marker_tokenizer(folder / "tokenizer", MARKERS)
    with vllm.serving(
        folder,
        *("--tokenizer", str(tokenizer), "--hf-overrides", '{"num_hidden_layers": 2}'),
        *("--load-format", "dummy", "--structured-outputs-config", '{"enable_in_reasoning": true}'),
        *("--chat-template", str(Path(vllm.__file__).with_name("reasoning_template.jinja"))),
        *(
            "--enable-auto-tool-choice",
            "--tool-call-parser",
            "hermes",
            "--reasoning-parser",
            "qwen3",
        ),
    ) as url:
        yield vllm.RunningVllm(url, tokenizer)


def before(folder, engine, *replicas, **model):
    folder.mkdir(exist_ok=True)
    model |= {"name": engine.model, "tokenizer": str(engine.tokenizer)}
    sections = {"token_log": {"output_ids": True}, "health": {"stall_s": 120}}
    sections["routing"] = {"queue_timeout_s": 600}
    return gateway_before(folder, *(replicas or [engine]), model=model, **sections)


async def play(gateway, number, *, reasons):
    """Several episodes share each task, and every other one is streamed."""
    rng, task = random.Random(number), f"Tell me about {THINGS[number // 2 % len(THINGS)]}."
    # A seed would crash vLLM's CPU build as soon as it splits a prompt between two steps.
    fields = {"temperature": 1, "stream": number % 2 == 1}
    path = f"/sessions/{number}/v1/chat/completions"
    agent = ChatAgent(gateway, task, path, **fields, **({"tools": TOOLS} if reasons else {}))
    for _ in range(3 + (number % 5 == 0)):
        if reasons:
            form = {"regex": rng.choice((ANSWER, CALL))}
            await agent.turn(structured_outputs=form, max_tokens=rng.choice((150,) * 7 + (6,)))
        else:  # The bias makes more of the replies end by themselves.
            await agent.turn(max_tokens=32, logit_bias={"2": 3})
    return await agent.records()


async def play_both_ways(folder, engine, *, reasons):
    async def episodes(**model):
        async with before(folder / f"exact-{model['exact_turns']}", engine, **model) as gateway:
            plays = (play(gateway, number, reasons=reasons) for number in range(EPISODES))
            return await asyncio.gather(*plays), gateway.log

    played, log = await episodes(exact_turns=True)
    for earlier, later in (pair for records in played for pair in pairwise(records)):
        assert (break_in(earlier, later), later["warnings"]) == (None, [])
    exported = episodes_in(log)
    assert sorted(it["token_ids"] for it in exported) == sorted(
        sequence_of(it[-1]) for it in played
    )
    endings = Counter(record["finish_reason"] for records in played for record in records)
    print(f"\nExact: {len(played)} episodes, whose turns ended by {dict(endings)}.")

    played, _ = await episodes(exact_turns=False)
    causes = Counter()
    for earlier, later in (pair for records in played for pair in pairwise(records)):
        drift = later["details"].get("turn_drift", {})
        assert drift.get("position") == break_in(earlier, later)
        causes[drift.get("cause", "unbroken")] += 1
    broken = sum(any("turn_drift" in it["warnings"] for it in records) for records in played)
    print(f"Plain: {broken} of {len(played)} episodes broke, and their turns were {dict(causes)}.")
    return exported, causes


async def scores_of(gateway, ids):
    reply = await gateway.complete(ids, max_tokens=1, prompt_logprobs=0)
    steps = reply.json()["choices"][0]["prompt_logprobs"]
    return [step and step[str(id_)]["logprob"] for step, id_ in zip(steps, ids, strict=True)]


def largest_gap(episode, scores, version=None):
    rows = zip(episode["loss_mask"], episode["logprobs"], scores, episode["weights"], strict=True)
    return max(
        abs(ours - theirs) for mask, ours, theirs, by in rows if mask and version in (None, by)
    )


@pytest.mark.timeout(1800)
async def test_episodes_with_the_models_own_template(tmp_path, engine):
    exported, _ = await play_both_ways(tmp_path, engine, reasons=False)
    async with before(tmp_path / "scoring", engine) as gateway:
        gaps = [largest_gap(it, await scores_of(gateway, it["token_ids"])) for it in exported[:20]]
    print(f"The largest gap between an exported logprob and its score is {max(gaps):.1g}.")
    assert max(gaps) < 1e-3


@pytest.mark.timeout(1800)
async def test_episodes_with_reasoning_and_calls(tmp_path, reasoning_engine):
    exported, causes = await play_both_ways(tmp_path, reasoning_engine, reasons=True)
    assert causes["reasoning_stripped"]
    assert all(None not in it["logprobs"][-2:] for it in exported)


@pytest.mark.parametrize("stream", [False, True])
async def test_responses_are_exact(tmp_path, reasoning_engine, stream):
    tools = [{"type": "function", **TOOLS[0]["function"]}]
    async with before(tmp_path, reasoning_engine, exact_turns=True) as gateway:
        items, records = [user("Is it raining?")], []
        for form in (CALL, THOUGHT + r"[A-Z][a-z]{5}", CALL, ANSWER):
            body = {"input": items, "tools": tools, "stream": stream, "max_output_tokens": 150}
            reply = await gateway.post(
                "/v1/responses", body | {"structured_outputs": {"regex": form}}
            )
            assert reply.status_code == 200, reply.text
            output = (events_of(reply.text)[-1]["response"] if stream else reply.json())["output"]
            calls = [item["call_id"] for item in output if item["type"] == "function_call"]
            results = [
                {"type": "function_call_output", "call_id": id_, "output": "Yes"} for id_ in calls
            ]
            items = [*items, *output, *(results or [user("And?")])]
            records.append(await gateway.record_of(reply))
    for earlier, later in pairwise(records):
        assert (break_in(earlier, later), later["details"].get("turn_not_exact")) == (None, None)


async def generating(gateway, engine, tokens):
    """Return once the engine has generated that many more."""

    async def generated():
        lines = (await gateway.http.get(f"{engine.url}/metrics")).text.splitlines()
        return sum(
            float(it.split()[-1]) for it in lines if it.startswith("vllm:generation_tokens_t")
        )

    async def enough():
        return await generated() >= start + tokens

    start = await generated()
    await until(enough, 120)


@pytest.mark.parametrize("path", [COMPLETIONS, TOKENS])
async def test_a_sampled_stream_with_logprobs_resumes_from_its_ids(tmp_path, engine, path):
    prompt, sampling = (
        [504, 3575, 282, 4649, 314],
        {"max_tokens": 14, "logprobs": 0, "ignore_eos": True},
    )
    body = {"prompt": prompt, "return_token_ids": True, **sampling}
    body = {"token_ids": prompt, "sampling_params": sampling} if path == TOKENS else body
    async with (
        breaker_before(engine.url) as breaker,
        before(tmp_path, engine, *breaker.replicas) as gateway,
    ):
        reply = await breaker.broken(gateway, path, body | {"stream": True}, 5)
        choices = [chunk["choices"][0] for chunk in events_of(reply.text)]
        ids = [id_ for choice in choices for id_ in choice["token_ids"]]
        steps = [choice["logprobs"] for choice in choices]
        values = [it for step in steps for it in step.get("token_logprobs") or step["content"]]
        logprobs = [it["logprob"] if path == TOKENS else it for it in values]
        assert logprobs == pytest.approx((await scores_of(gateway, prompt + ids))[5:], abs=1e-3)
        record = await gateway.record_of(reply)
        assert (len(ids), record["warnings"], record["cached_tokens"]) == (14, ["resumed"], 0)


@pytest.mark.parametrize("where", ["main port", "engine", "paused engine"])
async def test_an_abort_returns_the_partial_rollout(tmp_path, engine, where):
    async with before(tmp_path, engine, control=True) as gateway:
        body = {
            "token_ids": [504, 3575],
            "sampling_params": {"max_tokens": 3000, "ignore_eos": True},
        }
        task = asyncio.create_task(gateway.post(TOKENS, body, headers={"x-request-id": "mine"}))
        await generating(gateway, engine, 3)
        url, ids = {
            "main port": ("/inference/v1/abort_requests", ["mine"]),
            "engine": (f"{engine.url}/abort_requests", []),
            "paused engine": (f"{engine.url}/pause?mode=abort", []),
        }[where]
        await gateway.http.post(url, json={"request_ids": ids})
        [choice] = (await task).json()["choices"]
        await gateway.http.post(f"{engine.url}/resume")
    assert (choice["finish_reason"], len(choice["token_ids"]) >= 3) == ("abort", True)


async def test_the_trainers_calls_that_need_no_gpu(tmp_path, engine):
    async with before(tmp_path, engine, control=True) as gateway:
        url, key = gateway.admin_url, {"x-api-key": await gateway.admin_key()}
        trainers = [
            kind(gateway.http, engine.model, url, [url], key) for kind in (Trl, SkyRl, PrimeRl)
        ]
        assert await trainers[0].look() == 1
        for trainer in trainers:
            await trainer.on_each("POST", "/pause", params=KEEP)
            waiting = asyncio.create_task(trainer.generate())
            await trainer.on_each("POST", "/reset_prefix_cache")
            await trainer.on_each("POST", "/reset_encoder_cache")
            await trainer.on_each("POST", "/resume")
            assert len((await waiting)["token_ids"]) == 4
        assert (await gateway.http.get("/tokenizer_info")).json()["eos_token"] == "<|im_end|>"


@pytest.mark.timeout(600)
@pytest.mark.parametrize("stream", [False, True])
async def test_an_episode_across_an_update_has_each_tokens_version(tmp_path, engine, stream):
    paths = {"first": str(engine.tokenizer), "other": str(write_other_weights(tmp_path / "other"))}
    async with before(tmp_path, engine, control=True, exact_turns=True) as gateway:

        async def load(version):
            await order(gateway, "weights/reload", path=paths[version], version=version)

        await load("first")
        agent = ChatAgent(gateway, "Tell me a story.", stream=stream, ignore_eos=True)
        await agent.turn(max_tokens=4)
        running = asyncio.create_task(agent.turn(max_tokens=40))
        await generating(gateway, engine, 4)
        await load("other")
        assert (await gateway.record_of(await running))["weights"] == "first,other"
        await gateway.record_of(await agent.turn(max_tokens=4))
        [episode] = episodes_in(gateway.log)
        for version, wrong in (("other", "first"), ("first", "other")):
            await load(version)
            scores = await scores_of(gateway, episode["token_ids"])
            assert (
                largest_gap(episode, scores, version) < 1e-3 < largest_gap(episode, scores, wrong)
            )


async def test_weights_that_are_loaded_at_the_engine_get_a_name(tmp_path, engine):
    async with before(tmp_path, engine, control=True) as gateway:
        trainer = SkyRl(gateway.http, engine.model, gateway.url, [engine.url])
        call = {"method": "reload_weights", "kwargs": {"weights_path": str(engine.tokenizer)}}
        for version in ("1", "2"):
            await trainer.on_each("POST", "/collective_rpc", json=call)
            await trainer.generate()
            assert trainer.last_reply.headers[WEIGHTS] == version

"""Drift is noticed on every model, with its position and its cause."""

import asyncio
import json
import random

import pytest

from prefixgate.gateway.core.sampled_turns import SampledTurns
from prefixgate.gateway.relay.request import Request
from prefixgate.gateway.relay.turns.drift import HistoryKeys, find_drift, sampled_turn
from prefixgate.gateway.relay.upstream.chunks import ReplyState
from prefixgate.gateway.routes import CHAT
from tests.support.episodes import TOOLS, ChatAgent, break_in, run
from tests.support.gateway import gateway_on_sims, user
from tests.support.texts import prose

PARSERS = (
    "--reasoning-parser",
    "qwen3",
    "--enable-auto-tool-choice",
    "--tool-call-parser",
    "hermes",
)
TAIL = " The river runs by the mountain, and the forest is quiet." * 6
CAUSES = {
    "tokenized_otherwise": ("I see the moun|tain." + TAIL, "tokenised into other ids"),
    "reasoning_stripped": ("<think>perhaps so</think>Yes." + TAIL, "reasoning was stripped"),
    "call_rewritten": (
        '<tool_call>{"name": "weather", "arguments": {"city":"Oslo, ' + TAIL + '"}}</tool_call>',
        "wrote a tool call differently",
    ),
}


@pytest.mark.usefixtures("odd_tokens")
@pytest.mark.parametrize("output_ids", [False, True])
@pytest.mark.parametrize("cause", CAUSES)
async def test_a_break_is_named_with_its_position(tmp_path, cause, output_ids):
    script, words = CAUSES[cause]
    async with gateway_on_sims(
        tmp_path, 2, PARSERS, token_log={"output_ids": output_ids}
    ) as gateway:
        agent = ChatAgent(gateway, prose("task", 600), tools=TOOLS, return_token_ids=True)
        first = await agent.turn(script)
        await agent.turn("Fine.", stream=True)
        await agent.turn("Done.")
        one, two, three = await agent.records()
    position = break_in(one | {"output_token_ids": first.json()["choices"][0]["token_ids"]}, two)
    drift = two["details"]["turn_drift"]
    assert (drift["position"], drift["cause"], drift["after"]) == (
        position,
        cause,
        one["request_id"],
    )
    assert (one["warnings"], two["warnings"], three["warnings"]) == ([], ["turn_drift"], [])
    diff = ("diff", one["id"], two["id"], "--log", gateway.log)
    assert json.loads(run(*diff, "--json").stdout)["first_difference"] == position
    assert words in run(*diff).stdout
    assert words in run("explain", two["id"], "--log", gateway.log).stdout
    assert words in run("report", "--log", gateway.log).stdout
    assert cause in run("report", "--log", gateway.log, "--json").stdout


async def test_rollouts_of_one_task_are_each_compared_with_their_own_reply(tmp_path):
    async with gateway_on_sims(tmp_path, 2) as gateway:
        agents = [ChatAgent(gateway, "Count.", stream=bool(n % 2)) for n in range(12)]

        async def play(agent, number):
            for turn in range(3):
                await agent.turn(f"It is {number}, at turn {turn}.")

        await asyncio.gather(*map(play, agents, range(12)))
        several = ChatAgent(gateway, "Count.", max_tokens=1)
        await several.turn("Five", n=3, choice=2)
        await several.turn("Six")
        assert not any(record["warnings"] for record in await gateway.records(38))


async def test_a_retry_an_edit_and_another_key_are_no_drift_but_a_changed_reply_is(tmp_path):
    keys = {"api_keys": [{"key": f"key-of-{name}", "name": name} for name in "ab"]}
    a, b = ({"x-api-key": f"key-of-{name}"} for name in "ab")
    async with gateway_on_sims(tmp_path, server=keys) as gateway:

        async def warnings(key, *messages):
            reply = await gateway.chat([*messages], key, vllm_xargs={"script": "Yes."})
            return (await gateway.record_of(reply))["details"]

        other = {"role": "assistant", "content": "No."}
        assert await warnings(a, user("Is it?")) == await warnings(a, user("Is it?")) == {}
        assert await warnings(a, user("Was it?"), other, user("Why?")) == {}
        assert await warnings(b, user("Is it?"), other, user("Why?")) == {}
        changed = await warnings(a, user("Is it?"), other, user("Why?"))
        assert changed["turn_drift"]["cause"] == "text_changed"


async def test_reasoning_that_has_no_mark_is_known_by_its_text(tmp_path):
    async with gateway_on_sims(tmp_path) as gateway:
        agent = ChatAgent(gateway, "Is it?")
        await agent.turn("Perhaps it is")
        agent.messages[1] = {"role": "assistant", "content": "", "reasoning": "Perhaps it is"}
        record = await gateway.record_of(await agent.turn("Yes."))
        assert record["details"]["turn_drift"]["cause"] == "reasoning_stripped"


async def test_a_response_that_drops_its_reasoning_drifts(tmp_path):
    async with gateway_on_sims(tmp_path, 1, PARSERS) as gateway:
        items, causes = [user("Is it?")], []
        for script in ("<think>perhaps</think>Yes.", "No.", "Done."):
            body = {"input": items, "vllm_xargs": {"script": script}}
            reply = await gateway.post("/v1/responses", body)
            items = [*items, *reply.json()["output"], user("And?")]
            causes.append(
                (await gateway.record_of(reply))["details"].get("turn_drift", {}).get("cause")
            )
        assert causes == [None, "reasoning_stripped", None]


async def test_a_named_session_of_plain_prompts_is_followed_too(tmp_path):
    async with gateway_on_sims(tmp_path) as gateway:

        async def ask(ids):
            reply = await gateway.complete(ids, {"x-session-id": "7"}, return_token_ids=True)
            details = (await gateway.record_of(reply))["details"].get("turn_drift", {})
            return ids + reply.json()["choices"][0]["token_ids"], details.get("position")

        first, _ = await ask([1, 50, 60])
        assert (await ask([1, 50, 60]))[1] is None
        second, position = await ask([*first, 70])
        assert position is None
        assert (await ask([*second[:-2], 80, 81, 82]))[1] == len(second) - 2
        assert (await ask([1, 90, 91, 92]))[1] is None


def turn_of(prompt, *outputs, history=1):
    state = ReplyState()
    for choice, output in enumerate(outputs):
        for at in range(0, len(output), 3):
            state.add_output(choice, json.dumps(output[at : at + 3]).encode())
    request = Request(route=CHAT, path=CHAT.path, request_id="r")
    return sampled_turn(request, HistoryKeys(history, 0), json.dumps(prompt).encode(), state)


@pytest.mark.parametrize("seed", range(5))
def test_the_position_is_exact_near_the_reply_and_within_a_block_before(seed):
    rng = random.Random(seed)
    for _ in range(200):
        lengths = (rng.choice([1, 5, 400, 420, 3000]), rng.randint(1, 20), rng.randint(0, 9))
        prompt, output, new = (
            [rng.randrange(10 ** rng.randint(1, 5)) for _ in range(n)] for n in lengths
        )
        turns, later = [turn_of(prompt, [123_456], output)], prompt + output + new
        assert find_drift(turns, json.dumps(later, separators=(",", ":")).encode()) is None
        at = rng.randrange(len(prompt + output))
        later[at] = later[at] * 10 + 1  # Its digits begin like those that were sampled.
        drift = find_drift(turns, json.dumps(later).encode())
        assert drift.position <= at <= drift.position + drift.within
        assert drift.within == 0 or at < len(prompt) - 300
        assert drift.position <= drift.until <= len(later)
        if drift.within == 0:
            assert drift.sent[-1] == later[: at + 8][-1]


def test_the_core_keeps_a_bounded_number_of_turns_and_never_a_part_of_a_history():
    turns = SampledTurns(max_bytes=4 << 20)
    for history in range(1, 20_000):
        turns.add(turn_of([1, 2], [3], history=history))
    assert (len(turns.before(1)), len(turns.before(19_999))) == (0, 1)
    for _ in range(5000):
        turns.add(turn_of([1, 2], [3], history=7))
    assert turns.before(7) == ()

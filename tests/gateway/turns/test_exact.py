"""With `exact_turns`, an unchanged agent's episode is one sequence of ids."""

import asyncio
import json
import os
import signal
import sqlite3
import stat
import subprocess
import sys
from contextlib import asynccontextmanager, closing
from itertools import pairwise
from pathlib import Path

import httpx
import pytest

from prefixgate.gateway.relay.turns import store
from prefixgate.replicas.tokenizer_files import tokenizer_folder
from prefixgate.routing.prompt.tokenizer import Tokenizer
from tests.gateway.control.support import checkpoint, controlled, order, until_another_core
from tests.gateway.turns.test_drift import PARSERS
from tests.support.agent import RESPONSES
from tests.support.episodes import (
    TOOLS,
    ChatAgent,
    break_in,
    episodes_in,
    messages_in,
    run,
    sequence_of,
)
from tests.support.gateway import CHAT, events_of, gateway_on_sims, gateway_with, served, user
from tests.support.gateways import connections_to, has_relays, pids, successor
from tests.support.sim import EOS_ID, MODEL, sim_engine
from tests.support.tool_loop import SYSTEM_FIRST
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("odd_tokens")

# The template writes each of these back with other ids than were sampled.
SPLIT = "I see the moun|tain, and the river runs by it."
THINKS = "<think>perhaps so</think>Yes, the forest is quiet."
CALLS = '<tool_call>{"name": "weather", "arguments": {"city":"Oslo, by the river"}}</tool_call>'
TOKENIZER = Tokenizer.from_folder(tokenizer_folder("sim"))


@asynccontextmanager
async def exact(folder, count=2, flags=(), model=None, **sections):
    model = {"exact_turns": True, **(model or {})}
    async with gateway_on_sims(folder, count, (*PARSERS, *flags), model=model, **sections) as it:
        yield it


def assert_one_sequence(records):
    for earlier, later in pairwise(records):
        assert break_in(earlier, later) is None
        assert later["turn"]["follows"] == earlier["turn"]["id"]
        assert not {"turn_drift", "turn_not_exact"} & {*later["warnings"]}


def added(earlier, later):
    return TOKENIZER.decode(later["prompt_token_ids"][len(sequence_of(earlier)) :], False)


def reason_of(record):
    return record["details"]["turn_not_exact"]["reason"]


@pytest.mark.parametrize("hashing", ["string", "token"])
@pytest.mark.parametrize("stream", [False, True])
async def test_an_episode_with_reasoning_and_calls_is_one_sequence(tmp_path, stream, hashing):
    async with exact(tmp_path, routing={"hashing": hashing}) as gateway:
        agent = ChatAgent(
            gateway, "Is it raining?", f"/sessions/e1{CHAT}", tools=TOOLS, stream=stream
        )
        for script in (SPLIT, THINKS, "<think>ask</think>" + CALLS * 2, "It rains."):
            await agent.turn(script)
        records = await agent.records()
    assert_one_sequence(records)
    opening = "<|start|>assistant\n"
    assert added(*records[:2]) == f"\n<|start|>user\nAnd 1?<|end|>\n{opening}"
    assert added(*records[2:]) == "\n" + "<|start|>tool\nRain, says 5.<|end|>\n" * 2 + opening
    assert records[-1]["cached_tokens"] > len(sequence_of(records[-2])) - 17
    [episode] = episodes_in(gateway.log)
    assert (episode["session"], episode["token_ids"]) == ("e1", sequence_of(records[-1]))
    marked = list(zip(episode["token_ids"], episode["loss_mask"], episode["logprobs"], strict=True))
    sampled = [id_ for record in records for id_ in record["output_token_ids"]]
    assert [id_ for id_, mask, _ in marked if mask] == sampled
    # The simulated engine's logprob of a token follows from its id.
    assert all(value == (-0.5 - id_ % 16 / 32 if mask else None) for id_, mask, value in marked)
    assert len(episode["weights"]) == len(marked)


@pytest.mark.parametrize("control", [False, True])
@pytest.mark.parametrize(
    "asked",
    [
        {},
        {"stream": True},
        {"stream": True, "stream_options": {"include_usage": True}, "logprobs": True},
        {"return_token_ids": True, "logprobs": True, "top_logprobs": 2},
        {"include_reasoning": False},
        {"include_reasoning": False, "stream": True},
    ],
)
async def test_the_client_gets_what_the_engine_would_have_given_it(tmp_path, asked, control):
    def comparable(reply):
        chunks = events_of(reply.text) if asked.get("stream") else [reply.json()]
        choices = [choice for chunk in chunks for choice in chunk["choices"]]
        return choices, [chunk["usage"]["total_tokens"] for chunk in chunks if chunk.get("usage")]

    async with exact(tmp_path, 1, ["--sim-control"], {"control": control}) as gateway:
        [sim] = gateway.engines
        sim.inference.quirks.ignores_return_weight_versions = control
        body = {"messages": [user("Hi")], "vllm_xargs": {"script": THINKS}, **asked}
        ours = await gateway.post(CHAT, body)
        assert comparable(ours) == comparable(await gateway.post(sim.url + CHAT, body))
        record = await gateway.record_of(ours)
        assert len(record["output_logprobs"]) == len(record["output_token_ids"]) > 10


@pytest.mark.parametrize(
    ("script", "cut"),
    [
        (SPLIT, {"max_tokens": 4}),
        (THINKS, {"max_tokens": 5}),
        (SPLIT, {"stop": [" the"]}),
        (CALLS + " more", {"max_tokens": len(TOKENIZER.encode(CALLS, False))}),
        (CALLS, {"max_tokens": len(TOKENIZER.encode(CALLS, False)) - 7, "stream": True}),
    ],
)
async def test_a_reply_that_was_cut_short_gets_its_end_outside_the_mask(tmp_path, script, cut):
    async with exact(tmp_path) as gateway:
        agent = ChatAgent(gateway, "Hi", tools=TOOLS)
        await agent.turn(script, **cut)
        await agent.turn("Fine.")
        records = await agent.records()
    assert_one_sequence(records)
    assert added(*records).startswith("<|end|>\n<|start|>")
    [episode] = episodes_in(gateway.log)
    end = len(sequence_of(records[0]))
    assert (episode["token_ids"][end], episode["loss_mask"][end - 1 : end + 1]) == (EOS_ID, [1, 0])


@pytest.mark.parametrize("stream", [False, True])
async def test_each_choice_and_each_branch_is_a_sequence(tmp_path, stream):
    async with exact(tmp_path) as gateway:
        agent = ChatAgent(gateway, "Tell me.", stream=stream, reasoning_effort="none")
        other = agent.fork()
        first = await agent.turn(n=3, choice=2, max_tokens=9)
        branch = agent.fork()
        branch.messages[-1] = user("Or else?")
        other.take(messages_in(first)[1])
        ends = [await gateway.record_of(await each.turn(SPLIT)) for each in (agent, branch, other)]
        root = await gateway.record_of(first)
    assert [break_in(root, end, choice) for end, choice in zip(ends, (2, 2, 1), strict=True)] == [
        None
    ] * 3
    sequences = [episode["token_ids"] for episode in episodes_in(gateway.log)]
    assert sorted(sequences) == sorted(map(sequence_of, (root, *ends)))


async def test_a_client_may_write_the_same_history_in_its_own_way(tmp_path):
    async with exact(tmp_path) as gateway:
        agent = ChatAgent(gateway, "Hi", tools=TOOLS)
        await agent.turn("<think>so</think>" + CALLS)
        await agent.turn(THINKS)
        task, called, result, said, question = agent.messages
        call = called["tool_calls"][0] | {"id": "another"}
        call["function"] = {"arguments": '{ "city" : "Oslo, by the river" }', "name": "weather"}
        agent.messages = [
            {"content": [{"type": "text", "text": task["content"]}], "role": "user", "name": None},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            result,
            {
                "role": "assistant",
                "content": said["content"] + "\n",
                "reasoning_content": said["reasoning"],
            },
            question,
        ]
        await agent.turn("Done.")
        assert_one_sequence(await agent.records())


@pytest.mark.parametrize("edit", ["task", "reply", "reasoning", "old reasoning", "tools", "key"])
async def test_an_edited_history_starts_a_new_sequence(tmp_path, edit):
    keys = {"api_keys": [{"key": f"key-of-{name}", "name": name} for name in "ab"]}
    async with exact(tmp_path, server=keys) as gateway:
        headers = {"x-api-key": "key-of-a"}
        agent = ChatAgent(gateway, "Hi", headers=headers)
        await agent.turn(THINKS)
        await agent.turn(THINKS)
        places = {"task": (0, "content"), "reply": (3, "content"), "reasoning": (3, "reasoning")}
        if place := (places | {"old reasoning": (1, "reasoning")}).get(edit):
            agent.messages[place[0]][place[1]] = "Something else"
        if edit == "key":
            headers["x-api-key"] = "key-of-b"
        more = {"tools": TOOLS} if edit == "tools" else {}
        await agent.turn(THINKS, **more)
        await agent.turn("Done.", **more)
        records = await agent.records()
    assert "edited" in reason_of(records[2])
    assert "perhaps" not in TOKENIZER.decode(records[2]["prompt_token_ids"])
    assert_one_sequence(records[2:])
    before, after = episodes_in(gateway.log)
    assert (before["restarted"], after["restarted"]) == (None, reason_of(records[2]))
    assert sum(after["loss_mask"]) == sum(record["output_tokens"] for record in records[2:])


async def test_replies_that_read_alike_are_told_apart_by_their_session_or_not_at_all(tmp_path):
    async with exact(tmp_path) as gateway:
        for named in (False, True):
            agents = [
                ChatAgent(gateway, f"Hi {named}", headers={"x-session-id": name} if named else {})
                for name in "ab"
            ]
            for agent, script in zip(agents, ("The moun|tain", "The mount|ain"), strict=True):
                await agent.turn(script)
            for agent in agents:
                await agent.turn("Done.")
                records = await agent.records()
                if named:
                    assert_one_sequence(records)
                else:
                    assert "several" in reason_of(records[1])


def in_session(gateway, name, task="Hi"):
    return ChatAgent(gateway, task, f"/sessions/{name}{CHAT}")


async def leave_in_mid_stream(gateway, agent):
    """Close a stream after its first tokens, and wait for its record."""
    for sim in gateway.engines:
        sim.fault(cut="stall", after_chunks=12)
    count = len(await gateway.records(0))
    body = {"model": MODEL, "messages": agent.messages, "stream": True}
    body["vllm_xargs"] = {"script": "Go north. " * 20}
    url = gateway.url + agent._path
    async with httpx.AsyncClient() as http, http.stream("POST", url, json=body) as reply:
        async for line in reply.aiter_lines():
            if "north" in line:
                break
    await gateway.records(count + 1)


@pytest.mark.parametrize("how", ["trims its reply", "closes its stream"])
async def test_a_rollout_never_gets_the_reply_of_another_that_reads_alike(tmp_path, how):
    async with exact(tmp_path, 1) as gateway:
        one, other = in_session(gateway, "one"), in_session(gateway, "other")
        await one.turn("<think>my own idea</think>Go north.")
        await one.records()
        if how == "trims its reply":
            await other.turn("<think>something else</think>Go north. That is best.")
        else:
            await leave_in_mid_stream(gateway, other)
        other.messages = [user("Hi"), {"role": "assistant", "content": "Go north."}, user("And?")]
        record = await gateway.record_of(await other.turn("Done."))
    assert "my own idea" not in TOKENIZER.decode(record["prompt_token_ids"])
    assert "edited" in reason_of(record)
    assert len(episodes_in(gateway.log, "--session", "one")) == 1


async def test_a_session_keeps_its_episode_when_another_goes_on_from_its_end(tmp_path):
    async with exact(tmp_path, 1) as gateway:
        parent, child = in_session(gateway, "parent"), in_session(gateway, "child")
        await parent.turn(SPLIT)
        child.messages = parent.messages
        await child.turn(SPLIT)
        assert_one_sequence([*await parent.records(), *await child.records()])
    turns = {each["session"]: len(each["records"]) for each in episodes_in(gateway.log)}
    assert turns == {"parent": 1, "child": 2}
    assert "fits these options" in run("episodes", "--log", gateway.log, "--session", "x").stderr


@pytest.mark.parametrize("how", ["truncate_prompt_tokens", "stream was closed"])
async def test_an_episode_whose_last_turn_is_in_no_sequence_is_reported(tmp_path, how):
    async with exact(tmp_path, 1) as gateway:
        agent = in_session(gateway, "e1")
        await agent.turn(SPLIT)
        await agent.records()
        if how == "stream was closed":
            await leave_in_mid_stream(gateway, agent)
        else:
            await gateway.record_of(await agent.fork().turn(SPLIT, truncate_prompt_tokens=500))
        result = run("episodes", "--log", gateway.log)
        assert (result.stdout, how in result.stderr, "e1" in result.stderr) == ("", True, True)
        await agent.turn(SPLIT)  # The agent tries that turn again.
        await agent.records()
    assert [len(episode["records"]) for episode in episodes_in(gateway.log)] == [2]


async def test_an_episode_that_was_aborted_in_the_queue_is_reported(tmp_path):
    async with exact(tmp_path, 1, ["--sim-control"], {"control": True}) as gateway:
        agent = in_session(gateway, "e1")
        await agent.turn(SPLIT)
        await order(gateway, "pause")
        waiting = asyncio.create_task(agent.turn(SPLIT))
        async with asyncio.timeout(30):
            while not (await asyncio.wait([waiting], timeout=0.05))[0]:
                await order(gateway, "pause", mode="abort", abort_queued=True)
        await agent.records()
    result = run("episodes", "--log", gateway.log)
    assert (result.stdout, "was aborted" in result.stderr) == ("", True)


async def test_rollouts_with_the_very_same_ids_each_give_one_episode(tmp_path):
    async with exact(tmp_path) as gateway:
        agents = [ChatAgent(gateway, "Hi") for _ in range(3)]
        for _ in range(2):
            for agent in agents:
                await agent.turn(SPLIT)
        await gateway.records(6)
    assert [len(episode["records"]) for episode in episodes_in(gateway.log)] == [2, 2, 2]


@pytest.mark.parametrize("asked_before", [False, True])
async def test_a_turn_is_exact_only_if_the_engine_confirms_it(tmp_path, asked_before):
    async with exact(tmp_path, 1) as gateway:
        agent = ChatAgent(gateway, "Hi")
        for _ in range(1 + asked_before):
            await agent.turn(SPLIT)
        gateway.engines[0].inference.quirks.ignores_prompt_ids = True
        record = await gateway.record_of(await agent.turn(SPLIT))
    assert ("did not use" if asked_before else "--enable-prompt-token-ids") in reason_of(record)
    assert (record["turn"]["follows"], "turn_drift" in record["warnings"]) == (None, True)


@pytest.mark.parametrize(
    ("path", "body", "reason"),
    [
        ("/v1/messages", {"messages": [user("Hi")], "max_tokens": 4}, "only chats"),
        ("/v1/completions", {"prompt": "Hi"}, "only chats"),
        (CHAT, {"messages": [user("Hi")], "echo": True}, "`echo`"),
    ],
)
async def test_the_record_says_where_a_turn_cannot_be_exact(tmp_path, path, body, reason):
    async with exact(tmp_path, 1) as gateway:
        record = await gateway.record_of(await gateway.post(path, body))
    assert (record["status"], record["turn"]) == (200, None)
    assert reason in reason_of(record)
    assert "No episode" in run("episodes", "--log", gateway.log).stderr


@pytest.mark.parametrize("stream", [False, True])
async def test_responses_are_exact_too(tmp_path, stream):
    tools = [{"type": "function", **TOOLS[0]["function"]}]
    async with exact(tmp_path) as gateway:
        items, records = "Is it raining?", []
        for script in (THINKS, "<think>ask</think>So " + CALLS, SPLIT, "Done."):
            body = {
                "input": items,
                "tools": tools,
                "stream": stream,
                "vllm_xargs": {"script": script},
            }
            reply = await gateway.post("/v1/responses", body)
            output = (events_of(reply.text)[-1]["response"] if stream else reply.json())["output"]
            calls = [item["call_id"] for item in output if item["type"] == "function_call"]
            results = [
                {"type": "function_call_output", "call_id": id_, "output": "Rain"} for id_ in calls
            ]
            items = [user(items)] if isinstance(items, str) else items
            items = [*items, *output, *(results or [user("And?")])]
            records.append(await gateway.record_of(reply))
    assert_one_sequence(records)
    assert added(*records[1:3]) == "\n<|start|>tool\nRain<|end|>\n<|start|>assistant\n"
    assert [episode["token_ids"] for episode in episodes_in(gateway.log)] == [
        sequence_of(records[-1])
    ]


@pytest.mark.parametrize(
    ("path", "role", "moves", "is_exact"),
    [
        (CHAT, "system", False, True),
        (CHAT, "developer", True, False),
        (RESPONSES, "developer", True, True),  # The gateway keeps it in its place there.
    ],
)
async def test_the_model_sees_a_new_instruction(tmp_path, path, role, moves, is_exact):
    async with exact(tmp_path, 1, ("--chat-template", SYSTEM_FIRST) if moves else ()) as gateway:
        name, script = "messages" if path == CHAT else "input", {"vllm_xargs": {"script": "Yes."}}
        await gateway.post(path, {name: [user("Is it?")], **script})
        new = [{"role": "assistant", "content": "Yes."}, user("Why?")]
        new.append({"role": role, "content": "Be brief."})
        reply = await gateway.post(path, {name: [user("Is it?"), *new], **script})
        record = await gateway.record_of(reply)
    assert "Be brief." in TOKENIZER.decode(record["prompt_token_ids"], False)
    assert bool(record["turn"]["follows"]) == is_exact
    assert is_exact or "in its place" in reason_of(record)


async def test_flex_work_and_a_canarys_sessions_are_exact(tmp_path):
    async with sim_engine(*PARSERS, model="a") as one, sim_engine(*PARSERS, model="b") as other:
        models = [
            {"name": "a", "urls": [one.url], "canary": {"model": "b", "share": 0.5}},
            {"name": "b", "urls": [other.url]},
        ]
        async with gateway_with(tmp_path, [it | {"exact_turns": True} for it in models]) as gateway:
            served_by = set()
            for number in range(6):
                fields = {"service_tier": "flex"} if number == 5 else {}
                agent = ChatAgent(
                    gateway, "Look.", f"/sessions/{number}{CHAT}", model="a", **fields
                )
                await agent.turn(SPLIT)
                await agent.turn(SPLIT)
                assert_one_sequence(records := await agent.records())
                served_by.add(records[-1]["model"])
    assert served_by == {"a", "b"}


@pytest.mark.parametrize("stream", [False, True])
async def test_a_sequence_goes_on_through_failovers(tmp_path, stream):
    async with exact(tmp_path) as gateway:
        agent = ChatAgent(gateway, "Hi", tools=TOOLS, stream=stream)
        reply = await agent.turn(SPLIT)
        for script in (THINKS, CALLS):
            for sim in gateway.engines:
                sim.fault(cut="abort", after_chunks=6)
            reply = await agent.turn(script)
        gateway.engine_of(reply).stop()
        await agent.turn("Done.")
        records = await agent.records()
    assert_one_sequence(records)
    assert all(record["attempts"] > 1 for record in records[1:3])
    for record, script in zip(records[1:3], (THINKS, CALLS), strict=True):
        assert TOKENIZER.decode(record["output_token_ids"][:-1]) == script
        assert len(record["output_logprobs"]) == len(record["output_token_ids"])


@pytest.mark.parametrize("spans", [True, False], ids=["engine gives spans", "older engine"])
@pytest.mark.parametrize("stream", [False, True])
async def test_each_token_has_the_version_that_sampled_it(tmp_path, stream, spans):
    flags = ("--sim-control", "--sim-speed", 1)
    async with exact(tmp_path, 1, flags, {"control": True}) as gateway:
        [sim] = gateway.engines
        sim.inference.quirks.ignores_return_weight_versions = not spans
        agent = ChatAgent(gateway, "Hi", stream=stream, reasoning_effort="none", ignore_eos=True)
        await agent.turn(max_tokens=3)
        running = asyncio.create_task(agent.turn(max_tokens=120, n=2, choice=1))
        await until(lambda: sim.driver.metrics._generated > 12)
        await order(gateway, "pause")
        [generation] = sim.inference.open_replies
        before = generation._wire.choices[1].output_tokens
        await order(gateway, "weights/reload", path=checkpoint(tmp_path, "v1"), version="v1")
        await order(gateway, "resume")
        await running
        await order(gateway, "pause")
        waiting = asyncio.create_task(agent.turn(max_tokens=2))  # It is rendered during the pause.
        await order(gateway, "weights/reload", path=checkpoint(tmp_path, "v2"), version="v2")
        await order(gateway, "resume")
        await waiting
        await agent.records()
    episode = max(episodes_in(gateway.log), key=lambda each: len(each["records"]))
    assert [bool(version) for version in episode["weights"]] == list(
        map(bool, episode["loss_mask"])
    )
    expected = ["default"] * (3 + before) + ["v1"] * (120 - before) + ["v2"] * 2
    assert [*filter(None, episode["weights"])] == expected


async def test_an_episode_that_the_log_does_not_hold_whole_is_reported(tmp_path):
    async with exact(tmp_path, 1) as gateway:
        agent = ChatAgent(gateway, "Hi")
        for _ in range(3):
            await agent.turn(SPLIT)
        one, two, three = await agent.records()
    sampled_out = two | {"warnings": ["sampled_out"], "prompt_token_ids": None}
    changed = two | {"output_token_ids": [5, *two["output_token_ids"][1:]]}
    log = tmp_path / "damaged.jsonl"
    for records, reason in (
        ([two, three], "no record of the turn before"),
        ([one, three], "no record of the turn before"),
        ([one, sampled_out, three], "token_log.sample"),
        ([one, changed, three], "does not start with"),
    ):
        log.write_text("".join(json.dumps(record) + "\n" for record in records))
        result = run("episodes", "--log", log)
        assert (result.stdout, reason in result.stderr) == ("", True)
        report = json.loads(run("episodes", "--log", log, "--json").stderr.splitlines()[-1])
        assert report["incomplete"]["record"] == three["id"]
    log.write_text("".join(json.dumps(record) + "\n" for record in (three, one, two)))
    assert episodes_in(log) == episodes_in(gateway.log, "--session", three["session"]) != []


async def test_the_store_is_private_and_a_damaged_one_costs_only_exactness(tmp_path):
    async with exact(tmp_path, 1) as gateway:
        agent, file = ChatAgent(gateway, "Hi"), tmp_path / "state" / store.FILE_NAME
        await agent.turn(SPLIT)
        for each in file.parent.glob(f"{store.FILE_NAME}*"):
            assert stat.S_IMODE(each.stat().st_mode) == 0o600
            each.unlink()
        (other := tmp_path / "other").write_text("This is not a database. " * 100)
        other.replace(file)
        assert "cannot be read" in reason_of(await gateway.record_of(await agent.turn(SPLIT)))
        file.unlink()
        for _ in range(2):
            await agent.turn(SPLIT)
        assert_one_sequence((await agent.records())[2:])


async def test_the_store_drops_whole_conversations_that_are_old_or_do_not_fit(
    tmp_path, monkeypatch
):
    turns = store.TurnStore(lambda: tmp_path, max_bytes=1 << 20)
    facts = store.ServedReply(
        turn="t", sequence="t", choice=0, digest=b"", ends_turn=True, call_ids=[], reasoning=[]
    )

    async def save(key, parent=None):
        await turns.save(
            parent, range(10_000), None, [store.NewReply(key=key, ids=[7], reply=facts)]
        )
        return (await turns.matches(key, None))[0]

    kept = await save(b"kept")
    for number in range(100):
        await save(b"%d" % number)
        assert len(await turns.continue_from(kept)) == 10_001
    assert await turns.matches(b"0", None) == []
    assert len(await turns.continue_from(await save(b"next", kept))) == 20_002
    with closing(sqlite3.connect(tmp_path / store.FILE_NAME)) as database:
        assert database.execute("PRAGMA page_count").fetchone()[0] * 4096 < 1.2 * (1 << 20)
    monkeypatch.setattr(store, "MAX_IDLE_S", 0)
    await turns.tidy()
    assert await turns.continue_from(kept) == []
    turns.close()


@pytest.mark.slow
async def test_turns_pass_between_relays_and_outlast_a_core_and_a_take_over(tmp_path):
    models = [
        {
            "name": MODEL,
            "engine": "sim",
            "replicas": 1,
            "exact_turns": True,
            "args": [*PARSERS, "--sim-speed", "inf"],
        }
    ]
    async with served(tmp_path, models, server={"workers": 2}) as gateway:
        agent = ChatAgent(gateway, "Hi", tools=TOOLS)
        await has_relays(gateway, 2)
        async with connections_to(gateway, 4) as clients:
            for number in range(8):
                agent.gateway = clients[number % 4]
                await agent.turn((THINKS, CALLS)[number % 2], stream=number % 3 == 0)
        agent.gateway = gateway
        [core] = await pids(gateway, "core")
        os.kill(core, signal.SIGKILL)
        await agent.turn(THINKS)
        await until_another_core(gateway, core)
        await agent.turn(THINKS)
        new = successor(tmp_path, gateway.config, "--take-over")
        try:
            await asyncio.to_thread(new.__enter__)
            await until(lambda: gateway.running.process.poll() == 0)
            await agent.turn(THINKS)
            records = await agent.records()
        finally:
            await asyncio.to_thread(new.__exit__, None, None, None)
    assert_one_sequence(records)
    assert len({record["id"].partition("-")[0] for record in records}) == 3


@pytest.mark.slow
async def test_the_example_runs(tmp_path):
    example = Path(__file__).parents[3] / "docs/examples/episodes.py"
    async with controlled(tmp_path, model={"exact_turns": True}) as gateway:
        command = [sys.executable, example, gateway.url, gateway.log, checkpoint(tmp_path, "a")]
        env = os.environ | {"PREFIXGATE_ADMIN_URL": gateway.admin_url}
        output = await asyncio.to_thread(subprocess.check_output, command, text=True, env=env)
    versions = ["default"] * 4 + ["step-1"] * 4
    assert [line.split()[:3] for line in output.splitlines()] == [
        [version, "sampled", "48"] for version in versions
    ]

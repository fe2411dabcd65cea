"""Sessions over HTTP: where their ids come from, and where they are shown."""

import pytest

from tests.support.gateway import COMPLETIONS, gateway_on_sims, user
from tests.support.waiting import until

HEADER = "x-prefixgate-session"

NAMED = [
    ({"session-id": "a", "thread-id": "a"}, {"prompt_cache_key": "z"}, "a"),
    ({"session-id": "a", "thread-id": "b"}, {}, "a/b"),
    ({"x-session-id": "ses_1", "x-session-affinity": "z"}, {}, "ses_1"),
    ({"x-session-affinity": "ses_2"}, {}, "ses_2"),
    ({"x-claude-code-session-id": "c"}, {}, "c"),
    ({"x-claude-code-session-id": "c", "x-claude-code-agent-id": "7"}, {}, "c/7"),
    ({"X-SMG-Routing-Key": "rollout-3"}, {}, "rollout-3"),
    ({}, {"prompt_cache_key": "p"}, "p"),
]


async def test_each_clients_name_for_its_session_is_the_id(tmp_path):
    async with gateway_on_sims(tmp_path) as gateway:
        for headers, fields, expected in NAMED:
            reply = await gateway.chat("Hi", headers, **fields)
            assert reply.headers[HEADER] == expected
            assert (await gateway.record_of(reply))["session"] == expected


@pytest.mark.parametrize("name", ["a\r\nSet-Cookie: x", "=1+1", "é" * 9, "x" * 5000, "\ud800"])
async def test_a_name_that_is_unsafe_or_long_becomes_a_hash(tmp_path, name):
    async with gateway_on_sims(tmp_path) as gateway:
        replies = [await gateway.chat(text, prompt_cache_key=name) for text in ("a", "b")]
    [id_] = {reply.headers[HEADER] for reply in replies}
    assert id_.startswith("h-")
    assert id_[2:].isalnum()


@pytest.mark.parametrize("hashing", ["string", "token"])
async def test_an_inferred_session_is_in_the_reply_the_log_and_the_admin_port(tmp_path, hashing):
    async with gateway_on_sims(tmp_path, 2, routing={"hashing": hashing}) as gateway:
        chats = {name: [{"role": "system", "content": "Help. " * 200}] for name in ("a", "b")}
        found = {name: set() for name in chats}
        for turn in range(3):
            for name, messages in chats.items():
                messages.append(user(f"{name} {turn}"))
                reply = await gateway.chat(messages, stream=turn == 1)
                messages.append({"role": "assistant", "content": "Yes."})
                found[name].add(reply.headers[HEADER])
        [first], [second] = found.values()
        assert first != second
        assert [record["session"] for record in await gateway.records(6)] == [first, second] * 3
        listed = await gateway.admin("GET", "/admin/requests", params={"session": first})
        assert [each["session"] for each in listed.json()["requests"]] == [first] * 3


async def test_a_new_session_waits_for_a_place_and_is_told_when_none_comes(tmp_path):
    routing = {"protect_sessions": True, "queue_timeout_s": 1, "hashing": "token"}
    flags = ("--sim-cache-tokens", 4000, "--sim-speed", 1, "--sim-prefill-speed", "inf")
    async with gateway_on_sims(tmp_path, flags=flags, routing=routing) as gateway:

        def turn(name, more=0):
            prompt = [ord(name)] * (1500 + more)
            return gateway.complete(prompt, {HEADER: name}, max_tokens=1)

        endless = {"prompt": "Go", "max_tokens": 2000, "ignore_eos": True}
        async with gateway.stream(COMPLETIONS, **endless):
            replies = [await turn(name) for name in "abcd"]
            assert [reply.status_code for reply in replies] == [200, 200, 200, 503]
            assert "the session keeps its turn" in replies[-1].text
            assert (await turn("a", more=50)).status_code == 200

        async def admitted():
            return (await turn("d")).is_success

        await until(admitted, 30)  # An idle fleet holds nobody back, though its cache is full.


async def test_a_forecast_is_never_above_its_prompt(tmp_path):
    """Until the first reply has ended, this text's tokens are overestimated."""
    async with gateway_on_sims(tmp_path, flags=("--sim-speed", 1)) as gateway:
        text = " mountain" * 1000
        async with gateway.stream(COMPLETIONS, prompt=text, max_tokens=2000, ignore_eos=True):
            record = await gateway.record_of(await gateway.complete(text))
    assert 0.9 < record["expected_cached_tokens"] / record["prompt_tokens"] < 1


async def test_our_own_header_comes_before_the_path(tmp_path):
    async with gateway_on_sims(tmp_path) as gateway:
        body = {"prompt": "Hi", "max_tokens": 1}
        reply = await gateway.post(f"/sessions/path{COMPLETIONS}", body, headers={HEADER: "header"})
        assert reply.headers[HEADER] == "header"

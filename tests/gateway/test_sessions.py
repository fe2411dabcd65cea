"""Sessions over HTTP: where their ids come from, and where they are shown."""

import pytest

from tests.support.gateway import gateway_on_sims, user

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

import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from xxhash import xxh3_64_intdigest

from prefixgate.routing.prompt.hashing import block_keys, chain, root_key, string_prefix
from prefixgate.routing.prompt.reading import UNREADABLE, Transcript, read_chat, read_completion

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(
                ["role", "content", "type", "text", "function", "tool_calls", "image_url", "name"]
            ),
            inner,
        )
    ),
    max_leaves=12,
)


def chat(*messages, **fields):
    return read_chat({"messages": list(messages), **fields})[0]


def said(content, role="user"):
    return {"role": role, "content": content}


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


@given(st.binary(max_size=200), st.integers(1, 40), st.integers(0, 2**64 - 1))
def test_each_key_is_the_hash_of_its_chunk_seeded_with_the_last(data, width, parent):
    expected, key = [], parent
    for start in range(0, len(data) - width + 1, width):
        expected.append(key := xxh3_64_intdigest(data[start : start + width], key))
    assert chain(data, width, parent) == expected


def test_a_chain_of_blocks_can_be_continued_from_any_key():
    ids = list(range(64))
    keys = block_keys(ids, 16, 7)
    assert block_keys(ids[32:], 16, keys[1]) == keys[2:]


def test_model_salt_and_options_each_start_another_chain():
    roots = [root_key("a"), root_key("b"), root_key("a", "b"), root_key("ab"), root_key("b", "a")]
    keys = {
        string_prefix(b"x" * 16, 16, r, options).keys[:8] for r in roots for options in (b"", b"o")
    }
    assert len(keys) == 10


def test_spelling_does_not_change_a_prompt():
    spellings = [
        '{"role":"user","content":"né"}',
        '{ "content": "n\\u00e9", "role": "user", "name": null }',
        '{"role":"user","content":[{"text":"né","type":"text","cache_control":{}}]}',
    ]
    assert len({chat(json.loads(spelling)).text for spelling in spellings}) == 1


def test_a_later_turn_extends_the_text_and_tools_come_first():
    tools = [{"type": "function", "function": {"name": "look", "parameters": {"b": 1, "a": 2}}}]
    first = chat(said("sys", "system"), said("one"), tools=tools).text
    assert chat(said("sys", "system"), said("one"), said("two"), tools=tools).text.startswith(first)
    assert first.index(b'{"b":1,"a":2}') < first.index(b"sys")


def test_roles_tool_calls_and_images_tell_prompts_apart():
    def call(arguments):
        calls = [{"id": "1", "function": {"name": "f", "arguments": arguments}}]
        return {"role": "assistant", "content": None, "tool_calls": calls}

    messages = [said("a"), said("a", "assistant"), call("{}"), call("[]")]
    messages += [said([image("data:,1")]), said([image("data:,2")])]
    assert len({chat(message).text for message in messages}) == len(messages)


def test_only_options_that_change_the_start_of_the_rendering_count():
    plain = chat(said("a"))
    assert chat(said("a"), temperature=0, add_generation_prompt=False) == plain
    assert chat(said("a"), chat_template_kwargs={"a": 1, "b": 2}).options != plain.options
    assert chat(said("a"), chat_template_kwargs={"a": 1, "b": 2}) == chat(
        said("a"), chat_template_kwargs={"b": 2, "a": 1}
    )


def test_a_billing_line_that_changes_per_request_is_left_out():
    def system(tag):
        return said(
            [{"type": "text", "text": f"x-anthropic-billing-header: {tag}\nBe kind"}], "system"
        )

    assert chat(system(1)) == chat(system(2)) == chat(said("Be kind", "system"))


@pytest.mark.parametrize("prompt", [None, 3, [], [1, "a"], [True], {"a": 1}])
def test_what_is_no_prompt_is_unreadable(prompt):
    assert read_completion({"prompt": prompt}) == [UNREADABLE]


@given(JSON, JSON, JSON)
def test_any_json_reads_as_bytes_or_ids(messages, tools, options):
    fields = {
        "messages": messages,
        "prompt": messages,
        "tools": tools,
        "chat_template_kwargs": options,
    }
    prompts = read_chat(fields) + read_completion(fields)
    assert len(prompts) >= 2
    assert all(isinstance(prompt.text, bytes) for prompt in prompts)


def test_messages_added_together_read_as_they_do_one_by_one():
    rng = random.Random(1)
    odd = [
        *("text", ["role", "content"], None, {"role": 1, "content": "a"}, {"role": "user", "a": 1}),
        {"role": "user", "content": [{"type": "text", "text": "a"}]},
        {"role": "user", "content": "a", "name": "b"},
        {"role": "system", "content": "x-anthropic-billing-header: 1\na"},
    ]
    plain = [{"role": "user", "content": "é"}, {"content": "", "role": "system"}]
    for _ in range(300):
        messages = rng.choices(plain * 12 + odd, k=rng.randrange(5))
        together, singly = Transcript(), Transcript()
        together.add_messages(messages)
        for message in messages:
            singly.add_message(message)
        assert together.encode() == singly.encode()

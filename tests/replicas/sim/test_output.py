import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefixgate.routing.prompt.tokenizer import Tokenizer
from tests.support.sim import BOS_ID, EOS_ID, TOKENIZER, TOOLS, sim_process
from tests.support.sim_client import CHAT, COMPLETIONS, EngineClient, entries, user

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {"properties": {"city": {"type": "string"}, "days": {"type": "integer"}}},
    },
}


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.from_folder(TOKENIZER)


@pytest.fixture(scope="module")
def engine():
    with sim_process(*TOOLS, "--lora-modules", "poet=/x") as sim, EngineClient(sim.url) as client:
        yield client


@pytest.fixture(scope="module")
def tokens_only():
    with sim_process("--tokens-only") as sim, EngineClient(sim.url) as client:
        yield client


def picture(data, before="", after=""):
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
    return [{"role": "system", "content": before}, user([image, {"type": "text", "text": after}])]


@given(text=st.text())
def test_the_tokenizer_round_trips_any_text(tokenizer, text):
    assert tokenizer.decode(tokenizer.encode(text, False)) == text


def test_the_tokenizer_is_like_a_real_one(tokenizer):
    prose = "Each morning the people of the village walk down to the harbor and wait for the boats."
    assert 3 <= len(prose) / len(tokenizer.encode(prose, False)) <= 5
    assert len(tokenizer.encode("🦊", False)) > 1
    assert tokenizer.encode("", True) == [BOS_ID]
    assert sum(file.stat().st_size for file in Path(TOKENIZER).iterdir()) < 150_000


def test_the_template_writes_tools_calls_and_its_argument(engine):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a":1}'}}
    messages = [user("Hi"), {"role": "assistant", "content": None, "tool_calls": [call]}]
    ids = engine.tokenize(messages=messages, tools=[WEATHER], chat_template_kwargs={"tone": "dry"})
    text = engine.whole("/detokenize", tokens=ids)["prompt"]
    assert text.startswith('<|bos|><|start|>tools\n{"type": "function"')
    assert text.endswith(
        "<|start|>tone\ndry<|end|>\n<|start|>user\nHi<|end|>\n<|start|>assistant\n"
        '<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call><|end|>\n<|start|>assistant\n'
    )


def test_a_reply_ends_by_itself_unless_told_not_to(engine):
    choice = engine.choice(max_tokens=1000)
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", None)
    assert (choice["token_ids"][-1], choice["text"][-1]) == (EOS_ID, ".")
    assert 200 < len(choice["token_ids"]) < 300
    assert len(engine.choice(max_tokens=1000, min_tokens=400)["token_ids"]) > 400
    assert len(engine.choice(max_tokens=1000, ignore_eos=True)["token_ids"]) == 1000


def test_an_emoji_comes_in_several_chunks(engine):
    texts = [entry["text"] for entry in entries(engine.complete_stream(max_tokens=200))]
    first = next(i for i, text in enumerate(texts) if not text.isascii())
    assert (texts[first - 3 : first], len(texts[first])) == ([""] * 3, 1)
    assert "\ufffd" not in "".join(texts)


def test_another_replica_goes_on_from_any_token(engine, tokens_only):
    whole = engine.choice(max_tokens=1000)
    prompt, output = whole["prompt_token_ids"], whole["token_ids"]
    for cut in range(0, len(output), 3):
        rest = tokens_only.choice(prompt + output[:cut], max_tokens=1000)
        assert (rest["token_ids"], rest["text"]) == (output[cut:], "")


def test_resumed_text_is_exact_but_for_the_leak_inside_a_character(engine, tokenizer):
    whole = engine.choice("Secret", max_tokens=80)
    prompt, output, leaks = whole["prompt_token_ids"], whole["token_ids"], 0
    for cut in range(1, 76):
        head = tokenizer.decode(output[:cut])
        rest = engine.choice(prompt + output[:cut], max_tokens=80 - cut)["text"]
        if head.endswith("\ufffd"):
            leaks += 1
            assert rest == "Secret" + whole["text"]
        else:
            assert head + rest == whole["text"]
    assert leaks


def test_choices_differ_and_the_first_is_the_greedy_one(engine):
    texts = [c["text"] for c in engine.complete(n=3, temperature=1, max_tokens=9)["choices"]]
    assert (len(set(texts)), texts[0]) == (3, engine.choice(max_tokens=9)["text"])


def test_its_own_answer_is_a_hit_in_the_next_turn(engine):
    first = engine.chat([user("Tell me more")], max_tokens=None)
    answer = {"role": "assistant", "content": first["choices"][0]["message"]["content"]}
    usage = engine.chat([user("Tell me more"), answer, user("Why?")])["usage"]
    expected = (first["usage"]["total_tokens"] - 1) // 16 * 16
    assert usage["prompt_tokens_details"]["cached_tokens"] == expected


def test_it_calls_a_tool_and_answers_the_result_in_words(engine):
    [choice] = engine.chat(tools=[WEATHER], max_tokens=None)["choices"]
    [call] = choice["message"]["tool_calls"]
    assert (choice["finish_reason"], call["function"]["name"]) == ("tool_calls", "weather")
    assert json.loads(call["function"]["arguments"]) == {"city": "simulated", "days": 1}
    assert entries(engine.chat_stream(tools=[WEATHER], max_tokens=None))[-1]["finish_reason"] == (
        "tool_calls"
    )
    result = {"role": "tool", "tool_call_id": call["id"], "content": "rain"}
    [choice] = engine.chat([user("Hi"), choice["message"], result], tools=[WEATHER])["choices"]
    assert "tool_calls" not in choice["message"]


def test_a_tool_call_that_is_cut_short_is_plain_text(engine):
    [choice] = engine.chat(tools=[WEATHER], max_tokens=9)["choices"]
    assert choice["message"]["content"].startswith("<tool_call>")
    assert choice["finish_reason"] == "length"


def test_another_image_has_the_same_ids_but_hits_only_up_to_it(engine):
    def ask(data):
        reply = engine.chat(picture(data, "word " * 40, "more " * 40), return_token_ids=True)
        return reply["prompt_token_ids"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    (ids, _), (other_ids, other), (_, same) = ask("AAAA"), ask("BBBB"), ask("AAAA")
    rendered = engine.whole(f"{CHAT}/render", messages=picture("AAAA", "word " * 40, "more " * 40))
    [run] = rendered["features"]["mm_placeholders"]["image"]
    assert ids == other_ids == rendered["token_ids"]
    assert len(set(ids[run["offset"] :][: run["length"]])) == 1
    assert (other, same) == (run["offset"] // 16 * 16, (len(ids) - 1) // 16 * 16)


def test_an_adapter_has_its_own_prefixes(engine):
    ids = [77] * 33
    hits = [engine.cached(ids, **who) for who in ({}, {"model": "poet"}, {"cache_salt": "poet"})]
    assert (hits, engine.cached(ids, model="poet")) == ([0, 0, 0], 32)
    assert engine.complete(model="poet")["model"] == "poet"
    cards = engine.get("/v1/models").json()["data"]
    assert [(c["id"], c["parent"]) for c in cards] == [("sim-model", None), ("poet", "sim-model")]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": [user("Hi")]}),
        (COMPLETIONS, {"prompt": "Hi"}),
        (COMPLETIONS, {"prompt": [9], "logprobs": 1}),
        ("/tokenize", {"prompt": "Hi"}),
        ("/detokenize", {"tokens": [9]}),
    ],
)
def test_with_no_tokenizer_whatever_needs_one_is_refused(tokens_only, path, body):
    response = tokens_only.send_json(path, body)
    assert response.status_code == 400
    assert "tokenizer" in response.json()["error"]["message"]


values = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 30) | st.sampled_from(["", "a", "\ud83e", "tool"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["role", "content", "function", "name", "type"]), inner)
    ),
    max_leaves=5,
)
FIELDS = (
    "messages prompt model n stop stop_token_ids echo logprobs top_logprobs prompt_logprobs tools "
    "tool_choice min_tokens truncate_prompt_tokens request_id add_generation_prompt cache_salt"
)


@given(fields=st.dictionaries(st.sampled_from(FIELDS.split()), values, min_size=1, max_size=2))
def test_any_body_gets_an_answer_or_a_client_error(engine, fields):
    body = {"messages": [user("Hi")], "prompt": "Hi", "max_tokens": 2, **fields}
    for path in (CHAT, COMPLETIONS, f"{CHAT}/render", "/tokenize"):
        assert engine.send_json(path, body).status_code in (200, 400, 404)

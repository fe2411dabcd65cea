import pytest

from tests.support.sim_client import CHAT, COMPLETIONS, entries, keys, user

BOS = 1
TOOL = {"type": "function", "function": {"name": "weather"}}
RENDERED = (
    "request_id token_ids token_offsets features content_parts sampling_params model "
    "reasoning_ended reasoning_parser_kwargs return_token_ids output_mode stream stream_options "
    "cache_salt priority kv_transfer_params ec_transfer_params"
)


def chat_ids(engine, messages=None, **body):
    return engine.chat(messages, max_tokens=1, return_token_ids=True, **body)["prompt_token_ids"]


def prompt_ids(engine, prompt, **body):
    return engine.choice(prompt, max_tokens=1, **body)["prompt_token_ids"]


def test_completions_add_a_bos_to_text_alone(engine):
    bare = prompt_ids(engine, "One", add_special_tokens=False)
    assert prompt_ids(engine, "One") == [BOS, *bare]
    assert prompt_ids(engine, bare) == bare


def test_templated_text_gets_a_second_bos(engine):
    ids = chat_ids(engine)
    assert ids[0] == BOS != ids[1]
    text = engine.whole("/detokenize", tokens=ids)["prompt"]
    assert prompt_ids(engine, text) == chat_ids(engine, add_special_tokens=True) == [BOS, *ids]


def test_truncation(engine):
    ids = list(range(20, 30))
    assert prompt_ids(engine, ids, truncate_prompt_tokens=4) == ids[-4:]
    assert prompt_ids(engine, ids, truncate_prompt_tokens=4, truncation_side="right") == ids[:4]
    assert chat_ids(engine, truncate_prompt_tokens=4) == chat_ids(engine)[-4:]


def test_chat_takes_ids_in_place_of_its_messages_unless_it_echoes(engine):
    sent = {"kv_transfer_params": {"prompt_token_ids": [11, 12, 13]}}
    assert chat_ids(engine, **sent) == [11, 12, 13]
    assert chat_ids(engine, echo=True, **sent) == chat_ids(engine)


def test_a_reply_goes_on_from_its_ids(engine):
    whole = engine.choice(max_tokens=4)
    head = engine.choice(max_tokens=2)
    rest = engine.choice(head["prompt_token_ids"] + head["token_ids"], max_tokens=2)
    assert head["token_ids"] + rest["token_ids"] == whole["token_ids"]
    assert head["text"] + rest["text"] == whole["text"]


def test_a_prompt_that_ends_inside_a_character_leaks(engine):
    ids = engine.tokenize(prompt="A secret 🦊")[:-1]
    assert engine.whole("/detokenize", tokens=ids)["prompt"].endswith("\ufffd")
    first = next(entry["text"] for entry in entries(engine.complete_stream(ids)) if entry["text"])
    assert first.startswith("A secret ")


@pytest.mark.parametrize(
    "body", [{}, {"add_generation_prompt": False}, {"tools": [TOOL], "tool_choice": "none"}]
)
def test_rendering_a_chat_gives_the_ids_of_the_real_route(engine, body):
    rendered = engine.whole(f"{CHAT}/render", messages=[user("Hi")], **body)
    assert keys(rendered) == RENDERED
    assert rendered["token_ids"] == chat_ids(engine, **body)
    assert (rendered["token_ids"] == chat_ids(engine)) == (not body)


def test_rendering_completions_gives_a_list(engine):
    rendered = engine.whole(f"{COMPLETIONS}/render", prompt=["One", "Two"], cache_salt="red")
    assert [keys(each) for each in rendered] == [RENDERED] * 2
    assert [each["token_ids"] for each in rendered] == [
        prompt_ids(engine, p) for p in ("One", "Two")
    ]
    assert rendered[0]["cache_salt"] == "red"


def test_output_is_capped_silently_at_the_context(engine):
    [rendered] = engine.whole(f"{COMPLETIONS}/render", prompt=[20] * 4090, max_tokens=100)
    assert rendered["sampling_params"]["max_tokens"] == 6


def test_tokenize_and_detokenize(engine):
    text = "Né 雪 🦊\n  x"
    reply = engine.whole("/tokenize", prompt=text, return_token_strs=True)
    assert keys(reply) == "count max_model_len tokens token_strs"
    assert reply["count"] == len(reply["tokens"]) == len(reply["token_strs"])
    assert reply["max_model_len"] == 4096
    assert engine.whole("/detokenize", tokens=reply["tokens"][1:]) == {"prompt": text}
    assert engine.tokenize(messages=[user("Hi")], truncate_prompt_tokens=2) == chat_ids(engine)
    assert engine.tokenize(prompt="") == [BOS]

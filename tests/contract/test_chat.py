import json

from tests.support.sim_client import CHAT, entries, keys, user

HEAD = "id object created model choices"
USAGE = {"stream_options": {"include_usage": True}}
TIMINGS = "time_to_first_token_ms generation_time_ms queue_time_ms mean_itl_ms tokens_per_second"
PARAMETERS = {
    "type": "object",
    "properties": {"unit": {"type": "string", "enum": ["C"]}},
    "required": ["unit"],
    "additionalProperties": False,
}
CALL = {
    "tools": [
        {"type": "function", "function": {"name": "t", "parameters": PARAMETERS, "strict": True}}
    ],
    "tool_choice": {"type": "function", "function": {"name": "t"}},
    "parallel_tool_calls": False,
    "max_tokens": 60,
}


def test_a_whole_reply(engine, running):
    reply = engine.chat()
    assert keys(reply) == (
        f"{HEAD} service_tier system_fingerprint usage prompt_logprobs prompt_token_ids "
        "prompt_text kv_transfer_params ec_transfer_params metrics"
    )
    assert reply["id"].startswith("chatcmpl-")
    assert (reply["object"], reply["model"]) == ("chat.completion", running.model)
    assert reply["prompt_token_ids"] is None
    assert keys(reply["metrics"]) == f"{TIMINGS} speculative_decoding"
    [choice] = reply["choices"]
    assert (
        keys(choice) == "index message logprobs finish_reason stop_reason token_ids routed_experts"
    )
    assert (
        keys(choice["message"]) == "role content refusal annotations audio function_call reasoning"
    )
    assert (choice["finish_reason"], choice["token_ids"]) == ("length", None)


def test_usage_counts_the_ids(engine):
    reply = engine.chat(return_token_ids=True)
    usage, prompt = reply["usage"], len(reply["prompt_token_ids"])
    assert list(usage.items())[:3] == [
        ("prompt_tokens", prompt),
        ("total_tokens", prompt + 3),
        ("completion_tokens", len(reply["choices"][0]["token_ids"])),
    ]
    assert list(usage)[3:] == ["prompt_tokens_details", "completion_tokens_details"]
    details = usage["prompt_tokens_details"]
    assert keys(details) == "cached_tokens created_cache_tokens multimodal_tokens"


def test_a_stream(engine):
    role, first, *_, last = chunks = engine.chat_stream()
    assert keys(role) == f"{HEAD} prompt_token_ids prompt_text"
    assert (role["object"], role["prompt_token_ids"]) == ("chat.completion.chunk", None)
    assert keys(role["choices"][0]) == "index delta logprobs finish_reason"
    assert list(role["choices"][0]["delta"].items()) == [("role", "assistant"), ("content", "")]
    assert keys(first) == HEAD
    assert keys(first["choices"][0]) == "index delta logprobs finish_reason token_ids"
    assert keys(last) == f"{HEAD} system_fingerprint"
    assert keys(last["choices"][0]) == "index delta logprobs finish_reason stop_reason token_ids"
    assert len({(chunk["id"], chunk["created"]) for chunk in chunks}) == 1
    text = "".join(entry["delta"]["content"] for entry in entries(chunks))
    assert text == engine.chat()["choices"][0]["message"]["content"]


def test_a_stream_has_the_ids_of_the_whole_reply(engine):
    role, *chunks = engine.chat_stream(return_token_ids=True)
    whole = engine.chat(return_token_ids=True)
    assert role["prompt_token_ids"] == whole["prompt_token_ids"]
    ids = [id_ for entry in entries(chunks) for id_ in entry["token_ids"]]
    assert ids == whole["choices"][0]["token_ids"]


def test_the_usage_chunk_takes_the_fingerprint(engine):
    *_, finish, last = engine.chat_stream(**USAGE)
    assert keys(finish) == HEAD
    assert keys(last) == f"{HEAD} usage system_fingerprint metrics"
    assert last["choices"] == []
    assert (
        keys(last["usage"]) == "prompt_tokens total_tokens completion_tokens prompt_tokens_details"
    )
    assert keys(last["usage"]["prompt_tokens_details"]) == "cached_tokens created_cache_tokens"
    assert keys(last["metrics"]) == TIMINGS


def test_continuous_usage(engine):
    options = {"include_usage": True, "continuous_usage_stats": True}
    role, *_, finish, _ = engine.chat_stream(stream_options=options)
    assert keys(role) == f"{HEAD} usage prompt_token_ids prompt_text"
    assert keys(finish) == f"{HEAD} usage"
    counts = "prompt_tokens total_tokens completion_tokens completion_tokens_details"
    assert keys(role["usage"]) == keys(finish["usage"]) == counts
    assert [chunk["usage"]["completion_tokens"] for chunk in (role, finish)] == [0, 3]


def test_each_choice_has_a_role_chunk_with_the_prompt(engine):
    options = {"n": 2, "temperature": 1, "ignore_eos": True, "return_token_ids": True}
    one, two, *rest, last = engine.chat_stream(**options, **USAGE)
    assert [entry["index"] for entry in entries([one, two])] == [0, 1]
    assert one["prompt_token_ids"] == two["prompt_token_ids"]
    assert sorted(entry["index"] for entry in entries(rest) if entry["finish_reason"]) == [0, 1]
    assert last["usage"]["prompt_tokens"] == len(one["prompt_token_ids"])
    assert last["usage"]["completion_tokens"] == 6
    assert "metrics" not in last


def test_text_that_is_held_back_gives_empty_deltas_only_when_ids_are_asked_for(engine):
    _, *held, _ = entries(engine.chat_stream(stop="z" * 99, return_token_ids=True))
    assert held
    assert all(entry["delta"] == {} and entry["token_ids"] for entry in held)
    assert len(engine.chat_stream(stop="z" * 99)) == 2


def test_logprobs(engine):
    [choice] = engine.chat(logprobs=True, top_logprobs=2)["choices"]
    content = choice["logprobs"]["content"]
    assert "".join(entry["token"] for entry in content) == choice["message"]["content"]
    assert keys(content[0]) == "token logprob bytes top_logprobs"
    assert bytes(content[0]["bytes"]).decode() == content[0]["token"]
    assert [keys(rival) for rival in content[0]["top_logprobs"]] == ["token logprob bytes"] * 2


def test_echo_repeats_a_message_that_is_continued(engine):
    messages = [user("Hi"), {"role": "assistant", "content": "Well,"}]
    options = {"continue_final_message": True, "add_generation_prompt": False}
    plain, echoed = (engine.chat(messages, echo=echo, **options) for echo in (False, True))
    text = plain["choices"][0]["message"]["content"]
    assert echoed["choices"][0]["message"]["content"] == "Well," + text
    assert len(echoed["prompt_logprobs"]) == echoed["usage"]["prompt_tokens"]
    _, echo, *_ = engine.chat_stream(messages, echo=True, **options)
    assert keys(echo) == HEAD
    assert echo["choices"][0]["delta"] == {"content": "Well,"}


def test_a_tool_call(engine):
    [choice] = engine.chat(**CALL)["choices"]
    message = choice["message"]
    assert keys(message).endswith("function_call tool_calls reasoning")
    assert not message["content"]
    [call] = message["tool_calls"]
    assert (keys(call), keys(call["function"])) == ("id type function", "name arguments")
    assert json.loads(call["function"]["arguments"]) == {"unit": "C"}
    assert choice["finish_reason"] == "stop"


def test_a_streamed_tool_call(engine):
    _, *deltas = (entry["delta"] for entry in entries(engine.chat_stream(**CALL)))
    first, *rest = calls = [delta["tool_calls"][0] for delta in deltas if delta]
    assert {keys(delta) for delta in deltas if delta} == {"content tool_calls"}
    assert (keys(first), first["function"]["name"]) == ("id type index function", "t")
    assert {keys(call) for call in rest} == {"index function"}
    arguments = "".join(call["function"].get("arguments", "") for call in calls)
    assert json.loads(arguments) == {"unit": "C"}


def test_the_request_id_header_names_the_reply(engine):
    body = {"messages": [user("Hi")], "max_tokens": 1}
    assert (
        engine.post(CHAT, json=body, headers={"x-request-id": "a1"}).json()["id"] == "chatcmpl-a1"
    )

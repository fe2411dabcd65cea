import pytest

from tests.support.sim_client import entries, keys

HEAD = "id object created model choices"
ENTRY = "index text logprobs finish_reason stop_reason"


def test_a_whole_reply(engine):
    reply = engine.complete()
    assert keys(reply) == (
        f"{HEAD} service_tier system_fingerprint usage kv_transfer_params ec_transfer_params "
        "metrics"
    )
    assert (reply["id"][:5], reply["object"]) == ("cmpl-", "text_completion")
    assert reply["usage"]["prompt_tokens_details"]["created_cache_tokens"] is None
    [choice] = reply["choices"]
    assert keys(choice) == f"{ENTRY} token_ids prompt_logprobs prompt_token_ids routed_experts"
    assert (choice["token_ids"], choice["prompt_token_ids"]) == (None, None)


def test_a_stream(engine):
    first, *_, last = chunks = engine.complete_stream()
    assert (keys(first), keys(last)) == (HEAD, f"{HEAD} system_fingerprint")
    assert {keys(entry) for entry in entries(chunks)} == {f"{ENTRY} prompt_token_ids token_ids"}
    assert {(e["prompt_token_ids"], e["token_ids"]) for e in entries(chunks)} == {(None, None)}
    assert "".join(entry["text"] for entry in entries(chunks)) == engine.choice()["text"]


def test_a_stream_with_ids_and_usage(engine):
    *chunks, last = engine.complete_stream(
        return_token_ids=True, stream_options={"include_usage": True}
    )
    first, *rest = entries(chunks)
    whole = engine.choice()
    assert first["prompt_token_ids"] == whole["prompt_token_ids"]
    assert {entry["prompt_token_ids"] for entry in rest} == {None}
    assert [id_ for entry in entries(chunks) for id_ in entry["token_ids"]] == whole["token_ids"]
    assert keys(last) == f"{HEAD} usage system_fingerprint metrics"
    assert last["usage"]["prompt_tokens_details"] == {"cached_tokens": 0}


@pytest.mark.parametrize("prompts", [["One", "Two and"], [[11, 12], [21, 22, 23]]])
def test_several_prompts_with_several_choices(engine, prompts):
    options = {"n": 2, "temperature": 1, "ignore_eos": True, "max_tokens": 1}
    reply = engine.complete(prompts, return_token_ids=True, **options)
    one, two = (engine.tokenize(prompt=p) if isinstance(p, str) else p for p in prompts)
    assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2, 3]
    assert [choice["prompt_token_ids"] for choice in reply["choices"]] == [one, one, two, two]
    assert reply["usage"]["prompt_tokens"] == len(one) + len(two)
    assert (reply["usage"]["completion_tokens"], reply["metrics"]) == (4, None)


def test_the_default_length_is_16(engine):
    reply = engine.whole("/v1/completions", prompt="One", ignore_eos=True)
    assert reply["usage"]["completion_tokens"] == 16


def test_echo_is_lost_when_ids_are_asked_for(engine):
    text = engine.choice("Né 雪")["text"]
    assert engine.complete("Né 雪", echo=True)["choices"][0]["text"] == "Né 雪" + text
    assert engine.choice("Né 雪", echo=True)["text"] == text
    assert engine.complete("Né 雪", echo=True, max_tokens=0)["choices"][0]["text"] == "Né 雪"


def test_an_echoing_stream_has_the_prompt_ids_unasked(engine):
    first, *_ = entries(engine.complete_stream("One", echo=True))
    assert first["text"].startswith("One")
    assert (first["prompt_token_ids"], first["token_ids"]) == (engine.tokenize(prompt="One"), None)


def test_logprobs(engine):
    choice = engine.choice(logprobs=2)
    logprobs = choice["logprobs"]
    assert keys(logprobs) == "text_offset token_logprobs tokens top_logprobs"
    assert "".join(logprobs["tokens"]) == choice["text"]
    assert logprobs["text_offset"][:2] == [0, len(logprobs["tokens"][0])]
    assert [len(top) for top in logprobs["top_logprobs"]] == [2, 2, 2]
    streamed = entries(engine.complete_stream(logprobs=2))
    assert [at for e in streamed for at in e["logprobs"]["text_offset"]] == logprobs["text_offset"]


def test_logprobs_can_name_tokens_by_id(engine):
    choice = engine.choice(logprobs=0, return_tokens_as_token_ids=True)
    assert choice["logprobs"]["tokens"] == [f"token_id:{id_}" for id_ in choice["token_ids"]]


def test_echoed_logprobs_cover_the_prompt(engine):
    [choice] = engine.complete([11, 12], echo=True, logprobs=1)["choices"]
    assert [each is None for each in choice["logprobs"]["token_logprobs"]] == [True] + [False] * 4
    assert choice["prompt_logprobs"][0] is None
    assert keys(choice["prompt_logprobs"][1]["12"]) == "logprob rank decoded_token"


def test_a_stop_string_is_cut_out_but_its_ids_stay(engine):
    free = engine.choice("The", max_tokens=5, logprobs=0)
    tokens = free["logprobs"]["tokens"]
    stop = tokens[2][-1] + tokens[3]
    choice = engine.choice("The", max_tokens=5, stop=[stop])
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", stop)
    assert choice["text"] == "".join(tokens[:3])[:-1]
    assert choice["token_ids"] == free["token_ids"][:4]
    kept = engine.choice("The", max_tokens=5, stop=stop, include_stop_str_in_output=True)
    assert kept["text"] == "".join(tokens[:4])


def test_a_stop_id_is_listed_but_has_no_text(engine):
    free = engine.choice(logprobs=0)
    stop = free["token_ids"][1]
    choice = engine.choice(stop_token_ids=[stop])
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", stop)
    assert choice["token_ids"] == free["token_ids"][:2]
    assert choice["text"] == free["logprobs"]["tokens"][0]
    assert len(engine.choice(stop_token_ids=[stop], min_tokens=3)["token_ids"]) == 3

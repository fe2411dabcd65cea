import pytest

from tests.support.gateway import COMPLETIONS, events_of, gateway_on_sims, text_of
from tests.support.sim import BOS, BOS_ID, sim_engine
from tests.support.waiting import until

BARE = {"flags": ["--tokens-only"], "model": {"tokens_only": True}}
BODY = {"prompt": "Once upon a time", "max_tokens": 60, "temperature": 0}


@pytest.fixture
async def gateway(tmp_path):
    async with gateway_on_sims(tmp_path, **BARE) as gateway, sim_engine() as reference:
        gateway.reference = reference.url + COMPLETIONS
        yield gateway


def summary(reply):
    """By choice: the text, the ids, the logprobs' tokens, and how it ended. And the counts."""
    streamed = reply.headers["content-type"].startswith("text/event-stream")
    choices, counts = {}, None
    for chunk in events_of(reply.text) if streamed else [reply.json()]:
        if usage := chunk.get("usage"):
            counts = usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"]
        for part in chunk["choices"]:
            text, ids, tokens, _ = choices.get(part["index"], ("", [], [], None))
            choices[part["index"]] = (
                text + part["text"],
                ids + (part["token_ids"] or []),
                tokens + (part["logprobs"] or {}).get("tokens", []),
                (part["finish_reason"], part["stop_reason"]),
            )
    return choices, counts


@pytest.mark.parametrize(
    "delivery", [{}, {"stream": True}, {"stream": True, "stream_options": {"include_usage": True}}]
)
async def test_a_reply_equals_that_of_a_replica_with_a_tokenizer(gateway, delivery):
    text = text_of(await gateway.post(gateway.reference, BODY))
    stop = text[31:40]
    assert " " in stop.strip(), "the stop string should span tokens"
    for fields in (
        {},
        {"max_tokens": 2000},
        {"return_token_ids": True},
        {"prompt": [BOS_ID, 300, 301]},
        {"prompt": ["one", "two"], "n": 2, "temperature": 1, "seed": 3},
        {"echo": True},
        {"logprobs": 1, "max_tokens": 4},
        {"stop": stop, "return_token_ids": True},
        {"stop": ["never", stop], "include_stop_str_in_output": True},
        {"stop": stop, "prompt": [BODY["prompt"], "another"]},
        {"stop": "never"},
    ):
        body = {**BODY, **fields, **delivery}
        expected = summary(await gateway.post(gateway.reference, body))
        assert summary(await gateway.post(COMPLETIONS, body)) == expected, fields


@pytest.mark.parametrize("hashing", ["string", "token"])
async def test_the_engine_gets_ids_with_one_bos(tmp_path, hashing):
    async with gateway_on_sims(tmp_path, routing={"hashing": hashing}, **BARE) as gateway:
        record = await gateway.record_of(await gateway.complete(f"{BOS}hello"))
        sent = gateway.engines[0].requests[0].json["prompt"]
    assert sent == record["prompt_token_ids"]
    assert (sent.count(BOS_ID), record["warnings"]) == (1, ["double_bos_fixed"])


async def test_a_stop_string_ends_the_engines_work(gateway):
    stop = text_of(await gateway.post(gateway.reference, BODY))[10:16]
    sim = gateway.engines[0]
    sim.fault(cut="stall", after_chunks=30)
    reply = await gateway.post(COMPLETIONS, {**BODY, "stop": stop})
    await until(lambda: sim.requests[0].cancelled)
    record = await gateway.record_of(reply)
    assert (record["finish_reason"], record["stream"]) == ("stop", False)
    assert record["output_tokens"] == reply.json()["usage"]["completion_tokens"] < 30


async def test_what_needs_the_engines_tokenizer_is_refused_and_says_so(gateway):
    replies = [
        await gateway.chat("hi"),
        await gateway.complete("hi", bad_words=["x"]),
        await gateway.complete("hi", response_format={"type": "json_object"}),
    ]
    for reply, named in zip(replies, ["/v1/chat", "bad_words", "response_format"], strict=True):
        assert reply.status_code == 400
        assert named in reply.text
        assert "tokenizer" in reply.text
    assert (await gateway.complete("hi", stop=[3])).status_code == 400
    assert (await gateway.complete({"a": 1})).status_code == 400
    assert not gateway.engines[0].requests


async def test_with_no_tokenizer_at_all_only_ids_go_in_and_out(tmp_path):
    model = {"tokens_only": True, "tokenizer": "none"}
    async with gateway_on_sims(tmp_path, flags=["--tokens-only"], model=model) as gateway:
        choice = (await gateway.complete([1, 300])).json()["choices"][0]
        assert (choice["text"], len(choice["token_ids"])) == ("", 4)
        body = {"input_ids": [1, 300], "sampling_params": {"max_new_tokens": 4}}
        result = (await gateway.post("/generate", body)).json()
        assert (result["text"], result["output_ids"]) == ("", choice["token_ids"])
        for reply in (await gateway.complete("hi"), await gateway.complete([1], stop="x")):
            assert (reply.status_code, "tokenizer: none" in reply.text) == (400, True)


@pytest.mark.parametrize("tokenizer", ["sim", "none"])
async def test_an_id_outside_the_models_vocabulary_reaches_no_engine(tmp_path, tokenizer):
    (tmp_path / "config.json").write_text('{"text_config": {"vocab_size": 1000}}')
    model = {"tokens_only": True, "tokenizer": tokenizer, "source": str(tmp_path)}
    async with gateway_on_sims(tmp_path, flags=["--tokens-only"], model=model) as gateway:
        for prompt in ([1, 1000], [[1], [-1]]):
            reply = await gateway.complete(prompt)
            assert (reply.status_code, "out of vocabulary" in reply.text) == (400, True)
        assert not gateway.engines[0].requests
        assert (await gateway.complete([1, 999])).status_code == 200

import pytest

from tests.support.gateway import COMPLETIONS, events_of, gateway_on_sims
from tests.support.sim import BOS, BOS_ID
from tests.support.waiting import until

GREEDY = {"max_new_tokens": 24, "temperature": 0, "ignore_eos": True}
IDS = [BOS_ID, *range(300, 340)]


@pytest.fixture(params=["with a tokenizer", "tokens only"])
async def gateway(tmp_path, request):
    bare = request.param == "tokens only"
    options = {"flags": ["--tokens-only"] * bare, "model": {"tokens_only": bare}}
    async with gateway_on_sims(tmp_path, **options) as gateway:
        yield gateway


async def generate(gateway, params=None, **fields):
    body = {"sampling_params": {**GREEDY, **(params or {})}, **fields}
    return await gateway.http.post("/generate", json=body)


async def test_text_gives_what_a_completion_gives(gateway):
    result = (await generate(gateway, text="Once upon", return_token_ids=True)).json()
    body = {"prompt": "Once upon", "max_tokens": 24, "ignore_eos": True, "return_token_ids": True}
    choice = (await gateway.post(COMPLETIONS, body)).json()["choices"][0]
    assert result["text"] == choice["text"] != ""
    assert result["output_ids"] == choice["token_ids"]
    assert result["input_ids"] == choice["prompt_token_ids"]
    meta = result["meta_info"]
    assert meta["finish_reason"] == {"type": "length", "length": 24}
    assert (meta["prompt_tokens"], meta["completion_tokens"]) == (len(result["input_ids"]), 24)


async def test_ids_go_in_untouched_and_a_repeat_is_cached(gateway):
    doubled = [BOS_ID, *IDS]
    await generate(gateway, input_ids=doubled)
    reply = await generate(gateway, input_ids=doubled)
    assert gateway.engines[0].requests[-1].json["prompt"] == doubled
    assert "input_ids" not in reply.json()
    assert reply.json()["meta_info"]["cached_tokens"] == 32
    record = await gateway.record_of(reply)
    assert (record["route"], record["prompt_token_ids"]) == ("/generate", doubled)
    assert record["warnings"] == ["double_bos"]


async def test_a_batch_is_a_list_with_each_prompts_own_settings_bos_and_record(gateway):
    params = [{**GREEDY, "max_new_tokens": count} for count in (2, 5)]
    body = {"text": [f"{BOS}one", "two"], "sampling_params": params, "return_token_ids": True}
    results = (await gateway.http.post("/generate", json={**body, "rid": ["a", "b"]})).json()
    assert [len(result["output_ids"]) for result in results] == [2, 5]
    assert [result["meta_info"]["id"] for result in results] == ["a", "b"]
    assert [result["input_ids"].count(BOS_ID) for result in results] == [1, 1]
    records = sorted(await gateway.records(2), key=lambda record: record["prompt_index"])
    assert [r["prompt_token_ids"] for r in records] == [r["input_ids"] for r in results]
    assert isinstance((await generate(gateway, input_ids=[IDS])).json(), list)


async def test_a_stream_is_cumulative_unless_deltas_are_asked_for(gateway):
    whole = (await generate(gateway, input_ids=IDS)).json()
    reply = await generate(gateway, input_ids=IDS, stream=True)
    steps = events_of(reply.text)
    assert reply.text.endswith("data: [DONE]\n\n")
    assert len(steps) > 1
    assert all(whole["text"].startswith(step["text"]) for step in steps)
    assert (steps[-1]["text"], steps[-1]["output_ids"]) == (whole["text"], whole["output_ids"])
    assert [bool(step["meta_info"]["finish_reason"]) for step in steps[-2:]] == [False, True]
    assert steps[-1]["meta_info"]["cached_tokens"] == 32

    deltas = events_of((await generate(gateway, input_ids=IDS, stream=True, accumulate=False)).text)
    assert "".join(step["text"] for step in deltas) == whole["text"]
    assert [id_ for step in deltas for id_ in step["output_ids"]] == whole["output_ids"]


async def test_a_streamed_batch_numbers_every_choice(gateway):
    params = {"n": 2, "temperature": 1, "seed": 1}
    whole = (await generate(gateway, params, text=["a", "b"])).json()
    steps = events_of((await generate(gateway, params, text=["a", "b"], stream=True)).text)
    last = {step["index"]: step for step in steps}
    assert [last[index]["text"] for index in range(4)] == [result["text"] for result in whole]
    assert all(step["meta_info"]["finish_reason"] for step in last.values())


async def test_stops_say_what_matched(gateway):
    whole = (await generate(gateway, input_ids=IDS)).json()
    stop_id = whole["output_ids"][5]
    by_id = (await generate(gateway, {"stop_token_ids": [stop_id]}, input_ids=IDS)).json()
    assert by_id["meta_info"]["finish_reason"] == {"type": "stop", "matched": stop_id}
    assert by_id["output_ids"] == whole["output_ids"][: whole["output_ids"].index(stop_id) + 1]

    stop = whole["text"][20:29]
    by_text = (await generate(gateway, {"stop": stop}, input_ids=IDS)).json()
    assert by_text["meta_info"]["finish_reason"] == {"type": "stop", "matched": stop}
    assert by_text["text"] == whole["text"].partition(stop)[0]


async def test_logprobs_pair_each_value_with_its_id(gateway):
    result = (
        await generate(gateway, input_ids=IDS, return_logprob=True, top_logprobs_num=2)
    ).json()
    chosen, top = (result["meta_info"][f"output_{kind}_logprobs"] for kind in ("token", "top"))
    assert [id_ for _, id_, _ in chosen] == result["output_ids"]
    assert [step[0] for step in top] == chosen
    assert all(len(step) == 2 and step[0][0] >= step[1][0] for step in top)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"text": "a", "input_ids": [1]}, "input_ids"),
        ({}, "text"),
        ({"text": []}, "text"),
        ({"input_ids": [1, 2.5]}, "input_ids"),
        ({"input_ids": [1, -4]}, "-4"),
        ({"input_ids": [1, 999_999]}, "`input_ids`: Token id 999999"),
        ({"input_ids": [[1], [999_999]]}, "999999"),
        ({"input_ids": [1, 999_999], "stream": True}, "999999"),
        ({"text": "a", "image_data": "x"}, "image_data"),
        ({"text": "a", "stream": "yes"}, "stream"),
        ({"text": "a", "params": {"stop_regex": "x"}}, "stop_regex"),
        ({"text": "a", "params": {"max_new_tokens": -1}}, "max_new_tokens"),
        ({"text": ["a", "b"], "rid": ["only"]}, "rid"),
    ],
)
async def test_what_cannot_be_honoured_is_a_400_that_names_it(gateway, fields, named):
    reply = await generate(gateway, **fields)
    assert reply.status_code == 400
    assert named in reply.json()["error"]["message"]
    assert await gateway.in_flight() == 0


async def test_defaults_of_unused_features_are_accepted(gateway):
    reply = await generate(gateway, {"regex": None}, text="a", image_data=None, lora_path=[None])
    assert reply.status_code == 200


async def test_a_client_that_leaves_cancels_every_prompt(gateway):
    sim = gateway.engines[0]
    sim.fault(cut="stall", after_chunks=2, count=None)
    async with gateway.stream("/generate", text=["a", "b", "c"], sampling_params=GREEDY):
        await until(lambda: sim.in_flight == 3)
    await until(lambda: all(request.cancelled for request in sim.requests))
    assert [record["status"] for record in await gateway.records(3)] == [499] * 3


async def test_zero_new_tokens_only_scores_and_null_sets_no_limit(gateway):
    scored = (await generate(gateway, {"max_new_tokens": 0}, input_ids=IDS)).json()
    assert (scored["text"], scored["output_ids"]) == ("", [])
    assert scored["meta_info"]["finish_reason"] == {"type": "length", "length": 0}
    free = (await generate(gateway, {"max_new_tokens": None, "ignore_eos": False}, text="a")).json()
    assert free["meta_info"]["finish_reason"]["type"] == "stop"
    assert len(free["output_ids"]) > 128

"""A reply that was cut short never passes for a complete one."""

import asyncio
import json

import pytest

from prefixgate.gateway.batch.backlog import StoredLine
from prefixgate.gateway.batch.run import send
from prefixgate.gateway.routes import ROUTES
from tests.gateway.control.support import WEIGHTS, checkpoint, controlled, order
from tests.support.gateway import events_of, gateway_on_sims
from tests.support.waiting import until

RESPONSES = "/v1/responses"
ABORTED = "x-prefixgate-aborted"
STORY = {"input": "Tell a story.", "max_output_tokens": 5000}
ENDLESS = ("--sim-reply-tokens", 4000)


async def after_some_tokens(gateway, sending):
    task = asyncio.create_task(sending)
    await until(lambda: sum(sim.driver.metrics._generated for sim in gateway.engines) >= 8)
    return task


@pytest.mark.parametrize("stream", [False, True])
async def test_each_prompt_of_generate_has_its_own_ending_and_weights(tmp_path, stream):
    params = [{"max_new_tokens": count, "ignore_eos": True} for count in (1, 5000)]
    body = {"text": ["short", "long"], "sampling_params": params, "stream": stream}
    async with controlled(tmp_path, 1) as gateway:
        asking = await after_some_tokens(gateway, gateway.post("/generate", body))
        await order(gateway, "pause", mode="abort")
        reply = await asking
    items = {e["index"]: e for e in events_of(reply.text)} if stream else reply.json()
    short, long = items[0]["meta_info"], items[1]["meta_info"]
    assert (short["finish_reason"]["type"], long["finish_reason"]) == ("length", {"type": "abort"})
    assert short["weight_version"] == long["weight_version"] == reply.headers[WEIGHTS]
    assert ABORTED in (reply.text if stream else reply.headers)


async def test_a_list_across_an_update_names_the_weights_of_each_prompt(tmp_path):
    params = [{"max_new_tokens": count, "ignore_eos": True} for count in (1, 150)]
    body = {"text": ["short", "long"], "sampling_params": params}
    async with controlled(tmp_path, 1) as gateway:
        asking = await after_some_tokens(gateway, gateway.post("/generate", body))
        await order(gateway, "pause", mode="keep")
        await order(gateway, "weights/reload", path=checkpoint(tmp_path, "v1"), version="v1")
        await order(gateway, "resume")
        reply = await asking
    short, long = (item["meta_info"]["weight_version"] for item in reply.json())
    assert long == reply.headers[WEIGHTS] == f"{short},v1"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stop", [{}, {"stop": ["never written"]}])
async def test_a_response_that_a_pause_aborts_is_incomplete(tmp_path, stream, stop):
    async with controlled(tmp_path, 1, ENDLESS) as gateway:
        body = {**STORY, **stop, "stream": stream}
        asking = await after_some_tokens(gateway, gateway.post(RESPONSES, body))
        await order(gateway, "pause", mode="abort")
        reply = await asking
        record = await gateway.record_of(reply)
    response = events_of(reply.text)[-1]["response"] if stream else reply.json()
    assert (response["status"], response["output"][-1]["status"]) == ("incomplete", "incomplete")
    assert "completed" not in reply.text
    assert (record["finish_reason"], "aborted" in record["warnings"]) == ("abort", True)


async def test_a_response_with_stop_strings_is_retried_only_if_it_was_aborted(tmp_path):
    async with gateway_on_sims(tmp_path) as gateway:
        text = (await gateway.post(RESPONSES, STORY)).json()["output"][0]["content"][0]["text"]
        stop = text[200:215]
        stopped = await gateway.post(RESPONSES, {**STORY, "stop": [stop]})
        gateway.engine_of(stopped).fault(cut="abort", after_chunks=5)
        again = await gateway.post(RESPONSES, {**STORY, "stop": [stop]})
        attempts = [(await gateway.record_of(each))["attempts"] for each in (stopped, again)]
    assert again.json()["output"][0]["content"][0]["text"] == text.partition(stop)[0]
    assert attempts == [1, 2]


@pytest.mark.parametrize(
    ("path", "body"),
    [(RESPONSES, STORY), ("/v1/completions", {"prompt": "Once", "max_tokens": 5000})],
)
async def test_a_batch_does_not_keep_an_aborted_line_as_a_success(tmp_path, path, body):
    line = StoredLine(1, "a", "digest", ROUTES[path], json.dumps(body).encode())
    async with controlled(tmp_path, 1, ENDLESS) as gateway:
        sending = await after_some_tokens(gateway, send(gateway.gateway.handler, line, None))
        await order(gateway, "pause", mode="abort")
        _, _, failure = await sending
    assert failure.code == "aborted"

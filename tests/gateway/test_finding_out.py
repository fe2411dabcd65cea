"""A request is found by any id that its client saw, with what the client was told."""

import asyncio
import json

import pytest
from anthropic import AsyncAnthropic

from tests.gateway.records.records import run
from tests.support.gateway import CHAT, COMPLETIONS, events_of, gateway_on_sims, gateway_with, user
from tests.support.sim import MODEL, sim_engine
from tests.support.waiting import free_port, until

BODIES = {
    CHAT: {"messages": [user("Hi")], "max_tokens": 2},
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 2},
    "/v1/messages": {"messages": [user("Hi")], "max_tokens": 2},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 2},
}


async def on_log(gateway, *words):
    return (await asyncio.to_thread(run, *words, "--log", gateway.log)).stdout


def id_in(reply, stream):
    first = events_of(reply.text)[0] if stream else reply.json()
    return (first.get("message") or first.get("response") or first)["id"]


async def every_id_finds_its_record(gateway):
    known = []
    for path, body in BODIES.items():
        for stream in (False, True):
            reply = await gateway.post(path, body | {"stream": stream})
            known.append((id_in(reply, stream), await gateway.record_of(reply)))
    short = {"max_new_tokens": 2}
    reply = await gateway.post("/generate", {"text": "Hi", "rid": "mine", "sampling_params": short})
    known.append((reply.json()["meta_info"]["id"], await gateway.record_of(reply)))
    async with AsyncAnthropic(base_url=gateway.url, api_key="none") as client:
        create = client.messages.with_raw_response.create
        reply = await create(model=gateway.model, **BODIES["/v1/messages"])
    known.append((reply.request_id, await gateway.record_of(reply)))

    for name, record in known:
        assert json.loads(await on_log(gateway, "explain", name, "--json"))["id"] == record["id"]
        shown = await gateway.admin("GET", f"/admin/requests/{name}")
        assert shown.json()["id"] == record["id"]


async def test_every_id_that_a_client_sees_finds_its_record(tmp_path):
    async with gateway_on_sims(tmp_path) as gateway:
        await every_id_finds_its_record(gateway)


@pytest.mark.parametrize("fields", [{"temperature": -3}, {"model": "other"}])
async def test_a_record_keeps_what_its_client_was_told(tmp_path, fields):
    async with gateway_on_sims(tmp_path) as gateway:
        assert (await gateway.record_of(await gateway.chat("Hi")))["error"] is None
        reply = await gateway.chat("Hi", **fields)
        record, told = await gateway.record_of(reply), reply.json()["error"]["message"]
        shown = await on_log(gateway, "explain", record["id"])
        listed = await on_log(gateway, "failures")
    assert record["error"] == told
    assert (shown.count(told), "/render" in shown) == (1, False)
    assert listed.startswith("1 of 2 requests failed")
    assert f"{reply.status_code}: {told}" in listed


async def test_an_error_inside_a_stream_is_a_failure_and_a_retry_is_listed(tmp_path):
    async with gateway_on_sims(tmp_path, 2) as gateway:
        reply = await gateway.complete([10**8], stream=True)
        told = events_of(reply.text)[0]["error"]["message"]
        for engine in gateway.engines:
            engine.fault(cut="reset", after_chunks=2)
        assert (await gateway.chat("Hi", stream=True, max_tokens=9)).status_code == 200
        await gateway.records(2)
        listed = json.loads(await on_log(gateway, "failures", "--json"))
    assert [row["error"] for row in listed["newest"]] == [told]
    assert sum(cause["count"] for cause in listed["retried"]) == 2


async def test_ready_can_be_asked_of_one_model_or_of_any(tmp_path):
    async with sim_engine() as engine:
        models = [
            {"name": MODEL, "urls": [engine.url], "aliases": ["short"]},
            {"name": "down", "urls": [f"http://127.0.0.1:{free_port()}"]},
        ]
        async with gateway_with(tmp_path, models, wait=False) as gateway:

            async def status(query):
                return (await gateway.http.get(f"/ready?{query}")).status_code

            await until(lambda: gateway.gateway.models.by_name[MODEL].ready)
            expected = {
                **dict.fromkeys(["any=true", f"model={MODEL}", "model=short"], 200),
                **dict.fromkeys(["", "any=false", "model=down", "model=down&model=short"], 503),
                "model=other": 404,
            }
            assert {query: await status(query) for query in expected} == expected

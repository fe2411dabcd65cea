"""The routes of vLLM beyond the usual ones, on the main port."""

import asyncio

import pytest

from tests.gateway.control.support import controlled, order, under_way
from tests.support.gateway import CHAT, COMPLETIONS, events_of, gateway_on_sims, served, user
from tests.support.sim import MODEL
from tests.support.waiting import until

TOKENS, ABORT = "/inference/v1/generate", "/inference/v1/abort_requests"
SLOW = ("--sim-speed", 1)
KEYS = {"api_keys": [{"key": f"key-of-{name}", "name": name} for name in ("anna", "ben")]}
ANNA, BEN = ({"authorization": f"Bearer key-of-{name}"} for name in ("anna", "ben"))
ENDLESS = {"max_tokens": 20_000, "ignore_eos": True}
RENDERED = {
    CHAT: {"messages": [user("Hi")]},
    COMPLETIONS: {"prompt": "Hi"},
    "/v1/messages": {"messages": [user("Hi")], "max_tokens": 4},
    "/v1/responses": {"input": "Hi"},
}


def sampling(**fields):
    return {"token_ids": [1, 50, 60, 70], "sampling_params": fields}


async def test_each_render_route_answers_as_the_engine_does(tmp_path):
    async with gateway_on_sims(tmp_path) as gateway:
        for path, fields in RENDERED.items():
            body, headers = {"model": MODEL, **fields}, {"x-request-id": "same"}
            urls = (f"{base}{path}/render" for base in (gateway.url, gateway.engines[0].url))
            ours, theirs = [await gateway.http.post(u, json=body, headers=headers) for u in urls]
            assert (ours.status_code, ours.content) == (200, theirs.content)


async def test_the_routes_are_under_the_keys_and_the_guards(tmp_path):
    flags = ["--enable-tokenizer-info-endpoint"]
    async with gateway_on_sims(tmp_path, flags=flags, server=KEYS) as gateway:
        for path in (f"{CHAT}/render", "/invocations", ABORT, "/finish_session"):
            assert (await gateway.post(path, RENDERED[CHAT])).status_code == 401
        for path in ("/tokenizer_info", "/load"):
            assert (await gateway.http.get(path)).status_code == 401
            assert (await gateway.http.get(path, headers=ANNA)).status_code == 200
        for method in ("GET", "POST"):
            assert (await gateway.http.request(method, "/ping")).status_code == 200
        steering = {**RENDERED[CHAT], "kv_transfer_params": {"prompt_token_ids": [1]}}
        for path in (f"{CHAT}/render", "/invocations"):
            assert (await gateway.post(path, steering, headers=ANNA)).status_code == 400
        header = {"X-Amzn-SageMaker-Adapter-Identifier": "nobody's"}
        reply = await gateway.post("/invocations", RENDERED[CHAT], headers=ANNA | header)
        assert reply.status_code == 404
        gateway.engines[0].stop()
        await until(lambda: is_status(gateway, "/ping", 503))


async def is_status(gateway, path, status):
    return (await gateway.http.get(path)).status_code == status


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
async def test_an_invocation_is_served_and_logged_as_its_own_route(tmp_path, path):
    async with gateway_on_sims(tmp_path) as gateway:
        body = {**RENDERED[path], "max_tokens": 5}
        invoked, plain = [await gateway.post(each, body) for each in ("/invocations", path)]
        assert invoked.json()["choices"] == plain.json()["choices"]
        record = await gateway.record_of(invoked)
        assert (record["route"], record["output_tokens"]) == ("/invocations", 5)
        assert record["ids_from"] == "engine"


async def test_a_launched_replica_describes_its_tokenizer(tmp_path):
    async with served(tmp_path, [{"name": MODEL, "engine": "sim", "replicas": 1}]) as gateway:
        assert (await gateway.http.get("/tokenizer_info")).json()["eos_token"] == "<|end|>"


async def test_the_load_counts_what_runs_and_what_waits(tmp_path):
    async def load():
        return (await gateway.http.get("/load")).json()["server_load"]

    async with controlled(tmp_path, 1) as gateway:
        assert await load() == 0
        running = await under_way(gateway)
        await order(gateway, "pause")
        waiting = asyncio.create_task(gateway.complete("Hi"))
        await until(lambda: equals(load, 2))
        # Tokenising needs no running engine, and a trainer that gathers its rollouts does it.
        assert (await gateway.post("/detokenize", {"tokens": [50]})).status_code == 200
        await order(gateway, "resume")
        await asyncio.gather(running, waiting)
        assert await load() == 0


async def equals(read, wanted):
    return await read() == wanted


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "prefix"), [(CHAT, "chatcmpl-"), (COMPLETIONS, ""), (TOKENS, "generate-tokens-")]
)
async def test_a_caller_aborts_its_own_request_and_gets_the_output_so_far(
    tmp_path, path, prefix, stream
):
    body = sampling(**ENDLESS) if path == TOKENS else {**RENDERED[path], **ENDLESS}
    body |= {"stream": stream, "return_token_ids": True}
    async with gateway_on_sims(tmp_path, 2, SLOW, server=KEYS) as gateway:
        task = asyncio.create_task(gateway.post(path, body, headers=ANNA | {"x-request-id": "a"}))
        await until(lambda: sum(sim.driver.metrics._generated for sim in gateway.engines) > 3)
        ids = {"request_ids": [prefix + "a"]}
        assert (await gateway.post(ABORT, ids, headers=BEN)).status_code == 200
        assert await gateway.in_flight() == 1
        assert (await gateway.post(ABORT, ids, headers=ANNA)).status_code == 200
        reply = await task
        chunks = events_of(reply.text) if stream else [reply.json()]
        choices = [choice for chunk in chunks for choice in chunk["choices"]]
        assert choices[-1]["finish_reason"] == "abort"
        assert chunks[-1].get("output_mode") == chunks[0].get("output_mode")
        assert sum(len(choice.get("token_ids") or ()) for choice in choices) > 3
        assert "x-prefixgate-aborted" in (reply.text if stream else reply.headers)
        record = await gateway.record_of(reply)
        assert (record["warnings"], record["attempts"]) == (["aborted"], 1)
        await until(lambda: not any(sim.in_flight for sim in gateway.engines))


@pytest.mark.parametrize(("n", "status"), [(3, 200), (100_000, 409)])
async def test_a_queued_request_is_aborted_at_a_bounded_cost_whatever_its_n(tmp_path, n, status):
    async with controlled(tmp_path, 1) as gateway:
        await order(gateway, "pause")
        task = asyncio.create_task(gateway.complete("Hi", {"x-request-id": "a"}, n=n))
        await until(lambda: gateway.gateway.core.models[MODEL].waiting)
        await gateway.post(ABORT, {"request_ids": ["a"]})
        reply = await task
        assert reply.status_code == status
        assert len(reply.json().get("choices", ())) == (n if status == 200 else 0)


async def test_an_abort_spares_another_keys_request_of_the_same_id(tmp_path):
    async with gateway_on_sims(tmp_path, 1, SLOW, server=KEYS) as gateway:
        annas, bens = (
            asyncio.create_task(gateway.complete("Hi", key | {"x-request-id": "same"}, **ENDLESS))
            for key in (ANNA, BEN)
        )
        await until(lambda: gateway.engines[0].in_flight == 2)
        await gateway.post(ABORT, {"request_ids": ["same"]}, headers=ANNA)
        assert (await annas).json()["choices"][0]["finish_reason"] == "abort"
        await until(lambda: gateway.engines[0].in_flight == 1)
        so_far = gateway.engines[0].driver.metrics._generated
        await until(lambda: gateway.engines[0].driver.metrics._generated > so_far + 5)
        await gateway.post(ABORT, {"request_ids": ["same"]}, headers=BEN)
        assert (await bens).json()["choices"][0]["text"]
        assert len(gateway.engines[0].requests) == 2


async def test_a_key_with_all_its_requests_open_may_still_abort_them(tmp_path):
    keys = {"api_keys": [{"key": "key-of-anna", "name": "anna", "max_concurrent": 1}]}
    async with gateway_on_sims(tmp_path, 1, SLOW, server=keys) as gateway:
        task = asyncio.create_task(gateway.complete("Hi", ANNA | {"x-request-id": "a"}, **ENDLESS))
        await until(lambda: gateway.engines[0].in_flight)
        assert (await gateway.http.get("/load", headers=ANNA)).status_code == 429
        assert (await gateway.post(ABORT, {"request_ids": ["a"]}, headers=ANNA)).status_code == 200
        assert (await task).json()["choices"][0]["finish_reason"] == "abort"


@pytest.mark.parametrize("ids", [None, "a", [1], ["\ud800"]])
async def test_an_abort_needs_a_list_of_ids(tmp_path, ids):
    async with gateway_on_sims(tmp_path) as gateway:
        reply = await gateway.post(ABORT, {"request_ids": ids})
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, "request_ids")


async def test_a_path_can_name_the_session(tmp_path):
    async with gateway_on_sims(tmp_path) as gateway:
        reply = await gateway.post(f"/sessions/run%2F7{CHAT}", RENDERED[CHAT])
        assert reply.headers["x-prefixgate-session"] == "run/7"
        record = await gateway.record_of(reply)
        assert (record["session"], record["route"]) == ("run/7", CHAT)
        assert (await gateway.http.get("/sessions/7/v1/models")).json()["data"][0]["id"] == MODEL
        refused = await gateway.post("/sessions/7/v1/messages", {"model": "other"})
        assert refused.json()["type"] == "error"
        for path in ("/sessions/7", "/sessions//v1/models", "/sessions/7/pause"):
            assert (await gateway.http.get(path)).status_code == 404


def choices_in(reply):
    """Each choice of a stream, with the lists and the text of its chunks joined."""
    joined = {}
    for chunk in events_of(reply.text):
        for choice in chunk["choices"]:
            whole = joined.setdefault(choice["index"], {})
            for name, value in {**choice, **(choice["logprobs"] or {})}.items():
                grows = isinstance(value, list) or name == "text"
                whole[name] = whole[name] + value if grows and whole.get(name) else value
            del whole["logprobs"]
    return joined


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, {"prompt": "Once", "max_tokens": 30, "logprobs": 0}),
        (COMPLETIONS, {"prompt": "Once", "max_tokens": 30, "logprobs": 2, "n": 2}),
        (TOKENS, sampling(max_tokens=30, logprobs=1)),
        (TOKENS, sampling(max_tokens=30, min_tokens=20, stop=["§§"])),
        (TOKENS, sampling(ignore_eos=True)),
    ],
)
@pytest.mark.parametrize("after", [1, 11])
async def test_a_stream_with_logprobs_or_ids_resumes_from_its_ids(tmp_path, path, body, after):
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    flags = ["--max-model-len", 64]
    async with gateway_on_sims(tmp_path, 2, flags) as gateway:
        whole = await gateway.post(path, body)
        gateway.engine_of(whole).fault(cut="reset", after_chunks=after)
        session = {"x-session-id": whole.headers.get("x-prefixgate-session", "")}
        for _ in range(20):
            broken = await gateway.post(path, body, headers=session)
            if "resumed" in (await gateway.record_of(broken))["warnings"]:
                break
        else:
            pytest.fail("no request met the fault")
        sent = [it.json for sim in gateway.engines for it in sim.received if it.path == path]
        prompts = [each.get("token_ids") or each["prompt"] for each in sent]
        assert any(isinstance(ids, list) and ids != body.get("token_ids") for ids in prompts)
        if body.get("n", 1) == 1:  # The simulated model tells its choices apart by their number.
            assert choices_in(broken) == choices_in(whole)
        for choice in choices_in(broken).values():
            offsets = choice.get("text_offset", [])
            assert offsets == sorted(offsets)
        counts = ("prompt_tokens", "completion_tokens")
        usages = [events_of(reply.text)[-1]["usage"] for reply in (broken, whole)]
        assert [usages[0][name] for name in counts] == [usages[1][name] for name in counts]


async def test_generate_with_logprobs_resumes(tmp_path):
    body = {"text": "Once", "stream": True, "return_logprob": True}
    body["sampling_params"] = {"max_new_tokens": 20}
    async with gateway_on_sims(tmp_path, 1) as gateway:
        whole = events_of((await gateway.post("/generate", body)).text)[-1]
        gateway.engines[0].fault(cut="reset", after_chunks=7)
        broken = events_of((await gateway.post("/generate", body)).text)[-1]
        assert (
            len(gateway.engines[0].requests[-1].json["prompt"])
            == 7 + whole["meta_info"]["prompt_tokens"]
        )
        for shown in (whole, broken):
            assert len(shown["meta_info"]["output_token_logprobs"]) == 20
        assert broken["output_ids"] == whole["output_ids"]


async def test_a_streamed_generation_from_ids_logs_its_hit(tmp_path):
    body = {**sampling(max_tokens=3), "token_ids": list(range(10, 110)), "stream": True}
    async with gateway_on_sims(tmp_path) as gateway:
        await gateway.post(TOKENS, body)
        reply = await gateway.post(TOKENS, body)
        assert all(chunk["choices"] for chunk in events_of(reply.text))
        assert (await gateway.record_of(reply))["cached_tokens"] == 96


@pytest.mark.parametrize("stream", [False, True])
async def test_every_choice_has_its_output_ids_logged(tmp_path, stream):
    async with gateway_on_sims(tmp_path, token_log={"output_ids": True}) as gateway:
        asked = {"n": 16, "return_token_ids": True}
        choices = (await gateway.complete("Hi", **asked)).json()["choices"]
        record = await gateway.record_of(await gateway.complete("Hi", stream=stream, **asked))
        logged = [each["output_token_ids"] for each in (record, *record["other_choices"])]
        assert logged == [choice["token_ids"] for choice in choices]

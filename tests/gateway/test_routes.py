"""Several models, and the routes other than chat and completions."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from tests.support.gateway import gateway_before, gateway_with, user
from tests.support.scripted import open_stream, scripted
from tests.support.sim import BOS_ID, sim_engine
from tests.support.texts import prose
from tests.support.waiting import free_port, until

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"


def named(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode()


class Engine:
    """The least of vLLM's other routes. A prompt's ids are a doubled BOS and the body's size."""

    def __init__(self, name):
        self.name, self.url, self.stored, self.paths = name, None, set(), []
        self.cut = None  # An event to wait for before breaking a stream.

    async def handle(self, request):
        path, body = request.path, json.loads(await request.content.read() or "{}")
        self.paths.append(path)
        if path == MESSAGES:
            return await self._message(request, body)
        if path.endswith("/render"):
            return web.json_response({"token_ids": [BOS_ID, BOS_ID, 7]})
        if path.startswith(RESPONSES):
            return await self._response(request, body)
        if path == "/tokenize":
            ids = [BOS_ID, *map(ord, body.get("prompt", ""))]
            return web.json_response({"tokens": ids, "token_strs": ["<s>"]})
        if path in ("/v1/embeddings", "/v1/rerank"):
            return web.json_response({"data": [], "usage": {"prompt_tokens": 5}})
        return web.json_response({}, status=200 if path in ("/health", "/detokenize") else 404)

    async def _message(self, request, body):
        usage = {"input_tokens": 1, "output_tokens": 4, "cache_read_input_tokens": 2}
        if not body.get("stream"):
            return web.json_response({"type": "message", "stop_reason": "end_turn", "usage": usage})
        ending = named("message_delta", delta={"stop_reason": "end_turn"}, usage=usage)
        return await self._stream(request, named("message_start"), ending + named("message_stop"))

    async def _response(self, request, body):
        wanted = body.get("previous_response_id") or "".join(request.path.split("/")[3:4])
        if wanted and wanted not in self.stored:
            return web.json_response({"error": {"message": "not found"}}, status=404)
        self.stored.add(id_ := f"resp_{self.name}{len(self.stored)}")
        usage = {
            "input_tokens": 3,
            "output_tokens": 4,
            "input_tokens_details": {"cached_tokens": 2},
        }
        response = {"id": id_, "status": "completed", "usage": usage}
        if not body.get("stream"):
            return web.json_response(response)
        start = named("response.created", response={"id": id_}) + named(
            "response.output_text.delta"
        )
        return await self._stream(request, start, named("response.completed", response=response))

    async def _stream(self, request, start, ending):
        response = await open_stream(request)
        await response.write(start)
        await (self.cut.wait() if self.cut else response.write(ending))
        return response


@asynccontextmanager
async def two_engines(folder, **options):
    a, b = Engine("a"), Engine("b")
    async with scripted(handler=a.handle) as first, scripted(handler=b.handle) as second:
        a.url, b.url = first.url, second.url
        async with gateway_before(folder, a, b, **options) as gateway:
            yield gateway


@pytest.fixture
async def gateway(tmp_path):
    async with two_engines(tmp_path) as gateway:
        yield gateway


def conversation(path, seed, turns):
    block = {"type": "text", "text": prose(seed, 400)}
    last = [user([{**block, "cache_control": {"type": "ephemeral"}}])]
    items = [user([block])] * (turns - 1) + last
    return {"system": "Be kind.", "messages": items} if path == MESSAGES else {"input": items}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [MESSAGES, RESPONSES])
async def test_a_conversation_stays_on_its_replica_and_is_logged(gateway, path, stream):
    async def turn(seed, turns):
        return await gateway.post(path, {**conversation(path, seed, turns), "stream": stream})

    first, again = [[await turn(seed, turns) for seed in (1, 2)] for turns in (1, 2)]
    assert list(map(gateway.engine_of, again)) == list(map(gateway.engine_of, first))
    assert gateway.engine_of(first[0]) is not gateway.engine_of(first[1])
    record = await gateway.record_of(again[0])
    assert (record["route"], record["status"], record["ids_from"]) == (path, 200, "engine")
    assert (record["prompt_tokens"], record["cached_tokens"], record["output_tokens"]) == (3, 2, 4)
    assert (record["prompt_token_ids"], record["warnings"]) == ([1, 1, 7], ["double_bos"])


@pytest.mark.parametrize("path", [MESSAGES, RESPONSES])
async def test_a_broken_stream_ends_with_that_apis_error_event(gateway, path):
    cut = asyncio.Event()
    for engine in gateway.engines:
        engine.cut = cut
    async with gateway.stream(path, **conversation(path, 1, 1)) as reply:
        cut.set()
        await reply.aread()
    kind, data = reply.text.split("\n")[-4:-2]
    error = json.loads(data.removeprefix("data: "))
    assert (kind, error["type"]) == ("event: error", "error")
    assert error["error"]["message"].endswith("Send the request again.")


async def test_the_gateways_own_errors_have_anthropics_shape_on_its_routes(tmp_path):
    async with two_engines(tmp_path, server={"api_keys": ["k"]}) as gateway:
        refused = await gateway.post(f"{MESSAGES}/count_tokens", {})
        unread = await gateway.http.post(MESSAGES, content="{", headers={"x-api-key": "k"})
    assert [(r.json()["type"], r.json()["error"]["type"]) for r in (refused, unread)] == [
        ("error", "authentication_error"),
        ("error", "invalid_request_error"),
    ]


@pytest.mark.parametrize("made_here", [True, False])
async def test_a_stored_response_is_found_on_the_replica_that_holds_it(gateway, made_here):
    for seed, engine in enumerate(gateway.engines):
        made = await gateway.post(("" if made_here else engine.url) + RESPONSES, {"input": seed})
        holder, id_ = gateway.engine_of(made) if made_here else engine, made.json()["id"]
        (other,) = set(gateway.engines) - {holder}
        other.paths.clear()
        replies = [
            await gateway.post(RESPONSES, {"input": "more", "previous_response_id": id_}),
            await gateway.http.get(f"{RESPONSES}/{id_}"),
            await gateway.http.post(f"{RESPONSES}/{id_}/cancel"),
        ]
        assert [(r.status_code, gateway.engine_of(r)) for r in replies] == [(200, holder)] * 3
        assert not (made_here and any(id_ in path or path == RESPONSES for path in other.paths))
    assert (await gateway.http.get(f"{RESPONSES}/resp_none")).status_code == 404
    assert (await gateway.post(RESPONSES, {"previous_response_id": "resp_none"})).status_code == 404


async def test_pooling_routes_have_a_record_for_each_prompt_and_utilities_have_none(gateway):
    assert (await gateway.post("/tokenize", {"prompt": "a"})).json()["tokens"] == [1, 97]
    assert (await gateway.post("/detokenize", {"tokens": [1]})).status_code == 200
    await gateway.post("/v1/embeddings", {"input": ["a", "b"]})
    await gateway.records(2)
    await gateway.post("/v1/rerank", {"query": "q", "documents": ["a", "b", "c"]})
    records = await gateway.records(5)
    assert [r["prompt_token_ids"] for r in records] == [[1, 97], [1, 98], None, None, None]
    assert [r["warnings"] for r in records[2:]] == [["ids_unavailable"]] * 3


async def test_models_aliases_and_adapters_are_listed_once_and_go_where_they_are(tmp_path):
    async with (
        sim_engine("--served-model-name", "base", "alias-1", "--max-model-len", 999) as a,
        sim_engine("--lora-modules", "poet=/poet", "--max-model-len", 999, model="base") as b,
    ):
        model = {"name": "base", "urls": [a.url, b.url, f"http://127.0.0.1:{free_port()}"]}
        async with gateway_with(tmp_path, [model], wait=False) as gateway:
            await until(lambda: len(gateway.gateway.models.by_name["base"].routable()) == 2)
            listed = (await gateway.http.get("/v1/models")).json()["data"]
            assert sorted(entry["id"] for entry in listed) == ["alias-1", "base", "poet"]
            assert listed[0]["max_model_len"] == 999
            for name in ("poet", "alias-1") * 3:
                assert (await gateway.chat("hi", model=name)).status_code == 200
            reply = await gateway.chat("hi", model="nope")
    assert (reply.status_code, "poet" in reply.text) == (404, True)
    assert [{r.json["model"] for r in sim.requests} for sim in (a, b)] == [{"alias-1"}, {"poet"}]


async def test_each_model_has_its_own_pool_names_and_policy(tmp_path):
    async with sim_engine(model="one") as one, sim_engine(model="org/two") as two:
        models = [
            {"name": "one", "urls": [one.url], "aliases": ["default"]},
            {"name": "two", "urls": [two.url], "routing": {"policy": "round_robin"}},
        ]
        async with gateway_with(tmp_path, models) as gateway:
            replies = [await gateway.chat("hi", model=name) for name in ("default", "two")]
            records = [await gateway.record_of(reply) for reply in replies]
            unnamed = await gateway.chat("hi", model=None)
    assert [(r["status"], r["model"], r["decision"]["policy"]) for r in records] == [
        (200, "one", "cost"),
        (200, "two", "round_robin"),
    ]
    assert [sim.requests[0].json["model"] for sim in (one, two)] == ["one", "org/two"]
    assert (unnamed.status_code, "one, default, two" in unnamed.text) == (400, True)

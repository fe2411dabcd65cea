"""vLLM's less common routes, and compressed bodies."""

import gzip
import json
import zlib

import openai
import pytest
import zstandard
from aiohttp import web

from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.relay.guards import refuse_foreign_media
from tests.support.gateway import CHAT, gateway_before, gateway_on_sims, text_of, user
from tests.support.scripted import DONE, open_stream, scripted

TOKENS, BATCH, EMBED = "/inference/v1/generate", f"{CHAT}/batch", "/v2/embed"
AUDIO = "/v1/audio/transcriptions"
SOUND = bytes(range(256)) * 50 + b'\r\n--\r\nname="model"\r\n\r\n'


async def engine(request):
    if request.path == AUDIO:
        form = await request.post()
        assert form["file"].file.read() == SOUND
        if form.get("stream"):
            response = await open_stream(request)
            await response.write(b'data: {"choices":[{"delta":{"content":"Hi"}}]}\n\n' + DONE)
            return response
        return web.json_response({"text": f"Heard by {form['model']}."})
    body = json.loads(await request.content.read() or "{}")
    replies = {
        "/health": {},
        "/version": {"version": "0.35.0"},
        f"{CHAT}/render": {"token_ids": [len(str(body.get("messages")))]},
        TOKENS: {"choices": [{"index": 0, "token_ids": [8, 9], "finish_reason": "length"}]},
        BATCH: {"choices": []},
        EMBED: {"embeddings": {"float": [[0.5]]}},
    }
    return web.json_response(
        replies.get(request.path), status=200 if request.path in replies else 404
    )


@pytest.fixture
async def gateway(tmp_path):
    options = {"model": {"aliases": ["ear"]}}
    async with (
        scripted(handler=engine) as replica,
        gateway_before(tmp_path, replica, **options) as gateway,
    ):
        yield gateway


async def test_the_official_client_transcribes_and_reads_a_model(gateway):
    async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="-") as client:
        transcribe = client.audio.transcriptions.create
        assert (await transcribe(model="ear", file=SOUND)).text == f"Heard by {gateway.model}."
        stream = await transcribe(model="ear", file=SOUND, stream=True)
        assert [event.choices[0]["delta"] async for event in stream] == [{"content": "Hi"}]
        assert (await client.models.retrieve("ear")).id == "ear"
        with pytest.raises(openai.NotFoundError):
            await client.models.retrieve("org/none")
    assert [record["status"] for record in await gateway.records(2)] == [200, 200]
    assert (await gateway.http.get("/version")).json() == {"version": "0.35.0"}


async def test_ids_batches_and_coheres_embeddings_are_served_and_logged(gateway):
    chats = [[user("Hi")], [user("Hello")]]
    bodies = {TOKENS: {"token_ids": [5, 6]}, BATCH: {"messages": chats}, EMBED: {"texts": ["a"]}}
    for path, body in bodies.items():
        assert (await gateway.post(path, body)).status_code == 200
    logged = {(r["route"], *(r["prompt_token_ids"] or ())) for r in await gateway.records(4)}
    assert logged == {(TOKENS, 5, 6), (EMBED,), *((BATCH, len(str(chat))) for chat in chats)}


@pytest.mark.parametrize(
    "fields",
    [
        {"sampling_params": {"extra_args": {"kv_transfer_params": {}}}},
        {"features": {"mm_hashes": {"image": ["a"]}}},
        {"kv_transfer_params": {"do_remote_prefill": True}},
    ],
)
async def test_the_route_for_ids_cannot_steer_the_engine(gateway, fields):
    reply = await gateway.post(TOKENS, {"token_ids": [5], **fields})
    assert (reply.status_code, "internals" in reply.text) == (400, True)


@pytest.mark.parametrize(
    "fields",
    [
        {"content_parts": [{"type": "image_url", "url": "http://pictures.invalid/a"}]},
        {"images": ["http://pictures.invalid/a"]},
        {"inputs": [{"content": [{"image_url": {"url": "http://pictures.invalid/a"}}]}]},
        {"messages": [[user([{"image_url": {"url": "http://pictures.invalid/a"}}])]]},
    ],
)
def test_the_guard_on_media_knows_these_routes(fields):
    refuse_foreign_media(fields, ("pictures.invalid",))
    with pytest.raises(ApiError, match="media_domains"):
        refuse_foreign_media(fields, ())


async def test_a_form_that_is_malformed_or_steers_the_engine_is_refused(gateway):
    steering = {"vllm_xargs": '{"kv_transfer_params": 1}'}
    broken = {"content-type": "multipart/form-data; boundary=x"}
    replies = [
        await gateway.http.post(AUDIO, data=steering, files={"file": SOUND}),
        await gateway.http.post(AUDIO, content=b"--x\r\nno end", headers=broken),
        await gateway.http.post(AUDIO, json={}),
    ]
    assert [reply.json()["error"]["code"] for reply in replies] == [400] * 3


async def test_a_compressed_body_is_served_or_refused_in_the_apis_shape(tmp_path):
    body = json.dumps({"messages": [user("Hi")], "max_tokens": 3}).encode()
    packed = {"zstd": zstandard.compress, "gzip": gzip.compress, "deflate": zlib.compress}

    async def send(encoding, content, path=CHAT):
        return await gateway.http.post(
            path, content=content, headers={"content-encoding": encoding}
        )

    async with gateway_on_sims(tmp_path, server={"max_body_mb": 1}) as gateway:
        expected = text_of(await send("identity", body))
        for encoding, pack in packed.items():
            assert text_of(await send(encoding, pack(body))) == expected
            assert (await send(encoding, pack(b" " * (8 << 20)))).json()["error"]["code"] == 413
            assert (await send(encoding, body)).json()["error"]["code"] == 400
        unknown = await send("br", body, "/v1/messages")
    assert (unknown.status_code, unknown.json()["type"]) == (415, "error")

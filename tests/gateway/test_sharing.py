"""Several keys on one fleet: shares, quotas, rotation and tenants."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from prefixgate.config.convert import Location
from prefixgate.config.errors import SettingsError
from prefixgate.config.loader import build_settings
from prefixgate.gateway.relay.http import generate
from tests.gateway.test_reload import live
from tests.support.gateway import gateway_before, gateway_on_sims, gateway_with
from tests.support.scripted import scripted
from tests.support.sim import MODEL, sim_engine
from tests.support.texts import prose
from tests.support.waiting import until

A, B = {"x-api-key": "a"}, {"x-api-key": "b"}
TWO = {"api_keys": [{"key": "a", "name": "a"}, {"key": "b", "name": "b"}]}


@asynccontextmanager
async def flooding(calls):
    tasks = [*map(asyncio.create_task, calls)]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def queued(gateway, count):
    async def enough():
        return await gateway.metric("prefixgate_queued_requests") >= count

    await until(enough)


async def test_a_light_key_passes_a_flood_and_a_full_queue_refuses_the_flood(tmp_path):
    one_slot = ["--max-num-seqs", "1"]
    options = {"server": TWO, "routing": {"max_queue": 8}, "model": {"args": one_slot}}
    async with gateway_on_sims(tmp_path, flags=one_slot, **options) as gateway:
        (sim,) = gateway.engines
        sim.fault(hang=True)
        flood = (gateway.chat(prose(n, 2000), A, stream=True) for n in range(12))
        async with flooding(flood) as tasks:
            await until(lambda: sum(task.done() for task in tasks) == 3)
            await queued(gateway, 8)
            light = asyncio.create_task(gateway.chat("light", B))
            await until(lambda: sum(task.done() for task in tasks) == 4)
            sim.fault()
            assert (await light).status_code == 200
            assert sim.requests[1].json["messages"][0]["content"] == "light"
            assert Counter([(await task).status_code for task in tasks]) == {200: 8, 429: 4}


async def test_an_urgent_request_takes_the_next_free_slot(tmp_path):
    model = {"args": ["--max-num-seqs", "2"]}
    flags = ["--sim-speed", 5, "--max-num-seqs", 2]
    async with gateway_on_sims(tmp_path, flags=flags, model=model) as gateway:
        (sim,) = gateway.engines
        long = {"stream": True, "max_tokens": 100_000, "ignore_eos": True}
        async with flooding(gateway.chat(f"long {n}", **long) for n in range(5)) as tasks:
            await queued(gateway, 3)
            urgent = asyncio.create_task(gateway.chat("urgent", {"x-prefixgate-priority": "-9"}))
            await queued(gateway, 4)
            running = int(sim.requests[0].json["messages"][0]["content"][-1])
            tasks[running].cancel()
            assert (await urgent).status_code == 200
            assert b"urgent" in sim.requests[2].body


async def test_a_generate_with_more_prompts_than_the_queue_holds_is_served(tmp_path):
    options = {"routing": {"max_queue": 8}, "flags": ["--sim-speed", 5]}
    async with gateway_on_sims(tmp_path, **options) as gateway:
        await gateway.chat(prose("speed", 3000))
        texts = [prose(n, 6000) for n in range(24)]
        body = {"text": texts, "sampling_params": {"max_new_tokens": 1}}
        reply = await gateway.post("/generate", body)
        assert reply.status_code == 200, reply.text
        assert len(reply.json()) == len(texts)


async def test_a_huge_generate_is_sent_a_bounded_number_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(generate, "_AT_ONCE_A_REPLICA", 4)
    async with gateway_on_sims(tmp_path, routing={"queue": "off"}) as gateway:
        (sim,) = gateway.engines
        sim.fault(hang=True)
        body = {"text": [f"{n}" for n in range(30)], "sampling_params": {"max_new_tokens": 1}}
        call = asyncio.create_task(gateway.post("/generate", body))
        await until(lambda: sim.in_flight == 4)
        assert await gateway.in_flight() == gateway.gateway.handler.open_calls == 4
        sim.fault()
        assert len((await call).json()) == 30


async def test_tokens_a_minute_hold_for_a_burst_and_show_in_the_headers(tmp_path):
    keys = [{"key": "a", "tokens_per_minute": 1000, "requests_per_minute": 600}, "b"]
    async with gateway_on_sims(tmp_path, server={"api_keys": keys}) as gateway:
        first = await gateway.complete(list(range(10, 300)), A, max_tokens=10, ignore_eos=True)
        assert first.headers["x-ratelimit-remaining-tokens"] == "1000"
        assert first.headers["x-ratelimit-remaining-requests"] == "599"
        assert (await gateway.complete([5], A, max_tokens=-1)).status_code == 400
        burst = await asyncio.gather(*(gateway.complete([n] * 400, A) for n in range(10, 20)))
        assert Counter(reply.status_code for reply in burst) == {200: 2, 429: 8}
        refused = await gateway.chat("hi", A, stream=True)
        assert (refused.status_code, "1,000 tokens a minute" in refused.text) == (429, True)
        assert refused.headers["x-ratelimit-remaining-tokens"] == "0"
        assert 1 <= int(refused.headers["retry-after"]) <= 7
        assert 60 < float(refused.headers["x-ratelimit-reset-tokens"].removesuffix("s")) < 67
        assert "x-ratelimit-limit-tokens" not in (await gateway.chat("hi", B)).headers


async def test_a_key_sees_and_uses_only_its_models(tmp_path):
    async with sim_engine(model="open") as one, sim_engine(model="secret") as two:
        models = [
            {"name": "open", "aliases": ["default"], "urls": [one.url]},
            {"name": "secret", "urls": [two.url]},
        ]
        server = {"api_keys": [{"key": "a", "models": ["default"]}, "b"]}
        async with gateway_with(tmp_path, models, server=server) as gateway:
            listed = (await gateway.http.get("/v1/models", headers=A)).json()["data"]
            assert [entry["id"] for entry in listed] == ["open", "default"]
            assert (await gateway.chat("hi", A)).status_code == 200
            assert (await gateway.chat("hi", B, model="secret")).status_code == 200
            assert "secret" not in (await gateway.chat("hi", A, model="typo")).text
            for path, body in ("/tokenize", {"prompt": "a"}), ("/generate", {"text": "a"}):
                reply = await gateway.post(path, body | {"model": "secret"}, headers=A)
                assert reply.status_code == 403
    assert len(two.requests) == 1


async def test_a_key_rotates_with_its_file_and_the_old_one_is_counted_and_logged(tmp_path, caplog):
    (file := tmp_path / "key").write_bytes("old\r\n".encode("utf-16"))
    keys = [{"key_file": str(file), "requests_per_minute": 2}]
    async with sim_engine() as sim, live(tmp_path, [{"name": MODEL, "urls": [sim.url]}]) as gateway:
        await gateway.reload(server={"api_keys": keys})
        before = await gateway.record_of(await gateway.chat("hi", {"x-api-key": "old"}))
        file.write_text("new\n")
        await until(lambda: gateway.gateway.settings.server.api_keys[0].key == "new")
        replies = [
            await gateway.chat("hi", {"x-api-key": key}) for key in ["old"] * 5 + ["new"] * 2
        ]
        assert [reply.status_code for reply in replies] == [401] * 5 + [200, 429]
        assert (await gateway.record_of(replies[5]))["key"] == before["key"]
        assert await gateway.metric("prefixgate_unauthorized_total") == 5
    assert caplog.text.count("Refused 127.0.0.1: The API key is not valid") == 1


@pytest.mark.parametrize(
    ("content", "more", "cause"),
    [
        (None, {}, "cannot read"),
        (" \n", {}, "on one line"),
        ("one\ntwo\n", {}, "on one line"),
        ("b\n", {}, "listed twice"),
        ("a", {"key": "a"}, "either"),
    ],
)
def test_a_bad_key_file_is_explained(tmp_path, content, more, cause):
    if content is not None:
        (tmp_path / "key").write_text(content)
    server = {"api_keys": ["b", {"key_file": str(tmp_path / "key"), **more}]}
    with pytest.raises(SettingsError, match=cause):
        build_settings({"server": server, "models": [{"name": "m"}]}, "the test")


async def test_a_stored_response_is_its_tenants_alone_even_after_a_restart(tmp_path):
    async def replica(request):
        stores = request.path.startswith("/v1/responses") and "render" not in request.path
        if stores:
            return web.json_response({"id": "resp_1", "status": "completed", "output": []})
        return web.Response(status=200 if request.path == "/health" else 404)

    async def statuses(headers):
        replies = [
            await gateway.http.get("/v1/responses/resp_1", headers=headers),
            await gateway.http.post("/v1/responses/resp_1/cancel", headers=headers),
            await respond(headers, previous_response_id="resp_1"),
            await respond(headers, request_id="resp_1"),
        ]
        return [reply.status_code for reply in replies]

    def respond(headers, **fields):
        return gateway.post("/v1/responses", {"input": "hi", **fields}, headers=headers)

    keys = [{"key": "a", "tenant": "red"}, {"key": "b", "tenant": "blue"}, "c"]
    async with scripted(handler=replica) as engine:
        for life in range(2):
            async with gateway_before(tmp_path, engine, server={"api_keys": keys}) as gateway:
                if not life:
                    await respond(A)
                assert await statuses(B) == await statuses({"x-api-key": "c"}) == [404] * 3 + [409]
                assert await statuses(A) == [200] * 4


async def test_an_emptied_or_deleted_key_file_revokes_its_key_and_opens_nothing(tmp_path):
    files = [tmp_path / name for name in "ab"]
    for file in files:
        file.write_text(file.name)
    async with sim_engine() as sim, live(tmp_path, [{"name": MODEL, "urls": [sim.url]}]) as gateway:

        async def accepts(*keys):
            offered = ("a", "b", "c", "")
            replies = [
                await gateway.http.get("/v1/models", headers={"x-api-key": k}) for k in offered
            ]
            return [reply.is_success for reply in replies] == [key in keys for key in offered]

        await gateway.reload(server={"api_keys": [{"key_file": str(file)} for file in files]})
        assert await accepts("a", "b")
        files[0].write_text("")
        files[1].write_text("c")
        await until(lambda: accepts("c"))
        gateway.path.write_text("[ a mistake that must not keep a key alive")
        files[1].unlink()
        await until(accepts)


def test_loading_many_key_files_looks_up_no_position_in_the_list(tmp_path, monkeypatch):
    """Each look-up walks the whole list."""
    for number in range(50):
        (tmp_path / str(number)).write_text(f"key-{number}")
    keys = [{"key_file": str(file)} for file in tmp_path.iterdir()]
    monkeypatch.delattr(Location, "at")
    settings = build_settings({"server": {"api_keys": keys}, "models": [{"name": "m"}]}, "the test")
    assert len({entry.key for entry in settings.server.api_keys}) == 50

"""`/v1/files` and `/v1/batches`, through the official client."""

import asyncio
import errno
import gzip
import json
from time import time
from types import SimpleNamespace

import openai
import pytest

from prefixgate.config.loader import build_settings
from prefixgate.gateway.batch import results as results_module
from prefixgate.gateway.batch import runner
from tests.support.batches import ended, jsonl, line, once, results, sdk, start, texts
from tests.support.gateway import CHAT, gateway_on_sims, gateway_with, settings_data, text_of
from tests.support.gateways import cluster_sections, engines_with_events, member_before
from tests.support.sim import MODEL, sim_engine
from tests.support.waiting import until

SLOW = ("--sim-speed", "1", "--max-num-seqs", "4")
LONG = {"max_tokens": 2000, "ignore_eos": True}


def keys(*entries):
    return {"api_keys": list(entries)}


async def reload(gateway, folder, **sections):
    models = [{"name": MODEL, "tokenizer": "sim", "urls": [it.url for it in gateway.engines]}]
    await gateway.gateway.apply(build_settings(settings_data(folder, models, **sections), "test"))


async def test_a_batch_is_answered_as_online_requests_are_and_counts_in_usage(tmp_path):
    lines = [line(n) for n in range(30)] + [line(30, temperature=-1), line(31, model="nope")]
    async with gateway_on_sims(tmp_path, 2, server=keys({"key": "k", "name": "anna"})) as gateway:
        client = sdk(gateway, "k")
        begun = await start(client, lines, metadata={"for": "<b>me</b>"})
        batch = await ended(client, begun)
        good, bad = await results(client, batch)
        (usage,) = (await gateway.admin("GET", "/admin/usage?by=key")).json()
        assert (begun.status, batch.status, len(good)) == ("validating", "completed", 30)
        assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
        assert (batch.metadata, batch.expires_at) == (
            {"for": "<b>me</b>"},
            batch.created_at + 86400,
        )
        assert [bad[f"line-{n}"]["response"]["status_code"] for n in (30, 31)] == [400, 404]
        assert (usage["key"], usage["requests"]) == ("anna", 30)
        assert usage["prompt_tokens"] == batch.usage.input_tokens
        assert usage["output_tokens"] == batch.usage.output_tokens
        online = await gateway.post(CHAT, lines[7]["body"], headers={"x-api-key": "k"})
        assert texts(good)["line-7"] == text_of(online)
        assert (await client.files.retrieve(batch.output_file_id)).purpose == "batch_output"
        with pytest.raises(openai.ConflictError):
            await client.batches.cancel(batch.id)
        await until(lambda: not list(tmp_path.glob("state/batches/open/*")))
        assert {path.stat().st_mode & 0o077 for path in tmp_path.glob("state/batches/**/*")} == {0}


async def test_files_are_listed_in_pages_read_deleted_and_kept_from_other_names(tmp_path):
    entries = [{"key": key, "name": name} for key, name in ("1a", "2a", "3b")]
    async with gateway_on_sims(tmp_path, server=keys(*entries)) as gateway:
        anna, same_name, other = (sdk(gateway, key) for key in "123")
        files = [
            await anna.files.create(file=(f"../é {n}.jsonl", b"%d\r\n" % n), purpose="batch")
            for n in range(5)
        ]
        ids = [file.id for file in files]
        batch = await start(anna, [line(0)])
        assert [it.id async for it in same_name.files.list(limit=2, order="asc")][:5] == ids
        assert [it.id async for it in anna.files.list(limit=2, after=ids[3])] == ids[2::-1]
        assert (files[1].filename, files[1].bytes) == ("../é 1.jsonl", 3)
        assert (await same_name.files.content(ids[1])).content == b"1\r\n"
        assert [it.id async for it in same_name.batches.list(limit=1)] == [batch.id]
        assert (await other.files.list()).data == (await other.batches.list()).data == []
        for call in (other.files.retrieve, other.files.content, other.files.delete):
            with pytest.raises(openai.NotFoundError):
                await call(ids[0])
        for call in (other.batches.retrieve, other.batches.cancel):
            with pytest.raises(openai.NotFoundError):
                await call(batch.id)
        with pytest.raises(openai.NotFoundError):
            await other.batches.create(input_file_id=ids[0], endpoint=CHAT, completion_window="24h")
        with pytest.raises(openai.AuthenticationError):
            await sdk(gateway, "wrong").files.list()
        assert (await anna.files.delete(batch.input_file_id)).deleted
        with pytest.raises(openai.NotFoundError):
            await anna.files.retrieve(batch.input_file_id)
        assert (await ended(anna, batch)).request_counts.completed == 1


async def test_a_malformed_file_fails_with_its_lines_and_nothing_is_sent(tmp_path):
    wrong = jsonl([line(0), line(0), line(1, url="/v1/embeddings"), line(2, stream=True)]) + b"{\n"
    cases = {
        wrong: [("invalid_line", number) for number in (2, 3, 4, 5)],
        b"\n": [("empty_file", None)],
        jsonl(map(line, range(7))): [("too_many_requests", None)],
        gzip.compress(b"\n" * 2**21): [("file_too_large", None)],
    }
    async with gateway_on_sims(tmp_path, batches={"max_lines": 6, "max_file_mb": 1}) as gateway:
        client = sdk(gateway)
        begun = [await start(client, content) for content in cases]
        for batch, expected in zip(begun, cases.values(), strict=True):
            batch = await ended(client, batch)
            assert (batch.status, batch.output_file_id) == ("failed", None)
            assert [(error.code, error.line) for error in batch.errors.data] == expected
        assert gateway.engines[0].requests == []


async def test_bad_calls_and_too_much_data_are_refused_and_leave_nothing(tmp_path):
    limits = {"max_file_mb": 1, "max_stored_mb": 1.5}
    async with gateway_on_sims(tmp_path, batches=limits) as gateway:

        async def upload(size, **fields):
            form = {"purpose": "batch", **fields}
            return await gateway.http.post("/v1/files", files={"file": b"x" * size}, data=form)

        async def create(**fields):
            body = {"input_file_id": kept["id"], "endpoint": CHAT, "completion_window": "24h"}
            return await gateway.http.post("/v1/batches", content=json.dumps(body | fields))

        kept = (await upload(2**20)).json()
        form = {"content-type": "multipart/form-data; boundary=b"}
        torn = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\nabc'
        refusals = [
            (413, await upload(2**20 + 1)),
            (413, await upload(2**21)),
            (413, await upload(2**20)),
            (400, await upload(1, purpose="fine-tune")),
            (400, await upload(1, **{"expires_after[seconds]": "5"})),
            (400, await gateway.http.post("/v1/files", json={})),
            (400, await gateway.http.post("/v1/files", content=torn, headers=form)),
            (400, await gateway.http.post("/v1/files", content=b"--b--\r\n", headers=form)),
            (400, await create(endpoint="/v1/moderations")),
            (400, await create(completion_window="soon")),
            (400, await create(metadata={"a": 1})),
            (400, await create(metadata={"a": "\ud800"})),
            (404, await create(input_file_id="../state")),
            (400, await gateway.http.get("/v1/batches?limit=0")),
            (405, await gateway.http.delete("/v1/batches/batch_1")),
        ]
        for status, reply in refusals:
            assert reply.status_code == reply.json()["error"]["code"] == status, reply.text
        assert len(list(tmp_path.glob("state/batches/*/files/*"))) == 2


@pytest.mark.slow
async def test_files_and_batches_are_deleted_at_their_age(tmp_path):
    async with gateway_on_sims(tmp_path, batches={"keep_s": 2}) as gateway:
        client = sdk(gateway)
        await ended(client, await start(client, [line(0)]))
        await until(lambda: not list(tmp_path.glob("state/batches/*/*/*")))
        assert (await client.files.list()).data == (await client.batches.list()).data == []


@pytest.mark.parametrize("ending", ["cancelled", "expired"])
async def test_a_batch_that_ends_early_keeps_its_results_and_lists_the_rest(
    tmp_path, monkeypatch, ending
):
    lines = [line(0), *(line(n, **LONG) for n in range(1, 3))]
    async with gateway_on_sims(tmp_path, flags=SLOW) as gateway:
        client = sdk(gateway)
        batch = await start(client, lines)
        await once(client, batch, lambda current: current.request_counts.completed)
        if ending == "cancelled":
            assert (await client.batches.cancel(batch.id)).status == "cancelling"
        else:
            monkeypatch.setattr("prefixgate.gateway.batch.runner.time", lambda: time() + 86401)
        batch = await ended(client, batch)
        good, bad = await results(client, batch)
        assert (batch.status, list(good), len(bad)) == (ending, ["line-0"], 2)
        assert {(it["response"], it["error"]["code"]) for it in bad.values()} == {
            (None, f"batch_{ending}")
        }
        assert getattr(batch, f"{ending}_at")
        await until(lambda: gateway.engines[0].in_flight == 0)


async def test_each_line_passes_the_guards_and_the_limits_of_its_key(tmp_path):
    entry = {"key": "k", "name": "a", "tenant": "t", "models": [MODEL], "max_concurrent": 2}
    image = [{"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/a.png"}}]
    lines = [line(n, priority=-9) for n in range(6)]
    lines += [line(6, kv_transfer_params={"a": 1}), line(7, image), line(8, model="other")]
    async with gateway_on_sims(tmp_path, flags=SLOW, server=keys(entry)) as gateway:
        engine, client, most = gateway.engines[0], sdk(gateway, "k"), []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("prefixgate.gateway.batch.api.is_loopback", lambda host: False)
            batch = await start(client, lines)
        await once(client, batch, lambda it: most.append(engine.in_flight) or it.completed_at)
        good, bad = await results(client, await ended(client, batch))
        assert (len(good), max(most)) == (6, 1)
        assert [bad[f"line-{n}"]["response"]["status_code"] for n in (6, 7, 8)] == [400, 400, 404]
        assert all(it.json["cache_salt"] and it.json["priority"] == 0 for it in engine.requests)


async def test_a_batch_waits_while_its_key_is_revoked_and_goes_on_with_a_new_one(tmp_path):
    old = {"key": "old", "name": "anna", "requests_per_minute": 2}
    async with gateway_on_sims(tmp_path, server=keys(old)) as gateway:
        batch = await start(sdk(gateway, "old"), list(map(line, range(5))))
        await once(sdk(gateway, "old"), batch, lambda it: it.request_counts.completed == 2)
        other_tenant = {"key": "new", "name": "anna", "tenant": "t"}
        await reload(gateway, tmp_path, server=keys(other_tenant))
        waiting = await once(client := sdk(gateway, "new"), batch, lambda it: it.errors)
        assert (waiting.errors.data[0].code, waiting.status) == ("key_invalid", "in_progress")
        await reload(gateway, tmp_path, server=keys({"key": "new", "name": "anna"}))
        batch = await ended(client, batch)
        assert (batch.request_counts.completed, batch.errors) == (5, None)


@pytest.mark.parametrize(("aliases", "served"), [([MODEL], 3), ([], 0)])
async def test_waiting_lines_follow_their_model_to_a_new_name(tmp_path, aliases, served):
    one_slot = ["--max-num-seqs", "1"]
    async with sim_engine(*one_slot, "--sim-speed", "1") as old, sim_engine(model="new") as new:
        models = [{"name": MODEL, "urls": [old.url], "args": one_slot}]
        async with gateway_with(tmp_path, models) as gateway:
            client, pool = sdk(gateway), gateway.gateway.core.models[MODEL]
            async with gateway.stream(CHAT, **line(0, **LONG | {"max_tokens": 30_000})["body"]):
                batch = await start(client, list(map(line, range(3))))
                await until(lambda: len(pool.waiting) == 3)
                models = [{"name": "new", "aliases": aliases, "urls": [new.url]}]
                await gateway.gateway.apply(build_settings(settings_data(tmp_path, models), "test"))
            good, bad = await results(client, await ended(client, batch))
            assert (len(good), len(bad)) == (served, 3 - served)


async def test_a_full_disk_is_reported_and_loses_no_finished_line(tmp_path, monkeypatch):
    write_all, room = results_module.write_all, [3]

    def write_while_there_is_room(file, data):
        if room[0] <= 0:
            write_all(file, data[:20])
            raise OSError(errno.ENOSPC, "No space left on device")
        room[0] -= 1
        write_all(file, data)

    async with gateway_on_sims(tmp_path) as gateway:
        client = sdk(gateway)
        monkeypatch.setattr(results_module, "write_all", write_while_there_is_room)
        batch = await start(client, list(map(line, range(40))))
        assert (await once(client, batch, lambda it: it.errors)).errors.data[0].code == "disk_full"
        monkeypatch.setattr("prefixgate.gateway.batch.upload.write_all", write_while_there_is_room)
        with pytest.raises(openai.APIStatusError, match=r"507.*disk is full"):
            await start(client, [line(0)])
        room[0] = 1000
        good, bad = await results(client, await ended(client, batch))
        assert (len(good), bad, len(gateway.engines[0].requests)) == (40, {}, 40)


async def test_a_quick_batch_stops_at_the_storage_limit_until_there_is_room(tmp_path, monkeypatch):
    measure_s = "prefixgate.gateway.batch.runner._MEASURE_S"
    monkeypatch.setattr(measure_s, 3600)  # So the regular count cannot be what stops it.
    lines = [line(n, max_tokens=100, ignore_eos=True) for n in range(400)]
    flags = ["--max-num-seqs", "4"]
    sections = {"batches": {"max_stored_mb": 0.3}, "routing": {"max_queue": 16}}
    async with gateway_on_sims(tmp_path, flags=flags, **sections) as gateway:
        client = sdk(gateway)
        batch = await start(client, lines)
        batch = await once(client, batch, lambda it: it.errors or it.completed_at)
        assert (batch.status, batch.errors.data[0].code) == ("in_progress", "storage_limit")
        assert 0 < batch.request_counts.completed <= len(gateway.engines[0].requests) < 300
        await reload(gateway, tmp_path)
        monkeypatch.setattr(measure_s, 0)
        good, bad = await results(client, await ended(client, batch))
        assert (len(good), bad) == (400, {})


@pytest.mark.parametrize("shared", [False, True])
async def test_in_a_cluster_any_gateway_answers_or_says_what_it_needs(tmp_path, shared):
    sections = {"batches": {"shared_dir": str(tmp_path / "mount")}} if shared else {}
    clusters = cluster_sections(2)
    async with (
        engines_with_events(1) as engines,
        member_before(tmp_path, engines, clusters[0], **sections) as first,
        member_before(tmp_path, engines, clusters[1], **sections) as second,
    ):
        batch = await start(sdk(second), list(map(line, range(20))))
        if not shared:
            with pytest.raises(openai.NotFoundError, match=r"batches\.shared_dir"):
                await sdk(first).batches.retrieve(batch.id)
        client = sdk(first if shared else second)
        good, _ = await results(client, await ended(client, batch))
        assert len(good) == len(engines[0].requests) == 20


async def test_sending_stops_even_if_it_is_cancelled_just_as_a_line_ends(tmp_path, monkeypatch):
    """On Python 3.11, `asyncio.wait_for` swallows a cancellation at that very moment."""
    senders = []

    class LineEnded(asyncio.Event):
        """When its task first waits for it, it is set and that task is cancelled, in one step."""

        def __init__(self):
            super().__init__()
            senders.append(asyncio.current_task())
            self.is_armed = True

        async def wait(self):
            if self.is_armed:
                self.is_armed = False
                asyncio.get_running_loop().call_soon(lambda: (self.set(), senders[0].cancel()))
            self.clear()
            await super().wait()

    async with gateway_on_sims(tmp_path) as gateway:
        with_event = SimpleNamespace(**vars(asyncio) | {"Event": LineEnded})
        monkeypatch.setattr(runner, "asyncio", with_event)
        await start(sdk(gateway), [line(0)])
        await until(lambda: senders and senders[0].done())
        assert senders[0].cancelled()

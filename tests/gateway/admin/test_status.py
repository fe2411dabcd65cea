"""The status and recent requests of the admin port, and `prefixgate status`."""

import asyncio
import json
import signal
from functools import partial
from subprocess import PIPE

import msgspec
import pytest
from click.testing import CliRunner

from prefixgate.gateway.cli.main import main
from tests.support.gateway import PROGRAM, gateway_before, gateway_on_sims
from tests.support.scripted import scripted
from tests.support.sim import MODEL
from tests.support.waiting import free_port, until

STORY = "Once upon a time there was a small cache. " * 20


async def get(gateway, path, **options):
    return (await gateway.admin("GET", path, **options)).json()


async def detail_of(gateway, reply):
    path = f"/admin/requests/{reply.headers['x-request-id']}"

    async def found():
        answer = await gateway.admin("GET", path)
        return answer.is_success and answer.json()

    return await until(found)


async def status_command(url, *args):
    return await asyncio.to_thread(CliRunner().invoke, main, ["status", "--admin-url", url, *args])


async def test_status_has_the_hit_rate_that_the_engines_reported(tmp_path):
    async with gateway_on_sims(tmp_path, 2) as gateway:
        replies = [await gateway.chat(STORY) for _ in range(3)]
        usages = [reply.json()["usage"] for reply in replies]
        cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
        rate = cached / sum(usage["prompt_tokens"] for usage in usages)
        oldest = (await gateway.records(3))[0]["time"]
        await until(
            lambda: any(peer.stats and peer.stats.log_oldest for peer in gateway.gateway.core.peers)
        )

        status = json.loads((await status_command(gateway.admin_url, "--json")).output)
        table = (await status_command(gateway.admin_url)).output

    assert 0 < status["traffic"]["hit_rate"] == rate
    served = [reply.headers["x-prefixgate-replica"] for reply in replies]
    for replica in status["replicas"]:
        assert replica["traffic"]["requests"] == served.count(replica["id"])
        assert any(line.split()[:2] == [replica["id"], "ready"] for line in table.splitlines())
    assert f"{rate:.1%}" in next(line for line in table.splitlines() if "cost" in line)
    assert f"to {oldest}" in table


async def test_hits_by_tier_and_the_last_failure_are_shown(tmp_path):
    flags = ("--kv-offloading-size", 1, "--num-gpu-blocks-override", 32, "--block-size", 16)
    async with gateway_on_sims(tmp_path, flags=flags) as gateway:
        for first in (1, 1, 1000, 1):
            reply = await gateway.complete(list(range(first, first + 481)), max_tokens=1)
            assert reply.status_code == 200, reply.text
        await until(lambda: gateway.metric("prefixgate_tier_cached_tokens_total", tier="host"))
        (replica,) = gateway.gateway.fleet.replicas.values()
        gateway.gateway.fleet.refused(replica)
        await until(gateway.all_ready)

        assert await gateway.metric("prefixgate_tier_size_tokens", tier="host") == 8192
        (shown,) = await gateway.replicas()
        table = (await status_command(gateway.admin_url)).output

    assert shown["cached_tokens_by_tier"] == {"gpu": 480, "host": 480, "disk": 0}
    assert f"{replica.id} 512 50.0% 8,192 50.0% - 0.0%" in " ".join(table.split())
    assert f"last failed at {shown['last_failure']['time']}: It refuses connections." in table


async def test_status_says_that_the_settings_are_not_in_force_in_plain_text(tmp_path):
    async with gateway_on_sims(tmp_path) as gateway:
        gateway.gateway.reloader.refusal = "line 3: [bold]\x1b[2J is no policy"
        table = (await status_command(gateway.admin_url)).output
    assert r"is NOT in force: line 3: [bold]\x1b[2J is no policy" in table


async def test_status_counts_refusals_that_belong_to_no_model(tmp_path):
    async with gateway_on_sims(tmp_path) as gateway:
        await detail_of(gateway, await gateway.chat("Hello", model="other"))
        table = (await status_command(gateway.admin_url)).output
    assert "1 request got a 4xx before reaching any model" in table


async def test_watch_prints_until_it_is_interrupted(tmp_path):
    async with gateway_on_sims(tmp_path) as gateway:
        args = ["status", "--watch", "--json", "--admin-url", gateway.admin_url]
        # A test run in the background would pass its deafness to SIGINT on.
        hear = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        process = await asyncio.create_subprocess_exec(
            *PROGRAM, *args, stdout=PIPE, preexec_fn=hear
        )
        try:
            assert json.loads(await process.stdout.readline())["traffic"]["requests"] == 0
            await gateway.chat("Hello")
            while not json.loads(await process.stdout.readline())["traffic"]["requests"]:
                pass
        finally:
            process.send_signal(signal.SIGINT)
        assert await process.wait() == 0


async def test_status_of_no_gateway_is_an_error():
    result = await status_command(f"http://127.0.0.1:{free_port()}", "--watch")
    assert (result.exit_code, "with --admin-url" in result.output) == (1, True)


async def test_the_page_needs_no_key_but_all_its_data_does(tmp_path):
    async with gateway_on_sims(tmp_path, server={"admin_key": "secret"}) as gateway:
        page = await gateway.admin("GET", "/")
        assert page.status_code == 200
        assert "default-src 'none'" in page.headers["content-security-policy"]
        for path in ("/admin/status", "/admin/requests", "/admin/requests/1"):
            assert (await gateway.http.get(gateway.admin_url + path)).status_code == 401
        assert (await status_command(gateway.admin_url, "--admin-key", "secret")).exit_code == 0


@pytest.mark.parametrize("hashing", ["string", "token"])
async def test_a_request_has_a_text_for_each_token_and_its_candidates(tmp_path, hashing):
    text = "Grüße, 世界 🙂\n  <b>and</b> more"
    async with gateway_on_sims(tmp_path, 2, routing={"hashing": hashing}) as gateway:
        reply = await gateway.chat(text)
        detail, record = await detail_of(gateway, reply), await gateway.record_of(reply)
    [part] = detail["prompt"]["parts"]
    assert part["ids"] == record["prompt_token_ids"]
    assert len(part["texts"]) == len(part["ids"])
    assert text in "".join(part["texts"])
    assert len(detail["decision"]["candidates"]) == 2


async def test_ids_that_the_tokenizer_would_not_have_made_still_get_their_texts(tmp_path):
    async with gateway_on_sims(tmp_path) as gateway:
        letters = [(await gateway.post("/tokenize", {"prompt": c})).json() for c in "there"]
        detail = await detail_of(
            gateway, await gateway.complete([t["tokens"][-1] for t in letters])
        )
    assert detail["prompt"]["parts"][0]["texts"] == list("there")


async def test_a_long_prompt_is_shown_at_its_ends_and_where_the_cache_ends(tmp_path):
    ids = [100 + n % 97 for n in range(8000)]
    async with gateway_on_sims(tmp_path) as gateway:
        await gateway.complete(ids[:4000])
        detail = await detail_of(gateway, await gateway.complete(ids))
    parts = detail["prompt"]["parts"]
    assert [part["start"] for part in parts] == [0, detail["cached_tokens"] - 1000, 7000]
    assert parts[-1]["ids"] == ids[7000:]


async def test_ids_are_shown_alone_if_the_model_has_no_tokenizer(tmp_path):
    model = {"tokenizer": "none"}
    async with scripted() as replica, gateway_before(tmp_path, replica, model=model) as gateway:
        detail = await detail_of(gateway, await gateway.complete([5, 6, 7]))
    assert detail["prompt"]["parts"] == [{"start": 0, "ids": [5, 6, 7], "texts": None}]


@pytest.mark.parametrize("wish", [{"enabled": False}, {"sample": 0}])
async def test_prompts_go_once_the_token_log_is_told_not_to_keep_them(tmp_path, wish):
    async with gateway_on_sims(tmp_path) as gateway:
        before = await gateway.chat(STORY)
        assert (await detail_of(gateway, before))["prompt"]
        settings = gateway.gateway.settings
        log = msgspec.structs.replace(settings.token_log, **wish)
        await gateway.gateway.apply(msgspec.structs.replace(settings, token_log=log))
        for reply in (before, await gateway.chat(STORY)):
            detail = await detail_of(gateway, reply)
            assert (detail["prompt"], detail["model"]) == (None, MODEL)
        assert (await get(gateway, "/admin/status"))["traffic"]["hit_rate"] > 0


async def test_refused_requests_are_listed_and_unknown_ones_explained(tmp_path):
    async with gateway_on_sims(tmp_path) as gateway:
        await gateway.chat("Hello")
        refused = await gateway.chat("Hello", model="\ud800", headers={"x-request-id": "a/b"})
        assert (await detail_of(gateway, refused))["status"] == 404
        listed = (await get(gateway, "/admin/requests"))["requests"]
        unknown = await get(gateway, "/admin/requests/nothing")
    assert [request["status"] for request in listed] == [404, 200]
    assert "prefixgate explain" in unknown["error"]["message"]


async def test_a_request_id_cannot_hide_a_record(tmp_path):
    async with gateway_on_sims(tmp_path) as gateway:
        first = await gateway.record_of(await gateway.chat("one"))
        await gateway.chat("two", {"x-request-id": first["id"]})
        shown = await gateway.admin("GET", f"/admin/requests/{first['id']}")
    assert shown.json()["request_id"] == first["request_id"]


async def test_requests_are_found_by_outcome_id_key_and_replica(tmp_path):
    keys = {"api_keys": [{"key": name, "name": name} for name in ("red", "blue")]}
    red, blue = ({"authorization": f"Bearer {name}"} for name in ("red", "blue"))
    async with gateway_on_sims(tmp_path, 2, server=keys) as gateway:
        refused = await gateway.chat("Hello", blue, temperature=-3)
        for engine in gateway.engines:
            engine.fault(status=500)
        failed = await gateway.chat("Hello", red)
        served = await gateway.chat("Hello", red)
        await gateway.records(3)

        async def found(**filters):
            listed = await get(gateway, "/admin/requests", params=filters)
            return sorted(request["status"] for request in listed["requests"])

        assert await found(status="errors") == [400, 500]
        assert await found(status="400") == await found(q="400") == await found(key="blue") == [400]
        assert (
            await found(q=" TEMPERATURE ")
            == await found(q=refused.headers["x-request-id"])
            == [400]
        )
        assert await found(
            q=served.json()["id"], replica=served.headers["x-prefixgate-replica"]
        ) == [200]
        assert await found(key="blue", status="5xx") == await found(model="other") == []
        assert (await gateway.admin("GET", "/admin/requests?status=bad")).status_code == 400
        assert (await detail_of(gateway, failed))["attempts"] == 2
        status = await get(gateway, "/admin/status")
    assert [status["traffic"][name] for name in ("errors", "refused", "retries")] == [1, 1, 1]
    assert [replica["traffic"]["failed_attempts"] for replica in status["replicas"]] == [1, 1]


async def test_a_frozen_replica_does_not_keep_the_others_from_giving_token_texts(tmp_path):
    async with gateway_on_sims(tmp_path, 2, health={"interval_s": 600}) as gateway:
        reply = await gateway.chat("Hello")
        gateway.engines[0].fault(hang=True)
        assert "Hello" in "".join((await detail_of(gateway, reply))["prompt"]["parts"][0]["texts"])


async def test_status_does_not_deny_requests_that_have_just_come(tmp_path):
    async with gateway_on_sims(tmp_path) as gateway:
        (model,) = gateway.gateway.core.serving
        model.measure = lambda *_: None
        assert "no online requests lately" in (await status_command(gateway.admin_url)).output
        await gateway.chat(STORY)
        table = (await status_command(gateway.admin_url)).output
    assert "requests lately" not in table
    assert "has not been measured yet" in table


async def test_status_gives_the_cause_of_a_replica_that_is_down_once(tmp_path):
    async with gateway_on_sims(tmp_path, 2) as gateway:
        gateway.engines[0].fault(dead=True)

        async def causes():
            return [it["problem"] for it in await gateway.replicas() if it["state"] == "failed"]

        await until(causes)
        (cause,) = await causes()
        table = (await status_command(gateway.admin_url)).output
    assert table.count(cause) == 1


async def test_a_command_names_its_own_option_for_the_model(tmp_path):
    async with gateway_on_sims(tmp_path) as gateway:
        words = ["load-weights", str(tmp_path), "--model", "no", "--admin-url", gateway.admin_url]
        done = await asyncio.to_thread(CliRunner().invoke, main, words)
    assert "Set --model to one of" in done.output


def test_an_empty_path_is_not_taken_for_the_current_folder():
    done = CliRunner().invoke(main, ["load-weights", ""])
    assert (done.exit_code, "PATH is empty" in done.output) == (2, True)


def test_the_usage_has_the_engines_arguments_last():
    assert "[CONFIG] [-- VLLM_ARGS]" in CliRunner().invoke(main, ["serve", "--help"]).output

"""Real vLLM with `speculation: ngram` and both tiers gives what it gives without drafts."""

import json

import pytest

from prefixgate.replicas.health.probe import parse_metrics
from tests.gateway.records.records import run
from tests.support import vllm
from tests.support.breaker import Break, breaker_before
from tests.support.gateway import (
    CHAT,
    COMPLETIONS,
    gateway_before,
    gateway_with,
    text_of,
    user,
)
from tests.support.texts import prose
from tests.support.waiting import until

pytestmark = [pytest.mark.real, pytest.mark.long]

KEY = "secret"
CODE = "def area(width, height):\n    return width * height\n\ndef border(width, height):\n"
TEXT = f"Repeat this code exactly, twice:\n{CODE}    return 2 * (width + height)\n"
LENGTH = 40
GREEDY = {"temperature": 0, "max_tokens": LENGTH}
ASKED = {
    CHAT: {"messages": [user(TEXT)], **GREEDY},
    COMPLETIONS: {"prompt": TEXT + CODE, **GREEDY},
    "/v1/messages": {"messages": [user(TEXT)], **GREEDY},
    "/v1/responses": {"input": TEXT, "temperature": 0, "max_output_tokens": LENGTH},
    "/generate": {"text": TEXT, "sampling_params": {"temperature": 0, "max_new_tokens": LENGTH}},
    "/inference/v1/generate": {"token_ids": [*range(900, 920)] * 3, "sampling_params": GREEDY},
}
LOGGING = {"token_log": {"output_ids": True}}


async def outcome(gateway, path, headers=None, **more):
    reply = await gateway.post(path, ASKED[path] | more, headers=headers or {})
    record = await gateway.record_of(reply)
    assert record["status"] == 200
    text = None
    if path in (CHAT, COMPLETIONS):
        text = text_of(reply)
    elif not more and path == "/v1/messages":
        text = reply.json()["content"][0]["text"]
    elif not more and path == "/v1/responses":
        text = reply.json()["output"][0]["content"][0]["text"]
    fields = ("prompt_token_ids", "output_token_ids", "prompt_tokens", "output_tokens")
    return text, *(record[name] for name in fields)


async def outcomes(gateway):
    whole = [await outcome(gateway, path) for path in ASKED]
    return whole + [await outcome(gateway, path, stream=True) for path in ASKED]


async def counters(gateway, url):
    page = await gateway.http.get(f"{url}/metrics", headers={"authorization": f"Bearer {KEY}"})
    return parse_metrics(page.content)


async def test_ngram_changes_no_output_and_report_foresees_its_gain(tmp_path):
    folders = plain, drafted, moved = [tmp_path / name for name in ("plain", "drafted", "moved")]
    for folder in folders:
        folder.mkdir()
    with vllm.serving(plain) as url:
        async with gateway_with(plain, [{"name": vllm.MODEL, "urls": [url]}], **LOGGING) as gateway:
            expected = await outcomes(gateway)
    model = {
        "name": vllm.MODEL,
        "gpus_per_replica": 0,
        "command": [vllm.program(), "serve"],
        "args": [*vllm.ARGS, "--num-gpu-blocks-override", "16", "--max-model-len", "448"],
        "env": vllm.ENV | {"VLLM_API_KEY": KEY},
        "cache": {"host_mb": 60, "disk": str(tmp_path / "kv"), "replies": True},
        "speculation": "ngram",
    }
    async with gateway_with(drafted, [model], wait=False, **LOGGING) as gateway:
        await until(gateway.all_ready, vllm.START_S)
        assert await outcomes(gateway) == expected
        [replica] = await gateway.replicas()

        # The estimate and the engine's own count cover the same requests.
        before = await counters(gateway, replica["url"])
        since = len(await gateway.records(1))
        for topic in range(6):
            await gateway.chat(f"Repeat this exactly: {prose(topic, 40)}", **GREEDY)
        records = (await gateway.records(since + 6))[since:]
        (log := tmp_path / "log").write_text("".join(json.dumps(it) + "\n" for it in records))
        report = json.loads(run("report", "--log", log, "--json").stdout)
        foreseen = report["speculation"]["tokens_per_step"]["ngram"]["4"]
        after = await counters(gateway, replica["url"])
        tokens = after.generated - before.generated
        counted = tokens / (tokens - after.accepted + before.accepted)
        print(f"Tokens a step: {counted:.2f} by the engine, {foreseen:.2f} by the report")
        assert counted > 1.2
        assert foreseen == pytest.approx(counted, rel=0.1)
        assert all(record["tokens_per_step"] >= 1 for record in records)

        await gateway.complete(prose("evicting", 380), max_tokens=1)
        assert await outcome(gateway, CHAT) == expected[0]
        assert (await counters(gateway, replica["url"])).hits["host"] > after.hits.get("host", 0)

        listed = {"name": vllm.MODEL, "tokenizer": vllm.MODEL, "api_key": KEY}
        async with (
            breaker_before(replica["url"], KEY) as breaker,
            gateway_before(moved, *breaker.replicas, model=listed, **LOGGING) as second,
        ):
            for number, path in enumerate(ASKED):
                breaker.plans[name := f"broken-{number}"] = [Break(after=6)]
                resumed = await outcome(second, path, {"x-request-id": name}, stream=True)
                assert resumed == expected[len(ASKED) + number]
            assert all("resumed" in it["warnings"] for it in await second.records(len(ASKED)))

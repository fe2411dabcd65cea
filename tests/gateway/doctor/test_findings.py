import json
import re
from uuid import uuid4

import pytest

from prefixgate.config.loader import build_settings
from prefixgate.gateway.doctor import cache_checks
from prefixgate.gateway.doctor.examination import examine
from tests.gateway.doctor.support import (
    altered,
    events_flag,
    findings_on,
    findings_with,
    reports_on,
    troubles,
)
from tests.support import sim as sim_support
from tests.support.scripted import scripted
from tests.support.sim import BOS, BOS_ID, TOOLS, sim_engine
from tests.support.tool_loop import SYSTEM_FIRST
from tests.support.waiting import free_port

OWN_TOKENIZER = {"tokenizer": "sim"}
CONTENT = "{% for m in messages %}{{ m.content }}{% endfor %}"
RESPONSES_RENDER = "/v1/responses/render"


async def test_an_engine_with_every_flag_passes_and_its_cache_is_not_reset(tmp_path_factory):
    flags = ("--enable-per-request-metrics", "--block-size", 32, "--num-gpu-blocks-override", 128)
    async with sim_engine(*flags, *TOOLS, *events_flag(tmp_path_factory.mktemp("e"))) as sim:
        findings = await findings_on(sim.url, model=OWN_TOKENIZER)
        assert not any("reset" in request.path for request in sim.received)
    assert [name for name, f in findings.items() if f.level != "ok"] == []
    assert "4,096 tokens in blocks of 32" in findings["metrics"].seen
    assert "64 of 65" in findings["cached_tokens"].seen


async def test_each_missing_flag_is_named_with_its_cost(monkeypatch):
    monkeypatch.setattr(sim_support, "DEFAULTS", ["--port", "0", "--sim-speed", "inf", *TOOLS])
    findings = await findings_with()
    flags = {
        "timings": "--enable-per-request-metrics",
        "render": "--enable-scale-out",
        "cached_tokens": "--enable-prompt-tokens-details",
        "kv_events": "--kv-events-config",
    }
    assert troubles(findings) == dict.fromkeys(flags, "warning")
    for name, flag in flags.items():
        assert flag in findings[name].change
        assert findings[name].cost


async def test_events_without_a_replay_endpoint_are_a_warning(tmp_path_factory):
    findings = await findings_with(*events_flag(tmp_path_factory.mktemp("e"), replay=False))
    assert "replay_endpoint" in findings["kv_events"].change


async def test_events_that_are_offered_must_really_arrive(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(cache_checks, "_EVENT_WAIT_S", 0.05)
    flag = events_flag(tmp_path_factory.mktemp("e"))
    listing = {"/kv_event_sources": (200, f'{{"0": {flag[1]}}}')}  # Those of another engine.
    async with sim_engine(*flag), altered(replies=listing) as url:
        assert "no usable one arrived" in (await findings_on(url))["kv_events"].seen


@pytest.mark.parametrize(
    ("edit", "check", "seen"),
    [
        (lambda b: b.pop("return_token_ids", 0), "token_ids", "streamed /v1/chat/completions"),
        (lambda b: b.pop("stream_options", 0) and b.pop("return_token_ids"), "resume", "its ids"),
        (lambda b: b.pop("kv_transfer_params", 0), "resume", "ignores the ids"),
        (lambda b: b.update(cache_salt=uuid4().hex), "cached_tokens", "0 of 33"),
        (lambda b: "max_tokens" in b and b.update(add_special_tokens=True), "render", "other ids"),
    ],
)
async def test_a_feature_is_judged_by_what_the_engine_does(edit, check, seen):
    async with altered(edit=edit) as url:
        finding = (await findings_on(url))[check]
    assert finding.level == "warning"
    assert seen in finding.seen


@pytest.mark.parametrize(
    ("path", "reply", "check", "level"),
    [
        ("/version", (200, '{"version": "9.0.0"}'), "version", "ok"),
        ("/is_sleeping", (200, '{"is_sleeping": false}'), "dev_mode", "warning"),
        ("/metrics", (404, ""), "metrics", "warning"),
        ("/v1/models", (404, ""), "model", "warning"),
        ("/tokenize", (404, ""), "bos", "warning"),
        ("/detokenize", (404, ""), "resume", "warning"),
        ("/v1/chat/completions", (400, '{"error": "give a chat template"}'), "chat", "warning"),
        ("/v1/chat/completions", (500, ""), "chat", "broken"),
        ("/v1/completions", (200, "<html>"), "completions", "broken"),
        ("/v1/completions", (404, ""), "completions", "broken"),
        (RESPONSES_RENDER, (200, f'{{"token_ids": [{BOS_ID}, 7]}}'), "responses_bos", "ok"),
    ],
)
async def test_a_route_that_answers_otherwise_changes_its_finding(path, reply, check, level):
    async with altered(replies={path: reply}) as url:
        assert (await findings_on(url))[check].level == level


async def test_a_model_that_only_embeds_is_not_broken():
    replies = {"/v1/completions": (404, ""), "/v1/embeddings": (200, "{}")}
    async with altered(replies=replies) as url:
        findings = await findings_on(url)
    assert not troubles(findings)
    assert "/v1/embeddings" in findings["completions"].seen


async def test_another_template_disagrees_until_the_settings_repeat_it():
    flag = ["--chat-template", BOS + CONTENT]
    token = {"routing": {"hashing": "token"}}
    finding = (await findings_with(*flag, model=OWN_TOKENIZER, **token))["template"]
    assert "/v1/chat/completions differ from its own at token 1" in finding.seen
    assert "one more call" in finding.cost
    repeated = await findings_with(*flag, model={**OWN_TOKENIZER, "args": flag}, **token)
    assert repeated["template"].level == "ok"


async def test_a_missing_tokenizer_is_broken_only_where_the_gateway_needs_it(tmp_path):
    model = {"tokenizer": str(tmp_path)}
    local = {"hashing": "token", "tokenize": "local"}
    assert (await findings_with(model=model))["template"].level == "warning"
    assert (await findings_with(model=model, routing=local))["template"].level == "broken"


@pytest.mark.parametrize(
    ("count", "policy", "seen"),
    [(0, "fix", "lacks the BOS"), (2, "fix", "two BOS"), (1, "warn", "gets a second BOS")],
)
async def test_a_prompt_must_start_with_one_bos(count, policy, seen):
    flag = ("--chat-template", BOS * count + CONTENT)
    finding = (await findings_with(*flag, tokens={"double_bos": policy}))["bos"]
    assert finding.level == "warning"
    assert seen in finding.seen


async def test_replicas_of_one_model_are_compared():
    async with sim_engine() as a, sim_engine() as b, sim_engine("--chat-template", CONTENT) as c:
        _, same, other = await reports_on(a.url, b.url, c.url)
    assert (same["agreement"].level, other["agreement"].level) == ("ok", "warning")


async def test_discovered_replicas_are_checked_and_none_is_launched():
    async with sim_engine() as sim:
        (findings,) = await reports_on(model={"dns": f"127.0.0.1:{sim.port}"})
        assert sim.requests
    assert findings["chat"].level == "ok"


async def test_another_served_name_is_a_warning():
    findings = await findings_with("--served-model-name", "other")
    assert (findings["model"].level, findings["chat"].level) == ("warning", "ok")


async def test_an_engine_with_no_tokenizer_needs_tokens_only():
    assert "tokens_only" in (await findings_with("--tokens-only"))["completions"].change
    findings = await findings_with("--tokens-only", model={**OWN_TOKENIZER, "tokens_only": True})
    assert set(troubles(findings)) == {"timings", "kv_events"}


async def test_a_replica_that_is_down_or_refuses_the_key_is_broken():
    async with sim_engine("--api-key", "right-key") as sim:
        down, refusing = await reports_on(f"http://127.0.0.1:{free_port()}", sim.url)
        admitted = await findings_on(sim.url, model={"api_key": "right-key"})
    assert troubles(down) == troubles(refusing) == {"reach": "broken"}
    assert "api_key" in refusing["reach"].change
    assert admitted["chat"].level == "ok"


async def test_a_hung_engine_is_broken_after_the_stall_time():
    async with sim_engine() as sim:
        sim.fault(cut="stall", count=None)
        findings = await findings_on(sim.url, health={"stall_s": 3})
    assert "within 3 s" in findings["completions"].seen
    assert findings["completions"].level == "broken"


async def test_a_server_that_ignores_streaming_is_broken():
    async with scripted() as replica:
        assert (await findings_on(replica.url))["completions"].level == "broken"


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"\xff\x00",
        b"[]",
        b'{"x":' + b"[" * 100_000,
        json.dumps({"data": [{"id": "", "max_model_len": "x"}], "version": 1, "tokens": [-1]}),
        json.dumps({"token_ids": ["a"], "tokens": [], "choices": [None], "0": 1}),
    ],
    ids=["empty", "binary", "list", "deep", "types", "nulls"],
)
async def test_odd_replies_end_in_findings(body):
    paths = ["/version", "/metrics", "/v1/models", "/kv_event_sources", "/is_sleeping", "/tokenize"]
    paths += ["/detokenize", "/v1/completions/render", "/v1/chat/completions", RESPONSES_RENDER]
    async with altered(replies=dict.fromkeys(paths, (200, body))) as url:
        findings = await findings_on(url, model=OWN_TOKENIZER)
    assert (findings["completions"].level, findings["chat"].level) == ("ok", "broken")
    assert findings["render"].level == findings["metrics"].level == "warning"


async def test_the_tiers_of_an_engine_that_it_launches_are_timed(tmp_path):
    cache = {"host_mb": 1024, "disk": str(tmp_path / "kv")}
    model = {"name": "m", "engine": "sim", "args": ["--block-size", "32"], "cache": cache}
    (report,) = await examine(build_settings({"models": [model]}, "the test"))
    seen = next(finding.seen for finding in report.findings if finding.check == "tiers")
    assert "holds 8,192 tokens. 2,049 tokens took" in seen
    assert re.search("ms with 2,048 from host memory, .* ms with 2,048 from the disk", seen)


async def test_a_running_engines_tiers_are_read_from_its_counters_and_judged_by_size():
    page = b"""vllm:cache_config_info{block_size="16",kv_cache_size_tokens="6400"} 1.0
vllm:kv_offload_config_info{cpu_kv_cache_size_tokens="3200"} 1.0
vllm:prompt_tokens_cached_by_source_total{source="host"} 1600.0
vllm:kv_offload_load_bytes_total{engine="0"} 5e9
vllm:kv_offload_load_time_total{engine="0"} 0.25
"""
    async with altered(replies={"/metrics": (200, page)}) as url:
        finding = (await findings_on(url))["tiers"]
    assert "1,600 tokens have come from host memory, at 20.00 GB/s" in finding.seen
    assert (finding.level, "host_mb" in finding.change) == ("warning", True)


@pytest.mark.parametrize(("ignores_ids", "level"), [(False, "ok"), (True, "warning")])
async def test_an_engine_that_ignores_prompt_ids_is_told_its_missing_flag(ignores_ids, level):
    async with sim_engine() as sim:
        sim.inference.quirks.doubles_bos_on_responses = True
        sim.inference.quirks.ignores_prompt_ids = ignores_ids
        findings = await findings_on(sim.url)
    for finding in (findings["resume"], findings["responses_bos"]):
        assert finding.level == level
        assert ("--enable-prompt-token-ids" in (finding.change or "")) == ignores_ids


async def test_an_engine_without_a_tool_parser_is_told_which_one_it_needs():
    finding = (await findings_with(model=OWN_TOKENIZER))["tools"]
    assert finding.level == "warning"
    assert "--enable-auto-tool-choice --tool-call-parser hermes" in finding.change


async def test_a_model_that_reasons_is_told_to_use_a_parser(tmp_path):
    (tmp_path / "script").write_text("- reply: <think>So be it.</think>Ten.")
    script = ("--sim-script", tmp_path / "script")
    assert "--reasoning-parser" in (await findings_with(*script))["reasoning"].change
    parsed = await findings_with(*script, "--reasoning-parser", "qwen3")
    assert parsed["reasoning"].level == "ok"


@pytest.mark.parametrize(("policy", "level"), [("fix", "ok"), ("warn", "warning")])
async def test_late_system_messages_that_would_move_are_named(policy, level):
    flags = ("--chat-template", SYSTEM_FIRST)
    finding = (await findings_with(*flags, tokens={"late_system": policy}))["late_system"]
    assert (finding.level, "developer or system" in finding.seen) == (level, True)

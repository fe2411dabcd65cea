import json
from http.client import HTTPConnection

import pytest

from tests.support.sim_client import COMPLETIONS, keys
from tests.support.waiting import wait_until

LABELLED = [
    "num_requests_running",
    "num_requests_waiting",
    "kv_cache_usage_perc",
    "num_preemptions_total",
    "prompt_tokens_cached_total",
    "time_to_first_token_seconds_count",
    "inter_token_latency_seconds_sum",
    "request_queue_time_seconds_count",
    "request_prefill_time_seconds_count",
    "e2e_request_latency_seconds_count",
]


def test_health_and_version(engine):
    health = engine.get("/health")
    assert (health.status_code, health.content) == (200, b"")
    assert keys(engine.get("/version").json()) == "version"


def test_the_list_of_models(engine, running):
    listed = engine.get("/v1/models").json()
    [card] = listed["data"]
    assert keys(listed) == "object data"
    assert keys(card) == "id object created owned_by root parent max_model_len permission"
    assert (card["id"], card["owned_by"], card["max_model_len"]) == (running.model, "vllm", 4096)


def test_metrics_have_their_labels(engine, running):
    labels = {sample.name.removeprefix("vllm:"): sample.labels for sample in engine.samples()}
    usual = {"engine": "0", "model_name": running.model}
    assert {name: labels.get(name) for name in LABELLED} == dict.fromkeys(LABELLED, usual)
    assert set(labels["request_success_total"]) == {*usual, "finished_reason"}
    assert set(labels["prompt_tokens_by_source_total"]) == {*usual, "source"}
    assert set(labels["num_requests_waiting_by_reason"]) == {*usual, "reason"}


def test_the_size_of_the_cache(engine, block):
    info = engine.cache_info()
    assert int(info["kv_cache_size_tokens"]) == int(info["num_gpu_blocks"]) * block
    assert (info["enable_prefix_caching"], info["sliding_window"]) == ("True", "None")
    assert "model_name" not in info


def test_counters_count_tokens(engine, block, salt):
    prompt = [20] * (block + 3)
    expected = {
        "prompt_tokens_total": 2 * len(prompt),
        "prefix_cache_queries_total": 2 * len(prompt),
        "prefix_cache_hits_total": block,
        "generation_tokens_total": 6,
        "request_success_total": 2,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 4,
    }
    before = {name: engine.metric(name) for name in expected}
    for _ in range(2):
        engine.complete(prompt, cache_salt=salt, ignore_eos=True)
    assert {name: engine.metric(name) - before[name] for name in expected} == expected


@pytest.mark.parametrize("stream", [False, True])
def test_closing_the_connection_cancels_the_work(engine, stream):
    before = engine.metric("generation_tokens_total")
    body = {"prompt": "One", "max_tokens": 4000, "ignore_eos": True, "stream": stream}
    connection = HTTPConnection(engine.base_url.host, engine.base_url.port)
    try:
        connection.request(
            "POST", COMPLETIONS, json.dumps(body), {"content-type": "application/json"}
        )
        wait_until(lambda: engine.metric("num_requests_running") == 1)
        assert engine.metric("kv_cache_usage_perc") > 0
        assert engine.post("/reset_prefix_cache").json() == {"success": False}
    finally:
        connection.close()
    wait_until(lambda: engine.metric("num_requests_running") == 0)
    assert engine.metric("kv_cache_usage_perc") == 0
    assert engine.metric("generation_tokens_total") - before < 4000

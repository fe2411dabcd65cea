"""Pause, sleep and weight versions. Each test leaves the engine running."""

import json

import pytest

from tests.support.sim_client import COMPLETIONS

IDS = list(range(100, 170))


@pytest.fixture
def post(engine):
    def call(path, **body):
        engine.post(path, json=body or None).raise_for_status()

    yield call
    call("/wake_up")
    call("/resume")
    call("/update_weight_version", new_version="default")


def sleep_state(engine):
    samples = (each for each in engine.samples() if each.name == "vllm:engine_sleep_state")
    return [sample.labels["sleep_state"] for sample in samples if sample.value]


def choices_of(stream):
    lines = (line for line in stream.iter_lines() if line.startswith("data: {"))
    return (choice for line in lines for choice in json.loads(line[6:])["choices"])


def generating(engine, tokens):
    body = {"prompt": IDS[:4], "max_tokens": tokens, "ignore_eos": True, "return_token_ids": True}
    return engine.stream("POST", COMPLETIONS, json=body | {"stream": True})


def test_only_the_gauge_tells_a_sleep_from_a_pause(engine, post):
    assert engine.get("/is_paused").json() == {"is_paused": False}
    post("/pause?mode=keep")
    assert (engine.get("/is_paused").json()["is_paused"], sleep_state(engine)) == (True, ["awake"])
    post("/sleep?level=1&mode=keep")
    assert engine.get("/is_paused").json()["is_paused"]
    assert sleep_state(engine) == ["weights_offloaded"]
    assert engine.get("/health").status_code == 200
    post("/wake_up")
    assert (engine.get("/is_paused").json()["is_paused"], sleep_state(engine)) == (False, ["awake"])


def test_a_second_pause_empties_the_cache_that_the_first_kept(engine, post, block, salt):
    engine.cached(IDS, cache_salt=salt)
    post("/pause?mode=keep&clear_cache=false")
    post("/resume")
    assert engine.cached(IDS, cache_salt=salt) == 2 * block
    with generating(engine, 20) as stream:
        choices = choices_of(stream)
        first = next(choices)
        post("/pause?mode=keep&clear_cache=false")
        post("/pause?mode=keep&clear_cache=true")
        post("/resume")
        assert sum(len(choice["token_ids"]) for choice in (first, *choices)) == 20
    assert engine.cached(IDS, cache_salt=salt) == 0


def test_an_abort_reaches_a_request_that_is_frozen(engine, post):
    with generating(engine, 2000) as stream:
        choices = choices_of(stream)
        next(choices)
        post("/pause?mode=keep&clear_cache=false")
        post("/pause?mode=abort&clear_cache=false")
        assert [*choices][-1]["finish_reason"] == "abort"


def test_it_keeps_the_name_that_its_weights_are_given(engine, post):
    assert engine.get("/weight_info").json() == {"weight_version": "default"}
    post("/update_weight_version", new_version="(incomplete)")
    assert engine.get("/weight_info").json() == {"weight_version": "(incomplete)"}

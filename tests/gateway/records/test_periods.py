"""Choosing records by time, model and key, for `report` and `failures`."""

import gzip
import json
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefixgate.gateway.records.analysis.misses import find_misses
from prefixgate.gateway.records.reader import Selection
from prefixgate.gateway.records.record import TokenizerName, without_input
from prefixgate.gateway.timespec import unix_time
from tests.gateway.records.records import record, run, save, time_of

PROMPT = list(range(100, 229))
DAY = 86400


@pytest.fixture
def log(tmp_path):
    """Hits on the first day. On the second, the replica has restarted before each prompt."""
    good = [record(f"a{n}", PROMPT, n, cached_tokens=128 * bool(n), key="red") for n in range(10)]
    bad = [record(f"b{n}", PROMPT, DAY + n, replica_generation=n, key="blue") for n in range(5)]
    return save(tmp_path / "log", [*good, *bad])


def report(log, *words):
    return json.loads(run("report", "--log", log, "--json", *words).stdout)


@pytest.mark.parametrize("words", [["--since", time_of(DAY)], ["--key", "blue"]])
def test_records_that_are_left_out_still_explain_those_that_count(log, words):
    shown = report(log, *words)
    assert (shown["records"], shown["cached_tokens"]) == (5, 0)
    assert (shown["causes"][0]["cause"], shown["causes"][0]["prompts"]) == ("replica_restarted", 5)


def test_until_and_model_choose_too_and_an_empty_choice_is_said(log):
    assert report(log, "--until", time_of(4), "--model", "m")["records"] == 4
    assert "No record matches" in run("report", "--log", log, "--model", "n").stderr


@pytest.mark.parametrize(("until", "compare"), [(DAY + 60, ["1d"]), (2 * DAY, [])])
def test_a_comparison_names_the_cause_that_grew(log, until, compare):
    words = ["--since", time_of(DAY), "--until", time_of(until), "--compare", *compare]
    shown = report(log, *words)
    assert (shown["before"]["records"], shown["records"]) == (10, 5)
    assert shown["changes"][0] == {"cause": "replica_restarted", "before": 0, "after": 128 / 129}
    assert "Grew most: The replica restarted" in run("report", "--log", log, *words).stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--compare"], "needs --since"),
        (["--since", "1h", "--compare", "yesterday"], "not a span"),
        (["--since", "soon"], "neither a span"),
        (["--since", "1h", "--until", "2h"], "the period is empty"),
        (["--since", "999999999w", "--compare"], "nothing to compare"),
    ],
)
def test_a_period_that_cannot_be_used_is_named(log, words, message):
    assert message in run("report", "--log", log, *words).output


@settings(max_examples=30, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 8)), max_size=12), st.integers(0, 12))
def test_two_periods_add_up_to_the_whole(prompts, cut):
    records = [
        record(n, list(range(first, first + 129)), n, cached_tokens=16 * blocks)
        for n, (first, blocks) in enumerate(prompts)
    ]
    at = unix_time(time_of(cut))

    def lost(chosen):
        misses = find_misses(records, lambda *_: None, counted=chosen)
        return sum(loss.tokens for loss in misses.losses.values())

    whole = sum(129 - 16 * blocks for _, blocks in prompts)
    assert lost(Selection(until=at)) + lost(Selection(since=at)) == whole


@pytest.mark.parametrize("field", ["rank", "prefill_rank"])
def test_each_rank_has_a_cache_of_its_own(tmp_path, field):
    split = {"prefill_replica": "p-0"} if field == "prefill_rank" else {}
    log = save(tmp_path / "log", [record(n, PROMPT, n, **{field: n}, **split) for n in range(2)])
    assert {row["cause"] for row in report(log)["causes"]} >= {"sent_elsewhere"}


def test_failures_that_differ_only_in_numbers_have_one_cause(tmp_path):
    records = [record(n, status=400, error=f"It has {n}000 tokens.", key="red") for n in range(3)]
    old = {"warnings": ["queue_full"], "details": {"queue_full": {"message": "Full.\x1b[2J"}}}
    records += [record("old", status=429, **old), record("left", status=499), record("good")]
    log = save(tmp_path / "log", records)
    shown = json.loads(run("failures", "--log", log, "--json", "--limit", 2).stdout)
    assert [shown[name] for name in ("requests", "failed", "clients_left")] == [6, 4, 1]
    assert [(it["count"], it["keys"]) for it in shown["causes"]] == [(3, {"red": 3}), (1, {})]
    assert [row["id"] for row in shown["newest"]] == ["old", "2"]
    assert r"429: Full.\x1b[2J" in run("failures", "--log", log).stdout
    assert run("failures", "--log", log, "--key", "red").stdout.startswith("3 of 3")


def test_failures_are_dated_by_their_end_and_retries_by_their_start(tmp_path):
    moved = {"details": {"resumed": ["Gone."]}, "total_ms": 60_000}
    records = [
        record("failed", status=502, error="Gone.", total_ms=50_000),
        record("moved last", sent_ms=40_000, **moved),
        record("moved first", sent_ms=35_000, **moved),
    ]
    words = ["failures", "--log", save(tmp_path / "log", records), "--json"]
    shown = json.loads(run(*words, "--since", time_of(30)).stdout)
    assert [row["time"] for row in shown["newest"]] == [time_of(50)]
    assert [cause["newest"]["time"] for cause in shown["retried"]] == [time_of(40)]
    assert json.loads(run(*words, "--until", time_of(30)).stdout)["requests"] == 0


def test_a_gzipped_log_reads_like_the_plain_one_and_a_cut_one_is_named(log, tmp_path):
    packed = tmp_path / "log.gz"
    packed.write_bytes(gzip.compress(log.read_bytes()))
    assert report(packed) == report(log)
    packed.write_bytes(packed.read_bytes()[:-9])
    assert "compressed file is damaged" in run("report", "--log", packed).stderr


def test_a_records_tokenizer_is_never_fetched(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *where, **_: asked.append(where) or [])
    log = save(tmp_path / "log", [record("a", tokenizer=TokenizerName("acme/secret-model"))])
    assert "is not on this machine" in run("explain", "cmpl-request-a", "--log", log).stderr
    assert asked == []


def test_an_error_can_be_had_without_the_request_that_it_quotes():
    error = "1 validation error: {'loc': ('body', 'n'), 'msg': 'Bad', 'input': {'prompt': 'hush'}}"
    assert without_input(error) == "1 validation error: {'loc': ('body', 'n'), 'msg': 'Bad'…"

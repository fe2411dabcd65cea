"""What the status page keeps of recent traffic."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Raw

from prefixgate.config.settings import TokenLogSettings
from prefixgate.gateway.core.activity import Activity
from prefixgate.gateway.core.traffic import RecentRequests
from prefixgate.gateway.records.record import NULL, Record, ending_of
from prefixgate.gateway.relay.recorder import RecentRecords

MIB = 1 << 20


def record(id_="r", **fields):
    given = {"time": "", "request_id": "", "route": "", "model": "m", "status": 200}
    return Record(id=str(id_), **given | fields)


def count_in(activity, now=1, **fields):
    activity.add(ended := record(**fields), ending_of(ended), "m", now)


def kept(recent, count):
    return list(filter(None, map(recent.find, map(str, range(count)))))


def test_only_the_newest_records_stay():
    recent = RecentRecords(TokenLogSettings())
    for n in range(600):
        recent.add(record(n))
    assert [r.id for r in kept(recent, 600)] == [str(n) for n in range(100, 600)]


def test_a_failure_outlasts_any_number_of_other_endings():
    recent, listed = RecentRecords(TokenLogSettings()), RecentRequests()
    for n, status in enumerate([502, *[200, 400, 499] * 1100]):
        recent.add(record(n, status=status))
        listed.add(ended := record(n, status=status), ending_of(ended), None)
    assert recent.find("0").status == listed.find("0").summary.status == 502
    assert recent.find("1") is listed.find("1") is None
    assert [request.id for request in listed.search({})][:2] == ["3300", "3299"]


@given(st.lists(st.integers(0, 20 * MIB), min_size=1, max_size=12))
def test_the_ids_stay_within_their_bound_and_the_newest_record_is_always_there(sizes):
    recent, room = RecentRecords(TokenLogSettings()), memoryview(bytes(20 * MIB))
    for n, size in enumerate(sizes):
        recent.add(record(n, prompt_token_ids=Raw(room[:size])))
        assert recent.find(str(n))
        assert sum(len(r.prompt_token_ids) for r in kept(recent, n + 1)) <= 16 * MIB


def test_prompts_are_kept_for_the_sampled_share():
    random.seed(1)
    recent = RecentRecords(TokenLogSettings(sample=0.2))
    for n in range(500):
        recent.add(record(n, prompt_token_ids=Raw(b"[1]")))
    assert 70 < sum(r.prompt_token_ids is not NULL for r in kept(recent, 500)) < 130


def test_a_window_does_not_change_while_a_thread_adds_it_up():
    activity = Activity(0)
    count_in(activity, key="k", first_token_ms=5)
    window = activity.window(1)
    before = window.summary(), window.of_keys()
    count_in(activity, key="k", status=400)
    count_in(activity, key="k", first_token_ms=900)
    assert (window.summary(), window.of_keys()) == before


def test_traffic_leaves_the_window_and_then_the_history():
    activity = Activity(0)
    count_in(activity, prompt_tokens=100, cached_tokens=25)
    count_in(activity, prompt_tokens=900, status=502)
    summary = activity.window(10).summary()
    assert (summary["hit_rate"], summary["errors"], summary["requests_per_s"]) == (0.25, 1, 0.2)
    assert activity.window(10).summary(model="other")["requests"] == 0
    assert activity.window(70).summary()["hit_rate"] is None
    assert sum(piece["requests"] for piece in activity.history(70)) == 2
    assert sum(piece["requests"] for piece in activity.history(130)) == 0


def test_a_busy_replica_weighs_in_the_quantiles_by_its_requests():
    random.seed(1)
    activity = Activity(0)
    for n in range(5000):
        count_in(activity, replica="busy", first_token_ms=n / 50)
    for _ in range(100):
        count_in(activity, replica="slow", first_token_ms=9000)
    summary = activity.window(2).summary()
    assert summary["first_token_p50_ms"] == pytest.approx(51, abs=15)
    assert summary["first_token_p95_ms"] < 100
    assert activity.window(2).summary(replica="slow")["first_token_p50_ms"] == 9000

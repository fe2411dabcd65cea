"""`make chaos` and `make soak`, scaled down, and that their checks can fail."""

import sys

import pytest

from tests.chaos.asking import question
from tests.chaos.faults import FAULTS
from tests.chaos.limits import Scale, limits
from tests.chaos.mixed import mixed
from tests.chaos.soak import flatness, soak
from tests.chaos.stage import MIB, PATIENCE_S
from tests.chaos.storm import Answers, Record, judge, storm

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the trials need Linux"),
    pytest.mark.timeout(300),
]


def failed(findings):
    return [finding.text for finding in findings if not finding.holds]


@pytest.mark.slow
async def test_no_request_is_lost_through_one_fault_of_each_kind(tmp_path):
    assert failed(await storm(tmp_path, requests=180, faults=len(FAULTS), seed=1, say=print)) == []


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_orders_and_limits_hold_through_a_short_storm_of_features_and_faults(tmp_path):
    assert failed(await mixed(tmp_path, events=20, seed=1, say=print)) == []


@pytest.mark.slow
async def test_each_excess_is_refused_under_a_memory_cap_while_a_stream_goes_on(tmp_path):
    scale = Scale(
        body_mib=16,
        stalled=150,
        refusals=20,
        pause_s=PATIENCE_S,
        server={"max_body_mb": 1, "read_timeout_s": 3},
        routing={"max_queue": 20},
    )
    assert failed(await limits(tmp_path, scale, print)) == []


async def test_a_short_soak_fails_no_request(tmp_path):
    requests, _memory, output = await soak(tmp_path, 1, 20, warm_up=10)  # Too short to be flat.
    assert failed([requests, output]) == []


def test_memory_may_grow_only_in_the_warm_up():
    assert flatness([min(n, 20) * MIB for n in range(100)]).holds
    assert not flatness([n * MIB // 20 for n in range(100)]).holds


RIGHT, LOGGED = ("text", 2, 1), Record("1-0", 200, [5, 6], 1)


@pytest.mark.parametrize(
    ("given", "log", "complaint"),
    [
        (None, [LOGGED], "1 of 1 requests failed"),
        (("texttext", 2, 1), [LOGGED], "1 differ"),
        (("text", 3, 1), [LOGGED], "1 differ"),
        (RIGHT, [], "1 lack"),
        (RIGHT, [LOGGED, LOGGED], "1 lack"),
        (RIGHT, [Record("1-0", 200, None, 1)], "1 lack"),
        (RIGHT, [LOGGED, Record("other", 200, [5], 1)], "2 records"),
    ],
)
def test_a_lost_or_changed_answer_or_record_is_noticed(given, log, complaint):
    answers = Answers([question(1, 0)], {"1-0": given}, {} if given else {"1-0": "HTTP 502"})
    assert complaint in failed(judge(answers, {"1-0": RIGHT}, log))[0]

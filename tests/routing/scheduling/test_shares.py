"""Fair shares between accounts, and the sequence slots that they need the gateway to know."""

import pytest

from prefixgate.routing.messages import EngineLoad, Expired, Job, QueueFull
from tests.routing.scheduling.support import SILENT, Bench, as_tokens, ids


def job(account, number, tokens=20, **fields):
    return Job(as_tokens(ids(f"{account} {number}", tokens)), account=account, **fields)


def flood(bench, account, count, tokens=20, **fields):
    jobs = [job(account, number, tokens, **fields) for number in range(count)]
    return jobs, [lease for each in jobs if (lease := bench.scheduler.submit(each, bench.now))]


def next_after(bench, lease):
    bench.scheduler.done(lease, SILENT, bench.now)
    return [each.job for each in bench.scheduler.due(bench.now)]


@pytest.mark.parametrize("freed", range(4))
@pytest.mark.parametrize("fields", [{"account": "light"}, {"account": "heavy", "priority": -9}])
def test_a_light_account_or_an_urgent_job_takes_the_next_slot_wherever_it_is(fields, freed):
    bench = Bench("AB", {"slots": 2})
    _, running = flood(bench, "heavy", 50)
    waiting = job(number="late", **fields)
    assert (len(running), bench.scheduler.submit(waiting, bench.now)) == (4, None)
    assert next_after(bench, running[freed]) == [waiting]


def test_a_flood_stays_out_of_a_light_jobs_step_until_its_first_token_or_for_a_few_steps():
    def flood_waits_s(streamed, first_token_s=None):
        bench = Bench("A")
        flood(bench, "heavy", 20, 1000)
        light, lease = job("light", 0, 300, streamed=streamed), None
        bench.scheduler.submit(light, 0)
        while lease is None:
            now = bench.scheduler.next_due
            lease = next((each for each in bench.scheduler.due(now) if each.job is light), None)
        sent_at = now
        if first_token_s:
            bench.scheduler.first_token(lease, now := now + first_token_s)
        while not bench.scheduler.due(now):
            now = bench.scheduler.next_due
        return now - sent_at

    # While a light key is active, a prefill goes up to one step, of 9 ms, after its engine is free.
    assert 0.05 <= flood_waits_s(True, first_token_s=0.05) < 0.06 < flood_waits_s(True)
    assert 0.05 < flood_waits_s(True) - flood_waits_s(False) < 0.1


def test_priority_goes_before_a_fair_share():
    bench = Bench("A", {"slots": 1})
    (_, urgent), (running,) = flood(bench, "heavy", 2, priority=-1)
    flood(bench, "light", 1)
    assert next_after(bench, running) == [urgent]


@pytest.mark.parametrize("limit", [{"max_queue": 3}, {"max_queue_mb": 3}])
def test_a_full_queue_refuses_the_newest_job_of_the_heaviest_account(limit):
    bench = Bench("A", {"slots": 1}, **limit)
    jobs, _ = flood(bench, "heavy", 4, body_bytes=2**20)
    flood(bench, "light", 1, body_bytes=2**20)
    assert bench.scheduler.due(0) == [Expired(jobs[-1], retry_after_s=1.0)]
    with pytest.raises(QueueFull):
        flood(bench, "heavy", 1, body_bytes=2**20)


def gauges(bench, running, waiting, usage=0.1, readings=2):
    for _ in range(readings):
        bench.now += 2
        bench.scheduler.engine_load("A", EngineLoad(running, waiting, usage), bench.now)


@pytest.mark.parametrize(("usage", "sent"), [(0.1, 0), (0.95, 5)])
def test_slots_are_learned_from_a_queue_that_memory_does_not_explain(usage, sent):
    bench = Bench("A")
    flood(bench, "", 6)
    gauges(bench, 4, 2, usage)
    assert len(flood(bench, "", 5)[1]) == sent


def test_a_learned_limit_is_tested_and_dropped_if_it_was_wrong():
    bench = Bench("A")
    _, running = flood(bench, "", 5)
    gauges(bench, 4, 1)
    flood(bench, "", 20)
    assert next_after(bench, running[0]) == []
    gauges(bench, 4, 0, readings=31)
    assert len(bench.scheduler.due(bench.now)) == 1
    gauges(bench, 5, 0, readings=1)
    assert len(bench.scheduler.due(bench.now)) == 19


def test_until_the_slots_are_known_an_account_is_given_more_of_them_step_by_step():
    bench = Bench("A")
    gauges(bench, 0, 0)
    flood(bench, "heavy", 500, tokens=1)
    sent = []
    for _ in range(4):
        sent.append(bench.scheduler.in_flight("A"))
        gauges(bench, sent[-1], 0, readings=1)
        bench.scheduler.due(bench.now)
    assert sent == [32, 64, 128, 256]


def test_first_tokens_let_a_burst_in_without_waiting_for_the_gauges():
    bench = Bench("A")
    gauges(bench, 0, 0)
    _, running = flood(bench, "heavy", 500, tokens=1, streamed=True)
    for lease in running:
        bench.scheduler.first_token(lease, bench.now)
    assert (len(running), len(bench.scheduler.due(bench.now))) == (32, 32)

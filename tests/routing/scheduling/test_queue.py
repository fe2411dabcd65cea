from random import Random

import pytest

from prefixgate.config.routing import RoutingSettings
from prefixgate.routing.messages import EngineLoad, Expired, Job, Outcome, QueueFull, ReplicaInfo
from tests.routing.scheduling.support import SILENT, Bench, as_tokens, ids, reply


def _job(name, tokens, **fields):
    return Job(as_tokens(ids(name, tokens)), **fields)


def _busy(replicas="A", **settings):
    bench = Bench(replicas, **settings)
    return bench, [bench.submit(as_tokens(ids(r, 20_000)), r, streamed=True) for r in replicas]


def _wait(bench, *jobs):
    for job in jobs:
        assert bench.scheduler.submit(job, bench.now) is None
    return jobs


@pytest.mark.parametrize("earlier_reply_s", [None, 0.001, 5])
def test_short_requests_all_pass_though_none_is_answered(hashed, earlier_reply_s):
    bench = Bench("A")
    if earlier_reply_s:
        bench.serve(hashed(ids("first", 10)), seconds=earlier_reply_s, streamed=True)
    leases = [bench.submit(hashed(ids(n, 10)), streamed=True) for n in range(300)]
    assert len([*filter(None, leases), *bench.drain()]) == bench.scheduler.in_flight("A") == 300
    assert bench.now < 10


def test_a_job_binds_to_the_replica_that_frees_up_first():
    bench, (_, on_b) = _busy("AB")
    (job,) = _wait(bench, _job("waits", 500))
    assert bench.scheduler.due(bench.now) == []
    bench.scheduler.first_token(on_b, 0.3)
    assert [(lease.job, lease.replica) for lease in bench.scheduler.due(0.3)] == [(job, "B")]
    assert bench.scheduler.next_due is None


def test_short_and_urgent_jobs_go_first():
    bench, _ = _busy()
    long, short, urgent = _wait(
        bench, _job("long", 9000), _job("short", 100), _job("urgent", 9000, priority=-1)
    )
    assert [lease.job for lease in bench.drain()] == [urgent, short, long]


@pytest.mark.parametrize("priority", [0, 10**6])
def test_a_flood_of_better_jobs_overtakes_for_half_the_time_limit_at_most(priority):
    bench, _ = _busy(queue_timeout_s=20)
    (large,) = _wait(bench, _job("large", 100_000, priority=priority))
    left, number = [], 0
    while large not in [item.job for item in left]:
        number += 1
        bench.now += 0.1
        bench.submit(as_tokens([number] * 3000), priority=-priority)
        left = bench.scheduler.due(bench.now)
    assert not any(isinstance(item, Expired) for item in left)
    assert bench.now < 15


def test_a_job_waits_while_running_requests_fill_the_cache():
    bench = Bench("A", {"cache_tokens": 2000})
    running = bench.submit(as_tokens(ids("running", 1800)))
    bench.scheduler.engine_load("A", EngineLoad(1, 0, 0.9), bench.now)
    (job,) = _wait(bench, _job("waits", 900))
    assert bench.scheduler.due(5) == []
    bench.scheduler.done(running, SILENT, 5)
    assert [lease.job for lease in bench.scheduler.due(5)] == [job]


def test_requests_that_share_their_prefix_do_not_fill_the_cache():
    bench, system = Bench("A", {"cache_tokens": 4000}), ids("system", 1600)
    bench.serve(as_tokens(system), outcome=reply(system))
    assert all(bench.submit(as_tokens(system + ids(n, 20))) for n in range(30))


@pytest.mark.parametrize("limit", [{"max_queue": 2}, {"max_queue_mb": 2.5}])
def test_a_full_queue_refuses_until_a_job_leaves(limit):
    bench, _ = _busy(**limit)
    first, _ = _wait(bench, *(_job(n, 5000, body_bytes=2**20) for n in range(2)))
    third = _job("third", 5000, body_bytes=2**20)
    with pytest.raises(QueueFull) as refusal:
        bench.scheduler.submit(third, bench.now)
    assert refusal.value.retry_after_s >= 1
    for _ in range(2):
        bench.scheduler.withdraw(first)
    _wait(bench, third)
    assert bench.scheduler.waiting == 2


@pytest.mark.parametrize("queue", ["auto", "off"])
def test_jobs_wait_for_a_replica_that_can_serve_them_until_the_time_limit(queue):
    bench = Bench([], queue=queue, queue_timeout_s=30)
    bench.scheduler.replica_changed(ReplicaInfo("B", ready=False), 0)
    stranded, served = _wait(bench, _job(1, 100, only=frozenset("B")), _job(2, 100))
    bench.scheduler.replica_changed(ReplicaInfo("A", True), 1)
    lease, expired = bench.drain()
    assert (lease.job, expired, bench.now) == (served, Expired(stranded), 30)


def test_a_job_whose_only_replicas_are_gone_comes_back_at_once():
    bench, _ = _busy("ABC")
    early, other = _wait(bench, *(_job(n, 5000, only=frozenset(n)) for n in ("A", "AB")))
    bench.scheduler.replica_removed("A", 0)
    (late,) = _wait(bench, _job("late", 100, only=frozenset("A")))
    assert bench.scheduler.next_due == 0
    assert set(bench.scheduler.due(0)) == {Expired(job, stranded=True) for job in (early, late)}
    assert [lease.job for lease in bench.drain()] == [other]


def test_a_resumed_stream_goes_first_and_is_never_refused():
    bench, _ = _busy(max_queue=2)
    _wait(bench, _job("short", 100), _job("urgent", 100, priority=-9))
    (resumed,) = _wait(bench, _job("resumed", 9000, resumed=True))
    assert bench.drain()[0].job is resumed


def test_turning_the_queue_off_lets_the_waiting_go_and_keeps_the_index():
    bench, (running,) = _busy()
    _wait(bench, *(_job(n, 5000) for n in range(300)))
    bench.scheduler.configure(RoutingSettings(queue="off", policy="prefix"))
    assert [lease.decision["policy"] for lease in bench.drain()] == ["prefix"] * 300
    assert bench.now == 0
    assert bench.preview(running.job.prefix).match > 0.99


def test_jobs_that_no_replica_can_serve_hold_up_no_others():
    bench, _ = _busy()
    bench.scheduler.replica_changed(ReplicaInfo("B", ready=False), 0)
    _wait(bench, *(Job(as_tokens([]), only=frozenset("B")) for _ in range(600)))
    bench.scheduler.replica_changed(ReplicaInfo("A", True), bench.now)
    (job,) = _wait(bench, _job("servable", 100))
    assert bench.drain()[0].job is job


def test_a_long_prefill_lets_a_reply_that_has_just_begun_finish_first():
    bench, (running,) = _busy()
    bench.scheduler.replica_changed(ReplicaInfo("B", True), bench.now)
    bench.now = 1
    bench.scheduler.first_token(running, bench.now)
    (long,) = _wait(bench, _job("long", 30_000, only=frozenset("A")))
    assert bench.scheduler.due(1.1) == []
    bench.scheduler.done(running, SILENT, 1.2)
    assert [lease.job for lease in bench.scheduler.due(1.2)] == [long]


@pytest.mark.parametrize("told_by", ["first token", "engine's timings", "total time"])
@pytest.mark.parametrize("tokens_per_s", [150, 30_000])
def test_pending_prefill_drains_at_the_speed_that_replies_have_shown(tokens_per_s, told_by):
    bench, rng = Bench("A"), Random(0)
    step_s = 20 / tokens_per_s
    for number in range(60):
        tokens, output = rng.randrange(100, 3000), rng.randrange(2, 200)
        lease, prefill_s = bench.submit(as_tokens([number] * tokens)), tokens / tokens_per_s
        if told_by == "first token":
            bench.scheduler.first_token(lease, bench.now + prefill_s)
        bench.now += prefill_s + output * step_s
        timings = (0, prefill_s, step_s) if told_by == "engine's timings" else ()
        outcome = Outcome(True, True, tokens, 0, output, *timings)
        bench.scheduler.done(lease, outcome, bench.now)
    start = bench.now
    bench.submit(as_tokens(ids("long", 9000)))
    _wait(bench, _job("next", 100))
    bench.drain()
    assert bench.now - start + 0.15 == pytest.approx(9000 / tokens_per_s, rel=0.3)


def test_short_prefills_go_together_to_an_engine_whose_steps_are_slow():
    bench = Bench("A")
    for number in range(30):  # It prefills 2,000 tokens a second, and a step takes 0.2 s.
        prompt = ids(number, 100 + 900 * (number % 2))
        lease = bench.submit(as_tokens(prompt), streamed=True)
        bench.now += 0.2 + len(prompt) / 2000
        bench.scheduler.first_token(lease, bench.now)
        bench.now += 0.2 * 19
        bench.scheduler.done(lease, reply(prompt, cached=0), bench.now)

    assert all(bench.submit(as_tokens(ids(f"short {n}", 400))) for n in range(4))
    _wait(bench, _job("long", 8000))


@pytest.mark.parametrize(("line", "priority", "first"), [(0, 0, 0), (30, 0, 1), (300, -1, 0)])
def test_in_a_long_line_a_long_prefill_yields_for_longer_unless_it_is_urgent(line, priority, first):
    bench = Bench("A")
    assert all(bench.submit(as_tokens(ids(-n, 100))) for n in range(30))
    bench.now += 1
    assert bench.submit(as_tokens(ids("busy", 20_000)), streamed=True)
    _wait(bench, *(_job(n, 20, priority=9) for n in range(line)))
    (long,) = _wait(bench, _job("long", 2000, priority=priority))
    bench.now += 10
    bench.submit(as_tokens(ids("urgent", 20_000)), priority=-99, streamed=True)
    jobs = [long, *_wait(bench, _job("short", 100))]
    assert next(lease.job for lease in bench.drain() if lease.job in jobs) is jobs[first]


@pytest.mark.parametrize("outcome", [SILENT, Outcome()], ids=["completed", "cancelled"])
def test_an_engine_whose_prefill_ends_early_takes_the_next_job_at_once(outcome):
    bench = Bench("A")
    running = bench.submit(as_tokens(ids("long", 50_000)))
    (job,) = _wait(bench, _job("waits", 500))
    bench.scheduler.done(running, outcome, 0.1)
    assert [lease.job for lease in bench.scheduler.due(0.1)] == [job]

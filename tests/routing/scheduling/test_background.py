"""Background jobs take what is spare, and give it back."""

from itertools import count
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefixgate.routing.messages import Expired, Job, Outcome, ReplicaInfo
from tests.routing.scheduling.support import SILENT, Bench, as_tokens, ids, reply

_NAMES = count()


def offer(bench, jobs, tokens=100, **more):
    made = [
        Job(
            as_tokens(ids(next(_NAMES), tokens)),
            **{"streamed": True, "max_output": 16, "gpu_only": True, **more},
            background=True,
            conversational=False,
        )
        for _ in range(jobs)
    ]
    assert [bench.scheduler.submit(job, bench.now) for job in made] == [None] * jobs
    return made


def run(bench, seconds=2, finish=False):
    """Returns the leases of that time, each of which gets its first token at once."""
    leases, end = [], bench.now + seconds
    while (due := bench.scheduler.next_due) is not None and due < end:
        bench.now = max(bench.now, due)
        for lease in bench.scheduler.due(bench.now):
            leases.append(lease)
            bench.scheduler.first_token(lease, bench.now)
            if finish:
                bench.scheduler.done(lease, SILENT, bench.now)
    bench.now = end
    return leases


def test_it_leaves_headroom_and_the_newest_gives_way_once_that_is_used_up():
    bench = Bench("A", {"slots": 10})
    offer(bench, 20)
    leases, stopped = run(bench), bench.scheduler.background.take_preempted
    assert (len(leases), bench.scheduler.waiting) == (9, 0)
    assert (bool(bench.submit(as_tokens(ids("first", 50)))), stopped()) == (True, [])
    assert (bool(bench.submit(as_tokens(ids("second", 50)))), stopped()) == (True, leases[-1:])
    assert (bool(bench.submit(as_tokens(ids("third", 50)))), stopped()) == (True, leases[-2:-1])


@pytest.mark.parametrize("first", [None, 86400])
def test_flex_requests_and_batches_of_one_key_do_not_starve_each_other(first):
    bench = Bench("A", {"slots": 5})
    offer(bench, 20, deadline_s=first)
    later = offer(bench, 20, deadline_s=None if first else 86400)
    assert [lease.job in later for lease in run(bench)].count(True) == 2


def test_a_job_that_does_not_stop_is_passed_over():
    bench = Bench("A", {"slots": 2})
    offer(bench, 1)
    (stubborn,) = run(bench)
    later = bench.scheduler.adopt(Job(stubborn.job.prefix, background=True), "A", bench.now)
    bench.submit(as_tokens(ids("online", 50)))
    assert bench.scheduler.background.take_preempted() == [later]
    bench.now += 1
    bench.submit(as_tokens(ids("another", 50)))
    assert bench.scheduler.background.take_preempted() == [stubborn]


def test_it_gives_way_for_memory_and_for_a_long_prefill():
    bench = Bench("A", {"cache_tokens": 10_000, "block_size": 16})
    offer(bench, 20, tokens=1000)
    leases = run(bench)
    assert 5 <= len(leases) <= 9
    assert bench.submit(as_tokens(ids("online", 5000)))
    assert len(leases) - len(bench.scheduler.background.take_preempted()) == 4

    bench = Bench("A")
    offer(bench, 1, tokens=50_000)
    (prefilling,) = bench.scheduler.due(0)
    assert bench.submit(as_tokens(ids("online", 50))) is None
    assert bench.scheduler.background.take_preempted() == [prefilling]
    bench.scheduler.done(prefilling, Outcome(), 0)
    assert [lease.job.background for lease in bench.scheduler.due(0)] == [False]


@pytest.mark.parametrize(("host_tokens", "limited"), [(0, True), (50_000, False)])
def test_it_pushes_no_warm_session_out_of_the_last_tier(host_tokens, limited):
    bench = Bench("A", {"cache_tokens": 20_000, "block_size": 16, "host_tokens": host_tokens})
    turn = ids("session", 8000)
    bench.serve(as_tokens(turn), outcome=reply(turn))
    offer(bench, 40, tokens=1000)
    sent = len(run(bench, 60, finish=True))
    assert 8 <= sent <= 11 if limited else sent == 40
    assert bench.cached(as_tokens(turn + turn), "A") >= 8000
    assert len(list(bench.scheduler.sessions.active(bench.now))) == 1
    assert sent + len(run(bench, 60, finish=True)) == 40  # The session has gone quiet.


def test_an_engine_takes_its_own_lane_and_then_helps_with_another():
    bench = Bench("AB", {"slots": 5})
    jobs = offer(bench, 10, planned="A") + offer(bench, 2, planned="B")
    places = {lease.job: lease.replica for lease in run(bench)}
    assert [places.get(job) for job in jobs[-2:]] == ["B", "B"]
    assert sorted(places.values()) == [*"AAAABBBB"]


def test_accounts_share_what_is_spare_by_weight():
    bench = Bench("A", {"slots": 9})
    offer(bench, 20, account="early")
    offer(bench, 20, account="heavy", weight=3)
    assert [lease.job.account for lease in run(bench)].count("heavy") == 6


def test_it_asks_for_an_idle_model_only_at_half_its_deadline_and_for_no_more_replicas():
    bench = Bench("")
    offer(bench, 100, deadline_s=1000)
    background = bench.scheduler.background
    assert (background.is_overdue(499), background.is_overdue(500)) == (False, True)
    bench.scheduler.replica_changed(ReplicaInfo("A", True), 0)
    before = bench.scheduler.wanted(background.targets, 60, 0).need
    assert len(run(bench, 30, finish=True)) == 100
    assert bench.scheduler.wanted(background.targets, 60, 30).need == before == 0


@given(st.integers(0, 2**32))
def test_every_job_leaves_once_and_nothing_stays_counted(seed):
    rng, bench = Random(seed), Bench("AB", {"slots": 4, "cache_tokens": 4000}, max_queue=12)
    scheduler, waiting, running = bench.scheduler, [], []
    for _ in range(80):
        bench.now += rng.choice([0, 0.01, 0.3, 5])
        action, name = rng.randrange(7), rng.choice("AB")
        if action < 2 and len(scheduler.background.waiting) < 12:
            waiting += offer(bench, 1, rng.choice([20, 900]), planned=rng.choice([None, name]))
        elif action == 2 and scheduler.waiting < 12:
            waiting.append(job := Job(as_tokens(ids(rng.random(), 600))))
            if lease := scheduler.submit(job, bench.now):
                running.append(lease)
                waiting.pop()
        elif action == 3 and running:
            scheduler.done(running.pop(rng.randrange(len(running))), SILENT, bench.now)
        elif action == 4 and waiting:
            scheduler.withdraw(waiting.pop(rng.randrange(len(waiting))))
        elif action == 5:
            scheduler.replica_removed(name, bench.now)
            scheduler.replica_changed(ReplicaInfo(name, True, slots=4), bench.now)
        running += (granted := scheduler.due(bench.now))
        waiting = [job for job in waiting if job not in [lease.job for lease in granted]]
        for lease in scheduler.background.take_preempted():
            assert lease.job.background
            running.remove(lease)
            scheduler.done(lease, Outcome(), bench.now)
    for lease in running:
        scheduler.done(lease, SILENT, bench.now)
    rest = run(bench, 300, finish=True)
    assert not any(isinstance(each, Expired) for each in rest)
    assert {lease.job for lease in rest} == set(waiting)
    assert (scheduler.next_due, scheduler.in_flight("A"), scheduler.in_flight("B")) == (None, 0, 0)

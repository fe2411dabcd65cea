"""With `protect_sessions`, new sessions wait for a place while the tiers are full."""

from random import Random

import pytest

from prefixgate.config.routing import RoutingSettings
from prefixgate.loadtest.simulator.builtin import BUILT_IN
from prefixgate.loadtest.simulator.engines import FleetSpec
from prefixgate.loadtest.simulator.run import Scenario, simulate
from prefixgate.loadtest.simulator.workload import coarsened
from prefixgate.routing.messages import Expired, Job, Lease, Outcome, QueueFull
from tests.routing.scheduling.support import Bench, as_tokens, ids

SIZE = 3000


class Full(Bench):
    """One engine that is always busy, and whose cache the sessions a, b and c fill."""

    def __init__(self, **settings):
        super().__init__(
            "A", {"cache_tokens": 8000}, protect_sessions=True, queue="off", **settings
        )
        self.submit(as_tokens(ids("endless", 20)))
        for name in "abc":
            self.now += 5
            self.end(self.turn(name))

    def turn(self, name, more=0, **job):
        prompt = ids(name, SIZE) + ids("more", more)
        return self.submit(as_tokens(prompt), **{"session": name} | job)

    def end(self, lease):
        self.scheduler.done(lease, Outcome(), self.now)

    def wait(self, seconds, running=""):
        """Return what leaves the queue meanwhile. The `running` sessions keep sending."""
        left = []
        for _ in range(seconds):
            self.now += 1
            for name in running:
                self.end(self.turn(name))
            left += self.scheduler.due(self.now)
        return left


def names(items):
    return [item.job.session for item in items]


def test_a_new_session_waits_while_running_ones_and_small_requests_pass():
    bench = Full()
    assert bench.turn("d") is None
    assert bench.turn("a", more=100)
    assert bench.submit(as_tokens(ids("small", 50)))
    assert bench.wait(300, running="abc") == []


def test_places_of_quiet_sessions_go_to_the_waiting_in_order():
    bench = Full()
    for name in "def":
        bench.now += 1
        assert bench.turn(name) is None
    [lease] = bench.wait(100, running="ab")
    assert (lease.job.session, lease.decision["place_wait_s"] > 80) == ("d", True)
    assert bench.turn("c", more=100) is None  # It has given up its place, but came before them.
    assert names(bench.wait(200)) == ["c", "e", "f"]


def test_a_session_that_is_silent_for_longer_than_usual_makes_room_and_keeps_its_place():
    bench = Full()
    for turn in range(1, 20):
        bench.now += 1
        for name in "abc":
            bench.end(bench.turn(name, more=16 * turn))
    assert bench.turn("d") is None
    [lease] = bench.wait(10, running="ab")
    assert lease.job.session == "d"
    assert bench.turn("c", more=400)


def test_a_turn_that_is_identified_twice_does_not_shorten_the_usual_pause():
    """A fallback and a canary each ask for a job's session before it is submitted."""
    bench = Full()
    for turn in range(1, 20):
        bench.now += 5
        for name in "abc":
            job = Job(as_tokens(ids(name, SIZE) + ids("more", 16 * turn)), session=name)
            bench.scheduler.sessions.identify(job, bench.now)
            bench.end(bench.scheduler.submit(job, bench.now))
    bench.now += 1
    assert bench.turn("d") is None
    assert bench.wait(3) == []
    assert names(bench.wait(3)) == ["d"]


def test_a_key_that_holds_less_than_its_share_goes_first():
    bench = Full()
    bench.turn("d")
    bench.now += 1
    bench.turn("e", account="other")
    assert names(bench.wait(100, running="ab")) == ["e"]


@pytest.mark.parametrize("session", ["d", None])
def test_a_wait_has_its_limit_and_a_retry_keeps_its_turn(session):
    bench = Full(queue_timeout_s=200)
    bench.turn("d", session=session)
    bench.wait(150, running="abc")
    bench.turn("e")
    [expired] = bench.wait(55, running="abc")
    assert isinstance(expired, Expired)
    bench.turn("d", session=session)
    assert names(bench.wait(100, running="ab")) == [expired.job.session]


def test_waiting_sessions_cannot_fill_the_queue_of_the_running_ones():
    bench = Full(max_queue=1)
    bench.turn("d")
    with pytest.raises(QueueFull):
        bench.turn("e")
    assert bench.turn("a", more=100)


def test_a_job_whose_client_left_takes_no_place():
    bench, job = Full(), Job(as_tokens(ids("d", SIZE)), session="d")
    bench.scheduler.submit(job, bench.now)
    bench.scheduler.withdraw(job)
    assert (bench.scheduler.waiting, bench.wait(200)) == (0, [])


def test_switching_it_off_lets_everyone_in():
    bench = Full()
    bench.turn("d")
    bench.scheduler.configure(RoutingSettings(queue="off"))
    assert [type(item) for item in bench.wait(1)] == [Lease]


def test_a_new_core_knows_who_has_a_place():
    old, new = Full(), Bench("A", {"cache_tokens": 8000}, protect_sessions=True, queue="off")
    new.scheduler.restore(old.scheduler.export(old.now), new.now)
    new.submit(as_tokens(ids("endless", 20)))
    new.now += 5
    assert new.submit(as_tokens(ids("d", SIZE)), session="d") is None
    assert new.submit(as_tokens(ids("a", SIZE + 100)), session="a")


def test_in_overload_the_fleet_does_more_work_and_running_sessions_stay_in_time():
    agents = coarsened(BUILT_IN["agents"](Random(0)), 1024)
    scenario = Scenario(agents, 60, FleetSpec(replicas=2, host_tokens=600_000))
    plain, protected = (
        simulate(scenario, RoutingSettings(protect_sessions=on)) for on in (False, True)
    )
    assert protected.turns_per_hour > 1.1 * plain.turns_per_hour
    assert protected.goodput > 2 * plain.goodput
    assert protected.later_turns_in_time > 0.9 > plain.later_turns_in_time
    assert protected.worst_session_wait_s > plain.worst_session_wait_s

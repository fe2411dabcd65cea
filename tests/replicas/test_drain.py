"""Draining and rolling restarts."""

import asyncio

import pytest

from prefixgate.replicas.replica import LastReplica, RestartFailed, State, UnknownReplica
from tests.support.fleet import alive
from tests.support.waiting import until


async def test_a_drain_waits_for_requests_and_a_restart_undoes_it(rig):
    replica, _ = await rig.start(rig.model(replicas=2))
    pid, rig.seen.requests[replica.id] = replica.pid, 2

    draining = asyncio.create_task(rig.fleet.drain(replica.id))
    await asyncio.sleep(0)
    assert (replica.state, replica.routable) == (State.DRAINING, False)
    reads = rig.seen.progress_reads
    await until(lambda: rig.seen.progress_reads > reads + 8)
    assert alive(pid)

    rig.seen.requests[replica.id] = 0
    await draining
    assert (replica.state, alive(pid), rig.seen.abandoned) == (State.STOPPED, False, [])

    await rig.fleet.restart([replica.id])
    assert (replica.routable, replica.generation) == (True, 1)


async def test_requests_that_outlast_the_drain_limit_are_moved(rig):
    replica, _ = await rig.start(rig.model(replicas=2), drain_timeout_s=0.1)
    rig.seen.requests[replica.id] = 1
    await rig.fleet.drain(replica.id)
    assert (replica.state, rig.seen.abandoned) == (State.STOPPED, [replica.id])
    assert rig.seen.causes == ["drain"]


async def test_a_drained_url_stays_out_until_it_is_restarted(rig):
    replica, other = await rig.start(rig.model(urls=(rig.engine().url, rig.engine().url)))
    await rig.fleet.drain(replica.id)
    assert (replica.state, replica.routable) == (State.STOPPED, False)
    await rig.fleet.restart()
    assert (replica.routable, other.generation) == (True, 0)


async def test_the_last_ready_replica_is_taken_only_by_force(rig):
    (replica,) = await rig.start(rig.model())
    for refused in rig.fleet.drain(replica.id), rig.fleet.restart():
        with pytest.raises(LastReplica, match="m-0 is the last ready replica of m"):
            refused.send(None)  # Before any await, so that a caller can answer at once.
    assert replica.routable

    await rig.fleet.restart(force=True)
    assert (replica.routable, replica.restarts) == (True, 1)
    await rig.fleet.drain(replica.id, force=True)
    assert replica.state is State.STOPPED


async def test_two_drains_at_once_cannot_take_both_replicas(rig):
    replicas = await rig.start(rig.model(replicas=2))
    drains = [rig.fleet.drain(replica.id) for replica in replicas]
    first, second = await asyncio.gather(*drains, return_exceptions=True)
    assert (first, type(second)) == (None, LastReplica)


async def test_an_unknown_id_is_answered_with_the_known_ones(rig):
    await rig.start(rig.model(urls=(rig.engine().url,)))
    with pytest.raises(UnknownReplica, match="no replica 'nope', only m-0"):
        await rig.fleet.restart(["nope"])


async def test_a_restart_takes_one_replica_at_a_time(rig):
    replicas = await rig.start(rig.model(replicas=3))
    since = len(rig.seen.history)
    await rig.fleet.restart()
    assert [(replica.routable, replica.restarts) for replica in replicas] == [(True, 1)] * 3
    assert rig.seen.fewest_ready(since) == 2


async def test_a_restart_stops_at_the_first_replica_that_does_not_start(rig):
    broken = rig.folder / "broken"
    _, *others = await rig.start(rig.model("--fail-if", broken, replicas=3))
    broken.touch()
    with pytest.raises(RestartFailed, match=r"m-0 has failed\. It exited with code 3"):
        await rig.fleet.restart()
    assert [(replica.routable, replica.restarts) for replica in others] == [(True, 0)] * 2

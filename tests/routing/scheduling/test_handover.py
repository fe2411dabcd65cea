"""What a core that takes over from another is told: its index, and the leases that are running."""

from pathlib import Path

import msgspec
import pytest

from prefixgate.routing.messages import (
    BatchMark,
    BlocksRemoved,
    Job,
    Lease,
    Medium,
    Outcome,
    ReplicaInfo,
)
from tests.routing.scheduling.support import Bench, as_text, hashes, ids, reply, stored
from tests.routing.scheduling.test_tiers import BOTH, EVENTS, LONGER, NAMES, PROMPT, TIERS

INFO = EVENTS | TIERS


def exported(hashed):
    old = Bench("AB", INFO)
    old.now = 5000
    for name in "AB":
        old.store(hashed, PROMPT, name, *BOTH)
        old.events(name, BlocksRemoved(NAMES[20:]), BatchMark(7, 99))
    return old.scheduler.export(old.now)


def test_an_index_goes_on_for_replicas_of_the_same_url_and_life(hashed):
    new = Bench([])
    for name, url, life in [("X", "A", ""), ("Y", "B", "restarted")]:
        new.scheduler.replica_changed(ReplicaInfo(name, True, url=url, life=life, **INFO), 0)
    assert new.scheduler.restore(exported(hashed), 0) == {"X": BatchMark(7, 99)}
    assert [new.tiers(hashed(LONGER), name) for name in "XY"] == [[320, 960, 0], [0, 0, 1280]]
    new.events("X", BlocksRemoved(NAMES[10:20]), BlocksRemoved(NAMES[50:], Medium.HOST))
    assert new.tiers(hashed(LONGER), "X") == [160, 640, 480]


def test_the_committed_sample_still_opens():
    new = Bench("AB", INFO)
    new.scheduler.restore(Path(__file__).with_name("index_version1.msgpack").read_bytes(), 0)
    assert new.tiers(as_text(LONGER), "A") == [320, 960, 0]


@pytest.mark.parametrize("fault", ["version", "cut", "numbers", "empty", "chunk_bytes"])
def test_data_that_does_not_fit_changes_nothing(fault):
    data, own = exported(as_text), as_text(ids("own", 640))
    fields = msgspec.msgpack.decode(data)
    data = {
        "version": msgspec.msgpack.encode(fields | {"version": 2}),
        "numbers": msgspec.msgpack.encode(fields | {"extents": []}),
        "cut": data[:-9],
        "empty": b"",
    }.get(fault, data)
    new = Bench("AB", INFO, chunk_bytes=257 if fault == "chunk_bytes" else 256)
    new.serve(own, "A")
    assert new.scheduler.restore(data, 0) == {}
    assert (new.cached(as_text(PROMPT), "A"), new.cached(own, "A") > 600) == (0, True)


@pytest.mark.parametrize("restored", [True, False])
def test_an_adopted_lease_is_load_and_its_label_still_ties_its_events(hashed, restored):
    old, new = Bench("AB", EVENTS), Bench("AB", EVENTS)
    running = old.submit(hashed(PROMPT), "B")
    lease = new.scheduler.adopt(running.job, "B", 0, running.label)
    if restored:
        new.scheduler.restore(old.scheduler.export(0), 0)
    assert (new.scheduler.in_flight("B"), new.preview(hashed(ids("new", 99))).replica) == (1, "A")
    new.events("B", stored(PROMPT, label=running.label))
    new.scheduler.done(lease, reply(PROMPT), 0)
    new.events("B", BlocksRemoved(hashes(PROMPT)[30:]))
    assert (new.scheduler.in_flight("B"), new.cached(hashed(LONGER), "B")) == (0, 480)


def test_a_lease_on_an_unknown_replica_can_be_adopted_and_ended():
    bench = Bench("A")
    lease = bench.scheduler.adopt(Job(as_text(PROMPT)), "gone", 0)
    bench.scheduler.done(lease, Outcome(), 0)
    assert (lease.replica, bench.scheduler.indexed_blocks()) == ("gone", 0)


def test_a_lease_crosses_a_link_at_eight_bytes_a_key_and_with_no_text():
    lease = Bench("A").submit(as_text([0x41414141] * 6410), "A")
    packed = msgspec.msgpack.encode(lease)
    assert msgspec.msgpack.decode(packed, type=Lease).job.prefix == lease.job.prefix
    assert len(packed) < 100 * 8 + 700
    assert b"AAAA" not in packed

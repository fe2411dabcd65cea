from collections import Counter, deque

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefixgate.gateway.batch.backlog import BacklogEntry, PrefixOrder
from prefixgate.gateway.batch.lanes import Lanes

FOUR = dict.fromkeys("abcd")


def order_of(groups, prefix=4000, body=4100):
    order = PrefixOrder()
    for size in groups:
        for n in range(size):
            order.add(BacklogEntry(len(order), prefix if n else 0, prefix + 100, body))
    return order


def all_turns(lanes, replicas):
    """Requests end in the order that they were sent."""
    turns, running = [], deque()
    while lanes.unsent:
        new = list(lanes.assign(replicas))
        turns += new
        running += new
        lanes.done(running.popleft())
    return turns


@pytest.mark.parametrize("groups", [[400], [1] * 400], ids=["one prefix", "none shared"])
def test_every_replica_is_filled_and_gets_an_even_share(groups):
    first = Counter(turn.replica for turn in Lanes(order_of(groups), 8).assign(FOUR))
    whole = Counter(turn.replica for turn in all_turns(Lanes(order_of(groups), 8), FOUR))
    assert first == dict.fromkeys(FOUR, 8)
    assert all(90 <= count <= 110 for count in whole.values())


def test_few_prefixes_are_split_between_replicas():
    turns = all_turns(Lanes(order_of([40] * 50), 64), FOUR)
    assert len({(turn.line // 40, turn.replica) for turn in turns}) <= 50 + len(FOUR)


def test_new_text_in_flight_is_held_to_the_cache_but_a_shared_prefix_counts_once():
    cache = {"a": 10_000}
    assert len(list(Lanes(order_of([1] * 500), 256).assign(cache))) == 10
    assert len(list(Lanes(order_of([500]), 256).assign(cache))) == 256


def test_large_bodies_are_sent_few_at_a_time():
    assert len(list(Lanes(order_of([500], body=4 << 20), 256).assign({"a": None}))) == 4


@given(
    st.lists(st.integers(1, 60), max_size=12),
    st.lists(st.sets(st.sampled_from("abcd")), max_size=20),
    st.integers(1, 20),
)
def test_each_request_is_sent_once_while_replicas_come_and_go(groups, fleets, concurrency):
    lanes, sent = Lanes(order_of(groups), concurrency), []
    for fleet in fleets:
        turns = list(lanes.assign(dict.fromkeys(sorted(fleet))))
        assert {turn.replica for turn in turns} <= fleet
        for turn in turns:
            lanes.done(turn)
        sent += turns
    sent += all_turns(lanes, {"last": None})
    assert sorted(turn.line for turn in sent) == list(range(sum(groups)))

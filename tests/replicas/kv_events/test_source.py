"""Where to find the events that an engine says it publishes."""

import pytest

from prefixgate.replicas.kv_events.subscriber import EventSource, find_source

LOCAL, REMOTE = "http://localhost:8000", "https://engine.example"


@pytest.mark.parametrize(
    ("url", "endpoint", "replay", "source"),
    [
        (
            REMOTE,
            "tcp://*:1",
            "tcp://0.0.0.0:2",
            EventSource("tcp://engine.example:1", "tcp://engine.example:2"),
        ),
        ("http://[::1]:80", "tcp://[::]:1", None, EventSource("tcp://[::1]:1")),
        (LOCAL, "ipc:///run/e", "ipc:///run/r", EventSource("ipc:///run/e", "ipc:///run/r")),
        (LOCAL, "tcp://localhost:1", None, EventSource("tcp://127.0.0.1:1", try_bind=True)),
        (REMOTE, "tcp://192.0.2.1:1", "ipc:///r", EventSource("tcp://192.0.2.1:1", try_bind=True)),
        (REMOTE, "ipc:///run/e", None, None),
        (REMOTE, "tcp://127.0.0.1:1", None, None),
        (LOCAL, "inproc://e", None, None),
        (LOCAL, 5557, None, None),
    ],
)
def test_addresses_are_seen_from_the_gateway(url, endpoint, replay, source):
    assert find_source({"0": {"endpoint": endpoint, "replay_endpoint": replay}}, url) == source


@pytest.mark.parametrize(
    "listing", [None, {}, [1], {"0": 1}, {rank: {"endpoint": "tcp://*:1"} for rank in "01"}]
)
def test_only_a_single_publisher_is_followed(listing):
    assert find_source(listing, LOCAL) is None

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefixgate.replicas.discovery.findings import MAX_REPLICAS, Findings
from prefixgate.replicas.discovery.kubernetes import Slice, UnclearPort, replicas_in
from tests.support.api_server import endpoint, endpoint_slice

URL = "http://127.0.0.1:8000"


def found(*slices, port=None):
    replicas = replicas_in(msgspec.convert(slices, list[Slice]), port)
    return {url: pod and pod.uid for url, pod in replicas.items()}


@pytest.mark.parametrize(
    ("conditions", "joins"),
    [
        ({}, True),
        ({"ready": True, "serving": True, "terminating": False}, True),
        ({"ready": False}, False),
        ({"ready": True, "serving": False}, False),
        ({"ready": True, "terminating": True}, False),
    ],
)
def test_only_pods_that_serve_and_stay_count(conditions, joins):
    assert bool(found(endpoint_slice("a", endpoint(**conditions)))) is joins


@pytest.mark.parametrize(
    ("ports", "setting", "chosen"),
    [
        ({"": 81}, None, 81),
        ({"events": 5557, "http": 82}, None, 82),
        ({"http": 82, "api": 83}, "api", 83),
        ({"http": 82}, 84, 84),
    ],
)
def test_the_port_is_the_named_the_only_or_the_http_one(ports, setting, chosen):
    slices = endpoint_slice("a", endpoint(), ports=ports)
    assert list(found(slices, port=setting)) == [f"http://127.0.0.1:{chosen}"]


def test_an_unclear_port_lists_those_that_exist():
    with pytest.raises(UnclearPort, match="it has: api, events"):
        found(endpoint_slice("a", endpoint(), ports={"events": 5557, "api": 8000}))


def test_a_pod_with_two_addresses_is_one_replica():
    six = endpoint_slice("a", endpoint("::1"), family="IPv6")
    assert found(six) == {"http://[::1]:8000": "pod"}
    assert found(six, endpoint_slice("b", endpoint())) == {URL: "pod"}


def test_endpoints_written_by_hand_need_no_pod():
    slices = endpoint_slice("a", endpoint(pod=None), endpoint("127.0.0.2", pod=None))
    assert len(found(slices, endpoint_slice("empty"))) == 2


def test_an_address_goes_to_the_new_pod_while_the_old_one_is_still_listed():
    old, new = endpoint(pod="old", terminating=True), endpoint(pod="new")
    assert found(endpoint_slice("a", endpoint(pod="old")), endpoint_slice("b", old, new)) == {
        URL: "new"
    }


ENDPOINTS = st.builds(
    endpoint,
    st.sampled_from(["127.0.0.1", "127.0.0.2", "127.0.0.3"]),
    st.sampled_from("abc"),
    ready=st.booleans(),
    terminating=st.booleans(),
)


@given(st.lists(st.lists(ENDPOINTS, max_size=3), max_size=3))
def test_order_does_not_matter_and_no_pod_counts_twice_or_after_terminating(groups):
    slices = [endpoint_slice(str(number), *group) for number, group in enumerate(groups)]
    pods = list(found(*slices).values())
    assert found(*slices) == found(*reversed(slices))
    assert len(set(pods)) == len(pods)
    ending = {e["targetRef"]["uid"] for g in groups for e in g if e["conditions"]["terminating"]}
    assert not ending & set(pods)


def test_a_source_gives_a_bounded_number_of_replicas(caplog):
    findings = Findings("The Service huge", {}, lambda: None)
    findings.report(dict.fromkeys(f"http://127.0.0.1:{port}" for port in range(1, 2001)))
    assert len(findings.found) == MAX_REPLICAS
    assert "has 2000 replicas" in caplog.text

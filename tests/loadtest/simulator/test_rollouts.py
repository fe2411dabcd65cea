"""Groups of equal prompts that are larger than a replica's slots."""

from prefixgate.loadtest.simulator.engines import FleetSpec
from prefixgate.loadtest.simulator.workload import TraceCall, chained
from tests.loadtest.simulator.test_shares import BLOCK, served


def test_a_group_does_not_wait_for_slots_beside_an_idle_replica():
    groups = (
        TraceCall(3.0 * (group // 2), chained([group] * 16, 16 * BLOCK), 16 * BLOCK, 64)
        for group in range(20)
        for _ in range(8)
    )
    requests = served(FleetSpec(4, slots=4), groups)
    # By the last two groups, the gateway has learned how long a reply takes.
    last = [r for r in requests if r.tag.call.time == requests[-1].tag.call.time]
    assert len(last) == 16
    assert max(r.first_token_at for r in last) < min(r.finished_at for r in last)

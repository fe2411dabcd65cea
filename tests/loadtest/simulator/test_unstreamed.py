"""A fleet that is overloaded for long with requests that show no first token."""

from dataclasses import replace

import msgspec
import pytest

from prefixgate.loadtest.simulator import gateway
from prefixgate.loadtest.simulator.engines import FleetSpec
from tests.loadtest.simulator.test_shares import calls, served


@pytest.fixture
def timings(monkeypatch):
    """The engines tell their own times, as those do that the gateway launches."""
    plain = gateway._outcome

    def timed(request):
        decode_s = request.finished_at - request.first_token_at
        return msgspec.structs.replace(
            plain(request),
            engine_queue_s=request.scheduled_at - request.arrived_at,
            engine_first_token_s=request.first_token_at - request.scheduled_at,
            engine_per_token_s=decode_s / max(1, request.generated - 1),
        )

    monkeypatch.setattr(gateway, "_outcome", timed)


def overloaded(fleet, per_s, seconds, prompt, output):
    flood = (replace(call, streamed=False) for call in calls("", per_s, seconds, prompt, output))
    return [r for r in served(fleet, flood, queue_timeout_s=3000) if r.finished_at < seconds]


@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize(("prompt", "per_s", "seconds"), [(8000, 10, 200), (1000, 80, 50)])
def test_the_backlog_stays_in_the_gateway(request, timed, prompt, per_s, seconds):
    if timed:
        request.getfixturevalue("timings")
    requests = overloaded(FleetSpec(2), per_s, seconds, prompt, 4)
    waits = sorted(r.scheduled_at - r.arrived_at for r in requests[len(requests) // 2 :])
    assert waits[int(0.95 * len(waits))] < 0.6


def test_timings_keep_a_slow_fleet_as_busy_as_a_usual_one(timings):
    usual = overloaded(FleetSpec(2), 13, 50, 4000, 200)
    slow = overloaded(FleetSpec(2, speed=1 / 20), 13 / 20, 50 * 20, 4000, 200)
    assert len(slow) >= 0.9 * len(usual)

"""What a log's records show of speculation."""

import pytest

from prefixgate.gateway.capacity.traffic import traffic_of
from prefixgate.gateway.records.record import Record


def reply(minute, tokens_per_step, replica="a"):
    return Record(
        id="r",
        request_id="r",
        route="/v1/completions",
        model="m",
        time=f"2027-01-01T00:{minute:02}:00.000Z",
        status=200,
        replica=replica,
        prompt_tokens=100,
        output_tokens=60,
        total_ms=10_000,
        tokens_per_step=tokens_per_step,
    )


CROWD = [reply(1, 1.0) for _ in range(200)]


@pytest.mark.parametrize(
    ("records", "gain"),
    [
        ([reply(0, None)], None),
        ([reply(0, 2.0), reply(2, 3.0)], 2.4),
        ([reply(0, 2.0), *CROWD, reply(2, 3.0)], 2.4),
        ([reply(1, 2.0, replica="b"), *CROWD], 2.0),
        (CROWD, 1.0),
    ],
)
def test_the_gain_of_a_step_is_that_of_the_replies_in_small_batches(records, gain):
    assert traffic_of(records).tokens_per_step(4) == pytest.approx(gain)

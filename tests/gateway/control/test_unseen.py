"""What a controlled engine does out of the gateway's sight: a restart, and work in a pause."""

import asyncio
from time import monotonic

import pytest

from tests.gateway.control.support import (
    WEIGHTS,
    checkpoint,
    checks,
    controlled,
    order,
    under_way,
    until_states,
)
from tests.support.gateway import COMPLETIONS


@pytest.mark.parametrize("stream", [False, True])
async def test_an_engine_that_restarted_between_two_checks_serves_nothing(tmp_path, stream):
    async with controlled(tmp_path, health={"interval_s": 600}) as gateway:
        await order(gateway, "weights/reload", path=checkpoint(tmp_path, "v1"), version="v1")
        await until_states(gateway, "ready", "ready")
        restarted, versions_served = gateway.engines[0], set()
        method, serve = restarted._routes[COMPLETIONS]

        def noting_the_version(exchange):
            versions_served.add(restarted.inference.model.version)
            serve(exchange)

        restarted._routes[COMPLETIONS] = method, noting_the_version

        # A restart brings back the first weights, and ends every connection.
        restarted.inference.model.version = "default"
        for endpoint in gateway.gateway.models.endpoints():
            endpoint.connections.close_idle(0)

        asking = (gateway.complete(f"{n} Once", max_tokens=2, stream=stream) for n in range(8))
        replies = await asyncio.gather(*asking)
        assert {(reply.status_code, reply.headers[WEIGHTS]) for reply in replies} == {(200, "v1")}
        assert "default" not in versions_served


async def test_the_estimate_of_a_reply_that_was_left_leaves_out_a_pause(tmp_path):
    async with controlled(tmp_path, 1, health={"interval_s": 0.05}) as gateway:
        began = monotonic()
        asking = await under_way(gateway)
        await order(gateway, "pause", mode="keep")
        await until_states(gateway, "paused")
        working_s = monotonic() - began
        await checks(gateway.engines[0], 20)
        asking.cancel()
        [record] = await gateway.records(1)
    assumed_tokens_per_s = 50
    estimate = record["details"].get("usage_estimated", {}).get("output_tokens", 0)
    assert record["status"] == 499
    assert estimate <= working_s * assumed_tokens_per_s

"""The share of requests in time, wherever it is shown."""

import asyncio
import json

import pytest

from prefixgate.config.models import Targets
from tests.gateway.records.records import run
from tests.support.gateway import CHAT, gateway_on_sims, user
from tests.support.waiting import until


@pytest.mark.parametrize(
    ("first_token_s", "total_s", "tokens", "met"),
    [
        (1, 2, 11, True),
        (1.1, 1.2, 11, False),
        (0.1, 1.2, 11, False),
        (None, 2, 11, True),
        (None, 2.1, 11, False),
        (0.9, 0.95, 1, True),
        (None, 0.9, 0, True),
    ],
)
def test_both_limits_count(first_token_s, total_s, tokens, met):
    assert Targets(1, 0.1).met(first_token_s, total_s, tokens) is met


async def counts(gateway):
    names = "prefixgate_requests_in_time_total", "prefixgate_requests_late_total"
    return [await gateway.metric(name, model=gateway.model) for name in names]


@pytest.mark.parametrize(
    ("targets", "met"),
    [
        ({"first_token_s": 100, "per_token_s": 100}, True),
        ({"first_token_s": 1e-6, "per_token_s": 1e-9}, False),
    ],
)
async def test_metrics_status_and_report_agree_and_leave_bad_requests_out(tmp_path, targets, met):
    async with gateway_on_sims(tmp_path, model={"targets": targets}) as gateway:
        await gateway.chat("Hello", stream=True)
        await gateway.complete(["One", "Two"], n=2)
        await gateway.chat("Hello", temperature=-1)
        await gateway.post("/tokenize", {"prompt": "Hello"})
        records = await gateway.records(4)
        assert {(r["status"], r["in_time"]) for r in records} == {(200, met), (400, None)}
        assert await counts(gateway) == [2 * met, 2 * (not met)]
        [model] = (await gateway.admin("GET", "/admin/status")).json()["models"]
        assert model["traffic"]["in_time"] == met
    assert json.loads(run("report", "--log", gateway.log, "--json").stdout)["in_time"] == met
    assert f"{met:.1%} of 2 requests were in time" in run("report", "--log", gateway.log).stdout


async def test_a_client_that_gave_up_waiting_counts_as_late(tmp_path):
    async with gateway_on_sims(tmp_path, model={"targets": {"first_token_s": 1e-6}}) as gateway:
        gateway.engines[0].fault(hang=True)
        asked = asyncio.create_task(gateway.post(CHAT, {"messages": [user("Hi")], "stream": True}))
        await until(gateway.in_flight)
        asked.cancel()
        await gateway.records(1)
        assert await counts(gateway) == [0, 1]

"""The verdict of `/admin/status`, and the figures that it rests on."""

import asyncio
import copy
import time
from array import array
from types import SimpleNamespace as NS

import pytest

from prefixgate.config.routing import RoutingSettings
from prefixgate.gateway.batch.overview import describe_open_batches
from prefixgate.gateway.batch.store import Creator, OpenBatch, StoredBatch, root_of
from prefixgate.gateway.core import failures
from prefixgate.gateway.core.activity import Activity
from prefixgate.gateway.core.slow_replicas import FEWEST_REQUESTS, find_slow, learned_times
from prefixgate.gateway.core.verdict import verdict_on
from prefixgate.loadtest.simulator.engines import FleetSpec
from prefixgate.loadtest.simulator.run import Run, Scenario
from prefixgate.loadtest.simulator.workload import Sessions, TraceCall
from prefixgate.replicas.replica import JUST_STARTING
from tests.gateway.admin.scenes import KEYS, bearer, findings_of, status_of, until_found
from tests.gateway.admin.test_memory import count_in
from tests.gateway.admin.test_status import status_command
from tests.support.gateway import gateway_on_sims
from tests.support.gateways import cluster_sections, engines_with_events, member_before
from tests.support.sim import MODEL
from tests.support.waiting import until


def kinds(status, level="warning"):
    return [it["kind"] for it in verdict_on(status)["findings"] if it["level"] == level]


def changed(status, model=(), traffic=(), weights=()):
    status = copy.deepcopy(status)
    status["models"][0].update(model)
    status["models"][0]["traffic"].update(traffic)
    for key in status["key_traffic"]:
        key["weight"] = dict(weights).get(key["name"], 1)
    return status


def queue(wait_s, **by_key):
    return {"queued": sum(by_key.values()), "queued_by_key": by_key, "longest_wait_s": wait_s}


async def test_only_lasting_trouble_is_a_problem_and_weights_excuse_a_queue(tmp_path):
    async with gateway_on_sims(tmp_path, 2, server={"api_keys": KEYS}) as gateway:
        for key in ("crawler", "chat"):
            await gateway.record_of(await gateway.chat("Hello", bearer(key)))
        well = await status_of(gateway)
    assert (well["verdict"]["headline"], well["verdict"]["findings"]) == ("All is well.", [])
    in_engines = {"queued_in_engines": 50, "in_flight_by_key": {"crawler": 57, "chat": 1}}
    cases = [
        (["key_flooding"], {"model": in_engines, "traffic": {"first_token_p95_ms": 3000}}),
        ([], {"model": in_engines, "traffic": {"first_token_p95_ms": 900}}),
        (
            [],
            {
                "model": in_engines | {"queued_in_engines": 3},
                "traffic": {"first_token_p95_ms": 3000},
            },
        ),
        ([], {"model": queue(0.3, crawler=90)}),
        ([], {"model": queue(9, crawler=1)}),
        (["key_flooding"], {"model": queue(2, crawler=80, chat=20)}),
        ([], {"model": queue(2, crawler=80, chat=20), "weights": {"crawler": 9}}),
        (["overloaded"], {"model": queue(3, crawler=80, chat=20), "weights": {"crawler": 9}}),
        (["overloaded"], {"model": queue(3, crawler=55, chat=45)}),
        ([], {"traffic": {"requests": 9, "judged": 9, "in_time": 0.5}}),
        (["targets_missed"], {"traffic": {"requests": 90, "judged": 90, "in_time": 0.5}}),
        ([], {"traffic": {"requests": 900, "errors": 1}}),
        (["requests_failed"], {"traffic": {"requests": 900, "errors": 20}}),
        ([], {"model": {"state": "paused", "held": True, **queue(30, crawler=90)}}),
        (["model_held"], {"model": {"state": "paused", "held": True, **queue(90, crawler=90)}}),
        ([], {"model": {"state": "idle", "held": True}}),
    ]
    assert [kinds(changed(well, **change)) for _, change in cases] == [want for want, _ in cases]

    def beside(level, traffic=(), **fields):
        status = changed(well, traffic={"requests": 5000})
        status["replicas"][1].update(fields)
        status["replicas"][1]["traffic"].update({"requests": 0, **dict(traffic)})
        return kinds(status, level)

    waits = "It waits for Ray to place it."
    assert beside("warning", state="starting", problem=waits) == ["replica_held_up"]
    assert beside("warning", state="starting", problem=JUST_STARTING) == []
    assert beside("note", learned_time=3) == ["replica_was_slow"]
    assert beside("note", learned_time=3, role="prefill") == []
    assert beside("warning", {"failed_attempts": 10}) == ["attempts_failed"]
    assert beside("warning", {"failed_attempts": 10}, role="prefill") == []

    down = well["replicas"][0] | {"state": "failed", "problem": "It refuses connections."}
    verdict = verdict_on(well | {"replicas": [down] * 200})
    assert verdict["headline"] == "200 things need attention."
    assert [it["text"] for it in verdict["findings"]][3:] == ["There are 197 more of this kind."]


async def test_a_failing_replica_stays_so_until_it_serves_and_the_command_agrees(
    tmp_path, monkeypatch
):
    async with gateway_on_sims(tmp_path) as gateway:
        gateway.engines[0].fault(status=500, count=None)
        with monkeypatch.context() as patch:
            patch.setattr(failures, "time", lambda: time.time() - 7200)
            for _ in range(3):
                await gateway.record_of(await gateway.chat("Hello"))
        status = await status_of(gateway)
        printed = (await status_command(gateway.admin_url)).output
        assert (status["state"], status["verdict"]["level"]) == ("failing", "error")
        assert [it["kind"] for it in status["verdict"]["findings"]] == [
            "model_failing",
            "replica_failing",
        ]
        assert "most recently 2 h ago. The engine answered 500" in status["replicas"][0]["problem"]
        for finding in status["verdict"]["findings"]:
            assert finding["text"] in " ".join(printed.split())

        gateway.engines[0].fault()
        await gateway.record_of(await gateway.chat("Hello"))
        assert await findings_of(gateway) == {"requests_failed": MODEL}


async def test_each_key_has_its_queue_its_wait_and_its_refusals(tmp_path):
    keys = {"api_keys": [KEYS[0] | {"max_concurrent": 6, "weight": 2}, KEYS[1]]}
    model = {"control": True}
    async with gateway_on_sims(tmp_path, 1, ["--sim-control"], server=keys, model=model) as gateway:
        await gateway.record_of(await gateway.chat("Hello", bearer("chat")))
        assert (await gateway.admin("POST", "/admin/pause", json={})).is_success
        calls = asyncio.gather(*(gateway.chat("Hello", bearer("crawler")) for _ in range(20)))
        await gateway.records(15)
        await until(lambda: gateway.gateway.core.models[MODEL].scheduler.waiting == 6)
        assert await until_found(gateway, "key_throttled") == {"key_throttled": "crawler"}
        crawler, chat = (await status_of(gateway))["key_traffic"]
        assert (crawler["queued"], crawler["throttled"], crawler["weight"]) == (6, 14, 2)
        assert (crawler["share"], chat["share"], chat["queued"]) == (0, 1, 0)
        await gateway.admin("POST", "/admin/resume", json={})
        await calls
        records = [it for it in await gateway.records(21) if it["status"] == 200][1:]
        crawler, _ = (await status_of(gateway))["key_traffic"]
    assert crawler["share"] == pytest.approx(6 / 7)
    assert crawler["mean_wait_ms"] == pytest.approx(sum(it["queue_ms"] for it in records) / 6)


@pytest.mark.slow
async def test_the_gateways_of_a_cluster_give_one_verdict_and_miss_each_other(tmp_path):
    sections = cluster_sections(2)
    async with (
        engines_with_events(1) as engines,
        member_before(tmp_path, engines, sections[0]) as first,
    ):
        await until_found(first, "gateways_missing")
        async with member_before(tmp_path, engines, sections[1]) as second:
            engines[0].fault(status=500, count=None)
            for gateway in (first, second, second):
                await gateway.record_of(await gateway.chat("Hello"))
            for gateway in (first, second):
                found = await until_found(gateway, "model_failing")
                assert (found["replica_failing"], "gateways_missing" in found) == (
                    f"{MODEL}-0",
                    False,
                )


def traffic_of(**requests):
    """Each replica's requests, as how many there are and the fields of their records."""
    activity = Activity(0)
    for replica, (count, fields) in requests.items():
        for _ in range(count):
            count_in(activity, replica=replica, output_tokens=11, **fields)
    window = activity.window(2)
    ready = {"model": "m", "state": "ready"}
    return [ready | {"id": name, "traffic": window.summary(replica=name)} for name in requests]


def streamed(sent_ms, first_ms, token_ms):
    first = sent_ms + first_ms
    return {"sent_ms": sent_ms, "first_token_ms": first, "total_ms": first + 10 * token_ms}


def test_a_replicas_times_leave_out_the_gateways_queue_and_its_errors():
    quick, slow, whole, broken = replicas = traffic_of(
        quick=(9, streamed(3000, 20, 8)),
        slow=(9, streamed(1, 100, 40)),
        whole=(9, {"sent_ms": 3000, "total_ms": 3100}),
        broken=(9, {"sent_ms": 1, "total_ms": 2, "status": 500}),
    )
    assert quick["traffic"]["first_token_p50_ms"] > slow["traffic"]["first_token_p50_ms"]
    assert [it["traffic"]["engine_first_token_p50_ms"] for it in replicas] == [20, 100, None, None]
    assert [it["traffic"]["engine_reply_p50_ms"] for it in (whole, broken)] == [100, None]


@pytest.mark.parametrize(
    ("count", "times", "learned", "is_slow"),
    [
        (9, streamed(1, 100, 40), 5, True),
        (2, streamed(1, 100, 40), 5, False),  # It may only be warming up.
        (9, streamed(1, 100, 40), 1, False),  # It has the long prompts.
        (9, streamed(1, 4000, 8), 5, False),  # Its requests wait in the engine.
        (4, {"sent_ms": 1, "total_ms": 500}, 5, True),
        (9, {"sent_ms": 1, "total_ms": 500}, 5, False),  # It finishes as many, so they waited.
    ],
)
def test_a_replica_is_slow_only_if_its_work_does_not_explain_its_times(
    count, times, learned, is_slow
):
    replicas = traffic_of(usual=(9, streamed(1, 20, 8)), other=(count, times))
    assert list(find_slow(replicas, {"usual": 1, "other": learned})) == ["other"] * is_slow


def conversation(first_key, turns, new_tokens, output_tokens):
    return [
        TraceCall(0, array("Q", range(first_key, first_key + size // 16)), size, output_tokens)
        for size in range(new_tokens, (turns + 1) * new_tokens, new_tokens)
    ]


@pytest.mark.parametrize("slow", [[], ["0"]])
def test_uneven_traffic_makes_no_replica_look_slow_and_hides_none_that_is(slow):
    """Few sessions have long prompts and replies, and many have short ones. Time is simulated."""

    def count(request):
        sent, first, end = request.arrived_at, request.first_token_at, request.finished_at
        times = {"first_token_ms": 1000 * (first - sent), "total_ms": 1000 * (end - sent)}
        replica = str(request.tag.replica)
        count_in(activity, replica=replica, output_tokens=request.generated, sent_ms=0, **times)

    sessions = [conversation(1000, 3, 2000, 100), *[conversation(1, 4, 48, 30)] * 4]
    workload, activity = Sessions("uneven", 16, sessions, duration_s=60), Activity(0)
    fleet = FleetSpec(replicas=3, slots=16, slow_replicas=len(slow))
    run = Run(Scenario(workload, 5, fleet), RoutingSettings(), count)
    run.finish()
    window, ready = activity.window(2), {"model": "m", "state": "ready"}
    replicas = [ready | {"id": name, "traffic": window.summary(replica=name)} for name in "012"]
    engines = {name: NS(replica=NS(id=name)) for name in "012"}
    learned = learned_times(NS(schedulers=[run._router.scheduler], engines=NS(by_id=engines)))
    assert min(it["traffic"]["requests"] for it in replicas) >= FEWEST_REQUESTS
    assert list(find_slow(replicas, learned)) == slow


async def test_a_batch_that_is_held_up_or_unreadable_is_a_problem(tmp_path):
    async with gateway_on_sims(tmp_path) as gateway:
        settings, status = gateway.gateway.settings, await status_of(gateway)
    for number in range(60):
        folder = OpenBatch(root_of(settings) / "open" / f"{-number % 7}-batch_{number:02}")
        folder.folder.mkdir(parents=True)
        texts = dict.fromkeys(("endpoint", "input_file_id", "completion_window"), "")
        times = dict.fromkeys(("created_at", "expires_at", "keep_s"), 1)
        folder.save(StoredBatch(id=f"batch_{number}", creator=Creator(), **texts, **times))
        if number == 0:
            oldest = folder
    oldest.set_obstacles({"disk_full"})
    batches = describe_open_batches(settings)
    assert (batches["open"], len(batches["oldest"])) == (60, 50)
    [finding] = verdict_on(status | {"batches": batches})["findings"]
    assert finding["text"].startswith("The batch batch_0 is held up. The gateway cannot write")
    oldest.description.write_text("{")
    assert kinds(status | {"batches": describe_open_batches(settings)}) == ["batches"]

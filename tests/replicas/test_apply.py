"""New settings for a running fleet."""

import asyncio

import pytest

from prefixgate.config.errors import SettingsError
from prefixgate.replicas.replica import State
from tests.support.fleet import alive
from tests.support.waiting import until


def running_with(rig, flag):
    replicas = rig.fleet.replicas.values()
    return [replica.routable and flag in rig.started(replica)["argv"] for replica in replicas]


async def test_scaling_keeps_the_replicas_that_stay_and_drains_the_rest(rig):
    first, second = await rig.start(rig.model(replicas=2))
    await rig.apply(rig.model(replicas=4))
    await rig.all_ready(4)
    pid, rig.seen.requests[second.id] = second.pid, 1

    await rig.apply(rig.model(replicas=1))
    await until(lambda: sorted(rig.seen.removed) == ["m-2", "m-3"])
    assert (second.state, alive(pid)) == (State.DRAINING, True)
    rig.seen.requests[second.id] = 0

    await rig.all_ready(1)
    assert (first.routable, first.restarts, alive(pid), rig.seen.abandoned) == (True, 0, False, [])


async def test_settings_that_cannot_be_met_change_nothing(rig):
    fields = rig.with_gpus(2)
    await rig.start(rig.model(**fields))
    changes = len(rig.seen.history)
    with pytest.raises(SettingsError, match="too few GPUs"):
        await rig.apply(rig.model(name="new"), rig.model(replicas=3, **fields))
    assert list(rig.fleet.replicas) == ["m-0", "m-1"]
    assert len(rig.seen.history) == changes


async def test_a_new_model_gets_a_gpu_only_when_the_old_one_has_left_it(rig):
    fields = rig.with_gpus(1)
    (old,) = await rig.start(rig.model(name="old", **fields))
    rig.seen.requests[old.id] = 1

    await rig.apply(rig.model(name="new", **fields))
    new = rig.fleet.replicas["new-0"]
    await until(lambda: "free its GPUs" in new.problem)
    assert new.pid is None
    rig.seen.requests[old.id] = 0

    await rig.all_ready(1)
    assert (new.gpus, rig.seen.removed) == (("0",), ["old-0"])


async def test_gpus_can_be_regrouped_in_both_directions(rig):
    fields = rig.with_gpus(4)
    await rig.start(rig.model(**fields))
    replicas = rig.fleet.replicas.values
    for each in 2, 1:
        await rig.apply(rig.model(**fields | {"gpus_per_replica": each}))
        await until(lambda n=each: [len(r.gpus) * r.routable for r in replicas()] == [n] * (4 // n))
        assert sorted(gpu for replica in replicas() for gpu in replica.gpus) == list("0123")


async def test_the_last_url_serves_until_its_replacement_is_ready(rig):
    await rig.start(rig.model(urls=(rig.engine().url,)))
    since = len(rig.seen.history)
    await rig.apply(rig.model())
    await until(lambda: rig.seen.removed == ["m-0"])
    assert rig.seen.fewest_ready(since) == 1


async def test_new_arguments_roll_through_one_replica_at_a_time(rig):
    await rig.start(rig.model(replicas=3))
    since = len(rig.seen.history)
    await rig.apply(rig.model("--new", replicas=3))
    await until(lambda: all(running_with(rig, "--new")))
    assert rig.seen.fewest_ready(since) == 2
    assert len(rig.records()) == 6


async def test_arguments_that_do_not_start_stop_at_one_replica_which_goes_back(rig, caplog):
    replicas = await rig.start(rig.model("--old", replicas=3))
    bad = rig.model("--fail", "unrecognized arguments", replicas=3)

    await rig.apply(bad)
    await until(
        lambda: "goes back to the old ones" in caplog.text and all(running_with(rig, "--old"))
    )
    await rig.apply(bad)
    reads = rig.seen.progress_reads
    await until(lambda: rig.seen.progress_reads > reads + 12)

    assert [replica.restarts for replica in replicas] == [2, 0, 0]
    await rig.apply(rig.model("--good", replicas=3))
    await until(lambda: all(running_with(rig, "--good")))


async def test_newer_settings_overtake_a_roll_that_is_stuck(rig):
    await rig.start(rig.model(replicas=2))
    since = len(rig.seen.history)
    await rig.apply(rig.model("--gate", rig.folder / "never", replicas=2))
    await until(lambda: len(rig.records()) == 3)

    await rig.apply(rig.model("--new", replicas=2))

    await until(lambda: all(running_with(rig, "--new")))
    assert rig.seen.fewest_ready(since) == 1


async def test_settings_applied_in_quick_succession_end_at_the_last(rig):
    await rig.start(rig.model(replicas=2))
    since = len(rig.seen.history)
    await asyncio.gather(
        rig.apply(rig.model("--a", replicas=4), rig.model(name="other")),
        rig.apply(rig.model("--b", replicas=1)),
        rig.apply(rig.model("--c", replicas=3)),
    )
    await until(lambda: running_with(rig, "--c") == [True] * 3)
    assert rig.seen.fewest_ready(since) >= 1
    assert sum(alive(entry["pid"]) for entry in rig.records()) == 3


async def test_a_model_added_later_cannot_end_the_gateway(rig, caplog):
    good = rig.model(urls=(rig.engine().url,))
    await rig.start(good)
    failure = asyncio.create_task(rig.fleet.failure())
    await rig.apply(good, rig.model("--fail", "typo", name="bad"))
    await until(lambda: "3 failures in a row" in caplog.text)
    assert not failure.done()
    failure.cancel()


async def test_a_new_interval_counts_at_once(rig):
    engine = rig.engine()
    model = rig.model(urls=(engine.url,))
    await rig.start(model, interval_s=999, stall_s=9999)
    await rig.apply(model, interval_s=0.02)
    await until(lambda: engine.calls.count(("/health", None)) > 3)
    assert rig.seen.history[-1].generation == 0


async def test_preparing_changes_nothing_and_refuses_a_log_dir_that_cannot_be_written(rig):
    (replica,) = await rig.start(rig.model())
    (rig.folder / "file").touch()
    with pytest.raises(SettingsError, match=r"health\.log_dir: .* cannot be written"):
        await rig.fleet.prepare(rig.settings(rig.model(), log_dir=str(rig.folder / "file/logs")))

    more = rig.model(replicas=2, aliases=("other",))
    prepared = await rig.fleet.prepare(rig.settings(more, log_dir=str(rig.folder / "new")))
    assert (len(rig.fleet.replicas), (rig.folder / "new").exists()) == (1, False)

    rig.fleet.commit(prepared)
    await rig.all_ready(2)
    assert replica.restarts == 0

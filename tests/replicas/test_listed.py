"""Replicas that someone else runs."""

from prefixgate.replicas.replica import State
from tests.support.fleet import shut
from tests.support.waiting import free_port, until


async def more_calls(engine, path, count):
    def calls():
        return [called for called, _ in engine.calls].count(path)

    before = calls()
    await until(lambda: calls() >= before + count)


async def test_listed_and_launched_replicas_share_a_pool(rig):
    replicas = await rig.start(rig.model(replicas=1, urls=(rig.engine().url + "/v1/",)))
    assert [(r.id, r.launched, r.pid is None) for r in replicas] == [
        ("m-0", True, False),
        ("m-1", False, True),
    ]


async def test_every_call_carries_the_key(rig):
    engine = rig.engine(key="demo-key")
    await rig.start(rig.model(urls=(engine.url,), api_key="demo-key"))
    paths = "/health", "/is_paused", "/metrics", "/v1/models", "/kv_event_sources"
    assert set(engine.calls) == {(path, "Bearer demo-key") for path in paths}


async def test_a_wrong_key_is_reported_unquoted_and_can_be_corrected(rig, caplog):
    urls = (rig.engine(key="demo-key").url,)
    (replica,) = await rig.start(rig.model(urls=urls, api_key="wrong-key"), ready=False)

    await until(lambda: replica.state is State.FAILED)
    assert "authentication" in replica.problem
    assert "authentication" in caplog.text
    assert not replica.routable

    await rig.apply(rig.model(urls=urls, api_key="demo-key"))
    await rig.all_ready()
    assert "-key" not in caplog.text + repr(rig.seen.history)


async def test_proxy_settings_in_the_environment_are_ignored(rig, monkeypatch):
    proxy = rig.engine()
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", "")
    await rig.start(rig.model(urls=(rig.engine().url,)))
    assert proxy.calls == []


async def test_a_replica_that_was_down_returns_with_an_empty_cache(rig):
    a, b = rig.engine(), rig.engine()
    first, second = await rig.start(rig.model(urls=(a.url, b.url)))
    rig.seen.requests[first.id] = 1

    shut(a)
    await until(lambda: rig.seen.abandoned == [first.id])
    assert not first.routable
    assert first.problem == "It cannot be reached: connection refused."

    rig.engine(a.server_address[1])
    await rig.all_ready()
    assert (first.generation, second.generation, first.restarts) == (1, 0, 0)


async def test_a_restart_between_two_checks_shows_in_the_counters(rig):
    engine = rig.engine()
    engine.state["tokens"] = "500"
    (replica,) = await rig.start(rig.model(urls=(engine.url,)))
    engine.state["tokens"] = "3"
    await until(lambda: replica.generation == 1)
    assert replica.routable


async def test_the_last_one_standing_stays_routable_until_another_is_ready(rig):
    a, b = rig.engine(), rig.engine()
    first, last = await rig.start(rig.model(urls=(a.url, b.url)))
    for engine, replica in (a, first), (b, last):
        engine.state["health"] = "503"
        await until(lambda replica=replica: replica.state is State.FAILED)
    assert (first.routable, last.routable) == (False, True)

    a.state["health"] = "200"
    await until(lambda: first.routable)

    assert not [seen for seen in rig.seen.history if seen.id == last.id][-1].routable
    assert first.generation == 0


async def test_a_replica_that_has_never_answered_is_not_routable(rig):
    (replica,) = await rig.start(rig.model(urls=(f"http://127.0.0.1:{free_port()}",)), ready=False)
    await until(lambda: replica.state is State.FAILED)
    assert not replica.routable


async def test_a_refused_request_ejects_at_once_and_is_checked_at_once(rig):
    first, _ = await rig.start(
        rig.model(urls=(rig.engine().url, rig.engine().url)), interval_s=999, stall_s=9999
    )
    rig.fleet.refused(first)
    assert not first.routable
    await until(lambda: first.routable)
    assert first.generation == 1


async def test_suspicion_alone_ejects_nobody(rig):
    engine = rig.engine()
    engine.state["generate"] = "500"
    (replica,) = await rig.start(rig.model(urls=(engine.url,)), interval_s=999, stall_s=9999)
    changes = len(rig.seen.history)
    for _ in range(3):
        rig.fleet.suspect(replica)
        await more_calls(engine, "/metrics", 1)
    assert rig.seen.history[changes:] == []

    engine.state["health"] = "503"
    rig.fleet.suspect(replica)
    await until(lambda: replica.state is State.FAILED)


async def test_a_hung_replica_is_readmitted_only_when_it_generates_again(rig):
    a, b = rig.engine(), rig.engine()
    a.state["generate"] = "hang"
    model = rig.model(urls=(a.url, b.url))
    hung, _ = await rig.start(model)
    rig.seen.requests[hung.id] = 1

    await rig.apply(model, stall_s=0.4)
    await until(lambda: "is hung" in (hung.problem or "") and rig.seen.abandoned)
    await more_calls(a, "/health", 2)
    assert hung.state is State.FAILED

    a.state["generate"] = "200"
    await until(lambda: hung.state is State.READY)


async def test_idle_busy_and_slow_replicas_are_not_taken_for_hung(rig):
    idle, busy, slow = engines = rig.engine(), rig.engine(), rig.engine()
    idle.state["generate"] = busy.state["generate"] = "hang"
    busy.state["tokens_step"] = "1"
    model = rig.model(urls=tuple(engine.url for engine in engines))
    await rig.start(model)
    rig.seen.requests.update({"m-1": 1, "m-2": 1})

    await rig.apply(model, stall_s=2)
    await more_calls(slow, "/v1/completions", 2)

    assert rig.seen.abandoned == []
    assert not [path for path, _ in idle.calls if path == "/v1/completions"]


async def test_new_adapters_are_noticed_and_an_unchanged_list_is_not_announced(rig):
    engine = rig.engine()
    (replica,) = await rig.start(rig.model(urls=(engine.url,)), interval_s=0.02)
    changes = len(rig.seen.history)
    await more_calls(engine, "/v1/models", 2)
    assert len(rig.seen.history) == changes

    engine.state["models"] = "m,poet"
    await until(lambda: [entry["id"] for entry in replica.served] == ["m", "poet"])


async def test_a_replica_that_serves_another_name_is_pointed_out(rig, caplog):
    await rig.start(rig.model(urls=(rig.engine(model="other").url,)))
    assert "serves ['other'], but its model's `name` is 'm'" in caplog.text


async def test_a_replica_that_is_serving_is_asked_for_its_health_less_often_but_still_is(rig):
    engine = rig.engine()
    (replica,) = await rig.start(rig.model(urls=(engine.url,)))
    rig.seen.streaming.add(replica.id)
    engine.calls.clear()
    await until(lambda: engine.calls.count(("/metrics", None)) >= 10)
    assert 1 <= engine.calls.count(("/health", None)) <= 4

    engine.state["health"] = "503"
    await until(lambda: replica.state is State.FAILED)

"""/metrics, and the replicas' own at /metrics/replicas."""

import asyncio
import threading
import time

import msgspec
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from prefixgate.gateway.core import metrics
from prefixgate.gateway.core.replica_metrics import merge_pages
from tests.support.gateway import gateway_before, gateway_on_sims, gateway_with
from tests.support.scripted import scripted
from tests.support.sim import MODEL, sim_engine
from tests.support.waiting import until


def values(page, name):
    samples = (s for family in text_string_to_metric_families(page) for s in family.samples)
    return {s.labels["replica"]: s.value for s in samples if s.name == name}


async def test_a_stalled_event_loop_shows_as_lag(tmp_path):
    async with gateway_on_sims(tmp_path) as gateway:
        time.sleep(0.6)  # The stall itself.

        async def lag():
            return await gateway.metric("prefixgate_event_loop_lag_seconds_sum") >= 0.3

        assert await until(lag)


async def test_kv_events_and_states_are_counted_by_replica(tmp_path):
    async with gateway_on_sims(tmp_path) as gateway:
        [replica] = gateway.gateway.fleet.replicas.values()
        replica.event_counts.batches, replica.event_counts.gaps = 7, 2
        assert await gateway.metric("prefixgate_kv_event_batches_total", replica=replica.id) == 7
        assert await gateway.metric("prefixgate_kv_event_gaps_total", replica=replica.id) == 2
        assert await gateway.metric("prefixgate_replica_state", state="ready") == 1
        assert await gateway.metric("prefixgate_replica_state") == 1


async def test_the_series_of_removed_replicas_and_models_go_away(tmp_path):
    async with sim_engine() as stays, sim_engine(model="leaver") as leaves:
        models = [{"name": sim.model, "urls": [sim.url]} for sim in (stays, leaves)]
        async with gateway_with(tmp_path, models) as gateway:
            await gateway.chat("Hello")
            await gateway.chat("Hello", model="leaver")
            await gateway.chat("Hello", model="leaver", temperature=-1)
            await gateway.records(3)
            assert await gateway.metric("prefixgate_warnings_total", model="leaver")

            settings = gateway.gateway.settings
            fewer = msgspec.structs.replace(settings, models=settings.models[:1])
            await gateway.gateway.apply(fewer)
            await until(lambda: "leaver" not in gateway.gateway.models.by_name)
            assert "leaver" not in (await gateway.http.get("/metrics")).text
            assert await gateway.metric("prefixgate_requests_total", model=MODEL) == 1


async def test_one_scrape_has_every_replica_even_if_some_give_nothing(tmp_path):
    async with (
        sim_engine("--api-key", "k") as good,
        sim_engine("--api-key", "k") as dead,
        scripted() as bare,
        gateway_before(tmp_path, good, dead, bare, model={"api_key": "k"}) as gateway,
    ):
        ids = {r.url: r.id for r in gateway.gateway.fleet.replicas.values()}
        dead.stop()
        page = (await gateway.http.get("/metrics/replicas")).text
    up = {ids[good.url]: 1, ids[dead.url]: 0, ids[bare.url]: 0}
    assert values(page, "prefixgate_replica_metrics_up") == up
    assert values(page, "vllm:num_requests_running") == {ids[good.url]: 0}


async def test_a_silent_replica_delays_a_scrape_but_does_not_fail_it(tmp_path, monkeypatch):
    monkeypatch.setattr("prefixgate.gateway.core.replica_metrics._TIMEOUT_S", 0.2)
    async with gateway_on_sims(tmp_path, health={"interval_s": 60}) as gateway:
        gateway.engines[0].handle = lambda exchange: None
        page = (await gateway.http.get("/metrics/replicas")).text
    assert list(values(page, "prefixgate_replica_metrics_up").values()) == [0]


async def test_many_scrapes_ask_an_engine_once(tmp_path, monkeypatch):
    monkeypatch.setattr("prefixgate.gateway.core.replica_metrics._FRESH_S", 600)
    async with gateway_on_sims(tmp_path, health={"interval_s": 600, "stall_s": 2400}) as gateway:
        [engine] = gateway.engines
        engine.received.clear()
        for _ in range(2):
            await asyncio.gather(*(gateway.http.get("/metrics/replicas") for _ in range(10)))
        assert [request.path for request in engine.received].count("/metrics") == 1


def test_families_stay_together_and_labels_do_not_clash():
    page = (
        b'# HELP a A.\n# TYPE a histogram\na_bucket{le="+Inf",} 1 1700000000\na_count 1\n'
        b'<html>\n# TYPE b gauge\nb{replica="x",note="\\"model=\\"}"} 1.5e+09\nb{broken 2\n'
    )
    merged = merge_pages({('m"', "0"): page, ('m"', "1"): page}).decode()
    families = {family.name: family for family in text_string_to_metric_families(merged)}
    assert merged.count("# TYPE a ") == 1
    assert [s.labels["replica"] for s in families["a"].samples] == ["0", "0", "1", "1"]
    labels = {"model": 'm"', "replica": "1", "exported_replica": "x", "note": '"model="}'}
    assert (families["b"].samples[1].labels, families["b"].samples[1].value) == (labels, 1.5e9)


_PIECES = ["a", "b_total", "{", "}", 'x="y"', '"', "\\", ",", " 1", " ", "\n", "# HELP a ", "é"]


@given(st.lists(st.sampled_from(_PIECES), max_size=20).map("".join))
def test_a_broken_page_leaves_the_others_readable(broken):
    merged = merge_pages({("m", "bad"): broken.encode(), ("m", "good"): b"fine 3\n"})
    assert values(merged.decode(), "fine") == {"good": 3}


async def test_only_the_admin_port_names_keys(tmp_path):
    server = {"api_keys": [{"key": "k", "name": "secret-team"}]}
    async with gateway_on_sims(tmp_path, server=server) as gateway:
        await gateway.chat("Hello", {"x-api-key": "k"})
        assert await gateway.metric("prefixgate_key_requests_total", key="secret-team") == 1
        public = (await gateway.http.get("/metrics")).text
        assert "prefixgate_requests_total{" in public
        assert "secret-team" not in public
        assert (await gateway.http.get(f"{gateway.admin_url}/metrics")).status_code == 401


async def test_scrapes_at_once_share_a_page_that_is_made_off_the_loop(tmp_path, monkeypatch):
    threads, all_asked, write = [], threading.Event(), metrics._page

    def slow_page(collectors):
        threads.append(threading.current_thread())
        all_asked.wait(30)
        return write(collectors)

    monkeypatch.setattr(metrics, "_page", slow_page)
    async with gateway_on_sims(tmp_path) as gateway:
        scrapes = asyncio.gather(*(gateway.http.get("/metrics") for _ in range(40)))
        api = gateway.gateway.supervisor.relays[0].part._api
        await until(lambda: api.open_requests == 40)
        assert (await gateway.chat("Hello")).is_success
        all_asked.set()
        assert {reply.status_code for reply in await scrapes} == {200}
    assert 1 <= len(threads) <= 2
    assert threading.current_thread() not in threads

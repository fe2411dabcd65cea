import asyncio
import json
import sys

import pytest

from prefixgate.config.elsewhere import KubernetesSettings
from prefixgate.config.errors import SettingsError
from prefixgate.replicas.replica import State
from tests.support.gateway import gateway_with
from tests.support.sim import MODEL, sim_engine
from tests.support.waiting import until

EXPIRED = json.dumps({"type": "ERROR", "object": {"kind": "Status", "metadata": {}, "code": 410}})


@pytest.fixture
def behind(rig, api, tmp_path):
    """Makes a model whose replicas are behind a Service."""
    kubeconfig = api.kubeconfig(tmp_path / "kubeconfig")

    def model(service="engines", namespace=None, **fields):
        source = KubernetesSettings(service=service, namespace=namespace, kubeconfig=kubeconfig)
        return rig.model(kubernetes=source, **fields)

    return model


async def serves(rig, *engines):
    wanted = sorted((engine.url, State.READY) for engine in engines)
    await until(lambda: sorted((r.url, r.state) for r in rig.fleet.replicas.values()) == wanted)
    return list(rig.fleet.replicas.values())


async def test_an_empty_service_launches_nothing_and_ready_pods_join(rig, api, behind, caplog):
    await rig.start(behind(api_key="demo-key"), ready=False)
    await until(lambda: "has no ready replica" in caplog.text)
    assert not rig.fleet.replicas

    loading, ready = rig.engine(), rig.engine(key="demo-key")
    api.put(loading, "a", ready=False)
    api.put(ready, "b", ready=True)
    await serves(rig, ready)
    assert not loading.calls
    assert api.lists == [("of-context", "engines")]

    api.put(loading, "a", ready=True)
    await serves(rig, ready, loading)
    api.delete(ready)
    await serves(rig, loading)
    assert not rig.records()


async def test_a_terminating_pod_keeps_its_requests_and_gets_no_more(rig, api, behind):
    api.put(engine := rig.engine())
    await rig.start(behind())
    (replica,) = await serves(rig, engine)
    rig.seen.requests[replica.id] = 1

    api.put(engine, ready=False, serving=True, terminating=True)
    await until(lambda: replica.state is State.DRAINING)
    assert not replica.routable
    rig.seen.requests[replica.id] = 0
    await serves(rig)
    assert not rig.seen.abandoned


async def test_pods_that_come_and_go_share_two_ids_and_never_a_generation(rig, api, behind):
    engine, lives = rig.engine(), []
    await rig.start(behind())
    for number in range(5):
        api.put(engine, f"pod-{number}")
        await until(lambda: len(rig.seen.removed) == len(lives) and rig.fleet.replicas)
        (replica,) = await serves(rig, engine)
        lives.append((replica.id, replica.generation))
    assert {name for name, _ in lives} == {"m-0", "m-1"}
    assert len(set(lives)) == 5


async def test_a_new_pod_at_an_old_address_starts_with_an_empty_index(api, tmp_path):
    source = {"service": "engines", "kubeconfig": api.kubeconfig(tmp_path / "kubeconfig")}
    model = {"name": MODEL, "tokenizer": "sim", "kubernetes": source}
    async with sim_engine() as sim, gateway_with(tmp_path, [model]) as client:

        async def match():
            return float((await client.chat("a long prompt " * 200)).headers["x-prefixgate-match"])

        assert (await client.http.get("/ready")).status_code == 503
        api.put(sim, "old")
        assert await match() == 0
        assert await match() > 0.5
        api.put(sim, "new")
        await until(lambda: list(client.gateway.fleet.replicas) == [f"{MODEL}-1"])
        assert await match() == 0


@pytest.mark.parametrize("line", [EXPIRED, '{"type": "ADDED", "obj', '{"type": "ADDED"}'])
async def test_a_broken_watch_is_replaced_and_disturbs_no_replica(rig, api, behind, line):
    api.put(first := rig.engine(), "a")
    await rig.start(behind())
    (kept,) = await serves(rig, first)
    await until(lambda: api.watches)

    api.put(missed := rig.engine(), "b", announce=False)
    api.send(line)
    assert kept in await serves(rig, first, missed)
    assert not rig.seen.removed


async def test_the_pool_outlives_the_api_server_and_catches_up(rig, api, behind, caplog):
    api.put(first := rig.engine(), "a")
    await rig.start(behind())
    (replica,) = await serves(rig, first)

    await api.stop()
    await until(lambda: "cannot be reached" in caplog.text)
    await rig.apply(behind(aliases=("reloaded",)))
    assert await serves(rig, first) == [replica]

    api.delete(first)
    api.put(second := rig.engine(), "b")
    await api.start()
    await serves(rig, second)
    await until(lambda: "is followed again" in caplog.text)


async def test_a_refusal_names_the_permission_and_is_tried_again(rig, api, behind, caplog):
    api.put(engine := rig.engine())
    api.status = 403
    await rig.start(behind(namespace="serving"))
    await until(lambda: "`watch` on endpointslices.discovery.k8s.io in serving" in caplog.text)
    api.status = 200
    await serves(rig, engine)


async def test_a_rotated_token_is_picked_up(rig, api, behind, tmp_path, caplog):
    api.put(engine := rig.engine())
    api.kubeconfig(tmp_path / "kubeconfig", token="old-token")
    await rig.start(behind())
    await until(lambda: "answers 401" in caplog.text)
    api.kubeconfig(tmp_path / "kubeconfig")
    await serves(rig, engine)
    assert "old-token" not in caplog.text


async def test_changing_the_source_leaves_no_gap(rig, api, behind, caplog):
    listed, first, second = rig.engine(), rig.engine(), rig.engine()
    api.put(first, "a")
    api.put(second, "b", service="others")
    await rig.start(rig.model(urls=(listed.url,)))
    since = len(rig.seen.history)

    await rig.apply(behind())
    await serves(rig, first)
    api.status = 500
    await rig.apply(behind("others"))
    await until(lambda: "others cannot be followed" in caplog.text)
    await serves(rig, first)
    api.status = 200
    await serves(rig, second)
    assert rig.seen.fewest_ready(since) == 1
    await until(lambda: list(api.watches.values()) == ["others"])


async def test_all_sources_share_one_pool_and_an_address_counts_once(rig, api, behind):
    both, found = rig.engine(), rig.engine()
    api.put(both, "a")
    api.put(found, "b")
    await rig.start(behind(urls=(both.url,), replicas=1), ready=False)
    await rig.all_ready(3)
    api.delete(both)
    api.delete(found)
    await rig.all_ready(2)
    assert both.url in [replica.url for replica in rig.fleet.replicas.values()]


async def test_removing_the_model_or_stopping_ends_the_watch(rig, api, behind):
    other = behind("others", name="other")
    await rig.start(behind(), other)
    await until(lambda: len(api.watches) == 2)
    await rig.apply(other)
    await until(lambda: list(api.watches.values()) == ["others"])
    await rig.fleet.stop()
    assert "discovery" not in [task.get_name() for task in asyncio.all_tasks()]


async def test_kubeconfig_in_the_environment_is_used(rig, api, tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", api.kubeconfig(tmp_path / "kubeconfig"))
    api.put(engine := rig.engine())
    await rig.start(rig.model(kubernetes=KubernetesSettings(service="engines")))
    await serves(rig, engine)


async def test_a_missing_extra_says_how_to_install_it(rig, behind, monkeypatch):
    monkeypatch.setitem(sys.modules, "kubernetes_asyncio", None)
    with pytest.raises(SettingsError, match=r"pip install '\.\[kubernetes\]'"):
        await rig.start(behind())


@pytest.mark.parametrize(
    ("text", "message"),
    [(None, "there is no kubeconfig"), ("token: [secret", "malformed"), ("a: b", "cannot be used")],
)
async def test_unusable_credentials_are_a_settings_error(rig, tmp_path, text, message):
    if text:
        (tmp_path / "bad").write_text(text)
    source = KubernetesSettings(service="engines", kubeconfig=str(tmp_path / "bad"))
    with pytest.raises(SettingsError, match=message) as caught:
        await rig.start(rig.model(kubernetes=source))
    assert "secret" not in str(caught.value)

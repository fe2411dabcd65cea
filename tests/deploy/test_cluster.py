"""The chart on a real control plane, with simulated engines in its pods."""

import asyncio
from contextlib import ExitStack, asynccontextmanager
from itertools import count

import psutil
import pytest
import yaml

from tests.deploy.cluster import HOST, NAMESPACE, Cluster
from tests.deploy.kubelet import Kubelet
from tests.deploy.network import node_network
from tests.deploy.programs import CHART
from tests.support.gateway import CHAT, Client, events_of, read_log, user
from tests.support.gateways import has_relays, pids
from tests.support.sim import MODEL
from tests.support.waiting import until

pytestmark = pytest.mark.real

RELEASE = "prefixgate"
VALUES = {"models": [{"name": MODEL, "settings": {"tokenizer": "sim"}}]}
LEASES = f"/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases"
CLIENTS, REPLY_TOKENS = 4, 48
WITHIN_S = 120


class Site:
    """The release, and what an operator does to it."""

    def __init__(self, tools, network, cleanup):
        self._tools = tools
        self.cluster = Cluster(tools, cleanup)
        self.kubelet = Kubelet(self.cluster, network, tools.home, cleanup)

    def install(self, engines, gateways=1):
        (self._tools.home / "values.yaml").write_text(yaml.safe_dump(VALUES))
        options = (
            "--values=values.yaml",
            f"--set=engine.replicas={engines},gateway.replicas={gateways}",
        )
        self._tools.run("helm", "upgrade", "--install", RELEASE, CHART, *options)


@pytest.fixture
def site(tools):
    with node_network() as network, ExitStack() as cleanup:
        site = Site(tools, network, cleanup)
        site.cluster.start()
        site.install(engines=2)
        yield site


class Watcher(Client):
    """Sends a steady load of streams, and sees the pool through the admin port."""

    def __init__(self, gateway):
        log = f"{gateway.env['HOME']}/logs/tokens.jsonl"
        super().__init__(gateway.url, gateway.url.replace(":8000", ":8001"), log)
        self.http.headers["authorization"] = f"Bearer {gateway.env['PREFIXGATE_API_KEY']}"
        self.served_by, self.failures = [], []
        self._numbers = count()

    @asynccontextmanager
    async def under_load(self):
        done = asyncio.Event()
        clients = [asyncio.create_task(self._keep_asking(done)) for _ in range(CLIENTS)]
        try:
            yield
        finally:
            done.set()
            await asyncio.gather(*clients)

    async def _keep_asking(self, done):
        while not done.is_set():
            prompt = f"{next(self._numbers)} is the number of this prompt. " * 10
            reply = await self.chat(prompt, **streamed(REPLY_TOKENS))
            if reply.is_success and tokens_in(reply.text) == REPLY_TOKENS:
                self.served_by.append(reply.headers["x-prefixgate-replica"])
            else:
                self.failures.append(reply.text[-300:])

    async def pool_is(self, *pods):
        """Waits until just these serve, with their events followed, and each has had a request."""
        wanted = sorted((pod.url, "ready", True) for pod in pods)

        async def settled():
            await asyncio.sleep(0.1)
            replicas = await self.replicas()
            states = sorted((r["url"], r["state"], r["kv_events"]) for r in replicas)
            return states == wanted and {r["url"]: r for r in replicas}

        by_url, since = await until(settled, WITHIN_S), len(self.served_by)
        ids = {replica["id"] for replica in by_url.values()}
        await until(lambda: self.failures or ids <= set(self.served_by[since:]), WITHIN_S)
        assert not self.failures
        return by_url

    async def state_of(self, pod):
        await asyncio.sleep(0.05)
        return next((r["state"] for r in await self.replicas() if r["url"] == pod.url), None)

    async def route(self, prompt):
        body = {"model": MODEL, "messages": [user(prompt)]}
        return (await self.admin("POST", "/admin/route", json=body)).json()

    async def teach(self, pod, replica, prompt):
        """Warms a pod behind the gateway's back, so that only its events can tell."""
        headers = {"authorization": f"Bearer {pod.env['VLLM_API_KEY']}"}
        body = {"model": MODEL, "messages": [user(prompt)], "max_tokens": 1}
        (await self.http.post(pod.url + CHAT, json=body, headers=headers)).raise_for_status()

        async def learned():
            await asyncio.sleep(0.05)
            route = await self.route(prompt)
            return route["replica"] == replica["id"] and route["match"] > 0.9

        await until(learned, WITHIN_S)


def streamed(tokens):
    usage = {"include_usage": True}
    return {"stream": True, "stream_options": usage, "max_tokens": tokens, "ignore_eos": True}


def tokens_in(stream):
    return (events_of(stream)[-1].get("usage") or {}).get("completion_tokens")


async def terminate_during_a_stream(site, watcher, pod, prompt):
    """The stream goes to the pod that has `prompt`, and is open until the pod is seen to drain."""
    async with watcher.stream(CHAT, messages=[user(prompt)], **streamed(100_000)) as reply:
        lines = reply.aiter_lines()
        await asyncio.to_thread(site.cluster.call, "DELETE", f"pods/{pod.name}")
        while (state := await watcher.state_of(pod)) == "ready":
            assert await anext(lines) != "data: [DONE]"
        assert state == "draining"
        since = len(watcher.served_by)
        await until(lambda: len(watcher.served_by) > since + 3 * CLIENTS, WITHIN_S)
        assert reply.headers["x-prefixgate-replica"] not in watcher.served_by[-CLIENTS:]
        assert await watcher.state_of(pod) == "draining"


def check_least_privilege(site):
    token = site.kubelet.token_of(RELEASE)
    slices = "/apis/discovery.k8s.io/v1/namespaces/{}/endpointslices"
    for method, path, status in [
        ("GET", slices.format(NAMESPACE), 200),
        ("GET", slices.format(NAMESPACE) + "?watch=1&timeoutSeconds=1", 200),
        ("GET", slices.format("default"), 403),
        ("DELETE", slices.format(NAMESPACE), 403),
        ("GET", f"{LEASES}/{RELEASE}", 200),
        ("GET", f"{LEASES}/another", 403),
        ("GET", f"/api/v1/namespaces/{NAMESPACE}/secrets", 403),
        ("GET", f"/api/v1/namespaces/{NAMESPACE}/pods", 403),
    ]:
        assert site.cluster.send(method, path, token=token).status_code == status, path


async def test_no_request_fails_while_pods_and_the_api_server_come_and_go(site):
    kubelet, cluster, aside = site.kubelet, site.cluster, asyncio.to_thread
    first = kubelet.start_engine(host=0)
    gateway = kubelet.start_gateway()
    check_least_privilege(site)
    watcher, document = Watcher(gateway), "One long document. " * 2000

    async with watcher.http, watcher.under_load():
        await watcher.pool_is(first)
        second = await aside(kubelet.start_engine, host=1)
        old = (await watcher.pool_is(first, second))[second.url]
        await watcher.teach(second, old, document)

        await terminate_during_a_stream(site, watcher, second, document)
        await watcher.pool_is(first)
        await aside(kubelet.remove, second)
        assert {record["attempts"] for record in read_log(watcher.log)} == {1}

        # Its replacement gets its address.
        second = await aside(kubelet.start_engine, host=1)
        new = (await watcher.pool_is(first, second))[second.url]
        assert (new["id"], new["generation"]) != (old["id"], old["generation"])
        assert (await watcher.route(document))["match"] < 0.1

        cluster.kill_api_server()
        await watcher.pool_is(first, second)
        await aside(cluster.start_api_server)
        # The upgrade must keep the engines' key, or the new pod would refuse the gateway.
        await aside(site.install, engines=3)
        third = await aside(kubelet.start_engine, host=2)
        await watcher.pool_is(first, second, third)

        # With no notice, as when a node dies.
        await aside(kubelet.remove, first)
        await watcher.pool_is(second, third)

    assert not watcher.failures


async def test_the_lease_and_the_core_pass_on_when_their_holder_dies(site):
    kubelet, aside = site.kubelet, asyncio.to_thread
    token = kubelet.token_of(RELEASE)

    def holder():
        lease = site.cluster.send("GET", f"{LEASES}/{RELEASE}", token=token).json()
        return lease["spec"]["holderIdentity"]

    async def cores_gateway():
        """With discovery, the core is a child of its gateway's first process."""
        (core,) = await pids(watcher, "core")
        return psutil.Process(core).ppid()

    site.install(engines=1, gateways=2)
    engine = kubelet.start_engine(host=0)
    first, second = kubelet.start_gateway(), kubelet.start_gateway("127.0.0.2")
    watcher = Watcher(second)
    async with watcher.http, watcher.under_load():
        await has_relays(watcher, 2)
        await watcher.pool_is(engine)
        assert (holder(), await cores_gateway()) == (f"{HOST}:8002", first.daemon.process.pid)
        await aside(kubelet.remove, first)
        await until(lambda: holder() == "127.0.0.2:8002", WITHIN_S)
        await has_relays(watcher, 1)
        await watcher.pool_is(engine)

        # Its replacement has its address, and follows.
        await aside(kubelet.start_gateway)
        await has_relays(watcher, 2)
        assert await cores_gateway() == second.daemon.process.pid
    assert not watcher.failures

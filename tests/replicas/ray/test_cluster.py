"""Replicas on a real Ray cluster, through every kind of loss."""

import asyncio
import os
import re
import signal
import sys
from collections import Counter
from contextlib import ExitStack, asynccontextmanager
from itertools import count

import pytest
from yarl import URL

from tests.deploy.programs import run
from tests.replicas.ray.cluster import HEAD, host, ray_cluster
from tests.support.gateway import PROGRAM, events_of, gateway_process, served
from tests.support.texts import prose
from tests.support.waiting import until

pytestmark = [pytest.mark.real, pytest.mark.xdist_group("ray")]

RAY = {"address": f"{HEAD}:6379"}


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    with ray_cluster(tmp_path, monkeypatch) as made:
        yield made


@asynccontextmanager
async def agents(gateway, users=6):
    """Each asks about a text of its own, with a short pause. No request may fail."""
    replies, stopping = [], False

    async def ask(user):
        for turn in count():
            if stopping:
                return
            options = {"stream": True, "stream_options": {"include_usage": True}, "max_tokens": 30}
            replies.append(await gateway.chat(f"{prose(user, 600)} Question {turn}?", **options))
            await asyncio.sleep(0.3)

    async def hit_rate_returns():
        start = len(replies)

        def high():
            usages = [events_of(reply.text)[-1]["usage"] for reply in replies[start:][-3 * users :]]
            cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
            return len(usages) == 3 * users and cached > 0.9 * sum(
                u["prompt_tokens"] for u in usages
            )

        await until(high, 90)

    asking = asyncio.gather(*map(ask, range(users)))
    try:
        yield hit_rate_returns
    finally:
        stopping = True
        await asking
    assert [r.text for r in replies if r.status_code != 200 or '"error"' in r.text] == []
    print(f"{len(replies)} requests, none lost")


async def until_serving(gateway, *numbers, within=120):
    """Waits for exactly one ready replica on each of these machines, with its KV events."""

    async def reached():
        reply = await gateway.admin("GET", "/admin/replicas")
        replicas = reply.json() if reply.is_success else []
        good = [each for each in replicas if each["state"] == "ready" and each["kv_events"]]
        hosts = Counter(URL(each["url"]).host for each in good)
        await asyncio.sleep(0.2)
        return hosts == Counter(map(host, numbers)) and len(good) == len(replicas) and good

    return {URL(each["url"]).host: each for each in await until(reached, within)}


async def until_problems(gateway, condition):
    async def reached():
        await asyncio.sleep(0.2)
        return condition(
            " ".join((await gateway.admin("GET", "/admin/status")).json()["ray_problems"])
        )

    await until(reached, 120)


def pids_of(replicas):
    return {each["pid"] for each in replicas.values()}


def listening(cluster, number):
    """The ports of that machine on which our processes listen beyond loopback, and their pids."""
    ours = {each.pid for each in cluster.ours(number)} - {it.pid for it in cluster.actors(number)}
    table = run(*cluster.machine(number), "ss", "-Hltnp")
    rows = [(row.split()[3], int(re.search(r"pid=(\d+)", row)[1])) for row in table.splitlines()]
    return {
        int(address.rpartition(":")[2]): pid
        for address, pid in rows
        if pid in ours and "127.0.0.1" not in address
    }


def check_closed_to_others(cluster, replica):
    """Only the engine and the agent listen, and from another machine both ask for their keys."""
    url = URL(replica["url"])
    ports = listening(cluster, int(url.host.rpartition(".")[2]))
    [agent_port] = ports.keys() - {url.port}
    outside = cluster.machine(9)
    curl = [*outside, "curl", "-s", "--noproxy", "*", "-o", "/dev/null", "-w", "%{http_code}"]
    assert run(*curl, f"{url}/health") == "200"
    for path in ("metrics", "kv_event_sources", "v1/models"):
        assert run(*curl, f"{url}/{path}") == "401"
    for path in ("invocations", "tokenize", "pause", "collective_rpc", "v1/completions"):
        assert run(*curl, "-d", "{}", f"{url}/{path}") == "401"
    ask = (
        "import socket; from prefixgate.replicas.ray import node, wire; "
        f"s = socket.create_connection(('{url.host}', {agent_port})); "
        "s.sendall(b'0' * wire.KEY_BYTES + wire.framed(node.Watch())); print(s.recv(99))"
    )
    assert run(*outside, sys.executable, "-c", ask).strip() == "b''"


@pytest.mark.timeout(600)
async def test_no_request_is_lost_whatever_happens_to_the_cluster(cluster, tmp_path):
    for number in (1, 2, 3):
        cluster.start(number)
    cache = {"host_mb": 64, "disk": str(tmp_path / "kv")}
    model = {"name": "m", "engine": "sim", "control": True, "cache": cache}
    async with served(tmp_path, [model], within=120, ray=RAY, server={"workers": 2}) as gateway:
        first = await until_serving(gateway, 1, 2, 3)
        async with agents(gateway) as hit_rate_returns:
            await hit_rate_returns()
            await asyncio.to_thread(check_closed_to_others, cluster, first[host(2)])

            os.kill(first[host(2)]["pid"], signal.SIGKILL)
            await until(lambda: "has failed" in gateway.running.output)
            again = (await until_serving(gateway, 1, 2, 3))[host(2)]
            assert "signal 9" in again["last_failure"]["cause"]
            assert "Its last lines" in again["last_failure"]["output"]
            await hit_rate_returns()

            cluster.kill_machine(3)
            await until_serving(gateway, 1, 2)
            await hit_rate_returns()

            await asyncio.to_thread(cluster.start, 4)
            engines = pids_of(await until_serving(gateway, 1, 2, 4))
            await hit_rate_returns()

            await asyncio.to_thread(cluster.stop_ray, 1)
            await until(lambda: not (cluster.actors() or any(map(cluster.has_raylet, (2, 4)))), 120)
            await until_problems(gateway, lambda text: "Running replicas keep serving" in text)
            await hit_rate_returns()

            for number in (1, 2, 4):
                await asyncio.to_thread(cluster.stop_ray, number)
                await asyncio.to_thread(cluster.start, number)
            await until_problems(gateway, lambda text: not text)
            assert len(cluster.actors()) == 3
            assert pids_of(await until_serving(gateway, 1, 2, 4)) == engines

            (folder := tmp_path / "successor").mkdir()
            command = [*PROGRAM, "serve", "--take-over", str(gateway.config)]
            with ExitStack() as stack:
                successor = gateway_process(folder, command)
                running = await asyncio.to_thread(stack.enter_context, successor)
                await asyncio.to_thread(gateway.running.process.wait, 120)
                assert pids_of(await until_serving(gateway, 1, 2, 4)) == engines
                await until_problems(gateway, lambda text: not text)
                await hit_rate_returns()

                await asyncio.to_thread(cluster.stop_ray, 4)
                await until_serving(gateway, 1, 2)
                await until(lambda: not cluster.leftovers(4), 60)
                await hit_rate_returns()
                last_step = stack.pop_all()
        last_step.close()
        assert "Traceback" not in gateway.running.output + running.output
    await until(lambda: not cluster.leftovers(1) + cluster.leftovers(2), 30)

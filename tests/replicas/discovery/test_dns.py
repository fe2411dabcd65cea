import socket

import pytest
import uvloop

from tests.support.sim import MODEL, sim_engine
from tests.support.waiting import until

NAME = "engines.test"


@pytest.fixture
def records(monkeypatch):
    """The addresses of NAME. With none, it does not resolve."""
    addresses, resolve = [], uvloop.Loop.getaddrinfo

    async def getaddrinfo(loop, host, port, **options):
        if host == NAME and not addresses:
            raise socket.gaierror(socket.EAI_NONAME, "no such name")
        hosts = list(addresses) if host == NAME else [host]
        return [entry for each in hosts for entry in await resolve(loop, each, port, **options)]

    monkeypatch.setattr(uvloop.Loop, "getaddrinfo", getaddrinfo)
    return addresses


def hosts(rig):
    ready = (replica for replica in rig.fleet.replicas.values() if replica.routable)
    return sorted(replica.url.removeprefix("http://").rpartition(":")[0] for replica in ready)


async def test_the_pool_follows_the_name_and_outlives_the_resolver(rig, records, caplog):
    async with sim_engine() as first, sim_engine("--host", "127.0.0.2", "--port", first.port):
        await rig.start(rig.model(name=MODEL, dns=f"{NAME}:{first.port}"))
        await until(lambda: "no such name" in caplog.text)
        assert not rig.fleet.replicas

        records[:] = "127.0.0.1", "127.0.0.2", "::1"
        await until(lambda: hosts(rig) == ["127.0.0.1", "127.0.0.2"])
        assert len(rig.fleet.replicas) == 2

        records.clear()
        await until(lambda: "The 2 replicas last found there stay" in caplog.text)
        assert len(hosts(rig)) == 2
        assert not rig.seen.removed

        records[:] = ["127.0.0.2"]
        await rig.all_ready(1)
        assert hosts(rig) == ["127.0.0.2"]


async def test_a_reload_can_add_and_remove_the_name(rig):
    listed, named = rig.engine(), rig.engine()
    await rig.start(rig.model(urls=(listed.url,)))
    await rig.apply(rig.model(urls=(listed.url,), dns=f"localhost:{named.server_address[1]}"))
    await rig.all_ready(2)
    await rig.apply(rig.model(urls=(listed.url,)))
    await rig.all_ready(1)
    assert [replica.url for replica in rig.fleet.replicas.values()] == [listed.url]

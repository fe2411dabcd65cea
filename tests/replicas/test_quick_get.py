"""The checks' short way gives a whole reply, or leaves the call to httpx."""

import asyncio

import pytest
from aiohttp import web

from prefixgate.replicas import quick_get
from prefixgate.replicas.probe import Probe, new_client
from prefixgate.replicas.quick_get import QuickGet
from prefixgate.replicas.replica import Replica
from tests.support.scripted import scripted
from tests.support.waiting import until


async def test_calls_share_a_connection_until_it_has_been_idle(monkeypatch):
    async def handler(request):
        transports.add(request.transport)
        return web.Response(status=503, text=f"{request.path} {request.headers['Authorization']}")

    transports, quick = set(), QuickGet(1000)
    async with scripted(handler=handler) as replica:
        for idle_s in (60, 60, 0.01):
            monkeypatch.setattr(quick_get, "_IDLE_S", idle_s)
            assert await quick.get(f"{replica.url}/v", "/a", "k") == (503, b"/v/a Bearer k")
        (transport,) = transports
        await until(transport.is_closing)


async def test_a_late_reply_is_never_taken_for_the_next_calls():
    async def handler(request):
        if request.path == "/slow":
            await asyncio.Event().wait()
        return web.Response(text=request.path)

    quick = QuickGet(1000)
    async with scripted(handler=handler) as replica:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(quick.get(replica.url, "/slow", None), 0.05)
        assert await quick.get(replica.url, "/next", None) == (200, b"/next")
        quick.close()


@pytest.mark.parametrize("way", ["compressed", "ends with the connection", "large"])
async def test_what_the_short_way_cannot_read_still_reaches_the_probe(way):
    async def handler(request):
        if way == "ends with the connection":
            request.transport.write(b"HTTP/1.0 200 OK\r\n\r\n" + page)
            request.transport.close()
        response = web.Response(body=page)
        if way == "compressed":
            response.enable_compression(web.ContentCoding.gzip)
        return response

    page = b'{"data": [{"id": "m"}]}' + b" " * (2000 if way == "large" else 0)
    async with scripted(handler=handler) as replica, new_client() as client:
        assert await QuickGet(1000).get(replica.url, "/v1/models", None) is None
        assert await Probe(client, Replica("a", "m", replica.url)).models(10) == [{"id": "m"}]

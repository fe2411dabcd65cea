"""A proxy in front of an engine, which can break a stream after an exact number of tokens."""

import asyncio
import json
import re
from contextlib import asynccontextmanager

import aiohttp
from aiohttp import web

from tests.support.gateway import CHAT, COMPLETIONS
from tests.support.scripted import DONE, delta, open_stream, scripted

ENDINGS = {
    "close": b"",
    "error": b'data: {"error": {"message": "The engine died.", "code": 500}}\n\n' + DONE,
    "abort": delta("", [], "abort") + DONE,
}


class Breaker:
    """It has two addresses, `replicas`, so the gateway sees two replicas."""

    def __init__(self, engine_url, session):
        self.sent = []  # The generating requests.
        self.replicas = []
        self._engine_url, self._session = engine_url, session
        self._plan = None

    async def broken(self, gateway, path, body, after, cut="reset"):
        """The reply to `body`, when the stream breaks once the client has seen it begin."""
        self.sent.clear()
        self._plan = after, cut, (begun := asyncio.Event())
        async with gateway.http.stream("POST", path, json=body) as reply:
            begun.set()
            await reply.aread()
        return reply

    async def forward(self, request):
        body, plan = await request.content.read(), None
        if request.path in (CHAT, COMPLETIONS):
            self.sent.append(json.loads(body))
            plan, self._plan = self._plan, None
        url, headers = self._engine_url + request.path, {"content-type": "application/json"}
        async with self._session.request(request.method, url, data=body, headers=headers) as reply:
            if reply.content_type != "text/event-stream":
                body, kind = await reply.read(), reply.content_type
                return web.Response(status=reply.status, body=body, content_type=kind)
            response, tokens = await open_stream(request), 0
            while event := await reply.content.readuntil(b"\n\n"):
                await response.write(event)
                ids = re.search(rb'"token_ids":\[([\d,]+)', event)
                tokens += len(ids[1].split(b",")) if ids else 0
                if plan and tokens >= plan[0]:
                    await plan[2].wait()
                    if plan[1] == "reset":
                        request.transport.abort()
                    else:
                        await response.write(ENDINGS[plan[1]])
                    break
            return response


@asynccontextmanager
async def breaker_before(engine_url):
    async with aiohttp.ClientSession() as session:
        breaker = Breaker(engine_url, session)
        async with scripted(handler=breaker.forward) as a, scripted(handler=breaker.forward) as b:
            breaker.replicas = [a, b]
            yield breaker

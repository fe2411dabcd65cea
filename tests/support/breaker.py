"""A proxy in front of an engine, which can break a stream at an exact place."""

import asyncio
import json
import re
import secrets
from collections import defaultdict
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import aiohttp
from aiohttp import web

from prefixgate.gateway.relay.upstream.traits import UNKNOWN_RESPONSE
from tests.support.scripted import DONE, delta, open_stream, scripted
from tests.support.sim import GENERATING

ENDINGS = {
    "close": b"",
    "error": b'data: {"error": {"message": "The engine died.", "code": 500}}\n\n' + DONE,
    "abort": delta("", [], "abort") + DONE,
}


def tokens_in(event):
    ids = re.search(rb'"token_ids":\[([\d,]+)', event)
    return len(ids[1].split(b",")) if ids else 0


@dataclass
class Break:
    after: int
    count: object = lambda event: 1  # What each event adds towards `after`.
    cut: str = "reset"
    go: asyncio.Event | None = None  # To wait for, before the stream is broken.
    edit: object = bytes  # What becomes of the last event.
    then: dict = field(default_factory=dict)  # Changes to the requests that follow.


class Breaker:
    """It has two addresses, `replicas`, so the gateway sees two replicas."""

    def __init__(self, engine_url, session):
        self.sent = []  # The generating requests.
        self.paths = []
        self.replicas = []
        self.plans = defaultdict(list)  # By request id, a `Break` for each attempt in turn.
        self.events = {}  # By request id, how many its latest attempt passed on.
        self.hidden = ()  # The endings of the paths that it pretends not to have.
        self.merges = 1  # It passes on this many events at a time.
        self._engine_url, self._session = engine_url, session
        self._changes = {}

    async def broken(self, gateway, path, body, after, cut="reset", **options):
        """The reply to `body`, when the stream breaks once the client has seen it begin."""
        self.sent.clear()
        name, begun = secrets.token_hex(4), asyncio.Event()
        self.plans[name] = [Break(after, cut=cut, go=begun, **{"count": tokens_in, **options})]
        sending = gateway.http.stream("POST", path, json=body, headers={"x-request-id": name})
        async with sending as reply:
            begun.set()
            await reply.aread()
        return reply

    async def forward(self, request):
        body, plan, name = await request.content.read(), None, request.headers.get("x-request-id")
        self.paths.append(request.path)
        if request.path.endswith(self.hidden):
            return web.Response(status=404)
        if (
            request.path in (*GENERATING, "/inference/v1/generate")
            and UNKNOWN_RESPONSE.encode() not in body
        ):
            self.sent.append(json.loads(body))
            body = json.dumps(self.sent[-1] | self._changes.get(name, {}))
            if self.plans[name]:
                plan = self.plans[name].pop(0)
                self._changes[name] = plan.then
        url, headers = self._engine_url + request.path, {"content-type": "application/json"}
        async with self._session.request(request.method, url, data=body, headers=headers) as reply:
            if reply.content_type != "text/event-stream":
                body, kind = await reply.read(), reply.content_type
                return web.Response(status=reply.status, body=body, content_type=kind)
            return await self._pass_on(request, reply, name, plan)

    async def _pass_on(self, request, reply, name, plan):
        response, counted, held = await open_stream(request), 0, []
        self.events[name] = 0
        while event := await reply.content.readuntil(b"\n\n"):
            self.events[name] += 1
            counted += plan.count(event) if plan else 0
            breaks = plan and counted >= plan.after
            held.append(plan.edit(event) if breaks else event)
            if plan or len(held) >= self.merges:
                await response.write(b"".join(held))
                held.clear()
            if breaks:
                await (plan.go.wait() if plan.go else asyncio.sleep(0))
                if plan.cut == "reset":
                    request.transport.close()
                else:
                    await response.write(ENDINGS[plan.cut])
                break
        else:
            await response.write(b"".join(held))
        return response


@asynccontextmanager
async def breaker_before(engine_url, key=None):
    async with aiohttp.ClientSession(
        headers={"authorization": f"Bearer {key}"} if key else {},
    ) as session:
        breaker = Breaker(engine_url, session)
        async with scripted(handler=breaker.forward) as a, scripted(handler=breaker.forward) as b:
            breaker.replicas = [a, b]
            yield breaker

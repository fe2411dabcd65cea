"""A replica that does just what a test says, down to the bytes, and has nothing but /health."""

import json
from contextlib import asynccontextmanager

from aiohttp import web

from tests.support.gateway import CHAT, COMPLETIONS

DONE = b"data: [DONE]\n\n"


def event(choices, **more):
    chunk = {"id": "c-1", "object": "chat.completion.chunk", "created": 1, "choices": choices}
    text = json.dumps({**chunk, **more}, ensure_ascii=False, separators=(",", ":"))
    return f"data: {text}\n\n".encode()


def role(prompt_ids):
    choice = {"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
    return event([choice], prompt_token_ids=prompt_ids)


def delta(text, ids, finish=None, **more):
    change = {} if text is None else {"content": text}
    choice = {"index": 0, "delta": change, "logprobs": None, "finish_reason": finish}
    return event([{**choice, "token_ids": ids}], **more)


def whole(text="ok"):
    choice = {"index": 0, "message": {"content": text}, "text": text, "finish_reason": "stop"}
    return web.json_response({"choices": [choice]})


async def open_stream(request):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    return response


async def answer_at_once(request):
    return whole()


class Scripted:
    def __init__(self, script):
        self.script = script
        self.url = None
        self.bodies = []
        self.paths = []
        self.in_flight = 0

    async def handle(self, request):
        self.paths.append(request.path)
        if request.path not in (CHAT, COMPLETIONS):
            return web.Response(status=200 if request.path == "/health" else 404)
        self.bodies.append(await request.content.read())
        self.in_flight += 1
        try:
            return await self.script(request)
        finally:
            self.in_flight -= 1


@asynccontextmanager
async def scripted(script=answer_at_once, tls=None, handler=None, **server_options):
    """`script` answers chats and completions; a `handler` answers every request instead."""
    replica = Scripted(script)
    server = web.Server(handler or replica.handle, handler_cancellation=True, **server_options)
    runner = web.ServerRunner(server, shutdown_timeout=0.01)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls, backlog=1024).start()
    replica.url = f"http{'s' if tls else ''}://127.0.0.1:{runner.addresses[0][1]}"
    replica.stop = runner.cleanup
    try:
        yield replica
    finally:
        if runner.server is not None:
            await runner.cleanup()

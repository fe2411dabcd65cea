"""A strict OpenAI server: it refuses unknown fields, and has no route outside /v1."""

import asyncio
import json
from contextlib import asynccontextmanager

from aiohttp import web

from tests.support.scripted import DONE, event, open_stream, scripted

KEY = "the hosted key"
WORDS = ["One ", "two ", "three ", "four."]
OWN_HEADERS = {
    "set-cookie": "account=1",
    "openai-organization": "the operator",
    "access-control-allow-origin": "*",
    "x-ratelimit-remaining-tokens": "5",
}
_FIELDS = {"model", "messages", "max_tokens", "temperature", "stream", "stream_options"}
_USAGE = {"prompt_tokens": 11, "completion_tokens": len(WORDS), "total_tokens": 11 + len(WORDS)}


def _error(status, message):
    return web.json_response({"error": {"message": message, "code": None}}, status=status)


class StrictServer:
    def __init__(self, models, base):
        self.models, self.base = models, base
        self.paths, self.bodies = [], []
        self.asked_with = None  # The headers of the latest chat.
        self.refusal = None  # Every chat gets this status.
        self.break_after = None  # The next stream breaks off after this many words.
        self.may_break = asyncio.Event()

    async def handle(self, request):
        self.paths.append(request.path)
        if request.path not in (f"{self.base}/models", f"{self.base}/chat/completions"):
            return _error(404, "Invalid URL")
        if request.headers.get("authorization") != f"Bearer {KEY}":
            return _error(401, "Incorrect API key provided")
        if request.path == f"{self.base}/models":
            return web.json_response({"data": [{"id": name} for name in self.models]})
        self.bodies.append(raw := await request.content.read())
        body, self.asked_with = json.loads(raw), request.headers
        if self.refusal:
            return _error(self.refusal, f"Not with the key {KEY[:10]}***")
        if unknown := body.keys() - _FIELDS:
            return _error(400, f"Unrecognized request argument supplied: {min(unknown)}")
        if body.get("model") not in self.models:
            return _error(404, "The model does not exist")
        if body.get("stream"):
            return await self._stream(request, body)
        message = {"role": "assistant", "content": "".join(WORDS)}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        reply = {"model": body["model"], "choices": [choice], "usage": _USAGE}
        return web.json_response(reply, headers=OWN_HEADERS)

    async def _stream(self, request, body):
        response, (limit, self.break_after) = await open_stream(request), (self.break_after, None)
        for word in WORDS[:limit]:
            reason = "stop" if word == WORDS[-1] else None
            choice = {"index": 0, "delta": {"content": word}, "finish_reason": reason}
            await response.write(event([choice], model=body["model"]))
        if limit is None:
            if body.get("stream_options"):
                await response.write(event([], usage=_USAGE))
            await response.write(DONE)
        else:
            await self.may_break.wait()
        return response


@asynccontextmanager
async def strict_server(*models, tls=None, base="/v1"):
    server = StrictServer(models, base)
    async with scripted(handler=server.handle, tls=tls) as running:
        server.url = running.url
        yield server

"""One replica's routes. A reply is ready at once; a stream keeps the pace that was asked for."""

import asyncio
from time import monotonic
from typing import Any, cast

import msgspec
from httptools import HttpRequestParser

from benchmarks.overhead.engine.cache import BLOCK_TOKENS, Cache
from benchmarks.overhead.engine.replies import MODEL, Reply
from benchmarks.overhead.engine.tokens import Prompts, array_of
from prefixgate.loadtest.client.reply import CHAT

_HEAD = b"date: Thu, 01 Jan 2026 00:00:00 GMT\r\nserver: uvicorn\r\n"
_WHOLE = b"HTTP/1.1 %b\r\n%bcontent-length: %d\r\ncontent-type: application/json\r\n\r\n"
_STREAM = (
    b"HTTP/1.1 200 OK\r\n%bcontent-type: text/event-stream; charset=utf-8\r\n"
    b"transfer-encoding: chunked\r\n\r\n" % _HEAD
)
_CARD = {"id": MODEL, "object": "model", "created": 1, "owned_by": "vllm", "root": MODEL}
_RENDERED: dict[str, Any] = {"features": None, "sampling_params": {}, "cache_salt": None}


class Replica:
    def __init__(self, prompts: Prompts, cache: Cache) -> None:
        self.running = 0
        self._free_at = 0.0
        self._prompts, self._cache = prompts, cache

    def reply(self, request: dict[str, Any], label: str | None) -> Reply:
        pieces = self._prompts.pieces(request)
        return Reply(request, pieces, self._cache.use(pieces, label))

    def prefill(self, seconds: float) -> float:
        """How long until it is over, after those that came before."""
        self._free_at = max(self._free_at, now := monotonic()) + seconds
        return self._free_at - now

    def other(self, path: str, request: dict[str, Any]) -> bytes | None:
        if path == "/metrics":
            return self._metrics().encode()
        if path == "/tokenize" or path.endswith("/render"):
            ids = msgspec.Raw(array_of(self._prompts.pieces(request)))
            if path == "/tokenize":
                named = request.get("return_token_strs")  # Asked only of the empty prompt.
                return msgspec.json.encode({"tokens": ids, "token_strs": named and ["<|bos|>"]})
            one = {"request_id": "render", "token_ids": ids, "model": MODEL, **_RENDERED}
            return msgspec.json.encode(one if "messages" in request else [one])
        endpoint = self._cache.endpoint
        page = {
            "/health": {},
            "/version": {"version": "0.32.0"},
            "/v1/models": {"object": "list", "data": [{**_CARD, "max_model_len": 1 << 20}]},
            "/kv_event_sources": {"0": {"endpoint": endpoint}} if endpoint else {},
        }.get(path)
        return None if page is None else msgspec.json.encode(page)

    def _metrics(self) -> str:
        labels = f'engine="0",model_name="{MODEL}"'
        size = f'block_size="{BLOCK_TOKENS}",num_gpu_blocks="{self._cache.capacity}"'
        return (
            f"vllm:num_requests_running{{{labels}}} {self.running}\n"
            f"vllm:num_requests_waiting{{{labels}}} 0\n"
            f"vllm:kv_cache_usage_perc{{{labels}}} 0\n"
            f"vllm:cache_config_info{{{size}}} 1\n"
        )


class Connection(asyncio.Protocol):
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._path = ""
        self._label: str | None = None
        self._pieces: list[bytes] = []
        self._later = asyncio.get_running_loop().call_later
        self.on_body = self._pieces.append
        self._parser = HttpRequestParser(cast("Any", self))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast("asyncio.Transport", transport)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        self._path += url.decode()

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"x-session-id":
            self._label = value.decode()

    def on_message_complete(self) -> None:
        path, label, self._path, self._label = self._path, self._label, "", None
        request = msgspec.json.decode(b"".join(self._pieces) or b"{}")
        self._pieces.clear()
        if path != CHAT:
            self._send(self._replica.other(path, request))
        elif not request.get("stream"):
            self._send(self._replica.reply(request, label).whole())
        else:
            reply = self._replica.reply(request, label)
            self._replica.running += 1
            self._transport.write(_STREAM)
            if reply.prefill_ms:
                self._later(self._replica.prefill(reply.prefill_ms / 1000), self._begin, reply)
            else:
                self._begin(reply)

    def _begin(self, reply: Reply) -> None:
        self._chunk(reply.opening())
        self._step(reply, reply.tokens)

    def _send(self, body: bytes | None) -> None:
        status, body = (b"404 Not Found", b"{}") if body is None else (b"200 OK", body)
        self._transport.writelines((_WHOLE % (status, _HEAD, len(body)), body))

    def _step(self, reply: Reply, left: int) -> None:
        if left > 1 and not self._transport.is_closing():
            self._chunk(reply.delta())
            self._later(reply.gap_ms / 1000, self._step, reply, left - 1)
            return
        self._replica.running -= 1
        for event in (*reply.ending(), b""):
            self._chunk(event)

    def _chunk(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(b"%x\r\n%b\r\n" % (len(data), data))

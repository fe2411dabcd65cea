"""Serves each prompt of a /generate request as a call of its own, and joins their replies.

Each is routed by its own prefix, and has its own cached tokens, BOS check and failover.
"""

import asyncio
import json
from collections.abc import Sequence

from prefixgate.gateway.api.generate.request import GenerateRequest, Item
from prefixgate.gateway.api.generate.result import Json, Result
from prefixgate.gateway.body import dumps
from prefixgate.gateway.call import Call
from prefixgate.gateway.pipeline.pipeline import Pipeline
from prefixgate.gateway.prompts.model import Model
from prefixgate.gateway.relay.failures import JSON_TYPE, Headers, Reply
from prefixgate.gateway.relay.sink import Flow, Sink
from prefixgate.gateway.relay.sse import DONE, chunks_in, event_of, header_in

_AT_ONCE_A_REPLICA, _MOST_AT_ONCE = 128, 1024  # Prompts, each of which holds a connection.


class _PartFailed(Exception):
    def __init__(self, reply: Reply) -> None:
        super().__init__(reply.status)
        self.reply = reply


async def generate(
    pipeline: Pipeline, request: GenerateRequest, calls: Sequence[Call], client: Sink, model: Model
) -> None:
    """The first prompt to fail ends the others, and its error is the reply."""
    parts, position = [], 0
    for call, item in zip(calls, request.items, strict=True):
        parts.append(_Part(request, item, call, position, client))
        position += item.n
    unsent = iter(parts)

    async def send_some() -> None:
        for part in unsent:
            await part.run(pipeline)

    tasks = [asyncio.create_task(send_some()) for _ in range(min(len(parts), _at_once(model)))]
    try:
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
    except _PartFailed as failed:
        if not client.committed:
            await client.send(failed.reply)
            return
        client.write(event_of(b" ".join(failed.reply.body.splitlines())))
    if request.stream:
        client.write(DONE)
        await client.close()
    else:
        results = [shown for part in parts for shown in part.whole]
        body = dumps(results if request.as_list else results[0])
        await client.send(Reply(200, parts[0].headers, body))


def _at_once(model: Model) -> int:
    """At most half of the queue, or a list would overflow it and be refused for its own prompts."""
    wanted = min(_AT_ONCE_A_REPLICA * max(len(model.endpoints), 1), _MOST_AT_ONCE)
    if model.routing.queue == "off":
        return wanted
    return min(wanted, max(model.routing.max_queue // 2, 1))


class _Part:
    """The sink of one prompt's completion."""

    def __init__(
        self, request: GenerateRequest, item: Item, call: Call, position: int, client: Sink
    ) -> None:
        self.committed = False
        self.headers: Headers = []
        self.whole: list[Json] = []
        self._request = request
        self._item = item
        self._call = call
        self._position = position  # Of its first choice, among all the request's.
        self._client = client
        self._results: dict[int, Result] = {}
        self._last: int | None = None  # The last choice to finish waits for the usage.
        self._error: Reply | None = None

    async def run(self, pipeline: Pipeline) -> None:
        await pipeline.serve(self._call, self)
        if self._error:
            raise _PartFailed(self._error)

    async def send(self, reply: Reply) -> None:
        if reply.status != 200:
            self._fail(reply)
            return
        chunk, self.headers = json.loads(reply.body), reply.headers
        for choice in chunk["choices"]:
            self.whole.append(self._add(choice).show(_cached(chunk)))

    async def open(self, headers: Headers) -> None:
        notes = self._call.notes
        # vLLM refuses some prompts only inside a stream. The client should get that as a status.
        if notes.error_status is None or notes.output:
            self.committed = True
            if not self._client.committed:
                await self._client.open(headers)

    def write(self, data: bytes) -> Flow | None:
        events = data if header_in(data) else b"".join(map(self._reframe, chunks_in(data)))
        return self._client.write(events) if events else None

    async def drain(self) -> None:
        await self._client.drain()

    async def close(self) -> None:
        if self._last is not None:
            self._client.write(self._event(self._last, self._call.notes.cached_tokens))

    def _reframe(self, chunk: Json) -> bytes:
        if "error" in chunk:
            self._fail(Reply(self._call.notes.error_status or 502, [JSON_TYPE], dumps(chunk)))
        events = b""
        for choice in chunk.get("choices") or ():
            self._add(choice)
            if sum(1 for r in self._results.values() if r.finish_reason) == self._item.n:
                self._last = choice["index"]
            else:
                events += self._event(choice["index"], None)
        return events

    def _add(self, choice: Json) -> Result:
        if choice["index"] not in self._results:
            id_ = self._item.rid or self._call.request_id
            self._results[choice["index"]] = Result(
                self._request, self._item, id_, self._call.arrived
            )
        self._results[choice["index"]].add(choice)
        return self._results[choice["index"]]

    def _event(self, choice: int, cached_tokens: int | None) -> bytes:
        shown = self._results[choice].show(cached_tokens)
        if self._request.as_list:
            shown["index"] = self._position + choice
        return event_of(dumps(shown))

    def _fail(self, reply: Reply) -> None:
        """The engine's word for an id outside the vocabulary does not name the field."""
        if self._call.prompts[0].ids and b'"message":"Token id' in reply.body:
            named = reply.body.replace(b'"message":"', b'"message":"`input_ids`: ', 1)
            reply = reply._replace(body=named)
        self._error = reply


def _cached(chunk: Json) -> int | None:
    details = (chunk.get("usage") or {}).get("prompt_tokens_details") or {}
    return details.get("cached_tokens")

"""Finishes a broken stream on one replica, by the first way that works there."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from prefixgate.gateway.relay.progress import Progress
from prefixgate.gateway.relay.resume.strategy import (
    Leg,
    Strategy,
    legs,
    meets,
    needs_to_continue,
    strategies,
)
from prefixgate.gateway.relay.resume.stream import (
    Diverged,
    Splice,
    Stream,
)
from prefixgate.gateway.relay.upstream.connection import ConnectionPool
from prefixgate.gateway.relay.upstream.endpoint import Endpoint
from prefixgate.gateway.relay.upstream.errors import (
    WORTH_RETRYING,
    Broken,
    Declined,
    ErrorReply,
    Headers,
)
from prefixgate.gateway.relay.upstream.exchange import Exchange, Flow, Sink, is_stream
from prefixgate.gateway.relay.upstream.sse import Framer, data_of

_UNREAD_BYTES = 1 << 20
_LEGS_AT_ONCE = 32


class Feed(Exchange):
    """A stream that a task reads, since what becomes of its events may need further calls."""

    def __init__(
        self, connections: ConnectionPool, take: Callable[[list[bytes]], Awaitable[None]]
    ) -> None:
        """`take` gets the payloads of all the events that came while it was last at work."""
        super().__init__(connections)
        self.streamed = False
        self._take = take
        self._framer = Framer()

    def on_head(self, status: int, headers: Headers) -> None:
        super().on_head(status, headers)
        self.streamed = is_stream(status, headers)

    def on_data(self, data: bytes) -> None:
        super().on_data(data)
        if self.streamed:
            self._wake()
            if self._held_bytes > _UNREAD_BYTES and self._connection is not None:
                self._connection.transport.pause_reading()

    async def _follow(self) -> None:
        while (self.streamed and self._held) or not self._ended:
            if not (self.streamed and self._held):
                await self._sleep()
                continue
            events = self._framer.feed(b"".join(self._held))
            self._held, self._held_bytes = [], len(self._framer.pending)
            if self._connection is not None:
                self._connection.transport.resume_reading()
            if payloads := [payload for payload in map(data_of, events) if payload]:
                await self._take(payloads)


class _Enough(Exception):
    """The sink wants no more."""


class Resumption:
    """Feeds a new replica's output to the old stream's editor and sink."""

    def __init__(
        self,
        progress: Progress,
        endpoint: Endpoint,
        sink: Sink,
        on_first_event: Callable[[], None],
        *,
        headers: bytes,
        extra: dict[str, Any],
        tokens_only: bool,
    ) -> None:
        """`headers` and the `extra` fields go into each request to the replica."""
        assert progress.editor is not None
        self.strategy: Strategy | None = None
        self._progress, self._editor, self._sink = progress, progress.editor, sink
        self._headers, self._extra, self._on_first_event = headers, extra, on_first_event
        report = progress.report
        self._stream = Stream(
            route=progress.request.route,
            body=progress.request.body,
            media=any(prompt.media for prompt in progress.prompts),
            tokens_only=tokens_only,
            endpoint=endpoint,
            emit=self._emit,
            weight_spans=report.weight_spans if report and report.weights else None,
        )
        self._free = asyncio.Semaphore(_LEGS_AT_ONCE)
        self._begun = False
        self._draining = 0

    @property
    def expects_events(self) -> bool:
        return self._begun and not self._draining

    async def run(self) -> None:
        """Try each strategy until one finishes the stream. Raises UpstreamError."""
        troubles = []
        for strategy in strategies(self._progress):
            self.strategy = strategy
            self._editor.carry_on()
            self._begun = False
            try:
                if strategy is not Strategy.AGAIN:
                    await self._check_engine()
                await self._together(legs(strategy, self._editor))
            except (Diverged, Declined) as trouble:
                troubles.append(f"The stream could not go on {strategy.value}. {trouble}")
            except ValueError:
                raise Diverged("The engine sent ids or text that cannot be read.") from None
            except _Enough:
                return
            else:
                self._sink.write(self._editor.close())
                return
        raise Diverged(" ".join(troubles))

    async def _check_engine(self) -> None:
        for trait, obstacle in needs_to_continue(self._progress).items():
            if not await meets(self._stream.endpoint, trait):
                raise Diverged(obstacle)

    async def _together(self, each: list[Leg]) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                for leg in each:
                    group.create_task(self._run(leg))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _run(self, leg: Leg) -> None:
        stream = self._stream
        async with self._free:
            if (splice := await leg(stream)) is None:
                return
            connections = stream.endpoint.connections
            body = stream.encode(self._editor.added | self._extra | splice.changes)
            feed = Feed(connections, partial(self._take, splice))
            try:
                head = connections.head("POST", stream.route.path, len(body), self._headers)
                reply = await feed.run(head, body)
            except Broken:
                if splice.finished:
                    return
                raise
        if reply.status in WORTH_RETRYING:
            raise ErrorReply(reply)
        if not feed.streamed:
            raise Diverged(str(ErrorReply(reply)))
        if not splice.finished:
            raise Broken("The engine ended its stream with no finish reason.")

    async def _take(self, splice: Splice, payloads: list[bytes]) -> None:
        """What is only repeated counts too, as a sign of life and as load."""
        reply_state = self._editor.reply_state
        events = reply_state.events + len(payloads)
        if not self._begun and not all(map(self._editor.precedes_prefill, payloads)):
            self._begun = True
            self._on_first_event()
        await splice.take(payloads)
        reply_state.events = max(reply_state.events, events)

    async def _emit(self, events: bytes) -> None:
        edited = self._editor.feed(events) if events else b""
        flow = self._sink.write(edited) if edited else None
        if flow is Flow.ENOUGH:
            raise _Enough
        if self._editor.failure:
            raise self._editor.failure
        if flow:
            self._draining += 1
            try:
                await self._sink.drain()
            finally:
                self._draining -= 1

"""Finishes a broken stream on one replica, by the first way that works there."""

import asyncio
from collections.abc import Callable
from functools import partial

from prefixgate.gateway.relay.endpoint import Endpoint
from prefixgate.gateway.relay.failures import (
    WORTH_RETRYING,
    Broken,
    Declined,
    Failed,
    UpstreamError,
)
from prefixgate.gateway.relay.resuming.feed import Feed
from prefixgate.gateway.relay.resuming.stream import Asked, Diverged, Splice, Stream
from prefixgate.gateway.relay.resuming.ways import Leg, Obstacle, Way, legs, ways
from prefixgate.gateway.relay.sink import Flow, Sink

__all__ = ["Obstacle", "Resumption", "Way", "ways"]

_LEGS_AT_ONCE = 32


class _Enough(Exception):
    """The sink wants no more."""


class Resumption:
    """It takes the place of a `Carrier`. The call's editor and the sink go on as they were."""

    def __init__(
        self,
        call: Asked,
        endpoint: Endpoint,
        headers: bytes,
        sink: Sink,
        on_first_event: Callable[[], None],
        *,
        tokens_only: bool,
    ) -> None:
        assert call.editor is not None
        self.way: Way | None = None
        self._call, self._editor, self._sink = call, call.editor, sink
        self._headers, self._on_first_event = headers, on_first_event
        media = any(prompt.media for prompt in call.prompts)
        self._stream = Stream(call.route, call.body, media, tokens_only, endpoint, self._emit)
        self._free = asyncio.Semaphore(_LEGS_AT_ONCE)
        self._task: asyncio.Task[None] | None = None
        self._abandoned: UpstreamError | None = None
        self._begun = False
        self._draining = 0

    @property
    def expects_events(self) -> bool:
        return self._begun and not self._draining

    async def run(self) -> None:
        """Raises UpstreamError."""
        self._task = asyncio.create_task(self._try_each())
        try:
            await self._task
        except asyncio.CancelledError:
            caller = asyncio.current_task()
            if self._abandoned is None or (caller and caller.cancelling()):
                raise
            if not self._editor.complete:
                raise self._abandoned from None
        except _Enough:
            return
        self._sink.write(self._editor.close())

    def abandon(self, error: UpstreamError) -> None:
        self._abandoned = error
        if self._task is not None:
            self._task.cancel()

    async def _try_each(self) -> None:
        troubles = []
        for way in ways(self._call):
            self.way = way
            self._editor.carry_on()
            self._begun = False
            try:
                await self._together(legs(way, self._editor))
            except (Diverged, Declined) as trouble:
                troubles.append(f"{trouble} when it was to go on {way.value}")
            except ValueError:
                raise Diverged("sent ids or text that cannot be read") from None
            else:
                return
        raise Diverged(", and ".join(troubles))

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
            origin, body = (
                stream.endpoint.origin,
                stream.encode(self._editor.added | splice.changes),
            )
            feed = Feed(origin, partial(self._take, splice))
            try:
                head = origin.head("POST", stream.route.path, len(body), self._headers)
                reply = await feed.run(head, body)
            except Broken:
                if splice.finished:
                    return
                raise
        if reply.status in WORTH_RETRYING:
            raise Failed(reply)
        if not feed.streamed:
            raise Diverged(str(Failed(reply)))
        if not splice.finished:
            raise Broken("ended its stream with no finish reason")

    async def _take(self, splice: Splice, payloads: list[bytes]) -> None:
        """What is only repeated counts too, as a sign of life and as load."""
        notes = self._editor.notes
        events = notes.events + len(payloads)
        if not self._begun and not all(map(self._editor.precedes_prefill, payloads)):
            self._begun = True
            self._on_first_event()
        await splice.take(payloads)
        notes.events = max(notes.events, events)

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

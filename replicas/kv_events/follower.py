"""Keeping a subscriber on each engine's events for as long as it has any."""

import asyncio
import logging
from contextlib import suppress

import zmq

from prefixgate.replicas.health.probe import Probe
from prefixgate.replicas.kv_events.subscriber import EventSource, Subscriber, find_source
from prefixgate.replicas.lifecycle import FleetContext, ReplicaWriter
from prefixgate.replicas.replica import Engine
from prefixgate.replicas.tasks import cancel, spawn
from prefixgate.routing.messages import CacheCleared, CacheEvent

_log = logging.getLogger(__name__)
_HANDSHAKE_S = 0.5


class Followers:
    """Keeps a `Follower` for each of a replica's engines."""

    def __init__(
        self, writer: ReplicaWriter, context: FleetContext, private: EventSource | None
    ) -> None:
        self._writer, self._replica, self._context = writer, writer.replica, context
        self._private = private  # The endpoints that the gateway gave a launched engine.
        self._each: dict[Engine, Follower] = {}
        self._warned = False

    async def refresh(self, probe: Probe, within_s: float) -> None:
        """Start, move or stop the subscribers, as the settings and the engines now require."""
        replica, off = self._replica, self._context.settings.routing.kv_events == "off"
        if off or tuple(self._each) != replica.engines:
            await self.stop()
            self._each = {e: Follower(self._writer, self._context, e) for e in replica.engines}
        if off or replica.events:
            return
        listing = None if self._private else await probe.event_sources(within_s)
        sources = {e: self._source_of(e, listing) for e in replica.engines if not e.events}
        await asyncio.gather(*(self._each[e].move_to(source) for e, source in sources.items()))
        for engine, source in sources.items():
            if (source or listing) and not engine.events and not self._warned:
                self._warned = True
                _log.warning(
                    "Replica %s publishes KV events, but no usable ones reach the gateway%s. "
                    "Until they do, its cache is estimated. `prefixgate doctor` says what to "
                    "change.",
                    engine.id,
                    f" at {source.endpoint!r}" if source else "",
                )

    async def stop(self) -> None:
        for follower in self._each.values():
            await follower.stop()

    def _source_of(self, engine: Engine, listing: object) -> EventSource | None:
        if self._private:
            source = self._private.of_rank(engine.number)
            return source if source.files()[0].exists() else None
        number = None if engine.rank is None else engine.number
        return find_source(listing, self._replica.url, number)


class Follower:
    def __init__(self, writer: ReplicaWriter, context: FleetContext, engine: Engine) -> None:
        self._writer, self._context, self._engine = writer, context, engine
        self._source: EventSource | None = None
        self._task: asyncio.Task[None] | None = None

    async def move_to(self, source: EventSource | None) -> None:
        if source != self._source or (self._task and self._task.done()):
            await self._subscribe(source)

    async def stop(self) -> None:
        if self._task:
            await cancel(self._task)
        self._task = self._source = None
        self._set_live(False)

    async def _subscribe(self, source: EventSource | None) -> None:
        await self.stop()
        if source:
            self._source = source
            self._task = spawn(self._follow(source), f"KV events of {self._engine.id}")
            with suppress(TimeoutError):  # So that it is followed from its first request on.
                async with asyncio.timeout(_HANDSHAKE_S):
                    await self._context.changes.until(lambda: self._engine.events)

    async def _follow(self, source: EventSource) -> None:
        with suppress(zmq.ZMQError):  # `refresh` warns, and tries again.
            await Subscriber(source, self._engine, self._set_live, self._deliver).run()
        if self._engine.events:
            self._deliver([CacheCleared()])  # The next subscriber replays from the start.
        self._set_live(False)

    def _set_live(self, live: bool) -> None:
        self._writer.set_events(self._engine, live)

    def _deliver(self, events: list[CacheEvent]) -> None:
        self._context.disks.record(self._engine, events)
        self._context.observer.cache_events(self._engine, events)

"""Keeping a subscriber on a replica's events for as long as it has any."""

import asyncio
import logging
from contextlib import suppress

import zmq

from prefixgate.replicas.health.probe import Probe
from prefixgate.replicas.kv_events.source import Source, find_source
from prefixgate.replicas.kv_events.subscriber import Subscriber
from prefixgate.replicas.tasks import cancel, spawn
from prefixgate.replicas.writer import Context, ReplicaWriter
from prefixgate.routing.messages import CacheCleared, CacheEvent

_log = logging.getLogger(__name__)
_HANDSHAKE_S = 0.5


class Follower:
    def __init__(self, writer: ReplicaWriter, context: Context, private: Source | None) -> None:
        self._writer, self._replica, self._context = writer, writer.replica, context
        self._private = private  # The endpoints that the gateway gave a launched engine.
        self._source: Source | None = None
        self._task: asyncio.Task[None] | None = None
        self._warned = False

    async def refresh(self, probe: Probe, within_s: float) -> None:
        """Start, move or stop the subscriber, as the settings and the engine now require."""
        if self._context.settings.routing.kv_events == "off":
            await self.stop()
            return
        if self._replica.events:
            return
        if self._private:
            source = self._private if self._private.files()[0].exists() else None
            offered = source is not None
        else:
            listing = await probe.event_sources(within_s)
            source, offered = find_source(listing, self._replica.url), bool(listing)
        if source != self._source or (self._task and self._task.done()):
            await self._subscribe(source)
        if offered and not self._replica.events and not self._warned:
            self._warned = True
            _log.warning(
                "Replica %s publishes KV events, but no usable ones reach the gateway%s. "
                "Until they do, its cache is estimated.",
                self._replica.id,
                f" at {source.endpoint!r}" if source else "",
            )

    async def stop(self) -> None:
        if self._task:
            await cancel(self._task)
        self._task = self._source = None
        self._set_live(False)

    async def _subscribe(self, source: Source | None) -> None:
        await self.stop()
        if source:
            self._source = source
            self._task = spawn(self._follow(source), f"KV events of {self._replica.id}")
            with suppress(TimeoutError):  # So that it is followed from its first request on.
                async with asyncio.timeout(_HANDSHAKE_S):
                    await self._context.changes.until(lambda: self._replica.events)

    async def _follow(self, source: Source) -> None:
        with suppress(zmq.ZMQError):  # `refresh` warns, and tries again.
            await Subscriber(source, self._replica, self._set_live, self._deliver).run()
        if self._replica.events:
            self._deliver([CacheCleared()])  # The next subscriber replays from the start.
        self._set_live(False)

    def _set_live(self, live: bool) -> None:
        self._writer.update(events=live)

    def _deliver(self, events: list[CacheEvent]) -> None:
        self._context.disks.note(self._replica, events)
        self._context.observer.cache_events(self._replica, events)

"""Hears the fleet's news in the gateway's place."""

import asyncio
from contextlib import suppress

from prefixgate.replicas.replica import Abandon, Engine, Replica
from prefixgate.replicas.tasks import Changes
from prefixgate.routing.messages import BlocksStored, CacheEvent, EngineLoad


class Watcher:
    """The fleet's `Observer`. Events hold other people's prompts, so it keeps none."""

    def __init__(self) -> None:
        self.changes = Changes()
        self.reports_load: set[str] = set()
        self._expected: dict[str, list[int]] = {}  # By replica, a prompt not yet announced.

    def expect(self, replica: Replica, prompt: list[int]) -> None:
        self._expected[replica.id] = prompt

    async def announced(self, replica: Replica, within_s: float) -> bool:
        """Whether a KV event has told of the first blocks of the expected prompt."""
        with suppress(TimeoutError):
            async with asyncio.timeout(within_s):
                await self.changes.until(lambda: replica.id not in self._expected)
        return replica.id not in self._expected

    def cache_events(self, engine: Engine, events: list[CacheEvent]) -> None:
        replica = engine.replica
        prompt = self._expected.get(replica.id)
        if prompt and any(_starts(prompt, event) for event in events):
            del self._expected[replica.id]
            self.changes.notify()

    def replica_changed(self, replica: Replica) -> None:
        self.changes.notify()

    def replica_removed(self, replica: Replica) -> None:
        self.changes.notify()

    def engine_load(self, engine: Engine, load: EngineLoad) -> None:
        self.reports_load.add(engine.replica.id)

    def in_flight(self, replica: Replica) -> int:
        return 0

    def progress(self, replica: Replica) -> int:
        return 0

    def abandon(self, replica: Replica, cause: Abandon) -> None:
        """Each of the doctor's calls has a time limit of its own."""


def _starts(prompt: list[int], event: CacheEvent) -> bool:
    return (
        isinstance(event, BlocksStored)
        and event.parent is None
        and (event.ids() or [])[: event.block_size] == prompt[: event.block_size]
    )

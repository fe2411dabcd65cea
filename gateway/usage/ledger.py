"""A relay's usage on its way to the file, which a thread writes twice a second.

Each relay writes its own, so no count crosses a link, and the loss of a core loses none.
"""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from time import time
from typing import Any, TypeVar

from prefixgate.config.errors import SettingsError
from prefixgate.config.usage import DEFAULT_PATH, UsageSettings
from prefixgate.gateway.usage import database
from prefixgate.gateway.usage.database import Unusable
from prefixgate.gateway.usage.totals import HOUR_S, Counts, Slot

_T = TypeVar("_T")
_log = logging.getLogger(__name__)

_EVERY_S = 0.5
_MAX_OWNERS = 100_000  # That wait for a disk that is full.


class Ledger:
    def __init__(self, settings: UsageSettings) -> None:
        self.settings = settings
        self._usage: dict[Slot, Counts] = {}
        self._owners: dict[str, str] = {}
        self._problem: str | None = None
        self._turn = asyncio.Lock()
        self._thread = ThreadPoolExecutor(1, "usage")  # Long prompts may fill the shared ones.

    async def check(self, settings: UsageSettings) -> None:
        """Raises SettingsError for a path that the operator chose and that cannot be written."""
        if settings.enabled and settings.path != DEFAULT_PATH:
            try:
                await self._run(database.add, path_of(settings), {}, {}, 0)
            except Unusable as error:
                raise SettingsError(f"usage.path: {error}. Or set `usage: off`.") from None

    def count(self, key: str, model: str, counts: Counts) -> None:
        if self.settings.enabled:
            self._add(Slot(int(time() // HOUR_S * HOUR_S), key, model), counts)

    def note_owner(self, response: str, tenant: str) -> None:
        if self.settings.enabled and len(self._owners) < _MAX_OWNERS:
            self._owners.setdefault(response, tenant)

    async def keep_writing(self) -> None:
        while True:
            await asyncio.sleep(_EVERY_S)
            await asyncio.shield(self.flush())

    async def flush(self) -> None:
        """What cannot be written now is kept for the next time."""
        async with self._turn:
            if not (self._usage or self._owners):
                return
            usage, self._usage, owners = self._usage, {}, dict(self._owners)
            try:
                await self._run(database.add, path_of(self.settings), usage, owners, time())
            except Unusable as error:
                for slot, counts in usage.items():
                    self._add(slot, counts)
                if str(error) != self._problem:
                    _log.warning("Usage is kept in memory until it can be written: %s.", error)
                self._problem = str(error)
            else:
                self._problem = None
                self._owners = {id_: it for id_, it in self._owners.items() if id_ not in owners}

    async def identity(self) -> str | None:
        """Of its file, once all is written that can be. None if there is no file."""
        await self.flush()
        with suppress(Unusable):
            return await self._run(database.identity, path_of(self.settings))
        return None

    async def rows(self, first: int, last: int, *, stored: bool) -> list[tuple[Slot, Counts]]:
        """Those of these hours that could not be written, and with `stored` the file's."""
        async with self._turn:
            rows = [row for row in self._usage.items() if first <= row[0].hour <= last]
            if stored:
                rows += await self._run(database.read, path_of(self.settings), first, last)
            return rows

    async def owner_of(self, response: str) -> str | None:
        if response in self._owners or not self.settings.enabled:
            return self._owners.get(response)
        with suppress(Unusable):
            return await self._run(database.owner_of, path_of(self.settings), response)
        return None

    async def close(self) -> None:
        await self.flush()
        self._thread.shutdown(wait=False)

    def _add(self, slot: Slot, counts: Counts) -> None:
        self._usage[slot] = known.plus(counts) if (known := self._usage.get(slot)) else counts

    def _run(self, work: Callable[..., _T], *arguments: Any) -> "asyncio.Future[_T]":
        return asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)


def path_of(settings: UsageSettings) -> Path:
    with suppress(RuntimeError):  # `~nobody`
        return Path(settings.path).expanduser()
    return Path(settings.path)

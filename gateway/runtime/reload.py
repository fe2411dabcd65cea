"""Applies the settings file again, when asked and whenever it or a key's file is saved."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from prefixgate.config.errors import SettingsError
from prefixgate.config.settings import Settings
from prefixgate.replicas.tasks import Tasks

_log = logging.getLogger(__name__)

_POLL_S = 0.5


@dataclass(slots=True, frozen=True)
class SettingsFile:
    path: Path
    load: Callable[[], Settings]  # Reads `path`, and lays the command line's flags over it.


class Reloader:
    def __init__(
        self,
        source: SettingsFile | None,
        apply: Callable[[Settings], Awaitable[None]],
        first: Settings,
    ) -> None:
        self.source = source
        self.applied = 0
        self.refused = 0
        self.refusal: str | None = None  # Why the file is not what is in force.
        self._apply = apply
        self._turn = asyncio.Lock()
        self._key_files = _key_files(first)
        self._is_pipe = bool(source and not source.path.is_file())
        self._content = self._read()
        self._tasks = Tasks()

    async def reload(self) -> None:
        """Whole or not at all, even if the caller is cancelled. Raises SettingsError."""
        if error := await asyncio.shield(self.start_reload()):
            raise error

    def start_reload(self) -> asyncio.Task[SettingsError | None]:
        return self._tasks.start(self._reload())

    async def catch_up(self, in_force: Settings) -> None:
        """The file may have been saved, or refused, before this process began."""
        with suppress(SettingsError):
            if self._content is None or not self.source:
                return
            if await asyncio.to_thread(self.source.load) == in_force:
                return
        self.start_reload()

    async def watch(self) -> None:
        """Compares content, which sees a save in place, by rename, or through swapped links."""
        last = self._content
        while self.source is not None:
            await asyncio.sleep(_POLL_S)
            content = await asyncio.to_thread(self._read)
            # A file that is being written differs from one look to the next.
            if content == last and content != self._content:
                await asyncio.shield(self.start_reload())
            last = content

    def close(self) -> None:
        self._tasks.cancel()

    async def _reload(self) -> SettingsError | None:
        if self.source is None:
            error = SettingsError("there is no settings file: the gateway was started with flags.")
            _log.warning("Nothing to reload: %s", error)
            return error
        async with self._turn:
            try:
                self._content = await asyncio.to_thread(self._read)
                settings = await asyncio.to_thread(self.source.load)
                self._key_files = _key_files(settings)  # A new one counts as a change.
                await self._apply(settings)
            except SettingsError as error:
                self.refused += 1
                self.refusal = str(error)
                _log.error("The old settings stay in force: %s", error)
                return error
            self.applied += 1
            self.refusal = None
            _log.info("The settings in %s are in force.", self.source.path)
            return None

    def _read(self) -> list[bytes | None] | None:
        """None for a pipe, which can be read only once."""
        if self.source is None or self._is_pipe:
            return None
        return [*map(_content_of, (self.source.path, *self._key_files))]


def _key_files(settings: Settings) -> list[Path]:
    named = (key.key_file for key in settings.server.api_keys if not isinstance(key, str))
    return [Path(name).expanduser() for name in named if name]


def _content_of(path: Path) -> bytes | None:
    with suppress(OSError):
        if path.is_file():
            return path.read_bytes()
    return None

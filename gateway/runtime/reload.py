"""Applies the settings file again, when asked and whenever it or a key's file is saved."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from prefixgate.config.errors import SettingsError
from prefixgate.config.key_files import key_files_of, with_key_files_reread
from prefixgate.config.settings import Settings
from prefixgate.replicas.tasks import Tasks, until_tick

_log = logging.getLogger(__name__)

_POLL_S = 0.5
_PAUSES = 20  # The pause is this many times what a look took, if there are very many key files.
_LONGEST_POLL_S = 2.0


@dataclass(slots=True, frozen=True)
class SettingsFile:
    path: Path
    # It reads `path`, and lays the command line's flags over it. It takes the key files in use.
    load: Callable[[Collection[str]], Settings]


class _Look(NamedTuple):
    """What the files were like at one moment."""

    content: bytes | None
    key_files: dict[str, tuple[int, ...] | None]


class Reloader:
    def __init__(
        self,
        source: SettingsFile | None,
        apply: Callable[[Settings], Awaitable[None]],
        accepted: Callable[[], Settings],
    ) -> None:
        """`accepted` gives the settings that `apply` last took."""
        self.source = source
        self.applied = 0
        self.refused = 0
        self.refusal: str | None = None  # Why the file is not what is in force.
        self._apply, self._accepted = apply, accepted
        self._turn = asyncio.Lock()
        self._is_pipe = bool(source and not source.path.is_file())  # A pipe can be read only once.
        self._key_files = key_files_of(accepted())
        self._seen = self._look()
        self._tasks = Tasks()

    async def reload(self) -> Path:
        """Apply the file whole or not at all, even if the caller is cancelled.

        Returns its path. Raises SettingsError.
        """
        if error := await asyncio.shield(self.start_reload()):
            raise error
        assert self.source is not None
        return self.source.path

    def start_reload(self) -> asyncio.Task[SettingsError | None]:
        return self._tasks.start(self._reload())

    async def catch_up(self) -> None:
        """Reload if the file was saved, or refused, before this process began."""
        if self.source is None or self._is_pipe:
            return
        with suppress(SettingsError):
            if await asyncio.to_thread(self.source.load, self._key_files) == self._accepted():
                return
        self.start_reload()

    async def watch(self) -> None:
        """Notice a save in place, by rename, or through swapped links."""
        last, took_s = self._seen, 0.0
        while self.source is not None:
            # The next tick may be very near, and a file that has changed must have time to rest.
            poll_s = until_tick(_POLL_S) if last == self._seen else _POLL_S
            await asyncio.sleep(min(max(poll_s, _PAUSES * took_s), _LONGEST_POLL_S))
            began = monotonic()
            look = await asyncio.to_thread(self._look)
            took_s = monotonic() - began
            # A file that is being written differs from one look to the next.
            if look == last and look != self._seen:
                await asyncio.shield(self.start_reload())
            last = look

    def close(self) -> None:
        self._tasks.cancel()

    async def _reload(self) -> SettingsError | None:
        if self.source is None:
            error = SettingsError("there is no settings file: the gateway was started with flags.")
            _log.warning("Nothing to reload: %s", error)
            return error
        async with self._turn:
            in_use = key_files_of(self._accepted())
            try:
                self._seen = await asyncio.to_thread(self._look)
                settings = await asyncio.to_thread(self.source.load, in_use)
                # A file that is new to the list makes the next look differ, so no save is missed.
                self._key_files = key_files_of(settings)
                await self._apply(settings)
            except SettingsError as error:
                self.refused += 1
                self.refusal = str(error)
                _log.error("The old settings stay in force: %s", error)
                self._key_files |= in_use
                await self._follow_key_files()
                return error
            self.applied += 1
            self.refusal = None
            _log.info("The settings in %s are in force.", self.source.path)
            return None

    async def _follow_key_files(self) -> None:
        """A mistake in the settings file must not keep a revoked key alive."""
        old = self._accepted()
        try:
            if (new := await asyncio.to_thread(with_key_files_reread, old)) != old:
                await self._apply(new)
        except SettingsError as error:
            _log.error("The keys' files could not be applied: %s", error)

    def _look(self) -> _Look:
        content = None
        with suppress(OSError):
            if self.source and self.source.path.is_file():
                content = self.source.path.read_bytes()
        return _Look(content, {name: _version_of(name) for name in self._key_files})


def _version_of(name: str) -> tuple[int, ...] | None:
    """What changes whenever the file does. There may be thousands, so none is read."""
    try:
        found = os.stat(os.path.expanduser(name))  # noqa: PTH111, PTH116  A Path costs much more.
    except (OSError, ValueError):
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns

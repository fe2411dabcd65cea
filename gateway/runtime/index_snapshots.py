"""The index, kept for the next core.

An engine replays only its latest events and never announces a hit, so the hottest prefixes would
be lost without it. It holds hashes and sessions' ids but no prompt, and lies in the gateway's
private folder. One that another version wrote is ignored.
"""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from time import monotonic

import msgspec

from prefixgate.gateway.errors import ApiError

_log = logging.getLogger(__name__)

_EVERY_S = 2.0
_PAUSES = 200  # Times what saving took, so that a large index costs little of the core's time.

Indexes = dict[str, bytes]  # By model.


class IndexSnapshotStore:
    def __init__(self, runtime_dir: Path) -> None:
        self._path = runtime_dir / "index"
        self._has_failed = False

    def read(self) -> Indexes:
        with suppress(OSError, ValueError):
            return msgspec.msgpack.decode(self._path.read_bytes(), type=Indexes)
        return {}

    def write(self, indexes: Indexes) -> None:
        """Blocks. A full disk costs only the index."""
        draft = self._path.with_suffix(f".{os.urandom(4).hex()}")
        try:
            draft.write_bytes(msgspec.msgpack.encode(indexes))
            draft.replace(self._path)
        except OSError as error:
            draft.unlink(missing_ok=True)
            if not self._has_failed:
                _log.warning(
                    "The index cannot be saved, so a new core would not know what is cached: %s",
                    error,
                )
            self._has_failed = True

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)

    async def keep_writing(self, export: Callable[[], Awaitable[Indexes]]) -> None:
        took_s = 0.0
        while True:
            await asyncio.sleep(max(_EVERY_S, _PAUSES * took_s))
            with suppress(ApiError):
                began = monotonic()
                indexes = await export()
                took_s = monotonic() - began
                if indexes:
                    await asyncio.to_thread(self.write, indexes)

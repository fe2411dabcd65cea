"""Work that goes on in the background, for as long as its owner does."""

import asyncio
import logging
from collections.abc import Coroutine, Iterator
from typing import Any, TypeVar

from prefixgate.gateway.errors import ApiError

_T = TypeVar("_T")
_log = logging.getLogger(__name__)


class Tasks:
    """Keeps its tasks from the collector, and reports one that crashes."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def __iter__(self) -> Iterator[asyncio.Task[Any]]:
        return iter(self._running)

    def __len__(self) -> int:
        return len(self._running)

    def start(self, work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._ended)
        return task

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, ApiError):  # That is an answer for someone.
            _log.error("A task of the gateway crashed.", exc_info=error)

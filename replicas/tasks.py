"""Small asyncio tools that the fleet and the gateway share."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import Any, TypeVar

_T = TypeVar("_T")
_log = logging.getLogger(__name__)
_RESTART_S = 1.0  # The pause before a loop that has crashed starts again.


def until_tick(period_s: float) -> float:
    """Return the wait until the clock next shows a multiple of the period.

    A wake-up costs more than most periodic jobs do, and jobs that wait this way share theirs. A
    timer may fire a little early, so a multiple that is very near counts as past.
    """
    near_s = period_s / 20
    return period_s + near_s - (monotonic() + near_s) % period_s


class ExpectedError(Exception):
    """An error that is meant for whoever awaits the task, and so is not logged as a crash."""


class Tasks:
    """Background tasks that last as long as their owner does. A crash is logged at once."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def __iter__(self) -> Iterator[asyncio.Task[Any]]:
        return iter(self._running)

    def __len__(self) -> int:
        return len(self._running)

    def start(self, work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        task = spawn(work, getattr(work, "__qualname__", "background work"))
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    def keep_running(self, loop: Callable[[], Awaitable[object]]) -> asyncio.Task[None]:
        """Start a long-lived loop, and start it again whenever it crashes."""
        return self.start(_restarting(loop))

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    async def close(self) -> None:
        """Cancel all the tasks, and return once they have ended."""
        await cancel(*self._running)


def spawn(work: Coroutine[Any, Any, _T], name: str) -> asyncio.Task[_T]:
    """Start one task. Its crash is logged when it happens, and not only when someone awaits it."""
    task = asyncio.create_task(work, name=name)
    task.add_done_callback(_report_crash)
    return task


def _report_crash(task: asyncio.Task[Any]) -> None:
    error = None if task.cancelled() else task.exception()
    if error and not isinstance(error, ExpectedError):
        _log.error("The task '%s' crashed.", task.get_name(), exc_info=error)


async def _restarting(loop: Callable[[], Awaitable[object]]) -> None:
    while True:
        try:
            await loop()
            return
        except Exception:  # noqa: BLE001  Whatever went wrong, the gateway needs this loop.
            _log.exception("A background loop crashed, and will be started again.")
        await asyncio.sleep(_RESTART_S)


class Changes:
    """Lets tasks wait for a condition on state that synchronous code changes."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def next(self) -> None:
        await self._event.wait()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._event.wait()


async def in_thread(work: Callable[..., _T], *args: object) -> _T:
    """In a thread of its own: the loop's pool may be full of long prompts."""
    executor = ThreadPoolExecutor(1)
    try:
        return await asyncio.wrap_future(executor.submit(work, *args))
    finally:
        executor.shutdown(wait=False)


async def cancel(*tasks: asyncio.Task[Any]) -> None:
    """Return once all have ended. It asks again, since a library may swallow a cancellation."""
    interruption = None
    while pending := [task for task in tasks if task.cancel()]:
        try:
            await asyncio.wait(pending, timeout=0.1)
        except asyncio.CancelledError as error:  # Ours waits, or it would leave them running.
            interruption = error
    if interruption:
        raise interruption


async def first(*works: Coroutine[Any, Any, _T]) -> _T:
    """The result of whichever ends first, the earlier argument on a tie. The rest are cancelled."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel(*tasks)
    return next(task for task in tasks if task in done).result()

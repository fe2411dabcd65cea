"""Small asyncio tools that the fleet's tasks share."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

_T = TypeVar("_T")
_log = logging.getLogger(__name__)


class Changes:
    """Lets tasks wait for a condition on state that synchronous code changes."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._event.wait()


def spawn(work: Coroutine[Any, Any, None], name: str) -> asyncio.Task[None]:
    """A task whose crash is reported when it happens, not when someone awaits it."""
    task = asyncio.create_task(work, name=name)
    task.add_done_callback(_report_crash)
    return task


def _report_crash(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and (error := task.exception()):
        _log.error("The task '%s' crashed.", task.get_name(), exc_info=error)


async def in_thread(work: Callable[..., _T], *args: object) -> _T:
    """In a thread of its own: the loop's pool may be full of long prompts."""
    executor = ThreadPoolExecutor(1)
    try:
        return await asyncio.wrap_future(executor.submit(work, *args))
    finally:
        executor.shutdown(wait=False)


async def cancel(*tasks: asyncio.Task[Any]) -> None:
    """Return once all have ended. Asks again, as httpx can swallow a cancellation."""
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

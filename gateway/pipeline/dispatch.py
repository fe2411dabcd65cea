"""Gives a scheduler its clock, and lets requests wait for it."""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import Any

from prefixgate.config.routing import RoutingSettings
from prefixgate.gateway.errors import ApiError
from prefixgate.routing.messages import Job, Lease, Outcome, QueueFull
from prefixgate.routing.scheduler import Scheduler

_TIMER_RESOLUTION_S = 0.001


class Dispatcher:
    def __init__(self, settings: RoutingSettings) -> None:
        self.scheduler = Scheduler(settings)
        self._waiters: dict[Job, asyncio.Future[Lease | ApiError]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due: float | None = None

    async def lease(self, job: Job) -> Lease:
        """The caller must tell `Scheduler.done` of it exactly once."""
        try:
            lease = self.scheduler.submit(job, monotonic())
        except QueueFull as full:
            message = "The gateway's queue is full. Try again after the time in Retry-After."
            raise ApiError(
                429, message, retry_after_s=full.retry_after_s, cause="queue_full"
            ) from None
        return lease or await self._wait(job)

    def tell(self, message: Callable[..., None], *arguments: Any) -> None:
        """Calls one of the scheduler's methods with the time, and starts what then can start."""
        message(*arguments, monotonic())
        if self._waiters:
            self.start_due()

    def refuse_waiting(self, error: ApiError) -> None:
        waiters, self._waiters = self._waiters, {}
        for job, waiter in waiters.items():
            self.scheduler.withdraw(job)
            if not waiter.done():
                waiter.set_result(error)
        self._set_timer()

    async def _wait(self, job: Job) -> Lease:
        waiter: asyncio.Future[Lease | ApiError] = asyncio.get_running_loop().create_future()
        self._waiters[job] = waiter
        self.start_due()
        try:
            result = await waiter
        except asyncio.CancelledError:
            if self._waiters.pop(job, None):
                self.scheduler.withdraw(job)
                self.start_due()
            elif not waiter.cancelled() and isinstance(lease := waiter.result(), Lease):
                self.tell(self.scheduler.done, lease, Outcome())
            raise
        if isinstance(result, ApiError):
            raise result
        return result

    def start_due(self) -> None:
        unclaimed = []
        for result in self.scheduler.due(monotonic()):
            waiter = self._waiters.pop(result.job)
            if not waiter.cancelled():
                waiter.set_result(result if isinstance(result, Lease) else _waited_too_long())
            elif isinstance(result, Lease):
                unclaimed.append(result)
        for lease in unclaimed:
            self.scheduler.done(lease, Outcome(), monotonic())
        self._set_timer(monotonic() if unclaimed else None)

    def _set_timer(self, due: float | None = None) -> None:
        due = (due or self.scheduler.next_due) if self._waiters else None
        if due == self._timer_due:
            return
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._timer_due = None, due
        if due is not None:
            delay = max(due - monotonic(), 0) + _TIMER_RESOLUTION_S
            self._timer = asyncio.get_running_loop().call_later(delay, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = self._timer_due = None
        self.start_due()


def _waited_too_long() -> ApiError:
    message = "No replica could take the request within the queue's time limit. Try again later."
    return ApiError(503, message, retry_after_s=5, cause="queue_timeout")

"""The limits on waiting: how long a job may wait, and how many may wait at once.

The queue for engines and the queue of new sessions each apply them to their own jobs.
"""

from collections.abc import Sequence
from math import inf

from prefixgate.config.routing import RoutingSettings
from prefixgate.routing.fair_queue import Waiter, WaitingJobs
from prefixgate.routing.messages import Expired, Job, Lease, QueueFull


class WaitingRoom:
    def __init__(self, settings: RoutingSettings) -> None:
        self.settings = settings
        self.waiting = WaitingJobs()
        self._turned_away: list[Expired] = []
        self._check_at = inf  # No waiting job can leave before then, unless a message says so.
        self._held_at = inf  # The clock of the time limit has stood still since then.

    @property
    def next_due(self) -> float | None:
        if self._turned_away:
            return self._check_at
        if (oldest := self.waiting.oldest) is None:
            return None
        due = min(self._check_at, oldest.arrival + self._limit_s)
        return due if due < inf else None

    @property
    def _limit_s(self) -> float:
        return self.settings.queue_timeout_s if self._held_at == inf else inf

    def hold(self, held: bool, now: float) -> None:
        if not held and self._held_at < inf:
            self.waiting.skip_time(self._held_at, now)
        self._held_at = min(self._held_at, now) if held else inf

    def withdraw(self, job: Job, now: float) -> None:
        self.waiting.discard(job)
        self._turned_away = [each for each in self._turned_away if each.job is not job]

    def turn_away(self, expired: Expired, now: float) -> None:
        """Remove a job, which the next `due` returns as expired."""
        self.withdraw(expired.job, now)
        self._turned_away.append(expired)
        self._check_at = now

    def due(self, now: float) -> list[Lease | Expired]:
        out: list[Lease | Expired] = [*self._turned_away]
        self._turned_away.clear()
        if now >= self._check_at:
            out += self._release(now)
        limit = self._limit_s
        while (oldest := self.waiting.oldest) and now >= oldest.arrival + limit:
            self.withdraw(oldest.job, now)
            out.append(Expired(oldest.job))
        return out

    def _release(self, now: float) -> Sequence[Lease | Expired]:
        """Let every job go that can go now, and set `_check_at` to when to look again."""
        raise NotImplementedError

    def _make_room(self, waiter: Waiter, now: float) -> None:
        """If the queue is full, refuse the newest job of the account that has most in it."""
        waiting, settings = self.waiting, self.settings
        room = settings.max_queue_mb * 2**20 - waiter.job.body_bytes
        while (too_large := waiting.body_bytes > room) or len(waiting) >= settings.max_queue:
            # The queue will have moved on in about the time that its oldest job has waited.
            oldest = waiting.oldest
            retry_after_s = max(1.0, now - oldest.arrival) if oldest else 1.0
            if room < 0 or (other := waiting.job_to_displace(waiter, by_bytes=too_large)) is None:
                raise QueueFull(retry_after_s)
            self.turn_away(Expired(other, retry_after_s=retry_after_s), now)

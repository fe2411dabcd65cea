"""Holds new sessions back in overload, so that the running ones keep their cache and their speed.

Once the sessions outgrow the cache tiers, each evicts the others, and the fleet spends its time on
computing the same prompts again. With `routing.protect_sessions`, a session therefore needs a
place. It keeps that until it goes quiet, and its turns then wait only for an engine.
"""

from collections import Counter
from collections.abc import Callable
from math import exp, inf

from prefixgate.config.routing import RoutingSettings
from prefixgate.routing import tuning
from prefixgate.routing.fair_queue import Waiter
from prefixgate.routing.messages import Expired, Lease, QueueFull
from prefixgate.routing.picker import Picker
from prefixgate.routing.sessions import Session, SessionTracker
from prefixgate.routing.waiting_room import WaitingRoom


class Admission(WaitingRoom):
    def __init__(
        self,
        settings: RoutingSettings,
        sessions: SessionTracker,
        picker: Picker,
        send_on: Callable[[Waiter, float], Lease | None],
    ) -> None:
        """`send_on` gives an admitted job to the queue for engines."""
        super().__init__(settings)
        self._sessions, self._picker, self._send_on = sessions, picker, send_on
        self._looked_at = -inf
        self._capacity = self._small = 0.0
        self._held = Counter[str]()  # The sessions of each account take this many tokens.
        self._typical = 0.0  # A session's own context comes to this size, averaged over its turns.
        self._turns = 0
        # These two are averages over the last moments, for one engine.
        self._backlog = 0.0  # This many jobs waited for it.
        self._busy = 0.0  # It had a job for this share of the time.
        self._next_at = -inf  # No session is let in before then, once the fleet is busy.

    def holds(self, waiter: Waiter, now: float) -> bool:
        """Keep the job if its session must wait for a place. Raises QueueFull."""
        session, job = waiter.session, waiter.job
        if session is None:
            return False
        self._look(now)
        tokens = job.prefix.size * self._picker.index.sizes.per_unit(job.prefix)
        if session.placed:
            self._turns += 1
            own = tokens - session.shared_tokens
            self._typical += max(tuning.TYPICAL_RATE, 1 / self._turns) * (own - self._typical)
        if session.placed or tokens < self._small or job.resumed or job.first_leg:
            return False
        session.tokens = int(tokens)
        if not self.settings.protect_sessions or (not self.waiting and self._has_room(now)):
            self._place(session, now)
            return False
        self._make_room(waiter, now)
        self.waiting.add(waiter)
        self._check_at = min(self._check_at, now + tuning.ADMISSION_S)
        return True

    def _release(self, now: float) -> list[Lease | Expired]:
        self._look(now)
        out: list[Lease | Expired] = []
        protects = self.settings.protect_sessions
        while self.waiting and (not protects or self._has_room(now)):
            first = min(self.waiting, key=self._turn) if protects else self.waiting.oldest
            assert first is not None
            assert first.session is not None
            self._place(first.session, now)
            together = [each for each in self.waiting if each.session is first.session]
            for waiter in together if protects else [first]:
                self.waiting.discard(waiter.job)
                waiter.arrival = now
                try:
                    out += filter(None, [self._send_on(waiter, now)])
                except QueueFull as full:
                    out.append(Expired(waiter.job, retry_after_s=full.retry_after_s))
        self._check_at = now + tuning.ADMISSION_S if self.waiting else inf
        return out

    def _turn(self, waiter: Waiter) -> tuple[float, int, float]:
        """The account that holds least of its share goes first, and then its oldest session."""
        assert waiter.session is not None
        job = waiter.job
        return self._held[job.account] / job.weight, job.priority, waiter.session.first_at

    def _has_room(self, now: float) -> bool:
        if self._busy < tuning.BUSY:
            return now >= self._next_at - tuning.IDLE_BURST_S
        fits = self._held.total() + self._typical <= self._capacity * tuning.TIER_SHARE
        return fits and self._backlog < tuning.BACKLOG and now >= self._next_at

    def _place(self, session: Session, now: float) -> None:
        session.placed = True
        self._sessions.touch(session, now)
        self._held[session.account] += self._reserved(session)
        prefill_s = session.tokens * self._picker.fleet.costs[0]
        self._next_at = max(self._next_at, now) + tuning.PACE * prefill_s / max(
            1, len(self._picker.ready)
        )

    def _reserved(self, session: Session) -> int:
        """A young session will grow, so it counts as at least a typical one."""
        return int(max(session.tokens - session.shared_tokens, self._typical * tuning.YOUNG))

    def _look(self, now: float) -> None:
        """Take stock of the fleet and of the sessions, unless that was done a moment ago."""
        if (since_s := now - self._looked_at) < tuning.ADMISSION_S:
            return
        self._looked_at, engines = now, self._picker.ready.values()
        if not engines:
            return
        infos = [engine.info for engine in engines]
        # A host tier has a copy of what its GPU holds, and a disk of what the host tiers hold.
        own = sum(max(it.cache_tokens or inf, it.host_tokens or 0) for it in infos)
        self._capacity = max(own, sum({it.disk: it.disk_tokens or 0 for it in infos}.values()))
        self._small = tuning.SMALL_SHARE * max(it.cache_tokens or 0 for it in infos)
        if not self.settings.protect_sessions:
            return
        weight = 1 - exp(-since_s / tuning.LOAD_WINDOW_S)
        backlog = sum(engine.queued for engine in engines) / len(engines)
        self._backlog += weight * (backlog - self._backlog)
        busy = sum(engine.running > 0 for engine in engines) / len(engines)
        self._busy += weight * (busy - self._busy)
        self._held.clear()
        for session in self._sessions.active(now):
            if session.placed:
                self._held[session.account] += self._reserved(session)

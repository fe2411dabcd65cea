"""Holds each job until its engine can take it, and moves it if another becomes better.

`gates.py` has the reasons to wait, and `fair_queue.py` has the order among waiting jobs.
"""

from collections.abc import Callable
from functools import partial
from itertools import islice
from math import inf, nextafter

from prefixgate.config.routing import RoutingSettings
from prefixgate.routing import gates, tuning
from prefixgate.routing.fair_queue import Share, Waiter
from prefixgate.routing.load import EngineState
from prefixgate.routing.messages import Job, Lease
from prefixgate.routing.picker import Pick, Picker
from prefixgate.routing.waiting_room import WaitingRoom

_WINDOW = 256  # One pass looks at no more jobs than this, so that a deep queue costs no more.
_RESCORES = 8  # One pass scores at most this many again, in case another engine is now better.


class Queue(WaitingRoom):
    def __init__(
        self,
        settings: RoutingSettings,
        picker: Picker,
        send: Callable[[Waiter, Pick, float], Lease],
    ) -> None:
        super().__init__(settings)
        self._picker, self._send = picker, send
        self._stale_before = -inf
        # The light account is the last one that had nothing waiting and met another's backlog.
        self._light: Share | None = None
        self._light_at = -inf

    def submit(self, waiter: Waiter, now: float) -> Lease | None:
        """Send the job at once if it can go, and otherwise add it. Raises QueueFull."""
        waiting, picker = self.waiting, self._picker
        # A job that joins its account's backlog waits for all that is there. Any other waits for
        # few.
        if waiting and waiter.account not in waiting:
            self._light, self._light_at = waiter.account, now
        joins = waiter.account in waiting and not waiter.job.resumed
        choice = self._score(waiter, now, None if joins or not waiting.by_target else waiter)
        free = choice is not None and self._opens_at(waiter, choice.engine, now) <= now
        if choice and free and not choice.engine.queued:
            return self._send(waiter, choice, now)
        waiting.rank(waiter, self.settings.queue_timeout_s, len(picker.ready), picker.fleet.works)
        if choice and free and not self._is_behind(waiter, choice.engine, now):
            return self._send(waiter, choice, now)
        if not waiter.job.resumed:
            self._make_room(waiter, now)
        waiting.add(waiter)
        if choice:
            self.recheck(choice.engine, now)
        self._check_at = min(self._check_at, now + self._stale_s())
        return None

    def withdraw(self, job: Job, now: float) -> None:
        if (waiter := self.waiting.discard(job)) and waiter.target:  # It may have held others back.
            self.recheck(waiter.target, now)
        super().withdraw(job, now)

    def recheck(self, engine: EngineState, now: float) -> None:
        """Look at an engine's waiting jobs again, since something there may let one go."""
        engine.check_at = max(now, engine.free_at - self._allowed_s())
        self._check_at = min(self._check_at, engine.check_at)

    def fleet_changed(self, now: float) -> None:
        self.waiting.reconsider(self._picker.ready.values())
        self._check_at = self._stale_before = now
        for engine in self.waiting.by_target:
            engine.check_at = now

    def _allowed_s(self) -> float:
        """Return the most prefill that an engine may have pending while a job is sent there."""
        if self.settings.queue == "off":
            return inf
        return gates.pending_allowed_s(self._picker.fleet.step_s, self.settings.queue_threshold_s)

    def _stale_s(self) -> float:
        return max(tuning.RESCORE_S, tuning.RESCORE_STEPS * self._picker.fleet.step_s)

    def _opens_at(self, waiter: Waiter, engine: EngineState, now: float) -> float:
        if self.settings.queue == "off":
            return -inf
        crowded = len(self.waiting) >= len(self._picker.ready)
        opens_at = gates.opens_at(waiter, engine, self.settings.queue_threshold_s, crowded)
        light = self._light if now < self._light_at + tuning.LIGHT_S else None
        if light and light is not waiter.account and light not in self.waiting:
            return max(opens_at, gates.light_account_active(waiter, engine))
        return opens_at

    def _is_behind(self, waiter: Waiter, engine: EngineState, now: float) -> bool:
        if self.settings.queue == "off":
            return False
        before = self.waiting.before(waiter, engine)
        return not all(gates.may_pass(waiter, other, engine, now) for other in before)

    def _score(self, waiter: Waiter, now: float, placed: Waiter | None) -> Pick | None:
        """Choose the job's target. It counts the jobs before `placed`, or all if that is None."""
        picker, waiting = self._picker, self.waiting
        before = None if placed is None else partial(waiting.before, placed)
        choice = picker.choose(waiter.job, now, before)
        waiter.target, waiter.scored_at = choice.engine if choice else None, now
        if choice is not None:
            engine = choice.engine
            waiter.work, waiter.tokens = choice.work, choice.tokens + choice.other_tokens
            waiter.seconds, waiter.decode_s = choice.work * engine.speed.prefill_s, choice.decode_s
            waiter.split = choice.pulled > 0
            host, disk = choice.match.host, choice.match.disk
            waiter.load_s, waiter.disk_s = (
                engine.speed.load_s(host, disk),
                engine.speed.load_s(0, disk),
            )
        return choice

    def _release(self, now: float) -> list[Lease]:
        """Send every job that can go now, and work out when to look again."""
        waiting, ready = self.waiting, self._picker.ready.values()
        leases: list[Lease] = []
        stale_s, until = self._stale_s(), now + self._allowed_s()
        stale_before = max(self._stale_before, now - stale_s)
        # What this pass scores is fresh, even if the fleet changed at this very instant. Otherwise
        # two jobs could trade engines for as long as the clock stands still.
        self._stale_before = min(self._stale_before, nextafter(now, -inf))
        tries, looking = _WINDOW, True
        while looking and tries > 0 and waiting:
            open_ = [r for r in ready if r.free_at <= until and r.running < r.slots.limit]
            looking, tries = False, tries - 1
            for waiter in self._candidates(open_, stale_before, now):
                if waiter.target and len(waiting) > 1 and _is_newly_late(waiter, now):
                    waiting.put_back(waiter, self.settings.queue_timeout_s)
                    self.recheck(waiter.target, now)
                    looking = True
                elif lease := self._try(waiter, stale_before, now):
                    leases.append(lease)
                    looking = True
                    if waiting.has_several_accounts:  # The accounts' order has changed.
                        break
            stale_before = -inf
        wakes = [engine.check_at for engine in waiting.by_target]
        more = (looking and waiting) or (waiting.unscored and ready)
        self._check_at = now if more else min([now + stale_s, *wakes]) if wakes else inf
        return leases

    def _candidates(
        self, open_: list[EngineState], stale_before: float, now: float
    ) -> list[Waiter]:
        """Return the jobs whose engines may now take them, and some that might do better."""
        waiting = self.waiting
        found = dict.fromkeys(islice(waiting.unscored, _WINDOW))
        for engine in [engine for engine in waiting.by_target if engine.check_at <= now]:
            opens_at = engine.free_at - self._allowed_s()
            engine.check_at = opens_at if opens_at > now else inf
            if opens_at <= now:
                found.update(dict.fromkeys(waiting.heads(engine)))
        if open_ and waiting.has_several_accounts:
            found.update(dict.fromkeys(filter(None, [waiting.first()])))
        idle = not all(engine.queued for engine in open_)
        if open_ and (idle or len(waiting) <= tuning.SHORT_QUEUE * len(self._picker.ready)):
            front = waiting.front(_WINDOW if idle else _RESCORES)
            stale = (waiter for waiter in front if waiter.scored_at <= stale_before)
            found.update(dict.fromkeys(islice(stale, _RESCORES)))
        return waiting.in_order(found)

    def _try(self, waiter: Waiter, stale_before: float, now: float) -> Lease | None:
        """Send the job if it can go, to the engine that is best for it now."""
        waiting, target = self.waiting, waiter.target
        first = waiting.has_several_accounts and waiter is waiting.first()
        if (
            target
            and waiter.scored_at > stale_before
            and not first
            and self._waits(waiter, target, now)
        ):
            return None
        waiting.unfile(waiter)
        choice = self._score(waiter, now, waiter)
        if choice is None or self._waits(waiter, choice.engine, now):
            waiting.file(waiter)
            if target is not None and target is not waiter.target:
                self.recheck(target, now)
            return None
        waiting.discard(waiter.job, filed=False)
        lease = self._send(waiter, choice, now)
        for engine in {target or choice.engine, choice.engine}:
            self.recheck(engine, now)
        return lease

    def _waits(self, waiter: Waiter, engine: EngineState, now: float) -> bool:
        if (opens_at := self._opens_at(waiter, engine, now)) > now:
            engine.check_at = min(engine.check_at, opens_at)
            return True
        return self._is_behind(waiter, engine, now)


def _is_newly_late(waiter: Waiter, now: float) -> bool:
    """Whether it would miss its target even if it went now, while others may still meet theirs."""
    first_token_s = waiter.place_wait_s + now - waiter.arrival + waiter.load_s + waiter.seconds
    return first_token_s > waiter.job.in_time_s and not (waiter.yielded or waiter.job.resumed)

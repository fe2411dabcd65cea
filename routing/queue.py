"""Holds each job until its replica can take it, and lets it change its mind meanwhile."""

from collections.abc import Callable
from itertools import islice
from math import inf

from prefixgate.config.routing import RoutingSettings
from prefixgate.routing import gates, tuning
from prefixgate.routing.fair_queue import Share, Waiter, WaitingJobs
from prefixgate.routing.load import ReplicaLoad
from prefixgate.routing.messages import Expired, Job, Lease, QueueFull
from prefixgate.routing.picker import Pick, Picker

_WINDOW = 256  # Most jobs that one look goes through, so that a deep queue costs no more.
_RESCORES = 8  # Most that it scores again just in case.


class Queue:
    def __init__(
        self,
        settings: RoutingSettings,
        picker: Picker,
        send: Callable[[Waiter, Pick, float], Lease],
    ) -> None:
        self.settings = settings
        self.line = WaitingJobs()
        self._picker, self._send = picker, send
        self._turned_away: list[Expired] = []
        self._look_at = inf  # No waiting job can leave before then, unless a message says so.
        self._stale_before = -inf
        self._held_at = inf  # Since when the clock of the time limit has stood still.
        self._light: Share | None = None  # The last with nothing waiting that met a backlog,
        self._light_at = -inf  # and when.

    @property
    def next_due(self) -> float | None:
        if self._turned_away:
            return self._look_at
        if (oldest := self.line.oldest) is None:
            return None
        due = min(self._look_at, oldest.arrival + self._limit_s)
        return due if due < inf else None

    @property
    def _limit_s(self) -> float:
        return self.settings.queue_timeout_s if self._held_at == inf else inf

    def hold(self, held: bool, now: float) -> None:
        if not held and self._held_at < inf:
            self.line.skip_time(self._held_at, now)
        self._held_at = min(self._held_at, now) if held else inf

    def submit(self, waiter: Waiter, now: float) -> Lease | None:
        """Raises QueueFull."""
        line, picker = self.line, self._picker
        # Behind its own account's jobs it will wait for all that is there; otherwise for few.
        if line and waiter.account not in line:
            self._light, self._light_at = waiter.account, now
        joins = waiter.account in line and not waiter.job.resumed
        choice = self._score(waiter, now, None if joins or not line.aimed else waiter)
        free = choice is not None and self._opens_at(waiter, choice.replica, now) <= now
        if choice and free and not choice.replica.queued:
            return self._send(waiter, choice, now)
        line.rank(waiter, self.settings.queue_timeout_s, len(picker.ready), picker.fleet.works)
        if choice and free and not self._is_behind(waiter, choice.replica, now):
            return self._send(waiter, choice, now)
        if not waiter.job.resumed:
            self._make_room(waiter, now)
        line.add(waiter)
        if choice:
            self.recheck(choice.replica, now)
        self._look_at = min(self._look_at, now + self._stale_s())
        return None

    def withdraw(self, job: Job, now: float) -> None:
        if (waiter := self.line.discard(job)) and waiter.target:  # It may have held others back.
            self.recheck(waiter.target, now)
        self._turned_away = [each for each in self._turned_away if each.job is not job]

    def turn_away(self, expired: Expired, now: float) -> None:
        self.withdraw(expired.job, now)
        self._turned_away.append(expired)
        self._look_at = now

    def due(self, now: float) -> list[Lease | Expired]:
        out: list[Lease | Expired] = [*self._turned_away]
        self._turned_away.clear()
        if now >= self._look_at:
            out += self._release(now)
        limit = self._limit_s
        while (oldest := self.line.oldest) and now >= oldest.arrival + limit:
            self.withdraw(oldest.job, now)
            out.append(Expired(oldest.job))
        return out

    def recheck(self, replica: ReplicaLoad, now: float) -> None:
        """Something has happened there that may let a job go."""
        replica.look_at = max(now, replica.free_at - self._allowed_s())
        self._look_at = min(self._look_at, replica.look_at)

    def fleet_changed(self, now: float) -> None:
        self.line.reconsider(self._picker.ready.values())
        self._look_at = self._stale_before = now
        for replica in self.line.aimed:
            replica.look_at = now

    def _make_room(self, waiter: Waiter, now: float) -> None:
        """A full queue refuses the newest job of the account that has most in it."""
        line, settings = self.line, self.settings
        room = settings.max_queue_mb * 2**20 - waiter.job.body_bytes
        while (too_large := line.body_bytes > room) or len(line) >= settings.max_queue:
            oldest = line.oldest  # The line will have moved in about the time that it has waited.
            retry_after_s = max(1.0, now - oldest.arrival) if oldest else 1.0
            if room < 0 or (other := line.heavier_than(waiter, by_bytes=too_large)) is None:
                raise QueueFull(retry_after_s)
            self.turn_away(Expired(other, retry_after_s=retry_after_s), now)

    def _allowed_s(self) -> float:
        """The most prefill that a replica may have pending while any job can be sent there."""
        if self.settings.queue == "off":
            return inf
        return gates.pending_allowed_s(self._picker.fleet.step_s, self.settings.queue_threshold_s)

    def _stale_s(self) -> float:
        return max(tuning.RESCORE_S, tuning.RESCORE_STEPS * self._picker.fleet.step_s)

    def _opens_at(self, waiter: Waiter, replica: ReplicaLoad, now: float) -> float:
        if self.settings.queue == "off":
            return -inf
        crowded = len(self.line) >= len(self._picker.ready)
        opens_at = gates.opens_at(waiter, replica, self.settings.queue_threshold_s, crowded)
        light = self._light if now < self._light_at + tuning.LIGHT_S else None
        if light and light is not waiter.account and light not in self.line:
            return max(opens_at, gates.light_account_about(waiter, replica))
        return opens_at

    def _is_behind(self, waiter: Waiter, replica: ReplicaLoad, now: float) -> bool:
        if self.settings.queue == "off":
            return False
        before = self.line.before(waiter, replica)
        return not all(gates.may_pass(waiter, other, replica, now) for other in before)

    def _score(self, waiter: Waiter, now: float, placed: Waiter | None) -> Pick | None:
        """It waits for the jobs that go before `placed`; if that is None, for all."""
        picker, line = self._picker, self.line
        before = None if placed is None else lambda replica: line.before(placed, replica)
        choice = picker.choose(waiter.job, now, before)
        waiter.target, waiter.scored_at = choice.replica if choice else None, now
        if choice is not None:
            replica = choice.replica
            waiter.work, waiter.tokens = choice.work, choice.tokens + choice.other_tokens
            waiter.seconds, waiter.decode_s = choice.work * replica.speed.prefill_s, choice.decode_s
            waiter.split = choice.pulled > 0
        return choice

    def _release(self, now: float) -> list[Lease]:
        line, ready = self.line, self._picker.ready.values()
        leases: list[Lease] = []
        stale_s, until = self._stale_s(), now + self._allowed_s()
        stale_before = max(self._stale_before, now - stale_s)
        tries, looking = _WINDOW, True
        while looking and tries > 0 and line:
            open_ = [r for r in ready if r.free_at <= until and r.running < r.slots.limit]
            looking, tries = False, tries - 1
            for waiter in self._candidates(open_, stale_before, now):
                if lease := self._try(waiter, stale_before, now):
                    leases.append(lease)
                    looking = True
                    if line.contested:  # The accounts' order has changed.
                        break
            stale_before = -inf
        wakes = [replica.look_at for replica in line.aimed]
        more = (looking and line) or (line.unscored and ready)
        self._look_at = now if more else min([now + stale_s, *wakes]) if wakes else inf
        return leases

    def _candidates(
        self, open_: list[ReplicaLoad], stale_before: float, now: float
    ) -> list[Waiter]:
        """The jobs whose replicas may now take them, and some that might do better elsewhere."""
        line = self.line
        found = dict.fromkeys(islice(line.unscored, _WINDOW))
        for replica in [replica for replica in line.aimed if replica.look_at <= now]:
            opens_at = replica.free_at - self._allowed_s()
            replica.look_at = opens_at if opens_at > now else inf
            if opens_at <= now:
                found.update(dict.fromkeys(line.heads(replica)))
        if open_ and line.contested:
            found.update(dict.fromkeys(filter(None, [line.first()])))
        idle = not all(replica.queued for replica in open_)
        if open_ and (idle or len(line) <= tuning.SHORT_LINE * len(self._picker.ready)):
            front = line.front(_WINDOW if idle else _RESCORES)
            stale = (waiter for waiter in front if waiter.scored_at <= stale_before)
            found.update(dict.fromkeys(islice(stale, _RESCORES)))
        return line.in_order(found)

    def _try(self, waiter: Waiter, stale_before: float, now: float) -> Lease | None:
        line, target = self.line, waiter.target
        first = line.contested and waiter is line.first()
        if (
            target
            and waiter.scored_at > stale_before
            and not first
            and self._waits(waiter, target, now)
        ):
            return None
        line.unfile(waiter)
        choice = self._score(waiter, now, waiter)
        if choice is None or self._waits(waiter, choice.replica, now):
            line.file(waiter)
            if target is not None and target is not waiter.target:
                self.recheck(target, now)
            return None
        line.discard(waiter.job, filed=False)
        lease = self._send(waiter, choice, now)
        for replica in {target or choice.replica, choice.replica}:
            self.recheck(replica, now)
        return lease

    def _waits(self, waiter: Waiter, replica: ReplicaLoad, now: float) -> bool:
        if (opens_at := self._opens_at(waiter, replica, now)) > now:
            replica.look_at = min(replica.look_at, opens_at)
            return True
        return self._is_behind(waiter, replica, now)

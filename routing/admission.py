"""Holds new sessions back in overload, so that the running ones keep their cache and their speed.

Once the sessions outgrow the cache tiers, each evicts the others, and the fleet spends its time on
computing the same prompts again. With `routing.protect_sessions`, a session therefore needs a
place. It keeps that until it goes quiet, and its turns meanwhile wait only for an engine.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from math import exp, inf

from prefixgate.config.routing import RoutingSettings
from prefixgate.routing.fair_queue import Waiter
from prefixgate.routing.messages import Expired, Job, Lease, QueueFull
from prefixgate.routing.picker import Picker
from prefixgate.routing.sessions import Session, SessionTracker
from prefixgate.routing.waiting_room import WaitingRoom

# These were chosen in the simulator, on agents with no tier, with a host tier and with a disk.
# Sessions are let in until they fill the tiers. Once this many wait for each engine, the overload
# will last, and they are let in only up to _TIER_SHARE, which leaves room for their growth.
_LONG_LINE, _TIER_SHARE = 2, 0.9
_MOST_BACKLOG = 0.45  # None is let in while more jobs than this wait for each engine.
_BUSY_SHARE = 0.75  # While fewer of the engines than this have work, a miss harms nobody.
_PROBE_RATE = 0.0005  # After a backlog, the sessions may grow by this share in each second,
_PROBE_BOOST = 10  # and up to this many times faster as the backlog falls towards nothing.
_YOUNG_TURNS = 12  # A session has room set aside for what it will grow by until this turn.
_GROWTH_WEIGHT = 0.005  # One turn has this weight in the mean growth.
# A session that is silent for longer than this share of all pauses has most likely ended. It keeps
# its place, but its tokens no longer count.
_USUAL_PAUSES = 0.95
# These were set by reasoning.
_FEWEST_PAUSES = 50  # Fewer pauses than this do not show what is usual.
_COUNT_S = 0.5  # The fleet and the sessions are counted this often.
_LOAD_WINDOW_S = 10.0  # The fleet's load is averaged over about this time.
_BURST_S = 5.0  # A fleet that is not busy takes in at once what the pace allows in this time.
_SMALL_SHARE = 0.01  # A prompt under this share of one GPU's cache needs no place.
# An account is not held if at least _FEWEST_SINGLE of its recent sessions ended after one turn, and
# fewer than _RETURNING_SHARE times as many went past two. They have no cache to come back to.
_RETURNING_SHARE, _FEWEST_SINGLE = 0.2, 20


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
        self._growth = 0.0  # A young session grows by this many tokens in a turn.
        self._growth_samples = 0  # That mean rests on this many turns.
        self._next_at = -inf  # The pace allows the next session then.
        # `_take_stock` brings the rest up to date.
        self._counted_at = -inf
        self._tier_tokens = 0.0  # The fleet's caches hold this many.
        self._small_tokens = 0.0  # A prompt with fewer needs no place.
        self._tokens_of = Counter[str]()  # The sessions of each account take this many tokens.
        self._single_turn_accounts: set[str] = set()
        self._backlog = 0.0  # Lately, this many jobs have waited for each engine,
        self._busy = 0.0  # and this share of the engines has had work.
        self._sustained_tokens = inf  # One engine keeps up with sessions of this total size.

    def holds(self, waiter: Waiter, now: float) -> bool:
        """Keep the job if its session must wait for a place. Raises QueueFull."""
        session, job = waiter.session, waiter.job
        if session is None or job.first_leg:
            return False
        self._take_stock(now)
        tokens = int(job.prefix.size * self._picker.index.sizes.per_unit(job.prefix))
        if session.placed and session.turns <= _YOUNG_TURNS and tokens > session.tokens:
            self._growth_samples += 1
            more = tokens - session.tokens + self._picker.fleet.output
            self._growth += max(_GROWTH_WEIGHT, 1 / self._growth_samples) * (more - self._growth)
        if session.placed or tokens < self._small_tokens:
            return False
        session.tokens = tokens
        if job.resumed or self._is_exempt(job):
            session.placed = True
        elif not self.waiting and self._has_room(now):
            self._place(waiter, now)
        else:
            self._make_room(waiter, now)
            self.waiting.add(waiter)
            self._check_at = min(self._check_at, now + _COUNT_S)
        return not session.placed

    def withdraw(self, job: Job, now: float) -> None:
        if (waiter := self.waiting.discard(job)) and waiter.session:
            waiter.session.turned_away = True
        super().withdraw(job, now)

    def due(self, now: float) -> list[Lease | Expired]:
        left = super().due(now)
        return [replace(it, without_place=True) if isinstance(it, Expired) else it for it in left]

    def _release(self, now: float) -> list[Lease | Expired]:
        self._take_stock(now)
        while self._has_room(now) and (held := [it for it in self.waiting if not _is_placed(it)]):
            self._place(min(held, key=self._rank), now)
        out: list[Lease | Expired] = []
        for waiter in [it for it in self.waiting if _is_placed(it) or self._is_exempt(it.job)]:
            self.waiting.discard(waiter.job)
            _session_of(waiter).placed = True
            waiter.arrival, waiter.place_wait_s = now, now - waiter.arrival
            try:
                out += filter(None, [self._send_on(waiter, now)])
            except QueueFull as full:
                out.append(Expired(waiter.job, retry_after_s=full.retry_after_s))
        self._check_at = now + _COUNT_S if self.waiting else inf
        return out

    def _is_exempt(self, job: Job) -> bool:
        return not self.settings.protect_sessions or job.account in self._single_turn_accounts

    def _rank(self, waiter: Waiter) -> tuple[float, int, float]:
        """The account that holds least of its share goes first, and then its oldest session."""
        job = waiter.job
        return self._tokens_of[job.account] / job.weight, job.priority, _session_of(waiter).first_at

    def _has_room(self, now: float) -> bool:
        if not self._picker.ready:
            return False
        if self._busy < _BUSY_SHARE and self._busy_now() < _BUSY_SHARE:
            return now >= self._next_at - _BURST_S
        room, engines = self._tier_tokens, len(self._picker.ready)
        if len(self.waiting) > _LONG_LINE * engines:
            room = min(room * _TIER_SHARE, self._sustained_tokens * engines)
        fits = self._tokens_of.total() < room
        paced = now >= self._next_at - (_BURST_S if self._busy < _BUSY_SHARE else _COUNT_S)
        return fits and paced and self._backlog < _MOST_BACKLOG

    def _place(self, waiter: Waiter, now: float) -> None:
        session, choice = _session_of(waiter), self._picker.choose(waiter.job, now)
        session.placed = True
        if choice and session.engine is None:
            session.shared_tokens = choice.match.tokens
        self._sessions.touch(session, now)
        self._tokens_of[session.account] += self._reserved(session)
        prefill_s = choice.work * self._picker.fleet.costs[0] if choice else 0
        # New sessions come in no faster than the fleet can compute their prompts.
        self._next_at = max(self._next_at, now) + prefill_s / len(self._picker.ready)

    def _reserved(self, session: Session) -> int:
        """Return the tokens that it alone has in the caches, and those that it will soon add."""
        to_come = self._growth * max(0, _YOUNG_TURNS - session.turns)
        return int(max(0, session.tokens - session.shared_tokens) + to_come)

    def _busy_now(self) -> float:
        engines = self._picker.ready.values()
        return sum(engine.running > 0 for engine in engines) / len(engines)

    def _take_stock(self, now: float) -> None:
        """Take stock of the fleet and of the sessions, unless that was done a moment ago."""
        engines, since_s = self._picker.ready.values(), now - self._counted_at
        if since_s < _COUNT_S or not engines:
            return
        self._counted_at, infos = now, [engine.info for engine in engines]
        self._small_tokens = _SMALL_SHARE * max(info.cache_tokens or 0 for info in infos)
        if not self.settings.protect_sessions:
            return
        # A host tier has a copy of what its GPU holds, and a disk of what the host tiers hold.
        own = sum(max(info.cache_tokens or inf, info.host_tokens or 0) for info in infos)
        self._tier_tokens = max(own, sum({it.disk: it.disk_tokens or 0 for it in infos}.values()))
        weight = 1 - exp(-since_s / _LOAD_WINDOW_S)
        # Until sessions have had several turns, a backlog delays nobody whom we protect.
        under_way = self._count_sessions(now) >= len(engines)
        backlog = sum(engine.queued for engine in engines) / len(engines) if under_way else 0
        self._backlog += weight * (backlog - self._backlog)
        self._busy += weight * (self._busy_now() - self._busy)
        # A backlog follows new sessions only as they grow, so it alone would let in far too many.
        if self._backlog > _MOST_BACKLOG:
            self._sustained_tokens = min(
                self._sustained_tokens, self._tokens_of.total() / len(engines)
            )
        else:
            slack = 1 - self._backlog / _MOST_BACKLOG
            rate = _PROBE_RATE * _PROBE_BOOST ** (slack**2)
            self._sustained_tokens = max(self._sustained_tokens, self._small_tokens, 1) * (
                1 + rate * since_s
            )

    def _count_sessions(self, now: float) -> int:
        """Sum up what each account holds, and return how many sessions are under way."""
        placed = [session for session in self._sessions.active(now) if session.placed]
        # A session that has been answered a while ago has had its chance to come back.
        answered_by = now - self._sessions.quiet_s / 3
        single = Counter(
            it.account
            for it in placed
            if it.turns == 1 and it.last_at < answered_by and not it.running
        )
        continued = Counter(it.account for it in placed if it.turns > 2)
        self._single_turn_accounts = {
            account
            for account, count in single.items()
            if count >= _FEWEST_SINGLE and continued[account] < _RETURNING_SHARE * count
        }
        self._tokens_of.clear()
        ended_by = now - self._longest_usual_pause_s()
        for session in placed:
            if session.last_at < ended_by and not session.running:
                continue
            if session.turns > 1 or session.account not in self._single_turn_accounts:
                self._tokens_of[session.account] += self._reserved(session)
        return continued.total()

    def _longest_usual_pause_s(self) -> float:
        pauses = sorted(self._sessions.pauses)
        return pauses[int(_USUAL_PAUSES * len(pauses))] if len(pauses) >= _FEWEST_PAUSES else inf


def _session_of(waiter: Waiter) -> Session:
    assert waiter.session is not None  # No job without one is held.
    return waiter.session


def _is_placed(waiter: Waiter) -> bool:
    return _session_of(waiter).placed

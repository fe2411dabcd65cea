"""The queue of background jobs, which go to an engine only when it has something to spare.

An online job chooses its engine. Here the engine chooses: whichever has room takes the next job
that was meant for it, or else one that was meant for none or has waited long enough for another.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from heapq import heappop, heappush
from itertools import count, islice
from math import inf
from operator import attrgetter
from typing import NamedTuple

from prefixgate.config.models import Targets
from prefixgate.config.routing import RoutingSettings
from prefixgate.routing import tuning
from prefixgate.routing.fair_queue import Share, Waiter
from prefixgate.routing.load import EngineState, RunningJob
from prefixgate.routing.messages import Job, Lease, Outcome
from prefixgate.routing.picker import Pick, Picker
from prefixgate.routing.sessions import Session, SessionTracker
from prefixgate.routing.spare import Spare
from prefixgate.routing.speed import prefill_work
from prefixgate.routing.waiting_room import WaitingRoom

_HEADS = 4  # This many of a group's jobs are tried, so that a large one holds up no others.
_AT_ONCE = 64  # One pass sends no more jobs than this.


class _Group(NamedTuple):
    """An account's flex requests wait apart from its batches, so as not to time out behind them."""

    account: str
    batched: bool


# The jobs that are meant for one engine, their home, by group and with the next one first.
_Lane = dict[_Group, dict[Waiter, None]]


def _group_of(job: Job) -> _Group:
    return _Group(job.account, batched=job.deadline_s is not None)


class BackgroundQueue(WaitingRoom):
    def __init__(
        self,
        settings: RoutingSettings,
        sessions: SessionTracker,
        picker: Picker,
        send: Callable[[Waiter, Pick, float], Lease],
    ) -> None:
        super().__init__(settings)
        self.targets = Targets()
        self._sessions, self._picker, self._send = sessions, picker, send
        self._shares = defaultdict[str, Share](Share)
        self._lanes: dict[str | None, _Lane] = {}  # By the engine that their jobs are meant for.
        self._homes: dict[Job, tuple[Waiter, str | None]] = {}
        self._wakes_at: dict[Job, float] = {}
        self._spares: dict[EngineState, Spare] = {}
        self._checks: list[tuple[float, int, Spare]] = []  # A heap of when to look at each engine.
        self._serials = count()
        self._leases: dict[RunningJob, Lease] = {}
        self._running = Counter[_Group]()
        self._preempted: list[Lease] = []
        self._output = tuning.BACKGROUND_OUTPUT  # Their replies have this many tokens on average.
        self._continued = 1.0  # This share of recent online turns continued a session.
        self._counted_at = -inf

    def waiter(self, job: Job, now: float) -> Waiter:
        """Background work has shares of its own, so it costs a key none of its online share."""
        share = self._shares[job.account]
        share.weight = job.weight
        return Waiter(job, share, now)

    def submit(self, job: Job, now: float) -> None:
        """Add a job, which `due` will return. Raises QueueFull."""
        waiter, home = self.waiter(job, now), job.planned
        self._make_room(waiter, now)
        if home is None and (choice := self._picker.choose(job, now)) and not choice.mostly_new:
            home = choice.engine.id
        tokens = int(job.prefix.size * self._picker.index.sizes.per_unit(job.prefix))
        waiter.seconds = prefill_work(tokens, 0) * self._picker.fleet.costs[0]
        self.waiting.add(waiter)
        self._homes[job] = waiter, home
        patience_s = self.settings.queue_timeout_s if job.deadline_s is None else job.deadline_s
        self._wakes_at[job] = now + tuning.WAKE_SHARE * patience_s
        lane, ready = self._lanes.setdefault(home, {}), self._picker.ready
        if (group := _group_of(job)) not in lane:
            # While any job waits, every engine has a check scheduled, since it may take the job
            # of another. So the first job schedules them all, and later ones only their own.
            alone = len(self.waiting) == 1
            for engine in [ready[home]] if home in ready and not alone else ready.values():
                self.recheck(engine, now)
        waiters = lane.setdefault(group, {})
        if job.resumed:  # Its prompt is still cached, and its output takes the relay's memory.
            lane[group] = {waiter: None, **waiters}
        else:
            waiters[waiter] = None

    def withdraw(self, job: Job, now: float) -> None:
        super().withdraw(job, now)
        if job in self._homes:
            waiter, home = self._homes.pop(job)
            del self._wakes_at[job]
            lane, group = self._lanes[home], _group_of(job)
            del lane[group][waiter]
            if not lane[group]:
                del lane[group]
            if not lane:
                del self._lanes[home]

    def is_overdue(self, now: float) -> bool:
        """Say whether a job has waited so long that an idle model should be woken for it."""
        return min(self._wakes_at.values(), default=inf) <= now

    def recheck(self, engine: EngineState, now: float) -> None:
        if self.waiting:
            self._schedule_check(self._spare(engine), now)

    def forget(self, engine: EngineState) -> None:
        self._spares.pop(engine, None)

    # What the scheduler reports of the jobs that run.

    def started(self, lease: Lease, task: RunningJob, choice: Pick) -> None:
        self._leases[task] = lease
        self._running[_group_of(task.job)] += 1
        self._spare(choice.engine).started(task, self._new_tokens(task.job, choice), self.targets)

    def ended(self, task: RunningJob, engine: EngineState, outcome: Outcome, now: float) -> None:
        del self._leases[task]
        self._running[_group_of(task.job)] -= 1
        if spare := self._spares.get(engine):
            spare.ended(task, now)
        if outcome.completed and outcome.output_tokens:
            output = outcome.output_tokens / task.job.sequences
            self._output += tuning.BACKGROUND_OUTPUT_RATE * (output - self._output)

    def online_sent(
        self, engine: EngineState, task: RunningJob, session: Session | None, new_tokens: int
    ) -> None:
        if session:
            self._continued += tuning.CONTINUED_RATE * ((session.turns > 1) - self._continued)
        if self._spares:
            self._spare(engine).online_sent(task, session, new_tokens, self.targets)
            self.give_way(engine, task.sent_at)

    def give_way(self, engine: EngineState, now: float) -> None:
        """Choose the jobs to stop, so that the engine's online jobs do not wait for them."""
        if engine.background:
            victims = self._spare(engine).victims(self.targets, now)
            self._preempted += map(self._leases.__getitem__, victims)

    def stop_all(self) -> None:
        self._preempted += self._leases.values()

    def take_preempted(self) -> list[Lease]:
        preempted, self._preempted = self._preempted, []
        return preempted

    def engines_to_leave(self, job: Job, now: float) -> frozenset[str]:
        """Return the engines that a new session should stay off, so that background work has them.

        Where the GPU is the only tier, a single paused session limits how much a batch may write
        there. So new sessions join the others, as long as that costs them no wait and no room.
        """
        ready = self._picker.ready
        if not self.waiting or len(ready) < 2 or job.last_engine in ready or job.only:
            return frozenset()
        self._count_sessions(now)
        spares = [self._spare(engine) for engine in ready.values()]
        if any(each.has_lower_tier or not each.engine.info.cache_tokens for each in spares):
            return frozenset()
        # Sessions grow, so each counts as at least the mean of those that are there now.
        typical = sum(it.warm_tokens for it in spares) / max(1, sum(it.sessions for it in spares))
        tokens = max(typical, job.prefix.size * self._picker.index.sizes.per_unit(job.prefix))

        def has_room(spare: Spare) -> bool:
            taken = max(spare.warm_tokens, spare.sessions * typical)
            return taken + tokens <= (spare.engine.info.cache_tokens or 0) * tuning.PACKED_FILL

        able = [each for each in spares if has_room(each) and self._is_free(each, now)]
        if not able:
            return frozenset()
        return frozenset(ready.keys() - {max(able, key=attrgetter("warm_tokens")).engine.id})

    def _is_free(self, spare: Spare, now: float) -> bool:
        """Say whether a new session would start at once on the engine, and decode quickly."""
        engine = spare.engine
        quick = (
            engine.speed.step_s(engine.kv_tokens) < tuning.PACKED_SHARE * self.targets.per_token_s
        )
        has_slot = engine.running + 1 < engine.slots.limit
        return (
            quick
            and has_slot
            and not engine.queued
            and engine.free_at <= now + tuning.PACKED_WAIT_S
        )

    # Sending.

    def _release(self, now: float) -> list[Lease]:
        leases: list[Lease] = []
        checks, ready = self._checks, self._picker.ready
        if self.waiting:
            self._count_sessions(now)
        while checks and checks[0][0] <= now and len(leases) < _AT_ONCE:
            at, _, spare = heappop(checks)
            if at != spare.check_at:  # An earlier check has taken the place of this one.
                continue
            spare.check_at = inf
            if not self.waiting or ready.get(spare.engine.id) is not spare.engine:
                continue
            opens_at = spare.opens_at(self.settings.queue_threshold_s, now)
            if opens_at <= now and (lease := self._send_next(spare, now)):
                leases.append(lease)
                self._schedule_check(spare, now)
            else:
                later = now + tuning.RESCORE_S
                self._schedule_check(spare, min(opens_at, later) if opens_at > now else later)
        self._check_at = max(now, checks[0][0]) if checks else inf
        return leases

    def _schedule_check(self, spare: Spare, at: float) -> None:
        if at < spare.check_at:
            spare.check_at, self._check_at = at, min(self._check_at, at)
            heappush(self._checks, (at, next(self._serials), spare))

    def _send_next(self, spare: Spare, now: float) -> Lease | None:
        engine = spare.engine
        if not (spare.fits(1, 0, 0, self.targets) and self._has_cache_room(spare)):
            return None
        for waiter in islice(self._candidates(engine, now), 2 * _HEADS):
            job, choice = waiter.job, self._picker.choose(waiter.job, now, given=engine)
            assert choice is not None
            tokens, new_tokens = choice.tokens + choice.other_tokens, self._new_tokens(job, choice)
            if spare.fits(job.sequences, tokens, new_tokens, self.targets) and (
                spare.keeps_sessions_cached(new_tokens, gpu_only=job.gpu_only)
            ):
                self.withdraw(job, now)
                return self._send(waiter, choice, now)
        return None

    def _has_cache_room(self, spare: Spare) -> bool:
        return spare.keeps_sessions_cached(int(self._output), gpu_only=True)

    def _candidates(self, engine: EngineState, now: float) -> Iterator[Waiter]:
        """Yield the jobs that the engine may take. The account that runs fewest goes first."""
        near = [self._lanes[home] for home in (engine.id, None) if home in self._lanes]
        lanes = near or islice(self._lanes.values(), 2 * _HEADS)
        queues = [(group, waiters) for lane in lanes for group, waiters in lane.items()]
        queues.sort(key=lambda it: self._rank(it[0]))
        ready = self._picker.ready
        for _, waiters in queues:
            for waiter in list(islice(waiters, _HEADS)):
                job = waiter.job
                # Away from its home, a job's prompt must be computed again. So it moves only once
                # it has waited for as long as that takes.
                moves = near or now - waiter.arrival >= waiter.seconds
                able = job.only is None or engine.id in job.only
                avoids = engine.id in job.avoid and not job.avoid >= ready.keys()
                if moves and able and not avoids:
                    yield waiter

    def _rank(self, group: _Group) -> tuple[float, bool]:
        """Within an account, flex requests go first unless more of them run than of its lines."""
        flex, lines = (self._running[_Group(group.account, batched)] for batched in (False, True))
        return (flex + lines) / self._shares[group.account].weight, group.batched != (flex > lines)

    def _new_tokens(self, job: Job, choice: Pick) -> int:
        output = min(self._output, job.max_output or inf) * job.sequences
        return choice.tokens + choice.other_tokens - choice.match.gpu + int(output)

    def _spare(self, engine: EngineState) -> Spare:
        if (spare := self._spares.get(engine)) is None:
            spare = self._spares[engine] = Spare(engine)
        return spare

    def _count_sessions(self, now: float) -> None:
        if now - self._counted_at < tuning.STOCK_S:
            return
        self._counted_at = now
        # A first turn may be all there is, as with most traffic that is not a conversation.
        least_turns = 1 if self._continued >= tuning.CONTINUED_SHARE else 2
        by_engine = defaultdict[tuple[str | None, bool], list[Session]](list)
        for session in self._sessions.active(now):
            by_engine[session.engine, session.turns >= least_turns].append(session)
        horizon = now - self._sessions.quiet_s
        for name, engine in self._picker.ready.items():
            self._spare(engine).count_sessions(
                by_engine[name, True], by_engine[name, False], horizon
            )

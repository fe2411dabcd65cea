"""What an engine can spare for background work, and which of that work must give way.

Online jobs are placed as if there were no background work. That holds up only because background
jobs leave headroom, are paced, and are stopped as soon as an online job needs their room.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from math import ceil, inf

from prefixgate.config.models import Targets
from prefixgate.routing import tuning
from prefixgate.routing.load import EngineState, RunningJob
from prefixgate.routing.sessions import Session


def _is_overdue(task: RunningJob, now: float) -> bool:
    late_s = tuning.OVERDUE * (task.prefilled_by - task.sent_at)
    return task.job.streamed and task.first_token_at is None and now > task.sent_at + late_s


class Spare:
    """One engine's room for background work."""

    def __init__(self, engine: EngineState) -> None:
        self.engine = engine
        self.check_at = inf  # The queue next checks at this time whether a job can go there.
        self.online_at = -inf  # This is when it was last sent an online job.
        self.warm_tokens = 0  # The sessions that may come back have this much in its cache.
        self.sessions = 0  # There are this many of them.
        self._paced_until = -inf  # Beside online jobs, no background job starts before this time.
        self._since = inf  # This is when the longest-silent warm session was last used.
        self._newer_tokens = 0  # Other prompts have put this much into the cache since.
        self._held: dict[RunningJob, int] = {}  # What each running job will have added to it.
        self._held_tokens = 0
        self._released: deque[tuple[float, int]] = deque()  # The same for those that have ended.
        self._yielding: dict[RunningJob, float] = {}  # When each was asked to stop.

    @property
    def has_lower_tier(self) -> bool:
        """Say whether a lower tier can keep all that background prompts push out of the GPU."""
        info = self.engine.info
        return max(info.host_tokens or 0, info.disk_tokens or 0) >= (info.cache_tokens or inf)

    def count_sessions(
        self, warm: Iterable[Session], others: Iterable[Session], horizon: float
    ) -> None:
        """Count its sessions anew. Those in `others` take room, but are unlikely to come back."""
        self.warm_tokens = self.sessions = shared = 0
        self._since = inf
        for session in warm:
            self.sessions += 1
            self.warm_tokens += max(0, session.tokens - session.shared_tokens)
            shared = max(shared, min(session.tokens, session.shared_tokens))
            if not session.running:
                self._since = min(self._since, session.last_at)
        self.warm_tokens += shared
        while self._released and self._released[0][0] < horizon:
            self._released.popleft()
        newer = [tokens for at, tokens in self._released if at >= self._since]
        newer += [max(0, s.tokens - s.shared_tokens) for s in others if s.last_at >= self._since]
        self._newer_tokens = sum(newer)

    def online_sent(
        self, task: RunningJob, session: Session | None, new_tokens: int, targets: Targets
    ) -> None:
        self.online_at = task.sent_at
        if session:  # Until the next count, this keeps a burst of sessions from going unseen.
            self.warm_tokens += new_tokens
            self.sessions += task.job.last_engine != self.engine.id
        if self.engine.in_flight > 1:
            self._pace(task, targets)

    def started(self, task: RunningJob, new_tokens: int, targets: Targets) -> None:
        """`new_tokens` includes the output that the job is expected to have."""
        self._held[task] = new_tokens
        self._held_tokens += new_tokens
        if self.engine.in_flight:
            self._pace(task, targets)

    def ended(self, task: RunningJob, now: float) -> None:
        self._yielding.pop(task, None)
        tokens = self._held.pop(task, 0)
        self._held_tokens -= tokens
        self._newer_tokens += tokens * (self._since < inf)
        if self._released and now <= self._released[-1][0]:
            at, earlier = self._released.pop()
            self._released.append((at, earlier + tokens))
        else:
            self._released.append((now + tuning.STOCK_S, tokens))

    def opens_at(self, threshold_s: float, now: float) -> float:
        """Return when any further background job may go, or infinity if only a reply can tell."""
        engine = self.engine
        if engine.queued or self._is_backed_up(now):
            return inf
        if now >= self.online_at + tuning.LIGHT_S and not engine.in_flight:
            return engine.free_at - max(threshold_s, tuning.BATCH_STEPS * engine.speed.fleet.step_s)
        opens_at = engine.free_at - engine.speed.fleet.step_s
        return max(opens_at, self._paced_until) if engine.in_flight else opens_at

    def fits(self, sequences: int, tokens: int, new_tokens: int, targets: Targets) -> bool:
        """Say whether a job leaves enough slots, memory and speed for online jobs."""
        engine = self.engine
        if not (engine.background or engine.running):
            return True
        if engine.running + engine.background_sequences + sequences > self._usable_slots():
            return False
        capacity = engine.info.cache_tokens or inf
        used = engine.used_tokens + new_tokens + self._growth()
        if used > capacity * (1 - tuning.HEADROOM):
            return False
        step_s = self._step_s(engine.background_tokens + tokens)
        return not engine.in_flight or step_s <= tuning.DECODE_SHARE * self._token_s(targets)

    def keeps_sessions_cached(self, new_tokens: int, *, gpu_only: bool) -> bool:
        """Say whether the sessions here would outlast a job, in a cache that evicts the oldest."""
        if not self.warm_tokens or (gpu_only and self.has_lower_tier):
            return True
        tokens = self.warm_tokens + self._newer_tokens + self._held_tokens + new_tokens
        return tokens <= (self.engine.info.cache_tokens or inf) * tuning.SESSION_FILL

    def victims(self, targets: Targets, now: float) -> Iterator[RunningJob]:
        """Yield the jobs that must stop for the online jobs here, and count them as stopped."""
        engine = self.engine
        # A job that still runs after `YIELD_S` is one that cannot be resumed, so it counts again.
        leaving = [task for task, at in self._yielding.items() if now < at + tuning.YIELD_S]
        sequences = engine.background_sequences - sum(task.job.sequences for task in leaving)
        tokens = engine.background_tokens - sum(task.tokens for task in leaving)
        excess_tokens = engine.used_tokens - (engine.info.cache_tokens or inf) * tuning.FULLEST
        excess_tokens -= engine.background_tokens - tokens
        soon = now + tuning.YIELD_STEPS * engine.speed.fleet.step_s
        limit = engine.slots.proven
        for task in list(reversed(engine.background)):  # The newest has least to lose.
            if task in self._yielding:
                continue
            if _is_overdue(task, now):
                # It waits in the engine, so the slots are full although their number is unknown.
                limit = min(limit, engine.running + sequences - task.job.sequences - 1)
            elif not (
                (task.first_token_at is None and task.prefilled_by - tuning.JITTER_S > soon)
                or engine.running + sequences > limit
                or excess_tokens > 0
                or (tokens and self._step_s(tokens) > self._token_s(targets))
            ):
                return
            self._yielding[task] = now
            sequences -= task.job.sequences
            tokens -= task.tokens
            excess_tokens -= task.tokens
            yield task

    def _pace(self, task: RunningJob, targets: Targets) -> None:
        """Any prefill stalls the online replies, so they get the time to make up for it."""
        engine, now = self.engine, task.sent_at
        step_s = self._step_s(engine.background_tokens)
        share = max(1 - step_s / self._token_s(targets), tuning.LEAST_PREFILL_SHARE)
        until = max(self._paced_until, now) + task.work * engine.speed.prefill_s / share
        self._paced_until = min(until, max(now, engine.free_at) + engine.reply_s)

    def _is_backed_up(self, now: float) -> bool:
        """A first token that is overdue shows that jobs wait in the engine, out of our reach."""
        newest = list(islice(reversed(self.engine.background), tuning.OVERDUE_JOBS))
        return len(newest) == tuning.OVERDUE_JOBS and all(_is_overdue(it, now) for it in newest)

    def _usable_slots(self) -> float:
        slots = self.engine.slots
        limit = slots.proven if slots.proven < inf else slots.tried
        limit = tuning.SLOTS_TRIED if limit == inf else limit
        return max(1, limit - ceil(limit * tuning.HEADROOM))

    def _growth(self) -> float:
        """The running jobs are expected to add this many tokens before they end."""
        return len(self._held) * self.engine.speed.fleet.output / 2

    def _step_s(self, background_tokens: int) -> float:
        return self.engine.speed.step_s(self.engine.kv_tokens + background_tokens)

    def _token_s(self, targets: Targets) -> float:
        """The time for each token of an online reply that background work may bring about."""
        return max(tuning.TARGET_SHARE * targets.per_token_s, tuning.SLOWDOWN * self._step_s(0))

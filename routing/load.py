"""The work in progress on one replica."""

from collections import OrderedDict
from math import inf

from msgspec import Struct

from prefixgate.routing.messages import BlocksStored, EngineLoad, Outcome, ReplicaInfo
from prefixgate.routing.outside import OutsidePrefill
from prefixgate.routing.speed import FleetSpeed, Speed

_GAUGES_STALE_S = 10.0
_EVENTS_LATE_S = 5.0  # Events of our own requests have all come by this long after the last.
_MOST_RESTS = 3  # For replies to others, of which there may be no end.
_REST_SHARE, _REST_FROM_STEPS, _REST_STEPS = 0.3, 10, 48


class Task(Struct, eq=False):
    """One lease, as load."""

    sequences: int
    tokens: int  # Held in the KV cache while it runs.
    work: float
    sent_at: float
    work_before: float = 0  # The replica's total of work done when it was sent,
    work_through: float = 0  # and the total at which its own prefill ends.
    context_before: float = 0
    first_token_at: float | None = None
    output: int = 0


class ReplicaLoad:
    def __init__(self, info: ReplicaInfo, fleet: FleetSpeed) -> None:
        self.info = info
        self.id = info.id
        self.speed = Speed(fleet)
        self.outside = OutsidePrefill()
        self.in_flight = 0
        self.running = 0  # Sequences, with those that bypassed the gateway.
        self.kv_tokens = 0
        self.free_at = 0.0  # When the prefill sent so far should be over. It drains by the clock.
        self.last_sent = 0  # These two count the scheduler's dispatches.
        self.last_placed = 0
        self._works = fleet.works
        self._work_sent = 0.0
        self._finished_at = -inf
        self._unannounced = 0.0  # Of the prefill that we sent, what events have yet to show.
        self._newest: Task | None = None  # The last one sent, while it runs.
        self._prefilling: OrderedDict[Task, None] = OrderedDict()
        self._context = 0.0  # The integral of `kv_tokens` over time,
        self._context_at = 0.0  # up to here.
        self._gauges_at = 0.0
        self._usage = 0.0
        self._outside = self._outside_tokens = self._surplus = 0
        self._peak = 0  # The most sequences of ours since the gauges were last read.

    @property
    def address(self) -> bytes:
        return (self.info.url or self.id).encode()

    @property
    def has_outside_load(self) -> bool:
        return self._outside > 0

    @property
    def is_prefilling(self) -> bool:
        return bool(self._prefilling)

    @property
    def prefilling_work(self) -> float:
        """From the first task that has shown no token yet, to the last."""
        first = next(iter(self._prefilling), None)
        return self._work_sent - first.work_through + first.work if first else 0.0

    def is_left_alone(self, now: float) -> bool:
        """Whether nothing that it does now can be this gateway's doing."""
        return not self.in_flight and now > self._finished_at + _EVENTS_LATE_S

    def is_full(self, tokens: int) -> bool:
        """Whether running requests leave no room for `tokens` more."""
        capacity = self.info.cache_tokens
        if not capacity or not self.in_flight or self.kv_tokens + tokens <= capacity:
            return False
        # Our sum counts a shared prefix once for each request; the engine's gauge does not.
        return self._usage * capacity + tokens > capacity * 0.5

    def rested_at(self, seconds: float, arrival: float = -inf) -> float:
        """When a prefill of `seconds`, which has waited since `arrival`, may follow the last one.

        A short reply that has only just begun would sit out all of it, so it is first given some
        steps in which to finish.
        """
        step = self.speed.step_s(self.kv_tokens)
        if seconds < _REST_FROM_STEPS * step:
            return -inf
        rest_s = min(_REST_SHARE * seconds, _REST_STEPS * step)
        began_at = self.outside.reply_began_at if self._outside else -inf
        theirs = min(began_at, arrival + _MOST_RESTS * rest_s)
        return (max(self.free_at, theirs) if self._newest else theirs) + rest_s

    def start(self, task: Task, now: float) -> None:
        self._newest = task
        self._works.append(task.work)
        task.work_before = self._work_done(now)
        self._work_sent += task.work
        self._unannounced = task.work + (self._unannounced if self._prefilling else 0)
        task.work_through = self._work_sent
        self.free_at = max(self.free_at, now) + task.work * self.speed.prefill_s
        self._prefilling[task] = None
        self.in_flight += 1
        self.running += task.sequences
        self._peak = max(self._peak, self.running - self._outside)
        self._hold(task.tokens, now)
        task.context_before = self._context

    def first_token(self, task: Task, now: float) -> None:
        task.first_token_at = now
        self._learn_prefill(task, now - task.sent_at)
        if task in self._prefilling:
            # Engines prefill in order, so all that is left is what was sent after this task.
            while self._prefilling.popitem(last=False)[0] is not task:
                pass
            self.free_at = now + (self._work_sent - task.work_through) * self.speed.prefill_s
        self._hold(0, now)
        task.work_before, task.context_before = task.work_through, self._context

    def grow(self, task: Task, output: int, now: float) -> None:
        more, task.output = output - task.output, output
        task.tokens += more
        self._hold(more, now)

    def finish(self, task: Task, outcome: Outcome, now: float) -> None:
        if task is self._newest:
            self._newest = None
        self._hold(-task.tokens, now)
        self._finished_at = now
        self.in_flight -= 1
        self.running -= task.sequences
        if outcome.completed and task.sequences == 1:
            self._learn(task, outcome, now)
        if task in self._prefilling:
            del self._prefilling[task]
            left = self._work_sent - task.work_through
            if outcome.completed:
                self.free_at = min(self.free_at, now + left * self.speed.prefill_s)
            elif (undone := min(task.work, task.work_through - self._work_done(now))) > 0:
                self.free_at -= undone * self.speed.prefill_s
        if not self._prefilling:
            self.free_at = min(self.free_at, now)

    def report(self, load: EngineLoad, now: float, shared: bool) -> None:
        """Counts as outside load only what two readings in a row show beyond our own requests.

        On a replica that is known to be `shared`, one reading is believed.
        """
        surplus = max(0, load.running + load.waiting - self._peak)
        outside, self._surplus = min(surplus, self._surplus), surplus
        if shared and surplus:
            outside = load.running + load.waiting - (self.running - self._outside)
        if shared and outside > self._outside:  # At some time since the last reading.
            began_at = (now + self._gauges_at) / 2
            self.outside.reply_began_at = max(self.outside.reply_began_at, began_at)
        self.outside.waiting = min(load.waiting, outside)
        ours = self.kv_tokens - self._outside_tokens
        used = int(load.kv_usage * (self.info.cache_tokens or 0))
        self._set_outside(outside, max(0, used - ours) if outside else 0, now)
        self._peak = self.running - self._outside
        self._usage, self._gauges_at = load.kv_usage, now
        self.outside.expire(now)
        if not (load.running or load.waiting):  # It was cancelled, or ended with a full step.
            self.outside.end(now)

    def stored(self, events: list[BlocksStored], now: float) -> None:
        """Events show outside prefill sooner than gauges."""
        if not (tokens := sum([len(event.token_ids) for event in events])):
            return
        ours = min(tokens, self._unannounced) if self._prefilling else 0
        self._unannounced -= ours
        theirs = self.outside.stepped(events, ours, self._works, self.speed.prefill_s, now)
        if self._outside and theirs:
            self._set_outside(self._outside, self._outside_tokens + theirs, now)

    def outside_work(self, now: float) -> float:
        return self.outside.work(self._works, self.speed.prefill_s, now)

    def expire_gauges(self, now: float) -> None:
        if self._outside and now - self._gauges_at > _GAUGES_STALE_S:
            self._set_outside(0, 0, now)

    def _set_outside(self, sequences: int, tokens: int, now: float) -> None:
        self.running += sequences - self._outside
        self._hold(tokens - self._outside_tokens, now)
        self._outside, self._outside_tokens = sequences, tokens

    def pending_work(self, now: float) -> float:
        return (self.free_at - now) / self.speed.prefill_s if self.free_at > now else 0.0

    def _work_done(self, now: float) -> float:
        return self._work_sent - self.pending_work(now)

    def _hold(self, tokens: int, now: float) -> None:
        self._context += self.kv_tokens * (now - self._context_at)
        self._context_at = now
        self.kv_tokens += tokens

    def _learn_prefill(self, task: Task, seconds: float) -> None:
        self.speed.observe(seconds, 1, task.work_through - task.work_before, 1, self.kv_tokens)

    def _learn(self, task: Task, outcome: Outcome, now: float) -> None:
        """A reply's time is its own steps, and every prefill that ran meanwhile."""
        since = task.sent_at if task.first_token_at is None else task.first_token_at
        steps = outcome.output_tokens or 0
        if now <= since or not steps:
            return
        context = (self._context - task.context_before) / (now - since)
        later_work = max(0.0, self._work_done(now) - task.work_through)
        if task.first_token_at is not None:
            decode_s = now - since
        elif outcome.engine_first_token_s is not None:
            self._learn_prefill(task, (outcome.engine_queue_s or 0) + outcome.engine_first_token_s)
            decode_s = (outcome.engine_per_token_s or 0) * (steps - 1)
        else:
            work = task.work_through - task.work_before + later_work
            self.speed.observe(now - since, 1, work, steps, context)
            return
        if steps > 1:
            self.speed.observe(decode_s, 0, later_work, steps - 1, context)

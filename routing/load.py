"""Tracks the work in progress on one engine: its sequences, its memory and its pending prefill.

Pending prefill is one time, `free_at`. Sending a job moves it on by the job's expected prefill, and
first tokens, replies and the engine's gauges correct it.
"""

from collections import OrderedDict
from itertools import islice
from math import inf

from msgspec import Struct

from prefixgate.routing import tuning
from prefixgate.routing.messages import EngineLoad, Job, Outcome, ReplicaInfo
from prefixgate.routing.speed import FleetSpeed, Speed


class Slots:
    """How many sequences an engine runs at once.

    No gauge states that limit. Unless `--max-num-seqs` is known, it is learned from a queue in the
    engine that neither memory nor prefill explains. Without it a backlog would wait in the engine,
    where priorities and fair shares do not count.
    """

    def __init__(self, known: int | None) -> None:
        self.limit: float = known or inf  # No more sequences than this are sent there.
        # Until the limit is known, jobs with a key are held to twice what the engine has been seen
        # to run. A first flood would otherwise be inside the engine before the limit showed.
        self.tried: float = inf
        self._known = known
        self._learned = self._most = self._stuck_at = 0
        self._retest_at = inf

    @property
    def proven(self) -> float:
        """The limit, without the one more sequence by which it is sometimes tested."""
        return self.limit if self._known or self.limit == inf else self._learned

    def report(self, load: EngineLoad, sent: int, prefilling: bool, now: float) -> None:
        """Learn from the gauges. `sent` is the most sequences of ours since the last reading."""
        if self._known:
            return
        self._most = max(self._most, load.running)
        tried = tuning.SLOTS_TRIED if self.tried == inf else self.tried
        self.tried = max(tried, 2 * (load.running if load.waiting else sent))
        stuck = load.waiting and load.kv_usage < tuning.ROOMY and not prefilling
        before, self._stuck_at = self._stuck_at, load.running if stuck else 0
        if self._stuck_at == before == self._most > 0:
            self.limit = self._learned = load.running
            if not now < self._retest_at < inf:
                self._retest_at = now + tuning.SLOTS_RETEST_S
        elif load.running > self._learned:
            self.limit = self._retest_at = inf
        # Something else may have caused the queue, and a wrong limit would cap the engine for good.
        # One more sequence will tell.
        elif now >= self._retest_at:
            self.limit = self._learned + 1

    def streaming(self, sequences: int) -> None:
        """Raise `tried` on first tokens, so that a burst on an idle fleet waits for no gauges."""
        if 2 * sequences > self.tried:
            self.tried = 2 * sequences


class ResidentAdapters:
    """The adapters that an engine has in memory. vLLM keeps those that were used last."""

    def __init__(self, slots: int | None) -> None:
        self._slots = slots or tuning.ADAPTER_SLOTS
        self._names: dict[str, None] = {}  # The least recently used comes first.

    def __contains__(self, adapter: str) -> bool:
        return adapter in self._names

    def load_s(self, adapter: str) -> float:
        """Return the cost of loading it, which rises as slots fill so that adapters spread."""
        if adapter in self._names:
            return 0.0
        return tuning.ADAPTER_S * (1 + (len(self._names) / self._slots) ** 2)

    def use(self, adapter: str) -> None:
        self._names.pop(adapter, None)
        self._names[adapter] = None
        if len(self._names) > self._slots:
            del self._names[next(iter(self._names))]


class RunningJob(Struct, eq=False):
    """The load that one lease puts on its engine."""

    job: Job
    tokens: int  # It holds this many in the KV cache while it runs.
    work: float
    sent_at: float
    host: float = 0  # It loads this many tokens from host memory, and `disk` from the disk.
    disk: float = 0
    pulled: int = 0  # These tokens come from a prefill engine, and cost this one no prefill.
    timed: bool = True  # Its times are worth learning from.
    prefilled_by: float = inf  # Its prefill is expected to be over by then.
    work_before: float = 0  # The engine had done this much work in all when it was sent.
    work_through: float = 0  # Its own prefill ends when the engine has done this much.
    context_before: float = 0
    first_token_at: float | None = None
    output: int = 0


class EngineState:
    """What the scheduler believes about one engine's load."""

    def __init__(self, info: ReplicaInfo, fleet: FleetSpeed) -> None:
        self.info = info
        self.id = info.id
        self.speed = Speed(fleet)
        self.slots = Slots(info.slots)
        self.adapters = ResidentAdapters(info.adapter_slots)
        # These three sum up the jobs that wait for it in the gateway.
        self.queued = self.queued_tokens = 0
        self.queued_work = 0.0
        self.check_at = inf  # One of those jobs may next be able to go then.
        self.in_flight = 0
        self.pulling = 0  # This many of those may still have their prompts with a prefill engine.
        self.running = 0  # It counts sequences, including those that bypassed the gateway.
        self.kv_tokens = 0
        self.waiting = 0  # Its own gauge showed this many requests in its queue.
        # Background jobs count in none of the above, so online jobs are placed as if they had gone.
        self.background: dict[RunningJob, None] = {}
        self.background_sequences = self.background_tokens = 0
        self.free_at = 0.0  # The prefill that was sent so far should be over by then.
        self.loaded_at = 0.0  # Its loads from lower tiers should be over by then.
        self.last_sent = 0  # These two count the scheduler's dispatches.
        self.last_placed = 0
        self._works = fleet.works
        self._work_sent = 0.0
        self.newest: RunningJob | None = None  # This is the job that was sent last, while it runs.
        self._prefilling: OrderedDict[RunningJob, None] = OrderedDict()
        self._context = 0.0  # This is the integral of `kv_tokens` over time, up to `_context_at`.
        self._context_at = 0.0
        self._gauges_at = 0.0
        self._usage = 0.0  # Its own gauge showed this share of its cache in use.
        self._unread = 0  # This many new tokens were sent since that reading.
        self.outside = 0  # This many sequences bypassed the gateway.
        self.outside_since = inf  # There have been some ever since then.
        self._outside_tokens = self._surplus = 0
        self._peak = 0  # This is the most sequences of ours since the gauges were last read.

    def room_s(self, tokens: int) -> float:
        """Return the seconds until running requests leave room for `tokens` more."""
        capacity = self.info.cache_tokens
        if not capacity or not self.in_flight or self.kv_tokens + tokens <= capacity:
            return 0
        # Our sum counts a shared prefix once for each request; the engine's gauge does not.
        used = self._usage * capacity + tokens
        if used <= capacity * tuning.FULL and used + self._unread <= capacity:
            return 0
        return (self.kv_tokens + tokens - capacity) / (self.kv_tokens or 1) * self.reply_s

    @property
    def used_tokens(self) -> float:
        """What all running jobs hold: their sum, unless the gauge shows that they share some."""
        gauged = self._usage * (self.info.cache_tokens or 0) + self._unread
        return min(self.kv_tokens + self.background_tokens, gauged)

    @property
    def _ours(self) -> int:
        """The sequences that came through the gateway."""
        return self.running + self.background_sequences - self.outside

    @property
    def reply_s(self) -> float:
        """The seconds that a reply of the usual length takes under the present load."""
        fleet = self.speed.fleet
        return fleet.output * (fleet.step_s + fleet.costs[2] * self.kv_tokens)

    def start(self, task: RunningJob, new_tokens: int, now: float) -> None:
        """Add a job, of whose tokens `new_tokens` are not in the GPU's cache yet."""
        self._unread += new_tokens
        self.newest = task
        task.work_before = self._work_done(now)
        self._work_sent += task.work
        task.work_through = self._work_sent
        prefill_s, begins_at = task.work * self.speed.prefill_s, now
        if load_s := self.speed.load_s(task.host, task.disk):
            begins_at = self.loaded_at = max(self.loaded_at, now) + load_s
            turns = (begins_at - now) / load_s  # Its time will include the loads before it.
            task.host, task.disk = task.host * turns, task.disk * turns
        self.free_at = max(self.free_at, now) + prefill_s
        task.prefilled_by = max(self.free_at, begins_at + prefill_s) + tuning.JITTER_S
        if task.pulled:
            self.pulling += 1
            task.prefilled_by = inf
        else:
            self._prefilling[task] = None
        if task.job.background:
            self.background[task] = None
            self.background_sequences += task.job.sequences
        else:
            self._works.append(task.work)
            self.in_flight += 1
            self.running += task.job.sequences
        self._peak = max(self._peak, self._ours)
        self._hold(task.tokens, now, task.job.background)
        task.context_before = self._context

    def first_token(self, task: RunningJob, now: float) -> None:
        task.first_token_at = now
        if task.pulled:
            self.pulling -= 1
            task.work_through = self._work_done(now)
        elif task.timed:
            self._learn_prefill(task, now - task.sent_at, requests=1)
        if task in self._prefilling:
            # Engines prefill in order, so all that is left is what was sent after this task. This
            # frees an engine that was quicker than expected for the jobs that wait.
            while self._prefilling.popitem(last=False)[0] is not task:
                pass
            self.free_at = now + (self._work_sent - task.work_through) * self.speed.prefill_s
        jobs = self.in_flight + len(self.background)
        self.slots.streaming(jobs - len(self._prefilling) - self.pulling)
        self._hold(0, now)
        task.work_before, task.context_before = task.work_through, self._context

    def grow(self, task: RunningJob, output: int, now: float) -> None:
        more, task.output = output - task.output, output
        task.tokens += more
        self._hold(more, now, task.job.background)

    def finish(self, task: RunningJob, outcome: Outcome, now: float) -> None:
        if task is self.newest:
            self.newest = None
        self._hold(-task.tokens, now, task.job.background)
        if task.job.background:
            del self.background[task]
            self.background_sequences -= task.job.sequences
        else:
            self.in_flight -= 1
            self.running -= task.job.sequences
        if task.pulled and task.first_token_at is None:
            self.pulling -= 1
        elif outcome.completed and task.job.sequences == 1 and task.timed:
            self._learn(task, outcome, now)
        if task in self._prefilling:
            del self._prefilling[task]
            left = self._work_sent - task.work_through
            # A reply that was not streamed is the first sign that its prefill is over. A cancelled
            # request gives back the rest of its own, or jobs would wait for an idle engine.
            if outcome.completed:
                self.free_at = min(self.free_at, now + left * self.speed.prefill_s)
            elif (undone := min(task.work, task.work_through - self._work_done(now))) > 0:
                self.free_at -= undone * self.speed.prefill_s

    def report(self, load: EngineLoad, now: float) -> None:
        """Read the gauges. Load counts as outside only if two readings in a row show it."""
        self.slots.report(load, self._peak, self.free_at > now, now)
        self.waiting = load.waiting
        self._catch_up(load.waiting, now)
        surplus = max(0, load.running + load.waiting - self._peak)
        outside, self._surplus = min(surplus, self._surplus), surplus
        ours = self.kv_tokens + self.background_tokens - self._outside_tokens
        used = int(load.kv_usage * (self.info.cache_tokens or 0))
        self._set_outside(outside, max(0, used - ours) if outside else 0, now)
        self._peak = self._ours
        self._usage, self._unread, self._gauges_at = load.kv_usage, 0, now

    def expire_gauges(self, now: float) -> None:
        if self.outside and now - self._gauges_at > tuning.GAUGES_STALE_S:
            self._set_outside(0, 0, now)

    def _catch_up(self, waiting: int, now: float) -> None:
        """Count the prefills that the gauges still show waiting as pending.

        Replies that are not streamed show no first token, so `free_at` can run ahead of the engine.
        Without this, recorded agents lose about a point of their share in time.
        """
        newest = list(islice(reversed(self._prefilling), max(0, waiting - self.outside)))
        if not all(task.job.streamed for task in newest):
            work = sum(task.work for task in newest)
            self.free_at = max(self.free_at, now + work * self.speed.prefill_s)

    def _set_outside(self, sequences: int, tokens: int, now: float) -> None:
        self.running += sequences - self.outside
        self._hold(tokens - self._outside_tokens, now)
        self.outside, self._outside_tokens = sequences, tokens
        self.outside_since = min(self.outside_since, now) if sequences else inf

    def pending_work(self, now: float) -> float:
        return (self.free_at - now) / self.speed.prefill_s if self.free_at > now else 0.0

    def _work_done(self, now: float) -> float:
        return self._work_sent - self.pending_work(now)

    def _hold(self, tokens: int, now: float, background: bool = False) -> None:
        self._context += (self.kv_tokens + self.background_tokens) * (now - self._context_at)
        self._context_at = now
        if background:
            self.background_tokens += tokens
        else:
            self.kv_tokens += tokens

    def _learn_prefill(self, task: RunningJob, seconds: float, requests: int) -> None:
        work = task.work_through - task.work_before
        context = self.kv_tokens + self.background_tokens
        self.speed.observe(seconds, requests, work, 1, context, (task.host, task.disk))

    def _learn(self, task: RunningJob, outcome: Outcome, now: float) -> None:
        """Learn speeds from a reply, whose time is its own steps and every prefill meanwhile.

        Only a first token that we see teaches a request's fixed cost. Otherwise that cost would
        take the blame for a backlog, prefill would seem faster, and the backlog would grow without
        end.
        """
        since = task.sent_at if task.first_token_at is None else task.first_token_at
        steps = outcome.output_tokens or 0
        if now <= since or not steps:
            return
        context = (self._context - task.context_before) / (now - since)
        later_work = max(0.0, self._work_done(now) - task.work_through)
        queue_s, prefill_s = outcome.engine_queue_s or 0, outcome.engine_first_token_s
        unqueued = queue_s <= tuning.UNQUEUED * task.work * self.speed.prefill_s
        if task.first_token_at is not None:
            decode_s = now - since
        elif prefill_s is not None and unqueued:
            self._learn_prefill(task, queue_s + prefill_s, requests=0)
            decode_s = (outcome.engine_per_token_s or 0) * (steps - 1)
        else:
            # Behind a backlog that we may have missed, only the sum of the work is known.
            work = task.work_through - task.work_before + later_work
            self.speed.observe(now - since, 0, work, steps, context, (task.host, task.disk))
            return
        if steps > 1:
            self.speed.observe(decode_s, 0, later_work, steps - 1, context)

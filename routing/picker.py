"""Describes the replicas to the policy, and picks the one with the lowest cost."""

import logging
from collections import OrderedDict
from collections.abc import Callable
from math import isfinite
from operator import attrgetter
from typing import Any

from msgspec import Struct

from prefixgate.config.errors import SettingsError
from prefixgate.config.routing import RoutingSettings
from prefixgate.routing import tuning
from prefixgate.routing.fair_queue import Waiter
from prefixgate.routing.index.prefix_index import PrefixIndex
from prefixgate.routing.index.prompts import CachedPrompt, HotPrefixes, fork_of
from prefixgate.routing.index.tiers import Match
from prefixgate.routing.index.tree import Path
from prefixgate.routing.load import ReplicaLoad
from prefixgate.routing.messages import Job, Lease, Outcome
from prefixgate.routing.policies import BUILT_IN, Candidate, Request, load_policy
from prefixgate.routing.speed import FleetSpeed, prefill_work

_log = logging.getLogger(__name__)

_SHORTLIST = 8  # In a larger fleet the built-in policies score only the likely winners.
_SHOWN = 3  # Candidates in a decision, besides the best cached.
_MAX_HINTS = 65536
_FAULT = 1e9  # The cost where the policy gave none.

_RUNNING, _QUEUED = attrgetter("running"), attrgetter("queued_work")
_FREE_AT = attrgetter("free_at")
_WORK, _TOKENS = attrgetter("work"), attrgetter("tokens")
_RANK, _CACHED = attrgetter("score", "turn"), attrgetter("match.tokens")

Before = Callable[[ReplicaLoad], list[Waiter]]  # The jobs that would go first, if not all do.


class Score(Struct, gc=False, eq=False):
    score: float
    turn: int  # Breaks ties.
    replica: ReplicaLoad
    match: Match
    terms: dict[str, float]
    error: str | None = None


class Pick(Struct):
    replica: ReplicaLoad
    match: Match
    tokens: int  # Of the first prompt,
    other_tokens: int  # and of the rest.
    work: float
    decode_s: float
    fork: bytes | None  # The key after which the prompt parts from those before it.
    mostly_new: bool
    policy: str
    quotes: list[Score]  # Best first.
    path: Path[CachedPrompt]  # Good until the index next changes.
    weighed: dict[str, float] | None = None  # What it costs with a prefill replica, and without.
    pulled: int = 0  # The tokens that would come from one, if it is to be used.

    def lease(self, job: Job, label: str = "") -> Lease:
        shown, match = self.quotes[:_SHOWN], self.match
        if (best := max(self.quotes, key=_CACHED)) not in shown:
            shown.append(best)
        candidates = list(map(_explain, shown))
        decision: dict[str, Any] = {"policy": self.policy, "candidates": candidates}
        if self.weighed:
            decision["prefill"] = self.weighed
        tiers = {"gpu": match.gpu, "host": match.host, "disk": match.disk}
        share = match.tokens / max(1, self.tokens)
        split = self.pulled > 0
        return Lease(job, self.replica.id, match.tokens, share, decision, label, tiers, split)


class Picker:
    def __init__(self, settings: RoutingSettings, index: PrefixIndex) -> None:
        self.index = index
        self.fleet = FleetSpeed()
        self.ready: dict[str, ReplicaLoad] = {}  # The one that has waited longest for a job first.
        self.weigh_split: Callable[[Job, Pick, float], None] | None = None
        self._hot_prefixes = HotPrefixes()
        self._hints: OrderedDict[int, str] = OrderedDict()
        self._dispatches = self._replies = 0
        self.configure(settings)

    def configure(self, settings: RoutingSettings) -> None:
        policy = load_policy(settings.policy)
        try:
            self._policy = policy(settings)
        except Exception as error:  # The operator's code may raise anything.
            raise SettingsError(
                f"routing.policy: `{settings.policy}` could not start: {error!r}"
            ) from error
        self._name, self._has_failed = settings.policy, False

    def take_policy(self, other: "Picker") -> None:
        self._policy, self._name, self._has_failed = other._policy, other._name, False

    def choose(
        self, job: Job, now: float, before: Before | None = None, given: ReplicaLoad | None = None
    ) -> Pick | None:
        """Changes nothing. With a `given` replica there is no other to choose."""
        replicas = {given.id: given} if given else self._eligible(job)
        if not replicas:
            return None
        sizes, prefix, caches = self.index.sizes, job.prefix, self.index.registry.caches
        path = self.index.registry.tree.walk(prefix.keys)
        tokens = sizes.prompt_tokens(prefix, path)
        hinted = None if job.hint is None else self._hints.get(job.hint)
        if len(replicas) > _SHORTLIST and self._name in BUILT_IN and not job.adapter:
            replicas = _shortlist(replicas, path, hinted, before is not None, now)
        reuse = sizes.output_reuse
        matches = [caches[name].match(prefix, path, tokens, reuse, now) for name in replicas]
        best = max([match.tokens for match in matches])
        fork, mostly_new = fork_of(prefix, path), 2 * best < tokens
        hot = fork is not None and self._hot_prefixes.wants_copy(
            fork, best, mostly_new, len(self.ready.keys() & path[-1][0].holders), len(self.ready)
        )
        output = min(self.fleet.output, job.max_output or self.fleet.output) * job.sequences
        request = Request(tokens, best if hot else 0, output, job.priority, *self.fleet.costs)
        spare = not all(replica.running or replica.queued for replica in replicas.values())
        quotes = [
            self._quote(request, replica, match, before, hinted, job.adapter, spare, now)
            for replica, match in zip(replicas.values(), matches, strict=True)
        ]
        quotes.sort(key=_RANK)
        replica, match = quotes[0].replica, quotes[0].match
        work, others = prefill_work(tokens, match.tokens), 0
        if job.other_size:
            others, prompts = (
                int(job.other_size * sizes.per_unit(prefix)),
                max(1, job.sequences - 1),
            )
            work += prompts * prefill_work(others // prompts, 0)
        choice = Pick(
            replica,
            match,
            tokens,
            others,
            work,
            output * tokens * request.context_s,
            fork,
            mostly_new,
            self._name,
            quotes,
            path,
        )
        if job.prefillers and self.weigh_split and not given:
            self.weigh_split(job, choice, now)
        return choice

    def commit(self, job: Job, choice: Pick) -> None:
        replica, quotes = choice.replica, choice.quotes
        self._dispatches += 1
        replica.last_sent = self._dispatches
        if job.adapter:
            replica.adapters.use(job.adapter)
        if self.ready.pop(replica.id, None):
            self.ready[replica.id] = replica
        new = choice.fork is not None or not choice.path  # It continues no earlier prompt.
        if (new and choice.mostly_new) or (len(quotes) > 1 and quotes[0].score == quotes[1].score):
            replica.last_placed = self._dispatches
        if new:
            self._hot_prefixes.record(choice.fork, choice.mostly_new, max(1, len(self.ready)))
        if job.hint is not None:
            self._hints[job.hint] = replica.id
            self._hints.move_to_end(job.hint)
            if len(self._hints) > _MAX_HINTS:
                self._hints.popitem(last=False)

    def learn(self, job: Job, outcome: Outcome) -> None:
        if outcome.completed and outcome.output_tokens:
            self._replies += 1
            mean = outcome.output_tokens / max(1, job.sequences)
            self.fleet.output += max(0.02, 1 / (self._replies + 1)) * (mean - self.fleet.output)

    def _eligible(self, job: Job) -> dict[str, ReplicaLoad]:
        replicas = self.ready
        if job.only is not None:
            replicas = {name: each for name, each in replicas.items() if name in job.only}
        if job.avoid:
            return {
                name: each for name, each in replicas.items() if name not in job.avoid
            } or replicas
        return replicas

    def _quote(
        self,
        request: Request,
        replica: ReplicaLoad,
        match: Match,
        before: Before | None,
        hinted: str | None,
        adapter: str | None,
        spare: bool,
        now: float,
    ) -> Score:
        """`spare`: one of the job's candidates has nothing to do."""
        if replica.outside:
            replica.expire_gauges(now)
        slowness = replica.speed.slowness
        if slowness > 1 and self._dispatches - replica.last_sent > tuning.RETRY_SLOW * len(
            self.ready
        ):
            slowness = 1.0
        jobs, work, tokens = replica.queued, replica.queued_work, replica.queued_tokens
        if jobs and before is not None:
            jobs = len(first := before(replica))
            work, tokens = sum(map(_WORK, first)), sum(map(_TOKENS, first))
        if replica.free_at > now:
            work += replica.pending_work(now)
        room_s, slot_s = replica.room_s(tokens + request.prompt_tokens), 0.0
        if (lacking := replica.running + jobs + 1 - replica.slots.limit) > 0:
            slot_s = lacking / replica.slots.limit * replica.reply_s
        cache = self.index.registry.caches[replica.id]
        candidate = Candidate(
            replica.id,
            match.gpu,
            replica.in_flight,
            replica.running,
            replica.kv_tokens,
            # At the fleet's speed, so that noise in the replica's own does not upset the choice.
            work * request.prefill_s * slowness,
            slowness,
            cache.eviction_age(request.prompt_tokens - match.gpu - match.host, now),
            replica.last_sent,
            replica.id == hinted,
            match.host,
            match.disk,
            replica.loaded_at - now if replica.loaded_at > now else 0,
            max(room_s, slot_s),
            replica.adapters.load_s(adapter) if adapter else 0,
            slot_s if spare else 0,
        )
        try:
            terms = self._policy.costs(request, candidate)
            if not isfinite(score := sum(terms.values())):
                raise ValueError(f"the costs add up to {score}")
        except Exception as fault:  # noqa: BLE001  A faulty policy must not fail requests.
            if not self._has_failed:
                self._has_failed = True
                _log.warning("The policy %s failed, so load decides: %r", self._name, fault)
            score = _FAULT + replica.running
            return Score(score, replica.last_placed, replica, match, {}, repr(fault))
        return Score(score, replica.last_placed, replica, match, terms)


def _shortlist(
    replicas: dict[str, ReplicaLoad],
    path: Path[CachedPrompt],
    hinted: str | None,
    overtakes: bool,
    now: float,
) -> dict[str, ReplicaLoad]:
    """The deepest holders, the least loaded, and the one that has gone longest without a job."""
    by_load = sorted(replicas.values(), key=_RUNNING)
    chosen = [next(iter(replicas.values())), *by_load[:2]]
    # Few sequences may hide a long prefill.
    if free := [r for r in by_load if r.free_at <= now and (overtakes or not r.queued)]:
        chosen += free[:2]
    else:
        chosen.append(min(by_load, key=_FREE_AT if overtakes else _QUEUED))
    for node, _ in path[:-4:-1]:
        if len(holders := node.holders) > 6:
            chosen += [r for r in by_load if r.id in holders][:2]
        else:
            owners = {run.value.replica for run in holders.values()}
            chosen += [replicas[name] for name in sorted(owners) if name in replicas]
    if hinted in replicas:
        chosen.append(replicas[hinted])
    return {replica.id: replica for replica in chosen}


def _explain(quote: Score) -> dict[str, Any]:
    # Six decimals keep the log small. `round` would cost several times as much.
    shown: dict[str, Any] = {
        name: float(cost) * 1e6 // 1 / 1e6 for name, cost in quote.terms.items()
    }
    shown["replica"] = quote.replica.id
    shown["score"] = float(quote.score) * 1e6 // 1 / 1e6
    shown["cached_tokens"] = quote.match.tokens
    shown["in_flight"] = quote.replica.in_flight
    if quote.error:
        shown["error"] = quote.error
    return shown

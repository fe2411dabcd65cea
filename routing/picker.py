"""Describes the engines to the policy, and picks the one with the lowest cost."""

import logging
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
from prefixgate.routing.index.prompts import CachedPrompt, HotPrefixes, branch_point
from prefixgate.routing.index.tiers import EngineCache, Match
from prefixgate.routing.index.tree import Path
from prefixgate.routing.load import EngineState
from prefixgate.routing.messages import Job, Lease, Outcome
from prefixgate.routing.policies import BUILT_IN, Candidate, Request, load_policy
from prefixgate.routing.speed import FleetSpeed, prefill_work

_log = logging.getLogger(__name__)

_SHORTLIST = 8  # In a larger fleet the built-in policies score only the likely winners.
_SHOWN = 3  # A decision shows this many candidates, and the best cached one.
_FAULT = 1e9  # This is the cost of an engine for which the policy failed.

_RUNNING, _QUEUED = attrgetter("running"), attrgetter("queued_work")
_FREE_AT = attrgetter("free_at")
_BUSY, _IDLE = attrgetter("running", "queued"), (0, 0)
_TOKENS = attrgetter("tokens")
_RANK, _CACHED = attrgetter("cost", "turn"), attrgetter("match.forecast")

# For an engine, this returns the waiting jobs that would go before the one being scored.
Before = Callable[[EngineState], list[Waiter]]


class Score(Struct, gc=False, eq=False):
    """What the policy made of one engine."""

    cost: float
    turn: int  # Among equal scores, the lowest turn wins.
    engine: EngineState
    match: Match
    terms: dict[str, float]
    error: str | None = None


class Pick(Struct):
    """The engine that was chosen for a job, and what the job would cost there."""

    engine: EngineState
    match: Match
    tokens: int  # This is the size of the first prompt.
    other_tokens: int  # This is the size of any further prompts.
    work: float
    decode_s: float
    branch: bytes | None  # After this key the prompt parts from earlier ones.
    mostly_new: bool
    policy: str
    scores: list[Score]  # The best comes first.
    path: Path[CachedPrompt]  # It is valid until the index next changes.
    # These are its costs with a prefill engine and without.
    weighed: dict[str, float] | None = None
    pulled: int = 0  # If the job is split, this many tokens come from the prefill engine.

    def lease(self, job: Job, label: str = "") -> Lease:
        shown, match = self.scores[:_SHOWN], self.match
        if (best := max(self.scores, key=_CACHED)) not in shown:
            shown.append(best)
        candidates = list(map(_explain, shown))
        decision: dict[str, Any] = {"policy": self.policy, "candidates": candidates}
        if self.weighed:
            decision["prefill"] = self.weighed
        tiers = {"gpu": match.gpu, "host": match.host, "disk": match.disk}
        for tier, tokens in match.at_risk:
            tiers[tier] += tokens
        share = match.forecast / max(1, self.tokens)
        return Lease(
            job=job,
            replica=self.engine.id,
            expected_cached_tokens=match.forecast,
            match=share,
            decision=decision,
            label=label,
            expected_tiers=tiers,
            split=self.pulled > 0,
        )


class Picker:
    def __init__(self, settings: RoutingSettings, index: PrefixIndex) -> None:
        self.index = index
        self.fleet = FleetSpeed()
        # The engine that has gone longest without a job comes first.
        self.ready: dict[str, EngineState] = {}
        self.weigh_split: Callable[[Job, Pick, float], None] | None = None
        self._hot_prefixes = HotPrefixes()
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
        self, job: Job, now: float, before: Before | None = None, given: EngineState | None = None
    ) -> Pick | None:
        """Score the eligible engines and return the best, without changing anything.

        `before` says which waiting jobs would go first; by default all would. If an engine is
        `given`, no other is considered.
        """
        engines = {given.id: given} if given else self._eligible(job)
        if not engines:
            return None
        sizes, prefix, caches = self.index.sizes, job.prefix, self.index.registry.caches
        path = self.index.registry.tree.walk(prefix.keys)
        tokens = sizes.prompt_tokens(prefix, path)
        hinted = job.last_engine
        if len(engines) > _SHORTLIST and self._name in BUILT_IN and not job.adapter:
            engines = _shortlist(engines, path, hinted, before is not None, now)
        reuse = sizes.output_reuse
        matches = [caches[name].match(prefix, path, tokens, reuse, now) for name in engines]
        best = max(map(_TOKENS, matches))
        branch, mostly_new = branch_point(prefix, path), 2 * best < tokens
        hot = branch is not None and self._hot_prefixes.wants_copy(
            branch, best, mostly_new, len(self.ready.keys() & path[-1][0].holders), len(self.ready)
        )
        output = min(self.fleet.output, job.max_output or self.fleet.output) * job.sequences
        request = Request(tokens, best if hot else 0, output, job.priority, *self.fleet.costs)
        spare = _IDLE in map(_BUSY, engines.values())
        scores = [
            self._score(
                request, engine, caches[name], match, before, hinted, job.adapter, spare, now
            )
            for (name, engine), match in zip(engines.items(), matches, strict=True)
        ]
        scores.sort(key=_RANK)
        engine, match = scores[0].engine, scores[0].match
        work, others = prefill_work(tokens, match.tokens), 0
        if job.other_size:
            others = int(job.other_size * sizes.per_unit(prefix))
            prompts = max(1, job.sequences - 1)
            work += prompts * prefill_work(others // prompts, 0)
        choice = Pick(
            engine=engine,
            match=match,
            tokens=tokens,
            other_tokens=others,
            work=work,
            decode_s=output * tokens * request.context_s,
            branch=branch,
            mostly_new=mostly_new,
            policy=self._name,
            scores=scores,
            path=path,
        )
        if job.prefillers and self.weigh_split and not given:
            self.weigh_split(job, choice, now)
        return choice

    def commit(self, job: Job, choice: Pick) -> None:
        """Record that the job was sent where `choose` said."""
        engine, scores = choice.engine, choice.scores
        self._dispatches += 1
        engine.last_sent = self._dispatches
        if job.adapter:
            engine.adapters.use(job.adapter)
        if self.ready.pop(engine.id, None):
            self.ready[engine.id] = engine
        new = choice.branch is not None or not choice.path  # It continues no earlier prompt.
        if (new and choice.mostly_new) or (len(scores) > 1 and scores[0].cost == scores[1].cost):
            engine.last_placed = self._dispatches
        if new:
            self._hot_prefixes.record(choice.branch, choice.mostly_new, max(1, len(self.ready)))

    def learn(self, job: Job, outcome: Outcome) -> None:
        """Update the mean length of a reply."""
        if outcome.completed and outcome.output_tokens:
            self._replies += 1
            mean = outcome.output_tokens / max(1, job.sequences)
            self.fleet.output += max(0.02, 1 / (self._replies + 1)) * (mean - self.fleet.output)

    def _eligible(self, job: Job) -> dict[str, EngineState]:
        engines = self.ready
        if job.only is not None:
            engines = {name: each for name, each in engines.items() if name in job.only}
        if job.avoid:
            others = {name: each for name, each in engines.items() if name not in job.avoid}
            return others or engines
        return engines

    def _score(
        self,
        request: Request,
        engine: EngineState,
        cache: EngineCache,
        match: Match,
        before: Before | None,
        hinted: str | None,
        adapter: str | None,
        spare: bool,
        now: float,
    ) -> Score:
        """Ask the policy what the request would cost on this engine.

        `spare` says that one of the job's candidates has nothing to do.
        """
        if engine.outside:
            engine.expire_gauges(now)
        # A slow engine is tried again now and then, as only a reply can show that it recovered.
        slowness = engine.speed.slowness
        if slowness > 1 and self._dispatches - engine.last_sent > tuning.RETRY_SLOW * len(
            self.ready
        ):
            slowness = 1.0
        jobs, work, tokens = engine.queued, engine.queued_work, engine.queued_tokens
        if jobs and before is not None:
            jobs, work, tokens = len(first := before(engine)), 0, 0
            for waiter in first:
                work += waiter.work
                tokens += waiter.tokens
        if engine.free_at > now:
            work += engine.pending_work(now)
        room_s, slot_s = engine.room_s(tokens + request.prompt_tokens), 0.0
        if (lacking := engine.running + jobs + 1 - engine.slots.limit) > 0:
            slot_s = lacking / engine.slots.limit * engine.reply_s
            room_s = max(room_s, slot_s)
        # This runs for every engine and request, and positional fields cost less than keywords.
        candidate = Candidate(
            engine.id,
            match.gpu,
            engine.in_flight,
            engine.running,
            engine.kv_tokens,
            # This uses the fleet's speed, so that noise in the engine's own does not upset the
            # choice.
            work * request.prefill_s * slowness,
            slowness,
            cache.eviction_age(request.prompt_tokens - match.gpu - match.host, now),
            engine.last_sent,
            engine.id == hinted,
            match.host,
            match.disk,
            engine.loaded_at - now if engine.loaded_at > now else 0,
            room_s,
            engine.adapters.load_s(adapter) if adapter else 0,
            slot_s if spare else 0,
        )
        try:
            terms = self._policy.costs(request, candidate)
            if not isfinite(cost := sum(terms.values())):
                raise ValueError(f"the costs add up to {cost}")
        except Exception as fault:  # noqa: BLE001  A faulty policy must not fail requests.
            if not self._has_failed:
                self._has_failed = True
                _log.warning(
                    "The policy %s failed, so the request is placed by load: %r", self._name, fault
                )
            cost = _FAULT + engine.running
            return Score(cost, engine.last_placed, engine, match, {}, repr(fault))
        return Score(cost, engine.last_placed, engine, match, terms)


def _shortlist(
    engines: dict[str, EngineState],
    path: Path[CachedPrompt],
    hinted: str | None,
    overtakes: bool,
    now: float,
) -> dict[str, EngineState]:
    """Narrow a large fleet down to the engines that are likely to win.

    Those are the deepest holders of the prompt, the least loaded, the session's last engine, and
    the one that has gone longest without a job.
    """
    by_load = sorted(engines.values(), key=_RUNNING)
    chosen = [next(iter(engines.values())), *by_load[:2]]
    # An engine with few sequences may still be busy with a long prefill.
    if free := [r for r in by_load if r.free_at <= now and (overtakes or not r.queued)]:
        chosen += free[:2]
    else:
        chosen.append(min(by_load, key=_FREE_AT if overtakes else _QUEUED))
    for node, _ in path[:-4:-1]:
        if len(holders := node.holders) > 6:
            chosen += [r for r in by_load if r.id in holders][:2]
        else:
            owners = {run.value.engine for run in holders.values()}
            chosen += [engines[name] for name in sorted(owners) if name in engines]
    if hinted in engines:
        chosen.append(engines[hinted])
    return {engine.id: engine for engine in chosen}


def _explain(score: Score) -> dict[str, Any]:
    # Six decimals keep the log small. `round` would cost several times as much.
    shown: dict[str, Any] = {
        name: float(cost) * 1e6 // 1 / 1e6 if cost else 0.0 for name, cost in score.terms.items()
    }
    shown["replica"] = score.engine.id
    shown["score"] = float(score.cost) * 1e6 // 1 / 1e6
    shown["cached_tokens"] = score.match.forecast
    shown["in_flight"] = score.engine.in_flight
    if score.error:
        shown["error"] = score.error
    return shown

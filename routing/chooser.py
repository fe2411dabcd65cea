"""Describes the replicas to the policy, and picks the one with the lowest cost."""

import logging
from collections import OrderedDict
from collections.abc import Sequence
from heapq import nlargest, nsmallest
from math import isfinite
from operator import attrgetter
from typing import Any

from msgspec import Struct

from prefixgate.config.errors import SettingsError
from prefixgate.config.routing import RoutingSettings
from prefixgate.routing.index.cache import Visit
from prefixgate.routing.index.forks import Forks
from prefixgate.routing.index.prefix_index import Match, PrefixIndex
from prefixgate.routing.index.tree import Path
from prefixgate.routing.load import ReplicaLoad
from prefixgate.routing.messages import Job, Lease, Outcome
from prefixgate.routing.others import Others, rendezvous
from prefixgate.routing.policies import BUILT_IN, Candidate, Request, load_policy
from prefixgate.routing.speed import FleetSpeed, prefill_work

_log = logging.getLogger(__name__)

_SHORTLIST = 8  # In a larger fleet the built-in policies score only the likely winners.
_SHOWN = 3  # Candidates in a decision, besides the best cached.
_MAX_HINTS = 65536
_RETRY_SLOW = 20  # A slow replica may have recovered: it is tried again after this many rounds.
_FAULT = 1e9  # The cost where the policy gave none.

_RUNNING, _LAST_SENT = attrgetter("running"), attrgetter("last_sent")
_RANK, _CACHED = attrgetter("score", "turn"), attrgetter("match.tokens")


class _Quote(Struct, gc=False, eq=False):
    score: float
    turn: int  # Breaks ties.
    replica: ReplicaLoad
    match: Match
    terms: dict[str, float]
    error: str | None = None


class Choice(Struct):
    replica: ReplicaLoad
    match: Match
    tokens: int
    work: float
    fork: int | None  # The key after which the prompt parts from those before it.
    new: bool  # It continues no earlier prompt.
    mostly_new: bool
    home_key: int | None
    unseen: bool  # This gateway has sent no earlier turn of it.
    policy: str
    quotes: list[_Quote]  # Best first.
    opening: int = 0  # Tokens that any prompt finds in the cache.
    path: Path[Visit] | None = None  # Good until the index next changes.

    def lease(self, job: Job) -> Lease:
        shown = self.quotes[:_SHOWN]
        if (best := max(self.quotes, key=_CACHED)) not in shown:
            shown.append(best)
        decision = {"policy": self.policy, "candidates": list(map(_explain, shown))}
        cached = self.match.tokens or self.opening
        return Lease(job, self.replica.id, cached, cached / max(1, self.tokens), decision)


class Chooser:
    def __init__(self, settings: RoutingSettings, index: PrefixIndex) -> None:
        self.ready: list[ReplicaLoad] = []
        self._index = index
        self._block_tokens = settings.block_tokens
        self._forks = Forks()
        self.fleet = FleetSpeed()
        self.others = Others()
        self._output = 50.0  # Mean tokens of a reply.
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

    def choose(
        self, job: Job, keys: bytes, ahead: dict[ReplicaLoad, float], now: float
    ) -> Choice | None:
        """Changes nothing. `ahead` is the prefill that waits in the gateway for each replica."""
        replicas = self._eligible(job)
        if not replicas:
            return None
        index, prefix = self._index, job.prefix
        path = index.walk(keys)
        tokens = index.prompt_tokens(prefix, path)
        hinted = None if job.hint is None else self._hints.get(job.hint)
        fork = _fork(job, path)
        announced = index.announced(prefix, path) if self.others.ever else {}
        home_key, unseen = self._home_key(prefix.keys, path, fork, announced)
        ranked = []
        if home_key is not None and self.others.present(now):
            ranked = rendezvous(home_key, replicas)
        if len(replicas) > _SHORTLIST and self._name in BUILT_IN:
            free = [r for r in replicas if r.free_at <= now and r not in ahead]
            replicas = _shortlist(replicas, free, path, hinted, announced, ranked)
        matches = [index.match(prefix, path, replica.id, tokens, now) for replica in replicas]
        best = max([match.tokens for match in matches])
        new = fork is not None or not path
        sent = (path[-1][1] + 1) * self._block_tokens if path else 0
        if announced or (prefix.exact and best > sent):  # It goes on where another's prompt did.
            fork = None
        mostly_new = 2 * best < tokens
        hot = fork is not None and self._forks.wants_copy(
            fork, best, mostly_new, len(path[-1][0].holders), len(self.ready)
        )
        output = min(self._output, job.max_output or self._output) * job.sequences
        request = Request(tokens, best if hot else 0, output, job.priority, *self.fleet.costs)
        homes = (
            self.others.discounts(ranked, 1 - best / tokens, prefix.exact, now) if ranked else {}
        )
        if homes and prefix.exact and ranked[0].info.events and not hot:
            _spare_holders(homes, replicas, matches, best)
        quotes = [
            self._quote(request, replica, match, ahead.get(replica, 0), hinted, homes, now)
            for replica, match in zip(replicas, matches, strict=True)
        ]
        quotes.sort(key=_RANK)
        replica, match = quotes[0].replica, quotes[0].match
        work = prefill_work(tokens, match.tokens)
        return Choice(
            replica,
            match,
            tokens,
            work,
            fork,
            new,
            mostly_new,
            home_key,
            unseen,
            self._name,
            quotes,
            0 if match.tokens or not keys else index.opening(prefix, replica.id),
            path,
        )

    def commit(self, job: Job, choice: Choice) -> None:
        replica = choice.replica
        self._dispatches += 1
        replica.last_sent = self._dispatches
        tied = len(choice.quotes) > 1 and choice.quotes[0].score == choice.quotes[1].score
        if tied or (choice.new and choice.mostly_new):
            replica.last_placed = self._dispatches
        if choice.new:
            self._forks.note(choice.fork, choice.mostly_new, len(self.ready))
        if job.hint is not None:
            self._hints[job.hint] = replica.id
            self._hints.move_to_end(job.hint)
            if len(self._hints) > _MAX_HINTS:
                self._hints.popitem(last=False)

    def learn(self, job: Job, outcome: Outcome) -> None:
        if outcome.completed and outcome.output_tokens:
            self._replies += 1
            mean = outcome.output_tokens / max(1, job.sequences)
            self._output += max(0.02, 1 / (self._replies + 1)) * (mean - self._output)

    def _eligible(self, job: Job) -> list[ReplicaLoad]:
        replicas = self.ready
        if job.only is not None:
            replicas = [replica for replica in replicas if replica.id in job.only]
        if job.avoid:
            return [replica for replica in replicas if replica.id not in job.avoid] or replicas
        return replicas

    def _home_key(
        self, keys: Sequence[int], path: Path[Visit], fork: int | None, announced: dict[str, int]
    ) -> tuple[int | None, bool]:
        """The first key that is a conversation's own, and whether this gateway is new to it.

        It follows what many prompts share, so it is the same in each turn and at any gateway.
        """
        depth = path[-1][1] if path else 0
        # A lone fork late in a prompt is a conversation whose last turn was rewritten.
        if path and keys[depth - 1] not in self._forks and (fork is None or 2 * depth >= len(keys)):
            earlier = next(reversed(path[-1][0].holders.values())).value.home_key
            if earlier is not None:
                return earlier, False
        if announced:
            depth = max(announced.values())
        return (keys[depth] if depth < len(keys) else None), True

    def _quote(
        self,
        request: Request,
        replica: ReplicaLoad,
        match: Match,
        ahead: float,
        hinted: str | None,
        homes: dict[ReplicaLoad, float],
        now: float,
    ) -> _Quote:
        if shared := self.others.ever:  # Else no gauge has shown outside load.
            replica.expire_gauges(now)
        slowness = replica.speed.slowness
        if slowness > 1 and self._dispatches - replica.last_sent > _RETRY_SLOW * len(self.ready):
            slowness = 1.0
        if replica.free_at > now:
            ahead += replica.pending_work(now)
        if homes:
            ahead += replica.outside_work(now)
        uncached = request.prompt_tokens - match.tokens
        candidate = Candidate(
            replica.id,
            match.tokens,
            replica.in_flight,
            replica.running,
            replica.kv_tokens,
            # At the fleet's speed, so that noise in the replica's own does not upset the choice.
            ahead * request.prefill_s * slowness,
            slowness,
            self._index.eviction_age(replica.id, uncached, now, shared),
            replica.last_sent,
            replica.id == hinted,
            homes.get(replica, 0),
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
            return _Quote(score, replica.last_placed, replica, match, {}, repr(fault))
        return _Quote(score, replica.last_placed, replica, match, terms)


def _fork(job: Job, path: Path[Visit]) -> int | None:
    """The last shared key, if the prompt parts from earlier ones rather than continuing one."""
    if not path:
        return None
    node, depth = path[-1]
    for run in node.holders.values():
        visit = run.value
        if visit.depth == depth and visit.ended and visit.size <= job.prefix.size:
            return None
    return job.prefix.keys[depth - 1]


def _spare_holders(
    homes: dict[ReplicaLoad, float], replicas: list[ReplicaLoad], matches: list[Match], best: int
) -> None:
    """Where events show all that is cached, breaking a tie must not cost a hit."""
    holders = [r for r, match in zip(replicas, matches, strict=True) if match.tokens == best]
    if 2 * len(holders) <= len(replicas):
        homes.update(dict.fromkeys(holders, max(homes.values())))


def _shortlist(
    replicas: list[ReplicaLoad],
    free: list[ReplicaLoad],
    path: Path[Visit],
    hinted: str | None,
    announced: dict[str, int],
    ranked: list[ReplicaLoad],
) -> list[ReplicaLoad]:
    """The deepest holders and the least loaded. No prefill runs on, or waits for, a `free` one."""
    by_turn = sorted(replicas, key=_LAST_SENT)
    by_load = sorted(by_turn, key=_RUNNING)
    chosen = dict.fromkeys([by_turn[0], *by_load[:3]])
    if 0 < len(free) < len(replicas):  # Few sequences may hide a long prefill.
        chosen.update(dict.fromkeys(sorted(free, key=_RUNNING)[:2]))
    for node, _ in path[:-4:-1]:
        holders = node.holders
        chosen.update(dict.fromkeys([r for r in by_load if r.id in holders][:2]))
    if announced:
        chosen.update(dict.fromkeys(nlargest(3, by_load, key=lambda r: announced.get(r.id, 0))))
    if ranked:  # Every gateway sees the same few as the least loaded of all.
        chosen.update(dict.fromkeys([ranked[0], *nsmallest(3, ranked, key=_RUNNING)]))
    if hinted is not None:
        chosen.update(dict.fromkeys(r for r in replicas if r.id == hinted))
    return list(chosen)


def _explain(quote: _Quote) -> dict[str, Any]:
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

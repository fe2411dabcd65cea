"""The figures of a model, its replicas and its sessions, as `/admin/status` gives them."""

from collections import Counter
from collections.abc import Iterable
from heapq import nlargest
from itertools import chain
from operator import attrgetter
from time import time
from typing import Any

from msgspec.structs import asdict
from yarl import URL

from prefixgate.gateway.core.model_pool import ModelPool
from prefixgate.gateway.core.peer import Ticket
from prefixgate.gateway.link.adapter_names import unmarked
from prefixgate.gateway.timespec import iso_time, span_in_words
from prefixgate.replicas.fleet import Fleet
from prefixgate.replicas.plan import unused_settings
from prefixgate.replicas.replica import Engine, Replica, ReplicaFailure, State

_LISTED_SESSIONS = 10
_PASSED_OVER = "It fails requests that others serve, so it is tried only now and then."


def describe_model(model: ModelPool, fleet: Fleet, now: float) -> dict[str, Any]:
    stated, name, engines = model.model.range, model.name, model.engines.by_id.values()
    return {
        "name": name,
        "state": _state_of(model, now),
        "simulated": model.model.engine == "sim",
        "policy": model.routing.policy,
        "queued": model.scheduler.waiting,
        "queued_by_key": _by_key(model.waiting.values()),
        "in_flight_by_key": _by_key(chain.from_iterable(model.running.values())),
        "queued_in_engines": sum(
            it.load.waiting for it in engines if it.load and it.replica.routable
        ),
        "queued_background": len(model.scheduler.background.waiting),
        "longest_wait_s": model.scheduler.longest_wait_s(now),
        "sessions": _sessions(model, now),
        "problem": fleet.model_problem(name),
        "unused_settings": unused_settings(model.model),
        "targets": asdict(model.model.targets),
        "replicas_wanted": model.replicas_wanted,
        "why_wanted": " ".join(filter(None, (model.why_wanted, fleet.scaling_limit(name)))),
        "replicas_range": {"min": stated.min, "max": stated.max} if stated else None,
        "prefill_replicas_wanted": model.prefill and model.prefill_wanted.replicas,
        "held": model.hold.held,
        "weights": model.hold.orders.weights if model.model.controlled else None,
    }


def describe_replicas(model: ModelPool) -> list[dict[str, Any]]:
    return [_replica(it, model) for it in model.replicas.values()]


def _by_key(tickets: Iterable[Ticket]) -> Counter[str]:
    """Count online requests. One that is split has a second ticket, for its prefill."""
    jobs = (ticket.job for ticket in tickets)
    return Counter(it.account for it in jobs if it.account and not (it.background or it.first_leg))


def _state_of(model: ModelPool, now: float) -> str:
    if model.retired:
        return "draining"
    if model.hold.held:
        return model.hold.orders.rest or ("waking" if model.demand(now) else "idle")
    decoders = [it for it in model.replicas.values() if not it.prefills]
    if ready := [it.id for it in decoders if it.state is State.READY]:
        return "failing" if all(map(model.outliers.is_failing, ready)) else "ready"
    is_new = any(it.state is State.STARTING and not it.last_failure for it in decoders)
    return "starting" if is_new else "not ready"


def _sessions(model: ModelPool, now: float) -> dict[str, Any]:
    """Any single request begins a session, so only those that have had a second turn count."""
    active = [it for it in model.scheduler.sessions.active(now) if it.turns > 1]
    engines = model.engines.by_id
    return {
        "active": len(active),
        "tokens": sum(it.tokens for it in active),
        "waiting": model.scheduler.waiting_for_place,
        "largest": [
            {
                "id": it.id,
                "key": it.account or None,
                "turns": it.turns,
                "tokens": it.tokens,
                "replica": engines[it.engine].replica.id if it.engine in engines else None,
                "quiet_s": 0 if it.running else now - it.last_at,
            }
            for it in nlargest(_LISTED_SESSIONS, active, key=attrgetter("tokens"))
        ],
    }


def _replica(replica: Replica, model: ModelPool) -> dict[str, Any]:
    failing = model.outliers.is_failing(replica.id)
    return {
        "id": replica.id,
        "model": replica.model,
        "state": "failing" if failing else replica.state.value,
        "url": str(URL(replica.url).with_user(None)) if replica.url else None,
        "launched": replica.launched,
        "pid": replica.pid,
        "restarts": replica.restarts,
        "in_flight": len(model.running[replica.id]),
        "problem": _why_failing(replica, model) if failing else replica.problem,
        "weights": replica.weights,
        "adapters": [unmarked(entry["id"]) for entry in replica.served if entry.get("parent")],
        "generation": replica.generation,
        "block_size": replica.block_size,
        "cache_tokens": replica.cache_tokens,
        "host_tokens": replica.host_tokens,
        "disk_tokens": replica.disk_tokens,
        "cached_tokens_by_tier": dict(replica.tier_hits),
        "kv_events": replica.events,
        "tokens_per_step": replica.drafts.tokens_per_step,
        "gpus": replica.gpus,
        "role": "prefill" if replica.prefills else "decode" if model.model.prefill else "both",
        "ranks": [_rank(model, each) for each in replica.engines if each.rank is not None],
        "last_failure": replica.last_failure and _failure(replica.last_failure),
        "earlier_failures": list(map(_failure, replica.earlier_failures)),
    }


def _why_failing(replica: Replica, model: ModelPool) -> str:
    sentences = [_PASSED_OVER] if model.outliers.is_passed_over(replica.id) else []
    if streak := model.outliers.streaks.get(replica.id):
        which = "attempt" if streak.attempts == 1 else f"{streak.attempts:,} attempts"
        ago = span_in_words(time() - streak.at)
        sentences += [f"Its last {which} failed, most recently {ago} ago.", streak.cause]
    return " ".join(sentences)


def _rank(model: ModelPool, engine: Engine) -> dict[str, Any]:
    return {
        "rank": engine.rank,
        "in_flight": model.scheduler_of(engine.replica).in_flight(engine.id),
        "kv_events": engine.events,
        "kv_usage": engine.load and engine.load.kv_usage,
    }


def _failure(failure: ReplicaFailure) -> dict[str, str]:
    return {"time": iso_time(failure.at), "cause": failure.cause, "output": failure.output}

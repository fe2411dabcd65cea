"""What `prefixgate status` and the status page read."""

import asyncio
import json
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from itertools import islice
from time import monotonic
from typing import Any

from msgspec.structs import asdict
from yarl import URL

from prefixgate.gateway.core.activity import SLICE_S, WINDOW_S, Window
from prefixgate.gateway.core.core import Core
from prefixgate.gateway.core.model_pool import ModelPool
from prefixgate.gateway.core.traffic import Traffic
from prefixgate.gateway.errors import ApiError, quoted
from prefixgate.gateway.link.adapter_names import unmarked
from prefixgate.gateway.link.messages import Inspect, RecordSummary, ReloadStatus
from prefixgate.gateway.link.rpc import NoAnswer
from prefixgate.gateway.link.shared_page import SharedPage
from prefixgate.gateway.records.record import ending_of
from prefixgate.gateway.timespec import iso_time
from prefixgate.replicas.fleet import Fleet
from prefixgate.replicas.plan import unused_settings
from prefixgate.replicas.replica import Engine, Replica, ReplicaFailure
from prefixgate.replicas.tasks import in_thread

_LISTED = 50
_FAILING = "It fails requests that others serve, so it is tried only now and then."
_RELAY_S = 6
# A request is shown with these if its relay no longer has its record, or does not answer.
_NO_MORE: dict[str, Any] = {"decision": {}, "details": {}, "remarks": {}, "prompt": None}


class Status:
    def __init__(
        self, core: Core, fleet: Fleet, traffic: Traffic, differing_files: Callable[[], list[str]]
    ) -> None:
        self._fleet = fleet
        self._differing_files = differing_files
        self._overview = SharedPage[dict[str, Any]]()
        self._history = SharedPage[list[dict[str, Any]]]()
        self._core, self._traffic, self._activity = core, traffic, traffic.activity
        self._started = monotonic()
        self._version = version("prefixgate")

    async def overview(self, reload_status: ReloadStatus) -> dict[str, Any]:
        settings = {
            "path": reload_status.path,
            "problem": reload_status.problem,
            "reloads_applied": reload_status.applied,
            "reloads_refused": reload_status.refused,
            "differing_files": self._differing_files(),
        }
        return await self._overview.get(self._make_overview) | {"settings": settings}

    async def _make_overview(self) -> dict[str, Any]:
        core, now = self._core, monotonic()
        ready = core.serving and all(model.ready for model in core.serving)
        overview = {
            "version": self._version,
            "state": "ready" if ready else "not ready",
            "uptime_s": now - self._started,
            "hashing": core.settings.routing.hashing,
            "token_log": self._token_log(),
            "window_s": WINDOW_S,
            "totals": dict(self._activity.totals),
            "keys": sorted(core.key_names),
            "models": [
                _model(model, self._fleet.model_problem(name), self._fleet.scaling_limit(name))
                for name, model in core.models.items()
            ],
            "replicas": self.replicas(),
            "gateways": self.gateways(),
            "ray_problems": self._fleet.cluster_problems,
        }
        return await in_thread(_with_traffic, overview, self._activity.window(now))

    def replicas(self) -> list[dict[str, Any]]:
        return list(map(self._replica, self._core.replicas()))

    def gateways(self) -> list[dict[str, Any]]:
        relays = sorted((peer.hello.host, peer.hello.pid) for peer in self._core.peers)
        core = {"role": "core", "pid": os.getpid(), "host": socket.gethostname()}
        return [core, *({"role": "relay", "pid": pid, "host": host} for host, pid in relays)]

    async def requests(self, filters: dict[str, str]) -> dict[str, Any]:
        return {
            "requests": list(map(_listed, islice(self._traffic.recent.search(filters), _LISTED))),
            "slice_s": SLICE_S,
            "history": await self._history.get(
                lambda: in_thread(list, self._activity.history(monotonic()))
            ),
        }

    async def request(self, name: str) -> dict[str, Any]:
        if (found := self._traffic.recent.find(name)) is None:
            raise ApiError(
                404,
                f"No request that has lately ended has the id {quoted(name)}. One that is still "
                "running appears when it ends. For older ones, use `prefixgate explain`.",
            )
        more = None
        with suppress(NoAnswer, TimeoutError):
            async with asyncio.timeout(_RELAY_S):
                more = await found.peer.rpc.ask(Inspect(found.summary.id), bytes | None)
        return _listed(found.summary) | (json.loads(more) if more else _NO_MORE)

    def _token_log(self) -> dict[str, Any]:
        settings = self._core.settings.token_log
        metrics = self._traffic.metrics.values()
        relays = [stats for each in metrics for stats in each.relay_stats.values()]
        oldest = (peer.stats.log_oldest for peer in self._core.peers if peer.stats)
        return {
            "enabled": settings.enabled,
            "path": settings.path,
            "sample": settings.sample,
            "oldest_time": min(filter(None, oldest), default=None),
            "written": sum(stats.log_written for stats in relays),
            "dropped": sum(stats.log_dropped for stats in relays),
        }

    def _replica(self, replica: Replica) -> dict[str, Any]:
        model = self._core.models[replica.model]
        outliers = model.outliers.is_failing(replica.id)
        return {
            "id": replica.id,
            "model": replica.model,
            "state": "failing" if outliers else replica.state.value,
            "url": str(URL(replica.url).with_user(None)) if replica.url else None,
            "pid": replica.pid,
            "restarts": replica.restarts,
            "in_flight": len(self._core.tickets_on(replica)),
            "problem": _FAILING if outliers else replica.problem,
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


def _model(model: ModelPool, problem: str | None, limit: str | None) -> dict[str, Any]:
    stated = model.model.range
    return {
        "name": model.name,
        "simulated": model.model.engine == "sim",
        "policy": model.routing.policy,
        "queued": model.scheduler.waiting,
        "queued_background": len(model.scheduler.background.waiting),
        "problem": problem,
        "unused_settings": unused_settings(model.model),
        "targets": asdict(model.model.targets),
        "replicas_wanted": model.replicas_wanted,
        "why_wanted": " ".join(filter(None, (model.wanted.why, limit))),
        "replicas_range": {"min": stated.min, "max": stated.max} if stated else None,
        "prefill_replicas_wanted": model.prefill and model.prefill_wanted.replicas,
        "held": model.hold.held,
        "weights": model.hold.orders.weights if model.model.controlled else None,
    }


def _with_traffic(overview: dict[str, Any], window: Window) -> dict[str, Any]:
    for model in overview["models"]:
        model["traffic"] = window.summary(model=model["name"])
    for replica in overview["replicas"]:
        replica["traffic"] = window.summary(replica=replica["id"])
    return overview | {"traffic": window.summary()}


def _rank(model: ModelPool, engine: Engine) -> dict[str, Any]:
    return {
        "rank": engine.rank,
        "in_flight": model.scheduler_of(engine.replica).in_flight(engine.id),
        "kv_events": engine.events,
        "kv_usage": engine.load and engine.load.kv_usage,
    }


def _listed(summary: RecordSummary) -> dict[str, Any]:
    return asdict(summary) | {"ending": ending_of(summary).value}


def _failure(failure: ReplicaFailure) -> dict[str, str]:
    return {"time": iso_time(failure.at), "cause": failure.cause, "output": failure.output}

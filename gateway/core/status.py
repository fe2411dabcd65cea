"""What `prefixgate status` and the status page read."""

import asyncio
import json
import os
import socket
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from itertools import chain, islice
from time import monotonic, time
from typing import Any

from msgspec.structs import asdict
from yarl import URL

from prefixgate.config.settings import Settings
from prefixgate.gateway.core.activity import SLICE_S, WINDOW_S, Window
from prefixgate.gateway.core.core import Core
from prefixgate.gateway.core.model_status import describe_model, describe_replicas
from prefixgate.gateway.core.slow_replicas import find_slow, learned_times
from prefixgate.gateway.core.traffic import Traffic
from prefixgate.gateway.core.verdict import verdict_on
from prefixgate.gateway.errors import ApiError, quoted
from prefixgate.gateway.keys import Client
from prefixgate.gateway.link.messages import Inspect, RecordSummary, ReloadStatus
from prefixgate.gateway.link.rpc import NoAnswer
from prefixgate.gateway.link.shared_page import SharedPage
from prefixgate.gateway.records.record import ending_of
from prefixgate.gateway.timespec import iso_time
from prefixgate.replicas.fleet import Fleet
from prefixgate.replicas.launch.gpus import host_of
from prefixgate.replicas.tasks import in_thread

DescribeBatches = Callable[[Settings], dict[str, Any]]  # It blocks.

_LISTED = 50
_RELAY_S = 6
_BATCHES_S = 1.5  # Their folder may be a mount that hangs, and the rest must still be shown.
# A request is shown with these if its relay no longer has its record, or does not answer.
_NO_MORE: dict[str, Any] = {"decision": {}, "details": {}, "remarks": {}, "prompt": None}


class Status:
    def __init__(
        self,
        core: Core,
        fleet: Fleet,
        traffic: Traffic,
        differing_files: Callable[[], list[str]],
        describe_batches: DescribeBatches,
    ) -> None:
        self._fleet = fleet
        self._differing_files, self._describe_batches = differing_files, describe_batches
        self._overview = SharedPage[dict[str, Any]]()
        self._batches = SharedPage[dict[str, Any]]()
        self._history = SharedPage[list[dict[str, Any]]]()
        self._core, self._traffic, self._activity = core, traffic, traffic.activity
        self._started = monotonic()
        self._version = version("prefixgate")

    async def overview(self, reload_status: ReloadStatus, *, draining: bool) -> dict[str, Any]:
        """Both arguments describe the gateway that asks. The rest is the same for all."""
        settings = {
            "path": reload_status.path,
            "problem": reload_status.problem,
            "reloads_applied": reload_status.applied,
            "reloads_refused": reload_status.refused,
            "differing_files": self._differing_files(),
        }
        status = await self._overview.get(self._make_overview) | {"settings": settings}
        if draining:
            status["state"] = "draining"
        return status | {"verdict": verdict_on(status)}

    async def _make_overview(self) -> dict[str, Any]:
        batches = await self._read_batches()
        core, now = self._core, monotonic()
        models = [describe_model(model, self._fleet, now) for model in core.models.values()]
        ready = core.serving and all(model.ready for model in core.serving)
        failing = any(model["state"] == "failing" for model in models)
        replicas = self.replicas()
        overview = {
            "version": self._version,
            "state": "not ready" if not ready else "failing" if failing else "ready",
            "time": iso_time(time()),
            "uptime_s": now - self._started,
            "hashing": core.settings.routing.hashing,
            "token_log": self._token_log(),
            "usage": {"enabled": core.settings.usage.enabled},
            "window_s": WINDOW_S,
            "totals": dict(self._activity.totals),
            "keys": sorted(core.key_names),
            "models": models,
            "replicas": replicas,
            "batches": batches,
            "gateways": self.gateways(),
            "gateways_missing": self._gateways_missing(),
            "ray_problems": self._fleet.cluster_problems,
            "ray_nodes": self._ray_nodes(replicas),
        }
        window = self._activity.window(now)
        learned = {name: it for model in core.serving for name, it in learned_times(model).items()}
        return await in_thread(_with_traffic, overview, window, learned, core.clients)

    def replicas(self) -> list[dict[str, Any]]:
        return list(chain.from_iterable(map(describe_replicas, self._core.models.values())))

    def gateways(self) -> list[dict[str, Any]]:
        relays = sorted((peer.hello.host, peer.hello.pid) for peer in self._core.peers)
        core = {"role": "core", "pid": os.getpid(), "host": socket.gethostname()}
        return [core, *({"role": "relay", "pid": pid, "host": host} for host, pid in relays)]

    async def requests(self, filters: dict[str, str]) -> dict[str, Any]:
        found = list(islice(self._traffic.recent.search(filters), _LISTED + 1))
        return {
            "requests": list(map(_listed, found[:_LISTED])),
            "more": len(found) > _LISTED,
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
            "dropping": monotonic() - self._traffic.log_dropped_at < WINDOW_S,
        }

    def _gateways_missing(self) -> int:
        cluster, core = self._core.settings.cluster, self._core
        if cluster is None or core.expects_relays:
            return 0
        return max(len(cluster.peers) - len({peer.hello.gateway for peer in core.peers}), 0)

    def _ray_nodes(self, replicas: list[dict[str, Any]]) -> list[dict[str, Any]] | None:
        if (nodes := self._fleet.cluster_nodes) is None:
            return None
        by_host = defaultdict[str | None, list[str]](list)
        for replica in replicas:
            if replica["gpus"]:
                by_host[host_of(replica["gpus"][0])].append(replica["id"])
            elif replica["pid"]:
                by_host[URL(replica["url"]).host].append(replica["id"])
        return [asdict(node) | {"replicas": by_host[node.host]} for node in nodes]

    async def _read_batches(self) -> dict[str, Any]:
        settings = self._core.settings
        with suppress(TimeoutError):
            async with asyncio.timeout(_BATCHES_S):
                return await self._batches.get(lambda: in_thread(self._describe_batches, settings))
        return {"open": 0, "oldest": [], "problem": "The disk with the batches is slow to answer."}


def _with_traffic(
    overview: dict[str, Any],
    window: Window,
    learned: dict[str, float],
    clients: list[Client],
) -> dict[str, Any]:
    """Add all that takes long for a large fleet or for many keys."""
    queued, in_flight = Counter[str](), Counter[str]()
    for model in overview["models"]:
        model["traffic"] = window.summary(model=model["name"])
        queued.update(model["queued_by_key"])
        in_flight.update(model["in_flight_by_key"])
    for replica in overview["replicas"]:
        replica["traffic"] = window.summary(replica=replica["id"])
    slow = find_slow(overview["replicas"], learned)
    for replica in overview["replicas"]:
        replica["slow"] = slow[replica["id"]]._asdict() if replica["id"] in slow else None
        replica["learned_time"] = learned.get(replica["id"])
    weights = {client.name: client.key.weight for client in clients}
    keys = [
        {
            "name": name,
            "weight": weights.get(name),  # A key that has been removed has none.
            "queued": queued[name],
            "in_flight": in_flight[name],
            **traffic,
        }
        for name, traffic in window.of_keys(also=queued | in_flight).items()
    ]
    keys.sort(key=lambda it: (-it["queued"], -it["tokens"], it["name"]))
    names, batches = {client.account: client.name for client in clients}, overview["batches"]
    oldest = [
        {field: it[field] for field in it if field != "account"} | {"key": names.get(it["account"])}
        for it in batches["oldest"]
    ]
    return overview | {
        "traffic": window.summary() | {"unauthorized": window.unauthorized},
        "key_traffic": keys,
        "batches": batches | {"oldest": oldest},
    }


def _listed(summary: RecordSummary) -> dict[str, Any]:
    return asdict(summary) | {"ending": ending_of(summary).value}

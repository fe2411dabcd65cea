"""What `prefixgate status` and the status page read."""

import logging
from importlib.metadata import version
from time import monotonic
from typing import Any

from aiohttp import web
from yarl import URL

from prefixgate.gateway.admin.activity import SLICE_S, WINDOW_S, Activity
from prefixgate.gateway.admin.recent import Recent, summary_of
from prefixgate.gateway.admin.token_texts import show_prompt
from prefixgate.gateway.app import Gateway
from prefixgate.gateway.body import dumps
from prefixgate.gateway.errors import ApiError, quoted
from prefixgate.gateway.pipeline.call import Call
from prefixgate.gateway.pipeline.pool import Pool
from prefixgate.gateway.tokenlog.record import Record
from prefixgate.replicas.replica import Replica

_log = logging.getLogger("prefixgate.requests")


class Status:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._started = monotonic()
        self._version = version("prefixgate")
        self._activity = Activity(self._started)
        self._recent = Recent(gateway.settings.token_log)
        gateway.recorder.patient_listeners.append(self._note)
        gateway.on_settings.append(lambda settings: self._recent.configure(settings.token_log))

    def add_routes(self, router: web.UrlDispatcher) -> None:
        router.add_get("/admin/status", self._status)
        router.add_get("/admin/requests", self._requests)
        router.add_get("/admin/requests/{id:.+}", self._request)

    def _note(self, call: Call, record: Record) -> None:
        self._recent.add(record)
        self._activity.add(record, call.pool.name if call.pool else None, monotonic())
        if _log.isEnabledFor(logging.DEBUG):
            _log.debug("%s", _one_line(record))

    async def _status(self, request: web.Request) -> web.Response:
        gateway, now = self._gateway, monotonic()
        state = "draining" if gateway.draining else "ready" if gateway.ready else "not ready"
        status = {
            "version": self._version,
            "state": state,
            "uptime_s": now - self._started,
            "hashing": gateway.settings.routing.hashing,
            "settings": self._settings(),
            "token_log": self._token_log(),
            "window_s": WINDOW_S,
            "traffic": self._activity.summary(now),
            "models": [self._model(pool, now) for pool in gateway.pools.by_name.values()],
            "replicas": [
                show_replica(gateway, replica)
                | {"traffic": self._activity.summary(now, replica=replica.id)}
                for replica in gateway.fleet.replicas.values()
            ],
        }
        return web.json_response(status)

    async def _requests(self, request: web.Request) -> web.Response:
        history = self._activity.history(monotonic())
        return web.json_response(
            {"requests": self._recent.latest(), "slice_s": SLICE_S, "history": history}
        )

    async def _request(self, request: web.Request) -> web.Response:
        name = request.match_info["id"]
        if (record := self._recent.find(name)) is None:
            advice = "For older ones, use `prefixgate explain`."
            raise ApiError(404, f"No recent request has the id {quoted(name)}. {advice}")
        prompt = await show_prompt(record, self._gateway.pools.by_name.get(record.model or ""))
        more = {"decision": record.decision, "details": record.details, "prompt": prompt}
        return web.Response(body=dumps(summary_of(record) | more), content_type="application/json")

    def _settings(self) -> dict[str, Any]:
        reloader = self._gateway.reloader
        return {
            "path": str(reloader.source.path) if reloader.source else None,
            "problem": reloader.problem,
            "reloads_applied": reloader.applied,
            "reloads_refused": reloader.refused,
        }

    def _token_log(self) -> dict[str, Any]:
        log, settings = self._gateway.token_log, self._gateway.settings.token_log
        return {
            "enabled": settings.enabled,
            "path": settings.path,
            "sample": settings.sample,
            "oldest_time": log.oldest_time,
            "written": log.written,
            "dropped": log.dropped,
        }

    def _model(self, pool: Pool, now: float) -> dict[str, Any]:
        return {
            "name": pool.name,
            "simulated": pool.model.engine == "sim",
            "policy": pool.routing.policy,
            "queued": pool.scheduler.waiting,
            "traffic": self._activity.summary(now, model=pool.name),
        }


def show_replica(gateway: Gateway, replica: Replica) -> dict[str, Any]:
    return {
        "id": replica.id,
        "model": replica.model,
        "state": replica.state.value,
        "url": str(URL(replica.url).with_user(None)) if replica.url else None,
        "pid": replica.pid,
        "restarts": replica.restarts,
        "in_flight": gateway.pools.in_flight(replica),
        "problem": replica.problem,
        "generation": replica.generation,
        "block_size": replica.block_size,
        "cache_tokens": replica.cache_tokens,
        "kv_events": replica.events,
    }


def _one_line(record: Record) -> str:
    return (
        f"Request {record.request_id} at {record.route}: {record.status} from "
        f"{record.replica or 'the gateway'} in {record.total_ms} ms, "
        f"{record.cached_tokens or 0} of {record.prompt_tokens or 0} prompt tokens seen cached."
    )

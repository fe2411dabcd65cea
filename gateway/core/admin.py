"""The admin port's routes and the metrics pages, which the core answers for any relay."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from time import time
from typing import Any

from msgspec.structs import replace
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from prefixgate.gateway.body import dumps
from prefixgate.gateway.core.control import OPERATIONS, controlled_model, named_model, steer
from prefixgate.gateway.core.core import Core
from prefixgate.gateway.core.replica_metrics import ReplicaMetrics
from prefixgate.gateway.core.status import Status
from prefixgate.gateway.core.traffic import Traffic
from prefixgate.gateway.core.trainer_routes import TRAINER_ROUTES, TrainerCall
from prefixgate.gateway.core.usage import UsageFiles
from prefixgate.gateway.errors import ApiError, quoted
from prefixgate.gateway.link.messages import (
    PUBLIC_METRICS,
    REPLICA_METRICS,
    AdminCall,
    AdminReply,
    ReloadStatus,
)
from prefixgate.gateway.records.usage import groups_in, hours_of
from prefixgate.gateway.timespec import period
from prefixgate.replicas.fleet import Fleet
from prefixgate.replicas.health.probe import ProbeClient
from prefixgate.replicas.replica import Conflict, FleetError, LastReplica, UnknownReplica
from prefixgate.replicas.tasks import Tasks, in_thread

_log = logging.getLogger(__name__)

PARTIAL_HEADER = "x-prefixgate-partial"
_METRICS_HEADERS = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
_STATUS_OF = {UnknownReplica: 404, LastReplica: 409, Conflict: 409}

_Route = Callable[[AdminCall], Awaitable[AdminReply]]


class AdminHandlers:
    def __init__(
        self,
        core: Core,
        fleet: Fleet,
        traffic: Traffic,
        status: Status,
        usage: UsageFiles,
        client: ProbeClient,
    ) -> None:
        self._core, self._fleet, self._traffic = core, fleet, traffic
        self._status, self._usage = status, usage
        self._replica_metrics = ReplicaMetrics(fleet.replicas, client)
        self._operations = Tasks()  # They go on even if the operator hangs up.
        self._routes: dict[tuple[str, str], _Route] = {
            ("GET", PUBLIC_METRICS): self._public_metrics,
            ("GET", REPLICA_METRICS): self._metrics_of_replicas,
            ("GET", "/metrics"): self._all_metrics,
            ("GET", "/admin/status"): self._overview,
            ("GET", "/admin/replicas"): self._replicas,
            ("GET", "/admin/gateways"): self._gateways,
            ("GET", "/admin/requests"): self._requests,
            ("GET", "/admin/request"): self._request,
            ("GET", "/admin/usage"): self._read_usage,
            ("POST", "/admin/replicas/drain"): self._drain,
            ("POST", "/admin/replicas/restart"): self._restart,
            ("POST", "/admin/models/restart"): self._restart_model,
            ("POST", "/admin/restart"): self._restart_all,
            **{("POST", f"/admin/{name}"): partial(self._steer, name) for name in OPERATIONS},
            **dict.fromkeys(TRAINER_ROUTES, self._serve_trainer),
        }

    async def answer(self, call: AdminCall) -> AdminReply:
        """Raises ApiError."""
        if route := self._routes.get((call.method, call.path)):
            return await route(call)
        other = "POST" if call.method == "GET" else "GET"
        if (other, call.path) in self._routes:
            raise ApiError(405, f"{call.path} takes {other}.")
        message = f"The admin port has no route {call.method} {quoted(call.path)}."
        if call.path.startswith("/models/"):  # The relay has taken off any name that it knows.
            message += " After /models/ must come the name of a model with `control: true`."
        raise ApiError(404, message)

    def close(self) -> None:
        self._operations.cancel()
        self._replica_metrics.close()

    async def _public_metrics(self, call: AdminCall) -> AdminReply:
        page = await self._traffic.public_metrics(self._reload_status(call))
        return AdminReply(page + call.process_metrics, headers=_METRICS_HEADERS)

    async def _all_metrics(self, call: AdminCall) -> AdminReply:
        page = await self._traffic.public_metrics(self._reload_status(call))
        page += await self._traffic.key_metrics(call.reload_status.gateway)
        return AdminReply(page + call.process_metrics, headers=_METRICS_HEADERS)

    async def _metrics_of_replicas(self, call: AdminCall) -> AdminReply:
        return AdminReply(await self._replica_metrics.render(), headers=_METRICS_HEADERS)

    async def _overview(self, call: AdminCall) -> AdminReply:
        draining = "draining" in call.query  # The relay that asks says so of itself.
        status = await self._status.overview(self._reload_status(call), draining=draining)
        return AdminReply(dumps(status))

    async def _replicas(self, call: AdminCall) -> AdminReply:
        return AdminReply(dumps(self._status.replicas()))

    async def _gateways(self, call: AdminCall) -> AdminReply:
        return AdminReply(dumps(self._status.gateways()))

    async def _requests(self, call: AdminCall) -> AdminReply:
        return AdminReply(dumps(await self._status.requests(call.query)))

    async def _request(self, call: AdminCall) -> AdminReply:
        return AdminReply(dumps(await self._status.request(call.query.get("id", ""))))

    async def _read_usage(self, call: AdminCall) -> AdminReply:
        query = call.query
        try:
            hours = hours_of(*period(query.get("since"), query.get("until"), time()))
            by = groups_in([query["by"]] if "by" in query else [])
        except ValueError as error:
            raise ApiError(400, str(error)) from None
        rows, gaps = await self._usage.read(*hours, by)
        if not gaps:
            return AdminReply(await in_thread(dumps, rows))
        marked = await in_thread(lambda: dumps([row | {"partial": True} for row in rows]))
        reasons = " ".join(gaps).encode("unicode_escape").decode()  # A header holds only ASCII.
        return AdminReply(marked, headers={PARTIAL_HEADER: reasons})

    async def _drain(self, call: AdminCall) -> AdminReply:
        replica, force = call.query.get("id", ""), bool(call.query.get("force"))
        return await self._operate(self._fleet.drain(replica, force=force), call)

    async def _restart(self, call: AdminCall) -> AdminReply:
        replica, force = call.query.get("id", ""), bool(call.query.get("force"))
        return await self._operate(self._fleet.restart([replica], force=force), call)

    async def _restart_model(self, call: AdminCall) -> AdminReply:
        """It has its own route, since an older gateway would ignore `model` and restart all."""
        model = named_model(self._core, call.query.get("model")).name
        work = self._fleet.restart(model=model, force=bool(call.query.get("force")))
        return await self._operate(work, call, model)

    async def _restart_all(self, call: AdminCall) -> AdminReply:
        force = bool(call.query.get("force"))
        return await self._operate(self._fleet.restart(None, force=force), call)

    async def _operate(
        self, work: Awaitable[None], call: AdminCall, model: str | None = None
    ) -> AdminReply:
        """Answer once the work has begun or, with `wait`, once it has ended.

        The answer lists the replicas of `model`, or else all.
        """
        task = self._operations.start(_explained(work))
        await asyncio.sleep(0)  # The fleet refuses what it will refuse before its first await.
        if task.done() or call.query.get("wait"):
            await asyncio.shield(task)
        replicas = self._status.replicas()
        return AdminReply(dumps([each for each in replicas if model in (None, each["model"])]))

    async def _steer(self, operation: str, call: AdminCall) -> AdminReply:
        if call.query:
            raise ApiError(400, "Give the options of this operation in a JSON body.")
        work = _explained(steer(self._core, self._fleet, operation, call.body))
        result = await asyncio.shield(self._operations.start(work))
        return AdminReply(dumps(result), status=502 if "error" in result else 200)

    async def _serve_trainer(self, call: AdminCall) -> AdminReply:
        """vLLM's routes name no model, so they mean the only one with `control` unless told."""
        controlled = [each.name for each in self._core.settings.models if each.control]
        name = call.query.get("model") or (controlled[0] if len(controlled) == 1 else None)
        asked = TrainerCall(self._core, self._fleet, controlled_model(self._core, name).name, call)
        work = _explained(TRAINER_ROUTES[call.method, call.path](asked))
        reply: AdminReply = await asyncio.shield(self._operations.start(work))
        return reply

    def _reload_status(self, call: AdminCall) -> ReloadStatus:
        problem = call.reload_status.problem or self._fleet.problem
        return replace(call.reload_status, problem=problem)


async def _explained(work: Awaitable[Any]) -> Any:
    try:
        return await work
    except FleetError as error:
        _log.warning("%s", error)
        raise ApiError(_STATUS_OF.get(type(error), 500), str(error)) from None

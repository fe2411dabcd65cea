"""Answers the questions that relays put to the core, for themselves or for an operator."""

import asyncio
import logging
from collections.abc import Awaitable
from time import monotonic
from typing import Any

from prefixgate.gateway.body import dumps
from prefixgate.gateway.core.core import Core
from prefixgate.gateway.core.crashes import Crashes
from prefixgate.gateway.core.ledgers import owner_of, usage_of
from prefixgate.gateway.core.status import Status
from prefixgate.gateway.core.steering import steer
from prefixgate.gateway.core.traffic import Traffic
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.link import messages as m
from prefixgate.gateway.metrics.replicas import ReplicaMetrics
from prefixgate.gateway.tasks import Tasks
from prefixgate.replicas.errors import Conflict, FleetError, LastReplica, UnknownReplica
from prefixgate.replicas.fleet import Fleet
from prefixgate.replicas.health.probe import new_client

_log = logging.getLogger(__name__)

_STATUS_OF = {UnknownReplica: 404, LastReplica: 409, Conflict: 409}


class Desk:
    def __init__(self, core: Core, fleet: Fleet, traffic: Traffic) -> None:
        self._core, self._fleet, self._traffic = core, fleet, traffic
        self._client = new_client()
        self.crashes = Crashes(core, fleet, self._client)
        self._engine_metrics = ReplicaMetrics(fleet.replicas, self._client)
        self._status = Status(core, traffic)
        self._operations = Tasks()

    async def answer(
        self, question: m.Failure | m.Locate | m.Usage | m.Preview | m.Operate | m.Steer
    ) -> Any:
        match question:
            case m.Failure():
                self._traffic.attempt_failed(question.replica, monotonic())
                return await self.crashes.judge(question)
            case m.Locate(response, thorough):
                if (holder := self._core.stored.holder(response)) or not thorough:
                    return holder or m.Holder()
                return await owner_of(self._core.peers, response)
            case m.Usage():
                return dumps(await usage_of(self._core.peers, question))
            case m.Preview(name, job):
                model = self._core.models.get(name)
                if model and (grant := model.preview(job, monotonic())):
                    return grant
                raise ApiError(503, f"No replica of {name} is ready. Try again later.")
            case m.Operate():
                return await self._operate(question)
            case m.Steer():  # The work goes on even if the asker leaves.
                work = _explained(steer(self._core, self._fleet, question))
                return await asyncio.shield(self._operations.start(work))

    async def show(self, show: m.Show) -> bytes:
        status, standing = self._status, show.standing or m.Standing()
        standing.problem = standing.problem or self._fleet.problem
        match show.page:
            case "metrics":
                return self._traffic.render(standing)
            case "engine_metrics":
                return await self._engine_metrics.render()
            case "status":
                return dumps(status.overview(standing))
            case "request":
                return dumps(await status.request(show.id))
            case "requests":
                return dumps(status.requests(show.filters or {}))
            case "replicas" | "gateways":
                return dumps(getattr(status, show.page)())

    async def close(self) -> None:
        self._operations.cancel()
        self._engine_metrics.close()
        self.crashes.close()
        await self._client.aclose()

    async def _operate(self, order: m.Operate) -> None:
        """The work goes on even if the asker leaves."""
        task = self._operations.start(_explained(self._carry_out(order)))
        await asyncio.sleep(0)  # The fleet refuses what it will refuse before its first await.
        if task.done() or order.wait:
            await asyncio.shield(task)

    async def _carry_out(self, order: m.Operate) -> None:
        name, force = order.replica, order.force
        if order.operation == "drain":
            await self._fleet.drain(name or "", force=force)
        else:
            await self._fleet.restart([name] if name else None, force=force)


async def _explained(work: Awaitable[Any]) -> Any:
    try:
        return await work
    except FleetError as error:
        _log.warning("%s", error)
        raise ApiError(_STATUS_OF.get(type(error), 500), str(error)) from None

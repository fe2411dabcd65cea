"""Answers the relays' calls to the core, both their own and those of an operator."""

import asyncio
import logging
from collections.abc import Awaitable, Collection
from contextlib import suppress
from itertools import chain
from time import monotonic
from typing import Any

from prefixgate.gateway.body import dumps
from prefixgate.gateway.core.control import steer
from prefixgate.gateway.core.core import Core
from prefixgate.gateway.core.crashes import CrashDetector
from prefixgate.gateway.core.peer import RelayPeer
from prefixgate.gateway.core.replica_metrics import ReplicaMetrics
from prefixgate.gateway.core.status import Status
from prefixgate.gateway.core.traffic import Traffic
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.link import messages as m
from prefixgate.gateway.link.messages import (
    FindTenant,
    Flush,
    QueryUsage,
    Question,
    ResponseOwner,
    Rows,
)
from prefixgate.gateway.link.rpc import NoAnswer
from prefixgate.gateway.records.usage import Counts, Slot, added_up
from prefixgate.replicas.fleet import Fleet
from prefixgate.replicas.health.probe import ProbeClient
from prefixgate.replicas.replica import Conflict, FleetError, LastReplica, UnknownReplica
from prefixgate.replicas.tasks import Tasks

_log = logging.getLogger(__name__)

_STATUS_OF = {UnknownReplica: 404, LastReplica: 409, Conflict: 409}


# Reads the relays' usage files as one, wherever they are.


async def usage_of(peers: Collection[RelayPeer], asked: QueryUsage) -> list[dict[str, Any]]:
    """Relays that share a file read it once."""
    peers = list(peers)
    files = await asyncio.gather(*(_ask(peer, Flush(), str | None) for peer in peers))
    readers = {file: peer for file, peer in zip(files, peers, strict=True) if file}.values()
    rpc = (Rows(asked.first_hour, asked.last_hour, peer in readers) for peer in peers)
    kind = list[tuple[Slot, Counts]]
    rows = await asyncio.gather(*map(lambda peer, rows: _ask(peer, rows, kind), peers, rpc))
    return await asyncio.to_thread(added_up, chain(*filter(None, rows)), asked.by)


async def owner_of(peers: Collection[RelayPeer], response: str) -> ResponseOwner:
    tenants = await asyncio.gather(
        *(_ask(peer, FindTenant(response), str | None) for peer in peers)
    )
    return ResponseOwner("", next((tenant for tenant in tenants if tenant is not None), None))


async def _ask(peer: RelayPeer, question: Question, kind: Any) -> Any:
    with suppress(NoAnswer):
        return await peer.rpc.ask(question, kind)
    return None


class AdminHandlers:
    """Answers the questions that relays put to the core, for themselves or for an operator."""

    def __init__(self, core: Core, fleet: Fleet, traffic: Traffic) -> None:
        self._core, self._fleet, self._traffic = core, fleet, traffic
        self._client = ProbeClient()
        self.crashes = CrashDetector(core, fleet, self._client)
        self._engine_metrics = ReplicaMetrics(fleet.replicas, self._client)
        self._status = Status(core, traffic)
        self._operations = Tasks()

    async def answer(
        self, question: m.AttemptFailed | m.Locate | m.QueryUsage | m.Preview | m.Operate | m.Steer
    ) -> Any:
        match question:
            case m.AttemptFailed():
                self._traffic.attempt_failed(question.replica, monotonic())
                return await self.crashes.judge(question)
            case m.Locate(response, thorough):
                if (holder := self._core.stored.holder(response)) or not thorough:
                    return holder or m.ResponseOwner()
                return await owner_of(self._core.peers, response)
            case m.QueryUsage():
                return dumps(await usage_of(self._core.peers, question))
            case m.Preview(name, job):
                model = self._core.models.get(name)
                if model and (grant := model.preview(job, monotonic())):
                    return grant
                raise ApiError(503, f"No replica of {name} is ready. Try again later.")
            case m.Operate():
                return await self._operate(question)
            case m.Steer():  # The work goes on even if the asker leaves.
                work = _explained(steer(self._core, self._fleet, question.operation, question.body))
                return await asyncio.shield(self._operations.start(work))

    async def show(self, show: m.Show) -> bytes:
        status, reload_status = self._status, show.reload_status or m.ReloadStatus()
        reload_status.problem = reload_status.problem or self._fleet.problem
        match show.page:
            case "metrics":
                return self._traffic.render(reload_status)
            case "engine_metrics":
                return await self._engine_metrics.render()
            case "status":
                return dumps(status.overview(reload_status))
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

"""Waiting for a launched engine's first answer."""

import asyncio
import logging
from time import monotonic

from prefixgate.replicas.health.probe import Probe
from prefixgate.replicas.process.engine import EngineProcess
from prefixgate.replicas.process.output import Output
from prefixgate.replicas.replica import Replica
from prefixgate.replicas.writer import Context

_log = logging.getLogger(__name__)
_PROGRESS_S = 15  # Between reports.
_ANSWER_S = 5


async def comes_up(replica: Replica, process: EngineProcess, port: int, context: Context) -> bool:
    """False after `start_timeout_s`."""
    probe = Probe(context.client, replica)

    async def is_ours() -> bool:
        """Another server may have taken the port while the engine was loading."""
        if await process.listens_on(port):
            return True
        served = await probe.models(_ANSWER_S)  # An engine in a container is no descendant of ours.
        return isinstance(served, list) and any(m["id"] == replica.model for m in served)

    began, reports = monotonic(), 1
    while (waited := monotonic() - began) < context.settings.health.start_timeout_s:
        if await probe.health(_ANSWER_S) is None and await is_ours():
            return True
        if waited >= reports * _PROGRESS_S:
            reports += 1
            message = "Replica %s has been starting for %.0f s: %s"
            _log.info(message, replica.id, waited, Output(process.run.tail).last_line())
        await asyncio.sleep(min(0.03 + waited / 10, 0.5))
    return False

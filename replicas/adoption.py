"""Finding the engines that an earlier gateway left running, and ending the unwanted ones."""

import asyncio
import logging
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from prefixgate.replicas.health.probe import Probe
from prefixgate.replicas.process.engine import EngineProcess
from prefixgate.replicas.process.state import RunState, read_state
from prefixgate.replicas.replica import Pool, Replica
from prefixgate.replicas.tasks import first
from prefixgate.replicas.writer import Context

_log = logging.getLogger(__name__)
_POLL_S = 0.2
_ANSWER_S = 5
_GRACE_S = 3


@dataclass(slots=True, frozen=True)
class Survivor:
    process: EngineProcess
    state: RunState


def find_survivors(
    context: Context, pools: Collection[Pool]
) -> tuple[list[Survivor], list[EngineProcess]]:
    """The live ones of these pools, and the strays: all that is left of any other run."""
    survivors: dict[str, Survivor] = {}
    strays = []
    for run in context.machine.earlier_runs():
        process, state = EngineProcess(run), read_state(run)
        wanted = state and state.launch.pool in pools and state.id not in survivors
        if state and wanted and not process.ending:
            survivors[state.id] = Survivor(process, state)
        else:
            strays.append(process)
        if state:
            context.machine.gpus.keep(process, state.gpus, state.launch.need)
    in_order = sorted(survivors, key=lambda name: (len(name), name))
    return [survivors[name] for name in in_order], strays


async def dismiss(process: EngineProcess, context: Context, hurry: asyncio.Event) -> None:
    """The gateway that launched it may still be finishing streams on it."""
    try:
        if not process.ending and (state := read_state(process.run)):
            _log.info("Stopping replica %s, whose model is no longer in the settings.", state.id)
            replica = Replica(state.id, state.launch.model.name, state.url, state.key)
            await first(until_idle(replica, context), hurry.wait())
        await process.terminate(_GRACE_S)
        await process.kill()
        process.run.remove()
        context.machine.gpus.release(process)
    finally:
        process.let_go()


async def until_idle(replica: Replica, context: Context) -> bool:
    """By the engine's gauges, which count an earlier gateway's requests. False at the time-out."""
    probe = Probe(context.client, replica)
    with suppress(TimeoutError):
        async with asyncio.timeout(context.settings.health.drain_timeout_s):
            while (metrics := await probe.metrics(_ANSWER_S)) and metrics.busy:  # noqa: ASYNC110
                await asyncio.sleep(_POLL_S)
            return True
    return False

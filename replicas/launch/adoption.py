"""Adoption of the engines that an earlier gateway left running, by way of their state files."""

import asyncio
import logging
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import msgspec

from prefixgate.replicas.control.desired import Orders
from prefixgate.replicas.health.probe import Probe
from prefixgate.replicas.launch.command import Launch
from prefixgate.replicas.launch.process import EngineProcess
from prefixgate.replicas.launch.runtime_dir import LOOPBACK, RunDir
from prefixgate.replicas.lifecycle import FleetContext
from prefixgate.replicas.ray.node import Node
from prefixgate.replicas.replica import Pool, Replica, ReplicaFailure
from prefixgate.replicas.tasks import first
from prefixgate.replicas.tiers.flags import Tiers

_log = logging.getLogger(__name__)
_POLL_S = 0.2
_ANSWER_S = 5
_GRACE_S = 3


class RunState(msgspec.Struct, kw_only=True):
    """What a gateway writes down of each engine, so that a successor can adopt it.

    This is a stored format, so a new field needs a default.
    """

    version: Literal[1] = 1
    id: str
    launch: Launch  # Whole, so that a replica can go back to it if new settings fail.
    port: int
    key: str
    gpus: tuple[str, ...]
    tiers: Tiers = Tiers()
    ready: bool = False  # It has been, at some time.
    generation: int = 0
    restarts: int = 0
    last_failure: ReplicaFailure | None = None
    orders: Orders = Orders()  # Only read, and moved to the state store, which now has them.
    emptied_at: float | None = None
    start_s: float | None = None  # It took this long to become ready.
    node: Node | None = None  # It runs on this node of a Ray cluster.

    @property
    def url(self) -> str:
        return f"http://{self.node.host if self.node else LOOPBACK}:{self.port}"

    def save(self, run: RunDir) -> None:
        with suppress(OSError):  # It serves all the same, and a successor would replace it.
            run.write(run.state, msgspec.json.encode(self))


def read_state(run: RunDir) -> RunState | None:
    try:
        return msgspec.json.decode(run.state.read_bytes(), type=RunState)
    except (OSError, ValueError):
        return None


@dataclass(slots=True, frozen=True)
class Survivor:
    """An engine that an earlier gateway left running."""

    process: EngineProcess
    state: RunState


def find_survivors(
    context: FleetContext, pools: Collection[Pool]
) -> tuple[list[Survivor], list[EngineProcess]]:
    """The live ones of these pools, and the strays: all that is left of any other run."""
    survivors: dict[str, Survivor] = {}
    strays = []
    for run in context.machine.earlier_runs():
        state = read_state(run)
        process = state.node.process(run) if state and state.node else EngineProcess(run)
        wanted = state and state.launch.pool in pools and state.id not in survivors
        if state and wanted and not process.ending:
            survivors[state.id] = Survivor(process, state)
        else:
            strays.append(process)
        if state:
            context.machine.gpus.keep(process, state.gpus, state.launch.need)
        if state and state.node and context.cluster and not process.ending:
            context.cluster.occupy(process, state.node, state.gpus)
    in_order = sorted(survivors, key=lambda name: (len(name), name))
    return [survivors[name] for name in in_order], strays


async def dismiss(process: EngineProcess, context: FleetContext, hurry: asyncio.Event) -> None:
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
        if context.cluster:
            context.cluster.vacate(process)
    finally:
        process.let_go()


async def until_idle(replica: Replica, context: FleetContext) -> bool:
    """Wait until the engine's own gauges show no work, and return False if time runs out.

    Those gauges also count the requests of an earlier gateway.
    """
    probe = Probe(context.client, replica)
    with suppress(TimeoutError):
        async with asyncio.timeout(context.settings.health.drain_timeout_s):
            while (metrics := await probe.metrics(_ANSWER_S)) and metrics.busy:  # noqa: ASYNC110
                await asyncio.sleep(_POLL_S)
            return True
    return False

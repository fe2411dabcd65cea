"""The launcher through which a supervisor starts its engine: on this machine, or on a Ray node.

A node's agent runs the local launcher there, so both give an engine the same flags and tiers.
"""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from prefixgate.replicas.launch.command import Launch
from prefixgate.replicas.launch.gpus import device_of
from prefixgate.replicas.launch.machine import Machine
from prefixgate.replicas.launch.process import EngineProcess, launch_engine
from prefixgate.replicas.launch.runtime_dir import RunDir
from prefixgate.replicas.tasks import in_thread
from prefixgate.replicas.tiers import folder, janitor
from prefixgate.replicas.tiers.choice import TierChooser, TierRequest
from prefixgate.replicas.tiers.disks import DiskHost
from prefixgate.replicas.tiers.flags import NIXL_PORT, Tiers


class Choice(Struct, frozen=True, kw_only=True):
    """What a machine has decided for one run."""

    tiers: Tiers
    port: int
    side_port: int  # This is the first of NIXL's, or 0.
    notes: list[tuple[int, str]]  # These are for the gateway's log, each with its level.


class RunSpec(Struct, frozen=True, kw_only=True):
    """All that is needed to start one run."""

    launch: Launch
    tiers: Tiers
    port: int
    side_port: int
    key: str
    gpus: tuple[str, ...]
    start_timeout_s: float


class Launcher(DiskHost, Protocol):
    """Each of its calls may raise OSError."""

    async def choose(self, launch: Launch, tiers: TierRequest, port: int, side_port: int) -> Choice:
        """Decide a run's tiers. The ports are reserved on the gateway's machine."""

    async def weights_changed(self, launch: Launch, request: TierRequest, tiers: Tiers) -> bool:
        """Whether the weights changed while the engine loaded, so nobody knows which it has."""

    def start(self, run: RunDir, spec: RunSpec, log: Path) -> EngineProcess: ...


class LocalLauncher:
    def __init__(self, machine: Machine) -> None:
        self.host, self._memory = machine.host, machine.memory

    async def choose(self, launch: Launch, tiers: TierRequest, port: int, side_port: int) -> Choice:
        chooser = TierChooser(launch, tiers, self._memory)
        chosen = await chooser.choose()
        return Choice(tiers=chosen, port=port, side_port=side_port, notes=chooser.notes)

    async def weights_changed(self, launch: Launch, request: TierRequest, tiers: Tiers) -> bool:
        return await TierChooser(launch, request, self._memory).weights_changed(tiers)

    def start(self, run: RunDir, spec: RunSpec, log: Path) -> EngineProcess:
        launch, devices = spec.launch, [*map(device_of, spec.gpus)]
        env = launch.env(devices, spec.key, spec.start_timeout_s, self.host)
        if spec.side_port:
            env.setdefault(NIXL_PORT, str(spec.side_port))
        return launch_engine(run, launch.argv(spec.port, run, spec.tiers, self.host), env, log)

    @asynccontextmanager
    async def janitor(
        self, disk: Path
    ) -> AsyncIterator[tuple[asyncio.StreamReader, asyncio.StreamWriter]]:
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-P", "-m", janitor.__name__, disk, stdin=pipe, stdout=pipe
        )
        assert process.stdin is not None
        assert process.stdout is not None
        try:
            yield process.stdout, process.stdin
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    async def empty(self, weights: Path) -> None:
        await in_thread(folder.empty, weights)

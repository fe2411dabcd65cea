"""The launcher for one node of a Ray cluster, which asks that node's agent to do the work."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from typing import TypeVar

from msgspec import Struct, convert, msgpack

from prefixgate.replicas.launch.command import Launch, event_source
from prefixgate.replicas.launch.launcher import Choice, RunSpec
from prefixgate.replicas.launch.process import EngineProcess, start_shim
from prefixgate.replicas.launch.runtime_dir import RunDir
from prefixgate.replicas.ray import wire
from prefixgate.replicas.tiers.choice import TierRequest
from prefixgate.replicas.tiers.flags import Tiers

_T = TypeVar("_T")
_TUNNEL = (sys.executable, "-P", "-m", "prefixgate.replicas.ray.tunnel")
_ANSWER_S = 600  # Choosing tiers may ask the hub, and emptying a large disk takes minutes.
_GONE_S = 60


class Watch(wire.Request, frozen=True):
    """The agent answers once, and then stays for as long as this connection is open."""


class Choose(wire.Request, frozen=True):
    """Give the `Choice` for a run, with these ports if they are free."""

    launch: Launch
    tiers: TierRequest
    port: int
    side_port: int


class CheckWeights(wire.Request, frozen=True):
    """Say whether the weights have changed since these tiers were chosen."""

    launch: Launch
    request: TierRequest
    tiers: Tiers


class AwaitEnd(wire.Request, frozen=True):
    """Answer once no process of this run is left."""

    id: str


class Janitor(wire.Request, frozen=True):
    """Join this connection to a janitor of that folder."""

    disk: str


class Empty(wire.Request, frozen=True):
    """Delete the blocks in this subfolder of a disk tier."""

    folder: str


class Answer(Struct, frozen=True):
    value: object = None
    error: str | None = None


class Node(Struct, frozen=True):
    """A `Launcher`. Each of its calls raises OSError if it fails there or cannot get there."""

    agent: wire.AgentAddress

    @property
    def host(self) -> str:
        return self.agent.host

    async def choose(self, launch: Launch, tiers: TierRequest, port: int, side_port: int) -> Choice:
        return await self._call(Choose(launch, tiers, port, side_port), Choice)

    async def weights_changed(self, launch: Launch, request: TierRequest, tiers: Tiers) -> bool:
        return await self._call(CheckWeights(launch, request, tiers), bool)

    def start(self, run: RunDir, spec: RunSpec, log: Path) -> EngineProcess:
        model, sockets = spec.launch.model, []
        for rank in range(model.ranks if spec.launch.kv_events else 0):
            sockets += [file.name for file in event_source(run, model).of_rank(rank).files()]
        order = wire.TunnelOrder(self.agent, wire.Run(run.mark, msgpack.encode(spec)), sockets)
        run.write(run.tunnel_order, msgpack.encode(order))
        env = {**os.environ, "VLLM_API_KEY": spec.key}
        return start_shim(run, [*_TUNNEL, str(run.folder)], env, log, self.process)

    def process(self, run: RunDir) -> EngineProcess:
        return _RemoteProcess(run, self)

    @asynccontextmanager
    async def janitor(self, disk: Path) -> AsyncIterator[wire.Streams]:
        reader, writer = await wire.connect(self.agent, Janitor(str(disk)))
        with closing(writer):
            yield reader, writer

    async def empty(self, weights: Path) -> None:
        await self._call(Empty(str(weights)), bool)

    async def until_ended(self, run: RunDir) -> None:
        await self._call(AwaitEnd(run.mark), bool)

    @asynccontextmanager
    async def watch(self) -> AsyncIterator[asyncio.StreamReader]:
        """Keep the agent there. Reading ends when it has gone."""
        reader, writer = await wire.connect(self.agent, Watch())
        with closing(writer):
            async with asyncio.timeout(wire.SILENT_S):
                await wire.receive(reader)
            yield reader

    async def _call(self, request: wire.Request, kind: type[_T]) -> _T:
        reader, writer = await wire.connect(self.agent, request)
        with closing(writer):
            async with asyncio.timeout(_ANSWER_S):
                answer = msgpack.decode(await wire.receive(reader), type=Answer)
        if answer.error is not None:
            raise OSError(f"on the node {self.host}: {answer.error}")
        return convert(answer.value, kind)


class _RemoteProcess(EngineProcess):
    """An engine on a node. The process here is its tunnel, which notes what the agent tells."""

    def __init__(self, run: RunDir, node: Node) -> None:
        super().__init__(run)
        self._node = node

    @property
    def engine_pid(self) -> int | None:
        return self._news().pid

    async def exit(self) -> str:
        ending = await super().exit()
        return self._news().ending or f"lost its tunnel, which {ending}"

    async def listens_on(self, port: int) -> bool:
        return self._news().listens

    async def kill(self) -> None:
        """A node that does not answer is taken to have ended it, as it does when cut off."""
        await super().kill()
        if not (self._news().ending or "").startswith(wire.LOST):
            with suppress(OSError):
                async with asyncio.timeout(_GONE_S):
                    await self._node.until_ended(self.run)

    def _news(self) -> wire.RunNews:
        try:
            return msgpack.decode(self.run.tunnel_news.read_bytes(), type=wire.RunNews)
        except OSError:
            return wire.RunNews()

"""Runs one gateway's engines on a node, with the same code that launches them locally.

The actors that hold a node's GPUs start it, but it is no part of Ray: a lost head ends every actor,
and the engines must outlive that. It stays for as long as the gateway has a connection to it. It is
the only holder of its runtime folder, so if it is killed, the shims end their engines.
"""

import asyncio
import hmac
import os
import secrets
import signal
import socket
import sys
from collections.abc import Awaitable
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from time import monotonic

from msgspec import DecodeError, msgpack, structs

from prefixgate.config.errors import SettingsError
from prefixgate.replicas.launch.command import Launch, find_command
from prefixgate.replicas.launch.launcher import Choice, LocalLauncher, RunSpec
from prefixgate.replicas.launch.machine import Machine
from prefixgate.replicas.launch.process import EngineProcess
from prefixgate.replicas.launch.runtime_dir import RunDir
from prefixgate.replicas.ray import node, wire
from prefixgate.replicas.tasks import Changes, Tasks, first
from prefixgate.replicas.tiers.choice import engines_of, shares_memory
from prefixgate.replicas.tiers.memory import Demand

_FIRST_S = 30  # The gateway has this long to connect, once an actor has asked for the agent.
_LINGER_S = 3  # The agent ends this long after the last connection has closed.
_KEY_S = 5  # A connection has this long to show the key.
_POLL_S = 0.2
_CHUNK_BYTES = 1 << 16
_MOST_UNSENT_BYTES = 4 << 20  # Beyond this, output is dropped, so that it cannot block the engine.
_GRACE_S = 3  # An engine that has lost its tunnel is killed if it has not stopped by then.

_Request = (
    wire.Run
    | wire.Events
    | node.Watch
    | node.Choose
    | node.CheckWeights
    | node.AwaitEnd
    | node.Janitor
    | node.Empty
)


@dataclass(slots=True)
class _Engine:
    spec: RunSpec
    run: RunDir
    ending: bool = False
    gone: asyncio.Event = field(default_factory=asyncio.Event)


class Agent:
    def __init__(self, host: str, gpus: float) -> None:
        """`gpus` is the number that Ray knows the node to have."""
        self._host, self._gpus = host, gpus
        self._key = secrets.token_hex(wire.KEY_BYTES // 2)
        self._machine = Machine(None, host)
        self._launcher = LocalLauncher(self._machine)
        self._engines: dict[str, _Engine] = {}  # By the gateway's id for each run.
        self._connections, self._changes = Tasks(), Changes()
        self._open = 0  # This many connections have shown the key.
        self._leave_at = monotonic() + _FIRST_S
        self._actors = Tasks()  # Each holds the connection of one actor.

    async def serve(self, local: socket.socket) -> None:
        """Serve the gateway on a free port, and tell that port to the actors that ask `local`."""
        port = self._machine.take_port()
        address = wire.AgentAddress(self._host, port, self._key)
        stopping = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
        server = await asyncio.start_server(self._accept, self._host, port)
        actors = await asyncio.start_unix_server(partial(self._accept_actor, address), sock=local)
        try:
            await first(self._until_unused(), stopping.wait())
        finally:
            server.close()
            actors.close()
            await self._connections.close()
            await asyncio.gather(*(each.gone.wait() for each in list(self._engines.values())))
            self._machine.close()
            await self._actors.close()  # They hold the GPUs until the engines have gone.

    async def _until_unused(self) -> bool:
        while self._open or monotonic() < self._leave_at:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)
        return True

    def _accept_actor(
        self, address: wire.AgentAddress, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._actors.start(self._greet_actor(address, reader, writer))

    async def _greet_actor(
        self, address: wire.AgentAddress, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """The connection stays open, so that the actor notices when this process ends."""
        with closing(writer), suppress(OSError):
            if wire.peer_uid(writer.get_extra_info("socket")) == os.getuid():
                self._leave_at = monotonic() + _FIRST_S
                wire.send(writer, address)
                await reader.read(1)  # An actor sends nothing, so this returns when it has ended.

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._connections.start(self._handle(reader, writer))

    async def _handle(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, EOFError):
            async with asyncio.timeout(_KEY_S):
                key = await reader.readexactly(wire.KEY_BYTES)
            if not hmac.compare_digest(key, self._key.encode()):
                return
            wire.break_when_silent(writer)
            self._open += 1
            try:
                request = msgpack.decode(await wire.receive(reader), type=_Request)
                await self._dispatch(request, reader, writer)
            except DecodeError as error:  # A model's settings may name a file that is not here.
                wire.send(writer, node.Answer(error=str(error)))
            finally:
                self._open -= 1
                self._leave_at = monotonic() + _LINGER_S

    async def _dispatch(
        self, request: _Request, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        match request:
            case wire.Run(id_, spec):
                try:
                    ending = await self._run(
                        id_, msgpack.decode(spec, type=RunSpec), reader, writer
                    )
                except (OSError, ValueError, DecodeError, SettingsError) as error:
                    ending = f"could not be launched on the node {self._host}: {error}"
                wire.send(writer, wire.RunNews(ending=ending))
            case wire.Events(id_, name) if id_ in self._engines:
                path = self._engines[id_].run.folder / Path(name).name
                await wire.join((reader, writer), await asyncio.open_unix_connection(path))
            case node.Watch():
                wire.send(writer, node.Answer())
                await reader.read()
            case node.Janitor(disk):
                async with self._launcher.janitor(Path(disk)) as streams:
                    await first(wire.join((reader, writer), streams), writer.wait_closed())
            case node.Choose():
                await _answer(writer, self._choose(request))
            case node.CheckWeights(launch, tier_request, tiers):
                await _answer(writer, self._launcher.weights_changed(launch, tier_request, tiers))
            case node.Empty(folder):
                await _answer(writer, self._launcher.empty(Path(folder)))
            case node.AwaitEnd(id_):
                await _answer(writer, self._changes.until(lambda: id_ not in self._engines))

    async def _choose(self, asked: node.Choose) -> Choice:
        launch, machine = _found_here(asked.launch), self._machine
        machine.memory.demand = self._demand(launch, asked)
        choice = await self._launcher.choose(launch, asked.tiers, asked.port, asked.side_port)
        folder = choice.tiers.disk
        in_use = any(each.spec.tiers.disk == folder for each in self._engines.values())
        if folder and launch.model.control and not in_use:
            # The weights may have been updated while no replica of the model ran here.
            await self._launcher.empty(Path(folder))
        port, side_port = machine.take_port(asked.port), asked.side_port
        if side_port:
            side_port = machine.take_port(side_port, launch.side_ports)
        for each in (port, side_port):  # The gateway keeps its replicas' ports apart.
            machine.release_port(each)
        return structs.replace(choice, port=port, side_port=side_port)

    def _demand(self, launch: Launch, asked: node.Choose) -> Demand:
        """Return what may come to need this node's memory.

        Ray may yet put a replica on any GPU here. So every GPU counts for a share, apart from those
        whose engines have a host tier of a stated size.
        """
        specs = [each.spec for each in self._engines.values()]
        fixed = [each for each in specs if not shares_memory(each.launch)]
        engines = engines_of(launch) + sum(engines_of(each.launch) for each in specs)
        sleepers = asked.tiers.sleepers
        return Demand(
            engines=max(engines, int(self._gpus)),
            fixed_bytes=sum(each.tiers.host_bytes for each in fixed),
            weight=self._gpus - sum(each.launch.need.amount for each in fixed),
            sleepers=tuple(
                model
                for position, model in enumerate(sleepers)
                if sleepers[:position].count(model) * model.gpus_per_replica < self._gpus
            ),
        )

    async def _run(
        self, id_: str, spec: RunSpec, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> str:
        """Run an engine until it exits or its tunnel has gone, and return how it ended."""
        for other in list(self._engines.values()):
            if other.ending and not {*other.spec.gpus}.isdisjoint(spec.gpus):
                await other.gone.wait()  # It was given up while this node was cut off.
        run = self._machine.new_run()
        try:
            run.state.touch()  # The shim then leaves the exit status here to be read.
            os.mkfifo(log := run.folder / "log", 0o600)
            output = os.open(log, os.O_RDWR | os.O_NONBLOCK)
        except OSError:
            run.remove()
            raise
        engine = self._engines[id_] = _Engine(spec, run)
        asyncio.get_running_loop().add_reader(output, _pass_output, output, writer)
        launch, memory, process = spec.launch, self._machine.memory, None
        memory.take(id_, engines_of(launch), spec.tiers.host_bytes, shared=shares_memory(launch))
        try:
            found = structs.replace(spec, launch=_found_here(launch))
            process = self._launcher.start(run, found, log)
            return await first(
                process.exit(),
                _pass_stops_on(reader, process),
                self._announce(id_, process, writer),
            )
        finally:
            engine.ending = True
            await asyncio.shield(self._clear_up(id_, engine, process, output, writer))

    async def _announce(
        self, id_: str, process: EngineProcess, writer: asyncio.StreamWriter
    ) -> str:
        """Tell the tunnel the engine's pid, and again once it listens."""
        await process.started()
        wire.send(writer, wire.RunNews(pid=process.pid))
        while not await process.listens_on(self._engines[id_].spec.port):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)
        self._machine.memory.mark_allocated(id_)
        process.run.free_memory()  # Its processes have mapped the memory, so it ends with them.
        wire.send(writer, wire.RunNews(pid=process.pid, listens=True))
        return await process.exit()

    async def _clear_up(
        self,
        id_: str,
        engine: _Engine,
        process: EngineProcess | None,
        output: int,
        writer: asyncio.StreamWriter,
    ) -> None:
        try:
            if process:
                await process.terminate(_GRACE_S)
                await process.kill()
            _pass_output(output, writer)
        finally:
            asyncio.get_running_loop().remove_reader(output)
            os.close(output)
            engine.run.remove()
            self._machine.memory.release(id_)
            del self._engines[id_]
            engine.gone.set()
            self._changes.notify()


async def _pass_stops_on(reader: asyncio.StreamReader, process: EngineProcess) -> str:
    """Pass each request to stop on, until the tunnel has gone."""
    await process.started()
    with suppress(OSError):
        while await reader.read(1):
            process.ask_to_stop()
    return "lost its tunnel"


def _pass_output(output: int, writer: asyncio.StreamWriter) -> None:
    with suppress(BlockingIOError):
        data = os.read(output, _CHUNK_BYTES)
        if (
            not writer.is_closing()
            and writer.transport.get_write_buffer_size() < _MOST_UNSENT_BYTES
        ):
            wire.send(writer, wire.RunNews(output=data))


async def _answer(writer: asyncio.StreamWriter, work: Awaitable[object]) -> None:
    try:
        value = await work
        wire.send(writer, node.Answer(True if value is None else value))
    except (OSError, ValueError, SettingsError) as error:
        wire.send(writer, node.Answer(error=str(error).rstrip(".")))


def _found_here(launch: Launch) -> Launch:
    """Raises SettingsError if this node lacks the program."""
    return replace(launch, command=find_command(launch.model))


def _main(name: str, host: str, gpus: str) -> None:
    local = socket.socket(socket.AF_UNIX)
    try:
        local.bind(f"\0{name}")
    except OSError:  # Another actor was quicker.
        return
    local.listen()
    if not os.fork():  # Ray ends the children of an actor, so this must not be one.
        asyncio.run(Agent(host, float(gpus)).serve(local))


if __name__ == "__main__":
    _main(*sys.argv[1:])

"""The connections to a node's agent, and what a tunnel and an agent say to each other.

A connection begins with the agent's key, and nothing is read further until that is right. One
framed request follows, which says what the rest of the connection is for. Every replica has a
tunnel that imports this, so it imports little.
"""

import asyncio
import socket
import struct
from contextlib import suppress
from importlib.metadata import version
from typing import IO

from msgspec import Struct, msgpack

VERSION = f"{version('prefixgate')}/1"  # The last part goes up with any change to the messages.
KEY_BYTES = 48
LOST = "was lost with its node"  # An ending begins like this if it did not come from the agent.
SILENT_S = 20  # A connection breaks once the other machine has not answered for this long.

_LENGTH_BYTES = 4
_CONNECT_S = 10
_CHUNK_BYTES = 1 << 16

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class AgentAddress(Struct, frozen=True):
    """Where a node's agent listens. It is stored in state files, so a new field needs a default."""

    host: str
    port: int
    key: str

    def __repr__(self) -> str:
        return f"AgentAddress({self.host}:{self.port})"  # Its key must not reach a log.


class Request(Struct, frozen=True, tag=True):
    """The base of what may open a connection."""


class Run(Request, frozen=True):
    """Run an engine until this connection closes. Any further byte asks it to stop."""

    id: str
    spec: bytes  # This is a `RunSpec`, which a tunnel has no need to read.


class Events(Request, frozen=True):
    """Join this connection to one of the sockets on which a run publishes its KV events."""

    id: str
    name: str


class RunNews(Struct, omit_defaults=True):
    """What an agent tells a tunnel of its engine."""

    output: bytes = b""
    pid: int | None = None
    listens: bool = False
    ending: str | None = None


class TunnelOrder(Struct, frozen=True):
    agent: AgentAddress
    run: Run
    sockets: list[str]  # These are the names of the sockets that the engine may have.


async def connect(agent: AgentAddress, request: Request) -> Streams:
    """Raises OSError."""
    try:
        async with asyncio.timeout(_CONNECT_S):
            reader, writer = await asyncio.open_connection(agent.host, agent.port)
    except TimeoutError:
        raise TimeoutError(f"no answer from port {agent.port} of {agent.host}") from None
    break_when_silent(writer)
    writer.write(agent.key.encode())
    send(writer, request)
    return reader, writer


def break_when_silent(writer: asyncio.StreamWriter) -> None:
    """Have the kernel probe the other end, so that no process needs a heartbeat."""
    connection = writer.get_extra_info("socket")
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 2)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 2)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * SILENT_S)


def peer_uid(connection: socket.socket) -> int:
    """An abstract socket has no permissions, so both of its ends check who the other is."""
    credentials = connection.getsockopt(
        socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i")
    )
    return int(struct.unpack("3i", credentials)[1])


def framed(message: object) -> bytes:
    content = msgpack.encode(message)
    return len(content).to_bytes(_LENGTH_BYTES) + content


def send(writer: asyncio.StreamWriter, message: object) -> None:
    if not writer.is_closing():
        writer.write(framed(message))


async def receive(reader: asyncio.StreamReader) -> bytes:
    """Return the next frame. Raises OSError."""
    try:
        return await reader.readexactly(int.from_bytes(await reader.readexactly(_LENGTH_BYTES)))
    except asyncio.IncompleteReadError:
        raise ConnectionResetError("the connection was closed") from None


def read_frame(file: IO[bytes]) -> bytes:
    """`receive`, for code outside an event loop."""
    if len(length := file.read(_LENGTH_BYTES)) < _LENGTH_BYTES:
        raise ConnectionResetError("the connection was closed")
    return file.read(int.from_bytes(length))


async def join(one: Streams, other: Streams) -> None:
    """Copy bytes both ways until either side closes, and then close both."""

    async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            while (data := await reader.read(_CHUNK_BYTES)) and not writer.is_closing():
                writer.write(data)
                await writer.drain()
        writer.close()

    try:
        await asyncio.gather(copy(one[0], other[1]), copy(other[0], one[1]))
    finally:
        one[1].close()
        other[1].close()

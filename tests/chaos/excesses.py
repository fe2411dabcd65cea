"""Clients that go past a limit, on bare sockets: an HTTP library would not let them."""

import asyncio
import struct
import zlib
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, suppress
from itertools import chain, repeat
from typing import NamedTuple

from benchmarks.bench.processes import HOST
from prefixgate.loadtest.client.reply import CHAT
from tests.chaos.stage import MIB

_OPENING = b'{"messages":[{"role":"user","content":"'
_FILLER = b"a" * MIB
_GZIP_HEADER = b"\x1f\x8b\x08\0\0\0\0\0\0\xff"


class Verdict(NamedTuple):
    status: int | None  # None: the connection was closed with no reply.
    body: bytes
    retry_after: bool = False


def head(*headers: str) -> bytes:
    lines = (f"POST {CHAT} HTTP/1.1", f"Host: {HOST}", "Content-Type: application/json", *headers)
    return "".join(f"{line}\r\n" for line in (*lines, "")).encode()


def whole(body: bytes, *headers: str) -> list[bytes]:
    return [head(f"Content-Length: {len(body)}", *headers), body]


def declared(mib: int) -> Iterator[bytes]:
    return chain([head(f"Content-Length: {len(_OPENING) + mib * MIB}")], _long_chat(mib))


def chunked(mib: int) -> Iterator[bytes]:
    chunks = (b"%x\r\n%b\r\n" % (len(piece), piece) for piece in chain(_long_chat(mib), [b""]))
    return chain([head("Transfer-Encoding: chunked")], chunks)


def bomb(mib: int) -> list[bytes]:
    """Valid gzip. A full flush makes a block stand alone, so one is compressed and repeated."""
    deflate = zlib.compressobj(9, wbits=-zlib.MAX_WBITS)
    opening, filler = (
        deflate.compress(piece) + deflate.flush(zlib.Z_FULL_FLUSH) for piece in (_OPENING, _FILLER)
    )
    checksum = 0
    for piece in _long_chat(mib):
        checksum = zlib.crc32(piece, checksum)
    trailer = struct.pack("<II", checksum, (len(_OPENING) + mib * MIB) % 2**32)
    body = _GZIP_HEADER + opening + filler * mib + deflate.flush() + trailer
    return whole(body, "Content-Encoding: gzip")


def nested(depth: int) -> list[bytes]:
    return whole(b'{"messages":%b%b}' % (b"[" * depth, b"]" * depth))


@asynccontextmanager
async def connected(port: int) -> AsyncIterator[tuple[asyncio.StreamReader, asyncio.StreamWriter]]:
    reader, writer = await asyncio.open_connection(HOST, port)
    try:
        yield reader, writer
    finally:
        writer.transport.abort()


async def attempt(port: int, pieces: Iterable[bytes], *, persist: bool = False) -> Verdict:
    """Sends until the reply comes or, with `persist`, for as long as the gateway lets it."""
    async with connected(port) as (reader, writer):
        sending = asyncio.create_task(_send(writer, pieces))
        try:
            verdict = await read_verdict(reader)
            if persist:
                await sending
            return verdict
        finally:
            sending.cancel()


async def read_verdict(reader: asyncio.StreamReader) -> Verdict:
    try:
        lines = (await reader.readuntil(b"\r\n\r\n")).lower()
    except (asyncio.IncompleteReadError, ConnectionError):
        return Verdict(None, b"")
    length = lines.partition(b"content-length:")[2].partition(b"\r")[0]
    body = await reader.readexactly(int(length or 0))
    return Verdict(int(lines.split()[1]), body, b"\nretry-after:" in lines)


async def _send(writer: asyncio.StreamWriter, pieces: Iterable[bytes]) -> None:
    with suppress(ConnectionError):
        for piece in pieces:
            if writer.is_closing():
                return
            writer.write(piece)
            await writer.drain()
            await asyncio.sleep(0)


def _long_chat(mib: int) -> Iterator[bytes]:
    return chain([_OPENING], repeat(_FILLER, mib))

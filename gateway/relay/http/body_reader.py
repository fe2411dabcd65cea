"""Reads a request off its connection, within the limits on size and time."""

import asyncio
import gzip
import io
import os
import re
import zlib
from collections.abc import Callable

import zstandard
from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from prefixgate.config.server import ServerSettings
from prefixgate.gateway.errors import ApiError, quoted

_MIB = 1 << 20
_SANE_ID = re.compile(r"[\w.:@/+=-]{1,128}", re.ASCII)

_NOT_SENT_ON = frozenset(
    b"authorization x-api-key cookie proxy-authorization "  # Meant for us.
    b"api-key openai-organization openai-project "  # These go with the client's key, not with ours.
    b"host connection keep-alive proxy-connection te trailer transfer-encoding upgrade expect "
    b"content-length content-type content-encoding accept-encoding x-request-id origin "
    b"x-amzn-sagemaker-adapter-identifier x-amzn-sagemaker-session-id "
    b"x-data-parallel-rank x-vllm-priority".split()  # These steer the engine's internals.
)


def check_encoding(encoding: str) -> None:
    if encoding not in ("gzip", "x-gzip", "deflate", "zstd"):
        message = f"The Content-Encoding {quoted(encoding)} is not known. Use gzip, zstd or none."
        raise ApiError(415, message)


def decompress(body: bytes, encoding: str, most_bytes: int) -> bytes:
    """Decompress at most `most_bytes` of a body. This blocks. Raises ApiError."""
    try:
        if encoding == "zstd":
            reader = zstandard.ZstdDecompressor().stream_reader(body, read_across_frames=True)
            return reader.read(most_bytes)
        if encoding != "deflate":
            return gzip.GzipFile(fileobj=io.BytesIO(body)).read(most_bytes)
        # Some clients leave out the header that `deflate` should have.
        wbits = zlib.MAX_WBITS if body[:1] and body[0] & 0xF == zlib.DEFLATED else -zlib.MAX_WBITS
        return zlib.decompressobj(wbits).decompress(body, most_bytes)
    except (OSError, EOFError, zlib.error, zstandard.ZstdError):
        message = "The request body cannot be decoded. Check its Content-Encoding."
        raise ApiError(400, message) from None


def request_id_of(request: web.BaseRequest) -> str:
    theirs = request.headers.get("x-request-id")
    return theirs if theirs and _SANE_ID.fullmatch(theirs) else os.urandom(8).hex()


def headers_to_send_on(request: web.BaseRequest) -> bytes:
    lines = [b"%b: %b\r\n" % it for it in request.raw_headers if it[0].lower() not in _NOT_SENT_ON]
    return b"".join(lines)


def invite_body(request: web.BaseRequest) -> None:
    """Tell a client that waits for leave to send its body that it may."""
    expects = request.headers.get("Expect", "").lower() == "100-continue"
    if expects and request.version == HttpVersion11 and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")


class BodyReader:
    """Counts the bytes in all open requests' bodies."""

    def __init__(self, relays: Callable[[], int]) -> None:
        """Each of the gateway's `relays` gets an equal part of the limit."""
        self.open_bytes = 0
        self._relays = relays
        self._decompressing = asyncio.Lock()

    async def read(self, request: web.BaseRequest, limits: ServerSettings) -> bytes:
        """The body, decompressed. The caller takes its length off `open_bytes` when done."""
        pieces: list[bytes] = []
        encoding = request.headers.get("Content-Encoding", "identity").lower()
        try:
            if encoding != "identity":
                check_encoding(encoding)
            content = request.content
            if content.is_eof():  # All of it has arrived, as most bodies have by now.
                self._take(pieces, content.read_nowait(), 0, limits)
            if not content.at_eof():
                check_size(request.content_length or 0, limits)
                await self._read_slowly(request, pieces, limits)
            if encoding != "identity":
                await self._decompress(pieces, encoding, limits)
        except BaseException as error:
            self.open_bytes -= sum(map(len, pieces))
            if isinstance(error, web.RequestPayloadError | HttpProcessingError):
                message = "The request body cannot be read. Check its length or its chunks."
                raise ApiError(400, message) from None
            raise
        return b"".join(pieces)

    async def _read_slowly(
        self, request: web.BaseRequest, pieces: list[bytes], limits: ServerSettings
    ) -> None:
        invite_body(request)
        size = sum(map(len, pieces))
        try:
            async with asyncio.timeout(limits.read_timeout_s):
                while piece := await request.content.readany():
                    size = self._take(pieces, piece, size, limits)
        except TimeoutError:
            message = f"The request body took over {limits.read_timeout_s:g} s to arrive."
            raise ApiError(408, f"{message} Send it again.") from None

    async def _decompress(self, pieces: list[bytes], encoding: str, limits: ServerSettings) -> None:
        most = int(limits.max_body_mb * _MIB) + 1
        async with self._decompressing:  # One at a time, since its size counts only afterwards.
            plain = await asyncio.to_thread(decompress, b"".join(pieces), encoding, most)
        self.open_bytes -= sum(map(len, pieces))
        pieces.clear()
        self._take(pieces, plain, 0, limits)

    def _take(self, pieces: list[bytes], piece: bytes, size: int, limits: ServerSettings) -> int:
        pieces.append(piece)
        self.open_bytes += len(piece)
        check_size(size + len(piece), limits)
        open_mb = self.open_bytes / _MIB
        if open_mb > limits.max_body_mb and open_mb > limits.max_open_bodies_mb / self._relays():
            message = (
                "The open requests fill the gateway's memory for bodies "
                "(`server.max_open_bodies_mb`). Try again shortly."
            )
            raise ApiError(429, message, retry_after_s=1, cause="queue_full")
        return size + len(piece)


def check_size(size: int, limits: ServerSettings) -> None:
    if size > limits.max_body_mb * _MIB:
        raise ApiError(
            413,
            f"The request body is over the limit of {limits.max_body_mb:g} MB. Send less, or ask "
            "the operator to raise `server.max_body_mb`.",
        )

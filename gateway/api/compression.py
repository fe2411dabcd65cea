"""Decompresses a request's body, and never makes more of it than it is allowed."""

import gzip
import io
import zlib

import zstandard

from prefixgate.gateway.errors import ApiError, quoted


def check_encoding(encoding: str) -> None:
    if encoding not in ("gzip", "x-gzip", "deflate", "zstd"):
        message = f"The Content-Encoding {quoted(encoding)} is not known. Use gzip, zstd or none."
        raise ApiError(415, message)


def decompress(body: bytes, encoding: str, most_bytes: int) -> bytes:
    """Blocks, and stops at `most_bytes`. Raises ApiError."""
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

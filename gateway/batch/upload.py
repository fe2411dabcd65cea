"""Takes a file from a multipart request to the disk, a piece at a time."""

import asyncio
import os
import shutil
from io import FileIO
from pathlib import Path
from time import time

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from prefixgate.config.settings import Settings
from prefixgate.gateway.batch.results import write_all
from prefixgate.gateway.batch.store import OwnerStore, StoredFile, new_id
from prefixgate.gateway.errors import ApiError, quoted
from prefixgate.gateway.relay.http.body_reader import invite_body

_MIB = 1 << 20
_PIECE_BYTES = 1 << 18
_CHECK_BYTES = 16 * _MIB  # The limits on storage are checked again after this many.
_RESERVE_BYTES = 64 * _MIB  # Uploads leave this much of the disk to results and the state store.
_FRAMING_BYTES = 1 << 16  # A request may be this much larger than its file.
_SLOWEST_BYTES_PER_S = 16_000
_MAX_PARTS = 16
_MAX_FIELD_BYTES = 1024
_MAX_STORED = 10_000  # Files and batches together.
_LIFETIMES_S = range(3600, 30 * 86400 + 1)  # OpenAI allows these.

_FORM = "This route takes multipart/form-data, with `file` and `purpose`."


def disk_full() -> ApiError:
    return ApiError(507, "The gateway's disk is full. Delete some files, or tell the operator.")


def kept_for(seconds: int | None, settings: Settings, param: str) -> float:
    """Return how long to keep a file whose client asked for `seconds`. Raises ApiError."""
    if seconds is not None and seconds not in _LIFETIMES_S:
        bounds = f"from {_LIFETIMES_S[0]} to {_LIFETIMES_S[-1]}"
        raise ApiError(400, f"The `seconds` of `{param}` must be {bounds}.", param=param)
    return min(settings.batches.keep_s, seconds or settings.batches.keep_s)


def check_room(owner: OwnerStore, settings: Settings, more_bytes: int) -> None:
    """Raise ApiError unless the owner may store that much more. This blocks."""
    limit_mb = settings.batches.max_stored_mb

    def excess() -> str | None:
        size, count = owner.usage()
        if count >= _MAX_STORED:
            return f"{_MAX_STORED:,} files and batches"
        too_large = size + more_bytes > limit_mb * _MIB
        return f"{limit_mb:g} MB (`batches.max_stored_mb`)" if too_large else None

    if excess():
        owner.sweep(settings.batches.keep_s)
        if limit := excess():
            raise ApiError(413, f"This key may store no more than {limit}. Delete some files.")
    if shutil.disk_usage(owner.folder).free < more_bytes + _RESERVE_BYTES:
        raise disk_full()


async def receive_file(http: web.BaseRequest, owner: OwnerStore, settings: Settings) -> StoredFile:
    """Store the request's file, or nothing at all. Raises ApiError or OSError."""
    if http.content_type != "multipart/form-data":
        raise ApiError(400, _FORM)
    if http.headers.get("Content-Encoding", "identity").lower() != "identity":
        raise ApiError(415, "An upload takes no Content-Encoding. The file itself may be gzipped.")
    file = await asyncio.to_thread(owner.begin_upload)
    upload = _Upload(http, owner, settings, file)
    try:
        return await upload.run()
    finally:
        await asyncio.shield(asyncio.to_thread(upload.discard))


class _Upload:
    def __init__(
        self, http: web.BaseRequest, owner: OwnerStore, settings: Settings, file: FileIO
    ) -> None:
        self._http, self._owner, self._settings, self._file = http, owner, settings, file
        self._path = Path(str(file.name))
        self._size = 0
        self._filename: str | None = None
        self._fields: dict[str, str] = {}
        self._began = asyncio.get_running_loop().time()

    async def run(self) -> StoredFile:
        announced = max(0, (self._http.content_length or 0) - _FRAMING_BYTES)
        self._check_size(announced)
        await asyncio.to_thread(check_room, self._owner, self._settings, announced)
        invite_body(self._http)
        try:
            async with asyncio.timeout(self._settings.server.read_timeout_s) as self._deadline:
                await self._read_parts()
        except TimeoutError:
            raise ApiError(408, "The file was too slow to arrive. Send it again.") from None
        except (ValueError, AssertionError, RuntimeError, HttpProcessingError):
            # aiohttp's reader raises all of these for a malformed body.
            raise ApiError(400, f"The body is malformed. {_FORM}") from None
        except web.RequestPayloadError:
            raise ApiError(400, "The body cannot be read. Check its length or chunks.") from None
        return await asyncio.to_thread(self._publish)

    def discard(self) -> None:
        self._file.close()
        self._path.unlink(missing_ok=True)

    async def _read_parts(self) -> None:
        reader = await self._http.multipart()
        for _ in range(_MAX_PARTS):
            if (part := await reader.next()) is None:
                return
            if not isinstance(part, BodyPartReader):
                break
            if part.name == "file" and self._filename is None:
                self._filename = (part.filename or "file")[:255].encode(errors="replace").decode()
                await self._read_file(part)
                continue
            value = b""
            while not part.at_eof() and len(value) <= _MAX_FIELD_BYTES:
                value += await part.read_chunk()
            if len(value) > _MAX_FIELD_BYTES or part.name == "file":
                break
            self._fields[part.name or ""] = value.decode(errors="replace")
        raise ApiError(400, f"The body has parts that do not belong. {_FORM}")

    async def _read_file(self, part: BodyPartReader) -> None:
        loop, checked = asyncio.get_running_loop(), 0
        while not part.at_eof():
            piece = await part.read_chunk(_PIECE_BYTES)
            self._size += len(piece)
            self._check_size(self._size)
            await asyncio.to_thread(write_all, self._file, bytes(piece))
            if self._size - checked >= _CHECK_BYTES:
                checked = self._size
                await asyncio.to_thread(check_room, self._owner, self._settings, 0)
            # The upload times out if it stalls, or if it falls behind the slowest allowed rate.
            earned = self._began + self._size / _SLOWEST_BYTES_PER_S
            self._deadline.reschedule(
                min(loop.time(), earned) + self._settings.server.read_timeout_s
            )

    def _check_size(self, size: int) -> None:
        if size > (limit_mb := self._settings.batches.max_file_mb) * _MIB:
            message = f"The file is over the limit of {limit_mb:g} MB (`batches.max_file_mb`)."
            raise ApiError(413, f"{message} Split it up.", param="file")

    def _publish(self) -> StoredFile:
        if self._filename is None:
            raise ApiError(400, f"`file` is missing. {_FORM}", param="file")
        if (purpose := self._fields.get("purpose", "")) != "batch":
            message = f"`purpose` must be batch, not {quoted(purpose)}. No other route reads files."
            raise ApiError(400, message, param="purpose")
        seconds = self._fields.get("expires_after[seconds]")
        anchor = self._fields.get("expires_after[anchor]", "created_at")
        if anchor != "created_at" or not (seconds is None or seconds.isdecimal()):
            message = (
                "`expires_after` needs the `anchor` created_at, and a whole number of `seconds`."
            )
            raise ApiError(400, message, param="expires_after")
        keep_s = kept_for(
            None if seconds is None else int(seconds), self._settings, "expires_after"
        )
        check_room(self._owner, self._settings, 0)
        os.fsync(self._file.fileno())
        now = int(time())
        file = StoredFile(
            id=new_id("file-"),
            bytes=self._size,
            created_at=now,
            expires_at=now + max(1, int(keep_s)),
            filename=self._filename,
            purpose=purpose,
        )
        self._owner.add_file(file, self._path)
        return file

"""`/v1/files` and `/v1/batches`, as OpenAI documents them."""

import asyncio
import errno
import logging
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from math import ceil
from time import time
from typing import Annotated, Any, Literal, NamedTuple, get_args

import msgspec
from aiohttp import web
from msgspec import Meta, Struct
from msgspec.structs import asdict

from prefixgate.config.server import is_loopback
from prefixgate.gateway.batch.runner import BatchRunner
from prefixgate.gateway.batch.store import (
    BATCH_ID,
    OBSTACLES,
    Creator,
    OwnerStore,
    Problem,
    Status,
    StoredBatch,
    StoredFile,
    new_id,
)
from prefixgate.gateway.batch.upload import check_room, disk_full, kept_for, receive_file
from prefixgate.gateway.body import dumps
from prefixgate.gateway.errors import ApiError, quoted, shutting_down
from prefixgate.gateway.keys import Client
from prefixgate.gateway.relay.http.body_reader import BodyReader
from prefixgate.gateway.relay.http.sink import HttpSink
from prefixgate.gateway.relay.upstream.errors import JSON_TYPE, Reply
from prefixgate.gateway.routes import ROUTES
from prefixgate.gateway.timespec import seconds_in

_log = logging.getLogger(__name__)

_PATH = re.compile(r"/v1/(?P<kind>files|batches)(?:/(?P<id>[^/]+)(?P<action>/content|/cancel)?)?")
_MAX_OPEN_BATCHES = 100
_MAX_WINDOW_S = 30 * 86400
_PIECE_BYTES = 1 << 18
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_CONTENT_HEADERS = [
    ("content-type", "application/octet-stream"),
    ("x-content-type-options", "nosniff"),
]


class _ExpiresAfter(Struct):
    anchor: Literal["created_at"]
    seconds: int


class _NewBatch(Struct):
    input_file_id: str
    endpoint: str
    completion_window: str
    metadata: (
        Annotated[
            dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]],
            Meta(max_length=16),
        ]
        | None
    ) = None
    output_expires_after: _ExpiresAfter | None = None


class _Call(NamedTuple):
    http: web.BaseRequest
    client: Client | None
    owner: OwnerStore
    id: str
    sink: HttpSink


class BatchApi:
    """A key sees only the files and batches of its own name."""

    def __init__(self, runner: BatchRunner, relays: Callable[[], int]) -> None:
        self._runner, self._relay = runner, runner.relay
        self._body_reader = BodyReader(relays)
        self._routes: dict[str, dict[str, Callable[[_Call], Awaitable[object]]]] = {
            "files": {"GET": _in_thread(self._list_files), "POST": self._upload},
            "files/ID": {"GET": _in_thread(self._get_file), "DELETE": _in_thread(self._delete)},
            "files/ID/content": {"GET": self._download},
            "batches": {"GET": _in_thread(self._list_batches), "POST": self._create},
            "batches/ID": {"GET": _in_thread(self._get_batch)},
            "batches/ID/cancel": {"POST": _in_thread(self._cancel)},
        }

    async def answer(self, http: web.BaseRequest, client: Client | None, sink: HttpSink) -> bool:
        """Return False, and do nothing, if the path is none of these routes. Raises ApiError."""
        if (path := _PATH.fullmatch(http.path)) is None:
            return False
        methods = self._routes.get(path["kind"] + "/ID" * bool(path["id"]) + (path["action"] or ""))
        if methods is None:
            return False
        if not self._relay.settings.batches.enabled:
            raise ApiError(
                404, "The operator has switched the Batch API off, with the setting `batches`."
            )
        if http.method not in methods:
            raise ApiError(405, f"{quoted(http.path)} takes {' or '.join(methods)}.")
        owner = OwnerStore.of(self._runner.root, client.account if client else None)
        try:
            answer = await methods[http.method](_Call(http, client, owner, path["id"], sink))
        except OSError as error:
            if isinstance(error, ConnectionError) or sink.committed:
                raise
            raise self._disk_error(error) from None
        if not sink.committed:
            await sink.send(Reply(200, [JSON_TYPE], dumps(answer)))
        return True

    def _disk_error(self, error: OSError) -> ApiError:
        _log.error("The Batch API cannot use %s: %s", self._runner.root, error)
        if error.errno in _FULL:
            return disk_full()
        return ApiError(500, f"The gateway cannot use its folder for batches: {error.strerror}.")

    def _not_found(self, kind: str, id_: str, param: str = "id") -> ApiError:
        message = f"This key has no {kind} {quoted(id_)}. It may have expired or been deleted."
        settings = self._relay.settings
        if settings.cluster and settings.batches.shared_dir is None:
            message += (
                " Each gateway of this cluster has only its own. For any to answer, the operator "
                "must set `batches.shared_dir` to a folder that all of them mount."
            )
        return ApiError(404, message, param=param)

    # Files.

    async def _upload(self, call: _Call) -> object:
        if self._relay.draining:
            raise shutting_down()
        return _shown_file(await receive_file(call.http, call.owner, self._relay.settings))

    def _file(self, owner: OwnerStore, id_: str, param: str = "id") -> StoredFile:
        if (file := owner.file(id_)) is None:
            raise self._not_found("file", id_, param)
        return file

    def _get_file(self, call: _Call) -> object:
        return _shown_file(self._file(call.owner, call.id))

    def _delete(self, call: _Call) -> object:
        call.owner.delete_file(self._file(call.owner, call.id).id)
        return {"id": call.id, "object": "file", "deleted": True}

    def _list_files(self, call: _Call) -> object:
        query = call.http.query
        if (order := query.get("order", "desc")) not in ("asc", "desc"):
            raise ApiError(400, "`order` must be asc or desc.", param="order")
        purpose = query.get("purpose")
        files = {it.id: it for it in call.owner.files() if purpose in (None, it.purpose)}
        ids, more = _page(sorted(files), query, default=10_000, most=10_000, newest=order == "desc")
        return _shown_list([_shown_file(files[id_]) for id_ in ids], more)

    async def _download(self, call: _Call) -> None:
        file = await asyncio.to_thread(self._file, call.owner, call.id)
        try:
            content = await asyncio.to_thread(call.owner.content(file).open, "rb")
        except FileNotFoundError:
            raise self._not_found("file", call.id) from None
        with content:
            await call.sink.open(list(_CONTENT_HEADERS))
            while piece := await asyncio.to_thread(content.read, _PIECE_BYTES):
                if call.sink.write(piece):
                    await call.sink.drain()

    # Batches.

    async def _create(self, call: _Call) -> object:
        raw = await self._body_reader.read(call.http, self._relay.settings.server)
        self._body_reader.open_bytes -= len(raw)
        try:
            asked = msgspec.json.decode(raw, type=_NewBatch)
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"The body does not describe a batch: {error}.") from None
        batch = await asyncio.to_thread(self._add_batch, call, asked)
        self._runner.batch_added()
        return _shown_batch(batch)

    def _add_batch(self, call: _Call, asked: _NewBatch) -> StoredBatch:
        settings, owner, client = self._relay.settings, call.owner, call.client
        if asked.endpoint not in ROUTES:
            message = f"`endpoint` cannot be {quoted(asked.endpoint)}. Use one of: "
            raise ApiError(400, f"{message}{', '.join(ROUTES)}.", param="endpoint")
        window_s, after = _window_s(asked.completion_window), asked.output_expires_after
        keep_s = kept_for(after.seconds if after else None, settings, "output_expires_after")
        file = self._file(owner, asked.input_file_id, "input_file_id")
        if file.purpose != "batch":
            raise ApiError(400, "The file's `purpose` must be batch.", param="input_file_id")
        if len(owner.open_batches()) >= _MAX_OPEN_BATCHES:
            message = (
                f"This key has {_MAX_OPEN_BATCHES} open batches, which is the limit. Wait for "
                "one to end, or cancel one."
            )
            raise ApiError(429, message, retry_after_s=60)
        check_room(owner, settings, more_bytes=0)
        now = time()
        batch = StoredBatch(
            id=new_id("batch_"),
            endpoint=asked.endpoint,
            input_file_id=file.id,
            completion_window=asked.completion_window,
            created_at=int(now),
            expires_at=int(now) + ceil(window_s),
            creator=Creator(
                account=client.account if client else None,
                tenant=client.key.tenant if client else None,
                models=client.key.models if client else None,
                exposed=not is_loopback(settings.server.host),
            ),
            keep_s=keep_s,
            metadata=asked.metadata,
        )
        try:
            owner.add_batch(batch, file)
        except FileNotFoundError:
            raise self._not_found("file", file.id, "input_file_id") from None
        return batch

    def _batch(self, owner: OwnerStore, id_: str) -> StoredBatch:
        if (batch := _current(owner, id_)) is None:
            raise self._not_found("batch", id_)
        return batch

    def _get_batch(self, call: _Call) -> object:
        return _shown_batch(self._batch(call.owner, call.id))

    def _list_batches(self, call: _Call) -> object:
        ids, more = _page(call.owner.batch_ids(), call.http.query, default=20, most=100)
        batches = filter(None, (_current(call.owner, id_) for id_ in ids))
        return _shown_list(list(map(_shown_batch, batches)), more)

    def _cancel(self, call: _Call) -> object:
        if self._batch(call.owner, call.id).status in ("validating", "in_progress"):
            call.owner.open_batch(call.id).cancel()
        batch = self._batch(call.owner, call.id)
        if batch.status not in ("cancelling", "cancelled"):
            raise ApiError(409, f"A batch that is {batch.status} cannot be cancelled.")
        return _shown_batch(batch)


def _in_thread(work: Callable[[_Call], object]) -> Callable[[_Call], Awaitable[object]]:
    return lambda call: asyncio.to_thread(work, call)


def _current(owner: OwnerStore, id_: str) -> StoredBatch | None:
    """Return a batch with what its relay has yet to write into its description."""
    if not BATCH_ID.fullmatch(id_):
        return None
    folder = owner.open_batch(id_)
    cancelled_at, obstacles = folder.cancelled_at(), folder.obstacles()
    if (batch := folder.read()) is None:
        return owner.ended_batch(id_)
    if cancelled_at and batch.ending in (None, "cancelled"):
        batch.reach("cancelling", cancelled_at)
    batch.errors += [
        Problem(code=name, message=text) for name, text in OBSTACLES.items() if name in obstacles
    ]
    return batch


def _window_s(text: str) -> float:
    try:
        if 0 < (seconds := seconds_in(text)) <= _MAX_WINDOW_S and len(text) < 20:
            return seconds
    except ValueError:
        pass
    message = "`completion_window` must be a span of up to 30 days, such as 24h or 90m."
    raise ApiError(400, message, param="completion_window")


def _page(
    ids: Sequence[str], query: Mapping[str, str], *, default: int, most: int, newest: bool = True
) -> tuple[Sequence[str], bool]:
    """Cut a page from sorted ids, and say whether more follow."""
    limit = query.get("limit", str(default))
    if not (limit.isdecimal() and len(limit) < 10 and 1 <= int(limit) <= most):
        raise ApiError(400, f"`limit` must be a whole number from 1 to {most}.", param="limit")
    if after := query.get("after"):
        ids = [id_ for id_ in ids if (id_ < after if newest else id_ > after)]
    return (ids[::-1] if newest else ids)[: int(limit)], len(ids) > int(limit)


def _shown_list(data: list[dict[str, Any]], more: bool) -> dict[str, Any]:
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": more}


def _shown_file(file: StoredFile) -> dict[str, Any]:
    return {**asdict(file), "object": "file", "status": "processed", "status_details": None}


def _shown_batch(batch: StoredBatch) -> dict[str, Any]:
    tokens, shown = batch.tokens, asdict(batch)
    for private in ("creator", "keep_s", "reached", "ending", "result_ids", "tokens"):
        del shown[private]
    times = {f"{status}_at": batch.reached.get(status) for status in get_args(Status)[1:]}
    return {
        **shown,
        **times,
        "object": "batch",
        "errors": {"object": "list", "data": batch.errors} if batch.errors else None,
        "usage": {
            "input_tokens": tokens.input,
            "input_tokens_details": {"cached_tokens": tokens.cached},
            "output_tokens": tokens.output,
            "output_tokens_details": {"reasoning_tokens": tokens.reasoning},
            "total_tokens": tokens.input + tokens.output,
        },
    }

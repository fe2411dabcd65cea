"""The admin port: what the replicas are doing, and the operations on them."""

import asyncio
import logging
from collections.abc import Coroutine
from time import monotonic
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from yarl import URL

from prefixgate.config.errors import SettingsError
from prefixgate.config.server import is_loopback
from prefixgate.gateway.admin import static
from prefixgate.gateway.admin.status import Status, show_replica
from prefixgate.gateway.api.access import Keyring
from prefixgate.gateway.app import Gateway
from prefixgate.gateway.body import Body
from prefixgate.gateway.errors import ApiError, quoted
from prefixgate.gateway.pipeline.call import Call
from prefixgate.gateway.pipeline.pipeline import job_of
from prefixgate.gateway.pipeline.routes import CHAT, COMPLETIONS
from prefixgate.replicas.fleet import FleetError, LastReplica, UnknownReplica

_log = logging.getLogger(__name__)

_STATUS_OF = {UnknownReplica: 404, LastReplica: 409}


class Admin:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._operations: set[asyncio.Task[None]] = set()

    def application(self) -> web.Application:
        app = web.Application(
            middlewares=[self._guard],
            client_max_size=int(self._gateway.settings.server.max_body_mb * 2**20),
        )
        static.add_page(app)
        Status(self._gateway).add_routes(app.router)
        app.router.add_get("/admin/replicas", self._replicas)
        app.router.add_post("/admin/replicas/{id}/drain", self._drain)
        app.router.add_post("/admin/replicas/{id}/restart", self._restart)
        app.router.add_post("/admin/reload", self._reload)
        app.router.add_post("/admin/restart", self._restart)
        app.router.add_post("/admin/route", self._route)
        app.on_cleanup.append(self._cancel_operations)
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        key = self._gateway.settings.server.admin_key
        try:
            _refuse_other_sites(request, any_host=key is not None)
            if request.path not in static.FILES:
                Keyring([key] if key else []).identify(request.headers)
            self._gateway.recorder.flush()
            return await handler(request)
        except ApiError as error:
            return web.Response(status=error.status, body=error.body(), headers=error.headers())

    async def _replicas(self, request: web.Request) -> web.Response:
        replicas = self._gateway.fleet.replicas.values()
        return web.json_response([show_replica(self._gateway, replica) for replica in replicas])

    async def _drain(self, request: web.Request) -> web.Response:
        drain = self._gateway.fleet.drain(request.match_info["id"], force=_flag(request, "force"))
        return await self._operate(request, drain)

    async def _restart(self, request: web.Request) -> web.Response:
        ids = list(request.match_info.values()) or None
        restart = self._gateway.fleet.restart(ids, force=_flag(request, "force"))
        return await self._operate(request, restart)

    async def _reload(self, request: web.Request) -> web.Response:
        reloader = self._gateway.reloader
        try:
            await reloader.reload()
        except SettingsError as error:
            raise ApiError(400, f"The old settings stay in force: {error}") from None
        assert reloader.source is not None
        return web.json_response({"path": str(reloader.source.path)})

    async def _route(self, request: web.Request) -> web.Response:
        body = Body(await request.read())
        route = CHAT if "messages" in body.fields else COMPLETIONS
        call = Call(route, route.path, "", body)
        pool = await self._gateway.pipeline.prepare(call)
        lease = pool.scheduler.preview(job_of(call), monotonic())
        if lease is None:
            raise ApiError(503, f"No replica of {pool.name} is ready. Try again later.")
        return web.json_response(
            {
                "model": pool.name,
                "replica": lease.replica,
                "match": lease.match,
                "expected_cached_tokens": lease.expected_cached_tokens,
                "warnings": list(call.warnings),
                "decision": lease.decision,
            }
        )

    async def _operate(self, request: web.Request, work: Coroutine[Any, Any, None]) -> web.Response:
        """The work goes on even if the caller leaves. With `wait`, the answer comes at its end."""
        task = asyncio.create_task(work)
        self._operations.add(task)
        task.add_done_callback(self._finished)
        await asyncio.sleep(0)  # The fleet refuses what it will refuse before its first await.
        try:
            if task.done() or _flag(request, "wait"):
                await asyncio.shield(task)
        except FleetError as error:
            raise ApiError(_STATUS_OF.get(type(error), 500), str(error)) from None
        return await self._replicas(request)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._operations.discard(task)
        if not task.cancelled() and (error := task.exception()):
            _log.warning("%s", error)

    async def _cancel_operations(self, app: web.Application) -> None:
        for task in self._operations:
            task.cancel()


def _flag(request: web.Request, name: str) -> bool:
    return request.query.get(name, "false").lower() in ("", "1", "true", "yes")


def _refuse_other_sites(request: web.Request, *, any_host: bool) -> None:
    """Any web page can make a browser call loopback, by address or by a name that it controls."""
    origin = request.headers.get("Origin")
    if origin is not None and origin.partition("://")[2].lower() != request.host.lower():
        raise ApiError(403, f"The admin port does not answer pages from {quoted(origin)}.")
    try:
        local = is_loopback(URL(f"//{request.host}").host or "")
    except ValueError:
        local = False
    # A reload can take the key away from a port that was opened to the network with one.
    if not (any_host or (local and is_loopback(request.remote or ""))):
        raise ApiError(
            403,
            f"The admin port does not answer to the name {quoted(request.host)}. "
            "Use 127.0.0.1, or set `server.admin_key`.",
        )

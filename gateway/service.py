"""A gateway with its two ports open."""

import asyncio
import logging
import os
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial

from aiohttp import web
from aiohttp.http import HttpProcessingError
from yarl import URL

from prefixgate.config.errors import SettingsError
from prefixgate.config.server import ServerSettings, is_loopback
from prefixgate.config.settings import Settings
from prefixgate.gateway.admin.app import Admin
from prefixgate.gateway.api.front import Front
from prefixgate.gateway.api.plain.connection import PlainConnection, Port
from prefixgate.gateway.app import Gateway
from prefixgate.gateway.reloading import Source

_BACKLOG = 4096
_LAST_WRITES_S = 5
_ANY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(slots=True, frozen=True)
class Service:
    gateway: Gateway
    url: str
    admin_url: str


class _MainServer(web.Server):
    """Makes each connection's handler, with the time limit that is in force at that moment."""

    def __init__(self, gateway: Gateway) -> None:
        front = Front(gateway)
        super().__init__(front.handle, handler_cancellation=True)
        self._gateway = gateway
        self._plain = Port(front.plain_paths, front.handle_plain)

    def __call__(self) -> PlainConnection:  # type: ignore[override]
        idle_s = self._gateway.settings.server.read_timeout_s
        return PlainConnection(self._plain, partial(self._general, idle_s), idle_s)

    async def shutdown(self, timeout: float | None = None) -> None:  # noqa: ASYNC109
        await asyncio.gather(self._plain.close(_LAST_WRITES_S), super().shutdown(timeout))

    def _general(self, idle_s: float) -> web.RequestHandler:
        return web.RequestHandler(
            self,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            logger=_http_log,
            # aiohttp counts this from the connection's start too, so it bounds slow headers.
            keepalive_timeout=idle_s,
        )


@asynccontextmanager
async def serving(settings: Settings, source: Source | None = None) -> AsyncIterator[Service]:
    """The ports are taken first, so that a busy one is a SettingsError before anything starts."""
    server = settings.server
    tls = _tls(server)
    admin_host = server.host if server.admin_key or is_loopback(server.host) else "127.0.0.1"
    async with AsyncExitStack() as stack:
        main = stack.enter_context(_listen(server.host, server.port, "port"))
        admin = stack.enter_context(_listen(admin_host, server.admin_port, "admin_port"))
        # Entered before the gateway so that it closes after it: cut-off calls still get answers.
        ports = await stack.enter_async_context(AsyncExitStack())
        gateway = await stack.enter_async_context(Gateway(settings, source))
        front_runner = web.ServerRunner(_MainServer(gateway), shutdown_timeout=_LAST_WRITES_S)
        admin_runner = web.AppRunner(
            Admin(gateway).application(),
            handler_cancellation=True,
            access_log=None,
            logger=_http_log,
            shutdown_timeout=0.1,
        )
        for runner, listener, context in ((front_runner, main, tls), (admin_runner, admin, None)):
            await runner.setup()
            ports.push_async_callback(runner.cleanup)
            await web.SockSite(runner, listener, ssl_context=context, backlog=_BACKLOG).start()
        yield Service(gateway, _url(main, "https" if tls else "http"), _url(admin, "http"))


def _listen(host: str, port: int, key: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise SettingsError(
            f"cannot listen on {host}:{port}: {reason}. Change `server.host` or `server.{key}` "
            f"(--{key.replace('_', '-')})."
        ) from None


def _tls(server: ServerSettings) -> ssl.SSLContext | None:
    if server.tls_cert is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(server.tls_cert, server.tls_key, password="")
    except OSError as error:
        raise SettingsError(
            f"cannot use `server.tls_cert` and `server.tls_key`: {error}. They must be PEM files "
            "that belong together, the key without a passphrase."
        ) from None
    return context


def _url(listener: socket.socket, scheme: str) -> str:
    host, port = listener.getsockname()[:2]
    return str(URL.build(scheme=scheme, host=_ANY_ADDRESS.get(host, host), port=port))


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs a malformed request with its bytes, which may hold a key."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


_http_log = logging.getLogger("prefixgate.http")
_http_log.addFilter(_is_our_fault)

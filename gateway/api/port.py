"""One port of a relay, served by aiohttp."""

import asyncio
import logging
import socket
import ssl
from collections.abc import Awaitable, Callable

from aiohttp import web
from aiohttp.http import HttpProcessingError

from prefixgate.gateway.api.listening import Listener, Tally

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


class Port(web.Server):
    def __init__(
        self,
        handler: Handler,
        idle_s: Callable[[], float],
        listening: socket.socket,
        tls: ssl.SSLContext | None = None,
        tally: Tally | None = None,
    ) -> None:
        super().__init__(handler, handler_cancellation=True)
        self.listener = Listener(listening, self, tls, tally)
        self._idle_s = idle_s

    def __call__(self) -> web.RequestHandler:
        """Makes a connection's handler, with the time limit that is in force at that moment."""
        return web.RequestHandler(
            self,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            logger=http_log,
            auto_decompress=False,
            # aiohttp counts this from the connection's start too, so it bounds slow headers.
            keepalive_timeout=self._idle_s(),
        )

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        self.listener.count(1)

    def connection_lost(
        self, handler: web.RequestHandler, exc: BaseException | None = None
    ) -> None:
        super().connection_lost(handler, exc)
        self.listener.count(-1)

    async def close(self, last_writes_s: float) -> None:
        self.listener.close()
        self.pre_shutdown()
        await self.shutdown(last_writes_s)


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs a malformed request with its bytes, which may hold a key."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


http_log = logging.getLogger("prefixgate.http")
http_log.addFilter(_is_our_fault)

"""Keeps a silent stream's connection open through proxies, with comments that clients ignore."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from prefixgate.config.server import ServerSettings
from prefixgate.gateway.api.http_sink import HttpSink
from prefixgate.gateway.call import Call
from prefixgate.gateway.pipeline.attempt import headers_of
from prefixgate.gateway.tasks import Tasks

_LOOKS = 8  # For each `keepalive_s`.


class KeepAlive:
    """One task looks at all streams in turn, so a chunk pays for no timer."""

    def __init__(self, settings: Callable[[], ServerSettings]) -> None:
        self._settings = settings
        self._streams: dict[HttpSink, Sequence[Call]] = {}
        self._tasks = Tasks()
        self._looking = False

    @contextmanager
    def watching(self, sink: HttpSink, calls: Sequence[Call]) -> Iterator[None]:
        self._streams[sink] = calls
        if not self._looking:
            self._looking = True
            self._tasks.start(self._look())
        try:
            yield
        finally:
            del self._streams[sink]

    async def _look(self) -> None:
        while self._streams:
            settings = self._settings()
            await asyncio.sleep(min(settings.keepalive_s / _LOOKS or 1, 1))
            for sink, calls in list(self._streams.items()) if settings.keepalive_s else ():
                if sink in self._streams and sink.silent_s() >= settings.keepalive_s:
                    grant = next((call.grant for call in calls if call.grant), None)
                    if grant or settings.keepalive_in_queue:
                        with suppress(ConnectionError):
                            await sink.keep_alive(headers_of(grant) if grant else [])
        self._looking = False

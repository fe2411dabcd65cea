"""Sets the process up for the commands that run a gateway."""

import asyncio
import resource
import signal
from collections.abc import Callable
from contextlib import suppress

from prefixgate.config.settings import LoggingSettings
from prefixgate.gateway.logs import configure_logs


def prepare_process(logs: LoggingSettings) -> None:
    configure_logs(logs)
    allow_many_files()


def allow_many_files() -> None:
    """Lift the limit on open files, since each request holds two sockets."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 1 << 20 if hard == resource.RLIM_INFINITY else hard
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


class Signals:
    """SIGTERM and SIGINT. Until `take_over`, one cancels the task that made this object."""

    def __init__(self) -> None:
        self._received = asyncio.Event()
        self._on_second: Callable[[], object] | None = None
        self._task = asyncio.current_task()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._receive)

    def take_over(self, on_second: Callable[[], object]) -> None:
        self._on_second = on_second

    async def wait(self) -> None:
        await self._received.wait()

    def _receive(self) -> None:
        if self._on_second is None and self._task is not None:
            self._task.cancel()
        elif self._on_second is not None and self._received.is_set():
            self._on_second()
        self._received.set()

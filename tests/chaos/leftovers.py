"""What an idle gateway holds, which must be no more after a trial than before it."""

import asyncio
from collections import Counter
from contextlib import suppress

import psutil

from tests.chaos.stage import PATIENCE_S, Finding, Stage, comes_true

_LOAD = ("prefixgate_requests_in_flight", "prefixgate_queued_requests")
_ENGINE_LOAD = ("vllm:num_requests_running", "vllm:num_requests_waiting")
_SETTLE_S = 30.0
_LOOKS = 10


class Leftovers:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._before: dict[str, int] = {}
        self._seen: set[psutil.Process] = set()

    async def take_baseline(self) -> None:
        """The least of several looks, since a health check brings tasks and sockets of its own."""
        for _ in range(_LOOKS):
            self._before = _least(self._before, await self._held())
            await asyncio.sleep(0.1)
        self._before["requests"] = 0

    def note_processes(self) -> None:
        self._seen.update(self._stage.process.children(recursive=True))

    async def when_idle(self) -> Finding:
        after: dict[str, int] = {}

        async def settled() -> bool:
            after.update(_least(after, await self._held()))
            return Counter(after) <= Counter(self._before)

        holds = await comes_true(settled, _SETTLE_S)
        shown = (f"{name} {self._before[name]} and {count}" for name, count in after.items())
        return Finding(holds, f"held before and after: {', '.join(shown)}")

    async def when_stopped(self) -> Finding:
        self.note_processes()
        gateway = self._stage.program.process
        gateway.terminate()

        async def exited() -> bool:
            return gateway.poll() is not None and not self._alive()

        holds = await comes_true(exited, PATIENCE_S) and gateway.returncode == 0
        return Finding(
            holds,
            f"on SIGTERM the gateway exits with {gateway.returncode}, and "
            f"{self._alive()} of the {len(self._seen)} processes that it started are left",
        )

    async def _held(self) -> dict[str, int]:
        stage = self._stage
        tasks, *load = await stage.metrics("prefixgate_event_loop_tasks", *_LOAD)
        for replica in await stage.replicas():
            if replica["state"] == "ready":
                key = psutil.Process(replica["pid"]).environ().get("VLLM_API_KEY", "")
                load += await stage.metrics(*_ENGINE_LOAD, url=replica["url"], key=key)
        self.note_processes()
        pids = {stage.process.pid, *await stage.pids("core", "relay")}
        return {
            "requests": sum(load),
            "tasks": tasks,
            "sockets and files": sum(psutil.Process(pid).num_fds() for pid in pids),
            "processes": self._alive(),
        }

    def _alive(self) -> int:
        return sum(map(_is_alive, self._seen))


def _least(earlier: dict[str, int], now: dict[str, int]) -> dict[str, int]:
    return {name: min(count, earlier.get(name, count)) for name, count in now.items()}


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False

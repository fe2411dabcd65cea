"""A replica that the gateway runs: launched, watched, killed and launched again."""

import asyncio
import logging
import secrets
from contextlib import AsyncExitStack
from pathlib import Path
from time import monotonic

from prefixgate.replicas.health.monitor import Monitor
from prefixgate.replicas.health.probe import Probe
from prefixgate.replicas.kv_events.source import Source
from prefixgate.replicas.lifecycle import back_off_s
from prefixgate.replicas.owner import Owner
from prefixgate.replicas.process.engine import EngineProcess
from prefixgate.replicas.process.launch import Launch
from prefixgate.replicas.process.output import Output
from prefixgate.replicas.replica import State
from prefixgate.replicas.tasks import first
from prefixgate.replicas.writer import Context, ReplicaWriter

_log = logging.getLogger(__name__)

_PROGRESS_S = 15  # Between reports on a start.
_STABLE_S = 30  # Ready for this long, its earlier failures no longer count.
_STOP_GRACE_S = 10
_FAILED_GRACE_S = 0.5  # Enough for a wrapper to pass SIGTERM on.


class LaunchedOwner(Owner):
    def __init__(self, writer: ReplicaWriter, context: Context, launch: Launch) -> None:
        super().__init__(writer, context)
        self.launch = launch  # For the next start.
        self.proven: Launch | None = None  # The last with which it became ready.
        self.failed: Launch | None = None  # That of the last start, if it failed.
        self._machine = context.machine
        self._process: EngineProcess | None = None
        self._events: Source | None = None
        self._turn: AsyncExitStack | None = None  # Held while it starts or stops on its GPUs.
        self._ready_at: float | None = None
        self._streak = 0
        self._kill_now = asyncio.Event()
        self._port = self._machine.take_port()
        self.replica.url = f"http://127.0.0.1:{self._port}"
        self.has_gpus = self._machine.gpus.take(self, launch.need) is not None

    def restart(self) -> None:
        self.failed, self._streak = None, 0
        super().restart()

    def shut_down(self, *, now: bool) -> None:
        if now:
            self._kill_now.set()
        super().shut_down(now=now)

    def leave(self) -> None:
        self._machine.release_port(self._port)

    async def _serve(self) -> None:
        while True:
            launch, self._ready_at = self.launch, None
            await self._take_gpus(launch)
            await self._take_turn()
            problem = await self._run(launch)
            if self._draining():
                return
            self.writer.take_out(problem)
            self._abandon()
            output = self._process.output if self._process else None
            await self._release()
            await asyncio.sleep(self._note_failure(launch, problem, output))
            if self._draining():
                return
            self._start_again()

    async def _take_gpus(self, launch: Launch) -> None:
        ledger = self._machine.gpus

        def taken() -> bool:
            gpus = ledger.take(self, launch.need)
            self.has_gpus = gpus is not None
            self.writer.update(gpus=gpus or ())
            return self.has_gpus

        if not taken():
            _log.info("Replica %s waits for other replicas to free its GPUs.", self.replica.id)
            self.writer.update(problem="It waits for other replicas to free its GPUs.")
            await ledger.changes.until(taken)

    async def _take_turn(self) -> None:
        if self._turn is None:
            turn = AsyncExitStack()
            await turn.enter_async_context(self._machine.gpus.turn(self.replica.gpus))
            self._turn = turn

    async def _end_turn(self) -> None:
        turn, self._turn = self._turn, None
        if turn:
            await turn.aclose()

    async def _run(self, launch: Launch) -> str:
        """One run of the engine. Returns how it failed, to complete "It ..."."""
        try:
            events = Source.private(self._machine.private_folder()) if launch.kv_events else None
            self._events = events
            self._process = process = self._spawn(launch, events)
        except (OSError, ValueError) as error:
            return f"could not be launched: {error}"
        return await first(process.exit(), self._watch(process, launch, events))

    def _spawn(self, launch: Launch, events: Source | None) -> EngineProcess:
        health, replica = self._context.settings.health, self.replica
        self._port = self._machine.take_port(self._port)
        key = launch.model.env.get("VLLM_API_KEY") or secrets.token_hex(24)
        output = Output(Path(health.log_dir, f"{replica.id}.log"), key)
        env = launch.env(replica.gpus, key, health.start_timeout_s)
        process = EngineProcess(launch.argv(self._port, events), env, output, self._machine)
        self.writer.update(url=f"http://127.0.0.1:{self._port}", api_key=key, pid=process.pid)
        kind = "simulated replica" if launch.model.engine == "sim" else "replica"
        where = f" on GPU {','.join(replica.gpus)}" if replica.gpus else ""
        _log.info("Starting %s %s%s; its output is in %s.", kind, replica.id, where, output.path)
        return process

    async def _watch(self, process: EngineProcess, launch: Launch, events: Source | None) -> str:
        if not await self._comes_up(process):
            limit = self._context.settings.health.start_timeout_s
            return f"was not ready within `start_timeout_s` ({limit:g} s)"
        self.writer.update(pid=process.pid)
        self._monitor = monitor = Monitor(self.writer, self._context, events)
        while True:
            lost = await monitor.check()
            if self._ready_at is None and self.replica.state is State.READY:
                self._ready_at, self.proven, self.failed = monotonic(), launch, None
                await self._end_turn()
            never_ready = self._ready_at is None and self.replica.state is State.FAILED
            if monitor.trouble and (lost or never_ready):
                return monitor.trouble.text
            await monitor.pause()

    async def _comes_up(self, process: EngineProcess) -> bool:
        probe = Probe(self._context.client, self.replica)
        began, reports = monotonic(), 1
        while (waited := monotonic() - began) < self._context.settings.health.start_timeout_s:
            if await probe.health(5) is None and await self._is_ours(process, probe):
                return True
            if waited >= reports * _PROGRESS_S:
                reports += 1
                message = "Replica %s has been starting for %.0f s: %s"
                _log.info(message, self.replica.id, waited, process.output.last_line())
            await asyncio.sleep(min(0.03 + waited / 10, 0.5))
        return False

    async def _is_ours(self, process: EngineProcess, probe: Probe) -> bool:
        """Another server may have taken the port while the engine was loading."""
        if await process.listens_on(self._port):
            return True
        served = await probe.models(5)  # An engine in a container is no descendant of ours.
        return isinstance(served, list) and any(m["id"] == self.replica.model for m in served)

    async def _release(self) -> None:
        await super()._release()
        if process := self._process:
            await self._take_turn()
            grace_s = _STOP_GRACE_S if self._in_good_order() else _FAILED_GRACE_S
            await first(process.terminate(grace_s), self._told_to_kill())
            await process.kill()
            self._process = None
            self.writer.update(pid=None)
        for file in self._events.files() if self._events else ():
            file.unlink(missing_ok=True)
        await self._end_turn()
        if not self.wanted:
            self._machine.gpus.release(self)

    def _in_good_order(self) -> bool:
        return self._ready_at is not None and self._draining()

    async def _told_to_kill(self) -> None:
        await self._kill_now.wait()

    def _note_failure(self, launch: Launch, problem: str, output: Output | None) -> float:
        """Report it, and return the seconds to wait before the next start."""
        ready_at = self._ready_at
        stable = ready_at is not None and monotonic() - ready_at >= _STABLE_S
        self._streak = 1 if stable else self._streak + 1
        self.failures += 1
        self.failed = launch if ready_at is None else None
        if output and ready_at is None:
            self.writer.take_out(f"{problem}; its last line: {output.last_line().rstrip('.')}")
        times = f" That makes {self._streak} failures in a row." if self._streak > 1 else ""
        details = f" {output.explain()}" if output else ""
        self.explanation = f"Replica {self.replica.id} {problem}.{times}{details}"
        pause_s = back_off_s(self._streak, had_started=ready_at is not None)
        _log.warning("%s\nIt will be started again in %g s.", self.explanation, pause_s)
        self._context.changes.notify()
        return pause_s

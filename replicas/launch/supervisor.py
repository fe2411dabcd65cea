"""A replica that the gateway runs: launched or adopted, watched, killed and launched again."""

import asyncio
import logging
import secrets
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from time import monotonic

from prefixgate.replicas.control.desired import launched_identity
from prefixgate.replicas.health.monitor import Monitor
from prefixgate.replicas.health.probe import Fault, Probe, ProbeFailure
from prefixgate.replicas.launch.adoption import RunState, Survivor, until_idle
from prefixgate.replicas.launch.command import Launch, event_source
from prefixgate.replicas.launch.gpus import Need
from prefixgate.replicas.launch.launcher import Launcher, RunSpec
from prefixgate.replicas.launch.output import Output
from prefixgate.replicas.launch.parsers import ParserChoice
from prefixgate.replicas.launch.process import EngineProcess
from prefixgate.replicas.lifecycle import FleetContext, ReplicaWriter, back_off_s
from prefixgate.replicas.ray.node import Node
from prefixgate.replicas.ray.wire import LOST
from prefixgate.replicas.replica import JUST_STARTING, Replica, State
from prefixgate.replicas.supervisor import Desired, ReplicaSupervisor
from prefixgate.replicas.tasks import first
from prefixgate.replicas.tiers.hold import TierHold

_log = logging.getLogger(__name__)
_PROGRESS_S = 15  # The time between two reports on a slow start.
_ANSWER_S = 5

_STABLE_S = 30  # Ready for this long, its earlier failures no longer count.
_STOP_GRACE_S = 10
_FAILED_GRACE_S = 0.5  # Enough for a wrapper to pass SIGTERM on.


async def comes_up(
    replica: Replica, process: EngineProcess, port: int, context: FleetContext
) -> bool:
    """Wait for a launched engine's first answer. Returns False after `start_timeout_s`."""
    probe = Probe(context.client, replica)

    async def is_ours() -> bool:
        """Another server may have taken the port while the engine was loading."""
        if await process.listens_on(port):
            return True
        served = await probe.models(_ANSWER_S)  # An engine in a container is no descendant of ours.
        return isinstance(served, list) and any(m["id"] == replica.model for m in served)

    began, reports = monotonic(), 1
    while (waited := monotonic() - began) < context.settings.health.start_timeout_s:
        if await probe.health(_ANSWER_S) is None and await is_ours():
            return True
        if waited >= reports * _PROGRESS_S:
            reports += 1
            message = "Replica %s has been starting for %.0f s: %s"
            _log.info(message, replica.id, waited, Output(process.run.tail).last_line())
        await asyncio.sleep(min(0.03 + waited / 10, 0.5))
    return False


class LaunchedSupervisor(ReplicaSupervisor):
    def __init__(self, writer: ReplicaWriter, context: FleetContext, launch: Launch) -> None:
        replica = writer.replica
        super().__init__(writer, context, launched_identity(replica.model, replica.id))
        self.launch = launch  # How it is to be launched next.
        self.proven: Launch | None = None  # The last launch with which it became ready.
        self.failed: Launch | None = None  # How it was last launched, if that start failed.
        self._machine = context.machine
        self._process: EngineProcess | None = None
        self._state: RunState | None = None  # What is written down of `_process`.
        self._adopted = False  # If it is, an earlier gateway may have requests on it.
        self._output: Output | None = None  # The last lines of the last run that ended.
        self._turn: AsyncExitStack | None = None  # Held while it starts or stops on its GPUs.
        self._ready_at: float | None = None
        self._streak = 0  # Failures in a row.
        self._kill_now = asyncio.Event()
        self._port = self._side_port = 0
        self._tiers = TierHold(writer, context)
        self._node: Node | None = None  # Its engine runs there, if that is not this machine.
        self._parser = ParserChoice()

    def adopt(self, survivor: Survivor) -> None:
        """Take on an engine that is running already. Call this before `start`."""
        process, state = survivor.process, survivor.state
        self._process, self._state, self._adopted = process, state, True
        self._port = self._machine.keep_port(state.port)
        self._machine.gpus.keep(self, state.gpus, state.launch.need)
        self._machine.gpus.release(process)
        self._model.migrate(state.orders, state.launch.model.weights)
        self.writer.update(gpus=state.gpus)
        self._occupy(state.node)
        if cluster := self._context.cluster:
            cluster.vacate(process)
        self._tiers.take(self._launcher, state.launch, state.tiers)
        if state.ready:
            self._tiers.mark_allocated()
            self.proven, self._ready_at, self.start_s = state.launch, monotonic(), state.start_s
        self.writer.update(
            url=state.url,
            api_key=state.key,
            pid=process.engine_pid,
            generation=state.generation,
            restarts=state.restarts,
            last_failure=state.last_failure,
            emptied_at=state.emptied_at,
            **self._tiers.facts(state.launch),
        )
        _log.info("Replica %s is adopted from an earlier gateway.", self.replica.id)

    def start(self, *, scaled_to_zero: bool = False) -> None:
        if not self._adopted:
            self.engine.record_halt(None)  # Whatever was halted under its name has gone.
            with suppress(OSError):  # Its launch tries again, and says why it cannot.
                self._port = self._machine.take_port()
            self.writer.update(url=f"http://127.0.0.1:{self._port}")
        super().start(scaled_to_zero=scaled_to_zero)
        if not self._adopted:
            self.has_gpus = self.wanted and self._machine.gpus.take(self, self.need) is not None

    def use(self, launch: Launch) -> None:
        """Set how it is launched from its next start on."""
        self.launch = launch

    @property
    def has_engine(self) -> bool:
        return self._process is not None

    @property
    def need(self) -> Need:
        return self._context.need_of(self.launch)

    def settings_changed(self) -> None:
        super().settings_changed()
        if self._process:
            with suppress(OSError):
                self._process.run.set_orphan_s(self._context.settings.health.orphan_s)

    def restart(self) -> None:
        self.failed, self._streak, self._tiers.failed_with = None, 0, None
        super().restart()

    def shut_down(self, *, now: bool) -> None:
        if now:
            self._kill_now.set()
        super().shut_down(now=now)

    async def detach(self) -> None:
        await super().detach()
        self._save()
        if self._process:
            self._process.let_go()

    def leave(self) -> None:
        self._machine.release_port(self._port)
        self._machine.release_port(self._side_port)
        self._tiers.leave()
        self._context.replica_orders.forget(self.identity)

    async def _serve(self) -> None:
        while True:
            launch, self._output = self._state.launch if self._state else self.launch, None
            if not self._adopted:
                self._ready_at = None
                self.engine.forget()
                await self._take_gpus(launch)
            if self._ready_at is None:
                await self._take_turn()
            probe_failure = await self._run(launch)
            self.writer.take_out(probe_failure.text)
            self._abandon(probe_failure.fault.cause)
            if self.leaving:
                return
            await self._release()
            was_ready = self._ready_at is not None
            # An engine that never ran, or went with its node, says nothing about its flags.
            to_blame = self._output is not None and LOST not in probe_failure.text
            exited_early = to_blame and not was_ready and probe_failure.fault is not Fault.SILENT
            if exited_early and (parser := self._parser.drop()):
                self._report_dropped_parser(parser, probe_failure.text)
            elif to_blame and self._tiers.drop_after_failure(launch, was_ready=was_ready):
                self._report_dropped_tier(probe_failure.text)
            else:
                await asyncio.sleep(self._record_failure(launch, probe_failure.text))
            if self.idle or self.desired is Desired.SLEEP:
                self.scale_to_zero()  # Its GPUs are someone else's for now.
            if self.leaving:
                return
            self._start_again()

    async def _take_gpus(self, launch: Launch) -> None:
        ledger, cluster = self._machine.gpus, self._context.cluster if launch.on_ray else None

        def waiting() -> str:
            if cluster is None:
                return "waits for other replicas to free its GPUs."
            why = cluster.why_no_room(launch.need.amount) or ""
            return f"waits for GPUs in the Ray cluster. {why}".rstrip()

        def taken() -> bool:
            gpus = ledger.take(self, self._context.need_of(launch))
            self.has_gpus = gpus is not None
            self.writer.update(gpus=() if cluster else gpus or ())  # Ray has the last word.
            if not self.has_gpus:
                self.writer.update(problem=f"It {waiting()}")
            return self.has_gpus

        while True:
            if not taken():
                _log.info("Replica %s %s", self.replica.id, waiting())
                await ledger.changes.until(taken)
            if cluster is None:
                return
            self.writer.update(problem="It waits for Ray to place it.")
            if node := await cluster.place(self, launch.need.amount):
                self.writer.update(gpus=ledger.held(self), problem=JUST_STARTING)
                self._occupy(node)
                return

    def _occupy(self, node: Node | None) -> None:
        self._node, cluster = node, self._context.cluster
        if cluster and node:
            cluster.occupy(self, node, self.replica.gpus)
        elif cluster:
            cluster.vacate(self)

    @property
    def _launcher(self) -> Launcher:
        return self._node or self._context.launcher

    @property
    def on_stopped_node(self) -> bool:
        """Someone has taken its node out of the Ray cluster."""
        cluster = self._context.cluster
        return bool(cluster and self._node and cluster.has_left(self._node.host))

    async def _take_turn(self) -> None:
        if self._turn is None:
            turn = AsyncExitStack()
            await turn.enter_async_context(self._machine.gpus.turn(self.replica.gpus))
            self._turn = turn

    async def _end_turn(self) -> None:
        turn, self._turn = self._turn, None
        if turn:
            await turn.aclose()

    async def _run(self, launch: Launch) -> ProbeFailure:
        """One run of the engine. Returns how it failed."""
        try:
            process = self._process or await self._spawn(launch)
        except (OSError, ValueError) as error:
            return ProbeFailure(Fault.UNREACHABLE, f"It could not be launched: {error}.")
        return await first(_exit(process), self._watch(process, launch))

    async def _spawn(self, launch: Launch) -> EngineProcess:
        replica, launcher = self.replica, self._launcher
        with_parser = await self._parser.added_to(launch, replica.id)
        self._port = self._machine.take_port(self._port)
        if launch.side_ports:
            self._side_port = self._machine.take_port(self._side_port, launch.side_ports)
        side_port = self._side_port if launch.side_ports else 0
        choice = await self._tiers.choose(launcher, launch, self._port, side_port)
        self._machine.release_port(self._port)
        self._port, tiers = self._machine.keep_port(choice.port), choice.tiers
        health = self._context.settings.health
        key = launch.model.env.get("VLLM_API_KEY") or secrets.token_hex(24)
        state = RunState(
            id=replica.id,
            launch=launch,
            port=self._port,
            key=key,
            gpus=replica.gpus,
            tiers=tiers,
            node=self._node,
        )
        spec = RunSpec(
            launch=with_parser,
            tiers=tiers,
            port=self._port,
            side_port=choice.side_port,
            key=key,
            gpus=replica.gpus,
            start_timeout_s=health.start_timeout_s,
        )
        run = self._machine.new_run()
        try:
            self._updated(state).save(run)
            run.set_orphan_s(health.orphan_s)
            process = launcher.start(run, spec, self._log_file)
        except BaseException:
            run.remove()
            raise
        self._process, self._state = process, state
        self._tiers.take(launcher, launch, tiers)
        self.writer.update(url=state.url, api_key=key, **self._tiers.facts(launch))
        kind = "simulated replica" if launch.model.engine == "sim" else "replica"
        where = f" on {self._node.host}" if self._node else ""
        where = f" on GPU {','.join(replica.gpus)}" if replica.gpus else where
        message = "Starting %s %s%s%s; its output is in %s."
        _log.info(message, kind, replica.id, where, tiers.in_words(), self._log_file)
        return process

    @property
    def _log_file(self) -> Path:
        return Path(self._context.settings.health.log_dir, f"{self.replica.id}.log")

    def _save(self) -> None:
        if self._process and self._state:
            self._updated(self._state).save(self._process.run)

    def _updated(self, state: RunState) -> RunState:
        state.generation, state.restarts = self.replica.generation, self.replica.restarts
        state.last_failure, state.ready = self.replica.last_failure, self._ready_at is not None
        state.emptied_at, state.start_s = self.replica.emptied_at, self.start_s
        return state

    async def _watch(self, process: EngineProcess, launch: Launch) -> ProbeFailure:
        began = monotonic()
        await process.started()
        self.writer.update(pid=process.engine_pid)
        if self._ready_at is not None:  # Adopted: its checks will tell whether it still is.
            await process.listens_on(self._port)
        elif not await comes_up(self.replica, process, self._port, self._context):
            limit = self._context.settings.health.start_timeout_s
            return ProbeFailure(
                Fault.SILENT, f"It was not ready within `start_timeout_s` ({limit:g} s)."
            )
        elif problem := await self._doubt_of_weights(launch):
            return ProbeFailure(Fault.SILENT, problem)
        self.writer.update(
            pid=process.engine_pid
        )  # Behind a wrapper, only now is it known which listens.
        events = event_source(process.run, launch.model) if launch.kv_events else None
        self.writer.set_engines(range(launch.model.ranks))
        self._monitor = monitor = Monitor(
            self.writer, self._context, self.engine, self._admit, events
        )
        while True:
            lost = await monitor.check()
            if self._node and not self.replica.pid:  # Its tunnel had yet to hear it.
                self.writer.update(pid=process.engine_pid)
            if self._ready_at is None and self.replica.state.up:
                self._ready_at, self.proven, self.failed = monotonic(), launch, None
                self.start_s = self.start_s if self._adopted else self._ready_at - began
                self._save()
                self._tiers.mark_allocated()
                process.run.free_memory()  # All have mapped it, so now it goes when they do.
                await self._end_turn()
            if self._state and self._state.generation != self.replica.generation:
                self._save()  # A successor must know that its cache has been emptied since.
            never_ready = self._ready_at is None and self.replica.state is State.FAILED
            if monitor.probe_failure and (lost or never_ready):
                return monitor.probe_failure
            await monitor.wait_for_next_check()

    async def _doubt_of_weights(self, launch: Launch) -> str | None:
        try:
            changed = await self._tiers.weights_changed(self._launcher, launch)
        except OSError as error:
            return f"Its weights could not be checked: {error}."
        return "It was loading while its weights changed." if changed else None

    async def _drained(self) -> None:
        await self.writer.changes.until(lambda: self.leaving)
        if self._adopted:  # Its gauges count our requests too.
            impatient = self.writer.changes.until(lambda: not self._patient)
            if await first(impatient, until_idle(self.replica, self._context)) is False:
                return
        await super()._drained()

    async def _release(self) -> None:
        await super()._release()
        if self._detached:
            return await self._end_turn()
        if process := self._process:
            await self._take_turn()
            grace_s = _STOP_GRACE_S if self._in_good_order() else _FAILED_GRACE_S
            await first(process.terminate(grace_s), self._told_to_kill())
            await process.kill()
            self._output = Output(process.run.tail)
            process.run.remove()
            self._tiers.release()
            self._process, self._state, self._adopted = None, None, False
            self.writer.update(pid=None)
            self.engine.record_halt(None)
        self._occupy(None)
        await self._end_turn()
        if not self.wanted:
            self._machine.gpus.release(self)
        if self.desired is Desired.SCALE_TO_ZERO:  # It may start again on others.
            self.writer.update(gpus=())
        return None

    def _in_good_order(self) -> bool:
        return self._ready_at is not None and self.leaving

    async def _told_to_kill(self) -> None:
        await self._kill_now.wait()

    def _report_dropped_parser(self, parser: str, problem: str) -> None:
        """This is not yet a failure of the settings, which did not name that parser."""
        _log.warning(
            "Replica %s did not start with the tool parser %s, so it tries once without. If that "
            "works, it refuses requests with tools until `tool_parser` names another. %s %s",
            self.replica.id,
            parser,
            problem,
            self._output.explain(self._log_file) if self._output else "",
        )

    def _report_dropped_tier(self, problem: str) -> None:
        """This is not yet a failure of the settings, which did not ask for that tier."""
        _log.warning(
            "Replica %s failed with a cache tier in host memory, so it starts again without "
            "one. To start without it at once, set `cache.host_mb: 0`. %s %s",
            self.replica.id,
            problem,
            self._output.explain(self._log_file) if self._output else "",
        )

    def _record_failure(self, launch: Launch, problem: str) -> float:
        """Report it, and return the seconds to wait before the next start."""
        ready_at, output = self._ready_at, self._output
        stable = ready_at is not None and monotonic() - ready_at >= _STABLE_S
        self._streak = 1 if stable else self._streak + 1
        self.failures += 1
        self.failed = launch if ready_at is None else None
        if ready_at is None and self._streak % 2 == 0:  # So the tier was not to blame.
            self._tiers.failed_with = None
        if output and ready_at is None:
            self.writer.take_out(f"{problem} Its last line: {output.last_line().rstrip('.')}.")
        times = f" That makes {self._streak} failures in a row." if self._streak > 1 else ""
        details = f" {output.explain(self._log_file)}" if output else ""
        self.explanation = f"Replica {self.replica.id} has failed. {problem}{times}{details}"
        self.writer.add_output(details.lstrip())
        pause_s = back_off_s(self._streak, had_started=ready_at is not None)
        _log.warning("%s\nIt will be started again in %g s.", self.explanation, pause_s)
        self._context.changes.notify()
        return pause_s


async def _exit(process: EngineProcess) -> ProbeFailure:
    return ProbeFailure(Fault.UNREACHABLE, f"It {await process.exit()}.")

"""The whole fleet under random faults and commands, with pretend engines and a virtual clock."""

import asyncio
import selectors
from collections import Counter
from contextlib import suppress
from itertools import count
from pathlib import Path

import aiohttp
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from yarl import URL

from prefixgate.config.models import CacheSettings
from prefixgate.replicas.fleet import Fleet
from prefixgate.replicas.health.probe import ProbeReply
from prefixgate.replicas.lifecycle import TRANSITIONS, back_off_s
from prefixgate.replicas.replica import FleetError, State
from tests.support.fleet import Rig

GPUS = ("0", "1", "2", "3")
SHAPES = st.sampled_from([(1, 1), (2, 1), (4, 1), (2, 2), (1, 4), (3, 0.5), (5, 0.5)])
NO_TIER = CacheSettings(host_mb=0)
PICKS = st.integers(0, 4)


class JumpingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits for ever"
        self.now += timeout
        return []


async def at_once(work, *args):
    return work(*args)


class PretendEngine:
    """Takes the place of an EngineProcess, and answers for it over HTTP."""

    pids = count(1)

    def __init__(self, run, argv, env, _log):
        self.argv, self.run, self.pid = argv, run, next(self.pids)
        self.port = int(argv[argv.index("--port") + 1])
        self.gpus = env["CUDA_VISIBLE_DEVICES"].split(",")
        self.share = 0.5 if "--gpu-memory-utilization" in argv else 1
        self.engine_pid = self.pid
        self.loading, self.hung, self.holds_gpus = True, False, True
        self.exited = asyncio.Event()
        asyncio.get_running_loop().call_later(
            1, self.exited.set if "--bad" in argv else self.listen
        )

    def listen(self):
        self.loading = False

    async def started(self):
        pass

    async def exit(self):
        await self.exited.wait()
        return "exited"

    async def listens_on(self, _port):
        return True

    async def terminate(self, _grace_s):
        await asyncio.sleep(0.1)

    async def kill(self):
        self.exited.set()
        await asyncio.sleep(0.3)
        self.holds_gpus = False


class FleetMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        clock = JumpingSelector()
        self.loop = asyncio.SelectorEventLoop(clock)
        self.loop.time = lambda: clock.now
        self.rig, self.engines, self.commands, self.faults = Rig(Path("unused")), [], [], []
        self.patch = pytest.MonkeyPatch()
        for module in "launch.supervisor", "health.monitor", "supervisor":
            self.patch.setattr(f"prefixgate.replicas.{module}.monotonic", self.loop.time)
        self.patch.setattr("prefixgate.replicas.launch.launcher.launch_engine", self.launch)
        for module in "fleet", "plan", "launch.parsers":
            self.patch.setattr(f"prefixgate.replicas.{module}.in_thread", at_once)
        self.patch.setattr("prefixgate.replicas.supervisor._log.exception", self.faults.append)
        self.patch.setattr(
            "prefixgate.replicas.tasks._log.error", lambda *a, **k: self.faults.append(k)
        )
        self.patch.setattr("prefixgate.replicas.plan.list_gpus", lambda *_: asyncio.sleep(0, GPUS))
        self.patch.setattr(
            "prefixgate.replicas.tiers.choice.engine_version", lambda *_: asyncio.sleep(0, "")
        )
        self.patch.setattr("prefixgate.replicas.fleet.ProbeClient.send", self.answer)

    async def reload(self, settings):
        self.fleet.commit(await self.fleet.prepare(settings))

    def launch(self, *args):
        new = PretendEngine(*args)
        for gpu in new.gpus:
            others = [old for old in self.engines if old.holds_gpus and gpu in old.gpus]
            if new.share + sum(old.share for old in others) > 1:
                self.faults.append(f"GPU {gpu} is overfull")
            if any(old.loading for old in others):
                self.faults.append(f"two starts at once on GPU {gpu}")
        self.engines.append(new)
        return new

    async def answer(self, url, _key, _body):
        url = URL(url)
        running = [e for e in self.engines if not e.loading and not e.exited.is_set()]
        engine = next((e for e in running if e.port == url.port), None)
        if engine is None:
            raise aiohttp.ClientConnectorError(None, ConnectionRefusedError())
        if url.path == "/health_generate":
            return ProbeReply(503 if engine.hung else 200, b"")
        return ProbeReply(200 if url.path == "/health" else 404, b"")

    def settings(self, shape, flag):
        model = self.rig.model(flag, replicas=shape[0], gpus_per_replica=shape[1], cache=NO_TIER)
        return self.rig.settings(
            model, kv_events="off", interval_s=4, stall_s=16, drain_timeout_s=3
        )

    def run(self, work):
        return self.loop.run_until_complete(work)

    def command(self, work):
        async def attempt():
            with suppress(FleetError):
                await work

        self.commands.append(self.loop.create_task(attempt()))
        self.wait(0)

    def replica(self, pick):
        replicas = list(self.fleet.replicas.values())
        return replicas[pick % len(replicas)]

    def engine_of(self, replica):
        return next((engine for engine in self.engines if engine.pid == replica.pid), None)

    @initialize(shape=SHAPES, wait_s=st.sampled_from([0, 4]))
    def start(self, shape, wait_s):
        self.shape, self.fleet = shape, Fleet(self.settings(shape, "--a"), self.rig.seen)
        self.run(self.fleet.start())
        self.wait(wait_s)

    @rule(seconds=st.sampled_from([0, 0.05, 0.2, 0.5, 1.2, 5]))
    def wait(self, seconds):
        self.run(asyncio.sleep(seconds))

    @rule(shape=SHAPES, flag=st.sampled_from(["--a", "--b", "--bad"]))
    def apply(self, shape, flag):
        self.shape = shape
        self.run(self.reload(self.settings(shape, flag)))

    @rule(pick=PICKS, fault=st.sampled_from(["crash", "hang", "refuse"]))
    def fail(self, pick, fault):
        replica = self.replica(pick)
        if fault == "refuse":
            self.fleet.refused(replica)
        elif (engine := self.engine_of(replica)) and fault == "crash":
            engine.exited.set()
        elif engine:
            engine.hung = True

    @rule(pick=PICKS)
    def send_request(self, pick):
        self.rig.seen.requests[self.replica(pick).id] += self.replica(pick).routable

    @rule(pick=PICKS, force=st.booleans())
    def drain(self, pick, force):
        self.command(self.fleet.drain(self.replica(pick).id, force=force))

    @rule(force=st.booleans())
    def restart(self, force):
        self.command(self.fleet.restart(force=force))

    @invariant()
    def only_ready_engines_are_routable_and_no_request_is_stranded(self):
        assert self.faults == []
        for replica in self.fleet.replicas.values():
            assert replica.routable == (replica.state is State.READY)
            assert not (replica.routable and self.engine_of(replica).loading)
            assert replica.pid or not self.rig.seen.requests[replica.id]

    def check_history(self):
        states, pids = {}, {}
        for seen in self.rig.seen.history:
            before = states.get(seen.id, State.STOPPED)
            assert seen.state in (before, *TRANSITIONS[before].values())
            states[seen.id] = seen.state
            if seen.state is State.STOPPED:
                pids.pop(seen.id, None)
            if seen.routable:  # A new process never inherits the old one's cache.
                assert (
                    pids.setdefault(seen.id, {}).setdefault(seen.generation, seen.pid) == seen.pid
                )

    def check_recovery(self):
        """Whatever came before, good settings bring up every replica that was not drained."""
        self.run(self.reload(self.settings(self.shape, "--last")))
        for _ in range(60):
            self.wait(1)
            if self.settled():
                return
        pytest.fail(f"not settled: {list(self.fleet.replicas.values())}")

    def settled(self):
        replicas = self.fleet.replicas.values()
        states = Counter(replica.state for replica in replicas)
        return (
            states[State.READY] + states[State.STOPPED] == len(replicas) == self.shape[0]
            and all("--last" in self.engine_of(r).argv for r in replicas if r.routable)
            and all(command.done() for command in self.commands)
        )

    def teardown(self):
        try:
            if hasattr(self, "fleet"):
                try:
                    self.check_recovery()
                finally:
                    self.run(self.fleet.stop())
                    self.run(
                        asyncio.gather(self.loop.create_task(asyncio.sleep(0)), *self.commands)
                    )
                self.check_history()
                assert not any(engine.holds_gpus for engine in self.engines)
                assert (asyncio.all_tasks(self.loop), self.faults) == (set(), [])
        finally:
            self.patch.undo()
            self.loop.close()


TestFleetMachine = FleetMachine.TestCase
# Shrinking a failure would take longer than the time limit of a test.
TestFleetMachine.settings = settings(
    max_examples=25, stateful_step_count=25, phases=[Phase.generate]
)


def test_the_back_off_grows_to_a_cap_that_is_lower_for_an_engine_that_had_started():
    assert [back_off_s(n, had_started=False) for n in (1, 2, 5, 10**6)] == [0.25, 0.5, 4, 60]
    assert back_off_s(10**6, had_started=True) == 4

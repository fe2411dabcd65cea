"""A fleet of stand-in engines, and an observer that notes all that it is told."""

import asyncio
import json
import sys
import threading
from collections import Counter, defaultdict
from copy import copy
from pathlib import Path

import psutil

from prefixgate.config.models import ModelSettings
from prefixgate.config.routing import RoutingSettings
from prefixgate.config.settings import HealthSettings, Settings
from prefixgate.replicas.fleet import Fleet
from prefixgate.replicas.replica import State
from prefixgate.replicas.state_store import StateStore
from tests.support import stand_in_engine
from tests.support.waiting import until

STAND_IN = (sys.executable, "-I", "-S", "-u", stand_in_engine.__file__)


class Recorder:
    def __init__(self):
        self.history = []  # A copy of the replica at each change.
        self.removed, self.abandoned, self.causes = [], [], []
        self.loads, self.events = {}, defaultdict(list)
        self.requests = Counter()
        self.streaming = set()  # The ids of the replicas whose replies keep coming.
        self.progress_reads = 0  # Grows with every health check, so tests can count time in it.
        self._received = Counter()

    def replica_changed(self, replica):
        self.history.append(copy(replica))

    def replica_removed(self, replica):
        self.removed.append(replica.id)

    def engine_load(self, replica, load):
        self.loads[replica.id] = load

    def cache_events(self, replica, events):
        self.events[replica.id] += events

    def in_flight(self, replica):
        return self.requests[replica.id]

    def progress(self, replica):
        self.progress_reads += 1
        self._received[replica.id] += replica.id in self.streaming
        return self._received[replica.id]

    def abandon(self, replica, cause):
        self.causes.append(cause)
        self.abandoned.append(replica.id)
        self.requests[replica.id] = 0

    def fewest_ready(self, since):
        """The lowest number of ready replicas after the first `since` changes."""
        states, counts = {}, []
        for replica in self.history:
            states[replica.id] = replica.state
            counts.append(list(states.values()).count(State.READY))
        return min(counts[since - 1 :])


class Rig:
    """Builds one fleet and the engines around it, all under `folder`."""

    def __init__(self, folder):
        self.folder = folder
        self.seen = Recorder()
        self.fleet = None
        self.store = StateStore()  # Each fleet of the rig finds what the last one left.
        self._engines = []
        self._reloading = asyncio.Lock()  # The core applies one change of the settings at a time.

    def model(self, *args, name="m", env=None, **fields):
        fields = {"command": STAND_IN, "gpus_per_replica": 0, **fields}
        env = {"RECORD": str(self.folder / "record"), **(env or {})}
        return ModelSettings(name=name, args=tuple(map(str, args)), env=env, **fields)

    def settings(self, *models, kv_events="auto", **health):
        health = {"interval_s": 0.1, "log_dir": str(self.folder / "logs"), **health}
        routing = RoutingSettings(kv_events=kv_events)
        return Settings(models=models, health=HealthSettings(**health), routing=routing)

    async def start(self, *models, ready=True, runtime_dir=None, **settings):
        self.fleet = Fleet(
            self.settings(*models, **settings), self.seen, runtime_dir, store=self.store
        )
        await self.fleet.start()
        if ready:
            await self.all_ready()
        return list(self.fleet.replicas.values())

    async def apply(self, *models, **settings):
        async with self._reloading:
            self.fleet.commit(await self.fleet.prepare(self.settings(*models, **settings)))

    async def all_ready(self, count=None):
        replicas = self.fleet.replicas.values()
        await until(
            lambda: all(r.state is State.READY for r in replicas) and count in (None, len(replicas))
        )

    def records(self, event="start"):
        path = self.folder / "record"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [entry for entry in map(json.loads, lines) if entry["event"] == event]

    def started(self, replica):
        """What the replica's current process was started with."""
        return next(entry for entry in self.records() if entry["pid"] == replica.pid)

    def engine(self, port=0, model="m", **options):
        """A replica that someone else runs."""
        engine = stand_in_engine.Engine(port, model, **options)
        engine.url = f"http://127.0.0.1:{engine.server_address[1]}"
        threading.Thread(target=engine.serve_forever, args=[0.02], daemon=True).start()
        self._engines.append(engine)
        return engine

    def with_gpus(self, count, each=1):
        """Fields for a model whose engine is a Python program with a torch that sees GPUs."""
        write_torch(self.folder / "site", count)
        return {"env": {"PYTHONPATH": str(self.folder / "site")}, "gpus_per_replica": each}

    async def close(self):
        if self.fleet:
            await self.fleet.stop(now=True)
        for engine in self._engines:
            shut(engine)


def shut(engine):
    engine.shutdown()
    engine.server_close()


def write_torch(folder, count):
    folder.mkdir(exist_ok=True)
    (folder / "torch.py").write_text(
        "import os\n"
        "print('a warning')\n"
        "class cuda:\n"
        "    def device_count():\n"
        "        visible = os.environ.get('CUDA_VISIBLE_DEVICES')\n"
        f"        return {count} if visible is None else min({count}, len(visible.split(',')))\n"
    )


def write_program(path: Path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False

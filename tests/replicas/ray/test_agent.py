"""A node's agent in the test's own process: what it holds on to, and how it reports a failure."""

import asyncio
import socket
from contextlib import asynccontextmanager, closing

import psutil
from msgspec import msgpack

from prefixgate.config.loader import build_settings
from prefixgate.replicas.launch.launcher import RunSpec
from prefixgate.replicas.plan import Planner
from prefixgate.replicas.ray import wire
from prefixgate.replicas.ray.agent import Agent
from prefixgate.replicas.ray.node import Answer, AwaitEnd
from prefixgate.replicas.tasks import cancel
from prefixgate.replicas.tiers.flags import Tiers
from tests.support.waiting import until


@asynccontextmanager
async def serving(folder):
    """Yield a function that does what an actor does, and returns its connection and the address."""
    path = str(folder / "agent")

    async def attach():
        reader, writer = await asyncio.open_unix_connection(path)
        return writer, msgpack.decode(await wire.receive(reader), type=wire.AgentAddress)

    with socket.socket(socket.AF_UNIX) as local:
        local.bind(path)
        local.listen()
        task = asyncio.create_task(Agent("127.0.0.1", 1).serve(local))
        try:
            yield attach
        finally:
            await cancel(task)


async def ending_of(attach, spec):
    actor, address = await attach()
    reader, writer = await wire.connect(address, wire.Run("run", spec))
    with closing(actor), closing(writer):
        return msgpack.decode(await wire.receive(reader), type=wire.RunNews).ending


async def test_actors_that_have_ended_leave_no_file_open(tmp_path):
    async with serving(tmp_path) as attach:
        first, _ = await attach()
        files = psutil.Process().num_fds()
        for _ in range(20):
            actor, _ = await attach()
            actor.close()
        await until(lambda: psutil.Process().num_fds() <= files)
        first.close()


async def test_a_run_that_cannot_be_set_up_says_why_and_is_not_waited_for(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    model = {"name": "m", "command": ["/bin/true"], "gpus_per_replica": 0}
    [plan] = await Planner().plan(build_settings({"models": [model]}, "the test"))
    spec = RunSpec(
        launch=plan.launch, tiers=Tiers(), port=0, side_port=0, key="k", gpus=(), start_timeout_s=1
    )
    monkeypatch.setattr("os.mkfifo", full_disk)
    async with serving(tmp_path) as attach:
        assert "No space left" in await ending_of(attach, msgpack.encode(spec))
        actor, address = await attach()
        reader, writer = await wire.connect(address, AwaitEnd("run"))
        with closing(actor), closing(writer):
            assert msgpack.decode(await wire.receive(reader), type=Answer) == Answer(True)


async def test_a_run_that_cannot_be_read_says_why(tmp_path):
    async with serving(tmp_path) as attach:
        assert "missing required field" in await ending_of(attach, msgpack.encode({}))

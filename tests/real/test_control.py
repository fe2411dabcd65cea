"""Two launched real replicas that are paused, given new weights and left idle. `-s` shows times."""

import asyncio
import os
import signal
import time

import psutil
import pytest
import yaml

from tests.gateway.control.support import WEIGHTS, order, states, until_states
from tests.real.test_launched import engine_metrics
from tests.support import vllm
from tests.support.checkpoints import write_adapter, write_other_weights
from tests.support.gateway import events_of, read_log, served, text_of
from tests.support.texts import prose
from tests.support.waiting import until

pytestmark = pytest.mark.real

STALL_S = 15
PROMPT = prose("weights", 70) + "\n\nThe capital of France is"


class Story:
    def __init__(self, gateway):
        self.gateway, self.seconds = gateway, {}

    async def timed(self, name, work):
        began = time.monotonic()
        result = await work
        self.seconds[name] = round(time.monotonic() - began, 2)
        return result

    async def ask(self, **fields):
        reply = await self.gateway.complete(PROMPT, temperature=0, max_tokens=6, **fields)
        assert reply.status_code == 200, reply.text
        return text_of(reply), await self.gateway.record_of(reply)

    async def rollouts(self, count, tokens):
        """Half of them are streams. Returns once they are all generating."""
        fields = {"max_tokens": tokens, "ignore_eos": True, "return_token_ids": True}
        before = await self._generated()
        asks = (
            self.gateway.complete([n + 100] * 8, stream=n % 2 == 0, **fields) for n in range(count)
        )
        tasks = [asyncio.create_task(ask) for ask in asks]

        async def under_way():
            return all(
                now >= was + count for now, was in zip(await self._generated(), before, strict=True)
            )

        await until(under_way, 120)
        return tasks

    async def _generated(self):
        names = [each["id"] for each in await self.gateway.replicas()]
        pages = [(await engine_metrics(self.gateway, name)).text for name in names]
        lines = (line for page in pages for line in page.split("\n"))
        return [
            float(line.split()[-1])
            for line in lines
            if line.startswith("vllm:generation_tokens_total")
        ]


def ids_of(reply):
    chunks = events_of(reply.text) if reply.text.startswith("data:") else [reply.json()]
    return [id_ for chunk in chunks for choice in chunk["choices"] for id_ in choice["token_ids"]]


async def test_weights_adapters_and_idling(tmp_path):
    model = {
        "name": vllm.MODEL,
        "replicas": 2,
        "gpus_per_replica": 0,
        "command": [vllm.program(), "serve"],
        "args": [*vllm.ARGS, "--max-model-len", 512],
        "env": vllm.ENV,
        "control": True,
        "adapters": {"noisy": str(write_adapter(tmp_path / "noisy"))},
        "cache": {"host_mb": 100, "disk": str(tmp_path / "kv")},
    }
    other = str(write_other_weights(tmp_path / "other"))
    sections = {"health": {"stall_s": STALL_S, "interval_s": 0.5}, "server": {"workers": 2}}
    async with served(tmp_path, [model], vllm.START_S, **sections) as gateway:
        story = Story(gateway)
        original, _ = await story.ask()
        assert (await story.ask())[1]["cached_tokens"] > 0
        await until(lambda: list(tmp_path.glob("kv/**/*.bin")))

        assert not any(replica["adapters"] for replica in await gateway.replicas())
        adapted, record = await story.timed("first adapter request", story.ask(model="noisy"))
        assert adapted != original
        assert record["adapter"] == "noisy"

        new = await pause_and_update(story, other, original)
        await abort_and_sleep(story, new)
        await fail_and_repair(story, new, str(tmp_path / "typo"))
        await kill_one(story, new)
        await idle_and_return(story, new)
        assert {record["status"] for record in read_log(gateway.log)} == {200}
    print(f"\nSeconds: {story.seconds}\n{original=} {adapted=} {new=}")


async def pause_and_update(story, path, original):
    gateway = story.gateway
    running = await story.rollouts(4, tokens=40)
    await story.timed("pause", order(gateway, "pause"))
    waiting = asyncio.create_task(story.ask())
    done, _ = await asyncio.wait([*running, waiting], timeout=STALL_S + 3)
    assert not done
    await story.timed("reload", order(gateway, "weights/reload", path=path, version="v1"))
    await story.timed("resume", order(gateway, "resume"))

    new, record = await waiting
    assert new != original
    assert (record["weights"], record["cached_tokens"]) == ("v1", 0)
    for reply in await asyncio.gather(*running):
        record = await gateway.record_of(reply)
        assert (len(ids_of(reply)), record["attempts"], record["weights"]) == (40, 1, "default,v1")
    assert not any(each["restarts"] or each["last_failure"] for each in await gateway.replicas())
    return new


async def abort_and_sleep(story, new):
    gateway = story.gateway
    running = await story.rollouts(4, tokens=400)
    await order(gateway, "pause", mode="abort")
    for reply in await asyncio.gather(*running):
        assert 0 < len(ids_of(reply)) < 400
        assert (await gateway.record_of(reply))["finish_reason"] == "abort"
    await order(gateway, "sleep")
    assert await states(gateway) == ["asleep"] * 2
    await order(gateway, "wake")
    await order(gateway, "reset-cache")
    text, record = await story.ask()
    assert (text, record["cached_tokens"]) == (new, 0)


async def fail_and_repair(story, new, no_checkpoint):
    await order(story.gateway, "weights/reload", 502, path=no_checkpoint, complete=True)
    await until_states(story.gateway, "ready", "ready", within=60)
    await order(story.gateway, "sleep", level=2)
    await order(story.gateway, "wake")
    text, record = await story.ask()
    assert (text, record["weights"]) == (new, "v1")
    assert (await story.ask(model="noisy"))[0] != new


async def kill_one(story, new):
    gateway = story.gateway
    killed, spared = await gateway.replicas()
    os.kill(killed["pid"], signal.SIGKILL)
    await gateway.admin("POST", f"/admin/replicas/{spared['id']}/drain?force")
    await until_states(gateway, "starting", "stopped", within=60)
    text, record = await story.timed("restart and catch up", story.ask())
    assert (text, record["weights"], record["replica"]) == (new, "v1", killed["id"])


async def idle_and_return(story, new):
    gateway = story.gateway
    pid, settings = (await gateway.replicas())[0]["pid"], yaml.safe_load(gateway.config.read_text())
    settings["models"][0]["idle"] = {"after_s": 1, "action": "stop"}
    gateway.config.write_text(yaml.safe_dump(settings))
    await until_states(gateway, "stopped", "stopped", within=60)
    assert not psutil.pid_exists(pid)
    assert (await gateway.http.get("/ready")).status_code == 200
    reply = await story.timed(
        "request to a stopped model", gateway.complete(PROMPT, temperature=0, max_tokens=6)
    )
    assert (text_of(reply), reply.headers[WEIGHTS]) == (new, "v1")

"""The last release, from git's history, hands over to this code and leaves it readable files."""

import asyncio
import json
import os
import subprocess
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import pytest
import yaml

from tests.gateway.control.support import WEIGHTS, checkpoint, order, until_states
from tests.support.gateway import PROGRAM, Client, gateway_process, read_log, settings_data, text_of
from tests.support.gateways import successor
from tests.support.sim import MODEL
from tests.support.waiting import free_port, until

pytestmark = pytest.mark.slow

RELEASE = "03a55ab"
KEY = {"x-api-key": "k"}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The environment in which `python -m prefixgate` is the last release."""
    folder, root = tmp_path_factory.mktemp("release"), Path(__file__).parents[2]
    archive = subprocess.run(["git", "archive", RELEASE], cwd=root, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the history up to {RELEASE}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return {"PYTHONPATH": str(folder / "src")}


def run(*words, env=None):
    done = subprocess.run([*PROGRAM, *map(str, words)], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("workers", [1, 2])
async def test_a_take_over_under_load_fails_no_request_and_loses_no_record(
    tmp_path, release, workers
):
    args = ["--sim-speed", "1"]
    models = [
        {"name": MODEL, "engine": "sim", "replicas": 2, "args": args},
        {"name": "policy", "engine": "sim", "replicas": 2, "args": args, "control": True},
    ]
    server = {"port": free_port(), "admin_port": free_port(), "workers": workers}
    server |= {"admin_key": "a", "api_keys": [{"key": "k", "name": "team"}]}
    data = settings_data(tmp_path, models, server=server)
    state_dir, config = data["server"].pop("state_dir"), tmp_path / "prefixgate.yaml"
    config.write_text(yaml.safe_dump(data))
    replies, sending = [], True

    async def keep_asking(model, stream):
        for number in count():
            if not sending:
                return
            options = {"model": model, "stream": stream, "max_tokens": 30, "temperature": 0}
            replies.append(
                (model, number % 3, await client.complete(f"{number % 3}", KEY, **options))
            )

    async def more_replies():
        before = len(replies)
        await until(lambda: len(replies) > before + 40 or any(each.done() for each in senders))

    with ExitStack() as stack:
        old = stack.enter_context(gateway_process(tmp_path, [*PROGRAM, "serve", config], release))
        client = Client(old.url, old.admin_url, data["token_log"]["path"])
        client.admin = lambda method, path, **options: client.http.request(
            method, old.admin_url + path, headers={"x-api-key": "a"}, **options
        )
        async with client.http:
            await until_states(client, *["ready"] * 4, within=60)
            path = checkpoint(tmp_path, "a")
            await order(client, "weights/reload", model="policy", path=path, version="v1")
            before = [each["pid"] for each in await client.replicas()]
            senders = [
                asyncio.create_task(keep_asking(model["name"], stream))
                for model in models
                for stream in (True, False) * 2
            ]
            await more_replies()

            data["server"]["state_dir"] = state_dir
            (new_config := tmp_path / "new.yaml").write_text(yaml.safe_dump(data))
            taking_over = successor(tmp_path, new_config, "--take-over")
            await asyncio.to_thread(stack.enter_context, taking_over)
            await until(lambda: old.process.poll() is not None, 60)

            async def rolled():
                """The replicas with control routes restart in turn, to get their guard."""
                shown = await client.replicas()
                return await client.all_ready() and all(each["restarts"] for each in shown[2:])

            await until(rolled, 60)
            await more_replies()
            sending = False
            await asyncio.gather(*senders)
            assert [each["pid"] for each in await client.replicas()][:2] == before[:2]

    assert {reply.status_code for *_, reply in replies} == {200}
    assert {reply.headers[WEIGHTS] for model, _, reply in replies if model == "policy"} == {"v1"}
    assert len({(model, prompt, text_of(reply)) for model, prompt, reply in replies}) == 6
    assert len(read_log(client.log)) == len(replies)
    report = json.loads(run("report", "--log", client.log, "--json"))
    assert report["records"] == len(replies)
    usage = json.loads(run("usage", "--db", tmp_path / "usage.db", "--by", "key", "--json"))
    assert [(each["key"], each["requests"]) for each in usage] == [("team", len(replies))]


async def test_a_model_that_the_release_had_stopped_does_not_go_back_to_its_source(
    tmp_path, release
):
    idle = {"after_s": 1, "action": "stop"}
    models = [{"name": MODEL, "engine": "sim", "replicas": 1, "control": True, "idle": idle}]
    server = {"port": free_port(), "admin_port": free_port()}
    data = settings_data(tmp_path, models, server=server, routing={"queue_timeout_s": 0.5})
    del data["server"]["state_dir"]
    (config := tmp_path / "prefixgate.yaml").write_text(yaml.safe_dump(data))
    with gateway_process(tmp_path, [*PROGRAM, "serve", config], release) as old:
        client = Client(old.url, old.admin_url, data["token_log"]["path"])
        async with client.http:
            await until(lambda: "Ready." in old.output, 60)
            await order(client, "weights/reload", path=checkpoint(tmp_path, "a"), version="v1")
            await until_states(client, "stopped")
            with successor(tmp_path, config, "--take-over"):
                await until(lambda: old.process.poll() is not None, 60)
                assert (await client.complete("Once")).status_code == 503
                await order(client, "weights/reload", path=str(tmp_path / "a"), version="v1")
                assert (await client.complete("Once")).headers[WEIGHTS] == "v1"


def test_a_batch_that_the_release_began_is_finished(tmp_path, release, monkeypatch):
    monkeypatch.chdir(tmp_path)
    body = {"model": "m", "prompt": "Once", "max_tokens": 3}
    lines = [
        json.dumps({"custom_id": name, "method": "POST", "url": "/v1/completions", "body": body})
        for name in "abc"
    ]
    Path("sim.yaml").write_text("models: [{name: m, engine: sim, replicas: 1}]")
    Path("in.jsonl").write_text("\n".join(lines[:2]))
    run("batch", "in.jsonl", "-o", "out.jsonl", "--config", "sim.yaml", env=os.environ | release)
    begun = Path("out.jsonl").read_text()
    Path("in.jsonl").write_text("\n".join(lines))
    run("batch", "in.jsonl", "-o", "out.jsonl", "--config", "sim.yaml")
    output = Path("out.jsonl").read_text()
    assert output.startswith(begun)
    assert sorted(json.loads(line)["custom_id"] for line in output.splitlines()) == [*"abc"]

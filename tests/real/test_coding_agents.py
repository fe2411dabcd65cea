"""The real Codex and opencode, from npm, each finish a task through the gateway.

The engines are simulated and scripted. The agents get a home of their own, and a proxy that does
not exist for every address but loopback.
"""

import asyncio
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support.gateway import read_log, served
from tests.support.waiting import free_port, until

pytestmark = [pytest.mark.real, pytest.mark.long]

PACKAGES = ["@openai/codex@0.177.4", "opencode-ai@1.19.5"]
TASK, DONE = "Write the two files.", "Both files are written."
PREAMBLE = "I will now write the second file, and then check that it is there. " * 12


@pytest.fixture(scope="module")
def programs():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "prefixgate" / "coding-agents"
    options = ["--no-audit", "--no-fund", "--ignore-scripts", "--prefix", str(folder)]
    subprocess.run(["npm", "install", *options, *PACKAGES], check=True)
    modules = folder / "node_modules"
    opencode = min(modules.glob("opencode-linux-*/bin/opencode"))
    return {"codex": modules / ".bin" / "codex", "opencode": opencode}


def codex(home, url):
    (home / ".codex").mkdir()
    (home / ".codex" / "config.toml").write_text(
        f"""
model = "coder"
model_provider = "prefixgate"
model_context_window = 131072
check_for_update_on_startup = false
analytics.enabled = false

[model_providers.prefixgate]
name = "prefixgate"
base_url = "{url}/v1"
env_key = "PREFIXGATE_KEY"
wire_api = "responses"
stream_max_retries = 0
"""
    )
    return ["exec", "--skip-git-repo-check", "--sandbox", "danger-full-access", TASK]


def opencode(home, url):
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1", "apiKey": "{env:PREFIXGATE_KEY}"},
        "models": {"coder": {"limit": {"context": 131072, "output": 8192}}},
    }
    config = {"provider": {"prefixgate": provider}, "model": "prefixgate/coder"}
    off = {"autoupdate": False, "share": "disabled"}
    (home / "opencode.json").write_text(json.dumps(config | off))
    return ["run", TASK]


def script(tool, field):
    def call(command):
        arguments = {field: command} | ({"description": "Writes"} if tool == "bash" else {})
        return f"<tool_call>\n{json.dumps({'name': tool, 'arguments': arguments})}\n</tool_call>"

    return [
        {"when": "WROTE-TWO", "reply": DONE},
        {"when": "WROTE-ONE", "reply": PREAMBLE + call("echo 2 > two; echo WROTE-TWO")},
        {"when": "title", "reply": "Two files"},
        {"reply": call("echo 1 > one; echo WROTE-ONE")},
    ]


async def kill_the_replica_that_streams_the_second_turn(gateway, home):
    async def busy():
        return [each for each in await gateway.replicas() if each["in_flight"]]

    await until(lambda: (home / "one").exists(), 120)
    await until(busy, 60)
    # The metrics of a simulated engine count each token as it is made.
    before = await generated(gateway)
    await until(lambda: grown(gateway, before + 30), 60)
    os.kill((await busy())[0]["pid"], signal.SIGKILL)


async def generated(gateway):
    lines = (await gateway.http.get("/metrics/replicas")).text.splitlines()
    return sum(
        float(it.split()[-1]) for it in lines if it.startswith("vllm:generation_tokens_total")
    )


async def grown(gateway, count):
    return await generated(gateway) >= count


@pytest.mark.parametrize(
    ("agent", "tool", "field"), [(codex, "exec_command", "cmd"), (opencode, "bash", "command")]
)
async def test_an_agent_finishes_its_task_across_a_killed_replica(
    tmp_path, programs, agent, tool, field
):
    home = tmp_path / "home"
    home.mkdir()
    (tmp_path / "script.yaml").write_text(yaml.safe_dump(script(tool, field)))
    args = ["--sim-script", str(tmp_path / "script.yaml"), "--sim-decode-speed", "0.2"]
    server = {"api_keys": [{"key": "secret", "name": "ann"}]}
    async with served(
        tmp_path, [{"name": "coder", "engine": "sim", "args": args}], server=server
    ) as gateway:
        nowhere = f"http://127.0.0.1:{free_port()}"
        env = {
            "HOME": str(home),
            "PWD": str(home),
            "PATH": os.environ["PATH"],
            "HTTP_PROXY": nowhere,
            "HTTPS_PROXY": nowhere,
            "NO_PROXY": "127.0.0.1",
            **{
                f"OPENCODE_DISABLE_{it}": "1"
                for it in ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS")
            },
            "PREFIXGATE_KEY": "secret",
        }
        process = await asyncio.create_subprocess_exec(
            *(programs[agent.__name__], *agent(home, gateway.url)),
            cwd=home,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
        )
        try:
            await kill_the_replica_that_streams_the_second_turn(gateway, home)
            output = await asyncio.wait_for(process.stdout.read(), 120)
            assert (await process.wait(), DONE in output.decode()) == (0, True)
        finally:
            if process.returncode is None:
                process.terminate()
    assert [(home / name).read_text() for name in ("one", "two")] == ["1\n", "2\n"]
    records = read_log(gateway.log)
    turns = [each for each in records if each["prompt_tokens"] > 2000]
    assert {each["status"] for each in records} == {200}
    assert len({each["session"] for each in turns}) == 1
    assert not turns[0]["session"].startswith("s-")
    assert ["resumed" in each["warnings"] for each in turns] == [False, True, False]
    assert turns[2]["cached_tokens"] > 0.95 * turns[1]["prompt_tokens"]
    assert all(each["expected_cached_tokens"] < each["prompt_tokens"] for each in records)

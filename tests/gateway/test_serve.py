"""`prefixgate serve` as a process."""

import asyncio
import json
import signal
import socket
import subprocess
import sys

import psutil
import pytest
from click.testing import CliRunner

from prefixgate.gateway.cli.main import COMMANDS, main
from prefixgate.gateway.cli.settings_flags import settings_loader
from tests.support.gateway import (
    CHAT,
    PROGRAM,
    gateway_on_sims,
    gateway_process,
    is_gone,
    read_log,
    served,
    user,
)
from tests.support.sim import MODEL, sim_engine
from tests.support.texts import prose
from tests.support.traffic import under_load
from tests.support.waiting import until, wait_until

FREE_PORTS = ["--port", "0", "--admin-port", "0"]


def test_the_curl_line_works_arguments_reach_the_engine_and_nothing_is_left(tmp_path):
    command = [*PROGRAM, "serve", "--model", "m", "--engine", "sim", *FREE_PORTS]
    with gateway_process(tmp_path, [*command, "--", "--block-size", "32"]) as gateway:
        curl = subprocess.run(gateway.wait_for("^curl .*")[0], shell=True, capture_output=True)
        assert json.loads(curl.stdout)["choices"][0]["message"]["content"]
        children = gateway.descendants()
        assert sum(child.cmdline()[-2:] == ["--block-size", "32"] for child in children) == 2
        libraries = [m.path for m in psutil.Process(gateway.process.pid).memory_maps()]
        assert not [path for path in libraries if "tokenizers" in path], "string mode loads none"
    assert gateway.process.returncode == 0
    wait_until(lambda: all(map(is_gone, children)))
    log = tmp_path / "logs" / "tokens.jsonl"
    assert (read_log(log)[0]["ids_from"], log.stat().st_mode & 0o777) == ("engine", 0o600)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "--model"),
        (["bad.yaml"], "bad.yaml, line 3"),
        (["bad.yaml", "--model", "m"], "not both"),
        (["--model", "m", "--max-model-len", "9"], "go after `--`"),
        (["missing.yaml"], "missing.yaml"),
        (["--model", "m", "--hashing", "tokens"], "`token`"),
        (["--model", "m", "--policy", "cots"], "cost"),
        (["--model", "m", "--host", "0.0.0.0"], "allow_anonymous"),
        (["--model", "m", "--", "--data-parallel-size", "0"], "above 0"),
    ],
)
def test_bad_settings_exit_with_2_before_anything_starts(tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad.yaml").write_text("models:\n  - name: m\n    replicsa: 2\n")
    result = CliRunner().invoke(main, ["serve", *arguments])
    assert (result.exit_code, words in result.output) == (2, True), result.output
    assert [path.name for path in tmp_path.iterdir()] == ["bad.yaml"]


def test_a_busy_port_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        command = [*PROGRAM, "serve", "--model", "m", "--engine", "sim", "--port", port]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, port in done.stderr, list(tmp_path.iterdir())) == (2, True, [])


def test_replicas_that_never_start_end_the_gateway_with_their_last_words(tmp_path):
    engine = ["--command", "sh -c 'echo CUDA out of memory; exit 3'", "--gpus-per-replica", "0"]
    command = [*PROGRAM, "serve", "--model", "m", *engine, *FREE_PORTS]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "CUDA out of memory" in done.stderr) == (1, True)


@pytest.mark.parametrize("signals", [1, 2])
async def test_sigterm_finishes_open_streams_and_a_second_signal_ends_them(tmp_path, signals):
    async def not_ready():
        return (await gateway.http.get("/ready")).status_code == 503

    async with (
        sim_engine("--sim-speed", 1) as sim,
        served(tmp_path, [{"name": MODEL, "urls": [sim.url]}]) as gateway,
    ):
        process = gateway.running.process
        async with gateway.stream(CHAT, messages=[user("hi")], max_tokens=100) as reply:
            sim.fault(hang=True)
            process.send_signal(signal.SIGTERM)
            await until(not_ready)
            assert (await gateway.chat("late")).status_code == 503
            if signals == 2:
                process.send_signal(signal.SIGINT)
            else:
                sim.fault()
            await reply.aread()
        await until(lambda: process.poll() == 0)
    assert ("shutting down" in reply.text, '"length"' in reply.text) == (signals == 2, signals == 1)
    assert [record["status"] for record in read_log(gateway.log)] == [503, [200, 503][signals - 1]]


async def test_drain_and_rolling_restart_fail_no_request_and_sigkill_leaves_nothing(tmp_path):
    async def run(*arguments):
        command = [*PROGRAM, *arguments, "--admin-url", gateway.admin_url]
        return await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)

    async with served(tmp_path, [{"name": MODEL, "engine": "sim"}]) as gateway:
        first, second = before = await gateway.replicas()
        async with under_load(gateway, users=2):
            assert (await run("drain", first["id"])).returncode == 0
            assert [r["state"] for r in await gateway.replicas()] == ["stopped", "ready"]
            assert "last ready replica" in (await run("drain", second["id"])).stderr
            assert (await run("restart")).returncode == 0
        after = await gateway.replicas()
        assert [replica["state"] for replica in after] == ["ready", "ready"]
        assert not {r["pid"] for r in before} & {r["pid"] for r in after}

        children = gateway.running.descendants()
        gateway.running.process.kill()
        await until(lambda: all(map(is_gone, children)))


async def test_restart_touches_and_names_only_what_it_was_given(tmp_path):
    async def restart(*arguments):
        command = [*PROGRAM, "restart", *arguments, "--admin-url", gateway.admin_url]
        return await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)

    models = [
        {"name": "a", "engine": "sim", "aliases": ["team/a"]},
        {"name": "b", "engine": "sim", "replicas": 1},
    ]
    async with served(tmp_path, models) as gateway:
        assert (await restart("a-0")).stdout == "a-0: ready\n"
        assert (await restart("--model", "team/a")).stdout == "a-0: ready\na-1: ready\n"
        assert "last ready replica" in (await restart("--model", "b")).stderr
        for unknown in ("c", ""):
            assert "Set --model to one of: a, b." in (await restart("--model", unknown)).stderr
        assert "not both" in (await restart("a-0", "--model", "b")).stderr
        assert (await gateway.admin("POST", "/admin/models/restart")).status_code == 400
        assert [replica["restarts"] for replica in await gateway.replicas()] == [2, 1, 0]


async def test_restart_says_that_it_cannot_restart_a_listed_replica(tmp_path):
    async with gateway_on_sims(tmp_path) as gateway:
        command = [*PROGRAM, "restart", "--admin-url", gateway.admin_url]
        done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
        assert done.stdout.count("was not restarted") == len(await gateway.replicas()) > 0


@pytest.mark.slow
@pytest.mark.parametrize(("value", "shown"), [("k", "$PREFIXGATE_API_KEY"), ("x", "YOUR_KEY")])
def test_the_curl_line_names_the_variable_only_if_it_holds_a_key(tmp_path, value, shown):
    (tmp_path / "keyed.yaml").write_text(
        "server: {port: 0, admin_port: 0, api_keys: [k]}\n"
        "models: [{name: m, engine: sim, replicas: 1}]"
    )
    command = [*PROGRAM, "serve", "keyed.yaml"]
    with gateway_process(tmp_path, command, {"PREFIXGATE_API_KEY": value}) as gateway:
        assert f'Bearer {shown}"' in gateway.wait_for("^curl .*")[0]


async def test_metrics_count_requests_and_tokens_by_model_and_replica(tmp_path):
    async with gateway_on_sims(tmp_path) as gateway:
        replies = [await gateway.chat(prose(1, 300), stream=True) for _ in range(2)]
        await gateway.chat("hi", model="made up")
        records = await gateway.records(3)
        labels = {"model": MODEL, "replica": replies[0].headers["x-prefixgate-replica"]}
        assert await gateway.metric("prefixgate_requests_total", status="200", **labels) == 2
        assert await gateway.metric("prefixgate_time_to_first_token_seconds_count", **labels) == 2
        for name in ("prompt_tokens", "cached_tokens", "expected_cached_tokens"):
            total = await gateway.metric(f"prefixgate_{name}_total", **labels)
            assert total == records[0][name] + records[1][name] > 0
        assert "made up" not in (await gateway.http.get("/metrics")).text


def test_the_list_of_commands_imports_none_of_them_and_agrees_with_their_help():
    command = [sys.executable, "-X", "importtime", "-m", "prefixgate", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "load-weights" in done.stdout
    assert not {"aiohttp", "httpx", "msgspec"} & set(done.stderr.split())
    for name, (_, summary) in COMMANDS.items():
        assert main.get_command(None, name).get_short_help_str(200) == summary


@pytest.mark.parametrize(
    ("server", "flags", "accepted"),
    [
        ("{api_keys: [filed]}", [], ("filed",)),
        ("{api_keys: [filed]}", ["--api-key", "given"], ("given",)),
        ("{api_keys: []}", [], ("inherited",)),
        ("{host: 0.0.0.0}", [], ("inherited",)),
        ("", [], ("inherited",)),
    ],
)
def test_a_key_in_the_environment_does_not_replace_those_of_the_file(
    server, flags, accepted, tmp_path, monkeypatch
):
    monkeypatch.setenv("PREFIXGATE_API_KEY", "inherited")
    config = tmp_path / "gateway.yaml"
    config.write_text(f"server: {server}\nmodels: [{{name: m}}]\n")
    ctx = main.get_command(None, "serve").make_context("serve", [str(config), *flags])
    load = settings_loader(ctx, config, {"api_keys": ctx.params["api_keys"]})
    assert load().server.api_keys == accepted

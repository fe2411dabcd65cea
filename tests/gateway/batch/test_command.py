import asyncio
import json
import os
import re
import sys
import time

import psutil
import pytest
from aiohttp import web

from tests.gateway.batch.files import request
from tests.support.gateway import CHAT, settings_data, user
from tests.support.scripted import scripted, whole
from tests.support.sim import MODEL
from tests.support.waiting import free_port, wait_until


def test_bad_lines_are_named_and_the_rest_are_answered(batch):
    batch.write(
        [
            request("chat", CHAT, messages=[user("Hi")]),
            "{oops",
            "",
            {"method": "POST"},
            request("chat", prompt="again"),
            request("method", prompt="a") | {"method": "GET"},
            request("url", "/sleep", prompt="a"),
            request("stream", prompt="a", stream=True),
            request("model", prompt="a", model="other"),
            request("refused", prompt="a", max_tokens=-1),
            request("internal", prompt="a", kv_transfer_params={"prompt_token_ids": [1]}),
            request("ids\ud83d", prompt=[1, 5, 6]),
        ]
    )

    done = batch.run()

    assert done.returncode == 1
    assert sorted(map(int, re.findall(r"line (\d+): ", done.stderr))) == [2, *range(4, 12)]
    assert "repeats that of line 1" in done.stderr
    assert "2 of 11 succeeded, 9 failed" in done.stderr
    assert "\x1b" not in done.stderr
    results = batch.results()
    statuses = {name: r["response"] and r["response"]["status_code"] for name, r in results.items()}
    assert statuses == {
        "chat": 200,
        "ids\ud83d": 200,
        "model": 404,
        "refused": 400,
        "internal": 400,
        **dict.fromkeys(["method", "url", "stream"]),
    }
    assert [name for name in sorted(results) if not results[name]["error"]] == ["chat", "ids\ud83d"]
    assert results["internal"]["error"]["message"].startswith("line 11: `kv_transfer_params`")
    reply = results["chat"]["response"]["body"]
    assert reply["object"] == "chat.completion"
    assert reply["prompt_token_ids"] is None


def test_each_line_goes_to_its_own_model(batch, engine):
    models = [{"name": name, "urls": [engine.url]} for name in ("one", "two")]
    models[0]["routing"] = {"policy": "round_robin"}  # A batch places its requests itself.
    batch.config.write_text(json.dumps(settings_data(batch.folder, models)))
    batch.write([request(name, prompt="a", model=name) for name in ("one", "two", "three")])
    assert batch.run().returncode == 1
    served = {record["model"]: record.get("replica") for record in batch.records()}
    assert served == {"one": "one-0", "two": "two-0", "three": None}
    assert "round_robin" not in str(batch.records())


@pytest.mark.parametrize("names", [["one"], ["one", "two"]])
def test_no_line_goes_to_a_fallback_or_a_canary(batch, engine, names):
    models = [{"name": name, "urls": [engine.url]} for name in ("one", "two")]
    models[0] |= {"canary": {"model": "two", "share": 1}, "fallback": {"model": "two"}}
    batch.config.write_text(json.dumps(settings_data(batch.folder, models)))
    batch.write([request(name, prompt="a", model=name) for name in names])
    assert batch.run().returncode == 0
    assert {it["custom_id"]: it["model"] for it in batch.records()} == {it: it for it in names}


def test_a_pipe_is_read_and_a_terminal_gets_a_bar(batch):
    screen, terminal = os.openpty()
    env = {"PATH": os.environ["PATH"], "TERM": "xterm"}
    reader, writer = os.pipe()
    os.write(writer, (json.dumps(request("a", prompt="a")) + "\r\n").encode("utf-16"))
    os.close(writer)
    batch.input = "-"
    with batch.running(stdin=reader, stderr=terminal, env=env) as process:
        assert process.wait() == 0
    shown = os.read(screen, 1 << 16)
    for descriptor in (screen, terminal, reader):
        os.close(descriptor)
    assert b"\x1b[" in shown
    assert batch.results()["a"]["error"] is None


@pytest.mark.parametrize("output", ["in.jsonl", "link", "tokens.jsonl", "missing/out", "/dev/null"])
def test_an_output_that_cannot_serve_exits_with_2(batch, output):
    batch.write([request("a", prompt="a")])
    before = batch.input.read_bytes()
    (batch.folder / "link").hardlink_to(batch.input)
    done = batch.run(output=output)
    assert (done.returncode, batch.input.read_bytes()) == (2, before)
    assert output in done.stderr


def test_bad_settings_exit_with_2(batch):
    batch.write([])
    batch.configure({"replica": 2})
    done = batch.run()
    assert (done.returncode, batch.output.exists()) == (2, False)
    assert "replica" in done.stderr


def test_replicas_that_cannot_start_end_the_run_with_the_reason(batch):
    batch.write([request("a", prompt="a")])
    command = [sys.executable, "-c", "raise SystemExit('ValueError: no such weights')"]
    batch.configure({"replicas": 1, "gpus_per_replica": 0, "command": command})
    done = batch.run()
    assert (done.returncode, batch.results()) == (1, {})
    assert "no such weights" in done.stderr.partition("Error: No replica")[2]


def test_a_listed_replica_that_never_answers_ends_the_run(batch):
    batch.write([request("a", prompt="a")])
    batch.configure({"urls": [f"http://127.0.0.1:{free_port()}"]}, health={"start_timeout_s": 0.2})
    done = batch.run()
    assert (done.returncode, batch.results()) == (1, {})
    assert "No replica of sim-model was ready" in done.stderr


@pytest.mark.slow
def test_memory_does_not_grow_with_the_bodies(batch):
    def peak_mb(lines):
        batch.write(request(str(n), prompt="a", user="x" * 500_000) for n in range(lines))
        batch.output.unlink(missing_ok=True)
        with batch.running("--concurrency", "2") as process:
            watched, sizes = psutil.Process(process.pid), []

            def ended():
                sizes.append(watched.memory_info().rss)
                return process.poll() is not None

            wait_until(ended, within=100)
        assert (process.returncode, batch.count()) == (0, lines)
        return max(sizes) / 1e6

    assert peak_mb(220) - peak_mb(20) < 30  # The file is 100 MB larger.


def test_only_the_models_that_the_lines_name_are_launched(batch, engine):
    models = [{"name": "other", "command": ["no-such-vllm"]}, {"name": MODEL, "urls": [engine.url]}]
    batch.config.write_text(json.dumps(settings_data(batch.folder, models)))
    batch.write([request("a", prompt="a")])
    assert batch.run().returncode == 0
    assert batch.records()[0]["custom_id"] == "a"


@pytest.mark.parametrize(("limit_s", "statuses"), [(60, [429, 200]), (0.5, [429])])
async def test_a_busy_server_is_waited_for_as_it_asks(batch, limit_s, statuses):
    times = []

    async def script(_):
        times.append(time.monotonic())
        return whole() if times[1:] else web.Response(status=429, headers={"Retry-After": "1"})

    async with scripted(script) as server:
        batch.configure({"urls": [server.url]}, routing={"queue_timeout_s": limit_s})
        batch.write([request("a", prompt="a")])
        await asyncio.to_thread(batch.run)
    assert sorted(record["status"] for record in batch.records()) == sorted(statuses)
    assert batch.results()["a"]["response"]["status_code"] == statuses[-1]
    assert times[-1] - times[0] >= len(statuses) - 1

import asyncio
import json
import subprocess

import httpx
import pytest

from prefixgate.replicas.sim.errors import StartError
from prefixgate.replicas.sim.flags import parse_flags
from tests.support.sim import COMMAND, sim_engine, sim_process
from tests.support.sim_client import COMPLETIONS, EngineClient, user


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--sim-sped", "2"], "no flag --sim-sped"),
        (["--sim-speed", "0"], "--sim-speed: must be above 0"),
        (["--sim-faults", '{"hung": true}'], "unknown field `hung`"),
        (["--kv-events-config", "{"], "--kv-events-config"),
        (["--lora-modules", "poet"], "NAME=PATH"),
        (["--chat-template", "missing.jinja"], "--chat-template"),
        (["--max-model-len", "2K", "--sim-cache-tokens", "1024"], "1024 tokens .* 2048"),
    ],
)
def test_a_bad_flag_is_named(flags, message):
    with pytest.raises(StartError, match=message):
        parse_flags(["serve", "m", *flags])


def test_a_bad_flag_exits_with_2():
    done = subprocess.run([*COMMAND, "m", "--block-size", "x"], capture_output=True, text=True)
    assert (done.returncode, "--block-size" in done.stderr) == (2, True)


def test_the_context_shrinks_to_a_small_cache():
    flags = parse_flags(["serve", "m", "--num_gpu_blocks_override=11", "--block-size", "8"])
    assert flags.context_tokens == flags.engine.cache_tokens == 80


async def test_what_cannot_be_opened_stops_the_start(tmp_path):
    events = {"enable_kv_cache_events": True, "endpoint": "ipc:///missing/folder/events"}
    async with sim_engine() as taken:
        for flags, message in [
            (("--port", taken.port), "cannot listen"),
            (("--tokenizer", tmp_path), "no tokenizer.json"),
            (("--kv-events-config", json.dumps(events)), "cannot publish"),
        ]:
            with pytest.raises(StartError, match=message):
                async with sim_engine(*flags):
                    pass


def test_a_launch_as_the_gateway_does_it():
    flags = ("--served-model-name", "a", "b", "--fingerprint-mode", "none", "--no-enable-scale-out")
    flags += ("--hf-token", "hush", "--enforce-eager", "--chat-template", "{{ messages[0].role }}")
    with (
        sim_process(*flags, env={"VLLM_API_KEY": "key"}) as sim,
        EngineClient(sim.url, headers={"authorization": "Bearer key"}) as engine,
    ):
        started, ignored = sim.output.splitlines()
        assert started.startswith("Simulated engine")
        assert ignored.endswith(": --hf-token --enforce-eager")
        version = engine.get("/version", headers={"authorization": ""})
        assert "simulated" in version.json()["version"]
        assert "simulated" in version.headers["server"]

        refused = engine.get("/v1/models", headers={"authorization": "Bearer other"})
        assert (refused.status_code, refused.json()) == (401, {"error": "Unauthorized"})
        reply = engine.chat([user("Hi")], model="b", return_prompt_text=True)
        assert [
            reply[key] for key in ("model", "prompt_text", "system_fingerprint", "metrics")
        ] == [*("a", "user", None, None)]
        assert engine.send_json(f"{COMPLETIONS}/render", {"prompt": "a"}).status_code == 403
        assert engine.get("/kv_event_sources").json() == {}


def test_speed_flags_scale_the_times_that_it_reports():
    flags = ("--sim-speed", 10, "--sim-decode-speed", 7, "--enable-per-request-metrics")
    with sim_process(*flags) as sim, EngineClient(sim.url) as engine:
        times = engine.complete([20] * 1000, max_tokens=2)["metrics"]
    assert times["time_to_first_token_ms"] == pytest.approx(7.02 / 70 + 32.6 / 10, rel=1e-3)
    assert times["mean_itl_ms"] == pytest.approx(7.067 / 70, rel=1e-3)


def test_sigterm_aborts_streams_and_exits_with_0():
    body = {"prompt": "Hi", "max_tokens": 100_000, "ignore_eos": True, "stream": True}
    with (
        sim_process("--sim-speed", 1) as sim,
        httpx.stream("POST", sim.url + COMPLETIONS, json=body, timeout=60) as response,
    ):
        lines = filter(None, response.iter_lines())
        next(lines)
        sim.process.terminate()
        *_, last, done = lines
        assert ('"finish_reason":"abort"' in last, done) == (True, "data: [DONE]")
        assert sim.process.wait() == 0


async def exchange_bytes(sim, sent):
    """All that comes back before the engine closes the connection."""
    reader, writer = await asyncio.open_connection("127.0.0.1", sim.port)
    writer.write(sent)
    received = await reader.read()
    writer.close()
    return received


async def test_an_idle_connection_is_closed(monkeypatch):
    monkeypatch.setenv("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", "0.01")
    async with sim_engine() as sim:
        received = await exchange_bytes(sim, b"GET /health HTTP/1.1\r\nhost: a\r\n\r\n")
    assert received.startswith(b"HTTP/1.1 200 OK")


async def test_what_is_not_http_gets_400():
    async with sim_engine() as sim:
        assert (await exchange_bytes(sim, b"\x00\x01\r\n\r\n")).startswith(b"HTTP/1.1 400")

"""`prefixgate trial`, on simulated engines and on real vLLM."""

import json
import os
import subprocess
from contextlib import ExitStack

import pytest
import yaml

from prefixgate.config.loader import build_settings
from prefixgate.gateway.doctor.harness import small_fleet
from prefixgate.replicas import plan
from tests.gateway.records.records import run
from tests.support import vllm
from tests.support.gateway import PROGRAM

OF_THE_FLEET = ["fleet", "forecast", "routing", "sleep", "failover", "restart"]


def trial(folder, model, *flags, env=None):
    """In a folder of its own, where it must leave nothing."""
    config, work = folder / "prefixgate.yaml", folder / "work"
    config.write_text(yaml.safe_dump({"models": [model]}))
    work.mkdir()
    command = [*PROGRAM, "trial", config, *flags]
    done = subprocess.run(command, cwd=work, capture_output=True, text=True, env=env)
    assert ("Traceback" in done.stderr, list(work.iterdir())) == (False, []), done.stderr
    return done


@pytest.mark.slow
def test_the_table_has_every_feature_and_the_disk_is_left_as_it_was(tmp_path):
    (smi := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'Card, 80 MiB, 1.2'\n")
    smi.chmod(0o755)
    (disk := tmp_path / "kv").mkdir()
    model = {"name": "a|b", "engine": "sim", "cache": {"host_mb": 4096, "disk": str(disk)}}
    model["args"] = "--max-model-len 2400"
    done = trial(tmp_path, model, env=os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    rows = {line.split()[1]: line for line in done.stdout.splitlines() if line.startswith("|")}
    assert done.returncode == 0, done.stdout
    assert "NVIDIA GPUs: 1 x Card, 80 MiB, 1.2. Model: a\\|b." in done.stdout
    assert rows.keys() >= {"token_ids", "kv_events", "cost", "round_robin", *OF_THE_FLEET}
    assert "from the disk" in rows["tiers"]
    assert "the same ids as an unbroken one" in rows["failover"]
    assert list(disk.iterdir()) == []


def test_an_engine_that_does_not_start_is_quoted_without_its_secrets(tmp_path):
    args = ["--hf-token", "hush-hush", "--block-size", "hush-hush"]
    done = trial(tmp_path, {"name": "m", "engine": "sim", "args": args})
    assert (done.returncode, "hush" in done.stdout) == (1, False)
    assert "| launch | broken |" in done.stdout
    assert "    Hint: The engine rejected a flag." in done.stdout


def test_engines_that_others_run_are_never_tried():
    result = run("trial", "--model", "m", "--url", "http://127.0.0.1:1")
    assert (result.exit_code, "prefixgate doctor" in result.stderr) == (2, True)


@pytest.mark.parametrize(("gpus", "each"), [(("0",), 0.5), (("0", "1", "2", "3"), 1)])
async def test_two_replicas_share_a_single_gpu_and_take_no_more_than_two(monkeypatch, gpus, each):
    async def list_gpus(*_):
        return gpus

    monkeypatch.setattr(plan, "list_gpus", list_gpus)
    model = {"name": "m", "command": ["sh"], "replicas": 4, "urls": ["http://127.0.0.1:1"]}
    settings = build_settings({"models": [model]}, "the test")
    with ExitStack() as files:
        (small,) = (await small_fleet(settings, settings.models[0], files)).models
    assert (small.replicas, small.gpus_per_replica, small.urls) == (2, each, ())


@pytest.mark.real
@pytest.mark.long
def test_real_vllm_passes_and_hits_more_than_with_round_robin(tmp_path):
    vllm.download(vllm.MODEL)
    quick = ["--load-format", "dummy", "--hf-overrides", '{"num_hidden_layers": 2}']
    model = {
        "name": vllm.MODEL,
        "gpus_per_replica": 0,
        "command": [vllm.program(), "serve"],
        "args": [*vllm.ARGS, *quick, "--max-model-len", "768", "--num-gpu-blocks-override", "256"],
        "env": vllm.ENV,
        "cache": {"host_mb": 256},
    }
    shown = json.loads(trial(tmp_path, model, "--json").stdout)
    levels = {finding["check"]: finding["level"] for finding in shown["findings"]}
    wanted = ["token_ids", "kv_events", *OF_THE_FLEET]
    assert {check: levels.get(check) for check in wanted} == dict.fromkeys(wanted, "ok"), shown
    assert any("from host memory" in finding["seen"] for finding in shown["findings"])
    ours, in_turn = shown["comparison"]
    assert ours["hit_rate"] > in_turn["hit_rate"] > 0

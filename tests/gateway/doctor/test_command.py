import json
import os
import signal
import subprocess
import unicodedata
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from prefixgate.gateway.cli.main import main
from prefixgate.gateway.doctor.findings import DoctorReport, Finding, Level, cleaned
from tests.gateway.doctor.support import COMMAND, altered, reports_on, run_doctor
from tests.support.sim import COMMAND as SIM_COMMAND
from tests.support.sim import MODEL, sim_engine
from tests.support.waiting import free_port, wait_until


def noting_pids(file):
    """A model's `command` that writes down each simulated engine's process id."""
    return ["sh", "-c", f'echo $$ >> {file}; exec "$@"', "sh", *SIM_COMMAND]


def levels(replica):
    return {finding["check"]: finding["level"] for finding in replica["findings"]}


async def test_a_url_alone_finds_the_model():
    async with sim_engine("--lora-modules", "adapter=path") as sim:
        code, out, _ = await run_doctor("--url", f"{sim.url}/v1/", "--json")
    result = json.loads(out)
    (replica,) = result["replicas"]
    assert (code, result["works"], replica["model"], replica["url"]) == (0, True, MODEL, sim.url)
    assert levels(replica)["template"] == "skipped"


async def test_a_url_that_does_not_answer_exits_with_1():
    code, out, err = await run_doctor("--url", f"http://127.0.0.1:{free_port()}")
    assert (code, err) == (1, "")
    assert "connection refused" in out


@pytest.mark.parametrize(
    "args",
    [
        [],
        ["missing.yaml"],
        ["--url", "nonsense"],
        ["--url", "http://127.0.0.1:1", "--replicas", "1"],
        ["--model", "m", "--engine", "sim", "--", "--port", "1"],
    ],
)
def test_bad_arguments_exit_with_2(args):
    done = subprocess.run([*COMMAND, *args], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert "Error: " in done.stderr


def test_it_takes_every_flag_of_serve():
    def flags(name):
        text = CliRunner().invoke(main, [name, "--help"]).output
        return {line.split()[0] for line in text.splitlines() if line.startswith("  --")}

    assert flags("doctor") ^ flags("serve") == {"--json", "--take-over"}


async def test_it_launches_one_replica_of_each_model_and_leaves_nothing(tmp_path, tmp_path_factory):
    pids, config, work = tmp_path / "pids", tmp_path / "c.yaml", tmp_path_factory.mktemp("w")
    model = {"engine": "sim", "replicas": 3, "command": noting_pids(pids)}
    config.write_text(json.dumps({"models": [{"name": name, **model} for name in "ab"]}))
    env = {**os.environ, "TMPDIR": str(work)}
    code, out, _ = await run_doctor(config, "--json", "--", "--block-size", 8, cwd=work, env=env)
    replicas = json.loads(out)["replicas"]
    assert (code, [replica["model"] for replica in replicas]) == (0, ["a", "b"])
    assert levels(replicas[1])["kv_events"] == "ok"
    assert "in blocks of 8" in out
    assert [Path("/proc", pid).exists() for pid in pids.read_text().split()] == [False, False]
    assert list(work.iterdir()) == []


@pytest.mark.parametrize("engine", ["sim", "vllm"])
async def test_only_vllm_is_said_to_take_minutes(tmp_path, engine):
    model = {"name": "m", "engine": engine, "gpus_per_replica": 0, "command": ["false"]}
    model |= {"source": str(tmp_path), "tokenizer": "none"}
    (config := tmp_path / "c.yaml").write_text(json.dumps({"models": [model]}))
    _, _, said = await run_doctor(config, cwd=tmp_path)
    assert "Launching one replica" in said
    assert ("takes minutes" in said) == (engine == "vllm")


def test_an_interrupt_stops_the_engine_that_is_loading(tmp_path):
    pids, config = tmp_path / "pids", tmp_path / "c.yaml"
    model = {"name": "m", "engine": "sim", "command": noting_pids(pids)}
    config.write_text(json.dumps({"models": [model]}))
    with subprocess.Popen([*COMMAND, config, "--", "--sim-start-delay", "100"]) as process:
        try:
            wait_until(lambda: pids.exists() and pids.read_text().strip(), 60)
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    assert not Path("/proc", pids.read_text().strip()).exists()


async def test_an_engine_that_cannot_start_is_quoted_without_its_secrets():
    script = 'echo "$HF_TOKEN $VLLM_API_KEY"; echo CUDA out of memory; exit 1'
    model = {"engine": "sim", "command": ["sh", "-c", script], "env": {"HF_TOKEN": "hf_private"}}
    ((finding,),) = (findings.values() for findings in await reports_on(model=model))
    assert (finding.check, finding.level) == ("launch", "broken")
    assert "*** [key]" in finding.output
    assert finding.output[-1].startswith("Hint: The engine ran out of memory")
    assert ".log" not in repr(finding)


async def test_a_missing_program_is_broken():
    (findings,) = await reports_on(model={"command": ["no-such-program"]})
    assert "was not found" in findings["launch"].seen


async def test_an_engines_text_shows_no_key_and_no_control_character(tmp_path):
    text = 'bad "key-of-engine" \x1b[2J\x9b\u202e\n  ok  forged'
    replies = {
        "/version": (200, json.dumps({"version": text})),
        "/v1/models": (200, json.dumps({"data": [{"id": text}]})),
        "/v1/completions": (500, text),
    }
    async with altered(replies=replies) as url:
        model = {"name": MODEL, "urls": [url], "api_key": "key-of-engine"}
        (tmp_path / "c.yaml").write_text(json.dumps({"models": [model]}))
        code, out, err = await run_doctor(tmp_path / "c.yaml")
    assert (code, err) == (1, "")
    assert out.count(r'bad "***" \x1b[2J\x9b\u202e\n  ok  forged') == 3
    assert "key-of-engine" not in out


@given(st.text(), st.integers(0, 2100), st.text())
def test_cleaned_text_is_short_printable_and_holds_no_part_of_a_key(before, padding, after):
    text = before.replace("§", "") + "x" * padding + "§§§§" + after.replace("§", "")
    report = DoctorReport(text, text, False, [Finding("c", Level.OK, text, output=(text,))])
    report = cleaned(report, ["§§§§"])
    for shown in (report.model, report.url, report.findings[0].seen, *report.findings[0].output):
        assert "§" not in shown
        assert len(shown) < 1000
        assert not {unicodedata.category(char) for char in shown} & {"Cc", "Cf"}


@pytest.mark.real
async def test_real_vllm_passes_but_for_what_is_known_of_it(real_vllm):
    args = ("--url", real_vllm.url, "--tokenizer", real_vllm.tokenizer, "--json")
    code, out, _ = await run_doctor(*args)
    (replica,) = json.loads(out)["replicas"]
    assert (code, replica["model"]) == (0, real_vllm.model)
    not_ok = {name: level for name, level in levels(replica).items() if level != "ok"}
    assert not_ok == {"dev_mode": "warning"}

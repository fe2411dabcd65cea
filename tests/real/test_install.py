"""What a new user does first: a fresh clone, a wheel and a git URL, each in a new environment."""

import json
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.gateway import gateway_process, is_gone
from tests.support.waiting import wait_until

pytestmark = pytest.mark.real

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    subprocess.run([str(part) for part in command], check=True, **options)


def answer_to_the_printed_curl_line(folder, command):
    with gateway_process(folder, command, within=600) as gateway:
        curl = subprocess.run(gateway.wait_for("^curl .*")[0], shell=True, capture_output=True)
        processes = gateway.descendants()
    wait_until(lambda: all(map(is_gone, processes)))
    return json.loads(curl.stdout)["choices"][0]["message"]["content"], gateway.output


def test_make_run_serves_from_a_fresh_clone(tmp_path):
    run("git", "clone", "--quiet", ROOT, tmp_path / "clone")
    command = ["make", "-C", "clone", "run", "PORT=0", "ADMIN_PORT=0", "CUDA_VISIBLE_DEVICES="]
    answer, output = answer_to_the_printed_curl_line(tmp_path, command)
    assert answer
    assert "No GPU found, so the replicas are simulated" in output


def test_it_serves_when_installed_from_a_git_url_and_from_a_wheel(tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", ROOT, capture_output=True)
    with zipfile.ZipFile(next((tmp_path / "dist").glob("*.whl"))) as wheel:
        names = wheel.namelist()
    plugins = {Path(name).stem for name in names if "/launch/plugins/" in name}
    assert plugins == {"prefixgate_cpu_tiers", "prefixgate_guard", "prefixgate_versions"}
    assert not [name for name in names if re.search("bench|chaos|overhead|_reference|tests/", name)]
    run(sys.executable, "-m", "venv", tmp_path / "env")
    programs = tmp_path / "env" / "bin"
    serve = [programs / "prefixgate", "serve", "--model", "m", "--engine", "sim"]
    serve += ["--hashing", "token", "--port", "0", "--admin-port", "0"]
    for source in (f"git+{ROOT.as_uri()}", *(tmp_path / "dist").glob("*.whl")):
        run(programs / "pip", "install", "--quiet", "--no-compile", source)
        assert answer_to_the_printed_curl_line(tmp_path, serve)[0]
        run(programs / "pip", "uninstall", "--quiet", "--yes", "prefixgate")

"""scripts/run and scripts/run-cpu, against stand-ins for the gateway, nvidia-smi and pip."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.fleet import write_program

ROOT = Path(__file__).parents[1]
GATEWAY = '#!/bin/sh\nprintf "%s\\n" "$@" > "$HOME/argv"\nenv > "$HOME/env"\n'
# Makes "environments" whose python is itself, and notes what pip is asked to install.
PYTHON = f"""#!/bin/sh
case "$2" in
    venv) mkdir -p "$3/bin" && cp "$0" "$3/bin/python" ;;
    pip) cat "$5" >> "$HOME/installed"; [ -z "$PIP_FAILS" ] ;;
    *) exec "{sys.executable}" "$@" ;;
esac
"""


class Checkout:
    def __init__(self, folder):
        self.folder = folder
        shutil.copytree(ROOT / "scripts", folder / "scripts")
        shutil.copy(ROOT / "pyproject.toml", folder)
        write_program(folder / "bin/gateway", GATEWAY)
        write_program(folder / "bin/python", PYTHON)
        self.nvidia_smi("exit 127")
        for name in ("amd-smi", "rocm-smi"):
            write_program(folder / "bin" / name, "#!/bin/sh\nexit 127\n")

    def nvidia_smi(self, script):
        write_program(self.folder / "bin/nvidia-smi", f"#!/bin/sh\n{script}\n")

    def run(self, script="run", **env):
        path = f"{self.folder}/bin:/usr/bin:/bin"
        env |= {"HOME": self.folder, "PATH": path, "PREFIXGATE": "gateway", "PYTHON": "python"}
        return subprocess.run(
            [self.folder / "scripts" / script], env=env, capture_output=True, text=True
        )

    def lines(self, name):
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []

    def option(self, name):
        argv = self.lines("argv")
        return argv[argv.index(name) + 1]


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path / "it's here")


@pytest.mark.parametrize(
    ("nvidia_smi", "env"),
    [
        ("exit 127", {}),
        ("echo 'No devices were found'; exit 6", {}),
        ("echo 0", {"CUDA_VISIBLE_DEVICES": ""}),
        ("echo 0", {"CUDA_VISIBLE_DEVICES": "-1"}),
    ],
)
def test_without_a_gpu_simulated_replicas_serve_and_one_line_says_so(checkout, nvidia_smi, env):
    checkout.nvidia_smi(nvidia_smi)
    (line,) = checkout.run(**env).stdout.splitlines()
    assert "simulated" in line
    assert checkout.lines("argv") == ["serve", "--model", "simulated", "--engine", "sim"]
    assert checkout.lines("installed") == []


def test_with_gpus_the_pinned_vllm_is_installed_once_in_its_own_environment(checkout):
    checkout.nvidia_smi("echo 0; echo 1")
    checkout.run()
    checkout.run()
    assert checkout.lines("installed") == ["vllm==0.36.*", "torch"]
    assert (checkout.option("--model"), checkout.option("--engine")) == ("Qwen/Qwen3-0.6B", "vllm")
    program = f"{checkout.folder}/.venv-vllm/bin/vllm"
    assert shlex.split(checkout.option("--command")) == [program, "serve"]
    assert "--replicas" not in checkout.lines("argv")


@pytest.mark.parametrize(("tool", "line"), [("amd-smi", "GPU: 0"), ("rocm-smi", "GPU[0] : 0x74a1")])
def test_on_amd_gpus_it_asks_for_a_rocm_build_and_serves_from_it(checkout, tool, line):
    write_program(checkout.folder / "bin" / tool, f"#!/bin/sh\necho '{line}'\n")
    refused = checkout.run()
    assert (refused.returncode, checkout.lines("argv"), checkout.lines("installed")) == (1, [], [])
    assert "ROCm build, then: make run VLLM=" in refused.stderr
    checkout.run(VLLM="/my/vllm")
    assert checkout.option("--engine") == "vllm"


def test_a_failed_install_is_explained_and_tried_again(checkout):
    checkout.nvidia_smi("echo 0")
    failed = checkout.run(PIP_FAILS="1")
    assert (failed.returncode, checkout.lines("argv")) == (1, [])
    assert "VLLM=" in failed.stderr
    assert checkout.run().returncode == 0
    assert checkout.lines("installed").count("torch") == 2


def test_ones_own_vllm_model_ports_and_arguments_are_used(checkout):
    checkout.nvidia_smi("echo 0")
    checkout.run(
        VLLM="/my/vllm", MODEL="org/m", PORT="1", ADMIN_PORT="2", ARGS="-- --x '{\"a\": 1}' *"
    )
    assert checkout.lines("installed") == []
    assert checkout.lines("argv")[1:] == [
        *("--model", "org/m", "--engine", "vllm", "--command", "'/my/vllm' serve"),
        *("--port", "1", "--admin-port", "2", "--", "--x", '{"a": 1}', "*"),
    ]


def test_run_cpu_starts_two_replicas_and_names_the_community_build(checkout):
    said = checkout.run("run-cpu", VLLM="/my/vllm", ARGS="--hashing token -- --seed 1").stdout
    argv = checkout.lines("argv")
    assert "community build" in said
    assert "VLLM=" in said
    assert checkout.option("--model") == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert (checkout.option("--replicas"), checkout.option("--gpus-per-replica")) == ("2", "0")
    assert argv.index("--hashing") < argv.index("--") < argv.index("--kv-cache-memory-bytes")
    assert (argv.count("--"), argv[-2:]) == (1, ["--seed", "1"])
    assert "VLLM_CPU_OMP_THREADS_BIND=nobind" in checkout.lines("env")

"""Compose, systemd and the images, as far as they can be checked with no engine and no init."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from string import Template

import httpx
import pytest
import yaml

from prefixgate.config.loader import load_settings
from prefixgate.replicas.sim.flags import parse_flags
from tests.deploy.programs import DEPLOY, EXAMPLE_JOBS, ROOT, jobs, run
from tests.support.fleet import write_program
from tests.support.gateway import CHAT, gateway_process, user

pytestmark = pytest.mark.real

COMPOSE = DEPLOY / "compose" / "compose.yaml"
SECRETS = {"PREFIXGATE_API_KEY": "demo-key", "GRAFANA_PASSWORD": "demo-password"}


def services(tools, profile, **env):
    command = "docker-compose", f"--file={COMPOSE}", f"--profile={profile}", "config"
    return json.loads(tools.run(*command, "--format=json", **env))["services"]


@pytest.mark.parametrize(("profile", "engine"), [("gpu", "vllm-1"), ("sim", "sim")])
def test_compose_is_valid_and_its_gateway_looks_for_its_engines(
    tools, profile, engine, monkeypatch
):
    found = services(tools, profile, **SECRETS)
    for name, value in found["gateway"]["environment"].items():
        monkeypatch.setenv(name, value or "")
    (model,) = load_settings(COMPOSE.parent / "settings" / "prefixgate.yaml").models
    flags = parse_flags(["serve", *found[engine]["command"]])
    (alias,) = found[engine]["networks"]["engines"]["aliases"]
    assert (model.name, model.dns) == (flags.source, f"{alias}:{flags.port}")
    assert flags.kv_events_config.replay_endpoint
    assert "ports" not in found[engine]


def test_compose_gives_engines_a_host_tier_if_asked(tools):
    plain = services(tools, "gpu", **SECRETS)["vllm-0"]
    tiered = services(tools, "gpu", HOST_CACHE_GIB="128", **SECRETS)["vllm-0"]
    assert tiered["command"] == [*plain["command"], "--kv-offloading-size=128"]
    reserved = tiered["deploy"]["resources"]["reservations"]["memory"]
    assert int(tiered["shm_size"]) > int(reserved) == 128 * 2**30


def test_compose_mounts_files_that_exist(tools):
    volumes = [v for each in services(tools, "gpu", **SECRETS).values() for v in each["volumes"]]
    mounted = {v["target"]: Path(v["source"]) for v in volumes if v["type"] == "bind"}
    assert not [path for path in mounted.values() if not path.exists()]
    (rules,) = yaml.safe_load(mounted["/etc/prometheus/prometheus.yml"].read_text())["rule_files"]
    assert (mounted[str(Path(rules).parent)] / Path(rules).name).exists()
    assert jobs(mounted["/etc/prometheus/prometheus.yml"]) == jobs(EXAMPLE_JOBS)


def test_compose_has_no_default_key(tools):
    with pytest.raises(AssertionError, match="PREFIXGATE_API_KEY"):
        services(tools, "gpu", GRAFANA_PASSWORD="demo-password")


def test_the_units_verify_without_a_warning(tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd-analyze is not installed")
    for name in ("prefixgate", "vllm"):  # It insists that the programs exist.
        write_program(tmp_path / "opt" / name / "bin" / name, "#!/bin/sh\n")
    write_program(tmp_path / "opt/prefixgate/bin/ray", "#!/bin/sh\n")
    units = []
    for unit in (DEPLOY / "systemd").glob("*.service"):
        (tmp_path / unit.name).write_text(unit.read_text().replace("/opt/", f"{tmp_path}/opt/"))
        units.append(tmp_path / unit.name.replace("@", "@0"))
    result = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
    assert len(units) == 5
    assert result.returncode == 0, result.stderr
    assert "prefixgate" not in result.stderr  # A bad key is only a warning.


class Image:
    """Follows a Dockerfile's stage in a folder, on this machine's Python in place of the base."""

    def __init__(self, root, stage):
        self.root = root
        python = Path(sys.base_prefix, "bin")  # Not this environment's, which has everything.
        self.env = {"PATH": f"{python}{os.pathsep}{os.defpath}"}
        self.fields = {}
        text = (DEPLOY / "Dockerfile").read_text().replace("\\\n", " ")
        stages = dict(re.findall(r"(?ms)^FROM \S+ AS (\S+)$(.*?)(?=^FROM|\Z)", text))
        for word, rest in re.findall(r"(?m)^([A-Z]+) (.*)", stages["source"] + stages[stage]):
            self._follow(word, re.sub(r"(?<![\w.])/(?=src|opt|etc|var|home)", f"{root}/", rest))

    def _follow(self, word, rest):
        if word == "COPY" and not rest.startswith("--from=source"):
            *sources, target = rest.split()
            Path(target if target.endswith("/") else Path(target).parent).mkdir(exist_ok=True)
            run("cp", "-R", "-P", *sources, target, cwd=ROOT)
        elif word == "RUN":
            inherited = {k: v for k, v in os.environ.items() if not k.startswith("PYTHON")}
            run("sh", "-c", rest, env=inherited | self.env, cwd=self.root)
        elif word == "ENV":
            self.env |= dict(p.split("=") for p in Template(rest).substitute(self.env).split())
        else:
            self.fields[word] = rest


def test_the_gateway_image_installs_from_the_checkout_and_serves(tmp_path):
    image = Image(tmp_path, "gateway")
    shutil.rmtree(tmp_path / "src")
    assert int(image.fields["USER"].partition(":")[0]) > 0
    run("python3", "-c", "import kubernetes_asyncio", env=image.env, cwd=tmp_path)

    command = json.loads(image.fields["ENTRYPOINT"]) + json.loads(image.fields["CMD"])
    (settings := Path(command[-1])).parent.mkdir(parents=True)
    model = {"name": "m", "engine": "sim", "replicas": 1}
    settings.write_text(yaml.safe_dump({"server": {"port": 0, "admin_port": 0}, "models": [model]}))
    bare = ["env", "-i", *(f"{name}={value}" for name, value in image.env.items())]
    folder = Path(image.fields["WORKDIR"])
    with gateway_process(folder, [*bare, *command], within=300) as running:
        running.wait_for("^curl ", 300)
        body = {"model": "m", "messages": [user("Hello")], "max_tokens": 2}
        reply = httpx.post(running.url + CHAT, json=body, timeout=60, trust_env=False)
        assert reply.json()["usage"]["completion_tokens"] == 2
    assert running.process.returncode == 0
    assert (folder / "logs" / "tokens.jsonl").stat().st_size

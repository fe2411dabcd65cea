"""Running outside programs, with nothing of the user's own cluster or Docker in reach."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm" / "prefixgate"
EXAMPLE_JOBS = DEPLOY / "prometheus" / "prometheus.yml"


def jobs(path):
    """The path that each job in a Prometheus configuration scrapes."""
    configs = yaml.safe_load(path.read_text())["scrape_configs"]
    return {job["job_name"]: job.get("metrics_path", "/metrics") for job in configs}


def unit_command(unit, instance="0", **env):
    """The command line that systemd would start for a unit, and the environment that it sets."""
    text = (DEPLOY / "systemd" / unit).read_text().replace("\\\n", " ").replace("%i", instance)
    stated = " ".join(re.findall(r"^Environment=(.*)", text, re.MULTILINE))
    env = dict(pair.split("=", 1) for pair in stated.split()) | env
    command = []
    for word in shlex.split(re.search(r"^ExecStart=(.*)", text, re.MULTILINE)[1]):
        if re.fullmatch(r"\$\w+", word):
            command += shlex.split(env.get(word[1:], ""))
        else:
            command.append(re.sub(r"\$\{(\w+)\}", lambda found: env[found[1]], word))
    return command, env


def run(*command, **options):
    """Its output. An AssertionError has all that it printed."""
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, f"{command[0]} failed:\n{result.stdout}{result.stderr}"
    return result.stdout


class Tools:
    def __init__(self, programs, home):
        self.home = home
        self.kubeconfig = home / "kubeconfig"  # Empty, until a test starts a cluster.
        self.kubeconfig.touch(mode=0o600)
        self.env = {
            "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(home),
            "KUBECONFIG": str(self.kubeconfig),
            "DOCKER_HOST": f"unix://{home}/no-engine",
        }

    def run(self, *command, **env):
        return run(*command, env=self.env | env, cwd=self.home)


class Daemon:
    def __init__(self, command, log, env, cwd=None):
        self._log = log
        with log.open("ab") as file:
            self.process = subprocess.Popen(
                list(map(str, command)), stdout=file, stderr=file, env=env, cwd=cwd or log.parent
            )

    def check(self):
        assert self.process.poll() is None, f"it exited:\n{self._log.read_text()[-3000:]}"

    def kill(self):
        self.process.kill()
        self.process.wait()

"""A real Ray cluster whose nodes are network namespaces on one switch, with stand-in GPUs.

The test's own thread is on the first machine, which has the head and the gateway. No namespace has
a route to anywhere else.
"""

import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
from ray.autoscaler._private.constants import RAY_PROCESSES

from tests.deploy.network import node_network
from tests.deploy.programs import run
from tests.support.gateway import is_gone
from tests.support.waiting import wait_until

RAY_PROGRAM = str(Path(sys.executable).with_name("ray"))
HEAD = "192.0.2.1"
_MARK = "PREFIXGATE_TEST_NODE"  # Every process of a node inherits it.


def host(number):
    return f"192.0.2.{number}"


class Cluster:
    def __init__(self, folder, cleanup):
        self._name, self._cleanup = f"prefixgate-test-{secrets.token_hex(4)}", cleanup
        self._folder, self._inside = folder, {1: []}
        self._started = []
        # Its path must be short, since it holds sockets.
        self.tmp = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        self.env = {
            "HF_HUB_OFFLINE": "1",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_TMPDIR": str(self.tmp),
            "RAY_gcs_rpc_server_reconnect_timeout_s": "10",  # Ray's own default is a minute.
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
        }
        run("ip", "link", "add", "switch", "type", "bridge")
        run("ip", "address", "add", f"{HEAD}/24", "dev", "switch")
        run("ip", "link", "set", "switch", "up")
        cleanup.callback(self._kill, None)

    def machine(self, number):
        """The words that run a command there."""
        if number not in self._inside:
            name, link = f"{self._name}-{number}", f"port{number}"
            inside = self._inside[number] = ["ip", "netns", "exec", name]
            run("ip", "netns", "add", name)
            self._cleanup.callback(run, "ip", "netns", "delete", name)
            run("ip", "link", "add", link, "type", "veth", "peer", "name", "eth0", "netns", name)
            run("ip", "link", "set", link, "master", "switch", "up")
            run(*inside, "ip", "address", "add", f"{host(number)}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                run(*inside, "ip", "link", "set", device, "up")
        return self._inside[number]

    def start(self, number, gpus=1, cpus=2, **env):
        """Runs `ray start` on that machine. The first one is the head."""
        role = (
            ["--head", "--include-dashboard=false"] if number == 1 else [f"--address={HEAD}:6379"]
        )
        command = [RAY_PROGRAM, "start", *role, f"--num-gpus={gpus}"]
        command += [
            f"--node-ip-address={host(number)}",
            f"--num-cpus={cpus}",
            "--disable-usage-stats",
        ]
        command += ["--object-store-memory=80000000"]
        output = self._folder / f"ray-{number}-{secrets.token_hex(2)}.out"
        assert self.run_on(number, command, output, **env).wait() == 0, output.read_text()

    def run_on(self, number, command, output, **env):
        """Starts a program there. It and all that it starts are killed with the machine."""
        (home := self.tmp_of(number)).mkdir(exist_ok=True)
        own = {_MARK: f"{self._name} {number}", "TMPDIR": str(home), "HOME": str(home)}
        with output.open("wb") as file:
            process = subprocess.Popen(
                [*self.machine(number), *command],
                env=os.environ | self.env | own | env,
                stdout=file,
                stderr=file,
                start_new_session=True,
                cwd=self.tmp,
            )
        self._started.append(process)
        return process

    def tmp_of(self, number):
        return self.tmp / str(number)

    def processes(self, number=None):
        """All that were started on that machine, or on any, by way of Ray."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                name, _, its = process.environ().get(_MARK, "").partition(" ")
                if name == self._name and its == str(number or its):
                    found.append(process)
        return found

    def ours(self, number=None):
        """The agents, shims, janitors and engines among them, and the actors."""
        return self._matching(number, "prefixgate.replicas", "vllm", "VLLM::") + self.actors(number)

    def actors(self, number=None):
        return self._matching(number, "ray::GpuHolder")

    def _matching(self, number, *words):
        found = []
        for process in self.processes(number):
            with suppress(psutil.Error):
                arguments = process.cmdline()[:4]
                if any(word in argument for word in words for argument in arguments):
                    found.append(process)
        return found

    def leftovers(self, number=None):
        folders = self.tmp.glob(f"{number or '[0-9]'}/prefixgate-*")
        return [*self.ours(number), *folders]

    def kill_machine(self, number):
        """As a power cut would: first nothing gets through, and then all its processes go."""
        self.set_cable(number, "down")
        self._kill(number)

    def set_cable(self, number, state):
        run("ip", "link", "set", f"port{number}", state)

    def stop_ray(self, number):
        """What `ray stop` does, but only to this node: it would find those of every namespace."""
        for keyword, by_name in RAY_PROCESSES:
            found = []
            for process in self.processes(number):
                with suppress(psutil.Error):
                    if keyword in (process.name() if by_name else " ".join(process.cmdline())):
                        process.terminate()
                        found.append(process)
            with suppress(AssertionError):  # It gives them this long, too.
                wait_until(lambda found=found: all(map(is_gone, found)), 16)
            self._end(found)

    def has_raylet(self, number):
        return bool(self._matching(number, "raylet/raylet"))

    def _kill(self, number):
        while processes := self.processes(number):
            self._end(processes)
        for process in self._started:
            process.poll()

    def _end(self, processes):
        for process in processes:
            with suppress(psutil.Error):
                process.kill()


@contextmanager
def ray_cluster(folder, monkeypatch):
    """A gateway that is started meanwhile gets the cluster's token."""
    with node_network(), ExitStack() as cleanup:
        cluster = Cluster(folder, cleanup)
        for name, value in cluster.env.items():
            monkeypatch.setenv(name, value)
        yield cluster

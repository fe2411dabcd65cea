"""Stands in for the kubelet: runs a pod's container as a process, from the pod's own spec."""

import os
import sys
from base64 import b64decode
from contextlib import suppress
from dataclasses import dataclass

import httpx

from tests.deploy.cluster import HOST, NAMESPACE, PORT, START_S
from tests.deploy.programs import Daemon
from tests.support.gateway import PROGRAM
from tests.support.waiting import wait_until

_ENGINE = [sys.executable, "-m", "prefixgate.replicas.sim"]  # In place of `vllm`.
# In a mount namespace of its own, the pod gets its account where Kubernetes puts it.
_WITH_RUN_FOLDER = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /var/run && exec "$@"']


@dataclass
class Running:
    name: str
    url: str
    daemon: Daemon
    env: dict[str, str]


class Kubelet:
    def __init__(self, cluster, network, folder, cleanup):
        self._cluster, self._network = cluster, network
        self._folder, self._cleanup = folder, cleanup

    def start_engine(self, host):
        """Runs a pod that is waiting, at the address with that number."""
        pod = self._take("engine")
        (container,) = pod["spec"]["containers"]
        address, inside = self._network.host(host)
        command = [*inside, *_ENGINE, *container["command"][1:], *container["args"]]
        running = self._run(pod, command, address, {})
        self._wait_for(running, container["readinessProbe"])
        ready = [{"type": "Ready", "status": "True"}]
        status = {"phase": "Running", "podIPs": [{"ip": address}], "conditions": ready}
        self._cluster.call("PATCH", f"pods/{running.name}/status", {"status": status})
        return running

    def start_gateway(self, host=HOST):
        """In the node's own network, where the API server is, at one of its loopback addresses."""
        pod = self._take("gateway")
        (container,) = pod["spec"]["containers"]
        args = container["args"]
        for path, folder in self._config_maps(pod).items():
            args = [arg.replace(path, str(folder)) for arg in args]
        command = [*_WITH_RUN_FOLDER, self._run_folder(pod), *PROGRAM, *args, "--host", host]
        address = {"KUBERNETES_SERVICE_HOST": HOST, "KUBERNETES_SERVICE_PORT": str(PORT)}
        running = self._run(pod, command, host, address)
        self._wait_for(running, container["readinessProbe"])
        return running

    def remove(self, running):
        running.daemon.kill()
        self._cluster.call("DELETE", f"pods/{running.name}?gracePeriodSeconds=0")

    def token_of(self, account):
        reply = self._cluster.call("POST", f"serviceaccounts/{account}/token", {"spec": {}})
        return reply["status"]["token"]

    def _take(self, component):
        def waiting():
            query = f"labelSelector=app.kubernetes.io/component={component}"
            pods = self._cluster.call("GET", f"pods?{query}")["items"]
            return next((pod for pod in pods if "nodeName" not in pod["spec"]), None)

        pod = wait_until(waiting, START_S, every=0.25)
        name = pod["metadata"]["name"]
        binding = {"metadata": {"name": name}, "target": {"name": "node"}}
        self._cluster.call("POST", f"pods/{name}/binding", binding)
        return pod

    def _run(self, pod, command, address, more_env):
        name, (container,) = pod["metadata"]["name"], pod["spec"]["containers"]
        (home := self._folder / name).mkdir(exist_ok=True)  # A StatefulSet's pod gets it back.
        own = {entry["name"]: self._value(entry, address) for entry in container["env"]}
        env = {**own, **more_env, "PATH": os.environ["PATH"], "HOME": str(home)}
        daemon = Daemon(command, home / "output", env)
        self._cleanup.callback(daemon.kill)
        (port,) = (p["containerPort"] for p in container["ports"] if p["name"] == "http")
        return Running(name, f"http://{address}:{port}", daemon, env)

    def _value(self, entry, address):
        if "value" in entry:
            return entry["value"]
        if entry["valueFrom"].get("fieldRef", {}).get("fieldPath") == "status.podIP":
            return address
        source = entry["valueFrom"]["secretKeyRef"]
        secret = self._cluster.call("GET", f"secrets/{source['name']}")
        return b64decode(secret["data"][source["key"]]).decode()

    def _config_maps(self, pod):
        """The folder that stands for each mount path."""
        mounts = {m["name"]: m["mountPath"] for m in pod["spec"]["containers"][0]["volumeMounts"]}
        folders = {}
        for volume in (each for each in pod["spec"]["volumes"] if "configMap" in each):
            files = self._cluster.call("GET", f"configmaps/{volume['configMap']['name']}")["data"]
            folders[mounts[volume["name"]]] = _write(self._folder / volume["name"], files)
        return folders

    def _run_folder(self, pod):
        files = {
            "token": self.token_of(pod["spec"]["serviceAccountName"]),
            "ca.crt": self._cluster.authority.read_text(),
            "namespace": NAMESPACE,
        }
        _write(self._folder / "run/secrets/kubernetes.io/serviceaccount", files)
        return self._folder / "run"

    def _wait_for(self, running, probe):
        def passes():
            running.daemon.check()
            with suppress(httpx.TransportError):
                return httpx.get(running.url + probe["httpGet"]["path"], trust_env=False).is_success

        wait_until(passes, START_S, every=0.25)


def _write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder

"""A real control plane on loopback: etcd, kube-apiserver, and a few of the controllers."""

import secrets
import ssl
from contextlib import suppress

import httpx

from tests.deploy.network import NODE
from tests.deploy.programs import Daemon
from tests.support.api_server import write_kubeconfig
from tests.support.waiting import wait_until

HOST, PORT = "127.0.0.1", 6443  # Of the test's own network namespace.
NAMESPACE = "serving"
START_S = 300
_ETCD = f"http://{HOST}:2379"
_CONTROLLERS = "deployment,statefulset,replicaset,endpointslice,serviceaccount"


class Cluster:
    def __init__(self, tools, cleanup):
        self._tools, self._cleanup, self._home = tools, cleanup, tools.home
        self._token = secrets.token_hex(16)
        self.authority = self._home / "certificates" / "apiserver.crt"
        self._url = f"https://{HOST}:{PORT}"
        self._control = []

    def start(self):
        (self._home / "tokens").write_text(f"{self._token},admin,admin,system:masters\n")
        self._tools.run("openssl", "genrsa", "-out", "accounts.key", "2048")
        server = {"server": self._url, "certificate-authority": str(self.authority)}
        write_kubeconfig(self._tools.kubeconfig, server, self._token, NAMESPACE)
        self._spawn(
            *("etcd", "--data-dir=etcd", f"--listen-peer-urls=http://{HOST}:2380"),
            *(f"--listen-client-urls={_ETCD}", f"--advertise-client-urls={_ETCD}"),
        )
        self.start_api_server()
        # The pods are made only if they meet the strictest of Kubernetes' security standards.
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.call("POST", "/api/v1/namespaces", {"metadata": {"name": NAMESPACE, "labels": labels}})
        self.call("POST", "/api/v1/nodes", {"metadata": {"name": "node"}})

    def start_api_server(self):
        server = self._spawn(
            *("kube-apiserver", f"--bind-address={HOST}", f"--secure-port={PORT}"),
            *(f"--etcd-servers={_ETCD}", "--cert-dir=certificates", "--token-auth-file=tokens"),
            *(f"--advertise-address={NODE}", "--endpoint-reconciler-type=none"),
            *("--authorization-mode=RBAC", "--service-cluster-ip-range=198.51.100.0/24"),
            f"--service-account-issuer={self._url}",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
        )

        def ready():
            server.check()
            with suppress(OSError, httpx.TransportError):
                return self.send("GET", "/readyz").is_success

        wait_until(ready, START_S, every=0.25)
        controllers = self._spawn(
            *("kube-controller-manager", f"--kubeconfig={self._tools.kubeconfig}"),
            *(f"--controllers={_CONTROLLERS}", "--secure-port=0", "--leader-elect=false"),
        )
        self._control = [server, controllers]

    def kill_api_server(self):
        """The controllers too: left running, they would back off for up to half a minute."""
        for daemon in self._control:
            daemon.kill()

    def send(self, method, path, body=None, token=None):
        kind = "merge-patch+json" if method == "PATCH" else "json"
        return httpx.request(
            method,
            self._url + path,
            json=body,
            headers={
                "authorization": f"Bearer {token or self._token}",
                "content-type": f"application/{kind}",
            },
            verify=ssl.create_default_context(cafile=self.authority),
            timeout=60,
            trust_env=False,
        )

    def call(self, method, path, body=None):
        """A path with no leading slash is of a core resource in NAMESPACE."""
        whole = path if path.startswith("/") else f"/api/v1/namespaces/{NAMESPACE}/{path}"
        reply = self.send(method, whole, body)
        assert reply.is_success, reply.text
        return reply.json()

    def _spawn(self, *command):
        daemon = Daemon(command, self._home / f"{command[0]}.log", self._tools.env)
        self._cleanup.callback(daemon.kill)
        return daemon

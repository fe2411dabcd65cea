"""Network namespaces: a node, with a loopback of its own, and a host behind it for each pod.

None has a link to the machine's own network, so programs in them can keep their usual ports.
"""

import ctypes
import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.deploy.programs import run

NODE = "192.0.2.1"  # From the range that is reserved for documentation.
_CLONE_NEWNET = 0x40000000


class Network:
    def __init__(self, name, cleanup):
        self._name, self._cleanup = name, cleanup
        self._hosts = set()

    def host(self, number):
        """Its address, and the words that run a command there."""
        address, name, link = f"192.0.2.{number + 10}", f"{self._name}-{number}", f"pod{number}"
        inside = ["ip", "netns", "exec", name]
        if number not in self._hosts:
            self._hosts.add(number)
            run("ip", "netns", "add", name)
            self._cleanup.callback(run, "ip", "netns", "delete", name)
            run("ip", "link", "add", link, "type", "veth", "peer", "name", "eth0", "netns", name)
            for prefix, device, own, peer in (
                ([], link, NODE, address),
                (inside, "eth0", address, NODE),
            ):
                run(*prefix, "ip", "address", "add", own, "peer", peer, "dev", device)
                run(*prefix, "ip", "link", "set", device, "up")
        return address, inside


@contextmanager
def node_network():
    """This thread is in the node meanwhile, and so is every thread and process that it starts."""
    name = f"prefixgate-test-{secrets.token_hex(4)}"
    if not shutil.which("ip"):
        pytest.skip("network namespaces need the program `ip`, from iproute2")
    made = subprocess.run(["ip", "netns", "add", name], capture_output=True, text=True)
    if made.returncode:
        pytest.skip(f"no network namespace could be made, which needs root: {made.stderr.strip()}")
    with ExitStack() as cleanup:
        cleanup.callback(run, "ip", "netns", "delete", name)
        outside = cleanup.enter_context(Path("/proc/thread-self/ns/net").open("rb"))
        with Path("/var/run/netns", name).open("rb") as node:
            _enter(node)
        cleanup.callback(_enter, outside)
        run("ip", "link", "set", "lo", "up")
        yield Network(name, cleanup)


def _enter(namespace):
    """`os.setns` needs Python 3.12."""
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

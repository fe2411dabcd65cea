"""Follows each guide from top to bottom, as a reader would, and looks for the output that it shows.

Only the ports differ from the guide's.
"""

import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from itertools import pairwise, zip_longest
from pathlib import Path
from time import monotonic

import pytest

from tests.support.manual import GUIDES, ROOT, blocks_of
from tests.support.waiting import free_port, wait_until

SERVER = re.compile(r"^((?:prefixgate|python -m prefixgate.replicas.sim) serve .*)\n", re.M)
READS_FILES = re.compile(r"prefixgate (usage|explain|sessions|episodes|failures|report|diff)\b")


class Reader:
    """A reader's terminals, which share a folder, their variables and their shell functions."""

    def __init__(self, folder, stack):
        self.folder, self.stack = folder, stack
        self.ports = {port: str(free_port()) for port in ("8000", "8001", "8100", "8101")}
        self.env = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PREFIXGATE_ADMIN_URL": f"http://127.0.0.1:{self.ports['8001']}",
        }
        for name in ("config", "docs"):
            (folder / name).symlink_to(ROOT / name)
        (folder / "shell").touch()

    def with_own_ports(self, text):
        return re.sub(r"\b8[01]0[01]\b", lambda port: self.ports[port[0]], text)

    def follow(self, text):
        """Run a block of commands, and return their output. Servers are left running."""
        parts = SERVER.split(text)
        return "".join((self.serve if n % 2 else self.run)(part) for n, part in enumerate(parts))

    def run(self, commands):
        script = f". ./shell; set -aeo pipefail\n{commands}\n(export -p; declare -f) > shell"
        done = subprocess.run(
            ["bash", "-c", script], cwd=self.folder, env=self.env, capture_output=True, text=True
        )
        assert done.returncode == 0, (commands, done.stdout, done.stderr)
        return done.stdout

    def serve(self, command):
        is_gateway = command.startswith("prefixgate")
        if is_gateway:
            command += self.with_own_ports(" --port 8000 --admin-port 8001")
        output = self.folder / f"server-{len(list(self.folder.glob('server-*')))}"
        with output.open("w") as file:
            shell = ["bash", "-c", f". ./shell; exec {command}"]
            server = subprocess.Popen(
                shell, cwd=self.folder, env=self.env, stdout=file, stderr=file
            )
        self.stack.enter_context(server)
        self.stack.callback(server.terminate)
        if is_gateway:
            wait_until(lambda: "Ready. Try:" in output.read_text(), 60)
            wait_until(lambda: "starting" not in self.run("prefixgate status"), 60)
        else:
            health = f"127.0.0.1:{re.search(r'--port (.*?) ', command)[1]}/health"
            wait_until(lambda: self.run(f"curl -s -w '%{{http_code}}' {health} || :") == "200", 60)
        return output.read_text()


def missing_from(output, shown):
    patterns = {line: ".*".join(map(re.escape, line.split(" ... "))) for line in shown.splitlines()}
    return [line for line, pattern in patterns.items() if not re.search(pattern, output)]


def take_step(reader, commands, shown):
    """The gateway writes its files a moment after a reply, so their readers may have to repeat."""
    deadline = monotonic() + (20 if READS_FILES.match(commands) else 0)
    while True:
        try:
            output = reader.follow(commands)
            assert missing_from(output, shown) == [], output
            return
        except AssertionError:
            if monotonic() >= deadline:
                raise


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.name)
def test_a_guide_can_be_followed(guide, tmp_path):
    blocks = blocks_of(guide)
    checked = [before.is_step for before, block in pairwise(blocks) if block.mark == "output"]
    assert set(checked) == {True}
    if any("jq " in block.text for block in blocks) and not shutil.which("jq"):
        pytest.skip("jq is not installed")
    with ExitStack() as stack:
        reader = Reader(tmp_path, stack)
        for block, after in zip_longest(blocks, blocks[1:]):
            text = reader.with_own_ports(block.text)
            if named := re.match(r"# (\w+\.(?:yaml|py))\n", text):
                (tmp_path / named[1]).write_text(text)
            elif block.is_step:
                shown = after.text if after and after.mark == "output" else ""
                take_step(reader, text, shown)

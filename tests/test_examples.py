"""The programs in docs/examples tell their user what was wrong, and show no traceback."""

import asyncio
import subprocess
import sys

import pytest

from tests.support.gateway import gateway_on_sims
from tests.support.manual import ROOT
from tests.support.waiting import free_port


async def complaint(example, *arguments):
    command = [sys.executable, ROOT / "docs/examples" / example, *arguments]
    done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
    assert done.returncode in (1, 2), done.stdout
    assert "Traceback" not in done.stderr
    return done.stderr


@pytest.mark.parametrize("example", ["rollouts.py", "episodes.py", "token_loop.py"])
async def test_wrong_arguments_and_a_wrong_url_are_explained(tmp_path, example):
    async with gateway_on_sims(tmp_path, server={"api_keys": ["secret"]}) as gateway:
        rest = {"rollouts.py": [gateway.admin_url], "episodes.py": [gateway.log]}.get(example, [])
        assert "usage:" in await complaint(example, gateway.url, *rest, "--unknown")
        closed = f"http://127.0.0.1:{free_port()}"
        for url in ("no-url", "http://127.0.0.1:port", closed, gateway.admin_url):
            assert url in await complaint(example, url, *rest)
        assert "401" in await complaint(example, gateway.url, *rest)


async def test_a_missing_or_wrong_second_argument_is_explained(tmp_path):
    async with gateway_on_sims(tmp_path) as gateway:
        for example in ("rollouts.py", "episodes.py"):
            assert "usage:" in await complaint(example, gateway.url)
        assert "no-url" in await complaint("rollouts.py", gateway.url, "no-url")
        assert "`control: true`" in await complaint("rollouts.py", gateway.url, gateway.admin_url)
        assert "absent" in await complaint("episodes.py", gateway.url, tmp_path / "absent")

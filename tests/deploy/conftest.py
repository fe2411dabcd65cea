import os
import subprocess
from pathlib import Path

import pytest

from tests.deploy.programs import ROOT, Tools


@pytest.fixture(scope="session")
def _programs():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "prefixgate" / "deploy-tools"
    command = [ROOT / "scripts" / "install-deploy-tools", folder]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        pytest.skip(f"helm, etcd and Kubernetes could not be installed: {result.stderr[-500:]}")
    return folder / "bin"


@pytest.fixture
def tools(_programs, tmp_path):
    return Tools(_programs, tmp_path)

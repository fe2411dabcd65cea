import json
import secrets
import tempfile
from contextlib import contextmanager

import pytest

from tests.support.sim import sim_process
from tests.support.sim_client import EngineClient


@contextmanager
def simulated():
    """Set up as `reference_vllm` is."""
    # Short, unlike pytest's folders: the path of a socket has a limit.
    with tempfile.TemporaryDirectory() as folder:
        events = {
            "enable_kv_cache_events": True,
            "endpoint": f"ipc://{folder}/events",
            "replay_endpoint": f"ipc://{folder}/replay",
        }
        with sim_process(
            *("--max-model-len", 4096, "--block-size", 32, "--num-gpu-blocks-override", 200),
            *("--enable-per-request-metrics", "--kv-events-config", json.dumps(events)),
            *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
            *("--sim-speed", 1, "--sim-prefill-speed", 10, "--sim-control"),
        ) as running:
            yield running


@pytest.fixture(scope="package", params=["sim", pytest.param("vllm", marks=pytest.mark.real)])
def running(request):
    if request.param == "vllm":
        yield request.getfixturevalue("real_vllm")
    else:
        with simulated() as running:
            yield running


@pytest.fixture(scope="package")
def engine(running):
    with EngineClient(running.url) as client:
        yield client


@pytest.fixture(scope="package")
def block(engine):
    return int(engine.cache_info()["block_size"])


@pytest.fixture
def salt():
    """Makes a test's prefixes new to an engine that has served before."""
    return secrets.token_hex(8)

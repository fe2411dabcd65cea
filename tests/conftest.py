import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.vllm import START_S, reference_vllm, scripted_vllm

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

# Tests run make themselves, and what was given to `make test` is not meant for that.
for name in ("ARGS", "MAKEFLAGS"):
    os.environ.pop(name, None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Real tests run in two queues: one shares the reference engine, and one starts its own."""
    for item in items:
        if item.get_closest_marker("real"):
            own = "deploy" in item.path.parts or item.path.stem in (
                "test_launched",
                "test_install",
                "test_trial",
            )
            item.add_marker(pytest.mark.xdist_group("own" if own else "shared"))
            item.add_marker(pytest.mark.timeout(2 * START_S))


@pytest.fixture(scope="session")
def real_vllm(tmp_path_factory):
    with reference_vllm(tmp_path_factory.mktemp("vllm")) as running:
        yield running


@pytest.fixture(scope="session")
def real_agent(tmp_path_factory):
    """Its parsers know their markers by the text, which takes several tokens."""
    with scripted_vllm(tmp_path_factory.mktemp("agent"), "hermes", "olmo3") as running:
        yield running

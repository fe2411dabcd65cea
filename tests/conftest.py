import pytest
from hypothesis import HealthCheck, settings

from tests.support.vllm import START_S, reference_vllm

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("real"):
            item.add_marker(pytest.mark.timeout(2 * START_S))


@pytest.fixture(scope="session")
def real_vllm(tmp_path_factory):
    with reference_vllm(tmp_path_factory.mktemp("vllm")) as running:
        yield running

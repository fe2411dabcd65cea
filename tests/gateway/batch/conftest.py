import pytest

from tests.gateway.batch.files import Batch
from tests.support.sim import sim_process


@pytest.fixture(scope="module")
def engine():
    with sim_process() as running:
        yield running


@pytest.fixture
def batch(tmp_path, engine):
    batch = Batch(tmp_path)
    batch.configure({"urls": [engine.url]})
    return batch

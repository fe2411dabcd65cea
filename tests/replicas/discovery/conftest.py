import pytest

from tests.support.api_server import ApiServer


@pytest.fixture(autouse=True)
def _no_other_cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)


@pytest.fixture
async def api():
    server = ApiServer()
    await server.start()
    yield server
    await server.stop()

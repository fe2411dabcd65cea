import os

import huggingface_hub.constants  # noqa: F401  # It reads its environment once, before `_no_hub`.
import pytest
import uvloop
from hypothesis import HealthCheck, settings

from tests.support.vllm import START_S, reference_vllm, scripted_vllm

_ON_BOTH_LINKS = {"tests.gateway.test_reload", "tests.gateway.test_failover"}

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
# Or each of the hundreds of processes that they start would compile the source anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def pytest_asyncio_loop_factories():
    """The loop that every process of the product runs on."""
    return {"uvloop": _new_loop}


def _new_loop():
    def report(loop, context):
        loop.default_exception_handler(context)
        if isinstance(context.get("exception"), pytest.fail.Exception):
            loop.stop()  # The test's time is up, and uvloop would only log that.

    loop = uvloop.new_event_loop()
    loop.set_exception_handler(report)
    return loop


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Real tests that share an engine, or a file, stay with one worker."""
    for item in items:
        if item.get_closest_marker("real"):
            group = "deploy" if "deploy" in item.path.parts else item.path.stem
            asks_late = "contract" in item.path.parts or group == "test_agent_failover"
            shares = asks_late or "real_vllm" in item.fixturenames
            item.add_marker(pytest.mark.xdist_group("shared" if shares else group))
            item.add_marker(pytest.mark.timeout(2 * START_S))


def pytest_generate_tests(metafunc):
    """Reloads and failovers must behave alike on both kinds of link."""
    if metafunc.module.__name__ in _ON_BOTH_LINKS and "real" not in metafunc.definition.keywords:
        metafunc.fixturenames.insert(0, "link")
        metafunc.parametrize("link", ["direct", "socket"], indirect=True)


@pytest.fixture(autouse=True)
def _no_hub(request, monkeypatch):
    """A launch asks the model hub for the chat template, and the quick tests use no network."""
    if not request.node.get_closest_marker("real"):
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture
def link(request, monkeypatch):
    """With `socket`, a relay dials its core's socket even though they share a process."""
    if request.param == "socket":
        supervisor = "prefixgate.gateway.runtime.supervisor.ProcessSupervisor"
        monkeypatch.setattr(f"{supervisor}._connect_directly", lambda self: None)


@pytest.fixture(scope="session")
def real_vllm(tmp_path_factory):
    with reference_vllm(tmp_path_factory.mktemp("vllm")) as running:
        yield running


@pytest.fixture(scope="session")
def real_agent(tmp_path_factory):
    """Its parsers know their markers by the text, which takes several tokens."""
    with scripted_vllm(tmp_path_factory.mktemp("agent"), "hermes", "olmo3") as running:
        yield running

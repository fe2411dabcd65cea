"""Host memory and a folder: what they hit, and what their events say."""
# ruff: noqa: F811  Its fixtures are imported.

import json
import secrets
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from prefixgate.config.models import ModelSettings
from prefixgate.replicas.launch.command import PLUGINS
from prefixgate.replicas.tiers import flags
from tests.contract.test_kv_events import context, listener, source  # noqa: F401
from tests.support import vllm
from tests.support.sim import sim_process
from tests.support.sim_client import EngineClient
from tests.support.waiting import wait_until

TOKEN_BYTES, HOST_BLOCKS = 46_080, 8  # The first is that of the real tests' model.


@contextmanager
def simulated(folder, *args, env):
    with sim_process(
        "--block-size", vllm.BLOCK_SIZE, "--sim-token-bytes", TOKEN_BYTES, *args
    ) as sim:
        yield sim.url


@pytest.fixture(scope="module")
def folder():
    with tempfile.TemporaryDirectory() as name:  # Short, for the sockets in it.
        yield Path(name)


@pytest.fixture(
    scope="module",
    params=[simulated, pytest.param(vllm.serving, marks=pytest.mark.real)],
    ids=["sim", "vllm"],
)
def engine(request, folder):
    name, host_bytes = secrets.token_hex(8), HOST_BLOCKS * vllm.BLOCK_SIZE * TOKEN_BYTES
    tiers = flags.Tiers(host_bytes, str(folder / "kv"), on_cpu=True).config(ModelSettings(name="m"))
    tiers["engine_id"] = name
    events = {
        "enable_kv_cache_events": True,
        "publisher": "zmq",
        "endpoint": f"ipc://{folder}/{name}",
    }
    args = flags.TRANSFER, json.dumps(tiers), "--kv-events-config", json.dumps(events)
    env = {"VLLM_SERVER_DEV_MODE": "1", "PYTHONPATH": str(PLUGINS)}
    try:
        with request.param(folder, *args, env=env) as url, EngineClient(url) as client:
            yield client
    finally:
        Path(f"/dev/shm/vllm_offload_{name}.mmap").unlink(missing_ok=True)


@pytest.fixture(scope="module")
def block():
    return vllm.BLOCK_SIZE


def hashes_in(events, kind, medium):
    wanted = [e for e in events if (e["type"], e.get("medium")) == (kind, medium)]
    return [each for event in wanted for each in event["block_hashes"]]


def store(engine, listener, ids, salt):
    """Returns the prompt's hashes, and all events until both tiers have told of them."""
    engine.cached([*ids, 1], cache_salt=salt)
    stored, seen = listener.until(lambda event: event.get("token_ids") == ids)
    hashes = stored["block_hashes"]
    while not all({*hashes} <= {*hashes_in(seen, "BlockStored", m)} for m in ("CPU", "STORAGE")):
        seen += listener.events()
    return hashes, seen


def test_tiers_tell_of_a_prompts_blocks_by_the_gpus_hashes_and_after_it(
    engine, block, salt, listener, folder
):
    hashes, seen = store(engine, listener, list(range(100, 100 + 3 * block)), salt)
    ours = [event for event in seen if {*hashes} & {*event.get("block_hashes", ())}]
    assert [event["medium"] for event in ours[:2]] == ["GPU", "CPU"]
    shapes = {(len(e["block_hashes"]), e["parent_block_hash"], *e["token_ids"]) for e in ours[1:]}
    assert shapes == {(1, None)}
    assert {*hashes} <= {int(file.stem[-16:], 16) for file in folder.rglob("*.bin")}


def test_the_host_evicts_tails_first(engine, block, salt, listener):
    hashes, _ = store(engine, listener, [3] * 4 * block, salt)
    _, seen = store(engine, listener, [4] * (HOST_BLOCKS - 2) * block, salt)
    assert {*hashes} & {*hashes_in(seen, "BlockRemoved", "CPU")} == {*hashes[2:]}


@pytest.mark.parametrize(("query", "tier"), [("", "host"), ("?reset_external=true", "disk")])
def test_after_a_reset_a_lower_tier_gives_the_hit(engine, block, salt, listener, query, tier):
    def served():
        samples = [
            s for s in engine.samples() if s.name == "vllm:prompt_tokens_cached_by_source_total"
        ]
        return sum(sample.value for sample in samples if sample.labels["source"] == tier)

    ids = [5] * 2 * block
    hashes, _ = store(engine, listener, ids, salt)
    wait_until(lambda: engine.post(f"/reset_prefix_cache{query}").json()["success"])
    before = served()
    assert engine.cached([*ids, 1], cache_salt=salt) == len(ids)
    wait_until(lambda: served() == before + len(ids))
    assert listener.stored(ids)["block_hashes"] == hashes

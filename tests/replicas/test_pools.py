"""How a model's `prefill` section becomes a second pool."""

import json

import pytest

from prefixgate.config.errors import SettingsError
from prefixgate.config.loader import build_settings
from prefixgate.replicas.launch.machine import Machine
from prefixgate.replicas.launch.runtime_dir import RunDir
from prefixgate.replicas.plan import Planner
from prefixgate.replicas.tiers.flags import NIXL_PORT, TRANSFER, Tiers


async def plans(gpus=8, sections=None, **model):
    """The decoders', and the prefill pool's."""
    settings = build_settings({"models": [{"name": "m", **model}], **(sections or {})}, "the test")
    return sorted(await Planner(gpus).plan(settings), key=lambda plan: plan.prefills)


async def test_the_decoders_take_the_gpus_that_the_prefill_pool_leaves():
    decode, prefill = await plans(12, args="-dp 4", prefill={"replicas": 2, "args": "-dp 1 -tp 2"})
    assert [(plan.count, plan.need.amount) for plan in (decode, prefill)] == [(2, 4), (2, 2)]
    assert (decode.launch.side_ports, prefill.launch.side_ports) == (4, 1)


async def test_scaling_the_prefill_pool_restarts_no_decoder():
    one, three, none = [(await plans(prefill={"replicas": n}))[0].launch for n in (1, 3, 0)]
    assert one == three == none != (await plans())[0].launch


async def test_the_connector_stands_beside_the_tiers_and_stays_on_loopback(tmp_path):
    decode, prefill = await plans(args="-dp 2", prefill={"lease_s": 45})
    argv = prefill.launch.argv(1, RunDir(tmp_path), Tiers(host_bytes=4096))
    nixl, tier = json.loads(argv[argv.index(TRANSFER) + 1])["kv_connector_extra_config"][
        "connectors"
    ]
    assert (nixl["kv_role"], nixl["kv_connector_extra_config"]) == (
        "kv_producer",
        {"kv_lease_duration": 45},
    )
    assert tier["kv_connector_extra_config"] == {"cpu_bytes_to_use": 2048}
    env = decode.launch.env(["0"], "key", 1)
    assert (env["VLLM_NIXL_SIDE_CHANNEL_HOST"], env["UCX_NET_DEVICES"]) == ("127.0.0.1", "lo")
    (decode, _) = await plans(prefill={"urls": ["http://prefill.example"]})
    assert "UCX_NET_DEVICES" not in decode.launch.env(["0"], "key", 1)


def test_the_side_ports_of_ranks_are_kept_from_others(tmp_path):
    machine = Machine(tmp_path)
    first = machine.take_port(count=4)
    assert machine.take_port(first + 3) not in range(first, first + 4)
    machine.release_port(first)
    assert machine.take_port(first + 2) == first + 2


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prefill": {"replicas": 8}}, "too few GPUs"),
        ({"prefill": {"args": "--port 1"}}, "prefill.args: the gateway sets --port"),
        ({"urls": ["http://a"], "prefill": {"urls": ["http://a/v1"]}}, "also one of the model's"),
        ({"dns": "a:1", "prefill": {"dns": "a:1"}}, "the same replicas"),
        ({"args": "--kv-offloading-size 4", "prefill": {}}, "Set `cache.host_mb`"),
        ({"replicas": 1, "env": {NIXL_PORT: "5600"}, "prefill": {}}, "cannot share"),
    ],
)
async def test_what_cannot_work_is_explained(fields, message):
    with pytest.raises(SettingsError, match=message):
        await plans(**fields)


async def test_a_cluster_launches_no_prefill_replica():
    cluster = {"key": "a key of some length", "address": "127.0.0.1:1", "peers": ["127.0.0.1:1"]}
    with pytest.raises(SettingsError, match="launches no replicas"):
        await plans(sections={"cluster": cluster}, urls=["http://a"], prefill={"replicas": 1})

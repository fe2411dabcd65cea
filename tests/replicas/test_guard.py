"""A launched engine answers nothing but /health to a caller without its key."""

import httpx
import pytest

from prefixgate.config.models import ModelSettings
from prefixgate.replicas.replica import State
from tests.support import vllm
from tests.support.waiting import until

ROUTES = [
    ("GET", "/metrics"),
    ("GET", "/version"),
    ("GET", "/v1/models"),
    ("POST", "/tokenize"),
    ("POST", "/invocations"),
    ("POST", "/pause"),
    ("POST", "/collective_rpc"),
    ("POST", "/reset_prefix_cache"),
    ("OPTIONS", "/pause"),
]


async def check_guard(replica):
    async with httpx.AsyncClient(base_url=replica.url, timeout=60, trust_env=False) as client:
        for headers in ({}, {"authorization": "Bearer wrong"}):
            for method, path in ROUTES:
                reply = await client.request(method, path, headers=headers)
                assert reply.status_code == 401, path
        assert (await client.get("/health")).status_code == 200

        client.headers["authorization"] = f"Bearer {replica.api_key}"
        assert (await client.get("/metrics")).status_code == 200
        assert (await client.post("/reset_prefix_cache")).status_code == 200
        body = {"model": "m", "prompt": "Once", "max_tokens": 2, "stream": True}
        assert "[DONE]" in (await client.post("/v1/completions", json=body)).text


@pytest.mark.parametrize("control", [False, True])
async def test_a_simulated_engine_asks_for_its_key_on_every_route(rig, control):
    (replica,) = await rig.start(ModelSettings(name="m", engine="sim", replicas=1, control=control))
    await check_guard(replica)


@pytest.mark.real
async def test_vllm_asks_for_its_key_on_every_route(rig):
    small = ("--load-format", "dummy", "--hf-overrides", '{"num_hidden_layers": 1}')
    model = ModelSettings(
        name="m",
        source=str(vllm.download(vllm.MODEL)),
        command=(vllm.program(), "serve"),
        args=(*vllm.ARGS, *small),
        env=dict(vllm.ENV),
        gpus_per_replica=0,
        control=True,
    )
    (replica,) = await rig.start(model, ready=False)
    await until(lambda: replica.state in (State.READY, State.FAILED), vllm.START_S)
    assert replica.state is State.READY, replica.problem
    await check_guard(replica)

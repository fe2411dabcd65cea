"""Each set of weights has a folder of its own."""

import asyncio
import os

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from prefixgate.config.models import ModelSettings
from prefixgate.replicas.tiers.weights import hub_file, weights_bytes, weights_name
from tests.support.fleet import write_program


def name_of(source, *args, version="1", **env):
    model = ModelSettings(name="m", source=str(source), args=tuple(map(str, args)))
    return weights_name(model, env, version, ask_hub=False)


@pytest.fixture
def weights(tmp_path):
    return write_program(tmp_path / "model/model.safetensors", "12345")


def test_whatever_changes_a_blocks_content_changes_the_name(weights, tmp_path):
    adapter = write_program(tmp_path / "my lora/adapter_model.safetensors", "1")
    lora = "--lora-modules", f"a={adapter.parent}"
    folder = weights.parent
    names = [
        name_of(folder),
        name_of(folder, version="2"),
        name_of(folder, "--quantization", "fp8"),
        name_of(folder, "--a-flag-of-next-year"),
        name_of(folder, VLLM_KV_CACHE_LAYOUT="HND"),
        name_of(folder, *lora),
    ]
    adapter.write_text("22")
    names.append(name_of(folder, *lora))
    os.utime(weights, (0, 0))
    names.append(name_of(folder))
    assert len(set(names)) == len(names)


def test_what_leaves_blocks_alone_keeps_the_name(weights):
    before = name_of(weights.parent)
    for name in ".lock", "train.log", "checkpoint-2/model.safetensors":
        write_program(weights.parent / name, "")
    flags = "--max_num_seqs=8", "--disable-log-stats", "--served-model-name", "m", "other"
    assert name_of(weights.parent, *flags, VLLM_API_KEY="k", HOME="/") == before


def test_a_hub_model_goes_by_the_commit_in_the_engines_cache(tmp_path):
    repo, names = tmp_path / "hub/models--org--model", set()
    assert name_of("org/model", HF_HOME=str(tmp_path)) is None
    for commit in "a" * 40, "b" * 40:
        write_program(repo / "refs/main", commit)
        write_program(repo / "snapshots" / commit / "config.json", "{}")
        write_program(repo / "snapshots" / commit / "model.safetensors", "12345")
        names.add(name_of("org/model", HF_HOME=str(tmp_path)))
    assert len(names - {None}) == 2
    offline = {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    assert weights_bytes(ModelSettings(name="org/model"), offline) == 5


@pytest.mark.parametrize(
    "sizes",
    [
        {"model-1.safetensors": 3, "model-2.safetensors": 4, "original/model.safetensors": 7},
        {"consolidated.safetensors": 7, "params.json": 1},
        {"consolidated.safetensors": 8, "model.safetensors": 7, "pytorch_model.bin": 9},
    ],
    ids=["shards", "mistral", "copies"],
)
async def test_weights_have_the_same_size_before_and_after_their_download(tmp_path, sizes):
    async def hub(request):
        assert request.path == f"/api/models/org/{tmp_path.name}"
        files = [{"rfilename": name, "size": size} for name, size in sizes.items()]
        return web.json_response({"id": "org/model", "siblings": files})

    async with RawTestServer(hub) as server:
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.port}", "HF_HOME": str(tmp_path)}
        model = ModelSettings(name=f"org/{tmp_path.name}")
        assert await asyncio.to_thread(weights_bytes, model, env | {"HF_TOKEN": "none"}) == 7
    for name, size in sizes.items():
        write_program(tmp_path / "model" / name, "x" * size)
    assert weights_bytes(ModelSettings(name=str(tmp_path / "model")), {}) == 7


@pytest.mark.parametrize("reachable", [False, True])
async def test_a_hub_is_asked_only_once_if_it_cannot_be_reached(tmp_path, reachable):
    asked = []

    async def hub(request):
        asked.append(request.path)
        if not reachable:
            request.transport.close()
        return web.Response(text="{}", headers={"ETag": '"1"', "X-Repo-Commit": "a" * 40})

    async with RawTestServer(hub) as server:
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.port}", "HF_HOME": str(tmp_path)}
        file = await asyncio.to_thread(hub_file, "org/m", "config.json", None, env, ask_hub=True)
    assert file.read_text() == "{}" if reachable else (file, len(asked)) == (None, 1)

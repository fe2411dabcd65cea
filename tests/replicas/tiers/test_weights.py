"""Each set of weights has a folder of its own."""

import os

import pytest

from prefixgate.config.models import ModelSettings
from prefixgate.replicas.tiers.weights import weights_bytes, weights_name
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
    assert weights_bytes(ModelSettings(name="org/model"), {"HF_HOME": str(tmp_path)}) == 5

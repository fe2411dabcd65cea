"""Real vLLM on the CPU, for the tests marked `real`."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest

from benchmarks.bench.real import QUIET_CPU_ENV
from prefixgate.replicas.launch.process_tree import Killing
from tests.support.waiting import free_port, wait_until

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BOS, BOS_ID = "<|im_start|>", 1
BLOCK_SIZE = 32
ARGS = [
    *("--dtype", "float32", "--enforce-eager", "--max-model-len", "4096"),
    *("--kv-cache-memory-bytes", "200000000", "--block-size", str(BLOCK_SIZE)),
]
ENV = QUIET_CPU_ENV
TOKENIZER_FILES = ["*.json", "*.jinja", "merges.txt"]
START_S = 600
_SPARE_TOKENS = ("<repo_name>", "<reponame>", "<file_sep>", "<filename>")


@dataclass
class RunningVllm:
    url: str
    tokenizer: Path
    model: str = MODEL
    pid: int | None = None  # Also that of its process group.


def program():
    """The `vllm` program that `make test-real` installed, or was pointed at."""
    path = os.environ.get("VLLM")
    assert path, "run these tests through `make test-real`, or set VLLM to a vllm program"
    return path


def download(repo, patterns=(*TOKENIZER_FILES, "*.safetensors")):
    """The folder of a hub model. Skips the test if the download is refused."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repo, allow_patterns=list(patterns), ignore_patterns=["*/*"]))
    except OSError as error:
        pytest.skip(f"the download of {repo} was refused: {error}")


def write_bos_tokenizer(folder):
    """MODEL's tokenizer, made like Llama's: it adds a BOS, and its template writes one too."""
    source = download(MODEL)
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("config.json", "special_tokens_map.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, folder / name)

    tokenizer = json.loads((source / "tokenizer.json").read_text())
    bos = {"SpecialToken": {"id": BOS, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    tokenizer["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [bos, first],
        "pair": [bos, first, second],
        "special_tokens": {BOS: {"id": BOS, "ids": [BOS_ID], "tokens": [BOS]}},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))

    config = json.loads((folder / "tokenizer_config.json").read_text())
    config["chat_template"] = Path(__file__).with_name("tools_template.jinja").read_text()
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@contextmanager
def serving(folder, *args, model=MODEL, env=None):
    """Run `vllm serve` with no gateway, its output in `folder`, and yield its URL."""
    download(model)
    port, output = free_port(), folder / "vllm.log"
    url = f"http://127.0.0.1:{port}"
    command = [program(), "serve", model, "--host", "127.0.0.1", "--port", str(port), *ARGS]
    command += ["--enable-prompt-tokens-details", "--enable-scale-out", *args]
    with output.open("wb") as file:
        process = subprocess.Popen(
            command,
            stdout=file,
            stderr=file,
            env={**os.environ, **ENV, **(env or {})},
            start_new_session=True,
        )

    (folder / "vllm.pid").write_text(str(process.pid))

    def healthy():
        assert process.poll() is None, f"vLLM exited:\n{output.read_text()[-4000:]}"
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/health").is_success

    try:
        wait_until(healthy, START_S, every=0.5)
        yield url
    finally:
        kill(process)


def kill(process):
    """With its whole session, in the order that leaves nothing in /dev/shm."""
    killing = Killing([process.pid], "unmarked")
    wait_until(lambda: not killing.step())
    process.wait()


@contextmanager
def reference_vllm(folder):
    """The engine that most real tests share. VLLM_URL names one already started this way."""
    tokenizer = write_bos_tokenizer(folder / "tokenizer")
    if url := os.environ.get("VLLM_URL"):
        yield RunningVllm(url, tokenizer)
        return
    events = {
        "enable_kv_cache_events": True,
        "publisher": "zmq",
        "endpoint": f"ipc://{folder}/events",
        "replay_endpoint": f"ipc://{folder}/replay",
    }
    with serving(
        folder,
        *("--tokenizer", str(tokenizer), "--enable-per-request-metrics"),
        *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
        *("--kv-events-config", json.dumps(events)),
        env={"VLLM_SERVER_DEV_MODE": "1"},
    ) as url:
        yield RunningVllm(url, tokenizer)


@contextmanager
def scripted_vllm(folder, tool_parser, reasoning_parser, markers=()):
    """It writes `vllm_xargs.script`, so one layer of random weights will do.

    Each of `markers` becomes a single token.
    """
    tokenizer = write_marker_tokenizer(folder / "tokenizer", markers)
    with serving(
        folder,
        *("--tokenizer", str(tokenizer), "--logits-processors", "scripted_model:Scripted"),
        *("--load-format", "dummy", "--hf-overrides", '{"num_hidden_layers": 1}'),
        *("--enable-auto-tool-choice", "--tool-call-parser", tool_parser),
        *("--reasoning-parser", reasoning_parser),
        env={
            "PYTHONPATH": str(_alone_in(folder / "path")),
            "VLLM_USE_V2_MODEL_RUNNER": "0",
            "VLLM_SERVER_DEV_MODE": "1",
        },
    ) as url:
        yield RunningVllm(url, tokenizer, pid=int((folder / "vllm.pid").read_text()))


def write_marker_tokenizer(folder, markers):
    tokenizer = write_bos_tokenizer(folder)
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        _with_markers(tokenizer / name, dict(zip(_SPARE_TOKENS, markers, strict=False)))
    return tokenizer


def _alone_in(folder):
    """Its neighbours here would hide vLLM's own modules."""
    folder.mkdir()
    shutil.copy(Path(__file__).with_name("scripted_model.py"), folder)
    return folder


def _with_markers(path, renamed):
    """Spare special tokens get new text, and become ordinary added ones."""
    data = json.loads(path.read_text())
    for token in (*data.get("added_tokens", ()), *data.get("added_tokens_decoder", {}).values()):
        if token["content"] in renamed:
            token |= {"content": renamed[token["content"]], "special": False}
    vocabulary = data.get("model", {}).get("vocab", {})
    vocabulary |= {new: vocabulary.pop(old) for old, new in renamed.items() if old in vocabulary}
    path.write_text(json.dumps(data))

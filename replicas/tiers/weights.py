"""A name for everything that decides what a cached block holds, since a stale one gives wrong text.

vLLM names its files by the model's name and the tokens alone. Everything here blocks.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from prefixgate.config.engine_args import flag_groups, flag_of, flag_values
from prefixgate.config.models import ModelSettings

# Known to leave a block's content alone. Any other flag or variable is taken to change it.
_HARMLESS_FLAGS = re.compile(
    r"--(no-)?(config|served-model-name|max-num-(seqs|batched-tokens)|gpu-memory-utilization|"
    r"kv-cache-memory(-bytes)?|num-gpu-blocks-override|kv-events-config|scheduling-policy|"
    r"chat-template.*|default-chat-template-kwargs|(tool-call|reasoning)-parser|enforce-eager|"
    r"enable-(auto-tool-choice|prompt-tokens-details|per-request-metrics|sleep-mode)|"
    r"(.*-)?log(-.*)?|(override-)?generation-config|download-dir|hf-token|otlp-.*)"
)
_HARMLESS_VARIABLES = re.compile(r"KEY|TOKEN$|LOG|PORT|HOST|TIMEOUT|USAGE|DEV_MODE|THREADS")
_PATHS = re.compile(r"[^\s\"'=,{}]+")
_WEIGHT_FILES = (".safetensors", ".gguf")
_NOTES = (".log", ".out", ".jsonl", ".md", ".txt")
_HUB_S = 10


def weights_name(
    model: ModelSettings, env: Mapping[str, str], version: str, *, ask_hub: bool
) -> str | None:
    """None if the weights are neither on this machine nor on the hub."""
    weights = _identify(model.weights, "config.json", _revision(model), env, ask_hub)
    if model.engine == "sim":
        weights = weights or model.weights
    if weights is None:
        return None
    return settings_name(model, env, [version, weights])


def settings_name(model: ModelSettings, env: Mapping[str, str], more: object) -> str:
    flags = [
        g for g in flag_groups(model.engine_args) if not _HARMLESS_FLAGS.fullmatch(flag_of(g[0]))
    ]
    variables = {
        name: value
        for name, value in sorted(env.items())
        if name.startswith(("VLLM_", "PYTHONHASHSEED")) and not _HARMLESS_VARIABLES.search(name)
    }
    # Adapters and draft models are named in flags, alone, after a `=` or inside JSON.
    named = [
        _identify(word, "adapter_config.json", None, env, ask_hub=False)
        for flag, *values in flags
        if re.search("lora-modules|mm-loras|speculative|-path|model-weights", flag_of(flag))
        for text in (flag.partition("=")[2], *values)
        for word in dict.fromkeys((text, text.partition("=")[2], *_PATHS.findall(text)))
        if word
    ]
    whole = [model.weights, model.command, model.tensor_parallel, flags, variables, named, more]
    return hashlib.sha256(json.dumps(whole).encode()).hexdigest()[:16]


def weights_bytes(model: ModelSettings, env: Mapping[str, str]) -> int:
    """0 if they are not on this machine yet."""
    folder = Path(model.weights)
    if not os.path.exists(folder):  # noqa: PTH110  # Path's raises for a name that is too long.
        file = _hub_file(model.weights, "config.json", _revision(model), env, ask_hub=False)
        if file is None:
            return 0
        folder = file.parent
    # Some models come twice, the second time as `consolidated`.
    return sum(
        size
        for name, size, _ in _files(folder)
        if name.endswith(_WEIGHT_FILES) and "consolidated" not in name
    )


def files_mark(path: str) -> str:
    """Differs once a checkpoint has been written again. Empty if it is not on this machine."""
    files = list(_files(Path(path))) if os.path.exists(path) else []  # noqa: PTH110
    return hashlib.sha256(json.dumps(files).encode()).hexdigest()[:16] if files else ""


def _revision(model: ModelSettings) -> str | None:
    return next(iter(flag_values(model.engine_args, "--revision") or ()), None)


def _identify(
    source: str, file: str, revision: str | None, env: Mapping[str, str], ask_hub: bool
) -> object:
    if os.path.exists(source):  # noqa: PTH110
        return [os.path.realpath(source), *_files(Path(source))]
    cached = _hub_file(source, file, revision, env, ask_hub=ask_hub)
    return cached and cached.parent.name  # The commit.


def _files(path: Path) -> Iterator[tuple[str, int, int]]:
    """Names, sizes and times. An engine reads no subfolder, and no notes that lie beside it."""
    with suppress(OSError):
        for file in sorted(path.iterdir()) if path.is_dir() else [path]:
            if file.is_file() and not (file.name.startswith(".") or file.suffix in _NOTES):
                facts = file.stat()
                yield file.name, facts.st_size, facts.st_mtime_ns


def _hub_file(
    repo: str, file: str, revision: str | None, env: Mapping[str, str], *, ask_hub: bool
) -> Path | None:
    """In the engine's cache. Asking the hub first moves that on, as the engine's start would."""
    from huggingface_hub import hf_hub_download

    home = env.get("HF_HOME")
    offline = env.get("HF_HUB_OFFLINE", "").lower() in ("1", "on", "yes", "true")
    try:
        return Path(
            hf_hub_download(
                repo,
                file,
                revision=revision,
                cache_dir=env.get("HF_HUB_CACHE") or (Path(home, "hub") if home else None),
                token=env.get("HF_TOKEN"),
                endpoint=env.get("HF_ENDPOINT"),
                etag_timeout=_HUB_S,
                local_files_only=offline or not ask_hub,
            )
        )
    except Exception:  # noqa: BLE001  # Its HTTP library's errors pass through, and that varies.
        return _hub_file(repo, file, revision, env, ask_hub=False) if ask_hub else None

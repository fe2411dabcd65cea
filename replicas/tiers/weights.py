"""The identity and the size of a model's weights.

vLLM names a block's file by the model's name and the tokens alone, and a stale block gives wrong
text. So a disk tier's subfolder is named after all that decides what a block holds.
Everything here blocks.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from prefixgate.config.engine_args import flag_groups, flag_of, flag_value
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
_WEIGHT_FORMATS = (
    r"(?!consolidated).*\.safetensors",
    r".*\.safetensors",
    r".*\.gguf",
    r".*\.(bin|pt|pth)",
)
_NOTES = (".log", ".out", ".jsonl", ".md", ".txt")
_HUB_S = 10


def weights_name(
    model: ModelSettings, env: Mapping[str, str], version: str, *, ask_hub: bool
) -> str | None:
    """Name the disk tier's subfolder, or return None if the weights cannot be found."""
    weights = _identify(model.weights, "config.json", _revision(model), env, ask_hub)
    if model.engine == "sim":
        weights = weights or model.weights
    if weights is None:
        return None
    # The model's own drafting heads have a layer of cache too.
    heads = ["mtp"] if model.drafting and model.drafting.method == "mtp" else []
    return settings_name(model, env, [version, weights, *heads])


def settings_name(model: ModelSettings, env: Mapping[str, str], more: object) -> str:
    """Hash `more` with the flags and variables that can change what a block holds."""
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
    """Return the size of the weights that the engine loads, or 0 if it cannot be told.

    The hub is asked before its cache, so that the answer is the same before and after a download.
    """
    if os.path.exists(model.weights):  # noqa: PTH110  # Path's raises for a name that is too long.
        return _one_copy({name: size for name, size, _ in _files(Path(model.weights))})
    revision = _revision(model)
    if not _is_offline(env):
        listed = _hub_sizes(model.weights, revision, env.get("HF_ENDPOINT"), env.get("HF_TOKEN"))
        if listed:
            return _one_copy(listed)
    for name in ("config.json", "params.json"):  # Mistral's own format has only the second.
        if file := hub_file(model.weights, name, revision, env, ask_hub=False):
            return _one_copy({name: size for name, size, _ in _files(file.parent)})
    return 0


def is_on_hub(repo: str, env: Mapping[str, str]) -> bool:
    """Whether an engine with this environment would find the model on the hub, or in its cache."""
    names = ("config.json", "params.json")
    return any(hub_file(repo, name, None, env, ask_hub=True) for name in names)


def _one_copy(sizes: Mapping[str, int]) -> int:
    """Add up the files of one format, since many models come in several."""
    for pattern in _WEIGHT_FORMATS:
        if total := sum(size for name, size in sizes.items() if re.fullmatch(pattern, name)):
            return total
    return 0


@lru_cache(256)
def _hub_sizes(
    repo: str, revision: str | None, endpoint: str | None, token: str | None
) -> dict[str, int]:
    """Return the sizes of the files at the top of a repository, or none if the hub fails."""
    from huggingface_hub import HfApi

    try:
        info = HfApi(endpoint=endpoint, token=token).model_info(
            repo, revision=revision, files_metadata=True, timeout=_HUB_S
        )
    except Exception:  # noqa: BLE001  # Its HTTP library's errors pass through, and that varies.
        return {}
    files = info.siblings or ()
    return {file.rfilename: file.size or 0 for file in files if "/" not in file.rfilename}


def _is_offline(env: Mapping[str, str]) -> bool:
    return env.get("HF_HUB_OFFLINE", "").lower() in ("1", "on", "yes", "true")


def files_mark(path: str) -> str:
    """Return a mark that changes when a checkpoint is written again, or "" if it is not here."""
    files = list(_files(Path(path))) if os.path.exists(path) else []  # noqa: PTH110
    return hashlib.sha256(json.dumps(files).encode()).hexdigest()[:16] if files else ""


def _revision(model: ModelSettings) -> str | None:
    return flag_value(model.engine_args, "--revision")


def _identify(
    source: str, file: str, revision: str | None, env: Mapping[str, str], ask_hub: bool
) -> object:
    if os.path.exists(source):  # noqa: PTH110
        return [os.path.realpath(source), *_files(Path(source))]
    cached = hub_file(source, file, revision, env, ask_hub=ask_hub)
    return cached and cached.parent.name  # The commit.


def _files(path: Path) -> Iterator[tuple[str, int, int]]:
    """Yield the name, size and time of each file that an engine might read from `path`."""
    with suppress(OSError):
        for file in sorted(path.iterdir()) if path.is_dir() else [path]:
            if file.is_file() and not (file.name.startswith(".") or file.suffix in _NOTES):
                facts = file.stat()
                yield file.name, facts.st_size, facts.st_mtime_ns


def hub_file(
    repo: str, file: str, revision: str | None, env: Mapping[str, str], *, ask_hub: bool
) -> Path | None:
    """Find a file in the engine's cache. Asking the hub updates it, as the engine's start would."""
    from huggingface_hub import hf_hub_download

    home = env.get("HF_HOME")
    ask_hub = ask_hub and not _is_offline(env) and _hub_answers(repo, file, revision, env)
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
                local_files_only=not ask_hub,
            )
        )
    except Exception:  # noqa: BLE001  # Its HTTP library's errors pass through, and that varies.
        return hub_file(repo, file, revision, env, ask_hub=False) if ask_hub else None


def _hub_answers(repo: str, file: str, revision: str | None, env: Mapping[str, str]) -> bool:
    """Whether the hub can be reached. If not, a download would keep trying for up to minutes."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import HfHubHTTPError

    try:
        url = hf_hub_url(repo, file, revision=revision, endpoint=env.get("HF_ENDPOINT"))
        get_hf_file_metadata(url, token=env.get("HF_TOKEN"), timeout=_HUB_S)
    except Exception as error:  # noqa: BLE001  # Its HTTP library's errors pass through.
        return isinstance(error, HfHubHTTPError)
    return True

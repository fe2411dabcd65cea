"""Checks that a checkpoint is whole before an engine reads it. Everything here blocks.

vLLM loads whichever files it finds, and keeps its old weights for the tensors that they lack. From
a checkpoint that is still being written, it would serve a mixture of two versions without a word.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from prefixgate.replicas.replica import Conflict
from prefixgate.replicas.tiers.weights import is_on_hub

_SHARD = re.compile(r"(?P<stem>.*)-(?P<number>\d{1,6})-of-(?P<count>\d{1,6})(?P<suffix>\.\w+)")
_TENSORS = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def check_checkpoint(path: str, vouched_for: bool, env: Mapping[str, str]) -> None:
    """Raises Conflict unless the checkpoint is known to be whole.

    The caller may vouch for a checkpoint that only the engines can see. One on the model hub need
    only exist, since the hub publishes all the files of a commit at once. `env` is the engines'.
    """
    try:
        if Path(path).exists():
            missing = _missing_files(Path(path))
        elif vouched_for or (_HUB_ID.fullmatch(path) and is_on_hub(path, env)):
            return
        else:
            raise Conflict(
                f"The gateway finds nothing at {path}, here or on the model hub, so it cannot "
                "check that the checkpoint is whole. If only the engines can see it, and all of "
                'its files have been written, repeat the call with "complete": true '
                "(or --complete)."
            )
    except (OSError, ValueError, TypeError) as error:
        if vouched_for and isinstance(error, PermissionError):
            return
        raise Conflict(f"The checkpoint at {path} cannot be read: {error}.") from None
    if missing:
        raise Conflict(
            f"The checkpoint at {path} is incomplete, since {min(missing)} is missing. "
            "Load it once all of its files have been written."
        )


def weight_files(path: str) -> set[tuple[str, int, int]]:
    """The name, size and time of each file of tensors. A trainer's logs may lie beside them."""
    with suppress(OSError):
        files = (file for file in Path(path).iterdir() if file.suffix in _TENSORS)
        return {(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files}
    return set()


def _missing_files(folder: Path) -> set[str]:
    """The files that an index or the numbering of the shards promises, and that are not there."""
    names = {file.name for file in folder.iterdir()} if folder.is_dir() else set()
    promised: set[str] = set()
    for name in names:
        if name.endswith(".index.json"):
            try:
                promised.update(json.loads((folder / name).read_bytes())["weight_map"].values())
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                raise ValueError(f"{name} is no index of weights ({error})") from None
    shards: dict[tuple[str, str, str], set[int]] = {}
    for shard in filter(None, map(_SHARD.fullmatch, names)):
        series = shard["stem"], shard["count"], shard["suffix"]
        shards.setdefault(series, set()).add(int(shard["number"]))
    missing = {name for name in promised if not (folder / name).exists()}
    for (stem, count, suffix), numbers in shards.items():
        # Most trainers count from 1. Some count from 0, up to the count or to one below it.
        wanted = range(int(count)) if 0 in numbers else range(1, int(count) + 1)
        missing.update(
            f"{stem}-{number:0{len(count)}}-of-{count}{suffix}" for number in {*wanted} - numbers
        )
    return missing

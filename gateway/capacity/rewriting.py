"""Makes a change in a settings file, and leaves the rest of it as it was written."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import msgspec
from yaml import YAMLError

from prefixgate.config.document import as_written, as_yaml
from prefixgate.config.engine_args import flag_of, flag_values
from prefixgate.config.errors import SettingsError
from prefixgate.config.loader import load_settings
from prefixgate.config.models import TENSOR_PARALLEL, ModelSettings
from prefixgate.gateway.capacity.changes import Change
from prefixgate.gateway.capacity.yaml_edits import Document, data_of


def write_change(path: Path, name: str, change: Change) -> None:
    """Change one model in a settings file, and keep its comments. Raises SettingsError.

    The file is replaced only once the new one has been read back, and differs in nothing else.
    """
    path, before = path.resolve(), load_settings(path)
    place = next((n for n, model in enumerate(before.models) if model.name == name), None)
    if place is None:
        raise SettingsError(f"{path} was not changed, because it no longer has the model {name}.")
    try:
        text = _edited(as_yaml(path), place, before.models[place], change)
        ending = "\r\n" if b"\r" in path.read_bytes() else "\n"
        with NamedTemporaryFile("w", dir=path.parent, encoding="utf-8", newline=ending) as new:
            new.write(as_written(text))
            new.flush()
            os.fsync(new.fileno())  # Otherwise a power cut could leave an empty file in its place.
            models = list(before.models)
            models[place] = change.applied(models[place])
            if _meaning(load_settings(new.name).models) != _meaning(models):
                raise SettingsError(
                    f"{path} was not changed, because other models take over this one's settings "
                    "through a YAML anchor. Make the change by hand."
                )
            _replace(path, Path(new.name))
    except (OSError, YAMLError) as error:
        cause = error.strerror if isinstance(error, OSError) else "its YAML cannot be edited"
        raise SettingsError(f"{path} was not changed: {cause}. Make the change by hand.") from None


def _edited(text: str, place: int, model: ModelSettings, change: Change) -> str:
    document = Document(text)
    entry = document.item("models", place)
    change.edit(changed := data_of(entry), model)
    document.update(entry, changed)
    return document.edited()


def _meaning(models: Iterable[ModelSettings]) -> list[Any]:
    """Return what the models say, whether a flag was changed or only given again."""
    return [
        msgspec.to_builtins(model)
        | {"args": {flag: flag_values(model.args, flag) for flag in _flags_of(model)}}
        for model in models
    ]


def _flags_of(model: ModelSettings) -> set[str]:
    return set(map(flag_of, model.args)) - {"", *TENSOR_PARALLEL}


def _replace(path: Path, new: Path) -> None:
    """Put a copy in place in one step, since a running gateway may read the file at any moment."""
    old, link = path.stat(), Path(f"{new}.done")
    # The gateway may be able to read the file only through its group. Only root can set the owner.
    with suppress(PermissionError):
        os.chown(new, old.st_uid if os.geteuid() == 0 else -1, old.st_gid)
    shutil.copymode(path, new)
    os.link(new, link)  # The temporary file deletes its own name when it is closed.
    try:
        link.replace(path)
    finally:
        link.unlink(missing_ok=True)

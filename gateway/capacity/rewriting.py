"""Makes a change in a settings file, and leaves the rest of it as it was written."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import msgspec
from yaml import YAMLError

from prefixgate.config.document import as_written, as_yaml
from prefixgate.config.engine_args import flag_of, flag_values
from prefixgate.config.errors import SettingsError
from prefixgate.config.loader import load_settings
from prefixgate.config.models import ModelSettings
from prefixgate.gateway.capacity.changes import TENSOR_PARALLEL, Change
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
    final = Path(f"{new}.done")
    os.link(new, final)
    shutil.copymode(path, final)
    if os.geteuid() == 0:
        shutil.chown(final, path.stat().st_uid, path.stat().st_gid)
    final.replace(path)

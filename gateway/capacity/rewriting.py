"""Makes a change in a settings file, and leaves the rest of it as it was written."""

import io
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import msgspec
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.util import load_yaml_guess_indent

from prefixgate.config.document import as_written, as_yaml
from prefixgate.config.engine_args import flag_of, flag_values
from prefixgate.config.errors import SettingsError
from prefixgate.config.loader import load_settings
from prefixgate.config.models import ModelSettings
from prefixgate.gateway.capacity.changes import TENSOR_PARALLEL, Change


def write_change(path: Path, name: str, change: Change) -> None:
    """Change one model in a settings file, and keep its comments. Raises SettingsError.

    The file is replaced only once the new one has been read back, and differs in nothing else.
    """
    path, before = path.resolve(), load_settings(path)
    [place] = (n for n, model in enumerate(before.models) if model.name == name)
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
    writer = YAML()
    writer.preserve_quotes, writer.width = True, 1 << 20
    document, indent, offset = load_yaml_guess_indent(text, yaml=writer)
    writer.indent(mapping=2, sequence=max(indent or 2, (offset or 0) + 2), offset=offset or 0)
    change.edit(document["models"][place], model)
    writer.dump(document, edited := io.StringIO())
    return edited.getvalue()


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

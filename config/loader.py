"""Reading the settings. Whatever is wrong with them is a SettingsError that says where."""

from collections.abc import Callable, Collection, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from msgspec import to_builtins
from msgspec.structs import replace

from prefixgate.config.convert import Location, convert
from prefixgate.config.document import SettingNode, from_data, overlay, read_document
from prefixgate.config.errors import SettingsError
from prefixgate.config.key_files import with_secret
from prefixgate.config.settings import Settings

# For what this package cannot judge, such as {"routing.policy": load_policy}. Each function gets
# its key's value; a ValueError or SettingsError from it is reported at that key's line.
Checks = Mapping[str, Callable[[Any], object]]


def load_settings(
    path: str | Path,
    overrides: Mapping[str, Any] | None = None,
    checks: Checks | None = None,
    *,
    key_files_in_use: Collection[str] = (),
    default_api_keys: Collection[str] = (),
) -> Settings:
    """The settings in a YAML file, with `overrides`, a nested dict of flags' values, on top.

    A running gateway gives its `key_files_in_use`, whose keys are revoked if they cannot be read.
    `default_api_keys` apply only if the file lists no `server.api_keys`.
    """
    document = read_document(Path(path))
    if default_api_keys and not _lists_api_keys(document):
        keys = {"server": {"api_keys": list(default_api_keys)}}
        document = overlay(document, from_data(keys, "the environment"))
    flags = from_data(overrides or {}, "the command line")
    return _settings(overlay(document, flags), checks or {}, key_files_in_use)


def build_settings(data: Mapping[str, Any], origin: str, checks: Checks | None = None) -> Settings:
    """The settings in plain data, where `${VAR}` is only text. Errors name `origin`."""
    return _settings(from_data(data, origin), checks or {}, ())


def _lists_api_keys(node: SettingNode) -> bool:
    for name in ("server", "api_keys"):
        if not isinstance(node.value, dict) or name not in node.value:
            return False
        node = node.value[name]
    return bool(node.value) and not node.is_null


def _settings(root: SettingNode, checks: Checks, key_files_in_use: Collection[str]) -> Settings:
    settings = _with_key_files(convert(root, Settings), Location(root), key_files_in_use)
    if path := _too_large(to_builtins(settings)):
        raise Location(root).at(path[1:]).error("the number is too large")
    for key, check in checks.items():
        own = {f"models.{i}.{key}": model for i, model in enumerate(settings.models)}
        for path, holder in {key: settings, **own}.items():
            try:
                if (value := _value(holder, key)) is not None:
                    check(value)
            except (ValueError, SettingsError) as error:
                raise Location(root).at(path).error(str(error).removeprefix(f"{key}: ")) from None
    return settings


def _with_key_files(settings: Settings, root: Location, in_use: Collection[str]) -> Settings:
    keys = list(settings.server.api_keys)
    for position, key in enumerate(keys):
        try:
            keys[position] = key if isinstance(key, str) else with_secret(key, in_use)
        except ValueError as error:
            raise root.at(f"server.api_keys.{position}.key_file").error(str(error)) from None
    try:
        server = replace(settings.server, api_keys=tuple(keys))
        server.__post_init__()
    except ValueError as error:
        raise root.at("server.api_keys").error(str(error).removeprefix("api_keys: ")) from None
    return replace(settings, server=server)


def _too_large(data: object) -> str | None:
    """The path, with a leading dot, of a number that could not pass between two processes."""
    if isinstance(data, dict | list | tuple):
        for step, value in data.items() if isinstance(data, dict) else enumerate(data):
            if (rest := _too_large(value)) is not None:
                return f".{step}{rest}"
    return "" if isinstance(data, int) and abs(data) >= 1 << 63 else None


def _value(holder: object, key: str) -> Any:
    """A model may have its own value for a key, such as `routing.policy`."""
    return reduce(lambda section, name: getattr(section, name, None), key.split("."), holder)

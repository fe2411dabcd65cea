"""Reading the settings. Whatever is wrong with them is a SettingsError that says where."""

from collections.abc import Callable, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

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
    path: str | Path, overrides: Mapping[str, Any] | None = None, checks: Checks | None = None
) -> Settings:
    """The settings in a YAML file, with `overrides`, a nested dict of flags' values, on top."""
    flags = from_data(overrides or {}, "the command line")
    return _settings(overlay(read_document(Path(path)), flags), checks or {})


def build_settings(data: Mapping[str, Any], origin: str, checks: Checks | None = None) -> Settings:
    """The settings in plain data, where `${VAR}` is only text. Errors name `origin`."""
    return _settings(from_data(data, origin), checks or {})


def _settings(root: SettingNode, checks: Checks) -> Settings:
    settings = _with_key_files(convert(root, Settings), Location(root))
    for key, check in checks.items():
        own = {f"models.{i}.{key}": model for i, model in enumerate(settings.models)}
        for path, holder in {key: settings, **own}.items():
            try:
                if (value := _value(holder, key)) is not None:
                    check(value)
            except (ValueError, SettingsError) as error:
                raise Location(root).at(path).error(str(error).removeprefix(f"{key}: ")) from None
    return settings


def _with_key_files(settings: Settings, root: Location) -> Settings:
    keys = list(settings.server.api_keys)
    spot = root.at("server.api_keys")
    try:
        for position, key in enumerate(keys):
            if not isinstance(key, str) and key.key_file:
                spot = root.at(f"server.api_keys.{position}.key_file")
                keys[position] = with_secret(key)
        server = replace(settings.server, api_keys=tuple(keys))
        server.__post_init__()
    except ValueError as error:
        raise spot.error(str(error).removeprefix("api_keys: ")) from None
    return replace(settings, server=server)


def _value(holder: object, key: str) -> Any:
    """A model may have its own value for a key, such as `routing.policy`."""
    return reduce(lambda section, name: getattr(section, name, None), key.split("."), holder)

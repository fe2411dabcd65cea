"""Reading an engine's arguments as vLLM does."""

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from typing import Any

import yaml


def flag_of(word: str) -> str:
    """`--some-flag` from `--some_flag=3` or `--some-flag.key`; empty for a value."""
    if not word.startswith("-"):
        return ""
    return word.partition("=")[0].partition(".")[0].replace("_", "-")


def flag_values(args: Sequence[str], *names: str) -> list[str] | None:
    """What follows the last use of a flag, in any spelling that vLLM takes; None if absent."""
    for index in reversed(range(len(args))):
        if flag_of(args[index]) in names:
            _, equals, value = args[index].partition("=")
            if equals:
                return [value]
            return list(takewhile(lambda word: not word.startswith("-"), args[index + 1 :]))
    return None


def flag_groups(args: Sequence[str]) -> list[list[str]]:
    """Each flag with the values that follow it."""
    groups: list[list[str]] = []
    for word in args:
        if groups and not word.startswith("-"):
            groups[-1].append(word)
        else:
            groups.append([word])
    return groups


def flag_object(args: Sequence[str], flag: str) -> Any:
    """From the flag's JSON, or from flags such as `--flag.key.inner value`, which win."""
    whole: Any = None
    dotted: dict[str, Any] = {}
    for word, following in zip(args, [*args[1:], ""], strict=False):
        if flag_of(word) == flag:
            name, equals, value = word.partition("=")
            given = _json_or_text(value if equals else following)
            if keys := name.split(".")[1:]:
                _put(dotted, keys, given)
            else:
                whole = given
    return dotted or whole


def _put(target: dict[str, Any], keys: list[str], value: Any) -> None:
    for key in keys[:-1]:
        if not isinstance(target.get(key), dict):
            target[key] = {}
        target = target[key]
    target[keys[-1]] = value


def _json_or_text(value: str) -> Any:
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def with_config_file(args: Sequence[str]) -> tuple[str, ...]:
    """`args`, after the flags in the file that their `--config` names."""
    for name in flag_values(args, "--config") or ():
        try:
            return (*_file_flags(Path(name).read_bytes()), *args)
        except (OSError, ValueError, yaml.YAMLError):
            break  # The engine may see other files than we do, and reports a bad one itself.
    return tuple(args)


@lru_cache(64)
def _file_flags(content: bytes) -> tuple[str, ...]:
    options = yaml.safe_load(content)
    pairs = options.items() if isinstance(options, dict) else ()
    return tuple(word for key, value in pairs for word in _words(str(key), value))


def _words(key: str, value: object) -> Iterator[str]:
    if value == []:
        return
    yield f"--no-{key}" if value is False else f"--{key}"
    if isinstance(value, list):
        yield from map(str, value)
    elif isinstance(value, dict):
        yield json.dumps(value, default=str)
    elif not isinstance(value, bool):
        yield str(value)

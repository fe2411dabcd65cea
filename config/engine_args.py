"""The one reader of an engine's arguments. It takes them in every spelling that vLLM does."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from typing import Any

import yaml

# As in argparse, a negative number or a text with spaces is a value, even after a dash.
_FLAG = re.compile(r"(-[-A-Za-z][^\s=.]*)(\.[^\s=]*)?(=.*)?", re.DOTALL)
_SIZE = re.compile(r"(\d+(?:\.\d+)?)([kmgtKMGT]?)")


def flag_of(word: str) -> str:
    """Return `--some-flag` for `--some_flag=3` or `--some-flag.key`, and "" for a value."""
    found = _FLAG.fullmatch(word)
    return found[1].replace("_", "-") if found else ""


def flag_values(args: Sequence[str], *names: str) -> list[str] | None:
    """Return the values after the last use of any of these flags, or None if none is used."""
    for index in reversed(range(len(args))):
        if flag_of(args[index]) in names:
            _, equals, value = args[index].partition("=")
            if equals:
                return [value]
            return list(takewhile(lambda word: not flag_of(word), args[index + 1 :]))
    return None


def flag_value(args: Sequence[str], *names: str) -> str | None:
    """Return the value of a flag that takes one, or None if it has none."""
    values = flag_values(args, *names)
    return values[0] if values else None


def flag_is_on(args: Sequence[str], flag: str) -> bool:
    """Whether a switch is given, and is not undone by a later `--no-` form."""
    forms = (flag, f"--no-{flag.removeprefix('--')}")
    return [flag_of(word) for word in args if flag_of(word) in forms][-1:] == [flag]


def flag_groups(args: Sequence[str]) -> list[list[str]]:
    """Split `args` into lists that each hold a flag and the values after it."""
    groups: list[list[str]] = []
    for word in args:
        if groups and not flag_of(word):
            groups[-1].append(word)
        else:
            groups.append([word])
    return groups


def flag_object(args: Sequence[str], flag: str) -> Any:
    """Return a flag's JSON value. Flags such as `--flag.key.inner value` replace it whole."""
    whole: Any = None
    dotted: dict[str, Any] = {}
    for word, following in zip(args, [*args[1:], ""], strict=False):
        if flag_of(word) == flag:
            name, equals, value = word.partition("=")
            text = value if equals else following
            if keys := name.removesuffix("+").split(".")[1:]:
                _put(dotted, keys, text.split(",") if name.endswith("+") else _parsed(text))
            else:
                whole = _parsed(text)
    return dotted or whole


def parse_size(text: str | None) -> int | None:
    """Read a number such as `32k` (32,000) or `32K` (32,768). Anything else gives None."""
    found = _SIZE.fullmatch(text or "")
    if not found:
        return None
    number, suffix = found.groups()
    power = "kmgt".index(suffix.lower()) + 1 if suffix else 0
    return int(float(number) * (1024 if suffix.isupper() else 1000) ** power)


def _put(target: dict[str, Any], keys: list[str], value: Any) -> None:
    """Set a nested key. Where it is given twice, mappings are merged and lists are joined."""
    key, *inner = keys
    earlier = target.get(key)
    if inner:
        target[key] = earlier if isinstance(earlier, dict) else {}
        _put(target[key], inner, value)
    elif isinstance(earlier, dict) and isinstance(value, dict):
        for name, each in value.items():
            _put(earlier, [name], each)
    elif isinstance(earlier, list) and isinstance(value, list):
        earlier += value
    else:
        target[key] = value


def _parsed(text: str) -> Any:
    """vLLM takes a value for JSON if it can, then for a size, and otherwise for text."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        size = parse_size(text)
        return text if size is None else size


def config_file_flags(args: Sequence[str]) -> tuple[str, ...]:
    """Return the flags that the file named by `--config` holds at this moment."""
    name = flag_value(args, "--config")
    try:
        return _file_flags(Path(name).read_bytes()) if name else ()
    except (OSError, ValueError, yaml.YAMLError):
        return ()  # The engine may see other files than we do, and reports a bad one itself.


def with_config_file(args: Sequence[str]) -> tuple[str, ...]:
    """Return the flags of the `--config` file followed by `args`, which therefore win."""
    return (*config_file_flags(args), *args)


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

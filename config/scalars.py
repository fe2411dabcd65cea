"""From the text of one value to the type that its setting has. A ValueError says what fits."""

import math
import os
import re
from difflib import get_close_matches

from msgspec import inspect

_YES = ("true", "yes", "on", "y", "1")
_NO = ("false", "no", "off", "n", "0")
_VARIABLE = re.compile(r"\$\$\{|\$\{(?:([A-Za-z_]\w*)(?::-([^{}]*))?\})?")
_MIN_SECRET_CHARS = 8  # A shorter value could be any word of a message.
_NUMBER = r"[-+]?(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[-+]?\d+)?"
_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_MEBIBYTES = {
    prefix + suffix: 1024.0**power
    for power, prefix in enumerate("kmgt", start=-1)
    for suffix in ("", "b", "i", "ib")
}
# By the ending of the key's name: its units, and how a message describes them.
_UNITS = {
    "_s": (_SECONDS, "a time, such as 30, 30s or 2m"),
    "_mb": (_MEBIBYTES, "a size, such as 64, 64MB or 2GB"),
}


def expand(text: str) -> str:
    """Fill in `${NAME}` and `${NAME:-default}` from the environment. `$${` gives `${`."""

    def value(match: re.Match[str]) -> str:
        name, default = match.groups()
        if match[0] == "$${":
            return "${"
        if name is None:
            raise ValueError("write ${NAME} or ${NAME:-default}, or $${ for a literal ${")
        if default is not None:
            return os.environ.get(name) or default
        if name not in os.environ:
            raise ValueError(f"the environment variable {name} is not set")
        return os.environ[name]

    return _VARIABLE.sub(value, text)


def unexpand(message: str, written: str) -> str:
    """`message` with the name of each variable of `written` in place of what it holds."""
    for name, _ in _VARIABLE.findall(written):
        if len(value := os.environ.get(name, "")) >= _MIN_SECRET_CHARS:
            message = message.replace(value, f"${{{name}}}")
    return message


def parse(text: str, kind: inspect.Type, name: str) -> object:
    """`name` is the key's, whose ending gives a number its unit."""
    match kind:
        case inspect.BoolType():
            return _switch(text)
        case inspect.IntType() | inspect.FloatType():
            return _within(_number(text, name), kind)
        case inspect.LiteralType():
            return _choice(text, kind.values)
        case inspect.StrType():
            return _string(text, kind)
    raise ValueError("expected a list" if hasattr(kind, "item_type") else "expected a mapping")


def nearest(word: str, known: list[str]) -> str | None:
    close = get_close_matches(plain(word), known, n=1)
    return close[0] if close else None


def plain(word: str) -> str:
    return word.strip().lower().replace("-", "_")


def _switch(text: str) -> bool:
    if plain(text) not in _YES + _NO:
        raise ValueError("expected true or false")
    return plain(text) in _YES


def _number(text: str, name: str) -> float:
    text = text.strip().lower()
    units, wanted = _UNITS.get(name[name.rfind("_") :], ({}, "a number"))
    value = math.nan
    if re.fullmatch(_NUMBER, text):
        value = float(text)
    elif re.fullmatch(r"(?:\d+(?:\.\d+)? ?[a-z]+ ?)+", text):
        parts = re.findall(r"([\d.]+) ?([a-z]+)", text)
        value = sum(float(amount) * units.get(unit, math.nan) for amount, unit in parts)
    if not math.isfinite(value):
        raise ValueError(f"expected {wanted}" + (", without a comma" if "," in text else ""))
    return value


def _within(value: float, kind: inspect.IntType | inspect.FloatType) -> float:
    if kind.gt is not None and value <= kind.gt:
        raise ValueError(f"expected more than {kind.gt}")
    if kind.ge is not None and value < kind.ge:
        raise ValueError(f"expected at least {kind.ge}")
    if kind.lt is not None and value >= kind.lt:
        raise ValueError(f"expected less than {kind.lt}")
    if kind.le is not None and value > kind.le:
        raise ValueError(f"expected at most {kind.le}")
    if isinstance(kind, inspect.FloatType):
        return value
    if value != int(value):
        raise ValueError("expected a whole number")
    return int(value)


def _choice(text: str, values: tuple[object, ...]) -> object:
    choices = {plain(str(value)): value for value in values}
    if "off" in choices:
        choices = dict.fromkeys(_NO, "off") | choices
    if set(values) == {"auto", "off"}:
        choices = dict.fromkeys(_YES, "auto") | choices
    if plain(text) in choices:
        return choices[plain(text)]
    names = [str(value) for value in values]
    close = nearest(text, names)
    raise ValueError(
        f"expected one of {', '.join(names)}" + (f"; did you mean `{close}`?" if close else "")
    )


def _string(text: str, kind: inspect.StrType) -> str:
    if "\0" in text:
        raise ValueError("expected text without a NUL character")
    if kind.min_length is not None and len(text) < kind.min_length:
        raise ValueError(f"expected {kind.min_length} or more characters")
    if kind.max_length is not None and len(text) > kind.max_length:
        raise ValueError(f"expected at most {kind.max_length} characters")
    if kind.pattern is not None and not re.search(kind.pattern, text):
        raise ValueError(f"expected text that matches {kind.pattern}")
    return text

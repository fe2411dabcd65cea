"""The names under which the gateway loads adapters on the engines, such as `poet@prefixgate-…`."""

import re

VERSION_DIGITS = 12

_MARK = "@prefixgate-"
MARKED = re.compile(rf"{_MARK}[0-9a-f]{{{VERSION_DIGITS}}}")


def marked(name: str, version: str) -> str:
    return f"{name}{_MARK}{version}"


def unmarked(engine_name: str) -> str:
    """Return the name by which clients know an adapter that an engine lists."""
    return MARKED.sub("", engine_name)

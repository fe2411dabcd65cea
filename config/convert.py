"""Converts the tree of text from a settings file into typed settings, led by their types."""

import re
import shlex
from dataclasses import dataclass, replace
from typing import Any

from msgspec import inspect

from prefixgate.config import scalars
from prefixgate.config.document import SettingNode
from prefixgate.config.errors import SettingsError
from prefixgate.config.secrets import hide_logins, is_secret
from prefixgate.config.section import options, sections

_COMMAND_LINES = ("args", "command")
_NOTHING = ("none", "null", "~", "off", "no", "false")
_BLAMED_FIELD = re.compile(r"([\w.]+): (.*)", re.DOTALL)
# One piece of a command line: a comment, a continued line, or a word with its quotes and escapes.
_SHELL_PIECE = re.compile(
    r"""(?P<comment>\#[^\n]*)|\\\n|(?:'[^']*'|"(?:\\.|[^"\\])*"|\\[^\n]|[^\s'"\\])+""", re.DOTALL
)
_CONTAINERS = (inspect.StructType, inspect.DictType, inspect.CollectionType)


@dataclass(frozen=True, slots=True)
class Location:
    """A node, and the keys and positions that lead to it."""

    node: SettingNode
    path: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        """The nearest key: a list's items go by that of their list."""
        return next((step for step in reversed(self.path) if not step.isdigit()), "")

    def child(self, step: str, node: SettingNode) -> "Location":
        return Location(node, (*self.path, step))

    def at(self, dotted: str) -> "Location":
        """The spot below this one. Where a default applies, it has the nearest written line."""
        spot = self
        for step in dotted.split("."):
            below = spot.node.value
            if isinstance(below, list):
                below = {str(index): item for index, item in enumerate(below)}
            node = below.get(step, spot.node) if isinstance(below, dict) else spot.node
            spot = spot.child(step, node)
        return spot

    def error(self, message: str) -> SettingsError:
        """Whoever wrote `message` may have quoted this value, with its variables filled in."""
        for item in self.node.value if isinstance(self.node.value, list) else [self.node]:
            if isinstance(item.value, str):
                message = scalars.unexpand(message, item.value)
        path = "".join(f"[{step}]" if step.isdigit() else f".{step}" for step in self.path)
        return self.node.error(hide_logins(f"{path[1:]}: {message}" if path else message))


def convert(root: SettingNode, cls: type) -> Any:
    """Build `cls`, or raise SettingsError for the first thing that does not fit it."""
    kind = inspect.type_info(cls)
    return _Converter(kind).value(Location(root), kind)


class _Converter:
    def __init__(self, root: inspect.Type) -> None:
        self._root = root

    def value(self, spot: Location, kind: inspect.Type) -> Any:
        kinds = [option for option in options(kind) if not isinstance(option, inspect.NoneType)]
        # In a file, `ray:` alone turns it on with its defaults.
        turned_on = spot.path == ("ray",) and spot.node.line is not None and not spot.node.value
        if spot.node.is_null and len(kinds) < len(options(kind)) and not turned_on:
            return None
        simple = [option for option in kinds if not isinstance(option, _CONTAINERS)]
        if simple and isinstance(spot.node.value, str):
            return _scalar(spot, simple)
        # A union has at most one type that is a mapping and one that is a list.
        is_list = isinstance(spot.node.value, list)
        for option in sorted(kinds, key=lambda k: isinstance(k, inspect.CollectionType) != is_list):
            if isinstance(option, inspect.StructType):
                return self._section(spot, option)
            if isinstance(option, inspect.DictType):
                return self._dict(spot, option)
            if isinstance(option, inspect.CollectionType):
                return self._list(spot, option)
        found = "a list" if is_list else "a mapping"
        raise spot.error(f"expected one value, not {found}; put it in quotes if it is text")

    def _section(self, spot: Location, kind: inspect.StructType) -> Any:
        fields = {field.encode_name: field for field in kind.fields}
        values = {}
        for key, node in _section_entries(spot, list(fields)).items():
            if key in fields:
                values[fields[key].name] = self._field(spot.child(key, node), fields[key])
            elif spot.path or not key.startswith("x-"):  # As in Compose: a place for anchors.
                raise Location(node, spot.path).error(self._unknown(spot, key, list(fields)))
        for key, field in fields.items():
            if field.required and field.name not in values:
                raise spot.error(f"`{key}` is required")
        try:
            return kind.cls(**values)
        except ValueError as error:
            blamed = _BLAMED_FIELD.fullmatch(str(error))
            if blamed and blamed[1].partition(".")[0] in fields:
                raise spot.at(blamed[1]).error(blamed[2]) from None
            raise spot.error(str(error)) from None

    def _field(self, spot: Location, field: inspect.Field) -> Any:
        may_be_empty = (inspect.NoneType, *_CONTAINERS)
        if spot.node.is_null and not any(isinstance(k, may_be_empty) for k in options(field.type)):
            raise spot.error("has no value; give it one" + ", or remove it" * (not field.required))
        return self.value(spot, field.type)

    def _dict(self, spot: Location, kind: inspect.DictType) -> dict[Any, Any]:
        return {
            self.value(Location(replace(node, value=key, bare=False), spot.path), kind.key_type): (
                self.value(spot.child(key, node), kind.value_type)
            )
            for key, node in _entries(spot, "NAME").items()
        }

    def _list(self, spot: Location, kind: inspect.CollectionType) -> Any:
        items = [
            self.value(spot.child(str(index), node), kind.item_type)
            for index, node in enumerate(_items(spot))
        ]
        if kind.min_length is not None and len(items) < kind.min_length:
            raise spot.error(f"expected a list of {kind.min_length} or more")
        if kind.max_length is not None and len(items) > kind.max_length:
            raise spot.error(f"expected a list of at most {kind.max_length}")
        return items if isinstance(kind, inspect.ListType) else tuple(items)

    def _unknown(self, spot: Location, key: str, known: list[str]) -> str:
        close = scalars.nearest(key, known)
        if any(map(is_secret, spot.path)) and not close:  # It may be a secret, written as a key.
            return f"unknown key; the keys here are {', '.join(known)}"
        word = re.split(r"[:=\s]", key)[0]  # After a slip such as `key:value`, a value follows.
        if word in known:
            return f"write `{word}: VALUE`, with a colon and a space"
        homes = [
            f"under `{path}`" if path else "at the top level"
            for path, section in sections(self._root)
            if any(field.encode_name == word for field in section.fields)
        ]
        hints = [f"it belongs {' or '.join(homes)}"] if homes else []
        hints += [f"did you mean `{close}`?"] if close else []
        return f"unknown key `{word}`; " + ("; ".join(hints) or f"the keys are {', '.join(known)}")


def _entries(spot: Location, example: str) -> dict[str, SettingNode]:
    if spot.node.is_null:
        return {}
    if not isinstance(spot.node.value, dict):
        found = "a list" if isinstance(spot.node.value, list) else "one value"
        raise spot.error(f"expected a mapping, such as `{example}: ...`, not {found}")
    return spot.node.value


def _section_entries(spot: Location, keys: list[str]) -> dict[str, SettingNode]:
    """A section that can be turned off may be written as `off` or `on`."""
    if "enabled" in keys and isinstance(spot.node.value, str) and not spot.node.is_null:
        return {"enabled": spot.node}
    return _entries(spot, keys[0] if spot.path else "models")


def _items(spot: Location) -> list[SettingNode]:
    """A list's items. One mapping stands for a list of one, and a string for its words."""
    node = spot.node
    if isinstance(node.value, list):
        return node.value
    if isinstance(node.value, dict):
        return [node]
    if node.is_null:
        return []
    if is_secret(spot.name):
        if re.search(r"[,\s]", node.value.strip()):
            raise spot.error("write several as a list: [first, second]")
        return [node]
    if spot.name not in _COMMAND_LINES:
        return [replace(node, value=word) for word in node.value.replace(",", " ").split()]
    try:
        words = _shell_words(node.value, node.unfolded)
    except ValueError as error:
        raise spot.error(f"cannot be split as a shell would: {str(error).lower()}") from None
    return [replace(node, value=word) for word in words]


def _shell_words(text: str, unfolded: str | None) -> list[str]:
    """Split a command line as a shell does. Raises ValueError.

    `shlex` would also start a comment at a `#` inside a word, so comments are removed first. YAML
    joins the lines of a `>` block, where a comment would then swallow the flags after it.
    """
    if unfolded and _without_comments(unfolded) != unfolded:
        text = unfolded
    return shlex.split(_without_comments(text).replace("\\\n", " "))


def _without_comments(text: str) -> str:
    return _SHELL_PIECE.sub(lambda piece: "" if piece["comment"] else piece[0], text)


def _scalar(spot: Location, kinds: list[inspect.Type]) -> object:
    written = str(spot.node.value)
    try:
        text = written if spot.node.line is None else scalars.expand(written)
    except ValueError as error:
        raise spot.error(str(error)) from None
    if is_secret(spot.name):
        text = _secret(spot, text)
    elif spot.name == "tokenizer" and text.lower() in _NOTHING:
        text = "none"
    elif spot.name == "path" and spot.node.bare and text.lower() in _NOTHING:
        raise spot.error(f"that would name a file; to have none, write `{spot.path[-2]}: off`")
    elif spot.name == "policy" and ":" not in text:  # A choice, unless it names a class.
        text = scalars.plain(text)
    problems = []
    for kind in sorted(kinds, key=lambda kind: isinstance(kind, inspect.StrType)):
        try:
            return scalars.parse(text, kind, spot.name)
        except ValueError as error:
            problems.append(str(error))
    # The written form, so never what a variable holds.
    shown = "" if is_secret(spot.name) or not written else f"{written[:60]!r} does not fit: "
    raise spot.error(shown + ", or ".join(problems))


def _secret(spot: Location, text: str) -> str:
    """A secret that anyone could guess must not pass for "no secret", nor the reverse."""
    text = text.strip()  # A secret from a file or a block scalar often ends with a newline.
    if not text:
        raise spot.error("is empty; give it a value, or remove it")
    if spot.node.bare and text.lower() in _NOTHING:
        raise spot.error("that word would become the secret; to have none, remove the key")
    return text

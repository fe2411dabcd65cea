"""Settings as they were written: a tree of text that remembers where each piece came from.

No scalar is given a type here. YAML would turn `off` into false and `0123` into 83; only the
setting that a value is meant for can say what it is.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from prefixgate.config.errors import SettingsError
from prefixgate.config.secrets import is_secret
from prefixgate.config.text import decode_text

_MAX_FILE_BYTES = 4 << 20
_NULLS = ("", "~", "null", "Null", "NULL")
_MERGE_TAG = "tag:yaml.org,2002:merge"
# YAML takes the braces of `[${KEY}]` for a mapping, so private-use characters stand in for them.
_BRACED = re.compile(r"\$\{([^{}\n]*)\}")
_HIDDEN = re.compile("\\$\ue000([^\ue001]*)\ue001")
# What a web page or a word processor leaves at the start of a key or a value.
_PASTED = re.compile(r"^[ -]*(?:[\w.-]+: *)?([\xa0“‘])", re.MULTILINE)
# PyYAML quotes the alias or tag that it stumbled on, which may be an unquoted secret.
_QUOTED_NAME = re.compile(r" '(?!<[a-z ]+>')[^']{3,}'")


@dataclass(frozen=True, slots=True)
class SettingNode:
    value: "str | list[SettingNode] | dict[str, SettingNode]"
    origin: str
    line: int | None = None  # The line of its key or value, or None if it is not from a file.
    bare: bool = False  # Whether it is a scalar that was written without quotes.
    unfolded: str | None = None  # The lines of a `>` block, before YAML joined them.

    @property
    def is_null(self) -> bool:
        return self.bare and self.value in _NULLS

    def error(self, message: str) -> SettingsError:
        place = self.origin if self.line is None else f"{self.origin}, line {self.line}"
        return SettingsError(f"{place}: {message}")


def read_document(path: Path) -> SettingNode:
    origin = str(path)
    text = as_yaml(path)
    if pasted := _PASTED.search(text):
        place = SettingNode("", origin, text.count("\n", 0, pasted.start()) + 1)
        what = "a no-break space" if pasted[1].isspace() else "a curly quote"
        raise place.error(f"{what}, as pasted text often has; type a plain one")
    try:
        documents = [
            _Tree(origin).node(root) for root in yaml.compose_all(text, Loader=yaml.SafeLoader)
        ]
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, origin) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise SettingNode("", origin, line).error(
            "a control character; save the file as UTF-8"
        ) from None
    except RecursionError:
        raise SettingsError(f"{origin}: nested too deeply, or an anchor holds itself") from None
    documents = [document for document in documents if not document.is_null]
    if len(documents) > 1:
        raise documents[1].error("a second document starts here; remove the `---` before it")
    return documents[0] if documents else SettingNode({}, origin, 1)


def as_yaml(path: Path) -> str:
    """Return a settings file's text in a form that any YAML parser takes."""
    return _BRACED.sub("$\ue000\\1\ue001", _read_text(path))


def as_written(text: str) -> str:
    """Undo what `as_yaml` did to this text."""
    return _HIDDEN.sub(r"${\1}", text)


def from_data(data: object, origin: str) -> SettingNode:
    """The tree of plain Python data, such as the values of flags."""
    if isinstance(data, Mapping):
        return SettingNode(
            {str(key): from_data(value, origin) for key, value in data.items()}, origin
        )
    if isinstance(data, list | tuple):
        return SettingNode([from_data(item, origin) for item in data], origin)
    return SettingNode("", origin, bare=True) if data is None else SettingNode(str(data), origin)


def overlay(under: SettingNode, over: SettingNode) -> SettingNode:
    """Mappings are merged key by key. Anything else in `over` replaces what is under it."""
    if not (isinstance(under.value, dict) and isinstance(over.value, dict)):
        return under if over.value == {} else over
    merged = dict(under.value)
    for key, node in over.value.items():
        merged[key] = overlay(merged[key], node) if key in merged else node
    return replace(under, value=merged)


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise SettingsError(f"{path}: cannot read the settings: {error.strerror}") from None
    if len(data) > _MAX_FILE_BYTES:
        raise SettingsError(f"{path}: over {_MAX_FILE_BYTES >> 20} MiB, so not a settings file")
    try:
        return decode_text(data)
    except UnicodeDecodeError as error:
        place = SettingNode("", str(path), data.count(b"\n", 0, error.start) + 1)
        raise place.error(f"not {error.encoding.upper()} text; save the file as UTF-8") from None


def _syntax_error(error: yaml.MarkedYAMLError, text: str, origin: str) -> SettingsError:
    """Describe a YAML error without quoting the line, which may hold a secret."""
    mark = error.problem_mark or error.context_mark
    if mark is None:
        return SettingsError(f"{origin}: not valid YAML")
    place = SettingNode("", origin, mark.line + 1)
    if text[mark.index : mark.index + 1] == "\t":
        return place.error(f"a tab in column {mark.column + 1}; YAML needs spaces")
    message = f"not valid YAML: {_QUOTED_NAME.sub('', error.problem or '')}"
    if error.context and error.context_mark and error.context_mark.line != mark.line:
        context = _QUOTED_NAME.sub("", error.context)
        message += f" ({context}, from line {error.context_mark.line + 1})"
    return place.error(f"{message}. Check the indentation; a value with `: ` in it needs quotes")


def _unfolded(scalar: yaml.ScalarNode) -> str | None:
    if scalar.style != ">":
        return None
    block = str(scalar.start_mark.buffer)[scalar.start_mark.index : scalar.end_mark.index]
    return as_written(block.partition("\n")[2])


class _Tree:
    """Turns PyYAML's nodes into ours, with merge keys applied and repeated keys refused."""

    def __init__(self, origin: str) -> None:
        self._origin = origin
        # Each node is converted once, so that aliases of aliases cannot multiply the work.
        self._made: dict[int, SettingNode] = {}

    def node(self, source: yaml.Node, secret: bool = False) -> SettingNode:
        """Convert a node. If it lies under a `secret` key, no message quotes even its keys."""
        if id(source) not in self._made:
            self._made[id(source)] = self._make(source, secret)
        return self._made[id(source)]

    def _make(self, source: yaml.Node, secret: bool) -> SettingNode:
        place = SettingNode("", self._origin, source.start_mark.line + 1)
        if not source.tag.startswith("tag:yaml.org,2002:"):
            raise place.error("a value that starts with `!` needs quotes; tags are not supported")
        if isinstance(source, yaml.ScalarNode):
            text = as_written(source.value)
            return replace(place, value=text, bare=source.style is None, unfolded=_unfolded(source))
        if isinstance(source, yaml.SequenceNode):
            return replace(place, value=[self.node(item, secret) for item in source.value])
        return replace(place, value=self._mapping(source.value, secret))

    def _mapping(
        self, pairs: list[tuple[yaml.Node, yaml.Node]], secret: bool
    ) -> dict[str, SettingNode]:
        own: dict[str, SettingNode] = {}
        merged: dict[str, SettingNode] = {}
        for source, value in pairs:
            key = self.node(source)
            if not isinstance(key.value, str):
                raise key.error("a key must be plain text; put a value with braces in quotes")
            if source.tag == _MERGE_TAG:
                merged = self._merged(key, self.node(value)) | merged
            elif key.value in own:
                name = "a key" if secret and not is_secret(key.value) else f"`{key.value}`"
                first = own[key.value].line
                raise key.error(f"{name} is repeated (first on line {first}); keep one")
            else:
                node = self.node(value, secret or is_secret(key.value))
                own[key.value] = replace(node, line=key.line)
        return merged | own

    @staticmethod
    def _merged(key: SettingNode, value: SettingNode) -> dict[str, SettingNode]:
        merged: dict[str, SettingNode] = {}
        for part in value.value if isinstance(value.value, list) else [value]:
            if not isinstance(part.value, dict):
                raise key.error("`<<` takes a mapping, or a list of them")
            merged = part.value | merged  # The earlier one wins, as YAML has it.
        return merged

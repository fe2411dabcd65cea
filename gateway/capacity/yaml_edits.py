"""Edits values in a YAML text where they stand, so that every other character stays as it is.

Loading a document and dumping it again would indent it anew, respell its values, and lose or
misplace comments, even with a library that is made for such round trips.
"""

import json
import re
from collections import defaultdict
from typing import Any

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

_MERGE, _NULL = "tag:yaml.org,2002:merge", "tag:yaml.org,2002:null"
_COMMENT = re.compile(r"(?<=\s)#.*")


class _Alias(Node):
    """The place at which an alias is written. Its value is the node that it names."""


class _Composer(yaml.SafeLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.aliases = defaultdict[Node, list[_Alias]](list)

    def compose_node(self, parent: Node | None, index: Node | int | None) -> Node:
        event: Any = self.peek_event()  # type: ignore[no-untyped-call]
        is_alias = isinstance(event, yaml.AliasEvent)
        node = super().compose_node(parent, index)
        if not is_alias:
            return node
        self.aliases[node].append(alias := _Alias("", node, event.start_mark, event.end_mark))
        return alias


def data_of(node: Node) -> Any:
    """Return a node's lists and mappings, with merge keys applied and each scalar as its text."""
    if isinstance(node, _Alias):
        return data_of(node.value)
    if isinstance(node, SequenceNode):
        return list(map(data_of, node.value))
    if not isinstance(node, MappingNode):
        return None if node.tag == _NULL else node.value
    return {key: data_of(value) for key, value in _entries(node).items()}


def _entries(mapping: Node) -> dict[str, Node]:
    merged, own = dict[str, Node](), dict[str, Node]()
    for key, value in _named(mapping).value:
        if key.tag != _MERGE:
            own[_named(key).value] = value
            continue
        for part in _named(value).value if isinstance(_named(value), SequenceNode) else [value]:
            merged = _entries(part) | merged
    return merged | own


def _named(node: Node) -> Node:
    named: Node = node.value if isinstance(node, _Alias) else node
    return named


class Document:
    """A text whose first document that is not empty is a mapping. Raises YAMLError."""

    def __init__(self, text: str) -> None:
        self._text, self._is_json = text, text.lstrip().startswith("{")
        self._edits: list[tuple[int, int, str]] = []
        composer = _Composer(text)
        self._root: Any = None
        while not isinstance(self._root, MappingNode) and composer.check_node():
            self._root = composer.get_node()
        self._aliases = composer.aliases

    def item(self, key: str, place: int) -> Node:
        """Return an item of the list under this top-level key. A lone value is a list of one."""
        found = _named(_entries(self._root)[key])
        return _named(found.value[place]) if isinstance(found, SequenceNode) else found

    def edited(self) -> str:
        text = self._text
        # Going backwards keeps the places true. Additions at one place keep their order.
        for start, end, new in sorted(self._edits, key=lambda edit: edit[0])[::-1]:
            text = text[:start] + new + text[end:]
        return text

    def update(self, mapping: Node, new: dict[str, Any]) -> None:
        """Make a mapping say `new`, which has all of its keys."""
        old = data_of(mapping)
        changed = {key: it for key, it in new.items() if key not in old or _differs(old[key], it)}
        for key, value in mapping.value:
            if (name := _named(key).value) in changed:
                self._set(key, value, changed.pop(name))
        quote = json.dumps if self._is_json else str
        self._extend(mapping, [f"{quote(key)}: {self._flow(it)}" for key, it in changed.items()])

    def _set(self, key: Node | None, node: Node, new: Any) -> None:
        old = data_of(node)
        for alias in self._aliases.pop(node, ()):  # Those that shared this value keep the old one.
            self._replace(alias, self._flow(old))
        if isinstance(node, MappingNode) and isinstance(new, dict):
            self.update(node, new)
        elif isinstance(node, SequenceNode) and isinstance(new, list):
            for item, before, after in zip(node.value, old, new, strict=False):
                if _differs(before, after):
                    self._set(None, item, after)
            self._extend(node, list(map(self._flow, new[len(old) :])))
        elif isinstance(node, ScalarNode) and node.style in ("|", ">") and _adds_to(old, new):
            lines = self._text[node.start_mark.index : self._end(node)].splitlines()[1:]
            first = next(filter(str.strip, lines))
            indent = " " * (len(first) - len(first.lstrip()))
            added = new[len(old.rstrip()) :].strip().splitlines()
            self._add_lines(node, [indent + line for line in added])
        elif key and _is_block(node):  # The new value goes beside its key, above any comments.
            start, end = key.end_mark.index, self._end(node)
            comments = _COMMENT.findall(self._text, start, end)
            kept = "".join(f"\n{' ' * key.start_mark.column}{comment}" for comment in comments)
            self._edits.append((start, end, f": {self._flow(new)}{kept}"))
        else:
            gap = " " if node.start_mark.index == node.end_mark.index else ""
            self._replace(node, gap + self._flow(new))

    def _replace(self, node: Node, text: str) -> None:
        self._edits.append((node.start_mark.index, self._end(node), text))

    def _extend(self, node: Node, items: list[str]) -> None:
        if not _is_block(node):
            place = self._end(_last(node)) if node.value else node.end_mark.index - 1
            self._edits.append((place, place, ", ".join([""] * bool(node.value) + items)))
        elif isinstance(node, MappingNode):
            indent = " " * node.value[0][0].start_mark.column
            self._add_lines(node, [indent + item for item in items])
        else:
            above = self._text[: node.value[-1].start_mark.index]
            indent = re.findall(r"^( *)-\s", above, re.MULTILINE)[-1]
            self._add_lines(node, [f"{indent}- {item}" for item in items])

    def _add_lines(self, node: Node, lines: list[str]) -> None:
        """They go right below the node, since a later comment is about what follows."""
        place = f"{self._text}\n".index("\n", self._end(node))
        self._edits.append((place, place, "".join(f"\n{line}" for line in lines)))

    def _end(self, node: Node) -> int:
        while _is_block(node):
            node = _last(node)
        return len(self._text[: node.end_mark.index].rstrip())

    def _flow(self, value: Any) -> str:
        if self._is_json or (isinstance(value, str) and "\n" in value):
            return json.dumps(value, ensure_ascii=False)  # This is one line, and YAML too.
        dumped = yaml.safe_dump(
            [value], default_flow_style=True, allow_unicode=True, sort_keys=False, width=1 << 30
        )
        return dumped.strip()[1:-1]


def _is_block(node: Node) -> bool:
    return isinstance(node, yaml.CollectionNode) and not node.flow_style


def _last(collection: Node) -> Node:
    last: Node = (
        collection.value[-1][1] if isinstance(collection, MappingNode) else collection.value[-1]
    )
    return last


def _differs(old: Any, new: Any) -> bool:
    return bool(old != (str(new).lower() if isinstance(new, int) else new))


def _adds_to(old: str, new: Any) -> bool:
    return isinstance(new, str) and bool(old.strip()) and new.startswith(old.rstrip())

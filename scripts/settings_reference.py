"""Generates config/schema.json and the tables of docs/reference/settings.md from the settings.

Run `python -m scripts.settings_reference` in the root of a checkout.
"""

import json
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect

from prefixgate.config.section import options, sections
from prefixgate.config.settings import Settings

_MARK = "<!-- Generated from here on by `python -m scripts.settings_reference`. -->\n"
_BOUNDS = {
    "gt": ("exclusiveMinimum", ">"),
    "ge": ("minimum", "≥"),
    "lt": ("exclusiveMaximum", "<"),
    "le": ("maximum", "≤"),
}
_WORDS = {
    inspect.BoolType: "true or false",
    inspect.StrType: "text",
    inspect.StructType: "mapping",
    inspect.DictType: "mapping",
    inspect.IntType: "whole number",
    inspect.FloatType: "number",
}
_VARIABLE = {"type": "string", "pattern": r"\$\{"}
_SPELLED_NUMBER = {"type": "string", "pattern": r"^[0-9.]|\$\{"}  # "8000", 30s, ${PORT}
_SWITCH = {"enum": [True, False, "on", "off", "yes", "no"]}


def generated_files(root: Path) -> dict[Path, str]:
    """What each generated file of the checkout at `root` should hold."""
    kind = inspect.type_info(Settings)
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "prefixgate settings",
        "patternProperties": {"^x-": {}},
        **_schema(kind),
    }
    page = root / "docs" / "reference" / "settings.md"
    prose = page.read_text(encoding="utf-8").partition(_MARK)[0]
    tables = "".join(_table(path, section) for path, section in sections(kind) if path)
    return {
        root / "config" / "schema.json": json.dumps(schema, indent=1) + "\n",
        page: prose + _MARK + tables,
    }


def _schema(kind: inspect.Type) -> dict[str, Any]:
    forms = [form for option in options(kind) for form in _forms(option)]
    return forms[0] if len(forms) == 1 else {"anyOf": forms}


def _forms(kind: inspect.Type) -> list[dict[str, Any]]:
    """The usual ways to write a value of `kind`. The loader takes a few more."""
    match kind:
        case inspect.StructType():
            switched = any(field.name == "enabled" for field in kind.fields)
            return [_section_schema(kind), *([_SWITCH] if switched else [])]
        case inspect.DictType():
            return [{"type": ["object", "null"], "additionalProperties": _schema(kind.value_type)}]
        case inspect.CollectionType():
            items = {"items": _schema(kind.item_type), "minItems": kind.min_length or 0}
            if isinstance(options(kind.item_type)[0], inspect.StructType):
                return [{"type": "array"} | items]
            return [{"type": ["array", "string", "null"]} | items]
    return _scalar_forms(kind)


def _scalar_forms(kind: inspect.Type) -> list[dict[str, Any]]:
    match kind:
        case inspect.IntType() | inspect.FloatType():
            name = "integer" if isinstance(kind, inspect.IntType) else "number"
            bounds = {_BOUNDS[bound][0]: value for bound, value in _bounds(kind).items()}
            return [{"type": name} | bounds, _SPELLED_NUMBER]
        case inspect.LiteralType():  # A YAML 1.1 editor reads `off` as false.
            return [{"enum": [*kind.values, *([False] if "off" in kind.values else [])]}, _VARIABLE]
        case inspect.BoolType():
            return [_SWITCH, _VARIABLE]
        case inspect.StrType():
            return [{"type": ["string", "number", "boolean"]}]
        case inspect.NoneType():
            return [{"type": "null"}]
    raise TypeError(f"settings cannot have the type {kind}")


def _section_schema(kind: inspect.StructType) -> dict[str, Any]:
    properties = {}
    for field in kind.fields:
        notes: dict[str, Any] = {"description": _description(field)} if _description(field) else {}
        if field.default is not msgspec.NODEFAULT:
            notes["default"] = msgspec.to_builtins(field.default)
        properties[field.encode_name] = notes | _schema(field.type)
    required = [field.encode_name for field in kind.fields if field.required]
    shape = {"type": "object", "required": required} if required else {"type": ["object", "null"]}
    return shape | {"properties": properties, "additionalProperties": False}


def _table(path: str, section: inspect.StructType) -> str:
    rows = [("Key", "Type", "Default", "Meaning"), ("---",) * 4]
    rows += [
        (f"`{field.encode_name}`", _type_in_words(field.type), _default(field), _description(field))
        for field in _own_first(section)
    ]
    lines = ("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |\n" for row in rows)
    return f"\n### `{path}`\n\n" + "".join(lines)


def _own_first(section: inspect.StructType) -> list[inspect.Field]:
    """msgspec lists inherited fields first, which would put a model's `urls` above its `name`."""
    return sorted(section.fields, key=lambda field: field.name not in section.cls.__annotations__)


def _type_in_words(kind: inspect.Type) -> str:
    words = []
    for option in options(kind):
        if isinstance(option, inspect.LiteralType):
            words += [f"`{value}`" for value in option.values]
        elif isinstance(option, inspect.CollectionType):
            words.append(f"list of {_type_in_words(option.item_type)}")
        elif not isinstance(option, inspect.NoneType):
            bounds = [f" {_BOUNDS[bound][1]} {value:,}" for bound, value in _bounds(option).items()]
            words.append(_WORDS[type(option)] + " and".join(bounds))
    return " or ".join(filter(None, (", ".join(words[:-1]), words[-1])))


def _default(field: inspect.Field) -> str:
    if field.required:
        return "required"
    if field.default is msgspec.NODEFAULT or field.default in (None, (), ""):
        return ""
    value = msgspec.to_builtins(field.default)
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _bounds(kind: inspect.Type) -> dict[str, float]:
    return {name: value for name in _BOUNDS if (value := getattr(kind, name, None)) is not None}


def _description(field: inspect.Field) -> str:
    extra = field.type.extra_json_schema if isinstance(field.type, inspect.Metadata) else None
    return str((extra or {}).get("description", ""))


if __name__ == "__main__":
    for file, text in generated_files(Path.cwd()).items():
        file.write_text(text, encoding="utf-8")

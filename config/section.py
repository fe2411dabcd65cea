"""The base class of all sections of the settings, and helpers that inspect their types."""

from collections.abc import Iterator

from msgspec import Struct, inspect


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A mapping in the settings file. Each field's `Meta.description` is its documentation."""


def options(kind: inspect.Type) -> list[inspect.Type]:
    """The types that `kind` allows, out of their unions and annotations."""
    if isinstance(kind, inspect.Metadata):
        return options(kind.type)
    if isinstance(kind, inspect.UnionType):
        return [option for member in kind.types for option in options(member)]
    return [kind]


def sections(kind: inspect.Type, path: str = "") -> Iterator[tuple[str, inspect.StructType]]:
    """Every section at or below `kind`, with a path such as `server.api_keys[]`."""
    for option in options(kind):
        if isinstance(option, inspect.StructType):
            yield path, option
            for field in option.fields:
                yield from sections(field.type, f"{path}.{field.encode_name}".lstrip("."))
        elif isinstance(option, inspect.CollectionType):
            yield from sections(option.item_type, f"{path}[]")
        elif isinstance(option, inspect.DictType):
            yield from sections(option.value_type, f"{path}.*")
